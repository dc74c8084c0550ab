import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import boxps
from boxps import optim

pytestmark = pytest.mark.cpu_only

EDGE_KEYS = [0, 1, 2**63 - 1, 2**63, 2**64 - 1]


def ones(count, dim=4):
    return np.ones((count, 1 + dim), np.float32)


def test_no_key_is_reserved_and_an_int64_names_the_same_bits(box):
    box.table.push(EDGE_KEYS, ones(5), shows=[1, 2, 3, 4, 5])
    signed = np.array(EDGE_KEYS, np.uint64).view(np.int64)
    assert box.table.pull(signed)[:, 0].tolist() == [1, 2, 3, 4, 5]
    assert box.table.pull([-1, 2**63])[:, 0].tolist() == [5, 4]
    assert box.table.pull(np.int8([-1, 9, 1])[::2])[:, 0].tolist() == [5, 2]
    assert box.table.to_arrow()["key"].to_pylist() == EDGE_KEYS


@pytest.mark.parametrize("keys", [np.array([1.0]), [1.5], ["1"], [None], [True]])
def test_keys_that_are_not_integers_are_refused(box, keys):
    with pytest.raises(TypeError, match="keys"):
        box.table.pull(keys)


@pytest.mark.parametrize(
    ("keys", "grads", "options", "word"),
    [
        ([2**64], ones(1), {}, "keys"),
        ([[1]], ones(1), {}, "keys"),
        ([1], ones(2), {}, "grads"),
        ([1], ones(1, 6), {}, "grads"),
        ([1], ones(1), {"shows": [1, 1]}, "shows"),
        ([1], ones(1), {"shows": [-1]}, "shows"),
        ([1], ones(1), {"clicks": [np.nan]}, "clicks"),
        ([1], ones(1), {"slots": [-1]}, "slots"),
    ],
)
def test_a_bad_push_is_refused_by_name_and_creates_nothing(box, keys, grads, options, word):
    with pytest.raises(ValueError, match=word):
        box.table.push(keys, grads, **options)
    assert len(box.table) == 0


def test_a_pull_creates_nothing_and_empty_calls_work(box):
    assert box.table.pull([5, 5]).tolist() == [[0] * 7] * 2
    assert box.table.pull([]).shape == (0, 7)
    box.table.push([], ones(0))
    assert (box.table.remove([]), len(box.table), box.table.to_arrow().num_rows) == (0, 0, 0)


def test_counts_go_on_where_a_float32_stops(box):
    for shows in (2**24, 1, 1, 1):
        box.table.push([1], ones(1), shows=[shows])
    assert box.table.to_arrow()["show"].to_pylist() == [2**24 + 3]


def test_a_key_below_the_threshold_has_no_vector():
    table = boxps.BoxWrapper(4, 0, config=boxps.Config(embedx_threshold=10)).table
    table.push([1, 2, 3], ones(3), shows=[99, 100, 10], clicks=[0, 0, 10])
    assert table.to_arrow()["has_embedx"].to_pylist() == [False, True, True]
    assert table.pull([1, 2, 3])[:, 3:].any(axis=1).tolist() == [False, True, True]
    assert table.stats()["vectors"] == 2


def test_initial_vectors_are_uniform_and_depend_only_on_seed_and_key():
    def initial(keys, **settings):
        config = boxps.Config(initial_range=0.5, **settings)
        table = boxps.BoxWrapper(6, 2, config=config).table
        table.push(keys, ones(len(keys), 8))
        return table.pull(range(5000))[:, 3:]

    keys = np.arange(5000)
    vectors = initial(keys)
    np.testing.assert_array_equal(vectors, initial(keys[::-1], embedx_threshold=0.1))
    assert np.mean(vectors == initial(keys, seed=1)) < 0.001
    np.testing.assert_allclose(np.histogram(vectors, 10, (-0.5, 0.5))[0], 4000, rtol=0.06)
    assert np.abs(np.corrcoef(vectors.T) - np.eye(8)).max() < 0.06


