"""Puts tensors, and headers that describe them, in the form that a back end can carry."""

import json
from collections.abc import Iterable
from typing import NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor

from boxps.errors import RankError

CPU = torch.device("cpu")
HEADER_BYTES = 512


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
