"""Saves a run to its folder, in an order that makes a crash at any moment harmless.

Each save writes the serving export, then the checkpoint, and then the line of figures. Where it
can, it copies what they will have, and writes that in the background. The next save waits for it.

In a folder that cannot be locked for certain, files that look orphaned by a crash may belong to a
running job. There a job saves only while the latest commit is the one that it knows, and moves no
export until a commit of its own has shut out any such job.
"""

import datetime
import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing
from copy import deepcopy
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple

from boxps import _arguments, _core, _saving
from boxps._data.digest import digest
from boxps._data.fs.paths import Location
from boxps._data.settings import Bookmark
from boxps._distributed.operations import Op
from boxps._engine import checkpoints
from boxps._engine.checkpoints import Destination, Export
from boxps._engine.job_folders import INITIAL, run_notes
from boxps._model.instance import ModelInstance
from boxps._saving import Commit, Extras
from boxps.errors import CheckpointError, DataWarning
from boxps.trainer._gate.gate import Gate
from boxps.trainer._history import damage, exports
from boxps.trainer._history.exports import Orphan
from boxps.trainer._history.kept_days import KeptDays
from boxps.trainer._history.recorder import PendingLine, Recorder
from boxps.trainer._job.position import DayFiles, Position
from boxps.trainer._job.resuming import export_dtype_in
from boxps.trainer._loop.epochs import EpochState
from boxps.trainer._results import Calibration, Result, Totals


@dataclass
class RunState:
    """What a job's checkpoint stores beside the model."""

    settings: dict[str, Any]
    init: str | None
    totals: Totals
    gate: Gate
    # What `--tune` has chosen.
    tuned: dict[str, Any]
    # Those of the latest input.
    epochs: EpochState = field(default_factory=EpochState)
    position: Position = field(default_factory=Position)


class _DeferredCleanup(NamedTuple):
    """The orphans that there were after this commit, to be moved once the job has made the next."""

    commit: int
    orphans: list[Orphan]


class _Export(NamedTuple):
    path: Location
    extras: Extras
    # That of a base, which may be `INITIAL`.
    day: str | None = None

    @property
    def date(self) -> datetime.date | None:
        return None if self.day in (None, INITIAL) else _arguments.date(self.day)


