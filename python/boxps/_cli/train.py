"""`boxps train`."""

import argparse
import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from time import perf_counter
from typing import Any

from boxps._cli import display, process, train_options
from boxps._cli import options as common
from boxps._data.checks.records import CONSTANT_LABEL
from boxps._data.fs.paths import AnyPath, Location, locate
from boxps._distributed.launch import find_ranks
from boxps._model.instance import ModelInstance
from boxps._model.registry import is_network
from boxps.errors import DataError, DataWarning
from boxps.trainer import JobResult, Result, _daily
from boxps.trainer._fit import instance_of
from boxps.trainer._job import inputs
from boxps.trainer._job.job_file import as_toml
from boxps.trainer._job.observer import Observer

HELP = "train a model on click logs, and score it on others"

# An input of fewer records is likely to gain from more epochs.
_SMALL_INPUT = 1_000_000
_PERFECT_AUC = 0.999
# Or glibc would give a step's tensors back to the system, and fault them in for the next step.
_MALLOC = {"MALLOC_MMAP_THRESHOLD_": 32 << 20, "MALLOC_TRIM_THRESHOLD_": 128 << 20}


add_options = train_options.add_options


def run(options: argparse.Namespace) -> None:
    start = perf_counter()
    if not (is_root := find_ranks(None).is_root):
        warnings.simplefilter("ignore", DataWarning)
    job = train_options.job_of(options)
    tunes_process = options.owns_process and is_network({"model": job.model})
    observer = (_Terminal if is_root else _Quiet)(tunes_process)
    if (job.epochs or 1) > 1 and not (job.valid or job.tune):
        observer.note(f"training all {job.epochs} epochs; with --valid, it would keep the best")
    learned = inputs.shared_file(job, job.files, job.test)
    result = _daily.Run(job, observer).complete()
    warned = instance_of(result.trainer).warned_of
    _check(result.train, job.files, observer.note, CONSTANT_LABEL in dict(warned))
    if (valid := result.train.valid) and valid.auc < 0.5 + valid.records**-0.5:
        observer.note(
            f"warning: the validation AUC of {valid.auc:.4f} is no better than chance; boxps plan "
            "shows how each column is read"
        )
    if result.test is not None:
        _check(result.test, job.test, observer.note)
    # All ranks take part in these two.
    keys = instance_of(result.trainer).total_keys()
    fingerprint = instance_of(result.trainer).fingerprint()
    if not keys and _has_ids(model := instance_of(result.trainer)) and model.spec.is_own:
        observer.note(
            f"warning: {model.spec.name} has trained no row of the table, so no id is aged or "
            "exported; look a batch's ids up with boxps.torch.Embedding(dataset.box)"
        )
    if is_root:
        tuned = as_toml(result.job) if job.tune and result.job else None
        _print(result, keys, fingerprint, tuned, learned, options.json, perf_counter() - start)
    is_one_sweep = not (job.epochs or job.tune or job.days or job.init)
    is_small = result.train.records < _SMALL_INPUT and not result.resumed_passes
    if is_one_sweep and is_small and (result.test or result.train).auc < _PERFECT_AUC:
        observer.note("hint: on so few records, --tune may find a better model than one sweep")


def _has_ids(model: ModelInstance) -> bool:
    known = model.engine.schema.current
    return known is not None and bool(known.embedded_names())


class _Quiet(Observer):
    def __init__(self, tunes_process: bool) -> None:
        super().__init__()
        self._tunes_process = tunes_process
        if tunes_process:
            process.begin_imports()

    def model_made(self, model: ModelInstance) -> None:
        common.limit_threads(model)
        if self._tunes_process:
            process.end_imports()
            if model.box.config.memory_limit is None:
                process.tune_malloc(_MALLOC)


