"""`boxps train`."""

import argparse
import glob
import math
from pathlib import Path
from time import perf_counter

from boxps.cli import display
from boxps.cli.options import add_common, make_trainer, positive
from boxps.dataset import BoxPSDataset
from boxps.errors import DataError
from boxps.trainer import Result, defaults

HELP = "train a model on click logs, and score it on others"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="files or globs, read in order")
    parser.add_argument(
        "--test",
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE",
        help="files or globs to score after training; may be repeated",
    )
    parser.add_argument(
        "--format",
        required=True,
        choices=["criteo"],
        help="criteo: a label, 13 integers and 26 categories, separated by tabs",
    )
    parser.add_argument(
        "--model",
        default="lr",
        choices=list(defaults.MODELS),
        help="logistic regression (the default), a factorization machine, or a torch network",
    )
    parser.add_argument(
        "--pass-rows",
        type=positive,
        default=defaults.PASS_ROWS,
        metavar="N",
        help="records in a pass; two passes are in memory at a time (default: %(default)s)",
    )
    parser.add_argument(
        "--batch-size",
        type=positive,
        metavar="N",
        help="records in a step (default: from 16 to 4096, by the number of records)",
    )
    parser.add_argument(
        "--skip-bad-lines",
        action="store_true",
        help="count lines that are not records and go on, instead of stopping at the first",
    )
    add_common(parser)


def run(options: argparse.Namespace) -> None:
    start = perf_counter()
    train_files, test_files = _expand(options.files), _expand(options.test)
    trainer = make_trainer(options.model, options)
    data = BoxPSDataset(trainer.box)
    data.set_format(options.format)
    data.set_skip_bad_lines(options.skip_bad_lines)

    data.set_filelist(train_files)
    with display.progress_bar("training", train_files) as advance:
        trained = trainer.fit(
            data,
            pass_rows=options.pass_rows,
            batch_size=options.batch_size,
            on_pass=display.pass_printer(),
            on_progress=advance,
        )
    _check(trained, train_files)

    data.set_filelist(test_files)
    with display.progress_bar("testing", test_files) as advance:
        tested = trainer.evaluate(data, pass_rows=options.pass_rows, on_progress=advance)
    if test_files:
        _check(tested, test_files)

    table = trainer.box.table
    fingerprint, seconds = table.fingerprint(), perf_counter() - start
    if options.json:
        display.print_json(
            {
                "model": options.model,
                "rows": trained.records,
                "keys": len(table),
                "train_auc": trained.auc,
                "train_logloss": trained.log_loss,
                "test_rows": tested.records,
                "test_auc": tested.auc,
                "test_logloss": tested.log_loss,
                "test_copc": tested.copc,
                "skipped_lines": trained.skipped_lines + tested.skipped_lines,
                "seconds": seconds,
                "fingerprint": fingerprint,
            }
        )
        return
    print(f"train: {trained.records:,} records, {display.scores(trained)}")
    if test_files:
        print(f"test:  {tested.records:,} records, {display.scores(tested)}")
    print(f"model: {len(table):,} keys, fingerprint {fingerprint}, in {seconds:.2f}s")


def _expand(patterns: list[str]) -> list[str]:
    """The files, each glob's in name order. A missing test file must not wait for the training."""
    files = []
    for pattern in patterns:
        matches = [] if Path(pattern).exists() else sorted(glob.glob(pattern))  # noqa: PTH207
        for file in matches or [pattern]:
            if Path(file).is_dir():
                raise ValueError(f"{file} is a folder; name its files, as in {Path(file, '*')}")
            Path(file).stat()
            files.append(file)
    return files


def _check(result: Result, files: list[str]) -> None:
    names = files[0] if len(files) == 1 else f"{files[0]} and {len(files) - 1} more"
    if result.skipped_lines:
        display.note(f"skipped {result.skipped_lines:,} bad line(s), starting with:")
        for example in result.skipped_examples:
            display.note(f"  {example}")
    if not result.records:
        raise DataError(f"there are no records in {names}")
    if math.isnan(result.auc):
        display.note(f"warning: every record in {names} has the same label, so there is no AUC")
