"""What each slot is worth to a model: the AUC that it loses when the slot is shuffled."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxps import _arguments
from boxps._data.variables import read_floats
from boxps._dataset.loader import loader_of
from boxps._distributed.operations import Op
from boxps._model.any_model import stepping
from boxps._model.steps import Model, SweepContext, Variables
from boxps.dataset import BoxPSDataset
from boxps.errors import DataError, StateError


class _Placements(NamedTuple):
    """For each click and each miss, the share of the other kind that it is rightly ranked against.

    The mean of either is the AUC.
    """

    clicks: NDArray[np.float64]
    misses: NDArray[np.float64]


@dataclass(frozen=True, kw_only=True)
class Importance:
    """The worth of one slot, or of a group that was shuffled together.

    Attributes:
        name: The slot's, or the group's slots joined by `+`.
        auc_loss: `baseline_auc`, less the AUC with these slots taken from other records.
        error: One standard error of `auc_loss`, from the choice of records and of the shuffle. A
            loss within about two of these may well be none.
    """

    name: str
    auc_loss: float
    error: float
    baseline_auc: float


def slot_importance(
    model: Model,
    dataset: BoxPSDataset,
    slots: Iterable[str | Iterable[str]] | None = None,
    *,
    label: str | None = None,
    pred: str = "pred",
    seed: int | None = None,
) -> list[Importance]:
    """Scores the loaded records once as they are, and once for each slot with that slot shuffled.

    Afterwards the records, the table, the phase and the metrics are as they were. Use records
    that the model has not learned from, or a slot of ids that it has memorized will look useful.

    Args:
        model: As for `infer_from_dataset`.
        dataset: It must be loaded. Its pass may be open; then earlier batches of it can no longer
            be used, and any `slots_shuffle` ends.
        slots: Names of uint64 slots or dense floats, or lists of them to shuffle together. By
            default, each embedded slot.
        label: With `pred`, the variables that the AUC is of. By default the dataset's label, or
            else `label`. Of a `pred` with a column for each of the dataset's labels, this label's.
        seed: The config's by default.

    Returns:
        One for each item of `slots`, the most important first.
    """
    loader = loader_of(_arguments.instance("dataset", dataset, BoxPSDataset))
    native = loader.native
    box = loader.bind()
    engine = loader.engine
    groups = _groups(dataset, slots, [label or loader.label, *loader.labels])
    if engine.tape.pending:
        raise StateError("the wrapper holds sparse gradients; call step() or zero_grad() first")
    seed = _arguments.seed(seed, box.config.seed)
    was_open = native.has_open_pass()
    was_testing = engine.native.is_testing

    def score(group: list[str]) -> _Placements:
        native.replace_slots(group, None, None, seed)
        labels = [np.empty(0, np.float32)]
        predictions = [np.empty(0, np.float32)]
        for batch in loader.sweep(looks_ahead=True):
            variables = Variables(batch, stepper.step(batch) or {})
            if len(batch):
                labels.append(read_floats(variables, label or loader.label))
                predictions.append(
                    _predictions(variables, pred, label or loader.label, loader.labels)
                )
        return _placements(of_all_ranks(labels), of_all_ranks(predictions))

    def of_all_ranks(parts: list[NDArray[np.float32]]) -> NDArray[np.float32]:
        own = [np.concatenate(parts)] * box.ranks
        return np.concatenate(engine.ranks.all_to_all(Op.SLOT_IMPORTANCE, own))

    box.set_test_mode(True)
    try:
        if not was_open:
            native.begin_pass(None)
        with stepping(model, None, box, SweepContext()) as stepper:
            baseline = score([])
            results = [_compare("+".join(group), baseline, score(group)) for group in groups]
    finally:
        box.set_test_mode(was_testing)
        # A GPU that fails has ended the pass.
        if native.has_open_pass() and was_open:
            native.replace_slots([], None, None, seed)
        elif native.has_open_pass():
            native.end_pass(False)
    return sorted(results, key=lambda result: -result.auc_loss)


def _groups(
    dataset: BoxPSDataset, slots: Iterable[str | Iterable[str]] | None, labels: list[str]
) -> list[list[str]]:
    used = loader_of(dataset).read_settings().used_slots()
    if slots is None:
        return [[slot.name] for slot in used if slot.is_embedded]
    items = _arguments.items("slots", slots)
    groups = [
        [item] if isinstance(item, str) else _arguments.names("slots", item) for item in items
    ]
    keyed = [slot.name for slot in used if slot.dtype == "uint64"]
    floats = [slot.name for slot in used if slot.dtype == "float32" and slot.dense]
    dense = [name for name in floats if name not in labels]
    if unknown := [name for group in groups for name in group if name not in keyed + dense]:
        others = f". Nor is it a dense feature: {', '.join(dense)}" if dense else ""
        raise ValueError(
            f"{unknown[0]!r} is not a uint64 slot; those are: {', '.join(keyed)}{others}"
        )
    return groups


def _predictions(
    variables: Variables, pred: str, label: str, labels: list[str]
) -> NDArray[np.float32]:
    if labels[1:] and label in labels and pred in variables:
        values = _arguments.array(variables[pred])
        if values.shape[1:] == (len(labels),):
            return read_floats({pred: values[:, labels.index(label)]}, pred)
    return read_floats(variables, pred)


def _placements(labels: NDArray[np.float32], predictions: NDArray[np.float32]) -> _Placements:
    if len(labels) != len(predictions) or np.isnan(predictions).any():
        raise DataError("there must be one prediction for each label, and none may be NaN")
    clicks, misses = predictions[labels == 1], predictions[labels == 0]
    if len(clicks) + len(misses) < len(labels):
        raise DataError(f"a label must be 0 or 1, not {labels[(labels != 0) & (labels != 1)][0]}")
    if min(len(clicks), len(misses)) < 2:
        raise DataError("an AUC and its error need at least two records with each label")

    def share_below(
        values: NDArray[np.float32], others: NDArray[np.float32]
    ) -> NDArray[np.float64]:
        # Searching in order keeps both arrays in the cache.
        order = np.argsort(values)
        rising = values[order]
        others = np.sort(others)
        places = others.searchsorted(rising, "left") + others.searchsorted(rising, "right")
        shares = np.empty(len(values))
        shares[order] = places / (2 * len(others))
        return shares

    return _Placements(share_below(clicks, misses), 1 - share_below(misses, clicks))


def _compare(name: str, baseline: _Placements, shuffled: _Placements) -> Importance:
    """The error is that of DeLong, DeLong and Clarke-Pearson (1988) for two paired AUCs."""
    if len(baseline.clicks) != len(shuffled.clicks) or len(baseline.misses) != len(shuffled.misses):
        raise DataError(f"shuffling {name} changed the labels")
    drops = _Placements(baseline.clicks - shuffled.clicks, baseline.misses - shuffled.misses)
    error = sum(drop.var(ddof=1) / len(drop) for drop in drops) ** 0.5
    return Importance(
        name=name,
        auc_loss=float(drops.clicks.mean()),
        error=float(error),
        baseline_auc=float(baseline.clicks.mean()),
    )
