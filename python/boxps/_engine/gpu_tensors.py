"""Hands tensors to the core by address, when they are on the wrapper's own GPU."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from boxps import _core
from boxps._engine.engine import Engine
from boxps._engine.pulls import Bfloat16Columns, DeviceArray, Floats


class DenseValues(NamedTuple):
    """All dense slots of a batch, a row for each record, and the stream that has gathered them."""

    floats: Tensor
    ints: Tensor
    stream: int


def is_shared(engine: Engine, device: torch.device | None) -> bool:
    """Whether the wrapper's kernels can use memory on this device.

    Without NCCL, the rows of a sharded table are pooled on the host, where they arrive.
    """
    is_own = device is not None and device.type == "cuda" and device.index == engine.native.ordinal
    return is_own and (engine.ranks.is_alone or engine.native.exchanges_on_gpus)


def current_stream(device: torch.device) -> int:
    return torch.cuda.current_stream(device).cuda_stream


def by_address(tensor: Tensor) -> DeviceArray:
    """The tensor must be contiguous, and outlive the call that is given this.

    The work goes on the stream that torch would use, so its allocator needs no further care.
    """
    return DeviceArray(tensor.data_ptr(), tensor.numel(), current_stream(tensor.device))


def for_core(engine: Engine, tensor: Tensor) -> Floats:
    """As `by_address`, or else the tensor's values on the host."""
    return by_address(tensor) if is_shared(engine, tensor.device) else tensor.cpu().numpy()


def takes_bfloat16(engine: Engine, device: torch.device | None) -> bool:
    """A GPU's rows cross to and from the host only as float32."""
    return engine.native.ordinal is None or is_shared(engine, device)


def bfloat16_columns(engine: Engine, tensor: Tensor, first_column: int) -> Bfloat16Columns:
    """As `for_core`, of a pull within a tensor that has a row for each record."""
    is_there = is_shared(engine, tensor.device)
    bits = by_address(tensor) if is_there else tensor.cpu().view(torch.int16).numpy()
    return Bfloat16Columns(bits, first_column, math.prod(tensor.shape[1:]))


def gather_dense(engine: Engine, batch: _core.Batch, device: torch.device) -> DenseValues:
    floats, ints = (
        torch.empty(len(batch), width, dtype=dtype, device=device)
        for width, dtype in zip(batch.dense_widths(), (torch.float32, torch.int64), strict=True)
    )
    engine.gpu.gather_dense(batch, by_address(floats), by_address(ints))
    return DenseValues(floats, ints, current_stream(device))


def count_keys(
    engine: Engine, batch: _core.Batch, slots: list[str] | None, device: torch.device | None
) -> Tensor:
    """The number of keys in each slot of each record, on that device."""
    # With other ranks, a GPU has only the keys that it owns.
    if not (is_shared(engine, device) and engine.ranks.is_alone):
        return torch.from_numpy(batch.lengths(slots)).to(device)
    width = len(batch.embedded_names(0) if slots is None else slots)
    lengths = torch.empty(len(batch), width, dtype=torch.int32, device=device)
    engine.gpu.lengths(batch, slots, by_address(lengths))
    return lengths
