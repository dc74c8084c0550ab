"""Refits a model's bias after each pass, so that it is calibrated whatever the last batches were.

The model's weights follow its latest batches, and its mean prediction with them. So a sample of the
whole pass is scored again, and the bias moved until it predicts as many clicks as the pass had.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxps import _arguments
from boxps._data.settings import ReadSettings
from boxps._data.variables import read_floats
from boxps._dataset.loader import Loader
from boxps._distributed.operations import Op
from boxps._model.instance import ModelInstance
from boxps._model.steps import OpenStepper

# With this many clicks, a pass's click rate is known to 2%. A pass with fewer has only a part in
# the refit, and the rest is what the model predicted for it before it was trained.
_ENOUGH_CLICKS = 2000
# As if so many records had shown the bias to be right. It bounds the shift for a pass of one label.
_PRIOR_CURVATURE = 1.0
_NEWTON_STEPS = 12

_Floats = NDArray[np.float64]


class _Scored(NamedTuple):
    """The sample of all ranks, as [records, labels]."""

    predictions: _Floats
    labels: _Floats
    # The records of the pass that each stands for, times its own weight, as [records, 1].
    weights: _Floats


class BiasRefit:
    """For the open pass. All ranks make it before the first step, and `finish` after the last."""

    def __init__(
        self, model: ModelInstance, loader: Loader, settings: ReadSettings, stepping: OpenStepper
    ) -> None:
        self._model = model
        self._settings = settings
        self._stepping = stepping
        sample, self._multiples, rarest = model.engine.native.sample_by_label(settings.labels)
        (self._batch,) = loader.wrap([sample])
        self._is_empty = not sample.step_len()
        self._earlier = model.records_learned
        self._records = loader.native.report()["records"]
        needs_past = self._earlier and rarest < _ENOUGH_CLICKS and not self._is_empty
        self._before = self._score() if needs_past else None

    def finish(self) -> None:
        if self._is_empty:
            return
        predictions, labels, weights = self._score()
        if not weights.any():
            return
        # The weights' unit must not matter.
        weights = weights * (self._records / weights.sum())
        rates = np.average(labels, 0, weights[:, 0])
        if self._before is not None and self._before.weights.any():
            expected = np.average(self._before.predictions, 0, self._before.weights[:, 0])
            enough = _ENOUGH_CLICKS / np.minimum(expected, 1 - expected).clip(1e-12)
            share = self._records / enough.clip(self._records, self._records + self._earlier)
            rates = share * rates + (1 - share) * expected
        shifts = _shifts_for(predictions, weights, rates * self._records)
        self._model.spec.shift_bias(self._model.dense, shifts)

    def _score(self) -> _Scored:
        model, batch, names = self._model, self._batch, self._settings.labels
        with self._stepping(model.box, model.context(names)) as stepper:
            outputs = stepper.step(batch) or {}
        rows = np.zeros((len(batch), 2 * len(names) + 1))
        if len(batch):
            weight = self._settings.weight
            rows[:] = np.column_stack(
                [
                    _arguments.array(outputs["pred"]),
                    *(read_floats(batch, name) for name in names),
                    self._multiples * (read_floats(batch, weight) if weight else 1),
                ]
            )
        ranks = model.engine.ranks
        if not ranks.is_alone:
            of_ranks = ranks.all_gather(Op.CALIBRATION, lambda: rows.ravel().tolist())
            rows = np.concatenate(of_ranks).reshape(-1, rows.shape[1])
        return _Scored(*np.hsplit(rows[np.isfinite(rows).all(1)], [len(names), -1]))


def _shifts_for(predictions: _Floats, weights: _Floats, clicks: _Floats) -> _Floats:
    """What to add to each label's logits, for its predictions to add up to its clicks."""
    shifts = np.zeros(len(clicks))
    for _ in range(_NEWTON_STEPS):
        scaled = predictions * np.exp(shifts)
        moved = scaled / (scaled + (1 - predictions))
        weighted = weights * moved
        slope = weighted.sum(0) - clicks + _PRIOR_CURVATURE * shifts
        step = slope / ((weighted * (1 - moved)).sum(0) + _PRIOR_CURVATURE)
        shifts -= step.clip(-1, 1)
        if np.abs(step).max() < 1e-4:
            break
    return shifts