class Store:
    """All ranks make its calls. `folder` is `out`, opened for writing."""

    def __init__(
        self,
        out: Location,
        folder: _core.Folder,
        model: ModelInstance,
        state: RunState,
        note: Callable[[str], None],
    ) -> None:
        self.out = out
        self.folder = folder
        self._model = model
        self._state = state
        self._note = note
        self._engine = model.engine
        self._ranks = model.engine.ranks
        self._dtype = export_dtype_in(state.settings)
        self._recorder = Recorder(out, model.box)
        self.kept_days = KeptDays(out, folder, self._ranks)
        # The number of the folder's latest commit as far as this job knows, or 0.
        self.latest = self._list_latest()
        # The position of the checkpoint that the run resumes from.
        self._resumed: Position | None = None
        self._is_rolled_back = False
        # Whether the exports and figures that no checkpoint stands behind have been cleared away.
        self._is_clean = False
        # Whether a save may return before it is durable. Its callback then runs on another thread.
        self.may_run_behind: Callable[[], bool] = lambda: False
        self._spare = _core.SparePieces()
        # When training stopped for the latest save.
        self._began = 0.0
        self._has_lock = self._ranks.run_on_root(Op.JOB_LOCK, folder.is_exclusive)

    def wait(self) -> None:
        """Until the save in flight is durable and reported. Raises its error."""
        self._engine.saving.wait()

    def close(self) -> None:
        self._spare = _core.SparePieces()
        self.wait()

    def check_is_new(self) -> None:
        self._check_for_damage(lambda: damage.check_is_new(self.out))

    def check_is_latest(self) -> None:
        """Whether the checkpoint that was restored is the last that the run has saved."""
        # A rollback that was cut short leaves later figures and exports too.
        if not self._is_rolled_back:
            position = self._state.position
            self._check_for_damage(lambda: damage.lost_commit(self.out, self.latest, position))

    def restore(self, commit: Commit) -> None:
        state = self._state
        notes = run_notes(commit)
        tensors = self._model.restore(commit)
        state.totals.restore(notes["totals"], tensors)
        state.position = Position(**_arguments.known_fields(Position, notes["position"]))
        state.init = notes["init"]
        state.tuned = notes.get("tuned", {})
        state.epochs = EpochState(**_arguments.known_fields(EpochState, notes.get("epochs", {})))
        state.gate.restore(notes.get("gate"))
        self._recorder.latest = notes.get("figures", {})
        self._resumed = deepcopy(state.position)
        self._is_rolled_back = bool(notes.get("rolled_back"))

    def roll_back(self) -> None:
        """Makes the state that was restored the latest."""
        self._save_checkpoint(self._checkpoint_extras(rolled_back=True))
        self.kept_days.after_rollback()
        self._clean_up()

    def check_best_is_kept(self) -> None:
        epochs = self._state.epochs
        kept = self._ranks.run_on_root(Op.JOB_LATEST_COMMIT, self.folder.numbers)
        if epochs.is_open and epochs.commit not in (None, *kept):
            raise CheckpointError(
                f"{self.out}: the best model up to that pass, of epoch {epochs.best}, is no longer "
                "kept; resume from another pass"
            )

    def go_back(self) -> None:
        """To the model of the best epoch. The run keeps its position and its figures."""
        self.wait()
        number = self._state.epochs.commit
        commit = Commit(
            self._ranks.all_or_error(Op.COMMIT_OPEN, lambda: self.folder.commit(number))
        )
        tensors = checkpoints.load(self._engine, commit).tensors
        self._model.go_back(commit.notes["trainer"], tensors)

    def start(self) -> None:
        if self._has_lock and not self._is_clean:
            self._clean_up()
        if self._resumed is not None:
            self._set_conflicts_aside()

    def finish(self) -> None:
        """Cleans up what is safe to, if the job has had nothing to save."""
        self.wait()
        if self._is_clean or self._list_latest() != self.latest:
            return
        if self._is_rolled_back and self._ranks.run_on_root(
            Op.JOB_SET_ASIDE, lambda: bool(self._orphans())
        ):
            self.roll_back()
        else:
            self._recorder.append_missing()

    def save_test(self, files: list[Location], totals: Totals) -> Result:
        self._check_no_other_writer()
        return self._recorder.record_test(self._state.position.passes, files, totals)

    def save_initial(self) -> None:
        """Gives the first delta of a run with `--init` its base."""
        cleanup = self._begin_save()
        self._save(
            cleanup, _Export(exports.base(self.out, INITIAL), self._export_extras(), INITIAL)
        )

    def save_skip(self) -> None:
        """Commits a position that has moved on, without a pass that was trained."""
        cleanup = self._begin_save()
        # The latest line has been written, and is not this position's.
        self._recorder.latest = {}
        self._save_checkpoint(self._checkpoint_extras())
        self._end_save(cleanup)

    def save_pass(
        self,
        result: Result,
        bins: list[Calibration],
        files: DayFiles,
        end: Bookmark,
        on_saved: Callable[[], None],
    ) -> None:
        """Saves the pass that has just ended at that place in the files."""
        position = self._state.position
        cleanup = self._begin_save()
        line = self._recorder.prepare_pass(
            position, result, bins, self._state.gate.warnings, self._state.epochs.is_at_best
        )
        position.advance(end, files, self._ranks)
        delta = None
        if position.date and position.deltas:
            path = exports.delta(self.out, position.date, position.deltas)
            delta = _Export(path, self._export_extras())
            self._set_lineage()

        def report(_: str) -> None:
            on_saved()
            if self._ranks.is_alone:
                files.digest_ahead(end)

        self._save(cleanup, delta, line, report)

    def end_day(self, date: str, removed: int, *, wait: bool) -> None:
        """Saves a base, after a shrink that has removed so many keys."""
        position = self._state.position
        cleanup = self._begin_save()
        base = _Export(exports.base(self.out, date), self._export_extras(), date)
        self._set_lineage()
        position.finish_day(date)
        line = self._recorder.prepare_day(position, removed, self._state.gate.warnings)

        def on_saved(report: str) -> None:
            self.kept_days.clear_exports()
            self._note(f"day {date}: shrink removed {removed:,} keys; {report}")

        self._save(cleanup, base, line, on_saved, wait=wait)

    def _set_lineage(self) -> None:
        """The id of the run's first export follows from it, and is the same after a crash."""
        origin = _saving.to_json("the settings", [self._state.settings, self._state.init])
        _core.set_lineage(self._engine.table.native, int(digest(os.fsencode(origin)), 16))

    def _save(
        self,
        cleanup: _DeferredCleanup | None,
        export: _Export | None,
        line: PendingLine | None = None,
        on_saved: Callable[[str], None] = lambda _: None,
        wait: bool = False,
    ) -> None:
        """`on_saved` gets the report of a base."""
        began = self._began
        extras = self._checkpoint_extras()
        with ExitStack() as stack:
            to = export and stack.enter_context(_saving.for_writing(export.path, self._ranks))
            copy = None
            # A cleanup goes by the run's present position.
            if not wait and cleanup is None and self.may_run_behind():
                copy = self._copy(export, to)
            if copy is not None:
                stack.enter_context(closing(copy))
            held = stack.pop_all()
        copied = perf_counter()

        def write() -> str:
            with held:
                report = self._write(export, to, extras, copy)
            if line is not None:
                behind = 0 if copy is None else perf_counter() - copied
                try:
                    self._recorder.append(line, perf_counter() - began - behind, behind)
                except OSError:
                    # A job that has resumed from this commit replaces the same file.
                    self._check_no_other_writer()
                    raise
            self._end_save(cleanup)
            on_saved(report)
            return report

        if copy is None:
            write()
        else:
            self._engine.saving.start(write)

    def _copy(self, export: _Export | None, to: _core.Folder | None) -> _core.CopiedSave | None:
        copied = None
        if export and to:
            copied = Export(to, export.day is not None, self._dtype, _arguments.days(export.date))
        return checkpoints.copy(self._engine, copied, self.folder, self._spare)

    def _write(
        self,
        export: _Export | None,
        to: _core.Folder | None,
        extras: Extras,
        copy: _core.CopiedSave | None,
    ) -> str:
        """The export comes first: made again after a crash, it is the very same one."""
        if export is None or to is None:
            self._save_checkpoint(extras, copy)
            return ""
        destination = Destination(to, export.extras)
        if copy is None and export.day is not None:
            checkpoint = Destination(self.folder, extras)
            both = checkpoints.save_base(
                self._engine, destination, checkpoint, export.date, self._dtype
            )
            self.latest = both.checkpoint.number
            return _saving.report("base", export.path, both.base)
        if copy is None:
            written = checkpoints.save_delta(self._engine, destination, self._dtype)
        else:
            written = copy.write_export(export.extras)
        self._save_checkpoint(extras, copy)
        return _saving.report("base" if export.day else "delta", export.path, written)

    def _begin_save(self) -> _DeferredCleanup | None:
        """Only the first save of a job without a lock has anything to clean up."""
        self._began = perf_counter()
        self.wait()
        self._check_no_other_writer()
        if self._is_clean:
            return None
        self._recorder.rewind(self._resumed or Position())
        # Listed before the commit, so that none is the work of a job that resumes from it.
        orphans = self._ranks.all_or_error(Op.JOB_SET_ASIDE, self._orphans)
        return _DeferredCleanup(self.latest, orphans)

    def _end_save(self, cleanup: _DeferredCleanup | None) -> None:
        if cleanup is None:
            return
        self._is_clean = True
        orphans = cleanup.orphans
        if self._state.settings["by_days"]:
            own = exports.of_checkpoint(self.out, self._state.position)
            orphans = [orphan for orphan in orphans if orphan.folder != own]
        self._set_aside(lambda: orphans, cleanup.commit)
        self._set_conflicts_aside()

    def _clean_up(self) -> None:
        """Leaves only the exports and figures up to the checkpoint that the run resumes from."""
        self._set_aside(self._orphans, self.latest)
        self._recorder.rewind(self._resumed or Position())
        self._is_clean = True

    def _orphans(self) -> list[Orphan]:
        """Only the first rank looks."""
        has_exports = self._resumed is None or self._state.settings["by_days"]
        if not (has_exports and self._ranks.is_root):
            return []
        return list(exports.orphans(self.out, self._resumed))

    def _set_conflicts_aside(self) -> None:
        """Safe without a lock too: the checkpoint says which export in its folder counts."""

        def find() -> list[Orphan]:
            export = exports.of_checkpoint(self.out, self._state.position)
            return exports.conflicts(export, lambda: Commit(self.folder.commit(self.latest)))

        if self._state.settings["by_days"]:
            self._set_aside(find, self.latest - 1)

    def _set_aside(self, find: Callable[[], list[Orphan]], commit: int) -> None:
        moved = self._ranks.run_on_root(
            Op.JOB_SET_ASIDE, lambda: list(map(str, exports.set_aside(self.out, find(), commit)))
        )
        if moved:
            self._note(f"set aside {len(moved)} export(s) of later work, such as {moved[0]}")

    def _check_for_damage(self, check: Callable[[], str | None]) -> None:
        """A job that is running leaves the same traces as lost manifests, so it is ruled out."""
        try:
            warning = self._ranks.run_on_root(Op.JOB_CHECK_FOLDER, check)
        except CheckpointError:
            self._check_no_other_writer()
            raise
        if warning:
            self._check_no_other_writer()
            warnings.warn(warning, DataWarning, stacklevel=2)

    def _list_latest(self) -> int:
        return self._ranks.run_on_root(
            Op.JOB_LATEST_COMMIT, lambda: max(self.folder.numbers(), default=0)
        )

    def _check_no_other_writer(self) -> None:
        """The listing itself raises if it shows a commit that another process has made."""
        if (latest := self._list_latest()) != self.latest:
            raise CheckpointError(
                f"{self.out}: manifests have gone from this folder: its latest commit is {latest}, "
                f"and no longer {self.latest}"
            )

    def _save_checkpoint(self, extras: Extras, copy: _core.CopiedSave | None = None) -> None:
        self._check_no_other_writer()
        if copy is None:
            self.latest = checkpoints.save(self._engine, Destination(self.folder, extras)).number
        else:
            self.latest = copy.write_checkpoint(extras).number

    def _export_extras(self) -> Extras:
        metadata = {"date": self._state.position.date, "passes": self._state.position.passes}
        return self._model.extras(self._model.tensors(with_optimizer=False), metadata)

    def _checkpoint_extras(self, rolled_back: bool = False) -> Extras:
        state = self._state
        totals = state.totals.stored()
        epochs = state.epochs
        if epochs.needs_keeping:
            epochs.commit = self.latest + 1
        best = epochs.commit if epochs.is_open else None
        run = {
            "settings": state.settings,
            "init": state.init,
            "position": vars(state.position),
            "totals": totals.notes,
            "rolled_back": rolled_back,
            "figures": self._recorder.latest,
            "gate": state.gate.stored(),
            **self.kept_days.before_checkpoint(self.latest + 1, state.position, rolled_back, best),
            **({"tuned": state.tuned} if state.tuned else {}),
            **({"epochs": vars(epochs)} if epochs != EpochState() else {}),
        }
        extras = self._model.extras(self._model.tensors() | totals.tensors, None, run=run)
        return extras._replace(requires=(*extras.requires, "epochs")) if epochs.is_open else extras
