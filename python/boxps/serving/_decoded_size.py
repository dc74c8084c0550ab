"""The size that an Arrow column has once its encodings are undone, found without undoing them.

The arrays need only have passed the quick validation: the full one may itself take as long as that
size, so every index here goes through NumPy, which checks it.
"""

from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from boxps._data.sources.arrays import data_buffer

# What a value counts for, beside its text. A null or a boolean is read as a text of its own.
_VALUE_BYTES = 4
_WORD_BYTES = 16
# A reader takes at least this many rows of a batch at a time, or half of them.
_SLICE_ROWS = 65_536
# Text that is hashed where it lies takes no memory, but still takes time.
_HASHED_DISCOUNT = 16
# The most indices that are looked up at once.
_PART = 1 << 20

# Of each item, or of all alike. As floats, since nesting multiplies them.
Sizes: TypeAlias = NDArray[np.float64] | float

_SMALL_TEXTS = (pa.string(), pa.binary())
_LARGE_TEXTS = (pa.large_string(), pa.large_binary())
_VIEWS = (pa.string_view(), pa.binary_view())
_LISTS = (pa.ListType, pa.LargeListType)
_LIST_VIEWS = (pa.ListViewType, pa.LargeListViewType)


def is_plain(kind: pa.DataType) -> bool:
    """Whether each value has bytes of its own in the request."""
    if isinstance(kind, (*_LISTS, pa.FixedSizeListType)):
        return is_plain(kind.value_type) and getattr(kind, "list_size", 1) > 0
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
    return bool(is_number or kind in _SMALL_TEXTS or kind in _LARGE_TEXTS)


def column_bytes(array: pa.Array, is_split: bool) -> float:
    """A short dictionary of unsplit cells stays as it is, except in a last slice of few rows."""
    size = _total(array)
    if pa.types.is_dictionary(array.type) and not is_split:
        cells = array.dictionary
        is_short = 0 < len(cells) <= min(len(array), 2 * _SLICE_ROWS)
        if is_short and cells.type in (*_SMALL_TEXTS, *_LARGE_TEXTS):
            last_slice = float(np.max(_sizes(cells))) * (len(cells) // 2)
            encoded = _VALUE_BYTES * len(array) + _total(cells) + last_slice
            return min(size, max(encoded, size / _HASHED_DISCOUNT))
    return size


def _total(array: pa.Array) -> float:
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return _total(array.storage)
    if not len(array):
        return sum(map(_total, _children(array)))
    if pa.types.is_run_end_encoded(kind):
        runs = np.diff(_run_ends(array), prepend=0).clip(0)
        return max(float(np.sum(runs * _sizes(array.values[: len(runs)]))), _total(array.values))
    if pa.types.is_dictionary(kind):
        cells = _sizes(array.dictionary)
        parts = (array[start : start + _PART] for start in range(0, len(array), _PART))
        size = sum(_sum(_look_up(part, cells), len(part)) for part in parts)
        return max(size, _total(array.dictionary))
    if isinstance(kind, _LIST_VIEWS):
        return max(_sum(_sizes(array), len(array)), _total(array.values))
    if children := _children(array):
        return _VALUE_BYTES * len(array) + sum(map(_total, children))
    return _sum(_sizes(array), len(array))


def _sum(sizes: Sizes, count: int) -> float:
    return sizes * count if isinstance(sizes, float) else float(sizes.sum())


def _children(array: pa.Array) -> list[pa.Array]:
    if pa.types.is_dictionary(array.type):
        return [array.dictionary]
    if pa.types.is_struct(array.type) or pa.types.is_union(array.type):
        return [array.field(number) for number in range(array.type.num_fields)]
    return [array.values] if array.type.num_fields else []


def _run_ends(array: pa.Array) -> NDArray[np.float64]:
    ends = data_buffer(array.run_ends, f"i{array.type.run_end_type.byte_width}")
    return ends.astype(np.float64).clip(max=len(array))


def _sizes(array: pa.Array) -> Sizes:
    """Where an item's own size would cost much to find, that of the largest stands in."""
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return _sizes(array.storage)
    if not len(array) or pa.types.is_null(kind) or pa.types.is_boolean(kind):
        return float(_WORD_BYTES)
    if kind in _SMALL_TEXTS or kind in _LARGE_TEXTS:
        offsets = data_buffer(array, np.int32 if kind in _SMALL_TEXTS else np.int64, 1)
        return _with_value(np.diff(offsets))
    if kind in _VIEWS:
        return _with_value(data_buffer(array, "4i4")[:, 0])
    if pa.types.is_dictionary(kind):
        cells = _sizes(array.dictionary)
        return _look_up(array, cells if len(array) <= _PART else float(np.max(cells)))
    if pa.types.is_run_end_encoded(kind):
        return float(np.max(_sizes(array.values)))
    if isinstance(kind, (*_LISTS, *_LIST_VIEWS, pa.FixedSizeListType)):
        return _list_sizes(array)
    if kind.num_fields:
        return _VALUE_BYTES + sum(float(np.max(_sizes(child))) for child in _children(array))
    is_text = pa.types.is_fixed_size_binary(kind) or pa.types.is_decimal(kind)
    return float(_VALUE_BYTES + (kind.byte_width if is_text else 0))


def _look_up(array: pa.DictionaryArray, cells: Sizes) -> Sizes:
    if isinstance(cells, float):
        return cells
    # A null's index may be anything.
    return cells.take(
        data_buffer(array.indices, f"u{array.type.index_type.byte_width}"), mode="clip"
    )


def _list_sizes(array: pa.Array) -> Sizes:
    kind = array.type
    items = _sizes(array.values)
    if isinstance(kind, pa.FixedSizeListType):
        if isinstance(items, float) or not kind.list_size:
            return float(_VALUE_BYTES + kind.list_size * np.max(items))
        starts, lengths = np.arange(len(array)) * kind.list_size, np.asarray(kind.list_size)
    else:
        dtype = np.int64 if isinstance(kind, pa.LargeListType | pa.LargeListViewType) else np.int32
        if isinstance(kind, _LIST_VIEWS):
            starts, lengths = data_buffer(array, dtype), data_buffer(array.sizes, dtype)
        else:
            offsets = data_buffer(array, dtype, 1)
            starts, lengths = offsets[:-1], np.diff(offsets)
    if isinstance(items, float):
        return _with_value(lengths * items)
    before = np.concatenate([[0], np.cumsum(items)])
    return _with_value(
        before.take(starts + lengths, mode="clip") - before.take(starts, mode="clip")
    )


def _with_value(lengths: Any) -> NDArray[np.float64]:
    sizes: NDArray[np.float64] = np.maximum(lengths, 0, dtype=np.float64)
    sizes += _VALUE_BYTES
    return sizes
