"""`Predictor`: click probabilities from a saved model, for `boxps predict` and for the server."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any, Self, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from boxps._data import formats
from boxps._data.placement import Placement
from boxps._data.schema import normalize_name
from boxps._data.settings import ReadSettings
from boxps._data.variables import read_floats
from boxps._dataset.loader import loader_of
from boxps._engine import arrow
from boxps._engine.engine import engine_of
from boxps._model import defaults
from boxps._model.instance import ModelInstance, stored_placement
from boxps._model.registry import MODELS
from boxps._model.spec import DenseModel, StoredModel
from boxps._model.steps import OpenStepper, prediction_names
from boxps._saving import Commit, Tensors
from boxps._stored_config import from_stored
from boxps.dataset import BoxPSDataset
from boxps.errors import StateError
from boxps.wrapper import BoxWrapper

Predictions: TypeAlias = NDArray[np.float32]
Pull: TypeAlias = Callable[[NDArray[np.uint64]], NDArray[np.float32]]

# For a table that only holds served rows, in which any other key reads zeros.
ONLY_SERVES = {"eager_vectors": False, "admit_probability": 1.0}

# Each copy of the dense model keeps the buffers of its largest batch.
_MAX_IDLE_COPIES = 4


class Predictor:
    """Prepares once what all predictions of one trained model have in common.

    Any number of threads may call `predict_records` at once.

    Attributes:
        columns: By normalized name, the columns that it reads, and whether their cells are split.
    """

    def __init__(self, model: ModelInstance) -> None:
        self._model = model
        self._stored = StoredModel(model.tensors())
        self._reading = loader_of(model.dataset()).options.reading
        self.columns = _feature_columns(self._reading)
        # A dense model takes one batch at a time, so calls that overlap each use a copy.
        self._idle_copies = deque([model.dense], _MAX_IDLE_COPIES)

    @classmethod
    def for_serving(cls, commit: Commit, tensors: bytes, graph: bytes) -> "Predictor":
        """That of one served version. A version that only has rows fails at its first use."""
        make = cache(lambda: cls.without_rows(commit, commit.parse_tensors(tensors)))
        return cast(Predictor, _Deferred(make))

    @classmethod
    def without_rows(cls, commit: Commit, tensors: Tensors) -> Self:
        """For `predict_records`: it loads only the dense model."""
        notes = commit.notes["trainer"]
        if notes is None or not ((spec := MODELS.get(notes["model"])) and spec.is_servable):
            raise StateError(
                "only the built-in models, lr and fm, are scored by a server; for a torch network, "
                "pull() its rows and run it in your own process"
            )
        # Whatever their precision, served rows must reach the model with no further rounding.
        config = from_stored(commit.notes["config"]) | ONLY_SERVES | {"dtype": "float32"}
        model = ModelInstance(
            spec,
            Placement(stored_placement(spec, notes).dim),
            device="cpu",
            threads=1,
            config=config,
            sharded=False,
        )
        # A dataset that a user makes without a wrapper would take one that stays open.
        model.box.finalize()
        model.engine.schema.adopt(as_table(ReadSettings.from_stored(commit.notes["schema"])))
        model.restore_dense(notes, tensors)
        return cls(model)

    def predict(self, dataset: BoxPSDataset, pass_rows: int) -> Generator[Predictions, None, None]:
        """Streams a dataset of the model's own wrapper, and yields each batch's predictions."""
        return predict_passes(self._model, dataset, pass_rows, self._model.stepping)

    def predict_records(self, records: Any, pull: Pull) -> Predictions:
        """Scores an Arrow table with the rows that `pull` gives of another table.

        An open pass would lock that table. So the rows of these records' keys are copied, in one
        pull, to a small table of this call's own, and others may go on to pull and apply deltas.
        """
        with self._scratch_dataset() as dataset:
            dataset.set_arrow(records)
            _read_features_only(dataset)
            loader = loader_of(dataset)
            reader = loader.open_reader()
            loader.preload(reader)
            loader.wait()
            # Rows cannot be imported during a pass, but the parsed records outlast it.
            dataset.begin_pass()
            keys = _distinct_keys(dataset, reader.settings)
            dataset.end_pass()
            _copy_rows(keys, pull, loader.bind())
            dataset.begin_pass()
            return np.concatenate([np.empty(0, np.float32), *self._score_open_pass(dataset)])

    def _score_open_pass(self, dataset: BoxPSDataset) -> Iterator[Predictions]:
        with self._idle_dense_model(dataset) as dense:
            stepping = partial(self._model.spec.stepping, dense)
            yield from _score_open_pass(self._model, dataset, self._reading.labels, stepping)

    @contextmanager
    def _idle_dense_model(self, dataset: BoxPSDataset) -> Iterator[DenseModel]:
        try:
            dense = self._idle_copies.pop()
        except IndexError:
            dense = self._model.spec.restore(dataset, str(self._model.label), self._stored)
        try:
            yield dense
        finally:
            self._idle_copies.append(dense)

    @contextmanager
    def _scratch_dataset(self) -> Iterator[BoxPSDataset]:
        """A dataset on an empty table. Both end with the call, so none of its memory is kept."""
        model = self._model
        box = BoxWrapper(
            model.box.embedx_dim, 0, config=model.box.config, device="cpu", threads=1, sharded=False
        )
        try:
            box.set_test_mode(True)
            schema = engine_of(box).schema
            schema.adopt(self._reading)
            schema.number_slots(self._reading.slot_ids, self._reading.omitted)
            dataset = BoxPSDataset(box)
            loader_of(dataset).options.reading = replace(self._reading)
            yield dataset
        finally:
            box.finalize()


class _Deferred:
    def __init__(self, make: Callable[[], Predictor]) -> None:
        self._make = make

    def __getattr__(self, name: str) -> Any:
        return getattr(self._make(), name)


def predict_passes(
    model: ModelInstance, dataset: BoxPSDataset, pass_rows: int, stepping: OpenStepper
) -> Generator[Predictions, None, None]:
    """Each batch's predictions: [B], or with several labels [B, labels]."""
    labels = labels_of(model)
    options = loader_of(dataset).options
    reading = options.reading
    _read_features_only(dataset)
    try:
        with closing(dataset.passes(pass_rows)) as passes:
            for _ in passes:
                yield from _score_open_pass(model, dataset, labels, stepping)
    finally:
        options.reading = reading


