import threading
import traceback

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import boxps
from boxps import Slot, hooks
from helpers import LABEL, column, run_python

SLOTS = [LABEL, Slot("d", dense=2), Slot("a", weight="w"), Slot("w", "float32")]
LINES = "1 x 1 1 2 3 4 2 5 -1 2 0.5 2\n1 é 1 0 2 6 7 0 0\n"


def replace(name, values):
    def hook(records):
        return records.set_column(records.schema.get_field_index(name), name, pa.array(values))

    return hook


@pytest.mark.parametrize("unique_id", [0, 2**64 - 1, "name"])
def test_one_registry_serves_all_threads(unique_id):
    with pytest.raises(KeyError, match=r"boxps\.hooks\.register"):
        hooks.get(unique_id)
    thread = threading.Thread(target=hooks.register, args=[unique_id, min])
    thread.start()
    thread.join()
    assert hooks.get(unique_id) is min
    with pytest.warns(UserWarning, match="replaced"):
        hooks.register(unique_id, max)
    assert hooks.call(unique_id, [1, 2], 1) == (2,)
    with pytest.raises(KeyError):
        hooks.get("0")
    hooks.unregister(unique_id)
    for call in (hooks.unregister, lambda gone: hooks.call(gone, [], 0)):
        with pytest.raises(KeyError):
            call(unique_id)


@pytest.mark.parametrize(
    ("unique_id", "error"),
    [(-1, ValueError), (2**64, ValueError), (1.0, TypeError), (True, TypeError)],
)
def test_an_id_is_a_uint64_or_a_string(unique_id, error):
    with pytest.raises(error, match="hook's id"):
        hooks.register(unique_id, print)


@pytest.mark.parametrize(
    ("returned", "count", "expected"),
    [
        (None, 0, ()),
        (None, 1, (None,)),
        ("ab", 1, ("ab",)),
        ([1, None], 2, (1, None)),
        (((1, 2),), 1, ((1, 2),)),
        (5, 0, "returned 1 output.* but 0 were"),
        (None, 2, "returned 1 output.* but 2 were"),
        ((1, 2, 3), 2, "returned 3 output.* but 2 were"),
    ],
)
def test_a_call_returns_a_tuple_of_as_many_outputs_as_were_asked_for(
    hook, returned, count, expected
):
    unique_id = hook(lambda value: value)
    if isinstance(expected, tuple):
        assert hooks.call(unique_id, (returned,), count) == expected
    else:
        with pytest.raises(ValueError, match=expected):
            hooks.call(unique_id, (returned,), count)


def test_records_reach_a_hook_as_arrow_on_another_thread_and_come_back_changed(box, dataset, hook):
    seen = []
    box.set_hook(
        "records_loaded", hook(lambda r: seen.append((r, threading.get_ident())) or r[::-1])
    )
    data = dataset(box, LINES, SLOTS, load=False, parse_ins_id=True)
    data.set_hook("records_loaded", hook(lambda r: pa.table(replace("a", [None, [-2, 0]])(r))))
    data.load_into_memory()
    ((records, thread),) = seen
    assert thread != threading.get_ident()
    assert records.to_pydict() == {
        "ins_id": ["x", "é"],
        "label": [1, 0],
        "d": [[3, 4], [6, 7]],
        "a": [[5, 2**64 - 1], []],
        "w": [[0.5, 2], []],
    }
    assert [column(data, name) for name in ("d", "a", "w")] == [
        [[6, 7], [3, 4]],
        [[], [2**64 - 2, 0]],
        [[], [0.5, 2]],
    ]
    data.begin_pass()
    assert [batch["ins_id"] for batch in data] == [["é", "x"]]


@pytest.mark.parametrize("threads", [1, 3])
def test_a_filter_sees_and_keeps_file_order_across_chunks_and_passes(dataset, hook, threads):
    count, firsts = 600_000, []

    def every_third(records):
        firsts.append(records["n"][0].as_py())
        return records.filter(records["n"].to_numpy() % 3 == 0)

    text = "".join(f"1 {n} 1 {n + 1}\n" if n % 100_001 else "bad\n" for n in range(count))
    box = boxps.BoxWrapper(0, threads=threads)
    data = dataset(box, text, [Slot("n", dense=1), "a"], 10**6, load=False, skip_bad_lines=True)
    data.set_hook("records_loaded", hook(every_third))
    passes = [(next(iter(data))["a"].values, data.load_report) for _ in data.passes(70_000)]
    assert [report.records for _, report in passes] == [70_000, 70_000, 59_998]
    assert sum(report.skipped_lines for _, report in passes) == 6
    expected = [n + 1 for n in range(0, count, 3) if n % 100_001]
    assert np.concatenate([keys for keys, _ in passes]).tolist() == expected
    assert (len(firsts) > 3, firsts) == (True, sorted(set(firsts)))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda records: None, TypeError, "must return a pyarrow RecordBatch, not NoneType"),
        (lambda records: records.drop_columns("d"), boxps.DataError, "slot 'd' .* there are 0"),
        (replace("label", [1.0, None]), boxps.DataError, "slot 'label' .* a null"),
        (replace("label", [1.0, 1e300]), boxps.DataError, "slot 'label' .* not a finite"),
        (replace("d", [[1], [2, 3, 4]]), boxps.DataError, "slot 'd' .* must have 2"),
        (replace("a", [[1.5, 2], []]), boxps.DataError, "slot 'a' .* its type is double"),
        (replace("a", [[1], []]), boxps.DataError, r"slot 'a' .* 1 key\(s\), but 2 weight"),
        (replace("a", [{"x": 1}] * 2), boxps.DataError, "slot 'a'"),
    ],
)
def test_unfit_records_from_a_hook_fail_the_load(box, dataset, hook, function, error, message):
    box.set_hook("records_loaded", hook(function))
    with pytest.raises(error, match=message):
        dataset(box, LINES, SLOTS, parse_ins_id=True)
    assert box.table.stats()["reserved_rows"] == 0


