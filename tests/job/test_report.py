"""The figures that a run keeps, and the page that `boxps report` makes of them."""

import json
import sys
from collections import defaultdict
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from sklearn.metrics import log_loss, roc_auc_score

from boxps._data.fs.paths import locate
from boxps._report import charts, history
from boxps.trainer import Job, run_job
from boxps.trainer._history import figures as _figures
from boxps.trainer._history import files as _files
from helpers import contents, criteo_text

pytestmark = pytest.mark.cpu_only

DATES = ("20260101", "20260102")
DAILY = ("{date}", "--days", "..".join(DATES), "--format", "criteo", "--pass-rows", 100)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate((*DATES, "test")):
        Path(name).write_text(criteo_text(300, seed))


def lines_of(path):
    return [
        json.loads(line, parse_constant=pytest.fail) for line in Path(path).read_text().splitlines()
    ]


def scores_of(folder):
    passes = [(n["pass"], n["log_loss"], n["keys"]) for n in lines_of(f"{folder}/passes.jsonl")]
    return passes, [(n["day"], n["pass"], n["keys"]) for n in lines_of(f"{folder}/days.jsonl")]


def labels_of(path):
    return np.array([int(line[0]) for line in Path(path).read_text().splitlines()])


def drawn(chart, folder="run"):
    """The points of each series that has a label."""
    axes = Figure().add_subplot()
    chart(history.read(locate(folder)), axes)
    return {line.get_label(): line.get_xydata() for line in axes.lines}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.texts = defaultdict(list)
        self.links = []
        self.tag = None
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tag = tag
        self.texts.setdefault(tag, [])
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.texts[self.tag].append(data)


def test_the_figures_of_a_pass_and_a_test_are_scikit_learn_s(report, run):
    # With one batch to a pass, its scores are those of the model of the day before.
    command = (*DAILY, "--pass-rows", 300, "--batch-size", 300, "--out", "run")
    report(*command, "--days", DATES[0], "--test", DATES[1])
    labels = labels_of(DATES[1])
    scores = np.array(run("predict", "run", DATES[1])[1].split(), float)
    result = report(*command)
    bins = np.floor(4 * np.log(scores / (1 - scores)))
    expected = [
        [n, sum(bins == n), labels[bins == n].sum(), scores[bins == n].sum()]
        for n in np.unique(bins)
    ]
    assert len(expected) > 1
    (_, last), (test,) = lines_of("run/passes.jsonl"), lines_of("run/tests.jsonl")
    for line in (last, test):
        assert (line["records"], line["clicks"]) == (300, labels.sum())
        assert line["auc"] == pytest.approx(roc_auc_score(labels, scores), abs=1e-3)
        assert line["log_loss"] == pytest.approx(log_loss(labels, scores), rel=1e-5)
        assert line["copc"] == pytest.approx(labels.sum() / scores.sum(), rel=1e-5)
        np.testing.assert_allclose(line["calibration"], expected, rtol=1e-4)
    assert (last["date"], last["keys"], test["pass"]) == (DATES[1], result["keys"], 1)
    assert min(last[name] for name in last if name.endswith(("_seconds", "ram_bytes"))) > 0

    assert drawn(charts.auc)["test"].tolist() == [[1, test["auc"]]]
    constant = log_loss(labels, np.full(300, labels.mean()))
    assert drawn(charts.log_loss)["constant model"][1] == pytest.approx([2, constant])
    curve = history.calibration([last, test])
    records = curve.actual * (1 - curve.actual) / curve.error**2
    assert records @ curve.actual == pytest.approx(2 * labels.sum())
    assert records @ curve.predicted == pytest.approx(2 * scores.sum(), rel=1e-4)


