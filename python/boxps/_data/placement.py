"""Puts a ready-made model's slots into tables: what `--dim`, `--share` and `--keep-last` say."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from boxps import _arguments
from boxps._data.schema import matches_any, normalize_name
from boxps._data.settings import ReadSettings
from boxps._slot import DEFAULT_TABLE, Slot
from boxps._table_spec import MAX_WIDTH

# Among the widths, it stands for all columns that are not named.
OTHERS = "*"


@dataclass(frozen=True)
class Placement:
    """Slots of one width share a table, whose name follows from that width alone.

    Attributes:
        dim: The default table's width.
        widths: By name or wildcard, as is `keep_last`.
        share: For a slot, the one whose rows it reads.
    """

    dim: int
    widths: dict[str, int] = field(default_factory=dict)
    share: dict[str, str] = field(default_factory=dict)
    keep_last: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        default_dim: int,
        dim: int | Mapping[str, int] | None,
        share: Mapping[str, str] | None,
        keep_last: Mapping[str, int] | None,
    ) -> Self:
        """From a user's options."""
        widths = {
            name: _arguments.integer("dim", width, 1, MAX_WIDTH)
            for name, width in _by_name(
                "dim", dim if isinstance(dim, Mapping | None) else {OTHERS: dim}
            ).items()
        }
        owners = _by_name("share", share)
        sharing = set(map(normalize_name, owners))
        for name, owner in owners.items():
            if normalize_name(_arguments.instance("each of share", owner, str)) in sharing:
                raise ValueError(
                    f"--share {name}={owner}: {owner!r} must have rows of its own, but it is "
                    "itself told to share"
                )
        lengths = {
            name: _arguments.integer("keep_last", length, 1)
            for name, length in _by_name("keep_last", keep_last).items()
        }
        return cls(widths.pop(OTHERS, default_dim), widths, owners, lengths)

    def tables(self) -> dict[str, int]:
        """The width of each table besides the default."""
        return {self._table_of(width): width for width in self.widths.values() if width != self.dim}

    def options(self, default_dim: int) -> dict[str, Any]:
        """The keywords of `Trainer` that give it, without those that are at their defaults."""
        dim = {OTHERS: self.dim} | self.widths if self.widths else self.dim
        options = {"dim": dim, "share": self.share, "keep_last": self.keep_last}
        return {name: value for name, value in options.items() if value not in (default_dim, {})}

    def apply(self, settings: ReadSettings) -> ReadSettings:
        """Doing it twice changes nothing more."""
        widths = _matches("--dim", self.widths, settings)
        lengths = _matches("--keep-last", self.keep_last, settings)
        tables = {DEFAULT_TABLE, *self.tables()}
        slots = {}
        for slot in settings.slots:
            table = self._table_of(widths[slot.name]) if slot.name in widths else slot.table
            if slot.used and table not in tables:
                raise ValueError(
                    f"slot {slot.name!r} is in the table {table!r}, but a ready-made model makes "
                    f"its own tables; give the slot a width, as in --dim {slot.name}=32"
                )
            keep_last = lengths.get(slot.name, slot.keep_last)
            is_named = slot.name in widths or slot.name in lengths
            slots[slot.name] = replace(slot, table=table, keep_last=keep_last) if is_named else slot
        for names in self.share.items():
            option = f"--share {'='.join(names)}"
            slot, owner = (slots[_find(option, name, settings)[0].name] for name in names)
            if _is_named(slot.name, self.widths) and slot.table != owner.table:
                raise ValueError(
                    f"{option}: --dim gives these two different widths, but they are to have the "
                    "same rows"
                )
            slots[slot.name] = _sharing(option, slot, owner)
        return replace(settings, slots=list(slots.values()))

    def _table_of(self, width: int) -> str:
        return DEFAULT_TABLE if width == self.dim else f"dim{width}"


def _by_name(option: str, values: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(values, Mapping | None):
        raise TypeError(f"{option} must be a dict, not {type(values).__name__}")
    seen: dict[str, Any] = {}
    for name in _arguments.names(f"{option}'s keys", values or {}):
        value = (values or {})[name]
        if seen.setdefault(normalize_name(name), value) != value:
            raise ValueError(f"{option} has two values for {name!r}")
    return dict(sorted((values or {}).items()))


def _is_named(name: str, patterns: Mapping[str, int]) -> bool:
    """As itself, and not only by a wildcard."""
    return normalize_name(name) in map(normalize_name, patterns)


def _find(option: str, pattern: str, settings: ReadSettings) -> list[Slot]:
    """The slots of keys that match. They may be ignored, so that a column is easy to leave out."""
    named = [slot for slot in settings.slots if matches_any(slot.name, [pattern])]
    found = [slot for slot in named if slot.dtype == "uint64" and slot.dense is None]
    if named and not found:
        raise ValueError(f"{option}: {named[0].name!r} is dense or the label, and so has no rows")
    if not found:
        known = settings.embedded_names()
        meant = _arguments.closest(pattern, known)
        hint = f"is it {meant!r}?" if meant else f"those are: {', '.join(known)}"
        raise ValueError(f"{option}: there is no column {pattern!r} of categories; {hint}")
    if option.startswith("--share") and found[1:]:
        raise ValueError(f"{option}: {pattern!r} must name one column, but matches {len(found)}")
    return found


def _matches(option: str, values: Mapping[str, int], settings: ReadSettings) -> dict[str, int]:
    """The value of each slot that has one. A slot's own name wins over a wildcard."""
    found: dict[str, int] = {}
    for pattern, value in values.items():
        for slot in _find(option, pattern, settings):
            if _is_named(slot.name, values) and not _is_named(slot.name, {pattern: value}):
                continue
            if found.setdefault(slot.name, value) != value:
                raise ValueError(
                    f"{option} gives {slot.name!r} both {found[slot.name]} and {value}"
                )
    return found


def _sharing(option: str, slot: Slot, owner: Slot) -> Slot:
    space = owner.key_space or owner.name
    if normalize_name(slot.key_space or space) != normalize_name(space):
        raise ValueError(f"{option}: {slot.name!r} has the key space {slot.key_space!r} already")
    if slot.used and owner.used and (slot.hashed, slot.bucketed) != (owner.hashed, owner.bucketed):
        raise ValueError(
            f"{option}: equal values would be different keys; name both or neither in --keys, and "
            "in --bucketed"
        )
    # Without its owner, nothing else would count these rows' shows.
    return replace(slot, key_space=space, table=owner.table, counted=not owner.used)
