"""The gradients of a table between a backward pass and the step.

Rows are no parameter, so torch's tools cannot reach their gradients. A small parameter, the
*anchor*, stands in for them. Each backward pass gives it a known gradient, the *probe*, which is
not finite if the rows' is not. Whatever `zero_grad`, `GradScaler` or clipping then does to the
probe is read off it, and done to the rows' gradients too.
"""

import functools
import math
import warnings
import weakref

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from boxps.errors import StateError
from boxps.torch._implicit import has_own_sparse_step
from boxps.torch._replicas import parameters_of
from boxps.torch._rows.lookups import Gradient

# Too small to count in a norm, and yet a float16, to which DDP may compress it.
PROBE = 2.0**-14
# Before the first step, more drops than a GradScaler's, or more gradients than an accumulation's.
_MANY_DROPS = 24
_MANY_GRADIENTS = 1000

_USE = "optimizer = boxps.torch.SparseOptimizer(model, optimizer)"

_waiting: weakref.WeakSet["Pending"] = weakref.WeakSet()


def new_anchor(device: torch.device) -> nn.Parameter:
    return nn.Parameter(torch.zeros(2, dtype=torch.float32, device=device))


class Pending:
    def __init__(self, anchor: nn.Parameter) -> None:
        self.anchor = anchor
        self.has_optimizer = False
        # The optimizer that the table's `SparseOptimizer` steps.
        self.dense: Optimizer | None = None
        self._is_attended = False
        self._drops = 0
        self._gradients: list[Gradient] = []
        # Of the backward pass that is under way, before and after it has reached the anchor.
        self._arriving: list[Gradient] = []
        self._arrived: list[Gradient] = []
        # The anchor's gradient when it was last looked at.
        self._probe = [0.0, 0.0]

        _watch_optimizers()
        # Weak, since the anchor would keep the rows alive.
        own = weakref.ref(self)
        was_trained = anchor.requires_grad
        anchor.requires_grad_()
        anchor.register_hook(lambda probe: it.arrive(probe) if (it := own()) else None)
        anchor.register_post_accumulate_grad_hook(lambda _: it.keep() if (it := own()) else None)
        anchor.requires_grad_(was_trained)

    def record(self, gradient: Gradient) -> Tensor:
        """Returns the anchor's gradient."""
        self._arriving.append(gradient)
        size = PROBE if math.isfinite(gradient.largest) else math.nan
        return torch.tensor([size, -size], dtype=torch.float32, device=self.anchor.device)

    def arrive(self, probe: Tensor | None) -> None:
        """Comes before the anchor's gradient changes. `autograd.grad` ends here."""
        self._follow_probe()
        arriving, self._arriving = self._arriving, []
        # Any more than the probe tells of are those of a backward pass that failed.
        count = 0.0 if probe is None else abs(float(probe[0])) / PROBE
        self._arrived = arriving[-round(count) :] if 1 <= count < len(arriving) else arriving
        if count == 0:
            self._arrived = []

    def keep(self) -> None:
        arrived, self._arrived = self._arrived, []
        if arrived and not self.has_optimizer:
            self.anchor.grad = None
            raise StateError(
                f"no optimizer trains the rows of a boxps.nn module; use {_USE}, or freeze the "
                "module with requires_grad_(False)"
            )
        self._gradients += arrived
        self._probe = self._read_probe()
        _waiting.add(self)
        if len(self._gradients) >= _MANY_GRADIENTS or self._drops >= _MANY_DROPS:
            self._warn_if_unattended()

    def is_assigned(self) -> bool:
        """Whether the anchor has a gradient although the rows have none."""
        return not self._gradients and any(abs(value) > 0 for value in self._read_probe())

    def take(self) -> list[Gradient]:
        self._is_attended = True
        self._follow_probe()
        gradients = sorted(self._gradients, key=lambda gradient: gradient.lookup.number)
        self.drop()
        return gradients

    def drop(self) -> None:
        self._drops += bool(self._gradients)
        self._gradients = []
        self.anchor.grad = None
        _waiting.discard(self)

    def _read_probe(self) -> list[float]:
        return [0.0, 0.0] if self.anchor.grad is None else self.anchor.grad.tolist()

    def _follow_probe(self) -> None:
        if not self._gradients:
            return
        (was, other_was), (now, other_now) = self._probe, self._read_probe()
        self._probe = [now, other_now]
        if now == 0:
            self._drops += 1
            self._gradients = []
        elif math.isfinite(was):
            if math.isfinite(now) and not math.isclose(
                now * other_was, other_now * was, rel_tol=1e-3
            ):
                self.drop()
                raise StateError(
                    "something was added to the gradient of a boxps.nn module's anchor, which "
                    "stands for its rows; only zeroing and scaling can be passed on to them"
                )
            for gradient in self._gradients:
                gradient.scale *= now / was

    def _warn_if_unattended(self) -> None:
        if not self._is_attended:
            self._is_attended = True
            warnings.warn(
                "a boxps.nn module's gradients are piling up or being dropped, and its "
                "SparseOptimizer has never taken a step; call step() on that optimizer",
                RuntimeWarning,
                stacklevel=2,
            )


def _refuse_step_without_rows(optimizer: Optimizer, *_: object) -> None:
    if not _waiting or has_own_sparse_step(optimizer):
        return
    own = set(map(id, parameters_of(optimizer)))
    for pending in list(_waiting):
        if pending.anchor.grad is None:
            continue
        if optimizer is pending.dense or id(pending.anchor) in own:
            raise StateError(
                f"{type(optimizer).__name__}.step() cannot train the rows of a boxps.nn module; "
                f"use {_USE}, and call step() on that"
            )


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse_step_without_rows)
