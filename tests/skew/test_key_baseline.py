"""What training expects of fresh records, against what held-out records have."""

import json

import numpy as np
import pytest

import boxps
from boxps.trainer import Job, Trainer, run_job
from boxps.trainer._fit import instance_of
from helpers import DEVICE
from skew_logs import HAS_ROW_ID, log, trained, unknown_share

pytestmark = HAS_ROW_ID

TRAIN, TEST = log(6000, 0), log(4000, 1)
SLOTS = list(TRAIN)[1:]


def stored(trainer):
    return instance_of(trainer).key_baseline.notes()


@pytest.mark.parametrize(("count", "pass_rows"), [(1000, 1000), (6000, 6000), (6000, 700)])
def test_shares_are_exact_and_training_foresees_them(count, pass_rows):
    train = TRAIN[:count]
    result = trained(train, pass_rows=pass_rows).evaluate(TEST, pass_rows=1500)
    true = {slot: unknown_share(train, TEST, slot) for slot in SLOTS}
    assert result.unknown_keys == pytest.approx(true, abs=1e-12)
    assert result.expected_unknown_keys == pytest.approx(true, abs=0.07)
    assert (true["row"], true["zip"], true["user"] > 0.2) == (1, 0, True)


def test_a_large_pass_is_sampled_and_counts_for_its_size():
    trainer, test = trained(TRAIN), log(21_000, 2)
    test.loc[20_000:, "row"] = TRAIN["row"][0]
    shares = trainer.evaluate(test, pass_rows=20_000).unknown_keys
    assert shares["row"] == pytest.approx(20 / 21)
    assert shares["user"] == pytest.approx(unknown_share(TRAIN, test, "user"), abs=0.015)


def test_a_list_and_a_slot_that_shares_rows_know_the_keys_of_other_slots():
    def with_history(frame, seed):
        users = log(3 * len(frame), seed)["user"].to_numpy().reshape(-1, 3)
        return frame[["label", "user"]].assign(seen=list(map(list, users)))

    train, test = with_history(TRAIN, 3), with_history(TEST, 4)
    result = trained(train, share={"seen": "user"}).evaluate(test)
    known = {*train["user"], *train["seen"].explode()}
    true = {slot: 1 - test[slot].explode().isin(known).mean() for slot in ("user", "seen")}
    assert result.unknown_keys == pytest.approx(true)
    assert result.expected_unknown_keys == pytest.approx(true, abs=0.04)


@pytest.mark.parametrize("pass_rows", [6000, 1000])
def test_admission_is_foreseen(pass_rows):
    trainer = trained(TRAIN, pass_rows=pass_rows, config={"admit_probability": 0.02})
    result = trainer.evaluate(TEST)
    assert result.unknown_keys["user"] > unknown_share(TRAIN, TEST, "user") + 0.1
    assert result.expected_unknown_keys == pytest.approx(result.unknown_keys, abs=0.07)


def test_records_that_come_again_do_not_lower_it():
    frame = TRAIN.drop(columns="row")
    trainer = trained(frame)
    first = stored(trainer)
    trainer.fit(frame.sample(frac=1, random_state=0), pass_rows=2000, batch_size=1000)
    assert stored(trainer) == first


@pytest.mark.parametrize("shuffle", [False, True])
def test_later_epochs_neither_lower_it_nor_warn_again(shuffle):
    # Admission leaves each epoch some unknown keys, so its records do not look repeated.
    once, thrice = (Trainer(config={"admit_probability": 0.1}) for _ in range(2))
    options = {"shuffle": shuffle, "pass_rows": 3000, "batch_size": 1000}
    valid = TEST[:500].assign(zip=TEST["zip"].astype(int))
    for trainer, epochs in ((once, 1), (thrice, 3)):
        with pytest.warns(boxps.DataWarning) as caught:
            trainer.fit(TRAIN, valid=valid, epochs=epochs, **options)
        assert sum("the slot 'zip'" in str(one.message) for one in caught) == 1
    assert stored(thrice) == stored(once) != {}


@pytest.mark.device
def test_it_is_the_same_whatever_the_threads_tier_device_and_restarts(tmp_path):
    TRAIN.to_csv(tmp_path / "log.csv", index=False)
    config = {"admit_probability": 0.5, "base_threshold": 0.3}

    def run(on_pass=None, **options):
        options = {"config": config, "pass_rows": 1500, "batch_size": 500} | options
        return stored(run_job(Job([tmp_path / "log.csv"], **options), on_pass=on_pass).trainer)

    def crash(_):
        raise KeyboardInterrupt

    expected = run(device="cpu", threads=1)
    assert json.loads(expected["key_baseline"])["user"]["records"] == 6000
    tier = {"memory_limit": 3 << 20, "ssd_path": str(tmp_path)}
    options = {"device": DEVICE, "threads": 3, "config": config | tier, "out": tmp_path / "run"}
    with pytest.raises(KeyboardInterrupt):
        run(crash, **options)
    assert run(**options) == expected == stored(Trainer.load(tmp_path / "run"))


def test_a_new_run_inherits_it_and_measures_a_slot_that_it_adds(tmp_path, report):
    paths = [tmp_path / f"{name}.csv" for name in ("old", "new", "test")]
    for path, frame in zip(paths, (TRAIN, log(1500, 2), TEST), strict=True):
        frame.to_csv(path, index=False)
    report(paths[0], "--ignore", "item", "--out", tmp_path / "run")
    result = report(paths[1], "--init", tmp_path / "run", "--categories", "*", "--test", paths[2])
    assert list(result["test_unknown_keys"]) == SLOTS
    assert result["expected_unknown_keys"] == pytest.approx(result["test_unknown_keys"], abs=0.07)


def test_a_slot_that_the_network_does_not_read_is_left_out():
    torch = pytest.importorskip("torch")

    class ItemsOnly(torch.nn.Module):
        def __init__(self, dataset):
            super().__init__()
            self.embedding = boxps.torch.Embedding(dataset.box, slots=["item"])
            self.bias = torch.nn.Parameter(torch.zeros(1))

        def forward(self, batch):
            pred = torch.sigmoid(self.embedding(batch).flatten(1)[:, -3:].sum(1) + self.bias)
            label = torch.as_tensor(np.asarray(batch["label"]), device=pred.device).reshape(-1)
            return {"pred": pred, "loss": torch.nn.functional.binary_cross_entropy(pred, label)}

    assert list(trained(TRAIN, model=ItemsOnly).evaluate(TEST).unknown_keys) == ["item"]
