"""Streams a dataset's files through a model, pass by pass, and adds up the figures."""

from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Protocol

import numpy as np

from boxps import _arguments
from boxps._batch import Batch, state_of
from boxps._data.settings import Bookmark, ReadSettings
from boxps._data.variables import read_floats, read_ids
from boxps._dataset.loader import Reader, loader_of
from boxps._dataset.stream import end_any_pass, stream_passes
from boxps._engine.metric import accumulator_of
from boxps._model import defaults
from boxps._model.instance import ModelInstance
from boxps._model.skew.baseline import Baseline
from boxps._model.skew.check import KeyCheck, warn
from boxps._model.steps import OpenStepper, Variables, prediction_names
from boxps.dataset import BoxPSDataset
from boxps.errors import DataError
from boxps.trainer._loop.bad_records import BadRecords
from boxps.trainer._loop.calibration import BiasRefit
from boxps.trainer._loop.input_checks import InputChecks
from boxps.trainer._loop.queued import AnyFeed, Feed
from boxps.trainer._loop.sweep import SweepOptions, Tally, sweep
from boxps.trainer._loop.weighted import WeightedFeed
from boxps.trainer._results import Totals

# Called after each batch, with the bytes of text that the batch stands for.
OnProgress = Callable[[float], None]


class PassWatcher(Protocol):
    """Both calls come while the pass is open. After a `False`, it ends without being trained."""

    def begin_pass(self, records: int) -> bool: ...
    def end_pass(self) -> None: ...


def train_passes(
    model: ModelInstance,
    dataset: BoxPSDataset,
    totals: Totals,
    pass_totals: Totals | None,
    passes: int | Reader,
    *,
    batch_size: int | None,
    on_progress: OnProgress | None,
    start: Bookmark | None = None,
    stepping: OpenStepper | None = None,
    watcher: PassWatcher | None = None,
    is_shuffled: bool = False,
    is_repeat: bool = False,
) -> Generator[None, None, None]:
    """Yields after each pass has ended, when the model may be saved. Close it when done.

    `passes` is the number of records in each, or a cache's reader, in place of the dataset's input.
    A pass's figures are added to `totals`, and to `pass_totals`, which the caller must then `take`.
    `is_repeat` is for a later epoch, whose records say nothing of how many keys fresh ones lack.
    """
    if batch_size is not None:
        batch_size = _arguments.integer("batch_size", batch_size, 1)
    settings = _settings_of(model, dataset, passes)
    checks = None
    if not is_repeat:
        checks = InputChecks(model, loader_of(dataset), settings, checks_order=not is_shuffled)
    runner = _PassRunner(
        model,
        dataset,
        settings,
        is_training=True,
        batch_size=batch_size,
        totals=[totals] if pass_totals is None else [totals, pass_totals],
        # That metric keeps every record, so in training it is of one pass at a time.
        by_user=pass_totals,
        on_progress=on_progress,
        stepping=stepping or model.stepping,
        watcher=watcher,
        keys=None if is_repeat else model.key_baseline,
        checks=checks,
    )
    return runner.passes(passes, start)


def evaluate(
    model: ModelInstance,
    dataset: BoxPSDataset,
    passes: int | Reader,
    on_progress: OnProgress | None,
    stepping: OpenStepper | None = None,
    *,
    checks_keys: bool = True,
) -> Totals:
    """Scores all the dataset's files. Neither the model nor its table changes.

    Without `checks_keys`, unknown keys are neither counted nor warned of.
    """
    check = KeyCheck(model.key_baseline)
    totals = Totals(model.engine.ranks)
    with model.testing():
        runner = _PassRunner(
            model,
            dataset,
            _settings_of(model, dataset, passes),
            is_training=False,
            batch_size=defaults.SCORING_BATCH,
            totals=[totals],
            by_user=totals,
            on_progress=on_progress,
            stepping=stepping or model.stepping,
            keys=check if checks_keys else None,
        )
        for _ in runner.passes(passes, None):
            pass
    totals.slots = check.verdicts()
    warn(totals.slots)
    return totals


def _settings_of(model: ModelInstance, dataset: BoxPSDataset, passes: int | Reader) -> ReadSettings:
    if isinstance(passes, Reader):
        return passes.settings
    _arguments.integer("pass_rows", passes, 1)
    return prepare(model, dataset)


def prepare(model: ModelInstance, dataset: BoxPSDataset) -> ReadSettings:
    """Builds the model for the dataset's slots, unless it has been built."""
    if _arguments.instance("dataset", dataset, BoxPSDataset).box is not model.box:
        raise ValueError("the dataset must be made with BoxPSDataset(trainer.box)")
    settings = model.require_label(dataset)
    if model.needs_building(settings):
        model.build(dataset)
    return settings


