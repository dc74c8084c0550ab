"""Streaming metrics under PaddleBox's names. `docs/guide/metrics.md` defines them."""

import math
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from boxps import _arguments
from boxps._data.variables import Fields
from boxps._engine.metric import (
    DEFAULT_BUCKETS,
    Accumulator,
    Definition,
    HasAccumulator,
    accumulator_of,
)

__all__ = ["Metric", "MetricMsg", "UserMetricMsg"]

_METHODS = (
    "AucCalculator",
    "MaskAucCalculator",
    "CmatchRankAucCalculator",
    "MultiTaskAucCalculator",
    "CmatchRankMaskAucCalculator",
    "WuAucCalculator",
)

# PaddleBox's AUC of records that do not have both labels.
_NO_AUC = -0.5


class _Figures(NamedTuple):
    auc: float
    bucket_error: float
    mae: float
    rmse: float
    actual_ctr: float
    predicted_ctr: float
    copc: float
    size: float


class MetricMsg(_Figures):
    """PaddleBox's eight figures, in its order. `log_loss` is an attribute beside them."""

    log_loss: float = math.nan


class _UserFigures(NamedTuple):
    users: float
    size: float
    auc_sum: float
    weighted_auc_sum: float
    uauc: float
    wuauc: float


class UserMetricMsg(_UserFigures):
    """`WuAucCalculator`'s six figures, on the users who have both labels.

    `uauc` is the mean of their AUCs, and `wuauc` weights each by its records. `log_loss`, an
    attribute beside them, is on all records.
    """

    log_loss: float = math.nan


# Pickled metrics name it so.
_Definition = Definition


class Metric(HasAccumulator):
    """One metric. `BoxWrapper.init_metric` makes these, and takes the same arguments.

    It can be pickled, so metrics from several processes can be merged into one.
    """

    def __init__(
        self,
        method: str = "AucCalculator",
        *,
        label_varname: str = "label",
        pred_varname: str = "pred",
        cmatch_rank_varname: str = "",
        mask_varname: str = "",
        uid_varname: str = "",
        cmatch_rank_group: str = "",
        ignore_rank: bool = False,
        bucket_size: int = DEFAULT_BUCKETS,
    ) -> None:
        if method not in _METHODS:
            raise ValueError(f"method must be one of {', '.join(_METHODS)}, not {method!r}")

        def text(name: str, value: str, is_used: bool = True) -> str:
            if not _arguments.instance(name, value, str).strip() and is_used:
                raise ValueError(f"{method} needs {name}")
            return value if is_used else ""

        is_multitask = method.startswith("MultiTask")
        is_by_user = method.startswith("Wu")
        has_group = is_multitask or method.startswith("CmatchRank")
        has_mask = method.startswith("Mask") or ("Mask" in method and mask_varname != "")
        group = " ".join(text("cmatch_rank_group", cmatch_rank_group, has_group).split())
        prediction = text("pred_varname", pred_varname)
        predictions = prediction.split() if is_multitask else [prediction]
        if is_multitask and len(predictions) != len(group.split()):
            raise ValueError(
                f"pred_varname has {len(predictions)} name(s), but it needs one for each of the "
                f"{len(group.split())} items of cmatch_rank_group"
            )
        buckets = _arguments.integer("bucket_size", bucket_size, 1)
        definition = Definition(
            method,
            text("label_varname", label_varname),
            tuple(predictions),
            text("cmatch_rank_varname", cmatch_rank_varname, has_group),
            text("mask_varname", mask_varname, has_mask),
            text("uid_varname", uid_varname, is_by_user),
            group or None,
            _arguments.flag("ignore_rank", ignore_rank) and has_group,
            None if is_by_user else buckets,
        )
        self._accumulator = Accumulator(definition)

    def update(self, fields: Fields) -> None:
        """Adds one batch's records, or none if one is bad. Variables may be arrays or tensors."""
        self._accumulator.add(self._accumulator.sample(fields))

    def merge(self, other: Self) -> None:
        """Adds the records that another metric with the same arguments has counted."""
        theirs = accumulator_of(_arguments.instance("other", other, Metric))
        if theirs.definition != self._accumulator.definition:
            raise ValueError("only metrics that were made with the same arguments can be merged")
        self._accumulator.native.merge(theirs.native.state())

    def result(self, *, reset: bool = False) -> MetricMsg | UserMetricMsg:
        """The figures of the records so far. An AUC is -0.5 unless they have both labels."""
        return _as_message(self._accumulator.native.figures(_arguments.flag("reset", reset)))

    def __getstate__(self) -> tuple[Definition, NDArray[np.uint64]]:
        return self._accumulator.definition, self._accumulator.native.state()

    def __setstate__(self, state: tuple[Definition, NDArray[np.uint64]]) -> None:
        definition, sums = state
        self._accumulator = Accumulator(definition)
        self._accumulator.native.merge(_arguments.bits("state", sums))

    def __repr__(self) -> str:
        return f"<boxps.metrics.Metric {self._accumulator.definition.method}>"


def _as_message(figures: dict[str, float]) -> MetricMsg | UserMetricMsg:
    log_loss = figures.pop("log_loss")
    for name in figures.keys() & {"auc", "uauc", "wuauc"}:
        figures[name] = _NO_AUC if math.isnan(figures[name]) else figures[name]
    message = UserMetricMsg(**figures) if "users" in figures else MetricMsg(**figures)
    message.log_loss = log_loss
    return message
