"""A sweep: the one loop over the batches of a pass, for every kind of model."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypedDict, Unpack

from boxps import _arguments
from boxps._batch import Batch
from boxps._dataset.loader import Loader, loader_of
from boxps._distributed.operations import Op
from boxps._distributed.ranks import Deferred
from boxps._engine import events
from boxps._engine.metric import accumulator_of
from boxps._model.any_model import stepping
from boxps._model.precision import checked_precision
from boxps._model.steps import (
    Model,
    OpenStepper,
    Stepper,
    SweepContext,
    Variables,
    warn_of_no_graph,
)
from boxps.dataset import BoxPSDataset
from boxps.errors import DataError
from boxps.trainer._loop.bad_records import BadRecords
from boxps.trainer._loop.dumps import Dumper, DumpOptions
from boxps.trainer._loop.queued import AnyFeed, Feed, QueuedSteps
from boxps.trainer._progress import Progress, SweepReport


class _LoopOptions(TypedDict, total=False):
    batch_size: int | None
    print_period: int | None
    fetch_list: Iterable[str] | None
    fetch_info: Iterable[str] | None
    debug: bool
    on_batch: Callable[[Batch, Mapping[str, Any]], object] | None


class SweepOptions(_LoopOptions, DumpOptions, total=False):
    """The keywords that both loops take."""


class Tally(NamedTuple):
    """What a trainer counts of a sweep, besides the wrapper's metrics."""

    # Called after an ordinary step, to do what `feeds` do for a queued one.
    add: Callable[[Batch, Variables], None] = lambda batch, variables: None
    feeds: tuple[AnyFeed, ...] = ()
    # Called for each batch that has been counted, either way.
    on_counted: Callable[[Batch], None] = lambda batch: None


def train_from_dataset(
    model: Model,
    dataset: BoxPSDataset,
    optimizer: Any = None,
    *,
    update_sparse: bool = True,
    cuda_graph: bool | None = None,
    precision: str = "fp32",
    **options: Unpack[SweepOptions],
) -> SweepReport:
    """Trains on every batch of the open pass, and feeds the wrapper's metrics of this phase.

    Each occurrence of a key counts its show and click once in a pass, however many sweeps push it.

    Args:
        model: A torch module or a function, which takes a `Batch` and returns a dict of named
            tensors, with the batch's mean loss as `"loss"`. Or the built-in `FactorizationMachine`.
        dataset: Its pass must be open.
        optimizer: A torch optimizer for the dense parameters, or a `SparseOptimizer` around one.
        update_sparse: If false, the table stays as it is, as in a join phase.
        cuda_graph: Whether a step on a GPU is captured as a CUDA graph and replayed, which runs
            none of the model's Python. By default only a ready-made network's is. If it cannot
            be, a warning says why.
        precision: With `"bf16"`, the model runs under `torch.autocast`, and an `Embedding` without
            counts gives bfloat16. Weights, rows and their optimizers stay float32.

    Keyword Args:
        batch_size: Instead of the dataset's, for batches that are not of page views.
        print_period: Batches between two lines on stderr. By default there are none, or with
            `fetch_list` or `debug`, one in 100.
        fetch_list: Variables whose mean in the batch those lines show.
        fetch_info: The titles to show them under.
        debug: Also print the time by stage.
        on_batch: Called after each step with the batch and all its variables by name.
        dump_fields_path: With `dump_fields`, `dump_param`, `enable_random_dump`, `dump_interval`
            and `random_with_lineid`, as in `docs/guide/dumps.md`.
    """
    update_sparse = _arguments.flag("update_sparse", update_sparse)
    cuda_graph = None if cuda_graph is None else _arguments.flag("cuda_graph", cuda_graph)
    context = SweepContext(
        is_training=True,
        update_sparse=update_sparse,
        cuda_graph=cuda_graph,
        precision=checked_precision(precision),
    )
    return sweep(
        partial(stepping, model, optimizer), dataset, context, options, BadRecords(), Tally()
    )


def infer_from_dataset(
    model: Model, dataset: BoxPSDataset, **options: Unpack[SweepOptions]
) -> SweepReport:
    """As `train_from_dataset`, but neither the model nor the table changes.

    A torch module runs in `eval()` mode and without gradients. It need not return a loss. A
    function runs without gradients too, but the modules that it calls keep their mode.
    """
    return sweep(
        partial(stepping, model, None), dataset, SweepContext(), options, BadRecords(), Tally()
    )


