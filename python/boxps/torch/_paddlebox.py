"""PaddleBox's pulls, which give one row for each key.

Paddle's tensors know which of their rows belong to which record. A pulled tensor has that as its
attribute `offsets`, which other torch operations do not pass on.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor

from boxps import _arguments
from boxps._batch import Batch, Ragged, source_of, state_of
from boxps._table_spec import TableSettings
from boxps.torch._export.batch import GraphBatch, is_in_export
from boxps.torch._pulling import add_up, offsets_on, pull_sequences, untraced


class Origin(NamedTuple):
    """The slot whose rows a tensor has, for as long as its version is this."""

    batch: Batch
    slot: str
    version: int


def tag(tensor: Tensor, offsets: Tensor | None, origin: Origin | None = None) -> Tensor:
    vars(tensor).update(offsets=offsets, _boxps_origin=origin)
    return tensor


def origin_of(tensor: Any) -> Origin | None:
    return getattr(tensor, "_boxps_origin", None)


def version_of(tensor: Tensor) -> int:
    """Rises with each change in place. Inference mode keeps no such count."""
    return 0 if tensor.is_inference() else tensor._version  # noqa: SLF001  Torch's only way.


def offsets_of(tensor: Tensor, offsets: Any) -> Tensor | None:
    """Those that were given, or else the tensor's own."""
    offsets = getattr(tensor, "offsets", None) if offsets is None else offsets
    if offsets is None:
        return None
    if is_in_export() and isinstance(offsets, Tensor):
        return offsets.long()
    bounds = torch.as_tensor(offsets, dtype=torch.int64, device="cpu")
    if bounds.ndim != 1 or bounds[:1].tolist() + bounds[-1:].tolist() != [0, len(tensor)]:
        raise ValueError(f"offsets must run from 0 to the input's {len(tensor)} rows")
    return bounds


def batch_and_names(slots: Sequence[Any]) -> tuple[Batch, list[str]]:
    origins = [found for slot in slots if isinstance(slot, Ragged) and (found := source_of(slot))]
    if not slots or len(origins) < len(slots):
        raise TypeError(
            "input must be a slot that is not dense, as batch[name] gives it, or a list"
        )
    if any(batch is not origins[0][0] for batch, _ in origins):
        raise ValueError("all slots of the input must come from one batch")
    return origins[0][0], [name for _, name in origins]


def table_settings(batch: Batch, slots: list[str]) -> TableSettings:
    if isinstance(batch, GraphBatch):
        return batch.layout.table_of(slots)
    state = state_of(batch)
    return state.engine.settings_for(state.native, slots)


@overload
def pull_box_sparse(input: Ragged, size: int, dtype: Any = ...) -> Tensor: ...
@overload
def pull_box_sparse(input: Sequence[Ragged], size: int, dtype: Any = ...) -> list[Tensor]: ...
def pull_box_sparse(
    input: Ragged | Sequence[Ragged], size: int, dtype: Any = "float32"
) -> Tensor | list[Tensor]:
    """One row [show, click, embed_w, embedx] for each key of a slot, or of each slot of a list.

    Args:
        input: `batch[name]`, or a list of them.
        size: The width of a row, which must be the embedx_dim of the slots' table + 3.
        dtype: Only float32.
    """
    main, _ = _pull(input, size, None, dtype)
    return main[0] if isinstance(input, Ragged) else main


@overload
def pull_box_extended_sparse(
    input: Ragged, size: int, extend_size: int = ..., dtype: Any = ...
) -> tuple[Tensor, Tensor]: ...
@overload
def pull_box_extended_sparse(
    input: Sequence[Ragged], size: int, extend_size: int = ..., dtype: Any = ...
) -> tuple[list[Tensor], list[Tensor]]: ...
def pull_box_extended_sparse(
    input: Ragged | Sequence[Ragged], size: int, extend_size: int = 64, dtype: Any = "float32"
) -> tuple[Tensor, Tensor] | tuple[list[Tensor], list[Tensor]]:
    """What `pull_box_sparse` gives, and the same keys' expand vectors of `extend_size` columns."""
    main, expand = _pull(input, size, _arguments.integer("extend_size", extend_size, 0), dtype)
    return (main[0], expand[0]) if isinstance(input, Ragged) else (main, expand)


def sequence_pool(input: Tensor, pool_type: str = "sum", *, offsets: Any = None) -> Tensor:
    """The `"sum"` or `"average"` of each record's rows. A record with none gives zeros.

    `offsets` is needed only if `input` does not come straight from a pull or a CVM layer.
    """
    if _arguments.instance("pool_type", pool_type, str).lower() not in ("sum", "average"):
        raise ValueError(f"pool_type must be 'sum' or 'average', not {pool_type!r}")
    if (bounds := offsets_of(input, offsets)) is None:
        raise ValueError("the input has no offsets; pass the pulled tensor's as offsets=")
    pooled = add_up(input, bounds)
    if pool_type.lower() == "average":
        bounds = offsets_on(bounds, pooled.device)
        pooled = pooled / (bounds[1:] - bounds[:-1]).clamp(min=1).to(pooled)[:, None]
    return pooled


@untraced
def _pull(
    input: Ragged | Sequence[Ragged], size: int, extend_size: int | None, dtype: Any
) -> tuple[list[Tensor], list[Tensor]]:
    batch, names = batch_and_names(input if isinstance(input, list | tuple) else [input])
    dim, expand_dim, _ = table_settings(batch, names)
    if _arguments.integer("size", size, 0) != dim + 3:
        raise ValueError(
            f"size must be embedx_dim + 3 = {dim + 3}, for show, click, embed_w and the {dim} "
            f"columns of embedx, not {size}"
        )
    if extend_size not in (None, expand_dim):
        raise ValueError(f"extend_size must be expand_embed_dim = {expand_dim}, not {extend_size}")
    if dtype not in ("float32", torch.float32):
        raise ValueError(f"dtype must be float32, not {dtype}")
    main = []
    expand = []
    for name, (rows, offsets) in zip(names, pull_sequences(batch, names, True), strict=True):
        first = rows[:, :size] if expand_dim else rows
        main.append(tag(first, offsets, Origin(batch, name, version_of(first))))
        if extend_size is not None:
            expand.append(tag(rows[:, size:], offsets))
    return main, expand
