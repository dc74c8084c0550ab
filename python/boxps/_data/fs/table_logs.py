"""Detects tables with a transaction log, such as Delta or Iceberg, among the input's folders.

Such a folder also has files that were replaced, rolled back or never committed, and rows that
were deleted, so reading all of it would give records twice, or ones that are not in the table.
"""

import errno
import os
import re
from functools import cache
from typing import NamedTuple

from boxps._data.fs.paths import Location


class _Log(NamedTuple):
    kind: str
    # The name of a folder in the table's root folder.
    marker: str
    # If the marker is a common word, the folder must also have a file that matches this.
    log_file: re.Pattern[str] | None = None


_LOGS = (
    _Log("a Delta table", "_delta_log"),
    _Log("a Hudi table", ".hoodie"),
    _Log("an Iceberg table", "metadata", re.compile(r"(v\d+|\d+-.*)(\.gz)?\.metadata\.json.*")),
    _Log("a Paimon table", "snapshot", re.compile(r"snapshot-\d+")),
    _Log("the output of a Spark stream", "_spark_metadata"),
)
# As pyarrow words it for S3, GCS and HDFS.
_DENIED = re.compile("ACCESS_DENIED|PERMISSION_DENIED|Permission denied")


class LoggedTable(NamedTuple):
    root: Location
    kind: str

    def __str__(self) -> str:
        return f"{self.root} is {self.kind}, whose log says which of its files are current"


class Listings:
    """Lists each folder once."""

    def __init__(self) -> None:
        self._children: dict[str, list[Location]] = {}

    def children(self, folder: Location) -> list[Location]:
        if (key := _key(folder)) not in self._children:
            self._children[key] = folder.children()
        return self._children[key]

    def subfolder(self, folder: Location, name: str) -> Location | None:
        """One listing answers for all names, but on GCS it would be of everything below."""
        children = [folder / name]
        if folder.site is not None and (not folder.site.is_gcs or _key(folder) in self._children):
            try:
                children = self.children(folder)
            except OSError as error:
                # A malformed name elsewhere in the folder is no concern of this input's.
                if error.errno != errno.EINVAL:
                    raise
        return next((child for child in children if child.name == name and child.is_folder()), None)


def _key(folder: Location) -> str:
    return str(folder / "")


class TableFinder:
    """Finds the logged table that contains a file, and checks each folder once.

    Attributes:
        unlistable: The parent folders of partitions that the user has no permission to list.
    """

    def __init__(self) -> None:
        self._resolve = cache(os.path.realpath)
        self._tables: dict[Location, LoggedTable | None] = {}
        self.unlistable: list[Location] = []

    def table_containing(self, file: Location, listings: Listings) -> LoggedTable | None:
        if file.site is None:
            # A partition may be named by a link, or from within the table.
            file = Location(None, self._resolve(file.path.removesuffix(file.name))) / file.name
        return self._table_above(file, listings)

    def _table_above(self, inner: Location, listings: Listings) -> LoggedTable | None:
        if not inner.name:
            return None
        folder = Location(inner.site, inner.path.rstrip("/").rpartition("/")[0] or "/")
        if folder not in self._tables:
            try:
                self._tables[folder] = _rooted_at(folder, listings) or self._table_above(
                    folder, listings
                )
            except OSError as error:
                # A user's rights often end at their own folder.
                if error.errno != errno.EACCES and not _DENIED.search(str(error)):
                    raise
                self._tables[folder] = None
                self.unlistable += [folder] if "=" in inner.name else []
        return self._tables[folder]


def _rooted_at(folder: Location, listings: Listings) -> LoggedTable | None:
    for kind, name, log_file in _LOGS:
        if (marker := listings.subfolder(folder, name)) is None:
            continue
        if log_file is None or any(
            log_file.fullmatch(file.name) for file in listings.children(marker)
        ):
            return LoggedTable(folder, kind)
    return None
