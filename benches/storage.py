"""Measures saves, loads, serving tables and the SSD tier.

Each figure is a ratio within one run, or a size, but for those of `times`.
"""

import argparse
import multiprocessing
import os
import shutil
import statistics
import tempfile
from collections import defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

import boxps

DIM = 64
SERVED_DIM = 16
SLOTS = 26
BATCH = 4096
# The share of the table's keys that a pass touches.
TOUCHED = 0.03
CHUNK = 8192


def keys_of(numbers: NDArray[np.int64]) -> NDArray[np.uint64]:
    return (numbers.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)


def filled(keys: int, dim: int = DIM, **settings: object) -> boxps.BoxWrapper:
    box = boxps.BoxWrapper(dim, config=boxps.Config(**settings))
    grads = np.full((CHUNK, 1 + dim), 0.5, np.float32)
    for start in range(0, keys, CHUNK):
        chosen = keys_of(np.arange(start, min(start + CHUNK, keys)))
        box.table.push(chosen, grads[: len(chosen)])
    return box


def write_pass(path: Path, keys: int, records: int, seed: int) -> Path:
    """Its keys are drawn anew from the whole table, so a pass gains nothing from the one before."""
    import pyarrow as pa
    import pyarrow.csv

    random = np.random.default_rng(seed)
    touched = keys_of(random.choice(keys, int(TOUCHED * keys), replace=False))
    cells = random.permutation(np.resize(touched, records * SLOTS)).reshape(SLOTS, records)
    one = np.ones(records, np.uint8)
    columns = [
        part for values in (random.integers(0, 2, records), *cells) for part in (one, values)
    ]
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter=" ")
    pyarrow.csv.write_csv(pa.table(columns, list(map(str, range(len(columns))))), path, options)
    return path


def dataset(box: boxps.BoxWrapper) -> boxps.BoxPSDataset:
    data = boxps.BoxPSDataset(box)
    data.set_use_var([boxps.Slot("label", dense=1), *(boxps.Slot(f"s{n}") for n in range(SLOTS))])
    data.set_batch_size(BATCH)
    return data


