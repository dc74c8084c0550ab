"""`SkewWatch`: tells whether the latest requests spell their values as training did."""

import json
import logging
import math
import threading
import time

from boxps import _core
from boxps._model.predictor import Predictor
from boxps._model.skew.counts import KeyCounts
from boxps._model.skew.verdict import SlotVerdict, messages

# A slot is logged again only once it has been sound for so long.
_QUIET_SECONDS = 3600

_log = logging.getLogger("boxps.serving")


class SkewWatch:
    """Requests only add to `recent`. The work is done by the threads that call `check`."""

    def __init__(self) -> None:
        self.recent = _core.RecentKeys()
        self._lock = threading.Lock()
        self._counts: dict[str, KeyCounts] = {}
        self._version = ""
        self._verdicts: dict[str, SlotVerdict] = {}
        # When each slot last had a problem.
        self._troubled: dict[str, float] = {}

    def check(self, version: str, predictor: Predictor) -> dict[str, SlotVerdict]:
        with self._lock:
            if (counted := self.recent.counts()) is not None:
                self._counts = {name: KeyCounts.of(own) for name, own in json.loads(counted)}
            if self._counts and (counted is not None or version != self._version):
                self._verdicts = predictor.judge(self._counts)
                self._version = version
            self._log_new_problems()
            return self._verdicts

    def _log_new_problems(self) -> None:
        now = time.monotonic()
        found = {name: it for name, it in self._verdicts.items() if it.problem}
        new = {
            name: it
            for name, it in found.items()
            if now - self._troubled.get(name, -math.inf) > _QUIET_SECONDS
        }
        self._troubled |= dict.fromkeys(found, now)
        for message in messages(new):
            _log.warning("warning: in the latest requests, %s", message)
