"""Finds a CSV's delimiter and the names of its columns in its first bytes, or says why not."""

import codecs
import re
import shlex
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from boxps._data import formats
from boxps._data.schema import Header, format_names, normalize_name
from boxps._data.settings import ReadSettings
from boxps._data.sources import dialect
from boxps._data.sources.first_row import FirstRow, is_number
from boxps.errors import DataError

# How far into a file its header is looked for.
HEADER_BYTES = 2 << 20

_SAMPLE_LINES = 30
# A column of lists may be empty in many rows.
_TEXT_LINES = 1000
_CRITEO_FIELDS = range(15, 41)
_ENCODING = "name its encoding, as in --encoding"
_NO_HEADER = "pass --no-header, and name the columns with --columns"


@dataclass(frozen=True)
class Layout:
    header: Header
    delimiter: str
    # The lines before the first record.
    lines: int
    has_header: bool = True
    # A warning, if the first line may not be what it is taken for.
    doubt: str | None = None


def read_layout(origin: str, head: bytes, settings: ReadSettings) -> Layout | None:
    """`None` if there is nothing but blank lines."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise DataError(f"{origin}: it is not UTF-8; {_ENCODING} utf-16", origin)
    if head.startswith(b"PAR1"):
        # An extension outranks --format, so that CSV and Parquet can be read together.
        is_misnamed = formats.of_name(origin) in formats.TABLES
        advice = "end its name with .parquet" if is_misnamed else "pass --format parquet"
        raise DataError(f"{origin}: it is Parquet; {advice}", origin)
    lines = head.removeprefix(codecs.BOM_UTF8).decode(errors="replace").split("\n")
    above = settings.skip_rows
    start = _next_nonblank(lines, above, settings)
    # Excel takes this line as the name of the delimiter.
    if start < len(lines) and (named := re.fullmatch('"?sep=([ -~\t])"?\r?', lines[start])):
        above = start + 1
        start = _next_nonblank(lines, above, settings)
        settings = replace(settings, delimiter=settings.delimiter or named[1])
    if start >= len(lines):
        return None
    sample = _Sample(origin, lines, start, settings)
    sample.check_text(has_own_replacement="\ufffd".encode() in head)
    return sample.layout(above)


def _next_nonblank(lines: list[str], start: int, settings: ReadSettings) -> int:
    def is_filled(at: int) -> bool:
        line = lines[at].replace(settings.delimiter or ",", "")
        return bool(line.strip(f' \r"{dialect.DELIMITERS}'))

    return next(filter(is_filled, range(start, len(lines))), len(lines))


class _Sample:
    """A file's lines, from the first that is not blank."""

    def __init__(self, origin: str, lines: list[str], start: int, settings: ReadSettings) -> None:
        self._origin = origin
        self._start = start
        self._settings = settings
        self._text = [
            line[:HEADER_BYTES].rstrip("\r") + "\n" for line in lines[start:][:_TEXT_LINES]
        ]
        self._lines = self._text[:_SAMPLE_LINES]
        self._first_line = lines[0][:HEADER_BYTES].rstrip("\r") + "\n"
        self._slots = [slot.column or slot.name for slot in settings.slots]
        labels = settings.joined_labels or settings.unread_label or "label"
        self._labels = [*labels.split(","), *settings.labels]

    def check_text(self, *, has_own_replacement: bool) -> None:
        first = self._lines[0]
        # A record may have a stray NUL, and UTF-16 has one in most of its characters.
        expects_header = self._settings.header and not self._settings.columns
        if first.count("\0") > (0 if expects_header else len(first) // 4):
            raise self._refuse(f"it is not UTF-8 text; if it is text, {_ENCODING} utf-16le")
        if "\ufffd" in first and not has_own_replacement:
            raise self._refuse(f"it is not UTF-8; {_ENCODING} cp1252")
        if "\r" in first:
            raise self._refuse("it has a carriage return inside; lines must all end alike")
        if len(first) >= HEADER_BYTES - len(codecs.BOM_UTF8) or not self._rows:
            raise self._refuse("this is too long for a header")

    def layout(self, above: int) -> Layout:
        """`above` are the lines that are no records, whether or not there is a header."""
        settings = self._settings
        cells = self._cells
        with_header = self._layout(cells, self._start + self._rows[0].last_line)
        if settings.header and not settings.columns:
            self._check_is_no_title()
            if not self._first_row.looks_like_record(self._labels):
                return with_header
            doubt = f"is taken for the header, but looks like a record; if it is one, {_NO_HEADER}"
            return replace(with_header, doubt=doubt)
        known = settings.columns or self._slots
        if self._first_row.has_names(known):
            return with_header
        if len(cells) == 1:
            self._check_is_no_title()
        is_like_header = self._first_row.looks_like_header()
        names = self._fitting(known) if known else [str(at) for at in range(len(cells))]
        if names is None and settings.header and is_like_header:
            return with_header
        if names is None or (len(names) == 1 and not known and self._delimiter_hint()):
            raise self._wrong_width(known)
        if is_like_header and settings.header:
            doubt = (
                f"is taken for a header, and its columns for {format_names(names)}, in that order; "
                f"--skip-rows {with_header.lines} confirms that, and --no-header makes it a record"
            )
            return replace(self._layout(names, with_header.lines, is_given=True), doubt=doubt)
        layout = replace(self._layout(names, above, is_given=True), has_header=False)
        if is_like_header:
            doubt = (
                "looks like a header, but is read as a record; if it is a header, leave out "
                f"--no-header, or pass --skip-rows {with_header.lines}"
            )
            return replace(layout, doubt=doubt)
        if settings.skip_rows and self._skips_record():
            doubt = "looks like a record, but --skip-rows leaves it out, as it does in every file"
            return replace(layout, doubt=doubt)
        return layout

    def _skips_record(self) -> bool:
        rows = dialect.split_rows([self._first_line], self._delimiter, self._settings.quotes)
        if not rows or len(rows[0].cells) != len(self._cells):
            return False
        return FirstRow(rows[0].cells, [row.cells for row in self._rows]).looks_like_record([])

    @cached_property
    def _delimiter(self) -> str:
        settings = self._settings
        names = [*self._labels, *self._slots, *settings.columns]
        return settings.delimiter or dialect.detect_delimiter(
            self._lines,
            has_quotes=settings.quotes,
            is_tsv="tsv" in (settings.format, formats.of_name(self._origin)),
            # A record has numbers, however it is divided.
            names=[name for name in names if name and not is_number(name)],
            width=len(settings.columns),
        )

    @cached_property
    def _rows(self) -> list[dialect.Row]:
        return dialect.split_rows(self._lines, self._delimiter, self._settings.quotes)

    @cached_property
    def _cells(self) -> list[str]:
        cells = self._rows[0].cells
        if not self._settings.quotes:
            return cells
        # To Python's reader, a quote after a tab is plain text.
        return [re.sub(r'^\s+"(.*)"\s*$', r"\1", cell) for cell in cells]

    @cached_property
    def _first_row(self) -> FirstRow:
        return FirstRow(self._cells, [row.cells for row in self._rows[1:]])

    @cached_property
    def _all_rows(self) -> list[dialect.Row]:
        return dialect.split_rows(self._text, self._delimiter, self._settings.quotes)

    def _layout(self, names: list[str], lines: int, *, is_given: bool = False) -> Layout:
        positions = {normalize_name(name): at for at, name in reversed(list(enumerate(names)))}

        def texts(name: str) -> list[str]:
            at = positions[normalize_name(name)]
            rows = (row for row in self._all_rows if self._start + row.last_line > lines)
            cells = (row.cells[at] for row in rows if len(row.cells) == len(names))
            return list(filter(str.strip, cells))

        has_brackets = any("[" in line for line in self._text)
        header = Header(
            self._origin,
            names,
            sample=lambda name: next(iter(texts(name)), None),
            hint=self._given_names_hint if is_given else self._hint,
            list_texts=texts if has_brackets else lambda name: [],
            texts=texts,
            is_given=is_given,
        )
        return Layout(header, self._delimiter, lines)

    def _fitting(self, known: list[str]) -> list[str] | None:
        """The names that a row of this width has. A file to score may lack the targets."""
        settings = self._settings
        optional = settings.unread_targets or [settings.weight or ""] * settings.is_scoring
        choices = []
        for count in range(len(optional) + 1):
            absent = set(map(normalize_name, filter(None, optional[:count])))
            choices.append([name for name in known if normalize_name(name) not in absent])
        if not any(row.cells[-1].strip() for row in self._rows):
            # Each line ends with a delimiter.
            choices += [[*names, ""] for names in choices]
        return next((names for names in choices if len(names) == len(self._cells)), None)

    def _check_is_no_title(self) -> None:
        (length, cells), *later = self._rows
        if not any(map(str.strip, cells[1:])) and later and sum(map(bool, later[0].cells)) > 1:
            if len(cells) > 1 and self._first_row.could_be_record():
                return
            raise self._refuse(
                "this looks like a title above the header; pass --skip-rows "
                f"{self._start + length}, or more if the header is further down. If it is the "
                "header, name its --delimiter"
            )

    def _wrong_width(self, known: list[str]) -> DataError:
        cause = f"it has {len(self._cells)} cell(s)"
        if known:
            cause += f", and there are {len(known)} columns: {format_names(known)}"
        hint = self._delimiter_hint() or "name all of this file's, in order, with --columns"
        for before, row in pairwise(self._rows):
            if len(row.cells) == len(known):
                above = self._start + before.last_line
                hint = f"if the records begin after line {above}, pass --skip-rows {above}"
                break
        return self._refuse(f"{cause}; {hint}")

    def _refuse(self, cause: str) -> DataError:
        line = self._start + 1
        return DataError(f"{self._origin}, line {line}: {cause}", self._origin, line)

    def _given_names_hint(self, name: str) -> str:
        if self._settings.columns:
            return ""
        return "with --no-header, columns are named by their positions, or else by --columns"

    def _hint(self, name: str) -> str:
        """For a column that the header lacks."""
        first = self._lines[0]
        wanted = normalize_name(name)
        marks = f'["{dialect.DELIMITERS}]|{re.escape(self._delimiter)}'
        found = [
            self._start + number
            for number, line in enumerate(self._lines)
            if number and wanted in map(normalize_name, re.split(marks, line))
        ]
        if len(found) == 1 and not is_number(name):
            return f"if the header is line {found[0] + 1}, pass --skip-rows {found[0]}"
        if first.count("\t") + 1 in _CRITEO_FIELDS and re.match(r"-?\d*\t", first):
            return (
                "if these are Criteo's logs, pass --format criteo; for other records with no "
                f"header, {_NO_HEADER}"
            )
        if pairs := re.fullmatch(r"\S+(?:\s+[^\s:,]+(:[^\s:,]+)?:[-+.\de]+)+\s*", first[:2000]):
            format = "libffm" if pairs[1] else "libsvm"
            return f"if this is {format}, pass --format {format}"
        if hint := self._delimiter_hint():
            is_named = wanted in normalize_name(first)
            return hint if is_named else f"{hint}; if the first line is a record, {_NO_HEADER}"
        if self._first_row.could_be_record():
            return f"if the first line is a record, {_NO_HEADER}"
        return ""

    def _delimiter_hint(self) -> str:
        mark = dialect.better_delimiter(self._lines, len(self._cells), self._settings.quotes)
        if mark is None:
            return ""
        typed = shlex.quote(mark) if mark.isprintable() else f"${mark!r}"
        return f"if the columns are divided by {mark!r}, pass --delimiter {typed}"
