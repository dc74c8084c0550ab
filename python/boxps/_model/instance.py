"""`ModelInstance`: one model of a spec, with its tables and its dense part."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from boxps import _arguments
from boxps._data.placement import Placement
from boxps._data.settings import ReadSettings, UsedSlot
from boxps._dataset.loader import loader_of
from boxps._engine import checkpoints
from boxps._engine.engine import engine_of
from boxps._engine.table import sum_of_fingerprints
from boxps._model import sampling
from boxps._model.precision import FP32
from boxps._model.skew.baseline import Baseline
from boxps._model.slot_changes import SlotChanges
from boxps._model.spec import DenseModel, ModelSpec, StoredModel
from boxps._model.steps import Stepper, SweepContext
from boxps._saving import Commit, Extras, Tensors
from boxps._table_spec import TableSpec
from boxps.config import _keywords
from boxps.dataset import BoxPSDataset
from boxps.errors import CheckpointError, StateError
from boxps.wrapper import BoxWrapper


class Refit(NamedTuple):
    """What has been added to each label's bias, after a pass of so many records."""

    shifts: list[float]
    records: int


class ModelInstance:
    """All state of a `Trainer`. The arguments are that class's."""

    def __init__(
        self,
        spec: ModelSpec,
        placement: Placement,
        *,
        label: str | None = None,
        positive: Sequence[str] = (),
        device: str,
        threads: int | None,
        seed: int = 0,
        config: Mapping[str, Any] | None,
        sharded: bool | None,
        cuda_graph: bool | None = None,
        negative_rate: float | None = None,
    ) -> None:
        self.negative_rate = sampling.checked_rate(negative_rate)
        spec.check_installed()
        if not isinstance(config, Mapping | None):
            raise TypeError(
                f"config must be a dict of Config's keywords, not {type(config).__name__}"
            )
        settings = spec.config(seed, _keywords(config or {}))
        self.spec = spec
        self.placement = placement = spec.fit_placement(placement)
        tables = {name: TableSpec(width) for name, width in placement.tables().items()}
        self.box = BoxWrapper(
            placement.dim,
            0,
            config=settings,
            tables=tables,
            device=device,
            threads=threads,
            sharded=sharded,
        )
        self.engine = engine_of(self.box)
        self.engine.schema.placement = placement
        self.engine.schema.is_ready_made = not spec.is_own
        # Several are joined by commas.
        self.label = label
        self.positive = list(positive)
        self.cuda_graph = None if cuda_graph is None else _arguments.flag("cuda_graph", cuda_graph)
        # The default batch size grows with it.
        self.records_learned = 0
        self.key_baseline = Baseline()
        # A user's network has no bias that is known, and a stored run keeps its recipe.
        self.refit = None if spec.is_own else Refit([], 0)
        # The commit that `Trainer.load` has read.
        self.origin: Commit | None = None
        # The checks of its input that have warned, each with its column.
        self.warned_of: set[tuple[str, str]] = set()
        self._dense: DenseModel | None = None
        self._built_for: list[UsedSlot] | None = None

    @property
    def is_built(self) -> bool:
        return self._dense is not None

    @property
    def dense(self) -> DenseModel:
        if self._dense is None:
            raise StateError("the trainer has no model yet; call fit() first")
        return self._dense

    def total_keys(self) -> int:
        """Of all tables and ranks, as is the fingerprint. All ranks must call both."""
        return sum(table.total_len() for table in self.box.tables.values())

    def fingerprint(self) -> str:
        return sum_of_fingerprints(table.fingerprint() for table in self.box.tables.values())

    def build(self, dataset: BoxPSDataset) -> None:
        """Makes the dense model, which takes its shape from the dataset's slots."""
        self._dense = self.spec.build(dataset, str(self.label))
        self._built_for = loader_of(dataset).read_settings().used_slots()

    def build_for(self, settings: ReadSettings) -> None:
        """For records that another model with the same tables has parsed."""
        self.engine.schema.adopt(settings)
        self.label = settings.joined_labels
        self.build(self.dataset())

    @contextmanager
    def testing(self) -> Iterator[None]:
        was_testing = self.engine.native.is_testing
        self.box.set_test_mode(True)
        try:
            yield
        finally:
            self.box.set_test_mode(was_testing)

    def needs_building(self, settings: ReadSettings) -> bool:
        """Also if it was built for data that then failed to load, and that had other slots."""
        if self._built_for is None or self.records_learned or self.engine.schema.current:
            return not self.is_built
        return self._built_for != settings.used_slots()

    def context(
        self, labels: list[str], *, weight: str | None = None, is_training: bool = False
    ) -> SweepContext:
        """For a sweep of this model over one pass."""
        dense = self.dense
        # It follows from what a checkpoint has, and differs in each pass and on each rank.
        seed = (self.box.config.seed, self.records_learned, self.engine.ranks.rank)
        return SweepContext(
            is_training=is_training,
            update_sparse=is_training,
            retries_bad_steps=True,
            cuda_graph=self.cuda_graph if is_training else None,
            precision=self.spec.precision if is_training else FP32,
            labels=tuple(labels),
            weight=weight if is_training and dense.description is not None else None,
            schedule=dense.schedule if is_training else None,
            seed=seed if dense.description is not None or self.spec.has_dropout else None,
        )

    def stepping(self, box: BoxWrapper, context: SweepContext) -> AbstractContextManager[Stepper]:
        return self.spec.stepping(self.dense, box, context)

    def dataset(self) -> BoxPSDataset:
        return stored_dataset(self.box)

    def require_label(self, dataset: BoxPSDataset) -> ReadSettings:
        """Makes the dataset read and check this model's label, and returns its full settings."""
        loader = loader_of(dataset)
        reading = loader.options.reading
        reading.label = reading.label or self.label
        reading.positive = reading.positive or self.positive
        reading.needs_label = True
        settings = loader.read_settings()
        if settings.label is None:
            raise ValueError("training and testing need labels, and the dataset is unlabelled")
        self.spec.check_labels(settings.labels)
        if self.negative_rate and settings.more_labels:
            raise ValueError(
                "--negative-rate corrects one label, and cannot tell what the sampling has done to "
                "the others; give the records that were sampled a --weight instead"
            )
        if self.is_built and settings.joined_labels != self.label:
            raise ValueError(
                f"the model's label is {self.label!r}, and not {settings.joined_labels!r}"
            )
        self.label = settings.joined_labels
        return settings

    def tensors(self, *, with_optimizer: bool = True) -> dict[str, Any]:
        return self.spec.to_tensors(self.dense, with_optimizer=with_optimizer)

    def export_graph(self) -> None:
        """Ahead of the first save, so that its warning comes early. All ranks call it."""
        if self.dense.graph is not None:
            self.dense.graph.prepare()

    def extras(
        self, tensors: Mapping[str, Any], metadata: Mapping[str, Any] | None, **more_notes: Any
    ) -> Extras:
        """What a commit of this model stores beside the rows."""
        notes: dict[str, Any] = {"model": self.spec.name, "label": self.label}
        notes |= self.training_notes()
        if self.placement != Placement(self.spec.dim):
            notes["placement"] = vars(self.placement)
        if self.negative_rate:
            notes["negative_rate"] = self.negative_rate
        network = self.spec.stored_options()
        if self.dense.description is not None:
            network["network"] = self.dense.description
        graph = b""
        if self.dense.graph is not None:
            graph, no_graph = self.dense.graph.version(tensors)
            notes |= {"no_graph": no_graph} if no_graph else {}
        extras = checkpoints.extras_for(
            self.engine, tensors, metadata, notes | network | more_notes
        )
        is_used = {
            "negative_rate": bool(self.negative_rate),
            "own_network": bool(network),
        }
        requires = (*extras.requires, *filter(is_used.get, is_used), *self.spec.requires(tensors))
        return extras._replace(requires=requires, graph=graph)

    def restore(self, commit: Commit) -> Tensors:
        """Loads the table, and the dense model too if a trainer has saved one.

        Returns all the commit's tensors.
        """
        check_is_same_kind(self.spec, commit)
        notes = commit.notes["trainer"]
        tensors = checkpoints.load(self.engine, commit).tensors
        if notes is not None:
            self.restore_dense(notes, tensors)
        return tensors

    def restore_dense(
        self, notes: Mapping[str, Any], tensors: Tensors, *, with_optimizer: bool = True
    ) -> None:
        """`notes` are those that `extras` has stored. The schema must have been adopted."""
        self.label = notes["label"]
        stored = _stored(notes, tensors)._replace(has_optimizer=with_optimizer)
        self._dense = self.spec.restore(self.dataset(), notes["label"], stored)
        self._restore_training_notes(notes)

    def go_back(self, notes: Mapping[str, Any], tensors: Tensors) -> None:
        """Gives the dense model, in place, an earlier state of its own."""
        self.spec.load_tensors(self.dense, tensors)
        self._restore_training_notes(notes)

    def replace_refit(self, refit: Refit) -> None:
        """Takes the earlier shifts back. With none, the bias is as training has left it."""
        for shifts, sign in ((self.refit and self.refit.shifts, -1), (refit.shifts, 1)):
            if shifts:
                self.spec.shift_bias(self.dense, sign * np.array(shifts))
        self.refit = refit

    def training_notes(self) -> dict[str, Any]:
        """What training goes by, besides the rows and the tensors."""
        refit = {} if self.refit is None else {"refit": self.refit._asdict()}
        return {"records": self.records_learned, **self.key_baseline.notes(), **refit}

    def _restore_training_notes(self, notes: Mapping[str, Any]) -> None:
        self.records_learned = notes["records"]
        self.key_baseline = Baseline.from_notes(notes)
        self.refit = _stored_refit(notes)

    def inherit_dense(
        self,
        dataset: BoxPSDataset,
        notes: Mapping[str, Any],
        tensors: Tensors,
        changes: SlotChanges,
    ) -> None:
        """As `restore_dense`, for the dataset's slots."""
        self._dense = self.spec.inherit(dataset, str(self.label), _stored(notes, tensors), changes)
        self.key_baseline = Baseline.from_notes(notes).inherited(changes)
        self.refit = _stored_refit(notes) or self.refit
        self.records_learned = notes["records"]


