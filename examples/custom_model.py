"""Trains a PyTorch network of your own, tests it, and asks which slots it needs.

    python examples/custom_model.py

The clicks are made up, with planted effects, and are written to a temporary folder.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor, nn

import boxps
from boxps.torch import Embedding

# Each slot's number of ids, and the standard deviation of an id's effect on the logit.
SLOTS = {"user": (5000, 0.2), "ad": (300, 1.0), "site": (50, 0.5)}


class Network(nn.Module):
    def __init__(self, box: boxps.BoxWrapper, slots: list[str]) -> None:
        super().__init__()
        self.embedding = Embedding(box, slots)
        width = len(slots) * self.embedding.width
        self.layers = nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, batch: boxps.Batch) -> dict[str, Tensor]:
        logit = self.layers(self.embedding(batch).flatten(1))
        loss = nn.functional.binary_cross_entropy_with_logits(logit, batch.tensor("label"))
        return {"loss": loss, "pred": logit.float().sigmoid()}


def write_clicks(path: Path, records: int, day: int) -> Path:
    """A CSV in place of your own logs. An id has the same effect on every day."""
    effects = np.random.default_rng(0)
    rng = np.random.default_rng(day)
    ids = [rng.integers(count, size=records) for count, _ in SLOTS.values()]
    tables = [effects.normal(0, spread, count) for count, spread in SLOTS.values()]
    logit = sum(table[column] for table, column in zip(tables, ids, strict=True)) - 2
    rows = np.column_stack([rng.logistic(size=records) < logit, *ids])
    np.savetxt(path, rows, "%d", ",", header=",".join(["label", *SLOTS]), comments="")
    return path


def main(folder: Path) -> None:
    torch.manual_seed(0)
    *training_days, test_day = (write_clicks(folder / f"{n}.csv", 50_000, n) for n in range(1, 5))

    config = boxps.Config(optimizer=boxps.optim.Ftrl(learning_rate=0.1), initial_range=0.1)
    box = boxps.BoxWrapper(8, config=config)
    box.init_metric("AucCalculator", "auc")
    data = boxps.BoxPSDataset(box)
    data.init(label="label", batch_size=512)
    model = Network(box, list(SLOTS))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)

    # Each pass trains while the next is read.
    data.set_filelist(training_days)
    for _ in data.passes(50_000):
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
