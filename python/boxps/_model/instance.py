"""`ModelInstance`: one model of a spec, with its table and its dense part."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from boxps._data.settings import ReadSettings
from boxps._dataset.loader import loader_of
from boxps._engine import checkpoints
from boxps._engine.engine import engine_of
from boxps._model import defaults
from boxps._model.spec import DenseModel, ModelSpec
from boxps._model.steps import Stepper, SweepContext
from boxps._saving import Commit, Extras, Tensors
from boxps.config import _keywords
from boxps.dataset import BoxPSDataset
from boxps.errors import CheckpointError, StateError
from boxps.wrapper import BoxWrapper


class ModelInstance:
    """All state of a `Trainer`. The arguments are that class's."""

    def __init__(
        self,
        spec: ModelSpec,
        *,
        label: str | None = None,
        device: str,
        threads: int | None,
        seed: int = 0,
        config: Mapping[str, Any] | None,
        sharded: bool | None,
    ) -> None:
        spec.check_installed()
        settings = replace(defaults.config(seed), **_keywords(config or {}))
        self.spec = spec
        self.box = BoxWrapper(
            spec.dim, 0, config=settings, device=device, threads=threads, sharded=sharded
        )
        self.engine = engine_of(self.box)
        self.label = label
        # The default batch size grows with it.
        self.records_learned = 0
        # The commit that `Trainer.load` has read.
        self.origin: Commit | None = None
        self._dense: DenseModel | None = None

    @property
    def is_built(self) -> bool:
        return self._dense is not None

    @property
    def dense(self) -> DenseModel:
        if self._dense is None:
            raise StateError("the trainer has no model yet; call fit() first")
        return self._dense

    def build(self, dataset: BoxPSDataset) -> None:
        """Makes the dense model, which takes its shape from the dataset's slots."""
        self._dense = self.spec.build(dataset, str(self.label))

    def stepping(self, box: BoxWrapper, context: SweepContext) -> AbstractContextManager[Stepper]:
        return self.spec.stepping(self.dense, box, context)

    def dataset(self) -> BoxPSDataset:
        """A new dataset, with the format and slots that the model was trained on."""
        dataset = BoxPSDataset(self.box)
        if (schema := self.engine.schema.current) is not None:
            reading = ReadSettings.from_stored(schema.stored_fields())
            loader_of(dataset).options.reading = reading
            self.engine.schema.number_slots(reading.slot_ids, reading.omitted)
        return dataset

    def require_label(self, dataset: BoxPSDataset) -> ReadSettings:
        """Makes the dataset read and check this model's label, and returns its full settings."""
        loader = loader_of(dataset)
        reading = loader.options.reading
        reading.label = reading.label or self.label
        reading.needs_label = True
        settings = loader.read_settings()
        if settings.label is None:
            raise ValueError("training and testing need labels, and the dataset is unlabelled")
        if self.is_built and settings.label != self.label:
            raise ValueError(f"the model's label is {self.label!r}, and not {settings.label!r}")
        self.label = settings.label
        return settings

    def tensors(self, *, with_optimizer: bool = True) -> dict[str, Any]:
        return self.spec.to_tensors(self.dense, with_optimizer=with_optimizer)

    def extras(
        self, tensors: Mapping[str, Any], metadata: Mapping[str, Any] | None, **more_notes: Any
    ) -> Extras:
        """What a commit of this model stores beside the rows."""
        notes = {"model": self.spec.name, "label": self.label, "records": self.records_learned}
        return checkpoints.extras_for(self.engine, tensors, metadata, notes | more_notes)

    def restore(self, commit: Commit) -> Tensors:
        """Loads the table, and the dense model too if a trainer has saved one.

        Returns all the commit's tensors.
        """
        notes = commit.notes["trainer"]
        if notes is not None and notes["model"] != self.spec.name:
            raise CheckpointError(
                f"{commit.path}: the model is {notes['model']}, not {self.spec.name}"
            )
        tensors = checkpoints.load(self.engine, commit).tensors
        if notes is not None:
            self.restore_dense(notes, tensors)
        return tensors

    def restore_dense(self, notes: Mapping[str, Any], tensors: Tensors) -> None:
        """`notes` are those that `extras` has stored. The schema must have been adopted."""
        self.label = notes["label"]
        self.build(self.dataset())
        self.records_learned = notes["records"]
        self.spec.load_tensors(self.dense, tensors)