def sweep(
    open_stepper: OpenStepper,
    dataset: BoxPSDataset,
    context: SweepContext,
    options: SweepOptions,
    bad_records: BadRecords,
    tally: Tally,
) -> SweepReport:
    if unknown := options.keys() - SweepOptions.__annotations__.keys():
        known = ", ".join(SweepOptions.__annotations__)
        raise TypeError(f"unknown keyword {min(unknown)!r}; the options are: {known}")
    size = options.get("batch_size")
    size = None if size is None else _arguments.integer("batch_size", size, 1)
    loader = loader_of(_arguments.instance("dataset", dataset, BoxPSDataset))
    batches = loader.sweep(size, looks_ahead=True)
    box = loader.bind()
    ranks = loader.engine.ranks
    dumper = Dumper(box, options)
    progress = Progress(
        context.clock,
        ranks,
        period=options.get("print_period"),
        fetch_list=options.get("fetch_list"),
        fetch_info=options.get("fetch_info"),
        debug=options.get("debug", False),
    )
    deferred = Deferred(ranks)
    context = replace(context, watched=dumper.watched, deferred=deferred)
    metrics = (box.metrics[name] for name in box.get_metric_name_list(box.phase))
    feeds: list[AnyFeed] = [*(Feed([accumulator_of(metric)]) for metric in metrics), *tally.feeds]
    with (
        open_stepper(box, context) as stepper,
        QueuedSteps(loader.engine, stepper, feeds, progress, tally.on_counted) as queued,
    ):
        steps = _OrdinarySteps(
            loader, stepper, context, dumper, progress, bad_records, tally, options.get("on_batch")
        )
        obstacle = steps.why_none_is_queued()
        if obstacle and context.cuda_graph:
            warn_of_no_graph(obstacle)
        ranks.all_or_error(Op.SWEEP_START, dumper.start)
        may_start = obstacle is None
        for number, batch in enumerate(batches if obstacle else queued.others(batches)):
            variables = steps.take(number, batch)
            if may_start and variables is not None:
                may_start = False
                queued.start(variables)
            # A capture fails while an earlier step's autograd graph is alive.
            del variables
    deferred.raise_on_all(Op.SWEEP_END)
    if any(table.config.skip_bad_gradients for table in loader.engine.settings.values()):
        progress.warn_if_all_were_skipped()
    return progress.finish()


class _OrdinarySteps(NamedTuple):
    """Steps that are waited for, and whose variables the host can read."""

    loader: Loader
    stepper: Stepper
    context: SweepContext
    dumper: Dumper
    progress: Progress
    bad_records: BadRecords
    tally: Tally
    on_batch: Callable[[Batch, Mapping[str, Any]], object] | None

    def why_none_is_queued(self) -> str | None:
        engine = self.loader.engine
        if engine.native.ordinal is None:
            return "the wrapper is on the CPU"
        if not engine.ranks.is_alone:
            return "the ranks agree on each step before they take it"
        if self.on_batch is not None or events.ids(self.loader.hooks(), "after_batch"):
            return "a hook is called after each step"
        return "each step is dumped" if self.dumper.is_on else None

    def take(self, number: int, batch: Batch) -> Variables | None:
        """`None` unless the step has given outputs."""
        loader, stepper, context, dumper, progress, bad_records, tally, on_batch = self
        clock, deferred = context.clock, context.deferred
        clock.charge("batch")
        try:
            outputs = stepper.step(batch)
        except DataError as error:
            if not context.is_training:
                raise
            batch, outputs = bad_records.retry_without_bad_records(
                stepper, batch, error, progress.records
            )
        if outputs is None:
            bad_records.note_skipped_batch(stepper, batch)
            progress.skip(batch)
            return None
        variables = Variables(batch, outputs)
        if len(batch) and deferred.error is None:
            with deferred:
                if (box := loader.bind()).metrics:
                    box.update_metrics(variables)
                    clock.charge("metrics")
                if dumper.is_on:
                    dumper.write(number, variables, stepper.parameters)
                    clock.charge("dump")
        if deferred.error is not None or not (len(batch) or outputs):
            progress.count(batch)
            return None
        events.fire(loader.hooks(), "after_batch", batch, variables.outputs)
        if on_batch is not None:
            on_batch(batch, variables)
        tally.add(batch, variables)
        tally.on_counted(batch)
        progress.add(variables)
        clock.charge("hooks")
        return variables
