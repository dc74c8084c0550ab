"""Erases keys from all that is saved in a folder and below, and makes servers drop them.

Servers are told first, by a delta that a new checkpoint then names, so that the next delta follows
it. Then each folder is rewritten. A key stays in some file until the very end, so after a crash the
next call finds it, and does what is left.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from boxps import _arguments, _core, _saving
from boxps._data.fs.paths import Location
from boxps._engine import job_folders
from boxps._engine.job_folders import run_notes
from boxps._saving import Commit
from boxps.errors import CheckpointError
from boxps.trainer._history import damage, exports, files
from boxps.trainer._job.position import Position

Schema = dict[str, Any] | None

_ABANDONED = re.compile(f"/{job_folders.ABANDONED_FOLDER}/")
_NOTHING_ERASED = "nothing was erased. Restore that file, or delete the manifests that need it"


@dataclass
class Outcome:
    """What one call has done.

    Attributes:
        found: The keys that some file had.
        published: The folders that have got a delta.
        unfollowed: Those of them whose delta no checkpoint here names.
    """

    found: set[int] = field(default_factory=set)
    commits: int = 0
    files: int = 0
    published: list[Location] = field(default_factory=list)
    unfollowed: list[Location] = field(default_factory=list)


class _Export(NamedTuple):
    """A folder's latest export. `ids` has its own, and those that only forgettings lead on from."""

    folder: Location
    ids: list[str]
    age: tuple[int, int]


class _Checkpoints:
    """A folder of checkpoints, which is locked throughout."""

    def __init__(self, place: Location, folder: _core.Folder) -> None:
        self.place = place
        self.folder = folder
        self.latest = Commit(folder.commit(None))
        self.run = run_notes(self.latest)
        # The commit that this call has made.
        self._own: int | None = None

    @property
    def latest_export(self) -> str | None:
        latest: str | None = (self.latest.table["exports"] or {}).get("latest")
        return latest

    def has(self, folder: Location) -> bool:
        return f"{folder.path}/".startswith(f"{self.place.path.rstrip('/')}/")

    def shut_out_job(self) -> None:
        """Where no lock is certain, a job stops at its next save if it finds another's commit."""
        if self.run and self._own is None and not self.folder.is_exclusive():
            self.repeat(None)

    def repeat(self, export: str | None) -> None:
        earlier, self._own = self._own, _core.repeat_checkpoint(self.folder, export)
        if earlier is not None:
            files.remove(self.place / f"manifest-{earlier:08}.json")

    def set_orphans_aside(self) -> None:
        """As the job would at its start. Servers may be on them, and so miss the delta."""
        if not self.run:
            return
        position = Position(**_arguments.known_fields(Position, self.run["position"]))
        if not self.run.get("rolled_back"):
            damage.lost_commit(self.place, self.latest.number, position)
        if not self.run["settings"]["by_days"]:
            return
        orphans = list(exports.orphans(self.place, position))
        own = exports.of_checkpoint(self.place, position)
        # The delta of a call that was cut short stays, since servers may have taken it.
        if not ((export := _latest_export(own)) and self.latest_export in export.ids[1:]):
            orphans += exports.conflicts(own, lambda: self.latest)
        if orphans:
            self.shut_out_job()
            exports.set_aside(self.place, orphans, self.latest.number)


def forget(root: Location, make_eraser: Callable[[list[Schema]], _core.Eraser]) -> Outcome:
    """`make_eraser` gets each way in which the models here have read their records."""
    _saving.for_reading(root)
    if (run := job_folders.job_of_exports(root)) is not None:
        raise CheckpointError(f"{root}: this is among the exports of a job; name its folder, {run}")
    if not (folders := _saved_folders(root)):
        raise CheckpointError(f"{root}: there is no saved model here or below")
    with ExitStack() as stack:
        locked = {root: stack.enter_context(_locking(root))}
        schemas = dict[str, Schema]()
        checkpoints = []
        for place in folders:
            commits = _commits(place)
            schemas |= {json.dumps(one.notes["schema"]): one.notes["schema"] for one in commits}
            if commits and commits[-1].manifest["kind"] == "checkpoint":
                if place != root:
                    locked[place] = stack.enter_context(_locking(place))
                checkpoints.append(_Checkpoints(place, locked[place]))
        eraser = make_eraser(list(schemas.values()))
        for one in checkpoints:
            one.set_orphans_aside()
        return _erase(eraser, _saved_folders(root), checkpoints, locked)


