"""Runs boxps and its peers in alternation, and prints the ratios. `make bench-peers` calls this.

The peers get environments of their own, and the workloads are generated once; together they take
about 16 GB under the cache folder. Linux only.
"""

import argparse
import compileall
import functools
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from statistics import median

from contests import CONTESTS, Contest, Side
from worker import Figures
from workload import Workload

HERE = Path(__file__).parent
FIRST_RELEASE = "f3e52c6a0b8b625e0ea1cb4e9564b8833815a7d0"
# The arguments of each call of pip.
REQUIREMENTS = {
    "fbgemm": [
        "torch==2.13.0 fbgemm-gpu-cpu==1.8.0 numpy pyarrow scikit-learn",
        # TorchRec itself would ask for FBGEMM's build for CUDA.
        "iopath pyre-extensions tensordict torchmetrics tqdm",
        "--no-deps torchrec==1.8.0",
    ],
    "paddle": ["paddlepaddle==3.3.1 setuptools"],
    "release": [f"git+{HERE.parents[1].absolute().as_uri()}@{FIRST_RELEASE}"],
    "tfra": ["tensorflow-recommenders-addons==0.8.1", "--no-deps tf-keras==2.16.0"],
    "vw": ["vowpalwabbit==9.11.9 numpy"],
}
# Those that use the environment of another.
HOSTS = {"torchrec": "fbgemm"}
# And those that use the script of another.
SCRIPTS = {"release": "boxps"}
ENVIRONMENT = {"FLAGS_enable_pir_api": "0", "TF_USE_LEGACY_KERAS": "1"}


def python_of(contestant: str, cache: Path) -> Path:
    contestant = HOSTS.get(contestant, contestant)
    if contestant not in REQUIREMENTS:
        return Path(sys.executable)
    folder = cache / contestant
    wanted = REQUIREMENTS[contestant]
    python = folder / "bin" / "python"
    stamp = folder / "installed.txt"
    if not stamp.exists() or stamp.read_text().splitlines() != wanted:
        print(f"installing {contestant}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for line in wanted:
            subprocess.run([python, "-m", "pip", "install", "--quiet", *line.split()], check=True)
        stamp.write_text("\n".join(wanted))
    return python


@functools.cache
def program(contestant: str, cache: Path) -> list[Path]:
    """Installs or builds it first."""
    if contestant != "limit":
        script = HERE / f"with_{SCRIPTS.get(contestant, contestant)}.py"
        return [python_of(contestant, cache), script]
    build = ["cargo", "build", "--release", "--locked", "--bench=limit", "--message-format=json"]
    lines = subprocess.check_output(build, cwd=HERE).splitlines()
    return [Path(path) for line in lines if (path := json.loads(line).get("executable"))]


@contextmanager
def started(side: Side, workload: str, cache: Path) -> Iterator[Iterator[Figures]]:
    """A process that makes one run each time the iterator is advanced."""
    contestant = side.contestant
    log = cache / f"{side.contestant}.log"
    arguments = [side.job, cache / "data" / workload, json.dumps(asdict(side.settings))]
    command = [*program(contestant, cache), *arguments]
    environment = os.environ | ENVIRONMENT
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
    sides = contest.sides
    figures: dict[str, list[Figures]] = {role: [] for role in sides}
    with ExitStack() as stack:
        warm = {}
        for role in sides if contest.is_warm else ():
            warm[role] = stack.enter_context(started(sides[role], contest.workload, cache))
            next(warm[role])
        for number in range(rounds if contest.theirs else 1):
            for role in reversed(sides) if number % 2 else sides:
                if contest.is_warm:
                    figures[role].append(next(warm[role]))
                else:
                    with started(sides[role], contest.workload, cache) as runs:
                        figures[role].append(next(runs))
    return figures


def report(contest: Contest, figures: dict[str, list[Figures]]) -> None:
    for row in contest.rows:
        ours = [run[row.ours] for run in figures["ours"]]
        cells = [row.title, f"{median(ours):.4g}", "", "", ""]
        if row.theirs and contest.theirs:
            theirs = [run[row.theirs] for run in figures["theirs"]]
            ratios = [mine / other for mine, other in zip(ours, theirs, strict=True)]
            cells[2] = f"{median(theirs):.4g} ({contest.theirs.contestant})"
            cells[3] = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        if limits := [run[row.ours] for run in figures.get("limit", []) if row.ours in run]:
            shares = [mine / limit for mine, limit in zip(ours, limits, strict=True)]
            cells[4] = f"{median(shares):.0%} of {median(limits):.4g}"
        print("|", " | ".join(cells), "|", flush=True)


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    facts = {name.strip(): value.strip() for name, _, value in (it.partition(":") for it in lines)}
    names = [f"{it}: {facts[it]}" for it in ("model name", "cpu family", "model") if it in facts]
    wanted = {"avx2", "avx512f", "avx512_bf16", "amx_bf16"}
    return ", ".join(names + sorted(wanted & set(facts.get("flags", "").split())))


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
    # As pip does for the peers.
    compileall.compile_dir(HERE.parents[1] / "python", quiet=1)
    for contest in contests:
        Workload(cache / "data" / contest.workload).generate()
        for side in contest.sides.values():
            program(side.contestant, cache)
    print(f"On {processor()}\n")
    print("| Figure (median) | boxps | Peer | Ratio: median (range) | Share of the limit |")
    print("|---|---|---|---|---|")
    for contest in contests:
        report(contest, measure(contest, options.rounds, cache))


if __name__ == "__main__":
    main()
