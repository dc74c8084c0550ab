"""The step in FBGEMM, TorchRec's engine. Its keys are mapped to indices before the clock starts."""

from collections.abc import Iterator
from time import perf_counter

import numpy as np
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)

from worker import Figures, serve
from workload import SLOTS, THREADS, Workload


def step(workload: Workload) -> Iterator[Figures]:
    torch.set_num_threads(THREADS)
    rows = len(workload.array("distinct"))
    settings = workload.settings
    # All slots go in as one feature, which FBGEMM runs faster than 26 features of one table.
    table = SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, settings.dim, EmbeddingLocation.HOST, ComputeDevice.CPU)],
        optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=0.05,
    )
    indices, lengths = workload.array("indices"), workload.array("lengths")
    batches = []
    start = 0
    for sizes in lengths.reshape(-1, settings.batch * SLOTS)[: settings.batches]:
        offsets = np.concatenate([[0], np.cumsum(sizes)])
        chosen = indices[start : start + offsets[-1]].astype(np.int64)
        batches.append((torch.from_numpy(chosen), torch.from_numpy(offsets)))
        start += offsets[-1]
    grad = torch.randn(settings.batch * SLOTS, settings.dim) * 1e-5
    while True:
        began = perf_counter()
        for batch in batches:
            table(*batch).backward(grad)
        yield {"step": int(start) / (perf_counter() - began) / 1e6}


if __name__ == "__main__":
    serve(step)
