"""The rule that turns a value into a key."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from boxps import _arguments, _core
from boxps.errors import DataError

if TYPE_CHECKING:
    import pyarrow as pa


def hash_keys(key_space: str, values: Any) -> NDArray[np.uint64]:
    """The keys that a reader gives these values in a slot with this key space.

    `values` is a list, or a NumPy, torch or Arrow array, of text, bytes, integers, whole floats or
    decimals, dates, booleans or nulls.
    `7`, `7.0` and `" 7"` are one key; `None`, NaN and `""` are another.
    """
    # pyarrow takes longer to import than the rest of boxps, and training does not need it.
    import pyarrow as pa

    _arguments.instance("key_space", key_space, str)
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    if hasattr(values, "__dlpack__") and not isinstance(values, pa.Array):
        values = np.asarray(values)
    if isinstance(values, pa.Array):
        texts = _as_text(values)
    elif isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype != object:
        texts = _as_text(pa.array(values.astype(values.dtype.newbyteorder("="), copy=False)))
    else:
        texts = _objects_as_text(_arguments.items("values", values))
    data, offsets = text_buffers(texts)
    return _core.hash_texts(key_space, offsets, data)


def text_buffers(texts: pa.Array) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """The bytes and offsets of a large string or binary array, which may be a slice."""
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, np.int64)[texts.offset : texts.offset + len(texts) + 1]
    return np.frombuffer(data or b"", np.uint8), bounds


def _objects_as_text(values: list[Any]) -> pa.Array:
    import pyarrow as pa

    # Arrow has no type for the largest integers, and would turn True among floats into 1.0.
    values = [str(value) if type(value) is int else value for value in values]
    is_mixed = len(set(map(type, values)) - {type(None)}) > 1
    parts = [[value] for value in values] if is_mixed else [values]
    return pa.concat_arrays([_as_text(pa.array(part)) for part in parts])


def _as_text(array: pa.Array) -> pa.Array:
    import pyarrow as pa

    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    kind = array.type
    if pa.types.is_floating(kind):
        floats = array.to_numpy(zero_copy_only=False)
        is_null = np.isnan(floats)
        array = pa.array(_whole_numbers(np.where(is_null, 0, floats)), mask=is_null)
    elif pa.types.is_decimal(kind):
        array = _whole_decimals(array)
    elif pa.types.is_date(kind):
        array = array.cast(pa.large_string())
    elif pa.types.is_temporal(kind) or pa.types.is_nested(kind):
        raise DataError(f"values of type {kind} are not ids")
    if pa.types.is_integer(array.type) or pa.types.is_boolean(array.type):
        array = array.cast(pa.large_string())
    return array.cast(pa.large_binary()).fill_null(b"")


def _whole_decimals(decimals: pa.Array) -> pa.Array:
    import pyarrow as pa

    try:
        return decimals.cast(pa.decimal256(76, 0)).cast(pa.large_string())
    except pa.ArrowInvalid:
        raise DataError(f"values of type {decimals.type} with a fraction are not ids") from None


def _whole_numbers(floats: NDArray[Any]) -> NDArray[np.int64]:
    exact_below = 2.0 ** (np.finfo(floats.dtype).nmant + 1)
    inexact = floats[(floats != np.floor(floats)) | (np.abs(floats) >= exact_below)]
    if len(inexact):
        raise DataError(
            f"{inexact[0]} is not an id: it has a fraction, or is too large for {floats.dtype} to "
            "hold exactly; use such values as a dense feature, or leave them out"
        )
    return floats.astype(np.int64)
