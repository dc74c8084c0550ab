"""Keeps the last checkpoint of each recent day, and clears the exports that are older."""

import datetime
import sys
from typing import Any

from boxps import _core
from boxps._data.fs.paths import Location
from boxps._distributed.operations import Op
from boxps._distributed.ranks import Ranks
from boxps._engine.job_folders import run_notes, undamaged
from boxps._saving import Commit
from boxps.trainer._history import exports
from boxps.trainer._history.figures import ROLLBACKS, Line
from boxps.trainer._history.timeline import Point, Timeline
from boxps.trainer._job.position import Position


class KeptDays:
    """All ranks make its calls, and the first does the work."""

    def __init__(self, out: Location, folder: _core.Folder, ranks: Ranks) -> None:
        self._out = out
        self._folder = folder
        self._ranks = ranks
        self._count = 0
        self._timeline = Timeline()
        # The passes of the latest commit, and the rollback that made it.
        self._passes = 0
        self._rollback: Line | None = None

    def open(self, keep_days: int | None) -> int:
        """Without `keep_days`, it keeps as many days as the run has so far. Returns how many."""
        self._count, self._passes, self._rollback = self._ranks.run_on_root(
            Op.JOB_HISTORY, lambda: self._read(keep_days)
        )
        self._ranks.run_on_root(Op.JOB_HISTORY, self._log_rollback)
        return self._count

    def before_checkpoint(
        self, number: int, position: Position, is_rollback: bool, best: int | None
    ) -> Line:
        """Says which commits it must not retire, such as that of the `best` epoch.

        Returns what it adds to the run's notes.
        """
        notes: dict[str, Any] = {}
        pinned = [] if best is None else [best]
        if self._count:
            notes["keep_days"] = self._count
            self._timeline.add(Point.at(number, vars(position)))
            pinned += [point.commit for point in self._timeline.days.values()][-self._count :]
        if self._ranks.is_root:
            self._folder.pin(pinned)
        if is_rollback:
            now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
            passes = {"from_pass": self._passes, "to_pass": position.passes}
            notes["rollback"] = self._rollback = {"commit": number, **passes, "time": now}
        self._passes = position.passes
        return notes

    def after_rollback(self) -> None:
        self._ranks.run_on_root(Op.JOB_HISTORY, self._log_rollback)

    def clear_exports(self) -> None:
        """Leaves each kept checkpoint the base that its exports follow from."""

        def clear() -> None:
            self._timeline.retain(self._folder.numbers())
            if day := self._timeline.oldest_base():
                exports.clear_before(self._out, day)

        if self._count:
            self._ranks.run_on_root(Op.JOB_HISTORY, clear)

    def _read(self, keep_days: int | None) -> tuple[int, int, Line | None]:
        commits = undamaged(self._folder, reversed(self._folder.numbers()))
        latest: Commit | None = next(filter(run_notes, commits), None)
        if latest is None:
            return keep_days or 0, 0, None
        notes = run_notes(latest)
        count = notes.get("keep_days", 0) if keep_days is None else keep_days
        if count:
            self._timeline = Timeline.of([*reversed(list(commits)), latest])
        return count, notes["position"]["passes"], notes.get("rollback")

    def _log_rollback(self) -> None:
        """The checkpoint has a copy of the line, in case a crash comes between the two."""
        if (line := self._rollback) is None:
            return
        # This removes only a torn line.
        if line["commit"] not in ROLLBACKS.truncate(self._out, sys.maxsize):
            ROLLBACKS.append(self._out, line)
