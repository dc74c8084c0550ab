r"""Attention over a user's history, as in DIN (Zhou et al., 2018).

python examples/make_logs.py
boxps train train.csv --test test.csv --label click --categories item --split history=^ \
    --share history=item --model examples/din.py:DIN --model-option hidden=32 --out din
boxps predict din test.csv --output scores.txt
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

import boxps
import boxps.torch


class DIN(nn.Module):
    def __init__(self, dataset: boxps.BoxPSDataset, *, hidden: int = 64) -> None:
        super().__init__()
        assert dataset.box is not None
        self.item = boxps.torch.Embedding(dataset.box, ["item"])
        self.history = boxps.torch.Embedding(dataset.box, ["history"], pooling=None)
        width = self.item.width
        self.attention = nn.Sequential(nn.Linear(3 * width, 16), nn.ReLU(), nn.Linear(16, 1))
        self.head = nn.Sequential(
            nn.Linear(3 * width, hidden), nn.ReLU(), nn.Dropout(0.1), nn.Linear(hidden, 1)
        )

    def forward(self, batch: boxps.Batch) -> dict[str, Tensor]:
        item = self.item(batch)  # [B, 1, width]
        seen, is_real = self.history(batch)["history"].padded(20, keep="last")  # [B, 20, width]
        pairs = torch.cat([seen, item.expand_as(seen), seen * item], 2)
        weights = self.attention(pairs).sigmoid() * is_real[..., None]
        interest, item = (weights * seen).sum(1), item[:, 0]
        logit = self.head(torch.cat([interest, item, interest * item], 1))
        outputs = {"pred": logit.float().sigmoid()}
        if "click" in batch:
            outputs["loss"] = binary_cross_entropy_with_logits(logit, batch.tensor("click"))
        return outputs

    def configure_optimizers(self) -> tuple[torch.optim.Adam, torch.optim.lr_scheduler.LinearLR]:
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=50)
        return optimizer, warm_up
