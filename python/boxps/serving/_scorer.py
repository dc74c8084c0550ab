"""`Scorer`: answers each request from one version, whichever protocol it came by."""

import threading
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from boxps import _core
from boxps._data.settings import KeyRule
from boxps._model.predictor import Predictor
from boxps._model.skew.verdict import SlotVerdict
from boxps._slot import Slot
from boxps.serving import _requests, _wire
from boxps.serving._connection import Deadline
from boxps.serving._peers import OtherVersionError, Peers
from boxps.serving._served import LiveTables, SavedModel
from boxps.serving._skew import SkewWatch
from boxps.serving._watcher import Watcher

T = TypeVar("T")

_COUNTERS = (
    *("pulls", "pulled_keys", "pushes", "pushed_keys", "predicts", "predicted_records"),
    *("errors", "deltas", "swaps", "refused"),
)
# How long a request waits for the other tasks to answer, and to reach one version.
_PEER_SECONDS = 8


class Scored(NamedTuple):
    request: _core.Request
    # [records, labels].
    predictions: NDArray[np.float32]
    labels: list[str]
    version: str


class Column(NamedTuple):
    name: str
    # An id is hashed, and a key is taken as it is.
    kind: Literal["id", "key", "number"]
    # `None` if a record may have any number of values.
    width: int | None


class Signature(NamedTuple):
    version: str
    columns: list[Column]
    labels: list[str]


class SlotCounts(NamedTuple):
    keys: int
    unknown: int


class Scorer:
    """Any number of threads may share it."""

    def __init__(self, source: LiveTables | Watcher, peers: Peers | None) -> None:
        self._source = source
        self._peers = peers
        self._lock = threading.Lock()
        self._counters = Counter[str]()
        # By the slots that they count, which seldom differ between versions.
        self._key_counts: dict[tuple[str, ...], NDArray[np.uint64]] = {}
        self._skew = SkewWatch()

    @property
    def model(self) -> LiveTables | SavedModel:
        return self._source.model if isinstance(self._source, Watcher) else self._source

    def predict_json(self, body: bytes, version: str | None = None) -> bytes:
        """Raises `LookupError` unless `version` is `None` or the one served."""
        request, predictions, labels, version = self._predict(
            lambda predictor: predictor.reader.from_json(body, _wire.MAX_RECORDS), version
        )
        return request.reply(predictions.reshape(-1), labels, version)

    def predict_table(self, records: Any) -> Scored:
        """For an Arrow table from `_requests.read_table`."""

        def parse(predictor: Predictor) -> _core.Request:
            reader = predictor.reader
            return reader.from_arrow(_requests.checked(records, reader.columns))

        return self._predict(parse, None)

    def of_one_version(self, read: Callable[[LiveTables | SavedModel], T]) -> tuple[str, T]:
        """Reads again if a delta has been applied meanwhile."""
        while True:
            model = self.model
            version = model.version()
            values = read(model)
            if model.version() == version:
                return version, values

    def signature(self) -> Signature:
        version, predictor = self.model.current()
        reader = predictor.reader
        found = [_column(slot, reader.key_rule(slot)) for slot in reader.slots.values()]
        columns = {one.name: one for one in found}
        return Signature(version, list(columns.values()), predictor.labels)

    def version(self) -> str:
        return self.model.version()

    def saved_at(self) -> float | None:
        model = self.model
        return None if isinstance(model, LiveTables) else model.saved_at()

    def count(self, **counts: int) -> None:
        with self._lock:
            self._counters.update(counts)

    def counters(self) -> Mapping[str, int]:
        with self._lock:
            counters = self._counters.copy()
        if isinstance(self._source, Watcher):
            counters.update(self._source.counters.copy())
        return {name: counters[name] for name in _COUNTERS}

    def faults(self) -> list[str]:
        return self._source.faults() if isinstance(self._source, Watcher) else []

    def key_counts(self) -> dict[str, int]:
        return self.model.rows.key_counts()

    def slot_counts(self) -> dict[str, SlotCounts]:
        """Since the start. A slot of a request's context counts once."""
        totals: dict[str, SlotCounts] = {}
        with self._lock:
            for slots, counts in self._key_counts.items():
                for slot, (keys, unknown) in zip(slots, counts.reshape(-1, 2), strict=True):
                    earlier = totals.get(slot, SlotCounts(0, 0))
                    totals[slot] = SlotCounts(
                        earlier.keys + int(keys), earlier.unknown + int(unknown)
                    )
        return totals

    def check_keys(self) -> dict[str, SlotVerdict]:
        """Of the latest requests. A slot that has newly gone wrong is logged."""
        model = self.model
        return {} if isinstance(model, LiveTables) else self._skew.check(*model.current())

    def poll_now(self) -> None:
        if isinstance(self._source, Watcher):
            self._source.wake()

    def _predict(self, parse: Callable[[Predictor], _core.Request], wanted: str | None) -> Scored:
        deadline = Deadline(_PEER_SECONDS)
        while True:
            model = self.model
            version, predictor = model.current()
            if wanted not in (None, version):
                raise LookupError(f"the only version that is served is {version}")
            request = parse(predictor)
            try:
                values, counts = predictor.predict(
                    request, partial(self._pull, model, version, deadline), self._skew.recent
                )
                break
            except OtherVersionError as error:
                if self.version() == version:
                    self.poll_now()
                    if not deadline.pause():
                        raise TimeoutError(str(error)) from None
        slots = predictor.embedded
        with self._lock:
            self._counters["predicts"] += 1
            self._counters["predicted_records"] += len(values)
            self._key_counts[slots] = self._key_counts.get(slots, 0) + counts
        return Scored(request, values, predictor.labels, version)

    def _pull(
        self,
        model: LiveTables | SavedModel,
        version: str,
        deadline: Deadline,
        keys: NDArray[np.uint64],
        table: str,
    ) -> NDArray[np.float32]:
        if self._peers is None:
            rows = model.rows.pull(keys, table)
        else:
            pull_own = partial(model.rows.pull, table=table)
            rows = self._peers.pull(keys, table, version, deadline, pull_own)
        if model.version() != version:
            raise OtherVersionError("a delta has been applied meanwhile")
        return rows


def _column(slot: Slot, rule: KeyRule) -> Column:
    name = slot.column or slot.name
    if slot.dtype == "float32":
        return Column(name, "number", slot.dense)
    return Column(name, "key" if rule == "raw" else "id", slot.dense)
