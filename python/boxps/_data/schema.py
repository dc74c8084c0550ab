"""Completes a dataset's settings: its format, its slots, and the role of each."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, Protocol

from boxps import _core
from boxps._data import formats
from boxps._data.fs.globs import has_wildcard
from boxps._data.settings import LIST_SEPARATOR, ROLES, ReadSettings
from boxps._slot import Slot
from boxps.errors import DataError, StateError

# More than this is a file of another format, or one line that never ends.
MAX_INFERRED_SLOTS = 100_000

_SHOWN_NAMES = 12
# Labels and floats as PaddleRec's samples name them.
_LABELS = {
    "slot:value": ("label", "click"),
    "feasign:slot": ("label", "click", "1"),
    "multislot": ("label", "click"),
}
_PLAIN_LABELS = {"0", "1", "-1", "+1", "0.0", "1.0", "-1.0", "false", "true"}
_PADDLE_DENSE = "dense_feature"
_UNSUPPORTED_ROLES = {
    "criteo": ("page_view", "weight", "dense", "bucketed", "keys", "split"),
    "multislot": ("page_view", "bucketed", "split"),
    **dict.fromkeys(formats.PAIRS, ("page_view",)),
}


@dataclass(frozen=True)
class Header:
    """The columns of a file or table."""

    origin: str
    names: list[str]
    # A column's first non-empty value. For a format of pairs, a list of the slot's length.
    sample: Callable[[str], object] = lambda name: None
    # Advice to add to the error for a missing column.
    hint: Callable[[str], str] = lambda name: ""
    has_lists: Callable[[str], bool] = lambda name: False
    # A CSV column's first cells that are not empty.
    texts: Callable[[str], list[str]] = lambda name: []
    # The same of any column of text, but none if it is cheaply seen to have no list in brackets.
    list_texts: Callable[[str], list[str]] = lambda name: []
    # Whether the names are the settings' or the columns' positions, and not the file's.
    is_given: bool = False
    # By normalized name, the slots that start as something else than a plain category.
    settled: Mapping[str, Slot] = field(default_factory=dict)
    # By normalized field and index, the power of two that brings its usual weight near to 1.
    weight_exponents: Mapping[str, dict[str, int]] = field(default_factory=dict)

    def missing_column(self, name: str, role: str = "column") -> DataError:
        hint = self.hint(name) or ("name the label with --label" if role == "label" else "")
        message = f"{self.origin}: there is no {role} {name!r} among {format_names(self.names)}"
        return DataError(f"{message}; {hint}" if hint else message, self.origin, slot=name)


class Source(Protocol):
    """What `resolve` needs to know of a dataset's files or Arrow data."""

    is_set: bool

    def format(self) -> str | None: ...
    def header(self, settings: ReadSettings) -> Header: ...
    def first_line(self, settings: ReadSettings) -> bytes: ...


def normalize_name(name: str) -> str:
    """Column names are compared without case and surrounding whitespace."""
    return name.strip().casefold()


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    names, wildcards = _names_and_wildcards(tuple(patterns))
    name = normalize_name(name)
    return name in names or any(fnmatchcase(name, one) for one in wildcards)


@lru_cache(maxsize=32)
def _names_and_wildcards(patterns: tuple[str, ...]) -> tuple[frozenset[str], list[str]]:
    """A role may list thousands of columns, and each column is looked for in it."""
    names = frozenset(map(normalize_name, patterns))
    return names, [name for name in names if not set("*?[").isdisjoint(name)]


