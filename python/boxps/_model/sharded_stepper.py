"""One step of a torch model on one rank of several."""

from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from boxps._batch import Batch, state_of
from boxps._distributed.operations import Op
from boxps._distributed.ranks import Deferred
from boxps._engine.pulls import Gradient, Pull
from boxps._model.steps import Model, SweepContext
from boxps._model.torch_stepper import TorchStepper
from boxps.torch import _implicit, _replicas
from boxps.torch._curves import Curves
from boxps.torch._dense import Standardize
from boxps.torch._models import DNN
from boxps.torch._sparse_step import Counts
from boxps.wrapper import BoxWrapper

# Modules that make collective calls as they run, so that no rank may skip them.
_COLLECTIVE = (DNN, DistributedDataParallel, nn.SyncBatchNorm)


class ShardedStepper(TorchStepper):
    """A rank whose batch is empty does not run the model, which may not expect one. It still
    serves its rows, and takes its part in the update."""

    def __init__(
        self, model: Model, optimizer: Any, box: BoxWrapper, context: SweepContext
    ) -> None:
        super().__init__(model, optimizer, box, context)
        modules = nn.ModuleList(_implicit.modules_of(model))
        self._modules = list(modules.modules())
        may_hide_network = self._engine.has_network and not isinstance(model, nn.Module)
        self._always_runs = may_hide_network or any(
            isinstance(m, _COLLECTIVE) for m in self._modules
        )
        self._any_rank_pushes = False
        self._counts: Counts = {}
        _replicas.broadcast_from_root(
            self._engine.ranks, [*modules.parameters(), *modules.buffers()]
        )

    def _forward(self, batch: Batch) -> dict[str, Any]:
        self._context.clock.charge("forward")
        # The model's own pulls then need no other rank.
        self._no_slots = self._box.pull(batch, slots=[])
        self._context.clock.charge("pull")
        if not (len(batch) or self._always_runs):
            return {}
        if self._context.is_training:
            return super()._forward(batch)
        with self._context.deferred:
            return super()._forward(batch)
        # The error is raised at the end of the sweep.
        return {}

    def _differentiate(self, batch: Batch) -> tuple[dict[str, Any], bool]:
        ranks = self._engine.ranks
        before = [buffer.clone() for buffer in self._statistics()]
        outputs: dict[str, Any] = {}
        is_finite = True
        failure = Deferred(ranks)
        self._counts = {}
        with failure, ExitStack() as stack:
            # Its own average would ignore how many records a rank has.
            for module in self._modules:
                if isinstance(module, DistributedDataParallel):
                    stack.enter_context(module.no_sync())
            if len(batch) or self._always_runs:
                outputs, is_finite = super()._differentiate(batch)
                self._counts = self._sparse.counts_of(self._engine.tape.batches())
            else:
                self._forward(batch)
        self._context.clock.charge("backward")
        pairs = list(zip(self._statistics(), before, strict=True))
        changes = [(now - old).where((now != old) & bool(len(batch)), 0) for now, old in pairs]
        counters = [
            failure.error is not None,
            not is_finite and len(batch) > 0,
            bool(self._engine.tape.pending),
        ]
        record_share = _replicas.share_of([batch], ranks)
        failed_ranks, non_finite_ranks, pushing_ranks = _replicas.average(
            ranks, record_share, self._trained, changes, counters
        )
        for (buffer, old), change in zip(pairs, changes, strict=True):
            buffer.copy_(old + change)
        if failed_ranks:
            failure.raise_on_all(Op.STEP)
        self._any_rank_pushes = bool(pushing_ranks)
        self._context.clock.charge("all-reduce")
        return outputs, not non_finite_ranks

    def _push(self, batch: Batch) -> bool:
        if self._engine.tape.pending or not self._any_rank_pushes:
            return self._sparse.push(counts=self._counts)
        # The other ranks' pushes wait for this one's.
        nothing = Gradient(Pull(state_of(batch).native, []), self._no_slots)
        return self._engine.native.push([nothing], None, 1.0, None)

    def _statistics(self) -> list[Tensor]:
        """Buffers that a step may change in its own way on each rank, such as a running mean."""
        # These two keep their own buffers the same on all ranks.
        others = (it for it in self._modules if not isinstance(it, Standardize | Curves))
        buffers = (buffer for module in others for buffer in module.buffers(recurse=False))
        return [buffer.detach() for buffer in buffers if buffer.is_floating_point()]
