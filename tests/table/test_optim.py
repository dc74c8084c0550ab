import json

import numpy as np
import pytest

import boxps
import reference
from boxps import optim
from helpers import GOLDEN
from recorded_optimizers import RECORDED, config_of

RULES = [
    optim.AdaGrad(),
    optim.AdaGrad(show_scale=False, initial_g2sum=0.5, weight_bounds=(-0.2, 0.1)),
    optim.StdAdaGrad(learning_rate=0.2),
    optim.RowWiseAdaGrad(epsilon=0.1),
    optim.Adam(learning_rate=0.01, beta1=0.8, epsilon=1e-3),
    optim.SharedAdam(learning_rate=0.01, beta2=0.9),
    optim.SGD(),
    optim.Ftrl(learning_rate=0.3, beta=0.5, l1=0.7, l2=0.2),
]


@pytest.mark.parametrize("case", RECORDED["cases"], ids=lambda case: case["name"])
def test_matches_paddle(case):
    table = boxps.BoxWrapper(8, 0, config=config_of(case["settings"])).table
    for rows in RECORDED["pushes"]:
        table.push(
            [int(row["key"]) for row in rows],
            [[row["embed_g"], *row["embedx_g"]] for row in rows],
            shows=[row["show"] for row in rows],
            clicks=[row["click"] for row in rows],
            slots=[row["slot"] for row in rows],
        )
    pulled = table.pull([int(key) for key in case["pulled"]])
    np.testing.assert_allclose(pulled, np.float32(list(case["pulled"].values())), 0, 1e-6)
    assert len(table) == len(case["pulled"])


@pytest.mark.device
@pytest.mark.parametrize("number", range(2))
def test_row_wise_adagrad_matches_fbgemm(dataset, number):
    case = json.loads((GOLDEN / "row_wise_adagrad.json").read_text())[number]
    rule = optim.RowWiseAdaGrad(**case["settings"])
    box = boxps.BoxWrapper(
        8, config=boxps.Config(optimizer=rule, eager_vectors=True, initial_range=0)
    )
    records = [[bag] for step in case["steps"] for bag in step["bags"]]
    data = dataset(box, records, ["a"], batch_size=4)
    data.begin_pass()
    for batch, step in zip(data, case["steps"], strict=True):
        box.push(batch, np.pad(step["gradient"], [(0, 0), (3, 0)])[:, None] / len(batch))
    data.end_pass()
    rows = box.table.to_arrow().sort_by("key").to_pydict()
    np.testing.assert_allclose(rows["embedx"], case["weights"], 1e-5, 1e-7)
    np.testing.assert_allclose(np.ravel(rows["embedx_state"]), case["sums_of_squares"], 1e-5)


@pytest.mark.device
def test_learning_rates_change_within_a_pass_for_one_table_or_all(dataset):
    config = boxps.Config(optimizer=optim.SGD(learning_rate=1), eager_vectors=True, initial_range=0)
    box = boxps.BoxWrapper(1, config=config, tables={"ids": boxps.TableSpec(1)})
    data = dataset(box, [[[1], [1]]] * 3, ["a", boxps.Slot("b", table="ids")], batch_size=1)
    changes = [{"rate": 1}, {"rate": 0.5}, {"rate": 0.25, "embedx": 2, "table": "ids"}]
    data.begin_pass()
    for batch, change in zip(data, changes, strict=True):
        box.set_learning_rate(**change)
        for slot in "ab":
            box.push(batch, -np.ones((1, 1, 4)), slots=[slot])
    data.end_pass()
    assert [table.pull([1])[0, 2:].tolist() for table in box.tables.values()] == [
        [2, 2],
        [1.75, 3.5],
    ]
    assert box.config.optimizer == optim.SGD(learning_rate=0.5)
    for change, word in [({"rate": -1}, "learning_rate"), ({"rate": 1, "table": "x"}, "'x'")]:
        with pytest.raises(ValueError, match=word):
            box.set_learning_rate(**change)
    assert box.config.optimizer.learning_rate == 0.5


