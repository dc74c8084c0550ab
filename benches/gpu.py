"""A whole network on a GPU against the CPU, and pull and step against torch's own. Prints JSON.

`make test-gpu` runs it. The cases that tell most come first.
"""

import argparse
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

import boxps
from boxps.torch import DNN, Embedding

DIM = 64
SLOTS = 26
NETWORK_DIM = 16
DENSE_COLUMNS = 13
NETWORK_SWEEPS = 3
LARGEST_BAG = 20
DIGITS = 8
ROUNDS = 7
GOALS = {"pull_share_of_copy": 0.6, "step_over_embedding_bag": 3}
PLAN_KERNELS = {
    "count_keys",
    "list_keys",
    "count_digits",
    "place_digits",
    "total_tiles",
    "scan_tiles",
}

Figures = dict[str, object]
Case = tuple[str, Callable[[], Iterator[Figures]]]


def draw_keys(kind: str, records: int, vocabulary: int) -> NDArray[np.int64]:
    """[records, slots, places]. Keys are from 1 on, and 0 is a place left empty.

    A Zipf-like key's rank has a uniform logarithm, and its row is anywhere.
    """
    random = np.random.default_rng(0)
    places = LARGEST_BAG if kind == "bags" else 1
    uniform = random.random((records, SLOTS, places))
    ranks = vocabulary * uniform if kind == "uniform" else vocabulary**uniform - 1
    is_filled = np.arange(places) <= random.integers(0, places, (records, SLOTS, 1))
    return is_filled * (random.permutation(vocabulary)[ranks.astype(np.int64)] + 1)


def write_multislot(keys: NDArray[np.int64], path: Path) -> None:
    numbers = np.insert(keys, 0, keys.shape[2], axis=2)
    text = np.full((*numbers.shape, DIGITS + 1), ord(" "), np.uint8)
    text[:, -1, -1, -1] = ord("\n")
    for digit in range(DIGITS):
        text[..., DIGITS - 1 - digit] = ord("0") + numbers // 10**digit % 10
    text.tofile(path)


