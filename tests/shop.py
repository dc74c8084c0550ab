"""A small click log with a history, for jobs of several tables."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

COLUMNS = ("label", "user", "item", "history", "hour", "price", "age")
ROLES = {"dense": ["price", "age"], "split": {"history": "^"}}
MIXED = {"dim": {"*": 4, "user": 12, "item": 12}, "share": {"history": "item"}}
MIXED_FLAGS = (
    *("--dense", "price,age", "--split", "history=^"),
    *("--dim", 4, "--dim", "user,item,history=12", "--share", "history=item"),
)


def shop_log(count, seed, users=40):
    """The label follows the item, the hour and the age, which lies far from zero."""
    random = np.random.default_rng(seed)
    item, hour, age = (
        random.integers(0, 30, count),
        random.integers(0, 6, count),
        random.normal(size=count),
    )
    logit = (item % 3 - 1) + (hour % 2 * 2 - 1) + 1.5 * age
    history = ["^".join(map(str, random.integers(0, 35, 1 + n % 5))) for n in range(count)]
    label = (random.random(count) < 1 / (1 + np.exp(-logit))).astype(int)
    user = random.integers(0, users, count)
    columns = label, user, item, history, hour, random.random(count), 1000 + age
    return pa.table(dict(zip(COLUMNS, columns, strict=True)))


def write_log(path, count, seed, columns=COLUMNS, **options):
    Path(path).parent.mkdir(exist_ok=True)
    pyarrow.csv.write_csv(shop_log(count, seed, **options).select(list(columns)), str(path))


def predictions(trainer, path):
    data = trainer.dataset()
    data.set_filelist([path])
    return trainer.predict(data)


def rows_by_key(table):
    return {row["key"]: row for row in table.to_arrow().to_pylist()}


def noisy_log(count, seed, ids=300):
    """Only the item tells of the label, so later epochs learn the other columns' noise."""
    random = np.random.default_rng(seed)
    item = random.integers(0, 6, count)
    label = (random.random(count) < 0.2 + 0.1 * item).astype(int)
    noise = {name: random.integers(0, ids, count) for name in ("user", "page", "city")}
    return pa.table({"label": label, "item": item, **noise})
