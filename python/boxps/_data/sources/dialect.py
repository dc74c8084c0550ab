"""Finds what divides the cells of a CSV, from its first lines."""

import csv
import re
from collections.abc import Collection
from typing import NamedTuple

from boxps._data.schema import normalize_name

DELIMITERS = ",\t;|"

# Stands for a delimiter of several characters, which Python's reader does not take.
_PLACEHOLDER = "\uffff"
_MAX_CANDIDATES = 8


class Row(NamedTuple):
    # Counted from 1, among the lines that were split.
    last_line: int
    cells: list[str]


def split_rows(lines: list[str], delimiter: str, has_quotes: bool) -> list[Row]:
    """The rows that are not blank."""
    letter = delimiter if len(delimiter) == 1 else _PLACEHOLDER
    reader = csv.reader(
        (line.replace(delimiter, letter) for line in lines),
        delimiter=letter,
        quoting=csv.QUOTE_MINIMAL if has_quotes else csv.QUOTE_NONE,
        skipinitialspace=delimiter != " ",
    )
    rows = []
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                rows.append(Row(reader.line_num, [it.replace(letter, delimiter) for it in cells]))
    except csv.Error:
        # The rows before a very long cell are sample enough.
        pass
    return rows


def detect_delimiter(
    lines: list[str], *, has_quotes: bool, is_tsv: bool, names: Collection[str], width: int
) -> str:
    """`names` are columns that a header should have, and `width` their number if it is known."""
    wanted = set(map(normalize_name, names))

    def score(delimiter: str) -> tuple[int, ...]:
        rows = split_rows(lines, delimiter, has_quotes)
        first, *later = [len(row.cells) for row in rows] or [0]
        has_names = bool(rows) and not wanted.isdisjoint(map(normalize_name, rows[0].cells))
        has_width = first == width > 0
        # Some programs write commas into a file that is called TSV.
        is_promised = is_tsv and delimiter == "\t" and (first > 1 or has_names or has_width)
        is_even = 2 * later.count(first) >= len(later)
        evenness = (True, is_even, first, 0) if first > 1 else (False, False, first, sum(later))
        # The first line may be a title.
        has_width_later = width > 1 and 2 * later.count(width) > len(later)
        return has_names, is_promised, has_width, has_width_later, *evenness

    return max(DELIMITERS, key=score)


def better_delimiter(lines: list[str], cells: int, has_quotes: bool) -> str | None:
    """Punctuation that divides all rows alike, and into more than `cells` cells."""
    marks = re.findall(r"""[^\w"'.+\-\r\n]+""", lines[0])
    for mark in list(dict.fromkeys(one.strip(" ") or " " for one in marks))[:_MAX_CANDIDATES]:
        widths = {len(row.cells) for row in split_rows(lines, mark, has_quotes)}
        if len(widths) == 1 and min(widths) > cells:
            return mark
    return None
