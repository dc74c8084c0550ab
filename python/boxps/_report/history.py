"""Reads a run's metrics, and aggregates them over passes."""

import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from boxps import _saving
from boxps._data.fs import remote
from boxps._data.fs.folder import is_manifest
from boxps._data.fs.paths import Location
from boxps._engine.job_folders import run_notes
from boxps.errors import CheckpointError, DataError, DataWarning
from boxps.trainer._history import figures as _figures
from boxps.trainer._history.figures import Line
from boxps.trainer._results import SCORES

Floats: TypeAlias = NDArray[np.float64]

# A point of the calibration curve has this many predicted clicks, and so is known to about 20%.
_MIN_CLICKS = 25


def number(line: Line, name: str) -> float:
    """A metric of one line, or NaN if it is undefined or was not recorded."""
    value = line.get(name)
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else math.nan


def named(line: Line, field: str) -> dict[str, Line]:
    """A field that has an object for each label or table."""
    found = line.get(field)
    pairs = found.items() if isinstance(found, dict) else ()
    return {name: own for name, own in pairs if isinstance(own, dict)}


def numbers(line: Line, field: str) -> dict[str, float]:
    """A field that has a number for each slot."""
    found = line.get(field)
    return {name: number(found, name) for name in found} if isinstance(found, dict) else {}


def objects(line: Line, field: str) -> list[Line]:
    found = line.get(field)
    return [one for one in found if isinstance(one, dict)] if isinstance(found, list) else []


def column(lines: Sequence[Line], name: str) -> Floats:
    return np.array([number(line, name) for line in lines], np.float64)


def total(lines: Sequence[Line], name: str) -> float:
    return float(np.nansum(column(lines, name)))


def ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else math.nan


def mean(lines: Sequence[Line], name: str) -> float:
    """The mean over the lines that have the metric, weighted by the records scored."""
    values = column(lines, name)
    records = column(lines, "records") - np.nan_to_num(column(lines, "skipped_records"))
    return ratio(float(np.nansum(values * records)), float(np.nansum(records[~np.isnan(values)])))


def click_rate(lines: Sequence[Line]) -> float:
    return ratio(total(lines, "clicks"), total(lines, "records") - total(lines, "skipped_records"))


def constant_log_loss(lines: Sequence[Line]) -> float:
    """The log loss of a model that always predicts these records' click rate."""
    rate = click_rate(lines)
    return -rate * math.log(rate) - (1 - rate) * math.log1p(-rate) if 0 < rate < 1 else math.nan


def copc(lines: Sequence[Line]) -> float:
    _, clicks, predicted = _bins(lines).sum(axis=0)
    return ratio(float(clicks), float(predicted))


class Curve(NamedTuple):
    """A calibration curve: predicted and actual click rates, and the latter's standard error."""

    predicted: Floats
    actual: Floats
    error: Floats


def calibration(lines: Sequence[Line]) -> Curve:
    """Merges adjacent bins until each has enough predicted clicks to be meaningful."""
    points: list[Floats] = []
    for sums in _bins(lines):
        if points and points[-1][2] < _MIN_CLICKS:
            points[-1] += sums
        else:
            points.append(sums)
    if len(points) > 1 and points[-1][2] < _MIN_CLICKS:
        points[-2:] = [points[-2] + points[-1]]
    records, clicks, predicted = np.array(points).reshape(-1, 3).T
    actual = clicks / records
    return Curve(predicted / records, actual, np.sqrt(actual * (1 - actual) / records))


def _bins(lines: Sequence[Line]) -> Floats:
    """Records, clicks and predicted clicks of each bin, by rising prediction."""
    try:
        stored = [row[:4] for line in lines for row in line.get("calibration") or []]
        rows = np.array(stored, np.float64).reshape(len(stored), 4)
    except (KeyError, TypeError, ValueError):
        raise DataError("in the run's figures, a 'calibration' is not a list of bins") from None
    numbers, bin_of_row = np.unique(rows[:, 0], return_inverse=True)
    sums = np.zeros((len(numbers), 3))
    np.add.at(sums, bin_of_row, rows[:, 1:])
    return sums[sums[:, 0] > 0]


@dataclass(frozen=True)
class Day:
    """One day of a run. `end` has the table's size at the day's end, or so far."""

    date: str
    passes: list[Line]
    end: Line

    @property
    def is_finished(self) -> bool:
        return "day" in self.end


