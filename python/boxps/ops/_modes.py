"""The kinds of collective operation."""

import enum

from boxps.ops import _fields


class CollectiveCommMode(enum.Enum):
    """What a `CollectiveComm` does. `docs/reference/operators.md` gives results and gradients."""

    REDUCE_SUM = 0
    BROADCAST = 1
    ALL_GATHER = 2
    REDUCE_SCATTER_SUM = 3
    ALL_REDUCE_SUM = 4
    ALL_REDUCE_MAX = 5
    ALL_REDUCE_MIN = 6
    ALL_REDUCE_PROD = 7
    GATHER = 8
    SCATTER = 9
    ALL_TO_ALL = 10


Mode = CollectiveCommMode

FROM_ROOT = (Mode.BROADCAST, Mode.SCATTER)
TO_ROOT = (Mode.REDUCE_SUM, Mode.GATHER)
JOINING = (Mode.ALL_GATHER, Mode.GATHER)
SPLITTING = (Mode.REDUCE_SCATTER_SUM, Mode.SCATTER, Mode.ALL_TO_ALL)
SUMMING = (Mode.ALL_REDUCE_SUM, Mode.REDUCE_SUM, Mode.REDUCE_SCATTER_SUM)


def as_mode(value: object) -> Mode:
    if isinstance(value, Mode):
        return value
    if not isinstance(_fields.required("mode", value), str):
        raise TypeError(f"mode must be a CollectiveCommMode, not {type(value).__name__}")
    if (name := str(value).upper()) not in Mode.__members__:
        raise ValueError(f"mode must be one of {', '.join(Mode.__members__)}, not {value!r}")
    return CollectiveCommMode[name]
