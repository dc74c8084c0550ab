"""Averages the gradients of a dense optimizer that steps by itself, beside a sharded table.

A loop with `embedding.step()` and `optimizer.step()` then needs no change to run on several ranks.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from boxps.torch import _replicas
from boxps.wrapper import BoxWrapper


class _Thread(threading.local):
    # The sharded wrapper that it has pulled from last.
    box: Callable[[], BoxWrapper | None] = staticmethod(lambda: None)
    is_averaged = False


_thread = _Thread()
_started: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def follow(box: BoxWrapper) -> None:
    _install()
    _thread.box = weakref.ref(box)


@contextmanager
def averaged() -> Iterator[None]:
    """For a step whose gradients are those of all ranks already."""
    _thread.is_averaged = True
    try:
        yield
    finally:
        _thread.is_averaged = False


@functools.cache
def _install() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, *_: object) -> None:
    if _thread.is_averaged or (box := _thread.box()) is None:
        return
    if not (batches := box._tape.batches() or box._tape.stepped):
        return
    parameters = _replicas.parameters_of(optimizer)
    if optimizer not in _started:
        _replicas.copy_from_first(box._ranks, parameters)
        _started.add(optimizer)
    _replicas.average(box._ranks, _replicas.share_of(batches, box._ranks), parameters, [], [])
