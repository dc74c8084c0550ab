"""Made-up click logs with known effects, for the demo."""

from pathlib import Path

import numpy as np

from boxps._slot import Slot

# Each slot's number of ids, and the spread of the effect that an id has on its own.
_FEATURES = {
    "user": (200_000, 0.4),
    "ad": (2_000, 0.5),
    "site": (300, 0.4),
    "interest": (60, 0.2),
    "category": (40, 0.2),
    "hour": (24, 0.2),
    "device": (6, 0.2),
}
# These pairs have a joint effect that neither slot shows alone: the dot product of hidden tastes.
_PAIRS = [("interest", "category"), ("site", "hour"), ("ad", "device")]
_TASTES = 2
_PAIR_STRENGTH = 0.5
_BASE_LOGIT = -2.0

SLOTS = [Slot("label", "float32", dense=1), *(Slot(name) for name in _FEATURES)]


def write_days(folder: Path, *, days: int, records: int, seed: int) -> list[Path]:
    """Writes one MultiSlot file of `records` lines per day, all with the same planted effects."""
    import pyarrow as pa
    import pyarrow.csv

    random = np.random.default_rng(seed)
    keys = {}
    effects = {}
    tastes = {}
    popularity = {}
    for name, (size, spread) in _FEATURES.items():
        keys[name] = random.integers(1, 2**64, size, np.uint64)
        effects[name] = random.normal(0, spread, size)
        tastes[name] = random.normal(0, 1, (size, _TASTES))
        popularity[name] = np.cumsum(1 / np.arange(10, 10 + size))

    paths = [folder / f"day-{day + 1}.txt" for day in range(days)]
    for path in paths:
        ids = {
            name: np.searchsorted(shares, random.random(records) * shares[-1])
            for name, shares in popularity.items()
        }
        logits = np.full(records, _BASE_LOGIT)
        for name in _FEATURES:
            logits += effects[name][ids[name]]
        for left, right in _PAIRS:
            products = tastes[left][ids[left]] * tastes[right][ids[right]]
            logits += _PAIR_STRENGTH * products.sum(axis=1)
        clicks = (random.random(records) < 1 / (1 + np.exp(-logits))).astype(np.uint8)
        values = [clicks, *(keys[name][ids[name]] for name in _FEATURES)]
        columns = [column for slot in values for column in (np.ones(records, np.uint8), slot)]
        table = pa.table({str(number): column for number, column in enumerate(columns)})
        pyarrow.csv.write_csv(table, path, pa.csv.WriteOptions(include_header=False, delimiter=" "))
    return paths
