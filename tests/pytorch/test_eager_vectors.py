"""`eager_vectors`: a new key starts as a row of torch's own embedding does."""

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy, normalize

import boxps
import boxps.torch
from boxps import optim
from helpers import random_records

pytestmark = pytest.mark.device


def eager(dim=8, **settings):
    config = boxps.Config(**{"eager_vectors": True, "initial_range": 0.1} | settings)
    return boxps.BoxWrapper(dim, config=config)


def initial_rows(keys):
    """A table without the option gives a key the same vector, after its first push."""
    table = eager(eager_vectors=False).table
    table.push(keys, np.zeros((len(keys), 9)))
    return torch.from_numpy(table.pull(keys)[:, 2:])


def test_it_trains_as_torch_does_from_the_first_step(dataset):
    box, records = eager(optimizer=optim.SGD(learning_rate=0.01)), random_records(0, 90, 1, 200)
    theirs = torch.nn.EmbeddingBag.from_pretrained(initial_rows(range(200)), False, mode="sum")
    # The table takes the gradient of the summed loss.
    optimizer, ours = torch.optim.SGD(theirs.parameters(), 0.01 * 30), boxps.torch.Embedding(box)
    data = dataset(box, records, ["a"], batch_size=30)
    data.begin_pass()
    for batch in data:
        keys = torch.from_numpy(batch["a"].values.astype(np.int64))
        pulled = ours(batch)[:, 0], theirs(keys, torch.from_numpy(batch["a"].offsets[:-1]))
        torch.testing.assert_close(*pulled)
        optimizer.zero_grad()
        sum((rows - 1).square().mean() for rows in pulled).backward()
        optimizer.step()
        ours.step()
    data.end_pass()
    seen = sorted({key for (bag,) in records for key in bag})
    assert len(box.table) == len(seen)
    np.testing.assert_allclose(box.table.pull(seen)[:, 2:], theirs.weight.detach()[seen], 0, 1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_an_unknown_key_reads_zeros_unless_it_is_training(dataset, dtype):
    box = eager(dtype=dtype)
    data, embedding = dataset(box, [[[7]]], ["a"]), boxps.torch.Embedding(box)
    data.begin_pass()
    (batch,) = data
    initial = initial_rows([7]).to(getattr(torch, dtype)).float()
    assert torch.equal(embedding(batch)[0], initial)
    assert torch.equal(boxps.torch.Embedding(box, pooling=None)(batch)["a"].values, initial)
    seen = []
    boxps.infer_from_dataset(lambda batch: seen.append(embedding(batch)) or {}, data)
    seen.append(embedding.eval()(batch))
    box.set_test_mode(True)
    seen.append(box.pull(batch))
    data.end_pass()
    assert not any(rows.any() for rows in [*seen, box.table.pull([7])])
    assert len(box.table) == 0


def two_towers(box):
    torch.manual_seed(0)
    data = boxps.BoxPSDataset(box)
    data.set_arrow({"user": list(range(32)) * 20, "item": list(range(32)) * 20})
    data.update_settings(use_var=[boxps.Slot("user", dense=1), boxps.Slot("item")], batch_size=32)
    items, users = boxps.torch.Embedding(box), torch.nn.Embedding(32, 9)

    def model(batch):
        user, item = normalize(users(batch.tensor("user")[:, 0])), normalize(items(batch)[:, 0])
        return cross_entropy(user @ item.T / 0.1, torch.arange(len(batch)))

    optimizer = torch.optim.Adam(users.parameters())
    return [boxps.train_from_dataset(model, data, optimizer).loss for _ in data.passes(320)]


def test_a_cosine_model_learns_and_without_the_option_is_told_of_it():
    assert two_towers(eager())[-1] < 0.5 * np.log(32)
    with pytest.raises(boxps.DataError, match=r"Config\(eager_vectors=True\)"):
        two_towers(eager(eager_vectors=False))
    with pytest.warns(boxps.DataWarning, match=r"nothing was learned.*eager_vectors"):
        two_towers(eager(eager_vectors=False, skip_bad_gradients=True))


def test_it_cannot_go_with_a_threshold():
    with pytest.raises(ValueError, match=r"eager_vectors.*embedx_threshold"):
        eager(embedx_threshold=1)
