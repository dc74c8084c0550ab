"""Keeps a run's figures in step with its checkpoints.

A line is written after its checkpoint, so that it can say how long that took. The checkpoint holds
a copy, which makes up for a crash between the two.
"""

import datetime
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

from boxps._data.fs.paths import Location
from boxps._distributed.operations import Op
from boxps._engine.engine import engine_of
from boxps.trainer import _figures, _files
from boxps.trainer._figures import DAYS, PASSES, TESTS, Line, Log
from boxps.trainer._position import Position
from boxps.trainer._results import SCORES, SKIPPED, TIMES, Bins, Result, Totals
from boxps.wrapper import BoxWrapper

_SIZES = ("keys", "vectors", "ram_bytes", "ssd_keys", "ssd_bytes")


class Recorder:
    """All ranks make its calls, and the first one writes."""

    def __init__(self, out: Location, box: BoxWrapper) -> None:
        self._out, self._box, self._ranks = out, box, engine_of(box).ranks
        # For the next checkpoint: the latest line, under its log's name.
        self.latest: dict[str, Line] = {}

    def rewind(self, position: Position) -> None:
        """Leaves the figures up to the checkpoint that the run goes on from, and no others."""

        def rewind_files() -> None:
            for log, last in ((PASSES, position.passes), (DAYS, len(position.days))):
                if last not in log.cut(self._out, last) and log.name in self.latest:
                    log.append(self._out, self.latest[log.name])
            TESTS.cut(self._out, position.passes)
            importance = _figures.read_importance(self._out) or {}
            if isinstance(after := importance.get("pass"), int) and after > position.passes:
                _files.remove(self._out / _figures.IMPORTANCE)

        self._ranks.run_on_root(Op.JOB_FIGURES, rewind_files)

    def mend(self) -> None:
        """Only puts in the checkpoint's line if it is missing, which can harm no other job."""

        def append_missing() -> None:
            for log in (PASSES, DAYS):
                line = self.latest.get(log.name)
                if line and line[log.key] not in (one[log.key] for one in log.read(self._out)):
                    # The crash may have torn it.
                    log.cut(self._out, sys.maxsize)
                    log.append(self._out, line)

        self._ranks.run_on_root(Op.JOB_FIGURES, append_missing)

    @contextmanager
    def saving_pass(self, position: Position, latest: Totals) -> Iterator[Result]:
        since, bins, result = perf_counter(), latest.calibration(), latest.take()
        line = {"pass": position.passes, "date": position.date or None, **_scores(result, bins)}
        line |= {name: round(getattr(result, name), 6) for name in TIMES}
        with self._saving(PASSES, line | {"new_keys": result.new_keys}, since):
            yield result

    @contextmanager
    def saving_day(self, position: Position, removed: int, since: float) -> Iterator[None]:
        line = {"day": len(position.days), "date": max(position.days), "pass": position.passes}
        with self._saving(DAYS, line | {"removed_keys": removed}, since):
            yield

    def take_test(self, passes: int, files: list[Location], totals: Totals) -> Result:
        """It replaces an earlier test of this pass. If that was the same, nothing is written."""
        bins, result = totals.calibration(), totals.take()
        line = {"pass": passes, "files": list(map(str, files)), **_scores(result, bins)}

        def write() -> None:
            # An earlier release wrote no counts of skipped batches.
            known = (dict.fromkeys(SKIPPED, 0) | one for one in TESTS.read(self._out))
            if json.loads(_figures.strict_json(line)) not in known:
                TESTS.cut(self._out, passes - 1)
                TESTS.append(self._out, line)

        if passes and result.records:
            self._ranks.run_on_root(Op.JOB_FIGURES, write)
        return result

    @contextmanager
    def _saving(self, log: Log, line: Line, since: float) -> Iterator[None]:
        parts = self._ranks.all_gather(Op.JOB_FIGURES, self._box.table.stats)
        line |= {name: sum(part[name] for part in parts) for name in _SIZES}
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        line |= {"ranks": self._ranks.count, "time": now, "save_seconds": None}
        # Times differ among ranks, and their notes of a checkpoint must not.
        line = json.loads(
            self._ranks.run_on_root(Op.JOB_FIGURES, lambda: _figures.strict_json(line))
        )
        self.latest = {log.name: line}
        yield
        line["save_seconds"] = round(perf_counter() - since, 6)
        self._ranks.run_on_root(Op.JOB_FIGURES, lambda: log.append(self._out, line))


def _scores(result: Result, bins: Bins) -> Line:
    counts = {"records": result.records, "clicks": sum(clicks for _, _, clicks, _ in bins)}
    scores = {name: getattr(result, name) for name in SCORES}
    return (
        counts | scores | {name: getattr(result, name) for name in SKIPPED} | {"calibration": bins}
    )
