"""Runs a job day by day and pass by pass, so that it can be killed at any moment."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from copy import deepcopy
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from boxps import _arguments, _core, _saving
from boxps._digest import digest
from boxps._saving import Commit, Extras
from boxps._sources import formats
from boxps._sources.files import FileSource
from boxps._sources.folder import is_manifest, move
from boxps._sources.paths import AnyPath, Location, locate
from boxps._sources.schema import is_among
from boxps._stored_config import to_stored
from boxps.dataset import BoxPSDataset
from boxps.errors import CheckpointError
from boxps.trainer import _inputs
from boxps.trainer._fit import Trainer
from boxps.trainer._job import DATE, Job
from boxps.trainer._recorder import Recorder
from boxps.trainer._results import Result, Totals

SERVING = "serving"

INITIAL = "init"
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class JobResult:
    """What a run has come to.

    Attributes:
        train: The figures of the whole run. Its times are those of this call alone.
        test: `None` if the job has no test files.
        resumed_passes: Those of the `passes` that an earlier call had trained.
    """

    trainer: Trainer
    train: Result
    test: Result | None
    passes: int
    resumed_passes: int


class Observer:
    """Is told what a run does, and by default says nothing of it."""

    def __init__(self, on_pass: Callable[[Result], None] | None = None) -> None:
        self._on_pass = on_pass

    def note(self, text: str) -> None:
        pass

    def pass_done(self, number: int, date: str, result: Result) -> None:
        if self._on_pass:
            self._on_pass(result)

    def progress(
        self, title: str, files: list[Location]
    ) -> AbstractContextManager[Callable[[float], None] | None]:
        return nullcontext()


def run_job(job: Job, *, on_pass: Callable[[Result], None] | None = None) -> JobResult:
    """Trains, saves, resumes and tests as `boxps train` does.

    `on_pass` is called with the figures of each pass, once it has been saved.
    """
    return Run(_arguments.instance("job", job, Job), Observer(on_pass)).complete()


class Run:
    def __init__(self, job: Job, observer: Observer) -> None:
        self._job, self._observer, self._dates = job, observer, job._dates()
        # A missing file must not wait for the training.
        now = [path for path in (*job.files, *job.test) if not job.days or DATE not in str(path)]
        _inputs.expand(now)
        self.trainer = Trainer(
            job.model, device=job.device, threads=job.threads, seed=job.seed, config=job.config
        )
        self._data = BoxPSDataset(self.trainer.box)
        self._data.update_settings(**job._reading(), shared_input=True)
        self._ranks = self.trainer.box._ranks
        self._totals, self._position = Totals(self._ranks), _inputs.Position()
        self._out = locate(job.out or ".")
        for folder in (locate(path).absolute() for path in now if job.out is not None):
            inside = f"{self._out.absolute()}/".removeprefix(f"{folder}/")
            if inside != f"{self._out.absolute()}/" and not inside.startswith((".", "_")):
                raise ValueError(f"--out is within {folder}, so its files would be read as input")
        self._recorder = Recorder(self._out, self.trainer.box)
        self._folder: _core.Folder | None = None
        self._init = None if job.init is None else locate(job.init).absolute()
        self._initial: Commit | None = None
        config, reading = to_stored(self.trainer.box.config), self._data._reading
        del config["keep_checkpoints"]
        self._settings: dict[str, Any] = {
            **{
                name: getattr(job, name) for name in ("model", "pass_rows", "batch_size", "float16")
            },
            "by_days": job.days is not None,
            **reading.lasting(),
            "format": None if reading.format in formats.TABLES else reading.format,
            # The command may hold a password.
            "pipe_command": reading.pipe_command and f"digest {_digest(reading.pipe_command):016x}",
            **config,
        }

    def complete(self) -> JobResult:
        job = self._job
        with ExitStack() as stack:
            if job.out is not None:
                self._folder = stack.enter_context(_saving.for_writing(job.out, self._ranks))
            self._start()
            resumed = self._position.passes
            for date in self._days_left(self._position):
                self._train_day(date)
            tested = self._test(self._dates[-1]) if job.test else None
        return JobResult(self.trainer, self._totals.take(), tested, self._position.passes, resumed)

    def _days_left(self, position: _inputs.Position) -> Iterator[str]:
        """A day can be checked only once the one before it is finished."""
        for date in self._dates:
            if not (date and position.check_day(date, self._job.files, self._ranks)):
                yield date

    def _test(self, date: str) -> Result:
        files = self._expand(self._job.test, date)
        self._data._source = FileSource(files)
        with self._observer.progress("testing", files) as advance:
            totals = self.trainer._score(self._data, self._job.pass_rows, advance)
        if self._folder is None:
            return totals.take()
        named = [_inputs.fill(pattern, date) for pattern in self._job.test]
        return self._recorder.take_test(self._position.passes, named, totals)

    def _expand(self, patterns: Sequence[AnyPath], date: str) -> list[Location]:
        return self._ranks.together("finding the files", lambda: _inputs.expand(patterns, date))

    def _start(self) -> None:
        job, folder = self._job, self._folder
        if folder is not None and (folder.numbers() or job.resume_from):
            self._resume(folder)
        elif job.init is not None:
            self._initial = _saving.open_commit(job.init, None, self._ranks)
            self.trainer._restore(self._initial)
            if self._initial.notes["trainer"] is None:
                self.trainer.box._schema = None
        if folder is not None:
            self._recorder.rewind(self._position)
        self._keep_format()

    def _keep_format(self) -> None:
        """The name of a later file must not make it a table, if the first ones were not."""
        reading, known = self._data._reading, self.trainer.box._schema
        if known is not None and known.format not in formats.TABLES:
            reading.format = reading.format or known.format

    def _resume(self, folder: _core.Folder) -> None:
        wanted = self._job.resume_from
        commit = Commit(folder.commit(None)) if wanted is None else _after_pass(folder, wanted)
        notes = _run_notes(commit)
        advice = "run it as before, or start a new --out with --init"
        slots = [slot["name"] for slot in commit.notes["schema"]["slots"]]
        # A column that has appeared since may be ignored.
        earlier, now = (
            settings | {"ignore": [name for name in slots if is_among(name, settings["ignore"])]}
            for settings in (notes["settings"], self._settings)
        )
        _check_same(commit, earlier, now, advice)
        if self._init not in (None, notes["init"]):
            raise CheckpointError(
                f"{commit.path}: the run did not start from {self._init}; {advice}"
            )
        self._totals.restore(notes["totals"], self.trainer._restore(commit))
        position = _arguments.known_fields(_inputs.Position, notes["position"])
        self._position, self._init = _inputs.Position(**position), notes["init"]
        self._recorder.latest = notes.get("figures", {})
        self._observer.note(f"resuming after pass {self._position.passes} of {self._out}")
        if wanted is not None:
            self._check_can_go_on()
            number, *_ = self.trainer.box._save(folder, self._checkpoint(rolled_back=True))
            self._set_aside_later_exports(number)
        elif notes.get("rolled_back"):
            # It may have been killed while it did so.
            self._set_aside_later_exports(commit.number)

    def _check_can_go_on(self) -> None:
        """A rollback cannot be undone, so a command that would fail must not commit one."""
        job, position = self._job, deepcopy(self._position)
        date = next(self._days_left(position), None)
        if date is not None and position.date is not None:
            files = self._expand(job.files, date)
            start, _ = position.enter(date, files, self._ranks)
            self._data._source = FileSource(files)
            self.trainer._settings_of(self._data)
            self._data._preload(self._data._reader(start), 1)
            self._data._wait()
            self._data.release_memory()

    def _set_aside_later_exports(self, commit: int) -> None:
        self._ranks.decide("a rollback", lambda: self._move_later_exports(commit))

    def _move_later_exports(self, commit: int) -> None:
        position = self._position
        current = {self._export_path(n) for n in range(1, position.day_passes + 1)}
        for day in (self._out / SERVING).children():
            aside = self._out / f"abandoned-{commit}" / day.name
            for export in [] if day.name in (INITIAL, *position.days) else day.children():
                is_moved = any(map(is_manifest, (aside / export.name).children()))
                if export not in current and not is_moved:
                    move(export, aside)

    def _adopt_initial(self, commit: Commit) -> None:
        """Once there are files, checks that they fit the model, and gives deltas a base."""
        settings, box = self.trainer._settings_of(self._data), self.trainer.box
        if commit.notes["trainer"] is not None and box._schema is not None:
            earlier, now = ([s for s in one.slots if s.used] for one in (box._schema, settings))
            if earlier != now or box._schema.weight != settings.weight:
                other = [slot.name for slot in earlier + now if (slot in earlier) != (slot in now)]
                what = f"the slot {other[0]!r}" if other else "the weight, or the slots' order,"
                raise CheckpointError(f"{commit.path}: in this job, {what} is not as in that model")
        else:
            self.trainer._build(self._data)
        box._schema = settings
        if self._job.days is not None and self._folder is not None:
            extras = [self._export(), self._checkpoint()]
            with _saving.for_writing(self._out / SERVING / INITIAL / "base", self._ranks) as folder:
                box._save_base([folder, self._folder], extras, None, self._job.float16)

    def _train_day(self, date: str) -> None:
        job, position, folder = self._job, self._position, self._folder
        if job.done_marker is not None:
            self._wait_for(_inputs.fill(job.done_marker, date))
        files = self._expand(job.files, date)
        self._data._source = FileSource(files)
        if self._initial is not None:
            self._adopt_initial(self._initial)
            self._initial = None
        if date:
            position.warn_of_gap(date)
            self._data.set_date(date)
        start, stamps = (None, []) if folder is None else position.enter(date, files, self._ranks)

        def pass_done(latest: Totals) -> None:
            position.passes += 1
            position.day_passes += 1
            if folder is None:
                result = latest.take()
            else:
                with self._recorder.saving_pass(position, latest) as result:
                    position.advance(self._data._native.bookmark(), files, stamps, self._ranks)
                    # The delta comes first: made again after a crash, it is the very same one.
                    if date:
                        self._save_delta()
                    self.trainer.box._save(folder, self._checkpoint())
            self._observer.pass_done(position.passes, date, result)

        with self._observer.progress("training", files[len(position.files) :]) as advance:
            sizes = job.pass_rows, job.batch_size
            self.trainer._run(self._data, self._totals, True, *sizes, pass_done, advance, start)
        self._keep_format()
        if date and folder is not None:
            position.advance((len(files), 0, 0), files, stamps, self._ranks)
            self._end_day(date, folder)

    def _wait_for(self, marker: Location) -> None:
        deadline = time.monotonic() + self._job.wait
        if marker.info() is None:
            self._observer.note(f"waiting for {marker}")

        def is_missing() -> bool:
            if (is_absent := marker.info() is None) and time.monotonic() >= deadline:
                raise TimeoutError(f"{marker} did not appear within {self._job.wait:g} seconds")
            return is_absent

        while any(self._ranks.gather("the wait for a marker", is_missing)):
            time.sleep(_POLL_SECONDS)

    def _save_delta(self) -> None:
        lineage = _digest(_saving.to_json("the settings", [self._settings, self._init]))
        table, extras = self.trainer.box._native.table, self._export()
        with _saving.for_writing(
            self._export_path(self._position.day_passes), self._ranks
        ) as folder:
            _core.save_delta(table, folder, extras, self._job.float16, lineage)

    def _end_day(self, date: str, checkpoints: _core.Folder) -> None:
        box, path, export = self.trainer.box, self._export_path(None), self._export()
        since, removed = time.perf_counter(), box.shrink_table()
        self._position.finish_day(date)
        with (
            self._recorder.saving_day(self._position, removed, since),
            _saving.for_writing(path, self._ranks) as folder,
        ):
            extras, day = [export, self._checkpoint()], _arguments.date(date)
            base, _ = box._save_base([folder, checkpoints], extras, day, self._job.float16)
        report = _saving.report("base", path, base)
        self._observer.note(f"day {date}: shrink removed {removed:,} keys; {report}")

    def _export_path(self, day_pass: int | None) -> Location:
        name = "base" if day_pass is None else f"delta-{day_pass:04}"
        return self._out / SERVING / str(self._position.date) / name

    def _export(self) -> Extras:
        metadata = {"date": self._position.date, "passes": self._position.passes}
        return self.trainer._extras(self.trainer._tensors(with_optimizer=False), metadata)

    def _checkpoint(self, rolled_back: bool = False) -> Extras:
        totals, tensors = self._totals.stored()
        run = {
            "settings": self._settings,
            "init": self._init,
            "position": self._position.stored(),
            "totals": totals,
            "rolled_back": rolled_back,
            "figures": self._recorder.latest,
        }
        return self.trainer._extras(self.trainer._tensors() | tensors, None, run=run)


def _digest(text: str) -> int:
    return int(digest(os.fsencode(text)), 16)


def _check_same(commit: Commit, earlier: dict[str, Any], now: dict[str, Any], advice: str) -> None:
    for name, value in earlier.items():
        if (other := now.get(name, value)) != value:
            if name == "slots":
                value, other = next(
                    (old, new) for old, new in zip_longest(value, other) if old != new
                )
            raise CheckpointError(
                f"{commit.path}: it was trained with {name} = {value}, and this job has {other}; "
                f"{advice}"
            )


def _run_notes(commit: Commit) -> dict[str, Any]:
    notes: dict[str, Any] | None = (commit.notes["trainer"] or {}).get("run")
    if notes is None:
        raise CheckpointError(
            f"{commit.path}: this is not the checkpoint of a job; to go on from it, name it with "
            "--init, and another folder with --out"
        )
    return notes


def _after_pass(folder: _core.Folder, number: int) -> Commit:
    """The latest checkpoint of that pass; of a day's last, the one before the day's end if kept."""
    kept: dict[int, Commit] = {}
    for commit_number in folder.numbers():
        try:
            commit = Commit(folder.commit(commit_number))
        except CheckpointError:
            # Going back is the very remedy for a damaged checkpoint.
            continue
        position = _run_notes(commit)["position"]
        passes, is_day_end = position["passes"], position["date"] is None
        # A commit that goes back abandons those after the one that it repeats.
        kept = {n: other for n, other in kept.items() if n < passes or (n == passes and is_day_end)}
        kept.setdefault(passes, commit)
    if number not in kept:
        known = ", ".join(map(str, kept)) or "none"
        raise CheckpointError(
            f"there is no checkpoint of pass {number} to resume from; the passes kept are: {known}"
        )
    return kept[number]
