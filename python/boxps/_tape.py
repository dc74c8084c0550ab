"""The gradients that a wrapper holds between a backward pass and the sparse step."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from boxps._batch import Batch, Pull


class Held(NamedTuple):
    batch: Batch
    pull: Pull
    # A torch tensor whose `grad` is the gradient of what was pulled.
    sink: Any


@dataclass
class SweepMode:
    """What a sweep asks of pulls."""

    # They then need no gradient, which spares the backward pass its first layer.
    is_frozen: bool = False
    # A dump wants gradients, so no pulled tensor may be bypassed.
    is_watched: bool = False
    pull_seconds: float = 0.0
    # Those of the step that is under way.
    batches: set[Batch] = field(default_factory=set)


@dataclass
class Tape:
    """One for each wrapper, so that all pulls of a step meet in one update, whoever made them."""

    # By the order in which they were pulled, which fixes the order of the sums.
    held: dict[int, Held] = field(default_factory=dict)
    # By thread, the sweep that it is running.
    sweeps: dict[int, SweepMode] = field(default_factory=dict)
    # On several ranks, the batches of the latest step that the user's own loop has taken.
    stepped: set[Batch] = field(default_factory=set)

    @contextmanager
    def sweeping(self, mode: SweepMode) -> Iterator[None]:
        outer = self.sweeps.get(thread := threading.get_ident())
        self.sweeps[thread] = mode
        try:
            yield
        finally:
            if outer is None:
                del self.sweeps[thread]
            else:
                self.sweeps[thread] = outer

    def mode_for(self, batch: Batch) -> SweepMode:
        """That of this thread's sweep, or else of the sweep whose step has the batch.

        On a GPU, the backward pass runs on a thread of torch's, where a checkpoint pulls again.
        """
        if (own := self.sweeps.get(threading.get_ident())) is not None:
            own.batches.add(batch)
            return own
        others = (mode for mode in list(self.sweeps.values()) if batch in mode.batches)
        return next(others, SweepMode())

    def batches(self) -> set[Batch]:
        return {entry.batch for entry in self.held.values() if entry.sink.grad is not None}

    def take(self) -> list[Held]:
        held, self.held = self.held, {}
        return [held[number] for number in sorted(held) if held[number].sink.grad is not None]

    def end_pass(self) -> None:
        self.stepped = set()
        if self.take():
            warnings.warn(
                "the pass ended with sparse gradients that were never applied; call step() or "
                "zero_grad() after backward()",
                RuntimeWarning,
                stacklevel=2,
            )