def test_a_hook_may_drop_everything_and_a_bad_line_is_still_an_error(box, dataset, hook):
    box.set_hook("records_loaded", hook(lambda records: records.filter(pc.is_null(records["a"]))))
    assert dataset(box, "1 1 1 2\n").get_memory_data_size() == 0
    with pytest.raises(boxps.DataError, match="line 2"):
        dataset(box, "1 1 1 2\n1\n")


def test_the_wait_for_a_preload_raises_a_hook_s_own_exception(box, dataset, hook):
    problem = ZeroDivisionError("mine")

    def broken(records):
        raise problem

    data = dataset(box, "1 1 1 2\n", load=False)
    data.set_hook("records_loaded", hook(broken))
    data.preload_into_memory()
    with pytest.raises(ZeroDivisionError) as raised:
        data.wait_preload_done()
    assert (raised.value, traceback.extract_tb(raised.tb)[-1].name) == (problem, "broken")
    data.set_hook("records_loaded", "absent")
    with pytest.raises(KeyError, match="absent"):
        data.load_into_memory()
    data.set_hook("records_loaded", None)
    data.load_into_memory()
    assert data.get_memory_data_size() == 1


def test_passes_and_batches_are_announced_in_both_kinds_of_loop(box, dataset, hook):
    data, log = dataset(box, "1 1 1 2\n" * 3, batch_size=2), []
    box.set_hook("pass_begin", hook(lambda given: log.append(("begin", given is data))))
    box.set_hook("after_batch", hook(lambda batch, outputs: log.append((len(batch), outputs))))
    data.set_hook("pass_end", hook(lambda _: log.append(("end", box.table.pull([1]).shape))))
    data.begin_pass()
    log.extend("body" for _ in data)
    boxps.infer_from_dataset(lambda _: {"out": 7}, data)
    data.end_pass()
    own, loop = ["body", (2, {}), "body", (1, {})], [(2, {"out": 7}), (1, {"out": 7})]
    assert log == [("begin", True), *own, *loop, ("end", (1, 7))]
    box.set_hook("pass_begin", hook(lambda _: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        data.begin_pass()
    assert box.table.to_arrow().num_rows == 0
    with pytest.raises(ValueError, match="records_loaded, pass_begin, pass_end, after_batch"):
        box.set_hook("loaded", 1)


PRELUDE = """
        import sys, threading, time, numpy as np, boxps
        box = boxps.BoxWrapper(4, threads=2)
        def make():
            data = boxps.BoxPSDataset(box)
            data.init(use_var=[boxps.Slot("a")], filelist=sys.argv[1:])
            return data
        data = make()
        data.set_hook("records_loaded", 1)
"""


def test_a_hook_that_calls_back_gets_results_or_state_errors(write):
    script = """
        def hook(records):
            box.table.push(np.arange(50_000), np.ones((50_000, 5)))
            other = make()
            other.load_into_memory()
            print(len(box.table), other.get_memory_data_size(), data.get_memory_data_size())
            boxps.hooks.unregister(1)
            for call in (data.wait_preload_done, data.load_into_memory, data.begin_pass):
                try:
                    call()
                except boxps.StateError:
                    print("refused")
            return records
        boxps.hooks.register(1, hook)
        data.load_into_memory()
        boxps.hooks.register(1, lambda records: data.release_memory() or records)
        try:
            data.load_into_memory()
        except boxps.StateError:
            print("released")
    """
    expected = ["50000 1 0", *["refused"] * 3, "released"]
    assert run_python(PRELUDE + script, write("1 5\n")).splitlines() == expected


@pytest.mark.parametrize(
    ("body", "output"),
    [("time.sleep(0.2); print('done')", "done\n"), ("while True: time.sleep(0.0001)", "")],
)
def test_the_interpreter_can_exit_in_the_middle_of_a_hook(write, body, output):
    script = f"""
        is_inside = threading.Event()
        def hook(records):
            is_inside.set()
            {body}
            return records
        class SlowToGo:
            def __del__(self, sleep=time.sleep):
                sleep(0.3)
        sys.slow_to_go = SlowToGo()
        boxps.hooks.register(1, hook)
        data.set_filelist(sys.argv[1:] * 1000)
        data.preload_into_memory()
        is_inside.wait()
    """
    assert run_python(PRELUDE + script, write("1 5\n")) == output
