"""A path that may be local or remote."""

import os
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from boxps import _arguments
from boxps._sources import remote

AnyPath: TypeAlias = str | os.PathLike[str]


class Info(NamedTuple):
    is_folder: bool
    # It changes whenever the file may have. A pipe has none.
    stamp: str | None
    size: int


@dataclass(frozen=True)
class Location:
    """As text it has no credentials."""

    site: remote.Site | None
    path: str
    # What a remote listing said of it, which spares a request for each file.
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
        """`None` if nothing is there."""
        if self.listed is not None:
            return self.listed
        if self.site is not None:
            return _remote_info(_ask(self.site, self.path, self.site.inside(self.path)))
        try:
            found = Path(self.path).stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        stamp = f"{found.st_size}:{found.st_ino}:{found.st_mtime_ns}:{found.st_ctime_ns}"
        is_regular = stat.S_ISREG(found.st_mode)
        return Info(stat.S_ISDIR(found.st_mode), stamp if is_regular else None, found.st_size)

    def is_folder(self) -> bool:
        return (info := self.info()) is not None and info.is_folder

    def children(self) -> list["Location"]:
        """In name order. There are none unless it is a folder."""
        if not self.is_folder():
            return []
        if self.site is None:
            return [self / name for name in sorted(p.name for p in Path(self.path).iterdir())]
        from pyarrow.fs import FileSelector

        entries = _ask(self.site, self.path, FileSelector(self.site.inside(self.path)))
        return [
            Location(self.site, (self / entry.base_name).path, _remote_info(entry))
            for entry in sorted(entries, key=lambda entry: entry.base_name)
        ]


def _ask(site: remote.Site, path: str, question: Any) -> Any:
    with site.reach(path) as files:
        return remote.interruptibly(lambda: files.get_file_info(question))


def _remote_info(entry: Any) -> Info | None:
    if entry.type.name == "NotFound":
        return None
    return Info(not entry.is_file, f"{entry.size}:{entry.mtime_ns}", entry.size or 0)


def locate(path: AnyPath | Location, name: str = "the path") -> Location:
    if isinstance(path, Location):
        return path
    return Location(*remote.parse(_arguments.path(name, path)))
