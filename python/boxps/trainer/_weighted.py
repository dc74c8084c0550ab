"""AUC, log loss and calibration of records that each stand for some weight of real traffic."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxps._distributed.operations import Op
from boxps._distributed.ranks import Ranks

Floats = NDArray[np.float64]

# A calibration bin is a quarter wide in log odds, and there are this many on each side of 0.
CALIBRATION_BINS = 60
_STEPS_IN_BIN = 32
_STEPS = 2 * CALIBRATION_BINS * _STEPS_IN_BIN
_MIN_PROBABILITY = float(np.finfo(np.float32).eps)
# Small batches are counted together, since each call of NumPy has a fixed cost.
_MAX_PENDING = 1 << 15


class WeightedSample(NamedTuple):
    predictions: Floats
    labels: Floats
    weights: Floats


class WeightedScores(NamedTuple):
    auc: float
    log_loss: float
    copc: float


class WeightedMetric:
    """This rank's part of the sums."""

    def __init__(self) -> None:
        # For each step of the log odds: the weight of negatives, of clicks, and of predicted
        # clicks; the log loss; and the records.
        self._sums = np.zeros((5, _STEPS))
        self._pending: list[WeightedSample] = []
        self._pending_records = 0

    def add(self, sample: WeightedSample) -> None:
        self._pending.append(sample)
        self._pending_records += len(sample.labels)
        if self._pending_records >= _MAX_PENDING:
            self.flush()

    def flush(self) -> None:
        """Call it at each pass's end, so that the sums do not depend on where a run resumed."""
        if not self._pending:
            return
        predictions, labels, weights = map(np.concatenate, zip(*self._pending, strict=True))
        self._pending, self._pending_records = [], 0
        bounded = predictions.clip(1e-300, 1 - _MIN_PROBABILITY)
        steps = np.log(bounded / (1 - bounded)) * (4 * _STEPS_IN_BIN) + _STEPS // 2
        steps = steps.clip(0, _STEPS - 1).astype(np.intp)
        losses = -np.log((1 - np.abs(predictions - labels)).clip(_MIN_PROBABILITY))
        for sums, terms in zip(self._sums, (1 - labels, labels, predictions, losses), strict=False):
            sums += np.bincount(steps, weights * terms, _STEPS)
        self._sums[-1] += np.bincount(steps, minlength=_STEPS)

    def sums_of_all(self, ranks: Ranks) -> Floats:
        """All ranks call it, and all get the sums of all."""
        self.flush()
        parts = ranks.all_to_all(Op.METRIC_MERGE, [self._sums] * ranks.count)
        total: Floats = np.sum(parts, 0)
        return total

    def restore(self, stored: Floats) -> None:
        """Adds what `compact` gave."""
        self._sums[:, stored[0].astype(np.intp)] += stored[1:]


def compact(sums: Floats) -> Floats:
    """The numbers of the steps that have records, above their sums."""
    used = np.flatnonzero(sums[-1])
    return np.vstack([used, sums[:, used]])


def scores_of(sums: Floats) -> WeightedScores:
    negatives, clicks, predicted, losses, _ = sums
    ordered_pairs = (clicks * (negatives.cumsum() - negatives / 2)).sum()
    return WeightedScores(
        auc=_ratio(ordered_pairs, negatives.sum() * clicks.sum()),
        log_loss=_ratio(losses.sum(), negatives.sum() + clicks.sum()),
        copc=_ratio(clicks.sum(), predicted.sum()),
    )


def calibration_of(sums: Floats) -> list[list[float]]:
    """[bin, weight, clicks, predicted clicks], with the weights scaled to a mean of 1."""
    negatives, clicks, predicted, _, records = sums.reshape(5, -1, _STEPS_IN_BIN).sum(2)
    weights = negatives + clicks
    scale = _ratio(records.sum(), weights.sum())
    return [
        [int(at) - CALIBRATION_BINS]
        + [float(f"{scale * column[at]:.7g}") for column in (weights, clicks, predicted)]
        for at in np.flatnonzero(weights)
    ]


def _ratio(numerator: float, denominator: float) -> float:
    return float(numerator / denominator) if denominator else math.nan
