import json
import re

import numpy as np
import pytest

import boxps
from boxps import Slot
from helpers import GOLDEN, bags, column, multislot_text, random_records


def test_matches_paddle(box, dataset):
    recorded = json.loads((GOLDEN / "multislot.json").read_text())
    dtypes = {"uint64": "uint64", "float": "float32"}
    slots = [Slot(s["name"], dtypes[s["type"]], s.get("dim")) for s in recorded["slots"]]
    data = dataset(box, GOLDEN / "multislot.txt", slots, recorded["batch_size"])
    assert data.get_memory_data_size() == recorded["records"]
    data.begin_pass()
    for batch, expected in zip(data, recorded["batches"], strict=True):
        for slot in slots:
            ours = batch[slot.name]
            theirs = expected[slot.name]
            values = np.array(theirs["values"]).astype(slot.dtype)
            if slot.dense:
                np.testing.assert_array_equal(ours, values.reshape(theirs["shape"]), strict=True)
            else:
                padded = bags(boxps.Ragged(values, theirs["offsets"]))
                assert bags(ours) == [[] if bag == [0] else bag for bag in padded]
                assert ours.values.dtype == slot.dtype


def test_paddles_own_sample_loads(box, dataset, real_data):
    folder = real_data / "paddle" / "multislot"
    names = re.findall(r'    name: "(.*)"', (folder / "pslib_demo_data_feed.prototxt").read_text())
    data = dataset(box, folder / "pslib_demo_part-0000", names)
    columns = [column(data, name) for name in names]
    lines = (folder / "pslib_demo_part-0000").read_text().splitlines()
    assert (len(names), data.get_memory_data_size()) == (102, len(lines))
    records = [[bag or [0] for bag in record] for record in zip(*columns, strict=True)]
    assert multislot_text(records).splitlines() == [line.strip() for line in lines]


@pytest.mark.parametrize(
    "text",
    [
        "0 1 9\n2 5 -1 1 7\n",
        "0 1 9\r\n2 5 -1 1 7\r\n",
        "\ufeff0 1 9\n2 5 -1 1 7",
        "\n \n1 0 1 9 \n\r\n\t\n 2\t5  18446744073709551615 \t 2 0 +07\n\n",
    ],
)
def test_text_as_people_save_it(box, dataset, text):
    data = dataset(box, text)
    assert (column(data, "a"), column(data, "b")) == ([[], [5, 2**64 - 1]], [[9], [7]])


def test_padding_can_be_kept(box, dataset):
    data = dataset(box, "2 0 5 2 0 1e-6\n", ["a", Slot("w", "float32")])
    assert (column(data, "a"), column(data, "w")) == ([[5]], [[]])
    data.set_drop_padding(False)
    data.load_into_memory()
    assert (column(data, "a"), column(data, "w")) == ([[0, 5]], [[0, np.float32(1e-6)]])


def test_an_unused_slot_is_skipped_whole(box, dataset):
    data = dataset(box, "3 x y z 1 5\n", [Slot("skipped", used=False), "a"])
    data.begin_pass()
    (batch,) = data
    assert (bags(batch["a"]), batch.keys(), "skipped" in batch) == ([[5]], ["a"], False)
    with pytest.raises(KeyError, match="not a used slot"):
        batch["skipped"]


@pytest.mark.parametrize(
    ("line", "slot", "cause"),
    [
        ("2 5", "a", "count is 2, but the line has only 1 more"),
        ("999999999999 1", "a", "count is 999999999999"),
        ("18446744073709551615 1 1 0.5", "a", "count is 18446744073709551615"),
        ("-1 5 1 0.5", "a", "expected a count of values, found '-1'"),
        ("1 18446744073709551616 1 0.5", "a", "does not fit in 64 bits"),
        ("1 1.0 1 0.5", "a", "'1.0' is not an integer"),
        ("1 5\x1b[0m 1 0.5", "a", r"'5\\x1b\[0m' is not an integer"),
        ("1 5", "x", "ends before this slot"),
        ("1 5 2 0.5 0.5", "x", "declared dense=1"),
        ("1 5 1 nan", "x", "'nan' is not a finite float32"),
        ("1 5 1 1e39", "x", "not a finite float32"),
        ("1 5 1 0.5 1 6 1 0.5", "x", "follows the last slot"),
        ("1 5 1 0.5\r1 6 1 0.5", "x", "follows the last slot"),
    ],
)
def test_a_bad_line_is_named(box, dataset, line, slot, cause):
    with pytest.raises(boxps.DataError, match=cause) as caught:
        dataset(box, f"1 1 1 1\n\n{line}\n1 1 1 1\n", ["a", Slot("x", "float32", dense=1)])
    error = caught.value
    assert (error.line, error.slot) == (3, slot)
    assert str(error).startswith(f"{error.file}, line 3, slot '{slot}': ")


@pytest.mark.parametrize("threads", [1, 5])
def test_one_big_file_and_many_small_ones_keep_their_order(dataset, write, threads):
    records = random_records(0, 150_000, keys=10**18)
    data = dataset(boxps.BoxWrapper(threads=threads), records, load=False)
    small = [write(multislot_text(records[n : n + 100])) for n in range(0, 10_000, 100)]
    data.set_filelist([*small, write(""), write(multislot_text(records[10_000:]))])
    data.load_into_memory()
    assert column(data, "b") == [record[1] for record in records]


def test_a_file_that_cannot_be_read_is_named(box, dataset, tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        dataset(box, tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match="no data files"):
        dataset(box, tmp_path)
