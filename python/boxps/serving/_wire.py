"""What a server and a client agree on. `docs/serving.md` describes it."""

import json
from typing import Any

from boxps import errors

MAX_REQUEST_BYTES = 64 << 20
MAX_REPLY_BYTES = 512 << 20
MAX_RECORDS = 1 << 18


class BusyError(errors.StateError):
    """A live table's pass is open. Nothing was done, so any call can be made again."""


# An error travels as the first of these that it is.
ERRORS: dict[str, type[Exception]] = {
    "Busy": BusyError,
    **{
        kind.__name__: kind
        for kind in (
            errors.DataError,
            errors.StateError,
            errors.CheckpointError,
            errors.MemoryLimitError,
            errors.BoxPSError,
            TypeError,
            ValueError,
            MemoryError,
            OSError,
        )
    },
}


def check_size(what: str, size: int, limit: int = MAX_REQUEST_BYTES) -> None:
    if size > limit:
        raise ValueError(f"{what} is {size:,}, and the limit is {limit:,}; divide the call")


def describe(error: Exception) -> bytes:
    name = next(name for name, kind in ERRORS.items() if isinstance(error, kind))
    where = vars(error) if isinstance(error, errors.DataError) else {}
    return json.dumps({"error": name, "message": str(error), **where}).encode()


def revive(description: bytes) -> Exception | None:
    try:
        fields: dict[str, Any] = json.loads(description)
        kind = ERRORS[fields["error"]]
    except (ValueError, KeyError, TypeError):
        return None
    where = [fields.get(name) for name in ("file", "line", "slot")]
    return kind(fields["message"], *(where if kind is errors.DataError else ()))
