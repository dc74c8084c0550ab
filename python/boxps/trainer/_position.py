"""Remembers how far into its files a job has trained, and notices if they change."""

import datetime
import hashlib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from boxps import _arguments, _core
from boxps._distributed.ranks import Ranks
from boxps._sources import globs, remote
from boxps._sources.paths import AnyPath, Location
from boxps._sources.settings import Bookmark
from boxps.errors import DataError, DataWarning
from boxps.trainer._inputs import fill

_ADVICE = "restore the input, or use --resume-from, or start a new --out with --init"


def _stamp(file: Location) -> str:
    """Changes whenever the file may have, which spares reading it to see that it has not."""
    if (info := file.info()) is None:
        raise remote.missing(str(file))
    if info.stamp is None:
        raise ValueError(
            f"{file} is not a regular file, so a run with --out could not resume in it"
        )
    return info.stamp


def _digest(file: Location) -> str:
    """A remote file is not downloaded again for this, so its size and time stand for it."""
    return _stamp(file) if file.site else _core.file_digest(file.path)


def _stamps(files: list[Location], ranks: Ranks) -> list[str]:
    """They are the first rank's, since another machine has other numbers for the same file."""
    ranks.check_same("the input", {"the number of files": len(files)})
    return ranks.decide("a look at the files", lambda: list(map(_stamp, files)))


def _digests(files: list[Location], ranks: Ranks) -> list[str]:
    return ranks.map("the digest of a file", _digest, files)


def _summary(texts: Iterable[str]) -> str:
    return hashlib.blake2b(" ".join(texts).encode(), digest_size=16).hexdigest()


@dataclass
class Position:
    """The fields are stored in checkpoints.

    Attributes:
        passes: All that the run has trained.
        days: For each finished day, a summary of its files' stamps, one of their digests, and
            how many they are.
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

    def days_left(
        self, dates: Sequence[str], patterns: Iterable[AnyPath], ranks: Ranks
    ) -> Iterator[str]:
        """A day can be checked only once the one before it is finished, so this is lazy."""
        for date in dates:
            if self._was_left_out(date) and dates[-1] >= (self.date or max(self.days)):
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
        files = [file for pattern in patterns for file in globs.matches(fill(pattern, date))]
        stamps, digests, count = self.days[date][:3]
        if len(files) >= count and (now := _summary(_stamps(files, ranks))) != stamps:
            if _summary(_digests(files, ranks)) != digests:
                raise DataError(
                    f"the files of day {date} have changed since they were trained on "
                    f"({files[0]} is the first of them); {_ADVICE}"
                )
            self.days[date] = [now, digests, count]
        return True

    def warn_of_gap(self, date: str) -> None:
        if not self.days or self.date is not None:
            return
        if _arguments.date(date) - _arguments.date(last := max(self.days)) > datetime.timedelta(1):
            message = f"the days between {last} and {date} have not been trained, and now cannot be"
            warnings.warn(message, DataWarning, stacklevel=2)

    def enter(self, date: str, files: list[Location], ranks: Ranks) -> tuple[Bookmark, list[str]]:
        """Checks the files trained so far. Returns where to go on, and the stamps for `advance`."""
        stamps = _stamps(files, ranks)
        if len(files) < (begun := len(self.files) + bool(self.records)):
            raise DataError(
                f"the run has trained on {begun} file(s), not the {len(files)} named; {_ADVICE}"
            )
        trained = list(zip(self.files, files, stamps, strict=False))
        touched = [(known, file) for known, file, stamp in trained if stamp != known[1]]
        for (known, file), digest in zip(
            touched, _digests([file for _, file in touched], ranks), strict=True
        ):
            if digest != known[2]:
                is_same = str(file) == known[0]
                other = "has changed" if is_same else f"is not the {known[0]} that came here"
                raise DataError(f"{file} {other} since the run trained on it; {_ADVICE}")
        for known, file, stamp in trained:
            known[:2] = str(file), stamp
        self.date = date
        return (len(self.files), self.records, self.digest), stamps

    def advance(
        self, bookmark: Bookmark, files: list[Location], stamps: list[str], ranks: Ranks
    ) -> None:
        whole, self.records, self.digest = bookmark
        new = [replace(file, listed=None) for file in files[len(self.files) : whole]]
        digests = _digests(files[len(self.files) : whole], ranks)
        for file, digest, stamp in zip(new, digests, _stamps(new, ranks), strict=True):
            if stamp != stamps[len(self.files)]:
                raise DataError(f"{file} changed while it was being trained on")
            self.files.append([str(file), stamp, digest])

    def finish_day(self, date: str) -> None:
        summaries = [_summary(file[part] for file in self.files) for part in (1, 2)]
        self.days[date] = [*summaries, len(self.files)]
        self.date, self.day_passes, self.files, self.records, self.digest = None, 0, [], 0, 0
