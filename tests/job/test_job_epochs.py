"""A job with `--shuffle`, `--epochs` and `--valid`: its saves, its exports and its resumes."""

import json
from pathlib import Path

import pyarrow.csv
import pytest

import boxps
from boxps import CheckpointError, DataError
from boxps.trainer import Job, Trainer, run_job
from boxps.trainer._history.store import Store
from shop import noisy_log

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore::boxps.DataWarning")]

DAYS = ("20260101", "20260102")
OPTIONS = {"model": "fm", "learning_rate": 0.5, "pass_rows": 400, "batch_size": 100}
STOPPING = {"valid": ["valid.csv"], "epochs": 20, "shuffle": True, **OPTIONS}


class CrashError(Exception):
    pass


@pytest.fixture(autouse=True)
def logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(("a", "valid", *DAYS)):
        pyarrow.csv.write_csv(noisy_log(800, seed), f"{name}.csv")


def outcome(result):
    trained = result.train
    model = (
        result.trainer.box.table.fingerprint(),
        result.trainer.predict(noisy_log(20, 9)).tolist(),
    )
    return model, result.passes, trained.records, trained.auc, trained.epoch, trained.valid.auc


def lines(out):
    return [json.loads(line) for line in Path(out, "passes.jsonl").read_text().splitlines()]


def manifests(folder):
    found = sorted(Path(folder).rglob("manifest-*.json"))
    read = (json.loads(it.read_text())["commit"] for it in found)
    return dict(zip((str(it.relative_to(folder)) for it in found), read, strict=True))


def test_the_saved_model_is_the_best_epochs_and_the_figures_have_all():
    result = run_job(Job(["a.csv"], out="run", config={"keep_checkpoints": 1}, **STOPPING))
    aucs = [line["valid"]["auc"] for line in lines("run") if "valid" in line]
    assert result.train.epoch == aucs.index(max(aucs)) + 1 == len(aucs) - 3
    assert [line.get("epoch", 1) for line in lines("run")] == sorted([*range(1, len(aucs) + 1)] * 2)
    assert Trainer.load("run").evaluate(noisy_log(800, 1)).auc == max(aucs)
    assert outcome(result) == outcome(run_job(Job(["a.csv"], **STOPPING)))
    # The best epoch's checkpoint was kept only for as long as it was needed.
    (manifest,) = manifests("run").values()
    assert "epochs" not in manifest["requires"]


@pytest.mark.parametrize(
    "options",
    [
        {"files": ["a.csv"], **STOPPING},
        {"files": ["{date}.csv"], "days": "..".join(DAYS), **STOPPING},
        {"files": ["{date}.csv"], "days": "..".join(DAYS), **STOPPING, "epochs": 1, "valid": 0.2},
        pytest.param(
            {"files": ["a.csv"], **STOPPING, "model": "dnn", "learning_rate": 0.01, "dropout": 0.2},
            marks=pytest.mark.long,
        ),
    ],
    ids=["files", "days", "one epoch", "network"],
)
def test_a_crash_before_any_commit_changes_nothing(options, monkeypatch, sample):
    save = Store._save
    save_skip = Store.save_skip
    saves = []

    def counting(method):
        def call(store, *arguments, **keywords):
            saves.append(None)
            if len(saves) == crash_at:
                raise CrashError
            return method(store, *arguments, **keywords)

        return call

    monkeypatch.setattr(Store, "_save", counting(save))
    monkeypatch.setattr(Store, "save_skip", counting(save_skip))
    crash_at = 0
    whole = outcome(run_job(Job(out="whole", **options)))
    total = len(saves)
    for crash_at in sample(range(total, 0, -1), 5):
        job = Job(out=f"run{crash_at}", **options)
        saves.clear()
        with pytest.raises(CrashError):
            run_job(job)
        assert outcome(run_job(job)) == whole
        assert [line["auc"] for line in lines(job.out)] == [it["auc"] for it in lines("whole")]
        ids = [
            {name: it["id"] for name, it in manifests(Path(out, "serving")).items()}
            for out in (job.out, "whole")
        ]
        assert ids[0] == ids[1]
    assert outcome(run_job(Job(out="whole", **options))) == whole


def test_a_day_that_may_go_back_exports_only_its_best_model():
    days = {"files": ["{date}.csv"], "days": "..".join(DAYS)}
    result = run_job(Job(out="run", **days, **STOPPING))
    assert {name.rpartition("/")[0] for name in manifests("run/serving")} == {
        f"{day}/base" for day in DAYS
    }
    keys = boxps.hash_keys("item", list(map(str, range(6))))
    served = boxps.ServingTable(f"run/serving/{DAYS[-1]}/base")
    assert served.pull(keys).tolist() == result.trainer.box.table.pull(keys).tolist()

    run_job(Job(out="fixed", **days, epochs=2, **OPTIONS))
    assert len(manifests("fixed/serving")) == len(DAYS) * (2 * 2 + 1)


