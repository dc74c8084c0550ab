"""`ModuleTable`, and the wrappers that hold such tables."""

import secrets
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from boxps._engine.engine import engine_of
from boxps._slot import DEFAULT_TABLE
from boxps._table_spec import WRAPPER_SETTINGS, TableSpec
from boxps._wrapper import registry
from boxps.config import Config
from boxps.errors import StateError
from boxps.torch._rows import state
from boxps.torch._rows.lookups import Rows
from boxps.torch._rows.pending import Pending
from boxps.torch._rows.writes import WriteWatch
from boxps.wrapper import BoxWrapper

# By number, which is all that a torch operator can be given.
_tables: weakref.WeakValueDictionary[int, "ModuleTable"] = weakref.WeakValueDictionary()


class ModuleTable:
    """The rows of a module, or of several tied ones.

    It gets a wrapper when first used, since only then is it known whether there are several ranks,
    and which other tables the model has.
    """

    def __init__(self, width: int, config: Config, anchor: nn.Parameter) -> None:
        self.number = secrets.randbits(62)
        self.width = width
        self.pending = Pending(anchor)
        self.writes = WriteWatch(anchor)
        self.box: BoxWrapper | None = None
        self.first_config = config
        self._rows: Rows | None = None
        _tables[self.number] = self

    @property
    def config(self) -> Config:
        if self._rows is None:
            return self.first_config
        return self._rows.engine.settings[self._rows.name].config

    @property
    def rows(self) -> Rows:
        if self._rows is None:
            move_to_new_wrapper({DEFAULT_TABLE: self})
        assert self._rows is not None
        if not self._rows.engine.native.is_usable:
            raise StateError("the wrapper of this boxps.nn module was finalized, or forked")
        return self._rows

    def settle_in(self, box: BoxWrapper, rows: Rows) -> None:
        self.box = box
        self._rows = rows

    def shard_if_due(self) -> None:
        """For a model that was used before its process group had started."""
        if self.box is not None and self.box.ranks == 1 and _has_several_ranks():
            move_to_new_wrapper({table.rows.name: table for table in _tables_in(self.box)})

    def __getstate__(self) -> dict[str, Any]:
        tensors = None if self._rows is None else state.tensors_of(self.rows)
        made_of = {"width": self.width, "config": self.config, "anchor": self.pending.anchor}
        return {**made_of, "tensors": tensors}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        ModuleTable.__init__(self, saved["width"], saved["config"], saved["anchor"])
        self.writes.reset(is_copy=True)
        if saved["tensors"] is not None:
            state.restore(self.rows, saved["tensors"])


def table_numbered(number: int) -> ModuleTable:
    if (table := _tables.get(number)) is None:
        raise StateError("this graph looks ids up in a boxps.nn module that this process lacks")
    return table


def common_wrapper(tables: Mapping[str, ModuleTable]) -> BoxWrapper:
    """The one wrapper that has all these tables. If none does, they move to one, by these names."""
    first, *others = tables.values()
    if first.box is None or any(table.box is not first.box for table in others):
        move_to_new_wrapper(tables)
    first.shard_if_due()
    assert first.box is not None
    return first.box


def move_to_new_wrapper(tables: Mapping[str, ModuleTable]) -> None:
    former = {table.box for table in tables.values() if table.box is not None}
    if not all(table in tables.values() for box in former for table in _tables_in(box)):
        raise StateError(
            "some of this model's boxps.nn modules share a wrapper with modules outside it; give "
            "the whole model to convert(), SparseOptimizer() or wrapper_of() first"
        )
    shared = _shared_settings(tables)
    specs = {
        name: TableSpec(table.width, config=replace(table.config, **shared))
        for name, table in tables.items()
    }
    default = specs.pop(DEFAULT_TABLE, TableSpec(0, config=Config(**shared)))
    box = BoxWrapper(
        default.embedx_dim,
        config=default.config,
        tables=specs,
        threads=torch.get_num_threads(),
        sharded=_has_several_ranks(),
    )
    # No dataset that is made without a wrapper can mean this one.
    registry.discard(box)
    places = {table: Rows(engine_of(box), name) for name, table in tables.items()}
    for table, rows in places.items():
        if table.box is not None:
            tensors = state.tensors_of(table.rows)
            if table.box.ranks == 1:
                ranks = rows.engine.ranks
                tensors = {name: state.from_first_rank(ranks, it) for name, it in tensors.items()}
            state.restore(rows, tensors)
    for table, rows in places.items():
        table.settle_in(box, rows)
    # Whoever still has one of these must not go on saving rows that no longer train.
    for old in former:
        old.finalize()


def _tables_in(box: BoxWrapper) -> list[ModuleTable]:
    return [table for table in _tables.values() if table.box is box]


def _shared_settings(tables: Mapping[str, ModuleTable]) -> dict[str, Any]:
    shared: dict[str, Any] = {}
    for name, table in tables.items():
        for setting in WRAPPER_SETTINGS:
            value = getattr(table.config, setting)
            if value != getattr(Config, setting) and shared.setdefault(setting, value) != value:
                raise ValueError(
                    f"a model's tables share one {setting}, but {name!r} has {value!r} and "
                    f"another has {shared[setting]!r}"
                )
    return shared


def _has_several_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
