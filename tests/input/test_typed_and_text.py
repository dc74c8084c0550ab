"""A typed column and its text give the same keys, or a warning."""

import datetime
import json
import uuid
import warnings
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import boxps
from boxps import DataError, DataWarning
from boxps._data.settings import ReadSettings
from boxps._model.scoring.records import RecordReader
from helpers import keyed

pytestmark = pytest.mark.cpu_only

WRITERS = {
    "Python": repr,
    "JSON": json.dumps,
    "NumPy": lambda items: str(np.array(items)),
    "NumPy's scalars": lambda items: repr(list(np.array(items))),
}
LISTS = {
    "text": [["a", 'it\'s, "b"', "é\\\n😀"], [], ["x y"], [f"tag{n}" for n in range(40)]],
    "integers": [[1, -20, 300], [], [7], list(range(60))],
    "floats": [[1.0, 2.0], [], [1e3, 1e9]],
    "booleans": [[True, False], []],
}


def as_csv(write, cells):
    return write(pd.DataFrame({"label": 1, "x": cells}).to_csv(index=False), ".csv")


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("kind", LISTS)
def test_list_cells_give_the_keys_of_the_typed_lists(read, write, kind, writer):
    lists = LISTS[kind]
    cells = [*map(WRITERS[writer], lists), None]
    expected = read({"x": [*lists, None]})["x"]
    assert read(as_csv(write, cells))["x"] == read({"x": cells})["x"] == expected


@given(st.lists(st.none() | st.text(max_size=4), max_size=3), st.sampled_from([repr, json.dumps]))
def test_any_text_survives_in_a_list(read, items, writer):
    expected = boxps.hash_keys("x", items).tolist()
    assert read({"x": [writer(items)]})["x"] == [expected]


def test_what_only_resembles_a_list_is_one_id_until_it_is_named(read, write):
    path = as_csv(write, ["[New York, Rome]", "[deleted]"])
    assert read(path)["x"] == keyed("x", "[New York, Rome]", "[deleted]")
    assert read(path, split={"x": "[]"})["x"] == keyed("x", ["New York", "Rome"], "deleted")
    assert read(as_csv(write, ["[1]", "b"]))["x"] == keyed("x", "[1]", "b")


def test_list_cells_in_other_roles(read, write, tmp_path):
    assert read(as_csv(write, ["['a', 'b']"]), split={"x": ","})["x"] == keyed("x", ["a", "b"])
    vectors = as_csv(write, [None, str(np.array([0.5, 2])), "[1, -3e2]"])
    assert read(vectors, dense=["x"])["x"] == [[0, 0], [0.5, 2], [1, -300]]
    with pytest.raises(DataError, match=r"line 2.*shortened"):
        read(as_csv(write, [str(np.arange(2000))]))
    pq.write_table(pa.table({"x": ["[1, 2]", ""]}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet")["x"] == keyed("x", ["1", "2"], [])


def test_a_model_of_either_form_scores_the_other(run, report, write, tmp_path):
    frame = pd.DataFrame({"label": [1, 0] * 30, "x": [["a", "c"], ["b", "c"]] * 30})
    files = [write(frame.to_csv(index=False), ".csv"), tmp_path / "typed.parquet"]
    frame.to_parquet(files[1])
    scores = set()
    for number, trained in enumerate(files):
        assert report(trained, "--out", tmp_path / f"run{number}")["keys"] == 3
        scores |= {run("predict", tmp_path / f"run{number}", file)[1] for file in files}
    assert [len(set(text.split())) for text in scores] == [2]


def test_a_request_may_have_lists_or_their_text(read):
    items = ["NA", None, "[1]"]
    slots = [boxps.Slot("x", separator="[]")]
    expected = boxps.hash_keys("x", items).tolist()
    assert read({"x": [items]}, use_var=slots)["x"] == [expected]
    reader = RecordReader(ReadSettings("csv", slots), ["x"])
    for value in (items, repr(items)):
        body = json.dumps({"instances": [{"x": value}, {"x": None}]}).encode()
        for request in (
            reader.from_json(body, 2),
            reader.from_arrow(pa.table({"x": [value, None]})),
        ):
            assert request.keys("default").tolist() == expected


def test_decimals_and_dates_give_the_keys_of_their_text(read):
    large = 10**17 + 1
    decimals = pa.array([Decimal(large), Decimal(-7), None], pa.decimal128(38, 10))
    dates = pa.array([datetime.date(2026, 1, 2)])
    for array, texts in [(decimals, [str(large), "-7", ""]), (dates, ["2026-01-02"])]:
        assert read({"x": array})["x"] == keyed("x", *texts)
        assert boxps.hash_keys("x", array).tolist() == boxps.hash_keys("x", texts).tolist()
    with pytest.raises(DataError, match="has a fraction"):
        read({"x": pa.array([Decimal("0.5"), Decimal(large)], pa.decimal128(38, 10))})


def test_dense_times_are_seconds(read):
    moment = datetime.datetime(1970, 1, 2, 0, 0, 1, 500_000)
    table = {
        "at": pa.array([moment, None], pa.timestamp("ns", "UTC")),
        "day": [moment.date(), None],
        "time": [moment.time(), None],
        "took": [datetime.timedelta(minutes=2), None],
    }
    seconds = {"at": 86_401.5, "day": 86_400, "time": 1.5, "took": 120}
    assert read(table, dense=["*"]) == {name: [[it], [0]] for name, it in seconds.items()}
    with pytest.raises(DataError, match=r"'at'.*--dense"):
        read(table)


def test_binary_ids_keep_their_keys_and_are_warned_of(read, tmp_path):
    ids = pa.array([uuid.UUID(int=2**100 + 5).bytes], pa.binary(16))
    pq.write_table(pa.table({"x": ids}), tmp_path / "a.parquet")
    for source in ({"x": ids}, tmp_path / "a.parquet"):
        with pytest.warns(DataWarning, match="'x' has UUIDs"):
            assert read(source)["x"] == [boxps.hash_keys("x", ids).tolist()]
    with warnings.catch_warnings(action="error"):
        assert read({"x": [b"hat"]})["x"] == keyed("x", "hat")
        read({"x": ids, "y": [1]}, ignore=["x"])
