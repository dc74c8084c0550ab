"""One tensor from one rank to another."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from boxps import _arguments
from boxps._distributed import collectives, world
from boxps.ops import _fields, _point_to_point, _wire
from boxps.ops._base import Operator, Tensors, exactly, needs_grad, run, track


@dataclasses.dataclass(slots=True)
class RemoteSend(Operator):
    """Sends a copy of a tensor to the `RemoteRecv` with the same key, and does not wait for it.

    The output is empty. A backward pass through it receives the tensor's gradient.
    """

    key: str | None = None
    addr: str | None = None
    port: int | None = None
    rank_to: int | None = None

    def _run(self, tensors: Tensors) -> Tensors:
        key = _fields.key(self.key)
        (tensor,) = exactly(1, self, tensors)
        group, rank = _peer("rank_to", self.rank_to, self.addr, self.port)
        values = collectives.outgoing(tensor, _wire.CPU, copy=True)
        dtype = _wire.dtype_name(tensor.dtype)
        is_tracked = needs_grad(tensors)
        header = _wire.Header(_subject(key), dtype, list(tensor.shape), is_tracked, False)
        _point_to_point.send(group, rank, (header, values), f"RemoteSend {key!r} to rank {rank}")
        outputs = (tensor.new_empty(0),)
        return track(self, tensors, outputs) if is_tracked else outputs

    def _run_backward(self, grads: Tensors) -> Tensors:
        key = f"{_fields.key(self.key)}:grad"
        return run(RemoteRecv(key, self.addr, self.port, self.rank_to), grads)


@dataclasses.dataclass(slots=True)
class RemoteRecv(Operator):
    """Waits for the tensor of the `RemoteSend` with the same key, and puts it on device `cn`.

    `shape` and `dtype` are checked if they are set. It needs no input; one that is given is not
    read, and gets a gradient of zeros. The output needs a gradient if the sender's tensor does.
    """

    key: str | None = None
    addr: str | None = None
    port: int | None = None
    rank_from: int | None = None
    shape: Sequence[int] | None = None
    cn: str | torch.device | None = None
    dtype: Any = None

    def _run(self, tensors: Tensors) -> Tensors:
        key = _fields.key(self.key)
        dtype = _fields.dtype(self.dtype)
        shape = None if self.shape is None else _fields.sizes("shape", self.shape)
        device = _fields.device("cn", self.cn) or (tensors[0].device if tensors else _wire.CPU)
        if tensors:
            exactly(1, self, tensors)
        group, rank = _peer("rank_from", self.rank_from, self.addr, self.port)
        name = f"RemoteRecv {key!r} from rank {rank}"
        header, tensor = _point_to_point.receive(group, rank, _subject(key), name)
        if dtype not in (None, tensor.dtype):
            raise TypeError(f"{name}: dtype is {dtype}, but {tensor.dtype} was sent")
        if shape not in (None, header.shape):
            raise ValueError(f"{name}: shape is {shape}, but {header.shape} was sent")
        outputs = (tensor.to(device),)
        if not header.needs_grad:
            return outputs
        return track(self, tensors, outputs, lambda _: map(torch.zeros_like, tensors))

    def _run_backward(self, grads: Tensors) -> Tensors:
        key = f"{_fields.key(self.key)}:grad"
        return run(RemoteSend(key, self.addr, self.port, self.rank_from), grads)


def _subject(key: str) -> str:
    """Of one length, to fit in a header."""
    return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()


def _peer(
    name: str, value: int | None, addr: str | None, port: int | None
) -> tuple[dist.ProcessGroup, int]:
    rank = _arguments.integer(name, _fields.required(name, value), 0)
    group = world.find(addr=addr, port=port)
    if rank == group.rank() or rank >= group.size():
        raise ValueError(f"{name} must be another of the {group.size()} rank(s), not {rank}")
    return group, rank
