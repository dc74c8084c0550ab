"""`boxps train` on several ranks: its report, and what happens when a rank dies or hangs."""

import json
import signal
import sys

import numpy as np
import pytest

import boxps
from boxps.trainer import Trainer
from boxps.trainer._fit import instance_of
from helpers import criteo_text
from launch import start_ranks, torchrun
from shop import MIXED_FLAGS, write_log

pytestmark = pytest.mark.cpu_only

TRAIN = ("-m", "boxps", "train", "--format", "criteo", "--json")


def report_of(ranks, *arguments):
    done = torchrun(ranks, *TRAIN, *arguments)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


def wait_for_line(process, start):
    assert any(line.startswith(start) for line in process.stderr)


def test_two_ranks_count_each_criteo_record_once_and_report_once(criteo, report):
    (result, lines), alone = report_of(2, *criteo), report(*criteo, "--format", "criteo")
    assert (result["ranks"], result["rows"], result["test_rows"]) == (2, 30_157, 7540)
    assert (result["keys"], lines.count("pass 1:")) == (alone["keys"], 1)
    assert result["test_auc"] >= 0.748
    for shares in ("test_unknown_keys", "expected_unknown_keys"):
        assert (len(result[shares]), result[shares]) == (39, alone[shares])
    assert result["test_logloss"] == pytest.approx(alone["test_logloss"], abs=1e-5)


def test_a_killed_rank_stops_the_others_and_a_restart_resumes(tmp_path, report):
    for day in (1, 2, 3):
        (tmp_path / f"2026010{day}.tsv").write_text(criteo_text(1500, day))
    (tmp_path / "20260101.done").touch()
    (tmp_path / "20260102.done").touch()
    days = (tmp_path / "{date}.tsv", "--days", "20260101..20260103", "--model", "fm")
    job = (*days, "--pass-rows", 200, "--done-marker", tmp_path / "{date}.done", "--out")
    with start_ranks(3, *TRAIN, *job, tmp_path / "run") as processes:
        wait_for_line(processes[0], "pass 3 ")
        processes[1].kill()
        for process in processes[::2]:
            out, error = process.communicate(timeout=60)
            assert (process.returncode, out, "Traceback" in error) == (1, "", False)
            assert "a rank has died" in error.splitlines()[-1]

    (tmp_path / "20260103.done").touch()
    resumed, _ = report_of(2, *job, tmp_path / "run")
    alone = report(*job, tmp_path / "alone", "--format", "criteo")
    assert 3 <= resumed["resumed_passes"] <= 16
    assert [resumed[name] for name in ("rows", "passes", "keys")] == [4500, 24, alone["keys"]]
    assert resumed["train_logloss"] == pytest.approx(alone["train_logloss"], abs=1e-5)
    texts = [(tmp_path / out / "passes.jsonl").read_text() for out in ("run", "alone")]
    for line, other in zip(*(map(json.loads, text.splitlines()) for text in texts), strict=True):
        assert all(line[name] == other[name] for name in ("pass", "records", "clicks", "keys"))
        assert line["log_loss"] == pytest.approx(other["log_loss"], abs=1e-4)
    again = report(*job, tmp_path / "run", "--format", "criteo")
    assert (again["resumed_passes"], again["fingerprint"]) == (24, resumed["fingerprint"])

    baselines = (instance_of(Trainer.load(tmp_path / it)).key_baseline for it in ("run", "alone"))
    assert next(baselines).slots == next(baselines).slots != {}

    exports = tmp_path / "run" / "serving"
    served = boxps.ServingTable(exports / "20260101" / "base")
    for delta in sorted((exports / "20260102").glob("delta-*")):
        served.apply(delta)
    base = boxps.ServingTable(tmp_path / "alone" / "serving" / "20260102" / "base")
    keys = boxps.trainer.Trainer.load(tmp_path / "alone").box.table.to_arrow()["key"].to_numpy()
    np.testing.assert_allclose(served.pull(keys), base.pull(keys), 0, 1e-5)


