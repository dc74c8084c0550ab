"""A dataset's files, as inputs for the core."""

import codecs
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from boxps import _core
from boxps._data import formats
from boxps._data.fs import globs, paths, remote
from boxps._data.fs.folder import open_stream
from boxps._data.fs.paths import Location
from boxps._data.fs.table_logs import TableFinder
from boxps._data.input_shard import InputShard
from boxps._data.schema import Header, normalize_name
from boxps._data.settings import LoadMode, ReadSettings
from boxps._data.sources.header import HEADER_BYTES, read_layout
from boxps._data.sources.pairs import pairs_header
from boxps.errors import DataError, DataWarning, StateError

# How much of the first file is scanned for the slots of a format of pairs.
_SLOTS_BYTES = 16 << 20


class FileSource:
    """A list of files, globs and folders, which is expanded again at each load."""

    def __init__(self, patterns: Sequence[str | Location] | None = None) -> None:
        self._patterns = patterns or []
        self.is_set = patterns is not None
        # A pipe that has been peeked at stays open for the load.
        self._peeked: dict[Hashable, _core.Input] = {}
        # A load expands its patterns several times, but checks their parent folders only once.
        self._tables = TableFinder()

    def format(self) -> str | None:
        return formats.of_files(self._files())

    def header(self, settings: ReadSettings) -> Header:
        files = self._files()
        for file in files:
            if _is_parquet(file, settings):
                from boxps._data.sources.parquet import parquet_header

                read = partial(parquet_header, file)
                return remote.interruptibly(read) if file.site else read()
            if settings.format in formats.PAIRS:
                header = pairs_header(str(file), self._head(file, _SLOTS_BYTES, settings), settings)
            else:
                layout = read_layout(str(file), self._head(file, HEADER_BYTES, settings), settings)
                header = layout.header if layout else None
            if header is not None:
                return header
        raise DataError(f"there are no records in {files[0] if files else 'an empty file list'}")

    def first_line(self, settings: ReadSettings) -> bytes:
        files = self._files() if self.is_set else []
        heads: Iterator[bytes] = (self._head(file, _SLOTS_BYTES, settings) for file in files)
        return next(filter(None, map(bytes.lstrip, heads)), b"").partition(b"\n")[0]

    def starts(
        self, settings: ReadSettings, size: int, columns: set[str]
    ) -> Iterator[tuple[str, bytes | dict[str, Any]]]:
        for file in self._files():
            if _is_parquet(file, settings):
                from boxps._data.sources.parquet import first_arrays

                read = partial(first_arrays, file, columns)
                yield str(file), remote.interruptibly(read) if file.site else read()
            else:
                yield str(file), self._head(file, size, settings)

    def has_text(self, settings: ReadSettings) -> bool:
        return not all(_is_parquet(file, settings) for file in self._files())

    def is_empty(self) -> bool:
        infos = (file.info() for file in (self._files() if self.is_set else []))
        return all(info and info.stamp and not info.size for info in infos)

    def identify(self, settings: ReadSettings) -> list[tuple[str, int | None]]:
        sizes = ((file, info.size if (info := file.info()) else None) for file in self._files())
        return [(file.absolute(), size) for file, size in sizes]

    def inputs(
        self, settings: ReadSettings, shard: InputShard, mode: LoadMode
    ) -> list[_core.Input]:
        inputs = []
        search = globs.Search(self._tables)
        files = self._files(search)
        search.warn()
        search.warn_of_tables(files)
        for number, file in enumerate(files):
            if _is_parquet(file, settings):
                from boxps._data.sources.parquet import parquet_input

                is_own = partial(shard.has, number)
                inputs.append(parquet_input(file, settings, is_own, is_first=number == 0))
            else:
                inputs.append(self._text(file, settings))
        self._peeked.clear()
        self._tables = TableFinder()
        return inputs

    def _files(self, search: globs.Search | None = None) -> list[Location]:
        if not self.is_set:
            raise StateError("the dataset has no files; call set_filelist() first")
        files = []
        search = search or globs.Search(self._tables)
        for pattern in map(paths.locate, self._patterns):
            # The core finds a missing text file itself, in the background.
            is_plain = not (pattern.site or globs.has_wildcard(pattern.path) or pattern.is_folder())
            is_text = formats.of_file(pattern) != "parquet"
            try:
                files += [pattern] if is_plain and is_text else search.files(pattern)
            except DataError:
                self._tables = TableFinder()
                raise
        return files

    def _text(self, file: Location, settings: ReadSettings) -> _core.Input:
        if (
            self._peeked
            and (peeked := self._peeked.pop(_cache_key(file, settings), None)) is not None
        ):
            return peeked
        opener = partial(open_stream, file.site, file.path) if file.site else None
        return _core.Input.text(str(file), opener)

    def _head(self, file: Location, count: int, settings: ReadSettings) -> bytes:
        """Complete lines from the file's start."""
        opened = self._text(file, settings)
        head = opened.peek(count, settings)
        if settings.pipe_command or ((info := file.info()) is not None and info.stamp is None):
            self._peeked[_cache_key(file, settings)] = opened
        lines = head if len(head) < count else head[: head.rfind(b"\n") + 1] or head
        return lines.removeprefix(codecs.BOM_UTF8)


def _cache_key(file: Location, settings: ReadSettings) -> Hashable:
    """A cache key, of everything that a file's bytes depend on."""
    return file, (info := file.info()) and info.stamp, settings.pipe_command, settings.encoding


def _is_parquet(file: Location, settings: ReadSettings) -> bool:
    if settings.pipe_command or settings.format not in (*formats.TABLES, "criteo"):
        return False
    return (formats.of_file(file) or settings.format) == "parquet"


class CsvFile(NamedTuple):
    """What the core must know of one CSV to find its rows, and what splits them into columns."""

    delimiter: str
    has_quotes: bool
    # Whether a row of empty cells is a record, as it is in a file without a label.
    has_empty_records: bool
    has_header: bool
    header_lines: int
    header_cells: int
    split: Callable[[bytes], Any]


@dataclass(frozen=True)
class CsvOpener:
    """What the core calls with the first lines of each CSV."""

    settings: ReadSettings

    def __call__(self, origin: str, head: bytes) -> CsvFile:
        from boxps._data.sources.delimited import Splitter

        if (layout := read_layout(origin, head, self.settings)) is None:
            raise DataError(f"{origin}: there is no header in its first lines", origin)
        if layout.doubt:
            warnings.warn(f"{origin}: its first line {layout.doubt}", DataWarning, stacklevel=1)
        settings = self.settings
        names = map(normalize_name, layout.header.names)
        has_no_label = (
            settings.unlabelled and normalize_name(settings.unread_label or "label") not in names
        )
        split = Splitter(layout, settings)
        cells = len(layout.header.names)
        return CsvFile(
            layout.delimiter,
            settings.quotes,
            has_no_label,
            layout.has_header,
            layout.lines,
            cells,
            split,
        )