@dataclass(frozen=True)
class _PassRunner:
    model: ModelInstance
    dataset: BoxPSDataset
    settings: ReadSettings
    is_training: bool
    batch_size: int | None
    # Each of these counts every pass. The first is that of all passes.
    totals: list[Totals]
    # Its metrics by user count the records too, if they have a group column.
    by_user: Totals | None
    on_progress: OnProgress | None
    stepping: OpenStepper
    watcher: PassWatcher | None = None
    # What counts the passes' unknown keys.
    keys: Baseline | KeyCheck | None = None
    checks: InputChecks | None = None

    def passes(self, passes: int | Reader, start: Bookmark | None) -> Generator[None, None, None]:
        waiting_since = perf_counter()
        with closing(stream_passes(self.dataset, passes, start)) as stream:
            for _ in stream:
                self._run_pass(waiting_since)
                yield
                waiting_since = perf_counter()
        if self.checks:
            self.checks.finish()

    def _run_pass(self, waiting_since: float) -> None:
        model = self.model
        began = perf_counter()
        keys_before = model.total_keys()
        load = self.dataset.load_report
        if self.watcher and not self.watcher.begin_pass(load.records):
            end_any_pass(self.dataset)
            return
        count_keys = self.keys and self.keys.watch(self.dataset)
        if self.checks:
            self.checks.add_pass(load.records)
        earlier = self.totals[0].sums
        bad_records = BadRecords(
            max_share=self.settings.max_bad_share if self.settings.skip_bad_lines else None,
            gives_advice=True,
            earlier_lines=earlier["records"] + earlier["skipped_lines"],
            earlier_skipped=earlier["skipped_lines"],
        )

        def on_counted(batch: Batch) -> None:
            if self.on_progress:
                self.on_progress(load.text_bytes * state_of(batch).native.step_len() / load.records)

        refit = None
        if self.is_training and model.refit is not None:
            refit = BiasRefit(model, loader_of(self.dataset), self.settings)
        if self.is_training:
            model.records_learned += load.records
        context = model.context(
            self.settings.labels, weight=self.settings.weight, is_training=self.is_training
        )
        batch_size = self.batch_size or defaults.batch_size(model.records_learned)
        options = SweepOptions(batch_size=batch_size)
        feeds = self._feeds()

        def on_step(batch: Batch, variables: Variables) -> None:
            scored = refit.as_scored(variables) if refit else variables
            _update_metrics(feeds, bad_records, batch, scored)

        tally = Tally(on_step, feeds, on_counted)
        report = sweep(self.stepping, self.dataset, context, options, bad_records, tally)
        for feed in feeds:
            if isinstance(feed, WeightedFeed):
                feed.flush()
        bad_records.end_sweep(model.engine.ranks, load.records)
        # Records that broke their steps say little of the click rate.
        if refit and 2 * (report.skipped_records + bad_records.skipped_lines) < load.records:
            refit.finish()
        if count_keys:
            count_keys()
        if self.watcher:
            self.watcher.end_pass()
        end_any_pass(self.dataset)
        figures = {
            "records": load.records - bad_records.skipped_lines,
            "new_keys": model.total_keys() - keys_before,
            "skipped_lines": load.skipped_lines + bad_records.skipped_lines,
            "skipped_batches": bad_records.skipped_batches,
            "skipped_records": report.skipped_records,
            "parse_seconds": load.parse_seconds,
            "feed_seconds": load.feed_seconds,
            "wait_seconds": began - waiting_since,
            "compute_seconds": perf_counter() - began,
        }
        for totals in self.totals:
            totals.add(figures, load.skipped_examples + bad_records.examples)

    def _feeds(self) -> tuple[AnyFeed, ...]:
        labels, group = self.settings.labels, self.settings.group
        feeds: list[AnyFeed] = []
        weight, rate = self.settings.weight, self.model.negative_rate
        for number, (label, pred) in enumerate(zip(labels, prediction_names(labels), strict=True)):
            renamed = {"label": label, "pred": pred, "user": group or ""}
            groups = [[totals.by_label(labels)[number].metric for totals in self.totals]]
            if group and self.by_user:
                groups.append([self.by_user.by_label(labels)[number].by_user])
            feeds += [Feed(list(map(accumulator_of, metrics)), renamed) for metrics in groups]
            if weight or rate:
                weighted = [one.by_label(labels)[number].weighted_metric() for one in self.totals]
                feeds.append(WeightedFeed(weighted, pred, label, weight, rate))
        return tuple(feeds)


def _update_metrics(
    feeds: tuple[AnyFeed, ...], bad_records: BadRecords, batch: Batch, variables: Variables
) -> None:
    # Each variable is read once, however many metrics count it.
    names = {name: field for feed in feeds for field, name in feed.variables().items()}
    values = {
        name: (batch if field in ("user", "weight") else variables)[name]
        for name, field in names.items()
    }
    try:
        samples = [feed.sample(values) for feed in feeds]
    except DataError:
        values = _without_unscored(batch, values, names, bad_records)
        samples = [feed.sample(values) for feed in feeds]
    for feed, sample in zip(feeds, samples, strict=True):
        feed.add_sample(sample)


def _without_unscored(
    batch: Batch, values: dict[str, Any], fields: Mapping[str, str], bad_records: BadRecords
) -> dict[str, Any]:
    """The variables of only those records whose predictions are numbers."""
    predictions = [read_floats(values, name) for name in values if fields[name] == "pred"]
    is_unscored = np.logical_or.reduce(np.isnan(predictions))
    bad_records.note_unscored(batch, is_unscored)
    return {
        name: (read_ids if fields[name] == "user" else read_floats)(values, name)[~is_unscored]
        for name in values
    }