def _erase(
    eraser: _core.Eraser,
    folders: list[Location],
    checkpoints: list[_Checkpoints],
    locked: dict[Location, _core.Folder],
) -> Outcome:
    @contextmanager
    def writing(place: Location) -> Iterator[_core.Folder]:
        with ExitStack() as stack:
            yield locked.get(place) or stack.enter_context(_locking(place))

    outcome = Outcome()
    findings = {}
    for place in folders:
        with _before_any_change():
            found = eraser.search(_saving.for_reading(place))
        if keys := found.keys():
            findings[place] = found
            outcome.found.update(keys)
    if not findings:
        return outcome
    affected = [one for one in checkpoints if not one.run or any(map(one.has, findings))]
    for one in affected:
        one.shut_out_job()
    for export, followers in _served_exports(folders, checkpoints, affected):
        with writing(export.folder) as folder:
            delta = eraser.publish(folder)
        for one in followers:
            one.repeat(delta)
        outcome.published.append(export.folder)
        outcome.unfollowed += [] if followers else [export.folder]
    for place, found in findings.items():
        with writing(place) as folder:
            commits, rewritten = eraser.rewrite(folder, found)
            eraser.remove_files(folder, found)
        outcome.commits += commits
        outcome.files += rewritten
    return outcome


def _served_exports(
    folders: list[Location], checkpoints: list[_Checkpoints], affected: list[_Checkpoints]
) -> Iterator[tuple[_Export, list[_Checkpoints]]]:
    """The exports that end a history, each with the checkpoints whose next delta follows it."""
    jobs = [one for one in checkpoints if one.run]
    live = [place for place in folders if not _is_abandoned(place, jobs)]
    latest = [export for place in live if (export := _latest_export(place))]
    parents = {commit.manifest["parent"] for export in latest for commit in _commits(export.folder)}
    ends = [export for export in latest if export.ids[0] not in parents]
    # A program may save deltas without a checkpoint.
    of_programs = [one for one in ends if not any(_is_export_of(job, one) for job in jobs)]
    newest = max(of_programs, key=lambda export: export.age, default=None)
    waiting = list(affected)
    for export in ends:
        followers = [
            one
            for one in waiting
            if one.latest_export in export.ids and (not one.run or _is_export_of(one, export))
        ]
        waiting = [one for one in waiting if one not in followers]
        if followers or export is newest:
            yield export, followers


def _is_abandoned(place: Location, jobs: list[_Checkpoints]) -> bool:
    below = (place.path.removeprefix(job.place.path.rstrip("/")) for job in jobs if job.has(place))
    return any(map(_ABANDONED.match, below))


def _is_export_of(job: _Checkpoints, export: _Export) -> bool:
    return export.folder.path.startswith(f"{(job.place / job_folders.SERVING).path}/")


def _latest_export(place: Location) -> _Export | None:
    commits = _commits(place) if place.files() else []
    if not commits or commits[-1].manifest["kind"] == "checkpoint":
        return None
    ids = [commits[-1].manifest["id"]]
    for commit in reversed(commits):
        if commit.manifest["id"] == ids[-1] and "forgotten" in commit.manifest:
            ids.append(commit.manifest["parent"])
    clock = commits[-1].table["clock"]
    return _Export(place, ids, (clock["date"] or 0, clock["epoch"]))


def _commits(place: Location) -> list[Commit]:
    folder = _saving.for_reading(place)
    with _before_any_change():
        return [Commit(folder.commit(number)) for number in folder.numbers()]


def _saved_folders(root: Location) -> list[Location]:
    """Those with a manifest or a data file. One that links lead to again comes only once."""
    found = []
    seen = set[str]()
    waiting = [root]
    while waiting:
        place = waiting.pop()
        if (path := place.absolute()) not in seen:
            seen.add(path)
            children = place.children()
            found += [place] if any(map(job_folders.is_saved_file, children)) else []
            below = [Location(child.site, child.path) for child in children if child.is_folder()]
            # So that a folder is known by its own name, and not by a link's.
            waiting[:0] = [one for one in below if one.absolute() != f"{path}/{one.name}"]
            waiting += [one for one in below[::-1] if one.absolute() == f"{path}/{one.name}"]
    return found


@contextmanager
def _locking(place: Location) -> Iterator[_core.Folder]:
    with ExitStack() as stack:
        try:
            folder = stack.enter_context(_saving.for_writing(place))
        except CheckpointError as error:
            if "locked by another writer" not in str(error):
                raise
            raise CheckpointError(
                f"{place}: a job or another program is writing to this folder; stop it, run boxps "
                "forget, and start it again"
            ) from None
        yield folder


@contextmanager
def _before_any_change() -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        if "the file is damaged" in str(error) or "the file is missing" in str(error):
            raise CheckpointError(f"{error}; {_NOTHING_ERASED}") from None
        raise
