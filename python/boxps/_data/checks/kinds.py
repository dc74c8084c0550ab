"""Tells from a column's cells what kind of values it has."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import filterfalse, islice
from typing import Literal

from boxps._data.formats import NULLS

KindName = Literal[
    "empty",
    "boolean",
    "integer",
    "fraction",
    "formatted number",
    "rounded id",
    "time",
    "list",
    "python list",
    "text",
]

_JUDGED_VALUES = 400
_MOST = 0.9
_INTEGER = re.compile(r"[-+]?\d+(\.0*)?")
# Without a point or a sign, `12e34567` is a hexadecimal id.
_NUMBER = re.compile(r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d{1,3})?|\d+([eE][-+]\d{1,3})?)")
_WITH_COMMA = re.compile(r"[-+]?\d+(,\d+)?")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(,\d{3})*(\.\d+)?|0")
_CURRENCY = "[$€£¥₹]"
# As a spreadsheet saves a cell: with a currency, a percent sign, or both kinds of separator.
_FORMATTED = re.compile(
    rf"[-(]?({_CURRENCY}\s*-?\d[\d.,]*|\d[\d.,]*\s*(%|{_CURRENCY}))\)?"
    r"|-?[1-9]\d{0,2}((,\d{3})+\.|(\.\d{3})+,)\d+"
)
_EXPONENT = re.compile(r"\d[.,](\d+)[eE]\+?(\d{1,2})|\d{17,}\.0")
_TIME = re.compile(
    r"\d{4}[-/]\d\d?[-/]\d\d?(\b|T\d).*|\d\d?[-/.]\d\d?[-/.]\d{4}\b.*|\d\d?:\d\d:\d\d.*"
)
_PYTHON_LIST = re.compile(r"\[.*\]", re.DOTALL)
# Python's tuples and sets, SQL's arrays, and Scala's `List(a, b)`.
_ENCLOSED = re.compile(r"[A-Za-z]*[({](.*)[)}]", re.DOTALL)
# Ordinary text hardly ever has the first of these, and often has the last.
_PLAIN_SEPARATORS = ("|", "^", "\x01", "\x02", "\x03", "\t")
_PUNCTUATION = (";", ",", " ", "#", "~", "&", "+", "/", ":")


@dataclass(frozen=True)
class Kind:
    name: KindName
    # A cell that shows it.
    example: str = ""
    # Among the cells that are not empty.
    distinct: int = 0
    # That of a list, or the comma of a fraction that has one.
    separator: str = ""
    # Whether a dense column could read every cell.
    is_numeric: bool = False
    # In a column of numbers, a cell that it could not read.
    stray: str = ""

    @property
    def is_text(self) -> bool:
        return self.name not in ("empty", "integer", "fraction", "formatted number", "rounded id")

    def reads(self, cell: str) -> bool:
        """Whether a dense column could."""
        pattern = _WITH_COMMA if self.separator else _NUMBER
        return bool(pattern.fullmatch(cell)) or cell.lower() in NULLS


def kind_of(cells: Sequence[str]) -> Kind:
    distinct = [cell for cell in dict.fromkeys(cells) if cell.lower() not in NULLS]
    if not distinct:
        return Kind("empty")
    # Evenly, since the first values of a sorted column are all alike.
    values = distinct[:: len(distinct) // _JUDGED_VALUES + 1]
    name, example, separator = _classify(values)
    kind = Kind(name, example, len(distinct), separator)
    if name not in ("integer", "fraction", "rounded id"):
        return kind
    stray = next(filterfalse(kind.reads, distinct), "")
    return replace(kind, is_numeric=not stray, stray=stray)


def _classify(values: list[str]) -> tuple[KindName, str, str]:
    def most(pattern: re.Pattern[str]) -> bool:
        return sum(map(bool, map(pattern.fullmatch, values))) >= _MOST * len(values)

    if {value.lower() for value in values} <= {"true", "false"}:
        return "boolean", values[0], ""
    if rounded := _rounded(values):
        return "rounded id", rounded, ""
    if most(_NUMBER):
        fractions = (v for v in values if _NUMBER.fullmatch(v) and not float(v).is_integer())
        example = next(fractions, None)
        return ("fraction", example, "") if example else ("integer", values[0], "")
    if most(_TIME):
        return "time", values[0], ""
    if most(_PYTHON_LIST):
        return "python list", max(values[:20], key=lambda value: "," in value), ""
    formatted = list(filter(_FORMATTED.fullmatch, values))
    plain = [value for value in values if _NUMBER.fullmatch(value) or _WITH_COMMA.fullmatch(value)]
    if formatted and len({*formatted, *plain}) >= _MOST * len(values):
        return "formatted number", formatted[0], ""
    # Lists of ids of three digits have their first comma in one place, and so may fractions.
    places = {value.find(",") for value in values}
    if most(_THOUSANDS) and len(places) > 1 and places != {-1, 3}:
        return "formatted number", next(value for value in values if "," in value), ""
    if most(_ENCLOSED):
        matches = filter(None, map(_ENCLOSED.fullmatch, values))
        inner = [re.sub("['\"]", "", match[1]) for match in matches]
        if _is_list(inner, ","):
            return "list", next(value for value in values if "," in value), ","
    if most(_WITH_COMMA) and not _is_pairs(values):
        return "fraction", next((value for value in values if "," in value), values[0]), ","
    for separator in (*_PLAIN_SEPARATORS, *_PUNCTUATION):
        if _is_list(values, separator):
            return "list", next(value for value in values if separator in value), separator
    return "text", values[0], ""


def _rounded(values: list[str]) -> str | None:
    """A whole number that has lost its last digits, as a spreadsheet or a float leaves it."""
    lost = [
        value
        for value in values
        if (match := _EXPONENT.fullmatch(value))
        and (not match[1] or int(match[2]) > min(len(match[1]), 15))
    ]
    others = set(values) - set(lost)
    is_whole = all(_INTEGER.fullmatch(it) or "e+" in it.lower() for it in islice(others, 100))
    # R writes an exact 15000000 as 1.5e+07 too, but few numbers are so round.
    is_common = 5 * len(lost) >= len(values) or any(len(value) > 9 for value in lost)
    return lost[0] if lost and is_whole and is_common else None


def _is_pairs(values: list[str]) -> bool:
    """Whether cells such as `12,7` are lists of up to two ids. A fraction has `05` at times."""
    pairs = [value.split(",") for value in values if "," in value]
    firsts, seconds = ({pair[side] for pair in pairs} for side in (0, 1))
    if any(second.startswith("0") and len(second) > 1 for second in seconds):
        return False
    return len(set(map(len, seconds))) > 1 and 2 * len(firsts & seconds) > len(firsts | seconds)


def _is_list(values: list[str], separator: str) -> bool:
    if 10 * sum(separator in value for value in values) < len(values):
        return False
    lists = [list(filter(None, map(str.strip, value.split(separator)))) for value in values]
    items = Counter(item for parts in lists for item in parts)
    firsts = {parts[0] for parts in lists if parts}
    laters = [item for parts in lists for item in parts[1:]]
    if not laters:
        return False
    # Unlike the parts of `Austin, TX` or of a path, the items of a list may stand anywhere.
    is_unordered = 3 * sum(item in firsts for item in laters) >= len(laters)
    is_ragged = len(set(map(len, lists))) > 1
    if separator in _PLAIN_SEPARATORS:
        return is_unordered or is_ragged
    # Such as `21:52`, `16:9` or `300/250`.
    if separator in ":/" and not is_ragged:
        return False
    are_ids = all(re.fullmatch(r"[\w.-]*\d[\w.-]*", item) for item in items)
    if are_ids and is_ragged and separator in ";, ":
        return True
    return is_unordered and 4 * len(items) <= items.total() and len(items) < 2 * len(values)