def resolve(own: ReadSettings, source: Source, known: ReadSettings | None) -> ReadSettings:
    """Completes a dataset's own settings. `known` are those that the model was trained with."""
    settings = replace(own, format=own.format or _format(own, source, known))
    for role in _UNSUPPORTED_ROLES.get(str(settings.format), ()):
        if getattr(settings, role):
            raise ValueError(f"the {settings.format} format has no {role} columns")
    if settings.positive and settings.format == "criteo":
        raise ValueError("the criteo format's labels are 0 and 1, so it takes no --positive")
    if settings.columns and settings.format not in (*formats.TABLES, "criteo"):
        raise ValueError(f"--columns names those of a CSV, and the format is {settings.format}")
    if known is not None:
        settings = _with_remembered(settings, known)
    if (settings.rank or settings.cmatch) and not settings.page_view:
        raise ValueError("a rank or cmatch column needs a page_view column")
    if settings.slots:
        settings = _with_roles(
            settings, Header("the slots", [slot.name for slot in settings.slots])
        )
    elif known is not None and settings.revises_slots and _is_inferred_alike(settings, known):
        settings = _revise(settings, known, source.header(settings))
    elif known is not None and _is_compatible(settings, known):
        settings = _adopt(settings, known)
    elif settings.format == "criteo":
        slots = [
            Slot(slot.name, slot.dtype, slot.dense) for slot in ReadSettings("criteo").used_slots()
        ]
        header = Header("the Criteo format", [slot.name for slot in slots])
        settings = _with_roles(replace(settings, slots=slots), header)
    elif settings.format == "multislot":
        raise StateError("the dataset has no slots; call set_use_var() first, or pass --slots")
    else:
        settings = _infer(settings, source.header(settings))
    return _without_targets(settings, source) if settings.unlabelled else settings


def format_names(names: list[str]) -> str:
    more = f" and {len(names) - _SHOWN_NAMES} more" * (len(names) > _SHOWN_NAMES)
    return ", ".join(repr(name[:40]) for name in names[:_SHOWN_NAMES]) + more


def _format(own: ReadSettings, source: Source, known: ReadSettings | None) -> str:
    # In Paddle, the command's usual job is to turn any file into MultiSlot.
    format = None if own.slots and (own.pipe_command or not source.is_set) else source.format()
    if format is None and (own.columns or not own.header) and not (known and known.format):
        return "csv"
    if format is None and own.slots:
        return "multislot"
    if format is None and known is not None:
        format = known.format
    if format is None and own.delimiter:
        return "csv"
    if format is None:
        raise StateError(
            "the files' names do not tell their format; name it with --format or set_format(), as "
            f"one of {', '.join(formats.FORMATS)}; MultiSlot needs --slots or set_use_var()"
        )
    return format


def _with_remembered(own: ReadSettings, known: ReadSettings) -> ReadSettings:
    """The model's positive labels and the names of its columns, unless the dataset has its own."""
    labels = normalize_name(own.joined_labels or known.joined_labels or "")
    has_same_labels = labels == normalize_name(known.joined_labels or "")
    positive = known.positive if has_same_labels and own.format != "criteo" else []
    columns = known.columns if own.format in formats.TABLES else []
    return replace(own, positive=own.positive or positive, columns=own.columns or columns)


def _is_inferred_alike(own: ReadSettings, known: ReadSettings) -> bool:
    return known.is_inferred and formats.family(own.format) == formats.family(known.format)


def _is_compatible(own: ReadSettings, known: ReadSettings) -> bool:
    """Whether the model's slots satisfy these settings, whatever the order of the columns."""
    roles = [role for role in ROLES if role not in ("ignore", "label")]
    features = [slot.name for slot in known.slots if slot.used]
    return (
        _is_inferred_alike(own, known)
        and own.joined_labels in (None, known.joined_labels)
        and all(getattr(own, role) in (None, [], {}, getattr(known, role)) for role in roles)
        and all(
            matches_any(name, known.ignore) for name in features if matches_any(name, own.ignore)
        )
        and not (own.needs_label and known.label is None)
    )


def _adopt(own: ReadSettings, known: ReadSettings) -> ReadSettings:
    """Takes the model's slots and roles. Columns that are new since then may be ignored too."""
    names = {normalize_name(slot.name) for slot in known.slots}
    new = {normalize_name(name): name for name in own.ignore if normalize_name(name) not in names}
    unused = [Slot(name, used=False) for name in new.values() if not has_wildcard(name)]
    ignore = list(dict.fromkeys([*known.ignore, *own.ignore]))
    roles: dict[str, Any] = {role: getattr(known, role) for role in ROLES} | {"ignore": ignore}
    roles |= {"more_labels": known.more_labels, "lists": known.lists}
    return replace(own, **roles, slots=known.slots + unused, is_inferred=True)


