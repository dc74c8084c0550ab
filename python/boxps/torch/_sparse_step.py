"""`SparseStep`: applies the tape's gradients to the table, and then steps a dense optimizer."""

import warnings
from typing import Literal

import torch
from torch import Tensor

from boxps._batch import Batch, dense_view, state_of
from boxps._data.variables import read_floats
from boxps._distributed.operations import Op
from boxps._distributed.ranks import Deferred
from boxps._engine import gpu_tensors
from boxps._engine.engine import Engine
from boxps._engine.pulls import Bfloat16Columns, Floats, Gradient
from boxps._engine.tape import PendingGradient
from boxps.errors import DataError, DataWarning, DeviceError, RankError
from boxps.torch import _implicit, _replicas
from boxps.torch._gate import Gate
from boxps.torch._openmp import team_for
from boxps.torch._pulling import columns_of

Clicks = str | Literal[False] | None
# By batch, each record's shows and clicks. `None` is one show, or no click.
Counts = dict[Batch, tuple[Tensor | None, Tensor | None]]

# What Paddle's samples call the label.
_USUAL_CLICKS = "click"
_THRESHOLDS = ("embedx_threshold", "delete_threshold", "base_threshold", "delta_threshold")


class SparseStep:
    """The stages of `SparseOptimizer.step`, which the training loop takes one at a time."""

    def __init__(self, engine: Engine, dense: torch.optim.Optimizer | None, clicks: Clicks) -> None:
        self.engine = engine
        self.dense = dense
        self.clicks = clicks
        self._has_looked_for_clicks = False
        if dense is not None and not engine.ranks.is_alone:
            _replicas.broadcast_from_root(engine.ranks, self.parameters())

    def parameters(self) -> list[Tensor]:
        return [] if self.dense is None else _replicas.parameters_of(self.dense)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for entry in self.engine.tape.take():
            entry.sink.grad = None
        if self.dense is not None:
            self.dense.zero_grad(set_to_none)

    def all_reduce(self, loss_scale: float, has_overflowed: bool) -> Counts | None:
        """Averages the dense gradients over the ranks, in a loop of the user's own.

        Returns the batches' counts, or `None` if any rank's gradients have overflowed.
        """
        ranks = self.engine.ranks
        tape = self.engine.tape
        batches = tape.stepped = tape.batches()
        share = _replicas.share_of(batches, ranks)
        failure = Deferred(ranks)
        counts: Counts = {}
        with failure:
            counts = self.counts_of(batches)
        # The ranks agree if the count has no variance. A small one keeps the sums exact.
        counters = [failure.error is not None, has_overflowed, count := len(batches) % 16, count**2]
        failed, overflowed, total, squares = _replicas.average(
            ranks, share / loss_scale, self.parameters(), [], counters
        )
        if failed:
            tape.take()
            failure.raise_on_all(Op.STEP)
        if total**2 != squares * ranks.count:
            raise RankError(
                "the ranks hold sparse gradients of different numbers of batches; each must pull "
                "and call backward() for every batch, even an empty one"
            )
        return None if overflowed else counts

    def push(
        self,
        *,
        count: bool | None = None,
        loss_scale: float = 1.0,
        counts: Counts | None = None,
        gate: Gate | None = None,
    ) -> bool:
        """Returns false if a bad gradient was skipped.

        Several ranks have read their `counts` already, so as to share any error before the push.
        Behind a gate, it raises nothing that the GPU finds, and waits for nothing.
        """
        tape = self.engine.tape
        before = tape.pending
        if not (pending := tape.take()):
            return True
        counts = counts or self.counts_of({entry.batch for entry in pending}, gate is None)
        try:
            is_applied = self._push(pending, counts, count, loss_scale, gate)
        except DeviceError:
            # Nothing has changed, so the step can be tried again once there is memory.
            tape.pending = before
            raise
        for entry in pending:
            entry.sink.grad = None
        return is_applied

    def step_dense(self, loss_scale: float = 1.0) -> None:
        if self.dense is None:
            return
        unscale(self.dense, loss_scale)
        with _implicit.already_averaged():
            self.dense.step()

    def counts_of(self, batches: set[Batch], is_checked: bool = True) -> Counts:
        return {batch: self._counts(batch, is_checked) for batch in batches}

    def _push(
        self,
        pending: list[PendingGradient[Batch]],
        counts: Counts,
        count: bool | None,
        loss_scale: float,
        gate: Gate | None,
    ) -> bool:
        engine = self.engine
        # The core may be given only addresses, so this keeps the tensors alive.
        tensors = [entry.sink.grad.detach().contiguous() for entry in pending]
        gradients = []
        for entry, tensor in zip(pending, tensors, strict=True):
            shows, clicks = (
                None if column is None else gpu_tensors.for_core(engine, column)
                for column in counts[entry.batch]
            )
            gradients.append(Gradient(entry.pull, _for_core(engine, entry, tensor), shows, clicks))
        flag = None if gate is None else gate.flag.data_ptr()
        return engine.native.push(gradients, count, loss_scale, team_for(engine), flag)

    def _counts(self, batch: Batch, is_checked: bool) -> tuple[Tensor | None, Tensor | None]:
        state = state_of(batch)
        if self.clicks is None and state.cvm is not None:
            shows, clicks = state.cvm.T[:2].contiguous()
            # The CPU has a faster path for steps without shows.
            return None if shows.is_cpu and (shows == 1).all() else shows, clicks
        if self.clicks is False:
            return None, None
        if self.clicks is None and state.label not in batch:
            return None, self._unnamed_clicks(batch)
        name = self.clicks or state.label
        if not (
            gpu_tensors.is_shared(self.engine, state.device) and state.native.dense_width(name) == 1
        ):
            return None, _read_clicks(batch, name)
        if is_checked:
            _read_clicks(batch, name)
        return None, dense_view(batch, name)[:, 0].float().contiguous()

    def _unnamed_clicks(self, batch: Batch) -> Tensor | None:
        """For records whose dataset knows of no label."""
        state = state_of(batch)
        if _USUAL_CLICKS in batch and state.native.dense_width(_USUAL_CLICKS) == 1:
            # Nobody has said that it is a label, so a count of clicks is no error.
            return dense_view(batch, _USUAL_CLICKS)[:, 0].float().clamp(0, 1).nan_to_num()
        if not self._has_looked_for_clicks:
            self._has_looked_for_clicks = True
            _warn_of_no_clicks(batch)
        return None