def labels_of(model: ModelInstance) -> list[str]:
    schema = model.engine.schema.current
    return (schema and schema.labels) or [str(model.label)]


def _score_open_pass(
    model: ModelInstance, dataset: BoxPSDataset, labels: list[str], stepping: OpenStepper
) -> Iterator[Predictions]:
    loader = loader_of(dataset)
    batches = loader.sweep(defaults.SCORING_BATCH, looks_ahead=True)
    with stepping(loader.bind(), model.context(labels)) as stepper:
        for batch in batches:
            outputs = stepper.step(batch) or {}
            columns = [read_floats(outputs, name) for name in prediction_names(labels)]
            yield np.stack(columns, 1) if labels[1:] else columns[0]


def _read_features_only(dataset: BoxPSDataset) -> None:
    options = loader_of(dataset).options
    options.reading = replace(
        options.reading, unlabelled=True, page_view=None, rank=None, cmatch=None
    )


def as_table(schema: ReadSettings) -> ReadSettings:
    """Whatever format the model was trained on, records come with a column for each slot."""
    if schema.format in (*formats.TABLES, "criteo"):
        return schema
    is_hashed = schema.format not in formats.OF_KEYS
    slots = [replace(slot, hashed=slot.hashed and is_hashed) for slot in schema.slots]
    return replace(
        schema,
        format="parquet",
        slots=slots,
        parse_ins_id=False,
        parse_content=False,
        parse_logkey=False,
    )


def _feature_columns(schema: ReadSettings) -> dict[str, bool]:
    columns: dict[str, bool] = {}
    for slot in schema.slots:
        if slot.used and slot.name not in schema.targets:
            name = normalize_name(slot.column or slot.name)
            columns[name] = columns.get(name, False) or bool(slot.separator)
    return columns


def _distinct_keys(dataset: BoxPSDataset, settings: ReadSettings) -> NDArray[np.uint64]:
    """Those of the open pass."""
    embedded = [slot.name for slot in settings.used_slots() if slot.is_embedded]
    batches = loader_of(dataset).sweep(defaults.PASS_ROWS)
    keys = [batch[name].values for batch in batches for name in embedded]
    return np.unique(np.concatenate([np.empty(0, np.uint64), *keys]))


def _copy_rows(keys: NDArray[np.uint64], pull: Pull, target: BoxWrapper) -> None:
    rows = pull(keys)
    is_known = rows.any(1)
    rows = rows[is_known]
    columns = {"key": keys[is_known], "embed_w": rows[:, 2]}
    if target.embedx_dim:
        columns |= {"embedx": rows[:, 3:], "has_embedx": rows[:, 3:].any(1)}
    # These rows are never exported or evicted, so `Table`'s warning of that does not apply.
    table = engine_of(target).table
    arrow.import_arrow(table.native, table.ranks, columns)
