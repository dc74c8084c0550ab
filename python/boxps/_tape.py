"""The gradients that a wrapper holds between a backward pass and the sparse step."""

import threading
import warnings
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from boxps._batch import Batch, Pull


class Held(NamedTuple):
    batch: Batch
    pull: Pull
    # A torch tensor whose `grad` is the gradient of what was pulled.
    sink: Any


class SweepMode(threading.local):
    """What the sweep that is running on this thread asks of pulls."""

    # They then need no gradient, which spares the backward pass its first layer.
    is_frozen = False
    # A dump wants gradients, so no pulled tensor may be bypassed.
    is_watched = False
    pull_seconds = 0.0


@dataclass
class Tape:
    """One for each wrapper, so that all pulls of a step meet in one update, whoever made them."""

    # By the order in which they were pulled, which fixes the order of the sums.
    held: dict[int, Held] = field(default_factory=dict)
    mode: SweepMode = field(default_factory=SweepMode)
    # On several ranks, the batches of the latest step that the user's own loop has taken.
    stepped: set[Batch] = field(default_factory=set)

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
