"""The one save that an engine may be writing in the background."""

import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TextIO


@dataclass
class _Outcome:
    has_ended: threading.Event = field(default_factory=threading.Event)
    report: str | None = None
    error: BaseException | None = None


class SaveInFlight:
    def __init__(self) -> None:
        # Held from the wait for one save until the next has been captured.
        self.lock = threading.RLock()
        self._process = os.getpid()
        self._unclaimed: list[_Outcome] = []
        weakref.finalize(self, _print_errors, self._unclaimed, self._process)

    def start(self, write: Callable[[], str]) -> None:
        """Runs `write`, which returns a report, on a thread that Python's exit waits for."""
        outcome = _Outcome()
        once = threading.Lock()

        # It keeps `self` alive, whose end tells of an error that nothing has waited for.
        def run(_: SaveInFlight) -> None:
            if not once.acquire(blocking=False):
                return
            try:
                outcome.report = write()
            except BaseException as error:
                outcome.error = error
            finally:
                outcome.has_ended.set()

        thread = threading.Thread(target=run, args=[self], name="boxps-save", daemon=False)
        try:
            self._unclaimed.append(outcome)
            thread.start()
        except RuntimeError:
            # Python is exiting, or the system has no thread left.
            run(self)
        except BaseException:
            # After a Ctrl-C here, the thread may have begun or not.
            run(self)
            raise

    def keep(self, report: str) -> None:
        """That of a save which could not run in the background."""
        self._unclaimed.append(outcome := _Outcome(report=report))
        outcome.has_ended.set()

    def wait(self) -> str | None:
        """Its report or its error, once. After a Ctrl-C the save goes on, and can be waited for."""
        if os.getpid() != self._process:
            return None
        with self.lock:
            if not self._unclaimed:
                return None
            self._unclaimed[0].has_ended.wait()
            outcome = self._unclaimed.pop()
        if outcome.error is not None:
            raise outcome.error
        return outcome.report


def _print_errors(unclaimed: list[_Outcome], process: int) -> None:
    for outcome in unclaimed if os.getpid() == process else ():
        outcome.has_ended.wait()
        if outcome.error is not None:
            cause = "".join(traceback.format_exception_only(outcome.error))
            sys.stderr.write(f"boxps: a save that nothing waited for has failed: {cause}")
            sys.stderr = _FailingAtExit(sys.stderr)


class _FailingAtExit:
    """Python exits with 120 if its last flush fails. `os._exit` would skip its other cleanups."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._is_finalizing = sys.is_finalizing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._stream.flush()
        if self._is_finalizing():
            raise OSError("a save has failed")
