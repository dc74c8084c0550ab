"""Measures training on several ranks of one machine. Each figure is a ratio in one run, or a size."""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from time import perf_counter

import pyarrow.csv
import torch
import torch.distributed as dist
from tables import clicks

import boxps
from boxps.trainer import Trainer

RECORDS = 1 << 20
BATCH = 4096
LAUNCH = Path(__file__).parent.parent / "tests" / "launch.py"
CORES = sorted(os.sched_getaffinity(0))


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def dataset(trainer: Trainer, path: Path) -> boxps.BoxPSDataset:
    data = boxps.BoxPSDataset(trainer.box)
    data.update_settings(filelist=[path], format="criteo")
    return data


def fit_seconds(model: str, path: Path, cores: list[int], *, sharded: bool) -> float:
    """From text, into an empty table. Threads that start later inherit the cores."""
    os.sched_setaffinity(0, cores)
    trainer = Trainer(model, threads=1, sharded=sharded)
    start = perf_counter()
    trainer.fit(dataset(trainer, path), batch_size=BATCH)
    return perf_counter() - start


def speed(path: Path, rounds: int) -> None:
    own = [CORES[dist.get_rank()]]
    for model in ("dnn", "lr"):
        seconds = defaultdict(list)
        for _ in range(1 + rounds):
            if dist.get_rank() == 0:
                seconds["on one core"].append(fit_seconds(model, path, own, sharded=False))
                seconds["loading on another"].append(fit_seconds(model, path, CORES, sharded=False))
            dist.barrier()
            seconds["both"].append(fit_seconds(model, path, own, sharded=True))
        # The first round only warms the memory.
        both = seconds.pop("both")[1:]
        say(f"{model}: 2 ranks train {RECORDS / statistics.median(both) / 1e3:.0f} k records/s")
        for title, (_, *alone) in seconds.items():
            ratios = [one / two for one, two in zip(alone, both, strict=True)]
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            say(f"  against 1 rank {title}: {statistics.median(ratios):.2f}x ({spread})")


def loopback_bytes() -> int:
    """All that has crossed it, headers included, so nothing else should be using it."""
    dist.barrier()
    count = int(re.findall(r"lo:\s*(\d+)", Path("/proc/net/dev").read_text())[0])
    dist.barrier()
    return count


def sizes(path: Path) -> None:
    """The batch grows with the ranks, as it does in a real job."""
    trainer, ranks = Trainer("dnn", threads=1), dist.get_world_size()
    data, marks = dataset(trainer, path), [loopback_bytes()]
    data.load_into_memory()
    marks.append(loopback_bytes())
    network, optimizer = boxps.torch.models.ready_to_train("DNN", data, "label")
    data.begin_pass()
    report = boxps.train_from_dataset(network, data, optimizer, batch_size=BATCH * ranks)
    data.end_pass()
    marks.append(loopback_bytes())
    stats = trainer.box.table.stats()
    shares = torch.zeros(ranks, 2, dtype=torch.float64)
    shares[dist.get_rank()] = torch.tensor([stats["keys"], stats["bytes"]])
    dist.all_reduce(shares)
    keys, size = shares.sum(0).tolist()
    spans = [f"{part.min():.2%} to {part.max():.2%}" for part in (shares / shares.sum(0)).T]
    say(f"{ranks} ranks: each has {spans[0]} of {keys:,.0f} keys, {spans[1]} of {size / 1e6:.0f} MB")
    # A ring sends each value twice, less one rank's part.
    dense = 2 * (ranks - 1) * report.batches * sum(4 * p.numel() for p in network.parameters())
    load, sweep = marks[1] - marks[0], marks[2] - marks[1]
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
