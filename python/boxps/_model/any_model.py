"""Picks the stepper for a model that a user has built, and that therefore has no spec."""

import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from boxps._batch import Batch
from boxps._model.builtin import FactorizationMachine, builtin_stepping
from boxps._model.precision import refuse_bfloat16
from boxps._model.steps import Model, Scores, Stepper, SweepContext, Wanted, named_outputs
from boxps.wrapper import BoxWrapper


def stepping(
    model: Model, optimizer: Any, box: BoxWrapper, context: SweepContext
) -> AbstractContextManager[Stepper]:
    if isinstance(model, FactorizationMachine):
        if optimizer is not None:
            raise ValueError("the built-in model has its own optimizer, and takes no other")
        refuse_bfloat16("the built-in model", context.precision)
        return builtin_stepping(model, box, context)
    if not callable(model):
        raise TypeError(f"model must be a torch module or a function, not {type(model).__name__}")
    if context.is_training or "torch" in sys.modules:
        from boxps._model.torch_sweep import torch_stepping

        return torch_stepping(model, optimizer, box, context)
    return nullcontext(_FunctionStepper(model, context))


@dataclass(frozen=True)
class _FunctionStepper:
    """Scores with a plain function, in a process without torch."""

    model: Model
    context: SweepContext
    mixes_records = False

    def step(self, batch: Batch) -> dict[str, Any]:
        outputs = named_outputs(self.model(batch))
        self.context.clock.charge("forward")
        return outputs

    def parameters(self) -> dict[str, Any]:
        return {}

    def can_count(self, batch: Batch, outputs: Mapping[str, Any], scores: Scores) -> bool:
        return False

    def open_queue(self, batch: Batch, outputs: Mapping[str, Any], wanted: Wanted) -> None:
        """Its outputs are on the host."""
