"""Measures the time and memory of `boxps train` at ten times the usual size, and with 300 slots."""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

sys.path.insert(0, str(Path(__file__).parent / "peers"))
from whole_job import measure, warm_up
from workload import (
    DENSE_COLUMNS,
    RECORDS,
    SLOTS,
    THREADS,
    VOCABULARIES,
    ZIPF_EXPONENT,
    draw_clicks,
    splitmix64,
)

BOXPS = [sys.executable, "-m", "boxps"]
FILE_RECORDS = 1 << 17
# Records and slots.
SIZES = [(RECORDS, SLOTS), (10 * RECORDS, SLOTS), (RECORDS // 4, 300)]


def write_file(path: Path, seed: int, slots: int) -> None:
    """Like the Zipf workload, but from the continuous distribution, which is faster to draw."""
    random = np.random.default_rng(seed)
    power = 1 - ZIPF_EXPONENT
    tails = np.resize(VOCABULARIES, slots) ** power
    ranks = (1 - random.random((FILE_RECORDS, slots)) * (1 - tails)) ** (1 / power)
    keys = splitmix64(ranks.astype(np.uint64) + (np.arange(slots, dtype=np.uint64) << 32))
    clicks = draw_clicks(random, keys.ravel(), np.arange(0, keys.size, slots))
    columns = {"label": clicks.astype(np.int32)}
    columns |= {name: random.random(FILE_RECORDS, np.float32) for name in DENSE_COLUMNS}
    columns |= {f"s{slot}": ids for slot, ids in enumerate(keys.view(np.int64).T)}
    pq.write_table(pa.table(columns), path, use_dictionary=False)


def count_keys(run: Path) -> int:
    return json.loads(subprocess.check_output([*BOXPS, "inspect", run, "--json"]))["keys"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["fm", "dnn"])
    parser.add_argument("--folder", type=Path, default=Path("target"), help="needs about 25 GB")
    options = parser.parse_args()
    environment = os.environ | {"OMP_NUM_THREADS": str(THREADS)}
    rows = ["| Model | Records | Slots | Seconds | Keys in the table | Peak memory (MB) |"]
    # Others write the files, since a child's peak memory starts at its parent's.
    with multiprocessing.get_context("spawn").Pool(THREADS) as pool:
        for records, slots in SIZES:
            with tempfile.TemporaryDirectory(dir=options.folder.absolute()) as folder:
                files = [Path(folder, f"{n:03}.parquet") for n in range(records // FILE_RECORDS)]
                pool.starmap(write_file, [(file, seed, slots) for seed, file in enumerate(files)])
                for model in options.models:
                    run = Path(folder, model)
                    command = [*BOXPS, "train", *files, "--dense", "d*"]
                    command += ["--model", model, "--threads", str(THREADS), "--out", run]
                    warm_up(files)
                    seconds, peak = measure(command, environment)
                    keys = count_keys(run)
                    cells = [model, f"{records:,}", slots, f"{seconds:.1f}", f"{keys:,}"]
                    rows.append(f"| {' | '.join(map(str, cells))} | {peak / 1e6:,.0f} |")
    print(*rows, sep="\n")


if __name__ == "__main__":
    main()
