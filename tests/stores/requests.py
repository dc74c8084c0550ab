"""Counts the requests that reach a store, and fails or pauses those that a test chooses."""

import threading
from contextlib import contextmanager
from enum import IntEnum


class Verdict(IntEnum):
    SERVE = 0
    REFUSE = 1
    # It takes effect, and yet the client is told that it failed.
    LOSE_REPLY = 2


# For a request so many after the chosen one.
FAULTS = {
    "refused": lambda after: Verdict.REFUSE if after == 0 else Verdict.SERVE,
    "refused twice": lambda after: Verdict.REFUSE if after in (0, 1) else Verdict.SERVE,
    "reply lost": lambda after: Verdict.LOSE_REPLY if after == 0 else Verdict.SERVE,
    "outage": lambda after: Verdict.REFUSE if after >= 0 else Verdict.SERVE,
}


class Requests:
    def __init__(self):
        self._watch, self._guard = None, threading.Lock()

    def judge(self, operation, path):
        """A store calls this before each request."""
        if (watch := self._watch) is None:
            return Verdict.SERVE
        log, rule = watch
        with self._guard:
            number = len(log)
            log.append((operation, path))
        return rule(number, operation, path) or Verdict.SERVE

    @contextmanager
    def watched(self, rule=lambda number, operation, path: None):
        """Yields the log of requests. `rule` may wait, and may return a verdict."""
        log = []
        self._watch = log, rule
        try:
            yield log
        finally:
            self._watch = None

    def failing(self, fault, at):
        return self.watched(lambda number, *_: FAULTS[fault](number - at))
