"""The step in `nn.EmbeddingBag` with sparse Adagrad, on indices that are prepared beforehand."""

from collections.abc import Iterator
from time import perf_counter
from typing import Any

import torch
from numpy.typing import NDArray

from worker import Figures, serve
from workload import SLOTS, THREADS, Workload


def module_steps(
    workload: Workload,
    ids: NDArray[Any],
    module: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
) -> Iterator[Figures]:
    """Times a module that takes ids and offsets. It may update in its backward pass."""
    batches = [tuple(map(torch.from_numpy, batch)) for batch in workload.bag_batches(ids)]
    keys = sum(len(batch[0]) for batch in batches)
    grad = torch.randn(workload.settings.batch * SLOTS, workload.settings.dim) * 1e-5
    while True:
        began = perf_counter()
        for batch in batches:
            module(*batch).backward(grad)
            if optimizer is not None:
                optimizer.step()
                optimizer.zero_grad()
        yield {"step": keys / (perf_counter() - began) / 1e6}


def step(workload: Workload) -> Iterator[Figures]:
    torch.set_num_threads(THREADS)
    shape = len(workload.array("distinct")), workload.settings.dim
    bag = torch.nn.EmbeddingBag(*shape, mode="sum", sparse=True, include_last_offset=True)
    optimizer = torch.optim.Adagrad(bag.parameters(), 0.05)
    yield from module_steps(workload, workload.array("indices"), bag, optimizer)


if __name__ == "__main__":
    serve(step)
