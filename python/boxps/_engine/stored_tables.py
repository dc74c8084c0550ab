"""The settings of a model's tables, to and from a commit's notes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from boxps._saving import Commit
from boxps._slot import DEFAULT_TABLE
from boxps._stored_config import from_stored, to_stored
from boxps._table_spec import TableSettings, TableSpec
from boxps.config import Config, _keywords
from boxps.errors import CheckpointError


class StoredTables(NamedTuple):
    """Keywords of `BoxWrapper`, as in `BoxWrapper(**stored._asdict())`."""

    embedx_dim: int
    expand_embed_dim: int
    config: Config
    tables: dict[str, TableSpec]


def stored_config(settings: Mapping[str, TableSettings]) -> dict[str, Any]:
    """A commit's `notes.config`: the default table's, with any others' under `tables`."""
    configs = {name: to_stored(table.config) for name, table in settings.items()}
    default: dict[str, Any] = configs.pop(DEFAULT_TABLE)
    return default | {"tables": configs} if configs else default


def stored_tables(
    commit: Commit,
    *,
    for_default: Mapping[str, Any] | None = None,
    for_all: Mapping[str, Any] | None = None,
) -> StoredTables:
    """What a wrapper needs to load the commit.

    Args:
        for_default: Keywords of `Config` that replace the default table's, such as a memory limit.
        for_all: Those that replace every table's.
    """
    notes = commit.notes["config"]
    specs = {}
    for name, entry in commit.tables.items():
        if name == DEFAULT_TABLE:
            continue
        if name not in notes.get("tables", {}):
            raise CheckpointError(f"{commit.path}: it has no config for its table {name!r}")
        settings = from_stored(notes["tables"][name]) | dict(for_all or {})
        # It is the wrapper's, which `for_default` may change.
        settings.pop("keep_checkpoints", None)
        config = Config(**_keywords(settings))
        specs[name] = TableSpec(entry["embedx_dim"], entry["expand_embed_dim"], config=config)
    settings = from_stored(notes) | dict(for_all or {}) | dict(for_default or {})
    entry = commit.table
    return StoredTables(
        entry["embedx_dim"], entry["expand_embed_dim"], Config(**_keywords(settings)), specs
    )
