"""Which steps are captured, and what a captured one has fixed."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from boxps._model.queued.rollback import is_on_gpu, state_of
from boxps.torch._models import DCN, DNN, DeepFM


def is_ready_made(model: Any, optimizer: torch.optim.Optimizer | None) -> bool:
    """Whether no code of the user's runs in a step, so that a replay is known to leave none out."""
    if type(model) not in (DNN, DeepFM, DCN):
        return False
    parts = [*model.modules(), *([] if optimizer is None else [optimizer])]
    is_own = all(type(part).__module__.startswith(("torch.", "boxps.")) for part in parts)
    return is_own and not any(map(_has_hooks, parts))


def _has_hooks(part: Any) -> bool:
    named = vars(part).items()
    return any(name.endswith("_hooks") and "state_dict" not in name and it for name, it in named)


def obstacle(optimizer: torch.optim.Optimizer | None) -> str | None:
    if all(value is None or is_on_gpu(value) for value in state_of(optimizer)):
        return None
    return "its optimizer counts steps on the CPU; give it fused=True"


def fixed_settings(module: nn.Module, optimizer: torch.optim.Optimizer | None) -> Hashable:
    """The addresses and settings that a graph has built in."""
    groups = [] if optimizer is None else optimizer.param_groups
    parameters = [parameter for group in groups for parameter in group["params"]]
    tensors = [*module.parameters(), *module.buffers(), *parameters, *state_of(optimizer)]
    settings = [value for group in groups for name, value in group.items() if name != "params"]
    return (
        tuple((it.data_ptr(), it.shape, it.requires_grad) for it in tensors if is_on_gpu(it)),
        tuple(value.data_ptr() if is_on_gpu(value) else repr(value) for value in settings),
        tuple(part.training for part in module.modules()),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.get_float32_matmul_precision(),
        torch.are_deterministic_algorithms_enabled(),
    )


@contextmanager
def allowing_capture(optimizer: torch.optim.Optimizer | None) -> Iterator[None]:
    """A fused optimizer can be captured as it is, but torch asks for a flag, only then."""
    groups = (
        optimizer.param_groups if optimizer and torch.cuda.is_current_stream_capturing() else []
    )
    changed = [group for group in groups if group.get("fused") and group.get("capturable") is False]
    for group in changed:
        group["capturable"] = True
    try:
        yield
    finally:
        for group in changed:
            group["capturable"] = False
