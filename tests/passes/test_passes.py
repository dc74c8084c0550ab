import datetime
import sys
import textwrap
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import boxps
from boxps import StateError
from helpers import (
    bags,
    column,
    multislot_text,
    random_records,
    run_python,
    sweep,
    train,
    wait_until,
)

pytestmark = pytest.mark.device

RECORDS = [[[n], [n + 100]] for n in range(1, 11)]


def test_calls_out_of_order_say_what_to_call(box, dataset):
    data = dataset(box, RECORDS, load=False)
    for call, advice in [
        (data.begin_pass, "load_into_memory"),
        (data.local_shuffle, "load_into_memory"),
        (data.wait_preload_done, "preload_into_memory"),
        (data.end_pass, "begin_pass"),
        (boxps.BoxPSDataset(box).load_into_memory, "set_filelist"),
    ]:
        with pytest.raises(StateError, match=advice):
            call()
    data.preload_into_memory()
    for call in (data.begin_pass, data.load_into_memory, data.preload_into_memory):
        with pytest.raises(StateError, match="wait_preload_done"):
            call()
    data.wait_preload_done()
    with pytest.raises(StateError, match="preload_into_memory"):
        data.wait_preload_done()
    with pytest.raises(StateError, match="begin_pass"):
        iter(data)
    data.begin_pass()
    other = dataset(box, RECORDS)
    for call in (data.begin_pass, data.load_into_memory, data.release_memory, other.begin_pass):
        with pytest.raises(StateError, match="end_pass"):
            call()
    with pytest.raises(StateError, match="begin_pass"):
        other.end_pass()
    assert [len(batch) for batch in data] == [len(batch) for batch in data] == [10]
    data.end_pass()
    assert column(other, "a") == column(data, "a") == [record[0] for record in RECORDS]


def test_table_calls_wait_for_the_end_of_the_pass_but_not_for_a_preload(box, dataset, pipe):
    table, data = box.table, dataset(box, RECORDS)
    calls = [
        lambda: table.pull([1]),
        lambda: table.push([1], np.ones((1, 5))),
        lambda: table.remove([1]),
        table.to_arrow,
        table.fingerprint,
    ]
    data.begin_pass()
    sweep(box, data)
    for call in calls:
        with pytest.raises(StateError, match="pass is open"):
            call()
    assert len(table) == table.stats()["keys"] == 20
    data.end_pass()
    data.set_filelist([pipe])
    data.preload_into_memory()
    with pipe.open("w"):
        for call in calls:
            call()
    data.wait_preload_done()
    assert len(table) == 19


def test_a_batch_belongs_to_one_pass_of_one_wrapper(box, dataset):
    data = dataset(box, RECORDS, batch_size=4)
    data.begin_pass()
    batches = iter(data)
    batch = next(batches)
    with pytest.raises(StateError, match="another BoxWrapper"):
        boxps.BoxWrapper(4, 0).pull(batch)
    data.end_pass()
    data.begin_pass()
    for call in (
        lambda: box.pull(batch),
        lambda: box.push(batch, np.zeros((4, 2, 7))),
        lambda: batch["a"],
        lambda: next(batches),
    ):
        with pytest.raises(StateError, match="has ended"):
            call()


def test_a_preload_parses_and_feeds_while_a_pass_trains(box, dataset, pipe):
    current, following = dataset(box, RECORDS), dataset(box, pipe, load=False)
    current.begin_pass()
    following.preload_into_memory()
    with pipe.open("w") as writer:
        # Far more than a pipe holds, so this returns only if it is being read.
        writer.write(multislot_text([[[n], []] for n in range(1000, 101_000)]))
        sweep(box, current)
    wait_until(lambda: box.table.stats()["reserved_rows"] == 100_000)
    current.end_pass()
    following.wait_preload_done()
    assert (following.get_memory_data_size(), len(box.table)) == (100_000, 20)


def test_loading_again_replaces_the_records(box, dataset, write):
    data = dataset(box, RECORDS)
    data.set_filelist([write("1 77 0\n")])
    data.load_into_memory()
    assert box.table.stats()["reserved_rows"] == 1
    assert column(data, "a") == [[77]]
    data.release_memory()
    assert data.get_memory_data_size() == 0


def test_an_empty_dataset_is_a_pass_without_batches(box, dataset):
    data = dataset(box, "\n\n")
    data.local_shuffle()
    assert column(data, "a") == []


