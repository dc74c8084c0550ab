"""The counterparts of `torch.nn.Embedding` and `torch.nn.EmbeddingBag`."""

import torch
from torch import Tensor
from torch.nn import functional

from boxps import _arguments
from boxps.config import Config
from boxps.torch._rows.module import TableModule, check_ids


class Embedding(TableModule):
    """As `torch.nn.Embedding`, but with no vocabulary size: an id gets its row at its first step.

    A `boxps.torch.SparseOptimizer` of the model trains the rows. In `eval()` mode, or if the module
    is frozen, an id that has no row reads zeros.

    Args:
        embedding_dim: The width of a row, from 1 to 1024.
        padding_idx: An id that never learns. It reads zeros, unless a row is loaded for it.
        config: How the table learns, forgets and is stored. The default has `eager_vectors=True`
            and `RowWiseAdaGrad(learning_rate=0.05, epsilon=1e-8)`.
    """

    def __init__(
        self, embedding_dim: int, *, padding_idx: int | None = None, config: Config | None = None
    ) -> None:
        super().__init__(embedding_dim, padding_idx, config)

    def forward(self, input: Tensor) -> Tensor:
        """The row of each id: a tensor of the input's shape, and then `embedding_dim`."""
        check_ids("input", input)
        rows = self._look_up(input.reshape(-1), None, self.padding_idx)
        return rows.view(*input.shape, self.embedding_dim)

    def extra_repr(self) -> str:
        """What `print(model)` shows of it."""
        return f"{self.embedding_dim}{_padding_of(self)}"


class EmbeddingBag(TableModule):
    """As `torch.nn.EmbeddingBag`, but with no vocabulary size. `Embedding` says more.

    Args:
        embedding_dim: The width of a row, from 1 to 1024.
        mode: `"sum"`, `"mean"` or `"max"`.
        include_last_offset: Whether `offsets` ends with the end of the last bag.
        padding_idx: An id that is left out of every bag.
        config: As for `Embedding`.
    """

    def __init__(
        self,
        embedding_dim: int,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        config: Config | None = None,
    ) -> None:
        super().__init__(embedding_dim, padding_idx, config)
        if mode not in ("sum", "mean", "max"):
            raise ValueError(f"mode must be 'sum', 'mean' or 'max', not {mode!r}")
        self.mode = mode
        self.include_last_offset = _arguments.flag("include_last_offset", include_last_offset)

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """[bags, embedding_dim], with zeros for an empty bag.

        Args:
            input: Flat ids, or a row of ids for each bag, or a jagged nested tensor.
            offsets: For flat ids, where each bag begins.
            per_sample_weights: A factor for each id, if the mode is `"sum"`.
        """
        check_ids("input", input)
        weights = per_sample_weights
        if weights is not None and weights.shape != input.shape:
            raise ValueError(
                f"per_sample_weights must have the shape of the input, {list(input.shape)}, not "
                f"{list(weights.shape)}"
            )
        if weights is not None and self.mode != "sum":
            raise NotImplementedError(f"per_sample_weights needs mode='sum', not {self.mode!r}")
        ids, starts = self._flatten(input, offsets)
        if weights is not None:
            weights = weights.values() if weights.is_nested else weights.reshape(-1)
        if weights is not None or self.mode == "max":
            return self._pool_in_torch(ids, starts, weights)
        sums = self._look_up(ids, starts, self.padding_idx)
        if self.mode == "sum":
            return sums
        bounds = torch.cat([starts, starts.new_full((1,), ids.shape[0])])
        if self.padding_idx is not None:
            bounds = functional.pad((ids != self.padding_idx).cumsum(0), (1, 0))[bounds]
        return sums / bounds.diff().clamp(min=1)[:, None]

    def extra_repr(self) -> str:
        """What `print(model)` shows of it."""
        return f"{self.embedding_dim}, mode={self.mode!r}{_padding_of(self)}"

    def _flatten(self, input: Tensor, offsets: Tensor | None) -> tuple[Tensor, Tensor]:
        """The ids, and where each bag starts, as int64 on the module's device."""
        if input.dim() not in (1, 2):
            raise ValueError(f"input must have 1 or 2 dimensions, not {input.dim()}")
        if (offsets is None) != (input.dim() == 2):
            raise ValueError("flat ids need offsets, and an input of 2 dimensions takes none")
        device = self.anchor.device
        if input.is_nested:
            input, starts = input.values(), input.offsets()[:-1]  # type: ignore[attr-defined]
        elif offsets is None:
            starts = torch.arange(input.shape[0], device=device) * input.shape[1]
        else:
            check_ids("offsets", offsets)
            if offsets.dim() != 1 or offsets.shape[0] < self.include_last_offset:
                raise ValueError(f"offsets cannot have the shape {list(offsets.shape)}")
            starts = offsets[:-1] if self.include_last_offset else offsets
            # A compiled graph cannot read it, and takes it for the number of ids.
            if self.include_last_offset and not torch.compiler.is_compiling():
                if not 0 <= (end := int(offsets[-1])) <= len(input):
                    raise ValueError(f"offsets end at {end}, but there are {len(input)} ids")
                input = input[:end]
        return input.reshape(-1).to(device, torch.int64), starts.to(device, torch.int64)

    def _pool_in_torch(self, ids: Tensor, starts: Tensor, weights: Tensor | None) -> Tensor:
        """These modes need each id's own row, for their gradients."""
        rows = self._look_up(ids, None, self.padding_idx)
        count = ids.shape[0]
        places = torch.arange(count, device=ids.device)
        padding = None
        if self.padding_idx is not None:
            rows = functional.pad(rows, (0, 0, 1, 0))
            places = (places + 1).where(ids != self.padding_idx, padding := 0)
        return functional.embedding_bag(
            places,
            rows,
            starts,
            mode=self.mode,
            per_sample_weights=None if weights is None else weights[:count],
            padding_idx=padding,
        )


def _padding_of(module: TableModule) -> str:
    return "" if module.padding_idx is None else f", padding_idx={module.padding_idx}"
