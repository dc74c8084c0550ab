"""The DNN's dense part alone: a plain torch network on inputs that are already in memory."""

from collections.abc import Iterator
from itertools import pairwise
from time import perf_counter

import torch
from torch import nn

from worker import Figures, serve
from workload import BATCH, DENSE, DIM, HIDDEN, SLOTS, THREADS, Workload


def dnn(workload: Workload) -> Iterator[Figures]:
    """It also works out the gradient of its input, which embeddings would need."""
    torch.set_num_threads(THREADS)
    widths = [SLOTS * (1 + DIM) + DENSE, *HIDDEN]
    layers = [layer for shape in pairwise(widths) for layer in (nn.Linear(*shape), nn.ReLU(True))]
    model = nn.Sequential(*layers, nn.Linear(widths[-1], 1))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    inputs = torch.randn(BATCH, widths[0], requires_grad=True)
    # New labels for each step, or the network would learn them and its gradients would vanish.
    labels = torch.rand(workload.records // THREADS // BATCH, BATCH, 1).lt(0.25).float()
    while True:
        start = perf_counter()
        for label in labels:
            optimizer.zero_grad()
            inputs.grad = None
            nn.functional.binary_cross_entropy_with_logits(model(inputs), label).backward()
            optimizer.step()
        yield {"speed": labels.numel() / (perf_counter() - start) / 1e3}


if __name__ == "__main__":
    serve(dnn)
