"""A sweep: the one loop over the batches of a pass, for every kind of model."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypedDict, Unpack

from boxps import _arguments
from boxps._batch import Batch
from boxps._dataset.loader import loader_of
from boxps._distributed.operations import Op
from boxps._distributed.ranks import Deferred
from boxps._engine import events
from boxps._model.any_model import stepping
from boxps._model.steps import Model, OpenStepper, SweepContext, Variables
from boxps.dataset import BoxPSDataset
from boxps.errors import DataError
from boxps.trainer._loop.bad_records import BadRecords
from boxps.trainer._loop.dumps import Dumper, DumpOptions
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


def train_from_dataset(
    model: Model,
    dataset: BoxPSDataset,
    optimizer: Any = None,
    *,
    update_sparse: bool = True,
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
    context = SweepContext(is_training=True, update_sparse=update_sparse)
    return sweep(partial(stepping, model, optimizer), dataset, context, options, BadRecords())


def infer_from_dataset(
    model: Model, dataset: BoxPSDataset, **options: Unpack[SweepOptions]
) -> SweepReport:
    """As `train_from_dataset`, but neither the model nor the table changes.

    A torch module runs in `eval()` mode and without gradients. It need not return a loss. A
    function runs without gradients too, but the modules that it calls keep their mode.
    """
    return sweep(partial(stepping, model, None), dataset, SweepContext(), options, BadRecords())


def sweep(
    open_stepper: OpenStepper,
    dataset: BoxPSDataset,
    context: SweepContext,
    options: SweepOptions,
    bad_records: BadRecords,
) -> SweepReport:
    if unknown := options.keys() - SweepOptions.__annotations__.keys():
        known = ", ".join(SweepOptions.__annotations__)
        raise TypeError(f"unknown keyword {min(unknown)!r}; the options are: {known}")
    clock = context.clock
    on_batch = options.get("on_batch")
    size = options.get("batch_size")
    size = None if size is None else _arguments.integer("batch_size", size, 1)
    loader = loader_of(_arguments.instance("dataset", dataset, BoxPSDataset))
    batches = loader.sweep(size, looks_ahead=True)
    box = loader.bind()
    ranks = loader.engine.ranks
    hooks = loader.hooks()
    metrics = box.metrics
    dumper = Dumper(box, options)
    progress = Progress(
        clock,
        ranks,
        period=options.get("print_period"),
        fetch_list=options.get("fetch_list"),
        fetch_info=options.get("fetch_info"),
        debug=options.get("debug", False),
    )
    deferred = Deferred(ranks)
    with open_stepper(box, replace(context, watched=dumper.watched, deferred=deferred)) as stepper:
        ranks.all_or_error(Op.SWEEP_START, dumper.start)
        for number, batch in enumerate(batches):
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
                continue
            variables = Variables(batch, outputs)
            if len(batch) and deferred.error is None:
                with deferred:
                    if metrics:
                        box.update_metrics(variables)
                        clock.charge("metrics")
                    if dumper.is_on:
                        dumper.write(number, variables, stepper.parameters)
                        clock.charge("dump")
            if deferred.error is not None or not (len(batch) or outputs):
                progress.count(batch)
                continue
            events.fire(hooks, "after_batch", batch, variables.outputs)
            if on_batch is not None:
                on_batch(batch, variables)
            progress.add(variables)
            clock.charge("hooks")
    deferred.raise_on_all(Op.SWEEP_END)
    if any(table.config.skip_bad_gradients for table in loader.engine.settings.values()):
        progress.warn_if_all_were_skipped()
    return progress.finish()
