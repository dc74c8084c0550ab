"""`Gate`: watches a job's passes, and warns of an odd one or stops the job."""

import json
import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace

from boxps import _arguments, _core
from boxps._data.fs.paths import Location, locate
from boxps._distributed.operations import Op
from boxps._model.instance import ModelInstance
from boxps.errors import DataWarning, GateError
from boxps.trainer._gate import day_files, traffic
from boxps.trainer._gate.extremes import Extremes
from boxps.trainer._gate.findings import Finding, LabelCounts, SlotCounts, TableCounts
from boxps.trainer._gate.finite import FiniteCheck
from boxps.trainer._gate.past import Day, Past
from boxps.trainer._gate.settings import Limits
from boxps.trainer._history import figures, files
from boxps.trainer._history.figures import Line
from boxps.trainer._job.options import Job
from boxps.trainer._job.position import Position
from boxps.trainer._results import Result, Totals

# A change that has been warned of for so many periods becomes the norm.
_LASTING = 3
# For so many periods after a doubted pass, the model may still be unlearning it.
_RECOVERY = 2
_KEPT_MESSAGES = 20
_SHOWN_PROBLEMS = 10


class Gate:
    """All ranks make its calls, with the same figures, and so take the same decisions.

    `position` gives the run's, in which the pass being judged has been counted already.
    """

    def __init__(
        self,
        job: Job,
        model: ModelInstance,
        position: Callable[[], Position],
        note: Callable[[str], None],
    ) -> None:
        self._job = job
        self._model = model
        self._position = position
        self._note = note
        self._ranks = model.engine.ranks
        self._limits = Limits.of(job.gate)
        self._past = Past()
        self._finite: FiniteCheck | None = None
        self._file_count = 0
        self._may_have_stop_file = job.out is not None
        # Of the pass under way.
        self.is_skipping = False
        self._records = 0
        self._survey: _core.Survey | None = None
        self._slots: list[SlotCounts] = []
        self._sizes: dict[str, int] = {}
        # What was found in the latest pass or end of a day, for its line of figures.
        self.warnings: list[Line] = []

    @property
    def messages(self) -> list[str]:
        """The latest warnings of the whole run."""
        return list(self._past.messages)

    def stored(self) -> str:
        """One text, since a manifest would give each number a line."""
        return json.dumps(asdict(self._past), separators=(",", ":"))

    def restore(self, stored: str | None) -> None:
        """A checkpoint of an earlier release has nothing."""
        self._past = Past.from_stored(json.loads(stored or "{}"))

    def begin_day(self, date: str, day: list[Location]) -> None:
        """Also when the day is resumed."""
        past = self._past
        self._file_count = len(day)
        if past.today is None:
            # An earlier release may have begun the day.
            is_whole = not self._position().day_passes
            past.today = Day(_period_of(date), is_whole=is_whole, is_size_settled=not is_whole)
        if date:
            measured = self._ranks.run_on_root(Op.JOB_GATE, lambda: day_files.measure(day))
            past.today.bytes, past.today.storage = measured

    def begin_pass(self, records: int) -> bool:
        """For the open pass, before its first step. Returns whether it is to be trained."""
        self._records = records
        self.is_skipping = str(self._position().passes + 1) in self._job.skip
        if not self.is_skipping:
            self._watch_model()
            self._sizes = self._table_sizes()
            self._survey = _core.Survey(self._model.engine.native)
        return not self.is_skipping

    def end_pass(self) -> None:
        """After its last step, while it is still open."""
        if self._survey is not None:
            self._slots = [SlotCounts(*counts) for counts in self._survey.finish()]
        self._survey = None

    def skip_pass(self) -> None:
        today = self._today
        today.records += self._records
        today.is_whole = False
        self.remove_stop_file()

    def skip_day(self) -> None:
        """What is left of it, and its shrink."""
        if self._past.today is not None:
            self._past.today.is_whole = False
            # Its passes' places in the day are unknown, without its length.
            self._past.today.clicks = {}
        self._past.finish_day()
        self._past.sizes = {}
        self.warnings = []
        self.remove_stop_file()

    def judge_pass(self, date: str, result: Result, totals: Totals, files_read: int) -> Result:
        """`result` has just been taken from `totals`. Returns it with its warnings."""
        number = self._position().passes
        self.warnings = []
        self.check_model(date, number)
        self._today.records += self._records
        if result.records:
            findings = self._examine(date, self._labels(totals), files_read >= self._file_count)
            self._decide(findings, date, number)
        self.remove_stop_file()
        return replace(result, warnings=[one["message"] for one in self.warnings])

    def judge_repeated_pass(self, date: str) -> None:
        """That of a later epoch, whose records have been judged already."""
        self.warnings = []
        self.check_model(date, self._position().passes)
        self.remove_stop_file()

    def begin_shrink(self, date: str) -> None:
        """A day without any pass has had its size checked by none."""
        today = self._today
        self.warnings = []
        self.check_model(date)
        if today.is_whole and not today.is_size_settled:
            size = traffic.DaySize(today.records, is_exact=True)
            self._decide([traffic.check_size(self._past, today, size, self._limits.records)], date)
        self._sizes = self._table_sizes()

    def judge_shrink(self, date: str) -> None:
        """Ends the day."""
        past = self._past
        tables = self._table_changes()
        extremes = Extremes(past, _period_of(date))
        self._decide([extremes.shrink(table, self._limits.table_size) for table in tables], date)
        past.sizes = {table.name: table.after for table in tables}
        past.finish_day()
        self.remove_stop_file()

    def check_model(self, date: str = "", number: int | None = None) -> None:
        """Stops the job if the model that it is about to save is not finite."""
        if (finite := self._watch_model()) is None:
            return
        of_ranks = self._ranks.all_gather(Op.JOB_GATE, finite.failures)
        if names := list(dict.fromkeys(name for names in of_ranks for name in names)):
            more = f" and {len(names) - 3} more" if names[3:] else ""
            problem = f"the model is not finite, in {', '.join(names[:3])}{more}"
            self._stop([Finding("not_finite", None, problem, lambda: None)], date, number)

    def remove_stop_file(self) -> None:
        """Once the run has got past the stop, or has gone back from it."""

        def remove(file: Location) -> None:
            if file.info() is not None:
                files.remove(file)

        if self._may_have_stop_file and (out := self._job.out) is not None:
            self._ranks.run_on_root(Op.JOB_GATE, lambda: remove(locate(out) / figures.STOPPED))
        self._may_have_stop_file = False

    @property
    def _today(self) -> Day:
        assert self._past.today is not None
        return self._past.today

    def _watch_model(self) -> FiniteCheck | None:
        """A job without a folder publishes nothing."""
        if self._finite is None and self._job.out is not None:
            self._finite = FiniteCheck(self._model)
        return self._finite

    def _table_sizes(self) -> dict[str, int]:
        return {name: table.total_len() for name, table in self._model.box.tables.items()}

    def _table_changes(self) -> list[TableCounts]:
        after = self._table_sizes()
        return [TableCounts(name, before, after[name]) for name, before in self._sizes.items()]

    def _labels(self, totals: Totals) -> list[LabelCounts]:
        labels = []
        names = totals.labels or [str(self._model.label)]
        for name, own in zip(names, (totals, *totals.others), strict=True):
            if records := round(own.taken["size"]):
                clicks = round(own.taken["actual_ctr"] * records)
                predicted = own.taken["predicted_ctr"] * records
                labels.append(LabelCounts(name, records, clicks, predicted, own.taken["auc"]))
        return labels

    def _examine(self, date: str, labels: list[LabelCounts], ends_day: bool) -> list[Finding]:
        past, today, limits = self._past, self._today, self._limits
        period = _period_of(date) or self._position().passes
        extremes = Extremes(past, period)
        is_morning = bool(date) and self._position().day_passes == 1
        has_keys = any(self._sizes.values())
        # Until a night has passed, nothing tells which ids are new every day.
        knows_keys = past.has_morning or not is_morning
        power = 2 if not past.days and past.passes < traffic.FEW_PASSES else 1

        size = traffic.estimate_size(past, today, ends_day, bool(self._job.pipe_command))
        size = size if date else None
        found = []
        if size and not today.is_size_settled:
            found.append(traffic.check_size(past, today, size, limits.records))
        clicks = traffic.ClickRates(past, today, self._records, size, bool(date), limits.click_rate)
        found += [clicks.check(label, not at) for at, label in enumerate(labels)]
        names = {label.name for label in labels}
        for slot in (slot for slot in self._slots if slot.name not in names):
            found.append(extremes.coverage(slot, limits.coverage**power))
            if slot.keys and has_keys:
                found.append(extremes.new_keys(slot, limits.new_keys if knows_keys else math.inf))

        # The other figures would only repeat what these have found, and are not the norm either.
        if not any(one.problem for one in found if one.check != "records"):
            found += self._examine_model(extremes, labels, power, has_keys)
            limit = limits.table_size if knows_keys else math.inf
            tables = (table for table in self._table_changes() if table.before)
            found += [extremes.growth(table, self._records, limit) for table in tables]
        else:
            past.disturbed = period
        past.passes += has_keys
        past.has_morning |= is_morning and has_keys
        return found

    def _examine_model(
        self, extremes: Extremes, labels: list[LabelCounts], power: int, has_keys: bool
    ) -> Iterable[Finding]:
        past, limits = self._past, self._limits
        if past.disturbed is not None and extremes.period - past.disturbed <= _RECOVERY:
            return
        for label in labels:
            if has_keys and label.predicted_clicks > 0:
                yield extremes.calibration(label, limits.calibration**power)
            if 0 < label.clicks < label.records:
                doubt = past.doubts.get(f"auc {label.name}")
                is_recovering = doubt and extremes.period - doubt[1] <= _RECOVERY
                yield extremes.auc(label, limits.auc ** (2 if is_recovering else power))

    def _decide(self, findings: list[Finding], date: str, number: int | None = None) -> None:
        """`number` is the pass's; the end of a day has none."""
        past = self._past
        period = _period_of(date) or number or 0
        problems = [one for one in findings if one.problem]
        is_accepted = not {date, str(number)}.isdisjoint(self._job.accept)
        if problems and self._job.gate is not False and not is_accepted:
            self._stop(problems, date, number)
        past.doubts = {name: it for name, it in past.doubts.items() if period - it[1] <= _RECOVERY}
        for finding in findings:
            is_norm = not finding.problem or is_accepted or self._has_lasted(finding, period)
            if is_norm:
                finding.remember()
            if finding.problem and finding.check == "records":
                self._today.is_size_settled = True
                self._today.is_whole &= is_norm
        stored = [one.stored(_place(date, number)) for one in problems]
        for one in stored:
            if is_accepted:
                one["message"] += " (accepted)"
                self._note(one["message"])
            else:
                warnings.warn(one["message"], DataWarning, stacklevel=2)
        self.warnings = [*self.warnings, *stored]
        past.messages = [*past.messages, *(one["message"] for one in stored)][-_KEPT_MESSAGES:]

    def _has_lasted(self, finding: Finding, period: int) -> bool:
        first, latest = self._past.doubts.get(finding.figure, (period, period))
        first = first if period - latest <= 1 else period
        self._past.doubts[finding.figure] = [first, period]
        return finding.can_last and period - first + 1 >= _LASTING

    def _stop(self, problems: list[Finding], date: str, number: int | None) -> None:
        place = _place(date, number)
        lines = [f"the gate has stopped the job at {place}, of which nothing was saved or served:"]
        lines += [f"  - {one.problem}" for one in problems[:_SHOWN_PROBLEMS]]
        if more := problems[_SHOWN_PROBLEMS:]:
            lines.append(f"  - and {len(more)} more")
        lines += _ways_on(problems[0].check, date, number, (self._job.epochs or 1) == 1)
        message = "\n".join(lines)
        if (out := self._job.out) is not None:
            stop = {
                "pass": number,
                "date": date or None,
                "warnings": [one.stored(place) for one in problems],
                "message": message,
            }
            content = f"{figures.strict_json(stop)}\n".encode()
            file = locate(out) / figures.STOPPED
            self._ranks.run_on_root(Op.JOB_GATE, lambda: files.write(file, content))
        raise GateError(message)


