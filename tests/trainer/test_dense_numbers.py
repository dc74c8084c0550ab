"""The fences and curves that a trainer's models have for their dense floats."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

import boxps
from boxps.trainer import FactorizationMachine, Job, Trainer, run_job
from boxps.trainer._fit import instance_of
from fixtures import make

pytestmark = pytest.mark.cpu_only

TRAIN, TEST = 6000, 2000
RANDOM = np.random.default_rng(0)
X, CHANCE, OTHER = RANDOM.normal(size=TRAIN + TEST), *RANDOM.random((2, TRAIN + TEST))
ROW = np.arange(TRAIN + TEST)
MODELS = [
    "lr",
    "dnn",
    *(pytest.param(it, marks=pytest.mark.long) for it in ("fm", "dcn", "deepfm")),
]


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


def table(logits, **columns):
    return pa.table({"label": (sigmoid(logits) > CHANCE).astype(int), "a": ROW % 7, **columns})


def fitted(model, records):
    options = {} if model in ("lr", "fm") else {"model_options": {"hidden": [32]}}
    trainer = Trainer(model, label="label", **options)
    trainer.fit(records[:TRAIN], pass_rows=TRAIN // 3, batch_size=64)
    return trainer


def shortfall(model, logits, **columns):
    """In test AUC, from that of the true logits."""
    records = table(logits, **columns)
    best = roc_auc_score(records["label"][TRAIN:], logits[TRAIN:])
    return best - fitted(model, records).evaluate(records[TRAIN:]).auc


SPOILED = {
    "an outlier in the first record": np.where(ROW == 0, 4294967295, X),
    "a sentinel in 1%": np.where(OTHER < 0.01, 4294967295, X),
    "both ends of float32": np.select([ROW == 0, ROW == 1], [3e38, -3e38], X),
    "zero for a pass": np.where(ROW < TRAIN // 3, 0, X),
    "zero for a pass, but for an outlier": np.select([ROW == 3, ROW < TRAIN // 3], [4e9, 0], X),
    "a heavy tail": np.exp(4 * X),
}


@pytest.mark.parametrize("model", MODELS)
def test_nothing_switches_a_feature_off(model, sample):
    for case in SPOILED if model == "lr" else sample(list(SPOILED), 2):
        assert shortfall(model, 2 * X, x=SPOILED[case]) < 0.015, case


@pytest.mark.parametrize("model", MODELS)
def test_rare_values_and_bends_are_learned(model):
    amounts = np.where(OTHER < 0.7, 0, 1000 + np.ceil((OTHER - 0.7) * 20))
    logits = np.where(amounts > 0, 4 * (amounts % 2) - 2, 0) + 1.5 - 2 * abs(X)
    assert shortfall(model, logits, x=X, amount=amounts) < 0.04


@pytest.mark.parametrize("model", ["lr", pytest.param("dnn", marks=pytest.mark.long)])
def test_units_and_offsets_do_not_matter(model):
    cents = np.round(100 * np.exp(X))
    scores = [
        fitted(model, records).predict(records[TRAIN:])
        for records in (table(X, x=it) for it in (cents, cents * 2.0**-30, cents * 128 + 2.0**30))
    ]
    np.testing.assert_array_equal(scores[1], scores[0])
    # At that offset, float32 rounds the mean to whole cents.
    np.testing.assert_allclose(scores[2], scores[0], 0, 0.01)


def test_a_linear_feature_loses_nothing_to_its_curve(tmp_path):
    records = table(X / 2, x=X, noise=OTHER)
    pq.write_table(records[:TRAIN], tmp_path / "a.parquet")
    plain, data = FactorizationMachine(), Trainer("lr").dataset()
    data.update_settings(filelist=[tmp_path / "a.parquet"], dense=["x", "noise"], batch_size=64)
    for _ in data.passes(TRAIN):
        boxps.train_from_dataset(plain, data)
    pq.write_table(records[TRAIN:], tmp_path / "a.parquet")
    (before,) = (boxps.infer_from_dataset(plain, data).loss for _ in data.passes(TEST))
    assert "knots" not in plain.state_dict()
    assert fitted("lr", records).evaluate(records[TRAIN:]).log_loss < before + 0.002


def test_the_stored_tensors_give_the_predictions_by_their_documented_formula():
    columns = {"x": SPOILED["a sentinel in 1%"], "count": np.floor(OTHER**8 * 5)}
    records = table(2 * np.sin(2 * X) + 2 * (columns["count"] == 1), **columns)
    trainer = fitted("lr", records)
    state = trainer.model.state_dict()
    bias, _, sampled, *_ = state["scalars"]
    logits = bias + trainer.box.table.pull(boxps.hash_keys("a", ROW % 7))[:, 2]
    for at, values in enumerate(map(np.float32, columns.values())):
        mean, squares, weight, _ = state["features"][at]
        deviations = (values.clip(*state["fences"][at]) - mean) / np.sqrt(squares / sampled)
        knots, firsts = np.unique(state["knots"][at], return_index=True)
        heights = state["curves"][at, firsts, :2].sum(1)
        logits = logits + weight * deviations.clip(-5, 5) + np.interp(values, knots, heights)
    assert state["curves"][..., 1].any(1).all()
    np.testing.assert_allclose(trainer.predict(records), sigmoid(logits), 0, 1e-5)


def test_an_embedding_gets_fences_but_no_curves():
    vectors = np.random.default_rng(1).normal(size=(TRAIN + TEST, 40))
    vectors[:, 0] = SPOILED["an outlier in the first record"]
    logits = 2 * X + 3 * (OTHER < 0.5)
    records = table(logits, vector=list(vectors), price=np.abs(OTHER - 0.5) + (OTHER < 0.5))
    trainer = fitted("lr", records)
    assert trainer.model.state_dict()["curve_columns"].tolist() == [40]
    best = roc_auc_score(records["label"][TRAIN:], logits[TRAIN:])
    assert trainer.evaluate(records[TRAIN:]).auc > best - 0.04


def test_a_hundred_copies_of_a_column_do_not_overshoot():
    values = np.where(X > 1, X, 0)
    records = table(2 * values - 1, **{f"x{n}": values for n in range(100)})
    best = log_loss(records["label"][TRAIN:], sigmoid(2 * values - 1)[TRAIN:])
    assert fitted("lr", records).evaluate(records[TRAIN:]).log_loss < best + 0.01


@pytest.mark.parametrize("model", ["fm", pytest.param("deepfm", marks=pytest.mark.long)])
def test_a_run_whose_knots_move_resumes_exactly_and_is_scored_alike(model, tmp_path, run):
    values = np.where(ROW < 500, 0, X + ROW / 500)
    records = table(2 * np.sin(2 * X), x=values, vector=list(np.outer(OTHER, np.arange(40.0))))
    files = [str(tmp_path / f"{n}.parquet") for n in range(4)]
    for number, file in enumerate(files):
        pq.write_table(records[500 * number : 500 * (number + 1)], file)
    job = Job(files, model=model, dense=["x", "vector"], pass_rows=500, out=tmp_path / "run")
    run_job(replace(job, files=files[:2]))
    resumed, unbroken = run_job(job), run_job(replace(job, out=None))
    assert resumed.resumed_passes == 2
    np.testing.assert_equal(
        *(
            {name: np.asarray(it) for name, it in instance_of(one.trainer).tensors().items()}
            for one in (resumed, unbroken)
        )
    )
    manifest = json.loads(max((tmp_path / "run").glob("manifest-*")).read_text())
    assert "dense_curves" in manifest["commit"]["requires"]
    status, out, _ = run("predict", tmp_path / "run", files[3])
    expected = unbroken.trainer.predict(records[1500:2000])
    assert status == 0
    np.testing.assert_allclose(np.float64(out.split()[-500:]), expected, 0, 1e-5)


@pytest.mark.parametrize("model", ["lr", pytest.param("dcn", marks=pytest.mark.long)])
def test_init_keeps_each_column_s_curve(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    records = table(3 * np.sin(2 * X), flat=0 * X, x=X, noise=OTHER)
    pq.write_table(records[:2000], "a.parquet")
    pq.write_table(records.select(["label", "a", "noise", "x"])[:0], "empty.parquet")
    job = Job(["a.parquet"], model=model, dense=["flat", "x"], ignore=["noise"], batch_size=64)
    # It stays constant, so it has no say.
    old = run_job(job).trainer
    old.save("old")
    with pytest.warns(boxps.DataWarning, match="the files lack 'flat'"):
        new = run_job(Job(["empty.parquet"], model=model, dense=["noise", "x"], init="old")).trainer
    logits = [-np.log(1 / it.predict(records[TRAIN:]) - 1) for it in (old, new)]
    assert np.ptp(logits[0] - logits[1]) < 1e-4 < 1 < np.ptp(logits[0])


@pytest.mark.parametrize("model", ["fm", "dnn"])
def test_a_run_from_the_first_release_s_model_keeps_its_recipe(model, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(make.__file__).parent / "v1", tmp_path / "copy"))
    job = make.job(model)
    slots = [*make.SLOTS, boxps.Slot("y", "float32", dense=1)]
    Path("more.txt").write_text("1 1 1 7 1 0.5 1 3\n1 0 1 8 1 1.5 1 4\n" * 20)
    trainer = run_job(replace(job, files=["more.txt"], slots=slots, init=job.out, out=None)).trainer
    names = " ".join(instance_of(trainer).tensors())
    assert ("fences" in names, "inner_pairs" in names) == (False, False)


def test_a_network_built_by_its_class_takes_a_trainer_s_tensors_and_optimizer():
    records = table(3 * np.sin(2 * X), x=X)
    trainer = fitted("deepfm", records)
    data = trainer.dataset()
    data.set_arrow(records[TRAIN:])
    network = boxps.torch.DeepFM(data, hidden=[32])
    optimizer, plain = torch.optim.Adam(network.parameters()), network.state_dict()
    boxps.torch.load_state(instance_of(trainer).tensors(), network, optimizer)
    (loss,) = (boxps.infer_from_dataset(network, data).loss for _ in data.passes(TEST))
    assert loss == pytest.approx(trainer.evaluate(records[TRAIN:]).log_loss, abs=1e-5)
    assert set(optimizer.state) == set(network.parameters())
    network.load_state_dict(plain)
    assert network.state_dict().keys() == plain.keys()


def test_many_columns_keep_their_curves_and_too_many_get_a_warning():
    noise = {f"x{n}": np.roll(OTHER, n + 1) for n in range(1024)}
    some = dict(list(noise.items())[:130])
    assert shortfall("lr", 2 * X, x=np.exp(3 * X), **some) < 0.08
    trainer = Trainer("lr", label="label")
    with pytest.warns(boxps.DataWarning, match="first 1,024 of 1,025 dense columns.*'x1023'"):
        trainer.fit(table(X, x=X, **noise)[:64])
    assert trainer.model.state_dict()["curve_columns"].tolist() == list(range(1024))
