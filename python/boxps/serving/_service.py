"""The Flight service: it checks each request, and answers it from the model."""

import hmac
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import flight

from boxps import _arguments, _failures
from boxps._engine import arrow
from boxps._model.scoring.features import PULLED_SCALARS
from boxps._model.skew.verdict import result_fields
from boxps.errors import StateError
from boxps.serving import _requests, _wire
from boxps.serving._scorer import Scorer
from boxps.serving._served import KeyPartition, LiveTables
from boxps.serving._wire import Action, Reply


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
        scorer: Scorer,
        partition: KeyPartition,
        token: str | None,
        certificates: list[tuple[bytes, bytes]],
    ) -> None:
        self._scorer = scorer
        self._partition = partition
        self._table_actions: dict[str, Callable[[pa.Buffer, str], Reply]] = {
            "pull": self._pull,
            "push": self._push,
        }
        self._model_actions: dict[str, Callable[[pa.Buffer], Reply]] = {
            "predict": self._predict,
            "status": self._status,
            "poll": self._poll,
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
            self._scorer.count(errors=1)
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
        size = 4 * len(keys) * (PULLED_SCALARS + self._scorer.model.rows.width_of(table))
        _wire.check_size("the reply's size in bytes", size, _wire.MAX_REPLY_BYTES)
        with self._unless_busy():
            version, rows = self._scorer.of_one_version(lambda model: model.rows.pull(keys, table))
        self._scorer.count(pulls=1, pulled_keys=len(keys))
        return Reply({"version": version, "width": rows.shape[1]}, rows.reshape(-1))

    def _push(self, body: pa.Buffer, table_name: str) -> Reply:
        if not isinstance(live := self._scorer.model, LiveTables):
            raise StateError("this server serves a folder, which is read-only")
        rows = live.rows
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
        self._scorer.count(pushes=1, pushed_keys=len(keys))
        return Reply({"version": live.version()})

    def _predict(self, body: pa.Buffer) -> Reply:
        scored = self._scorer.predict_table(_requests.read_table(body, _wire.MAX_RECORDS))
        header = {"version": scored.version, "labels": scored.labels}
        return Reply(header, scored.predictions.reshape(-1))

    def _status(self, body: pa.Buffer) -> Reply:
        scorer = self._scorer
        version, keys = scorer.of_one_version(lambda model: model.rows.key_counts())
        status = {
            "version": version,
            "keys": sum(keys.values()),
            "tables": keys,
            **self._partition._asdict(),
            "counters": scorer.counters(),
            "faults": scorer.faults(),
            **result_fields(scorer.check_keys()),
        }
        return Reply(status)

    def _poll(self, body: pa.Buffer) -> Reply:
        self._scorer.poll_now()
        return Reply({"version": self._scorer.version()})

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
