"""What all operators share: `apply`, and gradients by way of `BackwardGraph`."""

import copy
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from boxps._distributed.solo import is_exporting
from boxps.ops import _fields

Tensors = tuple[Tensor, ...]


@dataclasses.dataclass(slots=True)
class Operator:
    def _run(self, tensors: Tensors) -> Tensors:
        raise NotImplementedError

    def _run_backward(self, grads: Tensors) -> Tensors:
        raise TypeError(f"op must be a linear operator, and {type(self).__name__} is not")


@dataclasses.dataclass(slots=True)
class BackwardGraph(Operator):
    """From the gradients of a linear operator's outputs, gives those of its inputs."""

    op: Operator | None = None

    def _run(self, tensors: Tensors) -> Tensors:
        forward = _operator(_fields.required("op", self.op))
        return forward._run_backward(tensors)  # noqa: SLF001  Operators have no public methods.

    def _run_backward(self, grads: Tensors) -> Tensors:
        return run(_operator(_fields.required("op", self.op)), grads)


def apply(op: Operator, *tensors: Tensor) -> Tensors:
    """Checks the operator's fields, runs it, and returns its outputs. No input is changed."""
    if is_exporting.get():
        raise ValueError("it calls boxps.ops when it scores, and a graph has no other ranks")
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"each input must be a torch.Tensor, not {type(tensor).__name__}")
        if tensor.layout is not torch.strided:
            raise TypeError(f"each input must be a dense tensor, not {tensor.layout}")
    return run(_operator(op), tensors)


def run(op: Operator, tensors: Tensors) -> Tensors:
    return op._run(tensors)  # noqa: SLF001  Operators have no public methods.


def _operator(op: object) -> Operator:
    if not isinstance(op, Operator):
        raise TypeError(f"op must be an operator of boxps.ops, not {op!r}")
    return op


def exactly(count: int, op: Operator, tensors: Tensors) -> Tensors:
    if len(tensors) != count:
        raise TypeError(f"{type(op).__name__} takes {count} tensor(s), not {len(tensors)}")
    return tensors


def needs_grad(tensors: Tensors) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def track(
    op: Operator,
    inputs: Tensors,
    outputs: Tensors,
    fit: Callable[[Tensors], Iterable[Tensor]] = tuple,
) -> Tensors:
    """Makes `BackwardGraph(op)`, and then `fit`, the gradient of outputs that have none yet.

    They get it even if no input here needs one, since another rank's may.
    """
    # The caller may rewrite the operator, or a list in it, before the backward pass.
    op = copy.copy(op)
    for field in dataclasses.fields(op):
        if isinstance(value := getattr(op, field.name), Iterable):
            setattr(op, field.name, copy.deepcopy(value))
    devices = [tensor.device for tensor in inputs]

    def gradient(grads: Tensors) -> list[Tensor]:
        results = fit(apply(BackwardGraph(op), *grads))
        return [grad.to(device) for grad, device in zip(results, devices, strict=False)]

    anchor = torch.empty(0, requires_grad=True)
    tracked: Tensors = _Tracked.apply(gradient, outputs, anchor, *inputs)
    return tracked


class _Tracked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Any, outputs: Tensors, *inputs: Tensor) -> Tensors:
        ctx.gradient = gradient
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.gradient(grads)
