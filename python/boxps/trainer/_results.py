"""The figures of a pass, and their running totals."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxps import _arguments
from boxps._distributed.ranks import Ranks
from boxps._engine.metric import DEFAULT_BUCKETS, accumulator_of
from boxps._model.skew.verdict import SlotVerdict, result_fields
from boxps._saving import Tensors
from boxps.metrics import Metric
from boxps.trainer import _weighted
from boxps.trainer._weighted import CALIBRATION_BINS, WeightedMetric

EXAMPLES = 5
SCORES = ("auc", "log_loss", "copc", "bucket_error", "uauc", "wuauc")
SKIPPED = ("skipped_lines", "skipped_batches", "skipped_records")
_COUNTS = ("records", "new_keys", *SKIPPED)
TIMES = ("parse_seconds", "feed_seconds", "wait_seconds", "compute_seconds")
_WEIGHTED_SCORES = ("weighted_auc", "weighted_log_loss", "weighted_copc")
_HISTOGRAM = ("totals.gaps", "totals.misses", "totals.clicks")
_WEIGHTED = "totals.weighted"
# A quarter wide in log odds, and so about as fine at a click rate of 0.1% as at one of 10%.
_BIN_NUMBERS = np.arange(-CALIBRATION_BINS, CALIBRATION_BINS + 1)
_BIN_EDGES = 1 / (1 + np.exp(-_BIN_NUMBERS / 4))


class CalibrationBin(NamedTuple):
    """The records whose predictions lie in one range. It is stored as a list."""

    number: int
    records: int
    clicks: int
    predicted_clicks: float


class Calibration(NamedTuple):
    """That of one label. `weighted` is empty unless the records have weights."""

    plain: list[CalibrationBin]
    weighted: list[list[float]]


class StoredTotals(NamedTuple):
    notes: dict[str, Any]
    tensors: Tensors


class _Histogram(NamedTuple):
    # The bits of the metric's floating-point sums.
    sums: NDArray[np.uint64]
    # The buckets in use, and the records of each label in them.
    buckets: NDArray[np.uint64]
    misses: NDArray[np.uint64]
    clicks: NDArray[np.uint64]


@dataclass(frozen=True, kw_only=True)
class Result:
    """The figures of one pass, or of several together. Each batch is scored before it is learned.

    A figure that is undefined, such as the AUC of records with only one label, is NaN.

    Attributes:
        auc: From a histogram of a million equal steps.
        copc: Clicks over predicted clicks; 1 if the model is calibrated overall.
        bucket_error: The mean relative gap between the two, over narrow windows of predictions.
        uauc: With a group column, the mean AUC of the users who have both labels. `wuauc` weights
            each by its records. Training has them for each pass, and not for all passes.
        skipped_lines: Bad lines, and records that would have broken a step. They are not among the
            `records`.
        skipped_batches: Those with a bad gradient, after `skip_bad_gradients`. Their
            `skipped_records` are among the `records`, but were neither scored nor learned.
        skipped_examples: The messages of the first few skipped lines and batches.
        parse_seconds: With `feed_seconds`, spent in the background.
        wait_seconds: How long the loop stood waiting for those two.
        weighted_auc: With `weighted_log_loss` and `weighted_copc`, the figures of the real traffic,
            if there is a weight column or a `negative_rate`. The others count each record once.
        labels: With several labels, the figures of each by name. The others are the first label's.
        warnings: What a job's gate has found in the pass. Of a whole run, the latest 20.
            Of a test, the slots that have far more unknown keys than in training, or are empty.
        unknown_keys: Of a test, each slot's share of keys that the model has no row for.
        expected_unknown_keys: The shares that training has measured on its own fresh records.
        epoch: That of a pass, from 1. Of a whole run, the one whose model was kept; its other
            figures are the first epoch's, since later ones score records that have been learned.
        valid: The validation after that epoch. Of an epoch's passes, only the last has it.
    """

    auc: float
    log_loss: float
    copc: float
    bucket_error: float
    uauc: float
    wuauc: float
    records: int
    new_keys: int
    skipped_lines: int
    skipped_examples: list[str]
    parse_seconds: float
    feed_seconds: float
    wait_seconds: float
    compute_seconds: float
    skipped_batches: int = 0
    skipped_records: int = 0
    weighted_auc: float = math.nan
    weighted_log_loss: float = math.nan
    weighted_copc: float = math.nan
    labels: dict[str, "Result"] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    unknown_keys: dict[str, float] = field(default_factory=dict)
    expected_unknown_keys: dict[str, float] = field(default_factory=dict)
    epoch: int = 1
    valid: "Result | None" = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The first release's pickles have none of these.
        later: dict[str, Any] = {
            "labels": {},
            "warnings": [],
            "unknown_keys": {},
            "expected_unknown_keys": {},
        }
        vars(self).update(later | state)


def weighted_scores(result: Result) -> dict[str, Any]:
    """By their names without `weighted_`."""
    return {name.removeprefix("weighted_"): getattr(result, name) for name in _WEIGHTED_SCORES}


def stored_scores(result: Result) -> dict[str, Any]:
    """As JSON can hold them, and without the times, which differ among ranks."""
    scores = {name: getattr(result, name) for name in (*SCORES, *_WEIGHTED_SCORES, *_COUNTS)}
    labels = {label: stored_scores(own) for label, own in result.labels.items()}
    known = {name: value for name, value in scores.items() if math.isfinite(value)}
    return known | ({"labels": labels} if labels else {})


def restored_scores(stored: dict[str, Any]) -> Result:
    fields: dict[str, Any] = dict.fromkeys(SCORES, math.nan) | dict.fromkeys(TIMES, 0.0) | stored
    fields["labels"] = {name: restored_scores(it) for name, it in stored.get("labels", {}).items()}
    return Result(**_arguments.known_fields(Result, fields), skipped_examples=[])


@dataclass
class Totals:
    """Its sums are those of all ranks, and its metrics this rank's part."""

    ranks: Ranks
    metric: Metric = field(default_factory=Metric)
    by_user: Metric = field(default_factory=lambda: Metric("WuAucCalculator", uid_varname="user"))
    # Only if the records have weights.
    weighted: WeightedMetric | None = None
    sums: Counter[str] = field(default_factory=Counter)
    examples: list[str] = field(default_factory=list)
    # With several labels, their names, and the metrics of all but the first.
    labels: list[str] = field(default_factory=list)
    others: list["Totals"] = field(default_factory=list)
    # All figures of `metric` at the latest `take`.
    taken: dict[str, float] = field(default_factory=dict)
    # Only of a test.
    slots: dict[str, SlotVerdict] = field(default_factory=dict)

    def by_label(self, labels: list[str]) -> list["Totals"]:
        """What has the metrics of each of these labels."""
        if labels[1:] and not self.labels:
            self.labels = labels
            self.others = [Totals(self.ranks) for _ in labels[1:]]
        return [self, *self.others]

    def weighted_metric(self) -> WeightedMetric:
        self.weighted = self.weighted or WeightedMetric()
        return self.weighted

    def add(self, figures: dict[str, Any], examples: list[str]) -> None:
        self.sums.update(figures)
        self.examples = [*self.examples, *examples][:EXAMPLES]

    def add_times(self, other: "Totals") -> None:
        self.sums.update({name: other.sums[name] for name in TIMES})

    def take(self) -> Result:
        """The figures so far. It then starts anew."""
        figures: dict[str, Any] = {name: self.sums[name] for name in _COUNTS + TIMES}
        figures |= result_fields(self.slots)
        result = Result(**figures, **self._take_scores(), skipped_examples=self.examples)
        if self.labels:
            others = [replace(result, **other._take_scores()) for other in self.others]  # noqa: SLF001
            result = replace(result, labels=dict(zip(self.labels, [result, *others], strict=True)))
        self.sums = Counter()
        self.examples = []
        return result

    def _take_scores(self) -> dict[str, Any]:
        summary = accumulator_of(self.by_user).take_figures(self.ranks)
        self.taken = accumulator_of(self.metric).take_figures(self.ranks)
        summary |= self.taken
        scores = {name: summary[name] for name in SCORES}
        if self.weighted is not None:
            weighted = _weighted.scores_of(self.weighted.sums_of_all(self.ranks))
            scores |= {f"weighted_{name}": value for name, value in weighted._asdict().items()}
            self.weighted = None
        return scores

    def calibrations(self) -> list[Calibration]:
        """One for each label."""
        return [
            Calibration(totals.calibration(), totals.weighted_calibration())
            for totals in (self, *self.others)
        ]

    def weighted_calibration(self) -> list[list[float]]:
        if self.weighted is None:
            return []
        return _weighted.calibration_of(self.weighted.sums_of_all(self.ranks))

    def calibration(self) -> list[CalibrationBin]:
        """Of the records so far. Only the first rank gets any."""
        _, buckets, misses, clicks = self._histogram()
        records = misses + clicks
        predictions = (buckets + 0.5) / DEFAULT_BUCKETS
        ends = np.searchsorted(predictions, _BIN_EDGES)
        is_used = ends[:-1] < ends[1:]
        columns = (records, clicks, records * predictions)
        sums = [np.add.reduceat(column, ends[:-1][is_used]) for column in columns]
        return [
            CalibrationBin(int(number), int(count), int(clicked), float(f"{predicted:.7g}"))
            for number, count, clicked, predicted in zip(
                _BIN_NUMBERS[:-1][is_used], *sums, strict=True
            )
        ]

    def _histogram(self) -> _Histogram:
        accumulator = accumulator_of(self.metric)
        accumulator.reduce_to_root(self.ranks)
        state = accumulator.native.state()
        return _Histogram(state[:4], *state[4:].reshape(-1, 3).T)

    def stored(self) -> StoredTotals:
        """Every checkpoint has the histogram anew, so each column takes its smallest type."""
        sums, buckets, misses, clicks = self._histogram()
        columns = (np.diff(buckets, prepend=np.uint64(0)), misses, clicks)
        tensors = {
            name: column.astype(np.min_scalar_type(column.max(initial=0)))
            for name, column in zip(_HISTOGRAM, columns, strict=True)
        }
        notes = {name: self.sums[name] for name in _COUNTS} | {"examples": self.examples}
        tensors["totals.sums"] = sums
        if self.weighted is not None:
            tensors[_WEIGHTED] = _weighted.compact(self.weighted.sums_of_all(self.ranks))
        for number, other in enumerate(self.others, 1):
            tensors |= {f"{name}.{number}": it for name, it in other.stored().tensors.items()}
        return StoredTotals(notes | ({"labels": self.labels} if self.labels else {}), tensors)

    def restore(self, notes: dict[str, Any], tensors: Tensors) -> None:
        self.add({name: notes.get(name, 0) for name in _COUNTS}, notes["examples"])
        gaps, *counts = (tensors[name].astype(np.uint64) for name in _HISTOGRAM)
        histogram = np.stack([gaps.cumsum(), *counts], 1).reshape(-1)
        if _WEIGHTED in tensors:
            # Every rank needs one, since all take part in its sums.
            weighted = self.weighted_metric()
            if self.ranks.is_root:
                weighted.restore(tensors[_WEIGHTED])
        if self.ranks.is_root:
            state = np.concatenate([tensors["totals.sums"], histogram])
            accumulator_of(self.metric).native.merge(state)
        for number, other in enumerate(self.by_label(notes.get("labels", []))[1:], 1):
            ending = f".{number}"
            own = {it.removesuffix(ending): tensors[it] for it in tensors if it.endswith(ending)}
            other.restore({"examples": []}, own)
