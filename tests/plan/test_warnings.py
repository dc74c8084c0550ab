"""`train` warns of input that would give a useless model, and of no other."""

import threading

import numpy as np
import pyarrow as pa
import pytest
from mistaken_logs import FORMATS, clean_log, clicks, feed_description, write_as

import boxps
from boxps._data.checks.cells import cells_of_text
from boxps._data.checks.kinds import kind_of
from boxps._data.formats import NULLS
from boxps._data.settings import ReadSettings
from boxps.trainer import Job, Trainer, run_job
from helpers import key_of
from launch import torchrun

pytestmark = pytest.mark.cpu_only

RANDOM = np.random.default_rng(5)
PRICES = RANDOM.uniform(0, 20, 2000).round(2)
TAGS = [[f"g{tag}" for tag in RANDOM.choice(30, 1 + n % 3, replace=False)] for n in range(2000)]
LARGE_IDS = RANDOM.choice(RANDOM.integers(10**17, 10**18, 50), 2000)
SECONDS = np.datetime64("2026-01-01T10:00:00") + np.arange(2000)


@pytest.fixture
def warned(run):
    def train(*arguments):
        status, _, error = run("train", *arguments)
        assert status == 0, error
        return [line for line in error.splitlines() if line.startswith("warning:")]

    return train


@pytest.mark.parametrize(
    ("cells", "said", "remedy"),
    [
        (PRICES, "--dense", ["--dense", "x"]),
        (PRICES, "--dense", ["--categories", "x,*"]),
        (
            [f"{p:.2f}".replace(".", ",") for p in PRICES],
            "--decimal-comma",
            ["--dense", "x", "--decimal-comma"],
        ),
        (["|".join(tags) for tags in TAGS], "--split 'x=|'", ["--split", "x=|"]),
        ([" ".join(tags) for tags in TAGS], "--split 'x= '", ["--split", "x= "]),
        (["\x02".join(tags) for tags in TAGS], r"--split $'x=\x02'", ["--split", "x=\x02"]),
        ([f"[{', '.join(tags)}]" for tags in TAGS], "--split 'x=[]'", ["--split", "x=[]"]),
        ([str(tuple(tags)) for tags in TAGS], "--split x=,", ["--split", "x=,"]),
        ([f"{{{','.join(tags)}}}" for tags in TAGS], "--split x=,", ["--split", "x=,"]),
        ([f"${price:.2f}" for price in PRICES], "as plain numbers", ["--ignore", "x"]),
        (["tbd", *PRICES[1:]], "'tbd' empty", ["--ignore", "x"]),
        ([f"{number:g}" for number in LARGE_IDS], "--ignore", ["--ignore", "x"]),
        (SECONDS.astype(str), "has timestamps", ["--ignore", "x"]),
        (SECONDS[:500].repeat(4).astype(str), "has timestamps", ["--categories", "x,*"]),
    ],
)
def test_values_that_are_no_ids_get_one_warning_whose_option_ends_it(
    warned, write, cells, said, remedy
):
    arguments = write_as(write, clean_log().assign(x=cells), "csv")
    (warning,) = warned(*arguments, "--pass-rows", 300)
    assert "column 'x'" in warning
    assert said in warning
    assert warned(*arguments, *remedy) == []


@pytest.mark.parametrize(
    ("kind", "cells"),
    [
        ("text", [f"{n:x}e{n * 7:05}" for n in range(1, 200)]),
        ("text", [f"City {n}, S{n % 9}" for n in range(200)]),
        ("text", [f"10.0.{n % 13}.{n}" for n in range(200)]),
        ("text", [f"/shop/c{n % 9}/p{n}" for n in range(200)]),
        ("text", [f"{n % 24:02}:{n * 7 % 60:02}" for n in range(200)]),
        ("text", [f"({n / 7:.2f}, {n / 9 + 50:.2f})" for n in range(200)]),
        ("formatted number", [f"{n * 7919:,}" for n in range(200)]),
        ("formatted number", [f"{n * 37:,}" for n in range(200)]),
        ("formatted number", [f"{n * 37.5:,.2f}" for n in range(200)]),
        ("formatted number", [f"{n / 3:.1f}%" for n in range(200)]),
        ("formatted number", [f"{n},50 €" for n in range(200)]),
        ("text", [f"c{n % 9}|s{n}" for n in range(200)]),
        ("time", [f"2026-01-01 10:{n // 60:02}:{n % 60:02}" for n in range(200)]),
        ("time", [f"{second}Z" for second in SECONDS]),
        ("integer", [f"{n}.0" for n in range(200)] + ["", "NA"]),
        ("integer", [str(n * 1000) for n in range(200)] + ["1e+05", "1.5e+07"]),
        ("fraction", ["1.5e-05", "0.25", "3"]),
        ("rounded id", ["1.23457E+17", "1.23458E+17", "4711"]),
        ("rounded id", [f"{10**17 + 16 * n}.0" for n in range(50)]),
        ("list", [",".join(map(str, range(n, 2 * n % 11 + n + 1))) for n in range(200)]),
    ],
)
def test_kinds_that_look_alike_are_told_apart(kind, cells):
    assert kind_of(cells).name == kind


