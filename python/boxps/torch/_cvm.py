"""The continuous value model: show and click counts as features."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from boxps import _arguments
from boxps._batch import Batch, Ragged, state_of
from boxps.torch._export.batch import GraphBatch, is_in_export
from boxps.torch._paddlebox import (
    batch_and_names,
    offsets_of,
    origin_of,
    pull_box_sparse,
    table_settings,
    tag,
    version_of,
)
from boxps.torch._pulling import add_up, batch_of, pull_pooled, records_of, untraced

_COUNTS = 2
_FILTER_QUANT_RATIO = 128


@untraced
def continuous_value_model(
    input: Tensor, cvm: Any, use_cvm: bool = True, *, offsets: Any = None
) -> Tensor:
    """Turns show and click into ln(show + 1) and the log of the click rate, or drops them.

    As in PaddleBox, the gradient of those two columns is not a derivative, but `cvm`.

    Args:
        input: Rows [n, width] that start with show and click.
        cvm: [B, 2], each record's show and click: usually 1 and its label. If `input` derives from
            a batch's pulls, the sparse step counts these.
        use_cvm: If false, the first two columns are removed.
        offsets: Which rows belong to which record, if there is not one each. A pulled tensor has
            its own.
    """
    bounds = offsets_of(_rows(input, _COUNTS), offsets)
    if is_in_export():
        return tag(_with_logs(input) if use_cvm else input[:, _COUNTS:].clone(), bounds)
    records = len(input) if bounds is None else len(bounds) - 1
    counts = _counts(cvm, records, _COUNTS, batch_of(input)).to(input)
    if bounds is not None:
        counts = counts[records_of(bounds, counts.device)]
    output = _Cvm.apply(input, counts, use_cvm)
    return tag(output, bounds)


@untraced
def fused_seqpool_cvm(
    input: Sequence[Tensor | Ragged],
    pool_type: str,
    cvm: Any,
    pad_value: float = 0.0,
    use_cvm: bool = True,
    need_filter: bool = False,
    embed_threshold_filter: bool = False,
    show_coeff: float = 0.2,
    clk_coeff: float = 1.0,
    threshold: float = 0.96,
    embed_threshold: float = 0.0,
    cvm_offset: int = 2,
    quant_ratio: int = 0,
    clk_filter: bool = False,
    embed_thres_size: int = 0,
    *,
    offsets: Sequence[Any] | None = None,
) -> list[Tensor]:
    """Sums each slot's rows by record and applies `continuous_value_model`, for a list of slots.

    The core does the pooling, unless a filter, `quant_ratio`, `cvm_offset`, `embed_thres_size` or
    a slot with weights needs the single rows. `docs/reference/layers.md` describes the options.

    Args:
        input: What `pull_box_sparse` gave; or, which spares that pull, the slots themselves.
        pool_type: Only `"sum"`.
        cvm: [B, cvm_offset], as for `continuous_value_model`.
        offsets: One for each input, if they do not come straight from a pull.

    Returns:
        One tensor [B, width] for each slot.
    """
    if _arguments.instance("pool_type", pool_type, str).lower() != "sum":
        raise ValueError(f"pool_type must be 'sum', not {pool_type!r}")
    if not isinstance(input, list | tuple) or not input:
        raise TypeError("input must be a list of one or more slots")
    pooling = _Pooling(
        pad_value=pad_value,
        use_cvm=use_cvm,
        clk_filter=clk_filter,
        score=(show_coeff, clk_coeff, threshold) if need_filter else None,
        embed_threshold=embed_threshold if need_filter and embed_threshold_filter else None,
        cvm_offset=_arguments.integer("cvm_offset", cvm_offset, _COUNTS),
        embed_size=_arguments.integer("embed_thres_size", embed_thres_size, 0),
        quant_ratio=_arguments.integer("quant_ratio", quant_ratio, 0)
        or (_FILTER_QUANT_RATIO if need_filter else 0),
    )
    if offsets is None and pooling.is_plain and (slots := _unchanged_slots(input)):
        if isinstance(slots[0], GraphBatch):
            return pooling.from_input(slots[0], slots[1])
        _counts(cvm, len(slots[0]), _COUNTS, slots[0])
        return pooling.in_the_core(*slots)
    outputs = []
    for rows, given in zip(input, offsets or [None] * len(input), strict=True):
        if isinstance(rows, Ragged):
            rows = pull_box_sparse(rows, 3 + table_settings(*batch_and_names([rows])).embedx_dim)
        bounds = offsets_of(_rows(rows, cvm_offset + max(embed_thres_size, 1)), given)
        if bounds is None:
            raise ValueError("an input has no offsets; pass the pulled tensors' as offsets=")
        if is_in_export():
            outputs.append(pooling.forward(rows, bounds))
            continue
        counts = _counts(cvm, len(bounds) - 1, cvm_offset, batch_of(rows)).to(rows)
        outputs.append(_PoolRows.apply(rows, bounds, counts, pooling))
    return outputs


def _rows(input: Tensor, least_columns: int) -> Tensor:
    if _arguments.instance("input", input, Tensor).ndim != 2 or input.shape[1] < least_columns:
        shape = list(input.shape)
        raise ValueError(f"input must be rows of at least {least_columns} columns, not {shape}")
    return input


def _counts(cvm: Any, records: int, columns: int, batch: Batch | None) -> Tensor:
    """Checks `cvm`, and leaves it with the batch for the sparse step."""
    counts = torch.as_tensor(cvm).detach().to(torch.float32, copy=True)
    if counts.shape != (records, columns):
        raise ValueError(f"cvm must have shape {[records, columns]}, not {list(counts.shape)}")
    if batch is not None and len(batch) == records:
        state_of(batch).cvm = counts
    return counts


def _unchanged_slots(inputs: Sequence[Tensor | Ragged]) -> tuple[Batch, list[str]] | None:
    """Their batch and names, if a pooled pull of those would be the sum of these rows."""
    origins = []
    for item in inputs:
        if isinstance(item, Ragged):
            batch, (name,) = batch_and_names([item])
        elif (origin := origin_of(item)) and origin.version == version_of(item):
            batch = origin.batch
            name = origin.slot
            if not isinstance(batch, GraphBatch) and _has_own_gradient(item, batch):
                return None
        else:
            return None
        origins.append((batch, name))
    names = [name for _, name in origins]
    is_one_batch = all(other is batch for other, _ in origins)
    return (batch, names) if is_one_batch and _can_pool_at_once(batch, names) else None


def _has_own_gradient(rows: Tensor, batch: Batch) -> bool:
    """Someone may be waiting for the gradient of these very rows, or want them to have none."""
    mode = state_of(batch).engine.tape.mode_for(batch)
    is_learning = torch.is_grad_enabled() and not mode.is_frozen
    has_hooks = bool(rows._backward_hooks)  # noqa: SLF001  Torch's only way.
    return mode.is_watched or rows.retains_grad or has_hooks or rows.requires_grad != is_learning


def _can_pool_at_once(batch: Batch, names: list[str]) -> bool:
    """Whether the slots have no weights, and are of one table."""
    if isinstance(batch, GraphBatch):
        tables = {batch.layout.slots[name].table for name in names}
        return batch.layout.weighted.isdisjoint(names) and len(tables) == 1
    native = state_of(batch).native
    return not native.has_weights(names) and len({native.table_of([it]) for it in names}) == 1


def _take_logs(rows: Tensor) -> None:
    counts = rows[..., :_COUNTS].log1p_()
    counts[..., 1].sub_(counts[..., 0])


def _with_logs(rows: Tensor) -> Tensor:
    """As `_take_logs`, for a graph, in which a change to a view may not reach its base."""
    shows, clicks = rows[..., :1].log1p(), rows[..., 1:_COUNTS].log1p()
    return torch.cat([shows, clicks - shows, rows[..., _COUNTS:]], -1)


class _Cvm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: Tensor, use_cvm: bool) -> Tensor:
        ctx.counts = counts
        ctx.use_cvm = use_cvm
        if not use_cvm:
            return rows[:, _COUNTS:].clone()
        rows = rows.clone()
        _take_logs(rows)
        return rows

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        rest = gradient[:, _COUNTS:] if ctx.use_cvm else gradient
        return torch.cat([ctx.counts, rest], 1), None, None


@dataclass(frozen=True, kw_only=True)
class _Pooling:
    pad_value: float
    use_cvm: bool
    clk_filter: bool
    # What an unclicked show and a click are worth, and the least score of a row that counts.
    score: tuple[float, float, float] | None
    embed_threshold: float | None
    cvm_offset: int
    embed_size: int
    quant_ratio: int

    @property
    def is_plain(self) -> bool:
        return (self.quant_ratio, self.embed_size, self.cvm_offset) == (0, 0, _COUNTS)

    def in_the_core(self, batch: Batch, slots: list[str]) -> list[Tensor]:
        def finish(sums: Tensor) -> None:
            if self.pad_value:
                sums.add_(self.pad_value)
            if self.use_cvm:
                _take_logs(sums)

        return self._by_slot(pull_pooled(batch, slots, self.use_cvm, finish), batch, slots)

    def from_input(self, batch: GraphBatch, slots: list[str]) -> list[Tensor]:
        sums = batch.read("pooled", slots, counts=bool(self.use_cvm))
        if self.pad_value:
            sums = sums + self.pad_value
        return self._by_slot(_with_logs(sums) if self.use_cvm else sums, batch, slots)

    def _by_slot(self, pooled: Tensor, batch: Batch, slots: list[str]) -> list[Tensor]:
        if expand_dim := table_settings(batch, slots).expand_embed_dim:
            pooled = pooled[..., :-expand_dim]
        return list(self._without_click(pooled).unbind(1))

    def forward(self, rows: Tensor, offsets: Tensor) -> Tensor:
        first = self.cvm_offset
        size = self.embed_size
        terms = rows
        if ratio := self.quant_ratio:
            steps = rows[:, first:] * ratio + 0.5
            # The quicker exporter has no `trunc`.
            steps = steps.long().to(steps.dtype) if is_in_export() else steps.trunc()
            terms = torch.cat([rows[:, :first], steps / ratio], 1)
        if self.score is not None:
            show_coeff, clk_coeff, threshold = self.score
            is_out = show_coeff * (rows[:, 0] - rows[:, 1]) + clk_coeff * rows[:, 1] < threshold
            if self.embed_threshold is not None:
                vector = rows[:, first + 1 : first + size if size else None]
                magnitude = rows[:, first].abs() + torch.linalg.vector_norm(vector, dim=1)
                is_out |= magnitude < self.embed_threshold
            terms = terms.masked_fill(is_out[:, None], 0)
        sums = (add_up(terms.double(), offsets) + self.pad_value).to(rows.dtype)
        if not self.use_cvm:
            return sums[:, first + size :].clone()
        if is_in_export():
            return self._without_click(_with_logs(sums))
        _take_logs(sums)
        return self._without_click(sums)

    def backward(self, gradient: Tensor, counts: Tensor) -> Tensor:
        """The gradient that every row of each record gets, filtered or not."""
        if self.use_cvm:
            return torch.cat([counts, gradient[:, self.cvm_offset - self.clk_filter :]], 1)
        if self.embed_size:
            counts = counts.new_zeros(len(counts), self.cvm_offset + self.embed_size)
        return torch.cat([counts, gradient], 1)

    def _without_click(self, sums: Tensor) -> Tensor:
        if self.use_cvm and self.clk_filter:
            return torch.cat([sums[..., :1], sums[..., _COUNTS:]], -1)
        return sums


class _PoolRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, offsets: Tensor, counts: Tensor, how: _Pooling) -> Tensor:
        ctx.offsets = offsets
        ctx.counts = counts
        ctx.how = how
        return how.forward(rows, offsets)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        records = records_of(ctx.offsets, gradient.device)
        return ctx.how.backward(gradient, ctx.counts)[records], None, None, None
