"""One registry of functions for the whole process, which the core calls by id.

`set_hook(event, id)`, on a dataset or a wrapper, attaches one.
`docs/guide/hooks.md` lists the events.
"""

import atexit
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from boxps import _arguments, _core

__all__ = ["call", "get", "register", "unregister"]


def register(unique_id: int | str, fn: Callable[..., Any]) -> None:
    """Gives `fn` an id, a uint64 or a string. A function that had it is replaced with a warning."""
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {type(fn).__name__}")
    if _core.register_hook(_arguments.hook_id(unique_id), fn) is not None:
        warnings.warn(f"hook {unique_id!r} was already registered, and is replaced", stacklevel=2)


def get(unique_id: int | str) -> Callable[..., Any]:
    """The function with this id. Raises `KeyError` if there is none."""
    return _core.get_hook(_arguments.hook_id(unique_id))


def unregister(unique_id: int | str) -> None:
    """Frees the id. Raises `KeyError` if no function has it."""
    _core.unregister_hook(_arguments.hook_id(unique_id))


def call(unique_id: int | str, args: Iterable[Any], n_outputs: int) -> tuple[Any, ...]:
    """Calls the function with `args`, and returns a tuple of its `n_outputs` outputs.

    It may return a tuple or a list, a bare value for one output, or `None` for none. Any output may
    itself be `None`. Another number of outputs raises `ValueError`.
    """
    return _core.call_hook(
        _arguments.hook_id(unique_id),
        tuple(_arguments.items("args", args)),
        _arguments.integer("n_outputs", n_outputs, 0),
    )


atexit.register(_core.stop_background_hooks)
