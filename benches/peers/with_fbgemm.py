"""The step in FBGEMM, TorchRec's engine. Its keys are mapped to indices before the clock starts."""

from collections.abc import Iterator

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)

from with_torch import module_steps
from worker import Figures, serve
from workload import THREADS, Workload


def steps(workload: Workload, optimizer: EmbOptimType) -> Iterator[Figures]:
    torch.set_num_threads(THREADS)
    rows = len(workload.array("distinct"))
    settings = workload.settings
    # All slots go in as one feature, which FBGEMM runs faster than 26 features of one table.
    table = SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, settings.dim, EmbeddingLocation.HOST, ComputeDevice.CPU)],
        optimizer=optimizer,
        learning_rate=0.05,
    )
    yield from module_steps(workload, workload.array("indices"), table)


def step(workload: Workload) -> Iterator[Figures]:
    """Plain SGD is also timed: it is the faster form, and on some processors by far."""
    forms = (
        steps(workload, it) for it in (EmbOptimType.EXACT_ROWWISE_ADAGRAD, EmbOptimType.EXACT_SGD)
    )
    for adagrad, sgd in zip(*forms, strict=True):
        yield {"adagrad": adagrad["step"], "step": max(adagrad["step"], sgd["step"])}


if __name__ == "__main__":
    serve(step)
