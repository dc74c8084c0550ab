"""Some records as they are written, before their values become keys and numbers."""

from __future__ import annotations

import io
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice, zip_longest
from typing import TYPE_CHECKING

from boxps._data import formats
from boxps._data.schema import normalize_name
from boxps._data.settings import ReadSettings
from boxps._data.sources.dialect import split_rows
from boxps._data.sources.header import read_layout

if TYPE_CHECKING:
    import pyarrow as pa

CRITEO_COLUMNS = ["label", *(f"i{n}" for n in range(1, 14)), *(f"c{n}" for n in range(1, 27))]

_CRITEO_HEADER_BYTES = 1024


@dataclass
class Cells:
    """Each column's cells as text, in the records' order. A missing value is the empty text."""

    # By normalized name.
    columns: dict[str, list[str]] = field(default_factory=dict)
    # The lengths of the lists, where the format itself has those. Their cells are the first items.
    lists: dict[str, set[int]] = field(default_factory=dict)
    # The columns of a type that is neither an id nor a number, such as a timestamp or a struct.
    unreadable: set[str] = field(default_factory=set)
    # The lines of libsvm or libffm, whose columns have only the indices.
    weighted_lines: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return max(map(len, self.columns.values()), default=0)

    def of(self, name: str) -> list[str]:
        return self.columns.get(normalize_name(name), [])

    def extend(self, other: Cells) -> None:
        before, added = len(self), len(other)
        for name in self.columns | other.columns:
            own = self.columns.setdefault(name, [""] * before)
            own += other.columns.get(name, [""] * added)
        for name, lengths in other.lists.items():
            self.lists.setdefault(name, set()).update(lengths)
        self.unreadable |= other.unreadable
        self.weighted_lines += other.weighted_lines


def is_csv(head: bytes, settings: ReadSettings) -> bool:
    """Criteo's logs may come as one too."""
    if settings.format == "criteo":
        return bool(re.search(rb"\b[iI]13\b", head[:_CRITEO_HEADER_BYTES]))
    return settings.format in formats.TABLES


def cells_of_text(origin: str, head: bytes, settings: ReadSettings, most: int) -> Cells:
    """About `most` cells from the start of a file. Lines that are no records are left out."""
    text = head.decode(errors="replace").removeprefix("\ufeff")
    if is_csv(head, settings):
        return _of_csv(origin, head, text, settings, most)
    lines = filter(str.strip, io.StringIO(text))
    if settings.format == "criteo":
        rows = (line.rstrip("\r\n").split("\t") for line in lines)
        return _of_rows(CRITEO_COLUMNS, rows, most)
    if settings.format == "multislot":
        return _of_records((_multislot(line, settings) for line in lines), most)
    cells = _of_records((_pairs(line, str(settings.format)) for line in lines), most)
    if settings.format in formats.WITH_WEIGHTS:
        cells.weighted_lines = [line for line in text.split("\n") if line.partition("#")[0].strip()]
    return cells


def cells_of_arrays(arrays: Mapping[str, pa.Array], most: int) -> Cells:
    cells = Cells()
    rows = most // max(len(arrays), 1) + 1
    for name, array in arrays.items():
        _add_array(cells, normalize_name(name), array[:rows])
    return cells


def _of_csv(origin: str, head: bytes, text: str, settings: ReadSettings, most: int) -> Cells:
    if (layout := read_layout(origin, head, settings)) is None:
        return Cells()
    names = layout.header.names
    lines = islice(io.StringIO(text), layout.lines, layout.lines + most // len(names) + 1)
    rows = (row.cells for row in split_rows(list(lines), layout.delimiter, settings.quotes))
    # Files that were joined have their header again.
    return _of_rows(names, (row for row in rows if len(row) == len(names) and row != names), most)


def _of_rows(names: list[str], rows: Iterable[list[str]], most: int) -> Cells:
    # The names go first, so that a column which no row reaches is still there.
    columns = zip_longest(names, *islice(rows, most // len(names) + 1), fillvalue="")
    return Cells(
        {normalize_name(name): list(map(str.strip, cells)) for name, *cells in columns if name}
    )


def _of_records(records: Iterable[dict[str, list[str]]], most: int) -> Cells:
    kept: list[dict[str, list[str]]] = []
    names: dict[str, None] = {}
    for record in filter(None, records):
        kept.append(record)
        names |= dict.fromkeys(record)
        if len(kept) * len(names) >= most:
            break
    cells = Cells()
    for name in names:
        values = [record.get(name) or [""] for record in kept]
        cells.columns[normalize_name(name)] = [first for first, *_ in values]
        if max(lengths := set(map(len, values))) > 1:
            cells.lists[normalize_name(name)] = lengths
    return cells


def _multislot(line: str, settings: ReadSettings) -> dict[str, list[str]]:
    words = line.split()
    at = 2 * (settings.parse_ins_id + settings.parse_content + settings.parse_logkey)
    record = {}
    for slot in settings.slots:
        if at >= len(words) or not (words[at].isdecimal() and len(words[at]) < 10):
            return {}
        end = at + 1 + int(words[at])
        record[slot.name] = words[at + 1 : end]
        at = end
    return record


def _pairs(line: str, format: str) -> dict[str, list[str]]:
    record: dict[str, list[str]] = {}
    if format in formats.WITH_WEIGHTS:
        words = [word for word in line.partition("#")[0].split() if not word.startswith("qid:")]
        record = {"label": [words.pop(0)]} if words else {}
    else:
        words = line.split()
    for word in words:
        left, colon, right = word.partition(":")
        if not colon:
            return {}
        if format == "slot:value":
            name, value = left, right
        elif format == "feasign:slot":
            name, value = right, left
        elif format == "libsvm":
            name, value = "features", left
        else:
            name, value = left, right.partition(":")[0]
        record.setdefault(name, []).append(value)
    return record


def _add_array(cells: Cells, name: str, array: pa.Array) -> None:
    import pyarrow as pa

    from boxps._data.sources.arrays import LISTS

    kind = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
    if is_list := isinstance(kind, LISTS):
        kind = kind.value_type
    if pa.types.is_temporal(kind) or pa.types.is_nested(kind):
        cells.unreadable.add(name)
        has_text = pa.types.is_temporal(kind) and not (is_list or pa.types.is_interval(kind))
        # Python's own times would need pandas, or the database of time zones.
        array = array.cast(pa.string()) if has_text else pa.array(["..."] * len(array))
        is_list = False
    try:
        values = array.to_pylist()
    except ValueError:
        # Text that is not UTF-8 is an id like any other.
        values = []
    if is_list:
        cells.lists[name] = {len(value) for value in values if value}
        values = [value[0] if value else None for value in values]
    exact_below = 2.0**24 if kind == pa.float32() else 2.0**53
    cells.columns[name] = [_as_text(value, exact_below) for value in values]


def _as_text(value: object, exact_below: float) -> str:
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace").strip()
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value)) if abs(value) < exact_below else f"{value:.6e}"
    return "" if value is None or (isinstance(value, float) and math.isnan(value)) else str(value)
