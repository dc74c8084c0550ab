"""Gloo in the part of NCCL. It refuses a tensor that is not on the rank's own GPU."""

import os
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .patching import Patch
from .placement import tensors_in

# In each, what the rank contributes is the last of the arguments that hold tensors.
COLLECTIVES = (
    *("all_reduce", "all_to_all_single", "all_gather", "all_gather_into_tensor"),
    *("broadcast", "reduce", "reduce_scatter_tensor"),
)


class Calls(list[str]):
    """The name of each collective that has run on NCCL."""

    def __init__(self) -> None:
        # What this rank has contributed, by the collective's name.
        self.bytes: Counter[str] = Counter()


def play_nccl(patch: Patch) -> Calls:
    groups, calls, new_group, config = set(), Calls(), dist.new_group, dist.get_backend_config

    def new_group_on_gloo(backend: str | None = None, **keywords: Any) -> dist.ProcessGroup:
        group = new_group(backend="gloo", **keywords)
        if backend == "nccl":
            groups.add(group.group_name)
        return group

    def is_nccl(group: object) -> bool:
        return isinstance(group, dist.ProcessGroup) and group.group_name in groups

    def checked(name: str, collective: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any, **keywords: Any) -> Any:
            given = [*arguments, *keywords.values()]
            if any(map(is_nccl, given)):
                own, tensors = (
                    torch.device("cuda", int(os.environ["LOCAL_RANK"])),
                    tensors_in(given),
                )
                if (found := {tensor.device for tensor in tensors}) != {own}:
                    raise RuntimeError(f"Duplicate GPU detected: NCCL got {found}, and not {own}")
                calls.append(name)
                calls.bytes[name] += tensors[-1].nbytes
            return collective(*arguments, **keywords)

        return run

    patch.setattr(dist, "new_group", new_group_on_gloo)
    patch.setattr(dist, "is_nccl_available", lambda: True)
    patch.setattr(
        dist, "get_backend_config", lambda one: "cuda:nccl" if is_nccl(one) else config(one)
    )
    for name in COLLECTIVES:
        patch.setattr(dist, name, checked(name, getattr(dist, name)))
    return calls
