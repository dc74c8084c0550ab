"""Undoes what steps behind a closed gate have done to state that does not obey the gate."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from boxps.torch._gate import Gate

# For each parameter, a copy of the optimizer's dict for it.
HostState = dict[Tensor, dict[str, Any]]


def obeys_gate(optimizer: torch.optim.Optimizer | None) -> bool:
    """Whether it skips a step when told to by a tensor, as it is by a GradScaler."""
    if optimizer is None:
        return True
    is_fused = all(group.get("fused") for group in optimizer.param_groups)
    return is_fused and getattr(optimizer, "_step_supports_amp_scaling", False)


def state_of(optimizer: torch.optim.Optimizer | None) -> list[Any]:
    """Every value of its state, on whichever device."""
    states = () if optimizer is None else optimizer.state.values()
    return [value for state in states for value in state.values()]


def is_on_gpu(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cuda


def copy_host_state(optimizer: torch.optim.Optimizer) -> HostState:
    """Such as the count of steps, which torch keeps on the CPU. Tensors on a GPU are not copied."""
    return {
        parameter: {
            name: value.clone() if isinstance(value, Tensor) and value.is_cpu else value
            for name, value in state.items()
        }
        for parameter, state in optimizer.state.items()
    }


class Backups:
    """A copy of each tensor, as it was before the step that closed the gate."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = list(tensors)
        self._copies = [tensor.detach().clone() for tensor in tensors]

    def are_of(self, tensors: Sequence[Tensor]) -> bool:
        return list(map(id, tensors)) == list(map(id, self._tensors))

    @torch.no_grad()
    def refresh(self, gate: Gate) -> None:
        """Comes before each step."""
        is_closed = gate.flag.bool()
        for tensor, copy in zip(self._tensors, self._copies, strict=True):
            torch.where(is_closed, copy, tensor, out=copy)

    @torch.no_grad()
    def restore(self) -> None:
        for tensor, copy in zip(self._tensors, self._copies, strict=True):
            tensor.copy_(copy)
