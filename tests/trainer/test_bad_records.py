"""A record that breaks a step is named by file and line, and is skipped and counted on request."""

import gzip
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import boxps
from boxps._data import formats, recipe
from boxps.trainer import FactorizationMachine, Job, Trainer, run_job, train_from_dataset
from boxps.trainer._fit import instance_of
from boxps.trainer._loop.calibration import BiasRefit
from launch import torchrun

cpu_only = pytest.mark.cpu_only
SIZES = {"pass_rows": 400, "batch_size": 100}
TRAIN = ("--pass-rows", 400, "--batch-size", 100)


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    """As in a run of the first release, libffm's weights are raw, and so can break a step.

    Nor is the bias refitted, which would make a model depend on where its passes end.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(recipe, "formats", SimpleNamespace(WITH_WEIGHTS=(), PAIRS=formats.PAIRS))
    monkeypatch.setattr(BiasRefit, "finish", lambda _: None)


def ffm(name, count, poison=None):
    """`poison` has the weights of some lines, by their number. `None` leaves such a line out.

    Their labels are wrong too, since a sure prediction that is right has no gradient.
    """
    weights = dict.fromkeys(range(1, count + 1), 1) | (poison or {})
    lines = (
        f"{(n + (w != 1)) % 2} 0:{n % 20}:{w} 1:{n % 7}:{w}\n" for n, w in weights.items() if w
    )
    Path(name).write_text("".join(lines))
    return name


def fitted(model, *files, config=None, sizes=SIZES, **settings):
    trainer = Trainer(model, config=config)
    data = trainer.dataset()
    data.update_settings(filelist=files, **settings)
    return trainer, trainer.fit(data, **sizes)


def state_of(trainer):
    tensors = {
        name: np.asarray(value).tolist() for name, value in instance_of(trainer).tensors().items()
    }
    return trainer.box.table.fingerprint(), tensors


def place_of_each(data):
    """By the `id` of each record, the place that a push names if only its gradient is bad."""
    places = {}
    for batch in data:
        for record, number in enumerate(batch["id"][:, 0].tolist()):
            if number % 97 < 3:
                grad = np.zeros_like(data.box.pull(batch))
                grad[record] = np.inf
                with pytest.raises(boxps.DataError) as caught:
                    data.box.push(batch, grad)
                places[int(number)] = str(caught.value).partition(", slot")[0]
    return places


@cpu_only
@pytest.mark.parametrize("threads", [1, 3])
def test_every_kind_of_line_is_counted_across_files_passes_and_shuffles(threads):
    lines = ["id,a,note"]
    expected = {}
    for number in range(2000):
        lines += [""] * (number % 500 == 98) + ["bad"] * (number % 700 == 1)
        expected[number] = f"a.csv.gz, line {len(lines) + 1}"
        lines += [f'{number},k{number % 9},"two', 'lines"'] if number == 1260 else [f"{number},k,x"]
    Path("a.csv.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    ids = range(2000, 3000)
    table = pa.table({"id": ids, "a": ["k"] * 1000, "note": [""] * 1000})
    pq.write_table(table, "b.parquet", row_group_size=300)
    expected |= {number: f"b.parquet, row {number - 1999}" for number in ids}
    # Only the quoted line keeps these rows apart.
    Path("c.csv").write_text(
        'id,a,note\n3007,k,"\n"\n' + "".join(f"{n},k,x\n" for n in range(3008, 3400))
    )
    expected |= {3007: "c.csv, line 2"} | {n: f"c.csv, line {n - 3004}" for n in range(3008, 3400)}

    data = boxps.BoxPSDataset(boxps.BoxWrapper(2, threads=threads))
    found = {}
    data.update_settings(filelist=["a.csv.gz", "b.parquet", "c.csv"], skip_bad_lines=True)
    data.update_settings(dense=["id"], ignore=["note"], batch_size=64)
    for _ in data.passes(777):
        data.local_shuffle()
        found |= place_of_each(data)
    assert found == {number: place for number, place in expected.items() if number % 97 < 3}


@cpu_only
def test_lines_are_counted_through_the_many_chunks_of_a_large_text_file(dataset):
    lines = [f"1 {n} 1 {10**18 + n}\n" if n % 10_000 else "\n" for n in range(1, 40_000)]
    slots = (boxps.Slot("id", dense=1), "a")
    data = dataset(boxps.BoxWrapper(2, threads=3), "".join(lines), slots, batch_size=500)
    data.begin_pass()
    found = place_of_each(data)
    assert len(found) > 1000
    assert all(place.endswith(f", line {number}") for number, place in found.items())


@pytest.mark.parametrize(
    ("model", "weight", "line"),
    [("lr", 4e9, 650), ("fm", 1e30, 650), ("fm", 3e38, 1), ("deepfm", 1e30, 650)],
)
def test_a_record_is_named_and_skipping_it_is_as_if_it_were_not_there(model, weight, line):
    files = ffm("a.ffm", 300), ffm("b.ffm", 700, {line: weight})
    with pytest.raises(
        boxps.DataError, match=f"^b.ffm, line {line}[,:].*--skip-bad-lines"
    ) as error:
        fitted(model, *files)
    assert (error.value.file, error.value.line) == ("b.ffm", line)

    # With one batch to a file, leaving the line out moves no other record to another step.
    sizes = {"pass_rows": 700, "batch_size": 700}
    trainer, result = fitted(model, "b.ffm", sizes=sizes, skip_bad_lines=True)
    clean, expected = fitted(model, ffm("c.ffm", 700, {line: None}), sizes=sizes)
    assert (result.records, result.skipped_lines, result.skipped_batches) == (699, 1, 0)
    assert result.skipped_examples[0].startswith(f"b.ffm, line {line}")
    if model != "deepfm":
        assert (state_of(trainer), result.log_loss) == (state_of(clean), expected.log_loss)
    assert trainer.box.table.to_arrow()["show"].to_numpy().sum() == 2 * 699


@pytest.mark.device
def test_a_skipped_batch_leaves_the_model_as_it_was():
    config = {"skip_bad_gradients": True}
    left_out = dict.fromkeys(range(101, 201))
    trainer, result = fitted("fm", ffm("a.ffm", 1000, {150: 3e38}), config=config)
    clean, expected = fitted("fm", ffm("b.ffm", 1000, left_out))
    assert (state_of(trainer), result.auc) == (state_of(clean), expected.auc)
    assert (result.records, result.skipped_batches, result.skipped_records) == (1000, 1, 100)
    assert result.skipped_examples[0].startswith("a.ffm, line 150: ")


@cpu_only
@pytest.mark.parametrize("model", ["fm", "dnn"])
def test_a_job_goes_on_past_the_batch_and_shows_it_everywhere(run, model):
    command = ("train", ffm("a.ffm", 1000, {650: 3e38}), *TRAIN, "--model", model, "--out", "run")
    assert "a.ffm, line 650" in run(*command)[2]
    Path("skip.toml").write_text("skip_bad_gradients = true")
    status, out, error = run(*command, "--config", "skip.toml")
    skipped = "(skipped 1 batch(es) of 100 records in all)"
    assert (status, f"train: 1,000 records {skipped}" in out) == (0, True)
    assert (f"pass 2: 400 records {skipped}" in error, "  a.ffm, line 650" in error) == (True, True)
    again = json.loads(run(*command, "--json")[1])
    assert [again[name] for name in ("resumed_passes", "skipped_batches")] == [3, 1]
    lines = list(map(json.loads, Path("run/passes.jsonl").read_text().splitlines()))
    assert [(line["skipped_batches"], line["skipped_records"]) for line in lines] == [
        (0, 0),
        (1, 100),
        (0, 0),
    ]
    if model == "fm":
        assert run("report", "run")[0] == 0
        page = Path("run/report.html").read_text("utf-8")
        assert "50% clicked; 1 batch(es) skipped, with 100 records" in page
        assert "were skipped in pass 2." in page


@cpu_only
def test_a_job_goes_on_past_the_records_as_if_it_had_skipped_them_from_the_start(report, run):
    ffm("a.ffm", 1000, {650: 1e30, 655: 5e9, 990: 1e20})
    Path("job.toml").write_text("files = ['a.ffm']\nmodel = 'fm'\nskip_bad_lines = true")
    assert run("train", "a.ffm", "--model", "fm", *TRAIN, "--out", "run")[0] == 1
    resumed, unbroken = (
        report("--job", "job.toml", *TRAIN, "--out", out) for out in ("run", "unbroken")
    )
    assert (resumed["resumed_passes"], resumed["rows"], resumed["skipped_lines"]) == (1, 997, 3)
    assert resumed["fingerprint"] == unbroken["fingerprint"]


@cpu_only
@pytest.mark.parametrize("weight", [-1, 1e30])
def test_a_record_s_own_weight_is_named_also_after_a_shuffle(weight, hook):
    def fit(**settings):
        trainer = Trainer("fm", config={"memory_limit": 1 << 20, "ssd_path": "ssd"})
        trainer.box.set_hook("pass_begin", hook(lambda data: data.local_shuffle()))
        data = trainer.dataset()
        data.update_settings(filelist=["w.txt"], use_var=slots, weight="w", **settings)
        return trainer.fit(data, **SIZES)

    slots = [boxps.Slot("label", dense=1), boxps.Slot("a"), boxps.Slot("w", "float32", dense=1)]
    Path("w.txt").write_text("1 1 1 7 1 1\n" * 432 + f"1 0 1 7 1 {weight}\n" + "1 0 1 8 1 1\n" * 67)
    with pytest.raises(boxps.DataError, match=r"^w\.txt, line 433"):
        fit()
    assert fit(skip_bad_lines=True).records == 499


@cpu_only
def test_a_record_of_parquet_is_named_by_its_row():
    slots = [boxps.Slot("label", dense=1), boxps.Slot("a", weight="w"), boxps.Slot("w", "float32")]
    weights = np.where(np.arange(500) == 432, 1e30, 1.0)
    pq.write_table(pa.table({"label": [0, 1] * 250, "a": range(500), "w": weights}), "a.parquet")
    with pytest.raises(boxps.DataError, match=r"^a\.parquet, row 433"):
        fitted("lr", "a.parquet", use_var=slots, format="parquet")


@cpu_only
def test_a_test_record_with_no_prediction_is_named_or_skipped():
    files = {"files": [ffm("a.ffm", 400)], "test": [ffm("b.ffm", 300, {77: 3e38})], "model": "fm"}
    with pytest.raises(boxps.DataError, match=r"^b\.ffm, line 77: its prediction.*--skip-bad"):
        run_job(Job(**files))
    tested = run_job(Job(**files, skip_bad_lines=True)).test
    clean = run_job(Job(**files | {"test": [ffm("c.ffm", 300, {77: None})]})).test
    assert (tested.records, tested.skipped_lines, tested.log_loss) == (299, 1, clean.log_loss)


@cpu_only
def test_no_more_than_the_share_of_bad_lines_is_skipped():
    ffm("a.ffm", 1000, dict.fromkeys(range(1, 1001), 1e30))
    with pytest.raises(boxps.DataError, match=r"^21 of the first 100 .* One is a\.ffm, line"):
        fitted("lr", "a.ffm", skip_bad_lines=True)
    _, result = fitted("lr", "a.ffm", skip_bad_lines=True, max_bad_share=1)
    assert (result.records, result.skipped_lines, result.skipped_batches) == (0, 1000, 0)


@cpu_only
@pytest.mark.device
def test_a_user_s_own_loop_gets_the_line_but_skips_nothing(dataset, box):
    slots = (boxps.Slot("label", dense=1), "a")
    data = dataset(box, "1 1 1 7\n\n1 5 1 8\n", slots, skip_bad_lines=True)
    data.begin_pass()
    with pytest.raises(boxps.DataError, match=r"line 3: a label must be 0 or 1, not 5$"):
        train_from_dataset(FactorizationMachine(), data)


@cpu_only
def test_a_record_that_a_hook_returned_is_given_no_line(hook):
    trainer = Trainer("lr")
    trainer.box.set_hook("records_loaded", hook(lambda records: records))
    data = trainer.dataset()
    data.set_filelist([ffm("a.ffm", 100, {50: 4e9})])
    with pytest.raises(boxps.DataError, match=r"^a\.ffm, a record that a hook returned") as error:
        trainer.fit(data)
    assert (error.value.file, error.value.line) == ("a.ffm", None)


_ON_RANKS = """
import json, sys, types, numpy as np, boxps
from boxps._data import formats, recipe
from boxps.trainer import Job, run_job

