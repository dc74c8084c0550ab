"""Reads the records of a server's requests as a saved model's training data were read."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

from boxps import _core
from boxps._data import formats
from boxps._data.schema import Header, normalize_name
from boxps._data.settings import KeyRule, ReadSettings
from boxps._data.sources.projection import ProjectedColumn, project_columns
from boxps._slot import Slot

_ARROW = "the Arrow data"


class RecordReader:
    """Reads the named slots and their weights, and no other column.

    Attributes:
        slots: Those that it reads, by name.
        embedded: For each table, the names of its slots.
        columns: By normalized name, the columns that it reads, and whether their cells are split.
    """

    def __init__(self, schema: ReadSettings, names: list[str]) -> None:
        has_padding = schema.format in formats.OF_KEYS and schema.drop_padding
        # In these formats a slot has any number of values, and no cell is empty.
        is_listed = schema.format in (*formats.PAIRS, "multislot")
        lists = schema.embedded_names() if is_listed else schema.lists
        schema = as_table(schema)
        wanted = set(names)
        if unknown := wanted - {slot.name for slot in schema.slots if slot.used}:
            raise ValueError(f"it reads the slot {min(unknown)!r}, which its records lack")
        wanted |= {slot.weight for slot in schema.slots if slot.name in wanted and slot.weight}
        slots = [replace(slot, used=slot.name in wanted) for slot in schema.slots]
        self._settings = ReadSettings(
            schema.format,
            slots,
            omitted=schema.omitted,
            scales_weights=schema.scales_weights,
            weight_exponents=schema.weight_exponents,
        )
        self._native = _core.RequestParser(self._settings, lists, has_padding)
        self._project = lru_cache(1)(_Projector(self._settings))
        self.slots = {slot.name: slot for slot in slots if slot.used}
        self.embedded: dict[str, list[str]] = {}
        for slot in self._settings.embedded_slots():
            self.embedded.setdefault(slot.table, []).append(slot.name)
        self.columns: dict[str, bool] = {}
        for slot in self.slots.values():
            name = normalize_name(slot.column or slot.name)
            self.columns[name] = self.columns.get(name, False) or bool(slot.separator)

    def key_rule(self, slot: Slot) -> KeyRule:
        return self._settings.key_rule(slot)

    def from_json(self, body: bytes, max_records: int) -> _core.Request:
        return self._native.parse_json(body, max_records)

    def from_arrow(self, table: Any) -> _core.Request:
        from boxps._data.sources import arrays

        names = table.column_names
        projection = self._project(tuple(names))
        batches = [arrays.to_batch(one, names, projection, _ARROW) for one in table.to_batches()]
        return self._native.parse_batches(batches, _ARROW)


class _Projector:
    """Not a method, whose cache would keep each version's reader until a garbage collection."""

    def __init__(self, settings: ReadSettings) -> None:
        self._settings = settings

    def __call__(self, names: tuple[str, ...]) -> list[ProjectedColumn]:
        return project_columns(self._settings, Header(_ARROW, list(names)))


def as_table(schema: ReadSettings) -> ReadSettings:
    """Whatever format the model was trained on, records come with a column for each slot."""
    if schema.format in (*formats.TABLES, "criteo"):
        return schema
    raw = {slot.name for slot in schema.slots if schema.key_rule(slot) == "raw"}
    slots = [replace(s, hashed=False, bucketed=False) if s.name in raw else s for s in schema.slots]
    return replace(
        schema,
        format="parquet",
        slots=slots,
        parse_ins_id=False,
        parse_content=False,
        parse_logkey=False,
    )
