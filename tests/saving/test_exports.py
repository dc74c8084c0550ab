"""Bases, deltas, and the ageing that decides what they hold."""

import datetime
import json
import threading
from dataclasses import replace
from itertools import count

import numpy as np
import pytest

import boxps
from helpers import GOLDEN, keys_of, push, random_records, run_python, sweep, train

KEYS = list(range(3001))


@pytest.fixture
def export(tmp_path):
    """Saves a base, or without a date a delta, to a new folder, and returns that."""
    numbers = count()

    def save(box, date=None, **extras):
        folder = tmp_path / f"export-{next(numbers)}"
        if date is None:
            report = box.save_delta(folder, **extras)
        else:
            report = box.save_base(tmp_path / "batch", folder, date, **extras)
        assert len(report.splitlines()) == 1
        return folder

    return save


def exported_keys(folder):
    table = json.loads(max(folder.glob("manifest-*")).read_text())["commit"]["tables"]["default"]
    keys = set()
    for group, files in table["layers"][0]["rows"].items():
        dtype = [(c["name"], c["type"], (c["width"],)) for c in table["groups"][group]]
        keys.update(*(np.fromfile(folder / f["name"], dtype)["key"][:, 0].tolist() for f in files))
    return keys


def one_pass(box, dataset, keys, need_save_delta):
    data = dataset(box, [[[key], []] for key in keys])
    data.begin_pass()
    sweep(box, data)
    data.end_pass(need_save_delta)


@pytest.mark.cpu_only
def test_bases_deltas_and_shrinks_pick_paddles_keys(export):
    golden = json.loads((GOLDEN / "paddle-table.json").read_text())
    box = boxps.BoxWrapper(8, config=replace(boxps.Config.production(), initial_range=0))
    day, checked = datetime.date(2026, 1, 1), 0
    for step in golden["steps"]:
        if step["op"] == "push":
            rows = step["rows"]
            columns = {
                f"{name}s": [row[name] for row in rows] for name in ("show", "click", "slot")
            }
            grads = [[row["embed_g"], *row["embedx_g"]] for row in rows]
            box.table.push([int(row["key"]) for row in rows], grads, **columns)
            continue
        if step["op"] == "pull":
            pulled = box.table.pull([int(key) for key in step["pulled"]])
            np.testing.assert_allclose(pulled, list(step["pulled"].values()), 1e-6, 1e-6)
            continue
        keys = None
        if step["op"] == "shrink":
            assert len(box.table) - len(step["keys"]) == box.shrink_table()
        elif step["mode"] == 3:
            for _ in range(step["repeat"]):
                day += datetime.timedelta(1)
                export(box, f"{day:%Y%m%d}")
        elif step["mode"] != 0:
            keys = exported_keys(export(box, f"{day:%Y%m%d}" if step["mode"] == 2 else None))
        keys = set(box.table.to_arrow()["key"].to_pylist()) if keys is None else keys
        assert keys == set(map(int, step["keys"]))
        checked += 1
    assert checked == 15


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_with_thresholds_0_a_base_and_its_deltas_equal_a_fresh_base(dataset, export, dtype):
    config = boxps.Config(embedx_threshold=0.3, show_click_decay_rate=0.9, delete_threshold=0.085)
    box = boxps.BoxWrapper(3, 2, config=config)
    train(box, dataset(box, random_records(0, 200)))
    serving = boxps.ServingTable(export(box, "20260101", dtype=dtype))
    for seed in range(1, 5):
        box.table.remove([seed, 50 + seed])
        box.shrink_table()
        train(box, dataset(box, random_records(seed, 100)))
        box.table.remove([10 + seed])
        assert serving.apply(export(box))
    fresh, rows = boxps.ServingTable(export(box, "20260101", dtype=dtype)), box.table.pull(KEYS)
    rows[:, 3:] = rows[:, 3:].astype(dtype)
    assert len(serving) == len(fresh) == len(box.table)
    np.testing.assert_array_equal(serving.pull(KEYS), rows)
    np.testing.assert_array_equal(fresh.pull(KEYS), rows)


