"""PaddleRec's formats, libsvm and libffm; feed descriptions; and labels in every format."""

import io

import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file

import boxps
from boxps import DataError, Slot
from boxps.trainer import Job, run_job
from helpers import keyed

pytestmark = pytest.mark.cpu_only

FEED = """
name: "MultiSlotDataFeed"  # a comment
pipe_command: "touch never"
multi_slot_desc {
  slots { name: "click" type: "uint64" is_used: true }
  slots { name: "skipped" type: "uint64" }
  slots { name: "price" type: "float" is_dense: true is_used: true shape: -1 shape: 2 }
  slots { name: "item" type: "uint64" is_used: true }
  uid_slot: "item"
}
"""
SLOTS = [Slot("click"), Slot("skipped", used=False), Slot("price", "float32", 2), Slot("item")]
# A line of each format, with places for its label and its item.
LINES = {
    "csv": ("{},", "{}"),
    "slot:value": ("click:{} ", "item:{}"),
    "feasign:slot": ("{}:1 ", "{}:2"),
    "libsvm": ("{} ", "{}:1"),
    "libffm": ("{} ", "3:{}:1"),
    "criteo": ("{}\t", "\t" * 13 + "0000000{}"),
    "multislot": ("1 {} ", "0 2 0 0 1 {}"),
}


def test_slot_value_hashes_its_values_and_takes_paddlerec_s_dense_slot(read, write):
    text = "h:1 dense_feature:.5 dense_feature:2 H:x:y 10:7 9:7 label:1\n"
    text += "label:0 dense_feature:0 dense_feature:-1"
    slots = read(write(text.replace("H:", "h:")), format="slot:value")
    assert list(slots) == ["9", "10", "dense_feature", "h", "label"]
    assert slots["h"] == keyed("h", ["1", "x:y"], [])
    assert (slots["dense_feature"], slots["label"]) == ([[0.5, 2], [0, -1]], [[1], [0]])
    assert read(write(text), format="slot:value")["h"] == slots["h"]


def test_feasign_slot_carries_keys_and_drops_padding(read, write):
    path = write(f"0:1 {2**64 - 1}:3 5:3 0:4\n7:4 1:1\n")
    expected = {"1": [[0], [1]], "3": [[2**64 - 1, 5], []], "4": [[], [7]]}
    assert read(path, format="feasign:slot") == expected
    assert read(path, format="feasign:slot", drop_padding=False)["4"] == [[0], [7]]


def test_libsvm_as_scikit_learn_writes_it(read, write):
    random = np.random.default_rng(0)
    text = io.BytesIO()
    values = random.normal(size=(50, 20)) * (random.random((50, 20)) < 0.1)
    labels = random.choice([-1, 1], 50)
    dump_svmlight_file(values, labels, text, comment="made up", query_id=np.arange(50))
    assert read(write(text.getvalue(), ".libsvm")) == {
        "features": keyed("features", *([str(n) for n in row.nonzero()[0]] for row in values)),
        "features_weight": [row[row != 0].astype(np.float32).tolist() for row in values],
        "label": (labels[:, None] == 1).tolist(),
    }


def test_libffm_s_values_weight_the_pulled_rows(box, write):
    rows = [keyed("0", "5")[0][0], keyed("0", "6")[0][0], keyed("1", "5")[0][0]]
    box.table.push(rows, np.arange(15).reshape(3, 5))
    first, second, third = box.table.pull(rows)[:, 2:]
    data = boxps.BoxPSDataset(box)
    data.set_filelist([write("1 0:5:0.5 1:5:3 0:6:-2\n", ".ffm")])
    data.load_into_memory()
    data.begin_pass()
    expected = [0.5 * first - 2 * second, 3 * third]
    np.testing.assert_allclose(box.pull(*data)[0, :, 2:], expected, 1e-6)


def test_a_slot_that_appears_late_is_not_lost_in_silence(read, write):
    files = [write("label:1 a:1\n"), write("label:0 a:2\nlabel:0 b:3\n")]
    with pytest.raises(DataError, match=r"line 2: the slot 'b'.*--categories"):
        read(files, format="slot:value")
    assert read(files, format="slot:value", categories=["a", "b"])["b"] == keyed("b", [], [], "3")
    assert list(read(files, format="slot:value", ignore=["b"])) == ["a", "label"]


@pytest.fixture
def lines(write):
    """Writes a file of labels, or of `None`s, and returns its arguments for a command."""

    def write_lines(format, labels):
        label_part, item_part = LINES[format]
        header = ("item\n" if labels[0] is None else "label,item\n") if format == "csv" else ""
        rows = [
            ("" if label is None else label_part.format(label)) + item_part.format(1 + n % 2) + "\n"
            for n, label in enumerate(labels)
        ]
        return write(header + "".join(rows)), "--format", format

    return write_lines


@pytest.mark.parametrize("format", LINES)
def test_labels_in_any_spelling_and_none_to_predict(report, run, write, lines, tmp_path, format):
    slots = ("--slots", write(FEED)) if format == "multislot" else ()
    plain = lines(format, ["0", "1"] * 50)
    out = tmp_path / "run"
    expected = report(*plain, *slots, "--out", out)["fingerprint"]
    for spelling in (["-1", "+1"], ["0.0", "1.0"], ["false", "TRUE"]):
        assert report(*lines(format, spelling * 50), *slots)["fingerprint"] == expected
    status, _, error = run("train", *lines(format, ["0", "1", "2"]), *slots)
    assert (status, f"line {3 + (format == 'csv')}, slot" in error) == (1, True)
    status, scores, _ = run("predict", out, lines(format, [None] * 100)[0])
    assert (status, scores) == run("predict", out, plain[0])[:2]
    assert float(scores.split()[0]) < 0.5 < float(scores.split()[1])


def test_a_feed_description_gives_slots_and_runs_nothing(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert boxps.read_feed_description(write("\ufeff" + FEED.replace("\n", "\r\n"))) == SLOTS
    unmarked = boxps.read_feed_description(write(FEED.replace("true", "false")))
    assert all(slot.used for slot in unmarked)
    clicks = write("1 1 0 2 0 0 1 7\n")
    job = Job.from_toml(write(f"files = '{clicks.name}'\nslots = '{write(FEED).name}'"))
    assert (run_job(job).train.records, (tmp_path / "never").exists()) == (1, False)
    for text, cause in [
        (FEED[:-9], "not a feed"),
        ("", "no multi"),
        (FEED.replace("float", "int"), "'int'"),
    ]:
        with pytest.raises(ValueError, match=cause):
            boxps.read_feed_description(write(text))


def test_a_name_that_tells_no_format_asks_for_one(run, write):
    assert "name it with --format" in run("train", write("label,a\n1,x\n", ".txt"))[2]
    assert "--format" in run("train", write("", ".csv"), write("", ".svm"))[2]
    assert "--slots" in run("train", write("1 1\n"), "--format", "multislot")[2]
    assert "in the libffm format" in run("train", write("1 5:1\n"), "--format", "libffm")[2]
