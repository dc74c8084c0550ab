"""All of a wrapper's tables in one checkpoint, and in one version of an export."""

import json
import re

import numpy as np
import pytest

import boxps
from helpers import contents
from mixed_tables import TABLES, all_keys, assert_serves, fingerprints, mixed_box, train_pass

cpu_only = pytest.mark.cpu_only


def manifest(folder):
    return json.loads(max(folder.glob("manifest-*")).read_text())["commit"]


def rows_written(report):
    return int(re.search("([0-9,]+) rows", report)[1].replace(",", ""))


def assert_resumes(new_box, folder, **sizes):
    """A run that is loaded anew after each pass equals one that never stops."""
    steady = mixed_box()
    resumed = new_box()
    for seed in range(4):
        for box in (steady, resumed):
            train_pass(box, seed, **sizes)
            if seed == 1:
                assert box.shrink_table() > 0
        resumed.save(folder)
        resumed = new_box()
        resumed.load(folder)
        assert fingerprints(resumed) == fingerprints(steady)
    return resumed


@pytest.mark.device
def test_a_resumed_run_is_the_uninterrupted_one(tmp_path):
    assert_resumes(mixed_box, tmp_path)
    tables = manifest(tmp_path)["tables"]
    assert tables["ids"]["clock"]["steps"] > 0
    assert tables["users"]["clock"]["records"] == 4 * 600


@cpu_only
def test_so_it_is_under_a_memory_limit(tmp_path):
    limit = 1_500_000
    tier = {"memory_limit": limit, "ssd_path": tmp_path / "ssd"}
    box = assert_resumes(lambda: mixed_box(**tier), tmp_path / "model", count=2500, keys=20_000)
    stats = [table.stats() for table in box.tables.values()]
    assert sum(one["ram_bytes"] for one in stats) <= limit
    assert sum(one["ssd_keys"] for one in stats) > 0


@cpu_only
def test_so_it_is_in_a_remote_folder_which_also_serves(bucket):
    box = assert_resumes(mixed_box, f"{bucket.url}/model")
    box.save_base(f"{bucket.url}/model", f"{bucket.url}/base")
    assert_serves(boxps.ServingTable(f"{bucket.url}/base"), box, all_keys(box))


@cpu_only
def test_a_save_writes_only_what_changed_in_any_table(tmp_path):
    box = mixed_box()
    train_pass(box, 0)
    assert rows_written(box.save(tmp_path)) == len(all_keys(box))
    box.tables["ids"].push([1, 2], np.ones((2, 6)))
    assert box.tables["users"].remove(all_keys(box)[-3:]) == 3
    assert ": 2 rows, 3 removals" in box.save(tmp_path)
    restored = mixed_box()
    restored.load(tmp_path)
    assert fingerprints(restored) == fingerprints(box)
    assert ": 0 rows, 0 removals" in restored.save(tmp_path)


@cpu_only
@pytest.mark.parametrize(
    ("tables", "cause"),
    [
        ({"ids": TABLES["ids"]}, r"table 'users', of dimensions \(3, 2\), which this wrapper"),
        (TABLES | {"ads": boxps.TableSpec(2)}, "the table 'ads', which the model lacks"),
        (TABLES | {"ids": boxps.TableSpec(6)}, r"table 'ids': .* \(5, 0\), .* \(6, 0\)"),
        (TABLES | {"users": boxps.TableSpec(3, 2)}, "table 'users': .* is RowWiseAdaGrad"),
    ],
)
def test_a_wrapper_with_other_tables_is_told_which_and_keeps_its_rows(tmp_path, tables, cause):
    box = mixed_box()
    train_pass(box, 0)
    box.save(tmp_path)
    other = mixed_box(tables)
    other.table.push([1], np.ones((1, 5)))
    before = fingerprints(other)
    with pytest.raises(boxps.CheckpointError, match=cause):
        other.load(tmp_path)
    assert fingerprints(other) == before


def damage_last_table(folder):
    """Its size stays, so it shows only once the other tables have been read."""
    name = manifest(folder)["tables"]["users"]["layers"][-1]["rows"]["vectors"][0]["name"]
    (folder / name).write_bytes(bytes((folder / name).stat().st_size))
    return name


@cpu_only
def test_damage_to_one_table_changes_none(tmp_path):
    box = mixed_box()
    train_pass(box, 0)
    box.save_base(tmp_path / "model", tmp_path / "base")
    serving, keys = boxps.ServingTable(tmp_path / "base"), all_keys(box)
    old = mixed_box()
    old.load(tmp_path / "model")
    before = fingerprints(old), serving.version
    train_pass(box, 1)
    box.save_delta(tmp_path / "delta")
    box.save(tmp_path / "model")
    for folder, read in ((tmp_path / "model", old.load), (tmp_path / "delta", serving.apply)):
        with pytest.raises(boxps.CheckpointError, match=damage_last_table(folder)):
            read(folder)
    assert (fingerprints(old), serving.version) == before
    assert_serves(serving, old, keys)


@cpu_only
def test_deltas_keep_every_table_current_also_after_a_resume(tmp_path):
    box = mixed_box()
    train_pass(box, 0)
    box.save_base(tmp_path / "model", tmp_path / "exports", "20260101")
    serving, keys = boxps.ServingTable(tmp_path / "exports"), all_keys(box)
    for seed in range(1, 4):
        train_pass(box, seed, count=200)
        assert box.shrink_table() > 0
        box.save(tmp_path / "model")
        box = mixed_box()
        box.load(tmp_path / "model")
        box.save_delta(tmp_path / "exports")
        assert serving.apply(tmp_path / "exports")
        keys = np.concatenate([keys, all_keys(box)])
        for source in (serving, boxps.ServingTable(tmp_path / "exports")):
            assert_serves(source, box, keys)
            assert len(source) == len(all_keys(box))
    with pytest.raises(ValueError, match="no table 'ads'; the tables are: default, ids, users"):
        serving.pull([1], table="ads")


@cpu_only
def test_an_export_s_id_follows_from_every_table(tmp_path):
    box = mixed_box()
    box.save_base(tmp_path / "model", tmp_path / "base")

    def id_after_push(name, folder):
        box.load(tmp_path / "model")
        box.tables[name].push([1], np.ones((1, 6)))
        box.save_delta(tmp_path / folder)
        return manifest(tmp_path / folder)["id"]

    assert id_after_push("ids", "a") == id_after_push("ids", "b") != id_after_push("users", "c")


@cpu_only
def test_a_base_that_one_table_cannot_write_leaves_no_trace_in_any(tmp_path):
    box = mixed_box()
    train_pass(box, 0)
    box.save_base(tmp_path / "model", tmp_path / "base", "20260101")
    box.tables["users"].import_arrow({"key": [7], "show": [9], "embedx": [[1e6, 0, 0]]})
    before = fingerprints(box), contents(tmp_path)
    with pytest.raises(boxps.DataError, match=r"table 'users': key 7 .* too large for float16"):
        box.save_base(tmp_path / "model", tmp_path / "base", "20260102", dtype="float16")
    assert (fingerprints(box), contents(tmp_path)) == before
    assert not any(any(one.to_arrow()["unseen_days"].to_numpy()) for one in box.tables.values())
