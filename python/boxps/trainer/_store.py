"""Saves a run to its folder, in an order that makes a crash at any moment harmless."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from boxps import _arguments, _core, _saving
from boxps._digest import digest
from boxps._saving import Commit, Extras
from boxps._sources.paths import Location
from boxps.trainer import _exports
from boxps.trainer._fit import Trainer
from boxps.trainer._notes import run_notes
from boxps.trainer._position import Position
from boxps.trainer._recorder import Recorder
from boxps.trainer._results import Result, Totals


@dataclass
class State:
    """What a job's checkpoint holds beside the model."""

    settings: dict[str, Any]
    init: str | None
    totals: Totals
    position: Position = field(default_factory=Position)


class Store:
    """All ranks make its calls. `folder` is `out`, opened for writing."""

    def __init__(self, out: Location, folder: _core.Folder, trainer: Trainer, state: State) -> None:
        self.out, self.folder, self._trainer, self._state = out, folder, trainer, state
        self._box, self._ranks = trainer.box, trainer.box._ranks
        self._is_float16: bool = state.settings["float16"]
        self.recorder = Recorder(out, trainer.box)

    def restore(self, commit: Commit) -> None:
        state, notes = self._state, run_notes(commit)
        state.totals.restore(notes["totals"], self._trainer._restore(commit))
        state.position = Position(**_arguments.known_fields(Position, notes["position"]))
        state.init, self.recorder.latest = notes["init"], notes.get("figures", {})

    def roll_back(self) -> None:
        """Makes the state that was restored the latest."""
        number, *_ = self._box._save(self.folder, self._checkpoint(rolled_back=True))
        self.set_aside_exports(number)

    def set_aside_exports(self, commit: int) -> None:
        position = self._state.position
        self._ranks.decide("a rollback", lambda: _exports.set_aside(self.out, position, commit))

    def save_initial(self) -> None:
        """Gives the first delta of a run with `--init` its base."""
        self._save_base(_exports.INITIAL, self._export())

    @contextmanager
    def saving_pass(self, latest: Totals) -> Iterator[Result]:
        """The block brings the position up to the end of the pass."""
        position = self._state.position
        with self.recorder.saving_pass(position, latest) as result:
            yield result
            # The delta comes first: made again after a crash, it is the very same one.
            if position.date:
                self._save_delta(_exports.delta(self.out, position.date, position.day_passes))
            self._box._save(self.folder, self._checkpoint())

    def end_day(self, date: str) -> str:
        """Returns what it did, in words."""
        position, export, since = self._state.position, self._export(), perf_counter()
        removed = self._box.shrink_table()
        position.finish_day(date)
        with self.recorder.saving_day(position, removed, since):
            return f"shrink removed {removed:,} keys; {self._save_base(date, export)}"

    def _save_delta(self, path: Location) -> None:
        origin = _saving.to_json("the settings", [self._state.settings, self._state.init])
        lineage, export = int(digest(os.fsencode(origin)), 16), self._export()
        with _saving.for_writing(path, self._ranks) as folder:
            _core.save_delta(self._box._native.table, folder, export, self._is_float16, lineage)

    def _save_base(self, day: str, export: Extras) -> str:
        """With the checkpoint that its deltas follow from."""
        path, extras = _exports.base(self.out, day), [export, self._checkpoint()]
        date = None if day == _exports.INITIAL else _arguments.date(day)
        with _saving.for_writing(path, self._ranks) as folder:
            base, _ = self._box._save_base([folder, self.folder], extras, date, self._is_float16)
        return _saving.report("base", path, base)

    def _export(self) -> Extras:
        metadata = {"date": self._state.position.date, "passes": self._state.position.passes}
        return self._trainer._extras(self._trainer._tensors(with_optimizer=False), metadata)

    def _checkpoint(self, rolled_back: bool = False) -> Extras:
        state = self._state
        totals, tensors = state.totals.stored()
        run = {
            "settings": state.settings,
            "init": state.init,
            "position": vars(state.position),
            "totals": totals,
            "rolled_back": rolled_back,
            "figures": self.recorder.latest,
        }
        return self._trainer._extras(self._trainer._tensors() | tensors, None, run=run)
