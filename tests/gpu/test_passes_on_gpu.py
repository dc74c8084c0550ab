"""Passes that overlap, and passes that are cut, against whole ones that follow each other."""

import threading
from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import pytest
import torch

import boxps
import boxps.torch
from boxps import Slot
from boxps._batch import state_of
from boxps._engine.engine import engine_of
from boxps._engine.gpu_tensors import by_address
from boxps._engine.pulls import Gradient, Pull
from boxps._model.queued.graph import StepGraph
from boxps.torch._gate import Gate
from helpers import (
    LABEL,
    labelled,
    multislot_text,
    random_records,
    run_python,
    sweep,
    train,
    wait_until,
)
from standin.tensors import on_gpus

pytestmark = pytest.mark.cuda

SETTINGS = {
    "plain": {},
    "ageing": {"embedx_threshold": 0.3, "show_click_decay_rate": 0.5, "delete_threshold": 0.06},
    "admission": {"admit_probability": 0.4, "dtype": "float16", "eager_vectors": True},
}


def wrapper(device="cuda", dim=5, **settings):
    return boxps.BoxWrapper(dim, config=boxps.Config(initial_range=0.1, **settings), device=device)


def between(box, number, folder):
    """Each kind of call that reads or changes rows, after some pass or other."""
    match number % 6:
        case 1:
            return box.table.pull(range(50)).tolist()
        case 2:
            box.save(folder / "checkpoints")
            copy = boxps.BoxWrapper(5, config=box.config, device="cpu")
            copy.load(folder / "checkpoints")
            return copy.table.fingerprint()
        case 3:
            box.table.push([1, 2], np.ones((2, 6)))
            return box.shrink_table(), box.table.remove([3])
        case 4:
            box.save_base(folder / "checkpoints", folder / "base")
    return len(box.table)


@pytest.mark.parametrize("name", [*SETTINGS, "tier"])
@pytest.mark.parametrize("is_staged_early", [False, True])
def test_overlapping_passes_give_the_cpu_s_bits(dataset, tmp_path, name, is_staged_early):
    """The next pass is staged either before this one trains, or whenever its thread gets to it."""
    seen = []
    for device in ("cuda", "cpu"):
        tier = {"memory_limit": 200_000, "ssd_path": tmp_path / "ssd"}
        box, folder, results = wrapper(device, **SETTINGS.get(name, tier)), tmp_path / device, []
        days = [dataset(box, random_records(n, 150), batch_size=50, load=False) for n in range(13)]
        days[0].load_into_memory()
        for number, (data, following) in enumerate(pairwise(days)):
            data.begin_pass()
            following.preload_into_memory()
            if is_staged_early:
                following.wait_preload_done()
            sweep(box, data)
            data.end_pass()
            results.append(between(box, number, folder))
            data.release_memory()
            if not is_staged_early:
                following.wait_preload_done()
        days[-1].release_memory()
        seen.append((results, box.table.to_arrow(), box.table.stats()["reserved_rows"]))
    assert seen[0] == seen[1]


def test_a_staged_pass_sees_one_that_came_between(dataset):
    tables = []
    for device in ("cuda", "cpu"):
        box = wrapper(device)
        first, second, third = (dataset(box, random_records(n, 99), load=not n) for n in range(3))
        first.begin_pass()
        second.load_into_memory()
        third.load_into_memory()
        sweep(box, first)
        first.end_pass()
        for data in (third, second, first):
            data.begin_pass()
            sweep(box, data)
            data.end_pass()
        tables.append(box.table.to_arrow())
    assert tables[0] == tables[1]


def test_a_pass_may_be_staged_after_the_one_before_has_ended(dataset, pipe):
    tables = []
    for device in ("cuda", "cpu"):
        box = wrapper(device)
        first = dataset(box, [[[1]], [[2]]], ["a"])
        second = dataset(box, pipe, ["a"], load=False, format="multislot")
        first.begin_pass()
        second.preload_into_memory()
        sweep(box, first)
        first.end_pass()
        box.table.stats()
        pipe.write_text("1 3\n1 4\n1 2\n")
        second.wait_preload_done()
        train(box, second)
        tables.append(box.table.to_arrow())
    assert tables[0] == tables[1]


