"""Pulls and sparse steps alone, against a plain copy and the peers' tables."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
from numpy.typing import NDArray

import boxps
from boxps.torch import Embedding

from .peers import TABLES, Table
from .workload import SLOTS, Figures, seconds, torch_device

DIM = 64
ROUNDS = 7


def kernel_shares(step: Callable[[], object]) -> dict[str, float]:
    """Each kernel's share of the GPU's time in a step."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
    times = {event.key: event.self_device_time_total for event in profile.key_averages()}
    return {name: time / sum(times.values()) for name, time in times.items() if time}


def measure_table(
    path: Path,
    keys: NDArray[np.int64],
    batch_size: int,
    options: argparse.Namespace,
    is_profiled: bool,
) -> Iterator[Figures]:
    box = boxps.BoxWrapper(DIM, device=options.device)
    device = torch_device(box.device)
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
        yield {"share_of_step_by_kernel": kernel_shares(step) if device.type == "cuda" else None}
        box.finalize()
        return

    # Its indices are ready on the device, and all slots go in as one feature.
    peers = {name: make(options.vocabulary + 1, DIM, device) for name, make in TABLES.items()}
    lookups = []
    for part in torch.from_numpy(keys).to(device).view(len(batches), -1, keys.shape[2]):
        lengths = part.count_nonzero(1)
        lookups.append((part[part > 0], torch.nn.functional.pad(lengths.cumsum(0), (1, 0))))
    bag_gradient = gradient[..., 1:].reshape(-1, DIM)
    source = torch.empty(len(keys) * SLOTS * (1 + DIM), device=device)
    target = torch.empty_like(source)

    def pull() -> None:
        with torch.no_grad():
            for batch in batches:
                embedding(batch)

    def peer_step(table: Table) -> None:
        for indices, offsets in lookups:
            table.pool(indices, offsets).backward(bag_gradient)
            table.step()

    works = {"copy": lambda: target.copy_(source), "pull": pull, "step": step}
    works |= {name: partial(peer_step, table) for name, table in peers.items()}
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
        **{
            f"step_over_{name}": median(one[name] / one["step"] for one in rounds) for name in peers
        },
    }
    yield {"end_pass_s": seconds(data.end_pass, device)}
