"""What a server has in memory: live tables, or one task's partition of a saved model."""

import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxps import _core, _saving
from boxps._data.fs.paths import Location
from boxps._engine import arrow
from boxps._engine.engine import engine_of
from boxps._engine.stored_tables import stored_tables
from boxps._model.predictor import ONLY_SERVES, Predictor
from boxps._saving import Commit
from boxps.errors import StateError
from boxps.serving._rows import ExportRows, Rows, TableRows
from boxps.wrapper import BoxWrapper

# The columns of a row that a serving export has, beside its slot.
_SERVED_COLUMNS = ["key", "show", "click", "embed_w", "has_embedx", "embedx", "expand"]


class KeyPartition(NamedTuple):
    """The keys that one task of several owns."""

    task: int
    tasks: int

    def owns(self, keys: NDArray[np.uint64]) -> NDArray[np.bool_]:
        return np.equal(_core.owners(keys, self.tasks), self.task)


@dataclass
class LiveTables:
    """Tables that their owner may be training."""

    rows: TableRows

    def version(self) -> str:
        return "live"

    def predictor(self) -> Predictor:
        raise StateError("a live table has no model to predict with; serve a folder")


class SavedModel(ABC):
    rows: Rows

    def __init__(self) -> None:
        self._predictor_lock = threading.Lock()
        self._predictor: Predictor | None = None
        self._predictor_version = ""

    @abstractmethod
    def version(self) -> str: ...

    def predictor(self) -> Predictor:
        """Made at a version's first request. As with rows, check the version after its use."""
        with self._predictor_lock:
            # Read first, so that a delta which arrives meanwhile makes this predictor stale.
            version = self.version()
            if self._predictor is None or version != self._predictor_version:
                self._predictor = self._make_predictor()
                self._predictor_version = version
            return self._predictor

    @abstractmethod
    def _make_predictor(self) -> Predictor: ...


class ServedExport(SavedModel):
    """A base, and the deltas that have been applied to it."""

    def __init__(self, folder: Location, partition: KeyPartition, threads: int | None) -> None:
        super().__init__()
        self._native = _core.ServingTable(
            _saving.for_reading(folder), threads, partition.task, partition.tasks
        )
        self.rows = ExportRows(self._native)

    def version(self) -> str:
        return self._native.version()

    def apply(self, folder: Location) -> bool:
        """Applies the folder's deltas. False if it has had them already."""
        return self._native.apply(_saving.for_reading(folder))

    def _make_predictor(self) -> Predictor:
        commit = Commit(self._native.commit())
        return Predictor.without_rows(commit, commit.parse_tensors(self._native.tensors()))


class ServedCheckpoint(SavedModel):
    def __init__(self, commit: Commit, partition: KeyPartition, threads: int | None) -> None:
        super().__init__()
        box = _empty_wrapper(commit, threads)
        self._commit = commit
        self._tensors = commit.saved().tensors
        _core.load(engine_of(box).table.native, commit.native)
        if partition.tasks > 1:
            whole, box = box, _empty_wrapper(commit, threads)
            for name, own in engine_of(box).tables.items():
                rows = whole.tables[name].to_arrow()
                rows = rows.select([one for one in _SERVED_COLUMNS if one in rows.column_names])
                rows = rows.filter(partition.owns(rows["key"].to_numpy()))
                arrow.import_arrow(own.native, own.ranks, rows)
        self.rows = TableRows(box.tables)

    def version(self) -> str:
        return str(self._commit.manifest["id"])

    def _make_predictor(self) -> Predictor:
        return Predictor.without_rows(self._commit, self._tensors)


def _empty_wrapper(commit: Commit, threads: int | None) -> BoxWrapper:
    """With the commit's tables. It is finalized, so that no dataset of the user's takes it."""
    stored = stored_tables(commit, for_all=ONLY_SERVES)
    box = BoxWrapper(**stored._asdict(), device="cpu", threads=threads, sharded=False)
    box.finalize()
    return box
