"""Checks the fields of operators. `None` is a field that is not set."""

import contextlib
import re
from typing import Any, TypeVar

import numpy as np
import torch

from boxps import _arguments
from boxps.errors import DeviceError

T = TypeVar("T")


def required(name: str, value: T | None) -> T:
    if value is None:
        raise ValueError(f"{name} must be set")
    return value


def flag(name: str, value: object) -> bool:
    return value is not None and _arguments.flag(name, value)


def key(value: object) -> str:
    return "" if value is None else _arguments.instance("key", value, str)


def sizes(name: str, values: Any) -> list[int]:
    if isinstance(values, np.ndarray | torch.Tensor):
        values = values.tolist()
    # Plain lengths pass at once, since a training step checks many.
    return [
        size if type(size) is int and size >= 0 else _arguments.integer(f"each of {name}", size, 0)
        for size in _arguments.items(name, required(name, values))
    ]


def dtype(value: Any) -> torch.dtype | None:
    """From torch's type, NumPy's, or the name of either."""
    if value is None or isinstance(value, torch.dtype):
        return value
    name = value
    if isinstance(value, type | np.dtype):
        name = np.dtype(value).name
    found = vars(torch).get(name.removeprefix("torch.")) if isinstance(name, str) else None
    if not isinstance(found, torch.dtype):
        raise TypeError(f"dtype must be a type that tensors have, not {value!r}")
    return found


def device(name: str, value: object) -> torch.device | None:
    """From torch's names or MegEngine's. `None` leaves the choice open."""
    if value is None:
        return None
    if not isinstance(value, str | torch.device):
        raise TypeError(f"{name} must be a str or a torch.device, not {type(value).__name__}")
    text = str(value)
    # MegEngine's x is any number, its xpu is the best device at hand, and a stream may follow.
    if re.fullmatch(r"(xpux(:\d+)?)?", text):
        return None
    if match := re.fullmatch(r"(cpu|gpu|xpu)(?:x|(\d+))(:\d+)?", text):
        is_gpu = match[1] == "gpu" or (match[1] == "xpu" and torch.cuda.is_available())
        text = ("cuda" if match[2] is None else f"cuda:{match[2]}") if is_gpu else "cpu"
    found = None
    with contextlib.suppress(RuntimeError):
        found = torch.device(text)
    if found is None or found.type not in ("cpu", "cuda"):
        raise ValueError(f"{name} must be a device such as 'cpu' or 'cuda:0', not {value!r}")
    if found.type == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available() or (found.index or 0) >= torch.cuda.device_count():
        raise DeviceError(f"{name} is {value!r}, but torch has no such GPU")
    return found
