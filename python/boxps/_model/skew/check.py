"""`KeyCheck`: counts the unknown keys of the passes that a model scores."""

import warnings
from collections.abc import Callable, Mapping

from boxps import _core
from boxps._dataset.loader import loader_of
from boxps._model.skew.baseline import Baseline
from boxps._model.skew.counts import NO_RECORDS, KeyCounts, finish
from boxps._model.skew.verdict import SlotVerdict, judge, messages
from boxps.dataset import BoxPSDataset
from boxps.errors import DataWarning

# A pass of up to so many records is counted in full.
_SAMPLE = 8192


class KeyCheck:
    """All ranks make its calls. `slots` are those that the model reads, if it leaves any out."""

    def __init__(self, baseline: Baseline, slots: list[str] | None = None) -> None:
        self._baseline = baseline
        self._slots = slots
        self._counts: dict[str, KeyCounts] = {}

    def watch(self, dataset: BoxPSDataset) -> Callable[[], None]:
        """For its open pass. Call the result before that ends."""
        records = dataset.load_report.records
        survey = _core.KeySurvey(loader_of(dataset).engine.native, _SAMPLE, 1, None)

        def add() -> None:
            for name, (own,), _ in finish(survey):
                if own.records and (self._slots is None or name in self._slots):
                    earlier = self._counts.get(name, NO_RECORDS)
                    self._counts[name] = earlier.plus(own, records / own.records)

        return add

    def verdicts(self) -> dict[str, SlotVerdict]:
        return judge(self._counts, self._baseline)


def warn(verdicts: Mapping[str, SlotVerdict]) -> None:
    """For the code that has called a method of `Trainer`."""
    for message in messages(verdicts):
        warnings.warn(message, DataWarning, stacklevel=4)
