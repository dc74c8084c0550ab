"""Writes an engine's tables to a folder, and loads them. Every save in the package ends here."""

import datetime
from collections.abc import Mapping
from typing import Any, NamedTuple

from boxps import _arguments, _container, _core, _saving
from boxps._data.settings import LIST_SEPARATOR, ReadSettings
from boxps._engine.engine import Engine
from boxps._engine.stored_tables import stored_config
from boxps._saving import Commit, Extras, Saved


class Destination(NamedTuple):
    """A folder that is open for writing, and what goes there beside the rows."""

    folder: _core.Folder
    extras: Extras


class Export(NamedTuple):
    """A base or a delta that is to be copied. The last two are as `save_base` has them."""

    folder: _core.Folder
    is_base: bool
    dtype: str
    days: int | None = None


def extras_for(
    engine: Engine,
    tensors: Mapping[str, Any] | None,
    metadata: Mapping[str, Any] | None,
    trainer: dict[str, Any] | None = None,
    *,
    schema: ReadSettings | None = None,
) -> Extras:
    """Checks and encodes all that a save holds besides rows, before anything is written."""
    engine.native.check_usable()
    schema = schema or engine.schema.current
    return Extras(
        _saving.to_json("the config", stored_config(engine.settings)),
        _saving.to_json("slots", schema and schema.stored()),
        _saving.to_json("the trainer's state", trainer),
        _saving.encode_metadata(metadata),
        _saving.encode_tensors(tensors),
        _features_of(schema),
    )


def _features_of(schema: ReadSettings | None) -> tuple[str, ...]:
    """Those without which a reader would take the stored slots for others."""
    if schema is None:
        return ()
    slots = [slot for slot in schema.slots if slot.used]
    is_used = {
        "keep_last": any(slot.keep_last is not None for slot in slots),
        "uncounted_slots": any(not slot.counted for slot in slots),
        "labels": bool(schema.more_labels),
        "positive_labels": bool(schema.positive),
        "list_cells": any(slot.separator == LIST_SEPARATOR for slot in slots),
        "scaled_weights": schema.scales_weights,
        "index_values": schema.reads_values,
        "dense_ids": schema.embeds_dense_ids,
    }
    return tuple(name for name in is_used if is_used[name])


def copy(
    engine: Engine,
    export: Export | None,
    checkpoint: _core.Folder | None,
    spare: _core.SparePieces | None = None,
) -> _core.CopiedSave | None:
    """The rows of an export, a checkpoint or both, for any thread to write. Close it afterwards.

    Returns `None` for a save that must be written from the tables, by the functions below.
    """
    keep = engine.config.keep_checkpoints
    spare = spare or _core.SparePieces()
    return _core.copy_save(engine.table.native, export, checkpoint, keep, max_copy_bytes(), spare)


def max_copy_bytes() -> int:
    """A quarter of the memory that is free, which leaves the rest to the next pass."""
    return _container.free_memory() // 4


def save(engine: Engine, to: Destination) -> _core.Written:
    return _core.save(engine.table.native, to, engine.config.keep_checkpoints)


def save_base(
    engine: Engine,
    base: Destination,
    checkpoint: Destination,
    date: datetime.date | None,
    dtype: str,
) -> _core.WrittenBase:
    """A base for serving, and then a checkpoint of the same moment."""
    keep = engine.config.keep_checkpoints
    return _core.save_base(
        engine.table.native, base, checkpoint, _arguments.days(date), dtype, keep
    )


def save_delta(engine: Engine, to: Destination, dtype: str = "float32") -> _core.Written:
    """`dtype` counts only for a delta that no base has come before."""
    return _core.save_delta(engine.table.native, to, dtype)


def load(engine: Engine, commit: Commit) -> Saved:
    engine.saving.wait()
    saved = commit.saved()
    stored = commit.notes["schema"]
    schema = None if stored is None else ReadSettings.from_stored(stored)
    _core.load(engine.table.native, commit.native)
    engine.schema.adopt(schema)
    return saved
