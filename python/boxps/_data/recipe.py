"""The ways of reading that a new model takes up, and that a stored one goes on without."""

from dataclasses import replace

from boxps._data import formats
from boxps._data.schema import matches_any
from boxps._data.settings import ReadSettings
from boxps._slot import Slot


def with_recipe(
    settings: ReadSettings, known: ReadSettings | None, *, is_ready_made: bool
) -> ReadSettings:
    """`known` is how the model has been reading, if it has read anything."""
    is_for_pairs = is_ready_made and settings.format in formats.WITH_WEIGHTS
    scales = is_for_pairs if known is None else known.scales_weights
    scales &= any(slot.weight for slot in settings.slots)
    # A run that starts from such a model is a new one, and learns those columns afresh.
    is_continued = known is not None and not settings.revises_slots
    reads_indices = known and is_continued and _needs_values(known) and not known.reads_values
    settings = replace(
        settings,
        scales_weights=scales,
        weight_exponents=(known or settings).weight_exponents if scales else {},
        reads_values=_needs_values(settings) and not reads_indices,
    )
    return _with_dense_ids(settings, known) if is_ready_made else settings


def _needs_values(settings: ReadSettings) -> bool:
    """Whether a slot is dense, or is named after one index."""
    weights = {slot.weight for slot in settings.slots}
    others = [it for it in settings.slots if it.name not in (*weights, *settings.labels, "label")]
    if settings.format == "libsvm":
        return any(slot.dense or (slot.column or slot.name) != "features" for slot in others)
    return settings.format == "libffm" and any(
        slot.dtype == "float32" or ":" in (slot.column or slot.name) for slot in others
    )


def _with_dense_ids(settings: ReadSettings, known: ReadSettings | None) -> ReadSettings:
    """Embeds MultiSlot's dense integers, which is how Paddle declares an id that has one value.

    Beside other ids they may as well be labels or counts, so `--keys` must name them.
    """
    if settings.format != "multislot":
        return settings
    has_ids = bool(settings.embedded_names())
    earlier = {} if known is None else {slot.name: slot for slot in known.slots if slot.used}

    def is_id(slot: Slot) -> bool:
        if (
            not (slot.used and slot.dense and slot.dtype == "uint64")
            or slot.name in settings.targets
        ):
            return False
        is_named = matches_any(slot.name, settings.keys)
        if known and slot.name in earlier and not (is_named and settings.revises_slots):
            return known.embeds_dense_ids and earlier[slot.name].dense is None
        return is_named or not (has_ids or slot.name == settings.group)

    ids = set(filter(is_id, settings.slots))
    slots = [replace(slot, dense=None) if slot in ids else slot for slot in settings.slots]
    return replace(settings, slots=slots, embeds_dense_ids=settings.embeds_dense_ids or bool(ids))
