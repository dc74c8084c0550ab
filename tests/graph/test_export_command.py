"""`boxps export`. Its files are read here as another runtime would, with nothing else to go by."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.csv
import pytest

import boxps
import shop
from boxps.trainer import Job, Trainer, run_job
from fixtures.make_networks import RECORDS
from helpers import run_python

onnxruntime = pytest.importorskip("onnxruntime")

pytestmark = pytest.mark.cpu_only

FIXTURES = Path(__file__).parents[1] / "fixtures"
TINY = f"{FIXTURES}/make_networks.py:Tiny"


def score(path, table, records):
    """For pooled and dense inputs."""
    about = json.loads(path.with_suffix(".json").read_text())
    assert about["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()

    def pooled(slot, cell):
        values = str(cell).split(slot["separator"]) if slot["separator"] else [cell]
        keys = boxps.hash_keys(slot["key_space"], values) if slot["key_space"] else values
        rows = table.pull(keys, table=slot["table"])
        assert rows.shape[1] == about["tables"][slot["table"]]["pulled_columns"]
        return rows[:, 2:].sum(0)

    feeds = {}
    for one in about["inputs"]:
        slots = [about["slots"][name] for name in one["slots"]]
        value = pooled if one["kind"] == "pooled" else lambda _, cell: cell
        values = [[value(slot, row[slot["column"]]) for slot in slots] for row in records]
        feeds[one["name"]] = np.array(values, one["dtype"])
        assert ["records", *feeds[one["name"]].shape[1:]] == one["shape"]
    session = onnxruntime.InferenceSession(path.read_bytes())
    return session.run([about["output"]["name"]], feeds)[0]


@pytest.fixture(scope="module")
def shop_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    shop.write_log(folder / "20260101.csv", 500, 0)
    options = {"days": "20260101", "model": "deepfm", "out": folder / "run", "threads": 1}
    job = Job([f"{folder}/{{date}}.csv"], **options, **shop.ROLES, **shop.MIXED)
    return folder, shop.predictions(run_job(job).trainer, folder / "20260101.csv")


def test_the_two_files_and_the_served_rows_give_the_trainer_s_scores(shop_run, tmp_path):
    folder, expected = shop_run
    base, output = folder / "run/serving/20260101/base", tmp_path / "model.onnx"
    arguments = ["export", str(base), "--output", str(output)]
    printed = run_python(
        f"import sys; sys.modules['torch'] = None\n"
        f"from boxps._cli import main; sys.exit(main({arguments}))"
    )
    table = boxps.ServingTable(base)
    assert table.version in printed
    assert json.loads(output.with_suffix(".json").read_text())["version"] == table.version
    records = pyarrow.csv.read_csv(folder / "20260101.csv").to_pylist()[:50]
    assert score(output, table, records)[:, 0] == pytest.approx(expected[:50], abs=1e-5)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.json", "model.onnx"]


@pytest.mark.parametrize("part", ["", "serving/20260101/base", "serving/20260101/delta-0001"])
@pytest.mark.parametrize(("kind", "named"), [("labels", ()), ("own_network", ("--model", TINY))])
def test_a_network_that_was_saved_without_a_graph(run, tmp_path, kind, named, part):
    folder, output = FIXTURES / "networks" / kind, tmp_path / "model.onnx"
    assert run("export", folder / part, "--output", output, *named)[::2] == (0, "")
    table = boxps.ServingTable(folder / "serving/20260101/base")
    expected = np.array(json.loads((folder / "expected.json").read_text())["scores"])
    found = score(output, table, RECORDS.to_pylist())
    assert found == pytest.approx(expected.reshape(found.shape), abs=1e-5)


def test_the_first_format_s_network_of_raw_keys(run, tmp_path):
    folder, output = FIXTURES / "v1" / "dnn", tmp_path / "model.onnx"
    assert run("export", folder, "--output", output)[0] == 0
    trainer = Trainer.load(folder)
    (tmp_path / "records.txt").write_text("1 0 1 2 1 3\n1 0 1 4 1 1\n")
    names = [slot.name for slot in trainer.dataset().get_feature_slots()]
    records = [dict(zip(names, keys, strict=True)) for keys in ((2, 3), (4, 1))]

    class Rows:
        def pull(self, keys, table):
            return trainer.box.tables[table].pull(keys)

    expected = shop.predictions(trainer, tmp_path / "records.txt")
    assert score(output, Rows(), records)[:, 0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("folder", "more", "cause"),
    [
        ("v1/fm", (), "fm is not a network"),
        ("v1/checkpoint", (), "attach_graph"),
        ("networks/own_network", (), "pass --model FILE.py:Tiny"),
        ("networks/labels", ("--model", TINY), "the model is deepfm"),
        ("networks/labels", ("--output", "model.bin"), "ends in .onnx"),
        ("networks/labels", ("--output", "run/manifest-00000002.onnx"), "a saved model's file"),
        ("networks/labels", ("--output", "absent/model.onnx"), "No such file"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(
    run, tmp_path, monkeypatch, folder, more, cause
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FIXTURES / folder, "run")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    status, _, error = run("export", "run", "--output", "model.onnx", *more)
    assert status == 1
    assert cause in error
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_inspect_says_whether_there_is_a_graph(run, shop_run):
    assert "it has the graph of its network" in run("inspect", shop_run[0] / "run")[1]
    assert json.loads(run("inspect", shop_run[0] / "run", "--json")[1])["graph"] is True
    assert "dnn was saved without a graph" in run("inspect", FIXTURES / "v1/dnn")[1]
    assert "graph" not in run("inspect", FIXTURES / "v1/fm")[1]
