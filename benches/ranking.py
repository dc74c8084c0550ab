"""Measures the scoring of 200 candidates with 39 slots, by `boxps serve` on loopback.

- peer: DeepFM over HTTP, against FastAPI with Redis and the same ONNX model.
- latency: one connection's, as a multiple of ONNX Runtime's alone.
- fm: `Client.predict` with an `fm`, against the release in --release.
- swaps: failures, mixed versions and memory, while new versions arrive under load.
"""

import argparse
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import redis
from numpy.typing import NDArray
from ranking_load import (
    MODEL,
    PREDICT,
    SLOTS,
    Load,
    ask,
    body_of,
    candidates,
    loading,
    open_session,
    records,
)

import boxps
from boxps._saving import open_commit
from boxps.trainer import Job, Trainer, run_job
from serving import running

HERE = Path(__file__).parent
BOXPS = (sys.executable, "-m", "boxps")
CORES = len(os.sched_getaffinity(0))
FORMS = {"all 39 fields in each instance": False, "13 of them in context": True}
REQUESTS = 64
TOLERANCE = 1e-5
# For the swaps: so few ids that the table soon stops growing, and any growth in memory is a leak.
SWAP_IDS = 1000
SWAP_PASS_ROWS = 2000
SWAP_DAYS = 10


class Bench:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options = options
        self.folder = folder
        self.requests = [candidates(seed, options.ids) for seed in range(REQUESTS)]

    @cached_property
    def training_file(self) -> Path:
        path = self.folder / "train.parquet"
        pyarrow.parquet.write_table(records(0, self.options.records, self.options.ids), path)
        return path

    @cached_property
    def deepfm(self) -> Trainer:
        """It leaves the folder `deepfm`, and the file `deepfm.onnx`."""
        out = self.folder / "deepfm"
        trainer = run_job(Job([self.training_file], model="deepfm", out=out)).trainer
        output(*BOXPS, "export", out, "--output", self.folder / "deepfm.onnx")
        print(f"DeepFM with {len(trainer.box.table):,} keys, on {CORES} cores")
        return trainer

    def bodies(self, has_context: bool) -> list[bytes]:
        return [body_of(request, has_context) for request in self.requests]

    def check(self, url: str) -> None:
        """Every request, in both forms, must get the trainer's predictions."""
        expected = [self.deepfm.predict(pa.Table.from_pylist(one)) for one in self.requests]
        for has_context in FORMS.values():
            found = [ask(url + PREDICT, body)["predictions"] for body in self.bodies(has_context)]
            np.testing.assert_allclose(found, expected, 0, TOLERANCE)

    def measure(self, url: str, has_context: bool, connections: int) -> Load:
        with loading(url, self.bodies(has_context), connections) as load:
            time.sleep(self.options.seconds)
        assert load.requests, f"{url} answered nothing"
        assert not load.failed, f"{load.failed} requests to {url} failed"
        return load


