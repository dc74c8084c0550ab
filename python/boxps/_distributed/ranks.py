"""The core's collective calls, for Python values. An error on any rank is raised on all.

The protocol is the core's, in `src/distributed`. Values travel as JSON or as plain arrays, and
never as pickles.
"""

import json
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from boxps import _core, _failures, errors
from boxps._distributed.operations import Op

T = TypeVar("T")
Item = TypeVar("Item")


class Transport(Protocol):
    """Carries the messages. The one that `transport.py` has needs torch, and one rank does not."""

    rank: int
    count: int

    def all_to_all(
        self,
        channel: int,
        what: str,
        words: NDArray[np.uint32],
        send_counts: list[int],
        recv_counts: list[int],
    ) -> NDArray[np.uint32]: ...
    def sum(self, what: str, values: NDArray[np.float64]) -> NDArray[np.float64]: ...
    def all_reduce(self, op: Op, values: T) -> T: ...
    def broadcast(self, op: Op, values: T) -> T: ...
    def identify_gpu(self, ordinal: int | None) -> str | None: ...
    def use_gpus(self, gpus: list[str | None], ordinal: int | None) -> bool: ...
    def allocate_on_gpu(self, words: int) -> tuple[Any, int, int, int]: ...
    def all_to_all_on_gpu(
        self, what: str, words: Any, send_counts: list[int], recv_counts: list[int]
    ) -> tuple[Any, int, int, int]: ...


class Ranks:
    def __init__(self, transport: Transport | None = None) -> None:
        self._transport = transport
        # A call of several exchanges holds it throughout, so that no other thread's come between.
        self.lock = threading.RLock()
        self.rank = transport.rank if transport else 0
        self.count = transport.count if transport else 1
        self.is_alone = self.count == 1
        self.is_root = self.rank == 0
        self.native: _core.Ranks | None = None
        if transport is not None:
            self.native = _core.Ranks(self.rank, self.count, transport.all_to_all, transport.sum)

    @property
    def transport(self) -> Transport:
        assert self._transport is not None
        return self._transport

    def all_or_error(self, op: Op, work: Callable[[], T]) -> T:
        """What `work` gives here, once it has succeeded on every rank."""
        if self.native is None:
            return work()
        result = self._report_failure_of(op, work)
        with self.lock:
            self.native.finish(op, None)
        return result

    def all_gather(self, op: Op, make: Callable[[], T]) -> list[T]:
        """What `make` gives on each rank. A tuple may come back as a list."""
        if self.is_alone:
            return [make()]
        message = self._report_failure_of(op, lambda: json.dumps(make()).encode())
        return list(map(json.loads, self._exchange(op, [message] * self.count)))

    def run_on_root(self, op: Op, make: Callable[[], T], root: int = 0) -> T:
        """What `make` gives on one rank, which alone calls it."""
        return self.all_gather(op, lambda: [make()] if self.rank == root else [])[root][0]

    def all_to_all(self, op: Op, parts: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        """Sends each rank its array, and returns theirs. All differ only in length."""
        if self.is_alone:
            return list(parts)
        received = self._exchange(op, [part.tobytes() for part in parts])
        first = parts[0]
        return [np.frombuffer(data, first.dtype).reshape(-1, *first.shape[1:]) for data in received]

    def map(self, op: Op, function: Callable[[Item], T], items: Sequence[Item]) -> list[T]:
        """The function of each item. The ranks share the work."""
        results: list[T] = []
        for start in range(0, len(items), self.count):
            own = items[start + self.rank : start + self.rank + 1]
            parts = self.all_gather(op, lambda: [function(item) for item in own])  # noqa: B023
            results += (result for part in parts for result in part)
        return results

    def check_same(self, op: Op, fields: dict[str, Any]) -> None:
        first, *others = self.all_gather(op, lambda: fields)
        for rank, other in enumerate(others, 1):
            for name in first | other:
                if first.get(name) != other.get(name):
                    raise ValueError(
                        f"{op.value} must be the same on all ranks, but {name} is "
                        f"{first.get(name)} on rank 0 and {other.get(name)} on rank {rank}"
                    )

    def _report_failure_of(self, op: Op, work: Callable[[], T]) -> T:
        assert self.native is not None
        try:
            return work()
        except Exception as error:
            with self.lock:
                self.native.finish(op, json.dumps(_failures.describe(error)))
            raise

    def _exchange(self, op: Op, parts: list[bytes]) -> list[bytes]:
        assert self.native is not None
        with self.lock:
            return self.native.exchange(op, parts)


ALONE = Ranks()


class Deferred:
    """Keeps an error until the ranks' next collective call, which the others are waiting in."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.error: Exception | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if self._ranks.is_alone or not isinstance(error, Exception):
            return False
        self.error = self.error or error
        return not isinstance(error, errors.RankError)

    def raise_on_all(self, op: Op) -> None:
        """Raises any rank's error. All ranks call it."""

        def check() -> None:
            if self.error is not None:
                raise self.error

        self._ranks.all_or_error(op, check)
