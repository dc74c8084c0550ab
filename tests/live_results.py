"""A pytest plugin that gives `tools/test_gpu.py` each result at once, as a line of JSON."""

import json
import os

_MESSAGE_CHARACTERS = 3000


class LiveResults:
    def __init__(self, descriptor):
        os.set_inheritable(descriptor, False)
        self._descriptor = descriptor

    def pytest_runtest_logstart(self, nodeid):
        self._write(nodeid, "running")

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self._write(report.nodeid, report.outcome, report.longreprtext)

    def pytest_collectreport(self, report):
        if report.failed:
            self._write(report.nodeid, report.outcome, report.longreprtext)

    def _write(self, test, outcome, message=""):
        result = {"test": test, "outcome": outcome, "message": message[-_MESSAGE_CHARACTERS:]}
        os.write(self._descriptor, f"{json.dumps(result)}\n".encode())
