"""Predictions for a dataset's records, pass by pass, for `Trainer.predict` and `boxps predict`."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from boxps._data.variables import read_floats
from boxps._dataset.loader import loader_of
from boxps._engine import checkpoints
from boxps._engine.engine import engine_of
from boxps._engine.stored_tables import stored_tables
from boxps._model import defaults
from boxps._model.instance import ModelInstance, stored_dataset
from boxps._model.sampling import for_real_traffic
from boxps._model.scoring.dense import load_dense_part
from boxps._model.scoring.features import BatchFeatures, Floats
from boxps._model.skew.baseline import Baseline
from boxps._model.skew.check import KeyCheck, warn
from boxps._model.skew.verdict import SlotVerdict
from boxps._model.steps import OpenStepper, prediction_names
from boxps._saving import Commit
from boxps.dataset import BoxPSDataset
from boxps.wrapper import BoxWrapper

# Each batch's: [B], or with several labels [B, labels].
Predictions = Generator[Floats, None, None]
# Is told of each slot's unknown keys, after the last batch.
OnChecked = Callable[[Mapping[str, SlotVerdict]], None]


def predict_passes(
    model: ModelInstance,
    dataset: BoxPSDataset,
    pass_rows: int,
    stepping: OpenStepper,
    on_checked: OnChecked = warn,
) -> Predictions:
    labels = labels_of(model)
    check = KeyCheck(model.key_baseline)
    loader = loader_of(dataset)
    with _unlabelled_passes(dataset, pass_rows) as passes:
        for _ in passes:
            check.watch(dataset)()
            batches = loader.sweep(defaults.SCORING_BATCH, looks_ahead=True)
            with stepping(loader.bind(), model.context(labels)) as stepper:
                for batch in batches:
                    outputs = stepper.step(batch) or {}
                    columns = [read_floats(outputs, name) for name in prediction_names(labels)]
                    predictions = np.stack(columns, 1) if labels[1:] else columns[0]
                    yield for_real_traffic(predictions, model.negative_rate)
    on_checked(check.verdicts())


def labels_of(model: ModelInstance) -> list[str]:
    schema = model.engine.schema.current
    return (schema and schema.labels) or [str(model.label)]


class GraphCheckpoint:
    """A checkpoint's tables, and its graph in place of its network. `tier` amends its config."""

    def __init__(
        self, commit: Commit, *, device: str, threads: int | None, tier: Mapping[str, Any]
    ) -> None:
        tables = stored_tables(commit, for_default=tier)
        box = BoxWrapper(**tables._asdict(), device=device, threads=threads, sharded=False)
        engine = engine_of(box)
        native = commit.native
        self._dense = load_dense_part(
            commit, native.tensors(), native.graph(), engine.native.threads
        )
        checkpoints.load(engine, commit)
        box.set_test_mode(True)
        self._baseline = Baseline.from_notes(commit.notes["trainer"])
        self.dataset = stored_dataset(box)
        # In a loop of one's own, only the network may have known which slot is the label.
        reading = loader_of(self.dataset).options.reading
        reading.label = reading.label or ",".join(self._dense.labels)

    def predict(self, pass_rows: int, on_checked: OnChecked) -> Predictions:
        loader = loader_of(self.dataset)
        check = KeyCheck(self._baseline, self._dense.slots)
        with _unlabelled_passes(self.dataset, pass_rows) as passes:
            for _ in passes:
                check.watch(self.dataset)()
                for batch in loader.sweep(defaults.SCORING_BATCH, looks_ahead=True):
                    predictions = self._dense.predict(BatchFeatures(batch))
                    yield predictions if self._dense.labels[1:] else predictions[:, 0]
        on_checked(check.verdicts())


@contextmanager
def _unlabelled_passes(dataset: BoxPSDataset, pass_rows: int) -> Iterator[Iterator[object]]:
    options = loader_of(dataset).options
    reading = options.reading
    options.reading = replace(reading, unlabelled=True, page_view=None, rank=None, cmatch=None)
    try:
        with closing(dataset.passes(pass_rows)) as passes:
            yield passes
    finally:
        options.reading = reading
