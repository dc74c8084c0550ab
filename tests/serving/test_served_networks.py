"""Every ready-made model and example network, served by a process that cannot import torch."""

import json
import re
import runpy
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

import boxps
from boxps.trainer import Job, run_job
from helpers import free_addresses

pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed"),
]

EXAMPLES = Path(__file__).parents[2] / "examples"
log = runpy.run_path(str(EXAMPLES / "make_logs.py"))["log"]

WITHOUT_TORCH = (
    "import sys; sys.modules['torch'] = None; from boxps._cli import main; sys.exit(main())"
)
ONE_LABEL = {"label": "click", "ignore": ["buy"]}
TABLES = {"dim": {"*": 4, "item": 12, "history": 12}, "share": {"history": "item"}}
MODELS = {
    "lr": ONE_LABEL,
    "fm": ONE_LABEL,
    # It has no term for pairs, so it needs more and larger steps before its predictions vary.
    "dnn": {**ONE_LABEL, "batch_size": 32, "learning_rate": 0.01},
    "deepfm": {"label": "click,buy", **TABLES},
    "dcn": {**ONE_LABEL, **TABLES, "row_dtype": "float16"},
    "din.py:DIN": {**ONE_LABEL, "share": {"history": "item"}},
    "mmoe.py:MMoE": {"label": "click,buy"},
    "two_tower.py:TwoTower": ONE_LABEL,
}
QUICK = ("fm", "deepfm", "din.py:DIN")


def records():
    """With unknown ids, and histories that are empty or longer than any in training."""
    table = log(200, seed=1).drop_columns(["click", "buy"]).to_pydict()
    table["user"][0] = table["item"][1] = "new"
    table["history"][2:4] = "", "^".join(f"sku-{n}" for n in range(70))
    return pa.table(table)


def train(name, **options):
    Path("logs").mkdir()
    pyarrow.csv.write_csv(log(3000, seed=0), "logs/20260101.csv")
    job = Job(
        ["logs/{date}.csv"],
        days="20260101..20260101",
        model=str(EXAMPLES / name) if ":" in name else name,
        dense=["price"],
        split={"history": "^"},
        config={"embedx_threshold": 0},
        out="run",
        **{"batch_size": 256} | MODELS[name] | options,
    )
    return run_job(job).trainer


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Starts all tasks of a cluster, and returns their Flight targets and HTTP addresses."""
    monkeypatch.chdir(tmp_path)

    def start(tasks):
        cluster = ",".join(free_addresses(tasks))
        command = [sys.executable, "-c", WITHOUT_TORCH, "serve", "run", "--cluster", cluster]
        command += ["--http", "0", "--name", "ctr", "--task"]
        processes = []
        for task in range(tasks):
            process = subprocess.Popen([*command, str(task)], stdout=subprocess.PIPE, text=True)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        return [[one.stdout.readline().strip() for one in processes] for _ in range(2)]

    with ExitStack() as stack:
        yield start


def over_http(url, table):
    command = ["curl", "-sS", "--noproxy", "*", f"{url}/v1/models/ctr:predict", "-d", "@-"]
    body = json.dumps({"instances": table.to_pylist()}).encode()
    reply = json.loads(subprocess.check_output(command, input=body))
    assert "predictions" in reply, reply
    found = reply["predictions"]
    return [[one["click"], one["buy"]] for one in found] if isinstance(found[0], dict) else found


def check_served(serve, tasks, expected, tolerance):
    targets, urls = serve(tasks)
    with boxps.Client(targets) as client:
        for url in urls:
            found = client.predict(records())
            assert found.shape == expected.shape
            np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)
            assert np.float32(over_http(url, records())).tolist() == found.tolist()


@pytest.mark.parametrize(
    "name", [pytest.param(it, marks=[] if it in QUICK else pytest.mark.long) for it in MODELS]
)
def test_served_predictions_are_the_trainer_s(serve, name):
    expected = train(name).predict(records())
    assert expected.std() > 0.005
    check_served(serve, 2 if name == "deepfm" else 1, expected, 1e-5)

    pyarrow.csv.write_csv(records(), "new.csv")
    command = [sys.executable, "-c", WITHOUT_TORCH, "predict", "run", "new.csv"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    found = np.loadtxt(done.stdout.splitlines(), delimiter=",")
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)
    assert re.fullmatch(r"unknown keys \(in training\): .*item 0.5% \(0%\).*\n", done.stderr)


def test_with_neither_library_predict_asks_for_the_extra_and_not_for_torch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train("dnn")
    script = WITHOUT_TORCH.replace("= None", "= sys.modules['onnxruntime'] = None")
    command = [sys.executable, "-c", script, "predict", "run", "logs/20260101.csv"]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    assert ended.returncode == 1
    assert "boxps[serve]" in ended.stderr


@pytest.mark.parametrize("dtype", [pytest.param("float16", marks=pytest.mark.long), "int8"])
def test_a_rounded_export_scores_as_the_trainer_does_with_those_rows(serve, dtype):
    trainer = train("deepfm", export_dtype=dtype)
    exact = trainer.predict(records())
    served = boxps.ServingTable("run/serving/20260101/base")
    for name, table in trainer.box.tables.items():
        rows = table.to_arrow()
        vectors = served.pull(rows["key"].to_numpy(), table=name)[:, 3:]
        column = pa.FixedSizeListArray.from_arrays(vectors.reshape(-1), vectors.shape[1])
        table.import_arrow(rows.set_column(rows.column_names.index("embedx"), "embedx", column))
    expected = trainer.predict(records())
    assert 0 < np.abs(expected - exact).max() < 0.01
    check_served(serve, 1, expected, 1e-5)
