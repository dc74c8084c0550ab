"""What training has seen of each slot: above all, the share of unknown keys in fresh records.

That share is measured, and not modelled: the latest records' keys are held against all that came
before them. A pass that is much of the whole so far is divided into parts for that.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from boxps import _arguments, _core
from boxps._dataset.loader import loader_of
from boxps._model.rates import Rate, differ
from boxps._model.skew.counts import KeyCounts, finish
from boxps._model.slot_changes import SlotChanges
from boxps.dataset import BoxPSDataset

# A part is no less than this fraction of all records so far.
_PARTS = 5
# One record in this many is sampled, but for each part no fewer and no more than the bounds.
_STRIDE = 512
_SAMPLE_BOUNDS = 256, 1024
# The estimates forget what lies further back than so many sampled records.
_MEMORY = 4096
# A share falls as the model learns, so what it was with half of the records counts 1/2**8.
_FORGETTING = 8
# Below this, a slot has all its keys, and earlier parts say as much as the latest.
_SETTLED = 0.01
# So many unknown keys must be due, for few or none to mean that the records are not fresh.
_FOR_FEW = 10
_FOR_NONE = 3

# A part with fewer keys tells nothing of a change.
_LEAST_KEYS = 60
# A share that rises by this much and so many deviations is a peak, as of a new day's new items,
_RISE = 0.03
_LIKELY = 3
# and by this much, of a slot whose values all change with time.
_JUMP = 0.3
# So is one with few values, of which a fifth are new and come five times each, as dates do.
_FEW_VALUES = 40
_WAVE_SHARE = 0.05
_WAVE_REPEATS = 5
# A peak is remembered until there are so many times the records.
_PEAK_LASTS = 3


@dataclass
class SlotBaseline:
    """Each field is stored, by its name."""

    # The fresh records that the slot has been trained on, and those before the latest part.
    records: int = 0
    before: int = 0
    # Of `sampled` records, the share that have a key.
    sampled: float = 0
    filled: float = 0
    # Of the keys of `draws` records, the shares without a row: as the table was, after a shrink,
    # and in an export.
    draws: float = 0
    unknown: float = 0
    not_kept: float = 0
    not_exported: float = 0
    # The chance that two occurrences are of one key, and the most keys in a pass's sample.
    collision: float = 0
    distinct: int = 0
    # The share of unknown keys when it last rose, or 1 for values that change with time, and
    # `records` then.
    peak: float = 0
    peak_at: int = 0
    # Whether the model has left the slot out of every pass.
    is_unread: bool = False

    @property
    def recent_peak(self) -> float:
        return self.peak if self.records < _PEAK_LASTS * self.peak_at else 0

    def least_unknown(self) -> float:
        """The lowest share that fresh records can have now.

        A key of frequency p is unseen after n records with a chance of (1 - p)**n. By Jensen's
        inequality, k times the records leave at least the k-th power of the share.
        """
        if not self.draws or self.recent_peak:
            return 0
        least = Rate(self.unknown * self.draws, self.draws).lower_bound()
        return float(least ** (self.records / self.before))

    def watch_for_change(self, part: KeyCounts, records: int) -> None:
        if part.keys < _LEAST_KEYS:
            return
        share, earlier = part.unknown_share, self.recent_peak
        has_risen = share > self.unknown + _RISE and (
            self.draws > 0 and differ(share, part.filled, self.unknown, self.draws, _LIKELY)
        )
        # Chance does not keep frequent values out of so many records.
        is_wave = (
            (part.distinct <= _FEW_VALUES or share >= 0.5)
            and share >= max(_WAVE_SHARE, part.distinct / self.records)
            and part.unknown >= _WAVE_REPEATS * part.distinct_unknown >= part.distinct
        )
        peak = 1 if is_wave or share > self.unknown + _JUMP else share
        if (has_risen or is_wave) and peak > earlier / 2:
            self.peak = _rounded(max(peak, (peak + earlier) / 2))
            self.peak_at = self.records + records

    def add(self, part: KeyCounts, records: int) -> None:
        """`part` is a sample of so many records."""
        self.is_unread = False
        self.distinct = max(self.distinct, part.distinct)
        earlier = min(self.sampled, _MEMORY)
        self.sampled = earlier + part.records
        self.filled = _rounded((earlier * self.filled + part.filled) / self.sampled)
        # Everything is new to the very first part.
        if self.records and part.keys:
            self._add_keys(part, records)
        self.records += records

    def _add_keys(self, part: KeyCounts, records: int) -> None:
        earlier = min(self.draws, _MEMORY)
        if max(self.not_exported, part.not_exported / part.keys) >= _SETTLED:
            earlier *= (self.records / (self.records + records)) ** _FORGETTING
        weight = part.filled / (earlier + part.filled)

        def blend(old: float, count: float, among: float) -> float:
            return _rounded(old + weight * (count / among - old)) if among else old

        self.draws = _rounded(earlier + part.filled)
        self.unknown = blend(self.unknown, part.unknown, part.keys)
        self.not_kept = blend(self.not_kept, part.not_kept, part.keys)
        self.not_exported = blend(self.not_exported, part.not_exported, part.keys)
        self.collision = blend(self.collision, part.equal_pairs, part.pairs)
        self.before = self.records


class Baseline:
    """A model's. All ranks make its calls, with the same counts."""

    def __init__(self, slots: Mapping[str, SlotBaseline] | None = None) -> None:
        self.slots = dict(slots or {})

    @classmethod
    def from_notes(cls, notes: Mapping[str, Any] | None) -> Self:
        """A trainer's notes. Those of an earlier release have none, as do a user's own saves."""
        stored = json.loads((notes or {}).get("key_baseline", "{}"))
        return cls(
            {
                name: SlotBaseline(**_arguments.known_fields(SlotBaseline, it))
                for name, it in stored.items()
            }
        )

    def notes(self) -> dict[str, str]:
        """One text, since a manifest would give each number a line."""
        stored = {name: vars(slot) for name, slot in self.slots.items()}
        return {"key_baseline": json.dumps(stored, separators=(",", ":"))} if stored else {}

    def inherited(self, changes: SlotChanges) -> "Baseline":
        """For a model that starts from this one's. A slot that it adds has had no records."""
        kept = {now.name: self.slots.get(was.name) for was, now in changes.pairs()}
        names = (one.name for one in changes.new if one.is_embedded)
        return Baseline({name: kept.get(name) or SlotBaseline() for name in names})

    def watch(self, dataset: BoxPSDataset) -> Callable[[], None]:
        """Before the first step of its open pass. Call the result after the last."""
        engine, records = loader_of(dataset).engine, dataset.load_report.records
        label = engine.schema.current and engine.schema.current.label
        earlier = min((it.records for it in self.slots.values() if not it.is_unread), default=0)
        parts = max(min(_PARTS * records // max(earlier + records, 1), records), 1)
        least, most = _SAMPLE_BOUNDS
        size = most * parts if parts > 1 else min(max(records // _STRIDE, least), most)
        survey = _core.KeySurvey(engine.native, size, parts, label or None)

        def add() -> None:
            slots = finish(survey)
            for slot in slots:
                self.slots.setdefault(slot.name, SlotBaseline(is_unread=True))
            for part in range(parts):
                counts = {slot.name: slot.parts[part] for slot in slots if slot.is_learned}
                self._add_part(counts, (part + 1) * records // parts - part * records // parts)

        return add

    def _add_part(self, counts: Mapping[str, KeyCounts], records: int) -> None:
        pairs = [(self.slots[name], it) for name, it in counts.items()]
        is_repeated = _is_repeated(pairs)
        for slot, part in pairs:
            if slot.records:
                slot.watch_for_change(part, records)
            if part.records and not (is_repeated and slot.records):
                slot.add(part, records)


def _is_repeated(pairs: list[tuple[SlotBaseline, KeyCounts]]) -> bool:
    """Whether the records have too few new keys to be fresh, as in a second `fit` of one table."""
    shares = [
        (least, part) for slot, part in pairs if part.keys and (least := slot.least_unknown())
    ]
    expected = sum(least * part.filled for least, part in shares)
    found = sum(part.unknown_share * part.filled for _, part in shares)
    return found < expected / 2 and expected >= (_FOR_FEW if found else _FOR_NONE)


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
