"""`make test-gpu` on a machine that has only what it asks for, and whose time may run out."""

import json
import runpy
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from helpers import run_python

pytestmark = pytest.mark.cpu_only

TESTS = Path(__file__).parents[1]
runner = SimpleNamespace(**runpy.run_path(str(TESTS.parent / "tools" / "test_gpu.py")))


def with_dependencies(names):
    found, waiting = set(), list(names)
    while waiting:
        if (name := canonicalize_name(waiting.pop())) not in found:
            found.add(name)
            needs = map(Requirement, metadata.requires(name) or ())
            waiting += (one.name for one in needs if not one.marker or one.marker.evaluate())
    return found


def test_every_module_is_collected_with_only_the_packages_that_it_asks_for():
    allowed = with_dependencies(["boxps", *runner.needed_packages()])
    absent = [
        module
        for module, packages in metadata.packages_distributions().items()
        if allowed.isdisjoint(map(canonicalize_name, packages))
    ]
    assert "polars" in absent
    script = """
        import sys, pytest
        from importlib.metadata import entry_points
        sys.modules.update(dict.fromkeys(absent := sys.argv[2:]))
        plugins = entry_points(group="pytest11")
        off = [f"-pno:{it.name}" for it in plugins if it.module.partition(".")[0] in absent]
        status = pytest.main([sys.argv[1], "-qq", "--collect-only", "--assert=plain", *off])
        print(int(status))
    """
    output = run_python(script, TESTS, *absent)
    assert (output.splitlines()[-1], "test_cli.py" in output) == ("0", True), output


@pytest.fixture
def session(tmp_path):
    session = runner.Session(tmp_path / "venv", runner.Report(tmp_path / "out" / "report.json"))
    session._environment |= {"BOXPS_TEST_DEVICE": "cpu", "PYTHONPATH": str(TESTS)}
    return session


def test_results_reach_the_report_at_once_and_a_crash_is_named(session, tmp_path):
    report = tmp_path / "out" / "report.json"
    (tmp_path / "test_it.py").write_text(f"""
import os, pathlib, helpers
def test_good(): pass
def test_bad(): assert "wrong" == "right"
def test_crash():
    helpers.wait_until(lambda: "test_crash" in pathlib.Path({str(report)!r}).read_text())
    os._exit(9)
""")
    arguments = [f"--rootdir={tmp_path}", "-p", "conftest", str(tmp_path / "test_it.py")]
    assert not runner.run_tests(session, "smoke", [arguments], 100)
    found = json.loads(report.read_text())["smoke"]
    assert found["results"] == {"test_it.py::test_good": "passed", "test_it.py::test_bad": "failed"}
    assert found["running"] == ["test_it.py::test_crash"]
    assert "'wrong' == 'right'" in found["failures"]["test_it.py::test_bad"]
    assert found["failures"][" ".join(arguments)].startswith("status 9")


def test_a_part_that_hangs_is_stopped(session):
    problem = session.follow(["-c", "import time; time.sleep(600)"], 0.1, pytest.fail)
    assert problem.startswith("stopped after")
    problem = session.run_under(["env"], ["-c", "import time; time.sleep(600)"], 0.1)
    assert problem.startswith("stopped after")


def test_each_sanitizer_tool_gets_its_verdict(session, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert not runner.run_sanitizer(session, [])
    program = tmp_path / "compute-sanitizer"
    program.write_text('#!/bin/sh\n[ "$2" != racecheck ] || { echo "1 hazard"; exit "$4"; }\n')
    program.chmod(0o755)
    assert not runner.run_sanitizer(session, [])
    found = json.loads((tmp_path / "out" / "report.json").read_text())["sanitizer"]
    assert found == {
        "memcheck": "clean",
        "racecheck": "status 86: 1 hazard\n",
        "synccheck": "clean",
    }


def test_a_run_that_cannot_start_leaves_its_reason_in_the_report(tmp_path, monkeypatch):
    report = tmp_path / "report.json"
    monkeypatch.setattr(sys, "argv", ["", f"--wheels={tmp_path}", f"--report={report}"])
    with pytest.raises(SystemExit, match="run `make dist` first"):
        runner.main()
    found = json.loads(report.read_text())
    assert (found["status"], "make dist" in found["problem"]) == ("failed", True)
