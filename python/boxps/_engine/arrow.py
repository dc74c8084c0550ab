"""A table's rows to and from Arrow columns."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from boxps import _arguments, _core
from boxps._data.digest import digest
from boxps._distributed.operations import Op
from boxps._distributed.ranks import Ranks
from boxps.errors import DataError

_SCALARS = ("slot", "unseen_days", "delta_score", "show", "click")
_WEIGHTS = ("embed_w", "embedx", "expand")
_STATES = ("embed_state", "embedx_state", "expand_state")
_HAS_VECTOR = 2


class ImportedRows(NamedTuple):
    """Flat columns. One that was not given is `None`."""

    keys: NDArray[np.uint64]
    has_vector: NDArray[np.bool_]
    slot: NDArray[np.float64] | None = None
    unseen_days: NDArray[np.float64] | None = None
    delta_score: NDArray[np.float64] | None = None
    show: NDArray[np.float64] | None = None
    click: NDArray[np.float64] | None = None
    embed_w: NDArray[np.float32] | None = None
    embedx: NDArray[np.float32] | None = None
    expand: NDArray[np.float32] | None = None
    embed_state: NDArray[np.float32] | None = None
    embedx_state: NDArray[np.float32] | None = None
    expand_state: NDArray[np.float32] | None = None


def to_arrow(table: _core.Table, only: int | None = None) -> pa.Table:
    snapshot = table.snapshot(only)
    order = snapshot.order
    records = snapshot.records.view(
        [(one.name, one.dtype, (one.width,)) for one in snapshot.columns]
    )

    def scalar(name: str) -> Any:
        return records[name][order, 0]

    names = ("key", "slot", "show", "click", "delta_score")
    result = {name: scalar(name) for name in names} | {
        "unseen_days": scalar("day"),
        "embed_w": scalar("embed_w"),
        "has_embedx": scalar("flags") & _HAS_VECTOR != 0,
    }
    widths = {column.name: column.width for column in snapshot.columns}
    for name in (*_WEIGHTS[1:], *_STATES):
        if name in widths:
            values = records[name][order].reshape(-1)
            result[name] = pa.FixedSizeListArray.from_arrays(values, widths[name])
    return pa.table(result)


def import_arrow(table: _core.Table, ranks: Ranks, data: Any) -> _core.Imported | None:
    """`None` if there are no rows."""
    rows = ranks.all_or_error(Op.IMPORT_ARROW, lambda: _rows_of(data))
    keys = np.empty(0, np.uint64) if rows is None else rows.keys
    if not ranks.is_alone:
        # A key that only another rank than its owner is given would be lost.
        own = {"the count": len(keys), "the keys' digest": digest(np.sort(keys).data)}
        ranks.check_same(Op.IMPORT_ROWS, own)
    if rows is None:
        return None
    return ranks.all_or_error(Op.IMPORT_ARROW, lambda: _core.import_columns(table, rows))


def _rows_of(data: Any) -> ImportedRows | None:
    """`None` if there are none."""
    data = _as_table(data)
    known = ("key", *_SCALARS, "has_embedx", *_WEIGHTS, *_STATES)
    if unknown := [name for name in data.column_names if name not in known]:
        raise ValueError(f"a row has no {unknown[0]!r}; its columns are: {', '.join(known)}")
    if "key" not in data.column_names or len(set(data.column_names)) < data.num_columns:
        raise ValueError("the rows need a column named 'key', and no name may occur twice")
    if not data.num_rows:
        return None
    columns = {name: flat(name, data[name]) for name in data.column_names}
    keys = _arguments.bits("the column key", columns["key"])
    if len(keys) != data.num_rows:
        raise ValueError("the column key must have one integer a row")
    if len(repeated := (rising := np.sort(keys))[1:][rising[1:] == rising[:-1]]):
        raise DataError(f"key {repeated[0]} has more than one row; nothing was imported")

    def floats(names: tuple[str, ...], dtype: Any) -> dict[str, Any]:
        given = (name for name in names if name in columns)
        return {
            name: _arguments.floats(f"the column {name}", columns[name], dtype, 1) for name in given
        }

    # Without their weights, vectors are left to start as any new key's do.
    has_weights = not columns.keys().isdisjoint(_WEIGHTS[1:])
    has_vector = (columns.get("has_embedx", np.ones(len(keys))) != 0) & has_weights
    values = floats(_SCALARS, np.float64) | floats((*_WEIGHTS, *_STATES), np.float32)
    return ImportedRows(keys, has_vector, **values)


def _as_table(data: Any) -> pa.Table:
    if not isinstance(data, dict):
        return pa.table(data)
    columns = {}
    for name, values in data.items():
        if name == "key" and isinstance(values, list | tuple | range):
            values = _arguments.bits("key", values)
        elif isinstance(values, np.ndarray) or hasattr(values, "detach"):
            values = _arguments.array(values)
            if values.ndim == 2:
                values = pa.FixedSizeListArray.from_arrays(values.reshape(-1), values.shape[1])
        columns[name] = values
    return pa.table(columns)


def flat(name: str, column: pa.ChunkedArray) -> NDArray[Any]:
    """The values of all rows in turn. Lists must all be of one length."""
    if column.type.num_fields == 1 and hasattr(column.type, "value_type") and not column.null_count:
        lengths = pc.min_max(pc.list_value_length(column)).as_py()
        if lengths["min"] != lengths["max"]:
            raise DataError(
                f"the column {name} has lists of {lengths['min']} to {lengths['max']} values"
            )
        column = pc.list_flatten(column)
    if column.null_count:
        raise DataError(f"the column {name} has nulls; nothing was imported")
    values: NDArray[Any] = column.to_numpy()
    if values.dtype.kind not in "biuf":
        raise TypeError(f"the column {name} must hold numbers, not {column.type}")
    return values
