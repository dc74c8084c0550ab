"""`--keep-days`, going back to a day, and comparing two."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from daily_logs import DAYS, manifests, stored_rows, train

import boxps
from boxps import CheckpointError, _saving
from boxps._data.fs.folder import _RemoteFolder
from boxps._data.fs.paths import locate
from boxps.serving import _listings
from boxps.trainer._history import files
from boxps.trainer._history.figures import Log
from boxps.trainer._history.timeline import Timeline
from helpers import push

pytestmark = pytest.mark.cpu_only


def kept_days(out="run"):
    return list(Timeline.read(_saving.for_reading(out)).days)


def served_days():
    return sorted({path.parts[2] for path in manifests("run/serving")})


def fingerprint(result):
    return result.trainer.box.table.fingerprint()


def test_the_last_days_are_kept_and_older_exports_go(run):
    train(DAYS[4], keep_days=3)
    assert kept_days() == served_days() == DAYS[2:5]
    # Each day has four commits, and the latest three stay anyway.
    assert _saving.for_reading("run").numbers() == [12, 16, 18, 19, 20]
    text = "".join(path.read_text() for path in Path("run").glob("manifest-*"))
    assert all(path.name in text for path in Path("run").glob("0*"))
    assert run("inspect", "run", "--verify")[0] == 0
    assert f"days to go back to: {', '.join(DAYS[2:5])}" in run("inspect", "run")[1]
    days = json.loads(run("inspect", "run", "--json")[1])["days"]
    assert days[0] == {"date": DAYS[2], "pass": 9, "commit": 12}


def test_the_option_changes_no_export_and_without_it_none_is_deleted():
    train(DAYS[2], keep_days=5)
    train(DAYS[2], out="plain")
    ids = [[one["id"] for one in manifests(f"{out}/serving").values()] for out in ("run", "plain")]
    assert ids[0] == ids[1]
    assert len(ids[0]) == 12
    assert kept_days("plain") == [DAYS[2]]


def test_a_run_remembers_the_number_until_it_is_changed():
    train(DAYS[2], keep_days=3)
    train(DAYS[3])
    assert kept_days() == served_days() == DAYS[1:4]
    train(DAYS[4], keep_days=2)
    assert kept_days() == served_days() == DAYS[3:5]
    train(DAYS[5], keep_days=0)
    train(DAYS[6])
    assert (kept_days(), served_days()) == ([DAYS[6]], DAYS[3:])


def test_a_kept_pass_keeps_the_base_that_its_deltas_follow():
    train(DAYS[3], keep_days=1)
    assert served_days() == DAYS[2:4]
    serving = boxps.ServingTable(f"run/serving/{DAYS[2]}/base")
    assert serving.apply(f"run/serving/{DAYS[3]}/delta-0001")


@pytest.mark.parametrize("day", [DAYS[1], int(DAYS[1])])
def test_going_back_to_a_day_gives_that_day_s_model_and_abandons_the_rest(run, day):
    train(DAYS[4], keep_days=4)
    back = train(DAYS[1], resume_from=day)
    assert fingerprint(back) == fingerprint(train(DAYS[1], out="short"))
    assert kept_days() == served_days() == [DAYS[1]]
    (line,) = map(json.loads, Path("run/rollbacks.jsonl").read_text().splitlines())
    assert line == {"commit": 21, "from_pass": 15, "to_pass": 6, "time": line["time"]}
    assert "commit 21 rolled back from pass 15 to pass 6" in run("inspect", "run")[1]
    with pytest.raises(CheckpointError, match=f"of day {DAYS[4]} .* days kept are: {DAYS[1]} "):
        train(DAYS[4], resume_from=DAYS[4])

    assert fingerprint(train(DAYS[6])) == fingerprint(train(DAYS[6], out="short"))
    assert kept_days() == served_days() == DAYS[3:]
    assert sorted(day.name for day in Path("run/abandoned-21").iterdir()) == DAYS[3:5]
    assert run("inspect", "run", "--verify")[0] == 0


def test_going_back_to_a_day_also_undoes_the_skip_of_the_next():
    train(DAYS[2], keep_days=3, skip=[DAYS[1]])
    assert kept_days() == [DAYS[0], DAYS[2]]
    assert train(DAYS[2], resume_from=DAYS[0]).passes == 9


def test_a_rollback_s_line_outlasts_a_crash(monkeypatch):
    train(DAYS[1], keep_days=2)
    with monkeypatch.context() as patch:
        patch.setattr(Log, "append", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(DAYS[1], resume_from=DAYS[0])
    for _ in range(2):
        train(DAYS[0])
        assert len(Path("run/rollbacks.jsonl").read_text().splitlines()) == 1


def test_a_crash_while_exports_are_cleared_leaves_none_broken(run, monkeypatch, sample):
    train(DAYS[3], keep_days=4)
    shutil.copytree("run", "before")
    remove = files.remove
    for allowed in sample(range(24), 3):
        shutil.rmtree("run")
        shutil.copytree("before", "run")
        steps = [lambda _: 1 / 0, *[remove] * allowed]
        with monkeypatch.context() as patch:
            patch.setattr(files, "remove", lambda file, steps=steps: steps.pop()(file))
            with pytest.raises(ZeroDivisionError):
                train(DAYS[4], keep_days=2)
        assert run("inspect", "run", "--verify")[0] == 0
        train(DAYS[4])
        assert served_days() == DAYS[3:5]


def test_a_new_run_starts_from_a_day(run):
    def fork(init, out):
        return fingerprint(train(DAYS[5], first=DAYS[5], init=init, out=out))

    train(DAYS[3], keep_days=4)
    train(DAYS[1], out="short")
    expected = fork("short", "a")
    assert fork(f"run@{DAYS[1]}", "b") == fork("run@6", "c") == expected != fork("run", "d")
    with pytest.raises(CheckpointError, match=r"run: there is no .* day 20251231 .* are: 20260101"):
        fork("run@20251231", "e")
    Path("short").rename(f"run@{DAYS[0]}")
    assert fork(f"run@{DAYS[0]}", "f") == expected
    # The fork resumes though its origin has gone.
    shutil.rmtree("run")
    assert fork(f"run@{DAYS[1]}", "b") == expected


def test_in_a_bucket_a_kept_manifest_is_not_read_at_each_save(bucket, monkeypatch):
    reads = Counter()
    operate = _RemoteFolder.__call__

    def counting(self, operation, name, new_name):
        reads[name] += operation == "open" and self.folder.name == "run"
        return operate(self, operation, name, new_name)

    monkeypatch.setattr(_RemoteFolder, "__call__", counting)
    out = f"{bucket.url}/run"
    train(DAYS[3], out=out, keep_days=3, pass_rows=150)
    # Each has been the latest commit, and the first has seen two more saves than the second.
    assert 0 < reads["manifest-00000002.json"] <= reads["manifest-00000004.json"] + 1
    assert kept_days(out) == DAYS[1:4]
    folders = _saving.model_folders(locate(f"{out}/serving"))
    assert sorted({folder.path.split("/")[-2] for folder in folders}) == DAYS[1:4]
    fork = train(DAYS[5], first=DAYS[5], init=f"{out}@{DAYS[1]}", out="fork")
    assert fork.passes == 3


def weights(record):
    vector = record["embedx"] if "embedx" in record.dtype.names else []
    return np.pad(np.float64([*record["embed_w"], *vector]), (0, 8 - len(vector)))


@pytest.mark.parametrize("row_dtype", ["float32", "float16"])
def test_two_points_are_compared_by_slot(run, row_dtype):
    train(DAYS[3], keep_days=4, dim=3, row_dtype=row_dtype)
    status, out, error = run("inspect", "run", "--compare", DAYS[1], 11, "--json", "--top", 2)
    assert status == 0, error
    found = json.loads(out)
    assert found["commits"] == [8, 14]
    before, after = (stored_rows(Path(f"run/manifest-{n:08}.json")) for n in found["commits"])
    assert sorted(slot["slot"] for slot in found["slots"]) == ["age", "item", "user"]
    for slot in found["slots"]:
        number = ["user", "item", "age"].index(slot["slot"])
        old, new = (
            {key: weights(row) for key, row in side[slot["table"]].items() if row["slot"] == number}
            for side in (before, after)
        )
        moves = {key: np.linalg.norm(old[key] - new[key]) for key in old.keys() & new.keys()}
        assert (slot["keys_before"], slot["keys_after"]) == (len(old), len(new))
        assert (slot["added"], slot["removed"]) == (len(new) - len(moves), len(old) - len(moves))
        assert slot["moved"] == np.count_nonzero(list(moves.values())) > 0
        most = {key: moves[key] for key in sorted(moves, key=moves.get)[-2:]}
        assert {one["key"]: one["distance"] for one in slot["moved_most"]} == pytest.approx(most)
    assert any(slot["removed"] and slot["added"] for slot in found["slots"])
    assert "key that moved most" in run("inspect", "run", "--compare", DAYS[1], DAYS[2])[1]
    assert "the passes kept are: 3, 6, 9, 11, 12" in run("inspect", "run", "--compare", 1, 12)[2]


def test_each_table_is_compared(run):
    folder = Path(__file__).parents[1] / "fixtures/features/tables/checkpoint"
    slots = json.loads(run("inspect", folder, "--compare", 1, 2, "--json")[1])["slots"]
    before, after = (stored_rows(folder / f"manifest-{n:08}.json") for n in (1, 2))
    for name in ("default", "ids"):
        own = [slot for slot in slots if slot["table"] == name]
        assert sum(slot["added"] for slot in own) == len(after[name].keys() - before[name]) == 1
        assert sum(slot["removed"] for slot in own) == len(before[name].keys() - after[name])


def test_a_memory_limit_changes_no_comparison(run, box):
    push(box, range(1, 60_000))
    box.save("saved")
    push(box, range(50_000, 70_000), seed=1)
    box.table.remove(range(1, 5001))
    box.save("saved")
    command = ("inspect", "saved", "--compare", 1, 2, "--json")
    whole = json.loads(run(*command)[1])
    assert json.loads(run(*command, "--memory-limit", "1M")[1]) == whole
    totals = [sum(slot[name] for slot in whole["slots"]) for name in ("added", "removed", "moved")]
    assert totals == [10_000, 5000, 10_000]


def test_a_verification_passes_over_an_export_that_is_deleted_meanwhile(run, monkeypatch):
    def list_and_delete(root, model_folders=_saving.model_folders):
        monkeypatch.setattr(_saving, "model_folders", model_folders)
        folders = list(model_folders(root))
        shutil.rmtree(Path("run/serving", DAYS[0]))
        return folders

    train(DAYS[1])
    monkeypatch.setattr(_saving, "model_folders", list_and_delete)
    meanwhile = run("inspect", "run", "--verify")
    assert (meanwhile[0], meanwhile) == (0, run("inspect", "run", "--verify"))


def test_a_server_passes_over_an_export_that_is_deleted_meanwhile(monkeypatch):
    def delete_and_list(folder, old, real=_listings._list):
        if folder.name == "delta-0001":
            shutil.rmtree(folder.path)
        return real(folder, old)

    train(DAYS[0])
    monkeypatch.setattr(_listings, "_list", delete_and_list)
    with boxps.Server.create_local_server("run/serving") as server:
        version = boxps.Client(server.target).status()["version"]
    assert not Path("run/serving", DAYS[0], "delta-0001").exists()
    assert version == boxps.ServingTable(Path("run/serving", DAYS[0], "base")).version
