"""Captures a step as one CUDA graph, and replays it for one batch after another."""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch
from torch import Tensor

from boxps import _core
from boxps._batch import Batch, dense_values, state_of
from boxps._engine.gpu_tensors import current_stream

Step = Callable[[Batch], dict[str, Tensor]]

# Other threads go on loading the next pass.
_MODE = "thread_local"


class _Captured(NamedTuple):
    key: Hashable
    graph: torch.cuda.CUDAGraph
    native: _core.CapturedStep
    # Each replay overwrites them.
    outputs: dict[str, Tensor]


class StepGraph:
    """A *key* stands for all that a step's launches depend on, other than the core's cursor.

    The first step with a new key runs at the cursor without being captured, so that both the core
    and torch make their allocations. The second is captured.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Torch cannot capture on its default stream.
        self._stream = torch.cuda.Stream(device)
        self._rehearsed: Hashable = None
        # It stays true if that uncaptured step raises an error.
        self.is_rehearsing = False
        self._captured: _Captured | None = None

    def run(self, batch: Batch, step: Step, own_key: Hashable) -> dict[str, Tensor] | None:
        """Queues the step. `None` if this batch cannot use the cursor, and nothing was queued."""
        state = state_of(batch)
        gpu = state.engine.gpu
        stream = current_stream(self._device)
        if not gpu.seek(state.native, stream):
            return None
        key = own_key, gpu.cursor_key(state.native)
        if key == self._rehearsed and (self._captured is None or self._captured.key != key):
            self._captured = None
            graph = torch.cuda.CUDAGraph()
            self._captured = _Captured(key, graph, *self._at_cursor(batch, step, graph))
        if self._captured is not None and self._captured.key == key:
            _, graph, native, outputs = self._captured
            graph.replay()
            gpu.note_step(native, state.native, stream)
            return {name: values.clone() for name, values in outputs.items()}
        native, outputs = self._at_cursor(batch, step, None)
        self._rehearsed = own_key, gpu.cursor_key(state.native)
        gpu.note_step(native, state.native, stream)
        return outputs

    def _at_cursor(
        self, batch: Batch, step: Step, graph: torch.cuda.CUDAGraph | None
    ) -> tuple[_core.CapturedStep, dict[str, Tensor]]:
        state = state_of(batch)
        gpu = state.engine.gpu
        current = torch.cuda.current_stream(self._device)
        earlier = gpu.unconfirmed_pushes()

        def run() -> dict[str, Tensor]:
            # This moves the cursor on.
            dense_values(batch)
            self.is_rehearsing = graph is None
            outputs = step(batch)
            self.is_rehearsing = False
            return outputs

        self._stream.wait_stream(current)
        state.dense = None
        state.is_at_cursor = True
        try:
            gpu.enter_cursor(graph is not None)
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                outputs = run() if graph is None else _capture(graph, run)
        finally:
            state.is_at_cursor = False
            native = gpu.leave_cursor(earlier)
            current.wait_stream(self._stream)
        return native, outputs


def _capture(
    graph: torch.cuda.CUDAGraph, run: Callable[[], dict[str, Tensor]]
) -> dict[str, Tensor]:
    # Each graph has memory of its own, and torch keeps a dead one's until it is told to free it.
    torch.cuda.empty_cache()
    pool = torch.cuda.graph_pool_handle()
    with _without_garbage_collection():
        graph.capture_begin(pool, capture_error_mode=_MODE)
        try:
            outputs = run()
        except BaseException:
            with suppress(RuntimeError):
                _end_capture(graph, pool)
            raise
        _end_capture(graph, pool)
    return outputs


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """The destructor of another graph would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _end_capture(graph: torch.cuda.CUDAGraph, pool: tuple[int, int]) -> None:
    """If CUDA has refused the capture, torch's allocator and generator think that it goes on.

    The one then frees no cached memory, and the other refuses to draw, as for dropout.
    """
    try:
        graph.capture_end()
    except RuntimeError:
        # Torch has renamed it, and has no public way. It fails where it is not needed.
        for name in ("_cuda_endAllocateToPool", "_cuda_endAllocateCurrentStreamToPool"):
            with suppress(AttributeError, RuntimeError):
                getattr(torch._C, name)(torch.cuda.current_device(), pool)  # noqa: SLF001
        # Only a capture that ends well resets the generator.
        trivial = torch.cuda.CUDAGraph()
        trivial.capture_begin(capture_error_mode=_MODE)
        torch.zeros(1, device="cuda")
        trivial.capture_end()
        raise
