"""Keeps a load in the background from seeing what a user writes to their arrays meanwhile.

An Arrow array or a dataframe may be a view of a NumPy array, and nothing tells whether it is.
"""

import zlib
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice, zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boxps._data.sources.tables import SectionBatch
from boxps.errors import DataError

# The most that a stream of passes copies, since its data may be larger than memory.
STREAM_BYTES = 256 << 20


def copied(value: Any) -> Any:
    """A copy of a batch, or of any part of one, that shares no memory with its source."""
    if hasattr(value, "_make"):
        return value._make(map(copied, value))
    if isinstance(value, tuple | list):
        return type(value)(map(copied, value))
    return value.copy() if isinstance(value, np.ndarray) and _is_borrowed(value) else value


def snapshot(
    batches: Iterator[SectionBatch], max_bytes: float, reread: Callable[[], Iterator[SectionBatch]]
) -> Iterator[SectionBatch]:
    """Copies the first `max_bytes`. The rest is checksummed, and must match when it is reread."""
    copies = deque[SectionBatch]()
    checksums = []
    failure = None
    try:
        for batch in batches:
            if max_bytes > 0:
                copies.append(copied(batch))
                max_bytes -= sum(array.nbytes for array in _arrays(batch))
            else:
                checksums.append(_checksum(batch))
    except Exception as error:
        # Raised later, by the call that waits for these records.
        failure = error

    def replay() -> Iterator[SectionBatch]:
        count = len(copies)
        while copies:
            yield copies.popleft()
        if checksums:
            again = map(copied, islice(reread(), count, None))
            for batch, checksum in zip_longest(again, checksums):
                if batch is None or _checksum(batch) != checksum:
                    raise DataError(
                        "the data of set_arrow() has changed while passes() was reading it; "
                        "leave it as it is until the loop ends, or give set_arrow() a copy"
                    )
                yield batch
        if failure is not None:
            raise failure

    return replay()


def _is_borrowed(array: NDArray[Any]) -> bool:
    """Arrow's buffers are viewed by `frombuffer`. What NumPy allocated is the package's."""
    root = array.base if isinstance(array.base, np.ndarray) else array
    return not root.flags.owndata


def _arrays(value: Any) -> Iterator[NDArray[Any]]:
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, tuple | list):
        for part in value:
            yield from _arrays(part)


def _checksum(batch: SectionBatch) -> int:
    checksum = 0
    for array in _arrays(batch):
        checksum = zlib.crc32(array.data, checksum)
    return checksum
