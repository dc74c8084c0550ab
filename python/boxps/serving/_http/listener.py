"""The HTTP server's thread: it accepts connections, times them, and drains them at the end."""

import asyncio
import os
import resource
import socket
import ssl
import threading
import time
import weakref
from collections.abc import Callable
from email.utils import formatdate
from typing import cast

import uvloop
from uvicorn import Config
from uvicorn.server import ServerState

from boxps import _core
from boxps.serving import _forks
from boxps.serving._http import limits
from boxps.serving._http.app import App
from boxps.serving._http.connection import Connection, Shared
from boxps.serving._scorer import Scorer

_TICK_SECONDS = 0.25
_DRAIN_POLL_SECONDS = 0.005
# An idle TLS client does not answer a goodbye.
_CLOSING_SECONDS = 0.5

_running = weakref.WeakSet["Listener"]()


def tls_context(certificate: str, key: str) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.set_alpn_protocols(["http/1.1"])
    try:
        # With no password, OpenSSL would prompt for that of an encrypted key.
        context.load_cert_chain(certificate, key, password="")
    except ssl.SSLError as error:
        raise OSError(f"cannot serve HTTPS; is its TLS key valid? {error}") from None
    return context


class Listener:
    """It serves from the moment that it is made, and owns the listening sockets.

    uvicorn's own `Server` neither counts nor promptly ends connections that are in a handshake.
    """

    def __init__(
        self,
        sockets: list[socket.socket],
        tls: ssl.SSLContext | None,
        scorer: Scorer,
        name: str,
        token: str | None,
        threads: int | None,
    ) -> None:
        self._sockets = sockets
        self._tls = tls
        self._loop = uvloop.new_event_loop()
        self._app = App(self._loop, scorer, name, token, _core.default_threads(threads))
        config = Config(
            self._app,
            interface="asgi3",
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            proxy_headers=False,
            # `Connection.check_time` comes first.
            timeout_keep_alive=int(2 * limits.IDLE_SECONDS) + 1,
        )
        config.load()
        self._shared = Shared(config, ServerState(), self._app.metrics)
        self._connections = cast(set[Connection], self._shared.state.connections)
        self._max_connections = _max_connections()
        self._spares: list[Connection] = []
        self._handshakes = set[asyncio.Task[None]]()
        self._stop_asked = asyncio.Event()
        self._stop_by = 0.0
        _running.add(_forks.register(self))
        for pool in self._app.pools:
            pool.start()
        self._thread = threading.Thread(target=self._run, name="boxps-http", daemon=True)
        self._thread.start()

    def stop(self, grace_seconds: float) -> bool:
        """Lets the requests in flight finish. False if one is still being scored."""
        if not self._stop_by:
            self._stop_by = time.monotonic() + grace_seconds
            self._loop.call_soon_threadsafe(self._stop_asked.set)
        self._thread.join()
        return not any(map(len, self._app.pools))

    def leave_to_parent(self) -> None:
        """A forked child's copies would keep the port taken, and closed connections open."""
        nothing = os.open(os.devnull, os.O_RDONLY)
        for one in [*self._sockets, *(connection.socket for connection in self._connections)]:
            if one.fileno() >= 0:
                # The number stays taken, since the socket's object still refers to it.
                os.dup2(nothing, one.fileno(), inheritable=False)
        os.close(nothing)

    def _run(self) -> None:
        try:
            self._loop.run_until_complete(self._serve())
        finally:
            for pool in self._app.pools:
                pool.stop()
            self._loop.close()
            _running.discard(self)

    async def _serve(self) -> None:
        for listening in self._sockets:
            listening.setblocking(False)
        tasks = [asyncio.create_task(work) for work in map(self._accept, self._sockets)]
        tasks.append(asyncio.create_task(self._keep_time()))
        await self._stop_asked.wait()
        # It goes on listening, to tell load balancers and new requests that it is stopping.
        self._shared.is_draining = True
        await _wait(lambda: not any(one.has_work() for one in self._connections), self._stop_by)
        await _cancel(tasks)
        for listening in self._sockets:
            listening.close()
        await self._end_connections()

    async def _end_connections(self) -> None:
        for connection in list(self._connections):
            connection.close()
        closed_by = min(time.monotonic() + _CLOSING_SECONDS, self._stop_by)
        await _wait(lambda: not self._connections, closed_by)
        for connection in list(self._connections):
            connection.abort()
        await _wait(lambda: not self._connections, time.monotonic() + _CLOSING_SECONDS)
        # Clients that have left may still have work in the pools.
        await _wait(lambda: not self._shared.state.tasks, self._stop_by)
        await _cancel([*self._shared.state.tasks, *self._handshakes])

    async def _keep_time(self) -> None:
        """One timer for all connections costs a request nothing."""
        while True:
            self._shared.state.default_headers = [(b"date", formatdate(usegmt=True).encode())]
            await asyncio.sleep(_TICK_SECONDS)
            now = time.monotonic()
            for connection in list(self._connections):
                connection.check_time(now)

    async def _accept(self, listening: socket.socket) -> None:
        while True:
            try:
                accepted, _ = await self._loop.sock_accept(listening)
            except ConnectionAbortedError:
                continue
            except OSError:
                # The process has run out of descriptors or of memory, for now.
                await asyncio.sleep(_TICK_SECONDS)
                continue
            self._spares = [spare for spare in self._spares if spare in self._connections]
            is_spare = len(self._connections) - len(self._spares) >= self._max_connections
            connection = Connection(self._shared, accepted, is_spare)
            self._connections.add(connection)
            if is_spare:
                self._spares.append(connection)
                # So a health check always gets in, whoever sits on the other connections.
                for oldest in self._spares[: -limits.SPARE_CONNECTIONS]:
                    oldest.abort()
            handshake = asyncio.create_task(self._open(connection))
            self._handshakes.add(handshake)
            handshake.add_done_callback(self._handshakes.discard)

    async def _open(self, connection: Connection) -> None:
        accepted = connection.socket
        try:
            # uvloop sets TCP_NODELAY, and closes the socket if this fails.
            await self._loop.connect_accepted_socket(lambda: connection, accepted, ssl=self._tls)
        except OSError:
            self._connections.discard(connection)
            connection.abort()


async def _wait(is_done: Callable[[], bool], deadline: float) -> None:
    while not is_done() and time.monotonic() < deadline:
        await asyncio.sleep(_DRAIN_POLL_SECONDS)


async def _cancel(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def _max_connections() -> int:
    """Half of the descriptors are left for Flight, and for reading the next version."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if descriptors == resource.RLIM_INFINITY:
        return limits.MAX_CONNECTIONS
    return min(limits.MAX_CONNECTIONS, descriptors // 2)


def _leave_all_to_parent() -> None:
    for listener in list(_running):
        listener.leave_to_parent()
    _running.clear()


os.register_at_fork(after_in_child=_leave_all_to_parent)
