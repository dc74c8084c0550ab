"""Pull and step on a GPU, against a plain copy and `torch.nn.EmbeddingBag`. Prints JSON.

`make test-gpu` runs it. It needs only NumPy and torch.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import torch
from numpy.typing import NDArray

import boxps
from boxps.torch import Embedding

DIM = 64
SLOTS = 26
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


def draw_keys(kind: str, records: int, vocabulary: int) -> NDArray[np.int64]:
    """[records, slots, places]. Keys are from 1 on, and 0 is a place left empty.

    A Zipf-like key's rank has a uniform logarithm, and its row is anywhere.
    """
    random, places = np.random.default_rng(0), LARGEST_BAG if kind == "bags" else 1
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


def measure(
    path: Path, keys: NDArray[np.int64], batch_size: int, vocabulary: int, device: torch.device
) -> dict[str, float | None]:
    box = boxps.BoxWrapper(DIM, device=device.type)
    data = boxps.BoxPSDataset(box)
    slots = [boxps.Slot(str(slot)) for slot in range(SLOTS)]
    data.init(use_var=slots, filelist=[path], batch_size=batch_size)
    data.load_into_memory()
    data.local_shuffle()
    begin_seconds = seconds(data.begin_pass, device)
    embedding, batches = Embedding(box), [batch.to(device) for batch in data]
    gradient = torch.randn(batch_size, SLOTS, 1 + DIM, device=device) * 1e-6

    # Its indices are ready on the device, and all slots go in as one feature.
    bag = torch.nn.EmbeddingBag(vocabulary + 1, DIM, mode="sum", sparse=True, device=device)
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

    def step() -> None:
        for batch in batches:
            # A view, so that autograd can keep it, as it would a gradient fresh from a network.
            (embedding(batch).view(-1)).backward(gradient.view(-1))
            embedding.step()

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
    figures = {
        "copy_gb_per_s": 2 * source.nbytes / median(times["copy"] for times in rounds) / 1e9,
        # The copy moves as many bytes as a sweep of pulls writes; with bags, they read more.
        "pull_share_of_copy": median(times["copy"] / times["pull"] for times in rounds),
        "first_step_m_keys_per_s": count / first["step"] / 1e6,
        "step_m_keys_per_s": count / median(times["step"] for times in rounds) / 1e6,
        "step_over_embedding_bag": median(times["bag"] / times["step"] for times in rounds),
        "plan_share_of_step": plan_share(step) if device.type == "cuda" else None,
    }
    return figures | {"begin_pass_s": begin_seconds, "end_pass_s": seconds(data.end_pass, device)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", type=torch.device, default="cuda", help="cuda, or cpu to try it"
    )
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[4096, 65536])
    parser.add_argument(
        "--records", type=int, default=1 << 19, help="a multiple of each batch size"
    )
    parser.add_argument("--vocabulary", type=int, default=10_000_000)
    options, figures = parser.parse_args(), {}
    with TemporaryDirectory() as folder:
        for kind in ("uniform", "zipf", "bags"):
            records = max(options.batch_sizes) if kind == "bags" else options.records
            keys, path = draw_keys(kind, records, options.vocabulary), Path(folder, kind)
            write_multislot(keys, path)
            for size in options.batch_sizes:
                arguments = path, keys, size, options.vocabulary, options.device
                figures[f"{kind}, batch {size}"] = measure(*arguments)
    # Uniform keys get no help from a cache, and the largest batch the least hindrance from Python.
    judged = figures[f"uniform, batch {max(options.batch_sizes)}"]
    goals_met = {name: bool((judged[name] or 0) >= goal) for name, goal in GOALS.items()}
    print(json.dumps({**figures, "goals_met": goals_met}))


if __name__ == "__main__":
    main()
