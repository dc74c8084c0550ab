"""Torch function modes that notice where a network's path depends on its data."""

import inspect
import linecache
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from boxps.torch._export.batch import UnsupportedError

_HOST_READS = {"item", "tolist", "numpy", "__array__", "equal", "allclose", "is_nonzero"} | {
    f"__{kind}__" for kind in ("bool", "int", "float", "index", "contains")
}
_SELECTIONS = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}
_TORCH = Path(torch.__file__).parent
# The files through which a call reaches a mode.
_DISPATCH = {str(_TORCH / name) for name in ("overrides.py", "_tensor.py", "utils/_device.py")}


class HostReadWatch(TorchFunctionMode):
    """Refuses what a trace would turn into a constant, and what would wait for other ranks."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if str(getattr(function, "__module__", "")).startswith("torch.distributed"):
            raise UnsupportedError(f"it calls torch.distributed.{name} when it scores")
        if name in _HOST_READS and (place := _callers_place()):
            raise UnsupportedError(
                f"it reads a tensor's value on the host, by {name.strip('_')}() at {place}, and a "
                "graph would keep that value for ever"
            )
        return function(*args, **(kwargs or {}))


class SelectionWatch(TorchFunctionMode):
    """For a TorchScript trace, in which sizes are tensors. Raises `ValueError`.

    It refuses a branch or a loop on what follows from a selection such as `x[mask]`. No check
    would notice one, unless a made-up value happened to be selected.
    """

    def __init__(self) -> None:
        super().__init__()
        # By id. They are kept, so that no other tensor gets one of these.
        self._selected: dict[int, Tensor] = {}

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        follows = any(id(it) in self._selected for it in _tensors([args, kwargs]))
        # Iteration unbinds the first dimension.
        is_read = name in _HOST_READS or (name == "unbind" and args[1:] == (0,))
        if follows and is_read and (place := _callers_place()):
            raise ValueError(f"it branches or loops on how many values it has selected, at {place}")
        result = function(*args, **(kwargs or {}))
        if follows or _selects(name, args, kwargs):
            self._selected |= {id(it): it for it in _tensors(result)}
        return result


def _selects(name: str, args: Any, kwargs: Any) -> bool:
    """Whether the size of the result depends on an argument's values."""
    if name == "__getitem__":
        return any(index.dtype == torch.bool for index in _tensors(args[1:]))
    return name in _SELECTIONS or (name == "where" and len(args) + len(kwargs or ()) == 1)


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def _callers_place() -> str | None:
    """`None` for an `assert` and for torch's own checks, on which no result depends."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename in (__file__, *_DISPATCH):
        frame = frame.f_back
    if frame is None or (path := Path(frame.f_code.co_filename)).is_relative_to(_TORCH):
        return None
    is_assert = linecache.getline(str(path), frame.f_lineno).lstrip().startswith("assert ")
    return None if is_assert else f"{path.name}:{frame.f_lineno}"
