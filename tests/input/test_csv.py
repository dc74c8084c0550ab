"""CSV as people save it."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

import boxps
from boxps import DataError
from helpers import key_of, keyed

pytestmark = pytest.mark.cpu_only

ROWS = [
    ["click", "city", "note", "price"],
    ["1", "Zürich", "a, b; c", "1.5"],
    ["0", "東京", 'say "hi"', ""],
    ["0", "007", "two\nlines", "-2e3"],
    ["1", "", "12.0", "7"],
]
EXPECTED = {
    "click": [[1], [0], [0], [1]],
    "city": keyed("city", "Zürich", "東京", "007", ""),
    "note": keyed("note", "a, b; c", 'say "hi"', "two\nlines", "12"),
    "price": [[1.5], [0], [-2000], [7]],
}
ROLES = {"label": "click", "dense": ["price"]}


def saved(rows=ROWS, lineterminator="\n", **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator=lineterminator, **dialect).writerows(rows)
    return text.getvalue()


WAYS = {
    "clean": saved(),
    "BOM and CRLF": "\ufeff" + saved(lineterminator="\r\n"),
    "all quoted": "\ufeff" + saved(quoting=csv.QUOTE_ALL),
    "semicolons": saved(delimiter=";"),
    "tabs": saved(delimiter="\t"),
    "bars": saved(delimiter="|"),
    "Excel's own line": "sep=;\r\n" + saved(delimiter=";"),
    "spaces in the quotes": saved([[f" {cell}  " for cell in row] for row in ROWS]),
    "spaces around the quotes": saved(quoting=csv.QUOTE_ALL).replace('","', '" , "'),
    "tabs before the quotes": saved(quoting=csv.QUOTE_ALL).replace('","', '",\t"', 2),
    "capitals": saved([[name.upper() for name in ROWS[0]], *ROWS[1:]]),
    "carriage returns": saved().replace("\n", "\r"),
    "a missing number as R writes it": saved().replace('"",\n', '"",NA\n'),
    "blank rows": "\n \n" + saved([ROWS[0], [], ROWS[1], [""] * 4, *ROWS[2:]]) + "\n\n",
    "no last newline": saved().rstrip(),
    "a dataframe's index": saved([[n or "", *row] for n, row in enumerate(ROWS)]),
    "a last delimiter": saved([[*row, ""] for row in ROWS]),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_of_saving_gives_the_same_records(read, write, way):
    slots = read(write(WAYS[way], ".csv"), **ROLES)
    assert {name.lower(): values for name, values in slots.items()} == EXPECTED


@pytest.mark.parametrize(
    ("content", "message", "option"),
    [
        ("Clicks of May\n" + saved(), "title.*--skip-rows 1", {"skip_rows": 1}),
        ("Clicks,,,\n\n" + saved(), "title.*--skip-rows 1", {"skip_rows": 1}),
        ("Clicks, May\nby day\n" + saved(), "line 3, pass --skip-rows 2", {"skip_rows": 2}),
        (saved().encode("utf-16"), "--encoding utf-16", {"encoding": "utf-16"}),
        (saved().encode("utf-16-le"), "--encoding utf-16le", {"encoding": "utf-16le"}),
        (saved().encode("gb18030"), "line 2: it is not UTF-8.*--encoding", {"encoding": "gb18030"}),
        (saved(delimiter=";").replace("1.5", "1,5"), "--decimal-comma", {"decimal_comma": True}),
        (saved(delimiter="~"), "--delimiter", {"delimiter": "~"}),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_is_ambiguous_names_the_option_that_settles_it(read, write, content, message, option):
    path = write(content, ".csv")
    with pytest.raises(DataError, match=message):
        read(path, **ROLES)
    assert read(path, **ROLES, **option) == EXPECTED


def test_quotes_can_be_plain_text(read, write):
    path = write('label\tsize\n1\t"5 inch\n0\t6\n', ".tsv")
    with pytest.raises(DataError, match=r"line 2.*--no-quotes"):
        read(path)
    assert read(path, quotes=False)["size"] == keyed("size", '"5 inch', "6")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"PK\3\4\0\0", "spreadsheet"),
        (b"PAR1\0\0", "end its name with .parquet"),
        ("1,a\n0,b\n", "--no-header"),
        ("1" + "\t5" * 39 + "\n", "--format criteo"),
        ("clicked,a\n1,b\n", "no label 'click' among 'clicked', 'a'; name the label with --label"),
        ("click,a,A\n1,b,c\n", "2 columns are named"),
        ("\n\n", "no records"),
    ],
)
def test_a_file_that_is_no_such_table_says_why(read, write, content, message):
    with pytest.raises(DataError, match=message):
        read(write(content, ".csv"), label="click")


@pytest.mark.parametrize(
    ("row", "slot", "cause"),
    [
        ("2,a,b,1", "click", "'2' is not a label"),
        (",a,b,1", "click", "is not a label"),
        ("1,a,b,cheap", "price", "'cheap' is not a number"),
        ("1,a,b,1e99", "price", "not a finite float32"),
        ("1,a,b", None, "3 cell.s., and the header has 4"),
        ("1,a,b,1,2", None, "5 cell"),
        ('1,"a,b,1', None, "does not close"),
    ],
)
def test_a_bad_row_is_named_by_its_line_or_is_skipped(read, write, row, slot, cause):
    path = write(saved() + f"\n{row}\n" + saved(ROWS[1:]), ".csv")
    with pytest.raises(DataError, match=cause) as caught:
        read(path, **ROLES)
    assert (caught.value.file, caught.value.line, caught.value.slot) == (str(path), 8, slot)
    twice = {name: values * 2 for name, values in EXPECTED.items()}
    assert read(path, **ROLES, skip_bad_lines=True) == twice


def test_rows_and_lines_are_right_across_many_chunks(box, write):
    note = "line\n" * 100
    rows = [[number % 2, number % 50, f"{note}{number % 3}"] for number in range(14_000)]
    rows[13_000].append("one too many")
    data = boxps.BoxPSDataset(box)
    data.set_filelist([write(saved([["label", "a", "note"], *rows]), ".csv")])
    data.update_settings(skip_bad_lines=True, batch_size=20_000)
    data.load_into_memory()
    assert f"line {2 + 13_000 * 101}:" in data.load_report.skipped_examples[0]
    del rows[13_000]
    data.begin_pass()
    (batch,) = data
    assert batch["note"].values.tolist() == [key_of("note", row[2]) for row in rows]


def test_skipping_stops_at_the_stated_share(read, write):
    path = write("label,a\n" + "1,x\n" * 800 + "oops\n" * 200, ".csv")
    with pytest.raises(DataError, match=r"200 of the first 1000 lines.*--max-bad-share of 0.1"):
        read(path, skip_bad_lines=True)
    assert len(read(path, skip_bad_lines=True, max_bad_share=0.2)["a"]) == 800


def test_a_cell_with_too_many_values_and_an_endless_line_are_refused(read, write):
    with pytest.raises(DataError, match="limit of 1048576 values"):
        read(write("label,a\n1," + "x " * 1_048_577 + "\n", ".csv"), split={"a": " "})
    endless = {"pipe_command": "echo label,a; tr '\\0' x < /dev/zero", "format": "csv"}
    with pytest.raises(DataError, match=r"line 2.*64 MiB"):
        read(write(""), **endless)


@given(
    st.lists(
        st.tuples(st.booleans(), *[st.text('ab7.0 ,;\t"\né\ufeff', max_size=6)] * 2), min_size=1
    ),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_python_s_writer_saves_is_read_back(read, write, rows, delimiter, quoting):
    text = saved([("label", "a", "b"), *rows], delimiter=delimiter, quoting=quoting)
    labels, first, second = zip(*rows, strict=True)
    assert read(write(text, ".csv")) == {
        "label": [[label] for label in labels],
        "a": [[key] for key in boxps.hash_keys("a", first)],
        "b": [[key] for key in boxps.hash_keys("b", second)],
    }


@given(st.lists(st.sampled_from([*'01a,,""\n\n\r \t;\0', "\ufeff", "\udcff"])), st.booleans())
@pytest.mark.filterwarnings("ignore:.*looks like a record")
def test_noise_gives_records_or_a_data_error(read, write, noise, has_header):
    text = ("label,a\n" * has_header + "".join(noise)).encode(errors="surrogateescape")
    try:
        slots = read(write(text, ".csv"), skip_bad_lines=True, max_bad_share=1)
    except DataError as error:
        message = str(error)
        assert "cannot be told apart" not in message
    else:
        assert len(next(iter(slots.values()))) <= text.count(b"\n") + text.count(b"\r")


def test_a_wrong_encoding_is_an_error_and_merges_no_ids(read, write):
    path = write("label,a\n1,café\n0,cafè\n".encode("cp1252"), ".csv")
    with pytest.raises(DataError, match="not valid GBK"):
        read(path, encoding="gbk")
    assert read(path, encoding="latin-1")["a"] == keyed("a", "café", "cafè")
    assert read(write(saved(), ".csv"), **ROLES, encoding="utf-8-sig") == EXPECTED


def test_a_row_of_empty_cells_gets_a_prediction_unless_it_should_have_a_label(run, write, tmp_path):
    run("train", write("y,a,b\n1,x,x\n", ".csv"), "--label", "y", "--out", tmp_path / "run")
    for text, count in {
        "a,b\nx,x\n,\n\nx,\n": 3,
        "a\tb\nx\tx\n\t\n": 2,
        "Y,a,b\n,,\n1,,\n": 1,
    }.items():
        assert len(run("predict", tmp_path / "run", write(text))[1].split()) == count


def test_a_dense_column_may_be_split(read, write):
    roles = {"dense": ["v"], "split": {"v": "^"}}
    expected = {"label": [[1], [0]], "v": [[0, 0, 0], [1, 2, 3.5]]}
    assert read(write("label,v\n1,\n0,1^2^3.5\n", ".csv"), **roles) == expected
    for values in ([None, "1^2^3.5"], [None, [1, 2, 3.5]]):
        assert read({"label": [1, 0], "v": values}, **roles) == expected
