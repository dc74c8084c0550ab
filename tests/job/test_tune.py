"""`--tune`: its search, the job file that it prints, and how a tuned run resumes."""

import os
import tomllib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

import boxps
from boxps.trainer import Job, run_job
from boxps.trainer._job.job_file import as_toml
from boxps.trainer._tune import tuning
from boxps.trainer._tune.search import Search
from boxps.trainer._tune.space import Setting
from shop import noisy_log

pytestmark = pytest.mark.cpu_only


def pairs_log(count, seed):
    """The label follows only from pairs of a user and an item, which one sweep hardly learns."""
    tastes = np.random.default_rng(0).normal(size=(2, 30, 2))
    random = np.random.default_rng(seed + 1)
    user, item = random.integers(0, 30, (2, count))
    logit = 3 * (tastes[0, user] * tastes[1, item]).sum(1)
    return pa.table(
        {"label": (random.logistic(size=count) < logit) * 1, "user": user, "item": item}
    )


@pytest.fixture(autouse=True)
def logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tuning, "_BUDGET_EPOCHS", (40, 40))
    for seed, name in enumerate(("train", "test", "20260101", "20260102")):
        pyarrow.csv.write_csv(pairs_log(2000, seed), f"{name}.csv")


def search(curve, budget=1000):
    settings = [Setting("rate", (1, 2, 3, 4, 5), 3), Setting("l2", (0, 1, 2), 0, False)]
    trials = []

    def train(choice):
        yield from (curve(epoch, **choice) for epoch in range(1, 99))

    return Search(settings, train, 30, budget, lambda trial, _: trials.append(trial)).run(), trials


def test_the_search_finds_a_setting_that_pays_only_after_some_epochs():
    def curve(epoch, rate=3, l2=0):
        peak = (3, 8, 12)[l2]
        return (0.8, 0.82, 0.81)[l2] - 0.01 * abs(rate - 1) - 0.005 * abs(epoch - peak)

    best, trials = search(curve)
    assert (best.choice, best.best_epoch) == ({"rate": 1, "l2": 1}, 8)
    assert all(trial.choice.get("rate") != 5 for trial in trials)


def test_a_hopeless_candidate_is_dropped_early_and_the_budget_is_kept():
    def curve(epoch, rate=3, l2=0):
        return 0.9 - 0.2 * (l2 + abs(rate - 3)) + 0.001 * epoch

    best, trials = search(curve)
    assert (best.choice, best.best_epoch) == ({}, 30)
    assert all(it.is_dropped and len(it.merits) == 2 for it in trials[trials.index(best) + 1 :])
    assert search(curve, budget=10)[1][-1].choice == {}


def test_it_beats_the_defaults_and_prints_the_job_that_it_has_run(run, report):
    flags = ("train.csv", "--model", "fm", "--test", "test.csv")
    status, out, error = run("train", *flags, "--tune")
    assert status == 0
    assert "tune 1: defaults: valid AUC" in error
    assert "warning" not in error
    Path("tuned.toml").write_text(out)
    again = report("--job", "tuned.toml")
    assert f"fingerprint {again['fingerprint']}" in out
    assert again["rows"] == 2000
    assert again["test_auc"] > max(0.85, report(*flags)["test_auc"] + 0.05)

    days = ("{date}.csv", "--days", "20260101..20260102", "--out", "daily")
    assert report(*days, "--job", "tuned.toml")["passes"] == 2 * again["epochs"]


def test_test_data_has_no_part_in_the_choice_and_given_settings_stay():
    job = {"files": ["train.csv"], "model": "fm", "tune": True, "dim": 3, "epochs": 4}
    chosen = [run_job(Job(**job, test=test)).job for test in ([], ["test.csv"])]
    assert chosen[0].config == chosen[1].config != {}
    assert (chosen[0].dim, chosen[0].tune) == (3, False)
    assert chosen[0].epochs == chosen[1].epochs <= 4


def test_with_nothing_to_gain_it_is_the_default_run(report):
    pyarrow.csv.write_csv(noisy_log(2000, 0).select(["label", "item"]), "plain.csv")
    tuned = report("plain.csv", "--tune")
    assert tuned["fingerprint"] == report("plain.csv")["fingerprint"]
    assert tomllib.loads(tuned["job"])["epochs"] == 1


def test_a_run_keeps_its_choice_from_day_to_day(run, report, monkeypatch):
    flags = ("{date}.csv", "--model", "fm", "--tune", "--epochs", 3, "--valid", "test.csv")
    whole = report(*flags, "--out", "whole", "--days", "20260101..20260102")
    report(*flags, "--out", "run", "--days", "20260101")
    monkeypatch.setattr(tuning, "Search", None)
    resumed = report(*flags, "--out", "run", "--days", "20260101..20260102")
    assert resumed["resumed_passes"] > 0
    assert resumed["fingerprint"] == whole["fingerprint"]
    report("train.csv", "--out", "plain")
    assert "began without --tune" in run("train", "train.csv", "--out", "plain", "--tune")[2]


@pytest.mark.long
def test_a_network_of_one_width_is_tuned_at_that_width(run):
    Path("net.py").write_text(
        "import torch, boxps.torch\n"
        "class Net(torch.nn.Module):\n"
        "    def __init__(self, dataset, *, dropout=0.0):\n"
        "        super().__init__()\n"
        "        self.rows = boxps.torch.Embedding(dataset.box)\n"
        "        self.top = torch.nn.Sequential(torch.nn.Dropout(dropout), torch.nn.Linear(9, 1))\n"
        "    def forward(self, batch):\n"
        "        logit = self.top(self.rows(batch).prod(1))\n"
        "        loss = torch.nn.BCEWithLogitsLoss()(logit, batch.tensor('label'))\n"
        "        return {'pred': logit.sigmoid(), 'loss': loss}\n"
    )
    status, out, error = run("train", "train.csv", "--model", "net.py:Net", "--tune", "--epochs", 4)
    assert status == 0, error
    assert "dim 16 failed" in error
    assert "dropout 0.2" in error
    assert "dim" not in tomllib.loads(out)


def test_input_that_it_cannot_use_is_named(run):
    os.mkfifo("pipe.csv")
    assert "pipe.csv is a pipe" in run("train", "pipe.csv", "--tune")[2]
    Path("same.csv").write_text("label,item\n" + "0,a\n" * 100)
    assert "validation records with a click" in run("train", "same.csv", "--tune")[2]


def test_a_job_file_gives_the_job_back_without_its_secrets():
    options = {
        "slots": [boxps.Slot("label", "float32", dense=1), boxps.Slot('a"\\\n\U0001f600')],
        "model": "dnn",
        "hidden": [4],
        "dim": {"*": 4, "user": 8},
        "split": {"tags": "\x7f"},
        "gate": {"auc": 2.0},
        "config": {
            "optimizer": boxps.optim.Ftrl(l2=3.0),
            "ssd_path": "ssd",
            "memory_limit": 1 << 30,
        },
    }
    Path("job.toml").write_text(as_toml(Job([Path("a b.txt")], **options)))
    back = Job.from_toml("job.toml")
    assert back.config["optimizer"] == {"name": "Ftrl", "l2": 3.0}
    assert back == Job(["a b.txt"], **options | {"config": back.config})
    text = as_toml(Job(["s3://key:hunter2@logs/a.csv"], pipe_command="unzip -P hunter2"))
    assert "hunter2" not in text
    assert "--pipe-command" in text
