"""What a dataset's slots and roles show by themselves."""

from collections.abc import Callable

from boxps._data import formats
from boxps._data.schema import format_names, matches_any, normalize_name
from boxps._data.settings import ReadSettings
from boxps._slot import Slot


def load_warnings(settings: ReadSettings, nearly_unique: Callable[[], list[str]]) -> list[str]:
    """Warnings about what a load has accepted, though it is probably a mistake."""
    found = [
        f"there is no column {pattern!r} to ignore"
        for pattern in settings.ignore
        if not any(matches_any(slot.name, [pattern]) for slot in settings.slots)
        and settings.format != "criteo"
    ]
    if settings.is_inferred and settings.format in formats.TABLES and not settings.is_scoring:
        found += [
            f"the column {name!r} is nearly unique in each record, as a row id is, and so of "
            "little use; name it with --ignore, or with --dense if it is a quantity"
            for name in nearly_unique()
        ]
    return found + _split_key_spaces(settings)


def _split_key_spaces(settings: ReadSettings) -> list[str]:
    found = []
    first: dict[str, Slot] = {}
    for slot in sorted(settings.embedded_slots(), key=lambda slot: slot.key_space is not None):
        owner = first.setdefault(normalize_name(slot.key_space or slot.name), slot)
        if slot.key_space is not None and owner.table != slot.table:
            found.append(
                f"slot {slot.name!r} has the key space of {owner.name!r}, but shares no rows with "
                f"it: it is in the table {slot.table!r}, and that one in {owner.table!r}"
            )
    return found


def describe_roles(settings: ReadSettings) -> str:
    """The columns that a model learns from, in one line."""
    targets = settings.targets
    features = [slot for slot in settings.slots if slot.used and slot.name not in targets]
    roles = {
        "categories": [slot.name for slot in features if slot.dtype == "uint64" and not slot.dense],
        "dense": [slot.name for slot in features if slot.dtype == "float32"],
    }
    return "; ".join(f"{role}: {format_names(names) or 'none'}" for role, names in roles.items())
