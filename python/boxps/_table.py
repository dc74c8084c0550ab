"""The embedding table, used by raw key."""

from __future__ import annotations

import math
import os
import warnings
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from boxps import _arguments, _core
from boxps._distributed.operations import Op
from boxps._distributed.rows import Update
from boxps._engine.table import TableHandle, sum_of_fingerprints
from boxps.errors import DataWarning
from boxps.optim import Optimizer

if TYPE_CHECKING:
    import pyarrow as pa

MAX_SLOT = 2**31 - 1

_COMMON_ACCESSOR = "CtrCommonAccessor"
# Whether each has the column order of the GPU parameter server.
_ACCESSORS = {_COMMON_ACCESSOR: False, "SparseAccessor": False, "CtrDymfAccessor": True}


class PaddleFormat(NamedTuple):
    # Whether the columns are in the order of the GPU parameter server.
    is_dymf: bool
    # `None` is the table's own.
    optimizer: Optimizer | None
    embedx_optimizer: Optimizer | None
    table_id: int


class Table:
    """A map from uint64 key to row. Get one from `BoxWrapper.table`; it outlives the wrapper.

    Any number of threads may call it at once. While a pass is open, everything but `len` and
    `stats` raises `StateError`. An int64 key names the uint64 key with the same bits.

    If it is sharded, `len`, `stats` and `to_arrow` are of this rank's keys. All ranks must make its
    other calls together and in one order, each with any keys.
    """

    def __init__(self, _handle: TableHandle) -> None:
        if not isinstance(_handle, TableHandle):
            raise TypeError("a Table is not made directly; use boxps.BoxWrapper(...).table")
        self._handle = _handle

    def __len__(self) -> int:
        """The number of keys that have been pushed and not removed."""
        return len(self._handle.native)

    def total_len(self) -> int:
        """The same, over all ranks."""
        return self._handle.total_len()

    def pull(self, keys: ArrayLike) -> NDArray[np.float32]:
        """Rows [n, 3 + D + E]: show, click, embed_w, embedx, expand. An unknown key gives zeros."""
        keys = _arguments.bits("keys", keys)
        rows = np.empty((len(keys), 3 + self._handle.width), np.float32)
        self._handle.rows().pull(keys, rows)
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
        if grads.shape != (shape := (len(keys), 1 + self._handle.width)):
            raise ValueError(f"grads must have shape {shape} (keys, 1 + D + E), not {grads.shape}")
        if slots is not None:
            slots = _arguments.bits("slots", slots)
            if slots.max(initial=0) > MAX_SLOT:
                raise ValueError(f"slots must be from 0 to {MAX_SLOT}")
        update = Update(
            keys,
            grads,
            None if shows is None else _arguments.floats("shows", shows, np.float64, 1),
            None if clicks is None else _arguments.floats("clicks", clicks, np.float64, 1),
            None if slots is None else slots.astype(np.uint32),
        )
        self._handle.rows().push(update)

    def remove(self, keys: ArrayLike) -> int:
        """Removes the keys, and returns how many of them existed."""
        return self._handle.rows().remove(_arguments.bits("keys", keys))

    def to_arrow(self) -> pa.Table:
        """A copy of every row at one moment, sorted by key.

        `docs/reference/embedding-table.md` lists the columns.
        """
        from boxps._engine import arrow

        return arrow.to_arrow(self._handle.native)

    def import_arrow(self, data: Any) -> int:
        """Adds rows, or replaces those of the same keys, and returns how many were given.

        Every rank must be given the same rows, and keeps those that it owns. A `DataWarning` tells
        of rows that the config's thresholds would leave out of exports, or evict. Give rows that
        have a `show` their `slot` too, or `--init` drops or moves them with slot 0.

        Args:
            data: An Arrow table or stream, or a dict of arrays or tensors, with any of `to_arrow`'s
                columns and at least `key`. Missing values are zeros; missing state starts afresh.

        Raises:
            DataError: A key is repeated, or a value is null or out of range. Nothing has changed.
        """
        from boxps._engine import arrow

        imported = arrow.import_arrow(self._handle.native, self._handle.ranks, data)
        if imported is None:
            return 0
        _warn_if_at_risk(imported)
        return imported.rows

    def import_paddle(
        self,
        dir: str | os.PathLike[str],
        *,
        accessor: str = _COMMON_ACCESSOR,
        optimizer: Optimizer | None = None,
        embedx_optimizer: Optimizer | None = None,
        table_id: int = 0,
        skip_bad_lines: bool = False,
    ) -> int:
        """As `import_arrow`, from the text files of a Paddle parameter server, plain or gzipped.

        Args:
            dir: The model's folder, which holds `000/`.
            accessor: Or `"SparseAccessor"`, or `"CtrDymfAccessor"`.
            optimizer: The rule that the files were trained with, if it is of another kind than the
                table's. Their optimizer state is then left behind.
            embedx_optimizer: The same for the vectors, if it is not `optimizer`.
            table_id: The number of the folder within `dir`.
            skip_bad_lines: Warn of them, as of rows that have diverged to `nan`, and continue.
        """
        folder = _arguments.local_path("dir", dir)
        skips = _arguments.flag("skip_bad_lines", skip_bad_lines)
        format = _paddle_format(accessor, optimizer, embedx_optimizer, table_id)
        imported = self._handle.ranks.all_or_error(
            Op.IMPORT_PADDLE,
            lambda: _core.import_paddle(self._handle.native, folder, format, skips),
        )
        if skipped := imported.skipped_lines:
            warnings.warn(f"skipped {skipped:,} bad line(s) in {dir}", stacklevel=2)
        _warn_if_at_risk(imported)
        return imported.rows

    def export_paddle(
        self,
        dir: str | os.PathLike[str],
        *,
        shard_num: int = 1000,
        accessor: str = _COMMON_ACCESSOR,
        optimizer: Optimizer | None = None,
        embedx_optimizer: Optimizer | None = None,
        table_id: int = 0,
    ) -> int:
        """Writes every row as Paddle's text, in a new `dir/000/`, and returns how many.

        `shard_num` must be that of the Paddle table. The other keywords are `import_paddle`'s.
        """
        self._handle.check_not_sharded("export_paddle")
        return _core.export_paddle(
            self._handle.native,
            _arguments.local_path("dir", dir),
            _paddle_format(accessor, optimizer, embedx_optimizer, table_id),
            _arguments.integer("shard_num", shard_num, 1),
        )

    def fingerprint(self) -> str:
        """A hex digest of all keys, counts, weights and optimizer state, in whatever order."""
        parts = self._handle.ranks.all_gather(Op.TABLE_FINGERPRINT, self._handle.native.fingerprint)
        return sum_of_fingerprints(parts)

    def stats(self) -> dict[str, int]:
        """Keys and bytes, in all and by tier, and other counters.

        `docs/reference/embedding-table.md` lists them.
        """
        return self._handle.native.stats()

    def __repr__(self) -> str:
        dims = f"{self._handle.native.embedx_dim} + {self._handle.native.expand_embed_dim}"
        return f"<boxps.Table of {len(self)} keys, dim {dims}>"


