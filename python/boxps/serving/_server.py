"""`Server`: its address, its safety, and its life from start to stop."""

import atexit
import errno
import ipaddress
import logging
import os
import socket
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from boxps import _arguments
from boxps._data.fs.paths import AnyPath, Location, locate
from boxps._slot import DEFAULT_TABLE
from boxps._table import Table, handle_of
from boxps.errors import StateError
from boxps.serving import _forks, _http, _wire
from boxps.serving._definition import MAX_PORT, ServerDef, split_address, tasks_of
from boxps.serving._rows import TableRows
from boxps.serving._served import KeyPartition, LiveTables
from boxps.serving._watcher import Watcher
from boxps.wrapper import BoxWrapper

if TYPE_CHECKING:
    from boxps.serving._http.listener import Listener
    from boxps.serving._peers import Peers
    from boxps.serving._scorer import Scorer
    from boxps.serving._service import Service

# A client that never reads its reply must not keep a server alive.
_GRACE_SECONDS = 20
_LEAST_GRACE_SECONDS = 0.1
_BACKLOG = 2048

_log = logging.getLogger("boxps.serving")


class Server:
    """Serves one task's part of live tables or of a saved model, over Arrow Flight and HTTP.

    Args:
        server_def: A `ServerDef`, or its serialized bytes.
        source: A live `BoxWrapper`, for all its tables; one live `Table`, which is served as the
            default; or the folder of a run or of exports, which is then watched.
        start: Whether to call `start` now.
        token: What clients must present. An address beyond loopback needs one, or `insecure`.
        tls: The paths of a PEM certificate and of its key.
        tls_roots: A PEM file of the certificates to trust in the other tasks, from which this one
            pulls rows to predict. By default, the system's.
        insecure: Serve anyone who can reach the address.
        poll_seconds: Between two polls of the folder.
        threads: For loading and pulling, and for scoring HTTP requests; all cores by default.
        http_port: Also serves TensorFlow Serving's REST API, on this port of the same host. 0 takes
            a free one. It needs the extra `serve`.
        name: The model's, in the routes of that API.
    """

    def __init__(
        self,
        server_def: ServerDef | bytes,
        source: BoxWrapper | Table | AnyPath,
        start: bool = True,
        *,
        token: str | None = None,
        tls: tuple[AnyPath, AnyPath] | None = None,
        tls_roots: AnyPath | None = None,
        insecure: bool = False,
        poll_seconds: float = 1.0,
        threads: int | None = None,
        http_port: int | None = None,
        name: str = _http.DEFAULT_NAME,
    ) -> None:
        if isinstance(server_def, bytes):
            server_def = ServerDef.from_bytes(server_def)
        server_def = _arguments.instance("server_def", server_def, ServerDef)
        tasks = tasks_of(server_def)
        index = server_def.task_index
        if index not in tasks:
            raise ValueError(f"the job {server_def.job_name!r} has no task {index}")
        self._partition = KeyPartition(list(tasks).index(index), len(tasks))
        self._host, port = split_address(tasks[index])
        self._port = server_def.port or port
        self._token = _wire.check_token(token)
        self._name = _http.check_name(name)
        self._http_port = _checked_http_port(http_port, self._port, name)
        is_loopback = all(
            ipaddress.ip_address(found[4][0]).is_loopback for found in self._resolve(self._port)
        )
        if not (is_loopback or token or _arguments.flag("insecure", insecure)):
            raise ValueError(
                f"{self._host} is not a loopback address, so it needs a token; to serve anyone who "
                "can reach it, pass insecure=True or --insecure"
            )
        _arguments.number("poll_seconds", poll_seconds)
        if not 0 < poll_seconds <= threading.TIMEOUT_MAX:
            raise ValueError(f"poll_seconds must be above 0, not {poll_seconds}")
        self._poll_seconds = poll_seconds
        self._threads = None if threads is None else _arguments.integer("threads", threads, 1)
        self._source = _as_source(source)
        self._certificates = []
        self._tls_paths: tuple[str, str] | None = None
        if tls is not None:
            if len(paths := _arguments.items("tls", tls)) != 2:
                raise ValueError("tls must be the paths of a certificate and of its key")
            certificate, key = (_arguments.local_path("each of tls", path) for path in paths)
            self._certificates = [(Path(certificate).read_bytes(), Path(key).read_bytes())]
            self._tls_paths = (certificate, key)
        self._addresses = list(tasks.values())
        self._tls_roots = None
        if tls_roots is not None:
            if tls is None:
                raise ValueError("tls_roots is for tasks that use TLS; pass tls or --tls too")
            self._tls_roots = Path(_arguments.local_path("tls_roots", tls_roots)).read_bytes()
        self._peers: Peers | None = None
        self._service: Service | None = None
        self._listener: Listener | None = None
        self._has_stuck_calls = False
        self._watcher: Watcher | None = None
        self._watching: threading.Thread | None = None
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._is_stopping = threading.Event()
        self._has_stopped = threading.Event()
        if _arguments.flag("start", start):
            self.start()

    @classmethod
    def create_local_server(cls, source: BoxWrapper | Table | AnyPath, **options: Any) -> Self:
        """The one task of its cluster, on a free loopback port. The keywords are the class's."""
        return cls(ServerDef({"local": ["127.0.0.1:0"]}, "local"), source, **options)

    @property
    def target(self) -> str:
        """What a `Client` takes. Once started, it has the real port in place of 0."""
        return f"{'grpc+tls' if self._certificates else 'grpc'}://{self._host}:{self._port}"

    @property
    def http_url(self) -> str | None:
        """Where HTTP is served, with the real port once started. `None` without `http_port`."""
        if self._http_port is None:
            return None
        return f"{'https' if self._certificates else 'http'}://{self._host}:{self._http_port}"

    def start(self) -> None:
        """Loads the model, and listens. It does nothing if the server is running."""
        import pyarrow as pa

        from boxps.serving._scorer import Scorer
        from boxps.serving._service import Service

        self._check_process()
        with self._lock:
            if self._is_stopping.is_set():
                raise StateError(
                    "a server that has been stopped cannot start again; make a new one"
                )
            if self._service is not None:
                return
            self._check_port(self._port)
            if self._http_port is not None:
                self._check_port(self._http_port)
            source = (
                self._source
                if isinstance(self._source, LiveTables)
                else Watcher(self._source, self._partition, self._threads, self._poll_seconds)
            )
            self._peers = self._connect_to_peers()
            scorer = Scorer(source, self._peers)
            try:
                service = Service(
                    self.target, scorer, self._partition, self._token, self._certificates
                )
            except (OSError, pa.ArrowException) as error:
                self._check_port(self._port)
                raise OSError(
                    f"cannot serve on {self.target}; is its TLS key valid? {error}"
                ) from None
            try:
                self._start_http(scorer)
            except BaseException:
                service.shutdown()
                raise
            self._service = _forks.register(service)
            self._port = service.port
            # This also keeps it alive, and gRPC's threads must not outlive Python.
            atexit.register(self.stop)
            if isinstance(source, Watcher):
                self._watcher = source
                self._watching = threading.Thread(
                    target=self._watch, args=[source, scorer], daemon=True
                )
                self._watching.start()

    def stop(self) -> None:
        """Takes no more calls, and gives those running 20 seconds to finish. It may be repeated."""
        if os.getpid() != self._process:
            return
        with self._lock:
            self._is_stopping.set()
            if self._watcher is not None:
                self._watcher.wake()
            deadline = time.monotonic() + _GRACE_SECONDS
            # HTTP ends first, since other tasks that are draining still pull from this one.
            has_drained = self._listener is None or self._listener.stop(_GRACE_SECONDS)
            if self._service is not None:
                closing = threading.Thread(target=self._service.shutdown, daemon=True)
                try:
                    closing.start()
                    closing.join(max(deadline - time.monotonic(), _LEAST_GRACE_SECONDS))
                except RuntimeError:
                    # From 3.12, Python starts no thread once it is exiting.
                    self._service.shutdown()
                self._has_stuck_calls = closing.is_alive() or not has_drained
            if self._watching is not None:
                self._watching.join()
            if self._peers is not None:
                self._peers.close()
                self._peers = None
            self._service = self._listener = self._watcher = self._watching = None
            atexit.unregister(self.stop)
            self._has_stopped.set()

    def join(self) -> None:
        """Waits until another thread has stopped the server. Ctrl-C ends the wait."""
        self._check_process()
        # A signal that another thread takes would not end a wait with no limit.
        while not self._has_stopped.wait(0.2):
            pass

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        task, tasks = self._partition
        return f"<boxps.Server at {self.target}, task {task} of {tasks}>"

    def _is_idle(self) -> bool:
        return self._has_stopped.is_set() and not self._has_stuck_calls

    def _connect_to_peers(self) -> "Peers | None":
        from boxps.serving._peers import Peers

        if self._partition.tasks == 1 or isinstance(self._source, LiveTables):
            return None
        scheme = self.target.partition("://")[0]
        targets = [f"{scheme}://{address}" for address in self._addresses]
        return Peers(targets, self._partition, self._token, self._tls_roots)

    def _watch(self, watcher: Watcher, scorer: "Scorer") -> None:
        while True:
            watcher.wait(self._poll_seconds)
            try:
                scorer.check_keys()
            # It only warns, and must not keep the server from its next version.
            except Exception:
                _log.exception("the check of unknown keys has failed")
            if self._is_stopping.is_set():
                return
            watcher.refresh()

    def _start_http(self, scorer: "Scorer") -> None:
        if self._http_port is None:
            return
        from boxps.serving._http.listener import Listener, tls_context

        try:
            scorer.signature()
        except StateError as error:
            _log.warning("HTTP requests for predictions will be refused: %s", error)
        tls = None if self._tls_paths is None else tls_context(*self._tls_paths)
        sockets = self._listen(self._http_port)
        self._http_port = sockets[0].getsockname()[1]
        self._listener = Listener(sockets, tls, scorer, self._name, self._token, self._threads)

    def _resolve(self, port: int) -> list[Any]:
        try:
            return socket.getaddrinfo(self._host.strip("[]"), port, type=socket.SOCK_STREAM)
        except socket.gaierror as error:
            raise ValueError(f"the host {self._host!r} is unknown: {error.strerror}") from None

    def _listen(self, port: int) -> list[socket.socket]:
        """On one port of each of the host's addresses that this machine has."""
        sockets: list[socket.socket] = []
        failures = []
        for family, *_, (host, _, *scope) in dict.fromkeys(self._resolve(port)):
            address = (host, sockets[0].getsockname()[1] if sockets else port, *scope)
            # As with gRPC, this one stands for IPv4's addresses too.
            is_dual = host == "::" and socket.has_dualstack_ipv6()
            try:
                sockets.append(
                    socket.create_server(
                        address, family=family, backlog=_BACKLOG, dualstack_ipv6=is_dual
                    )
                )
            except OSError as error:
                failures.append(error.errno or errno.EINVAL)
        if errno.EADDRINUSE in failures or not sockets:
            for one in sockets:
                one.close()
            code = errno.EADDRINUSE if errno.EADDRINUSE in failures else failures[0]
            raise OSError(code, os.strerror(code), f"{self._host}:{port}")
        return sockets

    def _check_port(self, port: int) -> None:
        """gRPC would not say why it failed, and is content with one of a name's addresses."""
        for one in self._listen(port):
            one.close()

    def _check_process(self) -> None:
        _forks.check()
        if os.getpid() != self._process:
            raise StateError("a server cannot be used in a forked child")


def _checked_http_port(port: int | None, flight_port: int, name: str) -> int | None:
    if port is None:
        if name != _http.DEFAULT_NAME:
            raise ValueError("a name is only used over HTTP; pass http_port or --http too")
        return None
    port = _arguments.integer("the HTTP port", port, 0, MAX_PORT)
    if port == flight_port != 0:
        raise ValueError(f"HTTP needs a port of its own, and Flight has {port}")
    _http.check_libraries()
    return port


def _as_source(source: BoxWrapper | Table | AnyPath) -> LiveTables | Location:
    if isinstance(source, BoxWrapper | Table):
        tables = source.tables if isinstance(source, BoxWrapper) else {DEFAULT_TABLE: source}
        handle_of(tables[DEFAULT_TABLE]).check_not_sharded("a server")
        return LiveTables(TableRows(tables))
    folder = locate(source, "source")
    # A link is left as it is, since it may be pointed elsewhere.
    return locate(Path(folder.path).absolute()) if folder.site is None else folder


def has_stopped_cleanly(server: Server) -> bool:
    """Whether `stop` has finished, with no call still running."""
    return server._is_idle()  # noqa: SLF001  It is not public.
