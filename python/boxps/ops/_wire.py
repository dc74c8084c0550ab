"""Puts tensors, and headers that describe them, in the form that a back end can carry."""

import atexit
import ctypes
import datetime
import json
import threading
from collections.abc import Iterable
from typing import NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor

from boxps.errors import RankError

CPU = torch.device("cpu")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Those that both Gloo and NCCL know.
NATIVE_DTYPES = {torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64, *_FLOATS}
HEADER_BYTES = 512
_SLICE = datetime.timedelta(seconds=0.25)

_is_exiting = threading.Event()
atexit.register(_is_exiting.set)


class Header(NamedTuple):
    """Goes ahead of a tensor, since Gloo aborts the process on one that is larger than expected."""

    subject: str
    dtype: str | None
    shape: list[int] | None
    needs_grad: bool
    is_on_gpu: bool
    is_root: bool = False

    def encode(self) -> Tensor:
        text = bytearray(json.dumps(self).encode().ljust(HEADER_BYTES))
        if len(text) > HEADER_BYTES:
            raise ValueError("the tensor has too many axes to be sent")
        return torch.frombuffer(text, dtype=torch.uint8)

    @classmethod
    def decode(cls, encoded: Tensor, operation: str) -> Self:
        try:
            return cls(*json.loads(encoded.cpu().numpy().tobytes()))
        except (ValueError, TypeError):
            raise RankError(f"{operation} failed: another rank is out of step") from None


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def carries(group: dist.ProcessGroup, device: torch.device) -> bool:
    """Whether the group sends from this kind of device."""
    backends = dist.get_backend_config(group)
    # Gloo takes GPU tensors in some operations only.
    is_gloo_on_gpu = device.type == "cuda" and "cuda:gloo" in backends
    return f"{device.type}:" in backends and not is_gloo_on_gpu


def own_gpu(group: dist.ProcessGroup, devices: Iterable[torch.device]) -> torch.device:
    """The first GPU among the devices, or else the group's.

    Torch's current GPU comes last. It is number 0 on every rank and in every thread until it is
    set, and NCCL refuses two ranks on one GPU.
    """
    known = (*devices, group.bound_device_id)
    numbered = (one for one in known if one and one.type == "cuda" and one.index is not None)
    return next(numbered, torch.device("cuda"))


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
