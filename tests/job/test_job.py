"""`boxps train --out`, its days, and the commands that read what it saves."""

import json
import os
import random
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import log_loss

import boxps
from boxps.trainer import Job, Trainer, run_job
from boxps.trainer._history import exports as _exports
from helpers import DEVICE, contents, criteo_text, wait_until

DAYS = ("20260130", "20260131", "20260201")
BY_DAYS = ("{date}/*", "--days", f"{DAYS[0]}..{DAYS[-1]}")
AGEING = "show_click_decay_rate = 0.9\ndelete_threshold = 0.085\nembedx_threshold = 0.3\n"


class StopError(Exception):
    pass


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """In the current folder: `a` and `b` to train on, `test`, and a folder for each day."""
    monkeypatch.chdir(tmp_path)
    sizes = {"a": 250, "b": 300, "test": 400}
    sizes |= {f"{day}/{part}": 130 for day in DAYS for part in "xy"}
    for seed, (name, count) in enumerate(sizes.items()):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(criteo_text(count, seed))
    Path("ageing.toml").write_text(AGEING)


@pytest.fixture
def train(run):
    """Returns the JSON without its time, or with `fails`, the message."""

    def train_to_json(*arguments, fails=False):
        common = ("--format", "criteo", "--test", "test", "--pass-rows", 100, "--json")
        status, out, error = run("train", *common, *arguments)
        assert status == fails, error
        return error.splitlines()[-1] if fails else json.loads(out) | {"seconds": 0}

    return train_to_json


def stop_after(passes, *files, **options):
    def count(_):
        done.append(1)
        if len(done) == passes:
            raise StopError

    done = []
    with pytest.raises(StopError):
        run_job(Job(files, format="criteo", pass_rows=100, out="run", **options), on_pass=count)


def serve(day, run="run"):
    """The base of the day before, with this day's deltas."""
    exports = sorted(Path(run, "serving", day).glob("delta-*"))
    if day != DAYS[0]:
        exports.insert(0, Path(run, "serving", DAYS[DAYS.index(day) - 1], "base"))
    serving = boxps.ServingTable(exports[0])
    assert all(serving.apply(delta) for delta in exports[1:])
    return serving


def on_cpu(*values):
    return pytest.param(*values, marks=pytest.mark.cpu_only)


def test_saving_and_resuming_change_no_result(train):
    expected = train("a", "b", "--model", "fm")
    code = ("a", "b", "--model", "fm", "--out", "unbroken")
    assert train(*code) == expected
    assert train(*code, "--resume-from", 4) == expected | {"resumed_passes": 4}


@pytest.mark.parametrize(
    ("model", "passes"),
    [
        on_cpu("lr", 1),
        on_cpu("fm", 3),
        on_cpu("fm", 5),
        pytest.param("deepfm", 2, marks=pytest.mark.heavy),
    ],
)
def test_it_resumes_from_any_pass_and_then_changes_nothing(train, model, passes):
    expected = train("a", "b", "--model", model)
    assert (expected["passes"], expected["resumed_passes"]) == (6, 0)
    stop_after(passes, "a", "b", model=model, device=DEVICE)
    command = ("a", "b", "--model", model, "--out", "run")
    assert train(*command) == expected | {"resumed_passes": passes}
    before = contents("run")
    assert train(*command) == expected | {"resumed_passes": 6}
    assert contents("run") == before


@pytest.mark.parametrize("model", [on_cpu("fm"), "dcn"])
def test_predict_and_importance_use_the_saved_model(train, run, model):
    result = train("a", "b", "--model", model, "--out", "run")
    before = contents("run")
    status, out, _ = run("predict", "run", "test", "--pass-rows", 150)
    labels = [int(line[0]) for line in Path("test").read_text().splitlines()]
    assert status == 0
    assert log_loss(labels, np.array(out.split(), float)) == pytest.approx(result["test_logloss"])
    assert run("predict", "run", "test", "--pass-rows", 150, "--output", "scores")[:2] == (
        0,
        "",
    )
    assert Path("scores").read_text() == out
    assert "is an input" in run("predict", "run", "test", "--output", "test")[2]
    first = json.loads(run("importance", "run", "test", "--json")[1])["slots"][0]
    assert first["name"] == "c1"
    assert first["baseline_auc"] == pytest.approx(result["test_auc"], abs=1e-3)
    assert run("importance", "run", "test")[1].splitlines()[3].startswith("c1 ")
    Path("run/importance.json").unlink()
    assert contents("run") == before


