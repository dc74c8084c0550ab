"""`Observer`: how a job tells a command, or a user's function, what it does."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from boxps._data.fs.paths import Location
from boxps._model.instance import ModelInstance
from boxps.trainer._loop.passes import OnProgress
from boxps.trainer._results import Result


class Observer:
    """Is told what a run does, and by default says nothing of it.

    A save is reported by the thread that has written it, while the next pass trains.
    """

    def __init__(self, on_pass: Callable[[Result], None] | None = None) -> None:
        self._on_pass = on_pass
        # A user's function may look at the folder, or raise to stop the job at that very pass.
        self.waits_for_saves = on_pass is not None

    def model_made(self, model: ModelInstance) -> None:
        """Before it trains. `--tune` makes many."""

    def note(self, text: str) -> None:
        pass

    def pass_done(self, number: int, date: str, result: Result) -> None:
        if self._on_pass:
            self._on_pass(result)

    def progress(
        self, title: str, files: list[Location]
    ) -> AbstractContextManager[OnProgress | None]:
        return nullcontext()
