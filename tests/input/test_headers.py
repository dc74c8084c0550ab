"""Files without a header, delimiters of several characters, and the hints that lead to them."""

import re
import shlex
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

import boxps
from boxps import DataError, DataWarning
from boxps.trainer import Job, run_job
from helpers import keyed

pytestmark = pytest.mark.cpu_only

NAMES = ["label", "item", "user"]
ROWS = [[k % 2, 100 + k % 4, f"u{k % 7}"] for k in range(60)]


def saved(rows, delimiter=","):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


@pytest.fixture
def silent():
    with warnings.catch_warnings(action="error", category=DataWarning):
        yield


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (saved(ROWS), {"header": False, "columns": NAMES}),
        (saved(ROWS), {"columns": NAMES}),
        ("\ufeff\n" + saved(ROWS, ";").replace("\n", ";\r\n"), {"columns": NAMES}),
        ("Clicks\n" + saved(ROWS), {"header": False, "columns": NAMES, "skip_rows": 1}),
        (saved([[k, *row] for k, row in enumerate(ROWS)]), {"columns": ["", *NAMES]}),
        (saved([NAMES, *ROWS]), {"header": False, "columns": NAMES}),
        (saved(ROWS, "::"), {"columns": NAMES, "delimiter": "::"}),
        (saved([NAMES, *ROWS], "¦"), {"delimiter": "¦"}),
        (saved([NAMES, *ROWS], ", "), {"delimiter": ", "}),
    ],
    ids=range(9),
)
def test_each_form_gives_the_records_of_the_clean_file(read, write, silent, text, options):
    assert read(write(text, ".csv"), **options) == read(write(saved([NAMES, *ROWS]), ".csv"))


def test_columns_without_names_are_named_by_position(read, write, silent):
    slots = read(write("0,1,2\n1,5,2\n", ".dat"), header=False, label="0")
    assert slots == {"0": [[0], [1]], "1": keyed("1", "1", "5"), "2": keyed("2", "2", "2")}


def test_the_first_column_is_the_label_unless_the_last_could_be(run, report, write):
    assert report(write(saved(ROWS), ".csv"), "--no-header")["rows"] == len(ROWS)
    both = write(saved([[*row, 1 - row[0]] for row in ROWS]), ".csv")
    assert "as in --label 3" in run("train", both, "--no-header")[2]


@pytest.mark.parametrize("naming", [("--columns", "label,item,user"), ()])
def test_a_model_of_a_headerless_file_scores_one_with_or_without_names(
    run, report, write, tmp_path, naming
):
    bare, out = write(saved(ROWS), ".csv"), tmp_path / "run"
    report(bare, "--no-header", *naming, "--out", out)
    expected = run("predict", out, bare)[1]
    assert (len(expected.split()), len(set(expected.split())) > 2) == (len(ROWS), True)
    names = NAMES if naming else [0, 1, 2]
    forms = [[names, *ROWS], [row[1:] for row in ROWS], [row[1:] for row in [names, *ROWS]]]
    forms += [[row[::-1] for row in [names, *ROWS]]] if naming else []
    for rows in forms:
        status, scores, error = run("predict", out, write(saved(rows), ".csv"))
        assert (status, scores, "first line" in error) == (0, expected, False)
    _, scores, error = run("predict", out, write(saved([["y", "ad", "who"], *ROWS]), ".csv"))
    assert (scores, "is taken for a header" in error) == (expected, True)
    assert "--columns" in run("predict", out, write("7\n8\n", ".csv"))[2]


def test_a_model_of_a_file_with_a_header_scores_one_without(run, report, write, tmp_path):
    named, bare = write(saved([NAMES, *ROWS]), ".csv"), write(saved(ROWS), ".csv")
    report(named, "--out", tmp_path / "run")
    assert "--no-header" in run("predict", tmp_path / "run", bare)[2]
    scores = run("predict", tmp_path / "run", bare, "--no-header")[1]
    assert scores == run("predict", tmp_path / "run", named)[1] != ""


def test_a_job_file_takes_the_options_and_a_resume_checks_them(write, tmp_path):
    bare = write(saved([[("no", "yes")[y], *rest] for y, *rest in ROWS], "::"), ".dat")
    options = "no-header = true\ncolumns = 'label,item,user'\npositive = 'yes'\ndelimiter = '::'"
    file = write(f"files = '{bare}'\nout = '{tmp_path / 'run'}'\n{options}")
    result = run_job(Job.from_toml(file))
    clean = run_job(Job([write(saved([NAMES, *ROWS]), ".csv")]))
    assert result.trainer.box.table.fingerprint() == clean.trainer.box.table.fingerprint()
    assert run_job(Job.from_toml(file)).resumed_passes == 1
    for name, other in {"positive": "no", "columns": ["label", "user", "item"]}.items():
        with pytest.raises(boxps.CheckpointError, match=f"trained with {name}"):
            run_job(Job.from_toml(file, **{name: other}))


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (ROWS, {"label": "0"}),
        ([["yes", "a"], ["no", "b"], ["yes", "c"]], {"label": "yes", "positive": "yes"}),
        (ROWS, {}),
    ],
)
def test_a_record_is_not_taken_for_the_header_in_silence(read, write, rows, options):
    with pytest.warns(DataWarning, match="looks like a record.*--no-header"):
        read(write(saved(rows), ".csv"), **options)


@pytest.mark.parametrize(
    ("names", "label"), [([0, 1, 2], "0"), (["label", 0, 1], "label"), (["y", 2025, "u1"], "y")]
)
def test_a_header_may_have_numbers(read, write, silent, names, label):
    assert len(read(write(saved([names, *ROWS]), ".csv"), label=label)[label]) == len(ROWS)


