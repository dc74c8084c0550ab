"""How the ready-made networks read dense numbers."""

from typing import Any

import torch
from torch import Tensor, nn

from boxps._batch import Batch, state_of
from boxps._distributed.operations import Op

_MOST_DEVIATIONS = 5.0
# The first records of a step, which update the means and variances.
_SAMPLE = 256


class Standardize(nn.Module):
    """Makes each column's units not matter, by the mean and variance of the records so far."""

    count: Tensor
    mean: Tensor
    squares: Tensor

    def __init__(self, columns: int) -> None:
        super().__init__()
        for name, shape in {"count": (), "mean": (columns,), "squares": (columns,)}.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))

    def forward(self, values: Tensor, batch: Batch) -> Tensor:
        if self.training and torch.is_grad_enabled():
            sample = _sample(values, batch)
            deviations = sample - self.mean
            self.count += len(sample)
            self.mean += deviations.sum(0) / self.count
            self.squares += (deviations * (sample - self.mean)).sum(0)
        scale = (self.count / self.squares).sqrt().where(self.squares > 0, 0).to(values.dtype)
        scaled = (values - self.mean.to(values.dtype)).mul_(scale)
        return scaled.clamp_(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        # Once `--init` has added a column, each has a count of its own.
        if (count := state.get(f"{prefix}count")) is not None and count.shape in (
            (),
            self.mean.shape,
        ):
            self.count = self.count.new_zeros(count.shape)
        super()._load_from_state_dict(state, prefix, *others)


def _sample(values: Tensor, batch: Batch) -> Tensor:
    """Every rank gets the same one."""
    if (ranks := state_of(batch).engine.ranks).is_alone:
        return values[:_SAMPLE].double()
    size = min(state_of(batch).native.step_len(), _SAMPLE)
    positions = torch.tensor(
        state_of(batch).native.leading_positions(ranks.rank, size), dtype=torch.int64
    )
    sample = values.new_zeros(size, values.shape[1])
    sample[positions] = values[: len(positions)]
    return ranks.transport.all_reduce(Op.STATISTICS, sample).double()
