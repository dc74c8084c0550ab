"""Hands records to the `records_loaded` hooks as Arrow, and takes back what they return."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from boxps import hooks
from boxps._data.keys import text_buffers
from boxps.errors import DataError, StateError

if TYPE_CHECKING:
    import pyarrow as pa

    from boxps._data.settings import UsedSlot

SlotData = tuple[NDArray[Any], NDArray[np.int64] | None]

_thread = threading.local()


def check_not_inside() -> None:
    """For calls that start or await a load with these hooks, which could then await itself."""
    if getattr(_thread, "is_in_hook", False):
        raise StateError("a records_loaded hook cannot start or wait for a load that has one too")


class RecordsHook:
    """What the reader calls, on its own thread, for each chunk of records."""

    def __init__(self, ids: list[int | str], slots: list[UsedSlot]) -> None:
        # Now, so that no import is under way in the background when Python exits.
        import pyarrow.compute  # noqa: F401

        self._ids = ids
        self._slots = slots

    def __call__(self, count: int, data: list[SlotData]) -> tuple[int, list[SlotData]]:
        import pyarrow as pa

        pairs = zip(self._slots, data, strict=True)
        records = pa.record_batch({slot.name: _to_arrow(slot, *part) for slot, part in pairs})
        _thread.is_in_hook = True
        try:
            for unique_id in self._ids:
                (records,) = hooks.call(unique_id, [records], 1)
                if not isinstance(records, pa.RecordBatch | pa.Table):
                    raise TypeError(
                        f"hook {unique_id!r} must return a pyarrow RecordBatch, "
                        f"not {type(records).__name__}"
                    )
        finally:
            _thread.is_in_hook = False
        return records.num_rows, [_read_column(records, slot) for slot in self._slots]


def _to_arrow(slot: UsedSlot, values: NDArray[Any], offsets: NDArray[np.int64] | None) -> pa.Array:
    import pyarrow as pa

    if offsets is None:
        flat = pa.array(values)
        return flat if slot.dense == 1 else pa.FixedSizeListArray.from_arrays(flat, slot.dense)
    # A chunk is far smaller than 2 GiB.
    narrow = offsets.astype(np.int32)
    if slot.dtype == "text":
        buffers = pa.py_buffer(narrow), pa.py_buffer(values)
        return pa.StringArray.from_buffers(len(offsets) - 1, *buffers)
    return pa.ListArray.from_arrays(narrow, values)


def _read_column(records: pa.RecordBatch | pa.Table, slot: UsedSlot) -> SlotData:
    import pyarrow as pa

    try:
        if (copies := records.schema.names.count(slot.name)) != 1:
            raise ValueError(f"it needs one column of that name, but there are {copies}")
        column = records.column(slot.name)
        column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        if slot.dtype == "text":
            return text_buffers(column.cast(pa.large_string()).fill_null(""))
        return _from_numbers(column, slot)
    except (ValueError, TypeError, pa.ArrowException) as error:
        raise DataError(
            f"slot {slot.name!r} of the records that a hook returned: {error}", slot=slot.name
        ) from None


def _from_numbers(column: pa.Array, slot: UsedSlot) -> SlotData:
    import pyarrow as pa

    if pa.types.is_nested(column.type) and hasattr(column.type, "value_type"):
        column = column.cast(pa.large_list(column.type.value_type))
        lengths = column.value_lengths().fill_null(0).to_numpy()
        flat = column.flatten()
    else:
        lengths = np.ones(len(column), np.int64)
        flat = column
    if flat.null_count:
        raise ValueError("it has a null")
    values = flat.to_numpy(zero_copy_only=False)
    # An empty list has no type of its own.
    if len(values) and values.dtype.kind not in ("biuf" if slot.dtype == "float32" else "biu"):
        raise TypeError(f"its type is {flat.type}, but the slot's is {slot.dtype}")
    # What overflows becomes infinite, and the core then refuses it.
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(values, slot.dtype)
    if slot.dense is None:
        return values, np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    if (lengths != slot.dense).any():
        raise ValueError(f"each record must have {slot.dense} value(s)")
    return values, None