def test_a_header_is_not_taken_for_a_record_in_silence(read, write):
    rows = [["y", "item"], *([("no", "yes")[row[0]], row[1]] for row in ROWS)]
    with pytest.warns(DataWarning, match="looks like a header.*--skip-rows 1"):
        read(write(saved(rows), ".csv"), header=False, label="0", positive="yes")


@pytest.mark.parametrize(
    ("text", "given", "mends"),
    [
        (saved(ROWS), (), "--no-header"),
        (saved([NAMES, *ROWS], "::"), (), "--delimiter ::"),
        (saved([NAMES, *ROWS], " "), (), "--delimiter ' '"),
        (saved([NAMES, *ROWS], ";"), ("--delimiter", ","), "--delimiter ';'"),
        (saved(ROWS, "~"), ("--no-header",), "--delimiter '~'"),
        (saved(ROWS, "::"), ("--columns", "label,a,b"), "--delimiter ::"),
        ("# May\n# all\n" + saved(ROWS), ("--columns", "label,a,b"), "--skip-rows 2"),
        ("1 3:1 9:0.5\n0 4:1\n", (), "--format libsvm"),
        ("1 0:3:1 1:9:0.5\n0 0:4:1\n", (), "--format libffm"),
        ("1 3:1 9:0.5\n0 4:1\n", ("--format", "libffm"), "--format libsvm"),
        ("label,a\nyes,x\nno,y\n", (), "--positive yes"),
        ("label,a\n5,x\n1,y\n", (), "--positive '>=4'"),
        ("label;a\n1,0;x\n0,0;y\n", (), "--decimal-comma"),
        (saved([NAMES, *ROWS, NAMES, *ROWS]), (), "--skip-bad-lines"),
        (saved([NAMES, *ROWS, ["", 1, 2]]), (), "--skip-bad-lines"),
    ],
    ids=range(15),
)
def test_following_the_hint_mends_the_error(run, write, text, given, mends):
    path = write(text, ".csv")
    status, _, error = run("train", path, *given)
    assert (status, mends in error) == (1, True)
    assert run("train", path, *given, *shlex.split(mends))[0] == 0


def test_a_word_within_a_name_does_not_blame_the_delimiter(run, write):
    error = run("train", write("is click,a\n1,x\n", ".csv"), "--label", "click")[2]
    assert re.findall("--[a-z-]+", error) == ["--label"]


def test_tsv_means_tabs(read, write):
    text = "label\tplace (city, state, country)\n1\tc, s, x\n"
    name = "place (city, state, country)"
    expected = {"label": [[1]], name: keyed(name, "c, s, x")}
    assert read(write(text, ".tsv")) == read(write(text), format="tsv") == expected
    bare = read(write("1\ta,b,c\n0\td,e,f\n"), format="tsv", header=False, label="0")
    assert bare["1"] == keyed("1", "a,b,c", "d,e,f")
    # With no tab at all it has always been read by its commas.
    assert read(write("label,a\n1,x\n", ".tsv"))["a"] == keyed("a", "x")


@given(
    st.lists(st.lists(st.text('a7 ,:|"\n¦§', max_size=5), min_size=2, max_size=2), min_size=1),
    st.sampled_from(["::", "|:|", "¦", "\t\t"]),
)
def test_cells_come_back_whatever_the_delimiter(read, write, rows, delimiter):
    def cell(text):
        is_plain = not (set(text) & {*delimiter, "\n"} or text.lstrip().startswith('"'))
        return text if is_plain else '"' + text.replace('"', '""') + '"'

    text = saved([["a", "label", "b"], *([cell(a), 1, cell(b)] for a, b in rows)], delimiter)
    slots = read(write(text, ".csv"), delimiter=delimiter)
    for name, values in zip("ab", zip(*rows, strict=True), strict=True):
        assert slots[name] == [[key] for key in boxps.hash_keys(name, values)]


def test_a_long_delimiter_is_found_from_the_left_and_a_bad_row_by_its_line(read, write):
    assert read(write('label::a\n1:::"x\n', ".csv"), delimiter="::")["a"] == keyed("a", ':"x')
    plain = read(write('label::a\n1::"x,y\n', ".csv"), delimiter="::", quotes=False)
    assert plain["a"] == keyed("a", '"x,y')
    with pytest.raises(DataError, match=r"line 3: it has 3 cell.s., and the first row has 2"):
        read(write("1::a\n::\n0::b::c\n", ".csv"), delimiter="::", columns=["label", "a"])


def test_the_label_that_is_suggested_for_ratings_is_not_their_time(run, write):
    path = write("".join(f"{n % 9},{n % 5 + 1},{978300760 + n}\n" for n in range(40)), ".csv")
    assert "--label 1," in run("train", path, "--no-header", "--positive", ">=4")[2]


def test_a_title_above_only_the_test_file_costs_no_record_in_silence(run, write):
    records = "".join(f"{n % 2}, {20 + n % 7}, j{n % 3}\n" for n in range(40))
    plain, titled = write(records, ".csv"), write(f"|1x3 Cross validator\n{records}", ".csv")
    arguments = "train", plain, "--no-header", "--test", titled
    assert "--skip-rows 1" in run(*arguments)[2]
    status, _, error = run(*arguments, "--skip-rows", 1)
    assert (status, error.count("warning:")) == (0, 1)
    assert f"{plain}: its first line looks like a record" in error
