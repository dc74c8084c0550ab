"""A job with several widths, shared rows, half precision and int8 exports."""

import json
import signal
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import boxps
import warm_python
from boxps.serving import Client, Server
from boxps.trainer import Job, Trainer, run_job
from helpers import DEVICE, USE_DEVICE, contents, key_of
from shop import MIXED, MIXED_FLAGS, ROLES, predictions, rows_by_key, shop_log, write_log

DAYS = ("20260101", "20260102")
BY_DAYS = ("{date}.csv", "--days", "..".join(DAYS), "--pass-rows", 200, "--threads", 1)
RECIPE = """
eager_vectors = true
admit_probability = 0.5
show_click_decay_rate = 0.9
delete_threshold = 0.3
embedx_optimizer = { name = "RowWiseAdaGrad", learning_rate = 0.05 }
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(DAYS):
        write_log(f"{name}.csv", 500, seed, users=400)
    write_log("a.csv", 1500, 2)
    write_log("test.csv", 500, 3)
    Path("recipe.toml").write_text(RECIPE)


def export_ids(folder):
    manifests = Path(folder, "serving").glob("*/*/manifest-*.json")
    return {path.parts[-3:-1]: json.loads(path.read_text())["commit"]["id"] for path in manifests}


@pytest.mark.device
def test_a_killed_job_of_two_tables_resumes_to_the_same_bits_also_on_ssd(report):
    precision = ("--row-dtype", "float16", "--export-dtype", "int8", "--config", "recipe.toml")
    command = (*BY_DAYS, *MIXED_FLAGS, *precision, "--model", "deepfm", "--test", "test.csv")
    expected = report(*command, "--out", "whole") | {"seconds": 0}
    script = """
