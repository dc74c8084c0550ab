"""Builds a torch class, and what trains it."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from boxps import _arguments
from boxps._model import defaults
from boxps._model.network.schedule import Schedule
from boxps.torch._optimizer import SparseOptimizer
from boxps.wrapper import BoxWrapper


def check_class(network: type, options: Mapping[str, Any], learning_rate: float | None) -> None:
    name = network.__name__
    if not issubclass(network, nn.Module):
        raise ValueError(f"{name} must be a subclass of torch.nn.Module")
    if network.__init__ is nn.Module.__init__:
        raise ValueError(f"{name} needs an __init__(self, dataset)")
    if learning_rate is not None and hasattr(network, "configure_optimizers"):
        raise ValueError(
            f"{name}.configure_optimizers sets its own rate, so --learning-rate would do nothing; "
            "pass one to the class with --model-option"
        )
    signature = inspect.signature(network.__init__)
    try:
        signature.bind("self", "dataset", **options)
    except TypeError as error:
        known = list(signature.parameters)[2:]
        unknown = sorted(options.keys() - known)
        meant = _arguments.closest(unknown[0], known) if unknown else None
        hint = f"is it {meant!r}?" if meant else f"its options are: {', '.join(known) or 'none'}"
        raise ValueError(
            f"{name} is made as {name}(dataset, **options), with the options of --model-option: "
            f"{error}; {hint}"
        ) from None


def check_module(model: nn.Module) -> None:
    """Refuses at once what would otherwise fail at the first save, or never be trained."""
    name = type(model).__name__
    for place, part in model.named_modules():
        if any(kind.__module__.startswith("boxps.nn.") for kind in type(part).__mro__):
            raise ValueError(
                f"{name}.{place} is of boxps.nn, and so has a table of its own, which a job would "
                "not train or export; look a batch up with boxps.torch.Embedding(dataset.box)"
            )
    for place, value in model.state_dict(keep_vars=True).items():
        if not isinstance(value, Tensor):
            raise ValueError(f"{name}.{place} must be a tensor, for a checkpoint to hold it")
        if nn.parameter.is_lazy(value):
            raise ValueError(
                f"{name}.{place} is lazy, but a checkpoint and the ranks need its shape; take that "
                "from an Embedding's width and dataset.get_feature_slots()"
            )
        if value.is_meta:
            raise ValueError(
                f"{name}.{place} is on the meta device, and so has no values; build layers on the "
                "CPU, and replace embedding tables with boxps.torch.Embedding(dataset.box)"
            )


def move(model: nn.Module, box: BoxWrapper) -> None:
    if box.device != "cpu" and not torch.cuda.is_available():
        warnings.warn(
            f"this torch cannot use CUDA, so the network runs on the CPU and not on {box.device}",
            stacklevel=1,
        )
    else:
        model.to(box.device)


def optimizers_of(
    model: nn.Module, learning_rate: float | None
) -> tuple[Optimizer | None, Schedule | None]:
    if (configure := getattr(model, "configure_optimizers", None)) is None:
        parameters = list(model.parameters())
        rate = learning_rate or defaults.NETWORK_RATE
        return torch.optim.Adam(parameters, rate, fused=True) if parameters else None, None
    method = f"{type(model).__name__}.configure_optimizers"
    given = configure()
    is_pair = isinstance(given, tuple | list) and len(given) == 2
    optimizer, scheduler = given if is_pair else (given, None)
    if isinstance(optimizer, SparseOptimizer):
        raise ValueError(f"{method} must return the dense optimizer; the trainer steps the tables")
    if isinstance(scheduler, ReduceLROnPlateau):
        raise ValueError(
            f"{method}: a scheduler steps after each batch, with no metric, so it cannot be a "
            "ReduceLROnPlateau"
        )
    if not (isinstance(optimizer, Optimizer) and isinstance(scheduler, LRScheduler | None)):
        kinds = ", ".join(type(one).__name__ for one in (given if is_pair else [given]))
        raise ValueError(
            f"{method} must return an optimizer, or (optimizer, scheduler), and not {kinds}"
        )
    if scheduler is None:
        return optimizer, None
    if scheduler.optimizer is not optimizer:
        raise ValueError(f"{method} returns the scheduler of another optimizer")
    schedule = Schedule(scheduler)
    # A state that cannot be stored must not wait for the end of the first pass.
    schedule.to_tensors()
    return optimizer, schedule