def _revise(own: ReadSettings, known: ReadSettings, header: Header) -> ReadSettings:
    """Infers the slots again, in the model's order and spelling.

    A role that the dataset gives no column is the model's, but for those that choose the columns.
    """
    weights = {slot.weight for slot in known.slots}
    earlier = {normalize_name(slot.name): slot for slot in known.slots if slot.name not in weights}
    in_files = {normalize_name(name): name for name in header.names}
    # The first records of pairs need not have every slot.
    has_all = own.format not in formats.PAIRS
    names = [
        slot.name
        for name, slot in earlier.items()
        if name in in_files or (matches_any(name, own.ignore) if has_all else slot.used)
    ]
    names += [spelt for name, spelt in in_files.items() if name not in earlier]

    def sample(name: str) -> object:
        slot = earlier.get(normalize_name(name))
        if slot is not None and slot.dtype == "float32" and slot.dense:
            return [0.0] * slot.dense
        return header.sample(name)

    def is_present(pattern: str | None) -> bool:
        return pattern is not None and any(matches_any(name, [pattern]) for name in names)

    inherited: dict[str, Any] = {
        **{role: getattr(known, role) for role in ("page_view", "rank", "cmatch")},
        "label": known.joined_labels,
        **{r: getattr(known, r) for r in ("weight", "group") if is_present(getattr(known, r))},
        **{r: list(filter(is_present, getattr(known, r))) for r in ("dense", "bucketed", "keys")},
        "split": {name: text for name, text in known.split.items() if is_present(name)},
    }
    roles = {role: value for role, value in inherited.items() if not getattr(own, role)}
    own = replace(own, **roles)

    def list_texts(name: str) -> list[str]:
        if (slot := earlier.get(normalize_name(name))) is None:
            return header.list_texts(name)
        return ["[]"] if slot.separator == LIST_SEPARATOR else []

    settled = dict(header.settled)
    if known.reads_values and own.dense == known.dense:
        settled |= {
            name: Slot(slot.name, slot.dtype, slot.dense, weight=slot.weight)
            for name, slot in earlier.items()
        }
    given = own.columns or (header.names if header.is_given else [])
    revised = replace(header, names=names, sample=sample, list_texts=list_texts, settled=settled)
    return _infer(replace(own, columns=given), revised)


def _infer(settings: ReadSettings, header: Header) -> ReadSettings:
    if len(header.names) > MAX_INFERRED_SLOTS:
        raise DataError(
            f"{header.origin}: read as {settings.format}, it has more than {MAX_INFERRED_SLOTS:,} "
            "slots; check its --format, or declare the slots to read",
            header.origin,
        )
    # A column without a name is a dataframe's index, or follows a last delimiter.
    names = [name.strip() for name in header.names if name.strip()]
    if settings.format in formats.PAIRS:
        # The first records need not have every slot.
        named = [*settings.categories, *settings.ignore]
        seen = {normalize_name(name): name for name in [*named, *names] if not has_wildcard(name)}
        names = sorted(seen.values(), key=_natural_order)
        if settings.format == "slot:value" and _PADDLE_DENSE in names:
            settings = replace(settings, dense=settings.dense or [_PADDLE_DENSE])
    if header.is_given and not settings.columns:
        settings = _with_positions(settings, header)
    page_view = [name for name in (settings.page_view, settings.rank, settings.cmatch) if name]
    # A batch has these under the names that the user gave.
    spelling = {
        normalize_name(name): name
        for name in (*_split_labels(settings, names), settings.weight, settings.group)
        if name
    }
    slots = {
        normalize_name(name): header.settled.get(normalize_name(name))
        or Slot(spelling.get(normalize_name(name), name))
        for name in names
        if normalize_name(name) not in map(normalize_name, page_view)
    }
    settings = _with_roles(replace(settings, slots=[*slots.values()], is_inferred=True), header)
    if not any(slot.used for slot in settings.slots):
        raise DataError(f"{header.origin}: there is no column to read", header.origin)
    if settings.format not in formats.WITH_WEIGHTS:
        return replace(settings, lists=list(filter(header.has_lists, settings.embedded_names())))
    keys = [slot for slot in settings.slots if slot.used and not slot.dense]
    weighted = [replace(s, weight=f"{s.name}_weight") if s in keys else s for s in settings.slots]
    weights = [Slot(f"{slot.name}_weight", "float32") for slot in keys]
    exponents = {
        slot.name: own
        for slot in keys
        if (own := header.weight_exponents.get(normalize_name(slot.name))) and not slot.bucketed
    }
    return replace(settings, slots=weighted + weights, weight_exponents=exponents)


