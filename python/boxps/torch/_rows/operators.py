"""A module's lookup and its backward pass as torch operators, which `torch.compile` can hold."""

from typing import Any

import torch
from torch import Tensor

from boxps.torch._rows.table import table_numbered
from boxps.torch._tokens import blank_token, save_token, token_for, value_of


@torch.library.custom_op("boxps::lookup", mutates_args=())
def lookup(
    anchor: Tensor,
    ids: Tensor,
    starts: Tensor | None,
    table: int,
    width: int,
    padding: int | None,
    is_training: bool,
    is_compiled: bool,
) -> tuple[Tensor, Tensor]:
    """The rows or their sums, and a token of where they were found."""
    own = table_numbered(table)
    own.writes.check()
    if is_training:
        own.shard_if_due()
    sums, found = own.rows.pull(ids, starts, padding, is_training)
    return sums, token_for((own, found))


@lookup.register_fake
def _(
    anchor: Tensor, ids: Tensor, starts: Tensor | None, table: int, width: int, *_: Any
) -> tuple[Tensor, Tensor]:
    rows = (ids if starts is None else starts).shape[0]
    return anchor.new_empty(rows, width), blank_token()


@torch.library.custom_op("boxps::lookup_backward", mutates_args=())
def _lookup_backward(gradient: Tensor, token: Tensor, is_compiled: bool) -> Tensor:
    """Leaves the gradient with the table, and returns the anchor's."""
    table, found = value_of(token)
    # A compiled graph uses the gradient's memory again.
    probe: Tensor = table.pending.record(table.rows.gradient(found, gradient, is_compiled))
    return probe


@_lookup_backward.register_fake
def _(gradient: Tensor, token: Tensor, is_compiled: bool) -> Tensor:
    return gradient.new_empty(2)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    save_token(ctx, output[1])
    ctx.is_compiled = inputs[-1]


def _backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return _lookup_backward(gradient.detach(), *ctx.saved_tensors, ctx.is_compiled), *[None] * 7


lookup.register_autograd(_backward, setup_context=_remember)
