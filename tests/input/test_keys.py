import re

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from xxhash import xxh3_64_intdigest

import boxps
from helpers import column

pytestmark = pytest.mark.cpu_only

CRITEO_SLOTS = [f"i{n}" for n in range(1, 14)] + [f"c{n}" for n in range(1, 27)]


def key_of(space, text):
    cell = text.encode().strip(b" \t\n\r\f")
    if re.fullmatch(rb"-?(0|[1-9][0-9]*)\.0+", cell):
        cell = cell.split(b".")[0]
    return xxh3_64_intdigest(cell, xxh3_64_intdigest(space.strip().encode().lower()))


def criteo_keys(line):
    keys = []
    cells = [*line.split("\t"), *[""] * 40][1:40]
    for name, cell in zip(CRITEO_SLOTS, cells, strict=True):
        value = int(cell.split(".")[0]) if name[0] == "i" and cell.strip() else 0
        keys.append(key_of(name, f"log2:{value.bit_length() - 1}" if value > 2 else cell))
    return keys


def criteo_dataset(box, path):
    data = boxps.BoxPSDataset(box)
    data.set_format("criteo")
    data.set_filelist([path])
    data.set_batch_size(4096)
    return data


def keys_by_record(data):
    return np.hstack([np.array(column(data, name), np.uint64) for name in CRITEO_SLOTS]).tolist()


def test_the_rule_is_pinned():
    pinned = {
        "": 15129626078884700324,
        "7": 8098538636854032550,
        "log2:5": 6441291109480981094,
        "naïve": 4866109672052067985,
    }
    assert boxps.hash_keys("item", list(pinned)).tolist() == list(pinned.values())


@given(st.text("aZ _É", max_size=5), st.lists(st.text(" \t-.001e7aé", max_size=6) | st.text()))
def test_text_follows_the_rule(space, texts):
    assert boxps.hash_keys(space, texts).tolist() == [key_of(space, text) for text in texts]


@pytest.mark.parametrize(
    ("values", "texts"),
    [
        (np.array([7, -7, 0], np.int8), ["7", "-7", "0"]),
        (np.array([2**64 - 1], np.uint64), [str(2**64 - 1)]),
        (np.array([7.0, np.nan, -1e15]), ["7", "", "-1000000000000000"]),
        (torch.tensor([7, -(2**62)]), ["7", str(-(2**62))]),
        (np.array(["a", "b "]), ["a", "b"]),
        ([True, False, None], ["true", "false", ""]),
        ([b"a", None], ["a", ""]),
        ([7, "x", 7.0, None, 2**70, True], ["7", "x", "7", "", str(2**70), "true"]),
        ([2.0, True], ["2", "true"]),
        (pa.array(["skip", "a", None, "b"]).slice(1), ["a", "", "b"]),
        (pa.array(["a", None, "a"]).dictionary_encode(), ["a", "", "a"]),
        (pa.chunked_array([[1], [2, None]]), ["1", "2", ""]),
    ],
)
def test_typed_values_hash_as_their_text(values, texts):
    assert boxps.hash_keys("s", values).tolist() == [key_of("s", text) for text in texts]


@pytest.mark.parametrize(
    "values", [[0.5], [np.inf], [2.0**53], np.float32([2**24]), np.array([1], "M8[s]"), [[1]]]
)
def test_values_that_are_not_ids_are_refused(values):
    with pytest.raises(boxps.DataError):
        boxps.hash_keys("s", values)


integers = st.integers(-5, 5) | st.integers(0, 2**64 - 1)
integer_cells = st.just("") | st.tuples(integers, st.sampled_from(["", "", ".0", " "])).map(
    lambda parts: f"{parts[0]}{parts[1]}"
)
lines = st.tuples(
    st.sampled_from(["0", "1", "1.0"]),
    st.lists(integer_cells, min_size=13, max_size=13),
    st.lists(st.text("01.e7 é", max_size=4), max_size=26),
).map(lambda parts: "\t".join([parts[0], *parts[1], *parts[2]]))


@given(
    st.lists(lines, min_size=1, max_size=5), st.sampled_from(["\n", "\r\n", "\n\n"]), st.booleans()
)
def test_criteo_values_follow_the_rule_however_the_file_was_saved(box, write, lines, end, strip):
    text = end.join(line.rstrip("\t") if strip else line for line in lines)
    data = criteo_dataset(box, write("\ufeff" + text if strip else text + end))
    data.load_into_memory()
    assert keys_by_record(data) == [criteo_keys(line) for line in lines]
    assert column(data, "label") == [[int(line[0])] for line in lines]


def test_criteo_columns_can_be_picked_and_share_a_key_space(box, write):
    data = criteo_dataset(box, write("1\t40" + "\t" * 13 + "x\tx\n"))
    picked = [boxps.Slot("c2", key_space="c1"), boxps.Slot("C1"), boxps.Slot("label", dense=1)]
    data.set_use_var(picked)
    data.load_into_memory()
    assert column(data, "c2") == column(data, "C1") == [[key_of("c1", "x")]]
    assert column(data, "label") == [[1]]
    data.set_use_var([boxps.Slot("c27")])
    with pytest.raises(ValueError, match="c27"):
        data.load_into_memory()


@pytest.mark.parametrize(
    ("line", "slot", "cause"),
    [
        ("label\tI1", "label", "without a header"),
        ("\t5\t6", "label", "not a label"),
        ("2\t5", "label", "not a label"),
        ("1,5,6", "label", "and a tab"),
        ("1\t5\t1.5", "i2", "'1.5' is not an integer"),
        ("1\t5\t\t68fd1e64", "i3", "not an integer"),
        ("1" + "\t" * 14 + '"ab"', "c1", "is quoted"),
        ("1\t5\r0\t6", "i1", "carriage return"),
        ("1" + "\t1" * 41, None, "42 fields"),
    ],
)
def test_a_bad_criteo_line_is_named(box, write, line, slot, cause):
    with pytest.raises(boxps.DataError, match=cause) as caught:
        criteo_dataset(box, write(f"0\t1\n\n{line}\n")).load_into_memory()
    assert (caught.value.line, caught.value.slot) == (3, slot)


@pytest.mark.parametrize("name", ["criteo_merged.tsv", "variants/ragged_1k.tsv"])
def test_real_criteo_logs_follow_the_rule(box, real_data, name):
    path = real_data / "criteo" / name
    data = criteo_dataset(box, path)
    data.load_into_memory()
    assert keys_by_record(data) == [criteo_keys(line) for line in path.read_text().splitlines()]
