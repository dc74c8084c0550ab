"""The sparse gradients that wait between a backward pass and the sparse step."""

import threading
import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from boxps._engine.pulls import Pull

# The tape only tells batches apart, so it need not import their class, which refers to it.
BatchT = TypeVar("BatchT", bound=Hashable)


class PendingGradient(NamedTuple, Generic[BatchT]):
    batch: BatchT
    pull: Pull
    # A torch tensor whose `grad` is the gradient of what was pulled.
    sink: Any
    # Pulls of bfloat16 may lie side by side in one matrix, and share its sink.
    first_column: int = 0


@dataclass
class SweepMode:
    """What a sweep over a pass asks of the pulls that its model makes."""

    # Pulls then get no gradient, so the backward pass skips the first layer's input gradient.
    is_frozen: bool = False
    # A dump wants gradients, so no pulled tensor may be bypassed.
    is_watched: bool = False
    # The sweep only scores, so unknown keys read zeros even in a table with eager vectors.
    is_evaluating: bool = False
    # The `Gate` of a step that is not waited for, which checks must close instead of raising.
    gate: Any = None
    pull_seconds: float = 0.0
    # The batches of the step that is under way.
    batches: set[Hashable] = field(default_factory=set)


class Tape(Generic[BatchT]):
    """One for each wrapper, so that all pulls of a step meet in one update, whoever made them."""

    def __init__(self) -> None:
        # By the order in which they were pulled, which fixes the order of the sums.
        self.pending: dict[int, PendingGradient[BatchT]] = {}
        # On several ranks, the batches of the latest step that the user's own loop has taken.
        self.stepped: set[BatchT] = set()
        self._sweeps_by_thread: dict[int, SweepMode] = {}

    @contextmanager
    def sweeping(self, mode: SweepMode) -> Iterator[None]:
        outer = self._sweeps_by_thread.get(thread := threading.get_ident())
        self._sweeps_by_thread[thread] = mode
        try:
            yield
        finally:
            if outer is None:
                del self._sweeps_by_thread[thread]
            else:
                self._sweeps_by_thread[thread] = outer

    def mode_for(self, batch: BatchT) -> SweepMode:
        """The mode of this thread's sweep, or else of the sweep whose step has the batch.

        On a GPU, the backward pass runs on a thread of torch's, where activation checkpointing
        pulls again.
        """
        if (own := self._sweeps_by_thread.get(threading.get_ident())) is not None:
            own.batches.add(batch)
            return own
        others = (mode for mode in list(self._sweeps_by_thread.values()) if batch in mode.batches)
        return next(others, SweepMode())

    def batches(self) -> set[BatchT]:
        """The batches that have a pending gradient."""
        return {entry.batch for entry in self.pending.values() if entry.sink.grad is not None}

    def take(self) -> list[PendingGradient[BatchT]]:
        """Empties the tape, and returns its gradients in order."""
        pending = self.pending
        self.pending = {}
        entries = (pending[number] for number in sorted(pending))
        return [entry for entry in entries if entry.sink.grad is not None]

    def end_pass(self) -> None:
        self.stepped = set()
        if self.take():
            warnings.warn(
                "the pass ended with sparse gradients that were never applied; call step() or "
                "zero_grad() after backward()",
                RuntimeWarning,
                stacklevel=3,
            )
