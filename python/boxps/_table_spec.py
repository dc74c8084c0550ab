"""The description of one of a wrapper's tables."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import NamedTuple

from boxps import _arguments
from boxps._slot import DEFAULT_TABLE
from boxps.config import Config

MAX_WIDTH = 1024
# Only the wrapper's config decides these.
WRAPPER_SETTINGS = ("keep_checkpoints", "memory_limit", "ssd_path")


@dataclass(frozen=True)
class TableSpec:
    """A table for `BoxWrapper(tables=...)`. A `Slot` names it as its `table`.

    Attributes:
        embedx_dim: D, the width of a key's main vector, from 0 to 1024.
        expand_embed_dim: E, the width of a second one, from 0 to 1024.
        config: How it learns and forgets; as the wrapper's default table, if `None`. The memory
            limit and `keep_checkpoints` are always the wrapper's.
    """

    embedx_dim: int
    expand_embed_dim: int = 0
    _: KW_ONLY
    config: Config | None = None

    def __post_init__(self) -> None:
        for name in ("embedx_dim", "expand_embed_dim"):
            width = _arguments.integer(name, getattr(self, name), 0, MAX_WIDTH)
            object.__setattr__(self, name, width)
        if self.config is not None:
            _arguments.instance("config", self.config, Config)


class TableSettings(NamedTuple):
    """A `TableSpec` whose config is known. The core reads it by field name."""

    embedx_dim: int
    expand_embed_dim: int
    config: Config

    @property
    def width(self) -> int:
        """D + E."""
        return self.embedx_dim + self.expand_embed_dim


def resolve(default: TableSettings, others: Mapping[str, TableSpec]) -> dict[str, TableSettings]:
    """All of a wrapper's tables: the default, and then the others by name.

    That order is the same on every rank, and after a load, however the dict was written.
    """
    tables = {DEFAULT_TABLE: default}
    for name in sorted(_arguments.names("the names of tables", others)):
        spec = _arguments.instance(f"tables[{name!r}]", others[name], TableSpec)
        if name == DEFAULT_TABLE:
            raise ValueError(
                f"the table {name!r} has the wrapper's own widths and config; give it those, and "
                "leave it out of tables"
            )
        if not name.strip():
            raise ValueError("a table needs a name")
        config = _config_beside(default.config, name, spec.config or default.config)
        tables[name] = TableSettings(spec.embedx_dim, spec.expand_embed_dim, config)
    return tables


def _config_beside(wrapper: Config, name: str, own: Config) -> Config:
    shared = {setting: getattr(wrapper, setting) for setting in WRAPPER_SETTINGS}
    for setting, value in shared.items():
        if getattr(own, setting) not in (value, getattr(Config, setting)):
            raise ValueError(
                f"table {name!r} has its own {setting}, but all tables share the wrapper's; set it "
                "in BoxWrapper(config=...)"
            )
    skips = own.skip_bad_gradients or wrapper.skip_bad_gradients
    return replace(own, skip_bad_gradients=skips, **shared)
