"""A trainer's curves, fences and pairs within a slot, on a GPU against the CPU."""

import numpy as np
import pyarrow as pa
import pytest

from boxps import _arguments
from boxps.trainer import Trainer
from boxps.trainer._fit import instance_of

pytestmark = pytest.mark.cuda


def trained(model, **options):
    """The knots of `amount` move after the first pass, and its spikes are soon significant."""
    random = np.random.default_rng(0)
    amounts = np.where(np.arange(900) < 300, 0.0, random.integers(0, 3, 900))
    columns = {
        "label": (random.random(900) < np.where(amounts == 1, 0.95, 0.1)).astype(int),
        "tags": random.integers(0, 9, (900, 3)).tolist(),
        "item": random.integers(0, 9, 900),
        "vector": random.normal(size=(900, 33)).tolist(),
        "amount": amounts,
        "x": np.append(4e9, random.normal(size=899)),
    }
    trainer = Trainer(model, label="label", **options)
    result = trainer.fit(pa.table(columns), pass_rows=300, batch_size=40)
    tensors = instance_of(trainer).tensors(with_optimizer=False)
    return {name: _arguments.array(it) for name, it in tensors.items()} | {"loss": result.log_loss}


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, 1e-4, 1e-4, err_msg=name)


def test_the_built_in_model_s_kernels_are_within_rounding_of_the_cpu():
    expected = trained("fm", device="cpu")
    assert (expected["curves"][..., 1].any(), expected["inner_pairs"].tolist()) == (True, [1, 0])
    assert_close(trained("fm", device="cuda"), expected)


def test_a_network_s_graph_follows_its_knots(torch_device):
    options = {"model_options": {"hidden": [8]}}
    graphed, queued = (
        trained("dnn", device="cuda", cuda_graph=it, **options) for it in (True, False)
    )
    assert graphed["model._curves.spikes"].any()
    np.testing.assert_equal(graphed, queued)
    assert_close(graphed, trained("dnn", device="cpu", **options))
