"""Hands tensors to the core by address, when they are on the wrapper's own GPU."""

import torch
from torch import Tensor

from boxps._engine.engine import Engine
from boxps._engine.pulls import DeviceArray, Floats


def is_shared(engine: Engine, device: torch.device | None) -> bool:
    """Whether the wrapper's kernels can use memory on this device.

    The rows of a sharded table are pooled on the host, where they arrive.
    """
    is_own = device is not None and device.type == "cuda" and device.index == engine.native.ordinal
    return is_own and engine.ranks.is_alone


def current_stream(device: torch.device) -> int:
    return torch.cuda.current_stream(device).cuda_stream


def by_address(tensor: Tensor) -> DeviceArray:
    """The tensor must be contiguous float32, and outlive the call that is given this.

    The work goes on the stream that torch would use, so its allocator needs no further care.
    """
    return DeviceArray(tensor.data_ptr(), tensor.numel(), current_stream(tensor.device))


def for_core(engine: Engine, tensor: Tensor) -> Floats:
    """As `by_address`, or else the tensor's values on the host."""
    return by_address(tensor) if is_shared(engine, tensor.device) else tensor.cpu().numpy()
