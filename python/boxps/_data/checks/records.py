"""Samples of the parsed records, kept from pass to pass, and what they show of the label."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from boxps import _core
from boxps._data.checks.findings import Finding
from boxps._data.settings import ReadSettings

# For each slot, a number for each record. Records with equal values have equal numbers.
Digests: TypeAlias = dict[str, NDArray[Any]]

# Smaller inputs are experiments, and anything can happen in them by chance.
MIN_RECORDS = 1000
CONSTANT_LABEL = "constant label"

_MIN_RECORDS_FOR_EMPTY = 200
_HEAD_RECORDS = 8192
_SPREAD_RECORDS = 2048
# Wide records get smaller samples.
_SAMPLE_VALUES = 1 << 20
# Every label is counted until there are this many of each class, and then a few of each pass.
_ENOUGH_OF_A_CLASS = 200
_LABELS_OF_A_PASS = 4096
_MIN_FEATURES_FOR_LEAK = 3
_MAX_VALUES_OF_LEAK = 10


class Summary(NamedTuple):
    """What one rank has had. Only all ranks together can tell that something is lacking."""

    records: int
    # Whether it has had a negative, and a positive.
    classes: list[bool]
    without_keys: list[str]
    # The features' digests, if no record differs from the first.
    constants: list[float] | None
    # The labels that have been -1, 0 and 1, on any rank.
    with_three_values: list[str]


class LabelCounts:
    """Of some of the labels, in their order."""

    def __init__(self) -> None:
        self.records = 0
        self.positives = 0
        # How often a label differs from the one before it.
        self.changes = 0
        self._last: NDArray[np.bool_] = np.empty(0, np.bool_)

    @property
    def rarer(self) -> int:
        return min(self.positives, self.records - self.positives)

    def add(self, labels: NDArray[np.bool_]) -> None:
        self.records += len(labels)
        self.positives += int(labels.sum())
        self.changes += int(np.count_nonzero(np.diff(np.concatenate([self._last, labels]))))
        self._last = labels[-1:]


class RecordSamples:
    """One rank's first records, and others spread evenly over all that it has had."""

    def __init__(self, settings: ReadSettings) -> None:
        self.label = str(settings.label)
        used = [slot for slot in settings.slots if slot.used and slot.name not in settings.targets]
        self.embedded = settings.embedded_names()
        self.dense = [slot.name for slot in used if slot.dtype == "float32" and slot.dense]
        self._weights = [slot.weight for slot in used if slot.weight]
        self.records = 0
        self.head: Digests = {}
        self.spread: Digests = {}
        # One record in this many is in the spread sample.
        self.stride = 1
        self.labels = LabelCounts()
        self._all_labels = [] if settings.format == "criteo" else settings.labels
        self._label_values = 0
        self.without_keys = [] if settings.is_inferred else list(self.embedded)

    def add(self, dataset: _core.Dataset) -> None:
        """Takes what it needs of a loaded pass."""
        if not (count := dataset.records()):
            return
        report = dataset.report()
        self._label_values |= dataset.label_values()
        most = _SAMPLE_VALUES // (report["keys"] // report["records"] + len(self.dense) + 1) + 1
        names = [self.label, *self.embedded, *self.dense, *self._weights]
        if (missing := min(_HEAD_RECORDS, most) - self.records) > 0 and (
            self.records == len(self.head.get(self.label, ()))
        ):
            self.head = _joined(self.head, _digests(dataset, names, 0, min(missing, count), 1))
        while (self.records + count) // self.stride > 2 * min(_SPREAD_RECORDS, most):
            self.stride *= 2
            self.spread = {name: values[::2] for name, values in self.spread.items()}
        if (start := -self.records % self.stride) < count:
            self.spread = _joined(self.spread, _digests(dataset, names, start, count, self.stride))
        step = 1 if self.labels.rarer < _ENOUGH_OF_A_CLASS else count // _LABELS_OF_A_PASS + 1
        self.labels.add(_digests(dataset, [self.label], 0, count, step)[self.label] > 0)
        self.without_keys = [name for name in self.without_keys if _is_empty(dataset, name, count)]
        self.records += count

    def forget(self, name: str) -> None:
        """For a slot that will not be read after all."""
        self.embedded = [other for other in self.embedded if other != name]
        self.dense = [other for other in self.dense if other != name]
        del self.head[name], self.spread[name]

    def summary(self) -> Summary:
        features = _joined(self.head, self.spread)
        del features[self.label]
        varies = any((values != values[0]).any() for values in features.values())
        firsts = None if varies else [values[0].item() for values in features.values()]
        classes = [self.labels.positives < self.labels.records, self.labels.positives > 0]
        seen = self._label_values
        three = [name for at, name in enumerate(self._all_labels) if seen >> 3 * at & 7 == 7]
        return Summary(self.records, classes, self.without_keys, firsts, three)


