"""Checkpoints of float16 tables, and exports at lower precision, against NumPy."""

import json

import numpy as np
import pytest

import boxps
from boxps import optim
from helpers import push

pytestmark = pytest.mark.cpu_only

KEYS = list(range(500))
SHOWS = np.arange(500) % 4 + 1
# Odd widths leave a record at no multiple of 4 bytes; the last has every length of SIMD run.
WIDTHS = [(0, 0), (1, 0), (3, 2), (5, 3), (16, 0), (0, 7), (70, 5)]


def new_box(dtype="float32", widths=(3, 2), **settings):
    """Some of the keys that get `SHOWS` earn a vector."""
    config = boxps.Config(dtype=dtype, embedx_threshold=0.25, initial_range=0.1, **settings)
    return boxps.BoxWrapper(*widths, config=config)


def columns(box):
    rows = box.table.to_arrow()
    return {name: np.array(rows[name].to_pylist()) for name in rows.column_names}


def stored_rows(folder):
    """The latest layer's rows with a vector, read as `docs/reference/stored-format.md` says."""
    table = json.loads(max(folder.glob("manifest-*")).read_text())["commit"]["tables"]["default"]
    dtype = [(one["name"], one["type"], (one["width"],)) for one in table["groups"]["vectors"]]
    files = table["layers"][-1]["rows"]["vectors"]
    rows = np.concatenate([np.fromfile(folder / file["name"], dtype) for file in files])
    return rows[np.argsort(rows["key"][:, 0])]


def quantize(vectors):
    scale = np.abs(vectors).max(1, keepdims=True, initial=0) / np.float32(127)
    return np.rint(vectors / np.where(scale > 0, scale, 1)).astype(np.int8), scale


def as_served(rows, dtype):
    vectors = rows[:, 3:]
    rounded = np.multiply(*quantize(vectors)) if dtype == "int8" else vectors.astype(dtype)
    return np.hstack([rows[:, :3], rounded])


@pytest.mark.parametrize("widths", WIDTHS)
@pytest.mark.parametrize("rule", [optim.AdaGrad, optim.Adam])
@pytest.mark.parametrize("saved", ["float32", "float16"])
@pytest.mark.parametrize("loaded", ["float32", "float16"])
def test_a_checkpoint_of_either_dtype_loads_into_either(tmp_path, widths, rule, saved, loaded):
    box = new_box(saved, widths, optimizer=rule())
    for seed in range(2):
        push(box, KEYS[seed * 400 :], SHOWS[seed * 400 :], seed)
        box.save(tmp_path)
    other = new_box(loaded, widths, optimizer=rule())
    other.load(tmp_path)
    found = columns(other)
    for name, expected in columns(box).items():
        rounded = expected.astype(loaded) if name in ("embedx", "expand") else expected
        np.testing.assert_array_equal(found[name], rounded, name)

    push(other, [1])
    is_incremental = saved == loaded or not sum(widths)
    assert f": {1 if is_incremental else len(KEYS)} rows" in other.save(tmp_path)
    again = new_box(loaded, widths, optimizer=rule())
    again.load(tmp_path)
    assert again.table.fingerprint() == other.table.fingerprint()


def test_a_float16_table_is_stored_at_that_precision(tmp_path):
    box = new_box("float16")
    push(box, KEYS, shows=5)
    box.save(tmp_path)
    stored = stored_rows(tmp_path)
    assert (stored["embedx"].dtype, stored["embedx_state"].dtype) == (np.float16, np.float32)
    for name in ("embedx", "embedx_state", "expand", "expand_state"):
        np.testing.assert_array_equal(stored[name], columns(box)[name], name)


