"""Takes the cells of an input's first records, and leaves them there for the load."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple, Protocol

from boxps._data import formats
from boxps._data.checks import names
from boxps._data.checks.cells import Cells, cells_of_arrays, cells_of_text
from boxps._data.checks.kinds import Kind
from boxps._data.checks.values import category_kinds, has_timestamps
from boxps._data.schema import normalize_name
from boxps._data.settings import ReadSettings

_CELLS = 1 << 16
_ROWS = 4096
_TABLE_BYTES = 1 << 20
_OTHER_BYTES = 256 << 10
# The first files may be empty.
_FILES = 4


class Peekable(Protocol):
    def starts(
        self, settings: ReadSettings, size: int, columns: set[str], /
    ) -> Iterator[tuple[str, bytes | dict[str, Any]]]:
        """Each input's name, and its first `size` bytes or the first rows of those columns."""


class FirstRecords(NamedTuple):
    cells: Cells
    # Of the columns whose cells are hashed as they stand.
    kinds: dict[str, Kind]

    def explains_uniqueness(self, name: str) -> bool:
        """Whether another warning has better advice for this column than that for a row id."""
        kind = self.kinds.get(name)
        if kind is None:
            return False
        if kind.name == "formatted number":
            return not names.is_id(name)
        is_listed = kind.name in ("fraction", "rounded id", "list", "python list")
        return is_listed or has_timestamps(kind)


def first_records(source: Peekable, settings: ReadSettings) -> FirstRecords:
    cells = _first_cells(source, settings)
    return FirstRecords(cells, category_kinds(cells, settings))


def _first_cells(source: Peekable, settings: ReadSettings) -> Cells:
    slots = [slot for slot in settings.slots if slot.used]
    wanted = {
        normalize_name(slot.column or slot.name)
        for slot in slots
        if slot.dense is None or slot.name in settings.labels
    }
    most = min(_CELLS, _ROWS * len(slots))
    size = _TABLE_BYTES if settings.format in formats.TABLES else _OTHER_BYTES
    for origin, start in islice(source.starts(settings, size, wanted), _FILES):
        if isinstance(start, bytes):
            cells = cells_of_text(origin, start, settings, most)
        else:
            cells = cells_of_arrays(start, most)
        if len(cells):
            return cells
    return Cells()