def _for_core(
    engine: Engine, entry: PendingGradient[Batch], gradient: Tensor
) -> Floats | Bfloat16Columns:
    if gradient.dtype != torch.bfloat16:
        return gpu_tensors.for_core(engine, gradient)
    if gpu_tensors.takes_bfloat16(engine, gradient.device):
        return gpu_tensors.bfloat16_columns(engine, gradient, entry.first_column)
    own = columns_of(engine, entry.pull, gradient.cpu(), entry.first_column)
    return own.float().contiguous().numpy()


def unscale(dense: torch.optim.Optimizer, loss_scale: float) -> None:
    for parameter in _replicas.parameters_of(dense) if loss_scale != 1 else ():
        if parameter.grad is not None:
            parameter.grad.detach().div_(loss_scale)


def _warn_of_no_clicks(batch: Batch) -> None:
    state = state_of(batch)
    configs = [table.config for table in state.engine.settings.values()]
    if not any(getattr(config, name) for config in configs for name in _THRESHOLDS):
        return
    if names := [name for name in state.native.names() if state.native.dense_width(name) == 1]:
        warnings.warn(
            "no clicks are counted, though the config's thresholds depend on them, because no slot "
            f"is known to be the label; name it, as in set_columns(label={names[0]!r}), or pass "
            "SparseOptimizer(clicks=False)",
            DataWarning,
            stacklevel=1,
        )


def _read_clicks(batch: Batch, name: str) -> Tensor:
    labels = read_floats(batch, name)
    if len(bad := labels[(labels < 0) | (labels > 1)]):
        raise DataError(
            f"slot {name!r} gives the clicks, so it must be from 0 to 1, not {bad[0]:g}; name "
            "another with SparseOptimizer(clicks=...), or count none with clicks=False"
        )
    return torch.from_numpy(labels)