def test_to_arrow_has_every_field_of_a_row():
    config = boxps.Config(embedx_optimizer=optim.Adam(beta1=0.5, beta2=0.75), initial_range=0)
    table = boxps.BoxWrapper(2, 1, config=config).table
    table.push([7, 7], np.zeros((2, 4)), clicks=[1, 0], slots=[9, 4])
    table.push([7], [[2, 4, -8, 2]])
    assert table.to_arrow().to_pylist() == [
        {
            "key": 7,
            "slot": 4,
            "show": 3,
            "click": 1,
            "delta_score": pytest.approx(1.2),
            "unseen_days": 0,
            "embed_w": pytest.approx(-0.1),
            "has_embedx": True,
            "embedx": pytest.approx([-0.001, 0.001]),
            "expand": pytest.approx([-0.001]),
            "embed_state": [4],
            "embedx_state": [2, -4, 4, 16, 0.25, 0.5625],
            "expand_state": [1, 1, 0.25, 0.5625],
        }
    ]


def test_the_fingerprint_sees_keys_counts_weights_and_state_but_not_order():
    def fingerprint(keys=(1, 2), grad=(0, 0, 0), threads=1, **options):
        # Weights that cannot move show a change of state alone.
        rule = optim.AdaGrad(learning_rate=options.pop("rate", 0))
        table = boxps.BoxWrapper(2, config=boxps.Config(optimizer=rule), threads=threads).table
        for _ in range(2):
            table.push(keys, [grad] * 2, **options)
        return table.fingerprint()

    assert fingerprint() == fingerprint(keys=(2, 1), threads=9, slots=[3, 4])
    variants = [
        fingerprint(),
        fingerprint(keys=(1, 3)),
        fingerprint(shows=[1, 2]),
        fingerprint(shows=[2, 1]),
        fingerprint(clicks=[1, 0]),
        *(fingerprint(grad=grad, rate=rate) for grad in [(1, 0, 0), (0, 1, 0)] for rate in (0, 1)),
    ]
    assert len(set(variants)) == len(variants)


@pytest.mark.parametrize("threshold", [0, 0.1])
def test_a_removed_key_starts_afresh_and_its_memory_is_reused(threshold):
    table = boxps.BoxWrapper(4, 0, config=boxps.Config(embedx_threshold=threshold)).table
    keys = np.arange(50_000)
    table.push(keys, ones(len(keys)))
    fresh, size = table.fingerprint(), table.stats()["bytes"]
    for turn in (1, 2, 3, 4, 0):
        table.push(keys, ones(len(keys)))
        assert table.remove(np.concatenate([keys, keys, [-5]])) == len(keys)
        assert len(table) == 0
        keys = np.arange(50_000) + (turn << 40)
        table.push(keys, ones(len(keys)))
    assert table.fingerprint() == fresh
    assert table.stats()["bytes"] < 1.15 * size


def test_many_threads_lose_no_update_and_see_only_whole_rows():
    rule = optim.SGD(learning_rate=1, weight_bounds=(-1e6, 1e6))
    table = boxps.BoxWrapper(20, 0, config=boxps.Config(optimizer=rule, initial_range=0)).table

    def work(seed):
        random, pushes = np.random.default_rng(seed), np.zeros(40_000)
        for turn in range(30):
            keys = random.choice(len(pushes), 10_000 if turn % 3 else 50, replace=False)
            table.push(keys, -ones(len(keys), 20))
            pushes[keys] += 1
            rows = table.pull(keys)
            assert (rows[:, 2] == rows[:, 0]).all()
            assert (rows[:, 3:] == rows[:, :1] - 1).all()
            own = np.arange(100) + (seed + 1 << 40)
            table.push(own, ones(100, 20))
            assert table.remove(own) == 100
        return pushes

    with ThreadPoolExecutor(6) as pool:
        pushes = sum(pool.map(work, range(6)))
    np.testing.assert_array_equal(table.pull(range(len(pushes)))[:, 0], pushes)
    assert len(table) == np.count_nonzero(pushes)


def test_a_table_outlives_its_wrapper():
    box = boxps.BoxWrapper(4, 0)
    table = box.table
    table.push([1], ones(1))
    box.finalize()
    del box
    gc.collect()
    table.push([1, 2], ones(2))
    assert table.pull([1, 2])[:, 0].tolist() == [2, 1]
