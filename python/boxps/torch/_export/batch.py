"""What a network gets in place of a `Batch`, so that each of its reads becomes a graph's input."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from boxps._batch import Batch, Ragged
from boxps._data.settings import ReadSettings, UsedSlot
from boxps._distributed.solo import is_exporting
from boxps._engine.engine import Engine
from boxps._graph.stored import GraphInput
from boxps._slot import DEFAULT_TABLE
from boxps._table_spec import TableSettings


def is_in_export() -> bool:
    """If so, layers use forms that read no value on the host and change no view in place."""
    # `torch.compile` would end its graph at the variable.
    return not torch.compiler.is_dynamo_compiling() and is_exporting.get()


class UnsupportedError(ValueError):
    """The network does something that no graph can do, whichever exporter were to trace it."""


@dataclass(frozen=True)
class Layout:
    """The slots that a network was built for."""

    slots: Mapping[str, UsedSlot]
    engine: Engine
    labels: tuple[str, ...]
    # The labels and the records' weight, which are not known when it scores.
    targets: frozenset[str]
    # The slots whose keys have weights.
    weighted: frozenset[str]

    @classmethod
    def of(cls, settings: ReadSettings, engine: Engine, labels: Sequence[str]) -> Self:
        return cls(
            slots={slot.name: slot for slot in settings.used_slots()},
            engine=engine,
            labels=tuple(labels),
            targets=frozenset([*labels, *settings.targets]),
            weighted=frozenset(slot.name for slot in settings.slots if slot.weight),
        )

    def default_slots(self) -> list[str]:
        embedded = (slot for slot in self.slots.values() if slot.is_embedded)
        return [slot.name for slot in embedded if slot.table == DEFAULT_TABLE]

    def table_of(self, names: Sequence[str]) -> TableSettings:
        for name in names:
            if name not in self.slots or not self.slots[name].is_embedded:
                raise UnsupportedError(f"it pulls {name!r}, which is not an embedded slot")
        tables = {self.slots[name].table for name in names} or {DEFAULT_TABLE}
        if len(tables) > 1:
            raise UnsupportedError(f"one pull has slots of the tables {sorted(tables)}")
        return self.engine.settings[tables.pop()]

    def is_integer(self, read: GraphInput) -> bool:
        return read.kind == "dense" and self.slots[read.slots[0]].dtype == "uint64"

    def columns(self, read: GraphInput) -> int:
        """The last dimension of an input of rows, or of dense values."""
        if read.kind == "dense":
            return sum(self.slots[name].dense or 0 for name in read.slots)
        return 2 * read.counts + 1 + self.table_of(read.slots).width


class GraphBatch(Batch):
    """Records without labels. `supply` gives the value of an input, which has no name yet."""

    def __init__(
        self, layout: Layout, supply: Callable[[GraphInput], Tensor], records: Callable[[], int]
    ) -> None:
        self.layout = layout
        self.records = records
        self._supply = supply

    def read(self, kind: Any, slots: Sequence[str], **how: Any) -> Tensor:
        """A tensor that the network may change in place, as it may a pull."""
        read = GraphInput("", kind, tuple(slots), **how)
        if kind != "dense":
            self.layout.table_of(slots)
        if not slots:
            return torch.zeros(self.records(), 0, self.layout.columns(read), dtype=torch.float32)
        return self._supply(read).clone()

    def __len__(self) -> int:
        return int(self.records())

    def __getitem__(self, name: str) -> Any:
        slot = self._slot(name)
        if not slot.is_embedded:
            instead = "; batch.tensor() can be exported" if slot.dense else ""
            raise UnsupportedError(f"it reads batch[{name!r}] on the host{instead}")
        return _Keys(self, name)

    def tensor(self, name: str) -> Tensor:
        if not self._slot(name).dense:
            raise TypeError(f"slot {name!r} is not dense, so it is not one tensor")
        return self.read("dense", [name])

    def to(self, device: torch.device | str) -> Self:
        return self

    def __contains__(self, name: object) -> bool:
        return name in self.layout.slots and name not in self.layout.targets

    def keys(self) -> list[str]:
        return list(filter(self.__contains__, self.layout.slots))

    def __copy__(self) -> Self:
        return self

    @property
    def _state(self) -> NoReturn:  # type: ignore[override]
        raise UnsupportedError("it gives the batch to a call that runs on the host, as box.pull()")

    def _slot(self, name: str) -> UsedSlot:
        if name not in self.layout.slots:
            raise UnsupportedError(
                f"it reads {name!r}, which is not a slot; a graph scores single records, and has "
                "no page views for a rank_offset"
            )
        return self.layout.slots[name]


class _Keys(Ragged):
    """An embedded slot, which can only be pulled."""

    def __init__(self, batch: GraphBatch, name: str) -> None:
        vars(self).update(_origin=(batch, name), _name=name)

    def __getattr__(self, attribute: str) -> NoReturn:
        if attribute in ("values", "offsets"):
            raise UnsupportedError(f"it reads batch[{self._name!r}].{attribute} on the host")
        raise AttributeError(attribute)
