"""What a sample of some records has in one embedded slot."""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from boxps import _core


@dataclass(frozen=True, slots=True)
class KeyCounts:
    """The fields are those of `src/pass/survey/counts.rs`, but for the last two."""

    records: float
    filled: float
    changes: int
    keys: float
    unknown: float
    distinct: int
    distinct_unknown: int
    equal_pairs: int
    not_kept: float
    not_exported: float
    unknown_texts: dict[str, float] = field(default_factory=dict)
    # The records that were read, and all pairs of their keys.
    sampled: int = 0
    pairs: int = 0

    @classmethod
    def of(cls, native: dict[str, Any]) -> Self:
        keys = native["keys"]
        return cls(**native, sampled=native["records"], pairs=keys * (keys - 1) // 2)

    @property
    def unknown_share(self) -> float:
        return self.unknown / self.keys

    @property
    def filled_share(self) -> float:
        return self.filled / self.records

    @property
    def sampled_filled(self) -> float:
        return self.sampled * self.filled_share

    def plus(self, other: "KeyCounts", weight: float) -> "KeyCounts":
        """With another pass's sample, each of whose records stands for `weight`."""
        texts = Counter[str](self.unknown_texts)
        texts.update({text: weight * count for text, count in other.unknown_texts.items()})
        return KeyCounts(
            records=self.records + weight * other.records,
            filled=self.filled + weight * other.filled,
            changes=max(self.changes, other.changes),
            keys=self.keys + weight * other.keys,
            unknown=self.unknown + weight * other.unknown,
            distinct=max(self.distinct, other.distinct),
            distinct_unknown=max(self.distinct_unknown, other.distinct_unknown),
            equal_pairs=self.equal_pairs + other.equal_pairs,
            not_kept=self.not_kept + weight * other.not_kept,
            not_exported=self.not_exported + weight * other.not_exported,
            unknown_texts=dict(texts),
            sampled=self.sampled + other.sampled,
            pairs=self.pairs + other.pairs,
        )


NO_RECORDS = KeyCounts(0, 0, 0, 0, 0, 0, 0, 0, 0, 0)


class SurveyedSlot(NamedTuple):
    name: str
    parts: list[KeyCounts]
    # Whether the pass has pushed any of its keys.
    is_learned: bool


def finish(survey: _core.KeySurvey) -> list[SurveyedSlot]:
    return [
        SurveyedSlot(name, list(map(KeyCounts.of, parts)), is_learned)
        for name, parts, is_learned in json.loads(survey.finish())
    ]
