"""Whole passes of a DNN from a Parquet file, with Adam and an AUC, on boxps and on its peers.

Each pass reads the file again. The first creates the rows, and is reported apart.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow.parquet as pq
import torch
from torch import nn

import boxps
from boxps.torch import DNN

from .peers import HIDDEN, TABLES, Table, dense_step, perceptron
from .workload import DENSE_COLUMNS, DENSE_NAMES, SLOT_NAMES, SLOTS, Figures, seconds, torch_device

DIM = 16
LATER_PASSES = 3
AUC_BUCKETS = 1_000_000

Stages = dict[str, Callable[[], object]]


def time_passes(stages: Stages, records: int, device: torch.device) -> dict[str, float]:
    first, *later = (
        {name: seconds(stage, device) for name, stage in stages.items()}
        for _ in range(1 + LATER_PASSES)
    )
    whole = median(sum(times.values()) for times in later)
    by_stage = {f"{name}_s": median(times[name] for times in later) for name in stages}
    totals = {
        "first_pass_s": sum(first.values()),
        "pass_s": whole,
        "records_per_s": records / whole,
    }
    return by_stage | totals


def time_boxps(path: Path, records: int, batch_size: int, device_name: str) -> Figures:
    box = boxps.BoxWrapper(DIM, device=device_name)
    box.init_metric("AucCalculator", "auc")
    device, data = torch_device(box.device), boxps.BoxPSDataset(box)
    data.set_filelist([path])
    data.update_settings(label="label", dense=DENSE_NAMES, keys=SLOT_NAMES, batch_size=batch_size)
    torch.manual_seed(0)
    model = DNN(data, hidden=HIDDEN).to(device)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    reports = []

    def load() -> None:
        data.release_memory()
        data.load_into_memory()
        data.local_shuffle()

    def sweep() -> None:
        reports.append(boxps.train_from_dataset(model, data, optimizer))

    stages = {
        "load": load,
        "begin_pass": data.begin_pass,
        "sweep": sweep,
        "end_pass": data.end_pass,
    }
    figures, last = time_passes(stages, records, device), reports[-1]
    auc = box.get_metric_msg("auc").auc
    box.finalize()
    return figures | {
        "auc": auc,
        "step_ms": 1e3 * figures["sweep_s"] / last.batches,
        "host_ms_by_stage": {name: 1e3 * s / last.batches for name, s in last.seconds.items()},
    }


def time_dense_part(records: int, batch_size: int, device: torch.device) -> float:
    step = dense_step(SLOTS * (1 + DIM) + DENSE_COLUMNS, batch_size, device)

    def sweep() -> None:
        for _ in range(records // batch_size):
            step()

    return time_passes({"sweep": sweep}, records, device)["sweep_s"]


def time_peer(
    table: Table, path: Path, records: int, batch_size: int, device: torch.device
) -> dict[str, float]:
    """The pass is on the device, is shuffled there, and no step reads the loss or the AUC."""
    model = perceptron(SLOTS * DIM + DENSE_COLUMNS, device)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    offsets = torch.arange(batch_size * SLOTS + 1, device=device)
    histogram = torch.zeros(2 * AUC_BUCKETS, device=device)
    ones, loaded = torch.ones(batch_size, device=device), []

    def load() -> None:
        loaded.clear()
        columns, order = pq.read_table(path), torch.randperm(records, device=device)
        for names in (SLOT_NAMES, DENSE_NAMES, ["label"]):
            values = torch.from_numpy(np.stack([columns[name].to_numpy() for name in names]))
            loaded.append(values.to(device).T.index_select(0, order).split(batch_size))

    def sweep() -> None:
        for keys, dense, labels in zip(*loaded, strict=True):
            optimizer.zero_grad()
            rows = table.pool(keys.flatten(), offsets).view(batch_size, -1)
            logits = model(torch.cat([rows, dense], 1))
            nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
            optimizer.step()
            table.step()
            buckets = (logits.detach().sigmoid() * (AUC_BUCKETS - 1) + labels * AUC_BUCKETS).long()
            histogram.index_add_(0, buckets.flatten(), ones)

    with torch.sparse.check_sparse_tensor_invariants(False):
        return time_passes({"load": load, "sweep": sweep}, records, device)


def measure_job(path: Path, batch_size: int, device_name: str, rows: int) -> Iterator[Figures]:
    """The peers' tables have `rows` rows. With 0, only boxps is timed."""
    records, device = pq.read_metadata(path).num_rows, torch_device(device_name)
    yield (own := time_boxps(path, records, batch_size, device_name))
    if not rows:
        return
    dense = time_dense_part(records, batch_size, device)
    yield {"dense_part_sweep_s": dense, "sweep_share_of_dense_part": dense / own["sweep_s"]}
    for name, make in TABLES.items():
        peer = time_peer(make(rows, DIM, device), path, records, batch_size, device)
        yield {
            name: peer,
            f"sweep_over_{name}": peer["sweep_s"] / own["sweep_s"],
            f"pass_over_{name}": peer["pass_s"] / own["pass_s"],
        }
