"""A wrapper whose tables differ in width, dtype and rule, for the tests of saving and serving."""

import numpy as np

import boxps
from boxps import optim

AGEING = {"show_click_decay_rate": 0.5, "delete_threshold": 0.08, "initial_range": 0.1}
SLOTS = [boxps.Slot("a"), boxps.Slot("b", table="ids"), boxps.Slot("c", table="users")]
TABLES = {
    # Rounding and admission depend on the clock, which a load must restore.
    "ids": boxps.TableSpec(5, config=boxps.Config(dtype="float16", **AGEING)),
    "users": boxps.TableSpec(
        3, 2, config=boxps.Config(optimizer=optim.RowWiseAdaGrad(), admit_probability=0.5, **AGEING)
    ),
}


def mixed_box(tables=TABLES, **settings):
    config = boxps.Config(embedx_threshold=0.3, **AGEING, **settings)
    return boxps.BoxWrapper(4, config=config, tables=tables)


def train_pass(box, seed, count=600, keys=400, slots=SLOTS):
    """Its gradients depend on what is pulled, so that any stale or lost row shows."""
    drawn = np.random.default_rng(seed).integers(1, keys, (len(slots), count))
    data = boxps.BoxPSDataset(box)
    data.update_settings(use_var=slots, batch_size=200)
    data.set_arrow({slot.name: column for slot, column in zip(slots, drawn, strict=True)})
    data.load_into_memory()
    data.begin_pass()
    for batch in data:
        for slot in slots:
            pooled = box.pull(batch, slots=[slot.name])
            box.push(batch, (pooled - 0.3) / 200, slots=[slot.name])
    data.end_pass()
    data.release_memory()


def fingerprints(box):
    return {name: table.fingerprint() for name, table in box.tables.items()}


def all_keys(box):
    """Those of every table, so that each table is also asked for keys that it lacks."""
    return np.concatenate([table.to_arrow()["key"].to_numpy() for table in box.tables.values()])


def assert_serves(source, box, keys):
    for name, table in box.tables.items():
        assert table.pull(keys).any()
        np.testing.assert_array_equal(source.pull(keys, table=name), table.pull(keys), name)
