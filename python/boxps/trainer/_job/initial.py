"""Starts a run from the model of `--init`, whose slots and widths may differ from the job's."""

import warnings
from dataclasses import replace

from boxps import _core
from boxps._data import formats
from boxps._data.schema import normalize_name
from boxps._data.settings import ReadSettings
from boxps._dataset.loader import loader_of
from boxps._distributed.operations import Op
from boxps._engine.engine import Engine
from boxps._model import row_transfer
from boxps._model.instance import ModelInstance, check_is_same_kind
from boxps._model.slot_changes import SlotChanges, inputs_of
from boxps._saving import Commit
from boxps._slot import DEFAULT_TABLE
from boxps.dataset import BoxPSDataset
from boxps.errors import CheckpointError, DataWarning


def check(model: ModelInstance, commit: Commit) -> None:
    """What can be known before the first day's files have come."""
    if commit.manifest["kind"] != "checkpoint":
        raise CheckpointError(
            f"{commit.path}: this is a serving export, not a checkpoint; --init takes a folder of "
            "checkpoints, such as a run's --out"
        )
    check_is_same_kind(model.spec, commit)


def start(model: ModelInstance, dataset: BoxPSDataset, commit: Commit) -> list[str]:
    """The dataset must have the run's first files. Returns a line for each change."""
    check(model, commit)
    engine = model.engine
    notes = commit.notes["trainer"]
    stored = commit.notes["schema"]
    known = None if stored is None else ReadSettings.from_stored(stored)
    settings = _settings(model, dataset, known, notes and notes["label"])
    widths = {name: table.embedx_dim for name, table in engine.settings.items()}
    changes = SlotChanges.between(
        [] if known is None else inputs_of(known, row_transfer.stored_widths(commit)),
        inputs_of(settings, widths),
    )
    if known is None and {one.slot.table for one in changes.new} - commit.tables.keys():
        raise CheckpointError(
            f"{commit.path}: it does not say which slot each row is of, so its rows cannot be "
            "divided among several widths"
        )
    tensors = commit.saved().tensors
    rows = row_transfer.transfer_rows(
        engine, commit, changes, needs_random_columns=model.spec.has_only_pairs
    )
    engine.schema.adopt(settings)
    _warn_of_parted_keys(changes, drops_rows=notes is not None)
    of_rows = _report_unknown_slots(rows) + list(map(_describe_retuning, rows.retunings))
    if notes is None or known is None:
        model.build(dataset)
        return _describe_tables(engine, commit, widths) + of_rows
    model.inherit_dense(dataset, notes, tensors, changes)
    _warn_of_missing_columns(changes, settings)
    lines = changes.describe(rows.dropped)
    if model.spec.has_only_pairs:
        lines += [
            f"{model.spec.name} has no slot weights, so {one.name!r} changes the scores at once"
            for one in changes.added()
            if changes.reads_old_rows(one)
        ]
    if model.dense.description is not None:
        lines.append(f"{model.spec.name} keeps its weights, and its optimizer starts afresh")
    if known.weight != settings.weight:
        lines.append(f"the weight column is now {settings.weight}, and was {known.weight}")
    return lines + _describe_tables(engine, commit, {}) + of_rows


def warn_of_imported_rows(engine: Engine, commit: Commit) -> None:
    """The import could not warn of them if its config had other thresholds than the job's."""
    uncounted = []
    if (stored := commit.notes["schema"]) is not None:
        known = ReadSettings.from_stored(stored)
        histories = {slot.name for slot in known.slots if not slot.counted}
        uncounted = [number for name, number in known.slot_numbers().items() if name in histories]

    def count() -> list[int]:
        found = [_core.count_unshown(table.native, uncounted) for table in engine.tables.values()]
        return [sum(one.unservable for one in found), sum(one.evictable for one in found)]

    unservable, evictable = map(
        sum, zip(*engine.ranks.all_gather(Op.TABLE_LEN, count), strict=True)
    )
    if unservable or evictable:
        warnings.warn(
            f"--init has rows with no shows, as imported ones have: this job's config leaves "
            f"{unservable:,} of them out of serving exports, and its first shrink evicts "
            f"{evictable:,}, unless training sees them first; to keep them, import them with "
            "enough in the columns show and click, or relax base_threshold and delete_threshold",
            DataWarning,
            stacklevel=1,
        )


