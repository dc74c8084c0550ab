"""What a served folder has: its exports or checkpoints, and the history that they make."""

from collections.abc import Iterator
from dataclasses import dataclass

from boxps import _saving
from boxps._saving import Commit
from boxps._sources.folder import is_manifest
from boxps._sources.paths import Location
from boxps.errors import CheckpointError
from boxps.trainer._exports import ABANDONED, INITIAL, SERVING


@dataclass(frozen=True)
class Found:
    """A folder with commits, oldest first."""

    folder: Location
    commits: list[Commit]

    def ids(self, field: str = "id") -> list[str]:
        return [commit.manifest[field] for commit in self.commits]

    @property
    def base(self) -> Commit | None:
        """The latest that needs no other."""
        return next((one for one in self.commits[::-1] if one.manifest["parent"] is None), None)

    @property
    def age(self) -> tuple[int, int]:
        """By the table's own clock, since names and file times do not survive a copy."""
        clock = (self.base or self.commits[-1]).table["clock"]
        return clock["date"] or 0, clock["epoch"]


def read(folder: Location) -> Found:
    opened, commits = _saving.for_reading(folder), []
    for number in opened.numbers():
        try:
            commits.append(Commit(opened.commit(number)))
        except CheckpointError:
            # Its writer may have retired it just now.
            if number in opened.numbers():
                raise
    return Found(folder, commits or [Commit(opened.commit(None))])


def is_run(root: Location) -> bool:
    return any(
        day.name == INITIAL or day.name.isdigit() for day in (root / SERVING).children()
    ) and any(map(is_manifest, root.children()))


def run_folders(root: Location) -> Iterator[Location]:
    """Newest first."""
    days = sorted((root / SERVING).children(), key=lambda day: day.name != INITIAL)
    for day in reversed(days):
        # A day's base comes after its deltas.
        exports = sorted(day.children(), key=lambda export: export.name == "base")
        yield from reversed(exports)


def rollbacks(root: Location) -> list[str]:
    return [child.name for child in root.children() if child.name.startswith(ABANDONED)]


def successors(version: str, found: list[Found]) -> Iterator[Found]:
    """The folders that lead on from a version. Where a history forks, the first in `found` wins."""
    left = list(found)
    while one := next((one for one in left if version in one.ids("parent")), None):
        left.remove(one)
        version = one.ids()[-1]
        yield one


def history(start: Found, found: list[Found]) -> set[str]:
    later = successors(start.ids()[-1], found)
    first = start.commits.index(start.base) if start.base else 0
    return {*start.ids()[first:], *(id for one in later for id in one.ids())}
