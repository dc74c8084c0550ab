"""Compression, folders and globs, and commands in front of a table."""

import gzip
import os
import signal
import subprocess
import sys
import threading

import pyarrow as pa
import pytest

import boxps
from boxps import DataError
from helpers import keyed, wait_until

pytestmark = pytest.mark.cpu_only

TEXT = ("label,a\n" + "".join(f"{n % 2},{n * n % 89}\n" for n in range(5000))).encode()
COMPRESSORS = {".gz": gzip.compress, ".zst": lambda text: pa.compress(text, "zstd", True)}


@pytest.mark.parametrize("extension", COMPRESSORS)
def test_compressed_files_of_many_members_are_whole_or_an_error(read, write, extension):
    compress = COMPRESSORS[extension]
    expected = read(write(TEXT, ".csv"))
    packed = compress(TEXT[:1001]) + compress(TEXT[1001:])
    assert read(write(packed, f".csv{extension}")) == expected
    assert read(write(packed), format="csv") == expected
    for length in (0, 3, 20, len(packed) - 100, len(packed) - 1):
        with pytest.raises(DataError, match="cut short"):
            read(write(packed[:length], f".csv{extension}"), skip_bad_lines=True)


def test_folders_and_globs_give_their_data_files_in_name_order(read, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hidden = ["_SUCCESS", ".a.csv.crc", "_temporary/x.csv", "day=1/.y.csv", "day=1_$folder$"]
    for name in ["day=2/a.csv", "day=1/b.csv", "day=1/a.csv", "[z].csv", *hidden]:
        (tmp_path / "logs" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "logs" / name).write_text(f"a\n{name}\n")
    everything = ["[z].csv", "day=1/a.csv", "day=1/b.csv", "day=2/a.csv"]
    for pattern, names in {
        "logs": everything,
        "l?gs/*": everything,
        f"file://{tmp_path}/logs/": everything,
        "logs/**/*.csv": everything,
        "logs/day=*/a.csv": everything[1::2],
        "logs/[z].csv": everything[:1],
        "logs/_temp*": ["_temporary/x.csv"],
    }.items():
        assert read(pattern)["a"] == keyed("a", *names), pattern
    with pytest.raises(FileNotFoundError, match=r"logs/\*.tsv"):
        read("logs/*.tsv")


def test_a_pipe_loses_nothing_to_the_search_for_its_header(read, write, pipe):
    writer = threading.Thread(target=pipe.write_bytes, args=[TEXT])
    writer.start()
    expected = read(write(TEXT, ".csv"))
    assert read(pipe, format="csv") == expected
    writer.join()


def test_the_command_runs_once_a_file_and_never_sees_its_name(report, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "a b; $(touch hacked) '.csv"
    path.write_bytes(TEXT.upper())
    command = ("--pipe-command", "echo >> runs; tr A-Z a-z")
    assert report(path, path, *command, "--out", "run")["rows"] == 10_000
    assert ((tmp_path / "runs").read_text(), (tmp_path / "hacked").exists()) == ("\n\n", False)
    assert not any(b"A-Z" in file.read_bytes() for file in (tmp_path / "run").iterdir())
    assert "pipe_command" in run("train", path, path, "--out", "run")[2]
    status, _, error = run("train", path, "--pipe-command", "cat; echo oops >&2; exit 3")
    assert (status, "exit status: 3" in error, "oops" in error) == (1, True, True)


def test_a_file_that_is_mended_after_an_error_is_read_anew(box, write):
    data = boxps.BoxPSDataset(box)
    path = write("y,a\n1,x\n", ".csv")
    data.update_settings(filelist=[path], label="label", pipe_command="tr A-Z a-z")
    with pytest.raises(DataError, match="no label"):
        data.load_into_memory()
    path.write_bytes(TEXT)
    data.load_into_memory()
    assert data.get_memory_data_size() == 5000


def test_sigterm_ends_the_command_too(write, tmp_path):
    note = tmp_path / "pid"
    filter = f"echo $$ > {note}; exec sleep 600"
    command = [
        sys.executable,
        "-m",
        "boxps",
        "train",
        write(TEXT, ".csv"),
        "--pipe-command",
        filter,
    ]
    with subprocess.Popen(command) as process:
        wait_until(lambda: note.exists() and note.read_text())
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    with pytest.raises(ProcessLookupError):
        os.kill(int(note.read_text()), 0)


def test_a_load_that_is_stuck_in_its_source_can_be_cancelled(box):
    def batches():
        is_stuck.set()
        may_go_on.wait()
        yield from ()

    is_stuck = threading.Event()
    may_go_on = threading.Event()
    data = boxps.BoxPSDataset(box)
    data.set_arrow(pa.RecordBatchReader.from_batches(pa.schema({"a": pa.int8()}), batches()))
    data.preload_into_memory()
    is_stuck.wait()
    canceller = threading.Thread(target=data.release_memory)
    canceller.start()
    canceller.join(30)
    was_stuck = canceller.is_alive()
    may_go_on.set()
    assert not was_stuck


def test_the_output_folder_cannot_be_within_the_input(run, write, tmp_path):
    write(TEXT, ".csv")
    assert "would be read as input" in run("train", tmp_path, "--out", tmp_path / "run")[2]
    assert [run("train", tmp_path, "--out", tmp_path / "_run")[0] for _ in range(2)] == [0, 0]
