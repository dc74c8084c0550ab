"""Logs with slots of every kind, for the checks of unknown keys."""

import numpy as np
import pandas as pd
import pytest

from boxps.trainer import Trainer

# Training warns of the column `row`.
HAS_ROW_ID = pytest.mark.filterwarnings("ignore:the column 'row'")


def log(count, seed):
    random = np.random.default_rng(seed)

    def zipf(values):
        return (values ** random.random(count)).astype(int)

    columns = {
        "is_new": random.choice(["True", "False"], count),
        # One in six begins with a zero.
        "zip": [f"{1700 * number:05}" for number in random.integers(0, 36, count)],
        "user": [f"U{number}" for number in zipf(20_000)],
        "item": [f"I{number}" for number in zipf(300)],
        "city": np.where(random.random(count) < 0.6, zipf(50).astype(str), ""),
        "row": [f"{seed}-{number}" for number in range(count)],
    }
    return pd.DataFrame({"label": (random.random(count) < 0.2).astype(int), **columns})


def trained(*frames, pass_rows=1 << 18, **options):
    trainer = Trainer(**options)
    for frame in frames:
        trainer.fit(frame, pass_rows=pass_rows, batch_size=1000)
    return trainer


def unknown_share(train, test, slot):
    values = test[slot][test[slot] != ""]
    return 1 - values.isin(train[slot]).mean()
