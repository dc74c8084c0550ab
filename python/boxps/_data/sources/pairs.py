"""Finds the slots in the first lines of a format of pairs."""

import math

from boxps import _core
from boxps._data import formats
from boxps._data.schema import MAX_INFERRED_SLOTS, Header, matches_any, normalize_name
from boxps._data.settings import ReadSettings
from boxps._slot import Slot
from boxps.errors import DataError

# Each takes room in every record, whether or not the record has it.
_MAX_DENSE_INDICES = 4096

_SCALE_SAMPLE_BYTES = 2 << 20
_LEAST_OCCURRENCES = 5
# Every manifest lists them.
_MAX_SCALED_INDICES = 4096
# An index whose median is within these is taken to be scaled already, as by tf-idf.
_USUAL_SIZES = (2**-7, 1.0)


def pairs_header(origin: str, head: bytes, settings: ReadSettings) -> Header | None:
    """`None` if there is nothing but blank lines."""
    if not head.strip():
        return None
    if not (counts := _core.slots_in(str(settings.format), head, MAX_INFERRED_SLOTS)):
        others = (one for one in formats.WITH_WEIGHTS if len(_core.slots_in(one, head, 1)) > 1)
        hint = next((f"; if it is {one}, pass --format {one}" for one in others), "")
        message = f"{origin}: none of its first lines is in the {settings.format} format{hint}"
        raise DataError(message, origin)
    widths = {normalize_name(name): count for name, count in counts.items()}
    has_indices = settings.format in formats.WITH_WEIGHTS and (settings.dense or settings.ignore)
    settled = _slots_of_indices(origin, head, settings, list(widths)) if has_indices else []
    return Header(
        origin,
        list(dict.fromkeys([*counts, *(slot.name for slot in settled)])),
        lambda name: [0] * widths.get(normalize_name(name), 1),
        hint=lambda name: "its first records have no such index" if has_indices else "",
        settled={normalize_name(slot.name): slot for slot in settled},
        weight_exponents=_weight_exponents(head, str(settings.format)),
    )


def _weight_exponents(head: bytes, format: str) -> dict[str, dict[str, int]]:
    """By the median, which no outlier moves."""
    if format not in formats.WITH_WEIGHTS:
        return {}
    lines = head[: head.find(b"\n", _SCALE_SAMPLE_BYTES) + 1] or head
    least, most = _USUAL_SIZES
    medians = _core.median_sizes(format, lines, _LEAST_OCCURRENCES)
    unusual = [(field, index, size) for field, index, size in medians if not least <= size <= most]
    exponents: dict[str, dict[str, int]] = {}
    for field, index, size in unusual[:_MAX_SCALED_INDICES]:
        exponents.setdefault(normalize_name(field), {})[index] = math.ceil(math.log2(size))
    return exponents


def _slots_of_indices(
    origin: str, head: bytes, settings: ReadSettings, fields: list[str]
) -> list[Slot]:
    """A slot for each index that is dense or ignored by itself.

    All indices of a dense field are, unless a value's place in its line tells them apart. The field
    then stays a slot of keys, for the indices that come later.
    """
    is_libsvm = settings.format == "libsvm"
    fields = [name for name in fields if name != "label"]
    if not is_libsvm and not any(":" in one for one in (*settings.dense, *settings.ignore)):
        fields = [name for name in fields if matches_any(name, settings.dense)]
    slots = []
    found = _core.indices_in(str(settings.format), head, fields)
    for field, (indices, is_ragged) in zip(fields, found, strict=True):
        if matches_any(field, settings.ignore):
            continue
        is_divided = matches_any(field, settings.dense) and (is_ragged or is_libsvm)
        if is_divided:
            slots.append(Slot(field, weight=f"{field}_weight"))
        dense, ignore = (
            [pattern for pattern in patterns if is_libsvm or ":" in pattern]
            for patterns in (settings.dense, settings.ignore)
        )
        for name in sorted(indices if is_libsvm else (f"{field}:{index}" for index in indices)):
            if matches_any(name, ignore):
                slots.append(Slot(name, used=False))
            elif is_divided or matches_any(name, dense):
                slots.append(Slot(name, "float32", dense=1))
    if (count := sum(slot.dense or 0 for slot in slots)) > _MAX_DENSE_INDICES:
        raise DataError(
            f"{origin}: --dense stands for {count:,} indices, over the limit of "
            f"{_MAX_DENSE_INDICES:,}; name only those that are quantities, as in --dense "
            f"{next(slot.name for slot in slots if slot.dense)}",
            origin,
        )
    return slots
