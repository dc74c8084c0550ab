"""Follows a folder of exports or checkpoints, and keeps its newest sound model in memory."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial

from boxps import _saving
from boxps._saving import Commit
from boxps.errors import BoxPSError, CheckpointError
from boxps.serving.models import Checkpoint, Export, Share
from boxps.sources.folder import is_manifest
from boxps.sources.paths import Location
from boxps.trainer.daily import INITIAL, SERVING

# What was refused may only have been half copied, so it gets another try after this many polls.
_RETRY_POLLS = 10
_FAILURES = (BoxPSError, OSError, MemoryError, ValueError)

_log = logging.getLogger("boxps.serving")


@dataclass(frozen=True)
class _Found:
    """A folder with commits, oldest first."""

    folder: Location
    commits: list[Commit]

    def ids(self, field: str = "id") -> list[str | None]:
        return [commit.manifest[field] for commit in self.commits]

    @property
    def base(self) -> Commit | None:
        """The latest that needs no other."""
        return next((one for one in self.commits[::-1] if one.manifest["parent"] is None), None)


class Watcher:
    def __init__(self, root: Location, share: Share, threads: int | None, poll: float) -> None:
        self._root, self._share, self._threads, self._poll = root, share, threads, poll
        self.counters = Counter[str]()
        # By what was tried on which folder: why it failed, and when.
        self._refused: dict[tuple[str, Location], tuple[str, float]] = {}
        self._tried: set[tuple[str, Location]] = set()
        # By the stamps of their manifests, so that those are read only once.
        self._known: dict[Hashable, _Found] = {}
        found = self._scan()
        if (newest := _newest_base(found)) is None:
            nothing = f"{root}: it has no base or checkpoint to serve"
            raise CheckpointError(next(iter(self.faults()), nothing))
        self.model, self._base = self._open(newest, found)

    def faults(self) -> list[str]:
        return [fault for fault, _ in self._refused.copy().values()]

    def refresh(self) -> None:
        """What cannot be taken is reported, and the model stays as it is."""
        self._attempt("scan", self._root, self._refresh)

    def _refresh(self) -> None:
        self._tried = {("scan", self._root)}
        found = self._scan()
        ids, newest = {id for one in found for id in one.ids()}, _newest_base(found)
        is_unreadable = any(action == "read" for action, _ in self._refused)
        # After a rollback, the version that is served is no longer there.
        is_abandoned = self.model.version() not in ids and not is_unreadable
        if newest and newest.base and (is_abandoned or newest.base.manifest["id"] != self._base):
            is_older = is_unreadable and self._base not in ids
            if not is_older:
                self._attempt("open", newest.folder, partial(self._replace, newest, found))
        if isinstance(model := self.model, Export):
            self._follow(model, found)
            for one in found:
                if one.base is None and one.ids("parent")[0] not in ids:
                    # It follows nothing here, and the refusal says so.
                    self._attempt("apply", one.folder, partial(self._apply, model, one.folder))
        self._refused = {key: self._refused[key] for key in self._refused if key in self._tried}

    def _replace(self, newest: _Found, found: list[_Found]) -> None:
        self.model, self._base = self._open(newest, found)
        self.counters["swaps"] += 1
        _log.info("serving version %s of %s", self.model.version(), newest.folder)

    def _open(self, newest: _Found, found: list[_Found]) -> tuple[Export | Checkpoint, str]:
        base = newest.base or newest.commits[-1]
        if base.manifest["kind"] == "checkpoint":
            return Checkpoint(base, self._share, self._threads), base.manifest["id"]
        model = Export(newest.folder, self._share, self._threads)
        self._follow(model, found)
        return model, base.manifest["id"]

    def _follow(self, model: Export, found: list[_Found]) -> None:
        version = None
        while version != (version := model.version()):
            nexts = (one for one in found if version in one.ids("parent"))
            if (one := next(nexts, None)) is not None:
                self._attempt("apply", one.folder, partial(self._apply, model, one.folder))

    def _apply(self, model: Export, folder: Location) -> None:
        if model.native.apply(_saving.for_reading(folder)):
            self.counters["deltas"] += 1
            _log.info("took version %s of %s", model.version(), folder)

    def _attempt(self, action: str, folder: Location, work: Callable[[], None]) -> None:
        self._tried.add(key := (action, folder))
        fault, since = self._refused.get(key, ("", -math.inf))
        if time.monotonic() - since < _RETRY_POLLS * self._poll:
            return
        try:
            work()
            self._refused.pop(key, None)
        except _FAILURES as error:
            self._refused[key] = str(error), time.monotonic()
            if str(error) != fault:
                self.counters["refused"] += 1
                _log.warning("refused, and still serving the version before: %s", error)

    def _scan(self) -> list[_Found]:
        """Newest first; in a run, only as far back as a base that has not been refused."""
        known, self._known = self._known, {}
        is_run = (self._root / SERVING).is_folder()
        folders = self._run_folders() if is_run else [*_saving.model_folders(self._root)][::-1]
        for folder in folders:
            infos = [file.info() for file in folder.children() if is_manifest(file)]
            if (key := (folder, *infos)) in known:
                self._known[key] = known[key]
            elif infos:
                self._attempt("read", folder, partial(self._read, key, folder))
            has_base = key in self._known and self._known[key].base is not None
            if is_run and has_base and ("open", folder) not in self._refused:
                break
        found = list(self._known.values())
        return [one for one in found if one.commits[-1].manifest["kind"] != "checkpoint"] or found

    def _read(self, key: Hashable, folder: Location) -> None:
        opened, commits = _saving.for_reading(folder), []
        for number in opened.numbers():
            try:
                commits.append(Commit(opened.commit(number)))
            except CheckpointError:
                # Its writer may have retired it just now.
                if number in opened.numbers():
                    raise
        if commits:
            self._known[key] = _Found(folder, commits)

    def _run_folders(self) -> Iterator[Location]:
        days = sorted((self._root / SERVING).children(), key=lambda day: day.name != INITIAL)
        for day in reversed(days):
            # A day's base comes after its deltas.
            exports = sorted(day.children(), key=lambda export: export.name == "base")
            yield from reversed(exports)


def _newest_base(found: list[_Found]) -> _Found | None:
    """By the table's own clock, since folders may have any names."""

    def age(one: _Found) -> tuple[int, int]:
        clock = (one.base or one.commits[-1]).table["clock"]
        return clock["date"] or 0, clock["epoch"]

    return max((one for one in found if one.base), key=age, default=None)
