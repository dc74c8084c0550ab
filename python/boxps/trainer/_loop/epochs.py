"""Trains on cached records for several epochs, validates each, and stops once they get worse."""

import math
import warnings
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, TypeGuard

import numpy as np

from boxps import _arguments
from boxps._dataset.cache import Cache, Cached
from boxps._dataset.loader import Reader, loader_of
from boxps._model.instance import ModelInstance
from boxps._model.steps import OpenStepper
from boxps.dataset import BoxPSDataset
from boxps.errors import DataError, DataWarning
from boxps.trainer._loop.passes import OnProgress, PassWatcher, evaluate, prepare, train_passes
from boxps.trainer._results import Result, Totals, restored_scores, stored_scores

_MAX_EPOCHS = 10_000
# Training stops after this many epochs in a row that are no better than the best,
_PATIENCE = 3
# which an epoch is only by this much. On a plateau of AUC, the log loss is getting worse.
_LEAST_GAIN = 5e-5
_FEW_CLICKS = 30


def is_share(valid: object) -> TypeGuard[float]:
    return isinstance(valid, int | float | np.floating)


@dataclass(frozen=True)
class EpochPlan:
    """What a user has asked for."""

    epochs: int = 1
    shuffle: bool = False
    # Either a share of the input is held out, or there is other data to validate on.
    held_out: float = 0
    has_valid_data: bool = False

    @classmethod
    def of(cls, epochs: int, shuffle: bool, valid: object) -> Self:
        if is_share(valid) and not 0 < valid < 1:
            raise ValueError(
                f"valid must be records, or a share above 0 and below 1 such as 0.1, not {valid}"
            )
        return cls(
            _arguments.integer("epochs", epochs, 1, _MAX_EPOCHS),
            _arguments.flag("shuffle", shuffle),
            float(valid) if is_share(valid) else 0,
            not (is_share(valid) or valid is None),
        )

    @property
    def needs_cache(self) -> bool:
        return self != EpochPlan()

    @property
    def stops_early(self) -> bool:
        return self.epochs > 1 and bool(self.held_out or self.has_valid_data)


@dataclass
class EpochState:
    """How far the epochs over one input have come. The fields are stored in a job's checkpoints.

    Attributes:
        is_open: Whether there is more to train, or a better model to go back to.
        start: The records that the model had learned before, from which the shuffles follow.
        first_file: Of the day's files. Those before it belong to an earlier call.
        valid_digest: Of a job's validation files.
        finished: The epochs that have ended, and `passes` those of the next.
        best: The epoch whose model is kept, with its `merit`, its `scores` and a job's `commit`.
    """

    is_open: bool = False
    start: int = 0
    first_file: int = 0
    valid_digest: str = ""
    finished: int = 0
    passes: int = 0
    best: int = 0
    merit: float | None = None
    scores: dict[str, Any] = field(default_factory=dict)
    commit: int | None = None

    @property
    def is_at_best(self) -> bool:
        return self.finished == self.best and not self.passes

    @property
    def needs_keeping(self) -> bool:
        """Whether later epochs may have to go back to the model as it is now."""
        return self.is_open and self.is_at_best and self.merit is not None

    def is_over(self, plan: EpochPlan) -> bool:
        return self.finished >= min(plan.epochs, self.best + _PATIENCE)

    def end_epoch(self, plan: EpochPlan, valid: Result | None) -> None:
        self.finished += 1
        self.passes = 0
        merit = None if valid is None else merit_of(valid)
        if merit is None or self.merit is None or is_better(merit, self.merit):
            self.best, self.merit = self.finished, merit
            self.scores = {} if valid is None else stored_scores(valid)
        self.is_open = not (self.is_over(plan) and self.is_at_best)

    def add_to(self, result: Result) -> Result:
        """The result of all epochs, with the one that is kept."""
        valid = restored_scores(self.scores) if self.scores else None
        return replace(result, epoch=max(self.best, 1), valid=valid)


def is_better(merit: float, best: float) -> bool:
    return merit > best + _LEAST_GAIN


def merit_of(valid: Result) -> float:
    """The mean AUC of the labels, weighted if it can be. Without any, the negative log loss."""
    results = list(valid.labels.values()) or [valid]
    aucs = [it.auc if math.isnan(it.weighted_auc) else it.weighted_auc for it in results]
    if known := [auc for auc in aucs if not math.isnan(auc)]:
        return sum(known) / len(known)
    return float(np.nan_to_num(-sum(it.log_loss for it in results), nan=-1e9))


