"""What a server has in memory: live tables, or one task's partition of a saved model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxps import _core, _saving
from boxps._data.fs.paths import Location
from boxps._model.predictor import Predictor
from boxps._saving import Commit, layer_bytes
from boxps.errors import CheckpointError, StateError
from boxps.serving._rows import ExportRows, TableRows

# Deltas are taken together up to this size, since all of them are in memory before the switch.
_BATCH_BYTES = 64 << 20


class RefusedVersionError(CheckpointError):
    """A version whose files are intact has failed its own check."""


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

    def current(self) -> tuple[str, Predictor]:
        raise StateError("a live table has no model to predict with; serve a folder")


class SavedModel:
    """Rows, and the predictor of their version. One thread may change it while others read."""

    def __init__(self, commit: Commit, partition: KeyPartition, threads: int | None) -> None:
        self._native = _core.ServingTable.of_commit(commit.native, threads, *partition)
        self.rows = ExportRows(self._native)
        # By version: the one served and, during a switch, the next. It is replaced, never changed.
        self._predictors: dict[str, Predictor] = {}
        self._times: dict[str, float | None] = {}

    def version(self) -> str:
        return self._native.version()

    def current(self) -> tuple[str, Predictor]:
        """A version, and its own predictor. After a pull, check that it is still the version."""
        while True:
            version = self.version()
            predictor = self._predictors.get(version)
            if predictor is not None:
                return version, predictor
            if version == self.version():
                raise StateError(f"version {version} has not been verified")

    def saved_at(self) -> float | None:
        """The Unix time of the served version's manifest, if a listing has had it."""
        return self._times.get(self.version())

    def note_times(self, times: Mapping[str, float | None]) -> None:
        """Those of the versions that it may come to serve."""
        self._times = {self.version(): self.saved_at(), **times}

    def verify(self) -> None:
        """Builds the version's predictor, unless it has one. It must, before anyone reads."""
        if self.version() not in self._predictors:
            self._check(self._native.commit(), self._native.tensors(), self._native.graph())

    def _check(self, native: _core.Commit, tensors: bytes, graph: bytes) -> None:
        commit = Commit(native)
        predictor = _predictor_of(commit, tensors, graph)
        self._predictors = self._predictors | {commit.manifest["id"]: predictor}

    @contextmanager
    def _switching(self) -> Iterator[None]:
        """Afterwards, only the predictor of the version that is then served is kept."""
        try:
            yield
        finally:
            version = self.version()
            self._predictors = {id: one for id, one in self._predictors.items() if id == version}


class ServedExport(SavedModel):
    """A base, and the deltas that have been applied to it.

    Attributes:
        setback: The latest fault that `open` or `catch_up` has met and not raised.
    """

    setback: str | None = None

    @classmethod
    def open(
        cls, base: Commit, deltas: list[Commit], partition: KeyPartition, threads: int | None
    ) -> "ServedExport":
        """At the newest of those versions that is intact and passes its check."""
        model = cls(base, partition, threads)
        # Nobody reads yet, so only the version at which it ends needs a predictor.
        rest = deltas
        with model._noting_setback():
            while (count := _batch_length(rest)) < len(rest):
                model._native.apply_deltas([one.native for one in rest[:count]], None)
                rest = rest[count:]
        model.catch_up(rest)
        try:
            model.verify()
        except RefusedVersionError:
            if rest is deltas:
                raise
        else:
            return model
        # It has gone past the last version that passes.
        del model
        model = cls(base, partition, threads)
        model.catch_up(deltas)
        model.verify()
        return model

    def apply(self, folder: Location) -> bool:
        """Applies the folder's deltas, or none. False if it has had them already."""
        with self._switching():
            return self._native.apply(_saving.for_reading(folder), self._check)

    def catch_up(self, deltas: list[Commit]) -> None:
        """Goes as far along a chain as it can, and builds few predictors on the way.

        It raises nothing: `apply` tells what is wrong with the next delta.
        """
        while deltas:
            count = _batch_length(deltas)
            if not self._takes(deltas[:count]):
                # A version that is refused may be followed by one that passes.
                if count == len(deltas) or not self._takes(deltas):
                    self._take_most(deltas[:count])
                return
            deltas = deltas[count:]

    def _take_most(self, deltas: list[Commit]) -> None:
        """For a chain that fails: steps back from its end in growing strides, and then bisects."""
        taken, failing, stride = 0, len(deltas), 1
        while failing - taken > 1:
            end = max(failing - stride, (taken + failing) // 2)
            stride *= 2
            if self._takes(deltas[taken:end]):
                taken = end
            else:
                failing = end

    def _takes(self, deltas: list[Commit]) -> bool:
        with self._noting_setback(), self._switching():
            self._native.apply_deltas([one.native for one in deltas], self._check)
            return True
        return False

    @contextmanager
    def _noting_setback(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.setback = str(error) or type(error).__name__


class ServedCheckpoint(SavedModel):
    """A checkpoint's rows, without their optimizer state."""

    def __init__(self, commit: Commit, partition: KeyPartition, threads: int | None) -> None:
        native = commit.native
        # First, so that no table is loaded for a version that is refused. It is parsed again, since
        # a catalog's commits have no notes.
        predictor = _predictor_of(Commit(native), native.tensors(), native.graph())
        super().__init__(commit, partition, threads)
        self._predictors = {self.version(): predictor}

    def is_like(self, commit: Commit) -> bool:
        """Whether that is a checkpoint of the same tables, widths and dtypes."""
        return self._native.is_like(commit.native)

    def apply(self, commit: Commit) -> bool:
        """Switches to one that it is like. Returns whether some table had to be loaded anew."""
        with self._switching():
            return self._native.apply_checkpoint(commit.native, self._check)


def _predictor_of(commit: Commit, tensors: bytes, graph: bytes) -> Predictor:
    try:
        return Predictor.for_serving(commit, tensors, graph)
    except CheckpointError as error:
        raise RefusedVersionError(str(error)) from None


def _batch_length(deltas: list[Commit]) -> int:
    """How many of the first deltas are taken together. It is 0 only if there are none."""
    total = 0
    for count, delta in enumerate(deltas):
        layers = [layer for table in delta.manifest["tables"].values() for layer in table["layers"]]
        total += sum(map(layer_bytes, layers))
        if count and total > _BATCH_BYTES:
            return count
    return len(deltas)
