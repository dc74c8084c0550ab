"""Messages between two ranks. They travel in order, and wait at the receiver until asked for.

They always go by Gloo. A send on NCCL holds up all that follows it until it is received, so two
ranks that both sent first would deadlock. Tags would not do for keys, since two could share one.
"""

import atexit
import collections
import os
import queue
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from boxps._distributed import collectives, world
from boxps.errors import RankError
from boxps.ops import _wire
from boxps.ops._pair import Pair

# Keeps these messages apart from the script's own.
_TAG = 0x626F78

Message = tuple[_wire.Header, Tensor]
# Gives the sends to wait for.
Sends = Callable[[], list[dist.Work]]

_failures: collections.deque[RankError] = collections.deque(maxlen=1)


class _Outbox:
    """Holds what was sent until it has left. Gloo tells that only to a thread that waits."""

    def __init__(self) -> None:
        self._pending: queue.Queue[tuple[str, Sends]] = queue.Queue()
        self._pid: int | None = None

    def add(self, name: str, sends: Sends) -> None:
        if self._pid is None:
            self._pid = os.getpid()
            threading.Thread(target=self._watch, name="boxps-send", daemon=True).start()
            # Registered after the group's own exit, and so run before it.
            atexit.register(self._flush)
        self._pending.put((name, sends))

    def _watch(self) -> None:
        while True:
            self._await(*self._pending.get())
            self._pending.task_done()

    @staticmethod
    def _await(name: str, sends: Sends) -> None:
        works: list[dist.Work] = []
        try:
            with world.reporting(name):
                works = sends()
                while works:
                    works.pop(0).wait()
        except RankError as error:
            _failures.append(RankError(str(error)))
        # These must go before the exit is told, or they would be freed as Python shuts down.
        works.clear()

    def _flush(self) -> None:
        # A rank that dies of an exception must not keep the others waiting.
        if os.getpid() == self._pid and not hasattr(sys, "last_value"):
            self._pending.join()
            _raise_failure()


def _raise_failure() -> None:
    if _failures:
        raise _failures.pop()


class _Inbox:
    """What one rank has sent to this one. Threads take turns to read for each other."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._is_reading = False
        self._held: dict[str, collections.deque[Message]] = {}

    def take(self, subject: str, read: Callable[[], Message]) -> Message:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: subject in self._held or not self._is_reading)
                if messages := self._held.get(subject):
                    if len(messages) == 1:
                        del self._held[subject]
                    return messages.popleft()
                self._is_reading = True
            message = None
            try:
                message = read()
            finally:
                with self._changed:
                    if message is not None:
                        arrived = message[0].subject
                        self._held.setdefault(arrived, collections.deque()).append(message)
                    self._is_reading = False
                    self._changed.notify_all()


class _Peer:
    """The way to another rank: the group itself, or a pair if the group has no Gloo."""

    def __init__(self, group: dist.ProcessGroup, rank: int) -> None:
        self._rank = rank
        self.inbox = _Inbox()
        self._pair = None if _wire.carries(group, _wire.CPU) else Pair(group.rank(), rank)
        # A pair's sends start in its outbox, where another's must not hold them up.
        self._outbox = _outbox if self._pair is None else _Outbox()

    def send(self, group: dist.ProcessGroup, parts: list[Tensor], name: str) -> None:
        def start() -> list[dist.Work]:
            link, rank = self._link(group)
            return [link.send([part], rank, _TAG) for part in parts]

        with _lock, world.reporting(name):
            started = start() if self._pair is None else None
            self._outbox.add(name, start if started is None else lambda: started)

    def read(self, group: dist.ProcessGroup, name: str) -> Message:
        encoded = torch.empty(_wire.HEADER_BYTES, dtype=torch.uint8, device=_wire.CPU)
        with world.reporting(name):
            link, rank = self._link(group)
            link.recv([encoded], rank, _TAG).wait()
        header = _wire.Header.decode(encoded, name)
        assert header.dtype is not None
        assert header.shape is not None
        tensor = torch.empty(header.shape, dtype=getattr(torch, header.dtype), device=_wire.CPU)
        with world.reporting(name):
            link.recv([collectives.raw(tensor)], rank, _TAG).wait()
        return header, tensor

    def _link(self, group: dist.ProcessGroup) -> tuple[Any, int]:
        return (group, self._rank) if self._pair is None else self._pair.connect()


_lock = threading.Lock()
_outbox = _Outbox()
_peers: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[int, _Peer]] = weakref.WeakKeyDictionary()


def _peer(group: dist.ProcessGroup, rank: int) -> _Peer:
    _raise_failure()
    with _lock:
        peers = _peers.setdefault(group, {})
        if rank not in peers:
            peers[rank] = _Peer(group, rank)
        return peers[rank]


def send(group: dist.ProcessGroup, rank: int, message: Message, name: str) -> None:
    """Returns at once, so that two ranks can both send first. The tensor must stay as it is."""
    header, tensor = message
    _peer(group, rank).send(group, [header.encode(), collectives.raw(tensor)], name)


def receive(group: dist.ProcessGroup, rank: int, subject: str, name: str) -> Message:
    """The oldest message from that rank with this subject."""
    peer = _peer(group, rank)
    return peer.inbox.take(subject, lambda: peer.read(group, name))
