"""The generated records, and the clock."""

from collections.abc import Callable
from pathlib import Path
from time import perf_counter

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

SLOTS = 26
DENSE_COLUMNS = 13
DENSE_NAMES = [f"dense{number}" for number in range(DENSE_COLUMNS)]
SLOT_NAMES = [f"slot{number}" for number in range(SLOTS)]
LARGEST_BAG = 20
DIGITS = 8

Figures = dict[str, object]


def draw_keys(kind: str, records: int, vocabulary: int) -> NDArray[np.int64]:
    """[records, slots, places]. Keys are from 1 on, and 0 is a place left empty.

    A Zipf-like key's rank has a uniform logarithm, and its row is anywhere.
    """
    random = np.random.default_rng(0)
    places = LARGEST_BAG if kind == "bags" else 1
    uniform = random.random((records, SLOTS, places))
    ranks = vocabulary * uniform if kind == "uniform" else vocabulary**uniform - 1
    is_filled = np.arange(places) <= random.integers(0, places, (records, SLOTS, 1))
    return is_filled * (random.permutation(vocabulary)[ranks.astype(np.int64)] + 1)


def write_multislot(keys: NDArray[np.int64], path: Path) -> None:
    numbers = np.insert(keys, 0, keys.shape[2], axis=2)
    text = np.full((*numbers.shape, DIGITS + 1), ord(" "), np.uint8)
    text[:, -1, -1, -1] = ord("\n")
    for digit in range(DIGITS):
        text[..., DIGITS - 1 - digit] = ord("0") + numbers // 10**digit % 10
    text.tofile(path)


def clicks(keys: NDArray[np.int64]) -> pa.Table:
    """The label follows the first slot's key and the first dense column."""
    random = np.random.default_rng(1)
    dense = random.standard_normal((DENSE_COLUMNS, len(keys)), np.float32)
    logits = 2 * (keys[:, 0, 0] % 2) - 2 + dense[0]
    labels = random.random(len(keys)) < 1 / (1 + np.exp(-logits))
    columns = {"label": labels.astype(np.float32)}
    columns |= dict(zip(DENSE_NAMES, dense, strict=True))
    return pa.table(columns | dict(zip(SLOT_NAMES, keys[..., 0].T, strict=True)))


def seconds(work: Callable[[], object], device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = perf_counter()
    work()
    wait()
    return perf_counter() - start


def torch_device(name: str) -> torch.device:
    """Torch cannot use the stand-in for a GPU."""
    return torch.device(name if torch.cuda.is_available() else "cpu")
