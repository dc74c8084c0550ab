"""The ASGI application: it routes a request, guards it, and has a pool answer it."""

import asyncio
import hmac
import logging
import re
import time
import traceback
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

from boxps._model.skew.verdict import messages
from boxps.errors import StateError
from boxps.serving._http import descriptions, limits
from boxps.serving._http.metrics import Metrics
from boxps.serving._http.pool import Pool, Work
from boxps.serving._http.replies import Reply, failure, success
from boxps.serving._scorer import Scorer

Message: TypeAlias = dict[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Message]]
Send: TypeAlias = Callable[[Message], Awaitable[None]]
RouteKind: TypeAlias = Literal[
    "predict", "status", "metadata", "models", "metrics", "health", "ready", "other"
]

# A scope has this key, with one of these replies, if its connection is not to be served.
UNAVAILABLE = "boxps.unavailable"
STOPPING = failure(503, "the server is stopping")
CROWDED = failure(503, "the server is overloaded: it has too many connections")

_MODEL_PATH = re.compile(r"/v1/models/([^/:]+)(?:/versions/([^/:]+))?(:predict|/metadata|)")
_ENDINGS: dict[str, RouteKind] = {":predict": "predict", "/metadata": "metadata", "": "status"}
_PIECE_BYTES = 64 << 10

_NO_TOKEN = failure(401, "the token is missing or wrong", ((b"www-authenticate", b"Bearer"),))
_ONLY_POST = failure(405, "this route takes only POST", ((b"allow", b"POST"),))
_ONLY_GET = failure(405, "this route takes only GET", ((b"allow", b"GET, HEAD"),))
_COMPRESSED = failure(
    415,
    "a compressed body is not supported; send plain JSON, with no Content-Encoding, and no "
    "Transfer-Encoding but chunked",
    ((b"accept-encoding", b"identity"),),
)
_TOO_MANY = failure(429, "the server is overloaded: too many requests are waiting")
_NO_ROOM = failure(429, "the server is overloaded: the requests in flight take too much memory")

_log = logging.getLogger("boxps.serving")


class _Route(NamedTuple):
    kind: RouteKind
    name: str | None = None
    version: str | None = None


