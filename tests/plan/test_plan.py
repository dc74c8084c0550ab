"""`boxps plan`: its columns, and the command that it prints."""

import gzip
import json
import subprocess
import threading

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from mistaken_logs import FORMATS, clean_log, clicks, write_as

from boxps._plan import pieces

pytestmark = pytest.mark.cpu_only


@pytest.fixture
def plan(run):
    def plan_as_json(*arguments):
        status, out, error = run("plan", *arguments, "--json")
        assert (status, error) == (0, "")
        return json.loads(out)

    return plan_as_json


@pytest.fixture
def follow(run):
    """Runs a plan's command as bash divides it. It must give no warning."""

    def train(planned):
        script = f'boxps() {{ printf "%s\\0" "$@"; }}; {planned["command"]}'
        words = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True)
        status, out, error = run(*words.stdout.split("\0")[:-1], "--json")
        assert (status, "warning" in error) == (0, False), error
        return json.loads(out)

    return train


def roles(planned):
    return {column["name"]: column["role"] for column in planned["columns"]}


@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_each_column_gets_the_role_that_suits_it(plan, follow, write, format):
    random = np.random.default_rng(0)
    frame = clean_log(3000).rename(columns={"label": "Clicked"})
    frame["row"] = np.arange(3000)
    frame["when"] = pd.date_range("2026-01-01", periods=3000, freq="s")
    frame["price, $(net) [*]"] = random.uniform(0, 20, 3000).round(2)
    frame["it's"] = ["|".join(map(str, random.choice(30, 1 + n % 3))) for n in range(3000)]
    frame["-n"] = np.exp(random.normal(4, 2, 3000)).astype(int)
    frame["town"] = random.choice(["Rome", "New York", None, None], 3000)
    frame["Clicked"] = clicks(np.log1p(frame["-n"]) - 4 + np.cos(frame.item * 2.4))
    frame["dwell"] = frame.Clicked * frame.user
    planned = plan(*write_as(write, frame, format))

    assert list(roles(planned).values()) == [
        *("label", "category", "category", "category", "ignore", "ignore"),
        *("dense", "split", "bucketed", "category", "ignore"),
    ]
    columns = {column["name"]: column for column in planned["columns"]}
    for name in ("user", "town", "row", "-n"):
        assert columns[name]["distinct"] == frame[name].nunique()
        assert columns[name]["coverage"] == pytest.approx(frame[name].notna().mean())
    assert [columns[name]["kind"] for name in ("when", "it's", "town")] == ["time", "list", "text"]
    trained = follow(planned)
    assert (trained["rows"], planned["records"]) == (3000, 3000)
    assert trained["train_auc"] > 0.75
    assert planned["settings"][0]["days"][0]["keys"] == pytest.approx(trained["keys"], rel=0.05)


@pytest.mark.parametrize("format", FORMATS[2:])
def test_a_format_is_recognized_and_a_sorted_input_is_shuffled(plan, follow, write, format):
    path, *options = write_as(write, clean_log(1200).sort_values("label"), format)
    if format == "feasign:slot":
        path.write_text(path.read_text().replace(":label", ":click"))
    planned = plan(path, *options * (format == "multislot"))
    assert (planned["format"], planned["arguments"].count("--shuffle")) == (format, 1)
    assert follow(planned)["rows"] == 1200


CSV = clean_log(300).to_csv(index=False)
WORDS = clean_log(300).replace({"label": {0: "<=50K", 1: ">50K"}}).to_csv(index=False)
RATINGS = clean_log(300).assign(label=lambda it: 1 + (it.user + it.item) % 5).to_csv(index=False)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CSV.partition("\n")[2], "--no-header"),
        (CSV.replace(",", "::"), "--delimiter ::"),
        (CSV.replace(",", "\x01"), "--delimiter"),
        (f"Clicks of January\n{CSV}", "--skip-rows 1"),
        (CSV.encode("utf-16"), "--encoding utf-16"),
        (CSV.replace(",7\n", ",télé\n").encode("cp1252"), "--encoding cp1252"),
        ("0,1,2,3\n" + CSV.partition("\n")[2].replace(",", ",u"), ".csv --label 0"),
        (f"{CSV}1,2\n", "--skip-bad-lines"),
        (WORDS, "--positive '>50K'"),
        (RATINGS, "--positive '>=3'"),
        (CSV.replace("\n0,1", "\n-1,1"), "--positive 1"),
    ],
    ids=range(11),
)
def test_a_file_that_train_would_refuse_gets_its_option(plan, follow, write, content, options):
    planned = plan(write(content, ".csv"))
    assert options in planned["command"]
    assert follow(planned)["rows"] == 300


def test_a_column_with_cells_that_are_no_numbers_is_not_dropped_in_silence(plan, follow, write):
    prices = np.random.default_rng(0).uniform(0, 20, 1000).round(2)
    frame = clean_log(1000).assign(label=clicks((10 - prices) / 4), price=prices.astype(str))
    frame.loc[::200, "price"] = "inf"
    trained = follow(plan(*write_as(write, frame, "csv")))
    assert (trained["rows"], trained["train_auc"] > 0.7) == (995, True)
    frame.loc[::5, "price"] = "tbd"
    (warning,) = plan(*write_as(write, frame, "csv"))["warnings"]
    assert "'price'" in warning
    assert "'tbd'" in warning


