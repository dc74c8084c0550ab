"""Runs a job day by day and pass by pass."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from copy import deepcopy
from dataclasses import dataclass

from boxps import _arguments, _saving
from boxps._data import formats, schema
from boxps._data.fs.paths import Location, locate
from boxps._data.sources.files import FileSource
from boxps._dataset.loader import loader_of
from boxps._distributed.operations import Op
from boxps._engine.engine import engine_of
from boxps._saving import Commit
from boxps.dataset import BoxPSDataset
from boxps.trainer import _inputs, _resuming
from boxps.trainer._fit import Trainer
from boxps.trainer._job import Days, Job
from boxps.trainer._results import Result, Totals
from boxps.trainer._store import State, Store


@dataclass(frozen=True, kw_only=True)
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
        _inputs.check(job)
        self._job, self._observer, self._dates = job, observer, Days(job.days)
        self.trainer = Trainer(
            job.model, device=job.device, threads=job.threads, seed=job.seed, config=job.config
        )
        self._data, self._ranks = BoxPSDataset(self.trainer.box), engine_of(self.trainer.box).ranks
        self._data.update_settings(**job._reading(), shared_input=True)
        settings = _resuming.lasting_settings(
            job, self.trainer.box.config, loader_of(self._data).options.reading
        )
        init = None if job.init is None else locate(job.init).absolute()
        self._state = State(settings, init, Totals(self._ranks))
        self._store: Store | None = None
        # That of `--init`, until the first files have come.
        self._initial: Commit | None = None

    def complete(self) -> JobResult:
        job, state = self._job, self._state
        with ExitStack() as stack:
            if job.out is not None:
                folder = stack.enter_context(_saving.for_writing(job.out, self._ranks))
                self._store = Store(
                    locate(job.out), folder, self.trainer, state, self._observer.note
                )
            self._start()
            resumed = state.position.passes
            for date in state.position.days_left(self._dates, job.files, self._ranks):
                self._train_day(date)
            if self._store is not None:
                self._store.finish()
            tested = self._test(self._dates.last) if job.test else None
        return JobResult(
            trainer=self.trainer,
            train=state.totals.take(),
            test=tested,
            passes=state.position.passes,
            resumed_passes=resumed,
        )

    def _start(self) -> None:
        job, store = self._job, self._store
        if store is not None and not store.latest:
            store.check_is_new()
        if store is not None and (store.latest or job.resume_from):
            self._resume(store)
        elif job.init is not None:
            self._initial = _saving.open_commit(job.init, None, self._ranks)
            self.trainer._restore(self._initial)
            if self._initial.notes["trainer"] is None:
                engine_of(self.trainer.box).schema.adopt(None)
        if store is not None:
            store.start()
        self._keep_format()

    def _resume(self, store: Store) -> None:
        commit = self._ranks.all_or_error(
            Op.JOB_FIND_CHECKPOINT,
            lambda: _resuming.find(store.folder, store.latest, self._job.resume_from),
        )
        _resuming.check_same(commit, self._state.settings, self._state.init)
        store.restore(commit)
        self._observer.note(f"resuming after pass {self._state.position.passes} of {store.out}")
        if self._job.resume_from is not None:
            self._check_can_go_on()
            store.roll_back()
        else:
            store.check_is_latest()

    def _check_can_go_on(self) -> None:
        """A rollback cannot be undone, so a command that would fail must not commit one."""
        patterns, position = self._job.files, deepcopy(self._state.position)
        date = next(position.days_left(self._dates, patterns, self._ranks), None)
        if date is not None and position.date is not None:
            start, _ = position.enter(date, self._read_next(date), self._ranks)
            self.trainer._settings_of(self._data)
            loader = loader_of(self._data)
            loader.preload(loader.open_reader(start), 1)
            loader.wait()
            self._data.release_memory()

    def _adopt_initial(self, commit: Commit) -> None:
        settings, box = self.trainer._settings_of(self._data), self.trainer.box
        if (known := engine_of(box).schema.current) is None:
            self.trainer._build(self._data)
        else:
            _resuming.check_same_slots(commit, known, settings)
        engine_of(box).schema.adopt(settings)
        self._initial = None
        if self._job.days is not None and self._store is not None:
            self._store.save_initial()

    def _train_day(self, date: str) -> None:
        job, position, store, ranks = self._job, self._state.position, self._store, self._ranks
        if job.done_marker is not None:
            marker = _inputs.fill(job.done_marker, date)
            _inputs.wait_for(marker, job.wait, ranks, self._observer.note)
        files = self._read_next(date)
        if self._initial is not None:
            self._adopt_initial(self._initial)
        if date:
            position.warn_of_gap(date)
            self._data.set_date(date)
        start, stamps = (None, []) if store is None else position.enter(date, files, ranks)

        def pass_done(latest: Totals) -> None:
            position.passes += 1
            position.day_passes += 1
            if store is None:
                result = latest.take()
            else:
                with store.saving_pass(latest) as result:
                    position.advance(loader_of(self._data).bookmark(), files, stamps, ranks)
            if position.passes == 1:
                self._note_roles()
            self._observer.pass_done(position.passes, date, result)

        with self._observer.progress("training", files[len(position.files) :]) as advance:
            totals, sizes = self._state.totals, (job.pass_rows, job.batch_size)
            self.trainer._run(self._data, totals, True, *sizes, pass_done, advance, start)
        self._keep_format()
        if date and store is not None:
            position.advance((len(files), 0, 0), files, stamps, ranks)
            self._observer.note(f"day {date}: {store.end_day(date)}")

    def _test(self, date: str) -> Result:
        with self._observer.progress("testing", self._read_next(date, is_test=True)) as advance:
            totals = self.trainer._score(self._data, self._job.pass_rows, advance)
        if self._store is None:
            return totals.take()
        named = [_inputs.fill(pattern, date) for pattern in self._job.test]
        return self._store.save_test(named, totals)

    def _read_next(self, date: str, is_test: bool = False) -> list[Location]:
        """Makes that day's files the dataset's, and returns them."""

        def find() -> list[Location]:
            job = self._job
            return (
                _inputs.expand(job.test, date) if is_test else _inputs.expand_day(job.files, date)
            )

        files = self._ranks.all_or_error(Op.JOB_FIND_FILES, find)
        loader_of(self._data).options.source = FileSource(files)
        return files

    def _note_roles(self) -> None:
        """A price that is read as an id gives no error, so the user must get to see it."""
        known = engine_of(self.trainer.box).schema.current
        if known is not None and known.format in formats.TABLES:
            self._observer.note(schema.describe_roles(known))

    def _keep_format(self) -> None:
        """The name of a later file must not make it a table, if the first ones were not."""
        reading, known = (
            loader_of(self._data).options.reading,
            engine_of(self.trainer.box).schema.current,
        )
        if known is not None and known.format not in formats.TABLES:
            reading.format = reading.format or known.format