def test_ranks_move_rows_into_two_tables_and_train_them_as_one_process_does(tmp_path, report, run):
    for seed, name in enumerate("ab"):
        write_log(tmp_path / f"{name}.csv", 600, seed)
    common = ("--model", "deepfm", "--pass-rows", 250, "--batch-size", 100, "--format", "csv")
    old = ("--dim", 4, "--ignore", "history,age", "--dense", "price", "--out", tmp_path / "old")
    report(tmp_path / "a.csv", *common, *old)
    trainer = Trainer.load(tmp_path / "old")
    trainer.box.table.import_arrow({"key": list(range(100))})
    trainer.save(tmp_path / "imported")
    job = (
        tmp_path / "b.csv",
        *common,
        *MIXED_FLAGS,
        "--ignore",
        "hour",
        "--init",
        tmp_path / "imported",
    )
    (result, said), alone = report_of(3, *job, "--out", tmp_path / "new"), report(*job)
    assert json.loads(run("inspect", tmp_path / "new", "--json")[1])["graph"]
    assert said.count("dropped the slot 'hour' and its 6 row(s)") == 1
    assert said.count("kept 100 row(s) with no shows") == 1
    assert result["keys"] == alone["keys"] == 75 + 2 * 100
    assert result["train_logloss"] == pytest.approx(alone["train_logloss"], abs=1e-5)


def test_a_rank_that_hangs_is_given_up_on_at_the_deadline(tmp_path):
    (tmp_path / "20260101.tsv").write_text(criteo_text(100))
    job = (tmp_path / "{date}.tsv", "--days", "20260101", "--out", tmp_path / "run")
    waits = ("--done-marker", tmp_path / "{date}.done")
    # The ranks meet with the usual patience, since they take long to start on a busy machine.
    script = """
import os, sys, boxps._cli, boxps._distributed.world
boxps._distributed.world.join()
os.environ["BOXPS_RANK_TIMEOUT"] = "3"
sys.exit(boxps._cli.main())
"""
    # The signal must reach the rank itself.
    ranks = start_ranks(2, "-c", script, *TRAIN[2:], *job, *waits, python=sys.executable)
    with ranks as (first, second):
        wait_for_line(first, "waiting for")
        second.send_signal(signal.SIGSTOP)
        _, error = first.communicate(timeout=60)
    assert (first.returncode, "Timed out" in error, "hangs" in error) == (1, True, True), error


def test_a_mistake_gives_one_message_and_every_rank_fails(write):
    with start_ranks(2, *TRAIN, write(criteo_text(50) + "bad\n")) as processes:
        outputs = [process.communicate(timeout=60) for process in processes]
    assert [process.returncode for process in processes] == [1, 1]
    (message,) = "".join(out + error for out, error in outputs).splitlines()
    assert message.startswith("boxps: error: ")
    assert "line 51" in message


def test_a_rank_exits_cleanly_while_its_preload_waits_for_another(pipe):
    script = """
import sys, time, boxps
data = boxps.BoxPSDataset(boxps.BoxWrapper(0))
data.update_settings(filelist=sys.argv[1:], use_var=[boxps.Slot("a")])
data.preload_into_memory()
time.sleep(0.5 if data.box.rank else 60)
"""
    with start_ranks(2, "-c", script, pipe) as (_, leaver):
        assert (leaver.communicate(timeout=50), leaver.returncode) == (("", ""), 0)


def test_ranks_shuffle_hold_out_and_stop_as_one_process_does(tmp_path, report):
    (tmp_path / "a.tsv").write_text(criteo_text(1500, 1))
    job = (tmp_path / "a.tsv", "--model", "fm", "--learning-rate", 1, "--pass-rows", 400)
    job += ("--shuffle", "--valid", 0.3, "--epochs", 12, "--test", tmp_path / "a.tsv")
    (result, lines), alone = report_of(2, *job), report(*job, "--format", "criteo")
    assert lines.count("going back") == 1
    for name in ("rows", "valid_rows", "epochs", "passes", "keys"):
        assert result[name] == alone[name]
    for name in ("train_logloss", "valid_logloss", "test_logloss", "test_copc"):
        assert result[name] == pytest.approx(alone[name], abs=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("model", ["fm", "dnn"])
def test_ranks_tune_together_and_another_number_resumes(tmp_path, report, model):
    write_log(tmp_path / "a.csv", 600, 0)
    job = (tmp_path / "a.csv", "--format", "csv", "--dense", "price,age", "--model", model)
    job += ("--tune", "--epochs", 3, "--valid", 0.3, "--batch-size", 100, "--out", tmp_path / "run")
    result, lines = report_of(2, *job)
    assert lines.count("tune 1:") == 1
    again = report(*job)
    assert (again["job"], again["fingerprint"]) == (result["job"], result["fingerprint"])
