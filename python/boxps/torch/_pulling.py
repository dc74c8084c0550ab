"""Pulls as tensors, whose gradients end up on the wrapper's tape."""

from collections.abc import Callable, Iterator
from itertools import count, islice
from time import perf_counter
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from boxps._batch import Batch, state_of
from boxps._engine import gpu_tensors
from boxps._engine.engine import Engine
from boxps._engine.pulls import Pull
from boxps._engine.tape import PendingGradient
from boxps.errors import StateError
from boxps.torch import _implicit
from boxps.torch._export import ragged
from boxps.torch._export.batch import GraphBatch, is_in_export
from boxps.torch._openmp import team_for

# Changes a pull's values in place, in columns that have no gradient.
Finish = Callable[[Tensor], None]

Function = TypeVar("Function", bound=Callable[..., Any])

_numbers = count()


def untraced(function: Function) -> Function:
    """Makes torch.compile run it as it is. Tracing would lose the hook that records a gradient."""
    return cast(Function, torch.compiler.disable(function))


class _Attach(torch.autograd.Function):
    """Gives the values, and passes their gradient on to a sink: a leaf tensor with no memory.

    Were the values a leaf themselves, they could not be changed in place, and would stay in memory
    for as long as their gradient.
    """

    @staticmethod
    def forward(ctx: Any, sink: Tensor, values: list[Tensor], batch: Batch) -> Tensor:
        ctx.pulled_from = batch
        return values.pop()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient, None, None


def wants_bfloat16(batch: Batch) -> bool:
    """A network can have float32 all the same, where it disables autocast."""
    state = state_of(batch)
    return state.is_bfloat16 and torch.is_autocast_enabled(
        "cpu" if state.device is None else state.device.type
    )


def _shape_of(engine: Engine, pull: Pull) -> tuple[int, int, int]:
    slots = pull.batch.embedded_names(0) if pull.slots is None else pull.slots
    rows = (len(pull.batch), len(slots)) if pull.keys is None else (pull.keys, 1)
    return *rows, 2 * pull.has_counts + 1 + engine.settings_for(pull.batch, pull.slots).width


def columns_of(engine: Engine, pull: Pull, matrix: Tensor, first: int) -> Tensor:
    """A view of the pull's part of a tensor that has a row for each record."""
    _, slots, columns = _shape_of(engine, pull)
    return matrix.flatten(1).narrow(1, first, slots * columns).view(len(matrix), slots, columns)


def _float32_values(batch: Batch, pull: Pull) -> Tensor:
    state = state_of(batch)
    engine = state.engine
    if not gpu_tensors.is_shared(engine, state.device):
        return torch.from_numpy(engine.native.pull(pull, None, team_for(engine))).to(state.device)
    values = torch.empty(_shape_of(engine, pull), dtype=torch.float32, device=state.device)
    engine.native.pull_on_device(pull, gpu_tensors.by_address(values))
    return values


def _bfloat16_values(batch: Batch, pulls: dict[int, Pull], shape: tuple[int, ...]) -> Tensor:
    """The pulls are by their first column."""
    state = state_of(batch)
    engine = state.engine
    device = state.device if gpu_tensors.is_shared(engine, state.device) else "cpu"
    values = torch.empty(shape, dtype=torch.bfloat16, device=device)
    for first, pull in pulls.items():
        if gpu_tensors.takes_bfloat16(engine, state.device):
            out = gpu_tensors.bfloat16_columns(engine, values, first)
            engine.native.pull_bfloat16(pull, out, team_for(engine))
        else:
            rows = torch.from_numpy(engine.native.pull(pull, None, None))
            columns_of(engine, pull, values, first).copy_(rows)
    return values.to(state.device)


def _in_mode(batch: Batch, pull: Pull) -> Pull:
    is_evaluating = state_of(batch).engine.tape.mode_for(batch).is_evaluating
    return pull._replace(is_training=False) if is_evaluating else pull


def _end_pull(batch: Batch, start: float) -> int | None:
    """Its place on the tape, unless the table is frozen."""
    engine = state_of(batch).engine
    mode = engine.tape.mode_for(batch)
    mode.pull_seconds += perf_counter() - start
    # Also without gradients: a reentrant checkpoint pulls with them only in the backward pass,
    # which on a GPU is another thread's.
    if not (mode.is_frozen or engine.ranks.is_alone):
        _implicit.note_pull(engine)
    return None if mode.is_frozen else next(_numbers)


def pull_values(
    batch: Batch, pull: Pull, finish: Finish | None = None, is_bfloat16: bool = False
) -> tuple[Tensor, Pull, int | None]:
    """The values, the pull as it was made, and its place on the tape unless the table is frozen."""
    pull = _in_mode(batch, pull)
    start = perf_counter()
    if is_bfloat16:
        values = _bfloat16_values(batch, {0: pull}, _shape_of(state_of(batch).engine, pull))
    else:
        values = _float32_values(batch, pull)
    if finish is not None:
        finish(values)
    return values, pull, _end_pull(batch, start)