def _with_positions(settings: ReadSettings, header: Header) -> ReadSettings:
    """For columns that are named by position. The label is the first, unless that is in doubt."""
    settings = replace(settings, columns=header.names)
    if settings.label is not None or not settings.needs_label:
        return settings

    def could_be_label(name: str) -> bool:
        values = set(map(normalize_name, header.texts(name)))
        if not settings.positive:
            return bool(values) and values <= _PLAIN_LABELS
        return not values.isdisjoint(map(normalize_name, settings.positive))

    likely = list(filter(could_be_label, header.names))
    if likely[:1] == header.names[:1] and header.names[-1] not in likely[1:]:
        return replace(settings, label=likely[0])
    # A rating has few values, and the time after it has many.
    counts = {name: len(set(header.texts(name))) for name in header.names}
    fewest = min(reversed(header.names), key=lambda name: (counts[name] < 2, counts[name]))
    raise DataError(
        f"{header.origin}: with --no-header, name the label by its position from 0, as in --label "
        f"{likely[-1] if likely else fewest}, or name all columns with --columns",
        header.origin,
    )


def _natural_order(name: str) -> list[tuple[int, str]]:
    parts = re.split("([0-9]+)", normalize_name(name))
    return [(len(part) if number % 2 else 0, part) for number, part in enumerate(parts)]


def _split_labels(settings: ReadSettings, columns: Iterable[str]) -> list[str]:
    """A column that has a comma in its name is one label."""
    label = settings.label
    if label is None or "," not in label or normalize_name(label) in map(normalize_name, columns):
        return settings.labels
    labels = [name.strip() for name in label.split(",")]
    if len(set(map(normalize_name, labels))) < len(labels):
        raise ValueError(f"the labels {label!r} name a column twice")
    return labels


def _with_roles(settings: ReadSettings, header: Header) -> ReadSettings:
    names = {normalize_name(slot.name): slot.name for slot in settings.slots}

    def find(name: str | None, role: str) -> str | None:
        if name is not None and normalize_name(name) not in names:
            raise header.missing_column(name, role)
        return name and names[normalize_name(name)]

    labels = _split_labels(settings, names)
    # A Paddle script's model decides what its slots mean, so no label is guessed for MultiSlot.
    if not labels and (settings.needs_label or settings.format != "multislot"):
        usual = [name for name in _LABELS.get(str(settings.format), ("label",)) if name in names]
        labels = usual[:1] or ["label"] * settings.needs_label
    if settings.unlabelled:
        labels = [label for label in labels if normalize_name(label) in names]
    for label in labels:
        if normalize_name(label) not in names:
            raise header.missing_column(label, "label")
    labels = [names[normalize_name(label)] for label in labels]
    settings = replace(
        settings,
        label=labels[0] if labels else None,
        more_labels=labels[1:],
        weight=find(settings.weight, "weight column"),
        group=find(settings.group, "group column"),
    )
    for role in ("dense", "bucketed", "keys", "categories", "split"):
        for pattern in getattr(settings, role):
            is_name = normalize_name(pattern) in names
            if not (is_name or any(matches_any(name, [pattern]) for name in names)):
                raise header.missing_column(pattern, f"--{role} column")
    weights = {slot.weight for slot in settings.slots}
    slots = [s if s.name in weights else _with_role(s, settings, header) for s in settings.slots]
    if settings.weight in labels:
        raise ValueError(f"{settings.weight!r} cannot be both the label and the weight")
    for slot in slots:
        if slot.name == settings.group and (slot.dtype != "uint64" or slot.name in labels):
            raise ValueError(
                f"the group {slot.name!r} cannot also be the label, the weight or dense"
            )
    return replace(settings, slots=slots)