recipe.formats = types.SimpleNamespace(WITH_WEIGHTS=(), PAIRS=formats.PAIRS)

def outcome(work):
    try:
        return work()
    except boxps.DataError as error:
        return [error.file, error.line]

def trained(*files, **options):
    result = run_job(Job(files, pass_rows=400, batch_size=100, **options))
    shows = result.trainer.box.table.to_arrow()["show"].to_numpy().sum()
    op = boxps._distributed.operations.Op.TABLE_LEN
    shows = sum(result.trainer.box._engine.ranks.all_gather(op, lambda: float(shows)))
    figures = result.test or result.train
    return [figures.records, figures.skipped_lines, figures.skipped_records, shows]

seen = {}
slots = [boxps.Slot("label", dense=1), boxps.Slot("a"), boxps.Slot("w", "float32", dense=1)]
for name, files, options in [
    ("fm", ["a.ffm", "b.ffm"], {"model": "fm"}),
    ("dnn", ["a.ffm", "b.ffm"], {"model": "dnn"}),
    ("weight", ["w.txt"], {"weight": "w", "slots": slots}),
    ("test", ["a.ffm"], {"model": "fm", "test": ["b.ffm"]}),
]:
    seen[name] = [outcome(lambda: trained(*files, **options, skip_bad_lines=s)) for s in (0, 1)]
