"""Where a run's exports lie in its folder."""

from boxps._sources.folder import is_manifest, move
from boxps._sources.paths import Location
from boxps.trainer._position import Position

SERVING = "serving"
INITIAL = "init"
ABANDONED = "abandoned-"


def base(out: Location, day: str) -> Location:
    return out / SERVING / day / "base"


def delta(out: Location, day: str, day_pass: int) -> Location:
    return out / SERVING / day / f"delta-{day_pass:04}"


def set_aside(out: Location, position: Position, commit: int) -> None:
    """Moves those from after the position. Called again after a crash, it moves the rest."""
    current = {delta(out, str(position.date), n) for n in range(1, position.day_passes + 1)}
    for day in (out / SERVING).children():
        aside = out / f"{ABANDONED}{commit}" / day.name
        for export in [] if day.name in (INITIAL, *position.days) else day.children():
            is_moved = any(map(is_manifest, (aside / export.name).children()))
            if export not in current and not is_moved:
                move(export, aside)
