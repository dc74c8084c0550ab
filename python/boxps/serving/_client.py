"""`Client`: a model's tables over the tasks of a job."""

from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from boxps import _arguments, _core
from boxps._data.fs.paths import AnyPath
from boxps._slot import DEFAULT_TABLE
from boxps.errors import StateError
from boxps.serving import _forks, _wire
from boxps.serving._definition import Cluster, ServerDef, split_address, tasks_of
from boxps.serving._wire import CALLS_PER_TASK, Action, Reply
from boxps.wrapper import BoxWrapper


class Client:
    """Calls a server, or all tasks of a job as one. Any number of threads may share it.

    Args:
        target: A server's `target`; a list of them in the tasks' order; a cluster; a `ServerDef`.
        job_name: The job to call, in a cluster of several.
        timeout: The most seconds that a call takes, retries included.
        token: The servers'.
        tls_roots: A PEM file of the certificates to trust. With it, a bare address means TLS.
    """

    def __init__(
        self,
        target: str | Sequence[str] | Cluster | ServerDef,
        *,
        job_name: str | None = None,
        timeout: float = 10.0,
        token: str | None = None,
        tls_roots: AnyPath | None = None,
    ) -> None:
        from boxps.serving._connection import Connection

        _arguments.number("timeout", timeout)
        if not 0 < timeout <= 1e8:
            raise ValueError(f"timeout must be above 0 and finite, not {timeout}")
        path = None if tls_roots is None else _arguments.local_path("tls_roots", tls_roots)
        roots = None if path is None else Path(path).read_bytes()
        self._timeout = timeout
        targets = [_as_target(one, roots is not None) for one in _addresses(target, job_name)]
        self._tasks = [Connection(one, _wire.check_token(token), roots) for one in targets]
        self._pool = ThreadPoolExecutor(CALLS_PER_TASK * len(targets), "boxps-client")
        self._is_closed = False
        self._turns = count()

    def pull(self, keys: ArrayLike, *, table: str = DEFAULT_TABLE) -> NDArray[np.float32]:
        """Rows [n, 3 + D + E] of that table, all of one version, as `Table.pull` gives them."""
        return self.pull_versioned(keys, table=table)[0]

    def pull_versioned(
        self, keys: ArrayLike, *, table: str = DEFAULT_TABLE
    ) -> tuple[NDArray[np.float32], str]:
        """The rows, and the version that all of them are of. All tables share one version."""
        action = _on_table("pull", table)
        keys = _arguments.bits("keys", keys)
        places = self._partition_keys(keys)
        replies = self._call_until_versions_agree(
            action, {task: keys[at] for task, at in places.items()}
        )
        header = next(iter(replies.values())).header
        rows = np.empty((len(keys), header["width"]), np.float32)
        for task, (_, values) in replies.items():
            rows[places[task]] = np.frombuffer(values, np.float32).reshape(-1, header["width"])
        return rows, header["version"]

    def push(
        self,
        keys: ArrayLike,
        grads: ArrayLike,
        *,
        shows: ArrayLike | None = None,
        clicks: ArrayLike | None = None,
        slots: ArrayLike | None = None,
        table: str = DEFAULT_TABLE,
    ) -> None:
        """As `Table.push`. After a lost reply it is not sent again, so it never applies twice."""
        import pyarrow as pa

        action = _on_table("push", table)
        keys = _arguments.bits("keys", keys)
        grads = _arguments.floats("grads", grads, np.float32, 2)
        columns: dict[str, NDArray[Any]] = {"key": keys}
        for name, values in {"show": shows, "click": clicks}.items():
            if values is not None:
                columns[name] = _arguments.floats(f"{name}s", values, np.float64, 1)
        if slots is not None:
            columns["slot"] = _arguments.bits("slots", slots)
        if (
            any(len(values) != len(keys) for values in (grads, *columns.values()))
            or not grads.shape[1]
        ):
            raise ValueError(
                f"each array of a push must have one item for each of {len(keys)} keys"
            )
        if len(places := self._partition_keys(keys)) > 1:
            _validate_push(grads, columns)

        def encode(at: Any) -> Any:
            own = pa.FixedSizeListArray.from_arrays(grads[at].reshape(-1), grads.shape[1])
            return _as_ipc(
                pa.table({name: one[at] for name, one in columns.items()} | {"grad": own})
            )

        self._call(action, {task: encode(at) for task, at in places.items()}, self._deadline())

    def predict(self, records: Any) -> NDArray[np.float32]:
        """Each record's probability: [records], or with several labels [records, labels].

        `records` is a list of dicts, a dict of columns, a dataframe or an Arrow table.
        """
        from boxps._data.sources.frames import as_table

        if isinstance(records, list) and not records:
            # It has no columns either, which the server would refuse.
            return np.empty(0, np.float32)
        # Any task scores them, with the others' rows.
        request = {next(self._turns) % len(self._tasks): _as_ipc(as_table(records))}
        ((header, scores),) = self._call(Action("predict"), request, self._deadline()).values()
        predictions = np.frombuffer(scores, np.float32).copy()
        labels = len(header.get("labels", ()))
        return predictions.reshape(-1, labels) if labels > 1 else predictions

    def status(self) -> dict[str, Any]:
        """The `keys`, `counters`, `faults` and `warnings` of all tasks, and each one's in `tasks`.

        `tables` has the keys of each table. `version` is `None` while the tasks differ. A task
        also has each slot's `unknown_keys` in its latest requests, and `expected_unknown_keys`.
        """
        replies = self._call(
            Action("status"), dict.fromkeys(range(len(self._tasks)), b""), self._deadline()
        )
        tasks = [reply.header for reply in replies.values()]
        counters = Counter[str]()
        tables = Counter[str]()
        for task in tasks:
            tables.update(task.get("tables", {DEFAULT_TABLE: task["keys"]}))
            counters.update(task["counters"])
        versions = {task["version"] for task in tasks}
        return {
            "version": versions.pop() if len(versions) == 1 else None,
            "keys": sum(task["keys"] for task in tasks),
            "tables": dict(tables),
            "counters": dict(counters),
            "faults": [fault for task in tasks for fault in task["faults"]],
            "warnings": [warning for task in tasks for warning in task.get("warnings", [])],
            "tasks": tasks,
        }

    def close(self) -> None:
        """Closes the connections. Later calls raise `StateError`."""
        self._is_closed = True
        if _forks.is_in_child():
            return
        self._pool.shutdown()
        for task in self._tasks:
            task.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<boxps.Client of {', '.join(task.target for task in self._tasks)}>"

    def _deadline(self) -> Any:
        from boxps.serving._connection import Deadline

        return Deadline(self._timeout)

    def _partition_keys(self, keys: NDArray[np.uint64]) -> dict[int, Any]:
        """Where in `keys` those of each task are. A task that has none is not called."""
        if len(self._tasks) == 1 or not len(keys):
            return {0: slice(None)}
        owners = _core.owners(keys, len(self._tasks))
        return {
            int(task): np.flatnonzero(owners == task)
            for task in np.flatnonzero(np.bincount(owners))
        }

    def _call_until_versions_agree(
        self, action: Action, bodies: dict[int, Any]
    ) -> dict[int, Reply]:
        deadline = self._deadline()
        while True:
            replies = self._call(action, bodies, deadline)
            if len(versions := {header["version"] for header, _ in replies.values()}) == 1:
                return replies
            if not deadline.pause():
                raise TimeoutError(
                    f"the tasks still serve different versions: {', '.join(versions)}"
                )

    def _call(self, action: Action, bodies: dict[int, Any], deadline: Any) -> dict[int, Reply]:
        _forks.check()
        if self._is_closed:
            raise StateError("the client has been closed")
        for body in bodies.values():
            _wire.check_size("the request's size in bytes", memoryview(body).nbytes)
        first, *others = bodies

        def call(task: int) -> Reply:
            return self._tasks[task].call(action, bodies[task], deadline)

        if not others:
            return {first: call(first)}
        # All end before any error is raised, so that no part of a push lands after it.
        calls = {task: self._pool.submit(call, task) for task in bodies}
        errors = {task: error for task, one in calls.items() if (error := one.exception())}
        if errors and action.name == "push" and len(errors) < len(calls):
            error = next(iter(errors.values()))
            done = [task for task in calls if task not in errors]
            # Unlike a busy server's, this error must not invite another try.
            kind = TimeoutError if isinstance(error, _wire.BusyError) else type(error)
            raise kind(f"only task(s) {done} are known to have applied the push: {error}")
        return {task: one.result() for task, one in calls.items()}


