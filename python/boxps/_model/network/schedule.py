"""`Schedule`: a learning-rate scheduler that can be stored, and taken back by some steps."""

import copy
import json
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from boxps._saving import Tensors

# The scheduler's state, as the bytes of a JSON text.
_STORED = "scheduler"


class Snapshot(NamedTuple):
    scheduler: dict[str, Any]
    groups: list[dict[str, Any]]


class Schedule:
    """It steps once after each step of the optimizer, and so not for a batch that is skipped."""

    def __init__(self, scheduler: LRScheduler) -> None:
        self.scheduler = scheduler

    def step(self) -> None:
        self.scheduler.step()

    def snapshot(self) -> Snapshot:
        groups = [
            {name: value for name, value in group.items() if name != "params"}
            for group in self.scheduler.optimizer.param_groups
        ]
        return copy.deepcopy(Snapshot(self.scheduler.state_dict(), groups))

    def go_back(self, snapshot: Snapshot) -> None:
        self.scheduler.load_state_dict(snapshot.scheduler)
        groups = self.scheduler.optimizer.param_groups
        for group, settings in zip(groups, snapshot.groups, strict=True):
            group.update(settings)

    def to_tensors(self) -> Tensors:
        text = json.dumps(_encoded(self.scheduler.state_dict()))
        return {_STORED: np.frombuffer(text.encode(), np.uint8)}

    def load_tensors(self, tensors: Tensors) -> None:
        self.scheduler.load_state_dict(_decoded(json.loads(bytes(tensors[_STORED]))))


def _encoded(value: Any) -> Any:
    """Plain JSON would lose types and keys that are numbers, and a pickle could run code."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, list):
        return list(map(_encoded, value))
    if isinstance(value, tuple):
        return {"tuple": list(map(_encoded, value))}
    if isinstance(value, Tensor):
        return {"tensor": [value.tolist(), str(value.dtype).removeprefix("torch.")]}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"array": [value.tolist(), value.dtype.name]}
    if isinstance(value, dict):
        # A function is code, which the new scheduler has already.
        pairs = [[_encoded(key), _encoded(it)] for key, it in value.items() if not callable(it)]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    raise ValueError(
        f"the scheduler's state has a {type(value).__name__}, which a checkpoint cannot hold; "
        "leave it out of its state_dict()"
    )


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_decoded, value))
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return torch.tensor(content[0], dtype=getattr(torch, content[1]))
    if kind == "array":
        return np.array(*content)
    items = _decoded(content)
    if kind == "tuple":
        return tuple(items)
    return Counter(dict(items)) if kind == "counter" else dict(items)