@pytest.mark.cpu_only
class TestOnAnyDevice:
    @pytest.mark.parametrize(
        ("tier", "long_kills"),
        [
            ((), 200),
            pytest.param(
                ("--memory-limit", "1300K", "--ssd-path", "ssd"), 50, marks=pytest.mark.long
            ),
        ],
        ids=["saves in the background", "SSD tier"],
    )
    def test_it_survives_being_killed_at_random_moments(
        self, train, pytestconfig, tier, long_kills
    ):
        def export_ids(out):
            serving = Path(out, "serving")
            return {
                path.relative_to(serving): json.loads(path.read_text())["commit"]["id"]
                for path in serving.rglob("manifest-*")
            }

        def follow():
            """A server needs an export to start on, and a resume may set the only one aside."""
            started = []

            def start():
                with suppress(FileNotFoundError, boxps.CheckpointError):
                    if any(Path("run").glob("serving/*/*/manifest-*")):
                        started.append(boxps.Server.create_local_server("run", poll_seconds=0.01))
                return started

            wait_until(start)
            return started[0]

        kills = long_kills if pytestconfig.getoption("--hypothesis-profile") == "long" else 2
        for day in DAYS:
            Path(day, "z").write_text(criteo_text(6000, int(day)))
        options = (*BY_DAYS, "--model", "fm", "--config", "ageing.toml", "--pass-rows", "1000")
        options += tier
        start = time.monotonic()
        expected = train(*options, "--out", "unbroken")
        seconds = time.monotonic() - start
        last = boxps.ServingTable(Path("unbroken", "serving", DAYS[-1], "base"))
        keys = Trainer.load("unbroken").box.table.to_arrow()["key"].to_numpy()
        chance = random.Random(0)
        resumed = []
        command = [sys.executable, "-m", "boxps", "train", *options, "--format", "criteo"]
        while sum(passes < expected["passes"] for passes in resumed) < kills:
            shutil.rmtree("run", ignore_errors=True)
            with ThreadPoolExecutor(1) as pool:
                following = pool.submit(follow)
                with subprocess.Popen([*command, "--out", "run"], stderr=subprocess.DEVNULL) as job:
                    while not Path("run").exists() and job.poll() is None:
                        time.sleep(0.001)
                    time.sleep(chance.uniform(0, seconds))
                    job.kill()
                result = train(*options, "--out", "run")
            with following.result() as server, boxps.Client(server.target) as client:
                wait_until(lambda: client.status()["version"] == last.version)
                assert np.array_equal(client.pull(keys), last.pull(keys))
            resumed.append(result["resumed_passes"])
            assert result == expected | {"resumed_passes": resumed[-1]}
            assert export_ids("run") == export_ids("unbroken")
            assert [serve(day).version for day in DAYS] == [
                serve(d, "unbroken").version for d in DAYS
            ]
            for log, field in (("passes", "log_loss"), ("days", "keys")):
                texts = [Path(out, f"{log}.jsonl").read_text() for out in ("run", "unbroken")]
                ours, unbroken = ([json.loads(n)[field] for n in t.splitlines()] for t in texts)
                assert ours == unbroken

    def test_more_files_continue_it_under_any_name(self, train):
        train("b", "--out", "run")
        Path("b").rename("c")
        assert train("c", "a", "--out", "run") == train("c", "a") | {"resumed_passes": 3}

    def test_a_change_to_what_was_trained_is_noticed(self, train):
        train("b", "--out", "run")
        before = contents("run")
        text = Path("b").read_text()
        info = Path("b").stat()
        for changed in (text + text[:80], str(1 - int(text[0])) + text[1:]):
            Path("b").write_text(changed)
            os.utime("b", ns=(info.st_atime_ns, info.st_mtime_ns))
            assert "b has changed" in train("b", "a", "--out", "run", fails=True)
        Path("b").write_text(text)
        for arguments, cause in [
            (("a", "b"), "a is not the b"),
            (("b", "--model", "fm"), "model = lr, and this job has fm"),
            (("b", "--seed", 1), "seed = 0"),
            (("b", "--batch-size", 7), "batch_size"),
            (("b", "--pass-rows", 7), "pass_rows = 100"),
            (("b", "--config", "ageing.toml"), "embedx_threshold"),
            (("b", "--init", "test"), "did not start from"),
        ]:
            assert cause in train(*arguments, "--out", "run", fails=True)
        assert contents("run") == before
        harmless = ("--threads", 1, "--memory-limit", "1M", "--ssd-path", "ssd")
        assert train("b", "--out", "run", *harmless)["resumed_passes"] == 3

    def test_a_bad_line_can_be_mended_or_skipped_but_not_the_lines_before(self, train):
        expected = train("a", "b")
        lines = Path("b").read_text().splitlines(keepends=True)
        Path("b").write_text("".join([*lines[:200], "bad\n", *lines[200:]]))
        assert "b, line 201" in train("a", "b", "--out", "run", fails=True)
        shutil.copytree("run", "copy")
        expected |= {"resumed_passes": 4}
        assert train("a", "b", "--out", "copy", "--skip-bad-lines") == expected | {
            "skipped_lines": 1
        }
        for changed in (lines[1:], lines[:100]):
            Path("b").write_text("".join(changed))
            assert "b has changed in its first 150" in train("a", "b", "--out", "run", fails=True)
        assert "2 file(s), not the 1" in train("a", "--out", "run", fails=True)
        Path("b").write_text("".join(lines))
        assert train("a", "b", "--out", "run") == expected

    def test_a_folder_with_no_commit_starts_afresh_and_a_foreign_one_is_left(
        self, train, box, pipe
    ):
        Path("run").mkdir()
        Path("run", f"00000001-{'a' * 16}-0.rows").write_text("left by a crash")
        assert train("a", "--out", "run") == train("a")
        assert b"left by a crash" not in contents("run").values()
        box.save("other")
        assert "not the checkpoint of a job" in train("a", "--out", "other", fails=True)
        assert "not a regular file" in train(pipe, "--out", "piped", fails=True)
        with boxps._saving.for_writing("run"):
            assert "locked" in train("a", "--out", "run", fails=True)

    @pytest.mark.parametrize("model", ["fm", "dnn"])
    def test_init_starts_a_new_run_that_owes_the_old_folder_nothing(self, train, model):
        unbroken = train("b", "a", "--model", model)
        train("b", "--model", model, "--out", "first")
        assert f"is {model}, not lr" in train("a", "--init", "first", fails=True)
        command = ("a", "--model", model, "--init", "first", "--out", "second")
        result = train(*command)
        assert (result["rows"], result["resumed_passes"]) == (250, 0)
        assert (result["fingerprint"], result["test_auc"]) == (
            unbroken["fingerprint"],
            unbroken["test_auc"],
        )
        shutil.rmtree("first")
        assert train(*command) == result | {"resumed_passes": 3}

    def test_days_write_a_delta_a_pass_and_a_base_a_day(self, train):
        options = ("--model", "fm", "--config", "ageing.toml", "--out")
        expected = train(*BY_DAYS, *options, "run")
        names = [path.name for path in sorted(Path("run/serving").glob("*/*"))]
        assert names == ["base", "delta-0001", "delta-0002", "delta-0003"] * 3
        table = Trainer.load("run").box.table
        keys = table.to_arrow()["key"]
        base = boxps.ServingTable(f"run/serving/{DAYS[-1]}/base")
        np.testing.assert_array_equal(base.pull(keys), table.pull(keys))
        # The deltas bring serving to the moment before the day's shrink.
        served = serve(DAYS[-1])
        np.testing.assert_array_equal(served.pull(keys)[:, 2:], table.pull(keys)[:, 2:])
        np.testing.assert_allclose(served.pull(keys)[:, :2] * 0.9, table.pull(keys)[:, :2], 1e-6)
        assert len(served) > len(base)
        assert served.tensors["scalars"][0] == base.tensors["scalars"][0] != 0

        # One day at a time, as from cron, with old logs deleted.
        for day in DAYS:
            result = train("{date}/*", "--days", f"{day}..{day}", *options, "cron")
        assert result == expected | {"resumed_passes": 6}
        shutil.rmtree(DAYS[0])
        assert train(*BY_DAYS, *options, "cron") == expected | {"resumed_passes": 9}
        Path(DAYS[1], "late").write_text(criteo_text(5))
        assert f"day {DAYS[1]} have changed" in train(*BY_DAYS, *options, "cron", fails=True)
        assert "past it" in train("{date}/*", "--days", "20260129", *options, "cron", fails=True)

    def test_a_day_waits_for_its_marker(self, train):
        command = (*BY_DAYS, "--out", "run", "--done-marker", "{date}.done")
        Path(f"{DAYS[0]}.done").touch()
        assert f"{DAYS[1]}.done did not appear" in train(*command, "--wait", 0, fails=True)
        Path(f"{DAYS[2]}.done").touch()
        threading.Timer(0.3, Path(f"{DAYS[1]}.done").touch).start()
        assert train(*command) == train(*BY_DAYS, "--out", "other") | {"resumed_passes": 3}

    def test_a_rollback_abandons_the_later_exports(self, train):
        options = (*BY_DAYS, "--out", "run", "--keep-checkpoints", 6)
        train(*options)
        ahead = serve(DAYS[2])
        Path(DAYS[2], "y").write_text(criteo_text(60, seed=99))
        assert "passes kept are: 6, 7, 8, 9" in train(*options, "--resume-from", 2, fails=True)
        result = train(*options, "--resume-from", 7)
        assert result == train(*BY_DAYS, "--out", "fresh") | {"resumed_passes": 7}
        assert train(*options) == result | {"resumed_passes": 8}
        abandoned = sorted(Path("run").glob("abandoned-*/*/delta-*"))
        assert [path.name for path in abandoned] == ["delta-0002", "delta-0003"]
        new = Path("run/serving", DAYS[2], "delta-0002")
        for serving, delta in [(ahead, new), *((serve(DAYS[2]), old) for old in abandoned)]:
            with pytest.raises(boxps.CheckpointError, match="abandoned history"):
                serving.apply(delta)

    def test_a_rollback_that_cannot_go_on_changes_nothing(self, train):
        options = ("--out", "run", "--keep-checkpoints", 6, "--resume-from", 4)
        train("a", "b", *options[:4])
        before = contents("run")
        assert "not the 1 named" in train("a", *options, fails=True)
        Path("b").write_text(criteo_text(300, seed=99))
        assert "b has changed in its first 150" in train("a", "b", *options, fails=True)
        assert contents("run") == before

    def test_a_rollback_that_is_cut_short_is_finished_by_the_next_run(self, train, monkeypatch):
        def move_once(*arguments):
            monkeypatch.undo()
            monkeypatch.chdir(folder)
            _exports.move(*arguments)
            raise StopError

        options = (*BY_DAYS, "--out", "run", "--keep-checkpoints", 6)
        folder = Path.cwd()
        train(*options)
        Path(DAYS[2], "y").write_text(criteo_text(60, seed=99))
        monkeypatch.setattr(_exports, "move", move_once)
        with pytest.raises(StopError):
            train(*options, "--resume-from", 7)
        train(*options)
        train(*BY_DAYS, "--out", "fresh")
        assert len(list(Path("run").glob("abandoned-*/*/*"))) == 3
        assert serve(DAYS[2]).version == serve(DAYS[2], "fresh").version

    def test_a_run_from_init_can_be_served_from_its_first_delta(self, train):
        train("a", "--out", "first")
        result = train("{date}/*", "--days", DAYS[0], "--init", "first", "--out", "run")
        serving = boxps.ServingTable("run/serving/init/base")
        assert all(map(serving.apply, sorted(Path("run/serving", DAYS[0]).glob("delta-*"))))
        assert len(serving) == result["keys"]

    def test_a_gap_is_warned_of_and_a_day_s_files_may_go_one_by_one(self, train, run):
        train("{date}/*", "--days", DAYS[0], "--out", "run")
        Path(DAYS[0], "x").unlink()
        assert train("{date}/*", "--days", DAYS[0], "--out", "run")["resumed_passes"] == 3
        options = ("--days", DAYS[2], "--out", "run", "--format", "criteo", "--pass-rows", 100)
        assert f"warning: the days between {DAYS[0]} and" in run("train", "{date}/*", *options)[2]

    def test_a_failed_predict_leaves_its_output_as_it_was(self, train, run):
        train("a", "--out", "run")
        Path("bad").write_text(Path("b").read_text() + "1\tx\n")
        Path("scores").write_text("yesterday's")
        assert run("predict", "run", "bad", "--pass-rows", 100, "--output", "scores")[0] == 1
        assert [path.read_text() for path in Path().glob("*scores*")] == ["yesterday's"]

    def test_a_job_file_holds_the_same_options(self, train, run):
        text = (
            '\ufefffiles = "{date}/*"\r\nformat = "criteo"\nmodel = "lr"\nbatch-size = 10\n'
            f'days = "{BY_DAYS[2]}"\nout = "run"\nmemory_limit = "1M"\nssd_path = "ssd"\n'
            f"[config]\n{AGEING}"
        )
        Path("job.toml").write_text(text)
        options = ("--model", "fm", "--config", "ageing.toml", "--batch-size", 10, "--out", "other")
        assert train("--job", "job.toml", "--model", "fm") == train(*BY_DAYS, *options)
        for wrong, cause in [
            ("modle = 'fm'", "'modle' is not an option"),
            ("seed = 'one'", "seed must be an integer"),
            ("config.decay = 1", "'decay' is not a setting"),
            ("config.delete_threshold = 'a'", "delete_threshold must be a number"),
            ("days = '20260101..20260102'", "--days needs --out"),
            ("out = 'x'\ndays = '20260101..20260102'", "must have {date}"),
            ("seed = = 1", "line 2"),
        ]:
            Path("job.toml").write_text(f"files = ['a']\n{wrong}")
            message = train("--job", "job.toml", fails=True)
            assert message.startswith("boxps: error: job.toml: ")
            assert cause in message

    def test_a_job_takes_multislot_files_and_predict_knows_their_slots(self, run):
        Path("clicks").write_text("1 1 1 7 1 0.5\n1 0 1 8 1 0.25\n" * 200)
        slots = [boxps.Slot("y", dense=1), boxps.Slot("item"), boxps.Slot("x", "float32", dense=1)]
        job = Job(
            ["clicks"], format="multislot", slots=slots, label="y", out="run", test=["clicks"]
        )
        assert run_job(job).test.auc == 1
        predictions = np.array(run("predict", "run", "clicks")[1].split(), float)
        assert predictions[::2].min() > 0.5 > predictions[1::2].max()

    def test_inspect_shows_history_slots_and_rows(self, train, run, box):
        result = train("a", "b", "--model", "fm", "--out", "run")
        shown = json.loads(run("inspect", "run", "--json")[1])
        assert [commit["pass"] for commit in shown["history"]] == [4, 5, 6]
        assert (shown["keys"], shown["fingerprint"]) == (result["keys"], result["fingerprint"])
        slots = {slot["slot"]: slot["keys"] for slot in shown["slots"]}
        assert (slots["c1"], sum(slots.values())) == (20, result["keys"])
        assert ["c1", "20", "20"] in [
            line.split()[:3] for line in run("inspect", "run")[1].split("\n")
        ]
        row = json.loads(run("inspect", "run", "--key", "c1=7", "--json")[1])
        assert row["show"] == (Path("a").read_text() + Path("b").read_text()).count("\t\t7\t")
        assert f"show: {row['show']}" in run("inspect", "run", "--key", row["key"])[1]
        assert "no key 5" in run("inspect", "run", "--key", 5)[2]
        box.save("own")
        assert "only the program that saved it" in run("predict", "own", "test")[2]
        assert run("inspect", "own")[0] == 0

    def test_verify_reads_every_file_that_is_kept(self, train, run):
        train(*BY_DAYS, "--out", "run")
        for folder in ("run", *(f"run/serving/{DAYS[1]}/{n}" for n in ("base", "delta-0001"))):
            assert run("inspect", folder)[0] == run("inspect", folder, "--verify")[0] == 0
        harmed = [
            min(Path("run").glob("*.safetensors")),
            min(Path("run").rglob("serving/*/*/*.rows")),
        ]
        for file in harmed:
            file.write_bytes(file.read_bytes()[:-1] + b"!")
        status, _, error = run("inspect", "run", "--verify")
        assert status == 1
        assert all(str(file) in error for file in harmed)
        assert Trainer.load("run").box.table
