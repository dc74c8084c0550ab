"""Saves that are written while the tables go on changing, and pulls beside any save."""

import json
import os
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import boxps
from boxps import _core
from boxps._data.fs import folder as remote_folder
from boxps._engine import checkpoints
from boxps._engine.engine import engine_of
from boxps.trainer import Trainer
from helpers import DEVICE, multislot_text, push, random_records, sgd_box, train

KEYS = np.arange(3000)
AGEING = {"show_click_decay_rate": 0.7, "delete_threshold": 0.08, "embedx_threshold": 0.25}
AGEING |= {"base_threshold": 0.1, "delta_threshold": 0.15, "delete_after_unseen_days": 2}


def wrapper(**settings):
    box = boxps.BoxWrapper(4, config=boxps.Config(**settings), device=DEVICE)
    _core.set_lineage(engine_of(box).table.native, 7)
    return box


def dataset(box, path, seed):
    path.write_text(multislot_text(random_records(seed, 150)))
    data = boxps.BoxPSDataset(box)
    data.set_use_var([boxps.Slot("a"), boxps.Slot("b")])
    data.set_filelist([path])
    data.set_batch_size(50)
    data.load_into_memory()
    return data


def loaded(folder, **settings):
    box = wrapper(**settings)
    box.load(folder)
    return box


def latest_id(folder):
    return json.loads(max(folder.glob("manifest-*")).read_text())["commit"]["id"]


@contextmanager
def held_back(monkeypatch, error=None):
    """A save's copy is not written before the block ends, and with an `error` never."""

    class Held:
        def __init__(self, real):
            self.real, self.close = real, real.close

        def __getattr__(self, name):
            assert released.wait(60)
            if error:
                raise error
            return getattr(self.real, name)

    released, copy = threading.Event(), checkpoints.copy
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "copy", lambda *arguments: Held(copy(*arguments)))
        try:
            yield
        finally:
            released.set()


@pytest.mark.parametrize(
    "seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(3, 24))]
)
def test_any_history_stores_what_blocking_saves_that_scan_would(tmp_path, seed):
    """A table under a memory limit has no lists of changes, and its saves copy nothing."""
    settings = AGEING | ({}, {"dtype": "float16"}, {"admit_probability": 0.6}, {})[seed % 4]
    tier = {"memory_limit": 1 << 26, "ssd_path": tmp_path / "ssd"}
    chance = random.Random(seed)
    steps = ["pass"] * 6 + ["save", "delta"] * 3 + ["other", "base", "push", "remove", "shrink"]
    history = chance.choices(steps, k=70)

    def play(box, home, wait):
        seen = []
        upcoming = dataset(box, tmp_path / "pass", 1000)
        for number, step in enumerate(history):
            if step == "pass":
                data, upcoming = upcoming, dataset(box, tmp_path / "pass", number)
                data.begin_pass()
                for batch in list(data)[: 1 + number % 3]:
                    box.push(batch, box.pull(batch) + 0.01, clicks=np.arange(50) % 9 == 0)
                data.end_pass(number % 5 > 0)
                data.release_memory()
            elif step == "push":
                push(box, range(number, 3000, 40), seed=number)
            elif step == "remove":
                box.table.remove(np.arange(number % 7, 3000, 7))
            elif step == "shrink":
                box.shrink_table()
            else:
                folder = home / ("other" if step == "other" else "model")
                if step == "base":
                    box.save_base(folder, home / "serving", f"{2000 + number}0101", wait=wait)
                elif step == "delta":
                    box.save_delta(home / "serving", wait=wait)
                else:
                    box.save(folder, wait=wait)
                rows = box.table.to_arrow()
                box.wait_save_done()
                if step != "delta":
                    assert loaded(folder, **settings).table.to_arrow() == rows, number
                seen += [rows, step in ("base", "delta") and latest_id(home / "serving")]
        return seen

    expected = play(wrapper(**settings, **tier), tmp_path / "scanned", True)
    assert play(wrapper(**settings), tmp_path / "blocking", True) == expected
    assert play(wrapper(**settings), tmp_path / "background", False) == expected


