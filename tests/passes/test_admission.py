"""`admit_probability`, against the binomial law and against itself."""

import numpy as np
import pytest

import boxps
from helpers import keys_of, random_records

pytestmark = pytest.mark.device


def admitting(chance, threads=2, **settings):
    config = boxps.Config(admit_probability=chance, **settings)
    return boxps.BoxWrapper(4, config=config, threads=threads)


def push_all(box, data, click=0):
    for batch in data:
        shape = box.pull(batch).shape
        box.push(batch, np.ones(shape) / len(batch), clicks=np.full(len(batch), click))


def keys_after(box, data, pass_rows=10**6, seed=None):
    for _ in data.passes(pass_rows):
        if seed is not None:
            data.local_shuffle(seed=seed)
        push_all(box, data)
    return set(box.table.to_arrow()["key"].to_pylist())


def assert_binomial(count, trials, chance):
    assert abs(count - trials * chance) < 4.5 * np.sqrt(trials * chance * (1 - chance))


@pytest.mark.parametrize("chance", [0.05, 0.5])
@pytest.mark.parametrize("layout", ["once", "in three records", "thrice in a cell", "in two slots"])
def test_each_occurrence_has_its_own_chance(dataset, chance, layout):
    keys = range(1, 2001)
    times, records = {
        "once": (1, [[[key], []] for key in keys]),
        "in three records": (3, [[[key], []] for key in keys] * 3),
        "thrice in a cell": (3, [[[key] * 3, []] for key in keys]),
        "in two slots": (2, [[[key], [key]] for key in keys]),
    }[layout]
    box = admitting(chance)
    admitted = keys_after(box, dataset(box, records, load=False), pass_rows=2000)
    assert_binomial(len(admitted), len(keys), 1 - (1 - chance) ** times)


def test_a_click_always_admits_but_not_through_a_history(dataset):
    box = admitting(0.1)
    records = [[[key], [key + 1000]] for key in range(1, 1001)]
    data = dataset(box, records, ["item", boxps.Slot("history", counted=False)])
    data.begin_pass()
    push_all(box, data, click=1)
    data.end_pass()
    assert len(keys_of(box.table, range(1, 1001))) == 1000
    assert_binomial(len(box.table) - 1000, 1000, 0.1)


def test_only_the_seed_and_the_input_decide(dataset):
    def admitted(threads=2, batch_size=500, pass_rows=10**6, shuffle=None, **settings):
        box = admitting(0.2, threads, **settings)
        data = dataset(box, random_records(0, 1500), batch_size=batch_size, load=False)
        return keys_after(box, data, pass_rows, shuffle)

    expected = admitted()
    assert admitted(threads=1, batch_size=170) == expected
    assert admitted(pass_rows=400, shuffle=5) == expected
    assert admitted(dtype="float16", eager_vectors=True) == expected
    assert admitted(seed=1) != expected


@pytest.mark.parametrize("is_limited", [False, True], ids=["in RAM", "under a limit"])
@pytest.mark.cpu_only
def test_keys_that_are_turned_away_cost_nothing_after_the_pass(dataset, tmp_path, is_limited):
    limit = {"memory_limit": 10**8, "ssd_path": tmp_path} if is_limited else {}
    box = admitting(0.001, **limit)
    for start in range(0, 100_000, 20_000):
        keys = np.arange(start, start + 20_000).reshape(-1, 2, 5) + 1
        keys_after(box, dataset(box, keys.tolist(), load=False))
        assert box.table.stats()["reserved_rows"] == 0
    assert_binomial(len(box.table), 100_000, 0.001)
    # One pass's keys would take more than this in the index alone.
    assert box.table.stats()["bytes"] < 20_000 * 8


def test_a_push_by_key_draws_anew_each_time_and_a_known_key_always_learns():
    table, keys = admitting(0.3).table, np.arange(1, 4001)
    table.push(keys, np.ones((4000, 5)))
    first = sorted(keys_of(table, keys))
    assert_binomial(len(first), 4000, 0.3)
    table.push(keys, np.ones((4000, 5)))
    assert_binomial(len(table), 4000, 1 - 0.7**2)
    assert (table.pull(first)[:, 0] == 2).all()
    table.push(keys, np.ones((4000, 5)), clicks=np.ones(4000))
    assert len(table) == 4000


@pytest.mark.parametrize("chance", [-0.1, 1.5, float("nan")])
def test_a_bad_chance_is_refused_by_name(chance):
    with pytest.raises(ValueError, match="admit_probability"):
        boxps.Config(admit_probability=chance)
