"""The one training loop, and what is built on it."""

# Pickles name the module of a class, so the files of this folder keep their names.

from boxps._model.builtin import FactorizationMachine
from boxps.trainer._daily import JobResult, run_job
from boxps.trainer._fit import Trainer
from boxps.trainer._importance import Importance, slot_importance
from boxps.trainer._job.options import Job
from boxps.trainer._loop.sweep import infer_from_dataset, train_from_dataset
from boxps.trainer._progress import SweepReport
from boxps.trainer._results import Result

__all__ = [
    "FactorizationMachine",
    "Importance",
    "Job",
    "JobResult",
    "Result",
    "SweepReport",
    "Trainer",
    "infer_from_dataset",
    "run_job",
    "slot_importance",
    "train_from_dataset",
]
