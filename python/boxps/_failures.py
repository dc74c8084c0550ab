"""An exception as JSON, so that another rank, or a server's client, can raise its like."""

import json
from typing import Any

from boxps import errors

# An error travels as the first of these that it is.
KINDS = (
    *(errors.DataError, errors.StateError, errors.CheckpointError, errors.MemoryLimitError),
    *(errors.DeviceError, errors.RankError, errors.BoxPSError),
    *(FileNotFoundError, TimeoutError, OSError, TypeError, ValueError, MemoryError),
)

_BY_NAME: dict[str, type[Exception]] = {kind.__name__: kind for kind in KINDS}
_PLACE = ("file", "line", "slot")


def describe(error: Exception) -> dict[str, Any]:
    kind = next((kind for kind in KINDS if isinstance(error, kind)), type(error))
    place = {name: getattr(error, name) for name in _PLACE if kind is errors.DataError}
    return {"error": kind.__name__, "message": str(error), **place}


def revive(fields: dict[str, Any], suffix: str = "") -> Exception | None:
    """`None` if it was of none of the kinds."""
    if (kind := _BY_NAME.get(fields["error"])) is None:
        return None
    place = [fields.get(name) for name in _PLACE if kind is errors.DataError]
    return kind((fields["message"] or kind.__name__) + suffix, *place)


def from_another_rank(description: str, rank: int) -> Exception:
    """What the core raises here, when the package's code has failed on that rank."""
    fields = json.loads(description)
    suffix = f" (on rank {rank})"
    unknown = errors.RankError(f"{fields['error']}: {fields['message']}{suffix}")
    return revive(fields, suffix) or unknown