def test_birthdays_and_times_of_day_are_no_timestamps(warned, write):
    drawn = np.random.default_rng(0).integers(0, 150, 2000)
    born = (np.datetime64("1990-01-01") + drawn).astype(str)
    frame = clean_log().assign(born=born, at=[f"{n % 24}:{n // 24:02}:00" for n in drawn])
    assert warned(*write_as(write, frame, "csv")) == []


def test_many_columns_of_fractions_make_one_warning_and_are_all_in_the_line_of_roles(run, write):
    texts = {f"t{n}": "a" for n in range(14)}
    numbers = {f"p{n}": PRICES[:200] + n for n in range(14)}
    frame = clean_log(200).assign(**texts, **numbers, **{f"d{n}": 1 for n in range(14)})
    _, _, error = run("train", *write_as(write, frame, "csv"), "--dense", "d*")
    assert error.count("warning:") == 1
    (roles,) = (line for line in error.splitlines() if line.startswith("categories:"))
    assert [name for name in frame if f"'{name}'" not in roles] == ["label", *list(texts)[9:]]
    assert "and 5 more of text" in roles


def test_whole_numbers_are_warned_of_only_if_their_size_predicts_the_label(warned, write):
    frame = clean_log().assign(x=np.random.default_rng(0).integers(0, 3000, 2000))
    assert warned(*write_as(write, frame, "parquet")) == []
    frame["label"] = clicks((frame.x - 1500) / 400)
    (warning,) = warned(*write_as(write, frame, "parquet"))
    assert "'x'" in warning
    assert "--dense" in warning


@pytest.mark.parametrize("format", FORMATS)
def test_sorted_input_and_three_labels_are_found_in_every_format(warned, write, format):
    frame = clean_log(1200)
    assert warned(*write_as(write, frame, format)) == []
    for column in ("label", "user"):
        (warning,) = warned(*write_as(write, frame.sort_values(column, kind="stable"), format))
        assert f"'{column}'" in warning
        assert "--shuffle" in warning
    frame.loc[::5, "label"] = -1
    arguments = write_as(write, frame, format)
    (warning,) = warned(*arguments)
    assert "'label' has three values" in warning
    assert warned(*arguments, "--positive", 1) == []


@pytest.mark.parametrize("column", ["label", "item"])
def test_an_order_that_shows_only_across_files_and_passes_is_found_once(warned, write, column):
    files = [write_as(write, part, "csv")[0] for _, part in clean_log().groupby(column)]
    # The gate also notes each pass whose click rate is odd.
    (warning,) = (it for it in warned(*files, "--pass-rows", 200) if "--shuffle" in it)
    assert f"'{column}'" in warning
    assert warned(*files, "--pass-rows", 500, "--shuffle") == []


def test_a_sort_by_a_dense_column_or_with_rare_clicks_is_found(warned, write):
    frame = clean_log().assign(price=PRICES, label=clicks((10 - PRICES) / 4)).sort_values("price")
    assert "'price'" in warned(*write_as(write, frame, "csv"), "--dense", "price")[0]
    rare = clean_log(10_000).assign(label=np.arange(10_000) < 30)
    assert "by its label" in warned(*write_as(write, rare, "csv"))[0]


def test_a_sort_by_a_time_that_is_not_the_logs_own_is_found(warned, write):
    years = np.arange(2000) // 50
    frame = clean_log().assign(birth_year=1960 + years, label=clicks((years - 20) / 8))
    (warning,) = warned(*write_as(write, frame, "csv"))
    assert "sorted by the column 'birth_year'" in warning


