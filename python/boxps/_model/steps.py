"""What the loop needs of a model, whatever its kind."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, Protocol

from boxps._batch import Batch
from boxps._distributed.ranks import ALONE, Deferred

GRADIENT_SUFFIX = "@GRAD"

Model = Callable[[Batch], Any]


class Clock:
    """Shares out the time of a sweep among its stages."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._since = perf_counter()

    def charge(self, stage: str) -> None:
        """Gives the stage all time since the last call."""
        now = perf_counter()
        self.seconds[stage] += now - self._since
        self._since = now


@dataclass(frozen=True)
class Plan:
    """What a sweep does with its model."""

    is_training: bool = False
    update_sparse: bool = False
    optimizer: Any = None
    # Outputs whose gradient must be kept, as `NAME@GRAD`.
    watched: frozenset[str] = frozenset()
    clock: Clock = field(default_factory=Clock)
    # Only a `Trainer` knows that its model can take a failed step again, without a bad record.
    is_by_trainer: bool = False
    # Takes the errors of scoring, which on several ranks wait for the end of the sweep.
    deferred: Deferred = field(default_factory=lambda: Deferred(ALONE))


class Stepper(Protocol):
    def step(self, batch: Batch) -> Mapping[str, Any] | None:
        """The named outputs, from before any learning; `None` if the step was skipped.

        An empty batch may have none.
        """

    def parameters(self) -> Mapping[str, Any]: ...


def named(outputs: Any) -> dict[str, Any]:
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