def one_key_each(first, last):
    return [[[key]] for key in range(first, last + 1)]


@contextmanager
def slow_write_back(controls, data):
    """Ends its pass. The rows come back a tenth of a second after the block has begun."""
    controls.pauses_other_threads = 1
    data.end_pass()
    wait_until(lambda: controls.paused_threads)
    release = threading.Timer(0.1, setattr, [controls, "pauses_other_threads", 0])
    release.start()
    yield
    release.join()


def two_passes(dataset, box):
    """The second has 900 of the first's 1,000 keys, and has been staged."""
    first = dataset(box, one_key_each(1, 1000), ["a"])
    first.begin_pass()
    second = dataset(box, one_key_each(101, 1100), ["a"])
    sweep(box, first)
    return first, second


@pytest.mark.standin
def test_shared_rows_stay_and_the_write_back_runs_beside_the_next_sweep(controls, dataset):
    box, start = wrapper(dim=13), controls.bytes_to_device
    first, second = two_passes(dataset, box)
    # 1,100 rows of 128 bytes, 2,000 keys, the 900 rows' places, and one gradient.
    assert controls.bytes_to_device - start == pytest.approx(1100 * 128 + 11_600 + 68_000, abs=64)
    controls.pauses_other_threads = 1
    first.end_pass()
    wait_until(lambda: controls.paused_threads)
    start = controls.bytes_to_device
    second.begin_pass()
    assert controls.bytes_to_device == start
    assert box.pull(*second)[:, 0, 0].tolist() == [1] * 900 + [0] * 100
    sweep(box, second)
    assert (controls.paused_threads, len(box.table)) == (1, 1100)
    controls.pauses_other_threads = 0
    second.end_pass()
    assert box.table.pull(range(1, 1101))[:, 0].tolist() == [1] * 100 + [2] * 900 + [1] * 100


CALLS = {
    "pull": lambda box, folder: box.table.pull(range(1, 1001))[:, 0].sum(),
    "stats": lambda box, folder: box.table.stats()["vectors"],
    "save": lambda box, folder: box.save(folder) and len(rows_in(folder)),
    "finalize": lambda box, folder: box.finalize() or box.table.stats()["vectors"],
}


def rows_in(folder):
    box = wrapper("cpu")
    box.load(folder)
    return box.table


@pytest.mark.standin
@pytest.mark.parametrize("call", [*CALLS, "an unrelated pass", "the next write-back"])
def test_whatever_needs_the_rows_waits_for_them(controls, dataset, tmp_path, call):
    box = wrapper()
    unrelated = dataset(box, one_key_each(1, 1000), ["a"])
    first, second = two_passes(dataset, box)
    with slow_write_back(controls, first):
        if call == "an unrelated pass":
            unrelated.begin_pass()
            assert box.pull(*unrelated)[:, 0, 0].sum() == 1000
        elif call == "the next write-back":
            second.begin_pass()
            sweep(box, second)
            second.end_pass()
            assert box.table.pull(range(1, 1101))[:, 0].sum() == 2000
        else:
            assert CALLS[call](box, tmp_path) == 1000
    box.finalize()


@pytest.mark.standin
@pytest.mark.parametrize("call", ["save", "finalize"])
def test_a_write_back_that_fails_is_raised_by_the_call_that_waits(
    controls, dataset, tmp_path, call
):
    box = wrapper()
    first, _second = two_passes(dataset, box)
    with slow_write_back(controls, first):
        controls.is_lost = 1
        with pytest.raises(boxps.DeviceError, match="did not come back"):
            box.save(tmp_path) if call == "save" else box.finalize()
    assert len(box.table) == len(box.table.to_arrow()) == 0


@pytest.mark.standin
def test_a_pass_is_staged_only_once_the_last_but_one_is_back(controls, dataset):
    box = wrapper()
    first, second = two_passes(dataset, box)
    with slow_write_back(controls, first):
        second.begin_pass()
        third = dataset(box, one_key_each(1, 100), ["a"])
    second.end_pass()
    third.begin_pass()
    assert box.pull(*third)[:, 0, 0].sum() == 100