class _Terminal(_Quiet):
    def note(self, text: str) -> None:
        display.note(text)

    def pass_done(self, number: int, date: str, result: Result) -> None:
        place = ", ".join(filter(None, [date, f"epoch {result.epoch}" * (result.epoch > 1)]))
        display.pass_line(f"pass {number}" + (f" ({place})" if place else ""), result)
        if result.valid is not None:
            self.note(f"epoch {result.epoch}: valid {display.scores(result.valid)}")

    def progress(
        self, title: str, files: list[Location]
    ) -> AbstractContextManager[Callable[[float], None] | None]:
        return display.progress_bar(title, files)


def _print(
    result: JobResult,
    keys: int,
    fingerprint: str,
    tuned: str | None,
    learned: str | None,
    as_json: bool,
    seconds: float,
) -> None:
    """`tuned` is the job file of `--tune`, and `learned` a test file that was trained on."""
    trained = result.train
    tested = result.test
    valid = trained.valid
    if as_json:
        labels = {
            label: _scores("train", own)
            | _scores("test", tested and tested.labels.get(label))
            | (_scores("valid", valid.labels[label]) if valid else {})
            for label, own in trained.labels.items()
        }
        display.print_json(
            {
                "model": instance_of(result.trainer).spec.name,
                "rows": trained.records,
                "keys": keys,
                "ranks": result.trainer.box.ranks,
                "passes": result.passes,
                "resumed_passes": result.resumed_passes,
                **_scores("train", trained),
                **({"epochs": trained.epoch} if result.job and result.job.epochs else {}),
                **({"valid_rows": valid.records, **_scores("valid", valid)} if valid else {}),
                "test_rows": tested.records if tested else 0,
                **_scores("test", tested),
                "test_unknown_keys": tested and tested.unknown_keys,
                "expected_unknown_keys": tested and tested.expected_unknown_keys,
                **({"labels": labels} if labels else {}),
                "skipped_lines": sum(it.skipped_lines for it in (trained, valid, tested) if it),
                "skipped_batches": trained.skipped_batches,
                "skipped_records": trained.skipped_records,
                "warnings": trained.warnings + (tested.warnings if tested else []),
                "seconds": seconds,
                "fingerprint": fingerprint,
                **({} if tuned is None else {"job": tuned}),
            }
        )
        return
    # With a job file, all else is a comment, so that the output can be saved as it is.
    start = "" if tuned is None else "# "
    for title, scored in {"train": trained, "valid": valid, "test": tested}.items():
        if scored is not None:
            figures = f"{display.records(scored)}, {display.scores(scored)}"
            print(f"{start}{title + ':':6} {figures}", flush=True)
    if learned:
        print(f"{start:7}{learned} was trained on too, so new records will score worse")
    if tested and tested.unknown_keys:
        print(f"{start:7}{display.unknown_keys(tested.unknown_keys, tested.expected_unknown_keys)}")
    print(f"{start}model: {keys:,} keys, fingerprint {fingerprint}, in {seconds:.2f}s")
    print(tuned or "", end="")


def _scores(stage: str, result: Result | None) -> dict[str, Any]:
    names = ("auc", "log_loss", *(("copc", "uauc", "wuauc") if stage != "train" else ()))
    if result and display.is_weighted(result):
        names = (*names, "weighted_auc", "weighted_log_loss", "weighted_copc")
    return {
        f"{stage}_{it.replace('_loss', 'loss')}": result and getattr(result, it) for it in names
    }


def _check(
    result: Result, files: Sequence[AnyPath], note: Callable[[str], None], has_warned: bool = False
) -> None:
    names = str(locate(files[0])) + (f" and {len(files) - 1} more" if files[1:] else "")
    if skipped := display.skipped(result):
        note(f"skipped {skipped}, starting with:")
        for example in result.skipped_examples:
            note(f"  {example}")
    if not result.records:
        raise DataError(f"there are no records in {names}")
    for label, own in (result.labels or {"label": result}).items():
        if math.isnan(own.auc) and (result.labels or not has_warned):
            note(f"warning: every record in {names} has the same {label}, so there is no AUC")
