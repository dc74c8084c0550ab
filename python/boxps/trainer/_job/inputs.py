"""Finds a job's files, and waits for them."""

import os
import time
import warnings
from collections.abc import Callable, Iterable, Sequence

from boxps._data.fs import globs, paths, remote
from boxps._data.fs.paths import AnyPath, Location
from boxps._distributed.operations import Op
from boxps._distributed.ranks import Ranks
from boxps.errors import DataWarning
from boxps.trainer._job.options import DATE, Job, valid_files

_POLL_SECONDS = 0.5
_LATE_DAY = "wait for a late day with --done-marker, or leave it out with --skip DAY"


def fill(pattern: AnyPath, date: str) -> Location:
    return paths.locate(os.fspath(pattern).replace(DATE, date or DATE))


def expand(patterns: Iterable[AnyPath], date: str = "") -> list[Location]:
    filled = [fill(pattern, date) for pattern in patterns]
    for pattern in filled:
        if DATE in pattern.path and not globs.matches(pattern):
            raise remote.missing(
                str(pattern), f"; {DATE} is filled only by boxps train --days, so name a day"
            )
    return globs.expand(filled)


def expand_day(patterns: Iterable[AnyPath], date: str) -> list[Location]:
    try:
        return expand(patterns, date)
    except FileNotFoundError as error:
        if date:
            error.strerror = f"{error.strerror}; {_LATE_DAY}"
        raise


def find_valid(job: Job, date: str, ranks: Ranks) -> list[Location]:
    return ranks.all_or_error(Op.JOB_FIND_FILES, lambda: expand_day(valid_files(job), date))


def check(job: Job) -> None:
    """What can be known before any day has come. A missing file must not wait for the training."""
    named = (*job.files, *valid_files(job), *job.test)
    fixed = [path for path in named if not job.days or DATE not in str(path)]
    expand(fixed)
    _warn_of_shared_files(job)
    if job.out is None:
        return
    out = f"{paths.locate(job.out).absolute()}/"
    for folder in (paths.locate(path).absolute() for path in fixed):
        inside = out.removeprefix(f"{folder}/")
        if inside != out and not any(map(globs.is_hidden, inside.split("/"))):
            raise ValueError(f"--out is within {folder}, so its files would be read as input")


def shared_file(job: Job, some: Sequence[AnyPath], others: Sequence[AnyPath]) -> str | None:
    """One that both of the job's lists name."""

    def places(patterns: Sequence[AnyPath]) -> set[str]:
        """Those of days that are still to come can only be compared as they are written."""
        dated = {str(path) for path in patterns if job.days and DATE in str(path)}
        fixed = (path for path in patterns if str(path) not in dated)
        return dated | {file.absolute() for file in expand(fixed)}

    shared = places(some) & places(others) if some and others else None
    return remote.without_credentials(min(shared)) if shared else None


def _warn_of_shared_files(job: Job) -> None:
    for patterns, effect in (
        (job.files, "is trained on too, so it favours a model that has learned it by heart"),
        (job.test, "is also a --test file, so the test is no longer of unseen records"),
    ):
        if name := shared_file(job, valid_files(job), patterns):
            warnings.warn(f"--valid: {name} {effect}", DataWarning, stacklevel=1)


def wait_for(marker: Location, seconds: float, ranks: Ranks, note: Callable[[str], None]) -> None:
    deadline = time.monotonic() + seconds
    if ranks.run_on_root(Op.JOB_WAIT, lambda: marker.info() is None):
        note(f"waiting for {marker}")

    def is_missing() -> bool:
        if (is_absent := marker.info() is None) and time.monotonic() >= deadline:
            raise TimeoutError(f"{marker} did not appear within {seconds:g} seconds")
        return is_absent

    while any(ranks.all_gather(Op.JOB_WAIT, is_missing)):
        time.sleep(_POLL_SECONDS)
