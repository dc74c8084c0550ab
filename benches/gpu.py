"""Times whole jobs, pulls and sparse steps on a GPU, against torch and FBGEMM. Prints JSON.

`make test-gpu` runs it. The cases that tell most come first.
"""

import argparse
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow.parquet as pq
import torch
from numpy.typing import NDArray
from on_gpu.jobs import measure_job
from on_gpu.sparse import measure_table
from on_gpu.workload import Figures, clicks, draw_keys, write_multislot

# For an H100.
GOALS = {"pull_share_of_copy": 0.7, "step_over_embedding_bag": 5, "sweep_share_of_dense_part": 0.7}
# A job that is compared with its peers has this many times `--records`.
JOB_LENGTH = 4
# Readers share out a file by its row groups.
ROW_GROUP = 1 << 16

Case = tuple[str, Callable[[], Iterator[Figures]]]


def cases(options: argparse.Namespace, folder: Path) -> list[Case]:
    sizes = sorted(options.batch_sizes, reverse=True)

    @cache
    def keys_of(kind: str) -> NDArray[np.int64]:
        return draw_keys(kind, sizes[0] if kind == "bags" else options.records, options.vocabulary)

    def job(size: int, device: str, is_compared: bool) -> Iterator[Figures]:
        records = options.records * (JOB_LENGTH if is_compared else 1)
        if not (path := folder / f"{records}.parquet").exists():
            table = clicks(draw_keys("zipf", records, options.vocabulary))
            pq.write_table(table, path, row_group_size=ROW_GROUP)
        return measure_job(path, size, device, is_compared * (options.vocabulary + 1))

    def table(kind: str, size: int, is_profiled: bool) -> Iterator[Figures]:
        if not (path := folder / kind).exists():
            write_multislot(keys_of(kind), path)
        return measure_table(path, keys_of(kind), size, options, is_profiled)

    def jobs(device: str, is_compared: bool) -> list[Case]:
        return [
            (f"dnn on {device}, batch {n}", partial(job, n, device, is_compared)) for n in sizes
        ]

    def tables(*kinds: str, is_profiled: bool = False) -> list[Case]:
        pairs = product(kinds, sizes)
        return [(f"{kind}, batch {n}", partial(table, kind, n, is_profiled)) for kind, n in pairs]

    return [
        *jobs(options.device, is_compared=True),
        *tables("uniform"),
        *(jobs("cpu", is_compared=False) if options.device != "cpu" else ()),
        *tables("zipf", "bags"),
        # Last, since the profiler may stay attached and slow each launch.
        *tables("uniform", "zipf", "bags", is_profiled=True),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cuda, or cpu to try it")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[4096, 65536])
    parser.add_argument(
        "--records", type=int, default=1 << 19, help="a multiple of each batch size"
    )
    parser.add_argument("--vocabulary", type=int, default=10_000_000)
    parser.add_argument("--results-fd", type=int, help="gets each result at once, as a line")
    options = parser.parse_args()
    results = dict[str, Figures]()
    # Uniform keys get no help from a cache, and the largest batch the least hindrance from Python.
    judged = f"uniform, batch {max(options.batch_sizes)}"

    def record(case: str, figures: Figures) -> None:
        results.setdefault(case, {}).update(figures)
        if options.results_fd is not None:
            os.write(options.results_fd, f"{json.dumps({case: figures})}\n".encode())
        if case == judged or case.startswith(f"dnn on {options.device},"):
            for name in GOALS.keys() & figures.keys():
                record("goals_met", {f"{name}, {case}": figures[name] >= GOALS[name]})

    with TemporaryDirectory() as folder:
        for case, measure in cases(options, Path(folder)):
            try:
                for figures in measure():
                    record(case, figures)
            except Exception:
                # The other cases may still have something to tell.
                record(case, {"error": traceback.format_exc()})
            torch.cuda.empty_cache()
    print(json.dumps(results))
    sys.exit(any("error" in figures for figures in results.values()))


if __name__ == "__main__":
    main()
