"""PaddleBox's production loop: each pass trains a join network, and then an update network.

    python examples/join_and_update.py

The join network is the one that would serve. It sees whole page views, and each key's counts of
shows and clicks. The update network sees single records, and is the only one to train the table.
The searches are made up, and are written to a temporary folder.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor, nn

import boxps
from boxps.torch import DataNorm, RankAttention, fused_seqpool_cvm

JOIN, UPDATE = 1, 0
DIM = 4
SLOTS = [boxps.Slot("label", "float32", dense=1), boxps.Slot("query"), boxps.Slot("ad")]
SEARCHES = 10_000


def write_searches(path: Path, number: int) -> Path:
    """Each search shows three ads. Lower ads, and those beside better ones, get fewer clicks."""
    random = np.random.default_rng(number)
    appeal = np.random.default_rng(99).normal(size=200)
    with path.open("w") as file:
        for search in range(number * SEARCHES, (number + 1) * SEARCHES):
            query = random.integers(1, 50)
            ads = random.integers(0, 200, 3)
            logits = 2 * appeal[ads] - 0.7 * appeal[ads].sum() - 0.6 * np.arange(3) - 1
            clicks = random.random(3) < 1 / (1 + np.exp(-logits))
            for rank, ad, click in zip((1, 2, 3), ads, clicks, strict=True):
                logkey = f"{0:011x}{222:03x}{rank:02x}{search:016x}"
                file.write(f"1 {logkey} 1 {click:d} 1 {query} 1 {1000 + ad}\n")
    return path


def pool(batch: boxps.Batch, use_cvm: bool) -> Tensor:
    label = batch.tensor("label")
    cvm = torch.cat([torch.ones_like(label), label], 1)
    slots = [batch["query"], batch["ad"]]
    return torch.cat(fused_seqpool_cvm(slots, "sum", cvm, use_cvm=use_cvm), 1)


def outputs(logit: Tensor, batch: boxps.Batch) -> dict[str, Tensor]:
    loss = nn.functional.binary_cross_entropy_with_logits(logit, batch.tensor("label"))
    return {"loss": loss, "pred": logit.float().sigmoid()}


class Join(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        width = 2 * (DIM + 3)
        self.norm = DataNorm(width, summary_decay_rate=0.9, batch_size=1, batch_square=1)
        self.attention = RankAttention(width, 8)
        self.layers = nn.Sequential(nn.Linear(width + 8, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, batch: boxps.Batch) -> dict[str, Tensor]:
        own = self.norm(pool(batch, use_cvm=True))
        page = self.attention(own, batch["rank_offset"])
        return outputs(self.layers(torch.cat([own, page], 1)), batch)


class Update(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2 * (DIM + 1), 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, batch: boxps.Batch) -> dict[str, Tensor]:
        return outputs(self.layers(pool(batch, use_cvm=False)), batch)


def preloading(box: boxps.BoxWrapper, path: Path) -> boxps.BoxPSDataset:
    data = boxps.BoxPSDataset(box)
    data.set_use_var(SLOTS)
    data.set_filelist([path])
    data.set_parse_logkey(True)
    data.set_enable_pv_merge(True)
    data.set_rank_offset("rank_offset")
    data.set_pv_batch_size(64)
    data.set_batch_size(128)
    data.set_date("20260101")
    data.preload_into_memory()
    return data


def main(folder: Path) -> None:
    torch.manual_seed(0)
    files = [write_searches(folder / f"pass-{number}.txt", number) for number in range(3)]

    box = boxps.BoxWrapper(DIM)
    box.initialize_gpu_and_load_model("", [6001, 6002], [], "")
    box.init_metric("AucCalculator", "join", "label", "pred", "", "", JOIN, "", 1_000_000)
    box.init_metric("AucCalculator", "update", "label", "pred", "", "", UPDATE, "", 1_000_000)
    join, update = Join(), Update()
    join_optimizer = torch.optim.Adam(join.parameters(), 0.01)
    update_optimizer = torch.optim.Adam(update.parameters(), 0.01)

    upcoming = preloading(box, files[0])
    for number in range(1, len(files) + 1):
        data = upcoming
        data.wait_preload_done()
        data.preprocess_instance()
        data.begin_pass()
        if number < len(files):
            upcoming = preloading(box, files[number])

        page_views = data.get_pv_data_size()
        boxps.train_from_dataset(join, data, join_optimizer, update_sparse=False)
        box.flip_phase()
        data.postprocess_instance()
        boxps.train_from_dataset(update, data, update_optimizer)
        box.flip_phase()

        data.end_pass(True)
        data.release_memory()
        box.save_delta(folder / f"delta-{number}", tensors=boxps.torch.state_tensors(join))
        scores = (f"{name} AUC {box.get_metric_msg(name)[0]:.4f}" for name in box.metrics)
        print(f"pass {number}: {page_views} page views,", ", ".join(scores))

    print(f"{box.table.to_arrow()['show'].to_numpy().sum():.0f} shows")
    networks = torch.nn.ModuleList([join, update])
    box.shrink_table()
    box.save_base(
        folder / "batch", folder / "base", "20260102", tensors=boxps.torch.state_tensors(networks)
    )
    box.finalize()


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        main(Path(temporary))
