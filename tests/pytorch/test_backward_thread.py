"""On a GPU, torch runs the backward pass on a thread of its own, where checkpoints pull again."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import boxps
from boxps.torch import fused_seqpool_cvm, pull_box_sparse
from helpers import random_records, sgd_box

pytestmark = pytest.mark.device


@pytest.fixture(autouse=True)
def backward_on_another_thread(monkeypatch):
    backward = torch.Tensor.backward
    with ThreadPoolExecutor(1) as thread:
        monkeypatch.setattr(
            torch.Tensor, "backward", lambda loss: thread.submit(backward, loss).result()
        )
        yield


@pytest.mark.parametrize("sweep", ["training", "frozen", "frozen, of another batch", "watched"])
def test_a_checkpointed_pull_learns_what_a_plain_one_does(dataset, tmp_path, sweep):
    def learn(call):
        box, weight = sgd_box(4, 0, range(30)), torch.ones(7, requires_grad=True)
        data = dataset(box, random_records(0, 40, keys=30), batch_size=20)
        data.begin_pass()

        def loss_of(batch):
            rows = pull_box_sparse([batch["a"], batch["b"]], 7)
            sums = fused_seqpool_cvm(rows, "sum", torch.ones(len(batch), 2))
            return (sum(sums) * weight).tanh().mean()

        def model(batch):
            return call(loss_of, next(iter(data)) if "another" in sweep else batch)

        options = {"update_sparse": "frozen" not in sweep}
        if sweep == "watched":
            options |= {"dump_fields": ["out", "out@GRAD"], "dump_fields_path": tmp_path}

        def outputs(batch):
            out = model(batch).expand(len(batch))
            return {"loss": out.mean(), "out": out}

        boxps.train_from_dataset(outputs, data, torch.optim.SGD([weight], 1), **options)
        data.end_pass()
        return weight.tolist(), box.table.fingerprint()

    plain = learn(lambda function, batch: function(batch))
    assert plain[0] != [1] * 7
    assert learn(lambda function, batch: checkpoint(function, batch, use_reentrant=False)) == plain
