"""The wrappers of this process, for datasets that were made without one."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from boxps._engine.engine import Engine
from boxps.errors import StateError

Wrapper = TypeVar("Wrapper")

is_forked = False

_lock = threading.RLock()
_wrappers: weakref.WeakKeyDictionary[Any, Engine] = weakref.WeakKeyDictionary()


def add(box: object, engine: Engine) -> None:
    with _lock:
        _wrappers[box] = engine


def discard(box: object) -> None:
    with _lock:
        _wrappers.pop(box, None)


def only(make: Callable[[], Wrapper]) -> Wrapper:
    """The one that is open, or if there is none, a new one."""
    with _lock:
        candidates: list[Wrapper] = [
            box for box, engine in _wrappers.items() if engine.native.is_usable
        ]
        if len(candidates) > 1:
            raise StateError(
                f"{len(candidates)} BoxWrappers are open, so the dataset must be told which to "
                "use: make it with BoxPSDataset(box), or finalize() the others"
            )
        return candidates[0] if candidates else make()


def _forget_parent() -> None:
    global is_forked, _lock, _wrappers
    is_forked = True
    _lock = threading.RLock()
    _wrappers = weakref.WeakKeyDictionary()


os.register_at_fork(after_in_child=_forget_parent)