@pytest.mark.device
def test_it_stores_the_moment_of_the_call_whatever_follows(tmp_path, monkeypatch):
    box = wrapper()
    push(box, KEYS)
    rows, pulled, tensor = box.table.fingerprint(), box.table.pull(KEYS), np.ones(3)
    with held_back(monkeypatch):
        line = box.save_base(tmp_path / "a", tmp_path / "s", tensors={"w": tensor}, wait=False)
        tensor += 1
        train(box, dataset(box, tmp_path / "pass", 0))
        box.table.remove(KEYS[::3])
        assert "being written" in line
        assert not list(tmp_path.glob("*/manifest-*"))
    assert box.wait_save_done().count("(commit 1): 3,000 rows") == 2
    assert box.wait_save_done() is None
    served = boxps.ServingTable(tmp_path / "s")
    assert np.array_equal(served.pull(KEYS), pulled)
    assert served.tensors["w"].tolist() == [1, 1, 1]
    assert loaded(tmp_path / "a").table.fingerprint() == rows

    assert "1,000 removals" in box.save(tmp_path / "a")
    assert loaded(tmp_path / "a").table.fingerprint() == box.table.fingerprint()
    box.save_delta(tmp_path / "d")
    assert served.apply(tmp_path / "d")
    assert np.array_equal(served.pull(KEYS), box.table.pull(KEYS))


@pytest.mark.parametrize("kind", ["checkpoint", "delta", "base"])
@pytest.mark.parametrize("has_restarted", [False, True])
def test_the_saves_after_a_failed_one_lose_nothing(tmp_path, monkeypatch, kind, has_restarted):
    box = wrapper(delta_threshold=0.05)
    model, serving = tmp_path / "model", tmp_path / "serving"
    push(box, KEYS)
    box.save_base(model, serving)
    served = boxps.ServingTable(serving)
    box.table.remove(KEYS[:10])
    data = dataset(box, tmp_path / "pass", 0)
    train(box, data)
    with held_back(monkeypatch, OSError("disk full")):
        if kind == "checkpoint":
            box.save(model, wait=False)
        elif kind == "delta":
            box.save_delta(serving, wait=False)
        else:
            box.save_base(model, serving, wait=False)
        train(box, dataset(box, tmp_path / "pass", 1))
        box.table.remove(KEYS[20:30])
    with pytest.raises(OSError, match="disk full"):
        box.save(model)
    box.save(model, wait=False)
    box.wait_save_done()
    assert loaded(model).table.to_arrow() == box.table.to_arrow()
    box = loaded(model, delta_threshold=0.05) if has_restarted else box
    box.save_delta(tmp_path / "delta")
    assert served.apply(tmp_path / "delta")
    assert np.array_equal(served.pull(KEYS), box.table.pull(KEYS))


@pytest.mark.parametrize("call", ["wait_save_done", "finalize", "load", "save_delta"])
def test_an_error_is_raised_once_by_the_next_call_that_waits(tmp_path, monkeypatch, call):
    box = sgd_box(keys=[1])
    with held_back(monkeypatch, boxps.CheckpointError("disk full")):
        box.save(tmp_path / "model", wait=False)
    with pytest.raises(boxps.CheckpointError, match="disk full"):
        getattr(box, call)(*[tmp_path] * (call in ("load", "save_delta")))
    sgd_box().save(tmp_path / "model")


def test_a_weight_that_cannot_be_exported_fails_at_once_and_changes_nothing(tmp_path):
    box = wrapper()
    box.table.import_arrow({"key": [7], "embedx": [[1e5] * 4]})
    box.save_base(tmp_path / "a", tmp_path / "s", "20260101")
    push(box, [8])
    rows = box.table.to_arrow()
    with pytest.raises(boxps.DataError, match=r"key 7.*float16"):
        box.save_base(tmp_path / "a", tmp_path / "s", "20260102", dtype="float16", wait=False)
    assert box.table.to_arrow() == rows


def test_one_that_is_too_large_to_copy_is_written_before_it_returns(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "max_copy_bytes", lambda: 10_000)
    boxes = {"large": wrapper(), "blocking": wrapper()}
    for name, box in boxes.items():
        push(box, KEYS)
        report = box.save_base(tmp_path / f"{name}.model", tmp_path / name, wait=name != "large")
        assert "3,000 rows" in report
        assert box.wait_save_done() == (report if name == "large" else None)
    assert latest_id(tmp_path / "large") == latest_id(tmp_path / "blocking")


