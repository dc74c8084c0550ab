"""Slots that count no shows, and that keep only their newest values."""

import dataclasses

import numpy as np
import pyarrow as pa
import pytest

import boxps
import boxps.torch
import reference
from boxps import Slot, optim
from helpers import column, key_of, random_records

HISTORY = Slot("history", counted=False)


@pytest.mark.device
@pytest.mark.parametrize("rule", [optim.AdaGrad(), optim.SGD()], ids=["AdaGrad", "SGD"])
@pytest.mark.parametrize("keys", [3, 500])
def test_a_history_learns_as_any_slot_does_and_counts_nothing(dataset, rule, keys):
    config = boxps.Config(optimizer=rule, initial_range=0)
    box, expected = boxps.BoxWrapper(4, config=config), reference.Table(4, 0, config)
    records, random = random_records(0, 400, keys=keys), np.random.default_rng(0)
    data = dataset(box, records, ["item", HISTORY], batch_size=200)
    data.begin_pass()
    counts = np.zeros((keys, 2))
    for start, batch in zip((0, 200), data, strict=True):
        grad = random.normal(0, 0.01, (200, 2, 7)).astype(np.float32)
        clicks = random.integers(0, 2, 200)
        box.push(batch, grad, clicks=clicks)
        expected.push_pooled(records[start : start + 200], grad, clicks)
        for (items, _), click in zip(records[start : start + 200], clicks, strict=True):
            np.add.at(counts, items, [1, click])
    data.end_pass()
    pulled = box.table.pull(range(keys))
    np.testing.assert_array_equal(pulled[:, :2], counts)
    np.testing.assert_allclose(pulled[:, 2:], expected.pull(range(keys))[:, 2:], 1e-4, 1e-5)
    assert len(box.table) == len(expected.rows)


def test_a_history_shares_the_rows_of_its_key_space():
    box = boxps.BoxWrapper(4)
    data = boxps.BoxPSDataset(box)
    data.set_arrow({"item": ["x", "y"], "history": [["x"] * 9, ["x", "z"]]})
    data.set_use_var([Slot("item"), dataclasses.replace(HISTORY, key_space="item")])
    for _ in data.passes(2):
        for batch in data:
            box.push(batch, np.ones((len(batch), 2, 7)))
    assert len(box.table) == 3
    assert box.table.pull([key_of("item", text) for text in "xyz"])[:, 0].tolist() == [1, 1, 0]


def test_keep_last_reads_the_newest_values_of_text(box, dataset):
    records = random_records(0, 30_000, most=5)
    data = dataset(box, records, ["a", Slot("b", keep_last=2)])
    assert column(data, "a") == [a for a, _ in records]
    assert column(data, "b") == [b[-2:] for _, b in records]


def test_keep_last_reads_the_newest_of_a_list_with_their_weights(read):
    table = pa.table({"h": [[1, 2, 3], [], None, [4]], "w": [[0.5, 1.5, 2.5], [], None, [3.5]]})
    slots = [Slot("h", hashed=False, weight="w", keep_last=2), Slot("w", "float32")]
    assert read(table, use_var=slots) == {
        "h": [[2, 3], [], [], [4]],
        "w": [[1.5, 2.5], [], [], [3.5]],
    }


@pytest.mark.device
def test_padded_keeps_the_oldest_or_the_newest(box, dataset):
    box.table.push(range(1, 6), np.zeros((5, 5)), shows=range(1, 6))
    data = dataset(box, [[[1, 2, 3]], [[]], [[4]], [[5, 4]]], ["a"])
    data.begin_pass()
    sequences = boxps.torch.Embedding(box, pooling=None, counts=True)(next(iter(data)))["a"]
    for keep, longest in [("first", [1, 2]), ("last", [2, 3])]:
        rows, mask = sequences.padded(2, keep=keep)
        assert rows[..., 0].tolist() == [longest, [0, 0], [4, 0], [5, 4]]
        assert mask.tolist() == (rows[..., 0] > 0).tolist()
    with pytest.raises(ValueError, match="keep must be"):
        sequences.padded(2, keep="newest")


@pytest.mark.parametrize(
    "settings",
    [{"keep_last": 0}, {"dense": 2, "keep_last": 1}, {"dtype": "float32", "counted": False}],
)
def test_a_setting_that_cannot_apply_is_refused_by_name(settings):
    with pytest.raises(ValueError, match=list(settings)[-1]):
        Slot("a", **settings)
