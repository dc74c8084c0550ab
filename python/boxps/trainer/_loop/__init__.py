"""The loop: a sweep over the batches of one pass, and the passes over a dataset's files."""

# Pickles name this module as the home of these two.
from boxps.trainer._loop.sweep import infer_from_dataset, train_from_dataset

__all__ = ["infer_from_dataset", "train_from_dataset"]
