"""Warns, while a model trains, of input that would make it useless."""

import warnings
from collections.abc import Iterable
from typing import NamedTuple

from boxps._data.checks import order, records, roles, values
from boxps._data.checks.findings import Finding, messages
from boxps._data.checks.records import RecordSamples
from boxps._data.settings import ReadSettings
from boxps._dataset.loader import Loader
from boxps._distributed.operations import Op
from boxps._model.instance import ModelInstance
from boxps.errors import DataWarning

# After this many records, an input that has shown no click or no key need not be read to its end.
_CONCLUSIVE_RECORDS = 1 << 20


class _RankReport(NamedTuple):
    findings: list[Finding]
    # `None` if the rank has had no record.
    summary: records.Summary | None


class InputChecks:
    """The checks of one sweep over the input. All ranks make its calls, and all warn alike.

    A model is warned of each thing once, however many days or calls it trains for.

    Args:
        checks_order: False if the passes are shuffled.
    """

    def __init__(
        self, model: ModelInstance, loader: Loader, settings: ReadSettings, *, checks_order: bool
    ) -> None:
        self._model = model
        self._loader = loader
        self._settings = settings
        self._checks_order = checks_order
        self._is_first_sweep = not model.records_learned
        self._samples = RecordSamples(settings)
        # Those of all ranks: so far, and when they were last judged.
        self._records = 0
        self._judged = 0

    def add_pass(self, count: int) -> None:
        """For a pass that has been loaded. They are judged whenever their number has doubled."""
        if not count:
            return
        self._samples.add(self._loader.native)
        self._records += count
        if not self._judged:
            self._judge(self._check_first_pass(), is_final=False)
        elif self._records >= 2 * self._judged:
            self._judge([], is_final=False)

    def finish(self) -> None:
        if self._records:
            self._judge([], is_final=True)

    def _check_first_pass(self) -> list[Finding]:
        settings = self._settings
        found: list[Finding] = []
        if first := self._loader.first_records:
            found += values.check_kinds(first.kinds, first.cells, settings, self._records)
            found += values.check_labels(first.cells, settings)
        # A network of the user's own may read any slot, in any way.
        if self._model.engine.schema.is_ready_made:
            found += roles.check_features(settings)
        return found

    def _judge(self, found: list[Finding], *, is_final: bool) -> None:
        ranks = self._model.engine.ranks
        samples = self._samples

        def report() -> _RankReport:
            if not samples.records:
                return _RankReport(found, None)
            own = list(found)
            # A shared input is dealt in turn, so one rank's part of it is like the whole.
            if (first := self._loader.first_records) and self._records > self._judged:
                own += records.check_leaks(samples)
                if self._checks_order:
                    own += order.check_order(samples, first.cells, ranks.count)
            return _RankReport(own, samples.summary())

        reports = ranks.all_gather(Op.CHECK_INPUT, report)
        findings = [Finding(*finding) for own, _ in reports for finding in own]
        if self._is_first_sweep and (is_final or self._records >= _CONCLUSIVE_RECORDS):
            summaries = [records.Summary(*summary) for _, summary in reports if summary]
            findings += records.check_variety(summaries, samples.label)
        if self._settings.positive:
            # The loader says that those match nothing.
            findings = [it for it in findings if it.check != records.CONSTANT_LABEL]
        self._judged = self._records
        self._warn(findings)

    def _warn(self, findings: Iterable[Finding]) -> None:
        new = []
        for finding in findings:
            if finding[:2] not in self._model.warned_of:
                self._model.warned_of.add(finding[:2])
                new.append(finding)
        for message in messages(new):
            warnings.warn(message, DataWarning, stacklevel=1)
