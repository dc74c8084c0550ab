"""Runs a smoke test, the benchmark and then all tests on a GPU, from the wheels of `make dist`.

It needs neither Rust nor a network. This Python must have pip, torch for CUDA, NumPy, pyarrow,
pandas, scikit-learn and matplotlib. The report is rewritten with each result, so the run may be
killed at any time. The first two parts end within 5 minutes. Other arguments go to pytest.
`--only sanitizer` runs the smoke test under compute-sanitizer, which must be on the PATH.
"""

import argparse
import json
import os
import re
import shutil
import signal
import site
import subprocess
import sys
import threading
import time
import tomllib
import venv
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

ROOT = Path(__file__).parent.parent
USUAL_PARTS = ("smoke", "benchmark", "tests")
PARTS = (*USUAL_PARTS, "sanitizer")
SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck")
# By when these parts must have ended, counted from the start.
SMOKE_SECONDS = 120
BENCHMARK_SECONDS = 290
# A test file that takes longer has hung.
FILE_SECONDS = 600
PYTEST = (
    *("-m", "pytest", "-q", "--tb=short"),
    *("-p", "_hypothesis_pytestplugin", "-p", "no:cacheprovider"),
    # The machine's libraries are not pinned, and what they deprecate says nothing of its GPU.
    *("-W", "default::FutureWarning", "-W", "default::DeprecationWarning"),
)
SMOKE = ("tests/gpu/test_cuda.py", "-m", "not heavy")
# What only a GPU can tell: the kernels, torch on CUDA, and NCCL. The other files follow.
TELLING = ("cuda", "pull_push", "loop", "ranks", "trainer", "embedding", "passes", "cli")
SMALL_BENCHMARK = ("--records", "512", "--batch-sizes", "64", "256", "--vocabulary", "9999")

Result = dict[str, Any]


class Report:
    """The file holds whole JSON at every moment."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._fields: Result = {}
        path.parent.mkdir(parents=True, exist_ok=True)

    @contextmanager
    def changing(self) -> Iterator[Result]:
        with self._lock:
            yield self._fields
            draft = self._path.with_name(f"{self._path.name}.new")
            draft.write_text(json.dumps(self._fields, indent=2) + "\n")
            draft.replace(self._path)

    def set(self, **fields: Any) -> None:
        with self.changing() as report:
            report.update(fields)


class Session:
    """An environment that has the wheels on top of this Python's packages, which stay untouched."""

    def __init__(self, folder: Path, report: Report) -> None:
        self.report = report
        self.started = time.monotonic()
        venv.create(folder, symlinks=True)
        (packages,) = folder.glob("lib/python*/site-packages")
        own = [*site.getsitepackages(), site.getusersitepackages()]
        lines = (f"import site; site.addsitedir({path!r})\n" for path in own)
        (packages / "outer.pth").write_text("".join(lines))
        self._python = folder / "bin" / "python"
        self._environment = os.environ | {"BOXPS_TEST_DEVICE": "cuda", "PYTHONUNBUFFERED": "1"}
        # A toolkit's stub would hide the driver.
        libraries = os.environ.get("LD_LIBRARY_PATH", "").split(":")
        kept = (path for path in libraries if Path(path).name != "stubs")
        self._environment["LD_LIBRARY_PATH"] = ":".join(kept)
        # Other plugins that the machine has could add warnings, which are errors here.
        self._environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"

    def ask(self, *arguments: str | Path, may_fail: bool = False) -> str:
        command = [self._python, *arguments]
        done = subprocess.run(
            command, cwd=ROOT, env=self._environment, capture_output=True, text=True, timeout=100
        )
        if done.returncode and not may_fail:
            raise SystemExit(
                f"{' '.join(map(str, arguments))} failed: {(done.stdout + done.stderr)[-4000:]}"
            )
        return done.stdout

    def follow(self, arguments: list[str], seconds: float, take: Callable[[Result], None]) -> str:
        """Passes on each result as the program gives it. Says what went wrong, if anything."""
        reader, writer = os.pipe()
        command = [str(self._python), *arguments, f"--results-fd={writer}"]
        with TemporaryFile() as log, os.fdopen(reader) as results:
            process = subprocess.Popen(
                command, cwd=ROOT, env=self._environment, pass_fds=[writer], stdout=log, stderr=log
            )
            os.close(writer)
            limit = threading.Timer(seconds, process.kill)
            start = time.monotonic()
            limit.start()
            try:
                for line in results:
                    if line.endswith("\n"):
                        take(json.loads(line))
                process.wait()
            finally:
                limit.cancel()
                process.kill()
            log.seek(0)
            output = log.read().decode(errors="replace")
        print(output, flush=True)
        if process.returncode == 0:
            return ""
        is_late = time.monotonic() - start >= seconds
        cause = f"stopped after {seconds:.0f} s" if is_late else f"status {process.returncode}"
        return f"{cause}: {output[-2000:]}"

    def run_under(self, launcher: list[str], arguments: list[str], seconds: float) -> str:
        """Says what went wrong, if anything. At the limit, the launcher's children end too."""
        command = [*launcher, str(self._python), *arguments]
        with TemporaryFile() as log:
            process = subprocess.Popen(
                command, cwd=ROOT, env=self._environment, stdout=log, stderr=log, process_group=0
            )
            try:
                cause = f"status {status}" if (status := process.wait(seconds)) else ""
            except subprocess.TimeoutExpired:
                cause = f"stopped after {seconds:.0f} s"
            finally:
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
            log.seek(0)
            print(output := log.read().decode(errors="replace"), flush=True)
        return cause and f"{cause}: {output[-2000:]}"

    def left_of(self, seconds: float) -> float:
        return seconds - (time.monotonic() - self.started)


