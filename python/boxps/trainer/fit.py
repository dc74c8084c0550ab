"""`Trainer`: a ready-made model with its settings, trained on files pass by pass."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, fields
from functools import partial
from time import perf_counter
from typing import Any

from boxps import _arguments
from boxps.batch import Batch
from boxps.dataset import BoxPSDataset
from boxps.errors import StateError
from boxps.metrics import Metric
from boxps.trainer import defaults
from boxps.trainer.builtin import FactorizationMachine
from boxps.trainer.loop import infer_from_dataset, train_from_dataset
from boxps.trainer.steps import Model
from boxps.wrapper import BoxWrapper

_EXAMPLES = 5


@dataclass(frozen=True)
class Result:
    """The figures of one pass, or of several together. Each batch is scored before it is learned.

    A figure that is undefined, such as the AUC of records with only one label, is NaN.

    Attributes:
        auc: From a histogram of a million equal steps.
        copc: Clicks over predicted clicks; 1 if the model is calibrated on the whole.
        bucket_error: The mean relative gap between the two, over narrow windows of predictions.
        skipped_examples: The messages of the first few skipped lines.
        parse_seconds: With `feed_seconds`, spent in the background.
        wait_seconds: How long the loop stood waiting for those two.
    """

    auc: float
    log_loss: float
    copc: float
    bucket_error: float
    records: int
    new_keys: int
    skipped_lines: int
    skipped_examples: list[str]
    parse_seconds: float
    feed_seconds: float
    wait_seconds: float
    compute_seconds: float


@dataclass
class _Tally:
    records: int = 0
    new_keys: int = 0
    skipped_lines: int = 0
    parse_seconds: float = 0.0
    feed_seconds: float = 0.0
    wait_seconds: float = 0.0
    compute_seconds: float = 0.0

    def add(self, other: "_Tally") -> None:
        for field in fields(self):
            setattr(self, field.name, getattr(self, field.name) + getattr(other, field.name))

    def result(self, metric: Metric, skipped_examples: list[str]) -> Result:
        summary = metric._native.figures(True)
        scores: dict[str, Any] = {
            name: summary[name] for name in ("auc", "log_loss", "copc", "bucket_error")
        }
        return Result(**scores, **vars(self), skipped_examples=skipped_examples[:_EXAMPLES])


class Trainer:
    """A ready-made model, with a wrapper of its own in `box`. Make its datasets on that wrapper.

    The model uses every embedded slot and every dense float slot.

    Args:
        model: `"lr"` for logistic regression, or `"fm"` for a factorization machine. With torch,
            also `"dnn"`, `"deepfm"` or `"dcn"`.
        label: The name of a slot with `dense=1` that holds 0 or 1.
        device: As for `BoxWrapper`.
        threads: As for `BoxWrapper`.
        seed: As for `Config`. It also seeds a network's initial weights.
    """

    def __init__(
        self,
        model: str = "lr",
        *,
        label: str = "label",
        device: str = "cpu",
        threads: int | None = None,
        seed: int = 0,
    ) -> None:
        if model not in defaults.MODELS:
            raise ValueError(f"model must be one of {', '.join(defaults.MODELS)}, not {model!r}")
        self._recipe, self._label = defaults.MODELS[model], _arguments.instance("label", label, str)
        if self._recipe.network:
            # Without torch, this fails now and not after the first load.
            import boxps.torch  # noqa: F401
        config = defaults.config(seed)
        self.box = BoxWrapper(self._recipe.dim, 0, config=config, device=device, threads=threads)
        self._model: Model | None = None
        self._optimizer: Any = None
        self._records_learned = 0

    @property
    def model(self) -> Model:
        """For `infer_from_dataset` or `slot_importance`. It takes its shape from the first data."""
        if self._model is None:
            raise StateError("the trainer has no model yet; call fit() first")
        return self._model

    def fit(
        self,
        dataset: BoxPSDataset,
        *,
        pass_rows: int = defaults.PASS_ROWS,
        batch_size: int | None = None,
        on_pass: Callable[[Result], None] | None = None,
        on_progress: Callable[[float], None] | None = None,
    ) -> Result:
        """Streams the dataset's files once, and learns from them.

        Args:
            dataset: Its files, format and slots are used; it is left empty.
            pass_rows: Records in a pass.
            batch_size: By default it grows from 16 to 4096 with the number of records.
            on_pass: Called with the figures of each pass.
            on_progress: Called after each batch with the bytes of text that it stands for.
        """
        if batch_size is not None:
            batch_size = _arguments.integer("batch_size", batch_size, 1)
        return self._run(dataset, True, pass_rows, batch_size, on_pass, on_progress)

    def evaluate(
        self,
        dataset: BoxPSDataset,
        *,
        pass_rows: int = defaults.PASS_ROWS,
        on_progress: Callable[[float], None] | None = None,
    ) -> Result:
        """As `fit`, but only scores. Neither the model nor its table changes."""
        was_testing = self.box._native.is_testing
        self.box.set_test_mode(True)
        try:
            return self._run(dataset, False, pass_rows, defaults.SCORING_BATCH, None, on_progress)
        finally:
            self.box.set_test_mode(was_testing)

    def _run(
        self,
        dataset: BoxPSDataset,
        learn: bool,
        pass_rows: int,
        batch_size: int | None,
        on_pass: Callable[[Result], None] | None,
        on_progress: Callable[[float], None] | None,
    ) -> Result:
        if _arguments.instance("dataset", dataset, BoxPSDataset).box is not self.box:
            raise ValueError("the dataset must be made with BoxPSDataset(trainer.box)")
        if self._model is None:
            self._build(dataset)
        run = partial(infer_from_dataset, self.model, dataset)
        if learn:
            run = partial(train_from_dataset, self.model, dataset, self._optimizer)
        total, examples = _Tally(), []
        overall, latest = Metric(label_varname=self._label), Metric(label_varname=self._label)

        def count(batch: Batch, variables: Mapping[str, Any]) -> None:
            sample = overall._sample(variables)
            for metric in (overall, latest) if on_pass else (overall,):
                metric._native.add(sample)
            if on_progress:
                on_progress(load.text_bytes * len(batch) / load.records)

        waiting_since = perf_counter()
        with closing(dataset.passes(pass_rows)) as passes:
            for _ in passes:
                began, keys, load = perf_counter(), len(self.box.table), dataset.load_report
                self._records_learned += load.records if learn else 0
                run(
                    batch_size=batch_size or self._recipe.batch_size(self._records_learned),
                    on_batch=count,
                )
                tally = _Tally(
                    records=load.records,
                    new_keys=len(self.box.table) - keys,
                    skipped_lines=load.skipped_lines,
                    parse_seconds=load.parse_seconds,
                    feed_seconds=load.feed_seconds,
                    wait_seconds=began - waiting_since,
                    compute_seconds=perf_counter() - began,
                )
                total.add(tally)
                examples += load.skipped_examples
                if on_pass:
                    on_pass(tally.result(latest, load.skipped_examples))
                waiting_since = perf_counter()
        return total.result(overall, examples)

    def _build(self, dataset: BoxPSDataset) -> None:
        if self._recipe.network is None:
            self._model = FactorizationMachine(label=self._label)
        else:
            from boxps.torch.models import ready_to_train

            self._model, self._optimizer = ready_to_train(
                self._recipe.network, dataset, self._label
            )
