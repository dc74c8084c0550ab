"""Finds columns whose cells do not suit their role."""

from collections import Counter
from collections.abc import Iterator

from boxps._data import formats
from boxps._data.checks import evidence, names, offsets
from boxps._data.checks.cells import Cells
from boxps._data.checks.findings import Finding, as_pattern, shell_word, shown
from boxps._data.checks.kinds import Kind, kind_of
from boxps._data.checks.records import three_labels
from boxps._data.schema import normalize_name
from boxps._data.settings import ReadSettings

# Fewer values, such as half stars or versions, are learned well enough as ids.
MANY_FRACTIONS = 40
MANY_LISTS = 16
MANY_INTEGERS = 100
_MANY_TIMESTAMPS = 100
# A quantity is reported if its size explains this much more of the label than its ids do, and
# half as much again.
LARGE_GAIN = 0.08
# The checks whose remedy is in the file, and in no option.
STRAYS, FORMATTED = "stray cells", "formatted numbers"


def category_kinds(cells: Cells, settings: ReadSettings) -> dict[str, Kind]:
    """The kind of each column whose cells are hashed as they stand."""
    if not (formats.family(settings.format) == "table" or settings.format == "slot:value"):
        return {}
    return {
        slot.name: kind_of(cells.of(slot.column or slot.name))
        for slot in settings.embedded_slots()
        if slot.hashed and not slot.bucketed and slot.separator is None
    }


def check_kinds(
    kinds: dict[str, Kind], cells: Cells, settings: ReadSettings, records: int
) -> Iterator[Finding]:
    """`records` is the size of the first pass."""
    yield from offsets.check_offsets(cells, settings)
    meant = set(map(normalize_name, settings.categories))
    for name, kind in kinds.items():
        # Whoever declares a slot, or names it as a category, has chosen its role.
        if not settings.is_inferred or normalize_name(name) in meant:
            continue
        column = f"the column {name!r}"
        example = shown(kind.example)
        if kind.name == "fraction" and kind.distinct >= MANY_FRACTIONS:
            remedy = "--dense" + ", and pass --decimal-comma" * bool(kind.separator)
            cause = f"has fractions such as {example}, and each is taken for an id of its own"
            check = STRAYS if kind.stray else f"fractions{kind.separator}"
            yield Finding(check, name, f"{column} {cause}; name it with {remedy}{_if_stray(kind)}")
        elif kind.name == "formatted number":
            if kind.distinct >= MANY_FRACTIONS and not names.is_id(name):
                yield Finding(
                    FORMATTED,
                    name,
                    f"{column} has formatted numbers such as {example}, and each is taken for an "
                    "id of its own; export it again as plain numbers, and name it with --dense",
                )
        elif kind.name == "rounded id":
            yield Finding(
                "rounded",
                name,
                f"{column} has rounded numbers such as {example}, so ids that differ have become "
                "one; export it again as text or integers, or name it with --ignore, or with "
                "--dense if it is a quantity",
            )
        elif kind.name in ("list", "python list") and kind.distinct >= MANY_LISTS:
            option = shell_word(f"{as_pattern(name)}={separator_of(kind)}")
            cause = f"has lists such as {example}, and each whole list is taken for one id"
            yield Finding(f"lists of {name}", name, f"{column} {cause}; pass --split {option}")
        elif has_timestamps(kind):
            yield Finding(
                "timestamps",
                name,
                f"{column} has timestamps such as {example}, and each is taken for an id of its "
                "own; name it with --ignore, or make an hour or a weekday of it",
            )
        elif kind.name == "integer" and _is_quantity(name, kind, cells, settings, records):
            yield Finding(
                STRAYS if kind.stray else "quantities",
                name,
                f"{column} has numbers whose size predicts the label, but each is taken for an id "
                "of its own; name it with --dense, or with --bucketed if it is a count"
                + _if_stray(kind),
            )


def has_timestamps(kind: Kind) -> bool:
    """A date alone, such as a birthday, or a time of day alone may well come back."""
    has_both = kind.name == "time" and kind.example.find(":") > len("1/1/2026")
    return has_both and kind.distinct >= _MANY_TIMESTAMPS


def _if_stray(kind: Kind) -> str:
    return (
        f"; first make cells such as {shown(kind.stray)} empty or plain numbers, or else pass "
        "--skip-bad-lines to leave their records out"
    ) * bool(kind.stray)


def separator_of(kind: Kind) -> str:
    """What `--split` takes for a column of lists."""
    return "[]" if kind.name == "python list" else kind.separator


def _is_quantity(name: str, kind: Kind, cells: Cells, settings: ReadSettings, records: int) -> bool:
    labels, values = cells.of(settings.label or ""), cells.of(name)
    if kind.distinct < MANY_INTEGERS or names.is_id(name) or len(labels) != len(values):
        return False
    seen_once = list(Counter(values).values()).count(1)
    if 2 * seen_once < len(values) and records > 20 * kind.distinct:
        return False
    gains = evidence.gains(evidence.as_numbers(values), evidence.as_classes(labels))
    return gains.by_size >= max(LARGE_GAIN, gains.as_ids / 2) + gains.noise


def has_three_labels(cells: list[str]) -> bool:
    return {-1.0, 0.0, 1.0} <= set(evidence.as_numbers(list(set(cells))).tolist())


def check_labels(cells: Cells, settings: ReadSettings) -> Iterator[Finding]:
    for label in [] if settings.positive or settings.format == "criteo" else settings.labels:
        if has_three_labels(cells.of(label)):
            yield three_labels(label)
