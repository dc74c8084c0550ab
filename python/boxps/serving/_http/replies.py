"""A reply, and the error body that TensorFlow Serving's clients expect."""

import json
from typing import NamedTuple, TypeAlias

Headers: TypeAlias = tuple[tuple[bytes, bytes], ...]

JSON: Headers = ((b"content-type", b"application/json"),)
CLOSE: Headers = ((b"connection", b"close"),)

_RETRY: Headers = ((b"retry-after", b"1"),)
_MAX_MESSAGE = 1000


class Reply(NamedTuple):
    status: int
    body: bytes
    headers: Headers = JSON

    def all_headers(self) -> Headers:
        return (*self.headers, (b"content-length", b"%d" % len(self.body)))

    def closing(self) -> "Reply":
        """The same, as its connection's last."""
        return self if CLOSE[0] in self.headers else self._replace(headers=self.headers + CLOSE)


def success(fields: object) -> Reply:
    return Reply(200, json.dumps(fields).encode() + b"\n")


def failure(status: int, message: str, headers: Headers = ()) -> Reply:
    body = success({"error": message[:_MAX_MESSAGE]}).body
    return Reply(status, body, JSON + headers + (_RETRY if status in (429, 503) else ()))
