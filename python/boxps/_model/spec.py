"""`ModelSpec`: all that the trainer, the job and the predictor know of a kind of model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxps._data.placement import Placement
from boxps._model import defaults
from boxps._model.precision import FP32, checked_precision, refuse_bfloat16
from boxps._model.slot_changes import SlotChanges
from boxps._model.steps import Stepper, SweepContext
from boxps._saving import Tensors
from boxps.config import Config
from boxps.dataset import BoxPSDataset
from boxps.wrapper import BoxWrapper


class DenseModel(NamedTuple):
    """The part of a model that is not in the table. Only its spec knows the types."""

    # Takes a batch, and returns named outputs.
    model: Any
    optimizer: Any = None
    schedule: Any = None
    # Of a user's network, what tells whether a later one is the same.
    description: Mapping[str, Any] | None = None
    # Of any network, its `GraphKeeper`.
    graph: Any = None


class StoredModel(NamedTuple):
    """What a commit has of a `DenseModel`."""

    tensors: Tensors
    options: Mapping[str, Any] = {}
    description: Mapping[str, Any] | None = None
    # A serving export has none.
    has_optimizer: bool = True


@dataclass(frozen=True)
class ModelSpec(ABC):
    """Builds, steps and stores one model. It has no state: `ModelInstance` has that.

    Attributes:
        name: What commits store: a ready-made model's, as `--model` takes it, or a class's.
        title: For people to read.
        dim: The width of a key's vector, unless the user gives another.
        learning_rate: The user's, if any.
        precision: That of its training steps.
    """

    name: str
    title: str
    dim: int
    learning_rate: float | None = field(default=None, kw_only=True)
    precision: str = field(default=FP32, kw_only=True)

    # Whether its dense model scores the batches of any wrapper, and without torch.
    is_servable: ClassVar[bool]
    # Whether vectors get their gradient only from products with each other.
    has_only_pairs: ClassVar[bool]

    @property
    def is_own(self) -> bool:
        """Whether it is a user's, of which boxps knows only what the class shows."""
        return False

    def with_options(self, options: Mapping[str, Any]) -> "ModelSpec":
        """With keywords for its class."""
        raise ValueError(f"{self.name} takes no --model-option; only a network does")

    def with_precision(self, precision: str) -> "ModelSpec":
        """With that of its training steps."""
        refuse_bfloat16(self.name, checked_precision(precision))
        return self

    def stored_options(self) -> dict[str, Any]:
        """The keywords of `Trainer` that give it its options, if it has any."""
        return {}

    def requires(self, tensors: Mapping[str, Any]) -> list[str]:
        """The manifest's features that a reader needs for these tensors of its dense model."""
        return []

    @property
    def has_dropout(self) -> bool:
        return bool(self.stored_options().get("model_options", {}).get("dropout"))

    def config(self, seed: int, given: Mapping[str, Any]) -> Config:
        """The tables' settings, with the user's keywords."""
        return replace(defaults.config(seed), **given)

    def check_labels(self, labels: list[str]) -> None:  # noqa: B027  Most take any.
        """Raises if it cannot learn all of them."""

    def fit_placement(self, placement: Placement) -> Placement:
        """The widths that it will have, of those that the user asks for. It may refuse them."""
        return placement

    @abstractmethod
    def check_installed(self) -> None:
        """Raises if a library is missing, so that this shows before the first load."""

    @abstractmethod
    def limit_threads(self, threads: int) -> None:
        """Limits the threads of its library in the whole process, so only a command calls it."""

    @abstractmethod
    def build(self, dataset: BoxPSDataset, label: str) -> DenseModel:
        """A new dense model for the dataset's slots."""

    def restore(self, dataset: BoxPSDataset, label: str, stored: StoredModel) -> DenseModel:
        """The dense model that `to_tensors` was given, for a dataset with its slots."""
        dense = self.build(dataset, label)
        self.load_tensors(dense, stored.tensors)
        return dense

    @abstractmethod
    def inherit(
        self, dataset: BoxPSDataset, label: str, stored: StoredModel, changes: SlotChanges
    ) -> DenseModel:
        """As `restore`, for a new run. Each slot that is kept has the effect that it had."""

    @abstractmethod
    def stepping(
        self, dense: DenseModel, box: BoxWrapper, context: SweepContext
    ) -> AbstractContextManager[Stepper]:
        """What trains or scores the batches of one sweep."""

    @abstractmethod
    def shift_bias(self, dense: DenseModel, shifts: NDArray[np.float64]) -> None:
        """Adds each label's shift to its logits. Only a ready-made model is asked to."""

    @abstractmethod
    def to_tensors(self, dense: DenseModel, *, with_optimizer: bool) -> dict[str, Any]:
        """What a commit stores of it, as arrays or tensors. An export needs no optimizer."""

    @abstractmethod
    def load_tensors(self, dense: DenseModel, tensors: Tensors) -> None:
        """Takes what `to_tensors` gave, and ignores other tensors."""