def needed_packages() -> list[str]:
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]
    return [*groups["gpu-machine"], *groups["gpu-carried"]]


def install(session: Session, wheels: Path) -> None:
    if len(found := list(wheels.glob("boxps-*.whl"))) != 1:
        raise SystemExit(f"{wheels} must have one wheel of boxps; run `make dist` first")
    pip = ("-m", "pip", "install", "--quiet", "--no-index", "--no-compile", "--find-links")
    session.ask(*pip, wheels.resolve(), "--ignore-installed", "--no-deps", found[0].resolve())
    # This takes from the folder only what the machine lacks, and names what neither has.
    session.ask(*pip, wheels.resolve(), "boxps[torch]", *needed_packages())


def check_gpu(session: Session, is_rehearsal: bool) -> None:
    facts = json.loads(session.ask("-m", "boxps", "doctor", "--json"))
    session.report.set(**facts)
    gpu = next(iter(facts["devices"]), {"name": "", "problem": "the driver sees no GPU"})
    problem = facts["cuda_problem"] or gpu["problem"]
    if gpu["name"] == "stand-in" and not is_rehearsal:
        problem = "it is the stand-in, which needs --rehearse"
    if problem:
        raise SystemExit(f"there is no real GPU to test: {problem}")
    if not is_rehearsal:
        session.ask("-c", "import torch; torch.ones(1, device='cuda').item()")


def run_benchmark(session: Session, is_rehearsal: bool) -> bool:
    def take(result: Result) -> None:
        with session.report.changing() as report:
            for case, figures in result.items():
                report["benchmark"].setdefault(case, {}).update(figures)

    session.report.set(benchmark={})
    arguments = ["benches/gpu.py", *(SMALL_BENCHMARK if is_rehearsal else ())]
    if problem := session.follow(arguments, session.left_of(BENCHMARK_SECONDS), take):
        session.report.set(benchmark_problem=problem)
    return not problem


