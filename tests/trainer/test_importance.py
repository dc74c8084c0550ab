import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import boxps
from boxps import Slot
from boxps._engine.engine import engine_of
from boxps.trainer import Trainer
from helpers import LABEL, column

SLOTS = [Slot("label", dense=1), "a", Slot("b", weight="w"), Slot("w", "float32"), "c"]


def numbered(first, count):
    """Each value tells which record it is from."""
    return [[[n], [n], [n] * (n % 3), [n / 2] * (n % 3), [n]] for n in range(first, first + count)]


def sweep(data, name):
    values = [batch[name] for batch in data]
    return np.concatenate([getattr(part, "values", part).ravel() for part in values]).tolist()


def planted(seed, count):
    """A strong slot, a weak one, and noise."""
    random = np.random.default_rng(seed)
    effects = np.random.default_rng(0).normal(size=(2, 20))
    ids = random.integers(0, 20, (count, 3))
    logits = effects[0, ids[:, 0]] + 0.4 * effects[1, ids[:, 1]] - 1
    labels = random.random(count) < 1 / (1 + np.exp(-logits))
    keys = (ids + np.array([100, 200, 300]))[..., None].tolist()
    return [[[int(label)], *record] for label, record in zip(labels, keys, strict=True)]


@pytest.mark.parametrize("model", ["lr", "dnn"])
@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.device
def test_planted_signal_is_above_planted_noise_and_nothing_changes(dataset, model, is_open):
    trainer = Trainer(model)
    slots = [LABEL, "strong", "weak", "noise"]
    box = trainer.box
    records = planted(2, 10_000)
    trainer.fit(dataset(box, planted(1, 20_000), slots, load=False))
    box.init_metric("AucCalculator", "auc")
    data = dataset(box, records, slots)
    before = box.table.fingerprint()
    if is_open:
        data.begin_pass()
    strong, weak, noise = results = boxps.slot_importance(trainer.model, data)
    assert [result.name for result in results] == slots[1:]
    assert strong.auc_loss - weak.auc_loss > 4 * (strong.error + weak.error)
    assert weak.auc_loss > 4 * weak.error > 0
    assert abs(noise.auc_loss) < 3 * noise.error < weak.auc_loss
    assert boxps.slot_importance(trainer.model, data) == results
    assert boxps.slot_importance(trainer.model, data, seed=1) != results
    (both,) = boxps.slot_importance(trainer.model, data, [["strong", "weak"]])
    assert (both.name, both.baseline_auc - both.auc_loss) == (
        "strong+weak",
        pytest.approx(0.5, abs=0.02),
    )
    if is_open:
        assert sweep(data, "strong") == [record[1][0] for record in records]
        data.end_pass()
    assert column(data, "weak") == [record[2] for record in records]
    assert (box.table.fingerprint(), box.table.stats()["reserved_rows"]) == (before, 0)
    assert (box.phase, box.get_metric_msg("auc").size, engine_of(box).native.is_testing) == (
        1,
        0,
        False,
    )


def test_the_loss_is_scikit_learn_s_and_the_error_is_its_spread_over_samples(box, dataset):
    effects = np.random.default_rng(0).normal(size=(2, 20))
    scored = []

    def model(batch):
        logits = effects[0, batch["a"].values - 100] + 0.4 * effects[1, batch["b"].values - 200]
        scored.append(roc_auc_score(batch["label"], logits))
        return {"pred": logits}

    results = []
    for seed in range(100):
        data = dataset(box, planted(seed, 500), [LABEL, "a", "b", "c"])
        results += boxps.slot_importance(model, data, ["a"], seed=seed)
    losses = [result.auc_loss for result in results]
    np.testing.assert_allclose(losses, np.subtract(scored[::2], scored[1::2]), atol=1e-12)
    assert np.mean([result.error for result in results]) == pytest.approx(np.std(losses), rel=0.2)
    with pytest.raises(ValueError, match="'label' is not a uint64 slot; those are: a, b, c"):
        boxps.slot_importance(model, data, ["label"])


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.device
def test_each_shuffle_flips_the_phase_and_starts_afresh_with_the_same_donors(box, dataset, is_open):
    own = list(range(1, 601))
    box.table.push(own, np.zeros((600, 5)), shows=own)
    box.initialize_auc_runner([["a"], ["b", "label"], []], 3, 20, ["label", "a", "b", "w", "c"])
    data = dataset(box, numbered(1, 600), SLOTS)
    assert box.phase == 2
    if is_open:
        data.begin_pass()
    boxps.BoxPS(data).slots_shuffle({"a", "w"})
    if not is_open:
        data.begin_pass()
    donors = sweep(data, "a")
    assert (box.phase, sweep(data, "c"), sweep(data, "label")) == (0, own, own)
    assert sweep(data, "w") == [n / 2 for n in own for _ in range(n % 3)]
    assert box.pull(*data)[:, 0, 0].tolist() == donors
    # A donor is from the same third of the pass, and from no later than its record.
    assert all((n - 1) // 200 * 200 < donor <= n for n, donor in zip(own, donors, strict=True))
    assert np.mean(np.array(donors) != own) > 0.9

    data.slots_shuffle(["b", "label"])
    assert (box.phase, sweep(data, "a"), sweep(data, "label")) == (1, own, donors)
    assert sweep(data, "b") == [n for n in donors for _ in range(n % 3)]
    assert sweep(data, "w") == [n / 2 for n in donors for _ in range(n % 3)]
    data.slots_shuffle([])
    assert (box.phase, sweep(data, "label")) == (2, own)
    data.slots_shuffle(["a"])
    data.end_pass()
    assert column(data, "a") == [[n] for n in own]


def test_reservoirs_are_seeded_bounded_uniform_and_outlast_a_pass(dataset):
    def second_pass(seed):
        box = boxps.BoxWrapper(0)
        box.table.push(range(3000), np.zeros((3000, 1)), shows=range(3000))
        box.initialize_auc_runner([["a"]], 1, 200, ["a"], seed=seed)
        data = dataset(box, numbered(1, 2000), SLOTS)
        data.slots_shuffle(["a"])
        data.set_filelist(
            dataset(box, numbered(2001, 999), SLOTS, load=False)._dataset_options.source._patterns
        )
        data.load_into_memory()
        data.begin_pass()
        data.slots_shuffle(["a"])
        np.testing.assert_array_equal(box.pull(*data)[:, 0, 0], sweep(data, "a"))
        return np.array(sweep(data, "a"))

    donors = second_pass(0)
    earlier = np.unique(donors[donors <= 2000])
    assert 150 < len(earlier) <= 200
    assert earlier.mean() == pytest.approx(1000, abs=130)
    assert np.mean(donors <= 2000) == pytest.approx(2 * np.log(1.5), abs=0.07)
    assert donors.tolist() == second_pass(0).tolist() != second_pass(1).tolist()


def test_a_dataset_can_shuffle_slots_by_itself_but_only_once_told_to(box, dataset):
    data = dataset(box, numbered(1, 50), SLOTS)
    with pytest.raises(boxps.StateError, match="initialize_auc_runner"):
        data.slots_shuffle(["a"])
    data.set_fea_eval(1)
    with pytest.raises(ValueError, match="'z' is not a used slot"):
        data.slots_shuffle(["z"])
    data.slots_shuffle(["a"])
    donors = np.ravel(column(data, "a"))
    # A reservoir of one keeps its record until a later one takes its place.
    assert (np.diff(donors) >= 0).all()
    assert (len(set(donors)) < 15, box.phase) == (True, 1)
