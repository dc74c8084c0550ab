"""Tells the folders of a job from others, since only the job may save into them."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from boxps import _core, _saving
from boxps._data.fs.paths import AnyPath, Location, locate
from boxps._distributed.operations import Op
from boxps._distributed.ranks import Ranks
from boxps._saving import Commit
from boxps.errors import CheckpointError

SERVING = "serving"
INITIAL = "init"
ABANDONED = "abandoned-"
DAY = re.compile(f"[0-9]{{8}}|{INITIAL}")
# Patterns: a folder of exports that were set aside, and how the name of a commit's file begins.
ABANDONED_FOLDER = f"{ABANDONED}[-0-9]+"
DATA_FILE = "(?P<commit>[0-9]{8,})-[0-9a-f]{16}-"

_AMONG_EXPORTS = re.compile(f"(?P<run>.*)/(?:{SERVING}|{ABANDONED_FOLDER})(?:/.*)?", re.DOTALL)
_PASS_FIGURES = re.compile(r"passes(-[0-9]+)?\.jsonl")
_SAVED = re.compile(rf"manifest-[0-9]+\.json|{DATA_FILE}.*")


def run_notes(commit: Commit) -> dict[str, Any]:
    """Empty unless it is the checkpoint of a job."""
    notes: dict[str, Any] = (commit.notes["trainer"] or {}).get("run", {})
    return notes


def undamaged(folder: _core.Folder, numbers: Iterable[int]) -> Iterator[Commit]:
    """Raises if a manifest cannot be read, since another try may show it to be intact."""
    for number in numbers:
        try:
            yield Commit(folder.commit(number))
        except CheckpointError as error:
            if "the file is damaged" not in str(error):
                raise


@contextmanager
def for_own_save(path: AnyPath, ranks: Ranks) -> Iterator[_core.Folder]:
    """As `for_writing`, but refuses a job's folder, and those of its exports."""
    location = locate(path, "the folder")
    run = _run_above(location)
    among_exports = CheckpointError(
        f"{location}: this is among the exports of a job, and its servers would take what is "
        "saved here for the job's; save to another folder"
    )
    if ranks.run_on_root(Op.FOLDER_CHECK, lambda: job_of_exports(location) is not None):
        raise among_exports
    with _saving.for_writing(path, ranks) as folder:

        def check() -> None:
            latest = _latest(folder)
            if run_notes(latest) if latest else _has_remains_of_job(location):
                raise CheckpointError(
                    f"{location}: this is the folder of a job, which could not resume after "
                    "another program's save; save to another folder"
                )
            if (
                run
                and latest
                and latest.manifest["kind"] != "checkpoint"
                and latest.notes["trainer"]
            ):
                raise among_exports

        ranks.run_on_root(Op.FOLDER_CHECK, check)
        yield folder


def job_of_exports(folder: Location) -> Location | None:
    """The folder of the job among whose exports this one lies."""
    run = _run_above(folder)
    return run if run is not None and _is_daily_job(run) else None


def is_saved_file(file: Location) -> bool:
    return _SAVED.fullmatch(file.name) is not None


def _latest(folder: _core.Folder) -> Commit | None:
    return next(undamaged(folder, reversed(folder.numbers())), None)


def _has_remains_of_job(folder: Location) -> bool:
    """Its manifests may yet be restored, and a save would delete the files that they name."""
    try:
        names = [file.name for file in folder.files()]
    except OSError as error:
        raise CheckpointError(f"{folder}: it cannot be listed: {error.strerror}") from None
    return any(map(_PASS_FIGURES.fullmatch, names)) and any(map(_SAVED.fullmatch, names))


def _run_above(folder: Location) -> Location | None:
    """The folder that a job would have, if this were among its exports."""
    path = folder.path if folder.site else str(Path(folder.path).resolve())
    return (
        Location(folder.site, found["run"] or "/")
        if (found := _AMONG_EXPORTS.fullmatch(path))
        else None
    )


def _is_daily_job(run: Location) -> bool:
    try:
        latest = _latest(_saving.for_reading(run))
    except (OSError, CheckpointError):
        # The user's rights may end below it. An export that a job has made is still known by its
        # own manifest.
        return False
    return latest is not None and bool(run_notes(latest).get("settings", {}).get("by_days"))
