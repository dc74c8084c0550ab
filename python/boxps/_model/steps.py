"""What a sweep over the batches of a pass needs of a model, whatever its kind."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, Protocol

from boxps._batch import Batch
from boxps._distributed.ranks import ALONE, Deferred
from boxps.wrapper import BoxWrapper

GRADIENT_SUFFIX = "@GRAD"

# Returns named outputs, or only its loss.
Model = Callable[[Batch], Any]


class Clock:
    """Divides the time of a sweep among its stages."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._since = perf_counter()

    def charge(self, stage: str) -> None:
        """Adds to the stage all the time since the last call."""
        now = perf_counter()
        self.seconds[stage] += now - self._since
        self._since = now


@dataclass(frozen=True)
class SweepContext:
    """What a sweep asks of its stepper. By default, only to score."""

    is_training: bool = False
    update_sparse: bool = False
    # Outputs whose gradient must be kept, as `NAME@GRAD`.
    watched: frozenset[str] = frozenset()
    clock: Clock = field(default_factory=Clock)
    # Whether a step that fails may be taken again without its bad record, as a `Trainer` does.
    retries_bad_steps: bool = False
    # On several ranks, an error in scoring is kept here until the end of the sweep.
    deferred: Deferred = field(default_factory=lambda: Deferred(ALONE))


class Stepper(Protocol):
    """Runs a model on the batches of one sweep."""

    @property
    def mixes_records(self) -> bool:
        """Whether one record's large weight is known to spoil the gradients of the others."""

    def step(self, batch: Batch) -> Mapping[str, Any] | None:
        """The named outputs, from before any learning; `None` if the step was skipped.

        An empty batch may have none.
        """

    def parameters(self) -> Mapping[str, Any]:
        """The dense parameters by name, for dumps."""


OpenStepper = Callable[[BoxWrapper, SweepContext], AbstractContextManager[Stepper]]


def named_outputs(outputs: Any) -> dict[str, Any]:
    """A model may return its loss alone."""
    if isinstance(outputs, Mapping):
        return dict(outputs)
    if getattr(outputs, "ndim", None) != 0:
        raise TypeError(
            "a model must return a dict of named tensors, or a scalar loss, not "
            f"{type(outputs).__name__}{list(getattr(outputs, 'shape', ())) or ''}"
        )
    return {"loss": outputs}


class Variables(Mapping[str, Any]):
    """What metrics, dumps and hooks can name: the model's outputs, and then the batch's own."""

    def __init__(self, batch: Batch, outputs: Mapping[str, Any]) -> None:
        self.batch = batch
        self.outputs = outputs

    def __getitem__(self, name: str) -> Any:
        return self.outputs[name] if name in self.outputs else self.batch[name]

    def __contains__(self, name: object) -> bool:
        return name in self.outputs or name in self.batch

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self.outputs, *self.batch.keys()]))

    def __len__(self) -> int:
        return sum(1 for _ in self)
