"""One step of a torch model on one rank of several."""

import functools
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from boxps._batch import Batch, Pull
from boxps._distributed.ranks import Deferred
from boxps.torch import _replicas
from boxps.torch._models import DNN, _Standardize
from boxps.torch._optimizer import Counts
from boxps.torch._stepper import TorchStepper
from boxps.trainer._steps import Model, Plan
from boxps.wrapper import BoxWrapper

# They call other ranks as they run.
_COLLECTIVE = (DNN, DistributedDataParallel, nn.SyncBatchNorm)


class ShardedStepper(TorchStepper):
    """A rank whose batch is empty does not run the model, which may not expect one. It still
    serves its rows, and takes its part in the update."""

    def __init__(self, model: Model, box: BoxWrapper, plan: Plan) -> None:
        super().__init__(model, box, plan)
        whole = nn.ModuleList(_modules_of(model, set()))
        self._modules = list(whole.modules())
        may_hide_one = box._has_network and not isinstance(model, nn.Module)
        self._always_runs = may_hide_one or any(isinstance(m, _COLLECTIVE) for m in self._modules)
        self._has_pushers = False
        self._counts: Counts = {}
        _replicas.copy_from_first(box._ranks, [*whole.parameters(), *whole.buffers()])

    def _forward(self, batch: Batch) -> dict[str, Any]:
        self._plan.clock.charge("forward")
        # The model's own pulls then need no other rank.
        self._no_slots = self._box.pull(batch, slots=[])
        self._plan.clock.charge("pull")
        if not (len(batch) or self._always_runs):
            return {}
        if self._plan.is_training:
            return super()._forward(batch)
        with self._plan.deferred:
            return super()._forward(batch)
        return {}

    def _differentiate(self, batch: Batch) -> tuple[dict[str, Any], bool]:
        ranks, before = self._box._ranks, [buffer.clone() for buffer in self._statistics()]
        outputs: dict[str, Any] = {}
        is_finite, failure, self._counts = True, Deferred(ranks), {}
        with failure, ExitStack() as stack:
            # Its own average would take no heed of how many records a rank has.
            for module in self._modules:
                if isinstance(module, DistributedDataParallel):
                    stack.enter_context(module.no_sync())
            if len(batch) or self._always_runs:
                outputs, is_finite = super()._differentiate(batch)
                self._counts = self.optimizer._counts_of(self._box._tape.batches())
            else:
                self._forward(batch)
        self._plan.clock.charge("backward")
        pairs = list(zip(self._statistics(), before, strict=True))
        changes = [(now - old).where((now != old) & bool(len(batch)), 0) for now, old in pairs]
        counters = [
            failure.error is not None,
            not is_finite and len(batch) > 0,
            bool(self._box._tape.held),
        ]
        share = _replicas.share_of([batch], ranks)
        failed, bad, pushers = _replicas.average(ranks, share, self._trained, changes, counters)
        for (buffer, old), change in zip(pairs, changes, strict=True):
            buffer.copy_(old + change)
        if failed:
            failure.meet("a step")
        self._has_pushers = bool(pushers)
        self._plan.clock.charge("all-reduce")
        return outputs, not bad

    def _push(self, batch: Batch) -> bool:
        if self._box._tape.held or not self._has_pushers:
            return self.optimizer._step_sparse(None, 1.0, self._counts)
        nothing = (Pull(batch._native, []), self._no_slots, None, None)
        return self._box._native.push([nothing], None, 1.0, None)

    def _statistics(self) -> list[Tensor]:
        """Buffers that a step may change in its own way on each rank, such as a running mean."""
        apart = (module for module in self._modules if not isinstance(module, _Standardize))
        buffers = (buffer for module in apart for buffer in module.buffers(recurse=False))
        return [buffer.detach() for buffer in buffers if buffer.is_floating_point()]


def _modules_of(model: object, seen: set[int]) -> Iterator[nn.Module]:
    """The model if it is a module, or else those that it names, in a fixed order."""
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
