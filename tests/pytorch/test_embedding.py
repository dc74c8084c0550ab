"""Pulls with autograd, against torch's own embeddings on a copy of the rows."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import boxps
from boxps import Slot
from boxps.torch import (
    Embedding,
    SparseOptimizer,
    pull_box_extended_sparse,
    pull_box_sparse,
    sequence_pool,
)
from helpers import LABEL, labelled, random_records, sgd_box

pytestmark = pytest.mark.device

KEYS = range(60)
SLOTS = [LABEL, "a", "b"]
RECORDS = labelled(random_records(0, 3000, keys=60))


def loss_of(values):
    """A mean over records, whose gradient differs by column and depends on the values."""
    return (values * torch.linspace(-1, 2, values.shape[-1])).sin().flatten(1).sum(1).mean()


def occurrences(records, slots=(1, 2)):
    """Each key's shows and clicks."""
    counts = np.zeros((len(KEYS), 2))
    for record in records:
        for key in (key for slot in slots for key in record[slot]):
            counts[key] += 1, record[0][0]
    return counts


def bag_inputs(slot):
    return torch.tensor(slot.values.astype(np.int64)), torch.tensor(slot.offsets)


def assert_stepped(box, before, weights, records, counts):
    after = box.table.pull(KEYS)
    np.testing.assert_array_equal(after[:, :2] - before[:, :2], counts)
    expected = records * weights.grad.numpy()
    np.testing.assert_allclose(before[:, 2:] - after[:, 2:], expected, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("dims", [(0, 0), (8, 0), (21, 3)])
@pytest.mark.parametrize("pooling", ["sum", "mean", "weighted"])
@pytest.mark.parametrize("slots", [None, ["b"]])
def test_pooling_and_its_step_match_embedding_bag(dataset, dims, pooling, slots):
    box, random = sgd_box(*dims, KEYS), np.random.default_rng(1)
    before = box.table.pull(KEYS)
    records = [
        [*record, random.normal(size=len(record[2])).round(2).tolist()] for record in RECORDS
    ]
    weight = "w" if pooling == "weighted" else None
    data = dataset(box, records, [LABEL, "a", Slot("b", weight=weight), Slot("w", "float32")], 9999)
    data.local_shuffle()
    data.begin_pass()
    (batch,) = data
    embedding = Embedding(box, slots, pooling="mean" if pooling == "mean" else "sum")
    weights, expected = torch.tensor(before[:, 2:], requires_grad=True), []
    for slot in slots or "ab":
        keys, offsets = bag_inputs(batch[slot])
        factors = torch.tensor(batch["w"].values) if weight and slot == "b" else None
        options = {"mode": embedding._pooling, "per_sample_weights": factors}
        expected.append(functional.embedding_bag(keys, weights, offsets[:-1], **options))
    pooled, expected = embedding(batch), torch.stack(expected, 1)
    torch.testing.assert_close(pooled, expected)
    assert pooled.shape[2] == embedding.width
    loss_of(expected).backward()
    loss_of(pooled).backward()
    assert embedding.step()
    data.end_pass()
    assert_stepped(box, before, weights, 3000, occurrences(RECORDS, [2] if slots else [1, 2]))


def test_sequences_pad_and_step_as_a_plain_lookup_does(dataset):
    box = sgd_box(5, 2, KEYS)
    before = box.table.pull(KEYS)
    data = dataset(box, RECORDS, SLOTS, 9999)
    data.begin_pass()
    (batch,) = data
    embedding = Embedding(box, pooling=None)
    weights, sequences = torch.tensor(before[:, 2:], requires_grad=True), embedding(batch)
    assert list(sequences) == ["a", "b"]
    for slot, length in ((1, 2), (2, None)):
        rows = [weights[record[slot][:length]] for record in RECORDS]
        expected = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        padded, mask = sequences[SLOTS[slot]].padded(length)
        torch.testing.assert_close(padded, expected)
        assert mask.sum(1).tolist() == [len(row) for row in rows]
        loss_of(expected).backward()
        loss_of(padded).backward(retain_graph=True)
    embedding.step()
    data.end_pass()
    assert_stepped(box, before, weights, 3000, occurrences(RECORDS))


def test_a_slot_pulled_three_ways_sums_its_gradients_and_counts_once(dataset):
    box = sgd_box(4, 2, KEYS)
    before = box.table.pull(KEYS)
    data = dataset(box, RECORDS, SLOTS, 9999)
    data.begin_pass()
    (batch,) = data
    weights = torch.tensor(before[:, 2:], requires_grad=True)
    keys, offsets = bag_inputs(batch["a"])
    sums = functional.embedding_bag(keys, weights, offsets[:-1], mode="sum")
    expected = loss_of(sums) + loss_of(sums[:, :5]) + loss_of(weights[keys, 5:])
    rows = pull_box_sparse(batch["a"], 7)
    (_, unused), (expand, _) = pull_box_extended_sparse([batch["a"], batch["b"]], 7, 2)
    np.testing.assert_array_equal(rows.detach(), before[keys, :7])
    np.testing.assert_array_equal(unused.offsets, batch["b"].offsets)
    loss = loss_of(Embedding(box, ["a"])(batch)) + loss_of(sequence_pool(rows)[:, 2:])
    (loss + loss_of(expand)).backward()
    expected.backward()
    SparseOptimizer(box).step()
    data.end_pass()
    assert_stepped(box, before, weights, 3000, occurrences(RECORDS))


def train_once(dataset, batch_size, step, config=None, pulls=1):
    """One step over all records, with AdaGrad, which divides by each key's occurrences."""
    box = boxps.BoxWrapper(4, config=config)
    box.table.push(KEYS, np.ones((len(KEYS), 5)))
    embedding, data = Embedding(box), dataset(box, RECORDS[:2048], SLOTS, batch_size)
    data.begin_pass()
    share = batch_size / 2048 / pulls
    step(embedding, [loss_of(embedding(batch)) * share for batch in data for _ in range(pulls)])
    data.end_pass()
    return box.table


def plain_step(embedding, losses):
    for loss in losses:
        loss.backward()
    embedding.step()


def test_two_half_batches_and_a_scaled_loss_give_the_bits_of_one_plain_step(dataset):
    def scaled_step(embedding, losses):
        (1024 * sum(losses)).backward()
        embedding.step(loss_scale=1024)

    whole = train_once(dataset, 2048, plain_step)
    assert train_once(dataset, 1024, plain_step).fingerprint() == whole.fingerprint()
    assert train_once(dataset, 1024, scaled_step).fingerprint() == whole.fingerprint()
    twice = train_once(dataset, 2048, plain_step, pulls=2)
    np.testing.assert_allclose(twice.pull(KEYS), whole.pull(KEYS), atol=1e-6)


@pytest.mark.parametrize("overflow", [None, "sparse", "dense"])
def test_a_grad_scaler_steps_both_parts_or_neither(dataset, overflow):
    weight = torch.nn.Parameter(torch.ones(()))

    def step(embedding, losses):
        optimizer = SparseOptimizer(embedding._box, torch.optim.SGD([weight], 0.25))
        scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        factors = [torch.inf if overflow == part else 1 for part in ("sparse", "dense")]
        scaler.scale(sum(losses) * factors[0] + weight * factors[1]).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        assert scaler.get_scale() == (512 if overflow else 1024)

    expected = train_once(dataset, 2048, (lambda *_: None) if overflow else plain_step)
    assert train_once(dataset, 2048, step).fingerprint() == expected.fingerprint()
    assert weight.item() == (1 if overflow else 0.75)


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("pooling", ["sum", None])
def test_a_bad_gradient_names_its_place_and_stops_the_dense_step_too(dataset, skip, pooling):
    box, weight = sgd_box(4, 0, KEYS, skip_bad_gradients=skip), torch.nn.Parameter(torch.ones(()))
    before = box.table.fingerprint()
    optimizer = SparseOptimizer(box, torch.optim.SGD([weight], 1))
    data = dataset(box, [[[1], [2, 3]], [[4], [5]]])
    data.begin_pass()
    pulled = Embedding(box, pooling=pooling)(*data)
    (weight + torch.nan * (pulled[1, 1] if pooling else pulled["b"].values[2]).sum()).backward()
    if skip:
        assert not optimizer.step()
    else:
        with pytest.raises(boxps.DataError, match="slot 'b' in record 1 of the batch"):
            optimizer.step()
    data.end_pass()
    assert (box.table.fingerprint(), weight.item()) == (before, 1)


def test_only_a_backward_pass_and_a_step_change_the_table(dataset):
    box = sgd_box(4, 0, KEYS)
    before, embedding = box.table.fingerprint(), Embedding(box, counts=True)
    data = dataset(box, RECORDS, SLOTS, 9999)
    data.begin_pass()
    (batch,) = data
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            np.testing.assert_array_equal(embedding(batch), box.pull(batch))
    pooled = embedding(batch).relu_()
    torch.autograd.grad(pooled.sum(), pooled)
    embedding.step()
    embedding(batch).sum().backward()
    embedding.zero_grad()
    embedding.step()
    embedding(batch).sum().backward()
    with pytest.warns(RuntimeWarning, match="never applied"):
        data.end_pass()
    embedding.step()
    assert box.table.fingerprint() == before


@pytest.mark.parametrize(
    ("options", "shows", "clicks"),
    [({}, 1, 1), ({"clicks": False}, 1, 0), ({"clicks": "other"}, 1, 0.5), ({"count": True}, 2, 2)],
)
def test_a_second_sweep_counts_only_on_request(box, dataset, options, shows, clicks):
    data = dataset(box, "1 1 1 0.5 1 7\n", [LABEL, Slot("other", "float32", dense=1), "a"])
    embedding = Embedding(box)
    data.begin_pass()
    for _ in range(2):
        embedding(*data).sum().backward()
        embedding.step(**options)
    data.end_pass()
    assert box.table.pull([7])[0, :2].tolist() == [shows, clicks]


def test_wrong_pulls_say_what_is_right(box, dataset):
    data = dataset(box, RECORDS, SLOTS, 2000)
    data.begin_pass()
    first, second = data
    with pytest.raises(ValueError, match=r"size must be embedx_dim \+ 3 = 7, .* not 2"):
        pull_box_sparse(first["a"], 2)
    with pytest.raises(ValueError, match="expand_embed_dim = 0, not 64"):
        pull_box_extended_sparse(first["a"], 7)
    with pytest.raises(ValueError, match="float32"):
        pull_box_sparse(first["a"], 7, "float64")
    with pytest.raises(ValueError, match="one batch"):
        pull_box_sparse([first["a"], second["b"]], 7)
    with pytest.raises(TypeError, match="not dense"):
        pull_box_sparse(first["label"], 7)
    with pytest.raises(ValueError, match="'c' is not an embedded slot; those are: a, b"):
        Embedding(box, ["c"])(first)
    with pytest.raises(boxps.StateError, match="another BoxWrapper"):
        Embedding(boxps.BoxWrapper(4))(first)
