"""What boxps is compared with: plain torch, FBGEMM, and a network's dense part alone.

The peers' keys are row numbers already, and their tables fit the device whole.
"""

from collections.abc import Callable
from importlib.util import find_spec
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

HIDDEN = (256, 128)
LEARNING_RATE = 0.05
# Torch sets up its libraries and the optimizer's state in these, which a capture must not include.
WARM_UP_STEPS = 3


class Table(NamedTuple):
    # From the indices, and the offsets of the bags with their end, to a sum for each bag.
    pool: Callable[[Tensor, Tensor], Tensor]
    # Follows the backward pass.
    step: Callable[[], None]


def embedding_bag(rows: int, dim: int, device: torch.device) -> Table:
    """With sparse Adagrad, which reads from the GPU, so no graph can hold its step."""
    options = {"mode": "sum", "sparse": True, "include_last_offset": True}
    bag = nn.EmbeddingBag(rows, dim, device=device, **options)
    nn.init.uniform_(bag.weight, -0.01, 0.01)
    optimizer = torch.optim.Adagrad(bag.parameters(), LEARNING_RATE)

    def step() -> None:
        optimizer.step()
        optimizer.zero_grad()

    return Table(bag, step)


def fbgemm(rows: int, dim: int, device: torch.device) -> Table:
    """With row-wise Adagrad, which is part of its backward pass."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    if device.type == "cuda":
        place = ops.EmbeddingLocation.DEVICE, ops.ComputeDevice.CUDA
    else:
        place = ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU
    table = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, dim, *place)],
        optimizer=ops.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=LEARNING_RATE,
        device=device,
    )
    return Table(table, lambda: None)


TABLES = {"embedding_bag": embedding_bag} | ({"fbgemm": fbgemm} if find_spec("fbgemm_gpu") else {})


def perceptron(inputs: int, device: torch.device) -> nn.Module:
    shapes = pairwise([inputs, *HIDDEN])
    layers = [layer for shape in shapes for layer in (nn.Linear(*shape), nn.ReLU(inplace=True))]
    return nn.Sequential(*layers, nn.Linear(HIDDEN[-1], 1)).to(device)


def dense_step(width: int, batch_size: int, device: torch.device) -> Callable[[], None]:
    """A step on inputs that are ready, with their gradient. On a GPU it is a captured graph."""
    model = perceptron(width, device)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    inputs = torch.randn(batch_size, width, device=device, requires_grad=True)
    # Soft labels, or the network would learn this one batch and its gradients would vanish.
    labels = torch.rand(batch_size, 1, device=device)

    def step() -> None:
        optimizer.zero_grad()
        inputs.grad = None
        nn.functional.binary_cross_entropy_with_logits(model(inputs), labels).backward()
        optimizer.step()

    if device.type != "cuda":
        return step
    stream, graph = torch.cuda.Stream(device), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP_STEPS):
            step()
    # A fused optimizer's state is on the GPU either way, and so the steps above do not warn.
    optimizer.param_groups[0]["capturable"] = True
    with torch.cuda.graph(graph, stream=stream):
        step()

    # The graph has only the addresses of the tensors that `step` keeps alive.
    def replay(owner: object = step) -> None:
        graph.replay()

    return replay
