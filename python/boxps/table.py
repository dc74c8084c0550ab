"""The embedding table, used by raw key."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from boxps import _arguments, _core

if TYPE_CHECKING:
    import pyarrow as pa

MAX_SLOT = 2**31 - 1


class Table:
    """A map from uint64 key to row. Get one from `BoxWrapper.table`; it outlives the wrapper.

    Any number of threads may call it at once. While a pass is open, everything but `len` and
    `stats` raises `StateError`. An int64 key names the uint64 key with the same bits.
    """

    def __init__(self, native: _core.Table) -> None:
        if not isinstance(native, _core.Table):
            raise TypeError("a Table is not made directly; use boxps.BoxWrapper(...).table")
        self._native = native
        self._width = native.embedx_dim + native.expand_embed_dim

    def __len__(self) -> int:
        """The number of keys that have been pushed and not removed."""
        return len(self._native)

    def pull(self, keys: ArrayLike) -> NDArray[np.float32]:
        """Rows [n, 3 + D + E]: show, click, embed_w, embedx, expand. An unknown key gives zeros."""
        keys = _arguments.bits("keys", keys)
        rows = np.empty((len(keys), 3 + self._width), np.float32)
        self._native.pull(keys, rows)
        return rows

    def push(
        self,
        keys: ArrayLike,
        grads: ArrayLike,
        *,
        shows: ArrayLike | None = None,
        clicks: ArrayLike | None = None,
        slots: ArrayLike | None = None,
    ) -> None:
        """Updates the keys, creating those that are new. A repeated key is summed first.

        Args:
            keys: n keys.
            grads: [n, 1 + D + E], the gradients of the *summed* loss for embed_w, embedx, expand.
            shows: n counts to add; one each by default.
            clicks: n counts to add; none by default.
            slots: n slot numbers to store in the rows.

        Raises:
            DataError: A gradient or count is not finite or out of range. Nothing has changed.
        """
        keys = _arguments.bits("keys", keys)
        grads = _arguments.floats("grads", grads, np.float32, 2)
        if grads.shape != (shape := (len(keys), 1 + self._width)):
            raise ValueError(f"grads must have shape {shape} (keys, 1 + D + E), not {grads.shape}")
        if slots is not None:
            slots = _arguments.bits("slots", slots)
            if slots.max(initial=0) > MAX_SLOT:
                raise ValueError(f"slots must be from 0 to {MAX_SLOT}")
        self._native.push(
            keys,
            grads,
            None if shows is None else _arguments.floats("shows", shows, np.float64, 1),
            None if clicks is None else _arguments.floats("clicks", clicks, np.float64, 1),
            None if slots is None else slots.astype(np.uint32),
        )

    def remove(self, keys: ArrayLike) -> int:
        """Removes the keys, and returns how many of them existed."""
        return self._native.remove(_arguments.bits("keys", keys))

    def to_arrow(self) -> pa.Table:
        """A copy of every row at one moment, sorted by key. `docs/table.md` lists the columns."""
        import pyarrow as pa

        return pa.table(
            {
                name: pa.FixedSizeListArray.from_arrays(values.reshape(-1), values.shape[1])
                if values.ndim == 2
                else values
                for name, values in self._native.snapshot().items()
            }
        )

    def fingerprint(self) -> str:
        """A hex digest of all keys, counts, weights and optimizer state, in whatever order."""
        return self._native.fingerprint()

    def stats(self) -> dict[str, int]:
        """Counters: `keys`, `vectors`, `reserved_rows`, `bytes` and `skipped_pushes`."""
        return self._native.stats()

    def __repr__(self) -> str:
        dims = f"{self._native.embedx_dim} + {self._native.expand_embed_dim}"
        return f"<boxps.Table of {len(self)} keys, dim {dims}>"
