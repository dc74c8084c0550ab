"""Finds a CSV's header and delimiter in its first bytes, or says why there is none."""

import codecs
import csv
import re
from dataclasses import dataclass
from functools import partial

from boxps._data.schema import Header, normalize_name
from boxps._data.settings import ReadSettings
from boxps.errors import DataError

# How far into a file its header is looked for.
HEADER_BYTES = 2 << 20

_DELIMITERS = ",\t;|"
_SAMPLE_LINES = 30
_CRITEO_FIELDS = range(15, 41)
_ENCODING = "name its encoding, as in --encoding"
_OTHER_FILES = {
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): f"it is not UTF-8; {_ENCODING} utf-16",
    (b"PAR1",): "it is Parquet; pass --format parquet",
}


@dataclass(frozen=True)
class Layout:
    header: Header
    delimiter: str
    # The lines up to and including the header.
    lines: int


def read_layout(origin: str, head: bytes, settings: ReadSettings) -> Layout | None:
    """`None` if there is nothing but blank lines."""

    def refuse(cause: str, line: int | None = None) -> DataError:
        return DataError(f"{origin}{f', line {line}' if line else ''}: {cause}", origin, line)

    for starts, cause in _OTHER_FILES.items():
        if head.startswith(starts):
            raise refuse(cause)
    lines = head.removeprefix(codecs.BOM_UTF8).decode(errors="replace").split("\n")
    start = _next_nonblank(lines, settings.skip_rows)
    delimiter = settings.delimiter
    # Excel takes this line as the name of the delimiter.
    if start < len(lines) and (named := re.fullmatch('"?sep=([ -~\t])"?\r?', lines[start])):
        start = _next_nonblank(lines, start + 1)
        delimiter = delimiter or named[1]
    if start >= len(lines):
        return None
    sample = [line[:HEADER_BYTES].rstrip("\r") + "\n" for line in lines[start:][:_SAMPLE_LINES]]
    if "\0" in sample[0]:
        raise refuse(f"it is not UTF-8 text; if it is text, {_ENCODING} utf-16le", start + 1)
    if "\ufffd" in sample[0] and "\ufffd".encode() not in head:
        raise refuse(f"it is not UTF-8; {_ENCODING} cp1252", start + 1)
    if "\r" in sample[0]:
        raise refuse("it has a carriage return inside; lines must all end alike", start + 1)
    if len(sample[0]) >= HEADER_BYTES - len(codecs.BOM_UTF8):
        raise refuse("this is too long for a header", start + 1)
    rows_by = {one: _rows(sample, one, settings.quotes) for one in delimiter or _DELIMITERS}
    delimiter = max(rows_by, key=lambda one: _delimiter_score(rows_by[one]))
    if not (rows := rows_by[delimiter]):
        raise refuse("this is too long for a header", start + 1)
    (length, names), *later = rows
    if not any(map(str.strip, names[1:])) and later and sum(map(bool, later[0][1])) > 1:
        raise refuse(
            f"this looks like a title above the header; pass --skip-rows {start + length}, or more "
            "if the header is further down. If it is the header, name its --delimiter",
            start + 1,
        )
    if settings.quotes:
        # To Python's reader, a quote after a tab is plain text.
        names = [re.sub(r'^\s+"(.*)"\s*$', r"\1", name) for name in names]

    def first_value(name: str) -> str | None:
        position = [normalize_name(one) for one in names].index(normalize_name(name))
        cells = (cells[position] for _, cells in later if len(cells) == len(names))
        return next(filter(str.strip, cells), None)

    header = Header(origin, names, first_value, partial(_hint, sample, start))
    return Layout(header, delimiter, start + length)


def _next_nonblank(lines: list[str], start: int) -> int:
    filler = f' \r"{_DELIMITERS}'
    return next((at for at in range(start, len(lines)) if lines[at].strip(filler)), len(lines))


def _rows(lines: list[str], delimiter: str, has_quotes: bool) -> list[tuple[int, list[str]]]:
    """Each row that is not blank, after the number of its last line."""
    reader = csv.reader(
        lines,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if has_quotes else csv.QUOTE_NONE,
        skipinitialspace=delimiter != " ",
    )
    rows = []
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                rows.append((reader.line_num, cells))
    except csv.Error:
        # The rows before a very long cell are sample enough.
        pass
    return rows


def _delimiter_score(rows: list[tuple[int, list[str]]]) -> tuple[bool, bool, int, int]:
    """Scores a delimiter. The right one splits the header, and most rows into as many cells."""
    first, *later = [len(cells) for _, cells in rows] or [0]
    if first <= 1:
        return False, False, first, sum(later)
    return True, 2 * later.count(first) >= len(later), first, 0


def _hint(sample: list[str], start: int, name: str) -> str:
    for number, line in enumerate(sample):
        if number and normalize_name(name) in map(
            normalize_name, re.split(f'["{_DELIMITERS}]', line)
        ):
            return f"if the header is line {start + number + 1}, pass --skip-rows {start + number}"
    if normalize_name(name) in re.split(r"\W", normalize_name(sample[0])):
        return "if the columns are divided by another character, name it with --delimiter"
    if sample[0].count("\t") + 1 in _CRITEO_FIELDS and re.match(r"-?\d*\t", sample[0]):
        return "if these are Criteo's logs, which have no header, pass --format criteo"
    if re.match(f"[-+.0-9]+[{_DELIMITERS}]", sample[0]):
        return "the first line must name the columns"
    return ""
