"""What the report and TensorBoard show of warnings, rollbacks, tables and weights."""

import json
from html import escape
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from matplotlib.figure import Figure

from boxps._data.fs.paths import locate
from boxps._report import charts, history
from shop import MIXED_FLAGS, write_log

pytestmark = pytest.mark.cpu_only

COLUMN = "<b>item"
DAILY = ("{date}.csv", "--out", "run", "--keep-days", 9, "--tensorboard", "tb", "--days")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_day(day, is_empty=False):
    random = np.random.default_rng(day)
    item = random.integers(0, 20, 5000)
    label = (random.random(len(item)) < 0.1 + item / 100).astype(int)
    table = pa.table({"label": label, COLUMN: pa.nulls(len(item)) if is_empty else item})
    pyarrow.csv.write_csv(table, f"2026010{day}.csv")


def page(run):
    assert run("report", "run")[0] == 0
    return Path("run/report.html").read_text("utf-8")


def drawn(chart):
    axes = Figure().add_subplot()
    chart(axes)
    return {line.get_label(): np.asarray(line.get_xydata()) for line in axes.lines}


def test_a_stop_a_warning_and_a_rollback_are_each_shown(run):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    for day in range(1, 6):
        write_day(day, is_empty=day == 5)
    assert run("train", *DAILY, "20260101..20260105", "--gate")[0] not in (0, 1)
    stopped = page(run)
    assert "The gate has stopped the job at pass 5 (2026-01-05)" in stopped
    assert (escape(COLUMN) in stopped, COLUMN in stopped) == (True, False)

    assert run("train", *DAILY, "20260101..20260105")[0] == 0
    warnings = json.loads(Path("run/passes.jsonl").read_text().splitlines()[-1])["warnings"]
    warned = page(run)
    assert ("has stopped" in warned, escape(warnings[0]["message"]) in warned) == (False, True)
    marks = drawn(lambda axes: charts.auc(history.read(locate("run")), axes))
    assert marks["warning"][:, 0].tolist() == [5]
    board = events.EventAccumulator("tb")
    board.Reload()
    counts = [point.value for point in board.Scalars("data/warnings")]
    assert counts == [0, 0, 0, 0, len(warnings)]

    write_day(5)
    assert run("train", *DAILY, "20260101..20260105", "--resume-from", 20260103)[0] == 0
    assert "The run went back from pass 5" in page(run)
    marks = drawn(lambda axes: charts.auc(history.read(locate("run")), axes))
    assert ("warning" in marks, marks["rollback"][0, 0]) == (False, 3.5)


def test_each_table_has_its_keys_and_the_figures_are_the_weighted_ones(run, report):
    write_log("log.csv", 600, 0)
    flags = ("--model", "dnn", *MIXED_FLAGS, "--negative-rate", 0.25, "--pass-rows", 300)
    result = report("log.csv", "--test", "log.csv", *flags, "--out", "run")
    past = history.read(locate("run"))
    keys = drawn(lambda axes: charts.keys_by_table(past.by_table(), axes))
    assert {name: points[-1, 1] for name, points in keys.items()} == {"default": 6, "dim12": 75}
    assert history.copc(past.tests) == pytest.approx(result["test_weighted_copc"], rel=1e-5)
    clicks = pyarrow.csv.read_csv("log.csv")["label"].to_numpy().sum()
    real_rate = clicks / (clicks + (600 - clicks) / 0.25)
    assert history.click_rate(past.tests) == pytest.approx(real_rate, rel=1e-5)
    assert "<h2>Tables</h2>" in page(run)
