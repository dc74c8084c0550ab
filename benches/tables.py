"""Measures the loading of Parquet and CSV. Each figure is a ratio within one run, or a size."""

import argparse
import multiprocessing
import re
import statistics
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path
from time import perf_counter

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

import boxps

THREADS = 2
PASS_ROWS = 1 << 18
INTEGERS = [f"i{number}" for number in range(1, 14)]
# The ids that each category draws from, as in the peers' workload.
VOCABULARIES = [10**7] * 8 + [10**6, 10**5, 10**4] * 4 + [10**3, 10**2] * 3
CATEGORIES = [f"c{number}" for number in range(1, 27)]


def clicks(records: int, seed: int) -> pa.Table:
    """Shaped as Criteo's logs: counts, and ids of eight hex digits, some of each missing."""
    random = np.random.default_rng(seed)
    columns = {}
    columns["label"] = pa.array(random.integers(0, 2, records))
    for name in INTEGERS:
        counts = random.lognormal(1.5, 2, records).astype(np.int64)
        columns[name] = pa.array(counts, mask=random.random(records) < 0.2)
    digits = np.frombuffer(b"0123456789abcdef", np.uint8)
    for name, vocabulary in zip(CATEGORIES, VOCABULARIES, strict=True):
        # Rank r has a chance proportional to about r^-1.05.
        ranks = (1 - random.random(records) * (1 - vocabulary**-0.05)) ** -20
        ids = ranks.astype(np.uint32) * np.uint32(0x9E3779B1)
        text = digits[ids[:, None] >> np.arange(0, 32, 4, np.uint32) & 15].view("S8")[:, 0]
        columns[name] = pa.array(text, mask=random.random(records) < 0.05).cast(pa.string())
    return pa.table(columns)


def write(path: Path, records: int) -> Path:
    """Parquet has pyarrow's defaults: Snappy, dictionaries, and row groups of 2^20 records."""
    schema = clicks(1, 0).schema
    plain = pyarrow.csv.WriteOptions(quoting_style="none")
    is_csv = path.suffix == ".csv"
    writer = (
        pyarrow.csv.CSVWriter(path, schema, write_options=plain)
        if is_csv
        else pq.ParquetWriter(path, schema)
    )
    with writer:
        for start in range(0, records, 1 << 20):
            writer.write_table(clicks(min(records - start, 1 << 20), start))
    return path


def dataset(path: Path) -> boxps.BoxPSDataset:
    pa.set_cpu_count(THREADS)
    warnings.simplefilter("error")
    data = boxps.BoxPSDataset(boxps.BoxWrapper(0, threads=THREADS))
    data.update_settings(filelist=[path], bucketed=INTEGERS)
    return data


def pyarrow_seconds(path: Path) -> float:
    strings = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(CATEGORIES, pa.string()))
    start = perf_counter()
    if path.suffix == ".csv":
        pyarrow.csv.read_csv(path, convert_options=strings)
    else:
        pq.read_table(path)
    return perf_counter() - start


def speed(path: Path, rounds: int) -> None:
    data = dataset(path)
    ratios = defaultdict(list)
    # The first round only warms the memory of both sides.
    for _ in range(1 + rounds):
        theirs = pyarrow_seconds(path)
        streamed = [data.load_report for _ in data.passes(PASS_ROWS)]
        data.load_into_memory()
        for title, reports in {"in passes": streamed, "as one pass": [data.load_report]}.items():
            parse = sum(report.parse_seconds for report in reports)
            feed = sum(report.feed_seconds for report in reports)
            ratios[f"{title}, read and hashed"].append(theirs / parse)
            ratios[f"{title}, and fed too"].append(theirs / (parse + feed))
        data.release_memory()
    print(f"{path.suffix}: pyarrow reads {reports[0].records / theirs / 1e6:.2f} M records/s")
    for title, (_, *values) in ratios.items():
        spread = f"{min(values):.2f} to {max(values):.2f}"
        print(f"  {title}: {statistics.median(values):.2f}x ({spread})")


def stream(path: Path) -> tuple[float, int]:
    """The seconds of a sweep, and the process's peak in bytes. A first pass warms it up."""
    data = dataset(path)
    next(passes := data.passes(PASS_ROWS))
    passes.close()
    start = perf_counter()
    for _ in data.passes(PASS_ROWS):
        pass
    seconds = perf_counter() - start
    status = Path("/proc/self/status").read_text()
    return seconds, int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) << 10


def scaling(small: Path, large: Path, rounds: int) -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        runs = [[pool.apply(stream, [path]) for path in (small, large)] for _ in range(rounds)]
    times = statistics.median(ten[0] / one[0] for one, ten in runs)
    one, ten = (statistics.median(run[size][1] for run in runs) / 1e6 for size in (0, 1))
    print(
        f"  ten times the records ({large.stat().st_size / 1e6:,.0f} MB): {times:.1f}x the time, "
        f"and a peak of {ten:.0f} MB against {one:.0f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1 << 20)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", help="where the files go; about 3 GB at a time")
    options = parser.parse_args()
    for extension in (".parquet", ".csv"):
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            small = write(Path(folder, f"small{extension}"), options.records)
            speed(small, options.rounds)
            large = write(Path(folder, f"large{extension}"), 10 * options.records)
            scaling(small, large, min(options.rounds, 3))


if __name__ == "__main__":
    main()