def _is_empty(dataset: _core.Dataset, name: str, count: int) -> bool:
    # A look at a few records spares most slots the look at all.
    samples = (dataset.sample([name], 0, count, step) for step in (count // 64 + 1, 1))
    return not any(len(values) for ((values, _),) in samples)


def _digests(dataset: _core.Dataset, names: list[str], start: int, end: int, step: int) -> Digests:
    count = len(range(start, end, step))
    digests = {}
    for name, (values, offsets) in zip(names, dataset.sample(names, start, end, step), strict=True):
        if offsets is None:
            digests[name] = values if len(values) == count else values.reshape(count, -1).sum(1)
        else:
            bits = values if values.dtype == np.uint64 else values.view(np.uint32)
            sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(bits, dtype=np.uint64)])
            digests[name] = np.diff(sums[offsets])
    return digests


def _joined(first: Digests, second: Digests) -> Digests:
    return (
        {name: np.concatenate([first[name], it]) for name, it in second.items()}
        if first
        else second
    )


def three_labels(label: str) -> Finding:
    return Finding(
        "three labels",
        label,
        f"the label {label!r} has three values, -1, 0 and 1, and both -1 and 0 count as "
        "negative; if one of them means unknown, leave out its records, and otherwise say "
        "which are positive, as with --positive 1",
    )


def check_variety(summaries: list[Summary], label: str) -> Iterator[Finding]:
    """For an input that has been read to its end, or far enough."""
    first, *others = summaries
    yield from map(three_labels, first.with_three_values)
    records = sum(summary.records for summary in summaries)
    if records < _MIN_RECORDS_FOR_EMPTY:
        return
    empty = [name for name in first.without_keys if all(name in it.without_keys for it in others)]
    for name in empty:
        yield Finding(
            "no keys",
            name,
            f"the slot {name!r} has no key in any of {records:,} records; check its name and its "
            "place among the slots, and that its ids are not all 0, which is padding; or name it "
            "with --ignore",
        )
    if records < MIN_RECORDS:
        return
    if not all(np.any([summary.classes for summary in summaries], axis=0)):
        yield Finding(
            CONSTANT_LABEL,
            label,
            f"every record has the same label, so there is no AUC and nothing to learn; if "
            f"{label!r} is not the column to predict, name that with --label, and if it is, add "
            "records of the other class",
        )
    elif (
        (first.constants or [])[1:]
        and not empty
        and all(it.constants == first.constants for it in others)
    ):
        yield Finding(
            "constant features",
            "",
            "every record has the same features, so the model can learn only the click rate; "
            "check the columns that --ignore and --categories leave",
        )


def check_leaks(samples: RecordSamples) -> Iterator[Finding]:
    features = [*samples.embedded, *samples.dense]
    labels = samples.spread[samples.label] > 0
    for name in features if len(features) >= _MIN_FEATURES_FOR_LEAK else []:
        if gives_label_away(samples.spread[name], labels):
            yield Finding(
                "leak",
                name,
                f"the column {name!r} gives the label away in every record, so the model will "
                "learn little else; if it is not known before the click, name it with --ignore",
            )


def gives_label_away(values: NDArray[Any], labels: NDArray[np.bool_]) -> bool:
    """Such as a copy of the label, the rating that it was made from, or the time of the click."""
    if len(labels) < MIN_RECORDS or min(labels.sum(), (~labels).sum()) < 20:
        return False
    of_positives, of_negatives = values[labels], values[~labels]
    # This spares most columns the sorting.
    if (of_negatives[:64, None] == of_positives[:64]).any():
        return False
    of_positives, of_negatives = np.unique(of_positives), np.unique(of_negatives)
    sizes = len(of_positives), len(of_negatives)
    is_simple = min(sizes) == 1 or sum(sizes) <= _MAX_VALUES_OF_LEAK
    return is_simple and not np.isin(of_positives, of_negatives).any()
