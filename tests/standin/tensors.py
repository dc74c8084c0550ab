"""A stand-in for torch's side of a GPU: CPU tensors that say they are on one, and are as strict.

They do not mix with another device's, and NumPy cannot read them. `traffic` counts what torch
moves between them and the host. Other threads' use of torch goes unseen.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import standin

from . import graphs, streams
from .graphs import traffic
from .nccl import Calls, play_nccl
from .operations import Operations, calling, read
from .patching import Patch
from .placement import CPU, device_of, is_pinned, pin, tensors_in
from .streams import current_stream, numbered

__all__ = ["on_gpus", "traffic"]

# These take tensors of several devices, or their indices may be on the CPU.
MIXING = {"copy_", "__getitem__", "__setitem__", "__set__", "_has_compatible_shallow_copy_type"}
# These make their result on the host, and then move it.
FROM_VALUES = {"tensor", "as_tensor", "asarray", "new_tensor"}


class Move(torch.autograd.Function):
    """A copy to another device, whose gradient goes back to the first."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, device: torch.device, options: Any) -> Tensor:
        context.source = device_of(tensor), tensor.dtype
        with calling(device_of(tensor), device):
            return tensor.to(CPU, copy=True, **options)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        with torch._C.DisableTorchFunction():
            return moved(gradient, *context.source), None, None


def moved(tensor: Tensor, *arguments: Any, copy: bool = False, **keywords: Any) -> Tensor:
    if arguments and isinstance(arguments[0], Tensor):
        arguments = (device_of(arguments[0]), arguments[0].dtype, *arguments[1:])
    device, dtype, is_non_blocking, layout = torch._C._nn._parse_to(*arguments, **keywords)
    options = {"dtype": dtype, "non_blocking": is_non_blocking, "memory_format": layout}
    if device is None or numbered(device) == device_of(tensor):
        return tensor.to(copy=copy, **options)
    return Move.apply(tensor, numbered(device), options)


def tolist(tensor: Tensor) -> Any:
    if device_of(tensor) != CPU:
        read(device_of(tensor), "tolist")
    return tensor.tolist()


def data_ptr(tensor: Tensor) -> int:
    if device_of(tensor) != CPU:
        graphs.note_address_taken(tensor)
    return tensor.data_ptr()


METHODS: dict[str, Callable[..., Any]] = {
    "to": moved,
    "cpu": lambda tensor: moved(tensor, CPU),
    "cuda": lambda tensor, device=None, **rest: moved(tensor, numbered(device), **rest),
    "tolist": tolist,
    "data_ptr": data_ptr,
    "pin_memory": lambda tensor: tensor if is_pinned(tensor) else pin(tensor.clone()),
    "is_pinned": is_pinned,
    "record_stream": lambda tensor, stream: None,
}


class Devices(TorchFunctionMode):
    """Sees each call from Python, while it still names devices."""

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        name, keywords = function.__name__, dict(keywords or {})
        if name == "__get__":
            return self.attribute(function, *arguments)
        if name in METHODS:
            return METHODS[name](*arguments, **keywords)
        if name == "_parse_to":
            return function(*arguments, **keywords)
        device = self.common_device(name, tensors_in((arguments, keywords)))
        asked, pins = None, keywords.pop("pin_memory", False)
        if keywords.get("device") is not None and numbered(keywords["device"]).type != "meta":
            asked, keywords["device"] = numbered(keywords["device"]), CPU
        if name in FROM_VALUES:
            with calling(CPU):
                result = function(*arguments, **keywords)
            result = moved(result, asked or device)
        else:
            with calling(device, asked):
                result = function(*arguments, **keywords)
        return pin(result) if pins else result

    @staticmethod
    def common_device(name: str, inputs: list[Tensor]) -> torch.device:
        # A scalar on the CPU goes with any device.
        devices = {device_of(one) for one in inputs if one.ndim or device_of(one) != CPU} or {CPU}
        if name in ("numpy", "__array__") and devices != {CPU}:
            raise TypeError("can't convert a tensor on a GPU to NumPy")
        if len(devices) == 1:
            return devices.pop()
        if name not in MIXING or (name.endswith("etitem__") and device_of(inputs[0]) == CPU):
            raise RuntimeError(f"{name} expected all tensors on one device, but found {devices}")
        return device_of(inputs[0])

    @staticmethod
    def attribute(getter: Any, tensor: Tensor) -> Any:
        name = getattr(getter.__self__, "__name__", None)
        if name == "device":
            return device_of(tensor)
        if name in ("is_cuda", "is_cpu"):
            return f"is_{device_of(tensor).type}" == name
        return getter(tensor)


