"""Reads of a `Batch` as torch operators, which `torch.compile` can hold in one graph."""

import json
from typing import Any, NamedTuple

import torch
from torch import Tensor

from boxps._batch import Batch, Compiler, batch_numbered, handle_of, state_of
from boxps._engine import gpu_tensors
from boxps._engine.pulls import Pull
from boxps._engine.tape import PendingGradient
from boxps.errors import StateError
from boxps.torch._pulling import pull_values, wants_bfloat16
from boxps.torch._tokens import blank_token, save_token, token_for, value_of

_CPU = torch.device("cpu")


class _Pulled(NamedTuple):
    batch: Batch
    pull: Pull
    # Its place on the tape. `None` if it gets no gradient.
    number: int | None
    divisors: Tensor | None


def _dense_in_graph(batch: Batch, name: str) -> Tensor:
    state = state_of(batch)
    width, is_int = state.outline.dense[name]
    handle = torch.from_numpy(handle_of(batch))
    values: Tensor = _dense(handle, name, width, is_int, state.device or _CPU)
    return values


def pull_in_graph(
    batch: Batch, anchor: Tensor, request: str, shape: tuple[int, int], is_training: bool
) -> Tensor:
    """`request` is the JSON of the wrapper's `id`, the slots, and whether to take their means."""
    handle = torch.from_numpy(handle_of(batch))
    device = state_of(batch).device or _CPU
    dtype = torch.bfloat16 if wants_bfloat16(batch) else torch.float32
    values: Tensor = _pull(anchor, handle, request, *shape, is_training, dtype, device)[0]
    return values


@torch.library.custom_op("boxps::dense", mutates_args=())
def _dense(handle: Tensor, name: str, width: int, is_int: bool, device: torch.device) -> Tensor:
    return batch_numbered(int(handle[0])).tensor(name)


@_dense.register_fake
def _(handle: Tensor, name: str, width: int, is_int: bool, device: torch.device) -> Tensor:
    dtype = torch.int64 if is_int else torch.float32
    return torch.empty(handle.shape[0] - 1, width, dtype=dtype, device=device)


@torch.library.custom_op("boxps::pull", mutates_args=())
def _pull(
    anchor: Tensor,
    handle: Tensor,
    request: str,
    slot_count: int,
    width: int,
    is_training: bool,
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    state = state_of(batch := batch_numbered(int(handle[0])))
    engine, slots, is_mean = json.loads(request)
    if engine != id(state.engine):
        raise StateError("this batch belongs to a pass of another BoxWrapper")
    pull = Pull(state.native, slots, None, False, is_training)
    values, pull, number = pull_values(batch, pull, None, dtype == torch.bfloat16)
    divisors = None
    if is_mean:
        lengths = gpu_tensors.count_keys(state.engine, state.native, slots, state.device)
        values /= (divisors := lengths.to(values).clamp(min=1)[..., None])
    return values, token_for(_Pulled(batch, pull, number, divisors))


@_pull.register_fake
def _(
    anchor: Tensor, handle: Tensor, request: str, slot_count: int, width: int, *rest: Any
) -> tuple[Tensor, Tensor]:
    shape = handle.shape[0] - 1, slot_count, width
    return torch.empty(shape, dtype=rest[-2], device=rest[-1]), blank_token()


@torch.library.custom_op("boxps::pull_backward", mutates_args=())
def _pull_backward(gradient: Tensor, token: Tensor) -> Tensor:
    """Puts the gradient on the tape. The anchor's, a zero, is what keeps this in the graph."""
    batch, pull, number, divisors = value_of(token)
    if number is not None:
        pending = state_of(batch).engine.tape.pending
        sink = gradient.new_empty(()).expand(gradient.shape)
        # A copy either way, since the graph uses the gradient's memory again.
        sink.grad = gradient.clone() if divisors is None else gradient / divisors
        if number in pending and (earlier := pending[number].sink.grad) is not None:
            sink.grad += earlier
        pending[number] = PendingGradient(batch, pull, sink)
    return torch.zeros((), dtype=torch.float32, device=_CPU)


@_pull_backward.register_fake
def _(gradient: Tensor, token: Tensor) -> Tensor:
    return torch.empty((), dtype=torch.float32, device=_CPU)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    save_token(ctx, output[1])


def _backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return _pull_backward(gradient.detach(), *ctx.saved_tensors), *[None] * 7


_pull.register_autograd(_backward, setup_context=_remember)
Compiler.is_compiling = torch.compiler.is_dynamo_compiling
Compiler.read_dense = _dense_in_graph
