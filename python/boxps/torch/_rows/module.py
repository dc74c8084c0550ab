"""`TableModule`: what the modules of `boxps.nn` have in common as torch modules."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

from boxps import _arguments
from boxps._slot import DEFAULT_TABLE
from boxps._table_spec import MAX_WIDTH
from boxps.config import Config
from boxps.errors import DataError
from boxps.optim import RowWiseAdaGrad
from boxps.torch._rows import operators, state
from boxps.torch._rows.pending import new_anchor
from boxps.torch._rows.table import ModuleTable

DEFAULT_CONFIG = Config(eager_vectors=True, optimizer=RowWiseAdaGrad(learning_rate=0.05))


class _Thread(threading.local):
    has_rows_in_state = True


_thread = _Thread()


@contextmanager
def rows_left_out() -> Iterator[None]:
    """For a `state_dict` that goes beside the wrapper's own checkpoint."""
    _thread.has_rows_in_state = False
    try:
        yield
    finally:
        _thread.has_rows_in_state = True


class TableModule(nn.Module):
    def __init__(self, embedding_dim: int, padding_idx: int | None, config: Config | None) -> None:
        super().__init__()
        self.embedding_dim = _arguments.integer("embedding_dim", embedding_dim, 1, MAX_WIDTH)
        self.padding_idx = (
            None
            if padding_idx is None
            else _arguments.integer("padding_idx", padding_idx, -(2**63))
        )
        config = DEFAULT_CONFIG if config is None else _arguments.instance("config", config, Config)
        self._dtype = torch.get_default_dtype()
        self._use(ModuleTable(self.embedding_dim, config, new_anchor(_default_device())))

    def _use(self, table: ModuleTable) -> None:
        self._table = table
        # Here, so that a compiled model need not look into the table.
        self._number = table.number
        self.anchor = table.pending.anchor

    def _look_up(self, ids: Tensor, starts: Tensor | None, padding: int | None) -> Tensor:
        """A row for each of these flat ids, or the sum of each bag."""
        anchor = self.anchor
        sums: Tensor = operators.lookup(
            anchor,
            ids.to(anchor.device, torch.int64),
            None if starts is None else starts.to(anchor.device, torch.int64),
            self._number,
            self.embedding_dim,
            padding,
            self.training and anchor.requires_grad,
            torch.compiler.is_compiling(),
        )[0]
        return sums.to(self._dtype)

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError(
                f"boxps.nn.{type(self).__name__} has no weight matrix; call it with the ids whose "
                "rows are needed, or leave the module as it is with convert(exclude=...)"
            )
        return super().__getattr__(name)

    def __setstate__(self, saved: dict[str, Any]) -> None:
        super().__setstate__(saved)  # type: ignore[no-untyped-call]
        self._use(self._table)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Results follow `to`, `half` and the like. The anchor follows only the device."""
        like = fn(torch.empty(0, dtype=self._dtype, device=self.anchor.device))
        self._dtype = like.dtype
        if not like.is_meta and like.device != self.anchor.device:
            self._table.pending.drop()
            self.anchor.data = self.anchor.data.to(like.device)
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        if _thread.has_rows_in_state:
            tensors = state.tensors_of(self._table.rows)
            self._table.writes.check()
            self._table.writes.watch(prefix, tensors["weight"])
            destination.update({prefix + name: tensor for name, tensor in tensors.items()})

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        own = {
            key.removeprefix(prefix): value
            for key, value in state_dict.items()
            if key.startswith(prefix)
        }
        if "weight" not in own:
            missing_keys += [f"{prefix}weight"] * _thread.has_rows_in_state
            unexpected_keys += (prefix + name for name in own)
            return
        try:
            state.restore(self._table.rows, own)
        except (DataError, TypeError, ValueError) as error:
            error_msgs.append(f"the rows of {prefix[:-1] or 'the module'} do not fit: {error}")
        else:
            self._table.writes.reset()


def check_ids(name: str, ids: Tensor) -> None:
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int64, torch.int32, torch.uint64):
        kind = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
        raise TypeError(f"{name} must be a tensor of int64 or int32, not {kind}")


def table_of(module: TableModule) -> ModuleTable:
    return module._table  # noqa: SLF001  The package's one way in.


def tie(module: TableModule, table: ModuleTable) -> None:
    module._use(table)  # noqa: SLF001  The package's one way in.


def tables_of(model: nn.Module) -> dict[str, ModuleTable]:
    """Each table once, by the path of its first module."""
    names: dict[ModuleTable, str] = {}
    for path, module in _arguments.instance("model", model, nn.Module).named_modules():
        if isinstance(module, TableModule):
            # DDP and torch.compile put a model below these names, and a checkpoint must not.
            parts = [part for part in path.split(".") if part != "_orig_mod"]
            parts = parts[isinstance(model, nn.parallel.DistributedDataParallel) :]
            names.setdefault(table_of(module), ".".join(parts) or DEFAULT_TABLE)
    if not names:
        raise ValueError(
            f"{type(model).__name__} has no boxps.nn module; call boxps.nn.convert(model) first "
            "or, for a network that takes a Batch, use its BoxWrapper"
        )
    return {name: table for table, name in names.items()}


def _default_device() -> torch.device:
    device = torch.empty(0).device
    return torch.device("cpu") if device.type == "meta" else device
