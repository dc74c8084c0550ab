"""Which checkpoint `--init` names: a folder's latest, or with `@` that of a day or a pass."""

import re
from collections.abc import Callable
from typing import NamedTuple

from boxps import _saving
from boxps._data.fs.folder import is_manifest
from boxps._data.fs.paths import AnyPath, Location, locate
from boxps._distributed.operations import Op
from boxps._distributed.ranks import Ranks
from boxps._saving import Commit
from boxps.errors import CheckpointError
from boxps.trainer._history.timeline import Timeline

_AT_POINT = re.compile(r"(?P<path>.+)@(?P<when>[0-9]{1,8})/?", re.DOTALL)


class _Origin(NamedTuple):
    folder: Location
    commit: int | None


def open_commit(init: AnyPath, ranks: Ranks) -> Commit:
    return _saving.open_commit(*_find(init, ranks), ranks)


def read(init: AnyPath, use: Callable[[Commit], None], ranks: Ranks) -> None:
    folder, commit = _find(init, ranks)
    if commit is None:
        _saving.read_latest(folder, use, ranks)
    else:
        use(_saving.open_commit(folder, commit, ranks))


def _find(init: AnyPath, ranks: Ranks) -> _Origin:
    # Credentials have an `@` too, but are no part of a location's path.
    named = locate(init, "the folder")
    if (found := _AT_POINT.fullmatch(named.path)) is None:
        return _Origin(named, None)
    run = Location(named.site, found["path"])

    def choose() -> int | None:
        # A folder may really have that name.
        if any(map(is_manifest, named.files())):
            return None
        timeline = Timeline.read(_saving.for_reading(run))
        try:
            return timeline.find(found["when"], "to start from")
        except CheckpointError as error:
            raise CheckpointError(f"{run}: {error}") from None

    commit = ranks.run_on_root(Op.JOB_FIND_CHECKPOINT, choose)
    return _Origin(named if commit is None else run, commit)
