"""One section for each promise in `docs/guarantees.md`."""

import itertools
import sys
import threading

import numpy as np
import pytest

import boxps
from boxps import optim
from boxps.trainer import Trainer
from helpers import multislot_text, random_records, run_python, sweep, train

SIMD_PATHS = ["portable", "avx2", "avx512"]
RULES = [optim.AdaGrad, optim.StdAdaGrad, optim.Adam, optim.SharedAdam, optim.SGD, optim.Ftrl]
RULES += [optim.RowWiseAdaGrad]
DAYS = [multislot_text(random_records(day, 12_000)) for day in range(3)]


def use_simd(monkeypatch, path):
    monkeypatch.setenv("BOXPS_SIMD", path)
    try:
        assert path in repr(boxps.BoxWrapper())
    except boxps.DeviceError:
        pytest.skip(f"this processor has no {path}")


def train_days(dataset, *, dims=(16, 0), threads=2, preload=False, **settings):
    box = boxps.BoxWrapper(*dims, config=boxps.Config(**settings), threads=threads)
    days = [dataset(box, day, batch_size=5000, load=False) for day in DAYS]
    days[0].load_into_memory()
    for data, following in zip(days, [*days[1:], None], strict=True):
        data.local_shuffle()
        data.begin_pass()
        if following and preload:
            following.preload_into_memory()
        sweep(box, data)
        data.end_pass()
        if following:
            following.wait_preload_done() if preload else following.load_into_memory()
    return box.table.fingerprint()


# Same input and seed, same bits.


@pytest.mark.parametrize("threshold", [0, 2])
@pytest.mark.device
def test_threads_and_preloading_change_no_bit_but_the_seed_does(dataset, threshold):
    fingerprints = {
        train_days(dataset, threads=threads, preload=preload, embedx_threshold=threshold)
        for threads, preload in itertools.product([1, 2, 7], [False, True])
    }
    assert len(fingerprints) == 1
    assert train_days(dataset, seed=1, embedx_threshold=threshold) not in fingerprints


@pytest.mark.parametrize("dims", [(8, 0), (16, 0), (37, 5)])
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("path", SIMD_PATHS[1:])
def test_every_simd_path_gives_the_portable_bits(dataset, monkeypatch, path, rule, dims):
    use_simd(monkeypatch, path)
    fast = train_days(dataset, dims=dims, optimizer=rule())
    use_simd(monkeypatch, "portable")
    assert train_days(dataset, dims=dims, optimizer=rule()) == fast


@pytest.mark.parametrize("model", ["lr", "fm"])
@pytest.mark.parametrize("path", SIMD_PATHS)
def test_the_built_in_models_give_the_same_bits_everywhere(dataset, monkeypatch, path, model):
    slots = ["a", "b", boxps.Slot("x", "float32", dense=1), boxps.Slot("label", dense=1)]
    records = [[a, b, [len(a) / 3], [sum(b) % 2]] for a, b in random_records(0, 30_000)]

    def outcome(threads):
        trainer = Trainer(model, threads=threads)
        data = dataset(trainer.box, records, slots, load=False)
        result = trainer.fit(data, pass_rows=25_000, batch_size=12_000)
        return result.auc, result.log_loss, trainer.box.table.fingerprint()

    expected = outcome(1)
    use_simd(monkeypatch, path)
    assert outcome(7) == expected


# A pass sees every earlier pass's updates.


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
@pytest.mark.device
def test_passes_fed_long_before_see_all_updates_in_any_order(dataset, order):
    early, late = boxps.BoxWrapper(4, 0), boxps.BoxWrapper(4, 0)
    fed = [dataset(early, day) for day in DAYS]
    for day in order:
        for box in (early, late):
            box.table.push([2, 3], np.ones((2, 5)))
        train(early, fed[day])
        train(late, dataset(late, DAYS[day]))
    assert early.table.fingerprint() == late.table.fingerprint()
    shows = sum(bag.count(2) for day in range(3) for r in random_records(day, 12_000) for bag in r)
    assert early.table.pull([2])[0, 0] == shows + 3


# A key exists from its first push.


@pytest.mark.device
def test_a_reserved_row_is_invisible_and_is_given_back(box, dataset):
    table = box.table
    empty = table.fingerprint()
    data = dataset(box, [[[1], [2]], [[3], [4]]], batch_size=1)
    assert (len(table), table.to_arrow().num_rows, table.fingerprint()) == (0, 0, empty)
    assert (table.remove([1]), table.stats()["reserved_rows"]) == (0, 4)
    data.begin_pass()
    box.push(next(iter(data)), np.zeros((1, 1, 7)), slots=["b"])
    data.end_pass()
    assert (table.to_arrow()["key"].to_pylist(), table.stats()["reserved_rows"]) == ([2], 0)


