"""Follows a folder of exports or checkpoints, and keeps its newest sound model in memory."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial

from boxps import _saving
from boxps._sources import remote
from boxps._sources.folder import is_manifest
from boxps._sources.paths import Location
from boxps.errors import BoxPSError, CheckpointError
from boxps.serving import _catalog
from boxps.serving._catalog import Found
from boxps.serving._models import Checkpoint, Export, Share

# What was refused may only have been half copied, so it gets another try after this many polls.
_RETRY_POLLS = 10
_FAILURES = (BoxPSError, OSError, MemoryError, ValueError)

_log = logging.getLogger("boxps.serving")


class Watcher:
    model: Export | Checkpoint

    def __init__(self, root: Location, share: Share, threads: int | None, poll: float) -> None:
        self._root, self._share, self._threads, self._poll = root, share, threads, poll
        self.counters = Counter[str]()
        # By what was tried on which folder: why it failed, and when.
        self._refused: dict[tuple[str, Location], tuple[str, float]] = {}
        self._tried: set[tuple[str, Location]] = set()
        # By the stamps of their manifests, so that those are read only once.
        self._known: dict[Hashable, Found] = {}
        # The ids that have led to the version served; all that were there at the last look; and
        # those that came later and lead nowhere.
        self._taken, self._seen, self._strays = set[str](), set[str](), set[str]()
        self._age, self._rollbacks = (0, 0), list[str]()
        refused = -1
        # After a refusal, a run is looked into further back.
        while not self._taken and refused < (refused := len(self._refused)):
            self._choose(found := self._scan())
        if not self._taken:
            nothing = f"{root}: it has no base or checkpoint to serve"
            raise CheckpointError(next(iter(self.faults()), nothing))
        self._seen = {id for one in found for id in one.ids()}

    def faults(self) -> list[str]:
        return [fault for fault, _ in self._refused.copy().values()]

    def refresh(self) -> None:
        """What cannot be taken is reported, and the model stays as it is."""
        self._attempt("scan", self._root, self._refresh)

    def _refresh(self) -> None:
        self._tried, before = {("scan", self._root)}, self.model.version()
        self._choose(found := self._scan())
        if isinstance(self.model, Export):
            self._follow(self.model, found, self._taken)
            self._report_strays(self.model, found, has_moved=self.model.version() != before)
        self._refused = {key: self._refused[key] for key in self._refused if key in self._tried}

    def _choose(self, found: list[Found]) -> None:
        """Opens the newest sound base, unless the version served lies on its history."""
        bases = sorted((one for one in found if one.base), key=lambda one: one.age, reverse=True)
        is_unreadable = any(action == "read" for action, _ in self._refused)
        for base in bases:
            if self._taken:
                history = _catalog.history(base, found)
                is_older = base.age < self._age
                if self.model.version() in history or (is_older and is_unreadable):
                    return
                # Deltas that have been applied may have been cleared away since.
                if history <= self._taken and _catalog.rollbacks(self._root) == self._rollbacks:
                    return
            if self._attempt("open", base.folder, partial(self._open, base, found)):
                return

    def _open(self, base: Found, found: list[Found]) -> None:
        taken, rollbacks = _catalog.history(base, []), _catalog.rollbacks(self._root)
        if base.base is not None and base.base.manifest["kind"] == "checkpoint":
            model: Export | Checkpoint = Checkpoint(base.base, self._share, self._threads)
        else:
            model = Export(base.folder, self._share, self._threads)
            self._follow(model, found, taken)
        self.counters["swaps"] += bool(self._taken)
        self.model, self._taken, self._age, self._rollbacks = model, taken, base.age, rollbacks
        self._strays.clear()
        _log.info("serving version %s, from %s", model.version(), base.folder)

    def _follow(self, model: Export, found: list[Found], taken: set[str]) -> None:
        for one in _catalog.successors(model.version(), found):
            if not self._attempt("apply", one.folder, partial(self._apply, model, one.folder)):
                return
            taken.update(one.ids())

    def _apply(self, model: Export, folder: Location) -> None:
        if model.native.apply(_saving.for_reading(folder)):
            self.counters["deltas"] += 1
            self._rollbacks = _catalog.rollbacks(self._root)
            _log.info("took version %s, from %s", model.version(), folder)

    def _report_strays(self, model: Export, found: list[Found], has_moved: bool) -> None:
        def refuse(one: Found) -> None:
            if one.base is None:
                # It says what the delta follows.
                self._apply(model, one.folder)
            else:
                raise CheckpointError(
                    f"{one.folder}: this base is older than the one served, by its table's date "
                    "and saves; to serve it, remove the newer ones"
                )

        ids = {id for one in found for id in one.ids()}
        # What comes along with a newer version has only been overtaken.
        arrived = set[str]() if has_moved else ids - self._seen
        self._strays, self._seen = ((self._strays | arrived) & ids) - self._taken, ids
        is_stuck = any(action != "stray" for action, _ in self._refused.keys() & self._tried)
        for one in [] if is_stuck else found:
            if one.ids()[-1] in self._strays:
                self._attempt("stray", one.folder, partial(refuse, one))

    def _attempt(self, action: str, folder: Location, work: Callable[[], None]) -> bool:
        self._tried.add(key := (action, folder))
        fault, since = self._refused.get(key, ("", -math.inf))
        if time.monotonic() - since < _RETRY_POLLS * self._poll:
            return False
        try:
            work()
        except _FAILURES as error:
            self._refused[key] = str(error), time.monotonic()
            if str(error) != fault:
                self.counters["refused"] += 1
                _log.warning("refused: %s", error)
            return False
        self._refused.pop(key, None)
        return True

    def _scan(self) -> list[Found]:
        """Newest first; in a run, only as far back as a base that has not been refused."""

        def read(key: Hashable, folder: Location) -> None:
            self._known[key] = _catalog.read(folder)

        if not self._root.is_folder():
            raise remote.missing(str(self._root))
        known, self._known, is_run = self._known, {}, _catalog.is_run(self._root)
        below = (
            _catalog.run_folders(self._root)
            if is_run
            else [*_saving.model_folders(self._root)][::-1]
        )
        for folder in below:
            infos = [file.info() for file in folder.children() if is_manifest(file)]
            if (key := (folder, *infos)) in known:
                self._known[key] = known[key]
            elif infos:
                self._attempt("read", folder, partial(read, key, folder))
            has_base = key in self._known and self._known[key].base is not None
            if is_run and has_base and ("open", folder) not in self._refused:
                break
        found = list(self._known.values())
        return [one for one in found if one.commits[-1].manifest["kind"] != "checkpoint"] or found
