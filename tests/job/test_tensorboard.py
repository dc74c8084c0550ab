"""What TensorBoard's own reader finds in a job's events."""

import json
import sys
from pathlib import Path

import pytest

from boxps.trainer import Job, run_job
from shop import MIXED, ROLES, write_log

events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

pytestmark = pytest.mark.cpu_only


@pytest.fixture(autouse=True)
def logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in range(3):
        write_log(f"logs/{seed}.csv", 400, seed)


def train(*seeds, **options):
    files = [f"logs/{seed}.csv" for seed in seeds]
    return run_job(Job(files, **ROLES, pass_rows=200, tensorboard="tb", **options))


def curve(tag):
    reader = events.EventAccumulator("tb")
    reader.Reload()
    return [(point.step, pytest.approx(point.value, rel=1e-6)) for point in reader.Scalars(tag)]


def figures(name):
    lines = map(json.loads, Path("run/passes.jsonl").read_text().splitlines())
    return [(line["pass"], line[name]) for line in lines]


def test_each_pass_is_there_once_after_a_resume_and_a_rollback():
    train(0, out="run")
    train(0, 1, out="run")
    assert curve("train/auc") == figures("auc")
    assert len(figures("auc")) == 4
    result = train(0, out="run", resume_from=2, test=["logs/2.csv"])
    assert curve("train/log_loss") == figures("log_loss")
    assert curve("table/keys") == figures("keys")
    assert curve("test/auc") == [(2, result.test.auc)]
    assert len(figures("auc")) == 2


def test_a_job_without_a_folder_has_curves_for_each_table():
    result = train(0, model="dnn", negative_rate=0.5, **MIXED)
    for name, table in result.trainer.box.tables.items():
        assert curve(f"table/keys/{name}")[-1] == (2, len(table))
    assert [step for step, _ in curve("train/weighted_copc")] == [1, 2]


def test_a_missing_library_or_a_remote_folder_is_named_before_training(monkeypatch):
    with pytest.raises(ValueError, match="tensorboard"):
        Job(["logs/0.csv"], tensorboard="s3://bucket/tb")
    monkeypatch.setitem(sys.modules, "tensorboard.summary.writer.event_file_writer", None)
    with pytest.raises(ModuleNotFoundError, match=r"boxps\[tensorboard\]"):
        train(0)
