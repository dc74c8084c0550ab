"""`ModelSpec`: all that the trainer, the job and the predictor know of a kind of model."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from boxps._model.steps import Stepper, SweepContext
from boxps._saving import Tensors
from boxps.dataset import BoxPSDataset
from boxps.wrapper import BoxWrapper


class DenseModel(NamedTuple):
    """The part of a model that is not in the table. Only its spec knows the types."""

    # Takes a batch, and returns named outputs.
    model: Any
    optimizer: Any = None


@dataclass(frozen=True)
class ModelSpec(ABC):
    """Builds, steps and stores one model. It has no state: `ModelInstance` has that.

    Attributes:
        name: What commits store, and `--model` takes.
        title: For people to read.
        dim: The width of a key's vector.
    """

    name: str
    title: str
    dim: int

    # Whether its dense model scores the batches of any wrapper, and without torch.
    is_servable: ClassVar[bool]

    @abstractmethod
    def check_installed(self) -> None:
        """Raises if a library is missing, so that this shows before the first load."""

    @abstractmethod
    def limit_threads(self, threads: int) -> None:
        """Limits the threads of its library in the whole process, so only a command calls it."""

    @abstractmethod
    def build(self, dataset: BoxPSDataset, label: str) -> DenseModel:
        """A new dense model for the dataset's slots."""

    @abstractmethod
    def stepping(
        self, dense: DenseModel, box: BoxWrapper, context: SweepContext
    ) -> AbstractContextManager[Stepper]:
        """What trains or scores the batches of one sweep."""

    @abstractmethod
    def to_tensors(self, dense: DenseModel, *, with_optimizer: bool) -> dict[str, Any]:
        """What a commit stores of it, as arrays or tensors. An export needs no optimizer."""

    @abstractmethod
    def load_tensors(self, dense: DenseModel, tensors: Tensors) -> None:
        """Takes what `to_tensors` gave, and ignores other tensors."""
