"""Remembers how far into its files a job has trained, and notices if they change."""

import datetime
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from boxps import _arguments
from boxps._data.fs import globs
from boxps._data.fs.paths import AnyPath, Location
from boxps._data.settings import Bookmark
from boxps._distributed.operations import Op
from boxps._distributed.ranks import Ranks
from boxps.errors import DataError, DataWarning
from boxps.trainer import _finished_days
from boxps.trainer._inputs import fill
from boxps.trainer._job import Days
from boxps.trainer._stamps import ADVICE, digests_of, stamps_of


@dataclass
class Position:
    """The fields are stored in checkpoints.

    Attributes:
        passes: All that the run has trained.
        days: For each finished day, what `_finished_days` keeps of its files.
        date: The day under way, if there is one, with `day_passes` passes so far.
        files: The path, stamp and digest of each of its files that has been trained in full.
        records: Those trained from the file after these, with their `digest`.
    """

    passes: int = 0
    days: dict[str, list[Any]] = field(default_factory=dict)
    date: str | None = None
    day_passes: int = 0
    files: list[list[str]] = field(default_factory=list)
    records: int = 0
    digest: int = 0

    def days_left(self, dates: Days, patterns: Iterable[AnyPath], ranks: Ranks) -> Iterator[str]:
        """A day can be checked only once the one before it is finished, so this is lazy."""
        for date in dates:
            if self._was_left_out(date) and dates.last >= (self.date or max(self.days)):
                # Or one lost day would stop every later run of `--days FIRST..YESTERDAY`.
                message = f"day {date} was left out, and the run is past it"
                warnings.warn(message, DataWarning, stacklevel=2)
            elif not (date and self._check_day(date, patterns, ranks)):
                yield date

    def _was_left_out(self, date: str) -> bool:
        if not self.days or date in self.days:
            return False
        return min(self.days) < date < (self.date or max(self.days))

    def _check_day(self, date: str, patterns: Iterable[AnyPath], ranks: Ranks) -> bool:
        """Whether the day is finished. Its files may have been deleted since, but not changed."""
        if date not in self.days:
            if date < (first := min(self.days, default=self.date or date)):
                raise ValueError(
                    f"day {date} was not trained, and the run is past it; start --days at "
                    f"{first}, the run's first day"
                )
            if self.date not in (None, date):
                raise ValueError(f"day {self.date} is not finished, so --days must include it")
            if self.days and date < max(self.days):
                raise ValueError(
                    f"day {date} was not trained, and the run is past it; to train its files now, "
                    f"put them with those of a day after {max(self.days)}"
                )
            return False
        files = ranks.all_or_error(
            Op.JOB_FIND_FILES,
            lambda: [file for pattern in patterns for file in globs.matches(fill(pattern, date))],
        )
        self.days[date] = _finished_days.check(date, self.days[date], files, ranks)
        return True

    def warn_of_gap(self, date: str) -> None:
        if not self.days or self.date is not None:
            return
        if _arguments.date(date) - _arguments.date(last := max(self.days)) > datetime.timedelta(1):
            message = f"the days between {last} and {date} have not been trained, and now cannot be"
            warnings.warn(message, DataWarning, stacklevel=2)

    def enter(self, date: str, files: list[Location], ranks: Ranks) -> tuple[Bookmark, list[str]]:
        """Checks the files trained so far. Returns where to go on, and the stamps for `advance`."""
        stamps = stamps_of(files, ranks)
        if len(files) < (begun := len(self.files) + bool(self.records)):
            raise DataError(
                f"the run has trained on {begun} file(s), not the {len(files)} named; {ADVICE}"
            )
        trained = list(zip(self.files, files, stamps, strict=False))
        touched = [(known, file) for known, file, stamp in trained if stamp != known[1]]
        for (known, file), digest in zip(
            touched, digests_of([file for _, file in touched], ranks), strict=True
        ):
            if digest != known[2]:
                is_same = str(file) == known[0]
                other = "has changed" if is_same else f"is not the {known[0]} that came here"
                raise DataError(f"{file} {other} since the run trained on it; {ADVICE}")
        for known, file, stamp in trained:
            known[:2] = str(file), stamp
        self.date = date
        return (len(self.files), self.records, self.digest), stamps

    def advance(
        self, bookmark: Bookmark, files: list[Location], stamps: list[str], ranks: Ranks
    ) -> None:
        whole, self.records, self.digest = bookmark
        new = [replace(file, listed=None) for file in files[len(self.files) : whole]]
        digests = digests_of(files[len(self.files) : whole], ranks)
        for file, digest, stamp in zip(new, digests, stamps_of(new, ranks), strict=True):
            if stamp != stamps[len(self.files)]:
                raise DataError(f"{file} changed while it was being trained on")
            self.files.append([str(file), stamp, digest])

    def finish_day(self, date: str) -> None:
        self.days[date] = _finished_days.describe(self.files)
        self.date, self.day_passes, self.files, self.records, self.digest = None, 0, [], 0, 0
