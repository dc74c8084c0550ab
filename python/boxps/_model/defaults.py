"""The ready-made models' settings. `docs/guide/training.md` gives the reasons for them."""

from boxps import optim
from boxps.config import Config

DIM = 8
PASS_ROWS = 1 << 18
SCORING_BATCH = 4096

_LEAST_STEPS = 256
_SMALLEST_BATCH = 16
_LARGEST_BATCH = 4096


def batch_size(records: int) -> int:
    """The largest power of two that still gives this many records enough steps to learn."""
    size = min(max(records // _LEAST_STEPS, _SMALLEST_BATCH), _LARGEST_BATCH)
    return 1 << (size.bit_length() - 1)


def config(seed: int) -> Config:
    return Config(
        optimizer=optim.Ftrl(learning_rate=0.1, l2=1.0),
        embedx_optimizer=optim.Ftrl(learning_rate=0.03),
        initial_range=0.1,
        seed=seed,
    )
