"""What the gate catches, and what it lets pass."""

import gzip
import json
import shutil
import warnings
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from traffic_logs import Site, clicks_times, cut_to, date_of, emptied, respelled, shuffled

import boxps
from boxps.trainer import Job, run_job
from helpers import contents

pytestmark = pytest.mark.cpu_only

SITE = Site()
AGEING = {"show_click_decay_rate": 0.9, "delete_threshold": 0.08, "delete_after_unseen_days": 5}
# The fault, what is found of it, and the first day on which that can be told.
FAULTS = {
    "lost clicks": (clicks_times(0), ("click_rate", None, "click"), 2),
    "doubled clicks": (clicks_times(2), ("click_rate", None, "click"), 2),
    "an empty column": (emptied("item"), ("coverage", "item", None), 2),
    "an empty sparse column": (emptied("city"), ("coverage", "city", None), 2),
    "an empty dense column": (emptied("price"), ("coverage", "price", None), 2),
    "a tenth of a day": (cut_to(0.1), ("records", None, None), 2),
    "respelled ids": (respelled("user"), ("new_keys", "user", None), 3),
    "three respelled ids": (respelled("device"), ("new_keys", "device", None), 3),
    "labels of other records": (shuffled("click"), ("auc", None, "click"), 2),
}


def found(stop):
    return [(one["check"], one["slot"], one["label"]) for one in stop["warnings"]]


def stop_of(site, last, **options):
    with pytest.raises(boxps.GateError) as raised:
        site.train(last, gate=True, **options)
    stop = json.loads(Path("run/stopped.json").read_text())
    assert stop["message"] == str(raised.value)
    return stop


