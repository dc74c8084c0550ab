"""Remembers how far into its files a job has trained, and notices if they change."""

import datetime
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from boxps import _arguments
from boxps._data.fs import globs
from boxps._data.fs.paths import AnyPath, Location
from boxps._data.settings import Bookmark
from boxps._distributed.operations import Op
from boxps._distributed.ranks import ALONE, Ranks
from boxps.errors import DataError, DataWarning
from boxps.trainer._job import finished_days
from boxps.trainer._job.inputs import fill
from boxps.trainer._job.options import Days
from boxps.trainer._job.stamps import ADVICE, TrainedFile, digests_of, stamps_of


class DayFiles(NamedTuple):
    """The files of the day under way, and their stamps from before they were read."""

    files: list[Location]
    stamps: list[str]
    # By a file's number, the digests that `digest_ahead` has read.
    digests: dict[int, str]

    @property
    def end(self) -> Bookmark:
        return Bookmark(len(self.files))

    def digest_ahead(self, bookmark: Bookmark) -> None:
        """Of the file under way, so that training need not wait for that at the file's end."""
        if bookmark.records and bookmark.files not in self.digests:
            # An error is met again at the file's end.
            with suppress(OSError):
                (self.digests[bookmark.files],) = digests_of([self.files[bookmark.files]], ALONE)


@dataclass
class Position:
    """The fields are stored in checkpoints.

    Attributes:
        passes: All that the run has trained.
        days: For each finished day, what `finished_days` keeps of its files.
        date: The day under way, if there is one, with `day_passes` passes so far.
        files: Those of its files that have been trained in full.
        records: Those trained from the file after these, with their `digest`.
        skipped_days: Those that `--skip` has left out, in full or in part.
        holds_deltas: The run may go back to an earlier epoch, so it exports only each day's base.
    """

    passes: int = 0
    days: dict[str, list[Any]] = field(default_factory=dict)
    date: str | None = None
    day_passes: int = 0
    files: list[TrainedFile] = field(default_factory=list)
    records: int = 0
    digest: int = 0
    skipped_days: list[str] = field(default_factory=list)
    holds_deltas: bool = False

    def __post_init__(self) -> None:
        # A checkpoint has them as lists.
        self.files = [TrainedFile(*stored) for stored in self.files]

    @property
    def deltas(self) -> int:
        """How many the day under way has exported."""
        return self.day_passes if self.date and not self.holds_deltas else 0

    @property
    def bookmark(self) -> Bookmark:
        """Where in the day's files the next pass begins."""
        return Bookmark(len(self.files), self.records, self.digest)

    def days_left(self, dates: Days, patterns: Iterable[AnyPath], ranks: Ranks) -> Iterator[str]:
        """A day can be checked only once the one before it is finished, so this is lazy."""
        for date in dates:
            if date in self.skipped_days:
                continue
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
        remedy = f"{self._way_back_to(date)}, or carry the model on with --init"
        self.days[date] = finished_days.check(date, self.days[date], files, ranks, remedy)
        return True

    def _way_back_to(self, date: str) -> str:
        """How a user gets the model as it was before that day."""
        before = max((day for day in self.days if day < date), default=None)
        return f"go back with --resume-from {before}" if before else "start again in a new --out"

    def idle_options(self, dates: Days, skip: Iterable[str | int]) -> Iterator[str]:
        """Remarks on what might be taken for a rollback, and is none."""
        for day in sorted(self.days.keys() & set(skip) - set(self.skipped_days)):
            yield f"--skip leaves day {day} in the model; to take it out, {self._way_back_to(day)}"
        if dates.last in self.days and dates.last < (last := max(self.days)):
            yield f"the run stays at day {last}; to go back, add --resume-from {dates.last}"

    def forget_later_skips(self) -> None:
        """After a rollback, the days that were skipped from here on may be trained after all."""
        latest = self.date or max(self.days, default="")
        self.skipped_days = [day for day in self.skipped_days if day <= latest]

    def warn_of_gap(self, date: str) -> None:
        if not self.days or self.date is not None:
            return
        last = max([*self.days, *(day for day in self.skipped_days if day < date)])
        if _arguments.date(date) - _arguments.date(last) > datetime.timedelta(1):
            message = f"the days between {last} and {date} have not been trained, and now cannot be"
            warnings.warn(message, DataWarning, stacklevel=2)

    def begin_day(self, date: str, files: list[Location], ranks: Ranks) -> DayFiles:
        """Begins or resumes the day, once the files trained so far have proved unchanged."""
        stamps = stamps_of(files, ranks)
        if len(files) < (begun := len(self.files) + bool(self.records)):
            raise DataError(
                f"the run has trained on {begun} file(s), not the {len(files)} named; {ADVICE}"
            )
        touched = [
            (known, file)
            for known, file, stamp in zip(self.files, files, stamps, strict=False)
            if stamp != known.stamp
        ]
        digests = digests_of([file for _, file in touched], ranks)
        for (known, file), digest in zip(touched, digests, strict=True):
            if digest != known.digest:
                is_same = str(file) == known.path
                other = "has changed" if is_same else f"is not the {known.path} that came here"
                raise DataError(f"{file} {other} since the run trained on it; {ADVICE}")
        self.files = [
            TrainedFile(str(file), stamp, known.digest)
            for known, file, stamp in zip(self.files, files, stamps, strict=False)
        ]
        self.date = date
        return DayFiles(files, stamps, {})

    def advance(self, bookmark: Bookmark, day: DayFiles, ranks: Ranks) -> None:
        finished_count, self.records, self.digest = bookmark
        finished = day.files[len(self.files) : finished_count]
        ahead = (
            [day.digests[len(self.files)]] if finished and len(self.files) in day.digests else []
        )
        digests = ahead + digests_of(finished[len(ahead) :], ranks)
        # Without what the listing said of them, so that they are looked at again.
        fresh = [replace(file, listed=None) for file in finished]
        for file, digest, stamp in zip(fresh, digests, stamps_of(fresh, ranks), strict=True):
            if stamp != day.stamps[len(self.files)]:
                raise DataError(f"{file} changed while it was being trained on")
            self.files.append(TrainedFile(str(file), stamp, digest))

    def finish_day(self, date: str) -> None:
        self.days[date] = finished_days.describe(self.files)
        self.date = None
        self.day_passes = 0
        self.files = []
        self.records = 0
        self.digest = 0
