"""The model that runs wholly in Rust, and needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from boxps import _arguments, _core
from boxps._batch import Batch, state_of
from boxps._distributed.operations import Op
from boxps._model.steps import Plan
from boxps._saving import Tensors
from boxps.errors import DataError


class FactorizationMachine:
    """A model for `train_from_dataset`. On a wrapper without vectors it is logistic regression.

    It uses every embedded slot and every dense float slot, and has its own dense optimizer. Its
    outputs are `pred` and, if the records have their label, `loss`.

    Args:
        label: The name of a slot with `dense=1` that holds 0 or 1.
    """

    def __init__(self, *, label: str = "label") -> None:
        self._label = _arguments.instance("label", label, str)
        self._native = _core.Model(label)

    def __call__(self, batch: Batch) -> dict[str, Any]:
        """Scores the batch, and learns nothing."""
        return BuiltInStepper(self, Plan()).step(_arguments.instance("batch", batch, Batch)) or {}

    def state_dict(self) -> Tensors:
        """All that it has learned outside the table, as `tensors` for `box.save`."""
        state = self._native.state()
        return {
            "scalars": np.array(state.scalars),
            "features": np.array(state.features).reshape(-1, 4),
            "slot_means": np.array(state.means, np.float32),
        }

    def load_state_dict(self, tensors: Mapping[str, Any]) -> None:
        """Takes what `state_dict` gave. Other tensors are passed over."""
        names = ("scalars", "features", "slot_means")
        if missing := [name for name in names if name not in tensors]:
            raise ValueError(
                f"these are not the built-in model's tensors: they lack {missing[0]!r}"
            )
        self._native.restore(*(np.ravel(tensors[name]).tolist() for name in names))


@dataclass
class BuiltInStepper:
    model: FactorizationMachine
    plan: Plan
    # Whether all ranks first check their whole pass, as is worth it for a sweep.
    checks_pass: bool = False
    # Whether they check each batch, since the pass has a bad record, which a trainer may skip.
    checks_batches: bool = False
    # Through the slots' means, one record's weight can spoil the gradients of all the others.
    mixes_records = True

    def __post_init__(self) -> None:
        if self.plan.optimizer is not None:
            raise ValueError("the built-in model has its own optimizer, and takes no other")

    def step(self, batch: Batch) -> dict[str, Any] | None:
        plan, label = self.plan, self.model._label
        if self.checks_pass or self.checks_batches:
            self._check(batch)
        scored = self.model._native.step(
            state_of(batch).engine.native,
            state_of(batch).native,
            plan.is_training,
            plan.update_sparse,
        )
        plan.clock.charge("step")
        if scored is None:
            return None
        if label not in batch:
            return {"pred": scored.predictions}
        return {label: scored.labels, "pred": scored.predictions, "loss": np.float64(scored.loss)}

    def parameters(self) -> dict[str, Any]:
        dense = self.model._native.dense_parameters()
        return {"bias": np.array([dense.bias]), "weight": np.array(dense.weights)}

    def _check(self, batch: Batch) -> None:
        native, learn, ranks = (
            self.model._native,
            self.plan.is_training,
            state_of(batch).engine.ranks,
        )
        if self.checks_pass:
            self.checks_pass = False
            try:
                ranks.all_or_error(
                    Op.CHECK_LABELS, lambda: native.check_pass(state_of(batch).native, learn)
                )
            except DataError:
                if not self.plan.is_by_trainer:
                    raise
                self.checks_batches = True
        if self.checks_batches:
            ranks.all_or_error(
                Op.CHECK_LABELS, lambda: native.check_batch(state_of(batch).native, learn)
            )
