r"""DLRM (Naumov et al., 2019), laid out as TorchRec's is, for any columns of one width.

python examples/make_logs.py
boxps train train.csv --test test.csv --label click --dense price --ignore buy,history \
    --model examples/dlrm.py:DLRM --dim 16 --config examples/vectors.toml --out dlrm
boxps predict dlrm test.csv --output scores.txt
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

import boxps
import boxps.torch


def layers(*widths: int) -> nn.Sequential:
    parts = (part for shape in pairwise(widths) for part in (nn.Linear(*shape), nn.ReLU(True)))
    return nn.Sequential(*parts)


class DLRM(nn.Module):
    pairs: Tensor

    def __init__(
        self,
        dataset: boxps.BoxPSDataset,
        *,
        bottom: Sequence[int] = (64,),
        hidden: Sequence[int] = (256, 128),
    ) -> None:
        super().__init__()
        assert dataset.box is not None
        (self.label,) = dataset.get_label_names()
        slots = dataset.get_feature_slots()
        self.dense = [slot.name for slot in slots if slot.dense]
        if not self.dense:
            raise ValueError("DLRM needs a column of numbers; name it with --dense")
        # This stands where TorchRec has its EmbeddingBagCollection.
        self.rows = boxps.torch.Embedding(dataset.box)
        dim = self.rows.width - 1
        vectors = 1 + len(slots) - len(self.dense)
        first, second = torch.triu_indices(vectors, vectors, 1)
        self.register_buffer("pairs", first * vectors + second, persistent=False)
        self.bottom = layers(sum(slot.dense or 0 for slot in slots), *bottom, dim)
        self.top = layers(dim + len(self.pairs), *hidden).append(nn.Linear(hidden[-1], 1))

    def forward(self, batch: boxps.Batch) -> dict[str, Tensor]:
        dense = self.bottom(torch.cat([batch.tensor(name) for name in self.dense], 1))
        # A row starts with a scalar weight, which DLRM has no use for.
        vectors = torch.cat([dense[:, None], self.rows(batch)[..., 1:]], 1)
        products = (vectors @ vectors.transpose(1, 2)).flatten(1)
        pairs = products.gather(1, self.pairs.expand(len(products), -1))
        logit = self.top(torch.cat([dense, pairs], 1))
        outputs = {"pred": logit.float().sigmoid()}
        if self.label in batch:
            outputs["loss"] = binary_cross_entropy_with_logits(logit, batch.tensor(self.label))
        return outputs
