"""A contestant's process: it sets up one job, then runs it each time it is asked."""

import json
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from workload import Settings, Workload

Figures = dict[str, float]
Job = Callable[[Workload], Iterator[Figures]]


def resident_bytes() -> int:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE")


def warm_up(files: Iterable[str | Path] = ()) -> None:
    """Brings the files into the page cache. Then touches and frees more memory than a job will use.

    A virtual machine may hand idle memory back to its host, after which the first touch is up to
    fifty times slower. Without this, whoever runs second would inherit warm memory from the first.
    """
    for file in files:
        with Path(file).open("rb") as source, Path(os.devnull).open("wb") as sink:
            shutil.copyfileobj(source, sink)
    np.ones(3 << 30, np.uint8)


def serve(*jobs: Job) -> None:
    """Answers each line on stdin with one run's figures. Arguments: job, workload, settings."""
    # Some peers log to stdout from C++, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    job = next(job for job in jobs if job.__name__ == sys.argv[1])
    runs = job(Workload(Path(sys.argv[2]), Settings(**json.loads(sys.argv[3]))))
    for _ in sys.stdin:
        print(json.dumps(next(runs)), file=answers, flush=True)