def test_a_delta_takes_the_changes_up_to_the_latest_pass_that_asked(box, dataset, export, tmp_path):
    serving = boxps.ServingTable(export(box, "20260101"))
    one_pass(box, dataset, [1], False)
    one_pass(box, dataset, [2, 3], True)
    one_pass(box, dataset, [3, 4], False)
    push(box, [5])
    box.set_test_mode(True)
    one_pass(box, dataset, [1, 4, 6], True)
    box.set_test_mode(False)
    box.save(tmp_path / "model")
    box.load(tmp_path / "model")
    serving.apply(export(box))
    assert keys_of(serving, KEYS) == {1, 2, 3}
    np.testing.assert_array_equal(serving.pull([3]), box.table.pull([3]))
    assert exported_keys(export(box)) == set()
    one_pass(box, dataset, [], True)
    assert exported_keys(export(box)) == {4, 5}
    one_pass(box, dataset, [7], False)
    assert 7 in exported_keys(export(box, "20260101"))


def test_unseen_days_follow_the_dates_of_bases_and_end_with_a_push(dataset, export, tmp_path):
    box = boxps.BoxWrapper(2, config=boxps.Config(delete_after_unseen_days=1))
    push(box, [1, 2, 3])
    for date in ("20260105", "20260105", "20260101", "", "20260103", "20270101"):
        export(box, date)
    one_pass(box, dataset, [2], True)
    box.set_test_mode(True)
    one_pass(box, dataset, [3], True)
    assert box.table.to_arrow()["unseen_days"].to_pylist() == [1, 0, 1]
    assert box.shrink_table() == 0
    export(box, "20270102")
    box.load(tmp_path / "batch")
    export(box, "20270102")
    assert (box.shrink_table(), keys_of(box.table, KEYS)) == (2, {2})


def test_a_shrink_during_a_preload_is_as_one_before_it(dataset):
    config = boxps.Config(embedx_threshold=0.3, show_click_decay_rate=0.5, delete_threshold=0.08)
    fingerprints = set()
    for moment in ("before", "during", "after"):
        box = boxps.BoxWrapper(4, config=config)
        train(box, dataset(box, random_records(0, 400)))
        data = dataset(box, random_records(1, 400), load=False)
        steps = [data.preload_into_memory, data.wait_preload_done]
        steps.insert(["before", "during", "after"].index(moment), box.shrink_table)
        assert max(step() or 0 for step in steps) > 100
        train(box, data)
        fingerprints.add(box.table.fingerprint())
    assert len(fingerprints) == 1


