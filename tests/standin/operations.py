"""Sees each of torch's operations, those of backward passes too, as it reaches a kernel.

It puts the results on the right device, counts what a GPU would have to wait for, and hands the
operation to a capture if there is one.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tag, Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from .graphs import generator, recording_of, traffic, underway
from .placement import CPU, device_of, is_pinned, pin, put_on, storage_of, tensors_in
from .streams import current_stream

INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# Views that their schemas do not declare.
HIDDEN_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}


class Caller(threading.local):
    """What torch's own code would know of devices, were they real."""

    # The device that the call from Python names.
    asked: torch.device | None = None
    # That of the call's inputs or the latest operation's, for a tensor that is made from nothing.
    ambient = CPU


caller = Caller()


@contextmanager
def calling(ambient: torch.device, asked: torch.device | None = None) -> Iterator[None]:
    before = caller.ambient, caller.asked
    caller.ambient, caller.asked = ambient, asked
    try:
        yield
    finally:
        caller.ambient, caller.asked = before


def wait_for(device: torch.device, cause: str) -> None:
    """Only during a capture does the driver hear of it, to refuse it where CUDA would."""
    try:
        if underway:
            current_stream(device).synchronize()
    except RuntimeError as error:
        raise RuntimeError(f"{error} (in {cause})") from None


def read(device: torch.device, cause: str) -> None:
    wait_for(device, cause)
    traffic.blocking_reads += 1


def upload(tensor: Tensor, device: torch.device, is_non_blocking: bool = False) -> None:
    if tensor.numel() and not (is_non_blocking and is_pinned(tensor)):
        wait_for(device, "a copy from the host")
        traffic.blocking_uploads += 1
    counts = recording_of(current_stream(device)) or traffic
    counts.uploaded_bytes += (tensor._values() if tensor.is_sparse else tensor).nbytes


def note_indexing(name: str, arguments: tuple[Any, ...], device: torch.device) -> None:
    indices = tensors_in(arguments[1])
    masks = [one for one in indices if one.dtype in (torch.bool, torch.uint8)]
    host_values = [one for one in tensors_in(arguments[2:]) if device_of(one) == CPU]
    is_masked_fill = host_values and len(masks) == len(indices) == 1 and not any(arguments[3:4])
    for tensor in indices if is_masked_fill else indices + host_values:
        if device_of(tensor) == CPU:
            upload(tensor, device)
    if not is_masked_fill and any(device_of(mask) != CPU for mask in masks):
        read(device, f"{name} with a mask")


def note_copy(source: Tensor, to: torch.device, is_non_blocking: bool, is_to_pinned: bool) -> None:
    if device_of(source) == CPU:
        upload(source, to, is_non_blocking)
    elif to == CPU and source.numel() and not (is_non_blocking and is_to_pinned):
        read(device_of(source), "a copy to the host")


def note_traffic(function: OpOverload, given: Any, gpu: torch.device, target: torch.device) -> None:
    (arguments, keywords), name = given, function.overloadpacket.__name__
    if name == "copy_":
        to, source = arguments[:2]
        note_copy(source, device_of(to), any(arguments[2:]), is_pinned(to))
    elif name == "_to_copy":
        note_copy(arguments[0], target, keywords.get("non_blocking", False), is_to_pinned=True)
    elif name in INDEXING:
        note_indexing(name, arguments, gpu)
    elif reads_values(function) and keywords.get("output_size") is None:
        read(gpu, name)


@cache
def reads_values(function: OpOverload) -> bool:
    """Whether the host needs a tensor's values, for the result or for its shape."""
    return bool({Tag.data_dependent_output, Tag.dynamic_output_shape} & set(function.tags))


@cache
def launches(function: OpOverload) -> bool:
    schema, name = function._schema, function.overloadpacket.__name__
    if function.is_view or Tag.inplace_view in function.tags or name in HIDDEN_VIEWS:
        return False
    return schema.is_mutable or any("Tensor" in str(result.type) for result in schema.returns)


@cache
def is_composite(function: OpOverload) -> bool:
    """Only in inference mode does such an operation get here in one piece."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return function.namespace == "aten" and function.has_kernel_for_dispatch_key(key)


class Operations(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or torch would import its compiler, which takes seconds."""
        return False

    def __torch_dispatch__(
        self, function: OpOverload, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        with torch._C.DisableTorchFunction():
            if torch.is_inference_mode_enabled() and is_composite(function):
                with self:
                    return function.decompose(*arguments, **keywords)
            return self.run(function, arguments, keywords)

    @staticmethod
    def run(function: OpOverload, arguments: Any, keywords: dict[str, Any]) -> Any:
        given = arguments, keywords
        inputs = tensors_in(given)
        source = next((device for device in map(device_of, inputs) if device != CPU), CPU)
        if inputs:
            caller.ambient = source
        elif "device" in keywords:
            source = caller.ambient
        target = (caller.asked or source) if "device" in keywords else source
        is_transfer = function is torch.ops.aten._to_copy.default
        gpu = source if is_transfer and target == CPU else target
        if gpu == CPU:
            return function(*arguments, **keywords)
        note_traffic(function, given, gpu, target)
        old = {storage_of(tensor)._cdata for tensor in inputs}
        recording = recording_of(current_stream(gpu)) if underway else None
        if recording and (function.namespace == "c10d" or any(one.is_sparse for one in inputs)):
            raise NotImplementedError(f"the stand-in captures no collective or sparse {function}")
        if generator.is_capturing and not underway and Tag.nondeterministic_seeded in function.tags:
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
        if recording and launches(function):
            result = recording.record(function, given, current_stream(gpu))
        else:
            result = function(*arguments, **keywords)
        for output in tensors_in(result):
            if storage_of(output)._cdata not in old:
                put_on(target, output)
                if target == CPU and keywords.get("non_blocking"):
                    pin(output)
        return result