def _settings(
    model: ModelInstance, dataset: BoxPSDataset, known: ReadSettings | None, label: str | None
) -> ReadSettings:
    """The job's, with the roles that a ready-made model gave columns of which it says nothing."""
    schema = model.engine.schema
    options = loader_of(dataset).options
    is_ready_made = known is not None and label is not None
    if known is not None and is_ready_made:
        model.label = label
        schema.number_slots([], known.omitted)
        if known.format not in formats.TABLES:
            options.reading.format = options.reading.format or known.format
    schema.adopt(known if is_ready_made else None)
    options.reading.revises_slots = True
    try:
        settings = model.require_label(dataset)
    finally:
        options.reading.revises_slots = False
    if is_ready_made and normalize_name(str(model.label)) != normalize_name(str(label)):
        raise ValueError(f"the model's label is {label!r}, and not {model.label!r}")
    return replace(settings, revises_slots=False).numbered_after(known)


def _warn_of_missing_columns(changes: SlotChanges, settings: ReadSettings) -> None:
    present = {normalize_name(slot.name) for slot in settings.slots}
    missing = [one.name for one in changes.dropped() if normalize_name(one.name) not in present]
    if missing and settings.is_inferred:
        warnings.warn(
            f"the files lack {', '.join(map(repr, missing))}, so what --init had learned of that "
            "is dropped; if this is meant, name it with --ignore",
            DataWarning,
            stacklevel=1,
        )


def _warn_of_parted_keys(changes: SlotChanges, *, drops_rows: bool) -> None:
    """Unhashed slots of one table share the rows of equal keys, even if nothing declares it."""
    kept = [(was, now) for was, now in changes.pairs() if was.is_embedded and not was.is_hashed]
    widths = {was.name: now.width for was, now in kept}
    leaving, left = {}, {}
    for old in changes.old:
        is_dropped = old.name not in widths
        if not old.is_embedded or old.is_hashed or widths.get(old.name) == old.width:
            continue
        if is_dropped and not drops_rows:
            continue
        tables = {heir.slot.table for heir in changes.heirs(old)}
        for was, now in kept:
            if was.slot.table == old.slot.table and now.slot.table not in tables:
                leaving[old.name] = left[was.name] = True
    if leaving:
        first, second = (", ".join(map(repr, names)) for names in (leaving, left))
        warnings.warn(
            f"--init takes {first} out of the table of {second}, and their keys are not hashed: a "
            "key that occurs on both sides keeps its row only for the slot of its latest step; if "
            "some of these slots have the same ids, say so with --share",
            DataWarning,
            stacklevel=1,
        )


def _report_unknown_slots(rows: row_transfer.Transferred) -> list[str]:
    """A line for the imported rows that are kept, and a warning for those that cannot be."""
    lines = []
    for count, tables in rows.of_unknown_slot:
        those = f"{count:,} row(s) with no shows and no known slot, as imported ones have"
        if tables:
            lines.append(f"kept {those}, in {' and '.join(map(repr, tables))}")
        else:
            message = f"--init drops {those}, since no table is wide enough for them any more"
            warnings.warn(message, DataWarning, stacklevel=1)
    if rows.superseded:
        lines.append(
            f"{rows.superseded:,} row(s) of no known slot gave way to others of their keys"
        )
    return lines


def _describe_retuning(retuning: row_transfer.Retuning) -> str:
    old, new = vars(retuning.old), vars(retuning.new)
    changes = [
        f"{name.replace('_', ' ')} is now {new[name]:g}, and was {old[name]:g}"
        for name in ("learning_rate", "beta", "l1", "l2")
        if old[name] != new[name]
    ]
    part = "vectors" if retuning.of_vectors else "keys' weights"
    return f"the {part} keep their values; their {'; their '.join(changes)}"


def _describe_tables(engine: Engine, commit: Commit, widths: dict[str, int]) -> list[str]:
    """A change of dtype, and of those `widths` that no slot's line tells of."""
    lines = [
        f"widened the table {name!r} from {width} to {widths[name]}"
        for name, width in row_transfer.stored_widths(commit).items()
        if widths.get(name, width) > width
    ]
    dtype = commit.notes["config"].get("dtype", "float32")
    if dtype != engine.config.dtype and engine.settings[DEFAULT_TABLE].width:
        lines.append(f"converted the rows from {dtype} to {engine.config.dtype}")
    return lines
