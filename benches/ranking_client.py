"""Times `Client.predict` with whichever boxps is on the path. `ranking.py` runs it."""

import json
import statistics
import sys
import time

import pyarrow.parquet

import boxps


def main(target: str, records_file: str, seconds: str) -> None:
    table = pyarrow.parquet.read_table(records_file)
    milliseconds = {}
    with boxps.Client(target) as client:
        for form, records in {"an Arrow table": table, "dicts": table.to_pylist()}.items():
            predictions = client.predict(records).tolist()
            times = []
            end = time.perf_counter() + float(seconds) / 2
            while (start := time.perf_counter()) < end:
                client.predict(records)
                times.append(time.perf_counter() - start)
            milliseconds[form] = 1000 * statistics.median(times)
    print(json.dumps({"predictions": predictions, "milliseconds": milliseconds}))


if __name__ == "__main__":
    main(*sys.argv[1:])
