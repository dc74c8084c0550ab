"""PaddleBox's dense layers. A function takes its weights, and a module owns them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from boxps import _arguments

Activation = str | Callable[[Tensor], Tensor] | None

_ACTIVATIONS = {"relu": torch.relu, "sigmoid": torch.sigmoid, "tanh": torch.tanh}


def rank_attention(
    input: Tensor,
    rank_offset: Any,
    rank_param: Tensor,
    max_rank: int = 3,
    max_size: int = 0,
    *,
    input_grad: bool = False,
) -> Tensor:
    """For each ranked record, sums its page view's ranked inputs, each times a matrix of its own.

    The matrix is chosen by the two records' ranks. A record that is not ranked gives zeros.

    Args:
        input: [B, d].
        rank_offset: [B, 1 + 2 * max_rank], as a batch of page views has it.
        rank_param: [max_rank * max_rank * d, h]: one block [d, h] for each pair of ranks.
        max_size: Has no effect, as in PaddleBox.
        input_grad: Whether `input` gets its gradient. In PaddleBox it does not, by default.

    Returns:
        [B, h].
    """
    ranks = _arguments.integer("max_rank", max_rank, 1)
    # The indices are worked out where the matrix is: on the CPU, no GPU has to wait for them.
    matrix = torch.as_tensor(rank_offset).long()
    if input.ndim != 2 or matrix.shape != (len(input), 1 + 2 * ranks):
        raise ValueError(
            f"input must be [B, d] and rank_offset [B, {1 + 2 * ranks}] for max_rank {ranks}, but "
            f"they are {list(input.shape)} and {list(matrix.shape)}"
        )
    records, width = input.shape
    if rank_param.ndim != 2 or len(rank_param) != ranks * ranks * width:
        wanted = ranks * ranks * width
        shape = list(rank_param.shape)
        raise ValueError(f"rank_param must be [max_rank * max_rank * d = {wanted}, h], not {shape}")
    own, others, rows = matrix[:, :1], matrix[:, 1::2], matrix[:, 2::2]
    is_pair = (own >= 1) & (others >= 1)
    if (is_pair & ((own > ranks) | (others > ranks) | (rows < 0) | (rows >= records))).any():
        raise ValueError(f"rank_offset has a rank above {ranks}, or a row outside the batch")
    # Each neighbour goes into its pair's block of a wide row, so one product serves all ranks.
    firsts = torch.arange(records, device=matrix.device)[:, None] * ranks * ranks
    places = (firsts + (own - 1) * ranks + others - 1)[is_pair].to(input.device)
    sources = rows[is_pair].to(input.device)
    neighbours = (input if input_grad else input.detach()).index_select(0, sources)
    blocks = input.new_zeros(records * ranks * ranks, width).index_add(0, places, neighbours)
    return blocks.view(records, len(rank_param)) @ rank_param


def batch_fc(input: Tensor, weight: Tensor, bias: Tensor, act: Activation = None) -> Tensor:
    """A linear layer of its own for each of S slots: `act(input[s] @ weight[s] + bias[s])`.

    Args:
        input: [S, B, d].
        weight: [S, d, h].
        bias: [S, h].
        act: `"relu"`, `"sigmoid"`, `"tanh"`, or a function.
    """
    if isinstance(act, str) and act not in _ACTIVATIONS:
        raise ValueError(f"act must be a function or one of {', '.join(_ACTIVATIONS)}, not {act!r}")
    fits = input.ndim == weight.ndim == 3 and input.shape[::2] == weight.shape[:2]
    if not fits or bias.shape != weight.shape[::2]:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (input, weight, bias))
        raise ValueError(f"batch_fc takes shapes [S, B, d], [S, d, h] and [S, h], not {shapes}")
    output = torch.baddbmm(bias[:, None], input, weight)
    if act is None:
        return output
    return _ACTIVATIONS[act](output) if isinstance(act, str) else act(output)


def _uniform(inputs: int, *shape: int) -> nn.Parameter:
    """As `nn.Linear` starts a layer with that many inputs."""
    return nn.Parameter(torch.empty(shape).uniform_(-1, 1) * inputs**-0.5)


class RankAttention(nn.Module):
    """`rank_attention` with its `rank_param`, from [B, in_features] to [B, out_features]."""

    def __init__(
        self, in_features: int, out_features: int, *, max_rank: int = 3, input_grad: bool = False
    ) -> None:
        super().__init__()
        self._max_rank = _arguments.integer("max_rank", max_rank, 1)
        self._input_grad = input_grad
        inputs = max_rank * _arguments.integer("in_features", in_features, 1)
        self.rank_param = _uniform(inputs, max_rank * inputs, out_features)

    def forward(self, input: Tensor, rank_offset: Any) -> Tensor:
        """`rank_offset` is the matrix of the input's batch of page views."""
        weights = self.rank_param
        return rank_attention(
            input, rank_offset, weights, self._max_rank, input_grad=self._input_grad
        )


class BatchFC(nn.Module):
    """`batch_fc` with its weights, from [slots, B, in_features] to [slots, B, out_features]."""

    def __init__(
        self, slots: int, in_features: int, out_features: int, *, act: Activation = None
    ) -> None:
        super().__init__()
        inputs = _arguments.integer("in_features", in_features, 1)
        self.weight = _uniform(inputs, slots, inputs, out_features)
        self.bias = _uniform(inputs, slots, out_features)
        self._act = act

    def forward(self, input: Tensor) -> Tensor:
        """Applies each slot's own layer to its rows."""
        return batch_fc(input, self.weight, self.bias, self._act)
