"""Feeds the weighted metrics of one label."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from boxps._data.variables import read_floats
from boxps._model.sampling import for_real_traffic
from boxps._model.steps import Variables
from boxps.trainer._weighted import WeightedMetric, WeightedSample


class WeightedFeed(NamedTuple):
    """It must come after a `Feed` of the same variables, which checks them."""

    metrics: list[WeightedMetric]
    pred: str
    label: str
    weight: str | None
    negative_rate: float | None

    def variables(self) -> dict[str, str]:
        names = {"pred": self.pred, "label": self.label}
        return names | ({"weight": self.weight} if self.weight else {})

    def add(self, variables: Variables) -> None:
        self.add_sample(self.sample(variables))

    def sample(self, variables: Mapping[str, Any]) -> WeightedSample:
        predictions, labels, *weighted = (
            read_floats(variables, name).astype(np.float64) for name in self.variables().values()
        )
        weights = weighted[0] if weighted else np.ones(len(labels))
        if self.negative_rate is not None:
            weights[labels == 0] /= self.negative_rate
        return WeightedSample(for_real_traffic(predictions, self.negative_rate), labels, weights)

    def add_sample(self, sample: WeightedSample) -> None:
        for metric in self.metrics:
            metric.add(sample)

    def flush(self) -> None:
        for metric in self.metrics:
            metric.flush()
