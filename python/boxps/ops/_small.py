"""The operators that take a few lines each."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from boxps import _arguments, hooks
from boxps.ops import _fields
from boxps.ops._base import Operator, Tensors, exactly

# Older torch cannot index these.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def _index_dtype(largest: int) -> torch.dtype:
    """MegEngine's, wherever it is wide enough."""
    return torch.int32 if largest < 2**31 else torch.int64


@dataclasses.dataclass(slots=True)
class GetVarShape(Operator):
    """A tensor's shape, or with `axis` that one length, as a vector."""

    axis: int | None = None

    def _run(self, tensors: Tensors) -> Tensors:
        (tensor,) = exactly(1, self, tensors)
        shape = list(tensor.shape)
        if self.axis is not None:
            if not shape:
                raise ValueError(f"axis is {self.axis!r}, but a scalar has none")
            shape = [shape[_arguments.integer("axis", self.axis, -len(shape), len(shape) - 1)]]
        dtype = _index_dtype(max(shape, default=0))
        return (torch.tensor(shape, dtype=dtype, device=tensor.device),)


@dataclasses.dataclass(slots=True)
class CondTake(Operator):
    """From data and a boolean mask of its shape, the values under it and their flat indices."""

    def _run(self, tensors: Tensors) -> Tensors:
        data, mask = exactly(2, self, tensors)
        if mask.dtype != torch.bool:
            raise TypeError(f"the mask must have dtype torch.bool, not {mask.dtype}")
        if mask.shape != data.shape:
            raise ValueError(f"the mask has shape {list(mask.shape)}, not {list(data.shape)}")
        indices = mask.flatten().nonzero()[:, 0].to(data.device)
        flat = data.flatten()
        if signed := _SIGNED.get(data.dtype):
            values = flat.view(signed)[indices].view(data.dtype)
        else:
            values = flat[indices]
        return values, indices.to(_index_dtype(data.numel()))


@dataclasses.dataclass(slots=True)
class NMSKeep(Operator):
    """The indices kept among boxes [N, 4] of x1, y1, x2, y2, which are sorted best first.

    A box is dropped if its intersection over union with one that was kept exceeds `iou_thresh`.
    """

    iou_thresh: float | None = None
    max_output: int | None = None

    def _run(self, tensors: Tensors) -> Tensors:
        _arguments.number(
            "iou_thresh", threshold := _fields.required("iou_thresh", self.iou_thresh)
        )
        if not 0 <= threshold <= 1:
            raise ValueError(f"iou_thresh must be from 0 to 1, not {threshold}")
        (boxes,) = exactly(1, self, tensors)
        if boxes.shape[1:] != (4,):
            raise ValueError(f"the boxes must have shape [N, 4], not {list(boxes.shape)}")
        most = len(boxes) if self.max_output is None else self.max_output
        most = _arguments.integer("max_output", most, 0)
        low, high = boxes.detach().cpu().double().split(2, 1)
        # A box with swapped corners is empty. A negative area would drop boxes that it misses.
        areas = (high - low).clamp(min=0).prod(1)
        left = torch.arange(len(boxes))
        kept = list[int]()
        while len(left) and len(kept) < most:
            best, left = int(left[0]), left[1:]
            kept.append(best)
            sides = high[left].minimum(high[best]) - low[left].maximum(low[best])
            shared = sides.clamp(min=0).prod(1)
            # With no division, two boxes of no area do not overlap.
            left = left[~(shared > threshold * (areas[left] + areas[best] - shared))]
        return (torch.tensor(kept, dtype=_index_dtype(len(boxes)), device=boxes.device),)


@dataclasses.dataclass(slots=True)
class OprAttr(Operator):
    """Calls the hook whose id is `type`, as `hook(param, *tensors, **config)`.

    It may return a tensor, a tuple or a list of them, or `None`.
    """

    type: int | str | None = None
    param: bytes | None = None
    config: Mapping[str, Any] | None = None

    def _run(self, tensors: Tensors) -> Tensors:
        param = b"" if self.param is None else _arguments.instance("param", self.param, bytes)
        config = {} if self.config is None else self.config
        if not isinstance(config, Mapping):
            raise TypeError(f"config must be a dict, not {type(config).__name__}")
        _arguments.names("config's keys", config)
        try:
            hook = hooks.get(_fields.required("type", self.type))
        except KeyError:
            raise ValueError(f"type is {self.type!r}, but no hook has that id") from None
        except TypeError:
            raise TypeError(f"type must be a hook's id, not {self.type!r}") from None
        result = hook(param, *tensors, **config)
        outputs = result if isinstance(result, tuple | list) else [] if result is None else [result]
        return tuple(_arguments.instance(f"an output of {self.type!r}", x, Tensor) for x in outputs)
