"""The table as a torch module."""

import copy
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from boxps import _arguments
from boxps._batch import Batch, BatchState, state_of
from boxps._engine import gpu_tensors
from boxps._engine.engine import engine_of
from boxps._slot import DEFAULT_TABLE
from boxps.errors import StateError
from boxps.torch._batch_operators import pull_in_graph
from boxps.torch._export import ragged
from boxps.torch._export.batch import GraphBatch, is_in_export
from boxps.torch._optimizer import SparseOptimizer
from boxps.torch._pulling import (
    offsets_on,
    pull_pooled,
    pull_sequences,
    pull_side_by_side,
    records_of,
    untraced,
    wants_bfloat16,
)
from boxps.torch._sparse_step import Clicks
from boxps.wrapper import BoxWrapper


@dataclass(frozen=True, eq=False)
class Sequences:
    """One slot's rows, unpooled: record `i` has `values[offsets[i]:offsets[i + 1]]`.

    The offsets are on the CPU, wherever the values are.
    """

    values: Tensor
    offsets: Tensor

    def padded(
        self, length: int | None = None, *, keep: Literal["first", "last"] = "first"
    ) -> tuple[Tensor, Tensor]:
        """Rows [B, length, width] with zeros at the end, and a mask [B, length] of the real ones.

        By default `length` is the longest record's. A longer record keeps its first rows or, with
        `keep="last"`, its last ones: the newest of a history. They stay in order.
        """
        if keep not in ("first", "last"):
            raise ValueError(f"keep must be 'first' or 'last', not {keep!r}")
        if is_in_export():
            return self._padded_in_graph(length, keep)
        if length is None:
            length = int(self.offsets.diff().numpy().max(initial=0))
        length = _arguments.integer("length", length, 0)
        device = self.values.device
        offsets = offsets_on(self.offsets, device)
        lengths = offsets.diff()
        records = records_of(self.offsets, device)
        places = torch.arange(len(records), device=device) - offsets[records]
        if keep == "last":
            places -= (lengths - length).clamp(min=0)[records]
        # Rows that do not fit all go to one more, since a GPU would be waited for to count them.
        spare = len(lengths) * length
        targets = (records * length + places).where((places >= 0) & (places < length), spare)
        width = self.values.shape[1]
        rows = self.values.new_zeros(spare + 1, width).index_copy(0, targets, self.values)
        mask = torch.arange(length, device=device) < lengths[:, None]
        return rows[:spare].view(len(lengths), length, width), mask

    def _padded_in_graph(self, length: int | None, keep: str) -> tuple[Tensor, Tensor]:
        return ragged.pad(self.values, self.offsets, length, keep)


class _GraphSequences(Sequences):
    """Of a `GraphBatch`. Only what the network asks of it becomes an input."""

    _batch: GraphBatch
    _slots: list[str]
    _counts: bool

    def __init__(self, batch: GraphBatch, slot: str, counts: bool) -> None:
        vars(self).update(_batch=batch, _slots=[slot], _counts=counts)

    @cached_property
    def values(self) -> Tensor:
        return self._batch.read("rows", self._slots, counts=self._counts)

    @cached_property
    def offsets(self) -> Tensor:
        return self._batch.read("offsets", self._slots)

    def _padded_in_graph(self, length: int | None, keep: str) -> tuple[Tensor, Tensor]:
        # The rows may have been changed in place, and a length that is traced may vary.
        if "values" in vars(self) or isinstance(length, Tensor | torch.SymInt):
            return super()._padded_in_graph(length, keep)
        length = None if length is None else _arguments.integer("length", length, 0)
        rows = self._batch.read(
            "padded", self._slots, counts=self._counts, length=length, keep=keep
        )
        return rows, self._batch.read("mask", self._slots, length=length, keep=keep)


