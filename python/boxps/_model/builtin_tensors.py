"""Makes the built-in model's tensors, and fits them to a pass or to other slots.

Those that a model has say what its recipe is. `docs/reference/stored-format.md` lists them.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from boxps import _core
from boxps._batch import Batch, state_of
from boxps._dataset.dense_fit import KNOTS, DenseFit, rows_or_zeros
from boxps._model.slot_changes import Input, SlotChanges
from boxps._saving import Tensors

# The smooth part's height, the spike's, the former's sum of squares, and the latter's two sums.
KNOT_NUMBERS = 5
_SMOOTH, _OF_SPIKES = 0, [1, 3, 4]

# The records in which a pass's lists are measured.
_SAMPLE = 1024
# The pairs within longer lists are scaled down, or their noise would drown any other slots.
_USUAL_LENGTH = 8


def new(inputs: list[Input]) -> Tensors:
    """What a trainer's model has besides the tensors of a plain `FactorizationMachine`."""
    tensors = _new_curves([one.width for one in inputs if not one.is_embedded])
    with_vectors = [one for one in inputs if one.is_embedded and one.width]
    return tensors | {"inner_pairs": np.zeros(len(with_vectors), np.float32)}


def required_features(tensors: Mapping[str, Any]) -> list[str]:
    is_used = {
        "dense_curves": "knots" in tensors,
        "inner_pairs": np.any(tensors.get("inner_pairs", ())),
    }
    return list(filter(is_used.get, is_used))


def fitted_to_pass(tensors: Tensors, batch: Batch, records: int, cells: list[int]) -> Tensors:
    """Those that change before the batch's pass. Other slots are left for its step to refuse."""
    changed = _inner_pairs(tensors, batch)
    before = DenseFit.from_tensors(tensors)
    if before is None or len(before.fences) != len(cells):
        return changed
    fit, spread = before.with_pass(batch, records, cells)
    curves, features = tensors["curves"].copy(), tensors["features"].copy()
    for move in fit.moves_since(before):
        old, curves[move.curve] = tensors["curves"][move.curve], 0
        curves[move.curve, :, _SMOOTH] = move.interpolated(old[:, _SMOOTH])
        curves[move.curve][:, _OF_SPIKES] = move.kept(old[:, _OF_SPIKES])
    if sampled := tensors["scalars"][2]:
        is_swamped = fit.is_swamped(features[:, 1], sampled)
        restarted = np.column_stack([spread.mean, spread.variance * sampled])
        features[is_swamped, :2] = restarted[is_swamped]
    return changed | fit._asdict() | {"curves": curves, "features": features}


def for_slots(tensors: Tensors, changes: SlotChanges) -> Tensors:
    """Of a model that has learned."""
    old, new = ([one for one in side if one.is_embedded] for side in (changes.old, changes.new))
    places = {one.name: place for place, one in enumerate(old)}
    kept = (changes.kept.get(one.name) for one in new)
    slots = np.array([-1 if was is None else places[was.name] for was in kept], np.intp)
    width = 1 + (new[0].width if new else 0)
    means = tensors["slot_means"].reshape(len(old), -1 if old else 0)
    means = np.pad(means[:, :width], [(0, 0), (0, max(0, width - means.shape[1]))])
    sources = changes.dense_sources()
    starts = tensors.get("feature_starts", np.zeros(len(tensors["features"])))
    starts = np.append(starts, tensors["scalars"][2])[sources]
    fitted = {
        "scalars": tensors["scalars"],
        "features": rows_or_zeros(tensors["features"], sources),
        "slot_means": rows_or_zeros(means, slots),
        "feature_starts": starts if starts.any() else np.empty(0),
    }
    if "inner_pairs" in tensors:
        fitted["inner_pairs"] = rows_or_zeros(tensors["inner_pairs"], slots)
    if not changes.had_dense():
        return fitted | _new_curves(changes.dense_widths())
    if (before := DenseFit.from_tensors(tensors)) is None or not len(sources):
        return fitted
    fit, curves = before.for_columns(sources, changes.dense_widths())
    return fitted | fit._asdict() | {"curves": rows_or_zeros(tensors["curves"], curves)}


def _new_curves(widths: list[int]) -> Tensors:
    if not widths:
        return {}
    fit = DenseFit.new(widths)
    return fit._asdict() | {"curves": np.zeros((len(fit.knots), KNOTS, KNOT_NUMBERS))}


def _inner_pairs(tensors: Tensors, batch: Batch) -> Tensors:
    """A slot gets its factor in the first pass in which it has lists, and keeps it."""
    if (factors := tensors.get("inner_pairs")) is None or factors.all():
        return {}
    state = state_of(batch)
    lengths = np.array(_core.list_lengths(state.engine.native, state.native, _SAMPLE))
    if len(lengths) != len(factors) or not lengths.any():
        return {}
    longest = _USUAL_LENGTH if len(lengths) > 1 else lengths[0]
    found = (lengths > 0) * longest / np.maximum(lengths, longest)
    return {"inner_pairs": np.where(factors > 0, factors, found).astype(np.float32)}
