"""Where a CPU tensor pretends to be. That is noted on its storage, so its views agree."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

CPU = torch.device("cpu")


def storage_of(tensor: Tensor) -> UntypedStorage:
    return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def device_of(tensor: Tensor) -> torch.device:
    return getattr(storage_of(tensor), "pretended", CPU)


def put_on(device: torch.device, tensor: Tensor) -> Tensor:
    storage_of(tensor).pretended = device
    return tensor


def is_pinned(tensor: Tensor) -> bool:
    return hasattr(storage_of(tensor), "is_pretend_pinned")


def pin(tensor: Tensor) -> Tensor:
    storage_of(tensor).is_pretend_pinned = True
    return tensor


# These two run for every operation, where torch's own pytree functions would be most of the time.
def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    if isinstance(value, dict):
        return tensors_in(list(value.values()))
    return [value] if isinstance(value, Tensor) else []


def replaced(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """A copy of nested arguments, with `replace` applied to those of that kind."""
    if type(value) in (list, tuple):
        return type(value)(replaced(item, kind, replace) for item in value)
    if isinstance(value, dict):
        return {name: replaced(item, kind, replace) for name, item in value.items()}
    return replace(value) if isinstance(value, kind) else value