def evict(folder: Path) -> None:
    """Drops the folder's files from the page cache."""
    for path in folder.rglob("*.*"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def memory(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def timed(work: Callable[..., object], *arguments: object) -> float:
    start = perf_counter()
    work(*arguments)
    return perf_counter() - start


def ratios(name: str, values: list[float]) -> None:
    print(f"{name}: {statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})")


def copy_synced(source: Path, target: Path) -> None:
    for file in shutil.copytree(source, target).iterdir():
        with file.open("rb") as copy:
            os.fsync(copy.fileno())


def saving(folder: Path, options: argparse.Namespace) -> None:
    box = filled(options.keys)
    saves = []
    loads = []
    small = []
    changed = keys_of(np.arange(0, options.keys, 100))
    for _ in range(options.rounds):
        model = folder / "model"
        copy = folder / "copy"
        save = timed(box.save, model)
        size = sum(file.stat().st_size for file in model.iterdir())
        # A save reads from memory and a load from the disk, and so does the copy for each.
        copy_synced(model, copy)
        shutil.rmtree(copy)
        saves.append(timed(copy_synced, model, copy) / save)
        shutil.rmtree(copy)
        evict(model)
        cold_copy = timed(copy_synced, model, copy)
        shutil.rmtree(copy)
        evict(model)
        loads.append(cold_copy / timed(boxps.BoxWrapper(DIM).load, model))
        box.table.push(changed, np.ones((len(changed), 1 + DIM), np.float32))
        small.append(100 * timed(box.save, model) / save)
        added = sum(file.stat().st_size for file in model.iterdir()) - size
        shutil.rmtree(model)
    ratios(f"save of {size / 1e9:.2f} GB, against a synced copy", saves)
    ratios("load, against a synced copy", loads)
    ratios(f"save of 1% of the rows: {100 * added / size:.2f}% of the bytes; % of the time", small)


def small_keys(folder: Path, options: argparse.Namespace) -> None:
    box = filled(0, embedx_threshold=10)
    before = memory("VmRSS")
    sizes = []
    grads = np.zeros((CHUNK, 1 + DIM), np.float32)
    for start in range(0, 2 * options.keys, CHUNK):
        box.table.push(keys_of(np.arange(start, start + CHUNK)), grads)
        if start >= options.keys:
            sizes.append((memory("VmRSS") - before) / len(box.table))
    ratios("resident bytes of a key with no vector, as the table doubles", sizes)


def growth_while_serving(exports: list[Path]) -> list[float]:
    """Resident bytes a key, after the base and after each delta. For a new process."""
    before = memory("VmRSS")
    serving = boxps.ServingTable(exports[0])
    sizes = []
    for export in exports:
        serving.apply(export)
        sizes.append((memory("VmRSS") - before) / len(serving))
    return sizes


def served_keys(folder: Path, options: argparse.Namespace) -> None:
    """Every key has a vector. Ten deltas then add half as many keys again, so the index grows."""
    added = options.keys // 20
    grads = np.full((added, 1 + SERVED_DIM), 0.5, np.float32)
    for dtype in ("int8", "float16", "float32"):
        box = filled(options.keys, SERVED_DIM)
        exports = [folder / dtype / str(number) for number in range(11)]
        box.save_base(folder / dtype / "model", exports[0], dtype=dtype)
        for export in exports[1:]:
            box.table.push(keys_of(len(box.table) + np.arange(added)), grads)
            box.save_delta(export)
        with multiprocessing.get_context("spawn").Pool(1) as helper:
            opened, *grown = helper.apply(growth_while_serving, [exports])
        ratios(f"resident bytes of a served {dtype} key: {opened:.2f} at first; with deltas", grown)
        shutil.rmtree(folder / dtype)


def times(folder: Path, options: argparse.Namespace) -> None:
    """Milliseconds on one float32 table, with a warm page cache, to compare two builds by."""
    box = filled(options.keys, SERVED_DIM)
    wanted = keys_of(np.random.default_rng(0).integers(0, options.keys, 2_000_000))
    changed = wanted[: options.keys // 10]
    model, base, delta = (folder / "round" / name for name in ("model", "base", "delta"))
    seconds = defaultdict(list)
    for _ in range(options.rounds):
        seconds["save"].append(timed(box.save, model))
        seconds["load"].append(timed(boxps.BoxWrapper(SERVED_DIM).load, model))
        seconds["base"].append(timed(box.save_base, model, base))
        seconds["open"].append(timed(boxps.ServingTable, base))
        serving = boxps.ServingTable(base)
        for size in (100, 10_000):
            pulls = map(serving.pull, wanted.reshape(-1, size))
            seconds[f"pull of 2 M keys, {size:,} a call"].append(timed(deque, pulls, 0))
        box.table.push(changed, np.ones((len(changed), 1 + SERVED_DIM), np.float32))
        seconds["delta of a tenth"].append(timed(box.save_delta, delta))
        seconds["apply"].append(timed(serving.apply, delta))
        shutil.rmtree(folder / "round")
    for name, values in seconds.items():
        ratios(name, [1000 * value for value in values])


def limit_for(keys: int) -> int:
    """A quarter of what the table takes in RAM."""
    return filled(keys).table.stats()["ram_bytes"] // 4


def resident(folder: Path, options: argparse.Namespace) -> None:
    """Each key occurs once in a pass, so that the records take little memory beside the table."""
    records = int(TOUCHED * options.keys) // SLOTS
    with multiprocessing.get_context("spawn").Pool(1) as helper:
        limit = helper.apply(limit_for, [options.keys])
        plans = [(folder / f"{n}.txt", options.keys, records, n) for n in range(40)]
        files = helper.starmap(write_pass, plans)
    before = memory("VmRSS")
    sizes = []
    box = filled(options.keys, memory_limit=limit, ssd_path=folder / "ssd")
    data = dataset(box)
    data.update_settings(filelist=files, batch_size=256)
    for _ in data.passes(records):
        for batch in data:
            box.push(batch, box.pull(batch))
        sizes.append((memory("VmRSS") - before) / limit)
    stats = box.table.stats()
    ratios(f"the process's growth over the limit of {limit / 1e6:.0f} MB", sizes)
    print(f"its peak: {(memory('VmHWM') - before) / limit:.2f}")
    print(f"as the table counts: {stats['ram_bytes'] / limit:.2f}")
    print(f"on the SSD: {stats['ssd_keys']:,} keys in {stats['ssd_bytes'] / 1e6:.0f} MB")


def tier(folder: Path, options: argparse.Namespace) -> None:
    from boxps._model.registry import MODELS

    in_ram = filled(options.keys)
    limit = in_ram.table.stats()["ram_bytes"] // 4
    tiered = filled(options.keys, memory_limit=limit, ssd_path=folder / "ssd")
    datasets = {box: [dataset(box), dataset(box)] for box in (in_ram, tiered)}
    models = {box: MODELS["dnn"].build(datasets[box][0], "label")[:2] for box in datasets}

    def train_and_preload(box: boxps.BoxWrapper, file: Path) -> None:
        current, following = datasets[box]
        model, optimizer = models[box]
        following.set_filelist([file])
        if is_loaded := current.get_memory_data_size():
            current.begin_pass()
        following.preload_into_memory()
        if is_loaded:
            boxps.train_from_dataset(model, current, optimizer)
            current.end_pass()
        following.wait_preload_done()
        datasets[box].reverse()

    speeds = []
    warm_up = 2
    for number in range(warm_up + 4 * options.rounds):
        file = write_pass(folder / "pass.txt", options.keys, options.records, number)
        evict(folder / "ssd")
        if number == warm_up:
            before = tiered.table.stats()
            disk = disk_bytes_read()
        order = (in_ram, tiered) if number % 2 else (tiered, in_ram)
        seconds = {box: timed(train_and_preload, box, file) for box in order}
        speeds += [(seconds[in_ram], seconds[tiered])] * (number >= warm_up)
    after = tiered.table.stats()
    disk = disk_bytes_read() - disk
    totals = [sum(side) for side in zip(*speeds, strict=True)]
    print(f"DNN with the tier against in RAM, over all passes: {totals[0] / totals[1]:.2f}")
    ratios("pass by pass", [ram / ssd for ram, ssd in speeds])
    read, written = (after[name] - before[name] for name in ("ssd_bytes_read", "ssd_bytes_written"))
    megabytes = [f"{size / len(speeds) / 1e6:.0f} MB" for size in (read, disk, written)]
    print(
        "a pass reads {} from the tier's files, {} from the disk, and writes {}".format(*megabytes)
    )
    print("same fingerprint:", in_ram.table.fingerprint() == tiered.table.fingerprint())


def disk_bytes_read() -> int:
    lines = Path("/proc/self/io").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("read_bytes"))


def main() -> None:
    every = (saving, small_keys, served_keys, times, resident, tier)
    measures = {measure.__name__: measure for measure in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(measures)}; all by default")
    parser.add_argument("--keys", type=int, default=4_000_000)
    parser.add_argument("--records", type=int, default=1 << 18, help="in a pass of the DNN")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="on the disk to be measured; a temporary one by default")
    options = parser.parse_args()
    for name in options.names or measures:
        # A process of its own, so that no measure inherits another's memory.
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            context = multiprocessing.get_context("spawn")
            process = context.Process(target=measures[name], args=(Path(folder), options))
            process.start()
            process.join()
        if process.exitcode:
            raise SystemExit(f"{name} failed")


if __name__ == "__main__":
    main()
