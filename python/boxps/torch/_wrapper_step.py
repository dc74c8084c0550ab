"""`WrapperStep`: a `SparseStep` as a user's own loop takes it, all at once."""

from typing import Any

import torch
from torch import Tensor

from boxps._engine.engine import engine_of
from boxps.torch._sparse_step import Clicks, SparseStep
from boxps.wrapper import BoxWrapper


class WrapperStep(SparseStep):
    def __init__(
        self, box: BoxWrapper, dense: torch.optim.Optimizer | None, clicks: Clicks
    ) -> None:
        super().__init__(engine_of(box), dense, clicks)
        # Kept alive, so that a dataset which is made without a wrapper still finds it.
        self._box = box
        self._first_rates = {
            name: (it.config.optimizer.learning_rate, it.config.embedx_optimizer)
            for name, it in self.engine.settings.items()
        }
        self._first_rate = self._rate = box.config.optimizer.learning_rate
        self._group: dict[str, Any] = {"lr": self._rate, **momentum_settings(dense)}

    def groups(self) -> list[dict[str, Any]]:
        """One, of tensors whose `grad` is a pending gradient."""
        self._group["params"] = [entry.sink for entry in self.engine.tape.pending.values()]
        return [self._group]

    def step(
        self, count: bool | None, loss_scale: float, scale: Tensor | None, found_inf: Tensor | None
    ) -> bool:
        """On several ranks, a GradScaler leaves its `scale` and `found_inf` to this."""
        dense_scale = loss_scale
        counts = None
        if not self.engine.ranks.is_alone:
            # The all-reduce unscales the dense gradients.
            loss_scale *= 1.0 if scale is None else float(scale)
            dense_scale = 1.0
            if (counts := self.all_reduce(loss_scale, bool(found_inf))) is None:
                return False
        if is_applied := self.push(count=count, loss_scale=loss_scale, counts=counts):
            self.step_dense(dense_scale)
        return is_applied

    def push(self, **options: Any) -> bool:
        self._follow_scheduler()
        return super().push(**options)

    def _follow_scheduler(self) -> None:
        """A scheduler marks its groups. Loops that set every group's rate mean the dense ones."""
        if "initial_lr" not in self._group or (rate := float(self._group["lr"])) == self._rate:
            return
        for name, (embed, vectors) in self._first_rates.items():
            rates = [embed, embed if vectors is None else vectors.learning_rate]
            embed, embedx = (own * rate / self._first_rate if own else 0.0 for own in rates)
            self._box.set_learning_rate(embed, embedx=embedx, table=name)
        self._rate = rate


def momentum_settings(dense: torch.optim.Optimizer | None) -> dict[str, Any]:
    """For the tables' groups, which ignore them. A scheduler that cycles them needs them in all."""
    defaults = getattr(dense, "defaults", {})
    return {name: defaults[name] for name in ("betas", "momentum") if name in defaults}
