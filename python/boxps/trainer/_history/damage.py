"""Notices that a run's folder has lost manifests, by what else the run has left in it."""

import re
from collections.abc import Iterator

from boxps import _saving
from boxps._data.fs.folder import is_manifest
from boxps._data.fs.paths import Location
from boxps._engine.job_folders import ABANDONED, DATA_FILE
from boxps.errors import CheckpointError
from boxps.trainer._history import exports, figures
from boxps.trainer._job.position import Position

_NUMBERED = re.compile(
    rf"{DATA_FILE}[0-9]+\.(?:rows|keys|safetensors|graph|digests|tmp)"
    rf"|{ABANDONED}(?P<aside>[0-9]+)(?:-[0-9]+)?"
)
# The export of a lost commit, and the next one, if a crash came before its checkpoint.
_MAX_ORPHANS = 2


def is_part_of_run(file: Location) -> bool:
    """Whether a file of that name in a run's folder is one of its checkpoints or figures."""
    return is_manifest(file) or figures.is_figures(file) or bool(_NUMBERED.fullmatch(file.name))


def check_is_new(out: Location) -> None:
    """For a folder without a manifest. A run may have been killed before its first checkpoint."""
    if (trace := next(_traces_of_checkpoints(out), None)) is not None:
        raise CheckpointError(
            f"{out}: the folder is damaged: it has no manifest-*.json file, but {trace} shows that "
            "a run has saved there; nothing was changed. Restore the manifests, or name a new --out"
        )


def lost_commit(out: Location, commit: int, position: Position) -> str | None:
    """A warning, if the one commit after the latest is lost. Raises if more are.

    One lost commit leaves the run as a crash just before it would have, so it is made again.
    """
    later = [
        f"{log.key} {line[log.key]}"
        for log, last in ((figures.PASSES, position.passes), (figures.DAYS, len(position.days)))
        for line in log.read(out)
        if line[log.key] > last
    ]
    orphans = [orphan.folder for orphan in exports.orphans(out, position)]
    rollback = out / f"{ABANDONED}{commit + 1}"
    if len(later) > 1:
        trace = f"its figures go on for {len(later)} more"
    elif len(orphans) > _MAX_ORPHANS:
        trace = f"its exports go on to {orphans[0]}"
    elif rollback.info() is not None:
        trace = f"{rollback} is of a later one"
    elif later:
        return f"{out}: the checkpoint of {later[0]} has lost its manifest, and is made again"
    else:
        return None
    raise CheckpointError(
        f"{out}: the folder is damaged: its latest manifest is that of commit {commit}, but "
        f"{trace}; nothing was changed. Restore the later manifests, or give up what they held "
        f"with --resume-from {position.passes}"
    )


def _traces_of_checkpoints(out: Location) -> Iterator[Location]:
    for child in out.children():
        numbered = _NUMBERED.fullmatch(child.name)
        is_later = numbered and (
            int(numbered["commit"] or 0) > 1 or int(numbered["aside"] or 0) > 0
        )
        if is_later or figures.is_figures(child):
            yield child
    yield from (one.folder for one in exports.orphans(out, None) if not _is_first(one.folder))


def _is_first(export: Location) -> bool:
    """Whether it is the export that comes before a run's first checkpoint."""
    if not any(map(is_manifest, export.files())):
        return export.name in ("base", "delta-0001")
    commit = _saving.Commit(_saving.for_reading(export).commit(None))
    passes: object = commit.notes["metadata"].get("passes")
    return passes == (0 if export.name == "base" else 1)
