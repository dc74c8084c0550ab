"""A network and its optimizer as named tensors, which is how a checkpoint holds them."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from boxps.torch._optimizer import SparseOptimizer, dense_of
from boxps.torch._rows.module import rows_left_out

MODEL_PREFIX = "model."
_OPTIMIZER = "optimizer."
# What an optimizer has besides tensors, as the bytes of a JSON text.
_SETTINGS = "optimizer_settings"

AnyOptimizer = torch.optim.Optimizer | SparseOptimizer | None


def state_tensors(model: nn.Module, optimizer: AnyOptimizer = None) -> dict[str, Tensor]:
    """The `tensors` for `box.save`: `model.` and each name of its state, and the optimizer's.

    The rows of `boxps.nn` modules are left out, since the wrapper saves them itself.
    """
    with rows_left_out():
        tensors = {MODEL_PREFIX + name: value for name, value in model.state_dict().items()}
    if (dense := _dense(optimizer)) is None:
        return tensors
    state = dense.state_dict()
    others = []
    for number, values in state["state"].items():
        for name, value in values.items():
            if isinstance(value, Tensor):
                tensors[f"{_OPTIMIZER}{number}.{name}"] = value
            else:
                others.append([number, name, value])
    settings = json.dumps({"param_groups": state["param_groups"], "state": others}, default=float)
    return tensors | {_SETTINGS: torch.tensor(list(settings.encode()), dtype=torch.uint8)}


def load_state(
    tensors: Mapping[str, Any], model: nn.Module, optimizer: AnyOptimizer = None
) -> None:
    """Restores what `state_tensors` gave, such as from `box.load(dir).tensors`."""
    if not isinstance(tensors, Mapping):
        kind = type(tensors).__name__
        raise TypeError(f"tensors must be a dict, such as box.load(dir).tensors, not {kind}")

    def named(prefix: str) -> dict[str, Tensor]:
        chosen = (name for name in tensors if name.startswith(prefix))
        return {
            name.removeprefix(prefix): torch.as_tensor(tensors[name]).clone() for name in chosen
        }

    dense = _dense(optimizer)
    if dense is not None and _SETTINGS not in tensors:
        raise ValueError("these tensors were saved without an optimizer")
    before = set(model.parameters())
    with rows_left_out():
        model.load_state_dict(named(MODEL_PREFIX))
    if dense is None:
        return
    # A ready-made network gets its curves, which come last, from a trainer's tensors.
    dense.param_groups[-1]["params"] += [it for it in model.parameters() if it not in before]
    settings = json.loads(bytes(tensors[_SETTINGS].tolist()))
    entries: list[Any] = [(*name.split(".", 1), value) for name, value in named(_OPTIMIZER).items()]
    state: dict[int, dict[str, Any]] = {}
    for number, name, value in [*entries, *settings["state"]]:
        state.setdefault(int(number), {})[name] = value
    dense.load_state_dict({"state": state, "param_groups": settings["param_groups"]})


def _dense(optimizer: AnyOptimizer) -> torch.optim.Optimizer | None:
    return dense_of(optimizer) if isinstance(optimizer, SparseOptimizer) else optimizer
