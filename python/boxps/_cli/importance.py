"""`boxps importance`."""

import argparse
from contextlib import closing
from dataclasses import asdict

from boxps._cli import display
from boxps._cli import options as common
from boxps._cli.slot_usage import usage_by_slot
from boxps._data.fs.paths import locate
from boxps._data.schema import normalize_name
from boxps._engine.job_folders import run_notes
from boxps._model import defaults
from boxps._model.instance import ModelInstance
from boxps.errors import DataError
from boxps.trainer import Importance, slot_importance
from boxps.trainer._history import figures

HELP = "rank the columns by the AUC that a saved model loses without each; use held-out records"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"The result is also kept in DIR/{figures.IMPORTANCE}, for boxps report."
    common.add_saved_model(parser)
    parser.add_argument(
        "--rows",
        type=common.positive,
        default=1_000_000,
        metavar="N",
        help="use at most this many records, from the start (default: %(default)s)",
    )
    parser.add_argument(
        "--label", metavar="COL", help="of several labels, the one to score (default: the first)"
    )
    common.add_common(parser)


def run(options: argparse.Namespace) -> None:
    model, data = common.load_model(options)
    labels = {normalize_name(name): name for name in data.get_label_names()}
    label = labels.get(normalize_name(options.label or next(iter(labels))))
    if label is None:
        raise ValueError(f"the model's label is {model.label!r}, and not {options.label!r}")
    named = {"label": label} if len(labels) > 1 else {}
    features = [slot.name for slot in data.get_feature_slots()]
    data.set_batch_size(defaults.SCORING_BATCH)
    with closing(data.passes(options.rows)) as passes:
        if next(passes, None) is None:
            raise DataError(f"there are no records in {locate(options.files[0])}")
        records = data.load_report.records
        slots = slot_importance(
            model.dense.model, data, features, label=label, seed=options.seed or 0
        )
    _keep(options, model, records, slots, named)
    if options.json:
        display.print_json({"rows": records, **named, "slots": [asdict(slot) for slot in slots]})
        return
    if slots:
        print(f"AUC {display.figure(slots[0].baseline_auc)} on the first {records:,} records\n")
    rows = [(slot.name, slot.auc_loss, slot.error) for slot in slots]
    display.print_table(("slot", "AUC lost", "standard error"), rows)


def _keep(
    options: argparse.Namespace,
    model: ModelInstance,
    records: int,
    slots: list[Importance],
    named: dict[str, str],
) -> None:
    commit = model.origin
    assert commit is not None
    tables = {name: table.native for name, table in model.engine.tables.items()}
    usage = {row.pop("slot"): row for row in usage_by_slot(tables, commit)}
    unused = {"keys": 0, "vectors": 0, "bytes": 0}
    fields = {
        "pass": run_notes(commit).get("position", {}).get("passes"),
        "files": [str(locate(file)) for file in options.files],
        "records": records,
        **named,
        "slots": [asdict(slot) | usage.get(slot.name, unused) for slot in slots],
    }
    try:
        figures.write_importance(locate(options.dir), fields)
    except OSError as error:
        # Others' runs are often read-only, and the result took long to get.
        display.note(f"warning: the result is not kept: {error.filename}: {error.strerror}")
