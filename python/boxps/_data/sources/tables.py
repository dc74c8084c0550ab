"""What Parquet files and Arrow streams have in common."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import pyarrow as pa

from boxps import _core
from boxps._data.schema import Header, normalize_name
from boxps._data.sources import arrays

# The rows that are looked at for the length of a dense column's lists.
SAMPLE_ROWS = 1000
# The most whose cells are checked against their columns' roles.
CHECKED_ROWS = 4096

# A section's index, and a batch of its rows; or `None` if another rank reads the section.
SectionBatch = tuple[int, arrays.Batch | None]


class NextBatch(NamedTuple):
    """What the core gets each time that it asks a table for rows."""

    batch: arrays.Batch
    ends_section: bool
    ends_file: bool


_BATCH_ROWS = 65_536
_BATCH_BYTES = 32 << 20


def batch_rows(rows: int, size: int) -> int:
    """The batch size for a table of `rows` rows and `size` bytes."""
    return min(_BATCH_BYTES * rows // max(size, 1) + 1, _BATCH_ROWS)


def header_of(
    origin: str,
    names: list[str],
    first_rows: Callable[[int], pa.Array | None],
    type_of: Callable[[int], pa.DataType],
    may_have_lists: Callable[[int], bool] = lambda position: True,
) -> Header:
    """The functions take a column's position."""
    positions = {normalize_name(name): at for at, name in reversed(list(enumerate(names)))}

    def has_lists(name: str) -> bool:
        at = positions.get(normalize_name(name))
        return at is not None and isinstance(type_of(at), arrays.LISTS)

    def first_value(name: str) -> object:
        column = first_rows(positions[normalize_name(name)])
        return None if column is None else arrays.first_value(column[:SAMPLE_ROWS])

    def list_texts(name: str) -> list[str]:
        at = positions[normalize_name(name)]
        column = first_rows(at) if arrays.is_text(type_of(at)) and may_have_lists(at) else None
        return [] if column is None else arrays.list_texts(column[:SAMPLE_ROWS])

    is_index = re.compile(r"__index_level_\d+__").fullmatch
    named = ["" if is_index(name) else name for name in names]
    return Header(origin, named, first_value, has_lists=has_lists, list_texts=list_texts)


def as_input(origin: str, batches: Iterator[SectionBatch]) -> _core.Input:
    """`batches` must not be empty, and must have every section at least once, in order."""

    def with_ends() -> Iterator[NextBatch | None]:
        section, pending = next(batches)
        for next_section, batch in batches:
            if pending is not None and (pending.rows or next_section != section):
                yield NextBatch(pending, next_section != section, ends_file=False)
            section, pending = next_section, batch
        yield None if pending is None else NextBatch(pending, ends_section=True, ends_file=True)

    return _core.Input.batches(origin, with_ends().__next__)
