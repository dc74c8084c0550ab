"""Sets a torch model and its wrapper up for one sweep."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from boxps._engine.engine import engine_of
from boxps._model.sharded_stepper import ShardedStepper
from boxps._model.steps import Model, SweepContext
from boxps._model.torch_stepper import TorchStepper
from boxps.torch._randomness import seeded
from boxps.wrapper import BoxWrapper


@contextmanager
def torch_stepping(
    model: Model, optimizer: Any, box: BoxWrapper, context: SweepContext
) -> Iterator[TorchStepper]:
    kind = TorchStepper if box.ranks == 1 else ShardedStepper
    stepper = kind(model, optimizer, box, context)
    tape = engine_of(box).tape
    _keep_freed_memory()
    modes = {module: module.training for module in stepper.module.modules()}
    if not context.is_training:
        stepper.module.eval()
    seeding = nullcontext() if context.seed is None else seeded(context.seed, stepper.device)
    try:
        with tape.sweeping(stepper.mode), torch.set_grad_enabled(context.is_training), seeding:
            yield stepper
    finally:
        if context.is_training:
            tape.take()
        else:
            for module, mode in modes.items():
                module.training = mode


def _keep_freed_memory() -> None:
    """Else glibc returns a step's tensors to the system, and the next step faults them in again.

    It keeps twice the largest block that has been freed, of up to 32 MiB. This is never touched.
    """
    torch.empty(30 << 20, dtype=torch.uint8, device="cpu")
