"""What a user can type is bounded before it is expanded, and gets one short message."""

import tomllib
import tracemalloc
from pathlib import Path

import pytest

import boxps
from boxps import _toml
from boxps._data.fs import globs
from boxps.trainer import Job, run_job

pytestmark = pytest.mark.cpu_only

DEEP = "nested more than 8 deep"
FILES = {
    "arrays": ("a = " + "[" * 10_000, DEEP),
    "inline tables": ("a = " + "{b = " * 10_000, DEEP),
    "a dotted key": ("a." * 5000 + "a = 1", DEEP),
    "a header": ("[" + "'a' . " * 5000 + "a]", DEEP),
    "after strings": ('a = """\\""""" # \'\nb = \'\\\'\nc = ' + "[" * 10_000, DEEP),
    "tables": ("".join(f"[a{n}.b.c.d.e]\n" for n in range(20_000)), "too many entries"),
    "a number": ("seed = " + "1" * 100_000, "more than 1,000 characters"),
    "a string": ("model = '" + "m" * 200_000 + "'", "more than 131,072 characters"),
    "a name": ("'" + "m" * 100_000 + "' = 1", "is not a"),
}


@pytest.fixture(autouse=True)
def clicks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("20260101.csv").write_text("label,a\n" + "1,x\n0,y\n" * 20)


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("case", FILES)
def test_a_file_of_settings_that_is_too_deep_or_long_gets_one_short_message(run, case):
    text, cause = FILES[case]
    Path("a.toml").write_text(text)
    for option in ("--job", "--config"):
        status, _, error = run("train", "20260101.csv", option, "a.toml")
        assert (status, error.count("\n"), cause in error, len(error) < 900) == (1, 1, True, True)
    with pytest.raises(ValueError, match=cause):
        boxps.Config.from_toml("a.toml")


def test_a_huge_file_is_not_read_whole():
    def read():
        with pytest.raises(ValueError, match=r"^huge: it is larger than 16 MiB"):
            Job.from_toml("huge")

    with Path("huge").open("wb") as file:
        file.truncate(200 << 20)
    assert peak_bytes(read) < 20 << 20


def test_marks_in_strings_and_comments_and_many_slots_are_no_nesting():
    marks = "[{." * 20
    text = f'# {marks}\na = "\\"{marks}"\nb = \'{marks}\'\nc = """\n""{marks}"""\n'
    text += f"d = '''\n''{marks}'''\ne = [{'0.5, ' * 20}]\n" + "[[slots]]\nname = 'a.b'\n" * 5000
    Path("a.toml").write_text(text)
    with _toml.settings_of("a.toml") as settings:
        assert settings == tomllib.loads(text)


def test_a_range_of_days_is_not_expanded_so_it_may_be_open_ended():
    def train():
        with pytest.raises(FileNotFoundError, match=r"20260102\.csv"):
            run_job(Job(["{date}.csv"], days="20260101..99991231", out="run"))

    train()
    assert Path("run/serving/20260101/base").is_dir()
    assert peak_bytes(train) < 20 << 20


@pytest.mark.parametrize(
    "arguments",
    [
        ("--" + "x" * 100_000,),
        ("--days", "1" * 100_000),
        ("--memory-limit", "9" * 400),
        ("--dense", "[" * 50_000),
        ("--label", "x" * 100_000),
        ("--config", "number.toml"),
    ],
    ids=lambda arguments: arguments[0][:16],
)
def test_a_huge_argument_gets_one_short_message(run, arguments):
    Path("number.toml").write_text("delete_threshold = " + "9" * 400)
    status, _, error = run("train", "20260101.csv", *arguments)
    assert (status in (1, 2), error.count("\n"), len(error) < 700) == (True, 1, True)


def test_a_nested_line_of_figures_is_only_a_damaged_line():
    job = Job(["20260101.csv"], out="run")
    run_job(job)
    with Path("run/passes.jsonl").open("a") as file:
        file.write("[" * 100_000 + "\n")
    Path("run/importance.json").write_text("[" * 100_000)
    assert run_job(job).resumed_passes == 1


def test_a_glob_of_many_double_stars_looks_at_each_folder_once_for_each(monkeypatch):
    deep = Path("logs", *"abcdef")
    deep.mkdir(parents=True)
    Path("20260101.csv").rename(deep / "z.csv")
    match = globs.fnmatchcase
    calls = []
    monkeypatch.setattr(globs, "fnmatchcase", lambda *texts: calls.append(1) or match(*texts))
    (found,) = globs.expand(["logs/" + "**/" * 10 + "z.csv"])
    assert (found.path, len(calls) <= 7 * 11) == (str(deep / "z.csv"), True)
