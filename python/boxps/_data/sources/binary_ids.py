"""Warns of typed ids that are hashed as their bytes, which the key rule takes for text."""

import re
import warnings

import pyarrow as pa

from boxps._data.sources.tables import SAMPLE_ROWS
from boxps.errors import DataWarning

_CONTROLS = re.compile("[\x00-\x08\x0e-\x1f\ufffd]")
_BINARY = (pa.binary(), pa.large_binary(), pa.binary_view())


def is_binary(kind: pa.DataType) -> bool:
    """Also of the values of lists and dictionaries."""
    if (inner := getattr(kind, "storage_type", getattr(kind, "value_type", None))) is not None:
        return is_binary(inner)
    return kind in _BINARY or bool(pa.types.is_fixed_size_binary(kind))


def warn(array: pa.Array | None, name: str, origin: str) -> None:
    """Text that is merely stored as bytes gives its usual keys, and no warning."""
    if array is None or not is_binary(array.type):
        return
    rows = array[:SAMPLE_ROWS].to_pylist()
    values = [value for row in rows for value in (row if isinstance(row, list) else [row])]
    if any(value is not None and not _is_text(value) for value in values):
        warnings.warn(
            f"{origin}: the column {name!r} has UUIDs or other binary ids, which are hashed as "
            "their bytes. So they give other keys than their text in a CSV or a request, and ids "
            "that differ only by whitespace bytes at either end share a key; for a new model, "
            "convert the column to text",
            DataWarning,
            stacklevel=1,
        )


def _is_text(value: object) -> bool:
    return isinstance(value, bytes) and not _CONTROLS.search(value.decode(errors="replace"))
