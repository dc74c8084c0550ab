"""The sparse step, alone or together with a dense optimizer's."""

import math
from typing import Any

import torch

from boxps import _arguments
from boxps._engine.engine import engine_of
from boxps.torch._sparse_step import Clicks, SparseStep
from boxps.wrapper import BoxWrapper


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
        # Kept alive, so that a dataset which is made without a wrapper still finds it.
        self._box = _arguments.instance("box", box, BoxWrapper)
        engine = engine_of(box)
        if dense is not None and not hasattr(dense, "param_groups"):
            raise TypeError(f"a torch optimizer is needed, not {type(dense).__name__}")
        if clicks is not None and clicks is not False:
            _arguments.instance("clicks", clicks, str)
        self._sparse_step = SparseStep(engine, dense, clicks)
        # A GradScaler then leaves it to `step` to skip, so that all ranks can decide alike.
        self._step_supports_amp_scaling = not engine.ranks.is_alone

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The dense optimizer's groups, and one of tensors whose `grad` is a pending gradient."""
        dense = self._sparse_step.dense
        sparse = {
            "params": [entry.sink for entry in self._sparse_step.engine.tape.pending.values()]
        }
        return [sparse] if dense is None else [*dense.param_groups, sparse]

    def step(self, *, count: bool | None = None, loss_scale: float = 1.0) -> bool:
        """Updates each key once, from all gradients since the last step, and drops them.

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
        dense_scale = loss_scale
        counts = None
        if not self._sparse_step.engine.ranks.is_alone:
            # A GradScaler sets these two. The all-reduce unscales the dense gradients.
            scale, found_inf = (getattr(self, name, None) for name in ("grad_scale", "found_inf"))
            loss_scale *= 1.0 if scale is None else float(scale)
            dense_scale = 1.0
            if (counts := self._sparse_step.all_reduce(loss_scale, bool(found_inf))) is None:
                return False
        if is_applied := self._sparse_step.push(count=count, loss_scale=loss_scale, counts=counts):
            self._sparse_step.step_dense(dense_scale)
        return is_applied

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the pending sparse gradients without applying them, and the dense ones."""
        self._sparse_step.zero_grad(set_to_none)


def sparse_step_of(optimizer: SparseOptimizer) -> SparseStep:
    return optimizer._sparse_step  # noqa: SLF001  The package's one way in.
