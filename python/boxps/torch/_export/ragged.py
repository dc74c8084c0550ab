"""Work on the rows of records, in operators that a graph has for any number of rows."""

import torch
from torch import Tensor


def pad(rows: Tensor, offsets: Tensor, length: int | None, keep: str) -> tuple[Tensor, Tensor]:
    """As `Sequences.padded`."""
    starts, ends = offsets[:-1], offsets[1:]
    if length is None:
        steps = torch.arange((ends - starts).max())  # type: ignore[call-overload]
    else:
        steps = torch.arange(length)
        if keep == "last":
            starts = torch.maximum(starts, ends - length)
    places = starts[:, None] + steps
    mask = places < ends[:, None]
    after_zeros = torch.cat([rows.new_zeros(1, *rows.shape[1:]), rows])
    return after_zeros[(places + 1) * mask.long()], mask


def add_up(rows: Tensor, offsets: Tensor) -> Tensor:
    """The sum of each record's rows."""
    return pad(rows, offsets, None, "first")[0].sum(1)