@pytest.mark.parametrize("remedy", ["remove", "replace"])
def test_a_weight_beyond_float16_is_refused_for_as_long_as_the_model_has_it(tmp_path, remedy):
    box, half = new_box(), new_box("float16")
    push(box, KEYS, SHOWS)
    box.table.import_arrow({"key": [9, 10], "expand": [[0, -70_000], [65_504, 0]]})
    box.save(tmp_path)
    push(half, [1000])
    with pytest.raises(boxps.CheckpointError, match=r"key 9 has the weight -70000, .* float16"):
        half.load(tmp_path)
    assert half.table.to_arrow()["key"].to_pylist() == [1000]

    box.table.remove([9]) if remedy == "remove" else box.table.import_arrow({"key": [9]})
    box.save(tmp_path)
    half.load(tmp_path)
    assert half.table.pull([9, 10])[:, 6:].tolist() == [[0, 0], [65_504, 0]]


def test_the_next_delta_brings_servers_the_rows_that_a_load_has_rounded(tmp_path):
    box, half = new_box(delta_threshold=0.25), new_box("float16", delta_threshold=0.25)
    push(box, KEYS, SHOWS)
    box.save_base(tmp_path / "model", tmp_path / "exports")
    half.load(tmp_path / "model")
    half.save_delta(tmp_path / "exports")
    served = boxps.ServingTable(tmp_path / "exports").pull(KEYS)
    np.testing.assert_array_equal(served, half.table.pull(KEYS))
    assert (served != box.table.pull(KEYS)).any()


@pytest.mark.parametrize("widths", WIDTHS)
@pytest.mark.parametrize("rows", ["float32", "float16"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_a_base_and_the_deltas_after_a_resume_serve_rounded_rows(tmp_path, widths, rows, dtype):
    box = new_box(rows, widths, show_click_decay_rate=0.5)
    push(box, KEYS[:400], SHOWS[:400])
    box.save_base(tmp_path / "model", tmp_path / "base", dtype=dtype)
    serving = boxps.ServingTable(tmp_path / "base")
    np.testing.assert_array_equal(serving.pull(KEYS), as_served(box.table.pull(KEYS), dtype))
    for seed in (1, 2):
        box = new_box(rows, widths, show_click_decay_rate=0.5)
        box.load(tmp_path / "model")
        # Keys go, come, earn a vector, and come back without one.
        box.table.remove(KEYS[seed::3])
        box.shrink_table()
        push(box, KEYS[200:], SHOWS[200:], seed)
        box.save_delta(tmp_path / f"delta-{seed}")
        box.save(tmp_path / "model")
        assert serving.apply(tmp_path / f"delta-{seed}")
        np.testing.assert_array_equal(serving.pull(KEYS), as_served(box.table.pull(KEYS), dtype))
        assert len(serving) == len(box.table)


def test_an_int8_row_is_stored_as_steps_of_its_own_scale(tmp_path):
    random = np.random.default_rng(0)
    vectors = random.normal(size=(60, 5)) * 10.0 ** np.arange(-30, 30)[:, None]
    vectors = np.vstack([vectors, np.zeros(5), [127, 0.5, 1.5, -2.5, -127]]).astype(np.float32)
    box = boxps.BoxWrapper(3, 2)
    keys = np.arange(len(vectors))
    box.table.import_arrow({"key": keys, "embedx": vectors[:, :3], "expand": vectors[:, 3:]})
    box.save_base(tmp_path / "model", tmp_path / "base", dtype="int8")
    stored, (steps, scale) = stored_rows(tmp_path / "base"), quantize(vectors)
    assert stored.itemsize == 28 + 5
    np.testing.assert_array_equal(np.hstack([stored["embedx"], stored["expand"]]), steps)
    np.testing.assert_array_equal(stored["scale"], scale)
    served = boxps.ServingTable(tmp_path / "base").pull(keys)[:, 3:]
    assert (np.abs(served - vectors) <= 0.5001 * scale).all()
    assert served[-1].tolist() == [127, 0, 2, -2, -127]


def test_every_finite_float16_is_served_exactly(tmp_path):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    vectors = halves[np.isfinite(halves)].astype(np.float32).reshape(-1, 31)
    box, keys = boxps.BoxWrapper(31), np.arange(len(vectors))
    box.table.import_arrow({"key": keys, "embedx": vectors})
    box.save_base(tmp_path / "model", tmp_path / "base", dtype="float16")
    assert boxps.ServingTable(tmp_path / "base").pull(keys)[:, 3:].tobytes() == vectors.tobytes()