def test_removing_a_held_key_is_as_if_it_had_been_removed_before_the_feed(dataset):
    def fingerprint(remove_first):
        box = boxps.BoxWrapper(4, 0, config=boxps.Config(embedx_threshold=0.1))
        train(box, dataset(box, RECORDS, batch_size=2))
        if remove_first:
            box.table.remove([3, 104])
        data = dataset(box, RECORDS * 2, batch_size=2)
        if not remove_first:
            assert box.table.remove([3, 104]) == 2
        box.table.push(range(500, 1500), np.ones((1000, 5)))
        train(box, data)
        return box.table.fingerprint()

    assert fingerprint(True) == fingerprint(False)


def test_shuffles_are_seeded_and_keep_records_whole(box, dataset):
    records = random_records(0, 500)
    data = dataset(box, records, batch_size=64)

    def order(seed=None):
        data.local_shuffle(seed=seed)
        return [list(record) for record in zip(column(data, "a"), column(data, "b"), strict=True)]

    first, second = order(), order()
    assert sorted(first) == sorted(records)
    assert records != first != second
    assert order(5) == order(5) != order(6)
    data.load_into_memory()
    assert order() == first


def test_shuffles_are_uniform(box, dataset):
    data, orders = dataset(box, RECORDS[:3]), Counter()
    data.begin_pass()
    for seed in range(3000):
        data.local_shuffle(seed=seed)
        orders[tuple(next(iter(data))["a"].values)] += 1
    assert len(orders) == 6
    assert all(420 < count < 580 for count in orders.values())


def test_boxps_drives_its_dataset_and_the_date_takes_effect_at_begin_pass(box, dataset):
    data = dataset(box, RECORDS, load=False)
    driver = boxps.BoxPS(data)
    driver.set_date(2026, 1, 31)
    driver.preload_into_memory()
    driver.wait_feed_pass_done()
    assert (box.date, data.get_memory_data_size()) == (None, 10)
    driver.begin_pass()
    data.set_date("20260201")
    assert box.date == datetime.date(2026, 1, 31)
    driver.end_pass(False)
    driver.load_into_memory()
    data.begin_pass()
    assert box.date == datetime.date(2026, 2, 1)
    for bad in ("20260230", "2026-01-01", "2026011"):
        with pytest.raises(ValueError, match=bad):
            data.set_date(bad)


def test_feed_pass_creates_no_key(box):
    box.feed_pass(20454, [1, 2**64 - 1])
    assert box.table.stats()["reserved_rows"] == len(box.table) == 0
    with pytest.raises(TypeError, match="keys"):
        box.feed_pass("20260101", [0.5])


@pytest.mark.parametrize("ending", ["finalize", "delete"])
def test_an_abandoned_pass_keeps_its_updates_and_frees_the_table(box, dataset, ending):
    data = dataset(box, RECORDS)
    data.begin_pass()
    sweep(box, data)
    if ending == "delete":
        del data
    else:
        box.finalize()
        for call in (data.begin_pass, data.load_into_memory, lambda: box.set_test_mode(True)):
            with pytest.raises(StateError, match="finalized"):
                call()
    assert box.table.pull([1])[0, 0] == 1


def test_a_dataset_without_a_wrapper_binds_to_the_only_open_one(write):
    script = """
        import sys, boxps
        def load():
            data = boxps.DatasetFactory().create_dataset("BoxPSDataset")
            data.set_use_var([boxps.Slot("a")])
            data.set_filelist(sys.argv[1:])
            data.load_into_memory()
            return data
        first = load()
        first.begin_pass()
        print(first.box.pull(next(iter(first))).shape, load().box is first.box)
        second = boxps.BoxWrapper(2, 0)
        try:
            load()
        except boxps.StateError:
            first.box.finalize()
            print(load().box is second)
    """
    assert run_python(script, write("1 5\n")) == "(1, 1, 11) True\nTrue\n"
    with pytest.raises(ValueError, match="QueueDataset"):
        boxps.DatasetFactory().create_dataset("QueueDataset")


@pytest.mark.parametrize(("rows", "sizes"), [(4, [4, 4, 2]), (5, [5, 5]), (99, [10])])
def test_a_stream_is_cut_into_passes_of_equal_size(box, dataset, rows, sizes):
    data, seen = dataset(box, RECORDS, load=False), []
    for _ in data.passes(rows):
        seen.append([bag for batch in data for bag in bags(batch["a"])])
    assert [len(part) for part in seen] == sizes
    assert [bag for part in seen for bag in part] == [record[0] for record in RECORDS]
    assert data.get_memory_data_size() == box.table.stats()["reserved_rows"] == 0


