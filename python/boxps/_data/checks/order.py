"""Finds input that is sorted by anything but time.

A model learns most from the records that it saw last, so each part of the input must be like the
rest. Logs in time order are as they should be, since the latest are most like the future.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxps._data.checks import evidence, names
from boxps._data.checks.cells import Cells
from boxps._data.checks.findings import Finding
from boxps._data.checks.records import MIN_RECORDS, Digests, LabelCounts, RecordSamples

_REMEDY = "so the model forgets the first records as it learns the last; pass --shuffle"
# The label is sorted if it changes this much less often than in a random order.
_FEWER_CHANGES = 8
_MIN_EXPECTED_CHANGES = 40
# The records in a row that share a value. A page view alone can give short runs.
_SHORT_RUN, _LONG_RUN, _VERY_LONG_RUN = 3, 16, 100
_MANY_GROUPS = 50
# The share of the label's variance between the groups at which their order does harm.
_HARMFUL = 0.03
_DENSE_GROUPS = 16
# A date, a date with its hour, or the seconds or milliseconds since 1970.
_TIME = re.compile(r"(19|20)\d\d[-/]?[01]\d[-/]?[0-3]\d.*|1\d{9}(\d{3})?(\.\d*)?|\d\d?:\d\d.*")


class _Runs(NamedTuple):
    """A column whose equal values stand together."""

    name: str
    number: int
    # Whether no value comes back once another has followed it.
    is_sorted: bool
    # In records.
    mean_length: float
    label_variance: float


def check_order(samples: RecordSamples, cells: Cells, ranks: int = 1) -> Iterator[Finding]:
    """At most one finding. Each of several ranks has every `ranks`-th record."""
    if _is_sorted(samples.labels) and _has_variety(samples):
        message = f"the input is sorted by its label, {samples.label!r}, {_REMEDY}"
        yield Finding("order", "", message)
    elif samples.records * ranks >= MIN_RECORDS:
        for digests, stride in (samples.head, 1), (samples.spread, samples.stride):
            if name := _sorting_column(samples, digests, stride * ranks, cells):
                yield Finding("order", "", f"the input is sorted by the column {name!r}, {_REMEDY}")
                return


def _is_sorted(labels: LabelCounts) -> bool:
    expected = 2 * labels.positives * (labels.records - labels.positives) / max(labels.records, 1)
    return expected >= max(_MIN_EXPECTED_CHANGES, _FEWER_CHANGES * labels.changes)


def _has_variety(samples: RecordSamples) -> bool:
    """With next to no different records, there is nothing to forget."""
    features = (values for name, values in samples.spread.items() if name != samples.label)
    return sum(len(np.unique(values)) for values in features) > 2


def _sorting_column(
    samples: RecordSamples, digests: Digests, stride: int, cells: Cells
) -> str | None:
    labels = digests[samples.label].astype(np.float64)
    found = [_runs(name, digests[name], labels, stride) for name in samples.embedded]
    for name in samples.dense:
        if _is_monotonic(values := digests[name]):
            edges = np.quantile(values, np.linspace(0, 1, _DENSE_GROUPS + 1)[1:-1])
            found.append(_runs(name, np.searchsorted(edges, values), labels, stride))
    grouped = [runs for runs in found if runs is not None]
    times = [runs for runs in grouped if _is_time(runs, cells)]
    # What changes only as the day or the hour does, such as the weather, follows the time.
    time_steps = max((runs.number for runs in times if runs.is_sorted), default=0)
    harmful = [
        runs
        for runs in grouped
        if runs not in times and runs.number > 2 * time_steps and _is_harmful(runs, cells)
    ]
    best = max(harmful, key=lambda runs: (runs.is_sorted, runs.label_variance), default=None)
    return best.name if best else None


def _runs(name: str, values: NDArray[Any], labels: NDArray[Any], stride: int) -> _Runs | None:
    starts = np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1]]))
    if len(starts) < 2 or 1.4 * len(starts) > len(values):
        return None
    _, groups = np.unique(values[starts], return_inverse=True)
    lengths = np.diff(starts, append=len(values))
    shares = np.bincount(groups, lengths) / len(values)
    # A column that mostly has one value has long runs in any order.
    if 4 * len(starts) > len(values) * (1 - (shares**2).sum()) and len(shares) < len(starts):
        return None
    if shares.max() > 0.9:
        return None
    variance = evidence.explained_variance(values, labels)
    length = stride * len(values) / len(starts)
    return _Runs(name, len(starts), len(shares) == len(starts), length, variance)


def _is_harmful(runs: _Runs, cells: Cells) -> bool:
    # A column without a telling name may be the hour, whose effect on clicks is small.
    is_anonymous = names.is_anonymous(runs.name)
    moves_label = runs.label_variance >= _HARMFUL * (1 + is_anonymous)
    if names.is_request(runs.name) and runs.number >= _MANY_GROUPS:
        return False
    if (runs.is_sorted and runs.mean_length >= _LONG_RUN) or (
        runs.mean_length >= _SHORT_RUN and _ascends(cells.of(runs.name))
    ):
        is_named_id = names.is_id(runs.name) and runs.number > 4
        return moves_label or (not is_anonymous and (is_named_id or runs.number >= _MANY_GROUPS))
    return moves_label and runs.mean_length >= _VERY_LONG_RUN


def _is_time(runs: _Runs, cells: Cells) -> bool:
    name = runs.name
    if names.is_other_time(name) and runs.label_variance >= _HARMFUL:
        return False
    first = cells.of(name)[:10]
    return names.is_time(name) or (
        bool(first) and not names.is_id(name) and all(map(_TIME.fullmatch, first))
    )


def _is_monotonic(values: NDArray[Any]) -> bool:
    return bool((values[1:] >= values[:-1]).all() or (values[1:] <= values[:-1]).all())


def _ascends(cells: list[str]) -> bool:
    """Whether the first values are in order, either way, as numbers or as text."""
    values = [cell for at, cell in enumerate(cells) if not at or cell != cells[at - 1]][:32]
    numbers = evidence.as_numbers([re.sub(r"^\D*", "", value) for value in values])
    return len(values) >= 12 and (_is_monotonic(numbers) or _is_monotonic(np.array(values)))
