"""Models that earlier versions saved. If a test here fails, mend the code, and not the files."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import boxps
from boxps.trainer import run_job
from fixtures.make import CONFIG, KEYS, job, predictions

pytestmark = pytest.mark.cpu_only

VERSIONS = sorted((Path(__file__).parents[1] / "fixtures").glob("v*"))


@pytest.fixture(params=VERSIONS, ids=lambda folder: folder.name)
def expected(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))
    return json.loads(Path("expected.json").read_text())


def served(dtype):
    serving = boxps.ServingTable(f"base-{dtype}")
    assert serving.apply(f"delta-{dtype}")
    return serving


def test_a_checkpoint_loads_whole_and_its_chain_of_exports_goes_on(expected):
    box = boxps.BoxWrapper(2, 1, config=CONFIG)
    tensors, metadata = box.load("checkpoint")
    assert (tensors["w"].tolist(), metadata) == ([[1.5, -2]], {"file": 17})
    assert box.table.to_arrow().select(expected["rows"][0]).to_pylist() == expected["rows"]
    assert box.table.fingerprint() == expected["fingerprint"]
    assert "1 rows, 1 removals" in box.save_delta("next")
    assert served("float16").apply("next")
    box.save("checkpoint")
    box.load("checkpoint")
    assert box.table.fingerprint() == expected["fingerprint"]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_base_opens_and_takes_its_delta(expected, dtype):
    serving, rows = served(dtype), np.array(expected[dtype], np.float32)
    rows[:, 3:] = rows[:, 3:].astype(dtype)
    np.testing.assert_array_equal(serving.pull(KEYS), rows)
    assert serving.tensors["w"].tolist() == [[1.5, -2]]


@pytest.mark.parametrize("model", ["fm", "dnn"])
def test_a_run_predicts_as_it_did_and_resumes(expected, model):
    np.testing.assert_allclose(predictions(model), expected[model], atol=1e-6)
    result = run_job(replace(job(model), skip_bad_lines=True))
    assert (result.resumed_passes, result.passes, result.train.records) == (1, 2, 40)


def test_a_run_s_figures_are_still_drawn(expected, run):
    assert run("report", "figures") == (0, "figures/report.html\n", "")
    page = Path("figures/report.html").read_text("utf-8")
    rows = [re.findall("<td>(.*?)</td>", row) for row in page.split("<tr>")]
    test = json.loads(Path("figures/tests.jsonl").read_text())
    assert ["2026-01-02", "4", "40", "35%"] in [row[:4] for row in rows]
    assert ["20260102", "4", "40", "35%", f"{test['auc']:.4f}"] in [row[:5] for row in rows]
    assert ["item", "6", "100.0%"] in [[row[0], row[3], row[5]] for row in rows if len(row) == 6]
    assert "n/a" not in page
