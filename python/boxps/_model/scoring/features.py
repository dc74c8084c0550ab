"""The features of a pass's batch or of a server's request, and a graph's inputs made from them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from boxps import _core
from boxps._batch import Batch, state_of
from boxps._engine.pulls import Pull
from boxps._graph.stored import GraphInput
from boxps._saving import Tensors
from boxps._slot import DEFAULT_TABLE, Slot

Floats = NDArray[np.float32]

# Show, click and embed_w come before a pulled row's vector.
PULLED_SCALARS = 3


class Features(Protocol):
    """Those of B records. The slots of one call are in one table, or dense and of one type."""

    def pooled(self, slots: list[str], has_counts: bool) -> Floats:
        """Weighted sums, [B, slots, W]."""

    def unpooled(self, slot: str, has_counts: bool) -> Floats:
        """[keys, W]."""

    def lengths(self, slots: list[str]) -> NDArray[np.int64]:
        """[B, slots]."""

    def dense(self, slots: list[str]) -> NDArray[Any]:
        """float32 or int64, [B, n]."""


class BatchFeatures:
    """Pulled as a torch network's are."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._native = state_of(batch).native
        self._wrapper = state_of(batch).engine.native

    def pooled(self, slots: list[str], has_counts: bool) -> Floats:
        return self._wrapper.pull(Pull(self._native, slots, None, has_counts, False), None, None)

    def unpooled(self, slot: str, has_counts: bool) -> Floats:
        pull = Pull(self._native, [slot], int(self.lengths([slot]).sum()), has_counts, False)
        return self._wrapper.pull(pull, None, None)[:, 0]

    def lengths(self, slots: list[str]) -> NDArray[np.int64]:
        return self._native.lengths(slots)

    def dense(self, slots: list[str]) -> NDArray[Any]:
        values = np.concatenate([self._batch[name] for name in slots], 1)
        return values.view(np.int64) if values.dtype == np.uint64 else values


@dataclass
class RequestFeatures:
    request: _core.Request
    slots: Mapping[str, Slot]
    # For each table, the rows of the request's keys.
    rows: Mapping[str, Floats]

    def pooled(self, slots: list[str], has_counts: bool) -> Floats:
        return self.request.pooled(*self._table_of(slots), slots, has_counts)

    def unpooled(self, slot: str, has_counts: bool) -> Floats:
        table, rows = self._table_of([slot])
        values = self.request.unpooled(table, rows, slot, has_counts)
        return values.reshape(-1, rows.shape[1] - (0 if has_counts else 2))

    def lengths(self, slots: list[str]) -> NDArray[np.int64]:
        lengths = self.request.lengths(*self._table_of(slots), slots)
        return lengths.reshape(len(self.request), len(slots))

    def dense(self, slots: list[str]) -> NDArray[Any]:
        shape = len(self.request), sum(self.slots[name].dense or 0 for name in slots)
        if slots and self.slots[slots[0]].dtype == "uint64":
            return self.request.dense_ints(slots).view(np.int64).reshape(shape)
        return self.request.dense_floats(slots).reshape(shape)

    def _table_of(self, slots: list[str]) -> tuple[str, Floats]:
        table = self.slots[slots[0]].table if slots else DEFAULT_TABLE
        return table, self.rows[table]


def feeds_for(inputs: Iterable[GraphInput], features: Features) -> Tensors:
    return {one.name: _feed(one, features) for one in inputs}


def _feed(input: GraphInput, features: Features) -> NDArray[Any]:
    slots = list(input.slots)
    if input.kind == "dense":
        return features.dense(slots)
    if input.kind == "pooled":
        sums = features.pooled(slots, input.counts)
        if input.pooling == "mean":
            sums /= features.lengths(slots).clip(min=1).astype(np.float32)[..., None]
        return sums
    (slot,) = slots
    if input.kind == "rows":
        return features.unpooled(slot, input.counts)
    lengths = features.lengths(slots)[:, 0]
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    if input.kind == "offsets":
        return offsets
    places = np.arange(lengths.max(initial=0) if input.length is None else input.length)
    mask = places < lengths[:, None]
    if input.kind == "mask":
        return mask
    if input.kind != "padded":
        raise ValueError(f"an input has the unknown kind {input.kind!r}")
    rows = features.unpooled(slot, input.counts)
    starts = offsets[:-1]
    if input.keep == "last":
        starts = np.maximum(starts, offsets[1:] - len(places))
    with_zeros = np.concatenate([rows, np.zeros((1, rows.shape[1]), np.float32)])
    return with_zeros.take(np.where(mask, starts[:, None] + places, -1), 0)
