"""What Parquet files and Arrow streams have in common."""

import re
from collections.abc import Callable, Iterator

import pyarrow as pa

from boxps import _core
from boxps.sources import arrays
from boxps.sources.schema import Header, fold

# The rows that are looked at for the length of a dense column's lists.
SAMPLE_ROWS = 1000

_BATCH_ROWS = 65_536
_BATCH_BYTES = 32 << 20


def batch_rows(rows: int, size: int) -> int:
    """How many to take at a time, of so many rows in so many bytes."""
    return min(_BATCH_BYTES * rows // max(size, 1) + 1, _BATCH_ROWS)


def header_of(origin: str, names: list[str], start: Callable[[int], pa.Array | None]) -> Header:
    """`start` gives the first rows of the column at a position."""

    def first_value(name: str) -> object:
        column = start([fold(one) for one in names].index(fold(name)))
        return None if column is None else arrays.first_value(column[:SAMPLE_ROWS])

    is_index = re.compile(r"__index_level_\d+__").fullmatch
    return Header(origin, ["" if is_index(name) else name for name in names], first_value)


def as_input(origin: str, batches: Iterator[arrays.Batch]) -> _core.Input:
    def with_ends() -> Iterator[tuple[arrays.Batch, bool]]:
        held = next(batches, arrays.EMPTY)
        for batch in batches:
            yield held, False
            held = batch
        yield held, True

    return _core.Input.batches(origin, with_ends().__next__)
