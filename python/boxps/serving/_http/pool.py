"""Threads that do the blocking work, so that the event loop always answers."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from queue import SimpleQueue
from typing import TypeAlias

from boxps.serving._http import limits
from boxps.serving._http.replies import Reply

Work: TypeAlias = Callable[[], Reply]


class Pool:
    """`run_in_executor` would cost a second future, its locks, and one more turn of the loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop, threads: int) -> None:
        self._loop = loop
        self._size = threads
        self._queue = SimpleQueue[tuple[Work, asyncio.Future[Reply]] | None]()
        # When each unfinished job came, oldest first. Only the loop's thread uses it.
        self._arrivals: dict[asyncio.Future[Reply], float] = {}

    def __len__(self) -> int:
        return len(self._arrivals)

    def start(self) -> None:
        for _ in range(self._size):
            threading.Thread(target=self._serve, name="boxps-http-worker", daemon=True).start()

    def stop(self) -> None:
        for _ in range(self._size):
            self._queue.put(None)

    def is_full(self) -> bool:
        waiting = len(self._arrivals) - self._size
        if waiting <= 0:
            return False
        first = next(islice(self._arrivals.values(), self._size, None))
        return waiting >= limits.MAX_WAITING or time.monotonic() - first > limits.MAX_WAIT_SECONDS

    def submit(self, work: Work) -> asyncio.Future[Reply]:
        """The work must not raise."""
        future = self._loop.create_future()
        self._arrivals[future] = time.monotonic()
        self._queue.put((work, future))
        return future

    def _serve(self) -> None:
        while job := self._queue.get():
            work, future = job
            if not future.cancelled():
                reply = work()
                # The loop is closed if this job has outlasted the grace period.
                with suppress(RuntimeError):
                    self._loop.call_soon_threadsafe(self._finish, future, reply)
                del reply
            # An idle thread would keep its last body.
            del job, work, future

    def _finish(self, future: asyncio.Future[Reply], reply: Reply) -> None:
        del self._arrivals[future]
        if not future.cancelled():
            future.set_result(reply)
