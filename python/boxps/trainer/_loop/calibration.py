"""Refits a model's bias after each pass, so that it is calibrated whatever the last batches were.

The model's weights follow its latest batches, and its mean prediction with them. So a sample of the
whole pass is scored again, and the bias moved until it predicts as many clicks as the pass had.

The next pass trains without that shift. Otherwise keys that are new each day would learn to cancel
it, the next refit would add to it, and the bias would run away.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxps import _arguments
from boxps._data.settings import ReadSettings
from boxps._data.variables import read_floats
from boxps._dataset.loader import Loader
from boxps._distributed.operations import Op
from boxps._model.instance import ModelInstance, Refit
from boxps._model.sampling import scale_odds
from boxps._model.steps import Variables, prediction_names

# Such a sample gives the mean prediction to about 2%. A small input can afford to do without one.
_SAMPLED_PER_LABEL = 8192
_SCORED_IN_FULL = 1 << 17
# With this many clicks, a pass's click rate is known to 2%.
_ENOUGH_CLICKS = 2000
# How sure the learned bias is taken to be, in clicks. After other passes it is right within about
# 15%, which a pass of few clicks cannot improve on. Otherwise this only bounds the shift.
_TRUST_AFTER_OTHERS = 50.0
_LEAST_TRUST = 1.0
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

    def __init__(self, model: ModelInstance, loader: Loader, settings: ReadSettings) -> None:
        self._model = model
        self._settings = settings
        self._records = loader.native.report()["records"]
        is_small = model.records_learned + self._records <= _SCORED_IN_FULL
        sample, self._multiples, rarest = model.engine.native.sample_by_label(
            settings.labels, self._records if is_small else _SAMPLED_PER_LABEL
        )
        self._batches = list(loader.wrap(sample))
        self._previous = model.refit.records if model.refit else 0
        self._has_past = bool(model.records_learned)
        # The remainder of an input may be odd, so it counts only for its share. The rest is what
        # the model predicted for it before. Done after every pass, that would add up its errors.
        is_remainder = 2 * self._records < self._previous and rarest < _ENOUGH_CLICKS
        self._before = self._score() if is_remainder and sample else None
        self._saved_shifts = model.refit.shifts if model.refit else []
        model.replace_refit(Refit([], self._records))

    def as_scored(self, variables: Variables) -> Variables:
        """A step's. The first has the predictions of the model as it was saved, with its shifts."""
        shifts, self._saved_shifts = self._saved_shifts, []
        if not (shifts and len(variables.batch)):
            return variables
        names = prediction_names(self._settings.labels)
        shifted = {
            name: scale_odds(read_floats(variables, name).astype(float), np.exp(shift)).astype(
                np.float32
            )
            for name, shift in zip(names, shifts, strict=True)
        }
        return Variables(variables.batch, {**variables.outputs, **shifted})

    def finish(self) -> None:
        if not self._batches:
            return
        predictions, labels, weights = self._score()
        if not weights.any():
            return
        # The weights' unit must not matter.
        weights = weights * (self._records / weights.sum())
        rates = np.average(labels, 0, weights[:, 0])
        trust = _TRUST_AFTER_OTHERS if self._has_past else _LEAST_TRUST
        if self._before is not None and self._before.weights.any():
            expected = np.average(self._before.predictions, 0, self._before.weights[:, 0])
            enough = _ENOUGH_CLICKS / np.minimum(expected, 1 - expected).clip(1e-12)
            records = enough.clip(self._records, self._records + self._previous)
            rates = expected + (rates - expected) * self._records / records
            trust = trust * self._records / records
        shifts = _shifts_for(predictions, weights, rates * self._records, trust)
        self._model.replace_refit(Refit(shifts.tolist(), self._records))

    def _score(self) -> _Scored:
        model, names, weight = self._model, self._settings.labels, self._settings.weight
        parts = [np.empty((0, 2 * len(names) + 1))]
        with model.stepping(model.box, model.context(names)) as stepper:
            for batch in self._batches:
                outputs = stepper.step(batch) or {}
                if len(batch):
                    labels = (read_floats(batch, name) for name in names)
                    weights = read_floats(batch, weight) if weight else np.ones(len(batch))
                    predictions = _arguments.array(outputs["pred"])
                    parts.append(np.column_stack([predictions, *labels, weights]))
        rows = np.concatenate(parts)
        rows[:, -1] *= self._multiples
        ranks = model.engine.ranks
        if not ranks.is_alone:
            of_ranks = ranks.all_gather(Op.CALIBRATION, lambda: rows.ravel().tolist())
            rows = np.concatenate(of_ranks).reshape(-1, rows.shape[1])
        return _Scored(*np.hsplit(rows[np.isfinite(rows).all(1)], [len(names), -1]))


def _shifts_for(
    predictions: _Floats, weights: _Floats, clicks: _Floats, trust: float | _Floats
) -> _Floats:
    """What to add to each label's logits, for its predictions to add up to its clicks."""
    shifts = np.zeros(len(clicks))
    for _ in range(_NEWTON_STEPS):
        factors: _Floats = np.exp(shifts)
        moved = scale_odds(predictions, factors)
        weighted = weights * moved
        slope = weighted.sum(0) - clicks + trust * shifts
        step = slope / ((weighted * (1 - moved)).sum(0) + trust)
        shifts -= step.clip(-1, 1)
        if np.abs(step).max() < 1e-4:
            break
    return shifts
