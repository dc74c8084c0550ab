"""What a sweep over the batches of a pass needs of a model, whatever its kind."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple, Protocol

from boxps._batch import Batch
from boxps._distributed.ranks import ALONE, Deferred
from boxps._model.precision import FP32
from boxps.wrapper import BoxWrapper

GRADIENT_SUFFIX = "@GRAD"
# The most steps between two waits for a GPU.
MAX_QUEUED = 4096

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
    # Whether to capture steps on a GPU. By default those of a ready-made network are.
    cuda_graph: bool | None = None
    precision: str = FP32
    # For a trainer's model: what the columns of its `pred` are of.
    labels: tuple[str, ...] = ()
    # The slot that a user's network must multiply its loss by.
    weight: str | None = None
    # What steps after the dense optimizer, as a `Schedule` does.
    schedule: Any = None
    # What the model's random numbers follow from. By default the generators are left alone.
    seed: tuple[int, ...] | None = None
    # On several ranks, an error in scoring is kept here until the end of the sweep.
    deferred: Deferred = field(default_factory=lambda: Deferred(ALONE))


class Scores(NamedTuple):
    """The names of two variables."""

    prediction: str
    label: str


class Wanted(NamedTuple):
    """What metrics need of queued steps."""

    # To be counted in the GPU's histograms, which have these places as their numbers.
    histograms: tuple[Scores, ...]
    # To be kept for the host, as far as they are outputs.
    kept: frozenset[str]


class StepQueue(Protocol):
    """Steps on a GPU that the host does not wait for.

    They only detect what is wrong. The first step that finds anything closes a *gate* on the GPU,
    and neither that step nor any that is queued behind it changes the model.
    """

    def add(self, batch: Batch) -> bool:
        """Returns false if this step has to be an ordinary one. `wait` must then come first."""

    def wait(self) -> list[dict[str, Any]]:
        """The loss and the kept outputs of each step before the gate closed. It opens the gate."""


def prediction_names(labels: Sequence[str]) -> list[str]:
    """For each label, the output that has its prediction."""
    return [f"pred[{label}]" for label in labels] if labels[1:] else ["pred"]


def warn_of_no_graph(cause: str) -> None:
    warnings.warn(
        f"the step is not captured as a CUDA graph, because {cause}", RuntimeWarning, stacklevel=1
    )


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

    def can_count(self, batch: Batch, outputs: Mapping[str, Any], scores: Scores) -> bool:
        """Whether queued steps with outputs like these could count them on the GPU."""

    def open_queue(
        self, batch: Batch, outputs: Mapping[str, Any], wanted: Wanted
    ) -> StepQueue | None:
        """For the steps after this one, on a wrapper that has a GPU to itself."""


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
