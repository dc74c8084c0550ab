"""Reads one value for each record from variables by name."""

from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from boxps import _arguments


class Fields(Protocol):
    """Variables by name, as a dict or a `Batch` has them."""

    def __getitem__(self, name: str, /) -> Any: ...
    def __contains__(self, name: object, /) -> bool: ...
    def keys(self) -> Iterable[str]: ...


def read_floats(fields: Fields, name: str) -> NDArray[np.float32]:
    values = _read(fields, name)
    # A label of -1 is read as a uint64, and should be named as what it was.
    signed = values.view(np.int64) if values.dtype == np.uint64 else values
    return _arguments.floats(repr(name), signed, np.float32, 1)


def read_ids(fields: Fields, name: str) -> NDArray[np.uint64]:
    return _arguments.bits(repr(name), _read(fields, name))


def _read(fields: Fields, name: str) -> NDArray[Any]:
    if name not in fields:
        raise ValueError(f"there is no variable {name!r}; there are: {', '.join(fields.keys())}")
    return _arguments.per_record(repr(name), fields[name])
