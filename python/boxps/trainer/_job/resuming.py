"""Which checkpoint a job resumes from, and whether it may."""

import os
from itertools import zip_longest
from typing import Any

from boxps import _core
from boxps._data import formats
from boxps._data.digest import digest
from boxps._data.schema import matches_any
from boxps._data.settings import ReadSettings
from boxps._engine.job_folders import run_notes
from boxps._model.defaults import DIM
from boxps._model.instance import ModelInstance
from boxps._model.precision import FP32
from boxps._model.registry import MODELS
from boxps._saving import Commit
from boxps._stored_config import to_stored
from boxps.config import Config
from boxps.errors import CheckpointError
from boxps.trainer._history.timeline import Timeline
from boxps.trainer._job.options import Job, epoch_plan

_ADVICE = "run it as before, or name a new --out"
# After a change to one of these, `--init` refuses the model too.
_DEFINING = ("model", "model_options", "label")
# Stored only where they differ from these, so that a run without them keeps its exports' ids.
_OPTIONAL: dict[str, Any] = {"share": {}, "keep_last": {}, "model_options": {}} | {
    name: getattr(Config, name) for name in ("dtype", "eager_vectors", "admit_probability")
}


def fixed_settings(job: Job, model: ModelInstance, reading: ReadSettings) -> dict[str, Any]:
    """Those that a resume must repeat. The ids of exports follow from them, and their order."""
    command = reading.pipe_command
    of_table = to_stored(model.box.config)
    del of_table["keep_checkpoints"]
    plan = epoch_plan(job)
    epochs: dict[str, Any] = {"epochs": plan.epochs, "shuffle": plan.shuffle}
    epochs |= {"valid": "files" if plan.has_valid_data else plan.held_out or None}
    return {
        "model": model.spec.name,
        **{name: getattr(job, name) for name in ("pass_rows", "batch_size")},
        "float16": job.float16 or job.export_dtype == "float16",
        "by_days": job.days is not None,
        **reading.stored_fields(),
        "format": None if reading.format in formats.TABLES else reading.format,
        # The command may hold a password.
        "pipe_command": command and f"digest {digest(os.fsencode(command))}",
        **of_table,
        **model.placement.options(model.spec.dim),
        **model.spec.stored_options(),
        **({"export_dtype": "int8"} if job.export_dtype == "int8" else {}),
        **({"negative_rate": model.negative_rate} if model.negative_rate else {}),
        **(epochs if plan.needs_cache else {}),
    }


def export_dtype_in(settings: dict[str, Any]) -> str:
    dtype: str = settings.get("export_dtype", "float16" if settings["float16"] else "float32")
    return dtype


def find(folder: _core.Folder, latest: int, when: int | str | None) -> Commit:
    """The latest checkpoint, or that of a day's end or of a pass."""
    number = latest if when is None else Timeline.read(folder).find(when, "to resume from")
    return Commit(folder.commit(number))


def check_same(commit: Commit, settings: dict[str, Any], init: str | None) -> None:
    notes = _run_notes(commit)
    slots = [slot["name"] for slot in commit.notes["schema"]["slots"]]
    # A column that has appeared since may be ignored.
    earlier, now = (
        _with_defaults(one)
        | {"ignore": [name for name in slots if matches_any(name, one["ignore"])]}
        for one in (notes["settings"], settings)
    )
    # It changes nothing until a gradient is bad, and is then a way to go on.
    earlier.pop("skip_bad_gradients", None)
    for name, value in earlier.items():
        if (other := now.get(name, value)) != value:
            if name == "slots":
                value, other = next(
                    (old, new) for old, new in zip_longest(value, other) if old != new
                )
            keeping = "" if name in _DEFINING else ", with --init to keep what it has learned"
            raise CheckpointError(
                f"{commit.path}: it was trained with {name} = {value}, and this job has {other}; "
                f"{_ADVICE}{keeping}"
            )
    if init not in (None, notes["init"]):
        raise CheckpointError(f"{commit.path}: the run did not start from {init}; {_ADVICE}")


def _with_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """With the model first, since the others' defaults follow from it."""
    model = settings["model"]
    defaults = {"model": model, "dim": MODELS[model].dim if model in MODELS else DIM, **_OPTIONAL}
    defaults |= {"negative_rate": 1, "positive": [], "columns": [], "precision": FP32}
    defaults |= {"epochs": 1, "shuffle": False, "valid": None, "learning_rate": None}
    return defaults | {"export_dtype": export_dtype_in(settings)} | settings


def _run_notes(commit: Commit) -> dict[str, Any]:
    if not (notes := run_notes(commit)):
        raise CheckpointError(
            f"{commit.path}: this is not the checkpoint of a job; to start from it, name it with "
            "--init, and another folder with --out. If a job's are still kept before it, "
            "--resume-from goes back to one"
        )
    return notes
