"""`boxps train`."""

import argparse
import math
import os
import tomllib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from time import perf_counter

from boxps._saving import AnyPath
from boxps.cli import display
from boxps.cli import options as common
from boxps.cli.options import given, positive
from boxps.errors import DataError
from boxps.trainer import Job, JobResult, Result, daily, defaults

HELP = "train a model on click logs, and score it on others"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(usage_error=parser.error)
    add = parser.add_argument
    add("files", nargs="*", metavar="FILE", help="files or globs, read in order")
    add(
        "--test",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="files or globs to score after training; may be repeated",
    )
    add(
        "--format",
        choices=["criteo"],
        help="criteo: a label, 13 integers and 26 categories, separated by tabs",
    )
    add(
        "--model",
        choices=list(defaults.MODELS),
        help="logistic regression (the default), a factorization machine, or a torch network",
    )
    add(
        "--pass-rows",
        type=positive,
        metavar="N",
        help=f"records in a pass; two are in memory at a time (default: {defaults.PASS_ROWS})",
    )
    add(
        "--batch-size",
        type=positive,
        metavar="N",
        help="records in a step (default: from 16 to 4096, by the number of records)",
    )
    add(
        "--skip-bad-lines",
        action="store_true",
        default=None,
        help="count lines that are not records and go on, instead of stopping at the first",
    )
    add("--job", metavar="FILE.toml", help="read these options from a file; those given here win")
    add("--config", metavar="FILE.toml", help="the table's settings, such as its ageing")
    common.add_tier(parser)
    common.add_common(parser)

    add = parser.add_argument_group("saving and resuming").add_argument
    add("--out", metavar="DIR", help="save after each pass; the same command then resumes")
    add("--init", metavar="DIR", help="start a new run from this checkpoint")
    add("--keep-checkpoints", type=positive, metavar="N", help="how many to keep (default: 3)")
    add("--resume-from", type=positive, metavar="PASS", help="roll back to the end of this pass")

    add = parser.add_argument_group("training day by day").add_argument
    add(
        "--days",
        metavar="FIRST..LAST",
        help="fill {date} in the paths with each YYYYMMDD; export a delta a pass and a base a day",
    )
    add("--done-marker", metavar="FILE", help="a path with {date} that each day waits for")
    add("--wait", type=float, metavar="SECONDS", help="the longest such wait (default: no limit)")
    add("--float16", action="store_true", default=None, help="export vectors at half precision")


def run(options: argparse.Namespace) -> None:
    start, job = perf_counter(), _job(options)
    training = daily.Run(job, _Terminal())
    common.share_threads(training.trainer)
    result = training.complete()
    _check(result.train, job.files)
    if result.test is not None:
        _check(result.test, job.test)
    _print(job, result, options.json, start)


def _job(options: argparse.Namespace) -> Job:
    options.files = options.files or None
    config = {}
    if options.config is not None:
        try:
            config = tomllib.loads(Path(options.config).read_text("utf-8-sig"))
        except ValueError as error:
            raise ValueError(f"{options.config}: {error}") from None
    settings = given(options, *vars(options).keys() & Job.__dataclass_fields__.keys())
    settings["config"] = config | common.tier(options) | given(options, "keep_checkpoints")
    if options.job is not None:
        return Job.from_toml(options.job, **settings)
    for name, shown in {"files": "FILE", "format": "--format"}.items():
        if name not in settings:
            options.usage_error(f"without --job, {shown} is required")
    return replace(Job(**settings), device=options.device or common.DEFAULT_DEVICE)


class _Terminal(daily.Observer):
    def note(self, text: str) -> None:
        display.note(text)

    def pass_done(self, number: int, date: str, result: Result) -> None:
        display.pass_line(f"pass {number}" + (f" ({date})" if date else ""), result)

    def progress(
        self, title: str, files: list[str]
    ) -> AbstractContextManager[Callable[[float], None] | None]:
        return display.progress_bar(title, files)


def _print(job: Job, result: JobResult, as_json: bool, start: float) -> None:
    table, trained, tested = result.trainer.box.table, result.train, result.test
    fingerprint, seconds = table.fingerprint(), perf_counter() - start
    if as_json:
        display.print_json(
            {
                "model": job.model,
                "rows": trained.records,
                "keys": len(table),
                "passes": result.passes,
                "resumed_passes": result.resumed_passes,
                "train_auc": trained.auc,
                "train_logloss": trained.log_loss,
                "test_rows": tested.records if tested else 0,
                "test_auc": tested and tested.auc,
                "test_logloss": tested and tested.log_loss,
                "test_copc": tested and tested.copc,
                "skipped_lines": trained.skipped_lines + (tested.skipped_lines if tested else 0),
                "seconds": seconds,
                "fingerprint": fingerprint,
            }
        )
        return
    print(f"train: {trained.records:,} records, {display.scores(trained)}")
    if tested:
        print(f"test:  {tested.records:,} records, {display.scores(tested)}")
    print(f"model: {len(table):,} keys, fingerprint {fingerprint}, in {seconds:.2f}s")


def _check(result: Result, files: Sequence[AnyPath]) -> None:
    names = os.fspath(files[0]) + (f" and {len(files) - 1} more" if files[1:] else "")
    if result.skipped_lines:
        display.note(f"skipped {result.skipped_lines:,} bad line(s), starting with:")
        for example in result.skipped_examples:
            display.note(f"  {example}")
    if not result.records:
        raise DataError(f"there are no records in {names}")
    if math.isnan(result.auc):
        display.note(f"warning: every record in {names} has the same label, so there is no AUC")