def run_tests(session: Session, part: str, runs: list[list[str]], seconds: float) -> bool:
    """Each run has a process of its own, since a fault on a GPU fails all that follows in one."""
    counts: Counter[str] = Counter()
    found: Result = {"counts": counts, "failures": {}, "running": [], "results": {}}
    session.report.set(**{part: found})

    def take(result: Result) -> None:
        test = result["test"]
        outcome = result["outcome"]
        with session.report.changing():
            if outcome == "running":
                found["running"].append(test)
                return
            found["running"] = [other for other in found["running"] if other != test]
            found["results"][test] = outcome
            counts[outcome] += 1
            if outcome == "failed":
                found["failures"][test] = result["message"]

    def run(arguments: list[str]) -> bool:
        problem = session.follow([*PYTEST, *arguments], seconds, take)
        if problem:
            with session.report.changing():
                found["failures"][" ".join(arguments)] = problem
        return not problem

    with ThreadPoolExecutor(max((os.cpu_count() or 1) // 4, 1)) as pool:
        return all(list(pool.map(run, runs)))


def run_sanitizer(session: Session, tests: list[str]) -> bool:
    if not (program := shutil.which("compute-sanitizer")):
        session.report.set(sanitizer_problem="compute-sanitizer is not on the PATH")
        return False
    found = dict[str, str]()
    for tool in SANITIZER_TOOLS:
        # Some tests make calls of the driver fail on purpose.
        launcher = [program, "--tool", tool, "--error-exitcode", "86", "--report-api-errors", "no"]
        problem = session.run_under(launcher, [*PYTEST, *tests], FILE_SECONDS)
        found = found | {tool: problem or "clean"}
        session.report.set(sanitizer=found)
    return set(found.values()) == {"clean"}


def files_in_order(session: Session) -> list[list[str]]:
    """Those that have tests for a GPU, and those that cannot be collected, to fail on their own."""
    listing = session.ask(*PYTEST, "--collect-only", may_fail=True)
    if not (
        files := set(re.findall(r"^(?:ERROR )?(tests/\w+/test_\w+\.py)(?:::| -|$)", listing, re.M))
    ):
        raise SystemExit(f"pytest found no tests: {listing}")
    telling = [file for name in TELLING for file in files if file.endswith(f"/test_{name}.py")]
    return [[file] for file in (*telling, *sorted(files.difference(telling)))]


def run_part(session: Session, part: str, is_rehearsal: bool, pytest_arguments: list[str]) -> bool:
    if part == "smoke":
        return run_tests(session, part, [list(SMOKE)], session.left_of(SMOKE_SECONDS))
    if part == "benchmark":
        return run_benchmark(session, is_rehearsal)
    if part == "sanitizer":
        return run_sanitizer(session, pytest_arguments or list(SMOKE))
    runs = [pytest_arguments] if pytest_arguments else files_in_order(session)
    return run_tests(session, part, runs, FILE_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--wheels", type=Path, default=ROOT / "dist")
    parser.add_argument("--report", type=Path, default=ROOT / "gpu-report.json")
    parser.add_argument("--only", choices=PARTS, action="append", help="may be repeated")
    parser.add_argument(
        "--rehearse", action="store_true", help="allow the stand-in, at small sizes"
    )
    options, pytest_arguments = parser.parse_known_args()
    parts = {part: "not begun" for part in PARTS if part in (options.only or USUAL_PARTS)}
    report = Report(options.report)
    ends = dict[str, float]()
    report.set(status="running", is_rehearsal=options.rehearse, parts=parts, ended_after_s=ends)
    try:
        with TemporaryDirectory() as folder:
            session = Session(Path(folder), report)
            install(session, options.wheels)
            check_gpu(session, options.rehearse)
            for part in parts:
                with report.changing():
                    parts[part] = "running"
                has_passed = run_part(session, part, options.rehearse, pytest_arguments)
                with report.changing():
                    parts[part] = "passed" if has_passed else "failed"
                    ends[part] = round(time.monotonic() - session.started, 1)
    except BaseException as error:
        report.set(status="failed", problem=str(error) or type(error).__name__)
        raise
    has_failed = "failed" in parts.values()
    report.set(status="failed" if has_failed else "passed")
    print(f"{parts}; see {options.report}")
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