@pytest.mark.standin
def test_a_pass_whose_staged_rows_are_out_of_date_waits_for_the_new_ones(controls, dataset):
    box = wrapper()
    first, second = two_passes(dataset, box)
    late = dataset(box, one_key_each(101, 1100), ["a"])
    first.end_pass()
    box.table.stats()
    second.begin_pass()
    _follower = dataset(box, [[[1]]], ["a"])
    sweep(box, second)
    with slow_write_back(controls, second):
        late.begin_pass()
    assert box.pull(*late)[:, 0, 0].sum() == 1900


@pytest.mark.standin
def test_a_pass_waits_for_the_memory_of_the_one_before_and_is_not_cut(controls, dataset):
    box = wrapper(dim=13)
    unrelated = dataset(box, one_key_each(1, 1000), ["a"])
    first, second = two_passes(dataset, box)
    with slow_write_back(controls, first):
        second.release_memory()
        leave(controls, 60_000)
        start = controls.bytes_to_device
        unrelated.begin_pass()
    assert controls.bytes_to_device - start > 1000 * 128


@pytest.mark.standin
def test_rows_that_are_known_to_be_out_of_date_are_not_staged(controls, dataset, pipe):
    box = wrapper(dim=13)
    first = dataset(box, [[[1]]], ["a"])
    second = dataset(box, pipe, ["a"], load=False, format="multislot")
    first.begin_pass()
    second.preload_into_memory()
    first.end_pass()
    box.table.push([1], np.ones((1, 14)))
    start = controls.bytes_to_device
    pipe.write_text(multislot_text(one_key_each(1, 1000)))
    second.wait_preload_done()
    assert controls.bytes_to_device - start < 1000 * 128


@pytest.mark.standin
def test_rows_come_back_while_the_user_captures_a_graph(controls, dataset):
    box = wrapper()
    first, _second = two_passes(dataset, box)
    with on_gpus(), slow_write_back(controls, first), torch.cuda.graph(torch.cuda.CUDAGraph()):
        assert box.table.stats()["vectors"] == 1000


@pytest.mark.standin
def test_the_write_back_follows_a_replay_that_has_not_run_yet(controls, dataset, torch_device):
    """The step has none of torch's operations, which the stand-in would run at once."""
    box = wrapper(dim=0)
    data, device = dataset(box, one_key_each(1, 40), ["a"], 10), torch.device(box.device)
    graph, gate, ones = StepGraph(device), Gate(device), torch.ones(30, device=device)

    def step(batch):
        gradient = Gradient(Pull(state_of(batch).native, None), by_address(ones))
        engine_of(box).native.push([gradient], None, 1.0, None, gate.flag.data_ptr())
        return {}

    data.begin_pass()
    replays = controls.graph_launches
    for number, batch in enumerate(data):
        controls.is_eager = number < 3
        graph.run(batch.to(device), step, None)
    data.end_pass()
    assert box.table.pull(range(1, 41))[:, 0].sum() == 40
    assert controls.graph_launches == replays + 3
    box.finalize()


WITHOUT_A_WAIT = """
import os, sys
sys.path.append(sys.argv[2])
import standin, helpers

def fingerprint(device):
    box = boxps.BoxWrapper(5, device=device)
    data = boxps.BoxPSDataset(box)
    data.init(use_var=[boxps.Slot("a"), boxps.Slot("b")], filelist=sys.argv[1:2], batch_size=50)
    other = boxps.BoxPSDataset(box)
    other.init(use_var=[boxps.Slot("a"), boxps.Slot("b")], filelist=sys.argv[3:4], batch_size=50)
    data.load_into_memory()
    data.begin_pass()
    other.load_into_memory()
    helpers.sweep(box, data)
    data.end_pass()
    helpers.train(box, other)
    return box.table.fingerprint()

def in_child(kind):
    if not (child := os.fork()):
        os.close(2)
        standin.reset_wait_kinds()
        standin.controls().ignored_wait_kind = kind
        try:
            is_right = fingerprint("cuda") == fingerprint("cpu")
            print(kind, len(standin.wait_kinds()), flush=True)
        finally:
            os._exit(0 if locals().get("is_right") else 1)
    return os.waitpid(child, 0)[1]

assert in_child(-1) == 0
print([kind for kind in range(3) if in_child(kind) == 0])
"""


