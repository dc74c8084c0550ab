"""Finds torch's default process group, and starts one if there is none."""

import atexit
import contextlib
import datetime
import os
import re
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store, TCPStore  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous as torch_rendezvous

from boxps import _arguments
from boxps._distributed import address, rendezvous
from boxps.errors import DeviceError, RankError, StateError

# Headers travel by Gloo either way, so that reading one does not wait for the GPU.
_BACKENDS = {None: "gloo", "gloo": "gloo", "nccl": "cpu:gloo,cuda:nccl"}
_TORCHRUN = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
# Gloo's clock counts nanoseconds in 64 bits.
_LONGEST_SECONDS = 1e9

_starting = threading.Lock()
# That of the group which was started here.
_stores: list[Store] = []


def deadline() -> datetime.timedelta:
    """How long a rank waits for another."""
    text = os.environ.get("BOXPS_RANK_TIMEOUT", "600")
    with contextlib.suppress(ValueError):
        if (seconds := float(text)) > 0:
            # Torch rounds down to milliseconds, and takes 0 for no limit.
            return datetime.timedelta(seconds=min(max(seconds, 0.001), _LONGEST_SECONDS))
    raise ValueError(f"BOXPS_RANK_TIMEOUT must be a positive number of seconds, not {text!r}")


@contextlib.contextmanager
def reporting(operation: str) -> Iterator[None]:
    """Turns a failure of torch.distributed into a `RankError` of one line."""
    try:
        yield
    except RuntimeError as error:
        line = str(error).strip().partition("\n")[0]
        cause = re.sub(r"\[[^]]*\.(cc|cpp|h|hpp):\d+\]\s*", "", line).partition(". ")[0]
        raise RankError(f"{operation} failed: {cause or type(error).__name__}") from None


def join() -> None:
    """Starts a Gloo group from torchrun's environment, unless a default group is running."""
    _start(_torchrun_store, None)


def is_first_to(event: str) -> bool:
    """Whether no other rank of this machine has got there before. It waits for none."""
    with contextlib.suppress(RuntimeError):
        return all(store.add(f"{event}/{socket.gethostname()}", 1) == 1 for store in _stores)
    return True


def find(
    group: dist.ProcessGroup | None = None,
    *,
    addr: str | None = None,
    port: int | None = None,
    rank: int | None = None,
    nr_devices: int | None = None,
    backend: str | None = None,
) -> dist.ProcessGroup:
    """The group that these fields of an operator describe."""
    if addr is not None:
        _arguments.instance("addr", addr, str)
    if port is not None:
        port = _arguments.integer("port", port, 1, 65535)
    if nr_devices is not None:
        nr_devices = _arguments.integer("nr_devices", nr_devices, 1, 2**31 - 1)
    if rank is not None:
        rank = _arguments.integer("rank", rank, 0, (nr_devices or 2**31) - 1)
    if backend is not None and _arguments.instance("backend", backend, str) not in _BACKENDS:
        raise ValueError(f"backend must be 'gloo' or 'nccl', not {backend!r}")

    if group is None:
        if not dist.is_initialized():
            if addr is None and port is None:
                _start(_torchrun_store, backend)
            else:
                _start(lambda: _store_at(addr, port, rank, nr_devices), backend)
        group = dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a ProcessGroup that has this rank, not {group!r}")

    if rank is not None and rank != group.rank():
        raise ValueError(f"rank is {rank}, but this process is rank {group.rank()} of its group")
    if nr_devices is not None and nr_devices != group.size():
        raise ValueError(f"nr_devices is {nr_devices}, but the group has {group.size()} rank(s)")
    if backend is not None and backend not in (running := dist.get_backend_config(group)):
        raise ValueError(f"backend is {backend!r}, but the group runs on {running!r}")
    return group


