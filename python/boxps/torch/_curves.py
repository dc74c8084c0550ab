"""A piecewise-linear curve for each dense float of a trainer's network, and the floats' fences.

A curve has two parts. The smooth one bends the standardized value that the network reads, and
learns with its other weights. The spikes add to the logit, and learn as in `src/model/curves.rs`:
Adam would either never find a rare value's effect, or fit the noise at every other.
"""

import numpy as np
import torch
from torch import Tensor, nn

from boxps import _arguments, _core
from boxps._batch import Batch, state_of
from boxps._dataset.dense_fit import KNOTS, DenseFit
from boxps._distributed.operations import Op
from boxps._distributed.ranks import Ranks
from boxps.torch._dense import Standardize

_SETTINGS = _core.CurveSettings
# Multiplies the rises, so that one sweep at Adam's usual rate can turn a line into a logarithm.
_GAIN = 4.0
# As for the table's rows. A step with more is refused, after the spikes have seen it.
_LARGEST_GRADIENT = 1e9


class Curves(nn.Module):
    """Its first four buffers are a `DenseFit`."""

    sketches: Tensor
    fences: Tensor
    curve_columns: Tensor
    knots: Tensor
    # [curves, knots, labels]: the heights, and FTRL's two sums.
    spikes: Tensor
    spike_z: Tensor
    spike_g2sum: Tensor

    def __init__(self, fit: DenseFit, labels: int) -> None:
        super().__init__()
        for name, array in fit._asdict().items():
            self.register_buffer(name, torch.tensor(array))
        curves = len(fit.knots)
        for name in ("spikes", "spike_z", "spike_g2sum"):
            self.register_buffer(name, torch.zeros(curves, KNOTS, labels, dtype=torch.float64))
        # Of the smooth part, from each knot to the next.
        self.rises = nn.Parameter(torch.zeros(curves, KNOTS - 1))
        self._has_curves, self._are_all_curved = curves > 0, curves == len(fit.fences)
        self._spike_rate = _SETTINGS.SPIKE_RATE / max(1, curves / _SETTINGS.USUAL_CURVES)
        self._passes = _core.PassWatch()

    def forward(
        self, values: Tensor, standardize: Standardize, batch: Batch
    ) -> tuple[Tensor, Tensor | None]:
        """What the network reads [B, n], and how much of each segment each record has passed."""
        low, high = self.fences.to(values.dtype).unbind(1)
        dense = standardize(values.maximum(low).minimum(high), batch)
        if not self._has_curves:
            return dense, None
        with torch.autocast(values.device.type, enabled=False):
            passed = self._passed(values)
            # The product is faster with the thin operand first. TorchScript cannot export `mT`.
            rises = (_GAIN * self.rises)[:, None].to(passed.dtype)
            bends = (rises @ passed.transpose(1, 2))[:, 0].T
            if not self._are_all_curved:
                columns = torch.arange(len(low), device=low.device)
                bends = bends @ (self.curve_columns[:, None] == columns).to(bends.dtype)
        return dense + bends, passed

    def spike_logits(self, passed: Tensor) -> Tensor:
        """[B, labels]."""
        rises = (self.spikes[:, 1:] - self.spikes[:, :-1]).to(passed.dtype)
        with torch.autocast(passed.device.type, enabled=False):
            heights = (rises.transpose(1, 2) @ passed.transpose(1, 2)).sum(0).T
            return heights + self.spikes[:, 0].sum(0).to(passed.dtype)

    @torch.no_grad()
    def learn_spikes(self, passed: Tensor, errors: Tensor, ranks: Ranks) -> None:
        """`errors` [B, labels] are the slopes of each record's loss. All ranks call it."""
        with torch.autocast(passed.device.type, enabled=False):
            beyond = (errors.T.to(passed.dtype) @ passed).mT
        of_all = errors.sum(0).expand(len(beyond), 1, -1)
        beyond = torch.cat([of_all, beyond, torch.zeros_like(of_all)], 1).double()
        gradient = beyond[:, :-1] - beyond[:, 1:]
        if not ranks.is_alone:
            gradient = ranks.transport.all_reduce(Op.DENSE_GRADIENTS, gradient)
        gradient = gradient.where(gradient.abs().max() <= _LARGEST_GRADIENT, 0)
        before = self.spike_g2sum.sqrt()
        root = self.spike_g2sum.addcmul_(gradient, gradient).sqrt()
        self.spike_z += gradient - (root - before) / self._spike_rate * self.spikes
        chance = _SETTINGS.SIGNIFICANCE * (1 + self.spike_g2sum).sqrt()
        within = self.spike_z.maximum(-chance).minimum(chance)
        self.spikes.copy_((within - self.spike_z) * self._spike_rate / (1 + root))

    @torch.no_grad()
    def follow_pass(self, batch: Batch, slots: list[str], standardize: Standardize) -> None:
        """At the first step of each pass, fits the fences and knots to it. All ranks call it."""
        native = state_of(batch).native
        if (records := self._passes.records_if_new(native)) is None:
            return
        places = filter(None, map(native.dense_place, slots))
        cells = [cell for _, start, end in places for cell in range(start, end)]
        arrays = {name: np.array(_arguments.array(it)) for name, it in self.state_dict().items()}
        before = DenseFit(*(arrays[name] for name in DenseFit._fields))
        fit, spread = before.with_pass(batch, records, cells)
        for move in fit.moves_since(before):
            heights = np.append(0, arrays["rises"][move.curve].cumsum())
            arrays["rises"][move.curve] = np.diff(move.interpolated(heights))
            for name in ("spikes", "spike_z", "spike_g2sum"):
                arrays[name][move.curve] = move.kept(arrays[name][move.curve])
        # In place, since a CUDA graph has their addresses.
        self.load_state_dict(
            {name: torch.tensor(it) for name, it in (arrays | fit._asdict()).items()}
        )
        mean, squares, count = (
            _arguments.array(it)
            for it in (standardize.mean, standardize.squares, standardize.count)
        )
        is_swamped = fit.is_swamped(squares, count)
        standardize.mean.copy_(torch.tensor(np.where(is_swamped, spread.mean, mean)))
        squares = np.where(is_swamped, spread.variance * count, squares)
        standardize.squares.copy_(torch.tensor(squares))

    def _passed(self, values: Tensor) -> Tensor:
        """[curves, B, segments], each from 0 to 1."""
        if not self._are_all_curved:
            values = values.index_select(1, self.curve_columns)
        knots = self.knots.to(values.dtype)[:, None]
        lengths = knots[..., 1:] - knots[..., :-1]
        scales = (1 / lengths).clamp(max=torch.finfo(values.dtype).max).where(lengths > 0, 0)
        values = values.clamp(-_SETTINGS.LARGEST_VALUE, _SETTINGS.LARGEST_VALUE)
        return (values.T.contiguous()[..., None] - knots[..., :-1]).mul_(scales).clamp_(0, 1)