def assert_matches_reference(dims, config):
    table, expected = boxps.BoxWrapper(*dims, config=config).table, reference.Table(*dims, config)
    random = np.random.default_rng(0)
    for _ in range(12):
        keys, shows = random.integers(0, 12, 20), random.integers(0, 4, 20)
        grads = random.normal(size=(20, 1 + sum(dims))).astype(np.float32)
        clicks = random.integers(0, shows + 1) * (keys % 2)
        table.push(keys, grads, shows=shows, clicks=clicks)
        expected.push(keys, grads, shows, clicks)
    np.testing.assert_allclose(table.pull(range(13)), expected.pull(range(13)), 1e-4, 1e-5)


@pytest.mark.parametrize("dims", [(0, 0), (1, 0), (0, 5), (8, 0), (16, 0), (17, 9), (1024, 1024)])
@pytest.mark.parametrize("threshold", [0, 3])
@pytest.mark.parametrize("rule", RULES, ids=lambda rule: type(rule).__name__)
def test_matches_the_formulas_at_any_width(rule, threshold, dims):
    config = boxps.Config(optimizer=rule, embedx_threshold=threshold, initial_range=0)
    assert_matches_reference(dims, config)


@pytest.mark.parametrize("number", range(len(RULES)))
def test_vectors_can_have_a_rule_of_their_own(number):
    rules = {"optimizer": RULES[number], "embedx_optimizer": RULES[number - 3]}
    assert_matches_reference((5, 3), boxps.Config(**rules, initial_range=0))


@pytest.mark.parametrize("rule", [*RULES, optim.Ftrl(beta=0)], ids=lambda r: type(r).__name__)
def test_extreme_but_allowed_gradients_keep_every_row_finite(rule):
    table = boxps.BoxWrapper(3, 0, config=boxps.Config(optimizer=rule)).table
    for value in [0, 0, 1e-40, 1e-20, 1e9, -1e9, 0, 1e9]:
        table.push([1] * 1000, np.full((1000, 4), value), shows=np.zeros(1000))
    for values in table.to_arrow().to_pydict().values():
        assert np.isfinite(values).all()


@pytest.mark.parametrize(
    ("make", "error", "word"),
    [
        (lambda: optim.AdaGrad(learning_rate=-1), ValueError, "learning_rate"),
        (lambda: optim.AdaGrad(learning_rate="fast"), TypeError, "learning_rate"),
        (lambda: optim.AdaGrad(initial_g2sum=0), ValueError, "initial_g2sum"),
        (lambda: optim.SGD(weight_bounds=(1, -1)), ValueError, "weight_bounds"),
        (lambda: optim.SGD(weight_bounds=(1,)), ValueError, "weight_bounds"),
        (lambda: optim.Adam(beta1=1), ValueError, "beta1"),
        (lambda: optim.Adam(epsilon=0), ValueError, "epsilon"),
        (lambda: optim.Ftrl(l1=float("nan")), ValueError, "l1"),
        (lambda: boxps.Config(optimizer="adam"), TypeError, "optimizer"),
        (lambda: boxps.Config(embedx_threshold=-1), ValueError, "embedx_threshold"),
        (lambda: boxps.Config(seed=-1), ValueError, "seed"),
        (lambda: boxps.BoxWrapper(1025, 0), ValueError, "embedx_dim"),
        (lambda: boxps.BoxWrapper(8, -1), ValueError, "expand_embed_dim"),
        (lambda: boxps.BoxWrapper(8, 0, threads=0), ValueError, "threads"),
        (lambda: boxps.BoxWrapper(8, 0, device="tpu"), boxps.DeviceError, "tpu"),
    ],
)
def test_a_bad_setting_is_refused_by_name(make, error, word):
    with pytest.raises(error, match=word):
        make()


def test_a_config_is_read_from_toml(write):
    text = "\ufeffembedx_threshold = 10\r\n[embedx_optimizer]\nname = 'SGD'\nweight_bounds = [0, 1]"
    expected = boxps.Config(embedx_threshold=10, embedx_optimizer=optim.SGD(weight_bounds=(0, 1)))
    assert boxps.Config.from_toml(write(text)) == expected
    for bad, word in [("sead = 1", "sead"), ("[optimizer]\nname = 'x'", "Ftrl"), ("=", "line 1")]:
        with pytest.raises(ValueError, match=f"part-.*{word}"):
            boxps.Config.from_toml(write(bad))
