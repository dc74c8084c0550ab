"""The ready-made models' settings. `docs/training.md` gives the reasons for them."""

from dataclasses import dataclass

from boxps import optim
from boxps.config import Config

PASS_ROWS = 1 << 18
SCORING_BATCH = 4096

_LEAST_STEPS = 256
_SMALLEST_BATCH = 16
_LARGEST_BATCH = 4096


@dataclass(frozen=True)
class Recipe:
    title: str
    dim: int = 8
    # The name of a class in `boxps.torch`; `None` for the built-in model.
    network: str | None = None

    def batch_size(self, records: int) -> int:
        """The largest power of two that still gives this many records enough steps to learn."""
        size = min(max(records // _LEAST_STEPS, _SMALLEST_BATCH), _LARGEST_BATCH)
        return 1 << (size.bit_length() - 1)


MODELS = {
    "lr": Recipe("logistic regression", dim=0),
    "fm": Recipe("factorization machine"),
    "dnn": Recipe("DNN", network="DNN"),
    "deepfm": Recipe("DeepFM", network="DeepFM"),
    "dcn": Recipe("DCN", network="DCN"),
}


def config(seed: int) -> Config:
    return Config(
        optimizer=optim.Ftrl(learning_rate=0.1, l2=1.0),
        embedx_optimizer=optim.Ftrl(learning_rate=0.03),
        initial_range=0.1,
        seed=seed,
    )
