"""The files that a glob or a folder stands for."""

import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from boxps._sources import remote
from boxps._sources.paths import AnyPath, Location, locate

_WILDCARD = re.compile(r"[*?\[]")
# Markers such as _SUCCESS, checksums, and files that are still being written.
_HIDDEN = (".", "_")


def has_wildcard(text: str) -> bool:
    return _WILDCARD.search(text) is not None


def matches(pattern: Location) -> list[Location]:
    """The file, or the files in the folder and below it, or those of the glob, in name order."""
    if (info := pattern.info()) is not None and not info.is_folder:
        return [Location(pattern.site, pattern.path, info if pattern.site else None)]
    start, parts = pattern, []
    if info is None and (wildcard := _WILDCARD.search(pattern.path)):
        fixed = pattern.path.rfind("/", 0, wildcard.start()) + 1
        start = Location(pattern.site, pattern.path[:fixed])
        parts = [part for part in pattern.path[fixed:].split("/") if part]
    return sorted(set(_walk(start, parts)), key=str)


def _walk(folder: Location, parts: list[str]) -> Iterator[Location]:
    part, *later = parts or ["*"]
    if part == "**":
        yield from _walk(folder, later)
    for child in folder.children():
        if child.name.startswith(_HIDDEN) and not part.startswith(_HIDDEN):
            continue
        # Hadoop's clients mark a folder on S3 with an empty file.
        if child.name.endswith("_$folder$"):
            continue
        if child.name != part and not fnmatchcase(child.name, part):
            continue
        if child.is_folder():
            yield from _walk(child, parts if part == "**" else later)
        elif not later:
            yield child


def expand(patterns: Iterable[AnyPath | Location]) -> list[Location]:
    """Every pattern must match."""
    files = []
    for pattern in map(locate, patterns):
        if not (found := matches(pattern)):
            hint = "; the folder has no data files" if pattern.is_folder() else ""
            raise remote.missing(str(pattern), hint)
        files += found
    return files
