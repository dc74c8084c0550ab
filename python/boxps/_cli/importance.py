"""`boxps importance`."""

import argparse
from contextlib import closing
from dataclasses import asdict

from boxps._cli import display
from boxps._cli import options as common
from boxps._sources.paths import locate
from boxps.errors import DataError
from boxps.trainer import _defaults, slot_importance

HELP = "rank the slots by the AUC that a saved model loses without each; use held-out records"


def add_options(parser: argparse.ArgumentParser) -> None:
    common.add_saved_model(parser)
    parser.add_argument(
        "--rows",
        type=common.positive,
        default=1_000_000,
        metavar="N",
        help="use at most this many records, from the start (default: %(default)s)",
    )
    common.add_common(parser)


def run(options: argparse.Namespace) -> None:
    trainer, data = common.load_model(options)
    data.set_batch_size(_defaults.SCORING_BATCH)
    with closing(data.passes(options.rows)) as passes:
        if next(passes, None) is None:
            raise DataError(f"there are no records in {locate(options.files[0])}")
        records = data.load_report.records
        slots = slot_importance(
            trainer.model, data, label=str(trainer._label), seed=options.seed or 0
        )
    if options.json:
        display.print_json({"rows": records, "slots": [asdict(slot) for slot in slots]})
        return
    if slots:
        print(f"AUC {display.figure(slots[0].baseline_auc)} on the first {records:,} records\n")
    rows = [(slot.name, slot.auc_loss, slot.error) for slot in slots]
    display.print_table(("slot", "AUC lost", "standard error"), rows)
