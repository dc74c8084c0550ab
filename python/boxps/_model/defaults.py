"""The ready-made models' settings. `docs/guide/training.md` gives the reasons for them."""

from boxps import optim
from boxps.config import Config

DIM = 8
PASS_ROWS = 1 << 18
SCORING_BATCH = 4096
WEIGHT_RATE = 0.1
WEIGHT_L2 = 1.0
VECTOR_RATE = 0.03
NETWORK_RATE = 1e-3

_LEAST_STEPS = 256
_SMALLEST_BATCH = 16
_LARGEST_BATCH = 4096


def batch_size(records: int) -> int:
    """The largest power of two that still gives this many records enough steps to learn."""
    size = min(max(records // _LEAST_STEPS, _SMALLEST_BATCH), _LARGEST_BATCH)
    return 1 << (size.bit_length() - 1)


def config(seed: int, weight_rate: float | None = None) -> Config:
    """The vectors' rate keeps its proportion to that of the keys' weights."""
    factor = 1 if weight_rate is None else weight_rate / WEIGHT_RATE
    return Config(
        optimizer=optim.Ftrl(learning_rate=weight_rate or WEIGHT_RATE, l2=WEIGHT_L2),
        embedx_optimizer=optim.Ftrl(learning_rate=VECTOR_RATE * factor),
        initial_range=0.1,
        seed=seed,
    )
