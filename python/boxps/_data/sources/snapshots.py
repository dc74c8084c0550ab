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

from boxps._data.sources.tables import Piece
from boxps.errors import DataError

# The most that a stream of passes copies, since its data may be larger than memory.
STREAM_BYTES = 256 << 20


def copied(value: Any) -> Any:
    """A piece, or any part of one, that shares no memory with its source."""
    if isinstance(value, tuple | list):
        return type(value)(map(copied, value))
    return value.copy() if isinstance(value, np.ndarray) and _is_borrowed(value) else value


def snapshot(
    pieces: Iterator[Piece], most_bytes: float, reread: Callable[[], Iterator[Piece]]
) -> Iterator[Piece]:
    """The pieces as they are now. Beyond `most_bytes` they are read anew, and must be the same."""
    copies, checksums, failure = deque[Piece](), [], None
    try:
        for piece in pieces:
            if most_bytes > 0:
                copies.append(copied(piece))
                most_bytes -= sum(array.nbytes for array in _arrays(piece))
            else:
                checksums.append(_checksum(piece))
    except Exception as error:
        # It belongs to the call that waits for these records.
        failure = error

    def replay() -> Iterator[Piece]:
        count = len(copies)
        while copies:
            yield copies.popleft()
        if checksums:
            again = map(copied, islice(reread(), count, None))
            for piece, checksum in zip_longest(again, checksums):
                if piece is None or _checksum(piece) != checksum:
                    raise DataError(
                        "the data of set_arrow() has changed while passes() was reading it; "
                        "leave it as it is until the loop ends, or give set_arrow() a copy"
                    )
                yield piece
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


def _checksum(piece: Piece) -> int:
    checksum = 0
    for array in _arrays(piece):
        checksum = zlib.crc32(array.data, checksum)
    return checksum