seen["batch"] = trained("a.ffm", "b.ffm", model="fm", config={"skip_bad_gradients": True})

box = boxps.BoxWrapper(2)
for name, files in [("shared", ["ids-0", "ids-1"]), ("own", [f"ids-{box.rank}"])]:
    data, seen[name] = boxps.BoxPSDataset(box), []
    data.update_settings(filelist=files, use_var=[boxps.Slot("id", dense=1), boxps.Slot("a")])
    data.load_into_memory()
    for number in (37, 207):
        data.global_shuffle()
        data.begin_pass()
        for batch in data:
            grad = np.zeros_like(box.pull(batch))
            grad[batch["id"][:, 0] == number] = np.inf
            if place := outcome(lambda: box.push(batch, grad)):
                seen[name].append(place)
        data.end_pass()
with open(f"seen-{box.rank}", "w") as file:
    json.dump(seen, file)
"""


@cpu_only
def test_all_ranks_name_and_skip_the_same_record():
    ffm("a.ffm", 301), ffm("b.ffm", 699, {351: 3e38})
    Path("w.txt").write_text("1 1 1 7 1 1\n" * 141 + "1 0 1 8 1 -2\n")
    Path("ids-0").write_text("".join(f"1 {n} 1 5\n" for n in range(1, 90)))
    Path("ids-1").write_text("\n" + "".join(f"1 {n} 1 5\n" for n in range(200, 230)))
    Path("ranks.py").write_text(_ON_RANKS)
    done = torchrun(2, "ranks.py")
    assert done.returncode == 0, done.stderr
    for rank in (0, 1):
        assert json.loads(Path(f"seen-{rank}").read_text()) == {
            "fm": [["b.ffm", 351], [999, 1, 0, 2 * 999]],
            "dnn": [["b.ffm", 351], [999, 1, 0, 2 * 999]],
            "weight": [["w.txt", 142], [141, 1, 0, 141]],
            "test": [["b.ffm", 351], [698, 1, 0, 2 * 301]],
            "batch": [1000, 0, 100, 2 * 900],
            "shared": [["ids-0", 37], ["ids-1", 9]],
            "own": [["ids-0", 37], ["ids-1", 9]],
        }