class CachedInput(NamedTuple):
    training: Cached
    valid: Cached | None

    @classmethod
    def read(
        cls,
        model: ModelInstance,
        dataset: BoxPSDataset,
        plan: EpochPlan,
        pass_rows: int,
        valid: Callable[[], BoxPSDataset],
        on_progress: OnProgress | None = None,
    ) -> Self:
        """Parses all the input. `valid` is called once the model knows its columns."""
        pass_rows = _arguments.integer("pass_rows", pass_rows, 1)
        loader = loader_of(dataset)
        prepare(model, dataset)
        reader = loader.open_reader()
        # It is taken back, so that the first pass still finds its columns new, and checks them.
        proposal = model.engine.schema.propose(reader.settings)
        try:
            # First, since it is the smaller, and a fault in it should not wait for the training.
            held = _read_valid(model, valid, pass_rows) if plan.has_valid_data else None
        finally:
            if proposal is not None:
                model.engine.schema.withdraw(proposal)
        training = Cached(Cache(loader, reader, pass_rows, plan.held_out, on_progress))
        if plan.held_out:
            held = training._replace(is_held_out=True)
            if bool(training.records) != bool(held.records):
                raise DataError(
                    f"--valid {plan.held_out:g} leaves {training.records:,} record(s) to train on, "
                    f"and {held.records:,} to validate on"
                )
        return cls(training, held)


def _read_valid(
    model: ModelInstance, dataset: Callable[[], BoxPSDataset], pass_rows: int
) -> Cached:
    with model.testing():
        prepare(model, valid := dataset())
        loader = loader_of(valid)
        cached = Cached(Cache(loader, loader.open_reader(), pass_rows))
    if not cached.records:
        raise DataError("there are no records to validate on")
    return cached


class EndOfPass(NamedTuple):
    epoch: int = 1
    ends_epoch: bool = False
    valid: Result | None = None
    # Or the records without a click, if those are fewer.
    valid_clicks: int = 0

    def add_to(self, result: Result) -> Result:
        return replace(result, epoch=self.epoch, valid=self.valid)


@dataclass(frozen=True)
class Epochs:
    """All ranks make its calls."""

    model: ModelInstance
    dataset: BoxPSDataset
    data: CachedInput
    plan: EpochPlan
    state: EpochState
    batch_size: int | None
    stepping: OpenStepper | None = None

    def passes(
        self,
        totals: Totals,
        pass_totals: Totals | None,
        progress: Callable[[int], AbstractContextManager[OnProgress | None]],
        watcher: PassWatcher | None = None,
    ) -> Generator[EndOfPass, None, None]:
        """As `train_passes`. An epoch's last pass is validated before it is yielded.

        Later epochs score records that the model has learned. So `totals` gets only their times,
        and `watcher` does not see them. `progress` is called with each epoch's number.
        """
        state = self.state
        while not (state.is_over(self.plan) or self.data.training.cache.native.is_empty()):
            epoch = state.finished + 1
            reader, count = self._open_epoch()
            own_totals = totals if epoch == 1 else Totals(totals.ranks)
            with progress(epoch) as on_progress:
                passes = train_passes(
                    self.model,
                    self.dataset,
                    own_totals,
                    pass_totals,
                    reader,
                    batch_size=self.batch_size,
                    on_progress=on_progress,
                    stepping=self.stepping,
                    watcher=watcher if epoch == 1 else None,
                    is_shuffled=self.plan.shuffle,
                    is_repeat=epoch > 1,
                )
                with closing(passes):
                    for number, _ in enumerate(passes, 1):
                        if number < count:
                            state.passes += 1
                            yield EndOfPass(epoch)
            if epoch > 1:
                totals.add_times(own_totals)
            ended = self._validate(epoch)
            if epoch == 1 and ended.valid and self.plan.stops_early:
                _warn_if_few(ended.valid_clicks)
            state.end_epoch(self.plan, ended.valid)
            yield ended

    def _open_epoch(self) -> tuple[Reader, int]:
        state = self.state
        seed = _seed_of([self.model.box.config.seed, state.start, state.finished])
        return self.data.training.epoch(
            seed if self.plan.shuffle else None, is_repeat=state.finished > 0, skipped=state.passes
        )

    def _validate(self, epoch: int) -> EndOfPass:
        if self.data.valid is None:
            return EndOfPass(epoch, True)
        reader, _ = self.data.valid.epoch()
        # The keys are the same after every epoch.
        totals = evaluate(
            self.model, self.dataset, reader, None, self.stepping, checks_keys=epoch == 1
        )
        result = totals.take()
        clicks = round(np.nan_to_num(totals.taken["actual_ctr"]) * totals.taken["size"])
        return EndOfPass(epoch, True, result, min(clicks, round(totals.taken["size"]) - clicks))


def _warn_if_few(clicks: int) -> None:
    if clicks < _FEW_CLICKS:
        warnings.warn(
            f"the validation data has only {clicks} record(s) of its rarer label, so the epoch "
            "that is kept is a matter of chance; give --valid more records",
            DataWarning,
            stacklevel=1,
        )


def _seed_of(numbers: Sequence[int]) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1, np.uint64)[0])
