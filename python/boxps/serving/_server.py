"""`Server`: its address, its safety, and its life from start to stop."""

import atexit
import errno
import ipaddress
import os
import socket
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from boxps import _arguments
from boxps._data.fs.paths import AnyPath, Location, locate
from boxps._slot import DEFAULT_TABLE
from boxps._table import Table, handle_of
from boxps.errors import StateError
from boxps.serving import _forks, _wire
from boxps.serving._definition import ServerDef, split_address, tasks_of
from boxps.serving._rows import TableRows
from boxps.serving._served import KeyPartition, LiveTables
from boxps.serving._watcher import Watcher
from boxps.wrapper import BoxWrapper

if TYPE_CHECKING:
    from boxps.serving._peers import Peers
    from boxps.serving._service import Service

# A client that never reads its reply must not keep a server alive.
_GRACE_SECONDS = 20


class Server:
    """Serves one task's part of live tables or of a saved model, over Arrow Flight.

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
        threads: For loading and pulling; all cores by default.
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
        is_loopback = all(
            ipaddress.ip_address(found[4][0]).is_loopback for found in self._resolve()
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
        if tls is not None:
            if len(paths := _arguments.items("tls", tls)) != 2:
                raise ValueError("tls must be the paths of a certificate and of its key")
            certificate, key = (_arguments.local_path("each of tls", path) for path in paths)
            self._certificates = [(Path(certificate).read_bytes(), Path(key).read_bytes())]
        self._addresses = list(tasks.values())
        self._tls_roots = None
        if tls_roots is not None:
            if tls is None:
                raise ValueError("tls_roots is for tasks that use TLS; pass tls or --tls too")
            self._tls_roots = Path(_arguments.local_path("tls_roots", tls_roots)).read_bytes()
        self._peers: Peers | None = None
        self._service: Service | None = None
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
            self._check_port()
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
                self._check_port()
                raise OSError(
                    f"cannot serve on {self.target}; is its TLS key valid? {error}"
                ) from None
            self._service = _forks.register(service)
            self._port = service.port
            # This also keeps it alive, and gRPC's threads must not outlive Python.
            atexit.register(self.stop)
            if isinstance(source, Watcher):
                self._watcher = source
                self._watching = threading.Thread(target=self._watch, args=[source], daemon=True)
                self._watching.start()

    def stop(self) -> None:
        """Takes no more calls, and gives those running 20 seconds to finish. It may be repeated."""
        if os.getpid() != self._process:
            return
        with self._lock:
            self._is_stopping.set()
            if self._watcher is not None:
                self._watcher.wake()
            if self._service is not None:
                closing = threading.Thread(target=self._service.shutdown, daemon=True)
                try:
                    closing.start()
                    closing.join(_GRACE_SECONDS)
                except RuntimeError:
                    # From 3.12, Python starts no thread once it is exiting.
                    self._service.shutdown()
                self._has_stuck_calls = closing.is_alive()
            if self._watching is not None:
                self._watching.join()
            if self._peers is not None:
                self._peers.close()
                self._peers = None
            self._service = self._watcher = self._watching = None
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

    def _watch(self, watcher: Watcher) -> None:
        while True:
            watcher.wait(self._poll_seconds)
            if self._is_stopping.is_set():
                return
            watcher.refresh()

    def _resolve(self) -> list[Any]:
        try:
            return socket.getaddrinfo(self._host.strip("[]"), self._port, type=socket.SOCK_STREAM)
        except socket.gaierror as error:
            raise ValueError(f"the host {self._host!r} is unknown: {error.strerror}") from None

    def _check_port(self) -> None:
        """gRPC would not say why it failed, and is content with one of a name's addresses."""
        failures = []
        for family, *_, address in (addresses := self._resolve()):
            try:
                socket.create_server(address, family=family).close()
            except OSError as error:
                failures.append(error.errno or errno.EINVAL)
        if errno.EADDRINUSE in failures or len(failures) == len(addresses):
            code = errno.EADDRINUSE if errno.EADDRINUSE in failures else failures[0]
            raise OSError(code, os.strerror(code), f"{self._host}:{self._port}")

    def _check_process(self) -> None:
        _forks.check()
        if os.getpid() != self._process:
            raise StateError("a server cannot be used in a forked child")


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
