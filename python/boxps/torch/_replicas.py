"""Keeps the ranks' copies of a dense model the same."""

from collections.abc import Collection, Iterable, Sequence

import torch
from torch import Tensor

from boxps._batch import Batch, state_of
from boxps._distributed.operations import Op
from boxps._distributed.ranks import Ranks


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def broadcast_from_root(ranks: Ranks, tensors: Iterable[Tensor]) -> None:
    own = [tensor.detach() for tensor in tensors]
    kinds = [f"{tensor.dtype} {list(tensor.shape)}" for tensor in own]
    ranks.check_same(
        Op.DENSE_MODEL, {f"tensor {number}": kind for number, kind in enumerate(kinds)}
    )
    for dtype in dict.fromkeys(tensor.dtype for tensor in own):
        alike = [tensor for tensor in own if tensor.dtype == dtype]
        packed = _pack(alike, dtype)
        values = _unpack(ranks.transport.broadcast(Op.DENSE_MODEL, packed), alike)
        for tensor, value in zip(alike, values, strict=True):
            # A write would spoil a graph that has been built already.
            if not torch.equal(tensor, value.to(tensor.device)):
                tensor.copy_(value)


def share_of(batches: Collection[Batch], ranks: Ranks) -> float:
    """This rank's, of the records in their steps."""
    records = sum(state_of(batch).native.step_len() for batch in batches)
    return sum(map(len, batches)) / records if records else 1 / ranks.count


def average(
    ranks: Ranks,
    share: float,
    parameters: Sequence[Tensor],
    changes: Sequence[Tensor],
    counters: Sequence[float],
) -> list[float]:
    """In one all-reduce, sums `share` of each rank's gradients and `changes`, in place.

    Returns the sums of the counters. A parameter that has no gradient on any rank keeps none.
    """
    has_gradient = [bool(share) and parameter.grad is not None for parameter in parameters]
    scaled = [
        parameter.grad.detach()
        if has and parameter.grad is not None
        else torch.zeros_like(parameter)
        for parameter, has in zip(parameters, has_gradient, strict=True)
    ]
    tensors = [*scaled, *changes, torch.tensor([*counters, *has_gradient], dtype=torch.float32)]
    is_double = any(parameter.dtype == torch.float64 for parameter in parameters)
    packed = _pack(tensors, torch.float64 if is_double else torch.float32)
    packed[: len(packed) - len(tensors[-1])] *= share
    *sums, counts = _unpack(ranks.transport.all_reduce(Op.DENSE_GRADIENTS, packed), tensors)
    for tensor, total in zip(tensors, sums, strict=False):
        tensor.copy_(total)
    totals: list[float] = counts.tolist()
    for parameter, gradient, count in zip(parameters, scaled, totals[len(counters) :], strict=True):
        parameter.grad = gradient if count else None
    return totals[: len(counters)]


def _pack(tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    device = tensors[0].device
    return torch.cat([tensor.detach().to(device, dtype).flatten() for tensor in tensors])


def _unpack(packed: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = packed.split([tensor.numel() for tensor in like])
    return [part.view(tensor.shape) for part, tensor in zip(parts, like, strict=True)]
