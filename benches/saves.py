"""Measures what saves cost a daily job, and how long they keep a pull waiting.

The job trains on the Zipf records of `peers/workload.py`, which are generated once.
"""

import argparse
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter, process_time, sleep

import numpy as np

import boxps
from boxps.trainer import Job, run_job

sys.path.insert(0, str(Path(__file__).parent / "peers"))
from worker import warm_up
from workload import DENSE, DIM, RECORDS, SLOTS, THREADS, Workload

DAY = "20260101"
PULLED_KEYS = 200 * SLOTS
JOBS = ("lr", "fm", "dnn")


def time_job(model: str, day: Path, out: Path | None) -> tuple[float, float]:
    """Its seconds, and those of the CPU. With `out` they include the day's base."""
    if model == "dnn":
        import torch

        torch.set_num_threads(THREADS)
    slots = [boxps.Slot("label", "float32", dense=1), boxps.Slot("dense", "float32", dense=DENSE)]
    slots += [boxps.Slot(f"s{slot}") for slot in range(SLOTS)]
    files = [day.parent / "{date}" / "*.txt"] if out else [day / "*.txt"]
    width = {} if model == "lr" else {"dim": DIM}
    saving = {"days": DAY, "out": out} if out else {}
    job = Job(files, model=model, slots=slots, threads=THREADS, **width, **saving)
    warm_up(day.glob("*.txt"))
    start, cpu_start = perf_counter(), process_time()
    result = run_job(job)
    seconds = perf_counter() - start, process_time() - cpu_start
    assert result.train.records == RECORDS
    return seconds


def compare_jobs(model: str, day: Path, out: Path, rounds: int) -> None:
    """Each run has a process of its own."""
    ratios = []
    for number in range(rounds):
        runs = {}
        for folder in (None, out)[:: 1 if number % 2 else -1]:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                runs[folder] = pool.apply(time_job, (model, day, folder))
            shutil.rmtree(out, ignore_errors=True)
            os.sync()
        ratios.append(runs[None][0] / runs[out][0])
        speeds = (
            f"{RECORDS / wall / 1e3:.0f} ({cpu:.1f} s of CPU)"
            for wall, cpu in map(runs.get, (None, out))
        )
        print("{}: {} thousand records/s without saves, {} with".format(model, *speeds), flush=True)
    print(f"{model}: speed with --days and --out, against without: {summary(ratios)}")


def longest_pull(table: boxps.Table, keys: np.ndarray, save: Callable[[], object]) -> float:
    """As a share of the save's time."""
    pulls = []
    is_saved = threading.Event()

    def pull() -> None:
        while not is_saved.is_set():
            start = perf_counter()
            table.pull(keys)
            pulls.append(perf_counter() - start)
            sleep(0.001)

    puller = threading.Thread(target=pull)
    puller.start()
    start = perf_counter()
    save()
    seconds = perf_counter() - start
    is_saved.set()
    puller.join()
    return max(pulls) / seconds


def compare_pulls(workload: Workload, out: Path, rounds: int) -> None:
    """The table has every key of the records, and a fifth of them change before each save."""
    keys = workload.array("distinct")
    box = boxps.BoxWrapper(DIM, threads=THREADS)
    grads = np.full((1 << 16, 1 + DIM), 0.5, np.float32)

    def push(chosen: np.ndarray) -> None:
        for start in range(0, len(chosen), len(grads)):
            part = chosen[start : start + len(grads)]
            box.table.push(part, grads[: len(part)])

    def complete(save: Callable[..., object], wait: bool) -> None:
        save(wait=wait)
        box.wait_save_done()

    push(keys)
    saves = {
        "a base": partial(box.save_base, out / "model", out / "serving"),
        "a delta": partial(box.save_delta, out / "serving"),
        "a checkpoint": partial(box.save, out / "model"),
    }
    for name, save in saves.items():
        for wait in (True, False):
            shares = []
            for number in range(rounds):
                push(keys[number % 5 :: 5])
                shares.append(
                    longest_pull(box.table, keys[:PULLED_KEYS], partial(complete, save, wait))
                )
            print(f"the longest pull, against {name} with wait={wait}: {summary(shares)}")


def summary(values: list[float]) -> str:
    return f"{statistics.median(values):.3f} ({min(values):.3f} to {max(values):.3f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="part", help=f"{', '.join(JOBS)} or pulls")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--records", type=Path, default=Path(".peers/data/zipf"))
    parser.add_argument("--folder", type=Path, default=Path("target"), help="where to save")
    options = parser.parse_args()
    if unknown := set(options.parts) - {*JOBS, "pulls"}:
        parser.error(f"there is no part {unknown.pop()!r}")
    workload = Workload(options.records.absolute())
    workload.generate()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        day, out = Path(folder, DAY), Path(folder, "run")
        day.mkdir()
        for file in map(Path, workload.multislot_files):
            (day / file.name).symlink_to(file)
        for part in options.parts or ("fm", "dnn", "pulls"):
            if part == "pulls":
                compare_pulls(workload, out, options.rounds)
                shutil.rmtree(out)
            else:
                compare_jobs(part, day, out, options.rounds)


if __name__ == "__main__":
    main()
