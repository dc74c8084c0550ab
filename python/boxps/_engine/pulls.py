"""The arguments of a pull and a push, which the core reads by field name."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxps import _core


class Pull(NamedTuple):
    """What one pull takes. `keys` is the number of its rows if it is not pooled."""

    batch: _core.Batch
    slots: list[str] | None
    keys: int | None = None
    has_counts: bool = True
    # Whether, in a table with eager vectors, a new key reads its initial vector and not zeros.
    is_training: bool = True


class DeviceArray(NamedTuple):
    """Contiguous values on the wrapper's GPU, and the stream on which it is used."""

    address: int
    length: int
    stream: int


Floats = NDArray[np.float32] | DeviceArray


class Bfloat16Columns(NamedTuple):
    """A pull's place in a matrix of bfloat16, which has `stride` values for each record."""

    bits: NDArray[np.int16] | DeviceArray
    first_column: int
    stride: int


class Gradient(NamedTuple):
    """The gradient of one pull, and its records' counts. `None` is one show, or no click."""

    pull: Pull
    values: Floats | Bfloat16Columns
    shows: Floats | None = None
    clicks: Floats | None = None
