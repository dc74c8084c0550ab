"""Finds a job's files, and remembers how far into them it has trained."""

import errno
import glob
import hashlib
import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from boxps import _core
from boxps._saving import AnyPath
from boxps.dataset import Bookmark
from boxps.errors import DataError
from boxps.trainer.job import DATE

_ADVICE = "restore the input, or use --resume-from, or start a new --out with --init"


def fill(pattern: AnyPath, date: str) -> str:
    return os.fspath(pattern).replace(DATE, date or DATE)


def expand(patterns: Iterable[AnyPath], date: str = "") -> list[str]:
    """The files, each glob's in name order. Every pattern must match."""
    files = []
    for pattern in (fill(pattern, date) for pattern in patterns):
        if not (matches := _matches(pattern)):
            hint = f"; {DATE} needs --days" if DATE in pattern else ""
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT) + hint, pattern)
        for file in matches:
            if Path(file).is_dir():
                raise ValueError(f"{file} is a folder; name its files, as in {Path(file, '*')}")
        files += matches
    return files


def _matches(pattern: str) -> list[str]:
    return [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern))  # noqa: PTH207


def _stamp(path: str) -> str:
    """Changes whenever the file may have, which spares reading it to see that it has not."""
    info = Path(path).stat()
    if not stat.S_ISREG(info.st_mode):
        raise ValueError(
            f"{path} is not a regular file, so a run with --out could not resume in it"
        )
    return f"{info.st_size}:{info.st_ino}:{info.st_mtime_ns}:{info.st_ctime_ns}"


def _summary(texts: Iterable[str]) -> str:
    return hashlib.blake2b(" ".join(texts).encode(), digest_size=16).hexdigest()


@dataclass
class Position:
    """The fields are stored in checkpoints.

    Attributes:
        passes: All that the run has trained.
        days: For each finished day, a summary of its files' stamps and one of their digests.
        date: The day under way, if there is one, with `day_passes` passes so far.
        files: The path, stamp and digest of each of its files that has been trained in full.
        records: Those trained from the file after these, with their `digest`.
    """

    passes: int = 0
    days: dict[str, list[str]] = field(default_factory=dict)
    date: str | None = None
    day_passes: int = 0
    files: list[list[str]] = field(default_factory=list)
    records: int = 0
    digest: int = 0

    def check_day(self, date: str, patterns: Iterable[AnyPath]) -> bool:
        """Whether the day is finished. Its files may have been deleted since, but not changed."""
        if date not in self.days:
            if self.date not in (None, date):
                raise ValueError(f"day {self.date} is not finished, so --days must include it")
            if self.days and date < max(self.days):
                raise ValueError(f"day {date} was not trained, and the run is past it")
            return False
        dated = [pattern for pattern in patterns if DATE in os.fspath(pattern)]
        if any(_matches(fill(pattern, date)) for pattern in dated):
            files, (stamps, digests) = expand(patterns, date), self.days[date]
            if (now := _summary(map(_stamp, files))) != stamps:
                if _summary(map(_core.file_digest, files)) != digests:
                    raise DataError(
                        f"the files of day {date} have changed since they were trained on "
                        f"({files[0]} is the first of them); {_ADVICE}"
                    )
                self.days[date] = [now, digests]
        return True

    def enter(self, date: str, files: list[str]) -> tuple[Bookmark, list[str]]:
        """Checks the files trained so far. Returns where to go on, and the stamps for `advance`."""
        stamps = [_stamp(file) for file in files]
        if len(files) < (begun := len(self.files) + bool(self.records)):
            raise DataError(
                f"the run has trained on {begun} file(s), not the {len(files)} named; {_ADVICE}"
            )
        for known, file, stamp in zip(self.files, files, stamps, strict=False):
            if stamp != known[1] and _core.file_digest(file) != known[2]:
                other = (
                    "has changed" if file == known[0] else f"is not the {known[0]} that came here"
                )
                raise DataError(f"{file} {other} since the run trained on it; {_ADVICE}")
            known[:2] = file, stamp
        self.date = date
        return (len(self.files), self.records, self.digest), stamps

    def advance(self, bookmark: Bookmark, files: list[str], stamps: list[str]) -> None:
        whole, self.records, self.digest = bookmark
        for number in range(len(self.files), whole):
            digest = _core.file_digest(files[number])
            if _stamp(files[number]) != stamps[number]:
                raise DataError(f"{files[number]} changed while it was being trained on")
            self.files.append([files[number], stamps[number], digest])

    def finish_day(self, date: str) -> None:
        self.days[date] = [_summary(file[part] for file in self.files) for part in (1, 2)]
        self.date, self.day_passes, self.files, self.records, self.digest = None, 0, [], 0, 0

    def stored(self) -> dict[str, Any]:
        return dict(vars(self))
