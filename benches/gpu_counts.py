"""What a step of the ready-made DNN asks of a GPU, counted on the stand-in for one.

It needs an installed boxps, torch and a C++ compiler, on x86-64 Linux. A step's cost is the
difference between the sweeps of two passes, one twice as long as the other, over the extra steps.
So it includes work that is done once in many steps. The last line is JSON.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

import boxps
from boxps.torch import DNN

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))

import standin
from standin.tensors import on_gpus, traffic

SLOTS = 26
DENSE_COLUMNS = 13
DIM = 16
# So few that both passes have all of them, and the same work for each step.
KEYS_PER_SLOT = 100

Counts = dict[str, float]


def counts_so_far() -> Counts:
    driver = standin.controls()
    return {
        "driver's waits": driver.host_waits,
        "torch's reads": traffic.blocking_reads,
        "torch's blocking uploads": traffic.blocking_uploads,
        "driver's bytes up": driver.bytes_to_device,
        "torch's bytes up": traffic.uploaded_bytes,
        "driver's bytes down": driver.bytes_to_host,
        "kernels": driver.launches,
        "graphs": driver.graph_launches,
    }


def cost_of(work: Callable[[], object]) -> Counts:
    before = counts_so_far()
    work()
    return {name: count - before[name] for name, count in counts_so_far().items()}


def show(title: str, counts: Counts) -> None:
    figures = (f"{name} {count:.10g}" for name, count in counts.items() if count)
    print(f"{title}: {', '.join(figures) or 'nothing'}", flush=True)


def write_clicks(path: Path, records: int, keys_per_slot: int) -> None:
    """In the MultiSlot format: a label, the dense columns and the slots, with one value each."""
    random = np.random.default_rng(records)
    keys = random.integers(keys_per_slot, size=(records, SLOTS)) * SLOTS + np.arange(SLOTS) + 1
    dense = random.integers(100, size=(records, DENSE_COLUMNS))
    labels = random.random(records) < 0.1 + dense[:, 0] / 200
    np.savetxt(path, np.column_stack([labels, dense, keys]), "1 %d")


def count(options: argparse.Namespace, folder: Path) -> Counts:
    box = boxps.BoxWrapper(DIM, device="cuda")
    box.init_metric("AucCalculator", "auc")
    floats = ["label", *(f"dense{number}" for number in range(DENSE_COLUMNS))]
    slots = [boxps.Slot(name, "float32", dense=1) for name in floats]
    slots += [boxps.Slot(f"slot{number}") for number in range(SLOTS)]
    data = boxps.BoxPSDataset(box)
    data.init(use_var=slots, batch_size=options.batch_size)
    torch.manual_seed(0)
    model = DNN(data).to(box.device)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def sweep(steps: int) -> None:
        if (report := boxps.train_from_dataset(model, data, optimizer)).batches != steps:
            raise SystemExit(f"a sweep took {report.batches} steps, and not {steps}")

    def end_pass() -> None:
        data.end_pass()
        # It needs every row, so no write-back is left to run into the next pass's counts.
        box.table.fingerprint()

    def run_pass(title: str, steps: int) -> Counts:
        write_clicks(path := folder / title, steps * options.batch_size, options.keys_per_slot)
        data.set_filelist([path])
        data.load_into_memory()
        costs = {
            "shuffle": cost_of(data.local_shuffle),
            "begin_pass": cost_of(data.begin_pass),
            "sweep": cost_of(lambda: sweep(steps)),
            "end_pass": cost_of(end_pass),
        }
        for stage, cost in costs.items():
            show(f"{title}, {steps} steps, {stage}", cost)
        data.release_memory()
        return costs["sweep"]

    run_pass("warm-up", options.steps)
    short, long = run_pass("short pass", options.steps), run_pass("long pass", 2 * options.steps)
    print(f"AUC of all three: {box.get_metric_msg('auc').auc:.4f}")
    box.finalize()
    show("each sweep, apart from its steps", {name: 2 * short[name] - long[name] for name in long})
    return {name: (long[name] - short[name]) / options.steps for name in long}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=64, help="of the shorter pass")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--keys-per-slot", type=int, default=KEYS_PER_SLOT)
    options = parser.parse_args()
    with TemporaryDirectory() as folder:
        # The library path is read only when a process starts.
        if standin.controls() is None:
            if "BOXPS_STANDIN_IS_BUILT" in os.environ:
                raise SystemExit(f"the stand-in in {os.environ['LD_LIBRARY_PATH']} does not load")
            standin.build(Path(folder), ptx=None)
            libraries = ":".join(filter(None, [folder, os.environ.get("LD_LIBRARY_PATH")]))
            environment = os.environ | {"LD_LIBRARY_PATH": libraries, "BOXPS_STANDIN_IS_BUILT": "1"}
            sys.exit(subprocess.call([sys.executable, *sys.argv], env=environment))
        with on_gpus():
            step = count(options, Path(folder))
    show("each step", step)
    syncs = step["driver's waits"] + step["torch's reads"] + step["torch's blocking uploads"]
    figures = {
        "syncs_per_step": syncs,
        "uploaded_bytes_per_step": step["driver's bytes up"] + step["torch's bytes up"],
        "launches_per_step": step["kernels"],
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
