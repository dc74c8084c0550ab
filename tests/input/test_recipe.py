"""How a new model reads libsvm's values and Paddle's dense ids, and how a stored one goes on."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from boxps import DataError, Slot
from boxps.serving import Client, Server, ServerDef
from boxps.trainer import Job, Trainer, run_job
from fixtures import make_reading
from helpers import column, keyed
from launch import free_port

pytestmark = pytest.mark.cpu_only

STORED = Path(__file__).parents[1] / "fixtures" / "reading"


def counts_file(write, scale, has_signal):
    random = np.random.default_rng(0)
    items, sizes = random.integers(1, 21, 1500), random.random(1500)
    logits = 8 * sizes - 4 if has_signal else np.where(items % 2, 2, -2)
    labels = random.random(1500) < 1 / (1 + np.exp(-logits))
    rows = zip(labels.astype(int), items, sizes * scale, strict=True)
    return write("".join(f"{y} {item}:1 99:{size:.6g}\n" for y, item, size in rows), ".svm")


@pytest.mark.parametrize("has_signal", [False, True])
@pytest.mark.parametrize(
    "model",
    ["lr", "fm", *(pytest.param(it, marks=pytest.mark.long) for it in ("dnn", "deepfm", "dcn"))],
)
def test_the_unit_of_a_value_does_not_matter(write, model, has_signal):
    def auc(scale):
        path = counts_file(write, scale, has_signal)
        return run_job(Job([path], test=[path], model=model)).test.auc

    scaled = auc(1)
    assert scaled > 0.8
    assert min(map(auc, [30_000, -1e30, 1e-9])) > scaled - 0.02


def test_only_a_ready_made_model_gets_scaled_weights(read, write):
    path = write("1 1:0.5 7:100 9:-3\n" + "0 7:100\n" * 5 + "0 7:4294967295\n", ".svm")
    assert read(path)["features_weight"][0] == [0.5, 100, -3]
    data = Trainer().dataset()
    data.set_filelist([path])
    data.load_into_memory()
    weights = np.concatenate(column(data, "features_weight"))
    expected = [0.5, 100 / 128, -1 - np.log(3), *[100 / 128] * 5, 1 + np.log(2**32 / 128)]
    np.testing.assert_allclose(weights, expected, 1e-6)


def test_every_way_of_scoring_scales_alike(run, report, write, tmp_path):
    report(counts_file(write, 30_000, True), "--out", tmp_path / "run")
    scores = run("predict", tmp_path / "run", write("3:1 99:29000\n4:7 99:50\n", ".svm"))[1]
    expected = np.array(scores.split(), np.float32)
    assert expected[0] > 0.5 > expected[1]
    table = {"features": [[3, 99], [4, 99]], "features_weight": [[1.0, 29000], [7.0, 50]]}
    cluster = {"ps": [f"127.0.0.1:{free_port()}"]}
    with Server(ServerDef(cluster, "ps"), tmp_path / "run"), Client(cluster["ps"]) as client:
        np.testing.assert_allclose(client.predict(table), expected, 1e-6)

    np.testing.assert_array_equal(Trainer.load(tmp_path / "run").predict(pa.table(table)), expected)


@pytest.mark.long
def test_an_export_describes_the_scaling(run, report, write, tmp_path):
    report(counts_file(write, 30_000, True), "--model", "dnn", "--out", tmp_path / "run")
    assert run("export", tmp_path / "run", "--output", tmp_path / "model.onnx")[0] == 0
    slots = json.loads((tmp_path / "model.json").read_text())["slots"]
    assert slots["features"]["weight_exponents"] == {"99": 14}


def test_a_dense_field_of_libffm_reads_its_values(read, write):
    path = write("1 0:1:1 1:7:30 2:3:1 2:4:2 3:5:6\n0 1:8:-4 3:6:7 3:5:8\n", ".ffm")
    slots = read(path, dense=["1", "2", "3"])
    assert (slots["1"], slots["2"]) == ([[30], [-4]], [[1, 2], [0, 0]])
    assert (slots["3:5"], slots["3:6"], slots["3"]) == ([[6], [8]], [[0], [7]], [[], []])
    slots = read(path, dense=["2:4"], ignore=["3:5"])
    assert (slots["2:4"], slots["2"]) == ([[2], [0]], keyed("2", "3", []))
    assert slots["3"] == keyed("3", [], "6")


def test_an_index_of_libsvm_can_be_dense_or_ignored(read, write):
    path = write("1 1:1 20:5 99:30\n0 2:0.5 21:6\n", ".svm")
    slots = read(path, dense=["99"], ignore=["2?"])
    assert (slots["99"], slots["features"]) == ([[30], [0]], keyed("features", "1", "2"))
    slots = read([path, write("1 3:1 2:4\n", ".svm")], dense=["features"])
    assert (slots["2"], slots["features"]) == ([[0], [0.5], [4]], keyed("features", [], [], "3"))
    with pytest.raises(DataError, match=r"no --dense column '98'.*no such index"):
        read(path, dense=["98"])


def test_dense_indices_last_through_a_resume_and_an_init(report, write, tmp_path):
    path = counts_file(write, 30_000, True)
    options = (path, "--test", path, "--dense", "features", "--out")
    first = report(*options, tmp_path / "run")
    assert report(*options, tmp_path / "run")["test_auc"] == first["test_auc"] > 0.85
    result = run_job(Job([write("1 99:5\n0 99:1\n", ".svm")], init=tmp_path / "run"))
    assert result.changes == []


@pytest.mark.filterwarnings("ignore::boxps.DataWarning")
def test_paddle_s_dense_ids_are_embedded(read, write, tmp_path):
    slots = make_reading.DENSE_SLOTS
    path = write(make_reading.KINDS["paddle.txt"][0])
    assert read(path, use_var=slots)["item"][:2] == [[7], [8]]
    job = Job([path], slots=slots, out=tmp_path / "run")
    assert [len(run_job(job).trainer.box.table) for _ in range(2)] == [2, 2]
    # Beside other ids, a dense integer may as well be a second label.
    mixed = [*slots, Slot("history")]
    path = write("1 1 1 7 1 0.5 2 3 4\n")
    assert len(run_job(Job([path], slots=mixed)).trainer.box.table) == 2
    assert len(run_job(Job([path], slots=mixed, keys=["item"])).trainer.box.table) == 3


@pytest.mark.filterwarnings("ignore::boxps.DataWarning")
@pytest.mark.parametrize("name", make_reading.KINDS)
def test_a_stored_model_reads_its_files_as_it_did(tmp_path, name):
    before, after = json.loads((STORED / "scores.json").read_text())[name]
    trainer = Trainer.load(STORED / Path(name).stem)
    data = make_reading.dataset(trainer, tmp_path, name)
    np.testing.assert_allclose(trainer.predict(data)[:2], before, 1e-6)
    trainer.fit(data)
    np.testing.assert_allclose(trainer.predict(data)[:2], after, 1e-6)


def test_a_run_from_a_model_that_read_indices_learns_their_values_afresh(write):
    path = write(make_reading.KINDS["dense.libffm"][0], ".ffm")
    changes = run_job(Job([path], init=STORED / "dense")).changes
    assert changes == ["dropped the dense column '1'", "added the dense column '1'"]