def seconds(work: Callable[[], object], device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = perf_counter()
    work()
    wait()
    return perf_counter() - start


def plan_share(step: Callable[[], object]) -> float | None:
    """The share of the GPU's time in a step that goes to listing and sorting its keys."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
    times = {event.key: event.self_device_time_total for event in profile.key_averages()}
    total = sum(times.values())
    return sum(times.get(name, 0) for name in PLAN_KERNELS) / total if total else None


def torch_device(box: boxps.BoxWrapper) -> torch.device:
    """Torch cannot use the stand-in for a GPU."""
    return torch.device(box.device if torch.cuda.is_available() else "cpu")


def clicks(keys: NDArray[np.int64]) -> pa.Table:
    """The label follows the first slot's key and the first dense column."""
    random = np.random.default_rng(1)
    dense = random.standard_normal((DENSE_COLUMNS, len(keys)), np.float32)
    logits = 2 * (keys[:, 0, 0] % 2) - 2 + dense[0]
    labels = random.random(len(keys)) < 1 / (1 + np.exp(-logits))
    columns = {"label": labels.astype(np.float32)}
    columns |= {f"dense{number}": values for number, values in enumerate(dense)}
    return pa.table(columns | {f"slot{slot}": keys[:, slot, 0] for slot in range(SLOTS)})


def measure_network(table: pa.Table, batch_size: int, device_name: str) -> Iterator[Figures]:
    """Shuffled sweeps of the ready-made DNN with Adam and an AUC, as a job runs them."""
    box = boxps.BoxWrapper(NETWORK_DIM, device=device_name)
    box.init_metric("AucCalculator", "auc")
    data = boxps.BoxPSDataset(box)
    device = torch_device(box)
    data.set_arrow(table)
    roles = {"dense": table.column_names[1:-SLOTS], "keys": table.column_names[-SLOTS:]}
    data.update_settings(label="label", batch_size=batch_size, **roles)
    data.load_into_memory()
    torch.manual_seed(0)
    model = DNN(data).to(device)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    begin_seconds = seconds(data.begin_pass, device)
    reports = []

    def sweep() -> None:
        reports.append(boxps.train_from_dataset(model, data, optimizer))

    data.local_shuffle()
    first = seconds(sweep, device)
    yield {"begin_pass_s": begin_seconds, "first_sweep_auc": box.get_metric_msg("auc").auc}
    later = median(seconds(sweep, device) for _ in range(NETWORK_SWEEPS))
    end_seconds = seconds(data.end_pass, device)
    last = reports[-1]
    yield {
        "first_sweep_s": first,
        "step_ms": 1e3 * later / last.batches,
        "records_per_s": last.records / later,
        "records_per_s_with_begin_and_end": last.records / (begin_seconds + later + end_seconds),
        "end_pass_s": end_seconds,
        "host_ms_by_stage": {name: 1e3 * s / last.batches for name, s in last.seconds.items()},
    }


def measure_table(
    path: Path,
    keys: NDArray[np.int64],
    batch_size: int,
    options: argparse.Namespace,
    is_profiled: bool,
) -> Iterator[Figures]:
    box = boxps.BoxWrapper(DIM, device=options.device)
    device = torch_device(box)
    data = boxps.BoxPSDataset(box)
    slots = [boxps.Slot(str(slot)) for slot in range(SLOTS)]
    data.init(use_var=slots, filelist=[path], batch_size=batch_size)
    data.load_into_memory()
    data.local_shuffle()
    begin_seconds = seconds(data.begin_pass, device)
    embedding = Embedding(box)
    batches = [batch.to(device) for batch in data]
    gradient = torch.randn(batch_size, SLOTS, 1 + DIM, device=device) * 1e-6

    def step() -> None:
        for batch in batches:
            # A view, so that autograd can keep it, as it would a gradient fresh from a network.
            (embedding(batch).view(-1)).backward(gradient.view(-1))
            embedding.step()

    if is_profiled:
        step()
        yield {"plan_share_of_step": plan_share(step) if device.type == "cuda" else None}
        box.finalize()
        return

    # Its indices are ready on the device, and all slots go in as one feature.
    bag = torch.nn.EmbeddingBag(options.vocabulary + 1, DIM, mode="sum", sparse=True, device=device)
    optimizer = torch.optim.Adagrad(bag.parameters(), 0.05)
    lookups = []
    for part in torch.from_numpy(keys).to(device).view(len(batches), -1, keys.shape[2]):
        lengths = part.count_nonzero(1)
        lookups.append((part[part > 0], lengths.cumsum(0) - lengths))
    bag_gradient = gradient[..., 1:].reshape(-1, DIM)
    source = torch.empty(len(keys) * SLOTS * (1 + DIM), device=device)
    target = torch.empty_like(source)

    def pull() -> None:
        with torch.no_grad():
            for batch in batches:
                embedding(batch)

    def bag_step() -> None:
        for indices, offsets in lookups:
            optimizer.zero_grad()
            bag(indices, offsets).backward(bag_gradient)
            optimizer.step()

    works = {"copy": lambda: target.copy_(source), "pull": pull, "step": step, "bag": bag_step}
    with torch.sparse.check_sparse_tensor_invariants(False):
        rounds = [{name: seconds(works[name], device) for name in works} for _ in range(1 + ROUNDS)]
    first, *rounds = rounds
    count = np.count_nonzero(keys)
    yield {
        "begin_pass_s": begin_seconds,
        "copy_gb_per_s": 2 * source.nbytes / median(times["copy"] for times in rounds) / 1e9,
        # The copy moves as many bytes as a sweep of pulls writes; with bags, they read more.
        "pull_share_of_copy": median(times["copy"] / times["pull"] for times in rounds),
        "first_step_m_keys_per_s": count / first["step"] / 1e6,
        "step_m_keys_per_s": count / median(times["step"] for times in rounds) / 1e6,
        "step_over_embedding_bag": median(times["bag"] / times["step"] for times in rounds),
    }
    yield {"end_pass_s": seconds(data.end_pass, device)}


def cases(options: argparse.Namespace, folder: Path) -> list[Case]:
    sizes = sorted(options.batch_sizes, reverse=True)

    @cache
    def keys_of(kind: str) -> NDArray[np.int64]:
        return draw_keys(kind, sizes[0] if kind == "bags" else options.records, options.vocabulary)

    def network(size: int, device: str) -> Iterator[Figures]:
        return measure_network(clicks(keys_of("zipf")), size, device)

    def table(kind: str, size: int, is_profiled: bool) -> Iterator[Figures]:
        if not (path := folder / kind).exists():
            write_multislot(keys_of(kind), path)
        return measure_table(path, keys_of(kind), size, options, is_profiled)

    def networks(device: str) -> list[Case]:
        return [(f"dnn on {device}, batch {n}", partial(network, n, device)) for n in sizes]

    def tables(*kinds: str, is_profiled: bool = False) -> list[Case]:
        pairs = product(kinds, sizes)
        return [(f"{kind}, batch {n}", partial(table, kind, n, is_profiled)) for kind, n in pairs]

    return [
        *networks(options.device),
        *tables("uniform"),
        *networks("cpu"),
        *tables("zipf", "bags"),
        # Last, since the profiler may stay attached and slow each launch.
        *tables("uniform", "zipf", "bags", is_profiled=True),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cuda, or cpu to try it")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[4096, 65536])
    parser.add_argument(
        "--records", type=int, default=1 << 19, help="a multiple of each batch size"
    )
    parser.add_argument("--vocabulary", type=int, default=10_000_000)
    parser.add_argument("--results-fd", type=int, help="gets each result at once, as a line")
    options = parser.parse_args()
    results = dict[str, Figures]()
    # Uniform keys get no help from a cache, and the largest batch the least hindrance from Python.
    judged = f"uniform, batch {max(options.batch_sizes)}"

    def record(case: str, figures: Figures) -> None:
        results.setdefault(case, {}).update(figures)
        if options.results_fd is not None:
            os.write(options.results_fd, f"{json.dumps({case: figures})}\n".encode())
        if case == judged and GOALS.keys() <= figures.keys():
            record("goals_met", {name: figures[name] >= goal for name, goal in GOALS.items()})

    with TemporaryDirectory() as folder:
        for case, measure in cases(options, Path(folder)):
            try:
                for figures in measure():
                    record(case, figures)
            except Exception:
                # The other cases may still have something to tell.
                record(case, {"error": traceback.format_exc()})
            torch.cuda.empty_cache()
    print(json.dumps(results))
    sys.exit(any("error" in figures for figures in results.values()))


if __name__ == "__main__":
    main()
