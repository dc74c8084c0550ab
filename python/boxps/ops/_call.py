"""Checks one collective operation, agrees on it with the other ranks, and runs it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from boxps._distributed import collectives, world
from boxps.errors import RankError
from boxps.ops import _fields, _wire
from boxps.ops._base import Operator, Tensors, exactly, needs_grad
from boxps.ops._modes import (
    FROM_ROOT,
    JOINING,
    SPLITTING,
    SUMMING,
    TO_ROOT,
    CollectiveCommMode,
    Mode,
    as_mode,
)

_ALL_REDUCING = {
    Mode.ALL_REDUCE_MAX: dist.ReduceOp.MAX,
    Mode.ALL_REDUCE_MIN: dist.ReduceOp.MIN,
    Mode.ALL_REDUCE_PROD: dist.ReduceOp.PRODUCT,
}


@dataclasses.dataclass(slots=True)
class CollectiveFields(Operator):
    mode: CollectiveCommMode | str | None = None
    key: str | None = None
    nr_devices: int | None = None
    rank: int | None = None
    is_root: bool | None = None
    local_grad: bool | None = None
    addr: str | None = None
    port: int | None = None
    dtype: Any = None
    backend: str | None = None
    comp_node: str | torch.device | None = None
    _: dataclasses.KW_ONLY
    group: dist.ProcessGroup | None = None
    send_sizes: Sequence[int] | None = None
    receive_sizes: Sequence[int] | None = None


class Call:
    """One application of a `CollectiveComm`, with its fields checked."""

    def __init__(self, op: CollectiveFields, tensors: Tensors) -> None:
        self.mode = as_mode(op.mode)
        self.name = f"{self.mode.name} {key!r}" if (key := _fields.key(op.key)) else self.mode.name
        self.is_root = _fields.flag("is_root", op.is_root)
        _fields.flag("local_grad", op.local_grad)
        self.is_source = self.is_root or self.mode not in FROM_ROOT
        if self.is_source or tensors:
            exactly(1, op, tensors)
        self.tensor = tensors[0] if self.is_source else None
        self.needs_grad = self.is_source and needs_grad(tensors)
        self.dtype = _fields.dtype(op.dtype)
        if self.tensor is not None:
            if self.dtype not in (None, self.tensor.dtype):
                raise TypeError(
                    f"{self.name}: dtype is {self.dtype}, but the tensor is {self.tensor.dtype}"
                )
            self.dtype = self.tensor.dtype
        self.device = _fields.device("comp_node", op.comp_node) or (
            tensors[0].device if tensors else _wire.CPU
        )
        self.sizes = None
        if op.send_sizes is not None or op.receive_sizes is not None:
            if self.mode is not Mode.ALL_TO_ALL:
                raise ValueError(f"{self.name}: send_sizes and receive_sizes are for ALL_TO_ALL")
            self.sizes = (
                _fields.sizes("send_sizes", op.send_sizes),
                _fields.sizes("receive_sizes", op.receive_sizes),
            )
        self.group = world.find(
            op.group,
            addr=op.addr,
            port=op.port,
            rank=op.rank,
            nr_devices=op.nr_devices,
            backend=op.backend,
        )
        self.rank, self.ranks = self.group.rank(), self.group.size()
        self._devices = [self.device, *(tensor.device for tensor in tensors)]
        self.carrier = self._carrier_for(self.device)
        if self.sizes is not None:
            self._check_sizes(*self.sizes)

    def _carrier_for(self, device: torch.device) -> torch.device:
        """The device from which the group sends what is wanted on this one."""
        is_on_gpu = _wire.carries(self.group, device) == (device.type == "cuda")
        return _wire.own_gpu(self.group, self._devices) if is_on_gpu else _wire.CPU

    def _check_sizes(self, sent: list[int], received: list[int]) -> None:
        if not len(sent) == len(received) == self.ranks:
            raise ValueError(
                f"{self.name}: send_sizes and receive_sizes must each have {self.ranks} lengths, "
                f"one for each rank, not {len(sent)} and {len(received)}"
            )
        if sent[self.rank] != received[self.rank]:
            raise ValueError(
                f"{self.name}: send_sizes and receive_sizes must agree on this rank's own rows, "
                f"but have {sent[self.rank]} and {received[self.rank]}"
            )

    def check_alone(self, tensor: Tensor) -> None:
        self._accept(tensor.dtype, tensor.shape)

    def agree(self) -> None:
        """Finds the root, the shape and the dtype. If they are wrong, every rank raises alike."""
        own = _wire.Header(
            self.mode.name,
            None if self.dtype is None else _wire.dtype_name(self.dtype),
            None if self.tensor is None else list(self.tensor.shape),
            self.needs_grad,
            self.carrier.type == "cuda",
            self.is_root,
        )
        device = self._carrier_for(_wire.CPU)
        encoded = torch.empty(self.ranks, _wire.HEADER_BYTES, dtype=torch.uint8, device=device)
        with world.reporting(self.name):
            collectives.finish(
                self._all_gather(encoded, own.encode().to(device)), self.group, device
            )
        headers = [_wire.Header.decode(row, self.name) for row in encoded]

        if differing := _difference([header.subject for header in headers]):
            raise RankError(f"{self.name}: the ranks are out of step, with {differing}")
        roots = [rank for rank, header in enumerate(headers) if header.is_root]
        if self.mode in FROM_ROOT + TO_ROOT and len(roots) != 1:
            found = f"ranks {roots} have it" if roots else "none has"
            raise ValueError(f"{self.name}: exactly one rank must have is_root, but {found}")
        if differing := _difference([header.dtype for header in headers]):
            raise TypeError(f"{self.name}: the ranks differ in dtype, with {differing}")
        if differing := _difference([header.shape for header in headers]):
            raise ValueError(f"{self.name}: the ranks differ in shape, with {differing}")

        self.root = roots[0] if roots else 0
        source = headers[self.root]
        assert source.dtype is not None
        assert source.shape is not None
        self._accept(getattr(torch, source.dtype), source.shape)
        # A rank that needs no gradient must still give its share of another's.
        self.needs_grad = any(header.needs_grad for header in headers)
        if any(header.is_on_gpu for header in headers):
            self.carrier = _wire.own_gpu(self.group, self._devices)

    def _accept(self, dtype: torch.dtype, shape: Sequence[int]) -> None:
        self.dtype, self.shape = dtype, tuple(shape)
        is_sum = self.mode in SUMMING
        # Gloo adds booleans as bytes, which leaves invalid ones.
        is_reducible = dtype in collectives.NATIVE_DTYPES and not (is_sum and dtype is torch.bool)
        if not is_reducible and (is_sum or self.mode in _ALL_REDUCING):
            raise TypeError(f"{self.name} cannot reduce dtype {dtype}")
        if not shape and self.mode in SPLITTING + JOINING:
            raise ValueError(f"{self.name} works along axis 0, which a scalar does not have")
        if self.sizes is not None:
            if (total := sum(self.sizes[0])) != shape[0]:
                raise ValueError(
                    f"{self.name}: send_sizes add up to {total}, but there are {shape[0]} rows"
                )
        elif self.mode in SPLITTING and shape[0] % self.ranks:
            raise ValueError(f"{self.name} cannot split {shape[0]} rows among {self.ranks} ranks")

    def _empty(self, rows: int | None = None) -> Tensor:
        shape = self.shape if rows is None else (rows, *self.shape[1:])
        return torch.empty(shape, dtype=self.dtype, device=self.carrier)

    def _all_gather(self, result: Tensor, own: Tensor) -> dist.Work | None:
        flat = collectives.raw(result).view(-1)
        part = collectives.raw(own).view(-1)
        work: dist.Work | None = dist.all_gather_into_tensor(flat, part, self.group, True)
        return work

    def run(self) -> Tensor:
        if self.mode is Mode.ALL_REDUCE_SUM and self.tensor is not None:
            values = self.tensor.detach().to(self.carrier)
            return collectives.all_reduce_sum(self.name, values, self.group).to(self.device)
        is_in_place = self.mode in _ALL_REDUCING or self.mode in (Mode.REDUCE_SUM, Mode.BROADCAST)
        if self.tensor is None:
            own = self._empty(self.shape[0] // self.ranks if self.mode is Mode.SCATTER else None)
        else:
            own = collectives.outgoing(self.tensor, self.carrier, copy=is_in_place)
        result = own if is_in_place or self.tensor is None else self._empty(self._result_rows())
        with world.reporting(self.name):
            collectives.finish(self._start(result, own), self.group, self.carrier)
        if self.mode is Mode.REDUCE_SCATTER_SUM:
            parts = result.unflatten(0, (self.ranks, len(result) // self.ranks))
            result = parts.sum(0, dtype=self.dtype)
        elif self.mode in TO_ROOT and not self.is_root:
            result = result.new_empty(0)
        return result.to(self.device)

    def _result_rows(self) -> int:
        if self.sizes is not None:
            return sum(self.sizes[1])
        if self.mode is Mode.GATHER and not self.is_root:
            return 0
        if self.mode in JOINING:
            return self.shape[0] * self.ranks
        return self.shape[0] // self.ranks if self.mode is Mode.SCATTER else self.shape[0]

    def _start(self, result: Tensor, own: Tensor) -> Any:
        mode = self.mode
        group = self.group
        result = collectives.raw(result)
        own = collectives.raw(own)
        if mode in _ALL_REDUCING:
            return dist.all_reduce(result, _ALL_REDUCING[mode], group, True)
        # Gloo's own reduce-scatter is an all-reduce, which sends twice as much.
        if mode in (Mode.ALL_TO_ALL, Mode.REDUCE_SCATTER_SUM):
            sent, received = self.sizes or (None, None)
            return dist.all_to_all_single(result, own, received, sent, group, True)
        if mode is Mode.ALL_GATHER:
            return self._all_gather(result, own)
        root = dist.get_global_rank(group, self.root)
        if mode is Mode.BROADCAST:
            return dist.broadcast(result, root, group, True)
        if mode is Mode.REDUCE_SUM:
            return dist.reduce(result, root, dist.ReduceOp.SUM, group, True)
        whole = result if mode is Mode.GATHER else own
        parts = list(whole.tensor_split(self.ranks)) if self.is_root else None
        if mode is Mode.GATHER:
            return dist.gather(own, parts, root, group, True)
        return dist.scatter(result, parts, root, group, True)

    def local_gradient(self, grad: Tensor) -> Tensor:
        """The part of the gradient that comes by way of this rank's own output."""
        grad = grad.to(self.device)
        if self.mode in (Mode.ALL_REDUCE_SUM, Mode.BROADCAST):
            return grad if self.is_source else grad.new_empty(0)
        if grad.ndim == 0:
            raise ValueError(f"{self.name} works along axis 0, which a scalar does not have")
        if self.mode is Mode.REDUCE_SCATTER_SUM:
            own = grad
            sent = [len(grad)] * self.ranks
        else:
            sent, received = self.sizes or ([len(grad) // self.ranks] * self.ranks,) * 2
            if sum(received) != len(grad):
                raise ValueError(f"{self.name} has no output of {len(grad)} rows")
            own = grad.split(received)[self.rank]
        if self.mode is Mode.ALL_GATHER:
            return own
        parts = [grad.new_zeros(rows, *grad.shape[1:]) for rows in sent]
        parts[self.rank] = own
        return torch.cat(parts)


def _difference(values: Sequence[object]) -> str | None:
    """Names two ranks that disagree, among those that have a value."""
    known = [(rank, value) for rank, value in enumerate(values) if value is not None]
    for rank, value in known[1:]:
        if value != known[0][1]:
            return f"{known[0][1]} on rank {known[0][0]} and {value} on rank {rank}"
    return None
