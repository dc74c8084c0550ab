"""Takes a table's calls by raw key to the keys' owners."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxps import _core
from boxps._distributed.operations import Op
from boxps._distributed.ranks import Ranks


class Update(NamedTuple):
    keys: NDArray[np.uint64]
    grads: NDArray[np.float32]
    shows: NDArray[np.float64] | None
    clicks: NDArray[np.float64] | None
    slots: NDArray[np.uint32] | None


# What the core takes a missing column for.
_DEFAULTS = (np.float64(1), np.float64(0), np.uint32(2**32 - 1))


class Route:
    """One rank's keys, by owner. `keys` are those of all ranks that this one owns."""

    def __init__(self, ranks: Ranks, op: Op, keys: NDArray[np.uint64]) -> None:
        owners = _core.owners(keys, ranks.count)
        self._ranks = ranks
        self._op = op
        self._order = np.argsort(owners, kind="stable")
        self._ends = np.bincount(owners, minlength=ranks.count).cumsum()[:-1]
        parts = self._send(keys)
        self.keys = np.concatenate(parts)
        self._origins = np.cumsum(list(map(len, parts)))[:-1]

    def to_owners(self, values: NDArray[Any]) -> NDArray[Any]:
        """From a row for each key given, to one for each of `keys`."""
        return np.concatenate(self._send(values))

    def from_owners(self, values: NDArray[Any], out: NDArray[Any]) -> None:
        by_owner = self._ranks.all_to_all(self._op, np.split(values, self._origins))
        out[self._order] = np.concatenate(by_owner)

    def _send(self, values: NDArray[Any]) -> list[NDArray[Any]]:
        return self._ranks.all_to_all(self._op, np.split(values[self._order], self._ends))


class ShardedRows:
    """The calls of the core's table, on the keys of all ranks."""

    def __init__(self, table: _core.Table, ranks: Ranks) -> None:
        self._table = table
        self._ranks = ranks

    def pull(self, keys: NDArray[np.uint64], out: NDArray[np.float32]) -> None:
        def pull_own() -> NDArray[np.float32]:
            rows = np.empty((len(route.keys), out.shape[1]), np.float32)
            self._table.pull(route.keys, rows)
            return rows

        with self._ranks.lock:
            route = Route(self._ranks, op := Op.TABLE_PULL, keys)
            route.from_owners(self._ranks.all_or_error(op, pull_own), out)

    def push(self, update: Update) -> None:
        """One update from the gradients of all ranks, unless any is bad."""
        op = Op.TABLE_PUSH
        keys, grads, *counts = update
        with self._ranks.lock:
            if not all(self._ranks.all_gather(op, lambda: self._table.accepts(update))):
                return
            route = Route(self._ranks, op, keys)
            columns = [
                np.full(len(keys), default) if column is None else column
                for column, default in zip(counts, _DEFAULTS, strict=True)
            ]
            own = Update(route.keys, *map(route.to_owners, [grads, *columns]))
            self._ranks.all_or_error(op, lambda: self._table.push(own))

    def remove(self, keys: NDArray[np.uint64]) -> int:
        with self._ranks.lock:
            own = Route(self._ranks, op := Op.TABLE_REMOVE, keys).keys
            return sum(self._ranks.all_gather(op, lambda: self._table.remove(own)))
