"""The bias is refitted after each pass, so that the last batches do not set the mean prediction."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

import boxps
from boxps.trainer import Trainer
from boxps.trainer._fit import instance_of

pytestmark = pytest.mark.filterwarnings("ignore::boxps.DataWarning")


def log(count, seed, rate=0.1, tail=()):
    """`tail` replaces the last labels."""
    random = np.random.default_rng(seed)
    item, hour = random.integers(0, 50, count), random.integers(0, 4, count)
    label = (random.random(count) < rate * (0.4 + 0.3 * (item % 5))).astype(int)
    label[count - len(tail) :] = tail
    return pa.table({"label": label, "item": item, "hour": hour})


def copc(trainer, frame, label="label"):
    return np.sum(frame[label]) / trainer.predict(frame).sum(0)


@pytest.mark.device
@pytest.mark.parametrize("model", ["lr", "fm", "deepfm"])
def test_a_burst_of_clicks_at_the_end_leaves_the_model_calibrated(model):
    frame = log(3000, 0, tail=[1] * 100)
    trainer = Trainer(model)
    trainer.fit(frame, batch_size=100)
    assert copc(trainer, frame) == pytest.approx(1, abs=0.01)


def test_a_sample_stands_for_a_large_pass_with_rare_clicks():
    frame = log(200_000, 0, rate=0.002, tail=[1] * 50)
    trainer = Trainer("lr")
    trainer.fit(frame)
    assert copc(trainer, frame) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("last", [0, 1])
def test_a_short_last_pass_counts_only_for_its_share(last):
    frame = log(10_100, 0, tail=[last] * 100)
    trainer = Trainer("fm")
    trainer.fit(frame, pass_rows=10_000)
    assert copc(trainer, frame) == pytest.approx(1, abs=0.06)


def test_it_follows_a_lasting_change_of_the_click_rate():
    trainer = Trainer("lr")
    trainer.fit(log(100_000, 0, rate=0.1))
    trainer.fit(log(30_000, 1, rate=0.2))
    assert copc(trainer, log(30_000, 2, rate=0.2)) == pytest.approx(1, abs=0.04)


def test_records_count_by_their_weights():
    frame = log(3000, 0)
    weights = np.where(frame["label"], 1.0, 4.0)
    trainer = Trainer("lr")
    data = boxps.BoxPSDataset(trainer.box)
    data.set_arrow(frame.append_column("w", [weights]))
    data.set_columns(weight="w")
    trainer.fit(data)
    assert weights @ trainer.predict(frame) == pytest.approx(weights @ frame["label"], rel=0.01)


def test_each_label_gets_a_shift_of_its_own():
    frame = log(2000, 0, tail=[1] * 100)
    frame = frame.append_column("buy", log(2000, 1, rate=0.3, tail=[0] * 300)["label"])
    trainer = Trainer("dnn", label=["label", "buy"])
    trainer.fit(frame, batch_size=100)
    clicks = [np.sum(frame[name]) for name in ("label", "buy")]
    assert trainer.predict(frame).sum(0) == pytest.approx(clicks, rel=0.01)


@pytest.mark.long
@pytest.mark.parametrize("model", ["lr", "fm", "dnn", "deepfm", "dcn"])
def test_census_is_calibrated_in_any_order(model, real_data):
    train, test = (
        pa.csv.read_csv(real_data / "census" / f"{part}.csv.gz") for part in ("train", "test")
    )
    for seed in range(8):
        trainer = Trainer(model)
        data = boxps.BoxPSDataset(trainer.box)
        data.set_arrow(train.take(np.random.default_rng(seed).permutation(len(train))))
        data.set_columns(dense=["n*"])
        trainer.fit(data)
        assert 0.93 <= trainer.evaluate(test).copc <= 1.07


@pytest.mark.parametrize("pass_rows", [300, 4000])
def test_ids_that_never_return_do_not_make_the_bias_run_away(pass_rows):
    def with_sessions(count, seed):
        frame = log(count, seed)
        numbers = 10**6 * seed + np.arange(count)
        for size in (1, 4, 200):
            frame = frame.append_column(f"session{size}", [numbers // size])
        return frame

    trainer, plain = Trainer("fm"), Trainer("fm")
    instance_of(plain).refit = None
    for one in (trainer, plain):
        one.fit(with_sessions(24_000, 0), pass_rows=pass_rows)
    weights = (one.box.table.to_arrow().sort_by("key")["embed_w"] for one in (trainer, plain))
    np.testing.assert_allclose(*weights, atol=1e-5)
    assert copc(trainer, with_sessions(20_000, 1)) == pytest.approx(1, abs=0.12)
