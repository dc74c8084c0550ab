"""Runs a job day by day and pass by pass."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial

from boxps import _arguments, _saving
from boxps._data import formats
from boxps._data.checks.roles import describe_roles
from boxps._data.digest import digest_of_json
from boxps._data.fs.paths import AnyPath, Location, locate
from boxps._data.settings import Bookmark
from boxps._data.sources.files import FileSource
from boxps._dataset.loader import loader_of
from boxps._distributed.operations import Op
from boxps._model import sampling
from boxps._model.best import BestModel
from boxps._saving import Commit
from boxps.dataset import BoxPSDataset
from boxps.errors import DataError
from boxps.trainer._fit import Trainer, instance_of
from boxps.trainer._gate.gate import Gate
from boxps.trainer._history.store import RunState, Store
from boxps.trainer._history.tensorboard import Board
from boxps.trainer._job import container, initial, inputs, origin, resuming, setup
from boxps.trainer._job.observer import Observer
from boxps.trainer._job.options import Days, Job, epoch_plan
from boxps.trainer._job.position import DayFiles
from boxps.trainer._job.stamps import digests_of
from boxps.trainer._loop.epochs import CachedInput, EndOfPass, Epochs, EpochState
from boxps.trainer._loop.passes import OnProgress, evaluate, train_passes
from boxps.trainer._results import Result, Totals
from boxps.trainer._tune import space, tuning


@dataclass(frozen=True, kw_only=True)
class JobResult:
    """The outcome of a run.

    Attributes:
        train: The figures of the entire run. Its times are those of this call alone.
        test: `None` if the job has no test files.
        resumed_passes: Those of the `passes` that an earlier call had trained.
        changes: A line for each way in which this call has changed the model of `init`.
        job: The job as it was run. After `tune`, it has the chosen settings instead.
    """

    trainer: Trainer
    train: Result
    test: Result | None
    passes: int
    resumed_passes: int
    changes: list[str] = field(default_factory=list)
    job: Job | None = None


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
        tuned = tuning.choose(job, observer) if job.tune else {}
        self._job = job = space.with_choice(job, tuned) if job.tune else job
        self._observer = observer
        self._dates = Days(job.days)
        self._plan = epoch_plan(job)
        self.trainer = setup.trainer_of(job, observer)
        self._model = instance_of(self.trainer)
        self._ranks = self._model.engine.ranks
        self._schema = self._model.engine.schema
        self._data = setup.dataset_of(job, self._model)
        self._loader = loader_of(self._data)
        reading = self._loader.options.reading
        settings = resuming.fixed_settings(job, self._model, reading)
        init = None if job.init is None else locate(job.init).absolute()
        self._gate: Gate = Gate(job, self._model, lambda: self._state.position, observer.note)
        self._state = RunState(settings, init, Totals(self._ranks), self._gate, dict(tuned))
        self._state.position.holds_deltas = self._plan.stops_early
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
            train=state.epochs.add_to(replace(state.totals.take(), warnings=self._gate.messages)),
            test=tested,
            passes=state.position.passes,
            resumed_passes=resumed,
            changes=self._changes,
            job=job,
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
        for remark in self._state.position.idle_options(self._dates, self._job.skip):
            self._observer.note(remark)

    def _check_can_resume(self) -> None:
        """A rollback cannot be undone, so a command that would fail must not commit one."""
        position = deepcopy(self._state.position)
        if self._store is not None:
            self._store.check_best_is_kept()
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
        self._state.epochs = EpochState()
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
        if self._plan.needs_cache:
            self._train_cached(date, day)
        else:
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
            self._job.pass_rows,
            batch_size=self._job.batch_size,
            on_progress=on_progress,
            start=position.bookmark if self._store else None,
            watcher=self._gate,
        )
        with closing(passes):
            if self._store is not None:
                self._model.export_graph()
            for _ in passes:
                end = self._loader.bookmark()
                self._end_pass(date, day, pass_totals, end, end.files, EndOfPass())

    def _train_cached(self, date: str, day: DayFiles) -> None:
        """Files that have been added since an earlier call get epochs of their own."""
        state = self._state
        valid: list[Location] = []
        valid_digest = ""
        if self._plan.has_valid_data:
            valid = inputs.find_valid(self._job, date, self._ranks)
            # A pipe has no digest, and only a job that saves needs one.
            if self._store is not None:
                valid_digest = digest_of_json(digests_of(valid, self._ranks))
        if state.epochs.valid_digest != valid_digest:
            if state.epochs.is_open:
                raise DataError(
                    "the files of --valid have changed in the middle of the epochs, whose scores "
                    "could then not be compared; put them back, or name a new --out"
                )
            state.epochs.scores = {}
        if state.epochs.is_open:
            self._train_epochs(date, day, len(state.position.files), valid)
        if (first := len(state.position.files)) < len(day.files):
            state.epochs = EpochState(True, self._model.records_learned, first, valid_digest)
            self._train_epochs(date, day, len(day.files), valid)

    def _train_epochs(
        self, date: str, day: DayFiles, file_count: int, valid: list[Location]
    ) -> None:
        job, plan, store, state = self._job, self._plan, self._store, self._state.epochs
        files = day.files[state.first_file : file_count]
        data = self._read_into_cache(files, valid, is_whole_day=files == day.files)
        end = Bookmark(file_count)
        if store is not None:
            # From here on a resume checks them all, since every pass may have some of each.
            self._state.position.advance(end, day, self._ranks)
            self._model.export_graph()
        pass_totals = Totals(self._ranks)
        passes = Epochs(self._model, self._data, data, plan, state, job.batch_size).passes(
            self._state.totals,
            pass_totals,
            lambda epoch: self._observer.progress(f"epoch {epoch}", files),
            self._gate,
        )
        with closing(BestModel(self._model)) as best, closing(passes):
            for ended in passes:
                files_read = len(day.files) if ended.ends_epoch else 0
                self._end_pass(date, day, pass_totals, end, files_read, ended)
                if store is None and state.needs_keeping:
                    best.keep()
            if not state.is_at_best:
                # The last pass is reported first.
                self._model.engine.saving.wait()
                self._observer.note(f"going back to epoch {state.best}, which was the best")
                (store or best).go_back()
        if state.is_open:
            state.is_open = False
            # The end of a day has a checkpoint of its own.
            if store is not None and not date and state.finished:
                self._gate.check_model()
                store.save_skip()

    def _read_into_cache(
        self, files: list[Location], valid_files: list[Location], is_whole_day: bool
    ) -> CachedInput:
        def valid() -> BoxPSDataset:
            dataset = setup.dataset_of(self._job, self._model)
            loader_of(dataset).options.source = FileSource(valid_files)
            return dataset

        # The present source may have a pipe open, at which `--init` has looked.
        if not is_whole_day:
            self._loader.options.source = FileSource(files)
        with self._observer.progress("reading", files) as on_progress:
            return CachedInput.read(
                self._model, self._data, self._plan, self._job.pass_rows, valid, on_progress
            )

    def _end_pass(
        self,
        date: str,
        day: DayFiles,
        pass_totals: Totals,
        end: Bookmark,
        files_read: int,
        ended: EndOfPass,
    ) -> None:
        position = self._state.position
        position.passes += 1
        if self._gate.is_skipping:
            self._skip_pass(day, end)
            return
        position.day_passes += 1
        self._board.note_sizes(position.passes)
        bins = pass_totals.calibrations() if self._store else []
        result = ended.add_to(pass_totals.take())
        if ended.epoch == 1:
            result = self._gate.judge_pass(date, result, pass_totals, files_read)
        else:
            self._gate.judge_repeated_pass(date)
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
            first = self._loader.first_records
            self._observer.note(describe_roles(known, first.kinds if first else {}))

    def _keep_format(self) -> None:
        """Fixes a text format, so that a later file that is named `.csv` is not read as CSV."""
        known = self._schema.current
        if known is not None and known.format not in formats.TABLES:
            reading = self._loader.options.reading
            reading.format = reading.format or known.format
