r"""A multi-gate mixture of experts (Ma et al., 2018), for any columns and labels.

python examples/make_logs.py
boxps train train.csv --test test.csv --label click,buy --dense price --ignore history \
    --model examples/mmoe.py:MMoE --model-option experts=3 --config examples/vectors.toml --out mmoe
boxps importance mmoe test.csv --model examples/mmoe.py:MMoE --label buy
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

import boxps
import boxps.torch


class MMoE(nn.Module):
    def __init__(self, dataset: boxps.BoxPSDataset, *, experts: int = 4, hidden: int = 32) -> None:
        super().__init__()
        assert dataset.box is not None
        self.labels = dataset.get_label_names()
        slots = dataset.get_feature_slots()
        self.dense = [slot.name for slot in slots if slot.dense]
        self.rows = boxps.torch.Embedding(dataset.box)
        inputs = sum(slot.dense or self.rows.width for slot in slots)
        self.experts = nn.ModuleList(nn.Linear(inputs, hidden) for _ in range(experts))
        self.gates = nn.ModuleList(nn.Linear(inputs, experts) for _ in self.labels)
        self.towers = nn.ModuleList(nn.Linear(hidden, 1) for _ in self.labels)

    def forward(self, batch: boxps.Batch) -> dict[str, Tensor]:
        inputs = torch.cat([self.rows(batch).flatten(1), *map(batch.tensor, self.dense)], 1)
        opinions = torch.stack([expert(inputs).relu() for expert in self.experts], 1)
        mixtures = ((gate(inputs).softmax(1)[..., None] * opinions).sum(1) for gate in self.gates)
        logits = torch.cat([tower(it) for tower, it in zip(self.towers, mixtures, strict=True)], 1)
        outputs = {"pred": logits.float().sigmoid()}  # [B, labels]
        if self.labels[0] in batch:
            labels = torch.cat([batch.tensor(name) for name in self.labels], 1)
            outputs["loss"] = binary_cross_entropy_with_logits(logits, labels) * len(self.labels)
        return outputs

    def configure_optimizers(self) -> torch.optim.Adam:
        return torch.optim.Adam(self.parameters(), 0.01)
