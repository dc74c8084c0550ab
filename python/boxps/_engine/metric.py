"""The running sums behind a metric."""

from dataclasses import dataclass

import numpy as np

from boxps import _arguments, _core
from boxps._data.variables import Fields, read_floats, read_ids
from boxps._distributed.operations import Op
from boxps._distributed.ranks import Ranks

DEFAULT_BUCKETS = 1_000_000


@dataclass(frozen=True)
class Definition:
    """A metric's arguments, with those that its method does not use left empty."""

    method: str
    label: str
    predictions: tuple[str, ...]
    cmatch_rank: str
    mask: str
    uid: str
    group: str | None
    ignore_rank: bool
    buckets: int | None


class Accumulator:
    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self.native = self._empty()

    def sample(self, fields: Fields) -> _core.Sample:
        """Checks one batch, which `add` then cannot fail to count."""
        named = self.definition
        return self.native.sample(
            [read_floats(fields, name) for name in named.predictions],
            read_floats(fields, named.label),
            read_ids(fields, named.cmatch_rank) if named.cmatch_rank else None,
            read_floats(fields, named.mask) if named.mask else None,
            read_ids(fields, named.uid) if named.uid else None,
        )

    def add(self, sample: _core.Sample) -> None:
        self.native.add(sample)

    def take_figures(self, ranks: Ranks) -> dict[str, float]:
        """The figures of all ranks' records. It then starts anew."""
        self.reduce_to_root(ranks)
        return ranks.run_on_root(Op.METRIC_FIGURES, lambda: self.native.figures(True))

    def reduce_to_root(self, ranks: Ranks) -> None:
        """Moves what every rank has counted to rank 0."""
        parts = [np.empty(0, np.uint64)] * ranks.count
        if not ranks.is_root:
            parts[0] = self.native.state()
            self.native = self._empty()
        for state in filter(len, ranks.all_to_all(Op.METRIC_MERGE, parts)):
            self.native.merge(_arguments.bits("state", state))

    def _empty(self) -> _core.Metric:
        named = self.definition
        mask_must_be_one = named.method == "MaskAucCalculator"
        return _core.Metric(named.buckets, named.group, named.ignore_rank, mask_must_be_one)


class HasAccumulator:
    """The base of `Metric`."""

    _accumulator: Accumulator


def accumulator_of(metric: HasAccumulator) -> Accumulator:
    return metric._accumulator  # noqa: SLF001  The package's one way in.
