"""The sparse step, alone or together with a dense optimizer's."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from boxps import _arguments
from boxps._batch import Batch
from boxps._distributed.ranks import Deferred
from boxps._tape import Held
from boxps._variables import read_floats
from boxps.errors import DataError, DeviceError, RankError
from boxps.torch import _gpu, _lone_optimizers, _replicas
from boxps.torch._team import team_for
from boxps.wrapper import BoxWrapper

Clicks = str | Literal[False] | None
# By batch, each record's shows and clicks. `None` is one show, or no click.
Counts = dict[Batch, tuple[Tensor | None, Tensor | None]]


class SparseOptimizer:
    """Applies the gradients that backward passes have left on a wrapper's pulls.

    `torch.amp.GradScaler` can unscale and step it. With `dense`, both parts take a step or neither
    does. A learning-rate scheduler and `state_dict` belong to `dense` itself.

    On several ranks, it starts `dense`'s parameters from those of the first rank, and each step
    averages their gradients over the records of all.

    Args:
        box: The wrapper. Its config has the sparse rule and rate.
        dense: A torch optimizer for the other parameters.
        clicks: The slot that has each record's click. By default, the `cvm` that a CVM layer was
            given, or else the dataset's label, or else a slot `label`. `False` counts no clicks.
    """

    def __init__(
        self, box: BoxWrapper, dense: torch.optim.Optimizer | None = None, *, clicks: Clicks = None
    ) -> None:
        self._box = _arguments.instance("box", box, BoxWrapper)
        if dense is not None and not hasattr(dense, "param_groups"):
            raise TypeError(f"a torch optimizer is needed, not {type(dense).__name__}")
        if clicks is not None and clicks is not False:
            _arguments.instance("clicks", clicks, str)
        self._dense, self._clicks = dense, clicks
        # A GradScaler then leaves it to `step` to skip, so that all ranks can decide alike.
        self._step_supports_amp_scaling = not box._ranks.is_alone
        if dense is not None and not box._ranks.is_alone:
            _replicas.copy_from_first(box._ranks, self._parameters())

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The dense optimizer's groups, and one of tensors whose `grad` is a held gradient."""
        sparse = {"params": [held.sink for held in self._box._tape.held.values()]}
        return [sparse] if self._dense is None else [*self._dense.param_groups, sparse]

    def step(self, *, count: bool | None = None, loss_scale: float = 1.0) -> bool:
        """Updates each key once, from all gradients since the last step, and lets go of them.

        Their sum must be the gradient of the mean loss over the records of all their batches. Each
        occurrence of a key counts one show, however often its slot was pulled.

        Args:
            count: Whether shows and clicks are added to the rows. By default each occurrence counts
                once in a pass, at its first step.
            loss_scale: What the loss was multiplied by. All gradients are divided by it.

        Returns:
            False if a gradient was not finite and the config says to skip such steps.

        Raises:
            DataError: A sparse gradient or a click is not finite or out of range. Neither part has
                changed.
        """
        _arguments.number("loss_scale", loss_scale)
        if not 0 < loss_scale < math.inf:
            raise ValueError(f"loss_scale must be positive and finite, not {loss_scale}")
        count = None if count is None else _arguments.flag("count", count)
        if self._box._ranks.is_alone:
            dense_scale, counts = loss_scale, None
        else:
            scale, found_inf = (getattr(self, name, None) for name in ("grad_scale", "found_inf"))
            loss_scale, dense_scale = loss_scale * (1.0 if scale is None else float(scale)), 1.0
            if (counts := self._average_own_batches(loss_scale, bool(found_inf))) is None:
                return False
        if is_applied := self._step_sparse(count, loss_scale, counts):
            self._step_dense(dense_scale)
        return is_applied

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the held gradients without applying them, and the dense ones."""
        for held in self._box._tape.take():
            held.sink.grad = None
        if self._dense is not None:
            self._dense.zero_grad(set_to_none)

    def _parameters(self) -> list[Tensor]:
        return [] if self._dense is None else _replicas.parameters_of(self._dense)

    def _average_own_batches(self, loss_scale: float, has_overflown: bool) -> Counts | None:
        """Returns the batches' counts, or `None` if any rank's gradients have overflown."""
        ranks, tape = self._box._ranks, self._box._tape
        batches = tape.stepped = tape.batches()
        share = _replicas.share_of(batches, ranks)
        failure = Deferred(ranks)
        counts: Counts = {}
        with failure:
            counts = self._counts_of(batches)
        # The ranks agree if the count has no variance. A small one keeps the sums exact.
        counters = [failure.error is not None, has_overflown, count := len(batches) % 16, count**2]
        failed, overflown, total, squares = _replicas.average(
            ranks, share / loss_scale, self._parameters(), [], counters
        )
        if failed:
            tape.take()
            failure.meet("a step")
        if total**2 != squares * ranks.count:
            raise RankError(
                "the ranks hold sparse gradients of different numbers of batches; each must pull "
                "and call backward() for every batch, even an empty one"
            )
        return None if overflown else counts

    def _step_sparse(self, count: bool | None, loss_scale: float, counts: Counts | None) -> bool:
        """Several ranks have read their `counts` already, to share any error before the push."""
        tape = self._box._tape
        before = tape.held
        if not (held := tape.take()):
            return True
        counts = counts or self._counts_of({entry.batch for entry in held})
        try:
            is_applied = self._push(held, counts, count, loss_scale)
        except DeviceError:
            # Nothing has changed, so the step can be tried again once there is memory.
            tape.held = before
            raise
        for entry in held:
            entry.sink.grad = None
        return is_applied

    def _push(
        self, held: list[Held], counts: Counts, count: bool | None, loss_scale: float
    ) -> bool:
        # The core may be given only addresses, so this keeps the tensors alive.
        tensors = [(sink.grad.detach().contiguous(), *counts[batch]) for batch, _, sink in held]
        parts = []
        for entry, (gradient, *own_counts) in zip(held, tensors, strict=True):
            shows, clicks = (c if c is None else _gpu.for_core(self._box, c) for c in own_counts)
            parts.append((entry.pull, _gpu.for_core(self._box, gradient), shows, clicks))
        return self._box._native.push(parts, count, loss_scale, team_for(self._box))

    def _step_dense(self, loss_scale: float) -> None:
        if self._dense is None:
            return
        for parameter in self._parameters() if loss_scale != 1 else ():
            if parameter.grad is not None:
                parameter.grad.detach().div_(loss_scale)
        with _lone_optimizers.averaged():
            self._dense.step()

    def _counts_of(self, batches: set[Batch]) -> Counts:
        return {batch: self._counts(batch) for batch in batches}

    def _counts(self, batch: Batch) -> tuple[Tensor | None, Tensor | None]:
        if self._clicks is None and batch._cvm is not None:
            shows, clicks = batch._cvm.T[:2].contiguous()
            # The CPU has a faster path for steps without shows.
            return None if shows.is_cpu and (shows == 1).all() else shows, clicks
        if self._clicks is False or (self._clicks is None and batch._label not in batch):
            return None, None
        labels = read_floats(batch, name := self._clicks or batch._label)
        if len(bad := labels[(labels < 0) | (labels > 1)]):
            raise DataError(
                f"slot {name!r} gives the clicks, so it must be from 0 to 1, not {bad[0]:g}; name "
                "another with SparseOptimizer(clicks=...), or count none with clicks=False"
            )
        return None, torch.from_numpy(labels)