def handle_of(table: Table) -> TableHandle:
    return table._handle  # noqa: SLF001  The package's one way in.


def _warn_if_at_risk(imported: _core.Imported) -> None:
    risks = {
        "are left out of serving exports (base_threshold, delta_keep_days)": imported.unservable,
        "will be evicted by the next shrink (delete_threshold, delete_after_unseen_days)": (
            imported.evictable
        ),
    }
    if found := " and ".join(f"{count:,} {risk}" for risk, count in risks.items() if count):
        shows = imported.shows_to_last
        counts = f"a show of {shows:,.0f} or more" if math.isfinite(shows) else "enough clicks"
        remedy = f"{counts} and few unseen_days" if shows else "fewer unseen_days"
        warnings.warn(
            f"of {imported.rows:,} imported rows, {found}, unless training sees them first; to "
            f"keep them, import them with {remedy}, or relax those settings",
            DataWarning,
            stacklevel=3,
        )


def _paddle_format(
    accessor: str, embed: Optimizer | None, embedx: Optimizer | None, table_id: int
) -> PaddleFormat:
    if accessor not in _ACCESSORS:
        raise ValueError(f"accessor must be one of {', '.join(_ACCESSORS)}, not {accessor!r}")
    for rule in (embed, embedx):
        if rule is not None:
            _arguments.instance("an optimizer", rule, Optimizer)
    return PaddleFormat(
        _ACCESSORS[accessor],
        embed,
        embedx or embed,
        _arguments.integer("table_id", table_id, 0, 999),
    )
