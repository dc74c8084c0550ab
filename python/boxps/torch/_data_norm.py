"""Normalizes columns by running statistics, which no single batch can move far."""

from typing import Any

import torch
from torch import Tensor, nn

from boxps import _arguments

# A slot whose show is within this of 0 has never been seen.
_NO_SHOW = 1e-7


def data_norm(
    input: Tensor,
    batch_size: Tensor,
    batch_sum: Tensor,
    batch_square_sum: Tensor,
    *,
    epsilon: float = 1e-5,
    slot_dim: int = -1,
    summary_decay_rate: float = 0.9999999,
    scale_w: Tensor | None = None,
    bias: Tensor | None = None,
    update: bool = True,
) -> Tensor:
    """`(input - batch_sum / batch_size) * sqrt(batch_size / batch_square_sum)`, column by column.

    The backward pass decays the three statistics in place, and adds the batch to them as one
    sample.

    Args:
        input: [B, C].
        batch_size: With the next two, [C].
        epsilon: Added to each batch's mean square.
        slot_dim: If positive, the columns are slots this wide that each start with a show. One
            whose show is 0 gives zeros, and stays out of the statistics.
        scale_w: With `bias`, [C], to multiply and then shift the result.
        update: If false, the statistics stay as they are.
    """
    state = (batch_size, batch_sum, batch_square_sum)
    if input.ndim != 2 or any(values.shape != input.shape[1:] for values in state):
        shapes = f"{list(input.shape)} and {list(batch_size.shape)}"
        raise ValueError(f"input must be [B, C] and each statistic [C], but they are {shapes}")
    is_seen = None
    if slot_dim > 0:
        if input.shape[1] % slot_dim:
            raise ValueError(f"slot_dim {slot_dim} does not divide the {input.shape[1]} columns")
        is_seen = (input[:, ::slot_dim].abs() >= _NO_SHOW).repeat_interleave(slot_dim, dim=1)
    dtype = torch.promote_types(input.dtype, torch.float32)
    mean = (batch_sum / batch_size).to(dtype)
    scale = (batch_size / batch_square_sum).to(dtype)
    output = (input - mean) * scale.sqrt()
    if scale_w is not None:
        output = output * scale_w
    if bias is not None:
        output = output + bias
    if is_seen is not None:
        # As in Paddle, the zeros do not stop the gradient, or a new key could never learn.
        output = output - output.detach() * ~is_seen
    if update and torch.is_grad_enabled() and len(input):
        sample = _sample(input.detach().to(dtype), mean, is_seen, epsilon)
        # An input without a gradient, such as a dense slot, must still reach the backward pass.
        output = _Update.apply(
            output if output.requires_grad else output.requires_grad_(),
            state,
            sample,
            summary_decay_rate,
        )
    return output


def _sample(values: Tensor, mean: Tensor, is_seen: Tensor | None, epsilon: float) -> list[Tensor]:
    """What a batch adds to each statistic. A column with no finite mean adds nothing."""
    squares = (values - mean).square_()
    if is_seen is None:
        means = [values.mean(0), squares.mean(0)]
    else:
        means = [(terms * is_seen).sum(0) / is_seen.sum(0) for terms in (values, squares)]
    counts = means[1].isfinite()
    return [
        counts.to(values.dtype),
        means[0].where(counts, 0),
        (means[1] + epsilon).where(counts, 0),
    ]


class _Update(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, output: Tensor, state: tuple[Tensor, ...], sample: list[Tensor], decay: float
    ) -> Tensor:
        ctx.state = state
        ctx.sample = sample
        ctx.decay = decay
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        # Once only, though a graph that is kept may be run backward again.
        for statistic, increment in zip(ctx.state, ctx.sample, strict=False):
            statistic.detach().mul_(ctx.decay).add_(increment)
        ctx.sample = []
        return gradient, None, None, None


class DataNorm(nn.Module):
    """`data_norm` with its statistics, as float64 buffers. In `eval()` mode they stay as they are.

    Args:
        features: C.
        enable_scale_and_shift: Whether it learns `scale_w` and `bias`.
        batch_size: With `batch_sum` and `batch_square`, what the statistics start from.
    """

    batch_size: Tensor
    batch_sum: Tensor
    batch_square_sum: Tensor

    def __init__(
        self,
        features: int,
        *,
        epsilon: float = 1e-5,
        slot_dim: int = -1,
        summary_decay_rate: float = 0.9999999,
        enable_scale_and_shift: bool = False,
        batch_size: float = 1e4,
        batch_sum: float = 0.0,
        batch_square: float = 1e4,
    ) -> None:
        super().__init__()
        shape = (_arguments.integer("features", features, 1),)
        if not (batch_size > 0 and batch_square > 0):
            raise ValueError("batch_size and batch_square must be positive")
        self._epsilon = epsilon
        self._slot_dim = slot_dim
        self._decay_rate = summary_decay_rate
        # In float32, a decay of 0.9999999 would be off by a fifth.
        starts = {
            "batch_size": batch_size,
            "batch_sum": batch_sum,
            "batch_square_sum": batch_square,
        }
        for name, start in starts.items():
            self.register_buffer(name, torch.full(shape, start, dtype=torch.float64))
        self.scale_w = nn.Parameter(torch.ones(shape)) if enable_scale_and_shift else None
        self.bias = nn.Parameter(torch.zeros(shape)) if enable_scale_and_shift else None

    def forward(self, input: Tensor) -> Tensor:
        """From [B, C] to [B, C]."""
        return data_norm(
            input,
            self.batch_size,
            self.batch_sum,
            self.batch_square_sum,
            epsilon=self._epsilon,
            slot_dim=self._slot_dim,
            summary_decay_rate=self._decay_rate,
            scale_w=self.scale_w,
            bias=self.bias,
            update=self.training,
        )
