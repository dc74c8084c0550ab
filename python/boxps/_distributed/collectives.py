"""Collectives on tensors, straight on torch.distributed. They check nothing between ranks.

Each waits in slices, so that Ctrl-C is noticed. `name` describes the call in a `RankError`.
"""

import atexit
import ctypes
import datetime
import functools
import threading

import torch
import torch.distributed as dist
from torch import Tensor

from boxps._distributed import world
from boxps.errors import RankError

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Those that both Gloo and NCCL know.
NATIVE_DTYPES = {torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64, *_FLOATS}

# Gloo's ring takes many round trips. One is enough, where that sends no more, or only little.
_DIRECT_BYTES = 256 << 10
_DIRECT_RANKS = 16
_SLICE = datetime.timedelta(seconds=0.25)

_is_exiting = threading.Event()
atexit.register(_is_exiting.set)


def all_to_all(
    name: str,
    values: Tensor,
    send_counts: list[int],
    recv_counts: list[int],
    group: dist.ProcessGroup,
) -> Tensor:
    """Sends each rank its count of rows, and returns the rows of all in rank order."""
    received = values.new_empty(sum(recv_counts), *values.shape[1:])
    with world.reporting(name):
        work = dist.all_to_all_single(received, values, recv_counts, send_counts, group, True)
        finish(work, group, values.device)
    return received


def all_reduce_sum(name: str, values: Tensor, group: dist.ProcessGroup) -> Tensor:
    """A new tensor, with the same bits on every rank."""
    ranks = group.size()
    is_cheap = ranks == 2 or values.nbytes * ranks <= _DIRECT_BYTES
    if is_cheap and 1 < ranks <= _DIRECT_RANKS and values.is_cpu:
        return _sum_directly(name, outgoing(values, values.device), group)
    total = outgoing(values, values.device, copy=True)
    with world.reporting(name):
        finish(dist.all_reduce(total, dist.ReduceOp.SUM, group, True), group, total.device)
    return total


def _sum_directly(name: str, own: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Every rank sends its values to all others, and adds in rank order."""
    counts = [1] * group.size()
    counts[group.rank()] = 0
    copies = own.unsqueeze(0).expand(group.size() - 1, *own.shape).contiguous()
    parts = list(all_to_all(name, copies, counts, counts, group).unbind())
    parts.insert(group.rank(), own)
    return functools.reduce(torch.add, parts)


def broadcast(name: str, values: Tensor, group: dist.ProcessGroup) -> Tensor:
    """A copy of rank 0's values. All ranks must give the same shape and dtype."""
    result = outgoing(values, values.device, copy=True)
    with world.reporting(name):
        work = dist.broadcast(raw(result), dist.get_global_rank(group, 0), group, True)
        finish(work, group, result.device)
    return result


def outgoing(tensor: Tensor, device: torch.device, *, copy: bool = False) -> Tensor:
    """The values in one block on the device, with no gradient."""
    values = tensor.detach().resolve_conj().resolve_neg()
    return values.to(device, copy=copy, memory_format=torch.contiguous_format).contiguous()


def raw(tensor: Tensor) -> Tensor:
    """The same memory and first axis, as bytes if a back end might not know the dtype."""
    return tensor if tensor.dtype in NATIVE_DTYPES else tensor.unsqueeze(-1).view(torch.uint8)


def finish(work: dist.Work | None, group: dist.ProcessGroup, device: torch.device) -> None:
    """Waits for a collective, in slices so that Ctrl-C is noticed."""
    assert work is not None
    if device.type != "cpu":
        # This only orders the streams, and NCCL would take a slice for the deadline.
        work.wait()
        return
    try:
        while not _has_ended(work):
            # Python's exit would end this thread within torch, which aborts the process.
            if _is_exiting.is_set() and threading.current_thread() is not threading.main_thread():
                raise RankError("Python is exiting")
    except BaseException:
        if not work.is_completed():
            # Never freed, since the group's end would wait for the work, and that needs Python.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object((work, group)))
        raise


def _has_ended(work: dist.Work) -> bool:
    try:
        work.wait(_SLICE)
    except RuntimeError as error:
        # A slice's end leaves the work running. The deadline has another message.
        if str(error).startswith("Operation timed out!"):
            return False
        raise
    return True
