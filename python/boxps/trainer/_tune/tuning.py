"""Runs the search on a job's first input, or finds what an earlier call has chosen."""

import math
import warnings
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import replace

from boxps import _saving
from boxps._data.fs.paths import Location
from boxps._data.sources.files import FileSource
from boxps._dataset.loader import loader_of
from boxps._distributed.launch import find_ranks
from boxps._distributed.operations import Op
from boxps._engine.job_folders import run_notes, undamaged
from boxps._model.torch_spec import TorchSpec
from boxps.dataset import BoxPSDataset
from boxps.errors import CheckpointError, DataError, DataWarning, RankError
from boxps.trainer._fit import instance_of
from boxps.trainer._job import container, inputs, setup
from boxps.trainer._job.observer import Observer
from boxps.trainer._job.options import Days, Job
from boxps.trainer._loop.epochs import (
    CachedInput,
    EndOfPass,
    EpochPlan,
    Epochs,
    EpochState,
    merit_of,
)
from boxps.trainer._results import Totals
from boxps.trainer._tune import space
from boxps.trainer._tune.search import Search, Trial
from boxps.trainer._tune.space import Choice

_HELD_OUT = 0.2
_MAX_EPOCHS = 30
# Of a larger input, the candidates see only a sample.
_MAX_TRAINING_RECORDS = 1 << 21
_MAX_VALID_RECORDS = 1 << 18
# The search gets the epochs that add up to so many records, within these bounds.
_NETWORK_RECORDS = 8_000_000
_BUILT_IN_RECORDS = 50_000_000
_BUDGET_EPOCHS = (32, 200)
# A choice must beat the defaults by this times (1 - AUC) / sqrt(clicks), about half the AUC's
# standard error. The best of many equal candidates seems better by that much.
_NOISE = 0.6


def choose(job: Job, observer: Observer) -> Choice:
    """All ranks call it, and get the same."""
    if (earlier := _chosen_before(job)) is not None:
        observer.note(f"tune: keeping what the run began with: {space.describe(earlier)}")
        return earlier
    tuner = _Tuner(job, observer)
    with closing(tuner), container.within_limits(job), warnings.catch_warnings():
        # The run itself gives them, once.
        warnings.simplefilter("ignore", DataWarning)
        return tuner.choose()


def _chosen_before(job: Job) -> Choice | None:
    def read() -> Choice | None:
        with suppress(FileNotFoundError):
            folder = _saving.for_reading(job.out or "")
            for commit in undamaged(folder, reversed(folder.numbers())):
                if not (tuned := run_notes(commit).get("tuned")):
                    raise CheckpointError(
                        f"{commit.path}: this run began without --tune, and keeps its settings; "
                        "name a new --out"
                    )
                return dict(tuned)
        return None

    if job.out is None:
        return None
    return find_ranks(None).run_on_root(Op.JOB_FIND_CHECKPOINT, read)


