import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import boxps
import reference
from boxps import optim
from helpers import bags, random_records

pytestmark = pytest.mark.device

NAMES = ["a", "b", "c"]


def check_pass(box, expected, data, random, slots=None, count=True, after_step=lambda: None):
    """Trains one open pass in both tables, and compares every pull."""
    for batch in data:
        records = list(zip(*(bags(batch[name]) for name in slots or NAMES), strict=True))
        pooled = box.pull(batch, slots=slots)
        np.testing.assert_allclose(pooled, expected.pull_pooled(records), 1e-4, 1e-5)
        grad = (random.normal(size=pooled.shape) / len(batch)).astype(np.float32)
        clicks = random.integers(0, 2, len(batch))
        box.push(batch, grad, clicks=clicks, slots=slots, count=count)
        expected.push_pooled(records, grad, clicks, count)
        after_step()


def check_table(box, expected):
    keys = sorted(expected.rows)
    assert box.table.to_arrow()["key"].to_pylist() == keys
    np.testing.assert_allclose(box.table.pull(keys), expected.pull(keys), 1e-4, 1e-5)


def preload_when(event, data, hook):
    """Its keys are looked up only once the event is set, however quickly it is parsed."""

    def wait(records):
        assert event.wait(60)
        return records

    data.set_hook("records_loaded", hook(wait))
    data.preload_into_memory()


def passes(least, most):
    bag = st.lists(st.sampled_from([1, 2, 3, 4, 5, 6, 7, 2**64 - 1]), min_size=least, max_size=most)
    return st.lists(st.lists(bag, min_size=3, max_size=3), max_size=12)


@given(
    contents=st.lists(passes(1, 1) | passes(0, 5), min_size=2, max_size=3),
    dims=st.sampled_from([(0, 0), (3, 0), (8, 0), (16, 0), (16, 3), (40, 0)]),
    rule=st.sampled_from([optim.AdaGrad(), optim.StdAdaGrad(), optim.SGD(), optim.Ftrl()]),
    threshold=st.sampled_from([0, 1.5]),
    batch_size=st.integers(1, 13),
    slots=st.sampled_from([None, ["c", "a"], ["b"]]),
    shuffle=st.booleans(),
    count=st.sampled_from([True, True, False]),
)
def test_passes_match_numpy_while_the_next_is_preloaded(
    dataset, hook, contents, dims, rule, threshold, batch_size, slots, shuffle, count
):
    config = boxps.Config(optimizer=rule, embedx_threshold=threshold, initial_range=0)
    box, expected = boxps.BoxWrapper(*dims, config=config), reference.Table(*dims, config)
    random = np.random.default_rng(0)
    datasets = [dataset(box, records, NAMES, batch_size, load=False) for records in contents]
    datasets[0].load_into_memory()
    for data, following in zip(datasets, [*datasets[1:], None], strict=True):
        if shuffle:
            data.local_shuffle()
        data.begin_pass()
        has_stepped = threading.Event()
        if following:
            preload_when(has_stepped, following, hook)
        check_pass(box, expected, data, random, slots, count, has_stepped.set)
        has_stepped.set()
        data.end_pass()
        if following:
            following.wait_preload_done()
    check_table(box, expected)


def test_steps_match_numpy_for_as_long_as_a_large_preload_inserts_keys(dataset, hook):
    config = boxps.Config(embedx_threshold=1.5, initial_range=0)
    box, expected = boxps.BoxWrapper(8, config=config, threads=3), reference.Table(8, 0, config)
    data = dataset(box, random_records(1, 60, 3, keys=50), NAMES, 20)
    # It shares those keys, and brings so many more that every shard's index must grow.
    keys = np.arange(1, 600_001, dtype=np.uint64).reshape(3, -1)
    following = dataset(box, [], NAMES, load=False)
    following.set_arrow(pa.table(dict(zip(NAMES, keys, strict=True))))
    following.set_use_var([boxps.Slot(name, hashed=False) for name in NAMES])
    random, has_stepped = np.random.default_rng(0), threading.Event()
    data.begin_pass()
    preload_when(has_stepped, following, hook)
    with ThreadPoolExecutor() as thread:
        loaded = thread.submit(following.wait_preload_done)
        while not loaded.done():
            check_pass(box, expected, data, random, after_step=has_stepped.set)
    loaded.result()
    data.end_pass()
    assert box.table.stats()["reserved_rows"] == keys.size - len(expected.rows) < keys.size
    check_table(box, expected)


