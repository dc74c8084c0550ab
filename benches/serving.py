"""Measures pulls from a server on loopback, beside Redis's MGET of the same rows."""

import argparse
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import redis
from numpy.typing import NDArray

import boxps

DIM = 16
Keys = NDArray[np.uint64]
Pull = Callable[[Keys], NDArray[np.float32]]


@contextmanager
def running(*command: object) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def redis_pull(port: int, keys: Keys, rows: NDArray[np.float32]) -> Pull:
    """Fills it, with each key and each row as their raw bytes."""
    assert redis.utils.HIREDIS_AVAILABLE
    client = redis.Redis("127.0.0.1", port)
    for start in range(0, len(keys), 10_000):
        part = slice(start, start + 10_000)
        client.mset(dict(zip(keys[part].view("V8").tolist(), map(bytes, rows[part]), strict=True)))

    def pull(wanted: Keys) -> NDArray[np.float32]:
        values = b"".join(client.mget(wanted.view("V8").tolist()))
        return np.frombuffer(values, np.float32).reshape(len(wanted), -1)

    return pull


def compare(sides: dict[str, Pull], keys: Keys, size: int, calls: int, rounds: int) -> None:
    random = np.random.default_rng(size)
    seconds = {name: [] for name in sides}
    for _ in range(rounds):
        batches = random.choice(keys, (calls, size))
        assert len({pull(batches[0]).tobytes() for pull in sides.values()}) == 1
        for name, pull in sides.items():
            stamps = [time.perf_counter()]
            for batch in batches:
                pull(batch)
                stamps.append(time.perf_counter())
            seconds[name].append(np.diff(stamps))
    print(f"{size:,} keys a call:")
    for name, times in seconds.items():
        p50, p99 = np.percentile(times, [50, 99]) * 1000
        speed = size / np.mean(times) / 1e6
        print(f"  {name}: {speed:.2f} M keys/s, p50 {p50:.2f} ms, p99 {p99:.2f} ms")
    ratios = np.sum(seconds["Redis"], 1) / np.sum(seconds["boxps"], 1)
    print(f"  ratio: {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    random = np.random.default_rng(0)
    box = boxps.BoxWrapper(DIM)
    keys = random.integers(0, 2**64, options.keys, np.uint64)
    box.table.push(keys, random.standard_normal((len(keys), 1 + DIM), np.float32))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        box.save_base(Path(folder, "model"), base := Path(folder, "base"))
        with (
            running(
                "redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", folder
            ),
            running(sys.executable, "-m", "boxps", "serve", base, "--port", 0) as server,
            boxps.Client(server.stdout.readline().strip()) as client,
        ):
            sides = {"boxps": client.pull, "Redis": redis_pull(port, keys, box.table.pull(keys))}
            compare(sides, keys, 10_000, 50, options.rounds)
            compare(sides, keys, 100, 1000, options.rounds)


if __name__ == "__main__":
    main()