def test_a_row_that_another_pass_holds_is_not_given_back(box, dataset):
    first, second = dataset(box, [[[1], [2]]]), dataset(box, [[[2], [3]]])
    first.release_memory()
    assert box.table.stats()["reserved_rows"] == 2
    others = np.arange(100, 5000)
    box.table.push(others, np.ones((len(others), 5)))
    train(box, second)
    assert box.table.pull([1, 2, 3])[:, 0].tolist() == [0, 1, 1]
    assert (box.table.pull(others)[:, 0] == 1).all()


# Evaluation writes nothing.


@pytest.mark.device
def test_test_mode_changes_nothing_and_is_read_at_each_push(box, dataset):
    train(box, dataset(box, [[[1], [2]]]))
    before = box.table.to_arrow()
    box.set_test_mode(True)
    data = dataset(box, [[[1], [9]], [[8], [9]]], batch_size=1)
    train(box, data)
    assert box.table.to_arrow() == before
    data.begin_pass()
    _, unseen = data
    assert not box.pull(unseen).any()
    box.set_test_mode(False)
    box.push(unseen, np.ones((1, 2, 7)))
    assert len(box.table) == 4


# No record is lost in silence.


def test_a_bad_line_deep_in_a_file_is_named_and_the_table_is_as_it_was(box, dataset, write):
    train(box, dataset(box, DAYS[0]))
    before = box.table.to_arrow()
    data = dataset(box, DAYS[1])
    bad = write(DAYS[2] * 10 + "1 5 2 6\n" + DAYS[2] * 10 + "later\n")
    data.set_filelist([write(DAYS[0]), bad])
    data.preload_into_memory()
    with pytest.raises(boxps.DataError) as caught:
        data.wait_preload_done()
    assert (caught.value.file, caught.value.line, caught.value.slot) == (str(bad), 120_001, "b")
    assert box.table.to_arrow() == before
    assert box.table.stats()["reserved_rows"] == data.get_memory_data_size() == 0

    data.set_skip_bad_lines(True)
    data.load_into_memory()
    report = data.load_report
    assert (report.records, report.skipped_lines) == (252_000, 2)
    assert report.skipped_examples[0] == str(caught.value)


def test_a_stream_reports_bad_lines_after_its_last_record(box, dataset):
    data = dataset(box, "0 0\n0 0\nbad\n", load=False)
    with pytest.raises(boxps.DataError, match="line 3"):
        list(data.passes(2))
    data.set_skip_bad_lines(True)
    assert [data.load_report.skipped_lines for _ in data.passes(2)] == [0, 1]


# A non-finite gradient never reaches the table.


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e30, -2e9])
@pytest.mark.device
def test_one_bad_gradient_stops_the_whole_push(dataset, value, skip):
    box = boxps.BoxWrapper(4, 0, config=boxps.Config(skip_bad_gradients=skip), threads=3)
    train(box, dataset(box, DAYS[0]))
    before = box.table.to_arrow()

    def refused(push, words):
        if skip:
            return push()
        with pytest.raises(boxps.DataError, match=words):
            push()

    data = dataset(box, DAYS[1] + "1 1 1 1\n", batch_size=20_000)
    data.begin_pass()
    (batch,) = data
    grad = np.full((len(batch), 2, 7), 1e-3, np.float32)
    grad[-1, 1, -1] = value / len(batch)
    refused(lambda: box.push(batch, grad), "slot 'b' in record 12000")
    data.end_pass()
    grads = np.ones((20_000, 5))
    grads[-1, 0] = value
    refused(lambda: box.table.push(range(20_000), grads, slots=[3] * 20_000), "19999 in slot 3")
    assert box.table.to_arrow() == before
    assert box.table.stats()["skipped_pushes"] == 2 * skip


# A failure raises an exception, and does not hang.

PRELUDE = """
        import os, signal, sys, threading, time, warnings, numpy as np, boxps
        box = boxps.BoxWrapper(4, 0, threads=2)
        data = boxps.BoxPSDataset(box)
        data.set_use_var([boxps.Slot("a")])
        data.set_filelist(sys.argv[1:])
"""