@pytest.mark.parametrize(("dim", "threshold", "most"), [(16, 0, 0), (16, 1, 4), (35, 0, 4)])
def test_batches_large_enough_for_many_threads_match_numpy(dataset, dim, threshold, most):
    config = boxps.Config(embedx_threshold=threshold, initial_range=0)
    box, expected = boxps.BoxWrapper(dim, config=config, threads=3), reference.Table(dim, 0, config)
    records = random_records(1, 9000, 3, most=most or 1)
    if not most:
        records = [[bag or [9] for bag in record] for record in records]
    data = dataset(box, records, NAMES, 4000)
    data.begin_pass()
    check_pass(box, expected, data, np.random.default_rng(0))
    data.end_pass()
    check_table(box, expected)


def test_a_key_in_two_slots_gets_one_update_and_the_lower_slot(box, dataset):
    data = dataset(box, [[[], [7, 8]], [[7], [7, 8, 9]]])
    data.begin_pass()
    (batch,) = data
    grad = np.zeros((2, 2, 7), np.float32)
    grad[..., :3] = [np.nan, 1e30, 0]
    grad[..., 2] = [[100, 0.1], [0.2, 0.3]]
    box.push(batch, grad, clicks=[[1], [0]])
    data.end_pass()
    rows = box.table.to_arrow().to_pydict()
    assert (rows["slot"], rows["show"], rows["click"]) == ([0, 1, 1], [3, 2, 1], [1, 1, 0])
    mean_gradients = 2 * np.array([0.6 / 3, 0.4 / 2, 0.3])
    np.testing.assert_allclose(rows["embed_w"], -0.05 * mean_gradients, 1e-6)


def test_a_result_that_is_still_held_is_never_overwritten(box, dataset):
    data = dataset(box, [[[1], [2]]])
    data.begin_pass()
    (batch,) = data
    views = []
    for _ in range(12):
        views.append(box.pull(batch)[0, :, 0])
        box.pull(batch)[:] = -1
        box.push(batch, np.zeros((1, 2, 7)))
    box.finalize()
    assert [view.tolist() for view in views] == [[shows, shows] for shows in range(12)]


def test_out_is_filled_and_gradients_of_any_layout_are_read_right(box, dataset):
    data = dataset(box, [[[1], []], [[2], [3]]])
    data.begin_pass()
    (batch,) = data
    box.push(batch, np.asfortranarray(np.arange(28.0).reshape(2, 2, 7)))
    out = np.full((2, 2, 7), np.nan, np.float32)
    assert box.pull(batch, out=out) is out
    np.testing.assert_allclose(out[..., 2], [[-0.2, 0], [-1.6, -2.3]], 1e-6)
    assert not out[0, 1].any()
    assert box.pull(batch, slots=[]).shape == (2, 0, 7)


def read_only(array):
    array.flags.writeable = False
    return array


GOOD = np.zeros((2, 2, 7), np.float32)


@pytest.mark.parametrize(
    ("method", "options", "error", "word"),
    [
        ("pull", {"slots": ["z"]}, ValueError, "'z' is not an embedded slot; those are: a, b"),
        ("pull", {"slots": "a"}, TypeError, "list"),
        ("pull", {"out": GOOD[:1]}, ValueError, "shape"),
        ("pull", {"out": GOOD.astype(np.float64)}, TypeError, "float32"),
        ("pull", {"out": np.asfortranarray(GOOD)}, ValueError, "contiguous"),
        ("pull", {"out": read_only(GOOD.copy())}, ValueError, "writable"),
        ("push", {"grad": GOOD.reshape(2, 7, 2)}, ValueError, "shape"),
        ("push", {"grad": GOOD[0]}, ValueError, "dimension"),
        ("push", {"grad": GOOD, "slots": ["a", "a"]}, ValueError, "twice"),
        ("push", {"grad": GOOD, "clicks": [1]}, ValueError, "clicks"),
        ("push", {"grad": GOOD, "clicks": [1, -1]}, boxps.DataError, "record 1"),
    ],
)
def test_wrong_arguments_are_refused_by_name(box, dataset, method, options, error, word):
    data = dataset(box, [[[1], [2]], [[3], [4]]])
    data.begin_pass()
    with pytest.raises(error, match=word):
        getattr(box, method)(next(iter(data)), **options)
    assert len(box.table) == 0
