"""Saves a run to its folder, in an order that makes a crash at any moment harmless.

Without a lock that is certain, what looks like the remains of a crash may be the work of a job that
is running. There a job saves only while the latest commit is the one that it knows, and moves no
export until a commit of its own has shut out any such job.
"""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from boxps import _arguments, _core, _saving
from boxps._data.fs.paths import Location
from boxps._digest import digest
from boxps._distributed.operations import Op
from boxps._engine import checkpoints
from boxps._engine.checkpoints import Destination
from boxps._engine.engine import engine_of
from boxps._job_folders import run_notes
from boxps._saving import Commit, Extras
from boxps.errors import CheckpointError, DataWarning
from boxps.trainer import _damage, _exports
from boxps.trainer._exports import Orphan
from boxps.trainer._fit import Trainer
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

    def __init__(
        self,
        out: Location,
        folder: _core.Folder,
        trainer: Trainer,
        state: State,
        note: Callable[[str], None],
    ) -> None:
        self.out, self.folder, self._trainer, self._state = out, folder, trainer, state
        self._engine = engine_of(trainer.box)
        self._ranks = self._engine.ranks
        self._dtype = "float16" if state.settings["float16"] else "float32"
        self._recorder, self._note = Recorder(out, self._trainer.box), note
        # The number of the folder's latest commit as far as this job knows, or 0.
        self.latest = self._look_at_latest()
        # That of the checkpoint that it goes on from.
        self._resumed: Position | None = None
        self._is_tidy = self._is_rolled_back = False
        self._is_exclusive = self._ranks.run_on_root(Op.JOB_LOCK, folder.is_exclusive)

    def check_is_new(self) -> None:
        self._inspect(lambda: _damage.check_is_new(self.out))

    def check_is_latest(self) -> None:
        """Whether the checkpoint that was restored is the last that the run has saved."""
        # A rollback that was cut short leaves later figures and exports too.
        if not self._is_rolled_back:
            position = self._state.position
            self._inspect(lambda: _damage.lost_commit(self.out, self.latest, position))

    def restore(self, commit: Commit) -> None:
        state, notes = self._state, run_notes(commit)
        state.totals.restore(notes["totals"], self._trainer._restore(commit))
        state.position = Position(**_arguments.known_fields(Position, notes["position"]))
        state.init, self._recorder.latest = notes["init"], notes.get("figures", {})
        self._resumed, self._is_rolled_back = (
            deepcopy(state.position),
            bool(notes.get("rolled_back")),
        )

    def roll_back(self) -> None:
        """Makes the state that was restored the latest."""
        self._save_checkpoint(rolled_back=True)
        self._tidy()

    def start(self) -> None:
        if self._is_exclusive and not self._is_tidy:
            self._tidy()
        if self._resumed is not None:
            self._set_rivals_aside()

    def finish(self) -> None:
        """Tidies what is safe to, if the job has had nothing to save."""
        if self._is_tidy or self._look_at_latest() != self.latest:
            return
        if self._is_rolled_back and self._ranks.run_on_root(
            Op.JOB_SET_ASIDE, lambda: bool(self._orphans())
        ):
            self.roll_back()
        else:
            self._recorder.mend()

    def save_test(self, files: list[Location], totals: Totals) -> Result:
        self._check_is_alone()
        return self._recorder.take_test(self._state.position.passes, files, totals)

    def save_initial(self) -> None:
        """Gives the first delta of a run with `--init` its base."""
        with self._saving():
            self._save_base(_exports.INITIAL, self._export())

    @contextmanager
    def saving_pass(self, latest: Totals) -> Iterator[Result]:
        """The block brings the position up to the end of the pass."""
        position = self._state.position
        with self._saving(), self._recorder.saving_pass(position, latest) as result:
            yield result
            # The delta comes first: made again after a crash, it is the very same one.
            if position.date:
                self._save_delta(_exports.delta(self.out, position.date, position.day_passes))
            self._save_checkpoint()

    def end_day(self, date: str) -> str:
        """Returns what it did, in words."""
        with self._saving():
            position, export, since = self._state.position, self._export(), perf_counter()
            removed = self._trainer.box.shrink_table()
            position.finish_day(date)
            with self._recorder.saving_day(position, removed, since):
                return f"shrink removed {removed:,} keys; {self._save_base(date, export)}"

    @contextmanager
    def _saving(self) -> Iterator[None]:
        """The block writes an export and its checkpoint."""
        self._check_is_alone()
        if self._is_tidy:
            yield
            return
        self._recorder.rewind(self._resumed or Position())
        # Listed before the commit, so that none is the work of a job that goes on from it.
        commit, orphans = self.latest, self._ranks.all_or_error(Op.JOB_SET_ASIDE, self._orphans)
        yield
        self._is_tidy = True
        if self._state.settings["by_days"]:
            own = _exports.of_checkpoint(self.out, self._state.position)
            orphans = [one for one in orphans if one.folder != own]
        self._set_aside(lambda: orphans, commit)
        self._set_rivals_aside()

    def _tidy(self) -> None:
        """Leaves the exports and figures up to the checkpoint that the run goes on from."""
        self._set_aside(self._orphans, self.latest)
        self._recorder.rewind(self._resumed or Position())
        self._is_tidy = True

    def _orphans(self) -> list[Orphan]:
        """Only the first rank looks."""
        has_exports = self._resumed is None or self._state.settings["by_days"]
        if not (has_exports and self._ranks.is_first):
            return []
        return list(_exports.orphans(self.out, self._resumed))

    def _set_rivals_aside(self) -> None:
        """Safe without a lock too: the checkpoint says which export in its folder counts."""

        def find() -> list[Orphan]:
            export = _exports.of_checkpoint(self.out, self._state.position)
            return _exports.rivals(export, lambda: Commit(self.folder.commit(self.latest)))

        if self._state.settings["by_days"]:
            self._set_aside(find, self.latest - 1)

    def _set_aside(self, find: Callable[[], list[Orphan]], commit: int) -> None:
        moved = self._ranks.run_on_root(
            Op.JOB_SET_ASIDE, lambda: list(map(str, _exports.set_aside(self.out, find(), commit)))
        )
        if moved:
            self._note(f"set aside {len(moved)} export(s) of later work, such as {moved[0]}")

    def _inspect(self, look: Callable[[], str | None]) -> None:
        """A job that is running leaves the same traces as lost manifests, so it is ruled out."""
        try:
            warning = self._ranks.run_on_root(Op.JOB_CHECK_FOLDER, look)
        except CheckpointError:
            self._check_is_alone()
            raise
        if warning:
            self._check_is_alone()
            warnings.warn(warning, DataWarning, stacklevel=2)

    def _look_at_latest(self) -> int:
        return self._ranks.run_on_root(
            Op.JOB_LATEST_COMMIT, lambda: max(self.folder.numbers(), default=0)
        )

    def _check_is_alone(self) -> None:
        """The listing itself raises if it shows a commit that another process has made."""
        if (latest := self._look_at_latest()) != self.latest:
            raise CheckpointError(
                f"{self.out}: manifests have gone from this folder: its latest commit is {latest}, "
                f"and no longer {self.latest}"
            )

    def _save_checkpoint(self, rolled_back: bool = False) -> None:
        extras = self._checkpoint(rolled_back)
        self._check_is_alone()
        self.latest = checkpoints.save(self._engine, Destination(self.folder, extras)).number

    def _save_delta(self, path: Location) -> None:
        origin = _saving.to_json("the settings", [self._state.settings, self._state.init])
        lineage, export = int(digest(os.fsencode(origin)), 16), self._export()
        with _saving.for_writing(path, self._ranks) as folder:
            checkpoints.save_delta(self._engine, Destination(folder, export), self._dtype, lineage)

    def _save_base(self, day: str, export: Extras) -> str:
        """With the checkpoint that its deltas follow from."""
        path = _exports.base(self.out, day)
        checkpoint = Destination(self.folder, self._checkpoint())
        date = None if day == _exports.INITIAL else _arguments.date(day)
        with _saving.for_writing(path, self._ranks) as folder:
            base, saved = checkpoints.save_base(
                self._engine, Destination(folder, export), checkpoint, date, self._dtype
            )
        self.latest = saved.number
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
            "figures": self._recorder.latest,
        }
        return self._trainer._extras(self._trainer._tensors() | tensors, None, run=run)
