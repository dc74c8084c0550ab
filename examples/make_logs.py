"""Writes a small shop's train.csv, test.csv and items.csv, for the examples that take --model.

Users click items of their favourite kind, which their history shows, and buy those that are cheap.
"""

import numpy as np
import pyarrow as pa
import pyarrow.csv

USERS, ITEMS, KINDS = 100, 60, 4
# Some kinds are more popular.
TASTES = np.array([0, 0, 0, 0, 1, 1, 2, 3])


def log(records: int, seed: int) -> pa.Table:
    random = np.random.default_rng(seed)
    user, item = random.integers(0, USERS, records), random.integers(0, ITEMS, records)
    taste = TASTES[user % len(TASTES)]
    history = random.integers(0, ITEMS // KINDS, (records, 5)) * KINDS + taste[:, None]
    price = random.random(records).round(2)
    click = random.random(records) < np.where(taste == item % KINDS, 0.8, 0.1)
    return pa.table(
        {
            "click": click,
            "buy": click & (random.random(records) > price),
            "user": [f"u{one}" for one in user],
            "item": [f"sku-{one}" for one in item],
            "history": ["^".join(f"sku-{one}" for one in seen) for seen in history],
            "price": price,
        }
    )


if __name__ == "__main__":
    pyarrow.csv.write_csv(log(30_000, seed=0), "train.csv")
    pyarrow.csv.write_csv(log(3_000, seed=1), "test.csv")
    pyarrow.csv.write_csv(pa.table({"item": [f"sku-{n}" for n in range(ITEMS)]}), "items.csv")
