"""A table's keys and bytes by slot, for `boxps inspect` and `boxps importance`."""

from typing import Any

from boxps import _core
from boxps._saving import Commit


def usage_by_slot(table: _core.Table, commit: Commit) -> list[dict[str, Any]]:
    """What each slot takes of the table, under the name that the commit has for it."""
    schema = commit.notes["schema"] or {"embedded": [], "slot_ids": []}
    ids = schema["slot_ids"] or range(len(schema["embedded"]))
    names = dict(zip(ids, schema["embedded"], strict=True))
    return [
        {
            "slot": names.get(slot, str(slot)),
            "keys": used.keys,
            "vectors": used.vectors,
            "bytes": used.bytes,
        }
        for slot, used in table.usage_by_slot().items()
    ]
