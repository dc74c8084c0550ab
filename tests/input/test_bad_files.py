"""Input that is wrong from start to end gets one short message, before much of it is in memory."""

import sys
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

import boxps
from boxps import DataError, Slot
from helpers import bags, keyed, run_python

pytestmark = pytest.mark.cpu_only

SLOTS = [Slot("label", "float32", dense=1), Slot("features")]
HEADER = b"label,features\n"
SHORT = 400


@pytest.fixture
def bomb(write):
    """A small file that expands to a start and gigabytes of one piece. Its end is cut off, so a
    reader that gets there fails with another message."""

    def write_bomb(start, piece):
        frame = pa.compress(piece * ((16 << 20) // len(piece)), "zstd", True)
        return write(pa.compress(start, "zstd", True) + frame * 80 + frame[:-1])

    return write_bomb


@pytest.mark.parametrize("format", ["csv", "multislot", "criteo", "libsvm", "slot:value"])
@pytest.mark.parametrize(
    ("piece", "strict", "skipping"),
    [
        (b"x" * 2000 + b" x\n", "line [12]", r"(\d+) of the first \1 lines are bad"),
        (b"x", "line [12]: the line is longer than", "a line has not ended after 1 GiB"),
    ],
    ids=["bad lines", "one line"],
)
def test_an_endless_bad_file_ends_its_load(read, bomb, format, piece, strict, skipping):
    path = bomb(HEADER if format == "csv" else b"", piece)
    slots = SLOTS[:1] if format == "criteo" else SLOTS
    for skips, message in ((False, strict), (True, skipping)):
        with pytest.raises(DataError, match=message) as raised:
            read(path, format=format, use_var=slots, label="label", skip_bad_lines=skips)
        assert len(str(raised.value).replace(str(path), "")) < SHORT


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_millions_of_bad_rows_take_little_memory(bomb):
    script = """
        import sys, boxps, pyarrow.csv, pyarrow.compute

        def peak():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10

        data, before = boxps.BoxPSDataset(boxps.BoxWrapper(0, threads=2)), peak()
        for path in sys.argv[1:]:
            data.update_settings(filelist=[path], format="csv", skip_bad_lines=True)
            try:
                data.load_into_memory()
            except boxps.DataError as error:
                print(str(error).partition(" lines")[0])
        print(peak() - before)
    """
    paths = bomb(HEADER, b"x\n"), bomb(HEADER + b'1,"open\n', b"x\n")
    *messages, megabytes = run_python(script, *paths).splitlines()
    assert messages == ["1048575 of the first 1048575"] * 2
    assert int(megabytes) < 200


def test_runs_of_bad_rows_are_counted_in_the_pass_of_the_next_record(box, write):
    runs = [0, 3, 400_000, 1, 7]
    text = "".join(
        '"a,""b",c,d\n' * (run // 2) + "x\n" * (run - run // 2) + "1,a\n" for run in runs
    )
    data = boxps.BoxPSDataset(box)
    data.set_filelist([write("label,a\n" + text, ".csv")])
    data.set_skip_bad_lines(True, max_share=1)
    reports = [data.load_report for _ in data.passes(1)]
    assert [report.skipped_lines for report in reports] == runs
    assert [example.split(", ", 1)[1] for example in reports[1].skipped_examples[:2]] == [
        "line 3: it has 3 cell(s), and the header has 2",
        "line 4: it has 1 cell(s), and the header has 2",
    ]


def test_the_rows_that_are_buffered_behind_a_stray_quote_all_arrive(box, write):
    path = write('a\n"open\n' + "x\n" * 600_000 + "last", ".csv")
    data = boxps.BoxPSDataset(box)
    data.update_settings(filelist=[path], skip_bad_lines=True, batch_size=600_000)
    data.load_into_memory()
    data.begin_pass()
    _, last = data
    assert (data.load_report.skipped_lines, bags(last["a"])) == (1, keyed("a", "last"))


@pytest.mark.parametrize(
    ("format", "piece", "count", "message"),
    [
        ("slot:value", "s{}:1\n", 100_001, "more than 100,000 slots"),
        ("csv", "c{},", 100_001, "more than 100,000 slots"),
        ("csv", "column{},", 300_000, "too long for a header"),
    ],
)
def test_garbage_is_not_taken_for_slots(read, write, format, piece, count, message):
    with pytest.raises(DataError, match=message):
        read(write("".join(map(piece.format, range(count)))), format=format)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_only_the_end_of_a_command_s_stderr_is_kept(read, write):
    size = "stat -Lc 'kept %s' /proc/$$/fd/2"
    command = f"yes bad | head -c 5000000 >&2; seq 99999; {size} >&2; exit 1"
    with pytest.raises(DataError, match=r"bad\\nkept \d{1,6}\"$"):
        read(write(""), use_var=SLOTS, pipe_command=command, skip_bad_lines=True, max_bad_share=1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("multi_slot_desc {" + "a {" * 100_000, "nested too deeply"),
        ('multi_slot_desc { slots { name: "' + "x" * 100_000, "1:33"),
        ("multi_slot_desc { slots { type: 'float' " + "shape: 99 " * 99 + "}}", "99 dimensions"),
        (Path("/dev/zero"), "larger than 4 MiB"),
    ],
    ids=["deep", "open quote", "shape", "endless"],
)
def test_a_malformed_feed_description_gets_a_short_message(write, text, message):
    path = text if isinstance(text, Path) else write(text)
    with pytest.raises(ValueError, match=message) as raised:
        boxps.read_feed_description(path)
    assert len(str(raised.value).replace(str(path), "")) < SHORT


def test_lists_that_are_nested_without_end_are_refused(read):
    itself = []
    itself += [itself, {"a": itself}]
    column = pd.Series([None], dtype=object)
    column.array[0] = itself
    for source in ({"a": [itself]}, {"a": column.to_numpy()}, column.to_frame("a")):
        with pytest.raises(DataError, match="column 'a': it is nested too deeply"):
            read(source)