def _with_role(slot: Slot, settings: ReadSettings, header: Header) -> Slot:
    name = slot.name
    if name == settings.weight or (name in settings.labels and settings.is_inferred):
        return replace(slot, dtype="float32", dense=1, used=True)
    if name in settings.labels:
        return replace(slot, dense=slot.dense or 1, used=True)
    listed = [*settings.dense, *settings.bucketed, *settings.keys, *settings.split]
    is_left_out = settings.categories and not matches_any(name, [*settings.categories, *listed])
    # The indices of a dense field are named by the field.
    is_index = settings.is_inferred and slot.dtype == "float32"
    if (is_left_out and not is_index) or matches_any(name, settings.ignore) or not slot.used:
        if name != settings.group:
            return replace(slot, used=False)
        return replace(slot, dense=1, used=True, key_space=slot.key_space or name)
    if slot.separator == LIST_SEPARATOR or _are_lists(header.list_texts(name)):
        slot = replace(slot, separator=LIST_SEPARATOR)
    else:
        for pattern, separator in settings.split.items():
            slot = replace(slot, separator=separator) if matches_any(name, [pattern]) else slot
    if matches_any(name, settings.dense) and slot.weight is None:
        return replace(slot, dtype="float32", dense=slot.dense or _width(header.sample(name), slot))
    if matches_any(name, settings.bucketed):
        return replace(slot, bucketed=True)
    return replace(slot, hashed=False) if matches_any(name, settings.keys) else slot


def _are_lists(texts: list[str]) -> bool:
    """Whether all are lists as a program writes them, or its word for a missing one."""
    measures = (_core.measure_list(text) or (0, False) for text in texts)
    return all(is_certain for _, is_certain in measures) and any("[" in text for text in texts)


def _width(sample: object, slot: Slot) -> int:
    is_list = isinstance(sample, str) and slot.separator == LIST_SEPARATOR
    if is_list and (measured := _core.measure_list(str(sample))):
        return max(measured[0], 1)
    if isinstance(sample, str) and slot.separator:
        sample = [part for part in sample.split(slot.separator) if part.strip()]
    return max(len(sample), 1) if isinstance(sample, list) else 1


def _without_targets(settings: ReadSettings, source: Source) -> ReadSettings:
    """Drops the label, weight and group, which scoring does not need and the files may lack."""
    groups = [slot.name for slot in settings.slots if slot.name == settings.group and slot.dense]
    targets = [*settings.targets, *groups]
    slots = [replace(slot, used=False) if slot.name in targets else slot for slot in settings.slots]
    if settings.format == "multislot":
        prefix = settings.parse_ins_id + settings.parse_content + settings.parse_logkey
        absent = prefix + len(slots) - _count_slots(source.first_line(settings))
        if absent in (len(settings.labels) or 1, len(targets)):
            slots = [slot for slot in slots if slot.name not in targets[:absent]]
    return replace(
        settings,
        slots=slots,
        unread_label=settings.label,
        unread_targets=targets,
        label=None,
        more_labels=[],
        weight=None,
        group=None,
    )


def _count_slots(line: bytes) -> int:
    words = line.split()
    at = 0
    count = 0
    while at < len(words) and words[at].isdigit() and len(words[at]) < 10:
        at, count = at + 1 + int(words[at]), count + 1
    return count if at == len(words) else 0
