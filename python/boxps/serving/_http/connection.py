"""uvicorn's HTTP protocol, with the guards that it lacks.

With httptools it limits neither a head's size nor the number of pipelined requests. Its only
timeout is between two requests. It loses the body of a request that offers an upgrade, answers a
malformed one in plain text, and closes so abruptly that a client may never read its refusal.
"""

import asyncio
import math
import socket
import time
from collections.abc import Callable, Sized
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, NoReturn, cast

import httptools
from uvicorn import Config
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from boxps.serving._http import limits
from boxps.serving._http.app import CROWDED, STOPPING, UNAVAILABLE
from boxps.serving._http.metrics import Metrics
from boxps.serving._http.replies import Reply, failure

_MALFORMED = failure(400, "the request is not valid HTTP/1.1")
_TOO_SLOW = failure(408, "the request took too long to arrive")
_HEAD_TOO_LARGE = failure(431, f"the URL and headers are over {limits.MAX_HEAD_BYTES:,} bytes")
_TOO_MANY_PIPELINED = failure(429, "too many requests are pipelined on this connection")

# A header's colon, space and line end.
_HEADER_OVERHEAD = 4


@dataclass
class Shared:
    """What all connections of a server have in common."""

    config: Config
    state: ServerState
    metrics: Metrics
    is_draining: bool = False