@pytest.mark.parametrize("names", [("day", "hour", "session_id"), ("c1", "c2", "c3")])
def test_logs_in_time_order_get_no_warning(warned, write, names):
    frame = clean_log(7200)
    at = np.arange(len(frame))
    day, hour, session = names
    frame[day], frame[hour], frame[session] = 20260101 + at // 2400, at // 100 % 24, at // 6
    frame["user"] = np.repeat(np.random.default_rng(0).integers(0, 10**6, 1200), 6)
    frame["label"] = clicks(np.cos(frame.item) + 0.3 * np.sin(frame[hour] / 4) - 1)
    assert warned(*write_as(write, frame, "csv"), "--pass-rows", 1000) == []


@pytest.mark.parametrize(
    ("columns", "options", "said"),
    [
        ({}, ["--ignore", "user,item,site"], "no column besides the label"),
        ({"label": 0}, [], "every record has the same label"),
        ({"user": 1, "item": 2, "site": 3}, [], "every record has the same features"),
        ({"dwell": lambda it: it.label * it.user}, [], "'dwell' gives the label away"),
        ({"stars": lambda it: 3 * it.label + it.user % 3}, ["--dense", "stars"], "'stars' gives"),
    ],
)
def test_input_from_which_nothing_can_be_learned(warned, write, columns, options, said):
    (warning,) = warned(*write_as(write, clean_log().assign(**columns), "csv"), *options)
    assert said in warning


def test_declared_slots_that_yield_no_keys(warned, write):
    kinds = {
        "dense_id": ("uint64", "true"),
        "zeros": ("uint64", "false"),
        "rare": ("uint64", "false"),
    }
    kinds |= {"label": ("uint64", "true"), "price": ("float", "false")}
    feed = write(feed_description((name, *kind) for name, kind in kinds.items()))
    lines = (f"1 7 1 0 1 {int(n == 398)} 1 {n % 2} 1 0.5\n" for n in range(400))
    arguments = write("".join(lines)), "--slots", feed, "--pass-rows", 150
    found = warned(*arguments)
    assert [warning.split("'")[1] for warning in found] == ["dense_id", "price", "zeros"]
    assert warned(*arguments, "--keys", "dense_id", "--dense", "price", "--ignore", "zeros") == []


def test_a_pipe_and_a_reader_are_checked_and_lose_no_record(pipe):
    frame = clean_log().assign(tags=["|".join(tags) for tags in TAGS])
    writer = threading.Thread(target=pipe.write_text, args=[frame.to_csv(index=False)])
    writer.start()
    with pytest.warns(boxps.DataWarning, match="--split"):
        piped = run_job(Job([pipe], format="csv"))
    writer.join()
    trainer = Trainer()
    with pytest.warns(boxps.DataWarning, match="--split"):
        result = trainer.fit(pa.Table.from_pandas(frame).to_reader(300))
    assert (
        (result.records, result.auc) == (piped.train.records, piped.train.auc) == (2000, result.auc)
    )
    # A model is told once.
    trainer.fit(frame)


def test_a_later_day_is_checked_too(warned, tmp_path):
    for day in (1, 2, 3):
        frame = clean_log(seed=day)
        frame = frame if day == 1 else frame.sort_values("label")
        frame.to_csv(tmp_path / f"2026010{day}.csv", index=False)
    job = tmp_path / "{date}.csv", "--days", "20260101..20260103", "--out", tmp_path / "run"
    assert sum("--shuffle" in warning for warning in warned(*job)) == 1


@pytest.mark.long
def test_several_ranks_warn_once(write):
    frame = clean_log().assign(price=PRICES).sort_values("user")
    done = torchrun(2, "-m", "boxps", "train", *write_as(write, frame, "csv"), "--pass-rows", 300)
    assert done.returncode == 0, done.stderr
    assert [done.stderr.count(text) for text in ("warning:", "--dense", "'user', so")] == [2, 1, 1]


def test_the_public_logs_get_no_warning(warned, real_data):
    assert warned(real_data / "census/test.csv.gz", "--dense", "n*") == []
    assert warned(real_data / "criteo/criteo_merged.tsv", "--format", "criteo") == []
    assert warned(real_data / "criteo/variants/pandas_floats_crlf.csv") == []
    assert warned(real_data / "libsvm", "--format", "libsvm") == []
    bandit = "--label", "click", "--ignore", "timestamp", "--dense", "propensity_score"
    assert warned(real_data / "open-bandit", *bandit) == []