def test_every_call_that_does_real_work_lets_other_threads_run(write):
    # With switching turned off, the other thread runs only when a call gives up the GIL.
    script = """
        sys.setswitchinterval(1000)
        ticks = 0
        def tick():
            global ticks
            while True:
                ticks += 1
                time.sleep(0.0001)
        threading.Thread(target=tick, daemon=True).start()
        def check(name, call):
            before = ticks
            result = call()
            if ticks == before:
                print(name)
            return result
        keys, grads = np.arange(2_000_000), np.ones((2_000_000, 5), np.float32)
        grad = np.zeros((2_000_000, 1, 7), np.float32)
        data.update_settings(batch_size=2_000_000, filelist=sys.argv[1:2])
        check("load", data.load_into_memory)
        check("shuffle", data.local_shuffle)
        data.begin_pass()
        check("end_pass", data.end_pass)
        check("begin_pass", data.begin_pass)
        (batch,) = data
        check("pull", lambda: box.pull(batch))
        check("push", lambda: box.push(batch, grad))
        check("read a slot", lambda: batch["a"])
        data.set_fea_eval(1000)
        check("slots_shuffle", lambda: data.slots_shuffle(["a"]))
        data.end_pass()
        fields = {"pred": np.float32(keys % 9 / 9), "label": np.float32(keys % 2), "id": keys // 9}
        box.init_metric("WuAucCalculator", "by user", uid_varname="id")
        check("update_metrics", lambda: box.update_metrics(fields))
        check("get_metric_msg", lambda: box.get_metric_msg("by user"))
        check("table.push", lambda: box.table.push(keys, grads))
        check("table.pull", lambda: box.table.pull(keys))
        check("fingerprint", box.table.fingerprint)
        check("remove", lambda: box.table.remove(keys))
        data.init(filelist=sys.argv[2:3], parse_logkey=True, enable_pv_merge=True)
        data.update_settings(merge_by_sid=True, pv_batch_size=2_000_000, rank_offset="ranks")
        data.load_into_memory()
        check("preprocess_instance", data.preprocess_instance)
        data.begin_pass()
        (batch,) = data
        check("rank_offset", lambda: batch["ranks"])
        dump = boxps._core.Dump(sys.argv[3], None, None)
        check("dump", lambda: dump.write_parameter(box._engine.native, 0, "name", keys))
        check("control", lambda: sum(range(3_000_000)))
    """
    text = "".join(f"1 {key}\n" for key in range(2_000_000))
    logged = "".join(f"1 {key // 3:032x} 0\n" for key in range(1_000_000))
    assert run_python(PRELUDE + script, write(text), write(logged), write("")) == "control\n"


def test_ctrl_c_ends_a_load_that_would_never_finish(pipe, write):
    script = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        data.set_filelist(sys.argv[1:2])
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            data.load_into_memory()
        except KeyboardInterrupt:
            data.set_filelist(sys.argv[2:])
            data.load_into_memory()
            print(data.get_memory_data_size())
    """
    assert run_python(PRELUDE + script, pipe, write("1 5\n")) == "1\n"


def test_a_signal_handler_may_use_the_table_that_it_interrupts():
    script = """
        box.table.push(np.arange(3_000_000), np.ones((3_000_000, 5), np.float32))
        def handler(*_):
            print(box.table.pull([5])[0, 0])
            raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        try:
            while True:
                box.table.fingerprint()
        except KeyboardInterrupt:
            print(len(box.table))
    """
    assert run_python(PRELUDE + script) == "1.0\n3000000\n"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_copy_that_does_not_fit_is_an_error():
    script = """
        import resource, pyarrow
        table = boxps.BoxWrapper(1000, 0).table
        for start in range(0, 60_000, 1000):
            table.push(range(start, start + 1000), np.ones((1000, 1001), np.float32))
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + 100_000_000, resource.RLIM_INFINITY))
        try:
            table.to_arrow()
        except MemoryError:
            print(len(table))
    """
    assert run_python(PRELUDE + script) == "60000\n"


def test_the_interpreter_can_exit_during_a_preload(pipe):
    assert run_python(PRELUDE + "        data.preload_into_memory(); print('bye')", pipe) == "bye\n"


def test_a_forked_child_gets_errors_from_old_objects_and_can_make_new_ones(write):
    script = """
        data.load_into_memory()
        data.begin_pass()
        (batch,) = data
        warnings.simplefilter("ignore", DeprecationWarning)
        if os.fork() == 0:
            for call in (lambda: box.pull(batch), lambda: box.table.pull([1]), data.end_pass):
                try:
                    call()
                except boxps.StateError as error:
                    print("fork" in str(error))
            fresh = boxps.BoxWrapper(4, 0, device="cpu", threads=3).table
            fresh.push(np.arange(50_000), np.ones((50_000, 5)))
            print(len(fresh))
            sys.exit()
        print(os.wait()[1], box.pull(batch).shape)
    """
    assert run_python(PRELUDE + script, write("1 5\n")) == "True\nTrue\nTrue\n50000\n0 (1, 1, 7)\n"


@pytest.mark.device
def test_threads_that_race_on_one_dataset_get_results_or_state_errors(box, dataset):
    data, unexpected = dataset(box, random_records(0, 300), batch_size=100), []
    calls = [
        data.begin_pass,
        data.end_pass,
        data.load_into_memory,
        data.preload_into_memory,
        data.wait_preload_done,
        data.release_memory,
        data.local_shuffle,
        lambda: sweep(box, data),
        lambda: box.table.remove(range(0, 3000, 2)),
        box.table.fingerprint,
    ]

    def race(seed):
        for choice in np.random.default_rng(seed).integers(0, len(calls), 1500):
            try:
                calls[choice]()
            except boxps.StateError:
                pass
            except BaseException as error:
                unexpected.append(error)

    threads = [threading.Thread(target=race, args=[seed], daemon=True) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(120)
    assert not any(thread.is_alive() for thread in threads)
    assert unexpected == []
