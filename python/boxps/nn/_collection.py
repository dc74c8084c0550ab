"""The counterpart of TorchRec's `EmbeddingBagCollection`."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from boxps import _arguments
from boxps.config import Config
from boxps.nn._modules import EmbeddingBag
from boxps.torch._rows.module import DEFAULT_CONFIG

_MODES = {"SUM": "sum", "MEAN": "mean"}
_DTYPES = {"FP32": "float32", "FP16": "float16"}


class EmbeddingBagCollection(nn.Module):
    """As TorchRec's: a `KeyedJaggedTensor` goes in, and a `KeyedTensor` comes out.

    Each table is an `EmbeddingBag` in `embedding_bags`. `num_embeddings` limits nothing.

    Args:
        tables: TorchRec's `EmbeddingBagConfig`s.
        is_weighted: Whether the features' weights multiply their rows.
        device: Where the results go. The rows stay on the host.
        config: For all the tables. By default, that of `Embedding`, with each table's own
            `data_type` and `weight_init_max`.
    """

    def __init__(
        self,
        tables: Iterable[Any],
        is_weighted: bool = False,
        device: torch.device | str | None = None,
        *,
        config: Config | None = None,
    ) -> None:
        super().__init__()
        self._is_weighted = _arguments.flag("is_weighted", is_weighted)
        self._tables = _arguments.items("tables", tables)
        self.embedding_bags = nn.ModuleDict()
        for table in self._tables:
            if not hasattr(table, "pooling"):
                raise TypeError(
                    f"a table must be an EmbeddingBagConfig, not {type(table).__name__}"
                )
            if table.name in self.embedding_bags:
                raise ValueError(f"two tables are named {table.name!r}")
            table.feature_names = table.feature_names or [table.name]
            self.embedding_bags[table.name] = EmbeddingBag(
                table.embedding_dim,
                mode=_choose(table, "pooling", _MODES),
                include_last_offset=True,
                config=config or config_for(table),
            )
        self._features = [list(table.feature_names) for table in self._tables]
        uses = Counter(feature for features in self._features for feature in features)
        outputs = [(feature, table) for table in self._tables for feature in table.feature_names]
        self._keys = [f"{name}@{table.name}" if uses[name] > 1 else name for name, table in outputs]
        self._widths = [table.embedding_dim for _, table in outputs]
        if device is not None:
            self.to(device)

    def forward(self, features: Any) -> Any:
        """The pooled rows of every feature of every table, side by side."""
        from torchrec import KeyedTensor

        by_name = features.to_dict()
        inverse = features.inverse_indices_or_none()
        pooled = []
        for bag, names in zip(self.embedding_bags.values(), self._features, strict=True):
            for name in names:
                feature = by_name[name]
                weights = feature.weights() if self._is_weighted else None
                rows = bag(feature.values(), feature.offsets(), weights).float()
                if inverse is not None:
                    rows = rows.index_select(0, inverse[1][inverse[0].index(name)])
                pooled.append(rows)
        return KeyedTensor(self._keys, self._widths, torch.cat(pooled, 1))

    def embedding_bag_configs(self) -> list[Any]:
        """The `tables` that it was given."""
        return self._tables

    def is_weighted(self) -> bool:
        """As it was given."""
        return self._is_weighted

    @property
    def device(self) -> torch.device:
        """Where the results go."""
        return next(self.parameters()).device


def config_for(table: Any) -> Config:
    dtype = _choose(table, "data_type", _DTYPES)
    return replace(DEFAULT_CONFIG, dtype=dtype, initial_range=abs(table.get_weight_init_max()))


def _choose(table: Any, setting: str, known: dict[str, str]) -> str:
    if (name := getattr(table, setting).name) not in known:
        raise ValueError(
            f"table {table.name!r} has the {setting} {name}, but only {' and '.join(known)} can be "
            "trained"
        )
    return known[name]
