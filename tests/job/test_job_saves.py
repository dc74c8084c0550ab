"""A job whose saves are written while its next pass trains."""

import json
import threading
from pathlib import Path

import pytest

from boxps import CheckpointError, DataError
from boxps._engine import checkpoints
from boxps.trainer import Job, run_job
from boxps.trainer._daily import Observer, Run
from boxps.trainer._history.store import Store
from helpers import DEVICE, criteo_text, wait_until

DAYS = ("20260101", "20260102")
AGEING = {"show_click_decay_rate": 0.9, "delete_threshold": 0.095, "embedx_threshold": 0.3}


@pytest.fixture(autouse=True)
def logs(tmp_path, monkeypatch):
    """Each day has three passes."""
    monkeypatch.chdir(tmp_path)
    for day in DAYS:
        Path(day).write_text(criteo_text(300, int(day)))


def job(out="run", **options):
    options |= {"days": "..".join(DAYS), "config": AGEING, "device": DEVICE}
    return Job(["{date}"], format="criteo", model="fm", pass_rows=100, out=out, **options)


def lines(out="run"):
    file = Path(out, "passes.jsonl")
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def commits(out):
    """All that each manifest says of the tables, but for the names of the files."""
    found = {}
    for path in Path(out).rglob("manifest-*"):
        commit = json.loads(path.read_text())["commit"]
        table = commit["tables"]["default"]
        sizes = [
            {group: sum(file["bytes"] for file in files) for group, files in layer["rows"].items()}
            for layer in table["layers"]
        ]
        export = commit["kind"] != "checkpoint" and commit["id"]
        latest = (table["exports"] or {}).get("latest")
        found[path.relative_to(out)] = export, latest, table["clock"], table["keys"], sizes
    return found


class Watcher(Observer):
    """Notes, for each pass that is reported, the latest that the folder has by then."""

    def __init__(self):
        super().__init__()
        self.reported = []

    def pass_done(self, number, date, result):
        commit = json.loads(max(Path("run").glob("manifest-*")).read_text())["commit"]
        stored = commit["notes"]["trainer"]["run"]["position"]["passes"]
        self.reported.append((number, stored, lines()[-1]["pass"]))


@pytest.mark.device
def test_it_stores_what_a_job_that_waits_does_and_reports_each_pass_once_it_is_durable():
    watcher = Watcher()
    behind = Run(job(), watcher).complete()
    waiting = run_job(job("waiting"), on_pass=lambda _: None)
    assert watcher.reported == [(number,) * 3 for number in range(1, 7)]
    assert behind.trainer.box.table.to_arrow() == waiting.trainer.box.table.to_arrow()
    assert commits("run") == commits("waiting")
    assert all(line["background_seconds"] > 0 for line in lines())
    assert not any(line["background_seconds"] for line in lines("waiting"))


@pytest.fixture
def second_save(monkeypatch):
    """It is written only once the third pass has trained, or failed; with an `error`, never."""

    def write(store, *arguments):
        if store.latest == 1:
            assert is_waited_for.wait(60)
            if settings:
                raise settings["error"]
        return real_write(store, *arguments)

    def wait(store):
        if store.latest == 1 and copies[1:]:
            is_waited_for.set()
        real_wait(store)

    def copy(*arguments):
        copies.append(1)
        return real_copy(*arguments)

    is_waited_for, settings, copies = threading.Event(), {}, []
    real_write, real_wait, real_copy = Store._write, Store.wait, checkpoints.copy
    monkeypatch.setattr(Store, "_write", write)
    monkeypatch.setattr(Store, "wait", wait)
    monkeypatch.setattr(checkpoints, "copy", copy)
    return settings


def test_a_failed_save_stops_it_at_the_next_pass(second_save):
    second_save["error"] = CheckpointError("disk full")
    watcher = Watcher()
    with pytest.raises(CheckpointError, match="disk full"):
        Run(job(), watcher).complete()
    assert watcher.reported == [(1, 1, 1)]
    second_save.clear()
    assert run_job(job()).resumed_passes == 1
    run_job(job("unbroken"))
    ours, unbroken = ({k: v[0] for k, v in commits(out).items()} for out in ("run", "unbroken"))
    assert ours == unbroken


@pytest.mark.usefixtures("second_save")
def test_an_error_in_training_lets_the_save_in_flight_finish():
    Path(DAYS[0]).write_text(criteo_text(250) + "bad\n")
    watcher = Watcher()
    with pytest.raises(DataError, match="line 251"):
        Run(job(), watcher).complete()
    assert watcher.reported == [(1, 1, 1), (2, 2, 2)]


def test_a_day_s_passes_are_reported_while_the_next_day_is_awaited():
    def release():
        wait_until(lambda: len(watcher.reported) == 3)
        Path(f"{DAYS[1]}.done").touch()

    Path(f"{DAYS[0]}.done").touch()
    watcher = Watcher()
    (releaser := threading.Thread(target=release)).start()
    assert Run(job(done_marker="{date}.done", wait=60), watcher).complete().passes == 6
    releaser.join()
