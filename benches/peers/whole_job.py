"""Times a training command as a user meets it: a fresh process, from files to a saved model."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import pyarrow.parquet as pq
from sklearn.metrics import roc_auc_score

from worker import Figures
from workload import BATCH, THREADS, Workload

# From the files and the model's folder.
Command = Callable[[list[Path], Path], list[str | Path]]


def runs(
    workload: Workload, train: Command, score: Command, variables: Mapping[str, str] | None = None
) -> Iterator[Figures]:
    """`score` prints a saved model's probability for each record, and is not timed."""
    *files, test = workload.parquet_files
    records = sum(pq.read_metadata(file).num_rows for file in files)
    environment = os.environ | {
        "OMP_NUM_THREADS": str(THREADS),
        # Both get compiled modules, however they were installed.
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(workload.folder / "bytecode"),
        **(variables or {}),
    }
    while True:
        with TemporaryDirectory(dir=workload.folder) as name:
            scratch = Path(name)
            # A job of two batches brings the libraries into the page cache.
            pq.write_table(pq.read_table(files[0])[: 2 * BATCH], few := scratch / "few.parquet")
            subprocess.run(train([few], scratch / "trial"), env=environment, check=True)
            warm_up(files)
            seconds, peak = measure(train(files, scratch / "model"), environment)
            scores = subprocess.check_output(score([test], scratch / "model"), env=environment)
        labels = pq.read_table(test, columns=["label"])["label"]
        auc = roc_auc_score(labels, np.array(scores.split(), np.float64))
        yield {"speed": records / seconds / 1e3, "seconds": seconds, "peak": peak / 1e6, "auc": auc}


def warm_up(files: list[Path]) -> None:
    # In a process of its own, since a child's peak memory starts at its parent's.
    code = "import sys, worker; worker.warm_up(sys.argv[1:])"
    subprocess.run([sys.executable, "-c", code, *files], cwd=Path(__file__).parent, check=True)


def measure(command: list[str | Path], environment: Mapping[str, str]) -> tuple[float, int]:
    """Its seconds, and its peak of resident bytes."""
    start = perf_counter()
    _, status, usage = os.wait4(os.posix_spawn(command[0], command, environment), 0)
    seconds = perf_counter() - start
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    return seconds, usage.ru_maxrss * 1024
