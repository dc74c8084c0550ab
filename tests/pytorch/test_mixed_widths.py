"""The ready-made networks on slots of several tables."""

from itertools import combinations

import numpy as np
import pytest
import torch

import boxps
from boxps.torch import DCN, DNN, DeepFM
from helpers import LABEL


@pytest.mark.parametrize("network", [DNN, DeepFM, DCN])
def test_each_network_is_its_formula(dataset, network):
    box = boxps.BoxWrapper(2, tables={"ids": boxps.TableSpec(5)})
    random = np.random.default_rng(0)
    for table, width in zip(box.tables.values(), (2, 5), strict=True):
        weights = random.normal(size=(9, 1 + width)).astype("f4")
        table.import_arrow(
            {"key": np.arange(1, 10), "embed_w": weights[:, 0], "embedx": weights[:, 1:]}
        )
    slots = [LABEL, boxps.Slot("a", table="ids"), "b", boxps.Slot("c", table="ids", counted=False)]
    keys = random.integers(1, 10, (7, 3))
    data = dataset(box, [[[n % 2], *row[:, None]] for n, row in enumerate(keys)], slots)
    # The default table's slots come first.
    rows = [
        torch.from_numpy(box.tables[table].pull(keys[:, slot])[:, 2:])
        for table, slot in (("default", 1), ("ids", 0), ("ids", 2))
    ]
    model = network(data, hidden=(6,)).eval()
    inputs = crossed = torch.cat(rows, 1)
    expected = model.last(model.first(inputs).relu())
    if network is DeepFM:
        matrices = [matrix for table in model.projections for matrix in table.data.normal_()]
        alike = [row @ matrix for row, matrix in zip(rows, matrices, strict=True)]
        pairs = sum(one[:, 1:] * other[:, 1:] for one, other in combinations(alike, 2))
        expected = expected + (pairs.sum(1) + sum(alike)[:, 0])[:, None]
    if network is DCN:
        for down, up in model.crosses:
            crossed = inputs * up(down(crossed)) + crossed
        expected = expected + model.crossed(crossed)
    data.begin_pass()
    torch.testing.assert_close(model(next(iter(data)))["logit"], expected, rtol=1e-4, atol=1e-4)
