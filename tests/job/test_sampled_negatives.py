"""Logs that kept only some negatives give the predictions and figures of the real traffic."""

import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import boxps
from boxps._saving import open_commit
from boxps.trainer import Job, Trainer, run_job

RATE = 0.1
ITEMS = pa.table({"item": list(range(10))})
TRUE_RATES = 0.01 * (1 + np.arange(10))


def traffic(count, seed, rate=RATE):
    random = np.random.default_rng(seed)
    item = random.integers(0, 10, count)
    label = random.random(count) < TRUE_RATES[item]
    table = pa.table({"label": label.astype(int), "item": item, "w": np.where(label, 1, 1 / rate)})
    return table.filter(label | (random.random(count) < rate))


@pytest.fixture(autouse=True)
def logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pyarrow.csv.write_csv(traffic(300_000, 0), "train.csv")
    pyarrow.csv.write_csv(traffic(100_000, 1), "test.csv")
    pyarrow.csv.write_csv(ITEMS, "items.csv")


def job(files=("train.csv",), **options):
    return Job(files, **{"ignore": ["w"], "negative_rate": RATE, "batch_size": 256} | options)


def assert_is_weighted_right(result, trainer):
    test = pyarrow.csv.read_csv("test.csv")
    labels, weights = test["label"].to_numpy(), test["w"].to_numpy()
    predictions = trainer.predict(test).astype(np.float64)
    auc = roc_auc_score(labels, predictions, sample_weight=weights)
    assert result.weighted_auc == pytest.approx(auc, abs=1e-3)
    loss = log_loss(labels, predictions, sample_weight=weights)
    assert result.weighted_log_loss == pytest.approx(loss, rel=1e-5)
    assert result.weighted_copc == pytest.approx(labels.sum() / (weights @ predictions), rel=1e-5)
    assert result.weighted_copc == pytest.approx(1, abs=0.1)


@pytest.mark.device
@pytest.mark.parametrize("model", ["lr", "dnn"])
def test_every_way_to_score_gives_the_real_click_rates(run, model):
    onnxruntime = pytest.importorskip("onnxruntime")
    result = run_job(job(model=model, test=["test.csv"], out="run"))
    assert_is_weighted_right(result.test, result.trainer)
    expected = result.trainer.predict(ITEMS)
    np.testing.assert_allclose(expected, TRUE_RATES, atol=0.015)
    with boxps.Server.create_local_server("run") as server, boxps.Client(server.target) as client:
        found = [client.predict(ITEMS)]
    found.append(Trainer.load("run").predict(ITEMS))
    found.append(np.float32(run("predict", "run", "items.csv")[1].split()))
    if model == "dnn":
        assert run("export", "run", "--output", "model.onnx")[0] == 0
        session = onnxruntime.InferenceSession("model.onnx")
        rows = result.trainer.box.table.pull(boxps.hash_keys("item", list(range(10))))
        found.append(session.run(None, {session.get_inputs()[0].name: rows[:, None, 2:]})[0][:, 0])
    np.testing.assert_allclose(found, [expected] * len(found), atol=1e-6)
    # An earlier release must refuse it, and not serve ten times the odds.
    assert "negative_rate" in open_commit("run").manifest["requires"]


@pytest.mark.device
def test_a_weight_column_gives_weighted_figures_and_those_are_shown(run):
    arguments = ("train.csv", "--test", "test.csv", "--weight", "w", "--out", "run")
    _, out, err = run("train", *arguments)
    shown = re.findall(r"weighted AUC .* clicks/predicted ([0-9.]+)", err + out)
    assert np.float32(shown) == pytest.approx([1, 1, 1], abs=0.1)
    report = json.loads(run("train", *arguments, "--json")[1])
    assert report["test_copc"] > 5
    assert report["test_weighted_copc"] == pytest.approx(float(shown[2]), abs=1e-4)
    trainer = Trainer.load("run")
    assert_is_weighted_right(trainer.evaluate(pyarrow.csv.read_csv("test.csv")), trainer)
    line = json.loads(Path("run/tests.jsonl").read_text())
    _, records, clicks, predicted = np.sum(line["weighted"]["calibration"], 0)
    assert records == pytest.approx(line["records"], rel=1e-5)
    assert clicks / predicted == pytest.approx(line["weighted"]["copc"], rel=1e-5)


@pytest.mark.cpu_only
def test_a_resume_has_the_unbroken_run_s_figures_and_needs_its_rate():
    files = ["train.csv", "test.csv"]
    size = {"pass_rows": len(pyarrow.csv.read_csv("train.csv"))}
    unbroken = run_job(job(files, **size)).train
    run_job(job(out="run", **size))
    for other in (None, 0.2):
        with pytest.raises(boxps.CheckpointError, match=r"negative_rate = 0\.1"):
            run_job(job(files, out="run", negative_rate=other, **size))
    resumed = run_job(job(files, out="run", **size)).train
    names = ("weighted_auc", "weighted_log_loss", "weighted_copc")
    assert [getattr(resumed, it) for it in names] == [getattr(unbroken, it) for it in names]
    with pytest.warns(boxps.DataWarning, match=r"--negative-rate 0\.1, and this job has 1"):
        run_job(job(init="run", negative_rate=None))


@pytest.mark.cpu_only
def test_mistakes_are_named():
    for rate in (0, 10, float("nan")):
        with pytest.raises(ValueError, match="one in ten"):
            job(negative_rate=rate)
    with pytest.raises(ValueError, match="corrects one label"):
        run_job(job(model="dnn", label="label,w", ignore=[]))
    pyarrow.csv.write_csv(traffic(20_000, 2, rate=1), "all.csv")
    with pytest.warns(boxps.DataWarning, match="seem to have all their negatives"):
        run_job(job(test=["all.csv"]))
