"""What a server and a client agree on. `docs/guide/server.md` describes it."""

import json
import re
from typing import Any, NamedTuple

from boxps import _arguments, _failures, errors

MAX_REQUEST_BYTES = 64 << 20
MAX_REPLY_BYTES = 512 << 20
MAX_DECODED_BYTES = 256 << 20
MAX_RECORDS = 1 << 18

_BUSY = "Busy"


class Reply(NamedTuple):
    header: dict[str, Any]
    # A buffer of float32, if the action returns any.
    values: Any = None


class BusyError(errors.StateError):
    """A live table's pass is open. Nothing was done, so any call can be made again."""


def check_size(what: str, size: int, limit: int = MAX_REQUEST_BYTES) -> None:
    if size > limit:
        raise ValueError(f"{what} is {size:,}, and the limit is {limit:,}; divide the call")


def check_token(token: str | None) -> str | None:
    if token is not None and not re.fullmatch("[!-~]+", _arguments.instance("token", token, str)):
        raise ValueError("a token must be visible ASCII characters, and not empty")
    return token


def describe(error: Exception) -> bytes:
    # It travels in gRPC's headers, which are small.
    fields = _failures.describe(error) | {"message": str(error)[:1000]}
    return json.dumps(
        fields | {"error": _BUSY} if isinstance(error, BusyError) else fields
    ).encode()


def revive(description: bytes) -> Exception | None:
    try:
        fields = json.loads(description)
        is_busy = fields["error"] == _BUSY
        return BusyError(fields["message"]) if is_busy else _failures.revive(fields)
    except (ValueError, KeyError, TypeError):
        return None
