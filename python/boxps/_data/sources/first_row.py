"""Tells a CSV's header from a record, by how its cells compare with those below them."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from boxps._data.formats import NULLS
from boxps._data.schema import normalize_name

_NUMBER = re.compile(r"[-+]?(?:\d+(?:[.,]\d*)?|\.\d+)(?:e[-+]?\d+)?|true|false")
_MISSING = NULLS | {"-"}
# So many rows with so few values make a column one of classes, as a label's is.
_CLASS_ROWS = 20
_CLASSES = 3


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(normalize_name(cell)) is not None


@dataclass(frozen=True)
class _Column:
    first: str
    # Without the missing values.
    below: list[str]

    @property
    def recurs(self) -> bool:
        return self.first in self.below

    @property
    def has_numbers(self) -> bool:
        return bool(self.below) and all(map(is_number, self.below))

    @property
    def starts_with_value(self) -> bool:
        return self.recurs or is_number(self.first)

    @property
    def starts_unlike_the_rest(self) -> bool:
        if self.first in _MISSING or self.recurs or not self.below:
            return False
        if is_number(self.first):
            return not any(map(is_number, self.below))
        has_classes = len(self.below) >= _CLASS_ROWS and len(set(self.below)) <= _CLASSES
        return self.has_numbers or has_classes


class FirstRow:
    def __init__(self, cells: list[str], later: list[list[str]]) -> None:
        first = list(map(normalize_name, cells))
        rows = [list(map(normalize_name, row)) for row in later if len(row) == len(first)]
        self._is_as_wide = 2 * len(rows) >= len(later)
        # Files that were joined have their header again, so a rare copy of it proves nothing.
        if rows.count(first) <= 1 + len(rows) // 10:
            rows = [row for row in rows if row != first]
        self._columns = [
            _Column(cell, [row[at] for row in rows if row[at] not in _MISSING])
            for at, cell in enumerate(first)
        ]
        self._filled = [column for column in self._columns if column.first not in _MISSING]

    def has_names(self, names: Collection[str]) -> bool:
        """Whether it is a header with most of these names."""
        wanted = set(map(normalize_name, names))
        shared = [column for column in self._filled if column.first in wanted]
        if not shared or 2 * len(shared) < min(len(self._filled), len(wanted)):
            return False
        if all(is_number(column.first) for column in shared):
            return self._counts_columns() and self._is_unlike_the_rest()
        return not any(
            column.recurs if not is_number(column.first) else column.first not in wanted
            for column in self._filled
        )

    def looks_like_header(self) -> bool:
        has_values = any(column.starts_with_value for column in self._filled)
        return not has_values and self._is_unlike_the_rest()

    def could_be_record(self) -> bool:
        if any(one.has_numbers and one.starts_unlike_the_rest for one in self._filled):
            return False
        if self._counts_columns() and self._is_unlike_the_rest():
            return False
        return self._is_as_wide and any(column.starts_with_value for column in self._filled)

    def looks_like_record(self, labels: Collection[str]) -> bool:
        """If it has the name of a label, all depends on whether that is a value."""
        if self._counts_columns() and self._is_unlike_the_rest():
            return False
        wanted = set(map(normalize_name, labels))
        if named := [column for column in self._filled if column.first in wanted]:
            return all(column.starts_with_value and column.first != "label" for column in named)
        values = sum(column.starts_with_value for column in self._filled if column.below)
        return self.could_be_record() and 2 * values > len(self._filled)

    def _is_unlike_the_rest(self) -> bool:
        return any(column.starts_unlike_the_rest for column in self._filled)

    def _counts_columns(self) -> bool:
        """Whether it is `0,1,2`, or some of that, as pandas names columns that have no names."""
        numbers = [one.first for one in self._filled]
        in_order = (str(number) for number in range(len(self._columns) + 2))
        return all(number in in_order for number in numbers)
