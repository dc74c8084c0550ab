"""The one training loop, and what is built on it."""

from boxps.trainer.builtin import FactorizationMachine
from boxps.trainer.fit import Result, Trainer
from boxps.trainer.importance import Importance, slot_importance
from boxps.trainer.loop import infer_from_dataset, train_from_dataset
from boxps.trainer.progress import SweepReport

__all__ = [
    "FactorizationMachine",
    "Importance",
    "Result",
    "SweepReport",
    "Trainer",
    "infer_from_dataset",
    "slot_importance",
    "train_from_dataset",
]
