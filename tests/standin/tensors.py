"""A stand-in for torch's side of a GPU: CPU tensors that say they are on one, and are as strict.

They do not mix with another device's, and NumPy cannot read them. NCCL is played by Gloo, and
refuses a tensor that is not on the rank's own GPU. Backward passes and other threads go unchecked.
"""

import os
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import standin

CPU = torch.device("cpu")
# These take tensors of several devices, or their indices may be on the CPU.
MIXING = {"copy_", "__getitem__", "__setitem__", "__set__", "_has_compatible_shallow_copy_type"}
COLLECTIVES = ("all_reduce", "all_to_all_single", "all_gather_into_tensor", "broadcast", "reduce")


def device_of(tensor):
    if tensor.is_sparse:
        return device_of(tensor._values())
    return getattr(tensor.untyped_storage(), "pretended", CPU)


def put_on(device, tensor):
    (tensor._values() if tensor.is_sparse else tensor).untyped_storage().pretended = device
    return tensor


def numbered(device):
    """Nothing sets the current GPU, so it is number 0."""
    device = torch.device(device)
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else CPU


def tensors_in(values):
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def moved(tensor, *arguments, copy=False, **keywords):
    if arguments and isinstance(arguments[0], Tensor):
        arguments = (device_of(arguments[0]), arguments[0].dtype)
    device, dtype, _, layout = torch._C._nn._parse_to(*arguments, **keywords)
    device = device_of(tensor) if device is None else numbered(device)
    copy = copy or device != device_of(tensor)
    return put_on(device, tensor.to(dtype or tensor.dtype, copy=copy, memory_format=layout))


class Devices(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name, keywords = function.__name__, dict(keywords or {})
        if name == "__get__":
            return self.attribute(function, *arguments)
        if name == "to":
            return moved(*arguments, **keywords)
        if name in ("cpu", "cuda"):
            return moved(arguments[0], name)
        if name == "_parse_to":
            return function(*arguments, **keywords)
        inputs = tensors_in((arguments, keywords))
        # A scalar on the CPU goes with any device.
        devices = {device_of(one) for one in inputs if one.ndim or device_of(one) != CPU} or {CPU}
        if name in ("numpy", "__array__") and devices != {CPU}:
            raise TypeError("can't convert a tensor on a GPU to NumPy")
        if len(devices) > 1 and (name not in MIXING or self.has_gpu_indices(name, inputs)):
            raise RuntimeError(f"{name} expected all tensors on one device, but found {devices}")
        device = devices.pop() if len(devices) == 1 else device_of(inputs[0])
        if keywords.get("device") is not None:
            device, keywords["device"] = numbered(keywords["device"]), CPU
        result = function(*arguments, **keywords)
        for output in tensors_in(result) if device != CPU else ():
            put_on(device, output)
        return result

    @staticmethod
    def has_gpu_indices(name, inputs):
        return name == "__getitem__" and device_of(inputs[0]) == CPU

    @staticmethod
    def attribute(getter, tensor):
        name = getter.__self__.__name__
        if name == "device":
            return device_of(tensor)
        if name in ("is_cuda", "is_cpu"):
            return f"is_{device_of(tensor).type}" == name
        value = getter(tensor)
        return put_on(device_of(tensor), value) if isinstance(value, Tensor) else value


def play_nccl(patch):
    """Gives the list that gets the name of each collective that has run on NCCL."""
    groups, calls, new_group, config = set(), [], dist.new_group, dist.get_backend_config

    def new_group_on_gloo(backend=None, **keywords):
        group = new_group(backend="gloo", **keywords)
        if backend == "nccl":
            groups.add(group.group_name)
        return group

    def is_nccl(group):
        return isinstance(group, dist.ProcessGroup) and group.group_name in groups

    def checked(collective):
        def run(*arguments, **keywords):
            if any(map(is_nccl, arguments)):
                own = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
                if (found := {tensor.device for tensor in tensors_in(arguments)}) != {own}:
                    raise RuntimeError(f"Duplicate GPU detected: NCCL got {found}, and not {own}")
                calls.append(collective.__name__)
            return collective(*arguments, **keywords)

        return run

    patch.setattr(dist, "new_group", new_group_on_gloo)
    patch.setattr(dist, "is_nccl_available", lambda: True)
    patch.setattr(
        dist, "get_backend_config", lambda one: "cuda:nccl" if is_nccl(one) else config(one)
    )
    for name in COLLECTIVES:
        patch.setattr(dist, name, checked(getattr(dist, name)))
    return calls


@contextmanager
def on_gpus(stream=0):
    """The driver's stand-in works on these tensors in place. It gives `play_nccl`'s list."""
    controls = standin.controls()
    answers = {
        "is_available": lambda: True,
        "is_current_stream_capturing": lambda: False,
        "synchronize": lambda device=None: None,
        "device_count": lambda: controls.devices,
        "current_stream": lambda device=None: SimpleNamespace(cuda_stream=stream),
        "get_device_properties": lambda ordinal: SimpleNamespace(uuid=f"GPU-{ordinal}"),
    }
    with pytest.MonkeyPatch.context() as patch, Devices():
        patch.setattr(controls, "is_eager", 1)
        for name, answer in answers.items():
            patch.setattr(torch.cuda, name, answer)
        # Newer optimizers ask this whether a graph is being captured.
        if hasattr(torch, "accelerator"):
            patch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
        yield play_nccl(patch)
