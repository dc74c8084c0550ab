"""The DNN's dense part alone: a plain torch network on inputs that are already in memory."""

from collections.abc import Iterator
from itertools import pairwise
from time import perf_counter

import torch
from torch import nn

from worker import Figures, serve
from workload import BATCH, DENSE, DIM, HIDDEN, SLOTS, THREADS, Workload


def dnn(workload: Workload) -> Iterator[Figures]:
    """It also works out the gradient of its input, which embeddings would need.

    In bfloat16, the input has that type already, and a width that is a multiple of 32.
    """
    torch.set_num_threads(THREADS)
    widths = [SLOTS * (1 + DIM) + DENSE, *HIDDEN]
    is_bfloat16 = workload.settings.precision == "bf16"
    widths[0] += -widths[0] % 32 if is_bfloat16 else 0
    layers = [layer for shape in pairwise(widths) for layer in (nn.Linear(*shape), nn.ReLU(True))]
    model = nn.Sequential(*layers, nn.Linear(widths[-1], 1))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    inputs = torch.randn(
        BATCH, widths[0], dtype=torch.bfloat16 if is_bfloat16 else None, requires_grad=True
    )
    # New labels for each step, or the network would learn them and its gradients would vanish.
    labels = torch.rand(workload.records // THREADS // BATCH, BATCH, 1).lt(0.25).float()
    while True:
        start = perf_counter()
        for label in labels:
            optimizer.zero_grad()
            inputs.grad = None
            with torch.autocast("cpu", torch.bfloat16, enabled=is_bfloat16):
                loss = nn.functional.binary_cross_entropy_with_logits(model(inputs), label)
            loss.backward()
            optimizer.step()
        yield {"speed": labels.numel() / (perf_counter() - start) / 1e3}


if __name__ == "__main__":
    serve(dnn)
