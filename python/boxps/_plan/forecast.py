"""The size of a model after some days, under a few settings of admission and ageing."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from boxps._data.placement import Placement
from boxps._data.schema import normalize_name
from boxps._plan import popularity
from boxps._plan.lifecycle import Cohort, Course
from boxps._plan.parsing import Parsed
from boxps._plan.popularity import Floats, Population
from boxps._slot import DEFAULT_TABLE, Slot
from boxps._table import handle_of
from boxps.config import Config
from boxps.wrapper import BoxWrapper

DAYS = (1, 7, 30)

# Each is some keywords of `Config`.
SETTINGS: dict[str, dict[str, Any]] = {
    "keep all": {},
    "admit 0.1": {"admit_probability": 0.1},
    "late vectors": {"embedx_threshold": 1.0},
    "unseen 3 days": {"delete_after_unseen_days": 3},
    "decay": {"show_click_decay_rate": 0.98, "delete_threshold": 0.8},
}

# Slots count as one key space if this share of the smaller one's keys is in the other.
_SHARED = 0.002
# A GPU's bytes for each occurrence of a key, as `docs/guide/gpu.md` lists them.
_GPU_GROUPED_BATCHES = 32
_GPU_GROUPING_BYTES = 22
_GPU_SCRATCH_BYTES = 50


@dataclass(frozen=True)
class Size:
    """At the end of a day."""

    day: int
    keys: int
    # The most that the rows and their index have taken.
    ram_bytes: int
    # A full one.
    checkpoint_bytes: int
    # That of one pass.
    delta_bytes: int
    # The share of the next day's keys that find no vector, or in a model without any, no row.
    without_vector: float


@dataclass(frozen=True)
class Setting:
    name: str
    config: dict[str, Any]
    days: list[Size]


@dataclass(frozen=True)
class PassSize:
    records: int
    keys: int
    # Of its records and their row numbers. A job has two passes in memory.
    ram_bytes: int
    gpu_bytes: int


class Forecaster:
    """`slots` are the embedded ones, with their tables."""

    def __init__(
        self, parsed: Parsed, slots: list[Slot], placement: Placement, config: Config, dtype: str
    ) -> None:
        self._parsed = parsed
        self._slots = slots
        self._config = replace(config, memory_limit=None, ssd_path=None)
        self._export_dtype = dtype
        self._records = sum(parsed.records)
        self._tables: list[tuple[int, Population]] = []
        for table, width in ({DEFAULT_TABLE: placement.dim} | placement.tables()).items():
            own = [slot for slot in slots if slot.table == table]
            keys = Population.joined(map(self._estimate, _key_spaces(own, parsed)))
            self._tables += [(width, keys)] * bool(len(keys.keys))

    def _estimate(self, slots: list[Slot]) -> Population:
        parts = [self._parsed.slots[slot.name] for slot in slots]
        keys = np.concatenate([part.values for part in parts])
        counted = sum(len(it.values) for it, slot in zip(parts, slots, strict=True) if slot.counted)
        record_of = np.concatenate([part.record_of() for part in parts])
        return popularity.estimate(keys, record_of, self._records, counted / max(len(keys), 1))

    def settings(self, day_records: int, pass_rows: int) -> Iterator[Setting]:
        click_rate = float(np.mean(self._parsed.slots[str(self._parsed.settings.label)].values > 0))
        cohorts = [Cohort(keys, day_records, pass_rows, click_rate) for _, keys in self._tables]
        traffic = sum(keys.traffic for _, keys in self._tables)
        has_vectors = any(width for width, _ in self._tables)
        for name, keywords in SETTINGS.items():
            if "embedx_threshold" in keywords and (self._config.eager_vectors or not has_vectors):
                continue
            config = replace(self._config, **keywords)
            totals = np.zeros((5, max(DAYS)))
            for cohort, (width, population) in zip(cohorts, self._tables, strict=True):
                course = cohort.follow(config)
                served = (course.served if width else course.known) * population.traffic
                totals += [*_figures(course, self._row_sizes(width, config)), served]
            days = []
            for day in DAYS:
                *counts, found = totals[:, day - 1].tolist()
                unserved = max(1 - found / traffic, 0) if traffic else 0
                keys, ram, checkpoint, delta = map(round, counts)
                days.append(Size(day, keys, ram, checkpoint, delta, unserved))
            is_given = not keywords and _limits_keys(config)
            yield Setting("as configured" if is_given else name, keywords, days)

    def pass_size(self, records: int, batch_size: int) -> PassSize:
        parsed = self._parsed
        values = [parsed.slots[slot.name] for slot in self._slots]
        keys = sum(len(it.values) for it in values) / self._records
        used = [slot for slot in parsed.settings.slots if slot.used]
        dense = sum((4 if it.dtype == "float32" else 8) * (it.dense or 0) for it in used)
        weights = 4 * keys * any(slot.weight for slot in self._slots)
        ends = 8 * len(values) * any((it.lengths != 1).any() for it in values)
        rows = [
            (population.distinct(records), self._row_sizes(width, self._config)["gpu"][0])
            for width, population in self._tables
        ]
        widest = max((width for width, _ in self._tables), default=0)
        grouped = min(_GPU_GROUPED_BATCHES * batch_size, records) * _GPU_GROUPING_BYTES
        scratch = keys * (grouped + batch_size * (_GPU_SCRATCH_BYTES + widest / 8))
        on_both = records * (4 * keys + dense + weights + ends)
        return PassSize(
            records,
            round(sum(count for count, _ in rows)),
            round(on_both + 8 * keys * records),
            round(on_both + scratch + sum(count * size for count, size in rows)),
        )

    def _row_sizes(self, width: int, config: Config) -> dict[str, list[int]]:
        box = BoxWrapper(width, config=config, threads=1, sharded=False)
        sizes = handle_of(box.table).native.row_sizes(self._export_dtype)
        box.finalize()
        return sizes


def _limits_keys(config: Config) -> bool:
    ages = config.delete_threshold or config.delete_after_unseen_days is not None
    return bool(ages or config.embedx_threshold or config.admit_probability < 1)


def _figures(course: Course, sizes: dict[str, list[int]]) -> list[Floats]:
    def size(place: str, keys: Floats, vectors: Floats) -> Floats:
        bare, whole = sizes[place]
        return keys * bare + vectors * (whole - bare)

    ram = sum(size(place, course.peak_rows, course.peak_vectors) for place in ("ram", "index"))
    return [
        course.keys,
        np.maximum.accumulate(ram),
        size("checkpoint", course.keys, course.vectors),
        size("export", course.delta_keys, course.delta_vectors),
    ]


def _key_spaces(slots: list[Slot], parsed: Parsed) -> list[list[Slot]]:
    """The slots that share their keys: by name where values are hashed, and else by the keys."""
    spaces: dict[str, list[Slot]] = {}
    raw = []
    for slot in slots:
        if parsed.settings.key_rule(slot) == "raw":
            raw.append(slot)
        else:
            spaces.setdefault(normalize_name(slot.key_space or slot.name), []).append(slot)
    distinct = [np.unique(parsed.slots[slot.name].values) for slot in raw]
    sizes = np.array([len(keys) for keys in distinct], np.int64)
    keys = np.concatenate([np.empty(0, np.uint64), *distinct])
    order = np.argsort(keys, kind="stable")
    owners = np.repeat(np.arange(len(raw)), sizes)[order]
    again = np.flatnonzero(np.diff(keys[order]) == 0)
    pairs, shared = np.unique(owners[again] * len(raw) + owners[again + 1], return_counts=True)
    groups = np.arange(len(raw))
    for pair, count in zip(pairs.tolist(), shared.tolist(), strict=True):
        first, second = divmod(pair, len(raw))
        if count >= _SHARED * min(sizes[first], sizes[second]):
            groups[groups == groups[second]] = groups[first]
    by_keys = [[raw[at] for at in np.flatnonzero(groups == group)] for group in np.unique(groups)]
    return [*spaces.values(), *by_keys]
