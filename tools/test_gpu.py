"""Runs the benchmark and the tests on a real GPU, from the wheels that `make dist` has made.

It needs neither Rust nor a network. This Python must have NumPy and torch for CUDA; without pyarrow
and scikit-learn, the tests that use them fail. It fails if there is no real GPU.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

ROOT = Path(__file__).parent.parent


def install(wheels: Path, target: str) -> None:
    if len(list(wheels.glob("boxps-*.whl"))) != 1:
        raise SystemExit(
            f"{wheels} must have one wheel of boxps; run `make dist` where there is Rust"
        )
    for wheel in sorted(wheels.glob("*.whl")):
        options = ["--quiet", "--no-index", "--no-deps", "--upgrade", "--target", target]
        command = [sys.executable, "-m", "pip", "install", *options, str(wheel)]
        # A tool's wheel may be for another Python, which may have that tool already.
        subprocess.run(command, check=wheel.name.startswith("boxps-"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheels", type=Path, default=ROOT / "dist")
    parser.add_argument("--report", type=Path, default=ROOT / "gpu-report.json")
    parser.add_argument("--only", choices=["benchmark", "tests"])
    options, pytest_arguments = parser.parse_known_args()
    with TemporaryDirectory() as packages:
        install(options.wheels, packages)
        environment = os.environ | {"PYTHONPATH": packages, "BOXPS_TEST_DEVICE": "cuda"}

        def ask(*arguments: str) -> Any:
            command = [sys.executable, *arguments]
            return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))

        report = ask("-m", "boxps", "doctor", "--json")
        gpu = next(iter(report["devices"]), {"name": "", "problem": "the driver sees no GPU"})
        problem = "it is the stand-in" if gpu["name"] == "stand-in" else gpu["problem"]
        if problem:
            raise SystemExit(f"there is no real GPU to test: {report['cuda_problem'] or problem}")
        try:
            if options.only != "tests":
                report["benchmark"] = ask("benches/gpu.py")
        finally:
            if options.only != "benchmark":
                command = [sys.executable, "-m", "pytest", "--continue-on-collection-errors"]
                done = subprocess.run([*command, *pytest_arguments], cwd=ROOT, env=environment)
                report["tests_passed"] = done.returncode == 0
            options.report.write_text(json.dumps(report, indent=2))
            print(options.report.read_text())
    raise SystemExit(0 if report.get("tests_passed", True) else 1)


if __name__ == "__main__":
    main()