import os, sys, boxps._cli
boxps._cli.train._Terminal.pass_done = lambda _, n, *__: n == 4 and os.kill(os.getpid(), 9)
boxps._cli.main()
"""
    arguments = ["train", *map(str, command), "--out", "run"]
    killed = subprocess.run(
        [warm_python.executable(), "-c", USE_DEVICE + script, *arguments], check=False
    )
    assert killed.returncode == -signal.SIGKILL
    resumed = report(*command, "--out", "run", "--memory-limit", "2M", "--ssd-path", "ssd")
    assert resumed | {"seconds": 0} == expected | {"resumed_passes": 4}
    assert export_ids("run") == export_ids("whole")
    rolled_back = report(*command, "--out", "run", "--resume-from", 5)
    assert rolled_back["fingerprint"] == expected["fingerprint"]
    assert export_ids("run") == export_ids("whole")

    tables = Trainer.load("run").box.tables
    passes, days = (
        list(map(json.loads, Path(f"run/{log}.jsonl").read_text().splitlines()))
        for log in ("passes", "days")
    )
    removed = sum(day["removed_keys"] for day in days)
    assert removed > 0
    assert sum(map(len, tables.values())) == days[-1]["keys"] == expected["keys"]
    assert sum(line["new_keys"] for line in passes) - removed == expected["keys"]
    served = boxps.ServingTable(f"run/serving/{DAYS[-1]}/base")
    for name, table in tables.items():
        keys = table.to_arrow()["key"]
        rows = table.pull(keys)
        error = abs(served.pull(keys, table=name) - rows)[:, 3:].max(1)
        assert error.max() > 0
        assert (error <= abs(rows[:, 3:]).max(1) / 250).all()


@pytest.mark.parametrize("model", ["dnn", "deepfm", "dcn"])
def test_a_history_reads_the_item_s_rows_and_counts_no_shows(model):
    job = Job(
        ["a.csv"],
        test=["test.csv"],
        model=model,
        device=DEVICE,
        keep_last={"history": 1},
        **ROLES,
        **MIXED,
    )
    result = run_job(job)
    assert result.test.auc > 0.78
    tables = result.trainer.box.tables
    assert list(tables) == ["default", "dim12"]
    log = shop_log(1500, 2).to_pydict()
    newest = {history.rpartition("^")[2] for history in log["history"]}
    shows = Counter(key_of(name, str(value)) for name in ("user", "item") for value in log[name])
    shows = {key_of("item", value): 0 for value in newest} | shows
    assert {key: row["show"] for key, row in rows_by_key(tables["dim12"]).items()} == shows
    assert len(tables["default"]) == 6


def test_the_commands_that_read_a_run_see_all_its_tables(report, run):
    result = report(*BY_DAYS, *MIXED_FLAGS, "--model", "dcn", "--test", "test.csv", "--out", "run")
    scores = np.loadtxt(run("predict", "run", "test.csv")[1].split())
    assert roc_auc_score(shop_log(500, 3)["label"], scores) == pytest.approx(
        result["test_auc"], abs=1e-4
    )
    shown = json.loads(run("inspect", "run", "--json")[1])
    assert (shown["keys"], shown["fingerprint"]) == (result["keys"], result["fingerprint"])
    tables = {slot["slot"]: (slot["table"], slot["dim"]) for slot in shown["slots"]}
    assert tables == dict.fromkeys(["user", "item", "history"], ("dim12", 12)) | {
        "hour": ("default", 4)
    }
    base = f"run/serving/{DAYS[-1]}/base"
    assert json.loads(run("inspect", base, "--json")[1])["keys"] == result["keys"]
    row = json.loads(run("inspect", base, "--key", "history=7", "--json")[1])
    assert (row["table"], row["key"], len(row["embedx"])) == ("dim12", key_of("item", "7"), 12)
    assert run("importance", "run", "test.csv")[0] == 0
    kept = json.loads(Path("run/importance.json").read_text())["slots"]
    assert sum(slot["keys"] for slot in kept) == result["keys"]
    assert run("report", "run")[0] == 0
    assert f"{result['keys']:,}" in Path("run/report.html").read_text("utf-8")


@pytest.mark.parametrize("row_dtype", ["float32", "float16"])
@pytest.mark.parametrize("export_dtype", ["float32", "float16", "int8"])
def test_inspect_gives_the_bytes_that_the_files_have(run, row_dtype, export_dtype):
    box = boxps.BoxWrapper(6, config=boxps.Config(dtype=row_dtype, embedx_threshold=0.15))
    box.table.push([1, 1, 2, 3], np.ones((4, 7)), slots=[0, 0, 0, 1])
    box.save_base("model", "base", DAYS[0], dtype=export_dtype)
    for folder in ("model", "base"):
        slots = json.loads(run("inspect", folder, "--json")[1])["slots"]
        assert [slot["vectors"] for slot in slots] == [1, 0]
        in_files = sum(file.stat().st_size for file in Path(folder).glob("*.rows"))
        assert sum(slot["bytes"] for slot in slots) == in_files


def test_a_job_file_says_what_the_command_line_does(report):
    common = 'files = "a.csv"\nmodel = "dnn"\ndense = "price,age"\nsplit = { history = "^" }\n'
    flags = ("--keep-last", "history=2", "--row-dtype", "float16", "--config", "recipe.toml")
    expected = report("a.csv", "--model", "dnn", *MIXED_FLAGS, *flags)["fingerprint"]
    for options in (
        'dim = [4, "user,item=12"]\nshare = "history=item"\nkeep-last = "history=2"',
        'dim = { "*" = 4, "user,ite?" = 12 }\nshare.history = "item"\nkeep_last.history = 2',
    ):
        Path("job.toml").write_text(f'{common}{options}\nrow_dtype = "float16"\n[config]{RECIPE}')
        assert report("--job", "job.toml", "--device", DEVICE)["fingerprint"] == expected


def test_a_trainer_is_loaded_with_its_tables_and_their_rates():
    trainer = Trainer("deepfm", **MIXED, config={"eager_vectors": True})
    data = boxps.BoxPSDataset(trainer.box)
    data.update_settings(filelist=["a.csv"], **ROLES)
    trainer.fit(data)
    trainer.box.set_learning_rate(0.5, table="dim12")
    trainer.save("model")
    loaded = Trainer.load("model")
    again = loaded.dataset()
    again.set_filelist(["a.csv"])
    assert loaded.fit(again).log_loss == trainer.fit(data).log_loss
    # Unknown users all read zeros, and not their initial vectors.
    header = "user,item,history,hour,price,age\n"
    Path("new.csv").write_text(header + "x,1,2,3,0,1000\ny,1,2,3,0,1000\n7,1,2,3,0,1000\n")
    first, second, known = predictions(loaded, "new.csv")
    assert first == pytest.approx(second, abs=1e-7) != known


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("model", "dtype", "tolerance"),
    [("lr", "int8", 1e-6), ("fm", "int8", 2e-3), ("fm", "float16", 1e-6)],
)
def test_a_server_scores_a_shared_history_from_an_export(model, dtype, tolerance):
    precision = {"row_dtype": "float16", "export_dtype": dtype, "dim": 5 if model == "fm" else None}
    shared = {"share": {"history": "item"}, "keep_last": {"history": 2}, **ROLES}
    job = Job(["{date}.csv"], days=DAYS[0], out="run", model=model, **precision, **shared)
    expected = predictions(run_job(job).trainer, "test.csv")
    with Server.create_local_server("run") as server, Client(server.target) as client:
        served = client.predict(shop_log(500, 3).drop_columns("label"))
    np.testing.assert_allclose(served, expected, atol=tolerance, rtol=0)


@pytest.mark.cpu_only
def test_a_resume_says_what_differs(report, run):
    command = (*BY_DAYS, "--model", "fm", "--dense", "price,age", "--split", "history=^")
    for number, (flags, name) in enumerate(
        [
            (("--dim", 4), "dim"),
            (("--share", "history=item"), "share"),
            (("--keep-last", "history=2"), "keep_last"),
            (("--row-dtype", "float16"), "dtype"),
            (("--export-dtype", "int8"), "export_dtype"),
        ]
    ):
        for out, first, second in (("with", flags, ()), ("plain", (), flags)):
            folder = f"with{number}" if first else out
            report(*command, *first, "--out", folder)
            before = contents(folder)
            assert f"trained with {name} = " in run("train", *command, *second, "--out", folder)[2]
            assert contents(folder) == before
    assert report(*command, "--dim", 8, "--export-dtype", "float32", "--out", "plain")[
        "resumed_passes"
    ]
    report(*command, "--float16", "--out", "half")
    assert report(*command, "--export-dtype", "float16", "--out", "half")["resumed_passes"]


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--dim usr=4", "no column 'usr' of categories; is it 'user'?"),
        ("--dim price=4", "'price' is dense or the label"),
        ("--dim 0", "dim must be at least 1"),
        ("--dim user=wide", "--dim must be such as"),
        ("--dim 4 --dim 6", "the other columns both 4 and 6"),
        ("--dim u*=4 --dim *r=6", "'user' both"),
        ("--dim user=4 --model fm", "fm multiplies the slots' vectors"),
        ("--dim history=4 --share history=item", "different widths"),
        ("--share history", "--share must be such as"),
        ("--share history=itm", "is it 'item'?"),
        ("--share history=h*", "must name one column"),
        ("--share item=item", "rows of its own"),
        ("--share history=item --share item=user", "rows of its own"),
        ("--share history=item --keys item", "both or neither in --keys"),
        ("--keep-last history=0", "keep_last must be at least 1"),
        ("--keep-last 3", "--keep-last must be such as"),
        ("--export-dtype int8", "--export-dtype needs --days"),
        ("--export-dtype int8 --float16", "contradicts"),
    ],
)
def test_a_mistake_is_named(run, flags, cause):
    status, out, error = run("train", "a.csv", "--model", "dnn", "--dense", "price", *flags.split())
    assert (bool(status), out, cause in error) == (True, "", True), error


def test_a_width_for_logistic_regression_is_warned_of():
    with pytest.warns(UserWarning, match="lr has no vectors"):
        assert list(Trainer("lr", dim={"user": 32}).box.tables) == ["default"]
