"""How much a column tells of the label."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxps._data.formats import NULLS

# The records' worth of the overall rate that a group's own is mixed with. The best one counts.
_SMOOTHING = (2, 10, 50)
_QUANTILES = 8
# In nats over all records. Chance rarely gains half as much.
_SIGNIFICANT = 6.0


class Gains(NamedTuple):
    """The share of the label's entropy that a column of numbers explains in each role."""

    as_ids: float
    as_dense: float
    as_buckets: float
    # A gain below this may be chance.
    noise: float
    # Whether neighbouring numbers differ in their labels, as ids do and quantities do not.
    is_erratic: bool = False

    @property
    def by_size(self) -> float:
        """What it gains by being read as a quantity."""
        return 0 if self.is_erratic else max(self.as_dense, self.as_buckets) - self.as_ids


def as_numbers(cells: Sequence[str]) -> NDArray[np.float64]:
    """NaN for what is no number."""

    def number(cell: str) -> float:
        try:
            return np.nan if cell in NULLS else float(cell)
        except ValueError:
            return np.nan

    numbers = {cell: number(cell) for cell in set(cells)}
    return np.fromiter(map(numbers.__getitem__, cells), np.float64, len(cells))


def as_classes(labels: Sequence[str]) -> NDArray[np.bool_]:
    """Two classes, even of words or ratings. It does not matter here which one is positive."""
    numbers = as_numbers(labels)
    if np.isnan(numbers).any():
        return np.array([label == labels[0] for label in labels])
    middle = np.median(numbers)
    return np.asarray(numbers > middle if middle < numbers.max() else numbers >= middle)


def gains(numbers: NDArray[np.float64], classes: NDArray[np.bool_]) -> Gains:
    entropy = _log_loss(np.full(len(classes), classes.mean()), classes)
    if not 0 < classes.sum() < len(classes):
        return Gains(0, 0, 0, 1)
    numbers = np.nan_to_num(numbers, nan=-1e30)
    edges = np.quantile(numbers, np.linspace(0, 1, _QUANTILES + 1)[1:-1])
    buckets = np.where(numbers > 2, 3 + np.floor(np.log2(np.maximum(numbers, 1))), numbers)
    roles = (numbers, np.searchsorted(edges, numbers), buckets)
    as_ids, as_dense, as_buckets = (1 - _held_out_loss(it, classes) / entropy for it in roles)
    noise = _SIGNIFICANT / (entropy * len(classes))
    return Gains(max(as_ids, 0), as_dense, as_buckets, noise, _is_erratic(numbers, classes))


def _is_erratic(numbers: NDArray[np.float64], classes: NDArray[np.bool_]) -> bool:
    """Whether records with the same number agree more often than those with the next."""
    order = np.random.default_rng(0).permutation(len(numbers))
    order = order[np.argsort(numbers[order], kind="stable")]
    numbers, classes = numbers[order], classes[order]
    # A common number, such as 0, may well be special.
    _, sizes = np.unique(numbers, return_counts=True)
    is_rare = np.repeat(sizes, sizes) <= max(len(numbers) // 100, 4)
    differs = (classes[1:] != classes[:-1]).astype(np.float64)
    is_same = numbers[1:] == numbers[:-1]
    # Each pair of equal numbers is set against the nearest step to another number.
    ties = np.flatnonzero(is_same[:-1] & ~is_same[1:] & is_rare[:-2])
    excess = differs[ties + 1] - differs[ties]
    return bool(excess.sum() > 3 * np.sqrt((excess**2).sum()))


def explained_variance(groups: NDArray[Any], labels: NDArray[Any]) -> float:
    """The share of the labels' variance that lies between the groups, less what chance may give."""
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if not (total := labels.var() * len(labels)):
        return 0.0
    between = (sizes * (np.bincount(groups, labels) / sizes - labels.mean()) ** 2).sum()
    by_chance = (len(sizes) + 4 * np.sqrt(2 * len(sizes))) / len(labels)
    return float(between / total - by_chance)


def _held_out_loss(groups: NDArray[Any], classes: NDArray[np.bool_]) -> float:
    """Each record is predicted by the others of its group."""
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    others = sizes[groups] - 1
    positives = np.bincount(groups, classes)[groups] - classes
    rate = classes.mean()
    return min(_log_loss((positives + m * rate) / (others + m), classes) for m in _SMOOTHING)


def _log_loss(predictions: NDArray[np.float64], classes: NDArray[np.bool_]) -> float:
    return float(-np.log(np.where(classes, predictions, 1 - predictions)).mean())
