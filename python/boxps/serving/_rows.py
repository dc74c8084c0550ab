"""Pulls from a model's tables by name, whether they train or are only served."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray

from boxps import _arguments, _core
from boxps._model.scoring.features import PULLED_SCALARS
from boxps._table import Table, handle_of


class Rows(ABC):
    """The rows of all tables.

    Attributes:
        widths: Each table's D + E, the default table's first.
    """

    widths: dict[str, int]

    @abstractmethod
    def pull(self, keys: ArrayLike, table: str) -> NDArray[np.float32]: ...

    @abstractmethod
    def key_counts(self) -> dict[str, int]: ...

    def width_of(self, table: str) -> int:
        if not (isinstance(table, str) and table in self.widths):
            _arguments.instance("table", table, str)
            known = ", ".join(self.widths)
            raise ValueError(f"there is no table {table[:100]!r}; the tables are: {known}")
        return self.widths[table]


class TableRows(Rows):
    """Those of a wrapper's tables."""

    def __init__(self, tables: Mapping[str, Table]) -> None:
        self._tables = dict(tables)
        self.widths = {name: handle_of(table).width for name, table in tables.items()}

    def table(self, name: str) -> Table:
        self.width_of(name)
        return self._tables[name]

    def pull(self, keys: ArrayLike, table: str) -> NDArray[np.float32]:
        return self.table(table).pull(keys)

    def key_counts(self) -> dict[str, int]:
        return {name: len(table) for name, table in self._tables.items()}


class ExportRows(Rows):
    """Those of a base and its deltas, or of a checkpoint, at their stored precision."""

    def __init__(self, native: _core.ServingTable) -> None:
        self._native = native
        self.widths = dict(native.widths())
        self._numbers = {name: number for number, name in enumerate(self.widths)}

    def pull(self, keys: ArrayLike, table: str) -> NDArray[np.float32]:
        keys = _arguments.bits("keys", keys)
        rows = np.empty((len(keys), PULLED_SCALARS + self.width_of(table)), np.float32)
        self._native.pull(self._numbers[table], keys, rows)
        return rows

    def key_counts(self) -> dict[str, int]:
        return dict(zip(self.widths, self._native.key_counts(), strict=True))