def _torchrun_store() -> tuple[Store, int, int]:
    if missing := [name for name in _TORCHRUN if not os.environ.get(name)]:
        raise StateError(
            f"no process group is running, and {missing[0]} is not set: start the script with "
            "torchrun, or give a CollectiveComm its addr, port, rank and nr_devices"
        )
    rank, ranks, host, port = (os.environ[name] for name in _TORCHRUN)
    # Older torch would put the count of restarts in each key, though machines may differ in it.
    if _agent_listens_on(int(port)):
        return TCPStore(host, int(port), timeout=deadline()), int(rank), int(ranks)
    store, _, _ = next(torch_rendezvous("env://", timeout=deadline()))
    return store, int(rank), int(ranks)


def _agent_listens_on(port: int) -> bool:
    names = ("TORCHELASTIC_USE_AGENT_STORE", "MASTER_PORT")
    return [os.environ.get(name) for name in names] == ["True", str(port)]


def _store_at(
    addr: str | None, port: int | None, rank: int | None, ranks: int | None
) -> tuple[Store, int, int]:
    if rank is None and "RANK" in os.environ:
        rank = int(os.environ["RANK"])
    if ranks is None and "WORLD_SIZE" in os.environ:
        ranks = int(os.environ["WORLD_SIZE"])
    if addr is None or port is None or rank is None or ranks is None:
        given = {"addr": addr, "port": port, "rank": rank, "nr_devices": ranks}
        missing = " and ".join(name for name, value in given.items() if value is None)
        raise ValueError(f"no process group is running, and starting one needs {missing} too")
    _arguments.integer("rank", rank, 0, ranks - 1)

    family, host = address.resolve(addr)
    # Gloo has sockets of its own, by default wherever the machine's name points.
    if "GLOO_SOCKET_IFNAME" not in os.environ:
        os.environ["GLOO_SOCKET_IFNAME"] = address.interface_towards(family, host, port)
    if rank != 0 or _agent_listens_on(port):
        return TCPStore(host, port, timeout=deadline()), rank, ranks
    timeout = deadline()
    try:
        # Torch's store listens on every interface, unless it is handed a socket.
        listener = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise RankError(f"rank 0 cannot listen on {addr}:{port}: {error.strerror}") from None
    return store_on(listener, timeout), rank, ranks


def store_on(listener: socket.socket, timeout: datetime.timedelta, **options: Any) -> TCPStore:
    """A store's server, which takes the socket over."""
    host, port = listener.getsockname()[:2]
    options |= {"wait_for_workers": False, "master_listen_fd": listener.detach()}
    try:
        return TCPStore(host, port, None, True, timeout, **options)
    except NotImplementedError:
        # Before torch 2.8 only its older server takes a socket, and from 2.16 that one is gone.
        return TCPStore(host, port, None, True, timeout, use_libuv=False, **options)


def _start(connect: Callable[[], tuple[Store, int, int]], backend: str | None) -> None:
    with _starting, reporting("starting the process group"):
        if dist.is_initialized():
            return
        if backend == "nccl" and not (torch.cuda.is_available() and dist.is_nccl_available()):
            raise DeviceError("backend is 'nccl', but torch has no GPU or no NCCL")
        store, rank, ranks = connect()
        # Dead ranks, and a group that the user has destroyed, leave their addresses in the store.
        store = PrefixStore("boxps", store)
        store = PrefixStore(rendezvous.fresh_prefix(store, rank, ranks, deadline()), store)
        dist.init_process_group(
            _BACKENDS[backend], store=store, rank=rank, world_size=ranks, timeout=deadline()
        )
        _stores[:] = [store]
        atexit.register(_leave, os.getpid())


def _leave(pid: int) -> None:
    # A forked child has none of the group's threads, and would wait for them.
    if os.getpid() == pid and dist.is_initialized():
        backends = backends_of(dist.group.WORLD)
        dist.destroy_process_group()
        backends.clear()


def backends_of(group: Any) -> list[object]:
    """To be kept until the group has been destroyed.

    In older torch a group waits for Gloo's threads while it holds the GIL, which one of them may
    need to free a tensor. A back end that is freed on its own lets go of the GIL.
    """
    return [group._get_backend(device) for device in group._device_types]  # noqa: SLF001  Torch's only way.
