"""The fences and knots of a ready-made model's dense floats, which follow a sample of each pass."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from boxps import _core
from boxps._batch import Batch, state_of
from boxps._data.checks.roles import MOST_CURVES

KNOTS = _core.CurveSettings.KNOTS

# A wider slot is taken to be an embedding, whose floats get no curves.
_WIDEST_SLOT = 32
# The most floats of slots of several that get one.
_MOST_IN_LISTS = 128
# The fewest and most records of a pass that are sampled, and the most values.
_SAMPLE = (2048, 32768)
_SAMPLED_VALUES = 1 << 20


class Spread(NamedTuple):
    """Of each dense float's sketch, within its fences."""

    mean: NDArray[np.float64]
    variance: NDArray[np.float64]


class DenseFit(NamedTuple):
    """For n dense floats, of which m have a curve. The fields' names are those of stored tensors.

    Attributes:
        sketches: [n, points, 2]. Values that have occurred, and the records that each stands for.
        fences: [n, 2]. What a value is cut off at before it is standardized.
        curve_columns: [m].
        knots: [m, KNOTS].
    """

    sketches: NDArray[np.float32]
    fences: NDArray[np.float32]
    curve_columns: NDArray[np.int64]
    knots: NDArray[np.float32]

    @classmethod
    def new(cls, widths: Sequence[int]) -> Self:
        """For dense slots of these widths. Single floats come first, and the widest slots last."""
        of_column = np.repeat(widths, widths)
        in_lists = of_column[of_column > 1]
        room = min(_MOST_IN_LISTS, MOST_CURVES - int((of_column == 1).sum()))
        limits = range(2, _WIDEST_SLOT + 1)
        widest = max((limit for limit in limits if (in_lists <= limit).sum() <= room), default=1)
        columns = np.flatnonzero(of_column <= widest)[:MOST_CURVES].astype(np.int64)
        largest = np.finfo(np.float32).max
        return cls(
            np.zeros((len(of_column), _core.CurveSettings.POINTS, 2), np.float32),
            np.tile([-largest, largest], (len(of_column), 1)),
            columns,
            np.zeros((len(columns), KNOTS), np.float32),
        )

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Any], prefix: str = "") -> Self | None:
        """`None` for a model that only standardizes."""
        if prefix + "fences" not in tensors:
            return None
        dtypes = np.float32, np.float32, np.int64, np.float32
        named = zip(cls._fields, dtypes, strict=True)
        arrays: list[Any] = [np.array(np.asarray(tensors[prefix + it]), to) for it, to in named]
        return cls(*arrays)

    def with_pass(self, batch: Batch, records: int, cells: list[int]) -> tuple[Self, Spread]:
        """`cells` are the floats' places in the batch's pass of `records`. All ranks call it."""
        # A pass that adds little to the sketches needs only a small sample.
        earlier = float(self.sketches[..., 1].sum(1, dtype=np.float64).min())
        size = min(_SAMPLE[1] * records / (records + earlier), _SAMPLED_VALUES / len(cells))
        sketches, knots = self.sketches.copy(), self.knots.copy()
        state = state_of(batch)
        summaries = _core.sketch_pass(
            state.engine.native,
            state.native,
            max(int(size), _SAMPLE[0]),
            cells,
            sketches,
            self.curve_columns.tolist(),
            knots,
        ).reshape(-1, 4)
        fitted = self._replace(
            sketches=sketches, fences=summaries[:, :2].astype(np.float32), knots=knots
        )
        return fitted, Spread(*summaries[:, 2:].T)

    def for_columns(
        self, sources: NDArray[np.intp], widths: Sequence[int]
    ) -> tuple[Self, NDArray[np.intp]]:
        """For other slots, whose floats were at `sources`, or are new at -1.

        Also returns where each curve was, in the same way.
        """
        fresh, blank = self.new(widths), self.new([1])
        old_curves = np.full(len(self.fences) + 1, -1)
        old_curves[self.curve_columns] = range(len(self.curve_columns))
        columns = np.union1d(fresh.curve_columns, np.flatnonzero(old_curves[sources] >= 0))
        curves = old_curves[sources[columns]]
        fitted = self._replace(
            sketches=np.vstack([self.sketches, blank.sketches])[sources],
            fences=np.vstack([self.fences, blank.fences])[sources],
            curve_columns=columns,
            knots=np.vstack([self.knots, blank.knots])[curves],
        )
        return fitted, curves

    def is_swamped(self, squares: NDArray[Any], count: NDArray[Any]) -> NDArray[np.bool_]:
        """Which running variances are from outliers that came before the fences could tell them."""
        span = np.diff(self.fences.astype(np.float64))[:, 0]
        swamped: NDArray[np.bool_] = squares > count * span**2
        return swamped

    def moves_since(self, before: Self) -> Iterator["KnotMove"]:
        for curve in np.flatnonzero((self.knots != before.knots).any(1)):
            yield KnotMove(int(curve), before.knots[curve], self.knots[curve])


class KnotMove(NamedTuple):
    """Takes what a curve has learned to its new knots. Arrays have a row for each knot."""

    curve: int
    old: NDArray[np.float32]
    new: NDArray[np.float32]

    def interpolated(self, heights: NDArray[Any]) -> NDArray[np.float64]:
        knots, firsts = np.unique(self.old, return_index=True)
        return np.asarray(np.interp(self.new, knots, heights[firsts]))

    def kept(self, values: NDArray[Any]) -> NDArray[Any]:
        """Zeros for each knot that is new."""
        sources = np.searchsorted(self.old, self.new).clip(max=KNOTS - 1)
        moved: NDArray[Any] = values[sources]
        moved[self.old[sources] != self.new] = 0
        return moved


def rows_or_zeros(values: NDArray[Any], sources: NDArray[np.intp]) -> NDArray[Any]:
    """Zeros where the source is -1."""
    rows: NDArray[Any] = np.concatenate([values, np.zeros((1, *values.shape[1:]), values.dtype)])
    return rows[sources]
