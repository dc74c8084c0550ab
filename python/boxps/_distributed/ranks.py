"""Calls that all ranks make together. An error on any rank is raised on all.

Values travel as JSON or as plain arrays, and never as pickles. `what` names a call in errors.
"""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from boxps import _core, _failures, errors

if TYPE_CHECKING:
    from boxps._distributed.transport import Transport

T = TypeVar("T")
Item = TypeVar("Item")


class Ranks:
    def __init__(self, transport: Transport | None = None) -> None:
        self._transport = transport
        # A call of several exchanges holds it throughout, so that no other thread's come between.
        self.calling = threading.RLock()
        self.rank, self.count = (transport.rank, transport.count) if transport else (0, 1)
        self.is_alone, self.is_first = self.count == 1, self.rank == 0
        self.native: _core.Ranks | None = None
        if transport is not None:
            self.native = _core.Ranks(self.rank, self.count, transport.all_to_all, transport.sum)

    @property
    def transport(self) -> Transport:
        assert self._transport is not None
        return self._transport

    def gather(self, what: str, make: Callable[[], T]) -> list[T]:
        """What `make` gives on each rank. A tuple may come back as a list."""
        if self.is_alone:
            return [make()]
        failure = None
        try:
            message = json.dumps([make(), None])
        except Exception as error:
            failure, message = error, json.dumps([None, _failures.describe(error)])
        replies = list(map(json.loads, self._exchange(what, [message.encode()] * self.count)))
        if failure is not None:
            raise failure
        for rank, (_, fields) in enumerate(replies):
            if fields is not None:
                suffix = f" (on rank {rank})"
                raise _failures.revive(fields, suffix) or errors.RankError(
                    f"{fields['error']}: {fields['message']}{suffix}"
                )
        return [value for value, _ in replies]

    def together(self, what: str, work: Callable[[], T]) -> T:
        """What `work` gives here, once it has succeeded everywhere."""
        results: list[T] = []
        self.gather(what, lambda: results.append(work()))
        return results[0]

    def decide(self, what: str, make: Callable[[], T], rank: int = 0) -> T:
        """What `make` gives on one rank, which alone calls it."""
        return self.gather(what, lambda: [make()] if self.rank == rank else [])[rank][0]

    def map(self, what: str, function: Callable[[Item], T], items: Sequence[Item]) -> list[T]:
        """The function of each item. The ranks share the work."""
        results: list[T] = []
        for start in range(0, len(items), self.count):
            own = items[start + self.rank : start + self.rank + 1]
            parts = self.gather(what, lambda: [function(item) for item in own])  # noqa: B023
            results += (result for part in parts for result in part)
        return results

    def check_same(self, what: str, fields: dict[str, Any]) -> None:
        first, *others = self.gather(what, lambda: fields)
        for rank, other in enumerate(others, 1):
            for name in first | other:
                if first.get(name) != other.get(name):
                    raise ValueError(
                        f"{what} must be the same on all ranks, but {name} is "
                        f"{first.get(name)} on rank 0 and {other.get(name)} on rank {rank}"
                    )

    def trade(self, what: str, parts: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        """Sends each rank its array, and returns theirs. All differ only in length."""
        if self.is_alone:
            return list(parts)
        received = self._exchange(what, [part.tobytes() for part in parts])
        dtype, shape = parts[0].dtype, parts[0].shape[1:]
        return [np.frombuffer(data, dtype).reshape(-1, *shape) for data in received]

    def _exchange(self, what: str, parts: list[bytes]) -> list[bytes]:
        assert self.native is not None
        with self.calling:
            return self.native.exchange(what, parts)


ALONE = Ranks()


class Deferred:
    """Keeps an error until the ranks next meet. Until then, the others count on this one."""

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

    def meet(self, what: str) -> None:
        """Raises any rank's error."""

        def check() -> None:
            if self.error is not None:
                raise self.error

        self._ranks.together(what, check)
