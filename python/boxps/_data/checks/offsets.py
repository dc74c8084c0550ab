"""Finds the indices of libsvm and libffm whose values have an offset, as years and latitudes do."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from boxps._data.checks import evidence
from boxps._data.checks.cells import Cells
from boxps._data.checks.findings import Finding, as_pattern, shell_word
from boxps._data.schema import normalize_name
from boxps._data.settings import ReadSettings

OFFSETS = "offsets"

_LEAST_LINES = 30
_MOST_LINES = 256
_NEARLY_ALL = 0.9
# The span of the middle 90% of the values, over their median.
_LITTLE_SPREAD = 0.25
# A line that is normalized to length 1 gives this many of its indices, or more, one small value.
_NORMALIZED_REPEATS = 3


def check_offsets(cells: Cells, settings: ReadSettings) -> Iterator[Finding]:
    """Scaling leaves such values nearly constant, whereas a dense slot is centred."""
    lines = cells.weighted_lines[:: len(cells.weighted_lines) // _MOST_LINES + 1]
    if len(lines) < _LEAST_LINES or not (settings.is_inferred and settings.scales_weights):
        return
    fields = {normalize_name(slot.name) for slot in settings.embedded_slots() if slot.weight}
    settled = {normalize_name(slot.name) for slot in settings.slots}
    for name, texts in values_by_index(lines).items():
        field = "features" if settings.format == "libsvm" else name.partition(":")[0]
        is_weight = normalize_name(field) in fields and normalize_name(name) not in settled
        if not is_weight or len(texts) < _NEARLY_ALL * len(lines):
            continue
        values = evidence.as_numbers(texts)
        if len(values := values[np.isfinite(values)]) < _NEARLY_ALL * len(lines):
            continue
        low, median, high = np.quantile(values, [0.05, 0.5, 0.95], method="nearest")
        if 0 < high - low < _LITTLE_SPREAD * abs(median):
            yield Finding(
                OFFSETS,
                name,
                f"the index {name!r} has values that vary little beside their size, mostly from "
                f"{low:g} to {high:g}, so the model sees nearly a constant; pass --dense "
                + shell_word(as_pattern(name)),
            )


def values_by_index(lines: list[str]) -> dict[str, list[str]]:
    """By the name that `--dense` takes."""
    found: dict[str, list[str]] = {}
    for line in lines:
        tokens = [word.rpartition(":") for word in line.partition("#")[0].split()[1:]]
        repeats = Counter(value for _, _, value in tokens)
        for name, _, value in tokens:
            is_norm = repeats[value] >= _NORMALIZED_REPEATS and value.startswith(("0.", "."))
            if name not in ("", "qid") and not is_norm:
                found.setdefault(name, []).append(value)
    return found
