"""Trains the built-in models, pass by pass."""

from boxps.trainer.loop import Result, Trainer

__all__ = ["Result", "Trainer"]
