"""A Gloo link between two ranks of a group that has only NCCL."""

import threading

import torch.distributed as dist
from torch.distributed import PrefixStore, Store, TCPStore  # type: ignore[attr-defined]
from torch.distributed.distributed_c10d import _get_default_store

from boxps._distributed import rendezvous, world


class Pair:
    """Only these two ranks take part in making it, whereas all would in `dist.new_group`."""

    def __init__(self, own: int, other: int) -> None:
        self._store = PrefixStore(f"boxps/pair/{sorted([own, other])}", _get_default_store())
        self._rank = int(own > other)
        self._connecting = threading.Lock()
        self._link: dist.ProcessGroupGloo | None = None

    def connect(self) -> tuple[dist.ProcessGroupGloo, int]:
        """The link, and the other's rank in it. The first call waits for the other's first."""
        with self._connecting:
            if self._link is None:
                timeout = world.deadline()
                prefix = rendezvous.fresh_prefix(self._store, self._rank, 2, timeout)
                store = PrefixStore(prefix, self._own_connection())
                self._link = dist.ProcessGroupGloo(store, self._rank, 2, timeout)
            return self._link, 1 - self._rank

    def _own_connection(self) -> Store:
        """Gloo's wait holds up a connection's other users, which in a ring of pairs deadlocks."""
        store: Store = self._store
        while isinstance(store, PrefixStore):
            store = store.underlying_store
        if isinstance(store, TCPStore):
            return TCPStore(store.host, store.port, timeout=world.deadline())
        return store
