"""Lets a sweep on a GPU queue its steps, and wait for many of them at once."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import TracebackType
from typing import Any, NamedTuple, Protocol, Self

from boxps import _core
from boxps._batch import Batch
from boxps._engine.engine import Engine
from boxps._engine.metric import Accumulator
from boxps._model.steps import MAX_QUEUED, Scores, Stepper, StepQueue, Variables, Wanted
from boxps.errors import BoxPSError, DataError
from boxps.trainer._progress import Progress


class AnyFeed(Protocol):
    """Gives some metrics the variables of each batch. Only `sample` may refuse them."""

    def variables(self) -> dict[str, str]: ...
    def add(self, variables: Variables) -> None: ...
    def sample(self, variables: Mapping[str, Any]) -> Any: ...
    def add_sample(self, sample: Any) -> None: ...


class Feed(NamedTuple):
    """Metrics of one definition, and the variables that they have under other names."""

    accumulators: list[Accumulator]
    renamed: Mapping[str, str] = {}

    def variables(self) -> dict[str, str]:
        """For each field that the metrics read."""
        named = self.accumulators[0].definition
        fields = [*named.predictions, named.label, named.cmatch_rank, named.mask, named.uid]
        return {field: self.renamed.get(field, field) for field in fields if field}

    def scores(self) -> Scores | None:
        """`None` unless they are a histogram of all records."""
        named = self.accumulators[0].definition
        if named.method != "AucCalculator":
            return None
        return Scores(*(self.variables()[field] for field in (*named.predictions, named.label)))

    def add(self, variables: Variables) -> None:
        self.add_sample(self.sample(variables))

    def sample(self, variables: Mapping[str, Any]) -> _core.Sample:
        fields = {field: variables[name] for field, name in self.variables().items()}
        return self.accumulators[0].sample(fields)

    def add_sample(self, sample: _core.Sample) -> None:
        for accumulator in self.accumulators:
            accumulator.add(sample)


class QueuedSteps:
    """Takes the steps that need no waiting.

    A step that has closed the gate goes back to the sweep, which takes it in the ordinary way, and
    so raises its error or skips it. The steps behind it are then queued again.
    """

    def __init__(
        self,
        engine: Engine,
        stepper: Stepper,
        feeds: list[AnyFeed],
        progress: Progress,
        on_taken: Callable[[Batch], None],
    ) -> None:
        self._engine = engine
        self._stepper = stepper
        self._feeds = feeds
        self._progress = progress
        self._on_taken = on_taken
        self._queue: StepQueue | None = None
        self._on_gpu: list[Feed] = []
        self._on_host: list[AnyFeed] = []
        self._pending: list[Batch] = []
        self._limit = MAX_QUEUED

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: object, trace: TracebackType | None) -> None:
        if self._queue is None:
            return
        # An error that has ended the pass must not be hidden by another.
        with suppress(*[BoxPSError] * (kind is not None)):
            self._wait()
            for number, feed in enumerate(self._on_gpu):
                state = self._engine.gpu.read_scores(number)
                for accumulator in feed.accumulators:
                    accumulator.native.merge(state)

    def start(self, variables: Variables) -> None:
        """Begins to queue, after an ordinary step has checked the model's outputs."""
        batch, outputs = variables.batch, variables.outputs
        on_gpu, histograms = [], []
        on_host: list[AnyFeed] = []
        for feed in self._feeds:
            if (
                isinstance(feed, Feed)
                and (scores := feed.scores())
                and self._stepper.can_count(batch, outputs, scores)
            ):
                on_gpu.append(feed)
                histograms.append(scores)
            else:
                on_host.append(feed)
        kept = frozenset(name for feed in on_host for name in feed.variables().values())
        queue = self._stepper.open_queue(batch, outputs, Wanted(tuple(histograms), kept))
        if queue is not None:
            self._engine.gpu.begin_scores(
                [it.accumulators[0].definition.buckets or 0 for it in on_gpu]
            )
            self._queue, self._on_gpu, self._on_host = queue, on_gpu, on_host

    def others(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Those of the batches that the sweep must step in the ordinary way, each in its turn."""
        again: deque[Batch] = deque()
        while (
            batch := again.popleft() if again else next(batches, None)
        ) is not None or self._pending:
            failure = None
            is_queued = False
            try:
                is_queued = batch is not None and self._add(batch)
            except Exception as error:
                failure = error
            if is_queued and len(self._pending) < self._limit:
                continue
            undone = self._wait()
            # After a step that has failed, an error says nothing about this one.
            if failure is not None and not (undone or isinstance(failure, DataError)):
                raise failure
            if batch is not None and not is_queued:
                undone.append(batch)
            if undone:
                again.extendleft(reversed(undone))
                yield again.popleft()

    def _add(self, batch: Batch) -> bool:
        is_shown = self._progress.prints_after(len(self._pending) + 1)
        if self._queue is None or is_shown or not self._queue.add(batch):
            return False
        self._pending.append(batch)
        return True

    def _wait(self) -> list[Batch]:
        """Returns the batches whose steps have done nothing."""
        pending, self._pending = self._pending, []
        taken: list[dict[str, Any]] = [] if self._queue is None else self._queue.wait()
        for batch, outputs in zip(pending, taken, strict=False):
            for feed in self._on_host:
                feed.add(Variables(batch, outputs))
            self._progress.add_loss(batch, outputs.get("loss"))
            self._on_taken(batch)
        # Where many steps fail, few are queued in vain.
        self._limit = 4 if len(taken) < len(pending) else min(2 * self._limit, MAX_QUEUED)
        return pending[len(taken) :]
