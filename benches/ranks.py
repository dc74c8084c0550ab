"""Measures several ranks on one machine. Each figure is a ratio within one run, or a size."""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import pyarrow.csv
import torch
import torch.distributed as dist
from tables import CATEGORIES, clicks

import boxps
from boxps._model import defaults
from boxps._model.registry import MODELS
from boxps.trainer import FactorizationMachine

RECORDS = 1 << 19
BATCH = 4096
LAUNCH = Path(__file__).parent.parent / "tests" / "launch.py"
CORES = sorted(os.sched_getaffinity(0))


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def prepare(model: str, path: Path, *, sharded: bool) -> tuple[boxps.BoxPSDataset, Any, Any]:
    """The peers' DNN has the 26 categories at width 16. The others are ready-made."""
    width = {"peers' dnn": 16, "dnn": 8, "lr": 0}[model]
    config = boxps.Config(initial_range=0.1) if width == 16 else defaults.config(0)
    data = boxps.BoxPSDataset(boxps.BoxWrapper(width, config=config, threads=1, sharded=sharded))
    data.update_settings(filelist=[path], format="criteo")
    if width == 16:
        data.set_use_var([boxps.Slot("label", "float32", dense=1), *map(boxps.Slot, CATEGORIES)])
    return data, *(
        MODELS["dnn"].build(data, "label")[:2] if width else (FactorizationMachine(), None)
    )


def fit_seconds(model: str, path: Path, cores: list[int], batch: int, *, sharded: bool) -> float:
    """From text, into an empty table. Threads that start later inherit the cores."""
    os.sched_setaffinity(0, cores)
    data, network, optimizer = prepare(model, path, sharded=sharded)
    start = perf_counter()
    for _ in data.passes(RECORDS // 2):
        boxps.train_from_dataset(network, data, optimizer, batch_size=batch)
    return perf_counter() - start


def speed(path: Path, rounds: int) -> None:
    own = [CORES[dist.get_rank()]]
    is_root = dist.get_rank() == 0
    for model in ("peers' dnn", "dnn", "lr"):
        run = partial(fit_seconds, model, path)
        ratios = defaultdict(list)
        for _ in range(1 + rounds):
            free, alone = (run(one, BATCH, sharded=False) if is_root else 1 for one in (CORES, own))
            dist.barrier()
            same = run(own, BATCH, sharded=True)
            ratios["the same batches"].append(alone / same)
            ratios["the same, against a rank that loads on the other core"].append(free / same)
            ratios["such a batch on each rank"].append(alone / run(own, 2 * BATCH, sharded=True))
            ratios["two jobs that share nothing"].append(2 * alone / run(own, BATCH, sharded=False))
        say(f"{model}: 1 rank on one core trains {RECORDS / alone / 1e3:.0f} k records/s")
        # The first round only warms the memory.
        for title, (_, *values) in ratios.items():
            spread = f"{min(values):.2f} to {max(values):.2f}"
            say(f"  {title}: {statistics.median(values):.2f}x ({spread})")


def loopback_bytes() -> int:
    """All that has crossed it, headers included, so nothing else should be using it."""
    dist.barrier()
    count = int(re.findall(r"lo:\s*(\d+)", Path("/proc/net/dev").read_text())[0])
    dist.barrier()
    return count


def sizes(path: Path) -> None:
    """The batch grows with the ranks, as it does in a real job."""
    data, network, optimizer = prepare("dnn", path, sharded=True)
    ranks = dist.get_world_size()
    marks = [loopback_bytes()]
    data.load_into_memory()
    marks.append(loopback_bytes())
    data.begin_pass()
    report = boxps.train_from_dataset(network, data, optimizer, batch_size=BATCH * ranks)
    data.end_pass()
    marks.append(loopback_bytes())
    stats = data.box.table.stats()
    shares = torch.zeros(ranks, 2, dtype=torch.float64)
    shares[dist.get_rank()] = torch.tensor([stats["keys"], stats["bytes"]])
    dist.all_reduce(shares)
    keys, size = shares.sum(0).tolist()
    spans = [f"{part.min():.2%} to {part.max():.2%}" for part in (shares / shares.sum(0)).T]
    say(
        f"{ranks} ranks: each has {spans[0]} of {keys:,.0f} keys, {spans[1]} of {size / 1e6:.0f} MB"
    )
    # A ring sends each value twice, less one rank's part.
    dense = 2 * (ranks - 1) * report.batches * sum(4 * p.numel() for p in network.parameters())
    load = marks[1] - marks[0]
    sweep = marks[2] - marks[1]
    say(
        f"  bytes a record: {load / RECORDS:.0f} in the load, and {sweep / RECORDS:.0f} in the "
        f"sweep, of which dense gradients are {dense / RECORDS:.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=["speed", "sizes"], help="speed or sizes")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--file", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.file is not None:
        if options.jobs == ["speed"]:
            os.sched_setaffinity(0, [CORES[int(os.environ["RANK"])]])
        dist.init_process_group("gloo")
        speed(options.file, options.rounds) if options.jobs == ["speed"] else sizes(options.file)
        dist.destroy_process_group()
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "clicks.tsv")
        style = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
        pyarrow.csv.write_csv(clicks(RECORDS, 0), path, style)
        env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        for job in options.jobs:
            for ranks in (2,) if job == "speed" else (2, 4, 8):
                launch = [sys.executable, LAUNCH, f"--nproc-per-node={ranks}", __file__]
                arguments = [job, f"--rounds={options.rounds}", f"--file={path}"]
                subprocess.run([*launch, *arguments], env=env, check=True)


if __name__ == "__main__":
    main()
