"""What a dataset's slots and roles show by themselves."""

from collections.abc import Callable, Iterator, Mapping

from boxps._data import formats
from boxps._data.checks.findings import Finding
from boxps._data.checks.kinds import Kind
from boxps._data.schema import matches_any, normalize_name
from boxps._data.settings import ReadSettings
from boxps._slot import Slot

# The dense floats of a ready-made model that may have a curve.
MOST_CURVES = 1024

_SHOWN_NAMES = 12
# Paddle's logs have these beside the features.
_COUNTERS = ("show", "click", "clk", "label")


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


def unused_csv_options(settings: ReadSettings) -> list[str]:
    """Warnings for an input of which no part is text."""
    if settings.format != "parquet" or settings.is_scoring or settings.pipe_command:
        return []
    # Names that the file has too may be a model's, remembered from a CSV.
    known = {"", *(normalize_name(slot.column or slot.name) for slot in settings.slots)}
    has_other_names = not known.issuperset(map(normalize_name, settings.columns))
    options = ["--columns"] * has_other_names + ["--no-header"] * (not settings.header)
    return [
        f"{option} is for a CSV, and has no effect on Parquet, whose columns keep their own names"
        for option in options
    ]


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


def check_features(settings: ReadSettings) -> Iterator[Finding]:
    """For a ready-made model, which reads the embedded slots and the dense floats."""
    others = {*settings.targets, settings.group, *(slot.weight for slot in settings.slots)}
    slots = [slot for slot in settings.slots if slot.used and slot.name not in others]
    has_features = settings.embedded_names() or any(s.dtype == "float32" and s.dense for s in slots)
    unread = dense_id_slots(settings)
    for name in unread:
        option = ", or name it with --keys" * (settings.format == "multislot")
        yield Finding(
            "dense ids",
            name,
            f"the slot {name!r} has integers and is declared dense, so it yields no keys and the "
            f"model does not read it; if it has ids, declare it with is_dense: false{option}, and "
            "otherwise name it with --dense or --ignore",
        )
    for slot in slots:
        if slot.dtype == "float32" and slot.dense is None:
            yield Finding(
                "ragged floats",
                slot.name,
                f"the slot {slot.name!r} has floats and is not declared dense, so the model does "
                "not read it; declare it dense with its shape, or if it has one value name it "
                "with --dense, and otherwise with --ignore",
            )
    scalars = [slot.name for slot in slots if slot.dtype == "float32" and slot.dense == 1]
    if len(scalars) > MOST_CURVES:
        yield Finding(
            "too many curves",
            "",
            f"only the first {MOST_CURVES:,} of {len(scalars):,} dense columns get a curve, so "
            f"those from {scalars[MOST_CURVES]!r} on are only standardized; leave out some with "
            "--ignore, or take the logarithm of the skewed ones among those",
        )
    if not (has_features or slots):
        yield Finding(
            "no features",
            "",
            "there is no column besides the label, so the model can learn only the click rate; "
            "check --ignore, --categories and --delimiter",
        )


def dense_id_slots(settings: ReadSettings) -> list[str]:
    """Paddle marks every variable with one value as dense, though it may have ids."""
    others = {*settings.targets, settings.group}
    return [
        slot.name
        for slot in settings.slots
        if slot.used and slot.dtype == "uint64" and slot.dense and slot.name not in others
        if normalize_name(slot.name) not in _COUNTERS
    ]


def describe_roles(settings: ReadSettings, kinds: Mapping[str, Kind]) -> str:
    """The columns that a model learns from, in one line. Only those of text may be left out."""
    targets = settings.targets
    features = [slot for slot in settings.slots if slot.used and slot.name not in targets]
    roles = {
        "categories": [slot.name for slot in features if slot.dtype == "uint64" and not slot.dense],
        "dense": [slot.name for slot in features if slot.dtype == "float32"],
    }
    text_columns = {name for name, kind in kinds.items() if kind.is_text}

    def listed(names: list[str]) -> str:
        shown = [n for at, n in enumerate(names) if at < _SHOWN_NAMES or n not in text_columns]
        more = f" and {len(names) - len(shown)} more of text" * (len(shown) < len(names))
        return ", ".join(repr(name[:40]) for name in shown) + more

    return "; ".join(f"{role}: {listed(names) or 'none'}" for role, names in roles.items())
