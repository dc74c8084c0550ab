"""`Predictor`: all that one version of a served model needs to score a request, but its rows."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from boxps import _core
from boxps._data.settings import ReadSettings
from boxps._model import defaults
from boxps._model.scoring.dense import DensePart, load_dense_part, refusing
from boxps._model.scoring.features import PULLED_SCALARS, Floats, RequestFeatures
from boxps._model.scoring.records import RecordReader
from boxps._model.skew.baseline import Baseline
from boxps._model.skew.counts import KeyCounts
from boxps._model.skew.verdict import SlotVerdict, judge
from boxps._saving import Commit
from boxps._slot import DEFAULT_TABLE
from boxps.errors import StateError

# Gives the rows of keys in a table.
Pull: TypeAlias = Callable[[NDArray[np.uint64], str], Floats]

# A request is scored in parts whose rows take about this much, and no record's may take more.
_PART_BYTES = 32 << 20
_RECORD_BYTES = 512 << 20


class Prediction(NamedTuple):
    # [records, labels].
    values: Floats
    # For each of `Predictor.embedded`, how many keys were pulled and then how many were unknown.
    key_counts: NDArray[np.uint64]


class _Scoring(NamedTuple):
    reader: RecordReader
    dense: DensePart
    embedded: tuple[str, ...]
    # Those of the widest table.
    row_bytes: int
    baseline: Baseline
    is_export: bool


class Predictor:
    """Any number of threads may share it. If the version has only rows, its use is a StateError."""

    def __init__(self, scoring: _Scoring | str) -> None:
        self._scoring_or_cause = scoring

    @classmethod
    def for_serving(cls, commit: Commit, tensors: bytes, graph: bytes) -> Self:
        """Raises `CheckpointError` if the version must not be served."""
        try:
            # Requests run side by side, so one thread each wastes the least.
            dense = load_dense_part(commit, tensors, graph, threads=1)
        except StateError as error:
            return cls(str(error))
        widths = {
            name: PULLED_SCALARS + table["embedx_dim"] + table["expand_embed_dim"]
            for name, table in commit.tables.items()
        }
        with refusing(commit):
            reader = RecordReader(ReadSettings.from_stored(commit.notes["schema"]), dense.slots)
            no_rows = {name: np.empty((0, width), np.float32) for name, width in widths.items()}
            no_records = reader.from_json(b'{"instances": []}', 0)
            dense.check_inputs(RequestFeatures(no_records, reader.slots, no_rows))
            baseline = Baseline.from_notes(commit.notes["trainer"])
        embedded = tuple(name for names in reader.embedded.values() for name in names)
        is_export = commit.manifest["kind"] != "checkpoint"
        return cls(_Scoring(reader, dense, embedded, 4 * max(widths.values()), baseline, is_export))

    @property
    def reader(self) -> RecordReader:
        return self._scoring.reader

    @property
    def labels(self) -> list[str]:
        return self._scoring.dense.labels

    @property
    def embedded(self) -> tuple[str, ...]:
        """The slots whose keys it pulls."""
        return self._scoring.embedded

    def judge(self, counts: Mapping[str, KeyCounts]) -> dict[str, SlotVerdict]:
        """The keys of recent requests, against what this version's training saw."""
        if isinstance(scoring := self._scoring_or_cause, str):
            return {}
        own = {name: counts[name] for name in self.embedded if name in counts}
        return judge(own, scoring.baseline, is_export=scoring.is_export)

    def predict(self, request: _core.Request, pull: Pull, recent: _core.RecentKeys) -> Prediction:
        """It adds a sample of the request's keys to `recent`."""
        reader, dense, embedded, row_bytes, *_ = self._scoring
        if not (records := len(request)):
            nothing = np.empty((0, len(dense.labels)), np.float32)
            return Prediction(nothing, np.zeros(2 * len(embedded), np.uint64))
        size = request.padded_size() * row_bytes
        if records > defaults.SCORING_BATCH or (records > 1 and size > _PART_BYTES):
            halves = (0, records // 2), (records // 2, records)
            first, second = (self.predict(request.slice(*half), pull, recent) for half in halves)
            values = np.concatenate([first.values, second.values])
            return Prediction(values, first.key_counts + second.key_counts)
        if size > _RECORD_BYTES:
            raise ValueError(f"one record's rows take {size:,} bytes, over {_RECORD_BYTES:,}")
        rows = {name: pull(request.keys(name), name) for name in reader.embedded or [DEFAULT_TABLE]}
        counts = np.concatenate([request.count_unknown(*one) for one in rows.items()])
        recent.add(request, rows)
        values = dense.predict(RequestFeatures(request, reader.slots, rows))
        if len(values) != records:
            raise StateError(f"the network gives {len(values)} predictions for {records} records")
        return Prediction(values, counts)

    @property
    def _scoring(self) -> _Scoring:
        if isinstance(self._scoring_or_cause, str):
            raise StateError(self._scoring_or_cause)
        return self._scoring_or_cause
