"""A folder of checkpoints is followed layer by layer, and each task reads only its share."""

import json
from pathlib import Path

import numpy as np
import pytest

import boxps
from boxps import _saving
from boxps._data.fs.paths import locate
from boxps._engine.stored_tables import stored_tables
from boxps._model.predictor import Predictor
from boxps.serving._served import KeyPartition, ServedCheckpoint
from boxps.serving._watcher import Watcher
from helpers import push, sgd_box
from mixed_tables import mixed_box, train_pass

pytestmark = pytest.mark.cpu_only

FIXTURES = Path(__file__).parents[1] / "fixtures"
KEYS = np.arange(3000, dtype=np.uint64)


def assert_same_bits(model, partition, tables, keys=KEYS):
    for name, table in tables.items():
        expected = np.where(partition.owns(keys)[:, None], table.pull(keys), np.float32(0))
        pulled = model.rows.pull(keys, name)
        np.testing.assert_array_equal(pulled.view(np.uint32), expected.view(np.uint32), name)
        own = partition.owns(table.to_arrow()["key"].to_numpy())
        assert model.rows.key_counts()[name] == own.sum()


class Tasks:
    """The watchers of a single task, and of a cluster of three."""

    def __init__(self, folder):
        partitions = [KeyPartition(0, 1), *(KeyPartition(task, 3) for task in range(3))]
        self.watchers = {one: Watcher(locate(folder), one, 1, 1e-9) for one in partitions}

    def follow(self, box, keys=KEYS):
        """Returns the most loads that any has made since its first."""
        for partition, watcher in self.watchers.items():
            watcher.refresh()
            assert watcher.faults() == []
            assert_same_bits(watcher.model, partition, box.tables, keys)
        return max(watcher.counters["swaps"] for watcher in self.watchers.values())


def layers_of(folder, table="default"):
    return _saving.open_commit(folder).tables[table]["layers"]


def spoil(folder, layers):
    """The files keep their sizes, so that the writer builds on them, but cannot be read."""
    for layer in layers:
        for files in layer["rows"].values():
            for file in files:
                (folder / file["name"]).write_bytes(bytes(file["bytes"]))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_no_layer_is_read_twice_through_removals_decays_and_merges(tmp_path, dtype):
    box = sgd_box(3, 2, KEYS, dtype=dtype, embedx_threshold=0.5, show_click_decay_rate=0.9)
    box.save(tmp_path)
    tasks = Tasks(tmp_path)
    random = np.random.default_rng(0)
    counts = []
    for step in range(70):
        box.table.remove(random.integers(0, 60, 3))
        push(box, random.integers(0, 60, 4), shows=step % 7, seed=step)
        if step % 5 == 0:
            box.shrink_table()
        box.save(tmp_path)
        # It misses some checkpoints, among them those on both sides of the merge.
        if step % 4 == 1:
            assert tasks.follow(box) == 0
            spoil(tmp_path, layers_of(tmp_path))
            counts.append(len(layers_of(tmp_path)))
    assert counts[-3:] == [63, 4, 8]


def test_several_tables_are_followed_whichever_of_them_is_written_in_full(tmp_path):
    box = mixed_box()
    train_pass(box, 0)
    box.save(tmp_path)
    tasks = Tasks(tmp_path)
    keys = np.concatenate(
        [KEYS[:400], *(t.to_arrow()["key"].to_numpy() for t in box.tables.values())]
    )
    kinds = set()
    for step in range(1, 12):
        train_pass(box, step, count=40)
        box.tables["ids"].push(KEYS[:400], np.ones((400, 6)) / 100)
        if step % 4 == 0:
            box.shrink_table()
        box.save(tmp_path)
        tasks.follow(box, keys)
        layers = [layers_of(tmp_path, name) for name in box.tables]
        kinds.add(tuple(len(own) == 1 for own in layers))
        for own in layers:
            spoil(tmp_path, own)
    assert {(False, False, False), (False, True, False)} <= kinds


