"""The files that a glob or a folder stands for."""

import re
import warnings
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from boxps._data import formats
from boxps._data.fs import remote
from boxps._data.fs.paths import AnyPath, Location, locate
from boxps._data.fs.table_logs import Listings, TableFinder
from boxps.errors import DataError, DataWarning

_WILDCARD = re.compile(r"[*?\[]")
# The suffixes that Flume, Flink, rclone, WinSCP, gsutil and browsers give an incomplete file.
_UNFINISHED = re.compile(r"\.(tmp|inprogress(\.[-\w]+)?|partial|filepart|gstmp|crdownload)$")
# Those of Firefox and the AWS CLI. They count only after a data file's full name: Dask's 0.part is
# data, and so is a name that ends with a date or a serial number.
_UNFINISHED_AFTER_NAME = re.compile(r"(.*)\.(part|(?!(?:0\d|19|20)\d{6})[0-9a-fA-F]{8})")
# Hadoop and Hive give their files no extension.
_PART_FILE = re.compile(r"part-(?:[mr]-)?\d+[-\w]*|\d{6}_\d+")


def has_wildcard(text: str) -> bool:
    return _WILDCARD.search(text) is not None


def is_hidden(name: str) -> bool:
    """Spark's rule for markers, checksums and work in progress. `_x=1` is a partition."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _is_unfinished(name: str) -> bool:
    if suffixed := _UNFINISHED_AFTER_NAME.fullmatch(name):
        return formats.has_extension(suffixed[1]) or bool(_PART_FILE.fullmatch(suffixed[1]))
    return _UNFINISHED.search(name) is not None


def _is_skipped(name: str, part: str) -> bool:
    """Whether a file is silently skipped, as by Spark. The pattern's `part` may ask for it."""
    is_unwanted_hidden = is_hidden(name) and not is_hidden(part)
    is_being_copied = name.endswith("._COPYING_") and "_COPYING_" not in part
    # Hadoop's clients mark a folder on S3 with an empty file.
    return is_unwanted_hidden or is_being_copied or name.endswith("_$folder$")


class Search:
    """One expansion of some patterns, which lists no folder twice."""

    def __init__(self, tables: TableFinder | None = None) -> None:
        self._listings = Listings()
        self._tables = tables or TableFinder()
        self._unfinished: dict[Location, None] = {}

    def matches(self, pattern: Location) -> Iterator[Location]:
        """The file, or the files in the folder and below it, or those of the glob."""
        if (info := pattern.info()) is not None and not info.is_folder:
            return iter([Location(pattern.site, pattern.path, info if pattern.site else None)])
        if info is None and (wildcard := _WILDCARD.search(pattern.path)):
            fixed = pattern.path.rfind("/", 0, wildcard.start()) + 1
            parts = [part for part in pattern.path[fixed:].split("/") if part]
            return self._walk(Location(pattern.site, pattern.path[:fixed]), parts, set())
        return self._walk(Location(pattern.site, pattern.path, info), [], set())

    def files(self, pattern: Location) -> list[Location]:
        """The matches in name order. Raises if there are none, or if they are in a logged table."""
        found = set()
        for file in self.matches(pattern):
            found.add(file)
            if file != pattern and (table := self._tables.table_containing(file, self._listings)):
                raise DataError(
                    f"{pattern} cannot be read as plain files: {table}. Export it to a folder of "
                    "its own, name its current files one by one, or give its reader to set_arrow",
                    str(table.root),
                )
        if not found:
            hint = "; the folder has no data files" if pattern.is_folder() else ""
            raise remote.missing(
                str(pattern), hint + "".join(f"; {d}" for d in self._unfinished_warnings())
            )
        return sorted(found, key=str)

    def warn(self) -> None:
        """Warns of unfinished files that were skipped, and of folders that could not be checked."""
        messages = self._unfinished_warnings() + [
            f"{folder} may not be listed, so it is not known whether it is a table with a log"
            for folder in self._tables.unlistable[:1]
        ]
        for message in messages:
            warnings.warn(message, DataWarning, stacklevel=1)

    def warn_of_tables(self, files: Iterable[Location]) -> None:
        """Warns if files named one by one, as by a shell's glob, are in a logged table."""
        local = (file for file in files if file.site is None)
        tables = (self._tables.table_containing(file, self._listings) for file in local)
        for table in dict.fromkeys(filter(None, tables)):
            message = f"{table}; those that were named are read, whether or not they are"
            warnings.warn(message, DataWarning, stacklevel=1)

    def _unfinished_warnings(self) -> list[str]:
        if not self._unfinished:
            return []
        first, *others = self._unfinished
        more = f", as are {len(others)} more" if others else ""
        return [f"{first} is left out{more}: its name says that it is still being written"]

    def _walk(
        self, folder: Location, parts: list[str], seen: set[tuple[Location, int]]
    ) -> Iterator[Location]:
        # Several `**` reach a folder in exponentially many ways.
        if (folder, len(parts)) in seen:
            return
        seen.add((folder, len(parts)))
        part, *later = parts or ["*"]
        if part == "**":
            yield from self._walk(folder, later, seen)
        for child in self._listings.children(folder):
            name = child.name
            if _is_skipped(name, part) or not (name == part or fnmatchcase(name, part)):
                continue
            if child.is_folder():
                yield from self._walk(child, parts if part == "**" else later, seen)
            elif not later and _is_unfinished(name) and not part.endswith(name.split(".")[-1]):
                self._unfinished[child] = None
            elif not later:
                yield child


def matches(pattern: Location) -> list[Location]:
    """The matches in name order, with no check that they can be read."""
    return sorted(set(Search().matches(pattern)), key=str)


def expand(patterns: Iterable[AnyPath | Location]) -> list[Location]:
    """The files to read. Every pattern must match."""
    search = Search()
    files = [file for pattern in patterns for file in search.files(locate(pattern))]
    search.warn()
    return files
