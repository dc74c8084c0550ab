"""Follows a folder of exports or checkpoints, and keeps its newest valid model in memory."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Literal, NamedTuple

from boxps import _saving
from boxps._data.fs.paths import Location
from boxps._saving import Commit
from boxps.errors import CheckpointError
from boxps.serving import _catalog
from boxps.serving._catalog import Age, Catalog, CommitFolder
from boxps.serving._listings import Listings
from boxps.serving._served import (
    KeyPartition,
    RefusedVersionError,
    SavedModel,
    ServedCheckpoint,
    ServedExport,
)

# What was refused may only have been half copied, so it gets another try after this many polls.
_RETRY_POLLS = 10
_SCAN_ATTEMPTS = 3
# An object store's times are whole seconds, so a manifest may be replaced this soon with no trace.
_SAME_TIME_SECONDS = 2.0
# The least time between two polls, however often the watcher is woken.
_WOKEN_POLL_SECONDS = 0.05
# A folder is deleted file by file, so an older version may be its newest for this long.
_DELETION_SECONDS = 2.0

_log = logging.getLogger("boxps.serving")


_Action = Literal["scan", "find", "read", "open", "apply", "stray"]


class _Attempt(NamedTuple):
    action: _Action
    folder: Location


class _Refusal(NamedTuple):
    fault: str
    time: float


class _Reread(NamedTuple):
    folder: Location
    due: float


class Watcher:
    model: SavedModel

    def __init__(
        self, root: Location, partition: KeyPartition, threads: int | None, poll: float
    ) -> None:
        self._root = root
        self._partition = partition
        self._threads = threads
        self._poll_seconds = poll
        self.counters = Counter[str]()
        self._refused: dict[_Attempt, _Refusal] = {}
        # The attempts of this poll.
        self._tried: set[_Attempt] = set()
        self._listings = Listings()
        self._known: dict[Location, CommitFolder] = {}
        # The ids of the commits that have led to the version served.
        self._applied = set[str]()
        # Those of them that keys had been erased from when they were read, with the erasure's salt.
        self._erasures: dict[str, str] = {}
        # All ids that were there at the last poll.
        self._seen = set[str]()
        # The ids that have come since the version served, and do not follow from it.
        self._strays = set[str]()
        # That of the base served.
        self._age = Age(0, 0)
        self._rollbacks = list[str]()
        # Whether the listings may have changed since the model was last chosen.
        self._is_behind = False
        # The folder of the version served, and when to read it once more.
        self._second_read: _Reread | None = None
        # Since when the folder has had only bases that are older than the one served.
        self._only_older_since: float | None = None
        self._is_woken = threading.Event()
        refused = -1
        # After a refusal, a run is looked into further back.
        while not self._applied and refused < (refused := len(self._refused)):
            self._choose(catalog := self._scan())
        if not self._applied:
            nothing = f"{root}: it has no base or checkpoint to serve"
            raise CheckpointError(next(iter(self.faults()), nothing))
        self._remember(catalog)

    def faults(self) -> list[str]:
        return [fault for fault, _ in self._refused.copy().values()]

    def wake(self) -> None:
        """Ends the current `wait`, or else the next. Any thread may call it."""
        self._is_woken.set()

    def wait(self, timeout: float) -> None:
        """The pause between two polls."""
        earliest = time.monotonic() + min(timeout, _WOKEN_POLL_SECONDS)
        if self._is_woken.wait(timeout):
            time.sleep(max(0, earliest - time.monotonic()))
            # The poll that follows also answers those who have called meanwhile.
            self._is_woken.clear()

    def refresh(self) -> None:
        """What cannot be loaded is reported, and the model stays as it is."""
        self._attempt("scan", self._root, self._refresh)

    def _refresh(self) -> None:
        was_behind = self._is_behind
        self._is_behind = True
        has_changed = self._listings.poll(self._likely)
        if has_changed and self._root.site is None:
            # This costs little here, and finds an export that was replaced under its old name.
            self._listings.forget_stale()
        if self._second_read and time.monotonic() >= self._second_read.due:
            self._distrust_latest(self._second_read.folder)
            self._second_read = None
            has_changed = True
        if was_behind or has_changed or any(map(self._is_due, self._refused)):
            self._tried = {_Attempt("scan", self._root)}
            if self._is_surprising(catalog := self._scan()):
                self._listings.forget_stale()
                catalog = self._scan()
            if self._may_be_half_deleted(catalog):
                return
            self._catch_up(catalog)
        self._is_behind = False

    def _may_be_half_deleted(self, catalog: Catalog) -> bool:
        """Whether only older bases are left, so recently that they may be about to go too."""
        newest = max((one.age for one in catalog.found if one.base), default=self._age)
        is_rolled_back = not set(catalog.rollbacks) <= set(self._rollbacks)
        if newest >= self._age or is_rolled_back:
            self._only_older_since = None
            return False
        if self._only_older_since is None:
            self._only_older_since = time.monotonic()
        return time.monotonic() - self._only_older_since < _DELETION_SECONDS

    def _catch_up(self, catalog: Catalog) -> None:
        before = self.model.version()
        self.model.note_times(catalog.times)
        self._choose(catalog)
        if isinstance(self.model, ServedExport):
            self._skip_ahead(self.model, catalog)
            self._follow(self.model, catalog, self._applied)
            self._report_strays(self.model, catalog, has_moved=self.model.version() != before)
        self._drop_erased_keys(catalog)
        if not (catalog.found or self._is_stuck("find")):
            self._attempt("find", self._root, self._report_nothing)
        self._refused = {key: self._refused[key] for key in self._refused if key in self._tried}
        self._remember(catalog)

    def _drop_erased_keys(self, catalog: Catalog) -> None:
        """Reads the model again, if `boxps forget` has rewritten it and no delta has said so."""
        later = catalog.erasures(self._applied).items() - self._erasures.items()
        if {salt for _, salt in later} - catalog.forgettings(self._applied):
            for base in (one for one in catalog.found if one.base and one.folder == self._base):
                self._attempt("open", base.folder, partial(self._open, base, catalog))

    def _is_surprising(self, catalog: Catalog) -> bool:
        """Whether the folders that this poll has not listed may have changed too."""
        version = self.model.version()
        arrived = catalog.by_id.keys() - self._seen
        expected = catalog.ids_after(version)
        for one in {catalog.by_id[id] for id in arrived}:
            if one.base and one.age > self._age:
                expected |= catalog.history(one)
        is_gone = version in self._seen and version not in catalog.by_id
        return bool(arrived - expected) or (is_gone and not expected)

    def _remember(self, catalog: Catalog) -> None:
        """Each poll lists the folders of the base and the version, and where the next may come."""
        folders = [self._base]
        version = self.model.version()
        if latest := catalog.by_id.get(version):
            folders += [latest.folder, catalog.next_by_name(latest.folder)]
            folders += catalog.next_empty(latest.folder)
            if self._root.site is not None and version not in self._seen:
                self._second_read = _Reread(latest.folder, time.monotonic() + _SAME_TIME_SECONDS)
        self._likely = {one: None for folder in folders for one in self._path_to(folder)}
        self._seen = set(catalog.by_id)

    def _distrust_latest(self, folder: Location) -> None:
        """Makes the next scan read the folder's latest manifest again."""
        if (one := self._known.get(folder)) and one.manifests:
            latest = next(reversed(one.manifests))
            self._known[folder] = replace(one, manifests=one.manifests | {latest: None})

    def _path_to(self, folder: Location) -> Iterator[Location]:
        yield (reached := self._root)
        for name in filter(None, folder.path.removeprefix(self._root.path).split("/")):
            yield (reached := reached / name)

    def _choose(self, catalog: Catalog) -> None:
        """Opens the newest valid base, unless the version served lies on its history."""
        bases = [one for one in catalog.found if one.base]
        has_failed = any(action == "read" for action, _ in self._refused)
        for base in sorted(bases, key=lambda one: one.age, reverse=True):
            if self._applied:
                history = catalog.history(base)
                if self.model.version() in history or (base.age < self._age and has_failed):
                    return
                # Deltas that have been applied may have been cleared away since.
                if history <= self._applied and catalog.rollbacks == self._rollbacks:
                    return
            if self._attempt("open", base.folder, partial(self._open, base, catalog)):
                return
            has_failed = True

    def _open(self, base: CommitFolder, catalog: Catalog) -> None:
        if base.commits[-1].manifest["kind"] == "checkpoint":
            self._open_checkpoint(base, catalog)
        else:
            self._open_export(base, catalog)

    def _open_export(self, base: CommitFolder, catalog: Catalog) -> None:
        first, *own = base.chain()
        later = catalog.deltas_after(base.ids[-1])
        model = ServedExport.open(first, own + later, self._partition, self._threads)
        applied = base.own_history
        self._note_passed(later, model.version(), catalog, applied)
        # What has been served is not given up for an earlier part of its own history.
        for one in takewhile(self._is_applied, catalog.successors(model.version())):
            model.apply(one.folder)
            applied.update(one.ids)
        self._follow(model, catalog, applied)
        self._serve(model, base, catalog, applied)
        self._erasures = catalog.erasures(applied)

    def _open_checkpoint(self, base: CommitFolder, catalog: Catalog) -> None:
        take = partial(self._take_checkpoint, base, catalog)
        try:
            # This starts over if the writer retires the commit meanwhile.
            _saving.read_latest(base.folder, take)
        except RefusedVersionError:
            for commit in base.commits[-2::-1]:
                with suppress(RefusedVersionError):
                    take(commit)
                    break
            raise

    def _take_checkpoint(self, base: CommitFolder, catalog: Catalog, commit: Commit) -> None:
        version = commit.manifest["id"]
        model = self.model if self._applied else None
        erasures = {version: salt} if (salt := commit.manifest.get("erased_by")) else {}
        if model and model.version() == version and erasures == self._erasures:
            return
        if isinstance(model, ServedCheckpoint) and model.is_like(commit):
            is_loaded = model.apply(commit)
        else:
            model = ServedCheckpoint(commit, self._partition, self._threads)
            is_loaded = True
        self._serve(model, base, catalog, {version}, "swaps" if is_loaded else "deltas")
        self._erasures = erasures

    def _serve(
        self,
        model: SavedModel,
        base: CommitFolder,
        catalog: Catalog,
        applied: set[str],
        counter: Literal["swaps", "deltas"] = "swaps",
    ) -> None:
        model.note_times(catalog.times)
        self.counters[counter] += bool(self._applied)
        self.model = model
        self._applied = applied
        self._rollbacks = catalog.rollbacks
        self._base = base.folder
        self._age = base.age
        self._only_older_since = None
        self._strays.clear()
        _log.info("serving version %s, from %s", model.version(), base.folder)

    def _is_applied(self, one: CommitFolder) -> bool:
        return one.ids[-1] in self._applied

    def _skip_ahead(self, model: ServedExport, catalog: Catalog) -> None:
        """Takes several deltas at a time, and leaves any that fails for `_follow` to report."""
        before = model.version()
        deltas = catalog.deltas_after(before)
        if deltas[1:] and self._is_due(_Attempt("apply", next(catalog.successors(before)).folder)):
            model.catch_up(deltas)
            if (version := model.version()) != before:
                self._note_passed(deltas, version, catalog, self._applied)
                self._rollbacks = catalog.rollbacks
                _log.info("took version %s, from %s", version, catalog.by_id[version].folder)

    def _note_passed(
        self, deltas: list[Commit], reached: str, catalog: Catalog, applied: set[str]
    ) -> None:
        ids = [delta.manifest["id"] for delta in deltas]
        for id in ids[: ids.index(reached) + 1] if reached in ids else []:
            applied.add(id)
            if (one := catalog.by_id[id]).ids[-1] == id:
                applied.update(one.ids)
                self.counters["deltas"] += 1

    def _follow(self, model: ServedExport, catalog: Catalog, applied: set[str]) -> None:
        setback, model.setback = model.setback, None
        for one in catalog.successors(model.version()):
            if not self._attempt("apply", one.folder, partial(self._apply, model, one, catalog)):
                return
            applied.update(one.ids)
        # One that has been overcome, such as a read that failed once, is reported all the same.
        if setback:
            self._report(setback)

    def _apply(self, model: ServedExport, one: CommitFolder, catalog: Catalog) -> None:
        if model.apply(one.folder):
            self.counters["deltas"] += 1
            self._rollbacks = catalog.rollbacks
            _log.info("took version %s, from %s", model.version(), one.folder)

    def _report_strays(self, model: ServedExport, catalog: Catalog, has_moved: bool) -> None:
        def refuse(one: CommitFolder) -> None:
            if one.base is None or one.base.manifest["id"] not in self._strays:
                # It says what the delta follows.
                self._apply(model, one, catalog)
            else:
                raise CheckpointError(
                    f"{one.folder}: this base is older than the one served, by its table's date "
                    "and saves; to serve it, remove the newer ones"
                )

        # What comes along with a newer version has only been overtaken.
        arrived = set[str]() if has_moved else catalog.by_id.keys() - self._seen
        self._strays = ((self._strays | arrived) & catalog.by_id.keys()) - self._applied
        for one in [] if self._is_stuck("stray") else catalog.found:
            # Only the first of a chain is reported.
            if one.ids[-1] in self._strays and one.parents[0] not in self._strays:
                self._attempt("stray", one.folder, partial(refuse, one))

    def _report_nothing(self) -> None:
        raise CheckpointError(f"{self._root}: it no longer has a base or checkpoint to serve")

    def _is_stuck(self, unless: _Action) -> bool:
        """Whether this poll has met a fault of another action."""
        return any(
            action not in (unless, "scan") for action, _ in self._refused.keys() & self._tried
        )

    def _is_due(self, key: _Attempt) -> bool:
        refusal = self._refused.get(key)
        return not refusal or time.monotonic() - refusal.time >= _RETRY_POLLS * self._poll_seconds

    def _attempt(self, action: _Action, folder: Location, work: Callable[[], None]) -> bool:
        self._tried.add(key := _Attempt(action, folder))
        if not self._is_due(key):
            return False
        try:
            work()
        # Whatever it is, the thread that watches must live to try again.
        except Exception as error:
            fault = str(error) or f"{folder}: {type(error).__name__}"
            is_news = key not in self._refused or self._refused[key].fault != fault
            self._refused[key] = _Refusal(fault, time.monotonic())
            if is_news:
                self._report(fault)
            return False
        self._refused.pop(key, None)
        return True

    def _report(self, fault: str) -> None:
        self.counters["refused"] += 1
        _log.warning("refused: %s", fault)

    def _scan(self) -> Catalog:
        """Starts over if a job deletes an old export between two listings."""
        for _ in range(_SCAN_ATTEMPTS - 1):
            with suppress(FileNotFoundError):
                return self._scan_once()
        return self._scan_once()

    def _scan_once(self) -> Catalog:
        """Newest first; in a run, only as far back as a base that has not been refused."""

        def read(folder: Location) -> None:
            manifests = listings[folder].manifests
            self._known[folder] = _catalog.read(folder, manifests, self._known.get(folder))

        listings = self._listings
        root = self._root
        found = []
        empty = []
        is_run = _catalog.is_run(listings, root)
        for folder in (_catalog.run_folders if is_run else _catalog.all_folders)(listings, root):
            if not (manifests := listings[folder].manifests):
                if not listings[folder].folders:
                    empty.append(folder)
                continue
            if folder not in self._known or self._known[folder].manifests != manifests:
                # If this fails, the folder counts for what it had before.
                self._attempt("read", folder, partial(read, folder))
            if one := self._known.get(folder):
                found.append(one)
                if is_run and one.base and _Attempt("open", folder) not in self._refused:
                    break
        self._known = {one.folder: one for one in found}
        rollbacks = _catalog.rollbacks(listings, root)
        listings.forget_unused()
        exports = [one for one in found if one.commits[-1].manifest["kind"] != "checkpoint"]
        return Catalog(exports or found, rollbacks, empty)
