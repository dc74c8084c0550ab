"""A path that may be local or remote."""

import os
import stat
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from boxps import _arguments
from boxps._data.fs import listing, remote
from boxps._data.fs.listing import Info as Info

AnyPath: TypeAlias = str | os.PathLike[str]


@dataclass(frozen=True)
class Location:
    """A local or remote path. Its `str` contains no credentials."""

    site: remote.Site | None
    path: str
    # The metadata from a remote listing, which saves a request for each file.
    listed: Info | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return f"{self.site or ''}{self.path}"

    def __truediv__(self, name: str) -> "Location":
        is_bare = self.site is None and not self.path
        return Location(self.site, name if is_bare else f"{self.path.rstrip('/')}/{name}")

    @property
    def name(self) -> str:
        return self.path.rstrip("/").rpartition("/")[2]

    def absolute(self) -> str:
        return str(self).rstrip("/") if self.site else str(Path(self.path).resolve())

    def info(self) -> Info | None:
        """`None` if nothing is there. If that cannot be found out, it raises `OSError`."""
        if self.listed is not None:
            return self.listed
        if self.site is not None:
            return listing.info(self.site, self.path)
        try:
            found = Path(self.path).stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        if not stat.S_ISREG(found.st_mode):
            return Info(stat.S_ISDIR(found.st_mode), None, found.st_size)
        stamp = f"{found.st_size}:{found.st_ino}:{found.st_mtime_ns}:{found.st_ctime_ns}"
        return Info(False, stamp, found.st_size, found.st_mtime)

    def is_folder(self) -> bool:
        return (info := self.info()) is not None and info.is_folder

    def children(self) -> list["Location"]:
        """In name order. There are none unless it is a folder; a failure raises `OSError`."""
        return self._list(with_folders=True)

    def files(self) -> list["Location"]:
        """The children that are not folders. GCS finds folders only by listing all below them."""
        return [child for child in self._list(with_folders=False) if not child.is_folder()]

    def _list(self, with_folders: bool) -> list["Location"]:
        if self.site is None:
            names = []
            # Another process may delete it between the two calls.
            with suppress(FileNotFoundError):
                names = [one.name for one in Path(self.path).iterdir()] if self.is_folder() else []
            return [self / name for name in sorted(names)]
        if self.listed is not None and not self.listed.is_folder:
            return []
        entries = listing.entries(self.site, self.path, with_folders)
        return [Location(self.site, (self / name).path, info) for name, info in entries]


def locate(path: AnyPath | Location, name: str = "the path") -> Location:
    if isinstance(path, Location):
        return path
    return Location(*remote.parse(_arguments.path(name, path)))
