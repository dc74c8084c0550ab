"""Names the record that has broken a step, by its file and line, and skips it if told to.

Nothing here runs until a step has failed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from boxps import _failures
from boxps._batch import Batch, state_of, without_record
from boxps._distributed.operations import Op
from boxps._distributed.ranks import Ranks
from boxps._model.steps import Stepper
from boxps.errors import DataError
from boxps.trainer._results import EXAMPLES

# A weight this many times another record's, or 1, is taken for the cause.
_OUTLIER = 1e5
# As in parsing, up to this many are skipped whatever their share of all lines.
_ALWAYS_SKIPPED = 20
_SKIP_RECORDS = (
    "to skip such records, pass --skip-bad-lines, or set skip_bad_lines = true in a job file, or "
    "call the dataset's set_skip_bad_lines(True)"
)
_SKIP_BATCHES = "to skip such batches, set skip_bad_gradients = true in the config"


class _Fault(NamedTuple):
    """The arguments of a `DataError`."""

    message: str
    file: str | None
    line: int | None
    slot: str | None


class _Suspect(NamedTuple):
    rank: int
    # Its number in that rank's batch, and in the step of all ranks.
    record: int
    position: int
    weight: float
    fault: _Fault

    @classmethod
    def received(cls, fields: Sequence[Any]) -> Self:
        """Between ranks, a named tuple turns into a list."""
        rank, record, position, weight, fault = fields
        return cls(rank, record, position, weight, _Fault(*fault))


@dataclass
class BadRecords:
    """What one sweep does about them, and what it has skipped. All ranks make its calls.

    Attributes:
        max_share: Records are skipped up to this share of all, or with `None` not at all.
        gives_advice: Whether an error says how to skip them, which only a `Trainer` can.
        earlier_lines: Those of earlier passes, of which `earlier_skipped` were skipped.
    """

    max_share: float | None = None
    gives_advice: bool = False
    earlier_lines: int = 0
    earlier_skipped: int = 0
    skipped_lines: int = 0
    skipped_batches: int = 0
    examples: list[str] = field(default_factory=list)
    # This rank's records that got no prediction: how many, and the errors of the first few.
    _unscored: int = 0
    _unscored_errors: list[DataError] = field(default_factory=list)

    def retry_without_bad_records(
        self, stepper: Stepper, batch: Batch, error: DataError, records_before: int
    ) -> tuple[Batch, Mapping[str, Any] | None]:
        """Repeats a failed step without the records that break it, or raises the error anew."""
        state = state_of(batch)
        lines = self.earlier_lines + self.skipped_lines + records_before + state.native.step_len()
        rank = state.engine.ranks.rank
        while True:
            is_blamed, culprit = _find_culprit(batch, stepper, error)
            if not is_blamed:
                raise error
            if culprit is None:
                cause = DataError(f"{_batch_start(batch)}: {error}")
                raise self._with_advice(cause, _SKIP_BATCHES) from None
            self._skip([DataError(*culprit.fault)], 1, lines)
            batch = without_record(batch, culprit.record if culprit.rank == rank else None)
            if not state_of(batch).native.step_len():
                return batch, None
            try:
                return batch, stepper.step(batch)
            except DataError as next_error:
                error = next_error

    def note_skipped_batch(self, stepper: Stepper, batch: Batch) -> None:
        if not (records := state_of(batch).native.step_len()):
            return
        self.skipped_batches += 1
        if self.gives_advice and len(self.examples) < EXAMPLES:
            cause = DataError("the loss or a gradient is not finite, or too large")
            _, culprit = _find_culprit(batch, stepper, cause)
            named = culprit.fault.message if culprit else f"{_batch_start(batch)}: {cause}"
            self.examples.append(f"{named}; its batch of {records:,} records was skipped")

    def note_unscored(self, batch: Batch, is_unscored: NDArray[np.bool_]) -> None:
        """Only this rank calls it. `end_sweep` then skips those records, or raises."""
        records = np.flatnonzero(is_unscored).tolist()
        cause = DataError("its prediction is not a number")
        self._unscored += len(records)
        for record in records[: EXAMPLES - len(self._unscored_errors)]:
            self._unscored_errors.append(DataError(*_at_record(batch, record, None, cause)))

    def end_sweep(self, ranks: Ranks, records: int) -> None:
        own = self._unscored, list(map(_failures.describe, self._unscored_errors))
        parts = ranks.all_gather(Op.UNSCORED_RECORDS, lambda: own)
        if count := sum(count for count, _ in parts):
            revived = (_failures.revive(fields) for _, errors in parts for fields in errors)
            errors = [error for error in revived if isinstance(error, DataError)]
            self._skip(errors, count, self.earlier_lines + records)

    def _skip(self, errors: list[DataError], count: int, lines: int) -> None:
        if self.max_share is None:
            raise self._with_advice(errors[0], _SKIP_RECORDS) from None
        self.skipped_lines += count
        skipped = self.earlier_skipped + self.skipped_lines
        if skipped > max(_ALWAYS_SKIPPED, self.max_share * lines):
            raise DataError(
                f"{skipped} of the first {lines} lines are bad, which is more than the "
                f"--max-bad-share of {self.max_share}. One is {errors[0]}"
            ) from None
        self.examples = [*self.examples, *map(str, errors)][:EXAMPLES]

    def _with_advice(self, error: DataError, advice: str) -> DataError:
        message = f"{error}; {advice}" if self.gives_advice else str(error)
        return DataError(message, error.file, error.line, error.slot)


def _find_culprit(batch: Batch, stepper: Stepper, error: DataError) -> tuple[bool, _Suspect | None]:
    """Whether the records have broken the step at all, and which one if that can be told."""
    ranks = state_of(batch).engine.ranks
    native = state_of(batch).native

    def suspects() -> tuple[bool, _Suspect | None, _Suspect | None]:
        blame = native.take_blame()
        weights = native.largest_weights()
        positions = native.leading_positions(ranks.rank, native.step_len())

        def suspect(record: int, slot: str | None, cause: DataError) -> _Suspect:
            fault = _at_record(batch, record, slot, cause)
            return _Suspect(ranks.rank, record, positions[record], weights[record], fault)

        refused = heaviest = None
        if blame is not None and blame.record is not None:
            refused = suspect(blame.record, blame.slot, error)
        if weights:
            cause = DataError(f"a weight of {max(weights):g} is too large to learn from")
            heaviest = suspect(int(np.argmax(weights)), None, cause)
        return blame is not None, refused, heaviest

    flags, *found = zip(*ranks.all_gather(Op.FIND_BAD_RECORD, suspects), strict=True)
    refused, heaviest = ([_Suspect.received(one) for one in kind if one] for kind in found)
    first = min(refused, key=lambda one: one.position, default=None)
    # Only a bad gradient has a slot, and only that can be another record's doing.
    if first is None or (stepper.mixes_records and first.fault.slot):
        least = _OUTLIER * max(first.weight if first else 1, 1)
        outliers = (one for one in heaviest if one.weight > least)
        first = max(outliers, key=lambda one: (one.weight, -one.position), default=first)
    return any(flags), first


def _at_record(batch: Batch, record: int, slot: str | None, cause: DataError) -> _Fault:
    location = state_of(batch).native.locate(record)
    file, line = (location.file, location.line) if location else (None, None)
    # The core names the line of a record that it refuses.
    is_named = (cause.file, cause.line) == (file, line)
    message = str(cause) if is_named else f"{_place(batch, record)}: {cause}"
    return _Fault(message, file, line, slot)


def _place(batch: Batch, record: int) -> str:
    if (location := state_of(batch).native.locate(record)) is None:
        return f"record {record} of the batch"
    if location.line is None:
        return f"{location.file}, a record that a hook returned"
    return f"{location.file}, {'row' if location.is_row else 'line'} {location.line}"


def _batch_start(batch: Batch) -> str:
    places = state_of(batch).engine.ranks.all_gather(
        Op.LOCATE_BATCH, lambda: _place(batch, 0) if len(batch) else None
    )
    return f"the batch with {next(filter(None, places), 'no record')}"
