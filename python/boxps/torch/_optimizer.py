"""The sparse step, alone or together with a dense optimizer's."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from boxps import _arguments
from boxps.torch._rows.step import ModelStep
from boxps.torch._sparse_step import Clicks, SparseStep
from boxps.torch._wrapper_step import WrapperStep
from boxps.wrapper import BoxWrapper


class SparseOptimizer(torch.optim.Optimizer):
    """Applies the gradients that backward passes have left for the tables, and steps `dense`.

    Both parts take a step or neither does. Its `param_groups` are those of `dense`, and then those
    of the tables, so a scheduler or a `GradScaler` that is given it acts on both.

    For a model, each table has a group, and on several ranks DDP averages the dense gradients. For
    a wrapper, all tables have one group, whose rate only a scheduler changes. On several ranks it
    then starts `dense`'s parameters from those of the first rank, and each step averages their
    gradients over the records of all.

    Args:
        box: A model with modules of `boxps.nn`, or the wrapper of a network that takes a `Batch`.
            The tables' configs have the sparse rules and rates.
        dense: A torch optimizer for the other parameters.
        clicks: For a wrapper, the slot that has each record's click. By default, the `cvm` that a
            CVM layer was given, or else the dataset's label, or else a slot `label`. `False`
            counts no clicks.
    """

    def __init__(
        self,
        box: BoxWrapper | nn.Module,
        dense: torch.optim.Optimizer | None = None,
        *,
        clicks: Clicks = None,
    ) -> None:
        if dense is not None and not hasattr(dense, "param_groups"):
            raise TypeError(f"a torch optimizer is needed, not {type(dense).__name__}")
        if clicks is not None and clicks is not False:
            _arguments.instance("clicks", clicks, str)
        self._sparse_step: ModelStep | WrapperStep
        if isinstance(box, nn.Module):
            if clicks:
                raise ValueError("clicks names a slot, and the modules of boxps.nn have none")
            self._sparse_step = ModelStep(box, dense)
        else:
            wrapper = _arguments.instance("box", box, BoxWrapper)
            self._sparse_step = WrapperStep(wrapper, dense, clicks)
            # A GradScaler then leaves it to `step` to skip, so that all ranks can decide alike.
            self._step_supports_amp_scaling = wrapper.ranks > 1
        # Sets torch's hooks up, as `__init__` would, but leaves groups and state to `dense`.
        super().__setstate__({"defaults": dict(getattr(dense, "defaults", {}))})

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        """The dense optimizer's groups, and then the tables'."""
        dense = self._sparse_step.dense
        return [*([] if dense is None else dense.param_groups), *self._sparse_step.groups()]

    @property
    def state(self) -> dict[Any, Any]:  # type: ignore[override]
        """The dense optimizer's. That of the rows is stored with them."""
        return getattr(self._sparse_step.dense, "state", {})

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        count: bool | None = None,
        loss_scale: float = 1.0,
    ) -> Any:
        """Updates each key once, from all gradients since the last step, and drops them.

        For a wrapper, their sum must be the gradient of the mean loss over the records of all their
        batches. Each occurrence of a key counts one show, however often its slot was pulled.

        Args:
            closure: Called first, for the forward and the backward pass.
            count: For a wrapper, whether shows and clicks are added to the rows. By default each
                occurrence counts once in a pass, at its first step.
            loss_scale: What the loss was multiplied by. All gradients are divided by it.

        Returns:
            What `closure` did. Without one, False if a gradient was not finite and the config says
            to skip such steps, and otherwise True.

        Raises:
            DataError: A sparse gradient or a click is not finite or out of range. Neither part has
                changed.
        """
        _arguments.number("loss_scale", loss_scale)
        if not 0 < loss_scale < math.inf:
            raise ValueError(f"loss_scale must be positive and finite, not {loss_scale}")
        count = None if count is None else _arguments.flag("count", count)
        own = self._sparse_step
        if isinstance(own, ModelStep) and count is False:
            raise ValueError("the modules of boxps.nn count a show for every id of a step")
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if isinstance(own, ModelStep):
            is_applied = own.step(loss_scale)
        else:
            # A GradScaler sets these two.
            scale, found_inf = (getattr(self, name, None) for name in ("grad_scale", "found_inf"))
            is_applied = own.step(count, loss_scale, scale, found_inf)
        return is_applied if closure is None else loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the pending sparse gradients without applying them, and the dense ones."""
        self._sparse_step.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds it to the dense optimizer."""
        if (dense := self._sparse_step.dense) is None:
            raise ValueError("this SparseOptimizer has no dense optimizer to take the parameters")
        dense.add_param_group(param_group)
        if isinstance(self._sparse_step, ModelStep):
            self._sparse_step.take_anchors_from_dense()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the dense optimizer, and the tables' rates."""
        saved = state_dict["param_groups"]
        if len(saved) != len(self.param_groups):
            raise ValueError(
                f"the state has {len(saved)} parameter groups, but this optimizer has "
                f"{len(self.param_groups)}, those of the tables included"
            )
        groups = self._sparse_step.groups()
        first = len(saved) - len(groups)
        if (dense := self._sparse_step.dense) is not None:
            dense.load_state_dict({**state_dict, "param_groups": saved[:first]})
        for group, values in zip(groups, saved[first:], strict=True):
            group.update(values, params=group["params"])

    def __getstate__(self) -> dict[str, Any]:
        """A scheduler puts a `step` here, which would go on stepping the original."""
        return {name: value for name, value in vars(self).items() if name != "step"}


def sparse_step_of(optimizer: SparseOptimizer) -> SparseStep:
    own = optimizer._sparse_step  # noqa: SLF001  The package's one way in.
    if isinstance(own, ModelStep):
        raise TypeError("a sweep needs SparseOptimizer(box, dense), and this one is of a model")
    return own


def dense_of(optimizer: SparseOptimizer) -> torch.optim.Optimizer | None:
    return optimizer._sparse_step.dense  # noqa: SLF001  The package's one way in.