@pytest.mark.parametrize("abandoned", ["push", "removal", "decay"])
@pytest.mark.parametrize("is_later", [False, True])
def test_a_rollback_leaves_nothing_of_the_abandoned_history(tmp_path, abandoned, is_later):
    folder = tmp_path / "model"
    box = sgd_box(keys=KEYS, keep_checkpoints=9, show_click_decay_rate=0.5)
    box.save(folder)
    tasks = Tasks(folder)
    changes = {
        "push": lambda: push(box, [1, 2, 3]),
        "removal": lambda: box.table.remove([1, 2, 3]),
        "decay": box.shrink_table,
    }
    changes[abandoned]()
    box.save(folder)
    assert tasks.follow(box) == 0
    box.load(folder, commit=1)
    # With a later epoch, the new layer looks like a merged one.
    for _ in range(3 if is_later else 0):
        box.save(tmp_path / "elsewhere")
    push(box, [3, 4])
    box.save(folder)
    assert len(layers_of(folder)) == 2
    assert tasks.follow(box) == 1


def test_another_model_in_the_folder_is_loaded(tmp_path):
    sgd_box(keys=KEYS).save(tmp_path)
    tasks = Tasks(tmp_path)
    others = [sgd_box(keys=[1]), sgd_box(0, keys=[2]), sgd_box(5, keys=[3], dtype="float16")]
    for loads, box in enumerate([*others, mixed_box()], 1):
        box.save(tmp_path)
        assert tasks.follow(box) == loads


def test_a_damaged_layer_changes_nothing_in_any_table_until_it_is_mended(tmp_path):
    box = boxps.BoxWrapper(2, tables={"ids": boxps.TableSpec(2)})
    push(box, KEYS)
    box.save(tmp_path)
    tasks = Tasks(tmp_path)
    before = boxps.BoxWrapper(2, tables={"ids": boxps.TableSpec(2)})
    before.load(tmp_path)
    for table in box.tables.values():
        table.push(KEYS[:9], np.ones((9, 3)))
    box.save(tmp_path)
    intact = {path: path.read_bytes() for path in tmp_path.glob("*.rows")}
    spoil(tmp_path, layers_of(tmp_path, "ids")[-1:])
    for partition, watcher in tasks.watchers.items():
        watcher.refresh()
        assert "checksum" in watcher.faults()[0]
        assert_same_bits(watcher.model, partition, before.tables)
    for path, data in intact.items():
        path.write_bytes(data)
    assert tasks.follow(box) == 0


@pytest.mark.parametrize("is_running", [False, True])
def test_a_checkpoint_that_is_retired_while_it_is_read_gives_way_to_the_next(
    tmp_path, monkeypatch, is_running
):
    def retire_once(*arguments):
        monkeypatch.undo()
        later.save(tmp_path)
        return Predictor.for_serving(*arguments)

    box = sgd_box(keys=KEYS, keep_checkpoints=1)
    later = sgd_box(keys=KEYS[::2], keep_checkpoints=1)
    box.save(tmp_path)
    tasks = Tasks(tmp_path)
    push(box, [1])
    box.save(tmp_path)
    monkeypatch.setattr(Predictor, "for_serving", retire_once)
    tasks = tasks if is_running else Tasks(tmp_path)
    tasks.follow(later)
    assert not any(watcher.counters["refused"] for watcher in tasks.watchers.values())


def checkpoint_folders():
    manifests = FIXTURES.rglob("manifest-00000001.json")
    found = [
        one for one in manifests if json.loads(one.read_text())["commit"]["kind"] == "checkpoint"
    ]
    return sorted(str(one.parent.relative_to(FIXTURES)) for one in found)


@pytest.mark.parametrize("name", checkpoint_folders())
def test_stored_checkpoints_are_served_as_they_load(name):
    folder = FIXTURES / name
    partition = KeyPartition(1, 2)
    model = None
    for number in _saving.for_reading(folder).numbers():
        commit = _saving.open_commit(folder, number)
        stored = stored_tables(commit, for_all={"eager_vectors": False})
        box = boxps.BoxWrapper(**stored._asdict(), device="cpu")
        box.load(folder, commit=number)
        if model is None:
            model = ServedCheckpoint(commit, partition, 1)
        else:
            model.apply(commit)
        keys = np.concatenate([table.to_arrow()["key"].to_numpy() for table in box.tables.values()])
        # That model took its ids for dense integers, and has no row.
        assert len(keys) or name == "reading/paddle"
        assert_same_bits(model, partition, box.tables, keys)