def test_the_users_own_options_stay(plan, follow, write):
    frame = clean_log().assign(code=np.arange(2000) % 97 / 4, w=0.5)
    given = ["--categories", "code,user", "--weight", "w", "--model", "fm", "--dim", "4"]
    given += ["--config", str(write("admit_probability = 0.5")), "--pipe-command", "cat | cat"]
    planned = plan(*write_as(write, frame, "csv"), *given)
    assert sorted(planned["arguments"][3:]) == sorted(given)
    assert [roles(planned)[name] for name in ("code", "item")] == ["category", "ignore"]
    assert (planned["dim"], planned["settings"][0]["name"]) == (4, "as configured")
    follow(planned)


@pytest.mark.parametrize("kind", ["plain", "gzip", "zstd", "parquet", "many files"])
def test_a_large_input_is_sampled_and_its_size_estimated(plan, write, monkeypatch, kind):
    monkeypatch.setattr(pieces, "MAX_VALUES", 20_000)
    monkeypatch.setattr(pieces, "_PROBE_BYTES", 2048)
    frame = clean_log(40_000).assign(day=np.arange(40_000) // 5000)
    text = frame.to_csv(index=False).encode()
    if kind == "many files":
        monkeypatch.setattr(pieces, "_MOST_FILES", 32)
        head, *lines = text.splitlines(keepends=True)
        files = [
            write(b"".join([head, *lines[at : at + 500]]), ".csv") for at in range(0, 40_000, 500)
        ]
    elif kind == "parquet":
        files = [write(frame.to_parquet(row_group_size=1000), ".parquet")]
    else:
        compress = {"plain": bytes, "gzip": gzip.compress}.get(
            kind, lambda it: pa.compress(it, kind, True)
        )
        files = [write(compress(text), ".csv")]
    planned = plan(*files)
    assert planned["sampled_records"] < 8000
    assert planned["records"] == pytest.approx(40_000, rel=0.03)
    # A compressed file can be read only from its start.
    assert planned["columns"][-1]["distinct"] == (1 if kind in ("gzip", "zstd") else 8)


def test_a_pipe_is_planned_from_its_start(run, pipe):
    writer = threading.Thread(target=pipe.write_text, args=[CSV])
    writer.start()
    status, out, _ = run("plan", pipe, "--day-records", 5000)
    writer.join()
    assert status == 0
    assert f"\nboxps train {pipe} --format csv\n" in out
    assert "A day is 5,000 records." in out
    assert "admit_probability = 0.1" in out


@pytest.mark.long
def test_remote_files_are_sampled_and_no_secret_is_printed(plan, bucket, monkeypatch):
    monkeypatch.setattr(pieces, "MAX_VALUES", 20_000)
    monkeypatch.setattr(pieces, "_PROBE_BYTES", 2048)
    frame = clean_log(20_000)
    bucket.put("logs/a.csv", frame.to_csv(index=False))
    bucket.put("logs/b.csv.gz", gzip.compress(frame.to_csv(index=False).encode()))
    bucket.put("logs/c.parquet", frame.to_parquet(row_group_size=1000))
    planned = plan(f"{bucket.signed_url}/logs")
    assert planned["records"] == pytest.approx(60_000, rel=0.03)
    assert planned["sampled_records"] < 10_000
    assert planned["command"] == f"boxps train {bucket.url}/logs"


@pytest.mark.parametrize(
    ("content", "extension", "said"),
    [
        ("", ".csv", "there are no records"),
        ("label,a\n", ".csv", "there are no records"),
        ("a,b\nx,y\nz,w\nu,v\n", ".csv", "--label"),
        ("1 1 2 7 8\n", ".txt", "--slots"),
        ("label,a\n" + "1,2,3\n" * 50 + "1,2\n", ".csv", "lines are bad"),
        ("label,a\n" + ",x\n0,y\n1,z\n" * 30, ".csv", "--max-bad-share 0.4"),
    ],
)
def test_what_cannot_be_planned_is_an_error_that_says_why(run, write, content, extension, said):
    status, out, error = run("plan", write(content, extension))
    assert (status, out) == (1, "")
    assert said in error


@pytest.mark.long
@pytest.mark.parametrize(
    "name",
    [
        *(
            "criteo/criteo_merged.tsv",
            "criteo/variants/kaggle_train.tiny.csv",
            "census/test.csv.gz",
        ),
        *("deepctr", "fuxictr/tiny_csv", "fuxictr/tiny_parquet", "libffm", "libsvm", "open-bandit"),
        *("paddle/feasign_slot", "paddle/slot_feasign/bst*", "paddle/slot_feasign/criteo*"),
    ],
)
def test_every_public_log_is_planned_without_an_option(plan, follow, real_data, name):
    planned = plan(real_data / name)
    assert follow(planned)["rows"] == planned["records"]
