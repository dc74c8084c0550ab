"""Makes the plan: from files and the user's options, to columns, a job and a forecast."""

import math
from dataclasses import dataclass, replace

import numpy as np

from boxps import _core
from boxps._data import formats
from boxps._data.checks import evidence, offsets, order, records, roles, values
from boxps._data.checks.cells import Cells, cells_of_arrays, cells_of_text, is_csv
from boxps._data.checks.findings import as_pattern, messages
from boxps._data.checks.first_records import first_records
from boxps._data.checks.kinds import Kind, kind_of
from boxps._data.formats import NULLS
from boxps._data.labels import one_class_warning
from boxps._data.placement import Placement
from boxps._data.schema import MAX_INFERRED_SLOTS, matches_any, normalize_name
from boxps._data.settings import ReadSettings
from boxps._data.sources.header import HEADER_BYTES, read_layout
from boxps._model import defaults
from boxps._model.registry import MODELS
from boxps._plan import dialect, parsing
from boxps._plan.advice import Advice
from boxps._plan.forecast import Forecaster, PassSize, Setting
from boxps._plan.parsing import Parsed
from boxps._plan.pieces import Piece, Sample
from boxps._plan.roles import Choice, choose_role, give_role
from boxps._slot import Slot
from boxps.config import _keywords
from boxps.errors import DataError
from boxps.trainer._job import inputs
from boxps.trainer._job.options import Job

# Roles are chosen from this many of the sample's cells.
_CELLS = 1 << 20
_ROWS = 50_000
_TEXT_BYTES = 16 << 20
# As in the loader's own check for row ids.
_UNIQUE_RECORDS = (100, 1 << 16)
_UNIQUE_SHARE = 0.98
# The share of the records that a column of fractions is worth.
_MAX_SKIPPED = 0.02


@dataclass(frozen=True)
class Column:
    name: str
    kind: str
    # The share of the records that have a value.
    coverage: float
    # In the sample.
    distinct: int
    role: str
    reason: str
    example: str


@dataclass(frozen=True)
class Plan:
    job: Job
    format: str
    files: int
    sampled_records: int
    # `None` if a pipe was not read to its end.
    records: int | None
    is_whole: bool
    click_rate: float
    columns: list[Column]
    notes: list[str]
    # What `train` will warn of, since no option mends it.
    warnings: list[str]
    day_records: int
    dim: int
    one_pass: PassSize
    settings: list[Setting]


def make_plan(job: Job, day_records: int | None, export_dtype: str) -> Plan:
    files = inputs.expand(job.files)
    advice = Advice(job)
    sample, format = dialect.find_dialect(advice, files)
    reading = replace(advice.reading(), format=format)
    sample = sample.with_headers(lambda start: _lines_above(start, reading))
    planner = _Planner(advice, sample, format, _read_cells(sample, reading))
    parsed = planner.advise()

    job = advice.job
    sampled = sum(parsed.records)
    total = sample.total_records(parsed.records)
    day = day_records or total or sampled
    spec = MODELS.get(str(job.model))
    placement = Placement.of(spec.dim if spec else defaults.DIM, job.dim, job.share, job.keep_last)
    if spec is not None:
        placement = spec.fit_placement(placement)
        spec.check_labels(parsed.settings.labels)
    config = replace(defaults.config(0), **_keywords(job.config))
    config = replace(config, dtype=job.row_dtype or config.dtype)
    settings = placement.apply(parsing.resolve(job, format, sample.pieces[0]))
    parsed.settings = settings
    forecaster = Forecaster(parsed, settings.embedded_slots(), placement, config, export_dtype)
    batch_size = job.batch_size or defaults.batch_size(day)
    return Plan(
        job=job,
        format=format,
        files=len(files),
        sampled_records=sampled,
        records=total,
        is_whole=sample.is_whole,
        click_rate=float(np.mean(parsed.slots[str(settings.label)].values > 0)),
        columns=planner.describe(parsed),
        notes=advice.notes,
        warnings=planner.warnings,
        day_records=day,
        dim=placement.dim,
        one_pass=forecaster.pass_size(min(job.pass_rows, day), batch_size),
        settings=list(forecaster.settings(day, job.pass_rows)),
    )