def stored_dataset(box: BoxWrapper) -> BoxPSDataset:
    """A new dataset, with the format and slots that the wrapper's model was trained on."""
    dataset = BoxPSDataset(box)
    schema = engine_of(box).schema
    if schema.current is not None:
        reading = ReadSettings.from_stored(schema.current.stored_fields())
        loader_of(dataset).options.reading = reading
        schema.number_slots([], reading.omitted)
    return dataset


def check_is_same_kind(spec: ModelSpec, commit: Commit) -> None:
    notes = commit.notes["trainer"]
    if notes is not None and notes["model"] != spec.name:
        raise CheckpointError(f"{commit.path}: the model is {notes['model']}, not {spec.name}")


def _stored_refit(notes: Mapping[str, Any]) -> Refit | None:
    stored = notes.get("refit")
    return stored and Refit(stored["shifts"], stored["records"])


def _stored(notes: Mapping[str, Any], tensors: Tensors) -> StoredModel:
    return StoredModel(tensors, notes.get("model_options", {}), notes.get("network"))


def stored_placement(spec: ModelSpec, notes: Mapping[str, Any]) -> Placement:
    """From the notes that `ModelInstance.extras` has stored."""
    stored = _arguments.known_fields(Placement, notes.get("placement", {}))
    return replace(Placement(spec.dim), **stored)
