"""The rules that update a row. `docs/reference/embedding-table.md` gives their formulas."""

import math
from dataclasses import dataclass, fields
from typing import ClassVar

from boxps import _arguments, _core

__all__ = [
    "SGD",
    "AdaGrad",
    "Adam",
    "Ftrl",
    "Optimizer",
    "RowWiseAdaGrad",
    "SharedAdam",
    "StdAdaGrad",
]


@dataclass(frozen=True, kw_only=True)
class Optimizer:
    """What all rules have in common. Each weight is clamped to `weight_bounds` after a step."""

    _rule: ClassVar[str]

    learning_rate: float = 0.05
    weight_bounds: tuple[float, float] = (-10.0, 10.0)

    def __post_init__(self) -> None:
        if not hasattr(self, "_rule"):
            raise TypeError("choose one of the rules in boxps.optim, such as AdaGrad")
        bounds = tuple(_arguments.items("weight_bounds", self.weight_bounds))
        if len(bounds) != 2:
            raise ValueError(f"weight_bounds must be (low, high), not {bounds}")
        object.__setattr__(self, "weight_bounds", bounds)
        for field in fields(self):
            if field.type is float:
                _arguments.number(field.name, getattr(self, field.name))
            elif field.type is bool:
                _arguments.instance(field.name, getattr(self, field.name), bool)
        _core.check_optimizer(self)


@dataclass(frozen=True, kw_only=True)
class _Accumulating(Optimizer):
    initial_g2sum: float = 3.0
    show_scale: bool = True


@dataclass(frozen=True, kw_only=True)
class AdaGrad(_Accumulating):
    """BoxPS's default: AdaGrad with one sum of squares for a whole vector.

    The rate falls from `learning_rate` as that sum outgrows `initial_g2sum`. With `show_scale`,
    a key's gradient is divided by its shows in the step.
    """

    _rule = "adagrad"


@dataclass(frozen=True, kw_only=True)
class StdAdaGrad(_Accumulating):
    """As `AdaGrad`, but with a sum of squares for each weight."""

    _rule = "std_adagrad"


@dataclass(frozen=True, kw_only=True)
class RowWiseAdaGrad(Optimizer):
    """FBGEMM's exact row-wise AdaGrad, which TorchRec uses. As there, weights have no bounds."""

    _rule = "row_wise_adagrad"

    weight_bounds: tuple[float, float] = (-math.inf, math.inf)
    epsilon: float = 1e-8


@dataclass(frozen=True, kw_only=True)
class _WithMoments(Optimizer):
    learning_rate: float = 0.001
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8


@dataclass(frozen=True, kw_only=True)
class Adam(_WithMoments):
    """Adam. Each key counts its own steps."""

    _rule = "adam"


@dataclass(frozen=True, kw_only=True)
class SharedAdam(_WithMoments):
    """Adam with one pair of moments for a whole vector."""

    _rule = "shared_adam"


@dataclass(frozen=True, kw_only=True)
class SGD(Optimizer):
    """Plain gradient descent, with no state."""

    _rule = "sgd"


@dataclass(frozen=True, kw_only=True)
class Ftrl(Optimizer):
    """Per-coordinate FTRL-Proximal (McMahan et al., 2013), with `learning_rate` as its alpha."""

    _rule = "ftrl"

    beta: float = 1.0
    l1: float = 0.0
    l2: float = 0.0
