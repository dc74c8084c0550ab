"""Inputs that come from a seed, and so tell nothing of any record or row."""

import zlib
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from boxps._graph.stored import GraphInput
from boxps.torch._export.batch import Layout


@dataclass(frozen=True)
class MadeUp:
    """Some records.

    Attributes:
        longest: The most keys that a slot has in a record. The first record has that many.
        lengths: Whether all slots of a record have the same number of keys, as lists that belong
            together do, or each has its own.
        scale: The size of a row's values.
        is_signed: Whether dense values are also negative, and integers larger.
        single: The slots that have exactly one key in each record.
    """

    records: int
    longest: int
    lengths: Literal["same", "own"] = "same"
    scale: float = 0.1
    seed: int = 0
    is_signed: bool = False
    single: frozenset[str] = frozenset()

    def value(self, read: GraphInput, layout: Layout) -> NDArray[Any]:
        """The inputs of one slot agree with each other."""
        if read.kind == "dense":
            return self._dense(read, layout)
        if read.kind == "pooled":
            shape = self.records, len(read.slots)
            rows = self._rows(read, layout, shape[0] * shape[1]).reshape(*shape, -1)
            is_there = self._random("present", *read.slots).random((*shape, 1)) < 0.9
            is_there[0] = True
            return rows * (is_there & (self.longest > 0))
        offsets = self._offsets(read.slots[0])
        if read.kind == "offsets":
            return offsets
        rows = self._rows(read, layout, offsets[-1])
        if read.kind == "rows":
            return rows
        lengths = np.diff(offsets)
        length = lengths.max() if read.length is None else read.length
        mask: NDArray[np.bool_] = np.arange(length) < lengths[:, None]
        if read.kind == "mask":
            return mask
        starts = offsets[:-1] + (read.keep == "last") * (lengths - length).clip(0)
        padded = np.zeros((*mask.shape, rows.shape[1]), np.float32)
        padded[mask] = rows[(starts[:, None] + np.arange(length))[mask]]
        return padded

    def _random(self, *names: str) -> np.random.Generator:
        return np.random.default_rng([self.seed, self.records, zlib.crc32(repr(names).encode())])

    def _dense(self, read: GraphInput, layout: Layout) -> NDArray[Any]:
        shape = self.records, layout.columns(read)
        is_integer = layout.is_integer(read)
        if read.slots[0] in layout.targets:
            return np.zeros(shape, np.int64 if is_integer else np.float32)
        random = self._random("dense", *read.slots)
        if self.is_signed:
            return (
                random.integers(-50, 50, shape)
                if is_integer
                else 3 * random.standard_normal(shape, np.float32)
            )
        # Any table that they index has these two, and a positive number has a logarithm.
        if is_integer:
            return random.integers(0, 2, shape, np.int64)
        return (random.uniform(1, 10, shape) * self.scale).astype(np.float32)

    def _offsets(self, slot: str) -> NDArray[np.int64]:
        if slot in self.single:
            return np.arange(self.records + 1, dtype=np.int64)
        random = self._random("lengths", slot if self.lengths == "own" else "")
        lengths = random.integers(0, self.longest + 1, self.records)
        if self.lengths == "same":
            lengths[0] = self.longest
        return np.concatenate([[0], lengths.cumsum()]).astype(np.int64)

    def _rows(self, read: GraphInput, layout: Layout, count: int) -> NDArray[np.float32]:
        random = self._random("rows", *read.slots)
        shape = count, 1 + layout.table_of(read.slots).width
        rows = random.standard_normal(shape, np.float32) * np.float32(self.scale)
        if not read.counts:
            return rows
        shows = random.integers(1, 2 + int(100 * self.scale), count)
        return np.column_stack([shows, random.binomial(shows, 0.2), rows]).astype(np.float32)
