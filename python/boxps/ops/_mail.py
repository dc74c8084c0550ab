"""Messages between two ranks. They travel in order, and wait at the receiver until asked for.

Tags would not do for keys: two keys could share one, and NCCL ignores them.
"""

import atexit
import collections
import os
import queue
import sys
import threading
import weakref

import torch
import torch.distributed as dist
from torch import Tensor

from boxps.errors import RankError
from boxps.ops import _wire, _world

# Keeps these messages apart from the script's own, on Gloo.
_TAG = 0x626F78

Message = tuple[_wire.Header, Tensor]


class _Outbox:
    """Holds what was sent until it has left. Gloo tells that only to a thread that waits."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pending: queue.Queue[tuple[str, list[dist.Work]]] = queue.Queue()
        self._failures: collections.deque[RankError] = collections.deque(maxlen=1)
        self._pid: int | None = None

    def send(self, group: dist.ProcessGroup, rank: int, parts: list[Tensor], name: str) -> None:
        with self._lock, _world.reporting(name):
            if self._pid is None:
                self._pid = os.getpid()
                threading.Thread(target=self._watch, name="boxps-send", daemon=True).start()
                # Registered after the group's own exit, and so run before it.
                atexit.register(self._flush)
            self._pending.put((name, [group.send([part], rank, _TAG) for part in parts]))

    def raise_failure(self) -> None:
        if self._failures:
            raise self._failures.pop()

    def _watch(self) -> None:
        while True:
            self._await(*self._pending.get())
            self._pending.task_done()

    def _await(self, name: str, works: list[dist.Work]) -> None:
        try:
            with _world.reporting(name):
                while works:
                    works.pop(0).wait()
        except RankError as error:
            self._failures.append(RankError(str(error)))
        # These must go before the exit is told, or they would be freed as Python shuts down.
        works.clear()

    def _flush(self) -> None:
        # A rank that dies of an exception must not keep the others waiting.
        if os.getpid() == self._pid and not hasattr(sys, "last_value"):
            self._pending.join()
            self.raise_failure()


class _Inbox:
    """What one rank has sent to this one. Threads take turns to read for each other."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._is_reading = False
        self._held: dict[str, collections.deque[Message]] = {}

    def take(self, group: dist.ProcessGroup, rank: int, subject: str, name: str) -> Message:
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
                message = _read(group, rank, name)
            finally:
                with self._changed:
                    if message is not None:
                        arrived = message[0].subject
                        self._held.setdefault(arrived, collections.deque()).append(message)
                    self._is_reading = False
                    self._changed.notify_all()


def _read(group: dist.ProcessGroup, rank: int, name: str) -> Message:
    device = _wire.carrier(group, _wire.CPU)
    encoded = torch.empty(_wire.HEADER_BYTES, dtype=torch.uint8, device=device)
    with _world.reporting(name):
        group.recv([encoded], rank, _TAG).wait()
    header = _wire.Header.decode(encoded, name)
    assert header.dtype is not None
    assert header.shape is not None
    device = torch.device("cuda") if header.is_on_gpu else _wire.CPU
    tensor = torch.empty(header.shape, dtype=getattr(torch, header.dtype), device=device)
    with _world.reporting(name):
        group.recv([_wire.raw(tensor)], rank, _TAG).wait()
    return header, tensor


_outbox = _Outbox()
_inboxes: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[int, _Inbox]] = (
    weakref.WeakKeyDictionary()
)


def send(group: dist.ProcessGroup, rank: int, message: Message, name: str) -> None:
    """Returns at once, so that two ranks can both send first. The tensor must stay as it is."""
    _outbox.raise_failure()
    header, tensor = message
    encoded = header.encode().to(_wire.carrier(group, _wire.CPU))
    _outbox.send(group, rank, [encoded, _wire.raw(tensor)], name)


def receive(group: dist.ProcessGroup, rank: int, subject: str, name: str) -> Message:
    """The oldest message from that rank with this subject."""
    _outbox.raise_failure()
    inbox = _inboxes.setdefault(group, {}).setdefault(rank, _Inbox())
    return inbox.take(group, rank, subject, name)
