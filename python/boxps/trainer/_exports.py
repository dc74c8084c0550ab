"""Where a run's exports lie in its folder, and which of them no checkpoint stands behind."""

import re
from collections.abc import Iterator
from itertools import count

from boxps._job_folders import DAY, INITIAL, SERVING
from boxps._sources.folder import is_manifest, move
from boxps._sources.paths import Location
from boxps.trainer import _files
from boxps.trainer._position import Position

__all__ = ["ABANDONED", "INITIAL", "SERVING"]

ABANDONED = "abandoned-"

_EXPORT = re.compile("base|delta-[0-9]+")


def base(out: Location, day: str) -> Location:
    return out / SERVING / day / "base"


def delta(out: Location, day: str, day_pass: int) -> Location:
    return out / SERVING / day / f"delta-{day_pass:04}"


def orphans(out: Location, position: Position | None) -> Iterator[tuple[str, Location]]:
    """The day and folder of each export from after the position, or of all; the newest first."""
    finished, current = set[str](), set[Location]()
    if position is not None:
        finished = {INITIAL, *position.days}
        current = {delta(out, str(position.date), n + 1) for n in range(position.day_passes)}
    days = [day for day in (out / SERVING).children() if DAY.fullmatch(day.name)]
    for day in sorted(days, key=lambda day: (day.name != INITIAL, day.name), reverse=True):
        exports = [] if day.name in finished else day.children()
        for export in sorted(exports, key=lambda one: (one.name == "base", one.name), reverse=True):
            if _EXPORT.fullmatch(export.name) and export not in current and _has_files(export):
                yield day.name, export


def set_aside(out: Location, position: Position | None, commit: int) -> list[Location]:
    """Moves the orphans, and returns where to. Called again after a crash, it moves the rest.

    The newest goes first, so that what is left is always a history that can be served.
    """
    moved = []
    for day, export in list(orphans(out, position)):
        # A job may crash more than once after the same commit.
        names = (f"{ABANDONED}{commit}" + (f"-{n}" if n > 1 else "") for n in count(1))
        aside = next(out / name / day for name in names if _has_room(out / name / day, export))
        move(export, aside)
        moved.append(aside / export.name)
    return moved


def _has_files(folder: Location) -> bool:
    return any(not file.name.startswith(".") for file in folder.files())


def _has_room(aside: Location, export: Location) -> bool:
    """A remote move copies file by file, so this very export may be there, whole or in part."""
    target = aside / export.name
    if export.site is None:
        return not target.children()
    manifests = filter(is_manifest, export.files())
    return all(_files.read(target / file.name) in (b"", _files.read(file)) for file in manifests)