def _lines_above(start: Piece, reading: ReadSettings) -> int:
    head = start.content[:HEADER_BYTES]
    layout = read_layout(str(start.file), head, reading) if is_csv(head, reading) else None
    return layout.lines if layout else 0


def _read_cells(sample: Sample, reading: ReadSettings) -> Cells:
    """An equal part from the start of each piece, or all of a small sample."""
    cells = Cells()
    for at, piece in enumerate(pieces := sample.pieces):
        width = max(len(cells.columns), 1)
        left = len(pieces) - at
        most = (min(_CELLS, _ROWS * width) if at else _CELLS) - len(cells) * width
        most = max(most, 0) // left + 1
        if isinstance(text := piece.content, bytes):
            if len(text) > (size := _TEXT_BYTES // len(pieces) + (64 << 10)):
                text = text[: text.find(b"\n", size) + 1 or None]
            cells.extend(cells_of_text(str(piece.file), text, reading, most))
        else:
            columns = zip(text.column_names, text.to_batches()[0].columns, strict=True)
            cells.extend(cells_of_arrays(dict(columns), most))
    return cells


class _Planner:
    def __init__(self, advice: Advice, sample: Sample, format: str, cells: Cells) -> None:
        self._advice = advice
        self._sample = sample
        self._first = sample.pieces[0]
        self._format = format
        self._cells = cells
        self._kinds = {name: kind_of(column) for name, column in cells.columns.items()}
        self._reasons: dict[str, str] = {}
        self.warnings: list[str] = []

    def advise(self) -> Parsed:
        """Amends the job, and returns the sample as that parses it, with any ignored too late."""
        advice = self._advice
        if formats.family(self._format) == "table" and not advice.job.slots and len(self._cells):
            dialect.find_label(advice, self._cells, str(self._first.file))
        settings = self._resolve()
        if self._format != "criteo" and not settings.more_labels:
            dialect.find_positive(advice, str(settings.label), self._cells.of(str(settings.label)))
        self._choose_roles(settings)
        parsed = self._parse()
        self._drop_useless(parsed)
        for finding in order.check_order(parsed.samples, self._head_cells()):
            advice.amend(finding.message.partition(", so ")[0], shuffle=True)
        settings = self._resolve()
        summary = parsed.samples.summary()._replace(without_keys=[])
        found = list(records.check_variety([summary], str(settings.label)))
        found += roles.check_features(settings) if advice.job.model in MODELS else []
        labels = parsed.slots[str(settings.label)].values > 0
        label, positives = str(settings.label), int(labels.sum())
        if one_class := one_class_warning(label, settings.positive, positives, len(labels)):
            found = [it for it in found if it.check != records.CONSTANT_LABEL]
            self.warnings.append(one_class)
        self.warnings += messages(found) + roles.load_warnings(settings, list)
        if not any(isinstance(piece.content, bytes) for piece in self._sample.pieces):
            self.warnings += roles.unused_csv_options(settings)
        return parsed

    def _resolve(self) -> ReadSettings:
        return parsing.resolve(self._advice.job, self._format, self._first)

    def _head_cells(self) -> Cells:
        return first_records(parsing.source_of(self._first), self._resolve()).cells

    def _kind(self, name: str) -> Kind:
        return self._kinds.get(normalize_name(name), Kind("empty"))

    def _give(self, name: str, choice: Choice) -> None:
        give_role(self._advice, name, choice)
        self._reasons[name] = choice.reason

    def _is_open(self, slot: Slot, settings: ReadSettings) -> bool:
        """Whether the user has left its role to the plan."""
        job = self._advice.job
        named = [*(job.share or {}), *(job.share or {}).values(), *(job.keep_last or {})]
        is_category = normalize_name(slot.name) in map(normalize_name, settings.categories)
        return not (is_category or slot.name == settings.group or matches_any(slot.name, named))

    def _choose_roles(self, settings: ReadSettings) -> None:
        cells = self._cells
        for name in roles.dense_id_slots(settings) if self._advice.job.model in MODELS else []:
            self._advice.amend(keys=[*self._advice.job.keys, as_pattern(name)])
            self._reasons[name] = "it is declared dense, and would yield no keys"
        for finding in offsets.check_offsets(cells, settings):
            self._give(finding.column, Choice("dense", "its values vary little beside their size"))
        has_text = formats.family(self._format) == "table" or self._format == "slot:value"
        if not (has_text and settings.is_inferred and len(cells)):
            return
        if self._format == "slot:value":
            # Naming another would end the default.
            self._advice.amend(dense=settings.dense)
        classes = evidence.as_classes(cells.of(str(settings.label)))
        is_typed = not isinstance(self._first.content, bytes)
        choices = {}
        for slot in settings.embedded_slots():
            kind = self._kind(slot.name)
            is_plain = slot.hashed and not slot.bucketed and slot.separator in (None, "[]")
            if is_plain and (self._is_open(slot, settings) or kind.name == "list"):
                choices[slot.name] = choose_role(slot.name, kind, cells, classes, is_typed=is_typed)
        fractions = {
            name: self._kind(name) for name in choices if self._kind(name).name == "fraction"
        }
        choices |= dict.fromkeys(self._dense_but_for_a_few(fractions), Choice("dense"))
        commas = [
            n for n, kind in fractions.items() if kind.separator and choices[n].role == "dense"
        ]
        if commas and all(kind.separator for kind in fractions.values()):
            self._advice.amend(decimal_comma=True)
        else:
            choices |= dict.fromkeys(commas, Choice("ignore", "other columns have decimal points"))
        for name, choice in choices.items():
            self._give(name, choice)

    def _dense_but_for_a_few(self, fractions: dict[str, Kind]) -> list[str]:
        """Columns with so few cells such as `inf` that their records can be skipped."""
        names = []
        spare = len(self._cells) * min(self._advice.job.max_bad_share / 2, _MAX_SKIPPED)
        for name, kind in fractions.items():
            if kind.stray and kind.distinct >= values.MANY_FRACTIONS:
                strays = sum(not kind.reads(cell) for cell in self._cells.of(name))
                if strays <= spare:
                    spare -= strays
                    names.append(name)
        return names

    def _parse(self) -> Parsed:
        advice = self._advice
        parsed = parsing.parse(advice.job, self._format, self._sample)
        if parsed.bad_lines and self._name_late_slots(parsed.settings):
            parsed = parsing.parse(advice.job, self._format, self._sample)
        count = sum(parsed.records)
        share = parsed.bad_lines / max(count + parsed.bad_lines, 1)
        if share > advice.job.max_bad_share and (parsed.bad_lines > 20 or not count):
            most = min(math.ceil(share * 10 + 0.5) / 10, 1)
            remedy = f". To skip so many, pass --skip-bad-lines --max-bad-share {most:g}"
            raise DataError(
                f"{share:.0%} of the lines are bad, such as {parsed.first_bad_line}"
                + remedy * bool(count)
            )
        if not count:
            raise DataError(f"there are no records in {self._first.file}")
        if parsed.bad_lines:
            note = f"{parsed.bad_lines:,} line(s) of the sample are bad: {parsed.first_bad_line}"
            advice.amend(note, skip_bad_lines=True)
        return parsed

    def _name_late_slots(self, settings: ReadSettings) -> bool:
        """In a format of pairs, a slot that the first file lacks must be named."""
        job = self._advice.job
        if self._format not in formats.PAIRS or not settings.has_all_slots:
            return False
        found: dict[str, int] = {}
        for piece in self._sample.pieces:
            found |= _core.slots_in(self._format, piece.content, MAX_INFERRED_SLOTS)
        known = {normalize_name(slot.name) for slot in settings.slots}
        if known.issuperset(map(normalize_name, found)):
            return False
        others = [*settings.targets, *settings.dense, *job.ignore]
        names = [name for name in found if not matches_any(name, others)]
        self._advice.amend("some slots are not in the first records", categories=names)
        return True

    def _drop_useless(self, parsed: Parsed) -> None:
        settings = parsed.settings
        slots = {slot.name: slot for slot in settings.slots}
        useless = dict.fromkeys(
            parsed.samples.without_keys if self._sample.is_whole else [], "it has no keys"
        )
        if settings.is_inferred and self._format in formats.TABLES:
            for name in settings.embedded_names():
                if _is_nearly_unique(parsed.slots[name]):
                    useless[name] = "it is nearly unique in each record, as a row id is"
        first = first_records(parsing.source_of(self._first), settings)
        unmended = []
        for finding in values.check_kinds(first.kinds, first.cells, settings, sum(parsed.records)):
            if finding.check in (values.STRAYS, values.FORMATTED, offsets.OFFSETS):
                useless.pop(finding.column, None)
                unmended.append(finding)
            else:
                useless.setdefault(finding.column, "its cells are of several kinds")
        for finding in records.check_leaks(parsed.samples):
            useless[finding.column] = "it gives the label away"
        for name, reason in useless.items():
            if self._is_open(slots[name], settings):
                self._give(name, Choice("ignore", reason))
                parsed.samples.forget(name)
        self.warnings += messages(it for it in unmended if it.column not in useless)

    def describe(self, parsed: Parsed) -> list[Column]:
        settings = parsed.settings
        weights = {slot.weight for slot in settings.slots}
        has_indices = any(slot.dtype == "float32" and slot.dense for slot in settings.slots)
        lines = self._cells.weighted_lines[: len(self._cells)] if has_indices else []
        of_indices = offsets.values_by_index(lines)
        columns = []
        for slot in (slot for slot in settings.slots if slot.name not in weights):
            cells = self._cells.of(slot.column or slot.name)
            kind = self._kind(slot.column or slot.name)
            if not cells and (cells := of_indices.get(slot.name, [])):
                kind = kind_of(cells)
                cells += [""] * (len(lines) - len(cells))
            filled = [cell for cell in cells if cell.lower() not in NULLS]
            coverage, distinct = len(filled) / max(len(cells), 1), kind.distinct
            if (
                (own := parsed.slots.get(slot.name))
                and not slot.dense
                and settings.key_rule(slot) != "bucketed"
            ):
                has_empty_key = (own.lengths == 1).all() and len(filled) < len(cells)
                distinct = max(len(np.unique(own.values)) - bool(has_empty_key), 0)
                coverage = coverage if has_empty_key else float(np.mean(own.lengths > 0))
            is_list = normalize_name(slot.name) in self._cells.lists
            name = "list" if kind.name == "python list" else kind.name
            columns.append(
                Column(
                    slot.name,
                    f"{name} list" if is_list and kind.name != "empty" else name,
                    coverage,
                    distinct,
                    _role_of(slot, settings),
                    self._reasons.get(slot.name, ""),
                    kind.example,
                )
            )
        return columns


def _is_nearly_unique(slot: parsing.SlotValues) -> bool:
    least, most = _UNIQUE_RECORDS
    keys = slot.values[: slot.lengths[:most].sum()]
    return len(keys) >= least and len(np.unique(keys)) >= _UNIQUE_SHARE * len(keys)


def _role_of(slot: Slot, settings: ReadSettings) -> str:
    roles = {
        "label": slot.name in settings.labels,
        "weight": slot.name == settings.weight,
        "ignore": not slot.used,
        "dense": slot.dtype == "float32",
        "group": slot.name == settings.group and bool(slot.dense),
        "unread": bool(slot.dense),
        "bucketed": settings.key_rule(slot) == "bucketed",
        "split": slot.separator is not None,
        "keys": settings.key_rule(slot) == "raw",
    }
    return next(filter(roles.get, roles), "category")
