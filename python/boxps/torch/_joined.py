"""A ready-made network's input in bfloat16: one matrix, which the pulls write in place.

It has each table's pooled rows, then the dense floats, and then zeros up to an aligned width. The
weights keep their shape, and get as many zeros when they are cast.
"""

from typing import Any

import torch
from torch import Tensor, nn

# A cache line of bfloat16s, which is also a row of an AMX tile.
_ALIGNMENT = 32


def aligned(width: int) -> int:
    return -(-width // _ALIGNMENT) * _ALIGNMENT


class _WriteDense(torch.autograd.Function):
    """Assigning to a slice would copy the whole gradient, to zero columns that no push reads."""

    @staticmethod
    def forward(ctx: Any, joined: Tensor, dense: Tensor, start: int) -> Tensor:
        ctx.columns = slice(start, start + dense.shape[1])
        ctx.dtype = dense.dtype
        ctx.mark_dirty(joined)
        joined[:, start:] = nn.functional.pad(dense, (0, joined.shape[1] - ctx.columns.stop))
        return joined

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        of_dense = gradient[:, ctx.columns].to(ctx.dtype) if ctx.needs_input_grad[1] else None
        return gradient, of_dense, None


def write_dense(joined: Tensor, dense: Tensor, start: int) -> Tensor:
    """Fills the columns after the pulls', in place."""
    written: Tensor = _WriteDense.apply(joined, dense, start)
    return written


def from_joined(layer: nn.Linear, joined: Tensor) -> Tensor:
    """Applies a layer that reads the inputs."""
    zeros = joined.shape[1] - layer.in_features
    weight = nn.functional.pad(layer.weight.to(joined.dtype), (0, zeros))
    return nn.functional.linear(joined, weight, layer.bias)


def to_joined(layer: nn.Linear, values: Tensor) -> Tensor:
    """Applies a layer that has an output for each input."""
    zeros = aligned(layer.out_features) - layer.out_features
    weight = nn.functional.pad(layer.weight.to(values.dtype), (0, 0, 0, zeros))
    return nn.functional.linear(values, weight, nn.functional.pad(layer.bias, (0, zeros)))


class _Machine(torch.autograd.Function):
    """Autograd would make five float32 copies of the rows for the same gradient."""

    @staticmethod
    def forward(ctx: Any, narrow: Tensor) -> Tensor:
        # The difference of squares would lose all of bfloat16's digits.
        rows = narrow.to(torch.float32, memory_format=torch.contiguous_format)
        rows[..., 0] = 0
        sums = rows.sum(1)
        ctx.save_for_backward(rows, sums)
        squares: Tensor = torch.linalg.vector_norm(rows, dim=(1, 2)).square()
        return narrow[..., 0].sum(1, dtype=torch.float32) + (sums.square().sum(1) - squares) / 2

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        rows, sums = ctx.saved_tensors
        slopes: Tensor = torch.cat([torch.ones_like(sums[:, :1]), sums[:, 1:]], 1)[:, None] - rows
        return slopes.mul_(gradient[:, None, None]).bfloat16()


def factorization_machine(rows: Tensor) -> Tensor:
    """Float32 [B], from bfloat16 [B, S, 1 + D]: the sum of the weights and of the slots' pairs."""
    logit: Tensor = _Machine.apply(rows)
    return logit