class _Tuner:
    def __init__(self, job: Job, observer: Observer) -> None:
        self._job = job
        self._observer = observer
        # It reads the input, and is never trained.
        self._reader = instance_of(setup.trainer_of(job, observer))
        self._files: list[Location] = []
        self._trials = 0
        self._valid_clicks = 0

    def close(self) -> None:
        self._reader.box.finalize()

    def choose(self) -> Choice:
        job, note = self._job, self._observer.note
        self._data = data = self._read()
        if data.valid is None or not data.training.records:
            return {"epochs": 1}
        is_network = isinstance(self._reader.spec, TorchSpec)
        epochs = (_NETWORK_RECORDS if is_network else _BUILT_IN_RECORDS) // data.training.records
        self._budget = min(max(epochs, _BUDGET_EPOCHS[0]), _BUDGET_EPOCHS[1])
        note(
            f"tune: {data.training.records:,} records to train on, {data.valid.records:,} to "
            f"validate on, and about {self._budget} epochs for the search"
        )
        with closing(self._train({}, shuffle=job.shuffle)) as merits:
            usual = next(merits)
        if not self._valid_clicks:
            raise DataError("--tune needs validation records with a click, and others without")
        note(f"tune: one sweep with the defaults: valid AUC {usual:.4f}")
        max_epochs = job.epochs or _MAX_EPOCHS
        shuffle = job.shuffle or max_epochs > 1
        best = Search(
            space.settings_of(job, self._reader),
            lambda choice: self._train(choice, shuffle=shuffle),
            max_epochs,
            self._budget,
            self._report,
        ).run()
        if best.merit <= usual + _NOISE * (1 - usual) / math.sqrt(self._valid_clicks):
            note("tune: keeping one sweep with the defaults, since nothing is clearly better")
            return {"epochs": 1}
        note(
            f"tune: chose {best.best_epoch} epoch(s) with {space.describe(best.choice)}: valid AUC "
            f"{best.merit:.4f}"
        )
        return {**best.choice, "epochs": best.best_epoch, "shuffle": shuffle}

    def _read(self) -> CachedInput:
        job, model = self._job, self._reader
        ranks = model.engine.ranks
        date = next((day for day in Days(job.days) if day not in job.skip), None)
        if date is None:
            raise ValueError("--tune has no day to tune on, since --skip names them all")
        if job.done_marker is not None:
            inputs.wait_for(
                inputs.fill(job.done_marker, date), job.wait, ranks, self._observer.note
            )

        def dataset(files: list[Location]) -> BoxPSDataset:
            for file in files:
                if (info := file.info()) is not None and info.stamp is None:
                    raise ValueError(f"--tune reads its input twice, and {file} is a pipe")
            data = setup.dataset_of(job, model)
            loader_of(data).options.source = FileSource(files)
            return data

        self._files = ranks.all_or_error(
            Op.JOB_FIND_FILES, lambda: inputs.expand_day(job.files, date)
        )
        training = dataset(self._files)
        with self._observer.progress("reading", self._files) as on_progress:
            data = CachedInput.read(
                model,
                training,
                EpochPlan.of(1, False, job.valid or _HELD_OUT),
                job.pass_rows,
                lambda: dataset(inputs.find_valid(job, date, ranks)),
                on_progress,
            )
        return CachedInput(
            data.training._replace(max_records=_MAX_TRAINING_RECORDS),
            data.valid and data.valid._replace(max_records=_MAX_VALID_RECORDS),
        )

    def _train(self, choice: Choice, *, shuffle: bool) -> Generator[float, None, None]:
        """A candidate that fails, though the defaults did not, just ends."""
        try:
            for end in self._epochs(choice, shuffle):
                assert end.valid is not None
                self._valid_clicks = end.valid_clicks
                yield merit_of(end.valid)
        except RankError:
            raise
        except (ValueError, RuntimeError) as error:
            # A user's network may be written for one width, and a high rate may diverge.
            is_expected = isinstance(error, DataError) or self._reader.spec.is_own
            if not (choice and is_expected):
                raise
            self._observer.note(f"tune: {space.describe(choice)} failed: {error}")

    def _epochs(self, choice: Choice, shuffle: bool) -> Generator[EndOfPass, None, None]:
        job = space.with_choice(replace(self._job, skip=()), choice)
        model = instance_of(setup.trainer_of(job, self._observer))
        try:
            model.build_for(self._data.training.cache.settings)
            plan = EpochPlan(job.epochs or _MAX_EPOCHS, shuffle)
            epochs = Epochs(
                model, model.dataset(), self._data, plan, EpochState(True), job.batch_size
            )
            title = f"candidate {self._trials + 1}" if self._valid_clicks else "defaults"
            passes = epochs.passes(
                Totals(model.engine.ranks),
                None,
                lambda epoch: self._observer.progress(f"{title}, epoch {epoch}", self._files),
            )
            with closing(passes):
                yield from (end for end in passes if end.ends_epoch)
        finally:
            model.box.finalize()

    def _report(self, trial: Trial, is_best: bool) -> None:
        self._trials += 1
        if trial.merits:
            outcome = (
                "dropped" if trial.is_dropped else "the best so far" if is_best else "no better"
            )
            self._observer.note(
                f"tune {self._trials}: {space.describe(trial.choice)}: valid AUC {trial.merit:.4f} "
                f"at epoch {trial.best_epoch} of {len(trial.merits)}, {outcome}"
            )
