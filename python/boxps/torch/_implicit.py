"""The two places where the package guesses at a user's program, both only on several ranks.

Programs rely on them, so they stay; new code should not build on them. Each has an explicit way:

- A dense optimizer that steps by itself gets its gradients averaged through torch's global
  optimizer hook. `SparseOptimizer(box, dense)` needs no hook.
- The modules of a model that is a function are found in its closure and globals, so that they
  start alike on all ranks. A model that is an `nn.Module` needs no search.
"""

import functools
import inspect
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from boxps._batch import Batch
from boxps._engine.engine import Engine
from boxps.torch import _replicas


class _Thread(threading.local):
    def __init__(self) -> None:
        # The sharded wrappers that it has pulled from, by their id, with the latest last.
        self.engines: weakref.WeakValueDictionary[int, Engine] = weakref.WeakValueDictionary()
        self.is_averaged = False


_thread = _Thread()
_started: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def note_pull(engine: Engine) -> None:
    """From here on, any optimizer that steps on this thread is averaged with these batches."""
    _install()
    _thread.engines[id(engine)] = _thread.engines.pop(id(engine), engine)


@contextmanager
def already_averaged() -> Iterator[None]:
    """For a step whose gradients are those of all ranks already."""
    _thread.is_averaged = True
    try:
        yield
    finally:
        _thread.is_averaged = False


def has_own_sparse_step(optimizer: Optimizer) -> bool:
    """Whether it is a `SparseOptimizer`, or a framework's wrapper of one."""
    return hasattr(optimizer, "_sparse_step")


@functools.cache
def _install() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, *_: object) -> None:
    if _thread.is_averaged or has_own_sparse_step(optimizer):
        return
    for engine in reversed(list(_thread.engines.values())):
        if batches := engine.tape.batches() or engine.tape.stepped:
            _average(optimizer, engine, batches)
            return


def _average(optimizer: Optimizer, engine: Engine, batches: set[Batch]) -> None:
    parameters = _replicas.parameters_of(optimizer)
    if optimizer not in _started:
        _replicas.broadcast_from_root(engine.ranks, parameters)
        _started.add(optimizer)
    _replicas.average(engine.ranks, _replicas.share_of(batches, engine.ranks), parameters, [], [])


def modules_of(model: object) -> Iterator[nn.Module]:
    """The model if it is a module, or else the modules that it refers to, in a fixed order."""
    return _modules_of(model, set())


def _modules_of(model: object, seen: set[int]) -> Iterator[nn.Module]:
    if id(model) in seen:
        return
    seen.add(id(model))
    named: list[object] = []
    if isinstance(model, nn.Module):
        yield model
    elif isinstance(model, functools.partial):
        named = [model.func, *model.args, *model.keywords.values()]
    elif inspect.ismethod(model):
        named = [model.__self__, model.__func__]
    elif inspect.isfunction(model):
        named = [*(model.__defaults__ or ()), *_variables_of(model)]
    for value in named:
        # Another file's function is a library's, and not a part of the model.
        home = value.__module__ if inspect.isfunction(value) else None
        if home is None or home == getattr(model, "__module__", home):
            yield from _modules_of(value, seen)


def _variables_of(function: Any) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):
            yield cell.cell_contents
    yield from (function.__globals__.get(name) for name in function.__code__.co_names)