@dataclass(frozen=True)
class History:
    folder: Location
    passes: list[Line]
    days: list[Day]
    tests: list[Line]
    importance: Line | None
    settings: dict[str, Any]
    rollbacks: list[Line]
    # Why the gate has stopped the job, if it has not gone on since.
    stop: Line | None

    @property
    def is_weighted(self) -> bool:
        return any("weighted" in line for line in (*self.passes, *self.tests))

    def warned(self) -> list[tuple[Line, Line]]:
        """Each warning with the line of its pass or day, oldest first."""
        lines = [*self.passes, *(day.end for day in self.days if day.is_finished)]
        pairs = [(line, warning) for line in lines for warning in objects(line, "warnings")]
        return sorted(pairs, key=lambda pair: number(pair[0], "pass"))

    def by_table(self) -> dict[str, "History"]:
        """With several tables, the run as if each were the only one."""

        def only(name: str, line: Line) -> Line:
            return line | {"keys": None} | named(line, "tables").get(name, {})

        return {
            name: replace(
                self,
                passes=[only(name, line) for line in self.passes],
                days=[replace(day, end=only(name, day.end)) for day in self.days],
            )
            for name in named(self.passes[-1] if self.passes else {}, "tables")
        }

    def by_label(self) -> dict[str, "History"]:
        """With several labels, the run as if each were the only one."""

        def only(label: str, lines: list[Line]) -> list[Line]:
            pairs = ((line, named(line, "labels").get(label)) for line in lines)
            return [_for_real_traffic(line | own) for line, own in pairs if own is not None]

        return {
            label: replace(self, passes=only(label, self.passes), tests=only(label, self.tests))
            for label in named(self.passes[-1] if self.passes else {}, "labels")
        }

    @property
    def recent(self) -> list[Line]:
        """The last tenth of the unseen records, in whole passes: the model as it is now."""
        passes = [line for line in self.passes if not is_repeated(line)]
        records = np.nancumsum(column(passes, "records")[::-1])
        count = 1 + int(np.searchsorted(records, total(passes, "records") / 10))
        return passes[-count:]

    @property
    def validations(self) -> list[Line]:
        """Each epoch's, with the `pass`, `date` and `epoch` that it follows."""
        lines = []
        for line in self.passes:
            if isinstance(valid := line.get("valid"), dict):
                weighted = {name: valid.get(f"weighted_{name}") for name in SCORES}
                place = {name: line.get(name) for name in ("pass", "date", "epoch")}
                lines.append(
                    valid | {n: it for n, it in weighted.items() if it is not None} | place
                )
        return lines


def grouped(lines: Sequence[Line], max_groups: int) -> list[Sequence[Line]]:
    """Splits the lines into at most `max_groups` groups, all of one size but for the last."""
    size = max(1, math.ceil(len(lines) / max_groups))
    return [lines[start : start + size] for start in range(0, len(lines), size)]


def read(folder: Location) -> History:
    if (info := folder.info()) is None:
        raise remote.missing(str(folder))
    if not info.is_folder:
        raise DataError(f"{folder} is a file; name the folder that boxps train had as --out")
    damaged: list[str] = []
    # Days first: a job that is running writes a day's line after those of its passes.
    days, tests, passes = (
        log.read(folder, damaged.append) for log in (_figures.DAYS, _figures.TESTS, _figures.PASSES)
    )
    passes, tests = (list(map(_for_real_traffic, lines)) for lines in (passes, tests))
    passes = list(map(_unless_repeated, passes))
    rollbacks = _figures.ROLLBACKS.read(folder, damaged.append)
    importance = _figures.read_importance(folder, damaged.append)
    stop = _figures.read_stop(folder)
    if damaged:
        more = f", and {len(damaged) - 1:,} more line(s)" if damaged[1:] else ""
        warnings.warn(f"left out, as not readable: {damaged[0]}{more}", DataWarning, stacklevel=2)
    has_model = any(map(is_manifest, folder.children()))
    if not (passes or tests or importance or stop):
        found = "a saved model, but no figures" if has_model else "no figures of a run"
        raise DataError(f"{folder} has {found}; boxps train writes them to --out after each pass")
    settings = _settings(folder) if has_model else {}
    return History(
        folder, passes, _days(passes, days), tests, importance, settings, rollbacks, stop
    )


def _for_real_traffic(line: Line) -> Line:
    """With its weighted figures, if it has any, in place of the plain ones."""
    if not isinstance(weighted := line.get("weighted"), dict):
        return line
    return line | weighted | {"clicks": float(_bins([weighted])[:, 1].sum())}


def _unless_repeated(line: Line) -> Line:
    """A later epoch scores records that have been learned, which says nothing of the model."""
    if not is_repeated(line):
        return line
    labels = {
        label: _unless_repeated(own | {"epoch": 2}) for label, own in named(line, "labels").items()
    }
    return line | dict.fromkeys((*SCORES, "calibration")) | {"labels": labels, "weighted": None}


def is_repeated(line: Line) -> bool:
    return number(line, "epoch") > 1


def _days(passes: list[Line], days: list[Line]) -> list[Day]:
    by_date = defaultdict[str, list[Line]](list)
    for line in passes:
        by_date[str(line.get("date") or "")].append(line)
    ends = {date: lines[-1] for date, lines in by_date.items()}
    ends |= {str(line.get("date") or ""): line for line in days}
    return [Day(date, by_date[date], ends[date]) for date in sorted(ends) if date]


def _settings(folder: Location) -> dict[str, Any]:
    try:
        latest = _saving.Commit(_saving.for_reading(folder).commit(None))
        return dict(run_notes(latest).get("settings", {}))
    except CheckpointError as error:
        # The metrics may still show what went wrong.
        warnings.warn(f"the run's settings are left out: {error}", DataWarning, stacklevel=2)
        return {}
