"""What Parquet files and Arrow streams have in common."""

import re
from collections.abc import Callable, Iterator

import pyarrow as pa

from boxps import _core
from boxps._data.schema import Header, fold
from boxps._data.sources import arrays

# The rows that are looked at for the length of a dense column's lists.
SAMPLE_ROWS = 1000

# The number of a section, and some of its rows; or `None` if they are another rank's to read.
Piece = tuple[int, arrays.Batch | None]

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


def as_input(origin: str, pieces: Iterator[Piece]) -> _core.Input:
    """The pieces have each section at least once, in order, and there is at least one."""

    def with_ends() -> Iterator[tuple[arrays.Batch, bool, bool] | None]:
        section, held = next(pieces)
        for following, batch in pieces:
            if held is not None and (held[0] or following != section):
                yield held, following != section, False
            section, held = following, batch
        yield None if held is None else (held, True, True)

    return _core.Input.batches(origin, with_ends().__next__)
