"""Runs a job day by day and pass by pass."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial

from boxps import _arguments, _saving
from boxps._data import formats
from boxps._data.checks.roles import describe_roles
from boxps._data.fs.paths import AnyPath, Location, locate
from boxps._data.settings import Bookmark
from boxps._data.sources.files import FileSource
from boxps._dataset.loader import loader_of
from boxps._distributed.operations import Op
from boxps._model import sampling
from boxps._saving import Commit
from boxps.dataset import BoxPSDataset
from boxps.trainer._fit import Trainer, instance_of
from boxps.trainer._gate.gate import Gate
from boxps.trainer._history.store import RunState, Store
from boxps.trainer._history.tensorboard import Board
from boxps.trainer._job import container, initial, inputs, origin, resuming
from boxps.trainer._job.options import Days, Job, dataset_settings
from boxps.trainer._job.position import DayFiles
from boxps.trainer._loop.passes import OnProgress, evaluate, train_passes
from boxps.trainer._results import Result, Totals


@dataclass(frozen=True, kw_only=True)
class JobResult:
    """The outcome of a run.

    Attributes:
        train: The figures of the entire run. Its times are those of this call alone.
        test: `None` if the job has no test files.
        resumed_passes: Those of the `passes` that an earlier call had trained.
        changes: A line for each way in which this call has changed the model of `init`.
    """

    trainer: Trainer
    train: Result
    test: Result | None
    passes: int
    resumed_passes: int
    changes: list[str] = field(default_factory=list)


class Observer:
    """Is told what a run does, and by default says nothing of it.

    A save is reported by the thread that has written it, while the next pass trains.
    """

    def __init__(self, on_pass: Callable[[Result], None] | None = None) -> None:
        self._on_pass = on_pass
        # A user's function may look at the folder, or raise to stop the job at that very pass.
        self.waits_for_saves = on_pass is not None

    def note(self, text: str) -> None:
        pass

    def pass_done(self, number: int, date: str, result: Result) -> None:
        if self._on_pass:
            self._on_pass(result)

    def progress(
        self, title: str, files: list[Location]
    ) -> AbstractContextManager[OnProgress | None]:
        return nullcontext()


def run_job(job: Job, *, on_pass: Callable[[Result], None] | None = None) -> JobResult:
    """Trains, saves, resumes and tests as `boxps train` does.

    `on_pass` is called with the figures of each pass, once it has been saved. The job then waits
    for each save, which it otherwise writes while the next pass trains.
    """
    return Run(_arguments.instance("job", job, Job), Observer(on_pass)).complete()


class Run:
    """One call of a job: it starts or resumes, trains each day that is left, and tests."""

    def __init__(self, job: Job, observer: Observer) -> None:
        inputs.check(job)
        self._job = job
        self._observer = observer
        self._dates = Days(job.days)
        self.trainer = Trainer(
            job.model,
            model_options=job.model_options,
            cuda_graph=job.cuda_graph,
            negative_rate=job.negative_rate,
            dim=job.dim,
            share=job.share,
            keep_last=job.keep_last,
            device=job.device,
            threads=job.threads,
            seed=job.seed,
            config={**job.config, "dtype": job.row_dtype} if job.row_dtype else job.config,
        )
        self._model = instance_of(self.trainer)
        self._ranks = self._model.engine.ranks
        self._schema = self._model.engine.schema
        self._data = BoxPSDataset(self._model.box)
        self._data.update_settings(**dataset_settings(job), shared_input=True)
        self._loader = loader_of(self._data)
        reading = self._loader.options.reading
        settings = resuming.fixed_settings(job, self._model, reading)
        init = None if job.init is None else locate(job.init).absolute()
        self._gate: Gate = Gate(job, self._model, lambda: self._state.position, observer.note)
        self._state = RunState(settings, init, Totals(self._ranks), self._gate)
        self._store: Store | None = None
        # `--init` is loaded once the first files have come, since their columns decide how.
        self._pending_init: AnyPath | None = None
        self._changes: list[str] = []

    def complete(self) -> JobResult:
        job = self._job
        state = self._state
        with ExitStack() as stack:
            stack.enter_context(container.within_limits(job))
            if job.out is not None:
                folder = stack.enter_context(_saving.for_writing(job.out, self._ranks))
                self._store = Store(
                    locate(job.out), folder, self._model, state, self._observer.note
                )
            self._board = stack.enter_context(closing(Board(job.tensorboard, self._model.box)))
            if self._store is not None:
                self._store.may_run_behind = self._may_save_in_background
                # However the job ends, the save in flight is finished first.
                stack.callback(self._store.close)
            self._start()
            self._board.start(state.position.passes, job.out)
            resumed = state.position.passes
            for date in state.position.days_left(self._dates, job.files, self._ranks):
                if date in job.skip:
                    self._skip_day(date)
                else:
                    self._train_day(date)
            if self._store is not None:
                self._store.finish()
                self._store.kept_days.clear_exports()
            tested = self._test(self._dates.last) if job.test else None
            if tested is not None:
                self._board.add_test(state.position.passes, tested)
                sampling.warn_if_unsampled(tested.weighted_copc, self._model.negative_rate)
        return JobResult(
            trainer=self.trainer,
            train=replace(state.totals.take(), warnings=self._gate.messages),
            test=tested,
            passes=state.position.passes,
            resumed_passes=resumed,
            changes=self._changes,
        )

    def _may_save_in_background(self) -> bool:
        return not (self._observer.waits_for_saves or any(self._loader.hooks()))

    def _start(self) -> None:
        job = self._job
        store = self._store
        if store is not None and not store.latest:
            store.check_is_new()
        days = store.kept_days.open(job.keep_days) if store else 0
        if days and job.keep_days is None:
            self._observer.note(f"keeping {days} day(s), as before; --keep-days 0 ends that")
        if store is not None and (store.latest or job.resume_from):
            self._resume(store)
        elif job.init is not None:
            initial.check(self._model, origin.open_commit(job.init, self._ranks))
            self._pending_init = job.init
        if store is not None:
            store.start()
        self._keep_format()

    def _resume(self, store: Store) -> None:
        commit = self._ranks.all_or_error(
            Op.JOB_FIND_CHECKPOINT,
            lambda: resuming.find(store.folder, store.latest, self._job.resume_from),
        )
        resuming.check_same(commit, self._state.settings, self._state.init)
        store.restore(commit)
        self._observer.note(f"resuming after pass {self._state.position.passes} of {store.out}")
        if self._job.resume_from is not None:
            self._state.position.forget_later_skips()
            self._check_can_resume()
            store.roll_back()
            self._gate.remove_stop_file()
        else:
            store.check_is_latest()

    def _check_can_resume(self) -> None:
        """A rollback cannot be undone, so a command that would fail must not commit one."""
        position = deepcopy(self._state.position)
        date = next(position.days_left(self._dates, self._job.files, self._ranks), None)
        if date is not None and position.date is not None and date not in self._job.skip:
            position.begin_day(date, self._select_files(date), self._ranks)
            self._model.require_label(self._data)
            self._loader.preload(self._loader.open_reader(position.bookmark), 1)
            self._loader.wait()
            self._data.release_memory()

    def _start_from(self, init: AnyPath) -> None:
        def start(commit: Commit) -> None:
            self._changes = initial.start(self._model, self._data, commit)
            sampling.warn_if_rate_differs(commit, self._model.negative_rate)
            if self._job.days is not None:
                initial.warn_of_imported_rows(self._model.engine, commit)

        origin.read(init, start, self._ranks)
        self._pending_init = None
        for change in self._changes:
            self._observer.note(f"--init: {change}")
        if self._job.days is not None and self._store is not None:
            self._gate.check_model()
            self._store.save_initial()

    def _skip_day(self, date: str) -> None:
        """Its files are not looked at, and the table does not age."""
        position = self._state.position
        position.skipped_days.append(date)
        self._gate.skip_day()
        # Before there is a model, the first checkpoint will have the day.
        if self._store is not None and self._model.is_built:
            self._model.export_graph()
            if position.date is None:
                self._store.save_skip()
            else:
                self._gate.check_model(date)
                self._store.end_day(date, 0, wait=True)
        self._observer.note(f"day {date}: skipped")

    def _train_day(self, date: str) -> None:
        """Without `--days`, all files are one day, whose date is empty."""
        job = self._job
        position = self._state.position
        if job.done_marker is not None:
            if self._store is not None:
                # Or its failure would stay unknown until the marker comes.
                self._store.wait()
            marker = inputs.fill(job.done_marker, date)
            inputs.wait_for(marker, job.wait, self._ranks, self._observer.note)
        files = self._select_files(date)
        if self._pending_init is not None:
            self._start_from(self._pending_init)
        if date:
            position.warn_of_gap(date)
            self._data.set_date(date)
        # Only a job that saves needs stamps, which a pipe does not have.
        day = (
            position.begin_day(date, files, self._ranks) if self._store else DayFiles(files, [], {})
        )
        self._gate.begin_day(date, files)
        with self._observer.progress("training", files[len(position.files) :]) as on_progress:
            self._train_passes(date, day, on_progress)
        self._keep_format()
        if date and self._store is not None:
            position.advance(day.end, day, self._ranks)
            self._gate.begin_shrink(date)
            removed = self._model.box.shrink_table()
            self._gate.judge_shrink(date)
            # After the last day nothing trains, so a copy would only delay the base.
            self._store.end_day(date, removed, wait=date == self._dates.last)

    def _train_passes(self, date: str, day: DayFiles, on_progress: OnProgress | None) -> None:
        position = self._state.position
        pass_totals = Totals(self._ranks)
        passes = train_passes(
            self._model,
            self._data,
            self._state.totals,
            pass_totals,
            pass_rows=self._job.pass_rows,
            batch_size=self._job.batch_size,
            on_progress=on_progress,
            start=position.bookmark if self._store else None,
            watcher=self._gate,
        )
        with closing(passes):
            if self._store is not None:
                self._model.export_graph()
            for _ in passes:
                position.passes += 1
                end = self._loader.bookmark()
                if self._gate.is_skipping:
                    self._skip_pass(day, end)
                    continue
                position.day_passes += 1
                self._board.note_sizes(position.passes)
                bins = pass_totals.calibrations() if self._store else []
                result = self._gate.judge_pass(date, pass_totals.take(), pass_totals, end.files)
                if position.passes == 1:
                    self._note_roles()
                report = partial(self._report_pass, position.passes, date, result)
                if self._store is None:
                    report()
                else:
                    self._store.save_pass(result, bins, day, end, report)

    def _report_pass(self, number: int, date: str, result: Result) -> None:
        self._board.add_pass(number, result)
        self._observer.pass_done(number, date, result)

    def _skip_pass(self, day: DayFiles, end: Bookmark) -> None:
        """It keeps its number, so that `--skip` never names another."""
        position = self._state.position
        self._gate.skip_pass()
        if self._store is not None:
            position.advance(end, day, self._ranks)
            self._store.save_skip()
        self._observer.note(f"pass {position.passes}: skipped")

    def _test(self, date: str) -> Result:
        files = self._select_files(date, is_test=True)
        with self._observer.progress("testing", files) as on_progress:
            totals = evaluate(self._model, self._data, self._job.pass_rows, on_progress)
        if self._store is None:
            return totals.take()
        patterns = [inputs.fill(pattern, date) for pattern in self._job.test]
        return self._store.save_test(patterns, totals)

    def _select_files(self, date: str, is_test: bool = False) -> list[Location]:
        """Makes that day's files the dataset's, and returns them."""

        def find() -> list[Location]:
            job = self._job
            return inputs.expand(job.test, date) if is_test else inputs.expand_day(job.files, date)

        files = self._ranks.all_or_error(Op.JOB_FIND_FILES, find)
        self._loader.options.source = FileSource(files)
        return files

    def _note_roles(self) -> None:
        """A price that is read as an id gives no error, so the user must get to see it."""
        known = self._schema.current
        if known is not None and known.format in formats.TABLES:
            self._observer.note(describe_roles(known))

    def _keep_format(self) -> None:
        """Fixes a text format, so that a later file that is named `.csv` is not read as CSV."""
        known = self._schema.current
        if known is not None and known.format not in formats.TABLES:
            reading = self._loader.options.reading
            reading.format = reading.format or known.format
