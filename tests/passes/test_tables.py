"""Several tables in one wrapper, against a wrapper for each."""

import dataclasses
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

import boxps
import boxps.torch
from boxps import Config, Slot, TableSpec, optim
from helpers import USE_DEVICE, multislot_text, random_records, train

pytestmark = pytest.mark.device

AGEING = {"show_click_decay_rate": 0.6, "delete_threshold": 0.1}
CONTEXT = Config(embedx_threshold=0.4, initial_range=0.1)
PLAIN = Config(optimizer=optim.Adam(learning_rate=0.01), initial_range=0.1, seed=3, **AGEING)
WITH_ALL = Config(
    optimizer=optim.RowWiseAdaGrad(),
    dtype="float16",
    eager_vectors=True,
    admit_probability=0.4,
    initial_range=0.1,
    **AGEING,
)
# The tables' slots alternate, and their keys overlap.
SLOTS = [
    Slot("hour"),
    Slot("item", table="ids"),
    Slot("place"),
    Slot("history", table="ids", counted=False, keep_last=2),
]
NAMES = {"default": ["hour", "place"], "ids": ["item", "history"]}
TEXT = multislot_text(random_records(0, 3000, slots=4, keys=20_000))


def together(ids=PLAIN, **limit):
    config = dataclasses.replace(CONTEXT, **limit)
    return boxps.BoxWrapper(4, config=config, tables={"ids": TableSpec(99, 2, config=ids)})


def dataset_of(box, path, slots=SLOTS):
    data = boxps.BoxPSDataset(box)
    data.update_settings(use_var=slots, filelist=[path], batch_size=100)
    return data


def sweep(box, data, tables):
    data.local_shuffle(seed=1)
    for batch in data:
        for table in tables:
            pooled = box.pull(batch, slots=NAMES[table])
            offsets = np.arange(pooled.size, dtype=np.float32).reshape(pooled.shape) % 7 / 3 - 0.9
            clicks = np.arange(len(batch)) % 9 == 0
            box.push(batch, (pooled + offsets) / len(batch), slots=NAMES[table], clicks=clicks)


def train_passes(box, data, tables=NAMES):
    for _ in data.passes(300):
        sweep(box, data, tables)
        data.end_pass()
        box.shrink_table()


def apart(path, ids):
    """Each table's rows, from a wrapper that has it alone."""
    rows = {}
    boxes = boxps.BoxWrapper(4, config=CONTEXT), boxps.BoxWrapper(99, 2, config=ids)
    for table, box in zip(NAMES, boxes, strict=True):
        slots = [dataclasses.replace(s, table="default", used=s.table == table) for s in SLOTS]
        numbers = [number for number, slot in enumerate(slots) if slot.used]
        box.initialize_gpu_and_load_model(slot_vector=numbers)
        train_passes(box, dataset_of(box, path, slots), [table])
        rows[table] = box.table.to_arrow()
    return rows


def rows_of(box):
    return {name: table.to_arrow() for name, table in box.tables.items()}


@pytest.mark.parametrize(
    ("ids", "most_bytes"),
    [(PLAIN, None), (PLAIN, 2_000_000), (WITH_ALL, None), (WITH_ALL, 600_000)],
    ids=["plain", "under a limit", "with all options", "with both"],
)
def test_two_tables_equal_two_wrappers(write, tmp_path, ids, most_bytes):
    ids = dataclasses.replace(ids, delete_threshold=0.001)
    limit = {"memory_limit": most_bytes, "ssd_path": tmp_path / "ssd"} if most_bytes else {}
    box, path = together(ids, **limit), write(TEXT)
    train_passes(box, dataset_of(box, path))
    assert rows_of(box) == apart(path, ids)
    stats = [table.stats() for table in box.tables.values()]
    assert min(table["vectors"] for table in stats) > 100
    if most_bytes:
        assert sum(table["ram_bytes"] for table in stats) <= most_bytes
        assert sum(table["ssd_bytes_read"] for table in stats) > 0


KILLED = """
import os, signal, sys
sys.path[:0] = sys.argv[3:]
from test_tables import *
box = together(WITH_ALL)
data = dataset_of(box, sys.argv[1])
for number, _ in enumerate(data.passes(300)):
    sweep(box, data, NAMES)
    if number == 4:
        os.kill(os.getpid(), signal.SIGKILL)
    data.end_pass()
    box.shrink_table()
    box.save(sys.argv[2])
"""


def test_so_they_do_after_a_kill_and_a_resume(write, tmp_path, request):
    path, folders = write(TEXT), (request.path.parent, request.path.parents[1])
    command = [sys.executable, "-c", USE_DEVICE + KILLED, path, tmp_path / "run", *folders]
    assert subprocess.run(command, timeout=120, check=False).returncode == -signal.SIGKILL
    box = together(WITH_ALL)
    box.load(tmp_path / "run")
    train_passes(box, dataset_of(box, write("".join(TEXT.splitlines(True)[1200:]))))
    assert rows_of(box) == apart(path, WITH_ALL)