@pytest.mark.cpu_only
class TestOnAnyDevice:
    def test_freed_rows_are_reused(self):
        config = boxps.Config(embedx_threshold=0.2, delete_threshold=1)
        box, sizes = boxps.BoxWrapper(16, config=config), []
        for start in range(0, 200_000, 20_000):
            push(box, range(start, start + 20_000), shows=np.arange(20_000) % 3)
            sizes.append(box.table.stats()["bytes"])
            assert (box.shrink_table(), box.table.stats()["vectors"]) == (20_000, 0)
        assert max(sizes) < 1.15 * sizes[0]

    def test_a_chain_takes_only_its_next_link(self, box, export, tmp_path):
        twin = boxps.BoxWrapper(4)
        for each in (twin, box):
            push(each, [1, 2])
            base = export(each, "20260101")
            each.table.remove([1])
        foreign, first = export(twin), export(box)
        push(box, [3])
        second, serving = export(box), boxps.ServingTable(base)
        rows, version = serving.pull(KEYS), serving.version
        for folder, cause in [
            (second, "a delta between them is missing"),
            (foreign, "another base"),
            (export(twin, "20260101"), "another base, not a delta"),
            (tmp_path / "batch", "a checkpoint"),
        ]:
            with pytest.raises(boxps.CheckpointError, match=f"{folder.name}/manifest.*{cause}"):
                serving.apply(folder)
        assert serving.version == version
        np.testing.assert_array_equal(serving.pull(KEYS), rows)

        assert serving.apply(first)
        (file,) = second.glob("*.rows")
        data = file.read_bytes()
        for harmed in (data[:-1], data[:-1] + bytes([data[-1] ^ 1])):
            file.write_bytes(harmed)
            with pytest.raises(boxps.CheckpointError, match=file.name):
                serving.apply(second)
        assert keys_of(serving, KEYS) == {2}
        file.write_bytes(data)
        assert [serving.apply(f) for f in (second, second, first, base)] == [True] + [False] * 3
        assert keys_of(serving, KEYS) == {2, 3}
        with pytest.raises(boxps.CheckpointError, match="this is a delta"):
            boxps.ServingTable(second)
        with pytest.raises(boxps.CheckpointError, match="serving export"):
            box.load(base)

    def test_after_a_rollback_only_the_same_work_gives_the_same_delta(self, box, export, tmp_path):
        push(box, [1, 2])
        base = export(box, "20260101")
        box.table.remove([1])
        box.save(tmp_path / "model")
        deltas = []
        for seed in (1, 1, 2):
            box.load(tmp_path / "model")
            push(box, [3], seed=seed)
            deltas.append(export(box))
            push(box, [4])
            deltas.append(export(box))
        serving = boxps.ServingTable(base)
        assert [serving.apply(deltas[n]) for n in (0, 2, 3)] == [True, False, True]
        serving = boxps.ServingTable(base)
        serving.apply(deltas[4])
        for abandoned in deltas[:2]:
            with pytest.raises(boxps.CheckpointError, match="abandoned history"):
                serving.apply(abandoned)
        assert keys_of(serving, KEYS) == {2, 3}

    def test_one_folder_can_take_every_export(self, box, tmp_path):
        folder = tmp_path / "serving"
        push(box, [1])
        box.save_delta(folder, tensors={"w": np.ones(1)}, metadata={"n": 1})
        serving = boxps.ServingTable(folder)
        for key in (2, 3):
            push(box, [key])
            box.save_delta(folder, metadata={"n": key})
        assert [serving.apply(folder), serving.apply(folder)] == [True, False]
        assert keys_of(serving, KEYS) == {1, 2, 3}
        assert (serving.tensors, serving.metadata) == ({"w": 1}, {"n": 3})
        for key in range(4, 9):
            box.save_base(tmp_path / "batch", folder, tensors={"w": np.zeros(1)})
            push(box, [key])
            box.save_delta(folder)
        assert len(list(folder.glob("manifest-*"))) == 2 * box.config.keep_checkpoints
        serving = boxps.ServingTable(folder)
        assert (len(serving), serving.tensors) == (8, {"w": 0})
        with pytest.raises(boxps.CheckpointError, match="holds serving exports"):
            box.save(folder)
        with pytest.raises(boxps.CheckpointError, match="holds checkpoints"):
            box.save_delta(tmp_path / "batch")

    def test_a_base_that_fails_changes_nothing(self, export):
        box = boxps.BoxWrapper(1)
        box.table.import_arrow({"key": [7], "embedx": [1e5]})
        export(box, "20260101")
        push(box, [8])
        rows = box.table.to_arrow()
        with pytest.raises(boxps.DataError, match=r"key 7.*float16"):
            export(box, "20260102", dtype="float16")
        assert box.table.to_arrow() == rows

    def test_each_pull_sees_one_version(self, box, export):
        keys = np.arange(30_000)
        push(box, keys)
        serving, deltas = boxps.ServingTable(export(box, "20260101")), []
        for _ in range(15):
            push(box, keys)
            deltas.append(export(box))
        applier = threading.Thread(target=lambda: [serving.apply(delta) for delta in deltas])
        applier.start()
        seen = []
        while applier.is_alive():
            seen.append(np.unique(serving.pull(keys)[:, 0]))
        assert {len(shows) for shows in seen} == {1}
        assert serving.pull([0])[0, 0] == 16

    def test_serving_needs_no_torch(self, box, export):
        push(box, [5])
        code = """
            import sys
            sys.modules["torch"] = None
            serving = boxps.ServingTable(sys.argv[1])
            print(serving.pull([5, 6])[:, 0], serving.tensors["w"])
        """
        assert run_python(code, export(box, "", tensors={"w": np.ones(1)})) == "[1. 0.] [1.]\n"

    @pytest.mark.parametrize(
        "settings",
        [
            {"show_click_decay_rate": 1.5},
            {"delete_threshold": -1},
            {"delta_keep_days": float("nan")},
            {"keep_checkpoints": 0},
            {"memory_limit": 10**9},
        ],
    )
    def test_a_setting_out_of_range_is_named(self, settings):
        with pytest.raises(ValueError, match=next(iter(settings))):
            boxps.Config(**settings)