class App:
    """Only the loop's thread calls it."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        scorer: Scorer,
        name: str,
        token: str | None,
        threads: int,
    ) -> None:
        self._scorer = scorer
        self._name = name
        self._authorization = None if token is None else f"Bearer {token}".encode()
        self._scoring = Pool(loop, threads)
        # A thread of their own keeps the status and the metrics available under overload.
        self._describing = Pool(loop, 1)
        self.pools = (self._scoring, self._describing)
        self.metrics = Metrics(scorer, name)
        self._held_bytes = 0
        self._predict_path = f"/v1/models/{name}:predict"
        self._routes = {
            self._predict_path: _Route("predict", name),
            "/v1/models": _Route("models"),
            "/metrics": _Route("metrics"),
            "/monitoring/prometheus/metrics": _Route("metrics"),
            "/healthz": _Route("health"),
            "/readyz": _Route("ready"),
        }

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        start = time.perf_counter()
        route = self._routes.get(scope["path"]) or _parse_route(scope["path"])
        headers = dict(scope["headers"])
        reply = self._answer_at_once(route, scope, headers)
        if reply is None and route.kind == "predict":
            if (reply := await self._predict(route, receive)) is None:
                return
        else:
            reply = reply or await self._describing.submit(self._work(route))
            # This client may never send its body, and its next request would be taken for that.
            if UNAVAILABLE in scope or b"expect" in headers:
                reply = reply.closing()
        await self._send(reply, send)
        self.metrics.count(route.kind, reply.status, time.perf_counter() - start)

    def _answer_at_once(
        self, route: _Route, scope: Message, headers: dict[bytes, bytes]
    ) -> Reply | None:
        """Health checks, and every refusal that the head alone decides."""
        kind = route.kind
        is_probe = kind in ("health", "ready")
        unavailable: Reply | None = scope.get(UNAVAILABLE)
        # A busy server stays ready, or its load would move to the others and overload them too.
        if unavailable and (not is_probe or (kind == "ready" and unavailable is STOPPING)):
            return unavailable
        if not (is_probe or self._is_authorized(headers)):
            return _NO_TOKEN
        if kind == "other":
            return failure(404, f"there is no such route; to predict, POST {self._predict_path}")
        if route.name not in (None, self._name):
            return failure(404, f"there is no such model; this server has {self._name!r}")
        if kind == "predict":
            return self._refuse_body(headers) if scope["method"] == "POST" else _ONLY_POST
        if scope["method"] not in ("GET", "HEAD"):
            return _ONLY_GET
        if is_probe:
            return success({"status": "ok"})
        return _TOO_MANY if self._describing.is_full() else None

    def _is_authorized(self, headers: dict[bytes, bytes]) -> bool:
        expected = self._authorization
        return expected is None or hmac.compare_digest(headers.get(b"authorization", b""), expected)

    def _refuse_body(self, headers: dict[bytes, bytes]) -> Reply | None:
        if (
            headers.get(b"content-encoding", b"").lower() not in (b"", b"identity")
            or headers.get(b"transfer-encoding", b"chunked").lower() != b"chunked"
        ):
            return _COMPRESSED
        # The parser has seen that it is a number. `int` refuses thousands of digits, even zeros.
        size = int(headers.get(b"content-length", b"").lstrip(b"0") or 0)
        return self._refuse_size(size, size) or (_TOO_MANY if self._scoring.is_full() else None)

    def _refuse_size(self, size: int, not_yet_held: int) -> Reply | None:
        if size > (limit := limits.MAX_BODY_BYTES):
            return failure(413, f"the body is over {limit:,} bytes; divide the request").closing()
        return _NO_ROOM if self._held_bytes + not_yet_held > limits.MAX_HELD_BYTES else None

    async def _predict(self, route: _Route, receive: Receive) -> Reply | None:
        """`None` if the client has left. A slow one holds only the bytes that it has sent."""
        pieces = []
        size = 0
        try:
            while True:
                message = await receive()
                if message["type"] == "http.disconnect":
                    return None
                pieces.append(piece := message["body"])
                size += len(piece)
                self._held_bytes += len(piece)
                if refusal := self._refuse_size(size, 0):
                    return refusal
                if not message["more_body"]:
                    break
            if self._scoring.is_full():
                return _TOO_MANY
            work = self._work(route, b"".join(pieces))
            pieces.clear()
            return await self._scoring.submit(work)
        except asyncio.CancelledError:
            # The grace period is over. uvicorn would log this as a fault.
            return None
        finally:
            self._held_bytes -= size

    async def _send(self, reply: Reply, send: Send) -> None:
        """In pieces, since uvicorn waits for a slow reader only between two messages."""
        body = reply.body
        self._held_bytes += len(body)
        try:
            head = {"status": reply.status, "headers": reply.all_headers()}
            await send({"type": "http.response.start", **head})
            for start in range(0, len(body), _PIECE_BYTES):
                end = start + _PIECE_BYTES
                piece = {"body": body[start:end], "more_body": end < len(body)}
                await send({"type": "http.response.body", **piece})
        finally:
            self._held_bytes -= len(body)

    def _work(self, route: _Route, body: bytes = b"") -> Work:
        return partial(self._answer_or_explain, route, body)

    def _answer_or_explain(self, route: _Route, body: bytes) -> Reply:
        try:
            return self._answer(route, body)
        # A panic of the core is no `Exception`, and the pool's thread must outlive it too.
        except BaseException as error:
            return _explain(error, route)

    def _answer(self, route: _Route, body: bytes) -> Reply:
        if route.kind == "predict":
            return Reply(200, self._scorer.predict_json(body, route.version))
        if route.kind == "metrics":
            return self.metrics.reply()
        if route.kind == "models":
            return success({"models": [self._name]})
        if route.kind == "metadata":
            signature = self._scorer.signature()
            version = signature.version
            fields = descriptions.metadata(self._name, signature)
        else:
            version = self._scorer.version()
            fields = descriptions.status(version, messages(self._scorer.check_keys()))
        if route.version not in (None, version):
            return failure(404, f"that version is not served; this server has {version}")
        return success(fields)


def _parse_route(path: str) -> _Route:
    if match := _MODEL_PATH.fullmatch(path):
        return _Route(_ENDINGS[match[3]], match[1], match[2])
    return _Route("other")


def _explain(error: BaseException, route: _Route) -> Reply:
    if isinstance(error, StateError):
        return failure(409, str(error))
    if isinstance(error, ValueError):
        return failure(400, str(error))
    if isinstance(error, MemoryError):
        return failure(503, "the server has no memory for this request")
    if isinstance(error, OSError):
        return failure(503, str(error))
    is_a_slip = isinstance(error, KeyError | IndexError)
    if isinstance(error, LookupError) and route.version is not None and not is_a_slip:
        return failure(404, str(error))
    # The message might quote the request, so only its client gets that.
    kind = type(error).__name__
    frames = "".join(traceback.format_tb(error.__traceback__))
    _log.error("a %s request failed with %s:\n%s", route.kind, kind, frames.rstrip())
    return failure(500, f"{kind}: {error}")