def test_keys_by_day_are_those_that_the_shrink_leaves(report):
    Path("ageing.toml").write_text("show_click_decay_rate = 0.5\ndelete_threshold = 0.08\n")
    command = (*DAILY, "--config", "ageing.toml", "--out", "run")
    keys = [report(*command, "--days", date)["keys"] for date in DATES]
    assert drawn(charts.keys)["all keys"][:, 1].tolist() == keys
    new, removed = (points[:, 1] for points in drawn(charts.turnover).values())
    assert (removed.min() > 0, np.cumsum(new - removed).tolist()) == (True, keys)


@pytest.mark.parametrize("crash", [1, 3, 4, 8])
def test_a_crash_that_tears_any_line_leaves_each_line_once(report, run, monkeypatch, crash):
    def append(file, content):
        calls.append(file)
        real(file, content[:-20] if len(calls) == crash else content)
        if len(calls) == crash:
            raise KeyboardInterrupt

    real = _files.append
    calls = []
    monkeypatch.setattr(_files, "append", append)
    assert run("train", *DAILY, "--out", "run")[0] == 130
    if crash > 1:
        assert len(history.read(locate("run")).passes) == {3: 2, 4: 3, 8: 6}[crash]
    for folder in ("run", "unbroken"):
        report(*DAILY, "--out", folder)
    assert scores_of("run") == scores_of("unbroken")
    assert [number for number, *_ in scores_of("run")[0]] == [1, 2, 3, 4, 5, 6]


def test_a_rollback_drops_the_figures_that_it_abandons(report, run):
    command = (*DAILY, "--test", "test", "--keep-checkpoints", 9, "--out")
    report(*command, "run")
    assert run("importance", "run", "test")[0] == 0
    before = contents("run")
    report(*command, "run")
    assert contents("run") == before
    Path(DATES[1]).write_text(criteo_text(150, 9))
    report(*command, "run", "--resume-from", 3)
    report(*command, "unbroken")
    assert scores_of("run") == scores_of("unbroken")
    assert lines_of("run/tests.jsonl") == lines_of("unbroken/tests.jsonl")
    assert not Path("run/importance.json").exists()


def test_a_pass_does_not_read_the_log_and_a_report_can_be_made_meanwhile(run, monkeypatch):
    def on_pass(_):
        counts.append(len(reads))
        if len(counts) == 4:
            assert run("report", "run")[0] == 0
            reads[counts[-1] :] = []

    real = _files.read
    reads = []
    counts = []
    monkeypatch.setattr(_files, "read", lambda file: reads.append(file) or real(file))
    job = Job(["{date}"], days="..".join(DATES), format="criteo", pass_rows=100, out="run")
    run_job(job, on_pass=on_pass)
    assert counts == counts[:1] * 6
    assert Page("run/report.html").texts["td"][:3] == ["2026-01-02 (so far)", "4", "100"]


def test_a_remote_run_keeps_its_figures_in_parts(report, run, monkeypatch, bucket):
    monkeypatch.setattr(_figures, "_PART", 2)
    command = ("test", *DAILY[3:], "--test", "test", "--out")
    out = f"{bucket.signed_url}/run"
    report(*command, "local")
    report(*command, out)
    report(*command, out, "--resume-from", 1)
    assert run("importance", out, "test")[2] == ""
    assert run("report", out) == (0, f"{bucket.url}/run/report.html\n", "")
    parts = [part.splitlines() for part in bucket.contents("run/passes").values()]
    first, second, third = (line["auc"] for line in lines_of("local/passes.jsonl"))
    assert [[json.loads(n)["auc"] for n in part] for part in parts] == [[first, second], [third]]
    (page,) = bucket.contents("run/report").values()
    assert (b"<td>c1</td>" in page, b"secret" in page) == (True, False)


