"""Runs boxps and its peers in alternation, and prints the ratios. `make bench-peers` calls this.

Each peer gets an environment of its own, and the workloads are generated once; together they take
about 12 GB under the cache folder. Linux only.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from worker import Figures
from workload import Workload

HERE = Path(__file__).parent
REQUIREMENTS = {
    "fbgemm": ["torch==2.13.0", "fbgemm-gpu-cpu==1.8.0", "numpy"],
    "paddle": ["paddlepaddle==3.3.1", "setuptools"],
    "vw": ["vowpalwabbit==9.11.9", "numpy"],
}


@dataclass(frozen=True)
class Row:
    """One line of the report: a figure of ours, and the peer's figure to set it against."""

    title: str
    ours: str
    theirs: str | None = None


@dataclass(frozen=True)
class Contest:
    job: str
    workload: str
    peer: str | None
    rows: list[Row]
    # A warm job keeps its process between runs, and its first run is not counted.
    is_warm: bool = False


def step_contest(workload: str) -> Contest:
    rows = [
        Row(f"Step, {workload} (M keys/s)", "step", "step"),
        Row(f"Warm pass from raw keys, {workload} (M keys/s)", "pass", "step"),
    ]
    return Contest("step", workload, "fbgemm", rows, is_warm=True)


CONTESTS = {
    "step": step_contest("zipf"),
    "uniform": step_contest("uniform"),
    "bags": step_contest("bags"),
    "load": Contest(
        "load",
        "zipf",
        "paddle",
        [
            Row("MultiSlot load (MB/s)", "speed", "speed"),
            Row("Memory after the load (bytes/record)", "bytes", "bytes"),
            Row("Memory after begin_pass, new rows included (bytes/record)", "bytes with rows"),
        ],
    ),
    "lr": Contest(
        "logistic_regression",
        "zipf",
        "vw",
        [
            Row("Logistic regression from text (k records/s)", "speed", "speed"),
            Row("Its progressive log loss", "log_loss", "log_loss"),
        ],
    ),
    "dnn": Contest(
        "dnn",
        "zipf",
        "dense_part",
        [
            Row("DNN from raw keys (k records/s)", "speed", "speed"),
            Row("Its time outside torch (%)", "sparse"),
        ],
        is_warm=True,
    ),
    "memory": Contest(
        "table_memory",
        "zipf",
        None,
        [Row(f"Table of {n} million keys (bytes/key)", f"{n} million") for n in (7, 10, 13)],
    ),
}


def python_of(contestant: str, cache: Path) -> Path:
    if contestant not in REQUIREMENTS:
        return Path(sys.executable)
    folder, wanted = cache / contestant, REQUIREMENTS[contestant]
    python, stamp = folder / "bin" / "python", folder / "installed.txt"
    if not stamp.exists() or stamp.read_text().split() != wanted:
        print(f"installing {' '.join(wanted)}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *wanted], check=True)
        stamp.write_text(" ".join(wanted))
    return python


@contextmanager
def started(contestant: str, contest: Contest, cache: Path) -> Iterator[Iterator[Figures]]:
    """A process that makes one run each time the iterator is advanced."""
    script, log = HERE / f"with_{contestant}.py", cache / f"{contestant}.log"
    command = [python_of(contestant, cache), script, contest.job, cache / "data" / contest.workload]
    environment = os.environ | {"FLAGS_enable_pir_api": "0"}
    pipe = subprocess.PIPE
    with (
        log.open("w") as errors,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, env=environment) as child,
    ):

        def run_once() -> Figures:
            assert child.stdin is not None
            assert child.stdout is not None
            child.stdin.write(b"\n")
            child.stdin.flush()
            if not (answer := child.stdout.readline()):
                raise SystemExit(f"{contestant} failed; see {log}")
            return json.loads(answer)

        yield iter(run_once, None)


def measure(contest: Contest, rounds: int, cache: Path) -> dict[str, list[Figures]]:
    figures: dict[str, list[Figures]] = {name: [] for name in ("boxps", contest.peer) if name}
    with ExitStack() as stack:
        warm = {}
        for name in figures if contest.is_warm else ():
            warm[name] = stack.enter_context(started(name, contest, cache))
            next(warm[name])
        for number in range(rounds if contest.peer else 1):
            for name in reversed(figures) if number % 2 else figures:
                if contest.is_warm:
                    figures[name].append(next(warm[name]))
                else:
                    with started(name, contest, cache) as runs:
                        figures[name].append(next(runs))
    return figures


def report(contest: Contest, figures: dict[str, list[Figures]]) -> None:
    for row in contest.rows:
        ours = [run[row.ours] for run in figures["boxps"]]
        cells = [row.title, f"{median(ours):.4g}", "", ""]
        if row.theirs and contest.peer:
            theirs = [run[row.theirs] for run in figures[contest.peer]]
            ratios = [mine / other for mine, other in zip(ours, theirs, strict=True)]
            cells[2] = f"{median(theirs):.4g} ({contest.peer})"
            cells[3] = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contests", nargs="*", help=f"some of: {', '.join(CONTESTS)}; default all")
    parser.add_argument("--rounds", type=int, default=5, help="runs of each side (default: 5)")
    parser.add_argument("--cache", type=Path, default=Path(".peers"), help="default: .peers")
    options = parser.parse_args()
    if unknown := set(options.contests) - set(CONTESTS):
        parser.error(f"unknown contest: {', '.join(unknown)}")
    contests = [CONTESTS[name] for name in options.contests or CONTESTS]
    cache = options.cache.absolute()
    for contest in contests:
        Workload(cache / "data" / contest.workload).generate()
        python_of(contest.peer or "boxps", cache)
    print("| Figure (median) | boxps | Peer | Ratio: median (range) |\n|---|---|---|---|")
    for contest in contests:
        report(contest, measure(contest, options.rounds, cache))


if __name__ == "__main__":
    main()
