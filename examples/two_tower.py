r"""A two-tower model for retrieval. Run as a script, it exports the item vectors by their ids.

python examples/make_logs.py
boxps train train.csv --test test.csv --label click --categories user,item \
    --model examples/two_tower.py:TwoTower --config examples/vectors.toml --out towers
python examples/two_tower.py towers items.csv vectors.parquet
"""

import sys

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

import boxps
import boxps.torch
from boxps.trainer import Trainer


def tower(box: boxps.BoxWrapper, slots: list[str], width: int) -> nn.Module:
    rows = boxps.torch.Embedding(box, slots)
    return nn.Sequential(rows, nn.Flatten(), nn.Linear(len(slots) * rows.width, width))


class TwoTower(nn.Module):
    def __init__(self, dataset: boxps.BoxPSDataset, *, width: int = 16) -> None:
        super().__init__()
        assert dataset.box is not None
        self.users = tower(dataset.box, ["user"], width)
        self.items = tower(dataset.box, ["item"], width)

    def forward(self, batch: boxps.Batch) -> dict[str, Tensor]:
        logit = (self.users(batch) * self.items(batch)).sum(1, keepdim=True)
        outputs = {"pred": logit.float().sigmoid()}
        if "click" in batch:
            outputs["loss"] = binary_cross_entropy_with_logits(logit, batch.tensor("click"))
        return outputs

    def configure_optimizers(self) -> torch.optim.Adam:
        return torch.optim.Adam(self.parameters(), 0.01)


def item_vectors(run: str, catalogue: pa.Table) -> pa.Table:
    """The table has only the hashes of ids, so the ids come from a catalogue."""
    trainer = Trainer.load(run, model=TwoTower)
    model = trainer.model
    assert isinstance(model, TwoTower)
    model.eval()
    trainer.box.set_test_mode(True)
    data = boxps.BoxPSDataset(trainer.box)
    data.set_use_var([it for it in trainer.dataset().get_feature_slots() if it.name == "item"])
    data.set_arrow(catalogue)
    with torch.no_grad():
        vectors = torch.cat([model.items(batch) for _ in data.passes(1 << 20) for batch in data])
    column = pa.FixedSizeListArray.from_arrays(vectors.flatten().numpy(), vectors.shape[1])
    return pa.table({"item": catalogue["item"], "vector": column})


if __name__ == "__main__":
    run, catalogue, output = sys.argv[1:]
    pyarrow.parquet.write_table(item_vectors(run, pyarrow.csv.read_csv(catalogue)), output)