@pytest.mark.parametrize("wait", [True, False])
def test_several_tables_of_many_pieces_come_back_whole(tmp_path, wait):
    def build():
        odd = boxps.TableSpec(33, config=boxps.Config(dtype="float16"))
        return boxps.BoxWrapper(16, tables={"odd": odd}, threads=3)

    box, restored, keys = build(), build(), np.arange(120_000)
    for table, width in zip(box.tables.values(), (17, 34), strict=True):
        table.push(keys, np.random.default_rng(0).random((len(keys), width), np.float32))
    box.save_base(tmp_path / "a", tmp_path / "s", wait=wait)
    box.wait_save_done()
    restored.load(tmp_path / "a")
    served = boxps.ServingTable(tmp_path / "s")
    for name, table in box.tables.items():
        assert restored.tables[name].fingerprint() == table.fingerprint()
        assert np.array_equal(served.pull(keys, table=name), table.pull(keys))


@pytest.mark.cpu_only
@pytest.mark.parametrize("has_tier", [False, True])
def test_pulls_go_on_while_a_blocking_save_uploads_and_pushes_wait(
    tmp_path, bucket, monkeypatch, has_tier
):
    def look_in(folder, operation, *names):
        if operation == "rename":
            pulls.append(pool.submit(box.table.pull, KEYS).result(20))
            pushes.append(pool.submit(push, box, KEYS))
            with pytest.raises(TimeoutError):
                pushes[-1].result(0.05)
        return operate(folder, operation, *names)

    box = wrapper(**{"memory_limit": 400_000, "ssd_path": tmp_path} if has_tier else {})
    push(box, KEYS)
    before, pulls, pushes = box.table.pull(KEYS), [], []
    operate = remote_folder._RemoteFolder.__call__
    monkeypatch.setattr(remote_folder._RemoteFolder, "__call__", look_in)
    with ThreadPoolExecutor(4) as pool:
        box.save_base(f"{bucket.url}/model", f"{bucket.url}/serving")
    assert [np.array_equal(pulled, before) for pulled in pulls] == [True, True]
    assert box.table.pull([0])[0, 0] == 3


@pytest.mark.cpu_only
def test_a_trainer_goes_on_while_its_save_is_uploaded(write, bucket):
    trainer = Trainer("fm")
    data = trainer.dataset()
    data.set_filelist([write("label,a\n" + "1,x\n0,y\n" * 30, ".csv")])
    trainer.fit(data)
    expected = trainer.predict(data)
    trainer.save(f"{bucket.url}/model", wait=False)
    trainer.fit(data)
    assert "commit 1" in trainer.box.wait_save_done()
    restored = Trainer.load(f"{bucket.url}/model")
    again = restored.dataset()
    again.set_filelist([write("label,a\n" + "1,x\n0,y\n" * 30, ".csv")])
    assert np.array_equal(restored.predict(again), expected)


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_neither_waits_for_it_nor_harms_it(tmp_path, monkeypatch):
    box = sgd_box(keys=KEYS)
    with held_back(monkeypatch):
        box.save(tmp_path / "model", wait=False)
        if (child := os.fork()) == 0:
            try:
                box.wait_save_done()
            except boxps.StateError:
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
    assert "3,000 rows" in box.wait_save_done()


@pytest.mark.cpu_only
def test_python_s_exit_waits_for_it_and_tells_of_a_failure(tmp_path):
    code = """if True:
        import atexit, shutil, threading
        atexit.register(print, "cleaned up", flush=True)
        import boxps
        from boxps._engine.in_flight import SaveInFlight

        def late(self, write, start=SaveInFlight.start):
            start(self, lambda: threading.main_thread().join() or write())

        SaveInFlight.start = late
        for name in ("kept", "lost"):
            box = boxps.BoxWrapper(1)
            box.table.push([5], [[1, 1]])
            box.save(name, wait=False)
        shutil.rmtree("lost")
    """
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (120, "cleaned up\n", 1)
    assert done.stderr.startswith("boxps: a save that nothing waited for has failed: ")
    assert "lost" in done.stderr
    assert len(boxps.BoxWrapper(1).load(tmp_path / "kept")) == 2


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_ctrl_c_as_its_thread_starts_leaves_it_to_be_waited_for(tmp_path, monkeypatch, has_begun):
    def interrupted(thread, start=threading.Thread.start):
        if has_begun:
            start(thread)
        raise KeyboardInterrupt

    box = boxps.BoxWrapper(1)
    box.table.push([5], [[1, 1]])
    monkeypatch.setattr(threading.Thread, "start", interrupted)
    with pytest.raises(KeyboardInterrupt):
        box.save(tmp_path, wait=False)
    monkeypatch.undo()
    assert "(commit 1): 1 rows" in box.wait_save_done()