def outside_captures(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arguments: Any, **keywords: Any) -> Any:
        if current_stream().is_capturing():
            raise RuntimeError("operation not permitted when stream is capturing")
        return function(*arguments, **keywords)

    return run


def play_cuda(patch: Patch) -> None:
    answers = {
        "is_available": lambda: True,
        "device_count": lambda: standin.controls().devices,
        "get_device_properties": lambda ordinal: SimpleNamespace(uuid=f"GPU-{ordinal}"),
        "device": streams.DeviceContext,
        "current_device": lambda: streams.current.ordinal,
        "set_device": streams.set_device,
        "Event": streams.Event,
        "Stream": streams.Stream,
        "stream": streams.on_stream,
        "current_stream": current_stream,
        "default_stream": streams.default_stream,
        "set_stream": streams.set_stream,
        "synchronize": lambda device=None: streams.call("cuCtxSynchronize") and None,
        "CUDAGraph": graphs.CUDAGraph,
        "graph": graphs.capturing,
        "graph_pool_handle": graphs.graph_pool_handle,
        "is_current_stream_capturing": lambda: current_stream().is_capturing(),
        "empty_cache": lambda: None,
        # The pretend GPUs draw from the CPU's generator.
        "get_rng_state": outside_captures(lambda device=None: torch.get_rng_state()),
        "set_rng_state": outside_captures(lambda state, device=None: torch.set_rng_state(state)),
    }
    for name, answer in answers.items():
        patch.setattr(torch.cuda, name, answer)


def play_autocast(patch: Patch) -> None:
    """The tensors are really the CPU's, so its autocast stands in for CUDA's."""
    start, is_enabled = torch.autocast.__init__, torch.is_autocast_enabled
    patch.setattr(
        torch.autocast,
        "__init__",
        lambda self, device_type, *rest, **keywords: start(self, "cpu", *rest, **keywords),
    )
    patch.setattr(torch, "is_autocast_enabled", lambda device_type="cuda": is_enabled("cpu"))


def mend_internals(patch: Patch) -> None:
    """Where torch's own code would see through the pretence."""
    run_backward = torch.autograd._engine_run_backward
    group = torch._C._group_tensors_by_device_and_dtype

    def run_backward_on_devices(*arguments: Any, **keywords: Any) -> Any:
        # `backward` is itself a call that `Devices` sees, so it is off at this point.
        with Devices():
            return run_backward(*arguments, **keywords)

    def group_by_pretended(*arguments: Any) -> dict[tuple[torch.device, torch.dtype], Any]:
        groups = group(*arguments).items()
        return {(device_of(lists[0][0][0]), dtype): lists for (_, dtype), lists in groups}

    patch.setattr(torch.autograd, "_engine_run_backward", run_backward_on_devices)
    patch.setattr(torch._C, "_group_tensors_by_device_and_dtype", group_by_pretended)
    if hasattr(torch, "accelerator"):
        patch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
        patch.setattr(torch.accelerator, "current_stream", current_stream)
    # Newer optimizers ask the accelerator whether a graph is being captured.
    name = "_accelerator_graph_capture_health_check"
    if check := getattr(torch.optim.Optimizer, name, None):

        def check_on_cuda(optimizer: torch.optim.Optimizer) -> None:
            with Patch() as inner:
                inner.setattr(torch.accelerator, "current_accelerator", lambda **_: numbered(None))
                check(optimizer)

        patch.setattr(torch.optim.Optimizer, name, check_on_cuda)


@contextmanager
def on_gpus(stream: int = 0) -> Iterator[Calls]:
    """The driver's stand-in works on these tensors in place. `stream` is current at first."""
    with Patch() as patch, Devices(), Operations():
        patch.setattr(standin.controls(), "is_eager", 1)
        patch.setattr(streams.Current, "initial_handle", stream)
        patch.setattr(streams.current, "streams", {})
        patch.setattr(streams.current, "ordinal", 0)
        patch.setattr(graphs.generator, "is_capturing", False)
        play_cuda(patch)
        play_autocast(patch)
        mend_internals(patch)
        yield play_nccl(patch)
