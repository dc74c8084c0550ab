"""What a served folder has: its exports or checkpoints, and the history that they make."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from boxps import _core, _saving
from boxps._data.fs.paths import Info, Location
from boxps._engine.job_folders import ABANDONED, INITIAL, SERVING
from boxps._saving import Commit
from boxps.errors import CheckpointError
from boxps.serving._listings import Listings


class Age(NamedTuple):
    """How far a table had come, by its own clock. The greater is the newer."""

    date: int
    epoch: int


@dataclass(frozen=True, eq=False)
class CommitFolder:
    """A folder with commits, oldest first."""

    folder: Location
    commits: list[Commit]
    # As the listing had them before they were read.
    manifests: dict[str, Info | None]

    @cached_property
    def ids(self) -> list[str]:
        return [commit.manifest["id"] for commit in self.commits]

    @cached_property
    def parents(self) -> list[str | None]:
        return [commit.manifest["parent"] for commit in self.commits]

    @cached_property
    def base(self) -> Commit | None:
        """The latest commit that has no parent."""
        return next((one for one in self.commits[::-1] if one.manifest["parent"] is None), None)

    @cached_property
    def times(self) -> dict[str, float | None]:
        """By id, the Unix time of each manifest that the listing had."""
        infos = (self.manifests.get(_file_name(commit)) for commit in self.commits)
        return {id: info.modified for id, info in zip(self.ids, infos, strict=True) if info}

    def chain(self, after: str | None = None) -> list[Commit]:
        """The latest commit and its ancestors here, oldest first, as far as they follow `after`."""
        chain = [self.commits[-1]]
        for commit in self.commits[-2::-1]:
            if (parent := chain[-1].manifest["parent"]) in (after, None):
                break
            if commit.manifest["id"] == parent:
                chain.append(commit)
        return chain[::-1]

    @property
    def own_history(self) -> set[str]:
        return set(self.ids[self.commits.index(self.base) if self.base else 0 :])

    @property
    def age(self) -> Age:
        """Names and file times would not survive a copy."""
        clock = (self.base or self.commits[-1]).table["clock"]
        return Age(clock["date"] or 0, clock["epoch"])


class Catalog:
    """Where a history forks, the first in `found` wins."""

    def __init__(
        self, found: list[CommitFolder], rollbacks: list[str], empty: list[Location]
    ) -> None:
        self.found = found
        self.rollbacks = rollbacks
        self._empty = empty
        self.by_id = {id: one for one in found[::-1] for id in one.ids}
        self._by_parent: dict[str | None, list[CommitFolder]] = {}
        for one in found:
            for parent in one.parents:
                self._by_parent.setdefault(parent, []).append(one)

    @cached_property
    def times(self) -> dict[str, float | None]:
        return {id: time for one in self.found[::-1] for id, time in one.times.items()}

    def successors(self, version: str) -> Iterator[CommitFolder]:
        """The folders that lead on from a version."""
        passed = set[CommitFolder]()
        while left := [one for one in self._by_parent.get(version, ()) if one not in passed]:
            passed.add(left[0])
            version = left[0].ids[-1]
            yield left[0]

    def deltas_after(self, version: str) -> list[Commit]:
        """Those of the successors, as far as each follows the one before."""
        deltas: list[Commit] = []
        for one in self.successors(version):
            chain = one.chain(version)
            if chain[0].manifest["parent"] != version:
                break
            deltas += chain
            version = one.ids[-1]
        return deltas

    def ids_after(self, version: str) -> set[str]:
        return {id for one in self.successors(version) for id in one.ids}

    def history(self, start: CommitFolder) -> set[str]:
        return start.own_history | self.ids_after(start.ids[-1])

    def erasures(self, ids: set[str]) -> dict[str, str]:
        """For those of these commits that `boxps forget` has rewritten, its salt."""
        manifests = self._manifests_of(ids)
        return {one["id"]: one["erased_by"] for one in manifests if "erased_by" in one}

    def forgettings(self, ids: set[str]) -> set[str]:
        """The salts of those of these commits that are deltas of `boxps forget`."""
        return {one["forgotten"]["salt"] for one in self._manifests_of(ids) if "forgotten" in one}

    def _manifests_of(self, ids: set[str]) -> Iterator[dict[str, Any]]:
        manifests = (commit.manifest for one in self.found for commit in one.commits)
        return (manifest for manifest in manifests if manifest["id"] in ids)

    def next_by_name(self, folder: Location) -> Location:
        """Where a writer that uses its folders again and again will go next."""
        folders = {folder, *(one.folder for one in self.found)}
        ring = sorted(folders, key=lambda one: (len(one.path), one.path))
        return ring[(ring.index(folder) + 1) % len(ring)]

    def next_empty(self, folder: Location) -> list[Location]:
        """Where a writer that made its folders in advance will go: two, as one may be a base's."""
        ring = sorted(self._empty, key=_natural)
        at = bisect_right(ring, _natural(folder), key=_natural)
        return (ring[at:] + ring[:at])[:2]


def _natural(folder: Location) -> str:
    """Puts 9 before 10."""
    return re.sub("[0-9]+", lambda number: number[0].zfill(20), folder.path)


def read(
    folder: Location, manifests: dict[str, Info | None], earlier: CommitFolder | None
) -> CommitFolder:
    """Only the manifests that have changed since `earlier` are read."""
    opened = _saving.for_reading(folder)
    commits = []
    known = {}
    if earlier is not None:
        same = {name for name, _ in earlier.manifests.items() & manifests.items()}
        known = {one.number: one for one in earlier.commits if _file_name(one) in same}
    for number in opened.numbers():
        try:
            commits.append(known.get(number) or _without_notes(opened.commit(number)))
        except CheckpointError:
            # Its writer may have retired it just now.
            if number in opened.numbers():
                raise
    return CommitFolder(folder, commits or [_without_notes(opened.commit(None))], manifests)


def _without_notes(native: _core.Commit) -> Commit:
    """Parsed, they take most of its memory, and a folder may have thousands of exports."""
    commit = Commit(native)
    commit.notes.clear()
    return commit


def _file_name(commit: Commit) -> str:
    return str(commit.path).rpartition("/")[2]


def is_run(listings: Listings, root: Location) -> bool:
    top = listings[root]
    return bool(top.manifests and root / SERVING in top.folders) and any(
        day.name == INITIAL or day.name.isdigit() for day in listings[root / SERVING].folders
    )


def run_folders(listings: Listings, root: Location) -> Iterator[Location]:
    """Newest first."""
    days = sorted(listings[root / SERVING].folders, key=lambda day: day.name != INITIAL)
    for day in reversed(days):
        # A day's base comes after its deltas.
        exports = sorted(listings[day].folders, key=lambda export: export.name == "base")
        yield from reversed(exports)


def all_folders(listings: Listings, folder: Location) -> Iterator[Location]:
    """The folder and those below it, last by name first, without what a run has set aside."""
    listing = listings[folder]
    for child in reversed(listing.folders):
        if not (listing.manifests and child.name.startswith(ABANDONED)):
            yield from all_folders(listings, child)
    yield folder


def rollbacks(listings: Listings, root: Location) -> list[str]:
    return [child.name for child in listings[root].folders if child.name.startswith(ABANDONED)]
