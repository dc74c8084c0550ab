"""Looks ids up in a table, and takes their gradient back to the rows that were found."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from boxps import _core
from boxps._distributed.operations import Op
from boxps._distributed.rows import Route
from boxps._engine.engine import Engine
from boxps.torch._openmp import team_for
from boxps.torch._paddlebox import version_of

_numbers = count()


@dataclass(frozen=True, eq=False)
class Distinct:
    """How a call's ids, on their own device, were reduced to the distinct ones."""

    # For each id, its place among them.
    places: Tensor
    starts: Tensor | None
    shows: NDArray[np.float32]
    route: Route | None


@dataclass(frozen=True, eq=False)
class Lookup:
    # Sums are taken in this order.
    number: int
    found: _core.Found
    distinct: Distinct | None


@dataclass(eq=False)
class Gradient:
    lookup: Lookup
    # On the CPU: a row for each bag, or for each distinct id.
    values: Tensor
    # Of `values`, which are not always a copy.
    version: int
    largest: float
    # What unscaling and clipping have multiplied it by since.
    scale: float = 1.0


class Rows:
    """One table of a wrapper."""

    def __init__(self, engine: Engine, name: str) -> None:
        self.engine = engine
        self.name = name
        self.handle = engine.tables[name]

    @cached_property
    def native(self) -> _core.BagTable:
        return _core.BagTable(self.handle.native)

    def pull(
        self, ids: Tensor, starts: Tensor | None, padding: int | None, is_training: bool
    ) -> tuple[Tensor, Lookup]:
        """A row for each id, or the sum of each bag that `starts` begins."""
        if ids.is_cpu and self.engine.ranks.is_alone:
            firsts = None if starts is None else starts.contiguous().numpy()
            values, found = self._pull(_keys_of(ids), firsts, padding, is_training)
            return torch.from_numpy(values), Lookup(next(_numbers), found, None)

        if starts is not None:
            _check_offsets(starts, len(ids))
            ids = ids if len(starts) else ids[:0]
            starts = starts.clone()
        distinct, places, shows = torch.unique(ids, return_inverse=True, return_counts=True)
        values, found, route = self._pull_from_owners(_keys_of(distinct), padding, is_training)
        rows = torch.from_numpy(values).to(ids.device)
        if starts is None:
            sums = rows.index_select(0, places)
        else:
            rows = rows if padding is None else rows.masked_fill((distinct == padding)[:, None], 0)
            sums = torch.nn.functional.embedding_bag(places, rows, starts, mode="sum")
        reduced = Distinct(places, starts, shows.float().cpu().numpy(), route)
        return sums, Lookup(next(_numbers), found, reduced)

    def gradient(self, lookup: Lookup, values: Tensor, must_copy: bool) -> Gradient:
        """From the gradient of what `pull` gave."""
        values = values.detach()
        if (distinct := lookup.distinct) is not None:
            if distinct.starts is not None:
                positions = torch.arange(len(distinct.places), device=values.device)
                bags = torch.searchsorted(distinct.starts, positions, right=True) - 1
                values = values.index_select(0, bags)
            sums = values.new_zeros(len(distinct.shows), values.shape[1])
            values = sums.index_add_(0, distinct.places, values).cpu()
        elif must_copy or not values.is_contiguous():
            values = values.clone(memory_format=torch.contiguous_format)
        largest = self.native.largest(values.numpy(), team_for(self.engine))
        return Gradient(lookup, values, version_of(values), largest)

    def push(self, gradients: Sequence[Gradient]) -> None:
        """Updates each id once, from the sum of its gradients, or their mean over the ranks."""
        # The core applies a scale that all have, at no cost.
        ranks = self.engine.ranks
        is_common = ranks.is_alone and len({gradient.scale for gradient in gradients}) == 1
        values, shows = [], []
        for gradient in gradients:
            own = (gradient.values if is_common else gradient.values * gradient.scale).numpy()
            distinct = gradient.lookup.distinct
            counts = None if distinct is None else distinct.shows
            if distinct is not None and distinct.route is not None:
                with ranks.lock:
                    own, counts = map(distinct.route.to_owners, (own, distinct.shows))
            values.append(own)
            shows.append(counts)
        all_shows = None
        if any(counts is not None for counts in shows):
            pairs = zip(shows, values, strict=True)
            all_shows = np.concatenate(
                [np.ones(len(own), np.float32) if part is None else part for part, own in pairs]
            )
        found = [gradient.lookup.found for gradient in gradients]
        joined = values[0] if len(values) == 1 else np.concatenate(values)
        scale = gradients[0].scale if is_common else 1 / ranks.count
        team = team_for(self.engine)
        ranks.all_or_error(
            Op.MODULE_STEP, lambda: self.native.push(found, joined, all_shows, scale, team)
        )

    def _pull(
        self,
        keys: NDArray[np.uint64],
        starts: NDArray[np.int64] | None,
        padding: int | None,
        is_training: bool,
    ) -> tuple[NDArray[np.float32], _core.Found]:
        key = None if padding is None else padding % 2**64
        sums, found = self.native.pull(keys, starts, key, is_training, team_for(self.engine))
        return sums.reshape(len(sums), self.handle.width), found

    def _pull_from_owners(
        self, keys: NDArray[np.uint64], padding: int | None, is_training: bool
    ) -> tuple[NDArray[np.float32], _core.Found, Route | None]:
        ranks = self.engine.ranks
        if ranks.is_alone:
            return *self._pull(keys, None, padding, is_training), None
        rows = np.empty((len(keys), self.handle.width), np.float32)
        with ranks.lock:
            route = Route(ranks, Op.MODULE_LOOKUP, keys)
            own, found = ranks.all_or_error(
                Op.MODULE_LOOKUP, lambda: self._pull(route.keys, None, padding, is_training)
            )
            route.from_owners(own, rows)
        return rows, found, route


def _keys_of(ids: Tensor) -> NDArray[np.uint64]:
    return ids.cpu().contiguous().numpy().view(np.uint64)


def _check_offsets(starts: Tensor, ids: int) -> None:
    if len(starts) and ((starts[0] != 0) | (starts[-1] > ids) | (starts.diff() < 0).any()):
        raise ValueError(f"offsets must start at 0, never fall, and stay within the {ids} ids")
