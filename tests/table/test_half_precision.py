"""float16 rows, against float32 rows and NumPy's float16."""

import numpy as np
import pytest

import boxps
from boxps import optim
from helpers import DEVICE, random_records, train


def table_of(dims, dtype, **settings):
    return boxps.BoxWrapper(*dims, config=boxps.Config(dtype=dtype, **settings)).table


@pytest.mark.parametrize("dims", [(1, 0), (8, 0), (16, 0), (17, 4), (64, 0)])
@pytest.mark.parametrize("threshold", [0, 0.15])
@pytest.mark.parametrize(
    "rule", [optim.AdaGrad(), optim.Adam(), optim.RowWiseAdaGrad(), optim.Ftrl()], ids=repr
)
def test_rows_are_halves_within_rounding_of_float32(dims, threshold, rule):
    settings = {"optimizer": rule, "embedx_threshold": threshold, "initial_range": 0.1}
    half, full = (table_of(dims, dtype, **settings) for dtype in ("float16", "float32"))
    random, keys = np.random.default_rng(0), np.arange(300)
    for _ in range(6):
        grads = random.normal(size=(300, 1 + sum(dims)))
        half.push(keys, grads)
        full.push(keys, grads)
    rows, expected = half.pull(keys), full.pull(keys)
    np.testing.assert_array_equal(rows[:, :3], expected[:, :3])
    np.testing.assert_array_equal(rows[:, 3:], rows[:, 3:].astype(np.float16))
    # Each step can be one spacing off, which below 1 is at most 2**-11.
    np.testing.assert_allclose(rows[:, 3:], expected[:, 3:], 0, 6 * 2**-11)
    assert np.abs(expected[:, 3:]).mean() > 0.01


def test_steps_far_below_the_spacing_add_up():
    table = table_of((16, 0), "float16", optimizer=optim.SGD(learning_rate=1), initial_range=0)
    keys = np.arange(200)
    for _ in range(2):
        table.push(keys, np.full((200, 17), -1.0))
    for _ in range(400):
        table.push(keys, np.full((200, 17), -(2.0**-15)))
    # In spacings: a binomial of 400 trials, each with a chance of 1 in 32.
    moved = (table.pull(keys)[:, 3:] - 1) * 2**10
    assert moved.mean() == pytest.approx(12.5, abs=0.3)
    assert moved.var() == pytest.approx(12.5 * 31 / 32, rel=0.2)


def test_an_unbounded_weight_stops_at_the_largest_half():
    rule = optim.SGD(learning_rate=1, weight_bounds=(-np.inf, np.inf))
    table = table_of((2, 0), "float16", optimizer=rule, eager_vectors=True)
    table.push([1], [[0, -1e9, 1e9]])
    assert table.pull([1])[0, 3:].tolist() == [65504, -65504]


@pytest.mark.device
@pytest.mark.parametrize("dim", [5, 16, 64])
def test_rounding_repeats_whatever_the_threads_and_the_instruction_set(dataset, monkeypatch, dim):
    def rows(threads=1, device=DEVICE, seed=0):
        config = boxps.Config(dtype="float16", initial_range=0.1, seed=seed)
        box = boxps.BoxWrapper(dim, config=config, threads=threads, device=device)
        train(box, dataset(box, random_records(0, 900), batch_size=300))
        return box.table.pull(range(3000))

    expected = rows()
    np.testing.assert_array_equal(rows(threads=3), expected)
    assert (rows(seed=1) != expected).any()
    # A GPU sums in another order, which now and then tips a rounding.
    assert (rows(device="cpu") == expected).mean() > 0.98
    monkeypatch.setenv("BOXPS_SIMD", "portable")
    np.testing.assert_array_equal(rows(), expected)


def test_another_dtype_is_refused_by_name():
    with pytest.raises(ValueError, match=r"dtype.*bfloat16"):
        boxps.Config(dtype="bfloat16")
