"""torch.cuda's streams, events and current device, on the stand-in's driver.

To the driver these streams are foreign, so they run their work at once, as torch's operations do.
"""

import ctypes
import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_void_p
from functools import cache
from typing import Any

import torch

NOT_READY = 600
EXPLANATIONS = {
    900: "operation not permitted when stream is capturing",
    901: "operation failed due to a previous error during capture",
    904: "capturing stream has unjoined work",
    905: "dependency created on uncaptured work in another stream",
}


@cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so")


def call(function: str, *arguments: Any) -> int:
    """Raises as torch does."""
    driver().cuCtxPushCurrent_v2(None)
    status = getattr(driver(), function)(*arguments)
    driver().cuCtxPopCurrent_v2(None)
    if status not in (0, NOT_READY):
        driver().cuGetErrorName(status, byref(name := ctypes.c_char_p()))
        raise RuntimeError(f"CUDA error: {EXPLANATIONS.get(status, name.value.decode())}")
    return status


class Current(threading.local):
    # What is current in a thread that has chosen no stream.
    initial_handle = 0

    def __init__(self) -> None:
        self.ordinal = 0
        self.streams: dict[int, Stream] = {}


current = Current()


def numbered(device: Any) -> torch.device:
    """A GPU without a number is the current one."""
    device = torch.device("cuda", device) if isinstance(device, int) else device
    device = torch.device(device or "cuda")
    if device.type != "cuda":
        return torch.device(device.type)
    return torch.device("cuda", current.ordinal if device.index is None else device.index)


class Event:
    def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
        self.handle = c_void_p()
        call("cuEventCreate", byref(self.handle), 0)

    def __del__(self) -> None:
        call("cuEventDestroy_v2", self.handle)

    def record(self, stream: "Stream | None" = None) -> None:
        call("cuEventRecord", self.handle, (stream or current_stream()).handle)

    def wait(self, stream: "Stream | None" = None) -> None:
        call("cuStreamWaitEvent", (stream or current_stream()).handle, self.handle, 0)

    def query(self) -> bool:
        return call("cuEventQuery", self.handle) != NOT_READY

    def synchronize(self) -> None:
        call("cuEventSynchronize", self.handle)


class Stream:
    handles = itertools.count(0x7000, 0x10)

    def __init__(self, device: Any = None, priority: int = 0, *, handle: int | None = None) -> None:
        self.device = numbered(device)
        self.cuda_stream = next(self.handles) if handle is None else handle
        self.handle = c_void_p(self.cuda_stream)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.cuda_stream == self.cuda_stream

    def __hash__(self) -> int:
        return self.cuda_stream

    def record_event(self, event: Event | None = None) -> Event:
        (event := event or Event()).record(self)
        return event

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def wait_stream(self, other: "Stream") -> None:
        self.wait_event(other.record_event())

    def synchronize(self) -> None:
        call("cuStreamSynchronize", self.handle)

    def is_capturing(self) -> bool:
        call("cuStreamIsCapturing", self.handle, byref(status := ctypes.c_int()))
        return status.value != 0


def default_stream(device: Any = None) -> Stream:
    return Stream(device, handle=0)


def current_stream(device: Any = None) -> Stream:
    chosen = current.streams.get(numbered(device).index)
    return chosen or Stream(device, handle=Current.initial_handle)


def set_stream(stream: Stream) -> None:
    current.streams[stream.device.index] = stream


def set_device(device: Any) -> None:
    current.ordinal = numbered(device).index


class DeviceContext:
    def __init__(self, device: Any) -> None:
        if (found := numbered(device)).type != "cuda":
            raise ValueError(f"Expected a cuda device, but got: {device}")
        self.idx = found.index

    def __enter__(self) -> None:
        self.before, current.ordinal = current.ordinal, self.idx

    def __exit__(self, *error: object) -> None:
        current.ordinal = self.before


@contextmanager
def on_stream(stream: Stream | None) -> Iterator[None]:
    stream = stream or current_stream()
    before = current_stream(stream.device)
    with DeviceContext(stream.device):
        set_stream(stream)
        try:
            yield
        finally:
            set_stream(before)
