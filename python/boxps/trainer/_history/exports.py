"""Where a run's exports lie in its folder, and which of them no checkpoint stands behind."""

import re
from collections.abc import Callable, Iterator
from itertools import chain, count
from typing import NamedTuple

from boxps import _saving
from boxps._data.fs.folder import is_manifest, move, remove_folder
from boxps._data.fs.paths import Location
from boxps._engine.job_folders import (
    ABANDONED,
    ABANDONED_FOLDER,
    DATA_FILE,
    DAY,
    INITIAL,
    SERVING,
    undamaged,
)
from boxps._saving import Commit
from boxps.trainer._history import files
from boxps.trainer._job.position import Position

_EXPORT = re.compile("base|delta-[0-9]+")
_ABANDONED = re.compile(ABANDONED_FOLDER)
_DATA = re.compile(rf"{DATA_FILE}[0-9]+\.[a-z]+|\.boxps[-.].*")


class Orphan(NamedTuple):
    """Files of an export, as one listing had them. Any that come later are another job's."""

    day: str
    folder: Location
    names: list[str]


def base(out: Location, day: str) -> Location:
    return out / SERVING / day / "base"


def delta(out: Location, day: str, day_pass: int) -> Location:
    return out / SERVING / day / f"delta-{day_pass:04}"


def of_checkpoint(out: Location, position: Position) -> Location:
    """The folder of the export that comes just before the checkpoint at that position."""
    if position.date and position.deltas:
        return delta(out, position.date, position.deltas)
    return base(out, max(position.days, default=INITIAL))


def orphans(out: Location, position: Position | None) -> Iterator[Orphan]:
    """Each export from after the position, or all; the newest first."""
    finished = set[str]()
    current = set[Location]()
    if position is not None:
        finished = {INITIAL, *position.days}
        current = {delta(out, str(position.date), n + 1) for n in range(position.deltas)}
    days = [day for day in (out / SERVING).children() if DAY.fullmatch(day.name)]
    for day in sorted(days, key=lambda day: (day.name != INITIAL, day.name), reverse=True):
        exports = [] if day.name in finished else day.children()
        for export in sorted(exports, key=lambda one: (one.name == "base", one.name), reverse=True):
            if _EXPORT.fullmatch(export.name) and export not in current:
                names = [file.name for file in export.files()]
                if not all(name.startswith(".") for name in names):
                    yield Orphan(day.name, export, names)


def conflicts(export: Location, checkpoint: Callable[[], Commit]) -> list[Orphan]:
    """The files of other exports in the folder of the one that the checkpoint names."""
    present = export.files()
    if sum(map(is_manifest, present)) < 2:
        return []
    kept_id = checkpoint().table["exports"]["latest"]
    folder = _saving.for_reading(export)
    # `boxps forget` adds a delta to an export's own folder.
    kept = []
    for commit in reversed(list(undamaged(folder, folder.numbers()))):
        if commit.manifest["id"] == kept_id:
            kept.append(commit.number)
            kept_id = commit.manifest["parent"] if "forgotten" in commit.manifest else None
    if not kept:
        return []
    # An export has no file of an earlier commit, and each file's name has its commit's number.
    own = (*(f"{n:08}-" for n in kept), *(f"manifest-{n:08}." for n in kept), ".")
    names = [file.name for file in present if not file.name.startswith(own)]
    return [Orphan(export.path.split("/")[-2], export, names)] if names else []


def set_aside(out: Location, found: list[Orphan], commit: int) -> list[Location]:
    """Moves the orphans, and returns where to. Called again after a crash, it moves the rest.

    The newest goes first, so that what is left is always a history that can be served.
    """
    moved = []
    earlier = _abandoned(out) if found else []
    for orphan in found:
        # A job may crash more than once after the same commit.
        names = (f"{ABANDONED}{commit}" + (f"-{n}" if n > 1 else "") for n in count(1))
        new = (out / name / orphan.day / orphan.folder.name for name in names)
        targets = chain(_begun_moves(orphan, earlier), new)
        moved.append(next(target for target in targets if _has_room(target, orphan)))
        move(orphan.folder, orphan.names, moved[-1])
    return moved


def clear_before(out: Location, day: str) -> None:
    """Deletes the exports of earlier days, abandoned ones too. It can be repeated."""
    abandoned = _abandoned(out)
    for parent in (out / SERVING, *abandoned):
        days = [one for one in parent.children() if DAY.fullmatch(one.name)]
        for older in (one for one in days if one.name == INITIAL or one.name < day):
            for export in older.children():
                if _EXPORT.fullmatch(export.name):
                    _delete(export)
            remove_folder(older)
        if parent in abandoned:
            remove_folder(parent)


def _abandoned(out: Location) -> list[Location]:
    return [child for child in out.children() if _ABANDONED.fullmatch(child.name)]


def _begun_moves(orphan: Orphan, abandoned: list[Location]) -> Iterator[Location]:
    """Where files of its manifests have gone. A job without a lock has made a commit since."""
    for parent in abandoned:
        target = parent / orphan.day / orphan.folder.name
        if moved := [file.name.encode() for file in target.files() if not is_manifest(file)]:
            manifests = filter(is_manifest, (orphan.folder / name for name in orphan.names))
            # Searched as text, since a damaged one is set aside too.
            if any(name in text for text in map(files.read, manifests) for name in moved):
                yield target


def _delete(export: Location) -> None:
    """The manifests go first, so that no reader finds one whose files are missing."""
    present = export.files()
    for file in filter(is_manifest, reversed(present)):
        files.remove(file)
    if export.site is None and present:
        files.sync_folder(export)
    for file in present:
        if _DATA.fullmatch(file.name):
            files.remove(file)
    remove_folder(export)


def _has_room(target: Location, orphan: Orphan) -> bool:
    """Files move one by one, so this very export may be there, in full or in part."""
    return all(
        file.name in orphan.names and files.read(file) == files.read(orphan.folder / file.name)
        for file in target.files()
        if is_manifest(file)
    )