def _period_of(date: str) -> int:
    return _arguments.date(date).toordinal() if date else 0


def _place(date: str, number: int | None) -> str:
    if number is None:
        return f"the end of day {date}" if date else "the model of --init"
    return f"pass {number} ({date})" if date else f"pass {number}"


def _ways_on(check: str, date: str, number: int | None, may_skip_pass: bool) -> list[str]:
    if number is None and check == "not_finite":
        return ["Start from a checkpoint that is finite, with --resume-from or --init."]
    if number is None:
        ways = {
            f"--skip {date}": "to end the day without a shrink",
            f"--accept {date}": "if this is as it should be",
        }
    else:
        ways = {f"--skip {date}": "to leave out the rest of the day"} if date else {}
        ways |= {f"--skip {number}": "to leave out only this pass"} if may_skip_pass else {}
        if check != "not_finite":
            ways[f"--accept {number}"] = "to train on this pass, and take it as normal"
            ways |= {f"--accept {date}": "to do so for the whole day"} if date else {}
    if not ways:
        return ["Repair the input and run the same command again, or lower --learning-rate."]
    width = max(map(len, ways))
    advice = "Repair the input and run the same command again, or run it once with:"
    return [advice, *(f"  {option:{width}}  {effect}" for option, effect in ways.items())]
