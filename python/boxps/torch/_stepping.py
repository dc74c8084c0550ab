"""Sets a torch model and its wrapper up for one sweep."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from boxps.torch._sharded_stepper import ShardedStepper
from boxps.torch._stepper import TorchStepper
from boxps.trainer._steps import Model, Plan
from boxps.wrapper import BoxWrapper


@contextmanager
def torch_stepping(model: Model, box: BoxWrapper, plan: Plan) -> Iterator[TorchStepper]:
    kind = TorchStepper if box._ranks.is_alone else ShardedStepper
    stepper, tape = kind(model, box, plan), box._tape
    modes = {module: module.training for module in stepper.module.modules()}
    if not plan.is_training:
        stepper.module.eval()
    try:
        with tape.sweeping(stepper.mode), torch.set_grad_enabled(plan.is_training):
            yield stepper
    finally:
        if plan.is_training:
            tape.take()
        else:
            for module, mode in modes.items():
                module.training = mode