def test_files_that_come_later_get_epochs_of_their_own():
    options = {"epochs": 2, "shuffle": True, **OPTIONS}
    run_job(Job(["a.csv"], out="run", **options))
    result = run_job(Job(["a.csv", "valid.csv"], out="run", **options))
    assert (result.resumed_passes, result.passes, result.train.records) == (4, 8, 1600)
    trainer = Trainer("fm", learning_rate=0.5)
    for seed in (0, 1):
        trainer.fit(noisy_log(800, seed), epochs=2, shuffle=True, pass_rows=400, batch_size=100)
    assert trainer.box.table.fingerprint() == result.trainer.box.table.fingerprint()


def stop_after(passes):
    def count(_):
        seen.append(None)
        if len(seen) == passes:
            raise CrashError

    seen = []
    return count


def test_a_resume_refuses_other_input_or_options():
    with pytest.raises(CrashError):
        run_job(Job(["a.csv"], out="run", **STOPPING), on_pass=stop_after(1))
    assert "epochs" in manifests("run")["manifest-00000001.json"]["requires"]
    for name, value in {"epochs": 19, "shuffle": False, "valid": 0.1}.items():
        with pytest.raises(CheckpointError, match=f"trained with {name} = "):
            run_job(Job(["a.csv"], out="run", **STOPPING | {name: value}))
    for name, words in {"valid.csv": "--valid have changed", "a.csv": "a.csv has changed"}.items():
        Path(name).write_text(Path(name).read_text() + "1,1,1,1,1\n")
        with pytest.raises(DataError, match=words):
            run_job(Job(["a.csv"], out="run", **STOPPING))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("*.csv", "--valid", "valid.csv"), "valid.csv is trained on too"),
        (("a.csv", "--valid", "valid.csv", "--test", "./valid.csv"), "also a --test file"),
        (("a.csv", "--valid", 0.02, "--epochs", 2), "matter of chance"),
        (("a.csv", "--valid", "valid.csv", "--ignore", "item"), "no better than chance"),
    ],
)
def test_validation_that_proves_nothing_is_warned_of(run, flags, words):
    status, _, error = run("train", *flags)
    assert (status, error.count(words)) == (0, 1)
    assert "warning" not in run("train", "a.csv", "--valid", "valid.csv", "--epochs", 2)[2]


def test_a_rollback_needs_the_best_model_of_its_time():
    whole = run_job(Job(["a.csv"], out="all", config={"keep_checkpoints": 99}, **STOPPING))
    back = {"resume_from": whole.passes - 1, **STOPPING}
    again = run_job(Job(["a.csv"], out="all", config={"keep_checkpoints": 99}, **back))
    assert outcome(again) == outcome(whole)
    run_job(Job(["a.csv"], out="few", **STOPPING))
    with pytest.raises(CheckpointError, match="no longer kept"):
        run_job(Job(["a.csv"], out="few", **back))
    assert outcome(run_job(Job(["a.csv"], out="few", **STOPPING))) == outcome(whole)


def test_the_command_shows_each_epoch(run, report):
    flags = ("a.csv", "--model", "fm", "--learning-rate", 0.5, "--epochs", 20, "--shuffle")
    status, out, error = run("train", *flags, "--valid", "valid.csv", "--out", "run")
    result = report(*flags, "--valid", "valid.csv", "--test", "valid.csv")
    assert status == 0
    assert (result["valid_rows"], result["valid_auc"]) == (800, result["test_auc"])
    assert f"epoch {result['epochs']}: valid AUC {result['valid_auc']:.4f}" in error
    assert f"going back to epoch {result['epochs']}" in error
    assert f"valid: 800 records, AUC {result['valid_auc']:.4f}" in out
    assert "hint" not in error
    shares = [report("a.csv", "--valid", text) for text in ("0.25", "25%")]
    assert shares[0]["valid_rows"] == shares[1]["valid_rows"] == 800 - shares[0]["rows"]
    assert "--tune" in run("train", "a.csv")[2].splitlines()[-1]

    assert run("report", "run")[0] == 0
    page = Path("run/report.html").read_text("utf-8")
    assert f"<dt>AUC</dt><dd><b>{result['valid_auc']:.4f}</b>on the validation" in page


def test_a_job_file_has_the_same_options(report):
    Path("job.toml").write_text(
        'files = "a.csv"\nvalid = "valid.csv"\nepochs = 2\nshuffle = true\nmodel = "dnn"\n'
        "hidden = [8, 4]\nlearning-rate = 0.01\ndropout = 0.1\nbatch_size = 400\n"
    )
    flags = ("--hidden", "8,4", "--learning-rate", 0.01, "--dropout", 0.1, "--batch-size", 400)
    flags += ("--model", "dnn", "--valid", "valid.csv", "--epochs", 2, "--shuffle")
    assert report("--job", "job.toml")["fingerprint"] == report("a.csv", *flags)["fingerprint"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--valid", "absent.csv"), "absent.csv"),
        (("--valid", "1.5"), "share above 0 and below 1"),
        (("--epochs", 2, "--skip", 1), "--skip 1 names a pass"),
        (("--tune", "--init", "other"), "takes no --init"),
        (("--hidden", "8,x"), "whole number"),
        (("--hidden", "8"), "lr has no layers"),
    ],
)
def test_wrong_options_are_named(run, flags, words):
    status, _, error = run("train", "a.csv", *flags, "--out", "run")
    assert status in (1, 2)
    assert words in error
    assert not Path("run").exists()
