"""What a job is: its options, its input files, and how far into them it has trained."""

# Pickles name this module as the home of `Job`.
from boxps.trainer._job.options import Job

__all__ = ["Job"]
