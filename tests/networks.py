"""A user's network with all that makes a resume hard, and a log of two labels for it."""

import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import torch
from torch import nn
from torch.optim import lr_scheduler

from boxps.torch import Embedding

NOISY = f"{__file__}:Noisy"


class Noisy(nn.Module):
    """It draws from three generators, and has buffers. A price of 99 makes its loss infinite."""

    def __init__(self, dataset, *, hidden=8, dropout=0.3, fused=False):
        super().__init__()
        self.labels, self.dropout, self.fused = dataset.get_label_names(), dropout, fused
        self.rows = Embedding(dataset.box, ["user", "item"])
        self.first = nn.Linear(2 * self.rows.width + 1, hidden)
        self.last = nn.Linear(hidden, len(self.labels))
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, batch):
        price = batch.tensor("price")
        values = self.first(torch.cat([self.rows(batch).flatten(1), price], 1)).relu()
        if self.training and self.dropout:
            self.seen += 1
            values = nn.functional.dropout(values, self.dropout)
            values = values * (1 + (random.random() + np.random.rand()) / 10)  # noqa: NPY002
        logit = self.last(values) + 0 / (price - 99)
        if self.labels[0] not in batch:
            return {"pred": logit.sigmoid()}
        labels = torch.cat([batch.tensor(name) for name in self.labels], 1)
        loss = nn.functional.binary_cross_entropy_with_logits(logit, labels)
        return {"pred": logit.sigmoid(), "loss": loss}

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.05, fused=self.fused or None)
        stages = [
            lr_scheduler.LambdaLR(optimizer, lambda step: (1 + step) / 5),
            lr_scheduler.MultiStepLR(optimizer, [3, 11, 30], 0.7),
            lr_scheduler.CosineAnnealingLR(optimizer, 200),
        ]
        return optimizer, lr_scheduler.SequentialLR(optimizer, stages, [5, 40])


def joined_by_torch(embeddings, batch, width):
    """What `pull_joined` must equal."""
    with torch.autocast(batch.tensor("label").device.type, enabled=False):
        rows = torch.cat([embedding(batch).flatten(1) for embedding in embeddings.values()], 1)
    assert rows.dtype == torch.float32
    return nn.functional.pad(rows.bfloat16(), (0, width - rows.shape[1]))


def two_labels(count, seed):
    """A click follows the item, and a purchase the price."""
    dice = np.random.default_rng(seed)
    item, price = dice.integers(0, 20, count), dice.random(count).round(3)
    return pa.table(
        {
            "click": dice.random(count) < 0.1 + 0.7 * (item % 2),
            "user": dice.integers(0, 30, count),
            "buy": np.where(dice.random(count) < (1 - price) ** 2, 1, -1),
            "item": item,
            "price": price,
        }
    )


def write_days(folder, days=3, records=300):
    for day in range(1, days + 1):
        pyarrow.csv.write_csv(two_labels(records, day), str(Path(folder, f"2026010{day}.csv")))