def output(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 120
    while True:
        try:
            if condition():
                return
        except (OSError, redis.ConnectionError):
            pass
        assert time.monotonic() < deadline, "a server did not get ready"
        time.sleep(0.01)


def spread(values: Any, unit: str = "") -> str:
    return f"{statistics.median(values):,.2f}{unit} ({min(values):,.2f} to {max(values):,.2f})"


@contextmanager
def serving_http(folder: Path, *more: object) -> Iterator[tuple[str, int]]:
    """The URL, and the process's id."""
    with running(*BOXPS, "serve", folder, "--http", 0, *more) as server:
        server.stdout.readline()
        yield server.stdout.readline().strip(), server.pid


@contextmanager
def serving_peer(bench: Bench) -> Iterator[str]:
    table = bench.deepfm.box.table
    keys = table.to_arrow()["key"].to_numpy()
    port = free_port()
    no_files = ("--save", "", "--dir", bench.folder)
    with running("redis-server", "--bind", "127.0.0.1", "--port", port, *no_files):
        wait_for((store := redis.Redis("127.0.0.1", port)).ping)
        for part in np.array_split(keys, len(keys) // 10_000 + 1):
            # xxhash's digests are big-endian.
            names = part.astype(">u8").view("V8").tolist()
            store.mset(dict(zip(names, map(bytes, table.pull(part)[:, 2:].copy()), strict=True)))
        http_port = free_port()
        arguments = (http_port, port, bench.folder / "deepfm.onnx")
        with ExitStack() as stack:
            for _ in range(CORES):
                worker = running(sys.executable, HERE / "ranking_peer.py", *arguments)
                assert stack.enter_context(worker).stdout.readline(), "the peer did not start"
            yield f"http://127.0.0.1:{http_port}"


def against_peer(bench: Bench) -> None:
    connections = bench.options.connections
    with serving_peer(bench) as peer, serving_http(bench.folder / "deepfm") as (own, _):
        sides = {"boxps": own, "FastAPI and Redis": peer}
        for url in sides.values():
            bench.check(url)
            bench.measure(url, False, connections)
        for form, has_context in FORMS.items():
            loads = {name: [] for name in sides}
            for _ in range(bench.options.rounds):
                for name, url in sides.items():
                    loads[name].append(bench.measure(url, has_context, connections))
            print(f"{connections} connections, {form}:")
            for name, rounds in loads.items():
                speeds, p50, p99 = np.array([(it.per_second, it.p50, it.p99) for it in rounds]).T
                print(f"  {name}: {spread(speeds, ' requests/s')}")
                print(f"    p50 {spread(p50, ' ms')}, p99 {spread(p99, ' ms')}")
            pairs = zip(*loads.values(), strict=True)
            print(f"  ratio: {spread([a.per_second / b.per_second for a, b in pairs], 'x')}")


def pooled_rows(trainer: Trainer, request: list[dict[str, str]]) -> NDArray[np.float32]:
    keys = [boxps.hash_keys(slot, [one[slot] for one in request]) for slot in SLOTS]
    return np.stack([trainer.box.table.pull(column)[:, 2:] for column in keys], 1)


def against_runtime(bench: Bench) -> None:
    inputs = [pooled_rows(bench.deepfm, request) for request in bench.requests]
    session = open_session(bench.folder / "deepfm.onnx")
    (name,) = (one.name for one in session.get_inputs())

    def runtime_milliseconds() -> float:
        times = []
        end = time.perf_counter() + bench.options.seconds
        while (start := time.perf_counter()) < end:
            session.run(None, {name: inputs[len(times) % REQUESTS]})
            times.append(time.perf_counter() - start)
        return 1000 * statistics.median(times)

    with serving_http(bench.folder / "deepfm") as (url, _):
        bench.check(url)
        served = ask(url + PREDICT, bench.bodies(False)[0])["predictions"]
        (direct,) = session.run(None, {name: inputs[0]})
        np.testing.assert_allclose(direct.ravel(), served, 0, TOLERANCE)
        alone = []
        loads = {form: [] for form in FORMS}
        for _ in range(bench.options.rounds):
            alone.append(runtime_milliseconds())
            for form, has_context in FORMS.items():
                loads[form].append(bench.measure(url, has_context, 1))
    print(f"ONNX Runtime alone, on one thread: p50 {spread(alone, ' ms')}")
    for form, rounds in loads.items():
        p50, p99 = np.array([(load.p50, load.p99) for load in rounds]).T
        print(f"  one connection, {form}: {spread(p50 / alone, 'x')}")
        print(f"    p50 {spread(p50, ' ms')}, p99 {spread(p99, ' ms')}")


def against_release(bench: Bench) -> None:
    options = bench.options
    if options.release is None:
        print("fm: skipped, since no --release is given")
        return
    sides = {"boxps": (), "the release": ("env", f"PYTHONPATH={options.release.resolve()}")}
    model, request = bench.folder / "fm", bench.folder / "request.parquet"
    pyarrow.parquet.write_table(pa.Table.from_pylist(bench.requests[0]), request)
    # Both can open what the release has saved.
    training = ("train", bench.training_file, "--model", "fm", "--out", model)
    output(*sides["the release"], *BOXPS, *training)
    with ExitStack() as stack:
        clients = {}
        for name, prefix in sides.items():
            server = stack.enter_context(running(*prefix, *BOXPS, "serve", model, "--port", 0))
            arguments = (server.stdout.readline().strip(), request, options.seconds)
            clients[name] = (*prefix, sys.executable, HERE / "ranking_client.py", *arguments)
        rounds = [
            [json.loads(output(*client)) for client in clients.values()]
            for _ in range(options.rounds)
        ]
    np.testing.assert_allclose(*(side["predictions"] for side in rounds[0]), 0, TOLERANCE)
    for form in rounds[0][0]["milliseconds"]:
        own, old = np.array([[side["milliseconds"][form] for side in one] for one in rounds]).T
        print(f"Client.predict with an fm, of {form}: {spread(own / old)} of the release's time")
        print(f"  p50: boxps {spread(own, ' ms')}, the release {spread(old, ' ms')}")


def version_of(export: Path) -> str:
    return open_commit(export).manifest["id"]


def train_versions(
    folder: Path, passes: int, request: list[dict[str, str]]
) -> dict[Path, NDArray[np.float32]]:
    """A daily job's exports in order, each with the trainer's predictions as of that export."""
    days = min(SWAP_DAYS, passes)
    for day in range(1, days + 1):
        table = records(day, -(-passes // days) * SWAP_PASS_ROWS, SWAP_IDS)
        pyarrow.parquet.write_table(table, folder / f"202601{day:02}.parquet")
    out = folder / "daily"
    after_pass = []

    def predict(_: object) -> None:
        after_pass.append(Trainer.load(out).predict(pa.Table.from_pylist(request)))

    job = Job(
        [folder / "{date}.parquet"],
        days=f"20260101..202601{days:02}",
        model="deepfm",
        pass_rows=SWAP_PASS_ROWS,
        out=out,
    )
    run_job(job, on_pass=predict)
    assert all(np.abs(a - b).max() > 100 * TOLERANCE for a, b in pairwise(after_pass))
    expected = {}
    for day in sorted(out.glob("serving/2026*")):
        deltas = sorted(day.glob("delta-*"))
        expected |= {delta: after_pass.pop(0) for delta in deltas}
        expected[day / "base"] = expected[deltas[-1]]
    assert not after_pass
    return expected


def resident_megabytes(process: int) -> float:
    pages = int(Path(f"/proc/{process}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6


def under_swaps(bench: Bench) -> None:
    options = bench.options
    request = candidates(0, SWAP_IDS)
    exports = train_versions(bench.folder, options.swaps + 1, request)
    expected = {version_of(export): scores for export, scores in exports.items()}
    watched = bench.folder / "watched"

    def publish(export: Path) -> None:
        (day := watched / export.parent.name).mkdir(parents=True, exist_ok=True)
        export.rename(day / export.name)

    def served_version() -> str:
        return ask(url + MODEL)["model_version_status"][0]["version"]

    first, *later = exports
    publish(first)
    memory = []
    with (
        serving_http(watched, "--poll", 0.02) as (url, process),
        loading(url, [body_of(request, True)], options.connections, keeps_replies=True) as load,
    ):
        for export in later:
            version = version_of(export)
            publish(export)
            wait_for(lambda version=version: served_version() == version)
            time.sleep(options.seconds / 20)
            memory.append(resident_megabytes(process))
    scored = [reply for reply in load.replies if "predictions" in reply]
    errors = [np.abs(reply["predictions"] - expected[reply["version"]]).max() for reply in scored]
    mixed = sum(not error <= TOLERANCE for error in errors)
    bases = sum(export.name == "base" for export in later)
    print(
        f"{len(later)} swaps, {bases} of them to a base, under {options.connections} connections:"
    )
    print(f"  {load.requests:,} requests, {load.failed} failed, p99 {load.p99:.2f} ms")
    print(f"  {len({reply['version'] for reply in scored})} versions answered, {mixed} mixed")
    print(f"  the greatest difference from the trainer's predictions: {max(errors):.1e}")
    fifths = [f"{np.median(part):.0f}" for part in np.array_split(memory, min(5, len(memory)))]
    print(f"  RSS in each fifth of the swaps: {', '.join(fifths)} MB; at most {max(memory):.0f} MB")
    assert (load.failed, mixed) == (0, 0)


PARTS = {
    "peer": against_peer,
    "latency": against_runtime,
    "fm": against_release,
    "swaps": under_swaps,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="those to run (default: all)")
    add("--release", type=Path, help="a folder that has an earlier release's package boxps")
    add("--rounds", type=int, default=5)
    add("--seconds", type=float, default=4, help="of each side in each round")
    add("--connections", type=int, default=8 * CORES)
    add("--records", type=int, default=200_000, help="to train on")
    add("--ids", type=int, default=1_000_000, help="in the largest slot")
    add("--swaps", type=int, default=100, help="the least number of new versions")
    options = parser.parse_args()
    parts = options.parts or list(PARTS)
    if unknown := set(parts) - PARTS.keys():
        parser.error(f"the parts are {', '.join(PARTS)}, not {', '.join(unknown)}")
    if options.release and not (options.release / "boxps").is_dir():
        parser.error(f"{options.release} has no package boxps")
    programs = ["wrk"] * (parts != ["fm"]) + ["redis-server"] * ("peer" in parts)
    if missing := [program for program in programs if not shutil.which(program)]:
        parser.error(f"it needs {' and '.join(missing)} on the PATH")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(options, Path(folder))
        for part in parts:
            PARTS[part](bench)


if __name__ == "__main__":
    main()
