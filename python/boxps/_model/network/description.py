"""What a commit records of a user's network, so as to tell how a later one differs."""

import inspect
import math
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from boxps._data.digest import digest
from boxps._model.network.schedule import Schedule

_SHOWN = 6


def describe(
    model: nn.Module, optimizer: Optimizer | None, schedule: Schedule | None
) -> dict[str, Any]:
    """Of one that has just been built, before a scheduler has moved any setting."""
    tensors = model.state_dict().items()
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    groups = [] if optimizer is None else optimizer.param_groups
    settings: dict[str, Any] = {}
    for number, group in enumerate(groups):
        owner = f"group {number}'s" if groups[1:] else "the optimizer's"
        settings |= _plain(owner, group)
    if schedule is not None:
        settings |= _plain("the scheduler's", schedule.scheduler.state_dict())
    return {
        "tensors": {
            name: f"{str(it.dtype).removeprefix('torch.')}{list(it.shape)}" for name, it in tensors
        },
        "optimizer": "none" if optimizer is None else type(optimizer).__name__,
        # An optimizer's state goes by position, and would be given to the wrong parameters.
        "groups": [[names.get(id(it), "") for it in group["params"]] for group in groups],
        "scheduler": "none" if schedule is None else type(schedule.scheduler).__name__,
        "settings": settings,
        "source": _source_digest(type(model)),
    }


def tensor_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    was, now = old["tensors"], new["tensors"]
    return [
        *(f"{name} is new" for name in now if name not in was),
        *(f"{name} is gone" for name in was if name not in now),
        *_changed(was, now),
    ]


def optimizer_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Those with which the stored state of the optimizer and scheduler would not fit."""
    kinds = ({f"the {it}": one[it] for it in ("optimizer", "scheduler")} for one in (old, new))
    changes = list(_changed(*kinds))
    if not (changes or tensor_changes(old, new)) and old["groups"] != new["groups"]:
        return ["the optimizer has other parameters, or has them in another order"]
    return changes


def harmless_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    """In words. The stored state fits in spite of them."""
    if changes := list(_changed(old["settings"], new["settings"])):
        yield (
            f"{listed(changes)}; the stored values stay in force, and a new run with --init takes "
            "the new ones"
        )
    if old["source"] and new["source"] and old["source"] != new["source"]:
        yield "its source code differs; its tensors still fit, so it runs as it is now written"


def listed(changes: list[str]) -> str:
    more = f"; and {len(changes) - _SHOWN} more" if changes[_SHOWN:] else ""
    return "; ".join(changes[:_SHOWN]) + more


def _changed(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    """Only of names that both have, since a release of torch may add a setting."""
    return (
        f"{it} is {new[it]}, and was {old[it]}" for it in old if new.get(it, old[it]) != old[it]
    )


def _plain(owner: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    def is_number(value: object) -> bool:
        return isinstance(value, int | float) and math.isfinite(value)

    return {
        f"{owner} {name}": list(value) if isinstance(value, tuple | list) else value
        for name, value in settings.items()
        if not name.startswith("_") and name not in ("params", "initial_lr", "base_lrs")
        if all(map(is_number, value if isinstance(value, tuple | list) else [value]))
    }


def _source_digest(network: type) -> str | None:
    try:
        return digest(inspect.getsource(network).encode())
    except (OSError, TypeError):
        # It was typed at a prompt.
        return None
