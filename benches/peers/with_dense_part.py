"""The DNN's dense part alone: a plain torch network on inputs that are already in memory."""

from collections.abc import Iterator
from itertools import pairwise
from time import perf_counter

import torch
from torch import nn

from worker import Figures, serve
from workload import BATCH, DENSE, DIM, HIDDEN, SLOTS, THREADS, Workload

INPUTS = SLOTS * (1 + DIM) + DENSE


def speeds(workload: Workload, width: int, dtype: torch.dtype) -> Iterator[float]:
    """It also works out the gradient of its input, which embeddings would need."""
    widths = [width, *HIDDEN]
    layers = [layer for shape in pairwise(widths) for layer in (nn.Linear(*shape), nn.ReLU(True))]
    model = nn.Sequential(*layers, nn.Linear(widths[-1], 1))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    inputs = torch.randn(BATCH, width, dtype=dtype, requires_grad=True)
    # New labels for each step, or the network would learn them and its gradients would vanish.
    labels = torch.rand(workload.records // THREADS // BATCH, BATCH, 1).lt(0.25).float()
    while True:
        start = perf_counter()
        for label in labels:
            optimizer.zero_grad()
            inputs.grad = None
            with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
                loss = nn.functional.binary_cross_entropy_with_logits(model(inputs), label)
            loss.backward()
            optimizer.step()
        yield labels.numel() / (perf_counter() - start) / 1e3


def dnn(workload: Workload) -> Iterator[Figures]:
    """In bfloat16, the input has that type already, and the faster of two aligned widths."""
    torch.set_num_threads(THREADS)
    # As in a sweep of boxps: having freed this, glibc keeps a step's memory for the next.
    torch.empty(30 << 20, dtype=torch.uint8)
    forms = [(INPUTS, torch.float32)]
    if workload.settings.precision == "bf16":
        forms = [(INPUTS + -INPUTS % multiple, torch.bfloat16) for multiple in (16, 32)]
    for found in zip(*(speeds(workload, *form) for form in forms), strict=True):
        yield {"speed": max(found)}


if __name__ == "__main__":
    serve(dnn)
