"""Trains a PyTorch network of your own, tests it, and asks which slots it needs.

    python examples/custom_model.py

The clicks are made up, with planted effects, and are written to a temporary folder.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn

import boxps
from boxps.torch import Embedding
from boxps.trainer import _synthetic as synthetic  # The demo's data, in place of your logs.


class Network(nn.Module):
    def __init__(self, box: boxps.BoxWrapper, slots: list[str]) -> None:
        super().__init__()
        self.embedding = Embedding(box, slots)
        width = len(slots) * self.embedding.width
        self.layers = nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, batch: boxps.Batch) -> dict[str, Tensor]:
        logit = self.layers(self.embedding(batch).flatten(1))
        loss = nn.functional.binary_cross_entropy_with_logits(logit, batch.tensor("label"))
        return {"loss": loss, "pred": logit.sigmoid()}


def main(folder: Path) -> None:
    torch.manual_seed(0)
    *training_days, test_day = synthetic.write_days(folder, days=4, records=100_000, seed=0)

    config = boxps.Config(optimizer=boxps.optim.Ftrl(learning_rate=0.1), initial_range=0.1)
    box = boxps.BoxWrapper(8, config=config)
    box.init_metric("AucCalculator", "auc")
    data = boxps.BoxPSDataset(box)
    data.init(use_var=synthetic.SLOTS, batch_size=512)
    model = Network(box, [slot.name for slot in synthetic.SLOTS[1:]])
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)

    # Each pass trains while the next is read.
    data.set_filelist(training_days)
    for _ in data.passes(100_000):
        boxps.train_from_dataset(model, data, optimizer)
        print(f"train AUC {box.get_metric_msg('auc')[0]:.4f}")

    data.set_filelist([test_day])
    data.load_into_memory()
    data.begin_pass()
    boxps.infer_from_dataset(model, data)
    print(f"test AUC {box.get_metric_msg('auc')[0]:.4f}")
    for slot in boxps.slot_importance(model, data):
        print(f"{slot.name} is worth {slot.auc_loss:.4f} +- {slot.error:.4f}")
    data.end_pass()


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        main(Path(temporary))
