"""Fits a ready-made network's tensors to other slots.

A weight that meets only zeros keeps its fresh random value, which passes a gradient on to the new
rows and columns. One that would meet a value at once starts at zero, and has a gradient itself.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from boxps._dataset.dense_fit import DenseFit, rows_or_zeros
from boxps._model.slot_changes import Input, SlotChanges, by_table
from boxps._saving import Tensors

_PROJECTION = "model.projections.{}"
_CURVES = "model._curves."
# The tensors that have the network's inputs along one axis, and that axis.
_READERS = re.compile(r"model\.(first|crosses\.\d+\.0|crossed)\.weight")
_WRITERS = re.compile(r"model\.crosses\.\d+\.1\.(weight|bias)")
_MOMENTS = ("exp_avg", "exp_avg_sq")


class Recipe(NamedTuple):
    """What a ready-made network has besides that which its class gives it."""

    has_curves: bool
    # By default new.
    dense_fit: DenseFit | None = None
    # That of a DeepFM's pairs, if it has projections.
    projected_width: int | None = None

    @classmethod
    def of(cls, tensors: Tensors) -> Self:
        fit, first = DenseFit.from_tensors(tensors, _CURVES), tensors.get(_PROJECTION.format(0))
        return cls(fit is not None, fit, None if first is None else first.shape[2] - 1)

    def after(self, changes: SlotChanges) -> Self:
        fit, width = self.dense_fit, self.projected_width
        if fit is not None:
            fit, _ = fit.for_columns(changes.dense_sources(), changes.dense_widths())
        if width is None and any(map(changes.reads_old_rows, changes.added())):
            # Only a projection can keep such a slot out of the pairs until it has learned.
            width = 0
        has_curves = self.has_curves or not changes.had_dense()
        return self._replace(has_curves=has_curves, dense_fit=fit, projected_width=width)


def required_features(tensors: Mapping[str, Any]) -> list[str]:
    is_used = {
        "refitted_network": _is_refitted(tensors),
        "dense_curves": f"{_CURVES}knots" in tensors,
    }
    return list(filter(is_used.get, is_used))


def _is_refitted(tensors: Mapping[str, Any]) -> bool:
    """Whether `fit_tensors` has given them a shape that the first release cannot load."""
    count = tensors.get("model.standardize.count")
    projects_one_table = _PROJECTION.format(0) in tensors and _PROJECTION.format(1) not in tensors
    return projects_one_table or (count is not None and count.ndim > 0)


def fit_tensors(
    old: Tensors, fresh: Tensors, parameters: list[str], changes: SlotChanges
) -> Tensors:
    """`fresh` are those of a new network, whose optimizer numbers the `parameters` in order."""
    old_columns, new_columns = _columns(changes.old), _columns(changes.new)
    sources = [at for was, _ in changes.pairs() for at in old_columns[was.name]]
    targets = [
        at
        for was, now in changes.pairs()
        for at in new_columns[now.name][: len(old_columns[was.name])]
    ]
    muted = [at for one in _heard_at_once(changes) for at in new_columns[one.name]]

    def moved(name: str, stored: NDArray[Any], start: NDArray[Any]) -> NDArray[Any]:
        if _READERS.fullmatch(name):
            start[:, muted] = 0
            start[:, targets] = stored[:, sources]
        elif _WRITERS.fullmatch(name):
            start[targets] = stored[sources]
        else:
            return stored
        return start

    fitted = fresh | {"model._extra_state": old["model._extra_state"]}
    fitted |= _statistics(old, changes) | _projections(old, fresh, changes)
    fitted |= _curves(old, fresh, changes)
    for number, name in enumerate(parameters):
        # They come last, so the other parameters keep their numbers. Their moments start afresh.
        if name.startswith((_PROJECTION.format(""), _CURVES)):
            continue
        fitted[name] = moved(name, old[name], fresh[name])
        if (step := f"optimizer.{number}.step") in old:
            fitted[step] = old[step]
            for moment in (f"optimizer.{number}.{kind}" for kind in _MOMENTS):
                fitted[moment] = moved(name, old[moment], np.zeros_like(fresh[name]))
    return fitted


def _heard_at_once(changes: SlotChanges) -> Iterator[Input]:
    """The new slots that are not zeros in the first step."""
    return (one for one in changes.added() if not one.is_embedded or changes.reads_old_rows(one))


def _columns(inputs: list[Input]) -> dict[str, range]:
    """Where the first layer has each slot: table by table, and then the dense floats."""
    embedded = (one for table in by_table(inputs) for one in table)
    columns = {}
    end = 0
    for one in (*embedded, *(one for one in inputs if not one.is_embedded)):
        start, end = end, end + one.width + one.is_embedded
        columns[one.name] = range(start, end)
    return columns


def _statistics(old: Tensors, changes: SlotChanges) -> Tensors:
    """A new dense column counts its own records, or its mean would hardly move from zero."""
    sources = changes.dense_sources()
    is_kept = sources >= 0
    fitted = {}
    for name in (f"model.standardize.{buffer}" for buffer in ("count", "mean", "squares")):
        if old[name].ndim or not is_kept.all():
            stored = np.broadcast_to(old[name], old["model.standardize.mean"].shape)
            fitted[name] = np.append(stored, 0.0)[sources]
        else:
            fitted[name] = old[name]
    return fitted


def _curves(old: Tensors, fresh: Tensors, changes: SlotChanges) -> Tensors:
    """What they have learned. The fresh network already has their knots."""
    if (fit := DenseFit.from_tensors(old, _CURVES)) is None:
        return {}
    _, sources = fit.for_columns(changes.dense_sources(), changes.dense_widths())
    names = (name for name in fresh if name.startswith(_CURVES))
    learned = (name for name in names if name.removeprefix(_CURVES) not in DenseFit._fields)
    return {name: rows_or_zeros(old[name], sources) for name in learned}


def _projections(old: Tensors, fresh: Tensors, changes: SlotChanges) -> Tensors:
    """A slot that had none keeps the identity, which is what it starts from."""

    def by_slot(tensors: Mapping[str, NDArray[Any]], inputs: list[Input]) -> Tensors:
        return {
            one.name: matrix
            for number, table in enumerate(by_table(inputs))
            for one, matrix in zip(table, tensors.get(_PROJECTION.format(number), ()), strict=False)
        }

    stored, matrices = by_slot(old, changes.old), by_slot(fresh, changes.new)
    for was, now in changes.pairs():
        if was.name in stored:
            rows, columns = stored[was.name].shape
            matrices[now.name][:rows, :columns] = stored[was.name]
    for one in _heard_at_once(changes):
        if one.name in matrices:
            matrices[one.name][:] = 0
    return {
        _PROJECTION.format(number): np.stack([matrices[one.name] for one in table])
        for number, table in enumerate(by_table(changes.new))
        if matrices
    }