@pytest.mark.standin
def test_the_host_s_wait_for_each_of_the_three_lanes_matters(write, request):
    first, second = (write(multislot_text(random_records(seed, 200))) for seed in range(2))
    lines = run_python(WITHOUT_A_WAIT, first, request.path.parents[1], second).splitlines()
    assert (lines[0], lines[-1]) == ("-1 3", "[]")


def leave(controls, free):
    controls.memory_bytes = controls.live_bytes + free


@pytest.mark.standin
@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_pass_that_is_too_large_is_cut_and_gives_the_same_bits(
    controls, dataset, name, is_shuffled
):
    records = [[a, b, [0.5] * len(b)] for a, b in random_records(0, 1500, keys=100_000)]
    slots = ["a", Slot("b", weight="w"), Slot("w", "float32")]
    seen = []
    for free in (1 << 30, 300_000):
        box = wrapper(dim=20, **SETTINGS[name])
        leave(controls, free)
        data, start = dataset(box, records, slots, batch_size=50), controls.bytes_to_device
        if is_shuffled:
            data.local_shuffle()
        data.begin_pass()
        is_whole = controls.bytes_to_device - start > 300_000
        sweep(box, data)
        batches, embedding = list(data), boxps.torch.Embedding(box)
        for step in ([29], [3], [7, 8], [0, 20]):
            sum((embedding(batches[n]) - 1).square().mean() for n in step).backward()
            embedding.step()
        keys = len(box.table)
        data.end_pass()
        seen.append((keys, box.table.to_arrow()))
        assert is_whole == (free > 300_000)
        box.finalize()
    assert seen[0] == seen[1]


@pytest.mark.standin
@pytest.mark.parametrize("model", ["fm", "dnn"])
def test_so_it_does_under_queued_steps_and_with_its_dense_slots_cut(
    controls, dataset, torch_device, model
):
    random = np.random.default_rng(0)
    records = labelled(
        [[random.normal(size=60).round(1), *it] for it in random_records(0, 1200, keys=10**5)]
    )
    seen = []
    for free in (1 << 30, 400_000):
        controls.memory_bytes = 1 << 34
        box = wrapper(dim=20)
        data = dataset(box, records, [LABEL, Slot("x", "float32", dense=60), "a", "b"], 40)
        box.init_metric("AucCalculator", "auc", bucket_size=100)
        torch.manual_seed(0)
        network, optimizer = boxps.trainer.FactorizationMachine(), None
        if model == "dnn":
            network = boxps.torch.DNN(data, hidden=[4]).to(torch_device)
            optimizer = torch.optim.Adam(network.parameters(), fused=True)
        leave(controls, free)
        data.local_shuffle()
        data.begin_pass()
        loss = boxps.train_from_dataset(network, data, optimizer).loss
        box.finalize()
        seen.append((loss, box.get_metric_msg("auc"), box.table.to_arrow()))
    assert seen[0] == seen[1]


@pytest.mark.standin
def test_a_batch_that_does_not_fit_says_by_how_much_and_can_be_tried_again(controls, dataset):
    box = wrapper(dim=13)
    data = dataset(box, [[[n + 1], [n + 1]] for n in range(1024)], batch_size=1024)
    leave(controls, 100_000)
    data.begin_pass()
    leave(controls, 100_000)
    # Rows of 32 floats, two numbers for each record, and two slot ids.
    needed = 1024 * 128 + 2048 * 4 + 2 * 4
    with pytest.raises(
        boxps.DeviceError, match=f"needs {needed} bytes, and 100000 are free; use a"
    ):
        sweep(box, data)
    leave(controls, 10**7)
    sweep(box, data)
    data.end_pass()
    assert len(box.table) == 1024
