"""Scores real batches with a stored graph, whose inputs are made here as the reference says."""

import numpy as np
import pytest
import torch

from boxps import _saving
from boxps._graph.session import GraphSession
from boxps._graph.stored import StoredGraph
from boxps.torch import Embedding


def stored(folder):
    """The latest commit's graph, and its tensors."""
    commit = _saving.open_commit(folder)
    return StoredGraph.from_bytes(commit.native.graph()), commit.saved().tensors


def feed(read, box, batch):
    if read.kind == "dense":
        values = np.concatenate([batch[name] for name in read.slots], 1)
        return values.view(np.int64) if values.dtype == np.uint64 else values
    if read.kind == "pooled":
        sums = box.pull(batch, slots=read.slots)[..., 0 if read.counts else 2 :]
        lengths = np.stack([np.diff(batch[name].offsets) for name in read.slots], 1)
        divisors = lengths.clip(1)[..., None] if read.pooling == "mean" else 1
        return (sums / divisors).astype(np.float32)
    (name,) = read.slots
    offsets = batch[name].offsets
    if read.kind == "offsets":
        return offsets
    rows = Embedding(box, [name], pooling=None, counts=read.counts).eval()(batch)[name].values
    rows = rows.cpu().numpy()
    if read.kind == "rows":
        return rows
    length = np.diff(offsets).max() if read.length is None else read.length
    padded = np.zeros((len(batch), length, rows.shape[1]), np.float32)
    mask = np.zeros((len(batch), length), bool)
    for record, own in enumerate(np.split(rows, offsets[1:-1])):
        own = own[:length] if read.keep == "first" else own[max(len(own) - length, 0) :]
        padded[record, : len(own)], mask[record, : len(own)] = own, True
    return mask if read.kind == "mask" else padded


def check_against_torch(folder, model, data, sizes=(1, 64)):
    """On the records of the dataset's open pass. Returns the graph."""
    graph, tensors = stored(folder)
    session = GraphSession(graph, tensors, 1)
    session.check_probes()
    model.eval()
    data.box.set_test_mode(True)
    seen = []
    for size in sizes:
        data.set_batch_size(size)
        for _, batch in zip(range(12), data, strict=False):
            with torch.no_grad():
                found = session.run({it.name: feed(it, data.box, batch) for it in graph.inputs})
                expected = model(batch.to(next(model.parameters()).device))["pred"].cpu().numpy()
            assert found.shape == (len(batch), len(graph.labels))
            assert found == pytest.approx(expected.reshape(found.shape), abs=1e-5)
            seen += list(found[:, 0])
    data.box.set_test_mode(False)
    model.train()
    assert np.ptp(seen) > 1e-3, "these predictions would hide a fault"
    return graph
