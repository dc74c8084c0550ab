"""gRPC's threads do not survive a fork, so a child can neither use it nor clean up after it."""

import ctypes
import os
import weakref
from typing import Any, TypeVar

from boxps.errors import StateError

T = TypeVar("T")

_made: weakref.WeakSet[Any] = weakref.WeakSet()
_first_user: int | None = None


def is_in_child() -> bool:
    return _first_user not in (None, os.getpid())


def check() -> None:
    if is_in_child():
        raise StateError(
            "this process was forked after a Server or Client had been used, so it cannot use one; "
            "fork before that, or start processes with 'spawn'"
        )


def register(flight_object: T) -> T:
    global _first_user
    _first_user = os.getpid()
    _made.add(flight_object)
    return flight_object


def _leak_all() -> None:
    for flight_object in _made:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(flight_object))
        # pyarrow would shut a server down at exit.
        for reference in weakref.getweakrefs(flight_object):
            if isinstance(reference.__callback__, weakref.finalize):
                reference.__callback__.detach()


os.register_at_fork(after_in_child=_leak_all)
