"""What a server and a client agree on. `docs/reference/server-protocol.md` describes it."""

import json
import re
from typing import Any, NamedTuple

from boxps import _arguments, _failures, errors
from boxps._slot import DEFAULT_TABLE

MAX_REQUEST_BYTES = 64 << 20
MAX_REPLY_BYTES = 512 << 20
MAX_DECODED_BYTES = 256 << 20
MAX_RECORDS = 1 << 18
# The calls that a client, or a task that pulls from others, has under way to each task.
CALLS_PER_TASK = 16

# How every release's server begins its refusal of an action that it does not know.
UNKNOWN_ACTION = "the actions are: "

_BUSY = "Busy"
_BEFORE_TABLE = ":"


class Action(NamedTuple):
    """The table is part of the action's type, so a server that knows no tables refuses it."""

    name: str
    table: str = DEFAULT_TABLE

    @classmethod
    def parse(cls, type: str) -> "Action":
        name, has_table, table = type.partition(_BEFORE_TABLE)
        return cls(name, table) if has_table else cls(name)

    @property
    def type(self) -> str:
        return self.name if self.table == DEFAULT_TABLE else _BEFORE_TABLE.join(self)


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