class Embedding(nn.Module):
    """Looks a batch's keys up in one of the wrapper's tables, with autograd.

    The rows are not among the module's parameters. A backward pass leaves their gradients with the
    wrapper, until `step()` applies those of all its pulls at once. In `eval()` mode an unknown key
    reads zeros, even with `eager_vectors`. Rows are float32, or without `counts` bfloat16 in a
    training step with `precision="bf16"`.

    Args:
        box: The wrapper whose batches it will be called with.
        slots: The names of S embedded slots of one table. By default, all of the default table's,
            in declared order.
        pooling: `"sum"` or `"mean"` gives a tensor [B, S, width], with zeros for an empty slot. A
            slot's weights multiply its rows, and the mean divides by the number of keys. `None`
            gives each slot's unweighted `Sequences`, by name.
        counts: Whether a row starts with its show and click, which have no gradient.
    """

    def __init__(
        self,
        box: BoxWrapper,
        slots: Iterable[str] | None = None,
        *,
        pooling: Literal["sum", "mean"] | None = "sum",
        counts: bool = False,
    ) -> None:
        super().__init__()
        if pooling not in ("sum", "mean", None):
            raise ValueError(f"pooling must be 'sum', 'mean' or None, not {pooling!r}")
        self._box = _arguments.instance("box", box, BoxWrapper)
        self._slots = None if slots is None else _arguments.names("slots", slots)
        self._pooling = pooling
        self._counts = _arguments.flag("counts", counts)
        # For a compiled graph, which has a backward pass only if one of its inputs asks for it.
        self._anchor = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)
        self._request = json.dumps([id(engine_of(box)), self._slots, pooling == "mean"])

    @cached_property
    def width(self) -> int:
        """The columns of a row: the two counts if asked for, embed_w, embedx, expand.

        With several tables it is known once a dataset of the wrapper has declared the slots.
        """
        engine = engine_of(self._box)
        tables = {DEFAULT_TABLE}
        if self._slots and len(engine.settings) > 1:
            if unknown := [name for name in self._slots if name not in engine.schema.slot_tables]:
                raise StateError(
                    f"the width depends on the table of slot {unknown[0]!r}; call set_use_var() "
                    "on a dataset of this wrapper first"
                )
            tables = {engine.schema.slot_tables[name] for name in self._slots}
        if len(tables) > 1:
            raise ValueError(
                f"an Embedding takes the slots of one table, but these are in {sorted(tables)}"
            )
        return 2 * self._counts + 1 + engine.settings_named(tables.pop()).width

    def forward(self, batch: Batch) -> Any:
        """The rows of the batch's keys, in the form that `pooling` gives."""
        if isinstance(batch, GraphBatch):
            return self._read_inputs(batch)
        # A CVM layer finds the batch of rows with counts through autograd's own graph.
        if torch.compiler.is_compiling() and self._pooling and not self._counts:
            outline = state_of(batch).outline
            slots = outline.default_slots if self._slots is None else self._slots
            if slots and slots[0] in outline.widths:
                shape = len(slots), 1 + outline.widths[slots[0]]
                return pull_in_graph(batch, self._anchor, self._request, shape, self.training)
        return self._pull(batch)

    def _read_inputs(self, batch: GraphBatch) -> Any:
        if engine_of(self._box) is not batch.layout.engine:
            raise StateError("it has an Embedding of another BoxWrapper than the dataset's")
        slots = batch.layout.default_slots() if self._slots is None else self._slots
        if self._pooling is None:
            return {slot: _GraphSequences(batch, slot, self._counts) for slot in slots}
        return batch.read("pooled", slots, counts=self._counts, pooling=self._pooling)

    def _own_state(self, batch: Batch) -> BatchState:
        state = state_of(_arguments.instance("batch", batch, Batch))
        if state.engine is not engine_of(self._box):
            raise StateError("this batch belongs to a pass of another BoxWrapper")
        return state

    @untraced
    def _pull(self, batch: Batch) -> Any:
        state = self._own_state(batch)
        # Bfloat16 counts no further than 256.
        is_bfloat16 = wants_bfloat16(batch) and not self._counts
        if self._pooling is None:
            slots = state.native.embedded_names(0) if self._slots is None else self._slots
            pulled = pull_sequences(batch, slots, self._counts, self.training, is_bfloat16)
            return {slot: Sequences(*parts) for slot, parts in zip(slots, pulled, strict=True)}
        sums = pull_pooled(batch, self._slots, self._counts, None, self.training, is_bfloat16)
        if self._pooling == "sum":
            return sums
        lengths = gpu_tensors.count_keys(state.engine, state.native, self._slots, state.device)
        return sums / lengths.to(sums).clamp(min=1)[..., None]

    def step(
        self, *, clicks: Clicks = None, count: bool | None = None, loss_scale: float = 1.0
    ) -> bool:
        """The sparse step, as in `SparseOptimizer`, for every pull on this wrapper."""
        optimizer = SparseOptimizer(self._box, clicks=clicks)
        return bool(optimizer.step(count=count, loss_scale=loss_scale))

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the wrapper's pending gradients without applying them. `step` leaves none."""
        SparseOptimizer(self._box).zero_grad()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy of a model has its own dense parameters, and shares the table."""
        memo[id(self._box)] = self._box
        twin = memo[id(self)] = copy.copy(self)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def extra_repr(self) -> str:
        """What `print(model)` shows of it."""
        shown = f"slots={self._slots or 'all'}, pooling={self._pooling!r}"
        with suppress(StateError):
            shown += f", width={self.width}"
        return shown


@untraced
def pull_joined(embeddings: dict[int, Embedding], batch: Batch, width: int) -> Tensor:
    """As `pull_side_by_side`, for sums without counts."""
    for embedding in embeddings.values():
        embedding._own_state(batch)  # noqa: SLF001  It is not public.
    slots = {first: it._slots for first, it in embeddings.items()}  # noqa: SLF001
    return pull_side_by_side(batch, slots, width, embeddings[0].training)