@pytest.mark.parametrize("bad", list(NAMES))
@pytest.mark.parametrize("skips", [False, True])
def test_a_bad_gradient_in_one_table_changes_none(write, bad, skips):
    box = together(WITH_ALL, skip_bad_gradients=skips)
    data = dataset_of(box, write(TEXT))
    embeddings = {table: boxps.torch.Embedding(box, slots) for table, slots in NAMES.items()}
    bias = torch.zeros(1, requires_grad=True)
    optimizer = boxps.torch.SparseOptimizer(box, torch.optim.SGD([bias], 1))

    def step(batch, bad=None):
        optimizer.zero_grad()
        parts = (e(batch).mean() * (np.nan if t == bad else 1) for t, e in embeddings.items())
        (sum(parts) + bias).backward()
        return optimizer.step()

    def fingerprints(has_bad_step):
        data.load_into_memory()
        data.begin_pass()
        first, second, third, *_ = data
        assert step(first)
        if has_bad_step and skips:
            assert not step(second, bad)
        elif has_bad_step:
            with pytest.raises(boxps.DataError, match=f"slot '({'|'.join(NAMES[bad])})'"):
                step(second, bad)
        assert step(third)
        data.end_pass()
        return [table.fingerprint() for table in box.tables.values()]

    with_bad_step = fingerprints(True)
    assert bias.item() == -2
    box = together(WITH_ALL)
    data = dataset_of(box, write(TEXT))
    embeddings = {table: boxps.torch.Embedding(box, slots) for table, slots in NAMES.items()}
    optimizer = boxps.torch.SparseOptimizer(box)
    assert with_bad_step == fingerprints(False)


def test_a_pull_takes_the_slots_of_one_table(write):
    box = together()
    data = dataset_of(box, write(TEXT))
    assert list(box.tables) == ["default", "ids"]
    assert box.table is box.tables["default"]
    assert boxps.torch.Embedding(box, ["history"]).width == 102
    data.load_into_memory()
    data.begin_pass()
    batch = next(iter(data))
    assert box.pull(batch).shape == (100, 2, 7)
    assert box.pull(batch, slots=["history"]).shape == (100, 1, 104)
    assert list(boxps.torch.Embedding(box, pooling=None)(batch)) == NAMES["default"]
    with pytest.raises(ValueError, match=r"'hour'.*'item'|one table"):
        box.pull(batch, slots=["hour", "item"])


def test_a_table_may_have_no_slot(dataset):
    box, alone = together(), boxps.BoxWrapper(4, config=CONTEXT)
    for wrapper in (box, alone):
        train(wrapper, dataset(wrapper, random_records(0, 50)))
    assert (box.table.to_arrow(), len(box.tables["ids"])) == (alone.table.to_arrow(), 0)


def test_a_table_that_training_leaves_empty_is_warned_of_once(write):
    box = together()
    data = dataset_of(box, write(TEXT))
    for _ in data.passes(1000):
        sweep(box, data, [])
    with pytest.warns(RuntimeWarning, match=r"'ids' is still empty.*'item', 'history'") as caught:
        train_passes(box, data, ["default"])
    assert len(caught) == 1


def test_a_table_of_imported_rows_may_stay_frozen(write):
    box = together()
    box.tables["ids"].import_arrow({"key": [1], "show": [100.0]})
    data = dataset_of(box, write(TEXT))
    for _ in data.passes(1000):
        sweep(box, data, ["default"])
    assert len(box.tables["ids"]) == 1


def test_a_key_space_in_two_tables_is_warned_of(write):
    slots = [*SLOTS[:3], Slot("history", key_space="item")]
    with pytest.warns(boxps.DataWarning, match="'history' has the key space of 'item', but"):
        dataset_of(together(), write(TEXT), slots).load_into_memory()


@pytest.mark.parametrize(
    ("tables", "error", "words"),
    [
        ({"default": TableSpec(4)}, ValueError, "the wrapper's own"),
        ({" ": TableSpec(4)}, ValueError, "needs a name"),
        ({"ids": 4}, TypeError, "TableSpec"),
        ([TableSpec(4)], TypeError, "dict"),
        ({"ids": TableSpec(4, config=Config(keep_checkpoints=9))}, ValueError, "keep_checkpoints"),
    ],
)
def test_bad_tables_are_refused_by_name(tables, error, words):
    with pytest.raises(error, match=words):
        boxps.BoxWrapper(tables=tables)


def test_a_slot_of_an_unknown_table_is_refused_by_name(write):
    with pytest.raises(ValueError, match="slot 'item' is in the table 'ids'"):
        dataset_of(boxps.BoxWrapper(), write(TEXT)).load_into_memory()
