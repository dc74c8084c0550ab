"""How to read records."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from itertools import count
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from boxps import _arguments, _core
from boxps._data import formats
from boxps._data.labels import positive_by_label
from boxps._slot import Slot

NAMED_ROLES = ("label", "weight", "group", "page_view", "rank", "cmatch")
LISTED_ROLES = ("ignore", "dense", "bucketed", "keys", "categories")
ROLES = (*NAMED_ROLES, *LISTED_ROLES, "split")
TEXT_OPTIONS = (
    *("delimiter", "quotes", "skip_rows", "decimal_comma", "encoding"),
    *("header", "columns"),
)
MAX_BAD_SHARE = 0.1
# As a slot's separator, it stands for lists in brackets, such as `['a', 'b']`.
LIST_SEPARATOR = "[]"

# How the values of a slot of integers become keys. A raw value is its own key.
KeyRule = Literal["hashed", "bucketed", "raw"]

_CRITEO_COUNTS = {f"i{number}" for number in range(1, 14)}

# How a load runs: in one blocking call, or in the background as one pass or as a series of them.
LoadMode = Literal["awaited", "preload", "passes"]

# Loading a model must not run a command. The others belong to one run or to one file's dialect.
_NOT_STORED = {
    *("pipe_command", "skip_bad_lines", "max_bad_share", "threads"),
    *("delimiter", "skip_rows", "decimal_comma", "encoding", "header"),
    *("unlabelled", "needs_label", "is_scoring", "unread_label", "unread_targets", "revises_slots"),
}

# Not stored at their defaults, so that a model without them is as the first release wrote it.
_OPTIONAL = (
    *("earlier_slots", "more_labels", "lists", "positive", "columns"),
    *("scales_weights", "weight_exponents", "reads_values", "embeds_dense_ids"),
)
_OPTIONAL_IN_SLOT = ("table", "counted", "keep_last")


class Bookmark(NamedTuple):
    """A position to resume from."""

    # The files that have been read to their end.
    files: int
    # The records that have been read of the next file, and their digest.
    records: int = 0
    digest: int = 0


# A slot as records have it. Besides a `Slot`'s types, its `dtype` may be `"text"`.
UsedSlot: TypeAlias = _core.UsedSlot


@dataclass
class ReadSettings:
    """A dataset's settings. `schema.resolve` completes them, and the core reads them by name."""

    format: str | None = None
    slots: list[Slot] = field(default_factory=list)
    # Whether the slots were found in the data, and not declared.
    is_inferred: bool = False
    # Of those, the ones whose columns had lists, in which a null is an empty list.
    lists: list[str] = field(default_factory=list)

    # The first counts the clicks. Until `schema.resolve`, it may be several, joined by commas.
    label: str | None = None
    more_labels: list[str] = field(default_factory=list)
    # The labels that count as 1: values such as `yes`, and comparisons such as `>=4`.
    positive: list[str] = field(default_factory=list)
    weight: str | None = None
    group: str | None = None
    page_view: str | None = None
    rank: str | None = None
    cmatch: str | None = None
    ignore: list[str] = field(default_factory=list)
    dense: list[str] = field(default_factory=list)
    bucketed: list[str] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    categories: list[str] = field(default_factory=list)
    split: dict[str, str] = field(default_factory=dict)

    delimiter: str | None = None
    quotes: bool = True
    skip_rows: int = 0
    decimal_comma: bool = False
    encoding: str | None = None
    header: bool = True
    # The names of the columns, for files that have no header.
    columns: list[str] = field(default_factory=list)

    drop_padding: bool = True
    parse_ins_id: bool = False
    parse_content: bool = False
    parse_logkey: bool = False
    unlabelled: bool = False
    # The label's name, if `unlabelled` has cleared `label`.
    unread_label: str | None = None
    # The labels, and then the weight and the group, which it has cleared.
    unread_targets: list[str] = field(default_factory=list)
    skip_bad_lines: bool = False
    max_bad_share: float = MAX_BAD_SHARE
    threads: int | None = None
    pipe_command: str | None = field(default=None, repr=False)

    # Set by the trainer and the wrapper, not by the user.
    needs_label: bool = False
    is_scoring: bool = False
    omitted: list[str] = field(default_factory=list)
    slot_ids: list[int] = field(default_factory=list)
    # The numbers of slots that are no longer embedded, which rows may still have.
    earlier_slots: dict[str, int] = field(default_factory=dict)
    # For `--init`: slots are found in the data again, though the model has some.
    revises_slots: bool = False

    # Set by `recipe.with_recipe`.
    # Whether a key's weight is divided by 2 to its exponent, and beyond ±1 read as ±(1 + ln |v|).
    scales_weights: bool = False
    # By slot and index. All others are 0.
    weight_exponents: dict[str, dict[str, int]] = field(default_factory=dict)
    # Whether a dense slot of libsvm or libffm takes values, and a slot may stand for one index.
    reads_values: bool = False
    # Whether some embedded slot was declared as dense.
    embeds_dense_ids: bool = False

    @property
    def has_all_slots(self) -> bool:
        """Whether a new column is an error. Otherwise training would silently ignore it."""
        return self.is_inferred and not (self.categories or self.is_scoring or self.unlabelled)

    @property
    def labels(self) -> list[str]:
        return [] if self.label is None else [self.label, *self.more_labels]

    @property
    def joined_labels(self) -> str | None:
        return ",".join(self.labels) or None

    @property
    def positive_by_label(self) -> list[list[str]]:
        return positive_by_label(self.positive, self.labels)

    @property
    def targets(self) -> list[str]:
        """The slots that a loss reads, and that are therefore no features."""
        return [*self.labels, *filter(None, [self.weight])]

    def used_slots(self) -> list[UsedSlot]:
        return _core.used_slots(self)

    def key_rule(self, slot: Slot) -> KeyRule:
        """What the core's readers do with the slot. Nothing else in the package works that out."""
        if self.format == "multislot":
            return "raw"
        # Criteo's counts are bucketed without being declared so, and nothing else of it is.
        if (
            slot.name.strip().lower() in _CRITEO_COUNTS
            if self.format == "criteo"
            else slot.bucketed
        ):
            return "bucketed"
        is_plain_number = slot.dense is not None and slot.key_space is None
        is_raw = self.format in formats.OF_KEYS or not slot.hashed or is_plain_number
        return "raw" if is_raw else "hashed"

    def embedded_names(self) -> list[str]:
        keyed = (slot for slot in self.slots if slot.dtype == "uint64" and slot.dense is None)
        return [slot.name for slot in keyed if slot.used and slot.name not in self.omitted]

    def slot_numbers(self) -> dict[str, int]:
        """What rows store for each slot that is embedded, or has been."""
        numbers = self.slot_ids or count()
        return self.earlier_slots | dict(zip(self.embedded_names(), numbers, strict=False))

    def embedded_slots(self) -> list[Slot]:
        names = set(self.embedded_names())
        return [slot for slot in self.slots if slot.name in names]

    def numbered_after(self, earlier: "ReadSettings | None") -> Self:
        """A copy in which each slot keeps its number, and a new one gets a number that is free."""
        if earlier is None:
            return self
        names = self.embedded_names()
        numbers = earlier.slot_numbers()
        taken = set(numbers.values())
        free = (number for number in count() if number not in taken)
        ids = [numbers.pop(name) if name in numbers else next(free) for name in names]
        is_plain = ids == list(range(len(ids)))
        return replace(self, slot_ids=[] if is_plain else ids, earlier_slots=numbers)

    def fields(self) -> dict[str, Any]:
        fields = asdict(self) | {"slots": list(map(_slot_fields, self.slots))}
        for name in _OPTIONAL:
            if not fields[name]:
                del fields[name]
        return fields

    def stored_fields(self) -> dict[str, Any]:
        """The fields that are stored with a model."""
        return {name: value for name, value in self.fields().items() if name not in _NOT_STORED}

    def stored(self) -> dict[str, Any]:
        """A saved model's input schema."""
        embedded = [slot.name for slot in self.used_slots() if slot.is_embedded]
        return self.stored_fields() | {"embedded": embedded}

    @classmethod
    def from_stored(cls, schema: dict[str, Any]) -> Self:
        return cls.from_fields({name: schema[name] for name in schema.keys() - _NOT_STORED})

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        slots = [Slot(**_arguments.known_fields(Slot, slot)) for slot in fields["slots"]]
        return replace(cls(**_arguments.known_fields(cls, fields)), slots=slots)


def join_labels(label: str | Iterable[str]) -> str:
    """One name or several, in the form that `--label` takes."""
    if isinstance(label, str) or not isinstance(label, list | tuple):
        return _arguments.instance("label", label, str)
    names = _arguments.names("label", label)
    if not names or (names[1:] and any("," in name for name in names)):
        raise ValueError(f"label must be one name, or several that have no comma, not {names}")
    return ",".join(names)


def _slot_fields(slot: Slot) -> dict[str, Any]:
    defaults = [name for name in _OPTIONAL_IN_SLOT if getattr(slot, name) == getattr(Slot, name)]
    return {name: value for name, value in asdict(slot).items() if name not in defaults}
