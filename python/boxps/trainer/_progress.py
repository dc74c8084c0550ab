"""A sweep's totals, and the lines that it prints on the way."""

import math
import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from boxps import _arguments
from boxps._batch import Batch, state_of
from boxps._distributed.operations import Op
from boxps._distributed.ranks import Ranks
from boxps._model.steps import Clock, Variables
from boxps.errors import DataWarning

_PERIOD = 100


@dataclass(frozen=True, kw_only=True)
class SweepReport:
    """What `train_from_dataset` or `infer_from_dataset` did, on all ranks.

    Attributes:
        skipped_records: Those of the records whose batch had a loss or a gradient that was not
            finite, after `Config(skip_bad_gradients=True)`.
        loss: The mean over the other records; NaN if the model returned none.
        seconds: This rank's time by stage.
    """

    records: int
    batches: int
    skipped_records: int
    loss: float
    seconds: dict[str, float]


class Progress:
    def __init__(
        self,
        clock: Clock,
        ranks: Ranks,
        *,
        period: int | None,
        fetch_list: Iterable[str] | None,
        fetch_info: Iterable[str] | None,
        debug: bool,
    ) -> None:
        names = [] if fetch_list is None else _arguments.names("fetch_list", fetch_list)
        titles = names if fetch_info is None else _arguments.names("fetch_info", fetch_info)
        if len(titles) != len(names):
            raise ValueError(f"fetch_info has {len(titles)} title(s) for {len(names)} variable(s)")
        self._clock = clock
        self._fetched = list(zip(titles, names, strict=True))
        self._ranks = ranks
        self._debug = _arguments.flag("debug", debug)
        if period is None:
            self._period = _PERIOD if names or debug else 0
        else:
            self._period = _arguments.integer("print_period", period, 1)
        self.records = self._batches = self._skipped = self._records_with_loss = 0
        self._loss = 0.0

    def count(self, batch: Batch) -> None:
        """Counts a batch that has no outputs."""
        self._batches += 1
        self.records += state_of(batch).native.step_len()

    def skip(self, batch: Batch) -> None:
        self.count(batch)
        self._skipped += state_of(batch).native.step_len()

    def prints_after(self, batches: int) -> bool:
        """Whether the last of that many more batches gets a line."""
        return bool(self._period) and (self._batches + batches) % self._period == 0

    def add_loss(self, batch: Batch, loss: Any) -> None:
        self.count(batch)
        if loss is not None and len(batch):
            if not isinstance(loss, float):
                loss = loss.item() if getattr(loss, "ndim", None) == 0 else _mean(loss)
            self._loss += len(batch) * float(loss)
            self._records_with_loss += len(batch)

    def add(self, variables: Variables) -> None:
        self.add_loss(variables.batch, variables.outputs.get("loss"))
        if not len(variables.batch):
            return
        if self._batches == 1 and (absent := [n for _, n in self._fetched if n not in variables]):
            known = ", ".join(variables)
            raise ValueError(f"fetch_list names {absent[0]!r}, but the variables are: {known}")
        if self.prints_after(0):
            fetched = [f"{title} {_mean(variables[name]):.6g}" for title, name in self._fetched]
            self._print(f"batch {self._batches:,}", fetched)

    def warn_if_all_were_skipped(self) -> None:
        if self._batches > 1 and self._skipped == self.records:
            warnings.warn(
                f"all {self._batches:,} batches were skipped for a bad gradient, so nothing was "
                "learned; turn skip_bad_gradients off to see why. A model that normalizes its "
                "vectors needs Config(eager_vectors=True)",
                DataWarning,
                stacklevel=1,
            )

    def finish(self) -> SweepReport:
        parts = self._ranks.all_gather(Op.SWEEP_LOSS, lambda: (self._loss, self._records_with_loss))
        self._loss = sum(loss for loss, _ in parts)
        self._records_with_loss = sum(records for _, records in parts)
        if self._debug:
            self._print(f"all {self._batches:,} batches", [])
        return SweepReport(
            records=self.records,
            batches=self._batches,
            skipped_records=self._skipped,
            loss=self._mean_loss(),
            seconds=dict(self._clock.seconds),
        )

    def _mean_loss(self) -> float:
        return self._loss / self._records_with_loss if self._records_with_loss else math.nan

    def _print(self, title: str, fetched: list[str]) -> None:
        loss = [f"mean loss {self._mean_loss():.6g}"] if self._records_with_loss else []
        line = ", ".join([f"{title}: {self.records:,} records", *loss, *fetched])
        if self._debug:
            stages = self._clock.seconds.items()
            line += "; " + ", ".join(f"{stage} {seconds:.3f}s" for stage, seconds in stages)
        if self._ranks.is_root:
            print(line, file=sys.stderr, flush=True)


def _mean(values: object) -> float:
    flat, _ = _arguments.ragged(values)
    return float(flat.mean()) if flat.size else math.nan
