"""Keeps a run's figures in step with its checkpoints.

A line is written after its checkpoint, so that it can say how long that took. The checkpoint stores
a copy, which makes up for a crash between the two.
"""

import datetime
import json
import sys
from typing import NamedTuple

from boxps._data.fs.paths import Location
from boxps._distributed.operations import Op
from boxps._engine.engine import engine_of
from boxps.trainer._history import figures, files
from boxps.trainer._history.figures import DAYS, PASSES, TESTS, Line, Log
from boxps.trainer._job.position import Position
from boxps.trainer._results import (
    SCORES,
    SKIPPED,
    TIMES,
    Calibration,
    Result,
    Totals,
    stored_scores,
    weighted_scores,
)
from boxps.wrapper import BoxWrapper

_SIZES = ("keys", "vectors", "ram_bytes", "ssd_keys", "ssd_bytes")


class PendingLine(NamedTuple):
    """A line of figures that waits for its checkpoint."""

    log: Log
    line: Line


class Recorder:
    """All ranks make its calls, and the first one writes."""

    def __init__(self, out: Location, box: BoxWrapper) -> None:
        self._out = out
        self._box = box
        self._ranks = engine_of(box).ranks
        # For the next checkpoint: the latest line, under its log's name.
        self.latest: dict[str, Line] = {}

    def rewind(self, position: Position) -> None:
        """Leaves the figures up to the checkpoint that the run resumes from, and no others."""

        def rewind_files() -> None:
            for log, last in ((PASSES, position.passes), (DAYS, len(position.days))):
                if last not in log.truncate(self._out, last) and log.name in self.latest:
                    log.append(self._out, self.latest[log.name])
            TESTS.truncate(self._out, position.passes)
            importance = figures.read_importance(self._out) or {}
            if isinstance(after := importance.get("pass"), int) and after > position.passes:
                files.remove(self._out / figures.IMPORTANCE)

        self._ranks.run_on_root(Op.JOB_FIGURES, rewind_files)

    def append_missing(self) -> None:
        """Only adds the checkpoint's line if a crash has lost it, which can harm no other job."""

        def append() -> None:
            for log in (PASSES, DAYS):
                line = self.latest.get(log.name)
                if line and line[log.key] not in (one[log.key] for one in log.read(self._out)):
                    # The crash may have torn it.
                    log.truncate(self._out, sys.maxsize)
                    log.append(self._out, line)

        self._ranks.run_on_root(Op.JOB_FIGURES, append)

    def prepare_pass(
        self,
        position: Position,
        result: Result,
        bins: list[Calibration],
        warnings: list[Line],
        is_best: bool,
    ) -> PendingLine:
        line = {"pass": position.passes, "date": position.date or None, **_scores(result, bins)}
        line |= {name: round(getattr(result, name), 6) for name in TIMES}
        if result.epoch > 1 or result.valid is not None:
            line["epoch"] = result.epoch
        if result.valid is not None:
            line["valid"] = stored_scores(result.valid) | {"is_best": is_best}
        return self._prepare(PASSES, line | {"new_keys": result.new_keys}, warnings)

    def prepare_day(
        self, position: Position, removed_keys: int, warnings: list[Line]
    ) -> PendingLine:
        line = {"day": len(position.days), "date": max(position.days), "pass": position.passes}
        return self._prepare(DAYS, line | {"removed_keys": removed_keys}, warnings)

    def append(self, pending: PendingLine, stood_still: float, in_background: float) -> None:
        """Writes the line, once its checkpoint has been committed."""
        log, line = pending
        line["save_seconds"] = round(stood_still, 6)
        line["background_seconds"] = round(in_background, 6)
        self._ranks.run_on_root(Op.JOB_FIGURES, lambda: log.append(self._out, line))

    def record_test(self, passes: int, tested: list[Location], totals: Totals) -> Result:
        """It replaces an earlier test of this pass. If that was the same, nothing is written."""
        bins = totals.calibrations()
        result = totals.take()
        line = {"pass": passes, "files": list(map(str, tested)), **_scores(result, bins)}
        keys = {name: getattr(result, name) for name in ("unknown_keys", "expected_unknown_keys")}
        keys |= {"warnings": [{"message": it} for it in result.warnings]} if result.warnings else {}
        line |= keys

        def write() -> None:
            # An earlier release wrote no counts of skipped batches or unknown keys.
            known = (dict.fromkeys(SKIPPED, 0) | keys | one for one in TESTS.read(self._out))
            if json.loads(figures.strict_json(line)) not in known:
                TESTS.truncate(self._out, passes - 1)
                TESTS.append(self._out, line)

        if passes and result.records:
            self._ranks.run_on_root(Op.JOB_FIGURES, write)
        return result

    def _prepare(self, log: Log, line: Line, warnings: list[Line]) -> PendingLine:
        """Adds the tables' size and the time, and makes it the line of the next checkpoint."""
        line |= {"warnings": warnings} if warnings else {}
        line |= table_sizes(self._box)
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        line |= {"ranks": self._ranks.count, "time": now, "save_seconds": None}
        # Times differ among ranks, and their notes of a checkpoint must not.
        of_root = json.loads(
            self._ranks.run_on_root(Op.JOB_FIGURES, lambda: figures.strict_json(line))
        )
        self.latest = {log.name: of_root}
        return PendingLine(log, of_root)


def table_sizes(box: BoxWrapper) -> Line:
    """Over all ranks, which must all call it; with several tables, also those of each."""
    each = {}
    for name, table in box.tables.items():
        parts = engine_of(box).ranks.all_gather(Op.JOB_FIGURES, table.stats)
        each[name] = {size: sum(part[size] for part in parts) for size in _SIZES}
    sums: Line = {size: sum(one[size] for one in each.values()) for size in _SIZES}
    return sums | ({"tables": each} if len(each) > 1 else {})


def _scores(result: Result, bins: list[Calibration]) -> Line:
    """`bins` are those of each label."""
    each = zip(result.labels.items(), bins, strict=False)
    labels = {label: _scores_of_one(own, own_bins) for (label, own), own_bins in each}
    return _scores_of_one(result, bins[0]) | ({"labels": labels} if labels else {})


def _scores_of_one(result: Result, bins: Calibration) -> Line:
    counts = {"records": result.records, "clicks": sum(one.clicks for one in bins.plain)}
    scores = {name: getattr(result, name) for name in (*SCORES, *SKIPPED)}
    line: Line = counts | scores | {"calibration": bins.plain}
    if bins.weighted:
        line["weighted"] = weighted_scores(result) | {"calibration": bins.weighted}
    return line
