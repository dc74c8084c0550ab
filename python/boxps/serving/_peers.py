"""The other tasks of a cluster, from which a task pulls the rows that it needs to predict."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from boxps import _core, _failures
from boxps.serving._connection import Connection, Deadline
from boxps.serving._served import KeyPartition
from boxps.serving._wire import CALLS_PER_TASK, Action, Reply


class OtherVersionError(Exception):
    """Some rows are not of the version that is being scored."""


class Peers:
    """`targets` are those of all tasks, this one's included."""

    def __init__(
        self,
        targets: list[str],
        partition: KeyPartition,
        token: str | None,
        tls_roots: bytes | None,
    ) -> None:
        self._partition = partition
        self._tasks = {
            task: Connection(target, token, tls_roots)
            for task, target in enumerate(targets)
            if task != partition.task
        }
        self._pool = ThreadPoolExecutor(CALLS_PER_TASK * len(targets), "boxps-peer")

    def pull(
        self,
        keys: NDArray[np.uint64],
        table: str,
        version: str,
        deadline: Deadline,
        pull_own: Callable[[NDArray[np.uint64]], NDArray[np.float32]],
    ) -> NDArray[np.float32]:
        distinct, places = np.unique(keys, return_inverse=True)
        owners = _core.owners(distinct, self._partition.tasks)
        action = Action("pull", table)
        calls = {
            task: self._pool.submit(self._call, task, action, owned, deadline)
            for task in self._tasks
            if len(owned := distinct[owners == task])
        }
        is_own = owners == self._partition.task
        own = pull_own(distinct[is_own])
        rows = np.empty((len(distinct), own.shape[1]), np.float32)
        rows[is_own] = own
        for task, call in calls.items():
            header, values = call.result()
            if header["version"] != version:
                # It may be the one that is behind. If not, or if it fails, nothing is lost.
                with suppress(OSError):
                    self._call(task, Action("poll"), b"", deadline)
                raise OtherVersionError(
                    f"task {task} serves version {header['version']}, and this one {version}"
                )
            rows[owners == task] = np.frombuffer(values, np.float32).reshape(-1, own.shape[1])
        return rows.take(places, 0)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        for task in self._tasks.values():
            task.close()

    def _call(self, task: int, action: Action, body: object, deadline: Deadline) -> Reply:
        try:
            return self._tasks[task].call(action, body, deadline)
        except TimeoutError:
            raise
        # Whatever the other task objects to, the request that this one got is not at fault.
        except _failures.KINDS as error:
            raise ConnectionError(f"task {task} has some of the rows, but: {error}") from None
