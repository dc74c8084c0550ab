"""The one training loop, and what is built on it."""

from boxps.trainer.builtin import FactorizationMachine
from boxps.trainer.daily import JobResult, run_job
from boxps.trainer.fit import Trainer
from boxps.trainer.importance import Importance, slot_importance
from boxps.trainer.job import Job
from boxps.trainer.loop import infer_from_dataset, train_from_dataset
from boxps.trainer.progress import SweepReport
from boxps.trainer.results import Result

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