class Connection(HttpToolsProtocol):
    """It exists from the moment that its socket is accepted, which is before any TLS handshake."""

    def __init__(self, shared: Shared, accepted: socket.socket, is_spare: bool) -> None:
        super().__init__(shared.config, shared.state, {})
        self.access_log = False
        self.socket = accepted
        self.is_spare = is_spare
        self._shared = shared
        self._stream: asyncio.Transport | None = None
        # Requests whose first byte has come, whose last byte has come, and whose reply has gone.
        self._begun = self._received = self._answered = 0
        # The number of the last request that began before the server was stopped.
        self._last_admitted = 0
        self._is_in_head = False
        self._head_bytes = 0
        # Since the last piece of a body. httptools collects a header in silence, however long.
        self._bytes_without_progress = 0
        self._is_deaf = False
        self._is_closed = False
        self._refusal: Reply | None = None
        self._read_by = time.monotonic() + limits.SLOW_SECONDS
        self._write_by = math.inf

    def has_work(self) -> bool:
        """Whether a server that is draining must wait for it."""
        if self._stream is None:
            return False
        is_owed = self._answered < self._last_admitted and not self._is_closed
        return is_owed or self._stream.get_write_buffer_size() > 0

    def check_time(self, now: float) -> None:
        is_client_s_turn = self._received <= self._answered or self._is_closed
        if now > self._write_by:
            self.abort()
        elif is_client_s_turn and now > self._read_by:
            if self._is_closed or self._stream is None:
                self.abort()
            elif self._begun > self._received:
                self._refuse(_TOO_SLOW)
            else:
                self.close()

    def close(self) -> None:
        """Sends what has been written, and then ends the connection."""
        if (stream := self._stream) is None:
            self.abort()
        elif not self._is_closed:
            self._writer.end()
            self._is_closed = self._is_deaf = True
            must_linger = self._begun > self._received or bool(self._refusal or self.pipeline)
            if must_linger and not stream.is_closing():
                # Closing a socket with unread data resets it, and the client would lose the reply.
                self._read_by = time.monotonic() + limits.LINGER_SECONDS
                self.pipeline.clear()
                self.flow.resume_reading()
                if stream.can_write_eof():
                    stream.write_eof()
            else:
                self._read_by = time.monotonic() + limits.SLOW_SECONDS
                stream.close()

    def abort(self) -> None:
        self._is_closed = self._is_deaf = True
        # During a handshake there is no transport to tell.
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        if self._stream is not None:
            self._stream.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._stream = transport
        self._writer = _Writer(transport, self.close)
        self.transport = cast(asyncio.Transport, self._writer)
        self.flow = _Flow(transport, self.pipeline)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        # After a reset, uvicorn leaves this timer running, and it would keep the connection.
        self._unset_keepalive_if_required()
        self._is_closed = True
        self._stream = None
        self._writer.end()
        self.pipeline.clear()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_by = time.monotonic() + limits.SLOW_SECONDS

    def resume_writing(self) -> None:
        super().resume_writing()
        self._write_by = math.inf

    def data_received(self, data: bytes) -> None:
        if self._is_deaf:
            return
        self._unset_keepalive_if_required()
        self._bytes_without_progress += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self._refuse(self._refusal or _MALFORMED)
        else:
            if self._bytes_without_progress > 2 * limits.MAX_HEAD_BYTES:
                self._refuse(_HEAD_TOO_LARGE)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._begun += 1
        self._is_in_head = True
        self._head_bytes = 0
        self._read_by = time.monotonic() + limits.SLOW_SECONDS
        scope = cast(dict[str, Any], self.scope)
        if self._shared.is_draining:
            scope[UNAVAILABLE] = STOPPING
        elif self.is_spare:
            scope[UNAVAILABLE] = CROWDED
        else:
            self._last_admitted = self._begun
        if len(self.pipeline) >= limits.MAX_PIPELINED:
            self._stop_parser(_TOO_MANY_PIPELINED)

    def on_url(self, url: bytes) -> None:
        self._count_head(len(url))
        super().on_url(url)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._count_head(len(name) + len(value) + _HEADER_OVERHEAD)
        # The others are a chunked body's trailers.
        if self._is_in_head:
            super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if self.parser.get_method() == b"CONNECT":
            self._stop_parser(_MALFORMED)
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            self._is_in_head = False
            self._bytes_without_progress = 0
            self._read_by = time.monotonic() + limits.SLOW_SECONDS

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._bytes_without_progress = 0
        if self._answered < self._begun:
            earned = self._read_by + len(body) / limits.MIN_BYTES_PER_SECOND
            self._read_by = min(earned, time.monotonic() + limits.SLOW_SECONDS)

    def on_message_complete(self) -> None:
        if not self._is_in_head:
            super().on_message_complete()
            self._received += 1
            self._bytes_without_progress = 0
            self._read_by = time.monotonic() + limits.IDLE_SECONDS

    def on_response_complete(self) -> None:
        self._writer.flush()
        self._answered += 1
        if not self.pipeline:
            # What came of a refused body would stay until the next request.
            self.cycle.body = bytearray()
        super().on_response_complete()
        if not self._is_closed:
            is_idle = self._begun == self._received
            seconds = limits.IDLE_SECONDS if is_idle else limits.SLOW_SECONDS
            self._read_by = time.monotonic() + seconds
            if self._refusal:
                self._refuse(self._refusal)

    def _count_head(self, size: int) -> None:
        self._head_bytes += size
        if self._head_bytes > limits.MAX_HEAD_BYTES:
            self._stop_parser(_HEAD_TOO_LARGE)

    def _stop_parser(self, refusal: Reply) -> NoReturn:
        self._refusal = refusal
        raise httptools.HttpParserError

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 by default. The parser skips the body, so it restarts."""
        version = self.parser.get_http_version().encode()
        request_line = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)
        headers = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self._begun -= 1
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(b"\r\n".join([request_line, *headers, b"", rest]))

    def _refuse(self, refusal: Reply) -> None:
        """Ends the connection, once the requests before the faulty one have their replies."""
        self._is_deaf = True
        self._refusal = refusal
        if self._received > self._answered:
            return
        has_reply = False
        if self._begun > self._received and not self._is_in_head:
            has_reply = self.cycle.response_started
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        if not has_reply:
            self._writer.write(_serialized(refusal.closing()))
            self._shared.metrics.count("other", refusal.status)
        self.close()


class _Writer:
    """The transport as uvicorn sees it. A reply's head waits for its body, to go in one packet."""

    def __init__(self, stream: asyncio.Transport, close: Callable[[], None]) -> None:
        self._stream = stream
        self._close: Callable[[], None] | None = close
        self._head = b""

    def write(self, data: bytes) -> None:
        self._head += data
        if not data.startswith(b"HTTP/1.1 ") or data.startswith(b"HTTP/1.1 100"):
            self.flush()

    def flush(self) -> None:
        if self._head and not self.is_closing():
            self._stream.write(self._head)
        self._head = b""

    def is_closing(self) -> bool:
        return self._close is None or self._stream.is_closing()

    def close(self) -> None:
        if self._close is not None:
            self._close()

    def end(self) -> None:
        """Nothing more is written."""
        self.flush()
        self._close = None


class _Flow(FlowControl):
    """uvicorn would read on after each reply, however many requests were waiting."""

    def __init__(self, transport: asyncio.Transport, pipeline: Sized) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if not self._pipeline:
            super().resume_reading()


def _serialized(reply: Reply) -> bytes:
    status = f"HTTP/1.1 {reply.status} {HTTPStatus(reply.status).phrase}".encode()
    return b"\r\n".join([status, *map(b": ".join, reply.all_headers()), b"", reply.body])