def _on_table(name: str, table: str) -> Action:
    return Action(name, _arguments.instance("table", table, str))


def _validate_push(grads: NDArray[np.float32], columns: dict[str, NDArray[Any]]) -> None:
    """Raises what any task would, before another has applied its part."""
    box = BoxWrapper(0, device="cpu", threads=1, sharded=False)
    box.finalize()
    more = {f"{name}s": columns.get(name) for name in ("show", "click", "slot")}
    box.table.push(np.zeros(len(grads), np.uint64), np.abs(grads).max(1, keepdims=True), **more)


def _as_ipc(table: Any) -> Any:
    import pyarrow as pa

    # A server limits the number of batches. Not all dictionaries can be joined.
    if any(column.num_chunks > 1 for column in table.columns):
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowCapacityError):
            table = table.combine_chunks()
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def _addresses(
    target: str | Sequence[str] | Cluster | ServerDef, job_name: str | None
) -> list[str]:
    if isinstance(target, ServerDef):
        job_name = job_name or target.job_name
        target = target.cluster
    if isinstance(target, Mapping):
        if job_name is None and len(target) != 1:
            raise ValueError(f"job_name must be one of the cluster's jobs: {', '.join(target)}")
        return list(tasks_of(ServerDef(target, job_name or next(iter(target)))).values())
    if not (
        addresses := [target] if isinstance(target, str) else _arguments.names("target", target)
    ):
        raise ValueError("a client needs a server")
    return addresses


def _as_target(address: str, has_roots: bool) -> str:
    scheme, _, rest = address.rpartition("://")
    split_address(rest)
    if scheme not in ("", "grpc+tls", *(() if has_roots else ("grpc",))):
        schemes = "grpc+tls://, since tls_roots is given" if has_roots else "grpc:// or grpc+tls://"
        raise ValueError(f"a target starts with {schemes}, not {scheme}://")
    return f"{scheme or ('grpc+tls' if has_roots else 'grpc')}://{rest}"
