"""A model's keys and bytes by slot, for `boxps inspect` and `boxps importance`."""

from collections.abc import Mapping
from typing import Any

from boxps import _core
from boxps._data.settings import ReadSettings
from boxps._saving import Commit


def usage_by_slot(tables: Mapping[str, _core.Table], commit: Commit) -> list[dict[str, Any]]:
    """What each slot takes of each table, under the name that the commit has for it."""
    schema = commit.notes["schema"]
    numbers = {} if schema is None else ReadSettings.from_stored(schema).slot_numbers()
    names = {number: name for name, number in numbers.items()}
    return [
        {
            "slot": names.get(slot, str(slot)),
            **({"table": name, "dim": table.embedx_dim} if len(tables) > 1 else {}),
            "keys": used.keys,
            "vectors": used.vectors,
            "bytes": used.bytes,
        }
        for name, table in tables.items()
        for slot, used in table.usage_by_slot().items()
    ]
