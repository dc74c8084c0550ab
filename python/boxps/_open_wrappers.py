"""The wrappers of this process, for datasets that were made without one."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from boxps.errors import StateError

if TYPE_CHECKING:
    from boxps.wrapper import BoxWrapper

is_forked = False

_lock = threading.RLock()
_wrappers: weakref.WeakSet[BoxWrapper] = weakref.WeakSet()


def add(box: BoxWrapper) -> None:
    with _lock:
        _wrappers.add(box)


def only(make: Callable[[], BoxWrapper]) -> BoxWrapper:
    """The one that is open, or if there is none, a new one."""
    with _lock:
        candidates = [box for box in _wrappers if box._native.is_usable]
        if len(candidates) > 1:
            raise StateError(
                f"{len(candidates)} BoxWrappers are open, so the dataset must be told which to "
                "use: make it with BoxPSDataset(box), or finalize() the others"
            )
        return candidates[0] if candidates else make()


def _forget_parent() -> None:
    global is_forked, _lock, _wrappers
    is_forked, _lock, _wrappers = True, threading.RLock(), weakref.WeakSet()


os.register_at_fork(after_in_child=_forget_parent)
