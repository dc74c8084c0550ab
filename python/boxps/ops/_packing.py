"""Many tensors to and from one flat buffer."""

import dataclasses
import math
from collections.abc import Sequence

import torch

from boxps import _arguments
from boxps.ops import _fields
from boxps.ops._base import Operator, Tensors, exactly, needs_grad, run, track


@dataclasses.dataclass(slots=True)
class ParamPackConcat(Operator):
    """Copies tensor i to `[offsets[2i], offsets[2i + 1])` of a new buffer. Gaps are zeros.

    As in MegEngine, the offsets may be passed again as a last tensor.
    """

    offsets: Sequence[int] | None = None

    def _run(self, tensors: Tensors) -> Tensors:
        spans = _spans(self.offsets)
        if len(tensors) == len(spans) + 1:
            if tensors[-1].tolist() != [bound for span in spans for bound in span]:
                raise ValueError(
                    f"offsets describe {len(spans)} tensor(s), so one more must hold the offsets"
                )
            tensors = tensors[:-1]
        if len(tensors) != len(spans):
            raise ValueError(f"offsets describe {len(spans)} tensor(s), not {len(tensors)}")
        _check_lengths(spans, [tensor.shape for tensor in tensors])
        first = tensors[0]
        pieces = []
        reached = 0
        for tensor, (begin, end) in zip(tensors, spans, strict=True):
            if tensor.dtype != first.dtype:
                raise TypeError(f"one buffer cannot have dtype {first.dtype} and {tensor.dtype}")
            if tensor.device != first.device:
                raise ValueError(f"one buffer cannot be on {first.device} and {tensor.device}")
            if begin > reached:
                pieces.append(first.new_zeros(begin - reached))
            pieces.append((tensor.detach() if tensor.requires_grad else tensor).flatten())
            reached = end
        outputs = (torch.cat(pieces),)
        if not needs_grad(tensors):
            return outputs
        shapes = [tensor.shape for tensor in tensors]
        return track(self, tensors, outputs, lambda grads: map(torch.reshape, grads, shapes))

    def _run_backward(self, grads: Tensors) -> Tensors:
        shapes = [(end - begin,) for begin, end in _spans(self.offsets)]
        return run(ParamPackSplit(self.offsets, shapes), grads)


@dataclasses.dataclass(slots=True)
class ParamPackSplit(Operator):
    """Gives `[offsets[2i], offsets[2i + 1])` of a flat buffer as a view of shape `shapes[i]`."""

    offsets: Sequence[int] | None = None
    shapes: Sequence[Sequence[int]] | None = None

    def _run(self, tensors: Tensors) -> Tensors:
        spans = _spans(self.offsets)
        listed = _arguments.items("shapes", _fields.required("shapes", self.shapes))
        shapes = [_fields.sizes(f"shapes[{number}]", shape) for number, shape in enumerate(listed)]
        if len(shapes) != len(spans):
            raise ValueError(f"offsets describe {len(spans)} tensor(s), but shapes {len(shapes)}")
        _check_lengths(spans, shapes)
        (buffer,) = exactly(1, self, tensors)
        if buffer.ndim != 1 or (spare := len(buffer) - spans[-1][1]) < 0:
            raise ValueError(
                f"offsets need a flat buffer of at least {spans[-1][1]} values, "
                f"not one of shape {list(buffer.shape)}"
            )
        flat = buffer.detach()
        pairs = zip(spans, shapes, strict=True)
        outputs = tuple(flat[begin:end].view(shape) for (begin, end), shape in pairs)
        if not needs_grad(tensors):
            return outputs
        pad = torch.nn.functional.pad
        return track(self, tensors, outputs, lambda grads: [pad(grads[0], (0, spare))])

    def _run_backward(self, grads: Tensors) -> Tensors:
        return run(ParamPackConcat(self.offsets), grads)


def _spans(offsets: Sequence[int] | None) -> list[tuple[int, int]]:
    bounds = _fields.sizes("offsets", offsets)
    if not bounds or len(bounds) % 2:
        raise ValueError(f"offsets must hold a begin and an end a tensor, not {len(bounds)} values")
    if bounds != sorted(bounds):
        raise ValueError("offsets must not decrease")
    return list(zip(bounds[::2], bounds[1::2], strict=True))


def _check_lengths(spans: list[tuple[int, int]], shapes: Sequence[Sequence[int]]) -> None:
    for number, ((begin, end), shape) in enumerate(zip(spans, shapes, strict=True)):
        if math.prod(shape) != end - begin:
            raise ValueError(
                f"offsets give tensor {number} {end - begin} values, but its shape is {list(shape)}"
            )
