"""What iterating over a dataset yields."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boxps import _core


@dataclass(frozen=True, eq=False)
class Ragged:
    """A slot with any number of values: record `i` has `values[offsets[i]:offsets[i + 1]]`."""

    values: NDArray[Any]
    offsets: NDArray[np.int64]


class Batch:
    """Some records of the open pass. It raises `StateError` once that pass has ended."""

    __slots__ = ("_native",)

    def __init__(self, native: _core.Batch) -> None:
        self._native = native

    def __len__(self) -> int:
        return len(self._native)

    def __getitem__(self, name: str) -> Any:
        """A copy of one slot: an array [B, n] if it has `dense=n`, and otherwise a `Ragged`."""
        column = self._native.column(name)
        return Ragged(*column) if isinstance(column, tuple) else column

    def __contains__(self, name: object) -> bool:
        return name in self.keys()

    def keys(self) -> list[str]:
        """The names of the used slots."""
        return self._native.names()

    def __repr__(self) -> str:
        return f"<boxps.Batch of {len(self)} records>"
