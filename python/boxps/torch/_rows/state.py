"""A table's rows as the named tensors of a `state_dict`."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from boxps._distributed.operations import Op
from boxps._distributed.ranks import Ranks
from boxps._engine import arrow
from boxps.torch._rows.lookups import Rows

# The tensors that are not named as the columns of `Table.to_arrow` are.
_NAMES = {"key": "ids", "embedx": "weight"}
_COLUMNS = {name: column for column, name in _NAMES.items()}
# The steps that seed rounding and admission, and then the latest base's date if there is one.
PROGRESS = "progress"


def tensors_of(rows: Rows) -> dict[str, Tensor]:
    """The rows of all ranks, by rising key."""
    ranks = rows.engine.ranks
    table = arrow.to_arrow(rows.handle.native)
    columns = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        values = arrow.flat(name, column)
        if column.type.num_fields:
            values = values.reshape(table.num_rows, column.type.list_size)
        columns[name] = np.concatenate(ranks.all_to_all(Op.MODULE_STATE, [values] * ranks.count))
    order = slice(None) if ranks.is_alone else np.argsort(columns["key"])
    tensors = {}
    for name, values in columns.items():
        # Torch can do little with unsigned integers.
        signed = values.astype(np.int64) if values.dtype.kind == "u" else values
        tensors[_NAMES.get(name, name)] = torch.from_numpy(signed[order])
    progress = [value for value in rows.native.progress() if value is not None]
    return tensors | {PROGRESS: torch.tensor(progress)}


def from_first_rank(ranks: Ranks, tensor: Tensor) -> Tensor:
    """Rows start from those of the first rank, as DDP's parameters do."""
    if ranks.is_alone:
        return tensor
    own = (tensor if ranks.is_root else tensor[:0]).numpy()
    return torch.tensor(ranks.all_to_all(Op.MODULE_STATE, [own] * ranks.count)[0])


def restore(rows: Rows, tensors: Mapping[str, Tensor]) -> None:
    """Replaces all rows. A `weight` without `ids` is a torch module's, whose ids count from 0."""
    weight, width = tensors["weight"], rows.handle.width
    if weight.ndim != 2 or weight.shape[1] != width:
        raise ValueError(f"its weight has the shape {list(weight.shape)}, but rows of {width}")
    given = {"ids": torch.arange(len(weight)), **tensors, "weight": weight.detach().float()}
    progress = given.pop(PROGRESS, torch.tensor([0])).tolist()
    columns = {_COLUMNS.get(name, name): value.detach().cpu() for name, value in given.items()}
    # The import checks every row before it stores any, so it goes first.
    arrow.import_arrow(rows.handle.native, rows.engine.ranks, columns)
    if rows.handle.total_len() > len(weight):
        present = arrow.to_arrow(rows.handle.native)["key"].to_numpy()
        kept = columns["key"].long().numpy().view(np.uint64)
        rows.handle.rows().remove(np.setdiff1d(present, kept, assume_unique=True))
    rows.native.set_progress(progress[0], progress[1] if len(progress) > 1 else None)
