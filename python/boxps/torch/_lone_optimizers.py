"""Averages the gradients of a dense optimizer that steps by itself, beside a sharded table.

A loop with `embedding.step()` and `optimizer.step()` then needs no change to run on several ranks.
"""

import functools
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from boxps._batch import Batch
from boxps.torch import _replicas
from boxps.wrapper import BoxWrapper


class _Thread(threading.local):
    def __init__(self) -> None:
        # The sharded wrappers that it has pulled from, by their id, with the latest last.
        self.boxes: weakref.WeakValueDictionary[int, BoxWrapper] = weakref.WeakValueDictionary()
        self.is_averaged = False


_thread = _Thread()
_started: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def follow(box: BoxWrapper) -> None:
    _install()
    _thread.boxes[id(box)] = _thread.boxes.pop(id(box), box)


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
    if _thread.is_averaged:
        return
    for box in reversed(list(_thread.boxes.values())):
        if batches := box._tape.batches() or box._tape.stepped:
            _average(optimizer, box, batches)
            return


def _average(optimizer: Optimizer, box: BoxWrapper, batches: set[Batch]) -> None:
    parameters = _replicas.parameters_of(optimizer)
    if optimizer not in _started:
        _replicas.copy_from_first(box._ranks, parameters)
        _started.add(optimizer)
    _replicas.average(box._ranks, _replicas.share_of(batches, box._ranks), parameters, [], [])
