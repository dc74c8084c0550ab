"""`--positive`: labels that are words or ratings."""

import pyarrow as pa
import pytest

import boxps
from boxps import DataError, DataWarning, Slot
from boxps.trainer import Trainer

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize(
    ("cells", "positive", "expected"),
    [
        (["yes", "no", " YES ", "maybe"], "yes", [1, 0, 1, 0]),
        (["yes", "no", "maybe"], ["yes", "maybe"], [1, 0, 1]),
        (["SÍ", "no"], "sí", [1, 0]),
        ([">50K", "<=50K", ">50K."], ">50K", [1, 0, 1]),
        ([">50", "<=50"], ">50", [1, 0]),
        (["3.5", "4", "4.0", "5", "-7"], ">=4", [0, 1, 1, 1, 0]),
        (["1", "2", "3", "5"], ["<2", "> 3"], [1, 0, 0, 1]),
        (["1", "2", "2.00", "+2"], 2, [0, 1, 1, 1]),
        (["0", "3", "true"], "!=0", [0, 1, 1]),
        (["16777216", "16777217"], "16777217", [0, 1]),
        (["0", "1"], "0", [1, 0]),
    ],
)
def test_which_labels_count_as_one(read, write, cells, positive, expected):
    path = write("label,a\n" + "".join(f"{cell},x\n" for cell in cells), ".csv")
    assert read(path, positive=positive)["label"] == [[label] for label in expected]


def test_typed_labels_and_the_other_formats(read, write):
    for values, positive in [
        (pa.array([3.7, 3.6], pa.float32()), "3.7"),
        (pa.array([5, 3], pa.uint8()), ">=4"),
        (pa.array([False, True]), False),
        (pa.array(["yes", "no"]).dictionary_encode(), "yes"),
    ]:
        assert read({"label": values}, positive=positive)["label"] == [[1], [0]]
    assert read(write("2 1:1\n1 1:1\n", ".svm"), positive="2")["label"] == [[1], [0]]
    slots = {"use_var": [Slot("y"), Slot("a")], "label": "y"}
    assert read(write("1 5 1 9\n1 3 1 9\n"), **slots, positive=">3")["y"] == [[1], [0]]


def test_each_of_several_labels_may_have_its_own(read):
    table = {"click": [1, 0], "stars": [2, 5], "kept": ["no", "yes"]}
    slots = read(table, label=list(table), positive=["stars>=4", "kept=yes"])
    assert slots == {"click": [[1], [0]], "stars": [[0], [1]], "kept": [[0], [1]]}


@pytest.mark.parametrize(
    ("cell", "positive", "cause"),
    [
        ("", "yes", "missing value"),
        ("NA", ">=4", "missing value"),
        ("good", ">=4", "not a number"),
        ("label", "yes", "the column's name"),
    ],
)
def test_what_is_no_label_does_not_count_as_zero(read, write, cell, positive, cause):
    with pytest.raises(DataError, match=f"line 3.*{cause}"):
        read(write(f"label,a\n4,x\n{cell},y\n", ".csv"), positive=positive)


@pytest.mark.parametrize(("positive", "which"), [("yse", "no"), (["yes", "no"], "every")])
def test_matching_no_label_or_all_gives_a_warning(positive, which):
    table = pa.table({"label": ["yes", "no"] * 5, "a": ["x", "y"] * 5})
    with pytest.warns(DataWarning, match=f"--positive .* matches {which} value of 'label'"):
        Trainer(positive=positive).fit(table)


def test_a_saved_model_remembers_it(tmp_path):
    table = pa.table({"label": ["yes", "no"] * 50, "a": ["x", "y"] * 50})
    trainer = Trainer(positive="yes")
    trainer.fit(table)
    trainer.save(tmp_path)
    loaded = Trainer.load(tmp_path)
    assert loaded.evaluate(table).auc == 1
    data = boxps.BoxPSDataset(loaded.box)
    data.set_arrow(table)
    assert loaded.evaluate(data).auc == 1
    assert "positive_labels" in next(tmp_path.glob("manifest*")).read_text()
