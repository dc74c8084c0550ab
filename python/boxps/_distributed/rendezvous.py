"""Lets ranks find each other through a store that may hold what dead ranks have left there.

Torchrun's store outlives a restart. Its count of restarts is no guide, since each machine has its
own: a rank may crash twice on one while the other's are still waiting.
"""

import datetime
import math
import secrets
import time
from collections.abc import Iterator

from torch.distributed import Store  # type: ignore[attr-defined]

# Rank 0 then calls again, so that the answer of a rank that has died since does not count.
_CALL_SECONDS = 2.0
_LONGEST_PAUSE_SECONDS = 0.1


def fresh_prefix(store: Store, rank: int, ranks: int, timeout: datetime.timedelta) -> str:
    """The same on all ranks, and never used before. It waits until all are there.

    It never waits within the store, so Ctrl-C works, and so do other threads' calls to the store.
    """
    return _call(store, ranks, timeout) if rank == 0 else _answer(store, rank, timeout)


def _call(store: Store, ranks: int, timeout: datetime.timedelta) -> str:
    called_at = -math.inf
    absent = 1
    for now in _polls(timeout):
        if now - called_at > _CALL_SECONDS:
            call = secrets.token_hex(8)
            called_at = now
            tickets = list[str]()
            store.set("call", call)
        for rank in range(1 + len(tickets), ranks):
            answered, _, ticket = _read(store, f"answer/{rank}").partition(" ")
            if answered != call:
                # Right after a call, nobody has had the time to answer.
                absent = rank if now - called_at > _CALL_SECONDS / 4 else absent
                break
            tickets.append(ticket)
        else:
            for ticket in tickets:
                store.set(f"start/{ticket}", call)
            return call
    raise RuntimeError(f"rank {absent} has not come within {timeout.total_seconds():g} seconds")


def _answer(store: Store, rank: int, timeout: datetime.timedelta) -> str:
    # Only a rank 0 that has seen this very process can have written under it.
    ticket = secrets.token_hex(8)
    answered = ""
    for _ in _polls(timeout):
        if prefix := _read(store, f"start/{ticket}"):
            return prefix
        if (call := _read(store, "call")) != answered:
            store.set(f"answer/{rank}", f"{call} {ticket}")
            answered = call
    raise RuntimeError(f"not all ranks have come within {timeout.total_seconds():g} seconds")


def _read(store: Store, key: str) -> str:
    return store.get(key).decode() if store.check([key]) else ""


def _polls(timeout: datetime.timedelta) -> Iterator[float]:
    end = time.monotonic() + timeout.total_seconds()
    pause = 0.001
    while (now := time.monotonic()) < end:
        yield now
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
