"""Click probabilities from a ready-made model, for `boxps predict` and for the server."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boxps._batch import Batch
from boxps._dataset.loader import loader_of
from boxps._variables import read_floats
from boxps.dataset import BoxPSDataset
from boxps.trainer import _defaults
from boxps.trainer._fit import Trainer
from boxps.trainer._loop import infer_from_dataset


def read_features_only(data: BoxPSDataset) -> None:
    loader_of(data).options.reading = replace(
        loader_of(data).options.reading, unlabelled=True, page_view=None, rank=None, cmatch=None
    )


def score(
    trainer: Trainer,
    data: BoxPSDataset,
    pass_rows: int,
    take: Callable[[NDArray[np.float32]], object],
) -> None:
    """Gives `take` the predictions of each batch in turn."""

    def on_batch(batch: Batch, variables: Mapping[str, Any]) -> None:
        take(read_floats(variables, "pred"))

    read_features_only(data)
    with closing(data.passes(pass_rows)) as passes:
        for _ in passes:
            size = _defaults.SCORING_BATCH
            infer_from_dataset(trainer.model, data, batch_size=size, on_batch=on_batch)