def lines(name="passes"):
    return [json.loads(line) for line in Path(f"run/{name}.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("day", [2, 3, pytest.param(12, marks=pytest.mark.long)])
def test_each_fault_is_caught_in_its_first_pass_and_leaves_no_trace(day):
    passes = SITE.train(day - 1, gate=True).passes
    before = contents("run")
    for name, (fault, finding, earliest) in FAULTS.items():
        if day >= earliest:
            SITE.write(day, fault)
            stop = stop_of(SITE, day)
            assert (stop["pass"], stop["date"], found(stop)) == (
                (passes + 1, date_of(day), [finding])
            ), name
            Path("run/stopped.json").unlink()
            assert contents("run") == before


@pytest.mark.parametrize(
    ("extension", "command"), [("csv", ""), ("csv.gz", ""), ("parquet", ""), ("csv.gz", "zcat")]
)
def test_a_small_day_of_several_passes_is_caught_in_its_first(extension, command):
    site = Site(records=11_000, pass_rows=900, extension=extension, weekend_traffic=1)
    options = {"pipe_command": command, "format": "csv" if command else None}
    site.write(3, cut_to(0.1))
    stop = stop_of(site, 3, **options)
    assert (stop["date"], found(stop)) == (date_of(3), [("records", None, None)])
    assert "by the size of its files" in stop["message"]
    assert not Path("run/serving", date_of(3)).exists()


def test_a_day_that_is_newly_compressed_is_not_taken_for_a_small_one():
    def padded(columns):
        return columns | {"buy": np.full(len(columns["buy"]), "x" * 500)}

    SITE.write(1, padded)
    replace(SITE, extension="csv.gz").write(2, padded)
    (file,) = Path("logs", date_of(2)).iterdir()
    file.rename(file.with_suffix(""))
    assert SITE.train(2, gate=True).train.warnings == []


def test_a_day_without_records_is_caught_before_its_shrink():
    SITE.write(2, cut_to(0))
    stop = stop_of(SITE, 2)
    assert (stop["pass"], found(stop)) == (None, [("records", None, None)])
    assert [line["date"] for line in lines("days")] == [date_of(1)]


def test_a_shrink_that_removes_most_of_the_table_is_not_published():
    # These are all one day's users, and the next has few of them.
    def many_users(columns):
        return columns | {
            "user": np.arange(len(columns["user"])) % 4000,
            "session": columns["hour"],
        }

    def few_users(columns):
        return many_users(columns) | {"user": columns["user"] % 100}

    for day in (1, 2, 3, 4):
        SITE.write(day, few_users if day == 4 else many_users)
    config = {"delete_after_unseen_days": 0}
    stop = stop_of(SITE, 4, config=config)
    assert (stop["pass"], stop["date"], found(stop)) == (None, date_of(4), [("shrink", None, None)])
    assert not Path("run/serving", date_of(4), "base").exists()
    shutil.copytree("run", "kept")
    SITE.train(4, gate=True, config=config, accept=[date_of(4)])
    assert lines("days")[-1]["removed_keys"] > 3900
    assert lines("days")[-1]["warnings"][0]["check"] == "shrink"
    kept = SITE.train(4, gate=True, config=config, skip=[date_of(4)], out="kept")
    assert len(kept.trainer.box.table) == lines()[-1]["keys"]


def test_a_flood_of_new_keys_is_caught():
    def without_sessions(columns):
        return columns | {"session": columns["hour"], "user": columns["user"] % 2000}

    def flooded(columns):
        old = without_sessions(columns)
        places = np.arange(len(old["user"]))
        return old | {"user": np.where(places % 2, old["user"], 10**6 + places)}

    for day in (1, 2, 3):
        SITE.write(day, flooded if day == 3 else without_sessions)
    site = replace(SITE, pass_rows=20_000)
    assert found(stop_of(site, 3)) == [("table_size", None, None)]


def test_a_model_that_cannot_follow_the_click_rate_is_caught():
    SITE.write(3, clicks_times(3))
    with pytest.raises(boxps.GateError, match=r"clicks/predicted of 'click' is \d"):
        SITE.train(3, gate={"click_rate": False, "auc": False}, batch_size=5000)


def test_short_passes_without_a_click_add_up_on_the_first_day():
    site = replace(SITE, records=13_000, pass_rows=2500)
    for day in (1, 2):
        site.write(day, clicks_times(0))
    assert "pass 4 " in (message := stop_of(site, 1)["message"])
    assert "none of the 10,000 records so far has 'click' = 1" in message
    assert len(site.train(2, gate=True, accept=[4]).train.warnings) == 1


@pytest.mark.parametrize(("value", "words"), [(0, "none of its 10,000"), (1, "all of its 10,000")])
def test_input_sorted_by_label_is_warned_of_with_no_past_and_no_folder(value, words):
    labels = [value] * 10_000 + [1 - value] * 900
    Path("sorted.csv").write_text("label,a\n" + "".join(f"{one},7\n" for one in labels))
    with pytest.warns(boxps.DataWarning, match=f"^pass 1: {words} records ha"):
        run_job(Job(["sorted.csv"], pass_rows=10_000))
    with pytest.raises(boxps.GateError, match="--accept 1 "):
        run_job(Job(["sorted.csv"], pass_rows=10_000, gate=True))


def test_a_job_without_days_compares_a_pass_with_those_before():
    site = Site(records=30_000)
    site.write(1, clicks_times(0.3, start=20_000))
    job = Job(["logs/*/*"], label="click", ignore=["buy"], dense=["price"], pass_rows=5000)
    with pytest.raises(boxps.GateError, match=r"at pass 5, .*\n.*the click rate"):
        run_job(replace(job, gate=True))
    assert run_job(replace(job, gate=True, accept=[5])).passes == 7


@pytest.mark.heavy
def test_each_label_is_checked():
    site = Site(records=6000, click_rate=0.2)
    site.write(2, clicks_times(0, "buy"))
    stop = stop_of(site, 2, model="dnn", label="click,buy", ignore=[])
    assert found(stop) == [("click_rate", None, "buy")]


@pytest.mark.parametrize(
    "name", ["lost clicks", "doubled clicks", "respelled ids", "a tenth of a day"]
)
def test_a_warned_day_does_not_become_the_norm_and_the_recovery_is_silent(name):
    fault, finding, _ = FAULTS[name]
    for day in (5, 6):
        SITE.write(day, fault)
    seen = []
    with warnings.catch_warnings(record=True, action="default") as caught:
        result = SITE.train(10, on_pass=seen.append)
    warned = [line for line in lines() if "warnings" in line]
    # Once the respelled ids have been learned, they are no longer new.
    days = {date_of(5)} if name == "respelled ids" else {date_of(5), date_of(6)}
    assert {line["date"] for line in warned} == days
    assert {one for line in warned for one in found(line)} == {finding}
    messages = [one["message"] for line in warned for one in line["warnings"]]
    assert messages == [str(one.message) for one in caught] == result.train.warnings
    assert messages == [message for one in seen for message in one.warnings]


@pytest.mark.parametrize(("factor", "last"), [(2.5, 5), (0, 8)])
def test_a_change_that_lasts_becomes_the_norm_unless_it_leaves_no_clicks(factor, last):
    for day in range(3, 9):
        SITE.write(day, clicks_times(factor))
    with pytest.warns(boxps.DataWarning, match="the click rate"):
        SITE.train(8)
    warned = {line["date"] for line in lines() if "warnings" in line}
    assert warned == set(map(date_of, range(3, last + 1)))


HEALTHY = [
    (Site(records=5000, pass_rows=3500), {"model": "fm", "config": AGEING}),
    (Site(records=4000, click_rate=0.003, seed=1), {"config": {"admit_probability": 0.2}}),
]
SIZES = [(2000, 300), (20_000, 50_000), (20_000, 19_000), (40_000, 6000), (150_000, 65_536)]
MORE_HEALTHY = [
    pytest.param(
        Site(records, rate, rows, seed, weekend_clicks=(1.25, 0.8)[seed % 2], daily_cycle=0.3),
        {"model": ("lr", "fm")[seed % 2], "config": AGEING if seed % 3 else {}},
        marks=pytest.mark.long,
    )
    for seed, ((records, rows), rate) in enumerate(product(SIZES, (0.001, 0.02, 0.25)))
]


@pytest.mark.parametrize(("site", "options"), HEALTHY + MORE_HEALTHY)
def test_thirty_healthy_days_never_trip_it(site, options):
    site.train(30, gate=True, **options)
    assert len(lines("days")) == 30


MORE_CUTS = [(3, 1), (7, 3), (30, 1), (10, 8)]
REAL = {
    "criteo/criteo_merged.tsv": {"format": "criteo"},
    "open-bandit/bts_men.csv": {"label": "click", "dense": ["*affinity*"]},
    "census/train.csv.gz": {"dense": ["n*"]},
}


@pytest.mark.filterwarnings("ignore:(?!pass |the end of day )::boxps")
@pytest.mark.parametrize(
    ("days", "passes"),
    [(0, 20), (5, 2), *(pytest.param(*it, marks=pytest.mark.long) for it in MORE_CUTS)],
)
@pytest.mark.parametrize("name", REAL)
def test_real_logs_never_trip_it(real_data, name, days, passes):
    content = (real_data / name).read_bytes()
    text = (gzip.decompress(content) if name.endswith(".gz") else content).splitlines(True)
    header = [] if "format" in REAL[name] else [text.pop(0)]
    size = -(-len(text) // max(days, 1))
    for day, start in enumerate(range(0, len(text), size), 1):
        Path(f"{date_of(day)}.csv").write_bytes(b"".join(header + text[start : start + size]))
    job = Job([f"{date_of(1)}.csv"], pass_rows=size // passes + 7, gate=True, **REAL[name])
    if days:
        job = replace(job, files=["{date}.csv"], days=f"{date_of(1)}..{date_of(days)}", out="run")
    assert run_job(replace(job, model="fm")).train.records == len(text)
