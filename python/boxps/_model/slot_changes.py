"""How a new run's slots differ from those of the model that it starts from."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxps._data import formats
from boxps._data.schema import normalize_name
from boxps._data.settings import KeyRule, ReadSettings
from boxps._slot import DEFAULT_TABLE, Slot


class Input(NamedTuple):
    """A slot that a ready-made model reads: embedded, or of dense floats."""

    slot: Slot
    # Of its vectors, or else its number of floats.
    width: int
    # What its rows store; `None` if it is dense.
    number: int | None
    key_rule: KeyRule
    # Whether it is a dense field of libsvm or libffm, as the first release read those.
    has_indices: bool = False

    @property
    def is_hashed(self) -> bool:
        return self.key_rule != "raw"

    @property
    def name(self) -> str:
        return self.slot.name

    @property
    def is_embedded(self) -> bool:
        return self.number is not None

    @property
    def space(self) -> str:
        return normalize_name(self.slot.key_space or self.slot.name)

    @property
    def rows(self) -> tuple[str, str]:
        """Equal for slots that read the same rows."""
        return self.slot.table, self.space

    def identity(self) -> tuple[object, ...]:
        """Equal if what one has learned holds for the other."""
        if not self.is_embedded:
            return normalize_name(self.name), self.width, self.has_indices
        return normalize_name(self.name), self.is_hashed and self.space, self.key_rule


def inputs_of(settings: ReadSettings, widths: Mapping[str, int]) -> list[Input]:
    """In declared order. `widths` are those of the tables."""
    numbers = settings.slot_numbers()
    embedded = set(settings.embedded_names())
    has_indices = settings.format in formats.WITH_WEIGHTS and not settings.reads_values
    inputs = []
    for slot in settings.slots:
        is_feature = slot.used and slot.name not in settings.targets
        if slot.name in embedded:
            rule = settings.key_rule(slot)
            inputs.append(Input(slot, widths[slot.table], numbers[slot.name], rule))
        elif is_feature and slot.dtype == "float32" and slot.dense:
            inputs.append(Input(slot, slot.dense, None, "raw", has_indices))
    return inputs


def by_table(inputs: list[Input]) -> list[list[Input]]:
    """The embedded slots of each table that has any, in the order of a wrapper's tables."""
    tables = {one.slot.table for one in inputs if one.is_embedded}
    return [
        [one for one in inputs if one.is_embedded and one.slot.table == table]
        for table in sorted(tables, key=lambda name: (name != DEFAULT_TABLE, name))
    ]


@dataclass(frozen=True)
class SlotChanges:
    """A slot whose values now give other keys, or another kind of input, is dropped and added.

    Attributes:
        kept: By its new name, each slot that goes on, as it was.
    """

    old: list[Input]
    new: list[Input]
    kept: dict[str, Input]

    @classmethod
    def between(cls, old: list[Input], new: list[Input]) -> "SlotChanges":
        earlier = {one.identity(): one for one in old}
        kept = {one.name: earlier[one.identity()] for one in new if one.identity() in earlier}
        return cls(old, new, kept)

    @property
    def keeps_shape(self) -> bool:
        """Whether the dense model fits as it is."""

        def shape(inputs: list[Input]) -> list[object]:
            return [(one.identity(), one.width, one.slot.table) for one in inputs]

        return shape(self.old) == shape(self.new)

    def added(self) -> list[Input]:
        return [one for one in self.new if one.name not in self.kept]

    def dropped(self) -> list[Input]:
        staying = {one.name for one in self.kept.values()}
        return [one for one in self.old if one.name not in staying]

    def pairs(self) -> Iterator[tuple[Input, Input]]:
        """Each kept slot, as it was and as it is."""
        return ((self.kept[one.name], one) for one in self.new if one.name in self.kept)

    def heirs(self, old: Input) -> list[Input]:
        """The kept slots that read rows of this one, beginning with itself."""
        pairs = [pair for pair in self.pairs() if pair[0].is_embedded]
        itself = [now for was, now in pairs if was.name == old.name]
        return itself + [
            now
            for was, now in pairs
            if was.name != old.name
            and was.slot.table == old.slot.table
            and old.space in (was.space, now.space)
        ]

    def reads_old_rows(self, added: Input) -> bool:
        """Any other new slot reads zeros until it has learned."""
        kept = (now for _, now in self.pairs() if now.is_embedded)
        return added.is_embedded and any(now.rows == added.rows for now in kept)

    def had_dense(self) -> bool:
        return not all(one.is_embedded for one in self.old)

    def dense_widths(self) -> list[int]:
        """Of the new dense slots."""
        return [one.width for one in self.new if not one.is_embedded]

    def dense_sources(self) -> NDArray[np.intp]:
        """For each dense float, its position among the old ones, or -1 if it is new."""

        def floats(inputs: list[Input]) -> list[tuple[object, int]]:
            dense = (one for one in inputs if not one.is_embedded)
            return [(one.identity(), cell) for one in dense for cell in range(one.width)]

        positions = {value: position for position, value in enumerate(floats(self.old))}
        return np.array([positions.get(value, -1) for value in floats(self.new)], np.intp)

    def describe(self, dropped_rows: Mapping[int | None, int] | None) -> list[str]:
        """A line for each change. `dropped_rows` are by slot number."""
        lines = []
        for old in self.dropped():
            line = f"dropped {_kind(old)} {old.name!r}"
            if old.is_embedded and (heirs := self.heirs(old)):
                line += f"; its rows stay, for {heirs[0].name!r}"
            elif old.is_embedded and dropped_rows is not None:
                line += f" and its {dropped_rows.get(old.number, 0):,} row(s)"
            lines.append(line)
        for new in self.added():
            remark = f", which reads the rows of {new.space!r}" if self.reads_old_rows(new) else ""
            lines.append(f"added {_kind(new)} {new.name!r}{remark}")
        for old, new in self.pairs():
            if old.width != new.width:
                lines.append(f"widened the slot {new.name!r} from {old.width} to {new.width}")
            now = vars(replace(new.slot, name=old.name, table=old.slot.table))
            lines += [
                f"{new.name!r} now has {setting} = {now[setting]!r}, and had {value!r}"
                for setting, value in vars(old.slot).items()
                if now[setting] != value
            ]
        return lines


def _kind(one: Input) -> str:
    return "the slot" if one.is_embedded else "the dense column"
