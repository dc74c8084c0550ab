"""The Flight service: it checks each request, and answers it from the model."""

import hmac
import json
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import flight

from boxps import _arguments, _failures
from boxps._engine import arrow
from boxps._slot import DEFAULT_TABLE
from boxps.errors import StateError
from boxps.serving import _requests, _wire
from boxps.serving._rows import PULLED_SCALARS
from boxps.serving._served import KeyPartition, LiveTables, SavedModel
from boxps.serving._watcher import Watcher
from boxps.serving._wire import Action, Reply

T = TypeVar("T")

_COUNTERS = (
    *("pulls", "pulled_keys", "pushes", "pushed_keys", "predicts", "predicted_records"),
    *("errors", "deltas", "swaps", "refused"),
)


class _TokenCheck(flight.ServerMiddlewareFactory):  # type: ignore[misc]
    def __init__(self, token: str) -> None:
        self._expected = f"Bearer {token}".encode()

    def start_call(self, info: Any, headers: dict[str, list[str]]) -> None:
        given = headers.get("authorization", [""])[0].encode()
        if not hmac.compare_digest(given, self._expected):
            raise flight.FlightUnauthenticatedError("the token is missing or wrong")


class Service(flight.FlightServerBase):  # type: ignore[misc]
    """It listens from the moment that it is made."""

    def __init__(
        self,
        location: str,
        source: LiveTables | Watcher,
        partition: KeyPartition,
        token: str | None,
        certificates: list[tuple[bytes, bytes]],
    ) -> None:
        self._source = source
        self._partition = partition
        self._counters = Counter[str]()
        self._counters_lock = threading.Lock()
        self._table_actions: dict[str, Callable[[pa.Buffer, str], Reply]] = {
            "pull": self._pull,
            "push": self._push,
        }
        self._model_actions: dict[str, Callable[[pa.Buffer], Reply]] = {
            "predict": self._predict,
            "status": self._status,
        }
        self._actions = [*self._table_actions, *self._model_actions]
        middleware = {} if token is None else {"token": _TokenCheck(token)}
        super().__init__(location, tls_certificates=certificates, middleware=middleware)

    def list_actions(self, context: Any) -> list[tuple[str, str]]:
        return [(name, "") for name in self._actions]

    def do_action(self, context: Any, action: Any) -> list[Any]:
        try:
            header, values = self._answer(action.type, action.body)
        except _failures.KINDS as error:
            self._count(errors=1)
            is_busy = isinstance(error, _wire.BusyError)
            kind = flight.FlightUnavailableError if is_busy else flight.FlightServerError
            raise kind(str(error)[:200], _wire.describe(error)) from None
        return [json.dumps(header).encode(), *([] if values is None else [pa.py_buffer(values)])]

    def _answer(self, type: str, body: pa.Buffer) -> Reply:
        name, table = Action.parse(type)
        if name not in self._table_actions and type not in self._model_actions:
            raise ValueError(_wire.UNKNOWN_ACTION + ", ".join(self._actions))
        _wire.check_size("the request's size in bytes", body.size)
        if name in self._table_actions:
            return self._table_actions[name](body, table)
        return self._model_actions[name](body)

    def _pull(self, body: pa.Buffer, table: str) -> Reply:
        if body.size % 8:
            raise ValueError(f"keys have 8 bytes each, and the request has {body.size}")
        keys = self._check_owned(np.require(np.frombuffer(body, np.uint64), None, "A"))
        size = 4 * len(keys) * (PULLED_SCALARS + self._model.rows.width_of(table))
        _wire.check_size("the reply's size in bytes", size, _wire.MAX_REPLY_BYTES)
        with self._unless_busy():
            version, rows = self._of_one_version(lambda model: model.rows.pull(keys, table))
        self._count(pulls=1, pulled_keys=len(keys))
        return Reply({"version": version, "width": rows.shape[1]}, rows.reshape(-1))

    def _push(self, body: pa.Buffer, table_name: str) -> Reply:
        if not isinstance(self._source, LiveTables):
            raise StateError("this server serves a folder, which is read-only")
        rows = self._source.rows
        target = rows.table(table_name)
        table = _requests.read_table(body, _wire.MAX_REQUEST_BYTES // 8)
        names = table.column_names
        known = {"key", "grad", "show", "click", "slot"}
        if not {"key", "grad"} <= set(names) <= known or len(set(names)) < len(names):
            raise ValueError(
                "a push has the columns key and grad, and may have show, click and slot"
            )
        table = _requests.checked(table)
        columns = {name: arrow.flat(name, table[name]) for name in names}
        declared = getattr(table["grad"].type, "list_size", 1 + rows.width_of(table_name))
        width = len(columns["grad"]) // len(table) if len(table) else declared
        keys = self._check_owned(_arguments.bits("keys", columns["key"]))
        with self._unless_busy():
            target.push(
                keys,
                columns["grad"].reshape(len(table), width),
                **{f"{name}s": columns.get(name) for name in ("show", "click", "slot")},
            )
        self._count(pushes=1, pushed_keys=len(keys))
        return Reply({"version": self._source.version()})

    def _predict(self, body: pa.Buffer) -> Reply:
        if self._partition.tasks > 1:
            raise StateError(
                "only a server that has all the keys predicts, and this one has only some"
            )
        records = _requests.read_table(body, _wire.MAX_RECORDS)

        def predict(model: LiveTables | SavedModel) -> NDArray[np.float32]:
            predictor = model.predictor()
            checked = _requests.checked(records, predictor.columns)
            return predictor.predict_records(checked, partial(model.rows.pull, table=DEFAULT_TABLE))

        version, scores = self._of_one_version(predict)
        self._count(predicts=1, predicted_records=len(scores))
        return Reply({"version": version}, scores)

    def _status(self, body: pa.Buffer) -> Reply:
        source = self._source
        with self._counters_lock:
            counters = self._counters.copy()
        if isinstance(source, Watcher):
            counters.update(source.counters.copy())
        version, keys = self._of_one_version(lambda model: model.rows.key_counts())
        status = {
            "version": version,
            "keys": sum(keys.values()),
            "tables": keys,
            **self._partition._asdict(),
            "counters": {name: counters[name] for name in _COUNTERS},
            "faults": source.faults() if isinstance(source, Watcher) else [],
        }
        return Reply(status)

    @property
    def _model(self) -> LiveTables | SavedModel:
        return self._source.model if isinstance(self._source, Watcher) else self._source

    def _of_one_version(self, read: Callable[[LiveTables | SavedModel], T]) -> tuple[str, T]:
        """Reads again if a delta has been applied meanwhile."""
        while True:
            model = self._model
            version = model.version()
            values = read(model)
            if model.version() == version:
                return version, values

    def _check_owned(self, keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
        """Another task's key would pull as zeros, and hide that a client has the wrong cluster."""
        task, tasks = self._partition
        if tasks > 1 and len(others := keys[~self._partition.owns(keys)]):
            raise ValueError(f"key {others[0]} does not belong to task {task} of {tasks}")
        return keys

    @contextmanager
    def _unless_busy(self) -> Iterator[None]:
        try:
            yield
        except StateError as error:
            raise _wire.BusyError(f"the server is busy: {error}") from None

    def _count(self, **counts: int) -> None:
        with self._counters_lock:
            self._counters.update(counts)