def _attach(batch: Batch, values: Tensor, pulls: dict[int, Pull], number: int | None) -> Tensor:
    """The pulls are by their first column."""
    if number is None or not torch.is_grad_enabled():
        return values
    tape = state_of(batch).engine.tape
    numbers = [number, *islice(_numbers, len(pulls) - 1)]

    # Only a backward pass puts it on the tape, so a pull that is only read costs nothing.
    def record(sink: Tensor) -> None:
        for own, (first, pull) in zip(numbers, pulls.items(), strict=True):
            tape.pending[own] = PendingGradient(batch, pull, sink, first)

    sink = values.new_empty(()).expand(values.shape).requires_grad_()
    sink.register_post_accumulate_grad_hook(record)
    attached: Tensor = _Attach.apply(sink, [values], batch)
    return attached


def _pull(batch: Batch, pull: Pull, finish: Finish | None, is_bfloat16: bool) -> Tensor:
    values, pull, number = pull_values(batch, pull, finish, is_bfloat16)
    return _attach(batch, values, {0: pull}, number)


@untraced
def pull_pooled(
    batch: Batch,
    slots: list[str] | None,
    has_counts: bool,
    finish: Finish | None = None,
    is_training: bool = True,
    is_bfloat16: bool = False,
) -> Tensor:
    """[records, slots, columns]."""
    pull = Pull(state_of(batch).native, slots, None, has_counts, is_training)
    return _pull(batch, pull, finish, is_bfloat16)


@untraced
def pull_side_by_side(
    batch: Batch, slots: dict[int, list[str] | None], width: int, is_training: bool
) -> Tensor:
    """Bfloat16 [records, width], with each table's pooled `slots`, which are by first column.

    The other columns are left for the caller to write, and their gradient is ignored.
    """
    native = state_of(batch).native
    pulls = {
        first: _in_mode(batch, Pull(native, names, None, False, is_training))
        for first, names in slots.items()
    }
    start = perf_counter()
    values = _bfloat16_values(batch, pulls, (len(batch), width))
    return _attach(batch, values, pulls, _end_pull(batch, start))


@untraced
def pull_sequences(
    batch: Batch,
    slots: list[str],
    has_counts: bool,
    is_training: bool = True,
    is_bfloat16: bool = False,
) -> list[tuple[Tensor, Tensor]]:
    """For each slot, one row for each key, and the offsets, on the CPU, of each record's."""
    if isinstance(batch, GraphBatch):
        return [
            (batch.read("rows", [slot], counts=has_counts), batch.read("offsets", [slot]))
            for slot in slots
        ]
    state = state_of(batch)
    if state.is_at_cursor:
        raise StateError("it pulls unpooled rows, whose number varies")
    offsets = np.zeros((len(slots), len(batch) + 1), np.int64)
    np.cumsum(state.native.lengths(slots).T, axis=1, out=offsets[:, 1:])
    sizes = offsets[:, -1].tolist()
    pull = Pull(state.native, slots, sum(sizes), has_counts, is_training)
    rows = _pull(batch, pull, None, is_bfloat16).squeeze(1)
    parts = [rows] if len(slots) == 1 else torch.split(rows, sizes)
    by_slot = list(torch.from_numpy(offsets))
    if gpu_tensors.is_shared(state.engine, state.device):
        lengths = gpu_tensors.count_keys(state.engine, state.native, slots, state.device)
        twins = torch.nn.functional.pad(lengths.T.cumsum(1), (1, 0))
        for own, twin in zip(by_slot, twins, strict=True):
            vars(own)["_boxps_twin"] = twin
    return list(zip(parts, by_slot, strict=True))


def graph_of(tensor: Tensor) -> Iterator[Any]:
    """Each autograd node that the tensor depends on."""
    waiting: list[Any] = [tensor.grad_fn]
    seen = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += (earlier for earlier, _ in node.next_functions)
            yield node


def batch_of(tensor: Tensor) -> Batch | None:
    """The one batch whose pulls would get the tensor's gradient."""
    batches = {node.pulled_from for node in graph_of(tensor) if hasattr(node, "pulled_from")}
    return batches.pop() if len(batches) == 1 else None


def offsets_on(offsets: Tensor, device: torch.device) -> Tensor:
    """Those of a pull on a GPU have a twin there, so they need no upload."""
    own: Tensor = getattr(offsets, "_boxps_twin", offsets)
    return own if own.device == device else offsets.to(device)


def records_of(offsets: Tensor, device: torch.device) -> Tensor:
    """The record of each row. Told the size, a GPU need not be waited for."""
    lengths = offsets_on(offsets, device).diff()
    return torch.repeat_interleave(lengths, output_size=int(offsets[-1] - offsets[0]))


def add_up(rows: Tensor, offsets: Tensor) -> Tensor:
    """The sum of each record's rows."""
    if is_in_export():
        return ragged.add_up(rows, offsets)
    sums = rows.new_zeros(len(offsets) - 1, *rows.shape[1:])
    return sums.index_add(0, records_of(offsets, rows.device), rows)
