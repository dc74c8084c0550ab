"""Makes a network's random numbers follow from a seed, so that a checkpoint needs no generator."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def seeded(seed: tuple[int, ...], device: torch.device | None = None) -> Iterator[None]:
    """Seeds torch's, NumPy's and Python's global generators, and then puts them back."""
    number = int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])
    generators = [torch.default_generator]
    if device is not None and device.type == "cuda":
        generators += torch.cuda.default_generators[device.index :][:1]
    states = [generator.get_state() for generator in generators]
    of_python, of_numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    for generator in generators:
        generator.manual_seed(number)
    random.seed(number)
    np.random.seed(divmod(number, 1 << 32))  # noqa: NPY002
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        random.setstate(of_python)
        np.random.set_state(of_numpy)  # noqa: NPY002