@pytest.mark.parametrize("options", [["--shuffle"], ["--shuffle", "--pass-rows", 2000]])
def test_three_labels_are_found_however_far_apart(warned, write, options):
    frame = clean_log(12_000)
    frame.loc[::5, "label"] = -1
    frame = frame.sort_values("label", ascending=False)
    (warning,) = warned(*write_as(write, frame, "csv"), *options)
    assert "'label' has three values" in warning
    assert warned(*write_as(write, frame[frame.label != 0], "csv"), *options) == []


@pytest.mark.parametrize(("format", "prefix"), [("libsvm", ""), ("libffm", "4:")])
def test_values_with_an_offset_are_sent_to_dense(run, warned, write, format, prefix):
    random = np.random.default_rng(0)
    years, counts = random.integers(1990, 2011, 1000), random.integers(1, 100, 1000)
    lines = (
        f"{label} {prefix}7:{year} {prefix}8:{count} {prefix}9:3\n"
        for label, year, count in zip(clicks((years - 2000) / 3), years, counts, strict=True)
    )
    arguments = [write("".join(lines)), "--format", format]
    (warning,) = warned(*arguments)
    assert warning.endswith(f"pass --dense {prefix}7")
    assert warned(*arguments, "--dense", f"{prefix}7") == []
    assert f"--dense {prefix}7" in run("plan", *arguments)[1]


def test_a_csvs_options_are_not_ignored_in_silence_on_parquet(warned, write):
    frame = clean_log(300)
    parquet = write_as(write, frame, "parquet")
    names = ",".join(f"c{number}" for number in range(frame.shape[1]))
    for option in (["--no-header"], ["--columns", names]):
        (warning,) = warned(*parquet, *option)
        assert f"{option[0]} is for a CSV" in warning
    text = write(frame.to_csv(index=False, header=False), ".csv")
    assert warned(*parquet, text, "--no-header", "--columns", ",".join(frame)) == []


@pytest.mark.parametrize(
    ("format", "line"),
    [
        ("csv", '{0}," u{1}, x"'),
        ("criteo", "{0}" + "\t" * 14 + "{1:08x}"),
        ("multislot", "1 {0} 2 {1} 5"),
        ("slot:value", "label:{0} c1:u:{1} c1:other"),
        ("feasign:slot", "{0}:label {1}:c1"),
        ("libsvm", "{0} qid:3 {1}:0.5 5:1 # 6:1"),
        ("libffm", "{0} c1:{1}:0.5"),
    ],
)
def test_the_checks_see_the_cells_that_the_core_makes_keys_of(read, write, format, line):
    """They split lines by themselves, since the core keeps no text."""
    text = "label,c1\n" * (format == "csv")
    text += "".join(line.format(n % 2, 100 + n) + "\n" for n in range(20))
    slots = [boxps.Slot("label", dense=1), boxps.Slot("c1")] * (format == "multislot")
    name = "features" if format == "libsvm" else "c1"
    keys = [bag[0] for bag in read(write(text), format=format, use_var=slots)[name]]
    cells = cells_of_text("", text.encode(), ReadSettings(format, slots), 10_000).of(name)
    is_raw = format in ("multislot", "feasign:slot")
    assert [int(cell) if is_raw else key_of(name, cell) for cell in cells] == keys


def test_missing_numbers_may_be_spelt_in_many_ways_but_a_class_may_be_none(write):
    def scores(nulls):
        prices = [*nulls * 10, *PRICES[:200]]
        lines = (f"{'buy' if n % 3 else 'none'},{price}\n" for n, price in enumerate(prices))
        path = write("label,x\n" + "".join(lines), ".csv")
        result = run_job(Job([path], dense=["x"], positive=["buy"], test=[path]))
        return result.test.log_loss

    assert scores(["?", "None", "#N/A", "<NA>"]) == scores([""] * 4)
    assert scores([null.upper() for null in sorted(NULLS)]) == scores([""] * len(NULLS))
    assert kind_of(["?", "None", "#N/A", "<NA>", "0.5"]).stray == ""
