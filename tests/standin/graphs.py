"""torch.cuda's graphs. The driver captures boxps's launches, and a placeholder for each of torch's
operations. A replay runs the two kinds in turn.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import _disable_current_modes

from .placement import CPU, device_of, is_pinned, replaced, storage_of, tensors_in
from .streams import Stream, call, current_stream, on_stream

MODES = ("global", "thread_local", "relaxed")
# They allocate, and launch nothing.
EMPTY = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


@dataclass
class Traffic:
    """What torch has moved between the host and the GPUs. It only grows."""

    blocking_reads: int = 0
    blocking_uploads: int = 0
    uploaded_bytes: int = 0


traffic = Traffic()


class Address:
    """All that a captured kernel knows of a tensor. It does not keep the memory alive."""

    def __init__(self, tensor: Tensor) -> None:
        self.storage = StorageWeakRef(tensor.untyped_storage())
        self.dtype = tensor.dtype
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self) -> Tensor:
        if (storage := UntypedStorage._new_with_weak_ptr(self.storage.cdata)) is None:
            shape = list(self.layout[1])
            raise RuntimeError(f"a replay uses a tensor of shape {shape} that has been freed")
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.layout)


@dataclass
class Operation:
    node: int
    function: OpOverload
    given: tuple[tuple[Any, ...], dict[str, Any]]
    # By their place among the results.
    outputs: dict[int, Address]

    def run(self) -> None:
        arguments, keywords = replaced(self.given, Address, Address.tensor)
        results = tensors_in(self.function(*arguments, **keywords))
        for place, output in self.outputs.items():
            output.tensor().copy_(results[place])


def rehearse(function: OpOverload, given: Any, device: str) -> tuple[Any, dict[int, Tensor]]:
    """Its result for zeros of the arguments' shapes, and the argument that each stood for."""
    originals, kept = {}, []

    def blank(tensor: Tensor) -> Tensor:
        copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
        if device == "cpu":
            copy.untyped_storage().fill_(0)
        originals[id(copy)] = tensor
        kept.append(copy)
        return copy

    arguments, keywords = replaced(given, Tensor, blank)
    with torch.random.fork_rng(devices=[]):
        result = function(*arguments, **keywords)
    returned = {id(tensor) for tensor in tensors_in(result)}
    return result, {key: tensor for key, tensor in originals.items() if key in returned}


@dataclass
class Recording:
    operations: list[Operation] = field(default_factory=list)
    # The graph's private memory: whatever was allocated during the capture.
    pool: list[UntypedStorage] = field(default_factory=list)
    # Tensors whose address was taken, as for a kernel of boxps.
    exposed: list[Address] = field(default_factory=list)
    uploaded_bytes: int = 0

    def record(self, function: OpOverload, given: Any, stream: Stream) -> Any:
        """Gives results of the right shapes, which hold garbage until a replay."""
        try:
            result, originals = rehearse(function, given, "cpu")
        except (RuntimeError, IndexError):
            # Zeros are bad values for it, as for a division of integers.
            result, originals = rehearse(function, given, "meta")

        def allocate(like: Tensor) -> Tensor:
            if (original := originals.get(id(like))) is not None:
                return original if original.shape == like.shape else original.resize_(like.shape)
            output = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)
            self.pool.append(output.untyped_storage().fill_(0xFF))
            return output

        is_new = [id(tensor) not in originals for tensor in tensors_in(result)]
        result = replaced(result, Tensor, allocate)
        outputs = {n: Address(one) for n, one in enumerate(tensors_in(result)) if is_new[n]}
        if function.overloadpacket.__name__ not in EMPTY:
            call("standin_capture_placeholder", stream.handle, byref(node := c_size_t()))
            frozen = replaced(given, Tensor, self.argument)
            self.operations.append(Operation(node.value, function, frozen, outputs))
        return result

    @staticmethod
    def argument(tensor: Tensor) -> Address | Tensor:
        """A kernel is given a scalar on the CPU by value."""
        return (
            tensor.clone()
            if device_of(tensor) == CPU and not is_pinned(tensor)
            else Address(tensor)
        )


# At most one, as torch demands.
underway: list[Recording] = []
# Torch's generator of random numbers is told of a capture's end only if that has succeeded.
generator = SimpleNamespace(is_capturing=False)


def recording_of(stream: Stream) -> Recording | None:
    return underway[0] if underway and stream.is_capturing() else None


def note_address_taken(tensor: Tensor) -> None:
    if underway and storage_of(tensor).nbytes() and recording_of(current_stream(device_of(tensor))):
        underway[0].exposed.append(Address(tensor))


class CUDAGraph:
    pools = itertools.count(1)

    def __init__(self) -> None:
        self.recording, self.executable = Recording(), c_void_p()

    def __del__(self) -> None:
        self.reset()

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global") -> None:
        self.stream, self.pool_id = current_stream(), pool or graph_pool_handle()
        if self.executable:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        if self.stream.cuda_stream == 0:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if underway:
            raise RuntimeError("Only one capture may be underway at a time in a process.")
        call("cuStreamBeginCapture_v2", self.stream.handle, MODES.index(capture_error_mode))
        self.recording = Recording()
        underway.append(self.recording)
        generator.is_capturing = True

    def capture_end(self) -> None:
        if current_stream() != self.stream:
            raise RuntimeError("Capture must end on the same stream it began on.")
        underway.clear()
        call("cuStreamEndCapture", self.stream.handle, byref(graph := c_void_p()))
        generator.is_capturing = False
        call("cuGraphInstantiateWithFlags", byref(self.executable), graph, c_uint64(0))
        call("cuGraphDestroy", graph)

    def replay(self) -> None:
        if not self.executable:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        stream, first = current_stream(self.stream.device), 0

        def launch_until(end: int) -> None:
            if first == 0 or first != end:
                span = c_size_t(first), c_size_t(end)
                call("standin_launch_nodes", self.executable, stream.handle, *span)

        with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.no_grad():
            for address in self.recording.exposed:
                address.tensor()
            for operation in self.recording.operations:
                launch_until(operation.node)
                operation.run()
                first = operation.node + 1
            launch_until(-1)
        traffic.uploaded_bytes += self.recording.uploaded_bytes

    def pool(self) -> tuple[int, int]:
        return self.pool_id

    def reset(self) -> None:
        if self.executable:
            call("cuGraphExecDestroy", self.executable)
        self.recording, self.executable = Recording(), c_void_p()


def graph_pool_handle() -> tuple[int, int]:
    return 0, next(CUDAGraph.pools)


@contextmanager
def capturing(
    cuda_graph: CUDAGraph,
    pool: Any = None,
    stream: Stream | None = None,
    capture_error_mode: str = "global",
) -> Iterator[None]:
    """`torch.cuda.graph`, which begins with a wait for the whole GPU."""
    call("cuCtxSynchronize")
    with on_stream(stream or Stream()):
        cuda_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        finally:
            cuda_graph.capture_end()
