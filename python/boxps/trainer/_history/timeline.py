"""The days and passes that a run's kept checkpoints stand for."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

from boxps import _core
from boxps._engine.job_folders import run_notes, undamaged
from boxps._saving import Commit
from boxps.errors import CheckpointError


class Point(NamedTuple):
    """Where a checkpoint stands. `date` is the day under way, and `None` at the end of one."""

    commit: int
    passes: int
    date: str | None
    last_finished: str | None
    skipped_days: int

    @classmethod
    def at(cls, commit: int, position: Mapping[str, Any]) -> Self:
        finished = max(position["days"], default=None)
        skipped = len(position.get("skipped_days", ()))
        return cls(commit, position["passes"], position["date"], finished, skipped)

    def precedes(self, other: Self) -> bool:
        """Whether only a day's end, or the skip of a day, lies between the two."""
        has_ended = self.date is not None and other.date is None
        return self.passes == other.passes and (has_ended or self.skipped_days < other.skipped_days)


def is_day(when: int | str) -> bool:
    """No run has ten million passes, so eight digits are a date."""
    return re.fullmatch("[0-9]{8}", str(when)) is not None


class Timeline:
    """Without what a rollback has abandoned.

    Attributes:
        days: The checkpoint at the end of each day, oldest first.
        passes: That of each pass; of a day's last, the one before the day's end if it is kept.
    """

    def __init__(self) -> None:
        self.days: dict[str, Point] = {}
        self.passes: dict[int, Point] = {}

    @classmethod
    def of(cls, commits: Iterable[Commit]) -> Self:
        """They come oldest first. Another program's are passed over."""
        timeline = cls()
        for commit in filter(run_notes, commits):
            timeline.add(Point.at(commit.number, run_notes(commit)["position"]))
        return timeline

    @classmethod
    def read(cls, folder: _core.Folder) -> Self:
        # Going back is the very remedy for a damaged checkpoint.
        return cls.of(undamaged(folder, folder.numbers()))

    def add(self, point: Point) -> None:
        """A commit that goes back abandons those after the one that it repeats."""
        self.passes = {
            n: other
            for n, other in self.passes.items()
            if n < point.passes or other.precedes(point)
        }
        self.passes.setdefault(point.passes, point)
        finished = point.last_finished or ""
        self.days = {day: other for day, other in self.days.items() if day <= finished}
        known = self.days.get(finished)
        if point.date is None and finished and not (known and known.precedes(point)):
            self.days[finished] = point

    def retain(self, commits: Iterable[int]) -> None:
        kept = set(commits)
        self.days = {day: point for day, point in self.days.items() if point.commit in kept}
        self.passes = {n: point for n, point in self.passes.items() if point.commit in kept}

    def oldest_base(self) -> str | None:
        """The day of the oldest base that a checkpoint follows. `None` if one follows no day's."""
        points = [*self.days.values(), *self.passes.values()]
        return min((point.last_finished or "" for point in points), default="") or None

    def find(self, when: int | str, purpose: str) -> int:
        """The commit of a day's end or of a pass. `purpose` goes into the error."""
        point = self.days.get(str(when)) if is_day(when) else self.passes.get(int(when))
        if point is not None:
            return point.commit
        wanted = f"the end of day {when}" if is_day(when) else f"pass {when}"
        kept = f"the passes kept are: {', '.join(map(str, self.passes)) or 'none'}"
        if self.days or is_day(when):
            kept += f"; the days kept are: {', '.join(self.days) or 'none'} (see --keep-days)"
        raise CheckpointError(f"there is no checkpoint of {wanted} {purpose}; {kept}")
