"""The modules of `boxps.nn` in a model that is on a GPU, while their rows stay on the host."""

import pytest
import torch

import boxps
from boxps.torch import SparseOptimizer
from boxps.torch._rows.module import table_of
from rankers import batches, default_config, sgd, train, twins
from standin.tensors import traffic

pytestmark = pytest.mark.cuda


@pytest.mark.real_gpu
def test_the_model_takes_the_cpu_s_steps(torch_device):
    states = []
    for device in ("cpu", torch_device):
        model = twins(default_config(admit_probability=0.5))[1].to(device)
        data = [[tensor.to(device) for tensor in batch] for batch in batches(4, ids=70)]
        train(model, SparseOptimizer(model, sgd(model)), data)
        states.append({name: tensor.cpu() for name, tensor in model.state_dict().items()})
    torch.testing.assert_close(*states)


@pytest.mark.standin
@pytest.mark.parametrize("is_pooled", [False, True])
def test_only_distinct_rows_travel_and_the_step_is_the_cpu_s(torch_device, is_pooled):
    """The stand-in cannot see into a custom operator, so this makes the operator's own calls."""
    results = []
    for device in ("cpu", torch_device):
        bag = boxps.nn.EmbeddingBag(16, config=default_config(admit_probability=0.002))
        rows = table_of(bag).rows
        ids = (torch.arange(6000) % 10).to(device)
        starts = torch.tensor([0, 0, 7, 4000, 6000]).to(device) if is_pooled else None
        before = traffic.uploaded_bytes
        sums, lookup = rows.pull(ids, starts, 3, True)
        assert sums.device.type == device
        assert traffic.uploaded_bytes - before == (0 if device == "cpu" else 10 * 16 * 4)
        rows.push([rows.gradient(lookup, 1 + 100 * sums, False)])
        results.append({"sums": sums.cpu(), **bag.state_dict()})
    assert 0 < len(results[0]["ids"]) < 9
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
