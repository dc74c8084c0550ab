"""`ModelStep`: the sparse step of a model that has modules of `boxps.nn`."""

import math
import warnings
from typing import Any

import torch
from torch import nn

from boxps._distributed.operations import Op
from boxps.errors import RankError, StateError
from boxps.torch._paddlebox import version_of
from boxps.torch._rows.lookups import Gradient
from boxps.torch._rows.module import tables_of
from boxps.torch._rows.table import ModuleTable, common_wrapper
from boxps.torch._sparse_step import unscale
from boxps.torch._wrapper_step import momentum_settings


class ModelStep:
    def __init__(self, model: nn.Module, dense: torch.optim.Optimizer | None) -> None:
        if isinstance(dense, torch.optim.LBFGS):
            raise TypeError("LBFGS takes many passes for one step, which the tables cannot follow")
        self._tables = tables_of(model)
        self.dense = dense
        self._adopt_tables()
        unused = momentum_settings(dense)
        self._groups: list[dict[str, Any]] = []
        self._rates = list(map(_rate_of, self._tables.values()))
        for (name, table), rate in zip(self._tables.items(), self._rates, strict=True):
            self._groups.append(
                {"params": [table.pending.anchor], "lr": rate, "name": name, **unused}
            )
        self.take_anchors_from_dense()

    def __setstate__(self, saved: dict[str, Any]) -> None:
        """A copy trains the copies of the tables."""
        vars(self).update(saved)
        self._adopt_tables()

    def _adopt_tables(self) -> None:
        common_wrapper(self._tables)
        for table in self._tables.values():
            table.pending.has_optimizer = True
            table.pending.dense = self.dense
            table.writes.check()
            table.writes.reset(is_copy=False)

    def take_anchors_from_dense(self) -> None:
        """In two groups, an anchor would be unscaled twice."""
        anchors = {id(table.pending.anchor): name for name, table in self._tables.items()}
        for group in [] if self.dense is None else self.dense.param_groups:
            is_kept = [id(parameter) not in anchors for parameter in group["params"]]
            if is_kept and not any(is_kept):
                self._warn_of_own_rate(group, anchors[id(group["params"][0])])
            for key in group.keys() & {"params", "param_names"}:
                group[key] = [item for item, kept in zip(group[key], is_kept, strict=True) if kept]

    def _warn_of_own_rate(self, group: dict[str, Any], name: str) -> None:
        assert self.dense is not None
        rate = group.get("initial_lr", group.get("lr"))
        if rate not in (self.dense.defaults.get("lr"), used := _rate_of(self._tables[name])):
            warnings.warn(
                f"the dense optimizer gives {name!r} a rate of its own, {rate}, but rows learn by "
                f"their table's rule, at {used}; set that in the config, or in the table's group "
                "among the SparseOptimizer's param_groups",
                RuntimeWarning,
                stacklevel=5,
            )

    def groups(self) -> list[dict[str, Any]]:
        return self._groups

    def zero_grad(self, set_to_none: bool = True) -> None:
        for table in self._tables.values():
            table.pending.drop()
        if self.dense is not None:
            self.dense.zero_grad(set_to_none)

    def step(self, loss_scale: float) -> bool:
        """Returns false if a bad gradient was skipped."""
        assigned = [name for name, table in self._tables.items() if table.pending.is_assigned()]
        taken = {name: table.pending.take() for name, table in self._tables.items()}
        for gradients in taken.values():
            for gradient in gradients:
                gradient.scale /= loss_scale
        if not self._accepts(taken):
            return False
        if assigned:
            raise StateError(
                f"the anchor of {assigned[0]!r} has a gradient that no backward() has left there, "
                "such as one from autograd.grad(), so its rows have none; weigh the losses, and "
                "call backward() on their sum"
            )
        self._set_rates()
        for name, gradients in taken.items():
            if gradients:
                self._tables[name].rows.push(gradients)
        if self.dense is not None:
            unscale(self.dense, loss_scale)
            self.dense.step()
        return True

    def _accepts(self, taken: dict[str, list[Gradient]]) -> bool:
        """Checks every table's gradients on every rank, before any is applied."""
        ranks = next(iter(self._tables.values())).rows.engine.ranks
        by_rank = ranks.all_gather(
            Op.MODULE_STEP, lambda: [list(map(_largest, of_table)) for of_table in taken.values()]
        )
        for (name, table), *parts in zip(self._tables.items(), *by_rank, strict=True):
            if len({len(part) for part in parts}) > 1:
                raise RankError(
                    f"the ranks hold gradients of different numbers of lookups in {name!r}; each "
                    "must call the module and backward() alike, even with no ids"
                )
            place = f"an id of {name!r}"
            if not all(table.rows.native.accepts(size, place) for part in parts for size in part):
                return False
        return True

    def _set_rates(self) -> None:
        """Whichever has changed, a group's rate or the wrapper's, the other follows."""
        for number, table in enumerate(self._tables.values()):
            group = self._groups[number]
            if (rate := float(group["lr"])) != self._rates[number]:
                assert table.box is not None
                table.box.set_learning_rate(rate, table=table.rows.name)
            elif (rate := _rate_of(table)) != self._rates[number]:
                group["lr"] = rate
            self._rates[number] = rate


def _rate_of(table: ModuleTable) -> float:
    return (table.config.embedx_optimizer or table.config.optimizer).learning_rate


def _largest(gradient: Gradient) -> float:
    if version_of(gradient.values) != gradient.version:
        raise StateError(
            "the gradient that backward() was given for a boxps.nn module's result has been "
            "written to before step(); give it a copy"
        )
    size = gradient.largest * abs(gradient.scale)
    # The core takes a float32.
    return math.inf if size > 1e38 else size
