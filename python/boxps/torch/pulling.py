"""Pulls as tensors, whose gradients end up on the wrapper's tape."""

from collections.abc import Callable
from itertools import count
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from boxps._tape import Held
from boxps.batch import Batch, Pull
from boxps.torch.team import team_for

# Changes a pull's values in place, in columns that have no gradient.
Finish = Callable[[Tensor], None]

_numbers = count()


class _Attach(torch.autograd.Function):
    """Gives the values, and passes their gradient on to a sink.

    Were the values a leaf themselves, they could not be changed in place, and would stay in memory
    for as long as their gradient.
    """

    @staticmethod
    def forward(ctx: Any, sink: Tensor, values: list[Tensor]) -> Tensor:
        return values.pop()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _pull(batch: Batch, pull: Pull, finish: Finish | None = None) -> Tensor:
    tape, start = batch._box._tape, perf_counter()
    values = torch.from_numpy(batch._box._native.pull(pull, None, team_for(batch._box)))
    if finish is not None:
        finish(values)
    tape.pull_seconds += perf_counter() - start
    if tape.is_frozen or not torch.is_grad_enabled():
        return values
    number = next(_numbers)

    # Nothing is held before a backward pass gets here, so a pull that is only read costs nothing.
    def hold(sink: Tensor) -> None:
        tape.held[number] = Held(batch, pull, sink)

    sink = values.new_zeros(()).expand(values.shape).requires_grad_()
    sink.register_post_accumulate_grad_hook(hold)
    attached: Tensor = _Attach.apply(sink, [values])
    return attached


def pull_pooled(
    batch: Batch, slots: list[str] | None, has_counts: bool, finish: Finish | None = None
) -> Tensor:
    """[records, slots, columns]."""
    return _pull(batch, Pull(batch._native, slots, None, has_counts), finish)


def pull_sequences(batch: Batch, slots: list[str], has_counts: bool) -> list[tuple[Tensor, Tensor]]:
    """For each slot, one row for each key, and the offsets that divide those into records."""
    offsets = np.zeros((len(slots), len(batch) + 1), np.int64)
    np.cumsum(batch._native.lengths(slots).T, axis=1, out=offsets[:, 1:])
    sizes = offsets[:, -1].tolist()
    rows = _pull(batch, Pull(batch._native, slots, sum(sizes), has_counts)).squeeze(1)
    parts = [rows] if len(slots) == 1 else torch.split(rows, sizes)
    return list(zip(parts, torch.from_numpy(offsets), strict=True))


def records_of(offsets: Tensor) -> Tensor:
    """The record of each row."""
    return torch.repeat_interleave(offsets.diff())


def add_up(rows: Tensor, offsets: Tensor) -> Tensor:
    """The sum of each record's rows."""
    sums = rows.new_zeros(len(offsets) - 1, *rows.shape[1:])
    return sums.index_add(0, records_of(offsets).to(rows.device), rows)
