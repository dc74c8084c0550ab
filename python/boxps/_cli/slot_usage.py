"""A model's keys and bytes by slot, for `boxps inspect` and `boxps importance`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from boxps import _core
from boxps._data.settings import ReadSettings
from boxps._saving import Commit


def slot_names(commit: Commit) -> dict[int, str]:
    """By the number that rows store."""
    schema = commit.notes["schema"]
    numbers = {} if schema is None else ReadSettings.from_stored(schema).slot_numbers()
    return {number: name for name, number in numbers.items()}


def usage_by_slot(tables: Mapping[str, _core.Table], commit: Commit) -> list[dict[str, Any]]:
    """What each slot takes of each table, under the name that the commit has for it."""
    names = slot_names(commit)
    return [
        {
            "slot": names.get(slot, str(slot)),
            **({"table": name, "dim": table.embedx_dim} if len(tables) > 1 else {}),
            "keys": used.keys,
            "vectors": used.vectors,
            "bytes": _stored_bytes(used, commit.tables[name]["groups"]),
        }
        for name, table in tables.items()
        for slot, used in table.usage_by_slot().items()
    ]


def _stored_bytes(used: _core.SlotUsage, groups: Mapping[str, list[dict[str, Any]]]) -> int:
    """By the commit's own columns, since the rows in memory may have another precision."""
    rows = {"scalars": used.keys - used.vectors, "vectors": used.vectors}
    return sum(
        count * column["width"] * np.dtype(column["type"]).itemsize
        for group, count in rows.items()
        for column in groups.get(group, ())
    )