def test_a_stream_reads_no_further_than_it_needs_and_can_be_left(write, pipe):
    script = """
        import os, sys, threading, boxps
        def write_for_ever():
            writer = os.open(sys.argv[1], os.O_WRONLY)
            try:
                while True:
                    os.write(writer, b"1 5\\n" * 1000)
            except BrokenPipeError:
                pass
        writer = threading.Thread(target=write_for_ever)
        writer.start()
        data = boxps.BoxPSDataset(boxps.BoxWrapper())
        data.set_use_var([boxps.Slot("a")])
        data.set_filelist(sys.argv[1:])
        for number, _ in enumerate(data.passes(100_000)):
            if number == 20:
                break
        writer.join()
        print(data.get_memory_data_size(), data.box.table.pull([5]).any())
    """
    assert run_python(script, pipe) == "0 False\n"


@pytest.fixture
def measure_memory(monkeypatch):
    """Runs a script on a file in a new process, and returns the rows of numbers that it prints."""
    # Otherwise glibc raises it as blocks are freed, and then keeps tens of MB of them by chance.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(128 << 10))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=":")
    prelude = """
        import sys
        from helpers import resident_bytes, train
        def load(box, batch_size):
            data = boxps.BoxPSDataset(box)
            data.set_use_var([boxps.Slot("a"), boxps.Slot("b")])
            data.update_settings(filelist=sys.argv[1:], batch_size=batch_size)
            data.load_into_memory()
            return data
    """

    def measure(script, path):
        printed = run_python(textwrap.dedent(prelude) + textwrap.dedent(script), path)
        return np.loadtxt(printed.splitlines(), ndmin=2)

    return measure


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.heavy
def test_released_records_and_repeated_passes_leave_no_memory_behind(write, measure_memory):
    script = """
        data = load(boxps.BoxWrapper(4, 0, threads=2), batch_size=4096)
        for _ in range(8):
            train(data.box, data)
            loaded = resident_bytes()
            data.release_memory()
            print(loaded, resident_bytes())
            data.load_into_memory()
    """
    loaded, released = measure_memory(script, write(("20 " + "7 " * 20 + "0\n") * 300_000)).T
    assert min(loaded - released) > 300_000 * 20 * 8
    # A leak of one byte for each key of a pass would make 36 MB.
    assert released[-1] - released[1] < 8e6


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.heavy
def test_scoring_unseen_keys_commits_no_rows(write, measure_memory):
    script = """
        box = boxps.BoxWrapper(1024, 0)
        box.set_test_mode(True)
        data = load(box, batch_size=100)
        before = resident_bytes()
        train(box, data)
        print(before, resident_bytes())
    """
    text = multislot_text([[key], []] for key in range(1, 100_001))
    ((before, after),) = measure_memory(script, write(text))
    assert after - before < 100_000 * 4096 / 10


def test_an_abandoned_stream_leaves_later_work_alone(box, dataset):
    data = dataset(box, RECORDS, load=False)
    stream = data.passes(2)
    next(stream)
    data.end_pass()
    data.load_into_memory()
    data.begin_pass()
    with pytest.raises(StateError, match="loaded anew"):
        next(stream)
    assert [len(batch) for batch in data] == [10]


def test_a_cancelled_load_of_a_pipe_takes_nothing_from_the_next(box, dataset, pipe):
    data = dataset(box, pipe, load=False)
    data.preload_into_memory()
    # Opening for both keeps the pipe alive while it has no other reader.
    with pipe.open("r+b", buffering=0), pipe.open("w") as writer:
        time.sleep(0.05)
        data.release_memory()
        data.preload_into_memory()
        writer.write("1 5 1 66\n" * 200_000)
    data.wait_preload_done()
    assert data.get_memory_data_size() == 200_000


def test_an_index_that_grew_for_more_keys_than_came_shrinks_back():
    keys = np.arange(1, 400_001)

    def ram_bytes(repeats):
        box = boxps.BoxWrapper(0, threads=1)
        data = boxps.BoxPSDataset(box)
        data.set_use_var([boxps.Slot("a")])
        data.set_arrow(pa.table({"a": np.concatenate([keys, np.ones(repeats, np.int64)])}))
        data.load_into_memory()
        return box.table.stats()["ram_bytes"]

    # An index may have a third more than its 16 bytes a key. The guess here is twice the keys.
    assert ram_bytes(2_000_000) - ram_bytes(0) < 7 * len(keys)
