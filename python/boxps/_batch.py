"""What iterating over a dataset yields."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import count, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, Self
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from boxps import _core
from boxps._engine.engine import Engine
from boxps.errors import StateError

if TYPE_CHECKING:
    import torch

    from boxps._engine.gpu_tensors import DenseValues


@dataclass(frozen=True, eq=False)
class Ragged:
    """A slot with any number of values: record `i` has `values[offsets[i]:offsets[i + 1]]`."""

    values: NDArray[Any]
    offsets: NDArray[np.int64]
    # The batch and the slot that it was read from, so that it can be pulled.
    _origin: tuple[Batch, str] | None = field(default=None, repr=False)


class RankOffset(NamedTuple):
    """The name of the rank_offset matrix, and which records are ranked in it."""

    name: str = ""
    cmatches: tuple[int, ...] = (222, 223)
    max_rank: int = 3


# Neither this, `BatchState` nor `Batch` has slots, which torch 2.4 cannot trace through.
@dataclass
class Outline:
    """What all batches of a sweep have, as plain values that `torch.compile` can look at."""

    names: tuple[str, ...] = ()
    # For each dense slot, its width and whether it has integers.
    dense: dict[str, tuple[int, bool]] = field(default_factory=dict)
    # For each embedded slot, D + E.
    widths: dict[str, int] = field(default_factory=dict)
    default_slots: list[str] = field(default_factory=list)

    def fill_from(self, native: _core.Batch, engine: Engine) -> None:
        for name in (names := native.names()):
            if (place := native.dense_place(name)) is not None:
                self.dense[name] = place[2] - place[1], place[0]
        for number, table in enumerate(engine.settings.values()):
            self.widths |= dict.fromkeys(native.embedded_names(number), table.width)
        self.default_slots = native.embedded_names(0)
        self.names = tuple(names)


@dataclass
class BatchState:
    """What the rest of the package needs of a `Batch`. `state_of` gives it."""

    native: _core.Batch
    engine: Engine
    rank_offset: RankOffset
    # The slot that has the records' clicks, if they have it.
    label: str
    outline: Outline
    # The shows and clicks that a CVM layer was given for these records.
    cvm: torch.Tensor | None = None
    device: torch.device | None = None
    # Once they have been gathered on the wrapper's GPU.
    dense: DenseValues | None = None
    # Its step is to be replayed for other batches, so the host must read nothing of this one.
    is_at_cursor: bool = False
    # Whether its sweep has `precision="bf16"`. A user's own autocast does not change the pulls.
    is_bfloat16: bool = False
    # If it is a set, the names of the variables that are read are added to it.
    read: set[str] | None = None


class Compiler:
    """`boxps.torch` fills this in. Until then, batches carry nothing for `torch.compile`."""

    is_compiling: Callable[[], bool] = bool
    read_dense: Callable[[Batch, str], torch.Tensor] | None = None


_NO_HANDLE = np.empty(0, np.int64)
_numbers = count()
_batches: WeakValueDictionary[int, Batch] = WeakValueDictionary()


class Batch:
    """Some records of the open pass. It raises `StateError` once that pass has ended.

    On several ranks it is this rank's part of a step's records, and may be empty.
    """

    def __init__(self, _state: BatchState) -> None:
        self._state = _state
        self._handle = _NO_HANDLE
        if Compiler.read_dense is not None:
            if not _state.outline.names:
                _state.outline.fill_from(_state.native, _state.engine)
            self._handle = np.empty(len(_state.native) + 1, np.int64)
            self._handle[0] = number = next(_numbers)
            _batches[number] = self

    def __len__(self) -> int:
        """The number of records."""
        if _is_traced(self):
            return self._handle.shape[0] - 1
        return len(self._state.native)

    def __getitem__(self, name: str) -> Any:
        """A copy of one variable.

        A slot is an array [B, n] if it has `dense=n`, and otherwise a `Ragged`. `ins_id` and
        `content` are lists of strings. The rank_offset matrix is int32 [B, 1 + 2 * max_rank].
        """
        if self._state.is_at_cursor:
            raise StateError(f"it reads batch[{name!r}] on the host")
        if self._state.read is not None:
            self._state.read.add(name)
        if name and name == self._state.rank_offset.name:
            return self._read_rank_offset()
        values, offsets = self._state.native.slot_data(name)
        if offsets is None:
            return values.reshape(len(self), self._state.native.dense_width(name))
        if values.dtype == np.uint8:
            text = values.tobytes()
            return [text[start:end].decode() for start, end in pairwise(offsets.tolist())]
        return Ragged(values, offsets, (self, name))

    def to(self, device: torch.device | str) -> Self:
        """Puts all tensors that are made from this batch, pulls included, on a torch device."""
        import torch

        # This also settles which GPU "cuda" is.
        self._state.device = torch.empty(0, device=device).device
        return self

    def tensor(self, name: str) -> torch.Tensor:
        """A dense slot, or the rank_offset matrix, as a torch tensor. uint64 becomes int64."""
        import torch

        if _is_traced(self) and name in self._state.outline.dense:
            assert Compiler.read_dense is not None
            return Compiler.read_dense(self, name)
        if (view := _view_on_gpu(self, name)) is not None:
            return view.clone(memory_format=torch.contiguous_format)
        values = self[name]
        if not isinstance(values, np.ndarray):
            raise TypeError(f"slot {name!r} is not dense, so it is not one tensor; use batch[name]")
        signed = values.view(np.int64) if values.dtype == np.uint64 else values
        return torch.from_numpy(signed).to(self._state.device)

    def __contains__(self, name: object) -> bool:
        """Whether it has a variable of that name."""
        if _is_traced(self) and name != self._state.rank_offset.name:
            return name in self._state.outline.names
        return isinstance(name, str) and (
            self._state.native.has_slot(name) or name in self._derived()
        )

    def keys(self) -> list[str]:
        """The names of the variables."""
        return self._state.native.names() + self._derived()

    def __copy__(self) -> Self:
        """The same records, which `to` can put on another device."""
        return type(self)(replace(self._state))

    def __repr__(self) -> str:
        return f"<boxps.Batch of {len(self)} records>"

    def _derived(self) -> list[str]:
        name = self._state.rank_offset.name
        return [name] if name and self._state.native.is_of_page_views else []

    def _read_rank_offset(self) -> NDArray[np.int32]:
        name, cmatches, max_rank = self._state.rank_offset
        if self._state.native.has_slot(name):
            raise ValueError(f"{name!r} names both a slot and the rank_offset matrix")
        matrix = self._state.native.rank_offset(cmatches, max_rank)
        if matrix is None:
            raise KeyError(
                f"only a batch of page views has {name!r}; those need set_enable_pv_merge(True), "
                "preprocess_instance() and the join phase, 1"
            )
        return matrix


def state_of(batch: Batch) -> BatchState:
    return batch._state  # noqa: SLF001  The package's one way in.


def handle_of(batch: Batch) -> NDArray[np.int64]:
    """How a torch graph gets the batch: its number, and then a value for each record."""
    return batch._handle  # noqa: SLF001  The package's one way in.


def batch_numbered(number: int) -> Batch:
    return _batches[number]


def _is_traced(batch: Batch) -> bool:
    return Compiler.is_compiling() and bool(state_of(batch).outline.names)


def dense_values(batch: Batch) -> DenseValues | None:
    """`None` unless the batch's tensors go to the wrapper's own GPU."""
    from boxps._engine import gpu_tensors

    state = state_of(batch)
    if state.device is None or not gpu_tensors.is_shared(state.engine, state.device):
        return None
    if state.dense is None or state.dense.stream != gpu_tensors.current_stream(state.device):
        state.dense = gpu_tensors.gather_dense(state.engine, state.native, state.device)
    return state.dense


def dense_view(batch: Batch, name: str) -> torch.Tensor:
    """As `batch.tensor`, but on a GPU without a copy. It must not be written to."""
    return batch.tensor(name) if (view := _view_on_gpu(batch, name)) is None else view


def _view_on_gpu(batch: Batch, name: str) -> torch.Tensor | None:
    state = state_of(batch)
    if state.read is not None:
        state.read.add(name)
    if state.device is None or name == state.rank_offset.name:
        return None
    if (place := state.native.dense_place(name)) is None or (dense := dense_values(batch)) is None:
        return None
    is_int, start, end = place
    return (dense.ints if is_int else dense.floats)[:, start:end]


def source_of(slot: Ragged) -> tuple[Batch, str] | None:
    """The batch and the name that it was read from, unless a user has made it."""
    return slot._origin  # noqa: SLF001  The package's one way in.


def without_record(batch: Batch, record: int | None) -> Batch:
    """The same step, less one record of one rank. All ranks call it."""
    state = state_of(batch)
    native = state.native.without(state.engine.native, record)
    return Batch(BatchState(native, state.engine, state.rank_offset, state.label, state.outline))