def test_names_stay_text_and_the_page_needs_nothing_else(report, run):
    names = ["<script>a</script>", "$a^$ & 'b'", "_under", "广告位", '"><img src=x>']
    random = np.random.default_rng(0)
    out = "<i>run&amp;"
    values = np.stack([random.integers(0, 3**n, 600) for n in range(1, 6)], 1)
    rows = ["\t".join(map(str, [int(row[0] + row[1] > 5), *row])) for row in values]
    Path("<u>.tsv").write_text("\n".join(["\t".join(["label", *names]), *rows]), "utf-8")
    options = ("--format", "csv", "--no-quotes", "--group", "_under", "--test", "<u>.tsv")
    report("<u>.tsv", *options, "--categories", ",".join(names), "--out", out)
    slots = json.loads(run("importance", out, "<u>.tsv", "--json")[1])["slots"]
    assert run("report", out, "--output", "page.html") == (0, "page.html\n", "")
    page = Page("page.html")
    assert not {"script", "img", "i", "u", "link"} & page.texts.keys()
    assert {link[0] for link in page.links} == {"#"}
    assert (page.texts["h1"], "<u>.tsv" in page.texts["td"]) == ([out], True)
    assert {*names, "per user"} <= set(page.texts["text"])

    usage = json.loads(run("inspect", out, "--json")[1])["slots"]
    (stored,) = lines_of(f"{out}/importance.json")
    assert {s["name"]: s["bytes"] for s in stored["slots"]} == {
        s["slot"]: s["bytes"] for s in usage
    }
    for slot in slots:
        cell = page.texts["td"][page.texts["td"].index(slot["name"]) + 1]
        assert float(cell) == pytest.approx(slot["auc_loss"], abs=1e-4)


def test_importance_is_still_printed_if_it_cannot_be_kept(report, run):
    report("test", "--format", "criteo", "--out", "run")
    Path("run/importance.json").mkdir()
    status, out, error = run("importance", "run", "test")
    assert (status, "c1 " in out, "not kept: run/importance.json" in error) == (0, True, True)


def test_a_run_without_clicks_has_no_auc_and_still_a_page(report, run):
    Path("none").write_text("".join(f"0{n[1:]}\n" for n in Path("test").read_text().splitlines()))
    report("none", "--format", "criteo", "--out", "run")
    assert [line["auc"] for line in lines_of("run/passes.jsonl")] == [None]
    assert run("report", "run") == (0, "run/report.html\n", "")
    texts = Page("run/report.html").texts
    assert (texts["b"][0], "there is no AUC" in " ".join(texts["text"])) == ("n/a", True)


def test_thousands_of_passes_are_pooled_by_their_records(report, run):
    report("test", "--format", "criteo", "--out", "run")
    (line,) = lines_of("run/passes.jsonl")
    random = np.random.default_rng(0)
    aucs = random.uniform(0.6, 0.8, 3000)
    records = random.integers(200, 900, 3000)
    aucs[::7] = np.nan
    lines = [
        _figures.strict_json(line | {"pass": n + 1, "auc": aucs[n], "records": int(records[n])})
        for n in range(3000)
    ]
    Path("run/passes.jsonl").write_text("\n".join([*lines[:9], "{damaged", *lines[9:], ""]))
    status, _, error = run("report", "run")
    assert (status, "run/passes.jsonl, line 10" in error) == (0, True)
    assert Path("run/report.html").stat().st_size < 300_000
    with pytest.warns(match="line 10"):
        points = drawn(charts.auc)["training"]
    pooled = np.ma.masked_invalid(aucs).reshape(-1, 15)
    np.testing.assert_allclose(points[:, 1], np.ma.average(pooled, 1, records.reshape(-1, 15)))


def test_a_mistake_gives_one_message(run, report, box, monkeypatch):
    Path("empty").mkdir()
    box.save("model")
    for folder, cause in [
        ("absent", "absent: No such file"),
        ("test", "test is a file"),
        ("empty", "empty has no figures"),
        ("model", "model has a saved model, but no figures"),
    ]:
        status, out, error = run("report", folder)
        assert (status, out, error.count("\n"), cause in error) == (1, "", 1, True)
    assert list(Path("empty").iterdir()) == []
    report("test", "--format", "criteo", "--out", "run")
    assert "absent/a.html: No such file" in run("report", "run", "--output", "absent/a.html")[2]
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "extra 'report': pip install matplotlib" in run("report", "run")[2]
