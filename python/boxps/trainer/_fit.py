"""`Trainer`: a ready-made model with its settings, trained on files pass by pass."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from time import perf_counter
from typing import Any, Self

import numpy as np

from boxps import _arguments, _saving
from boxps._batch import Batch, state_of
from boxps._data.fs.paths import AnyPath
from boxps._data.settings import Bookmark, ReadSettings
from boxps._dataset.loader import loader_of
from boxps._dataset.stream import end_any_pass, stream_passes
from boxps._distributed.launch import find_ranks
from boxps._engine import checkpoints
from boxps._engine.checkpoints import Destination
from boxps._engine.engine import engine_of
from boxps._engine.metric import accumulator_of
from boxps._job_folders import for_own_save
from boxps._model.steps import Model, Plan
from boxps._saving import Commit, Extras, Tensors
from boxps._stored_config import from_stored
from boxps._variables import read_floats, read_ids
from boxps.config import _keywords
from boxps.dataset import BoxPSDataset
from boxps.errors import CheckpointError, DataError, StateError
from boxps.trainer import _defaults
from boxps.trainer._bad_records import BadRecords
from boxps.trainer._builtin import FactorizationMachine
from boxps.trainer._loop import Options, sweep
from boxps.trainer._results import Result, Totals
from boxps.wrapper import BoxWrapper


class Trainer:
    """A ready-made model, with a wrapper of its own in `box`. Make its datasets on that wrapper.

    The model uses every embedded slot and every dense float slot.

    Args:
        model: `"lr"` for logistic regression, or `"fm"` for a factorization machine. With torch,
            also `"dnn"`, `"deepfm"` or `"dcn"`.
        label: The column or slot that holds 0 or 1. By default the dataset's, or else `label`.
        device: As for `BoxWrapper`.
        threads: As for `BoxWrapper`.
        seed: As for `Config`. It also seeds a network's initial weights.
        config: Keywords of `Config`, in place of the model's own, such as a `memory_limit`.
        sharded: As for `BoxWrapper`.
    """

    def __init__(
        self,
        model: str = "lr",
        *,
        label: str | None = None,
        device: str = "cpu",
        threads: int | None = None,
        seed: int = 0,
        config: Mapping[str, Any] | None = None,
        sharded: bool | None = None,
    ) -> None:
        if model not in _defaults.MODELS:
            raise ValueError(f"model must be one of {', '.join(_defaults.MODELS)}, not {model!r}")
        self._recipe = _defaults.MODELS[model]
        self._label = None if label is None else _arguments.instance("label", label, str)
        if self._recipe.network:
            # Without torch, this fails now and not after the first load.
            import boxps.torch  # noqa: F401
        settings = replace(_defaults.config(seed), **_keywords(config or {}))
        self.box = BoxWrapper(
            self._recipe.dim, 0, config=settings, device=device, threads=threads, sharded=sharded
        )
        self._engine = engine_of(self.box)
        self._name = model
        self._model: Model | None = None
        self._optimizer: Any = None
        self._records_learned = 0
        # The commit that it was loaded from.
        self._origin: Commit | None = None

    @classmethod
    def load(
        cls,
        dir: AnyPath,
        *,
        device: str = "cpu",
        threads: int | None = None,
        config: Mapping[str, Any] | None = None,
        sharded: bool | None = None,
    ) -> Self:
        """The trainer that `save`, or a job, has left in the folder. `config` amends its own."""

        def restore(commit: Commit) -> Any:
            if commit.manifest["kind"] != "checkpoint":
                raise CheckpointError(
                    f"{commit.path}: this is a serving export, which is for a server or a "
                    "ServingTable; name the folder of checkpoints, such as a run's --out"
                )
            if (notes := commit.notes["trainer"]) is None:
                raise CheckpointError(
                    f"{commit.path}: this is not a ready-made model, so only the program that "
                    "saved it can run it"
                )
            settings = from_stored(commit.notes["config"]) | dict(config or {})
            trainer = cls(
                notes["model"], device=device, threads=threads, config=settings, sharded=sharded
            )
            trainer._restore(commit)
            trainer._origin = commit
            return trainer

        loaded: Self = _saving.read_latest(dir, restore, find_ranks(sharded))
        return loaded

    def save(self, dir: AnyPath, *, metadata: Mapping[str, Any] | None = None) -> str:
        """As `box.save`, with the dense model and its optimizer. `on_pass` may call it."""
        extras = self._extras(self._tensors(), metadata)
        with for_own_save(dir, self._engine.ranks) as folder:
            return _saving.report(
                "checkpoint", dir, checkpoints.save(self._engine, Destination(folder, extras))
            )

    def dataset(self) -> BoxPSDataset:
        """A new dataset on `box`, with the format and slots that the model was trained on."""
        data = BoxPSDataset(self.box)
        if (schema := self._engine.schema.current) is not None:
            reading = loader_of(data).options.reading = ReadSettings.from_stored(schema.lasting())
            self._engine.schema.number_slots(reading.slot_ids, reading.omitted)
        return data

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
        pass_rows: int = _defaults.PASS_ROWS,
        batch_size: int | None = None,
        on_pass: Callable[[Result], None] | None = None,
        _on_progress: Callable[[float], None] | None = None,
    ) -> Result:
        """Streams the dataset's files once, and learns from them.

        Args:
            dataset: Its files, format and slots are used; it is left empty.
            pass_rows: Records in a pass.
            batch_size: By default it grows from 16 to 4096 with the number of records.
            on_pass: Called with the figures of each pass, once it has ended.
        """
        totals = Totals(self._engine.ranks)
        pass_done = (lambda latest: on_pass(latest.take())) if on_pass else None
        self._run(dataset, totals, True, pass_rows, batch_size, pass_done, _on_progress)
        return totals.take()

    def evaluate(self, dataset: BoxPSDataset, *, pass_rows: int = _defaults.PASS_ROWS) -> Result:
        """As `fit`, but only scores. Neither the model nor its table changes."""
        return self._score(dataset, pass_rows, None).take()

    def _score(
        self, dataset: BoxPSDataset, pass_rows: int, on_progress: Callable[[float], None] | None
    ) -> Totals:
        was_testing, totals = self._engine.native.is_testing, Totals(self._engine.ranks)
        self.box.set_test_mode(True)
        try:
            self._run(dataset, totals, False, pass_rows, _defaults.SCORING_BATCH, None, on_progress)
        finally:
            self.box.set_test_mode(was_testing)
        return totals

    def _run(
        self,
        dataset: BoxPSDataset,
        totals: Totals,
        learn: bool,
        pass_rows: int,
        batch_size: int | None,
        on_pass: Callable[[Totals], None] | None,
        on_progress: Callable[[float], None] | None,
        start: Bookmark | None = None,
    ) -> None:
        """`on_pass` gets the totals of each pass alone, and must `take` them.

        `on_progress` is called after each batch, with the bytes of text that it stands for.
        """
        pass_rows = _arguments.integer("pass_rows", pass_rows, 1)
        if batch_size is not None:
            batch_size = _arguments.integer("batch_size", batch_size, 1)
        if _arguments.instance("dataset", dataset, BoxPSDataset).box is not self.box:
            raise ValueError("the dataset must be made with BoxPSDataset(trainer.box)")
        settings = self._settings_of(dataset)
        if self._model is None:
            self._build(dataset)
        latest, label, group = Totals(self._engine.ranks), str(settings.label), settings.group
        counted = [totals, latest] if on_pass else [totals]
        # It keeps every record, so in training it is of each pass alone.
        by_user = (
            (latest if learn else totals).by_user if group and (on_pass or not learn) else None
        )

        def count(batch: Batch, variables: Mapping[str, Any]) -> None:
            fields = {"label": variables[label], "pred": variables["pred"]}
            if group and by_user:
                fields["user"] = batch[group]
            try:
                sample = accumulator_of(totals.metric).sample(fields)
            except DataError:
                fields = _with_predictions(batch, fields, bad_records)
                sample = accumulator_of(totals.metric).sample(fields)
            for each in counted:
                accumulator_of(each.metric).add(sample)
            if group and by_user:
                by_user.update(fields)
            if on_progress:
                on_progress(load.text_bytes * state_of(batch).native.step_len() / load.records)

        waiting_since = perf_counter()
        with closing(stream_passes(dataset, pass_rows, start)) as passes:
            for _ in passes:
                began, keys, load = perf_counter(), self.box.table.total_len(), dataset.load_report
                self._records_learned += load.records if learn else 0
                size = batch_size or self._recipe.batch_size(self._records_learned)
                plan = Plan(learn, learn, self._optimizer if learn else None, is_by_trainer=True)
                bad_records = BadRecords(
                    max_share=settings.max_bad_share if settings.skip_bad_lines else None,
                    advises=True,
                    earlier_lines=totals.sums["records"] + totals.sums["skipped_lines"],
                    earlier_skipped=totals.sums["skipped_lines"],
                )
                options = Options(batch_size=size, on_batch=count)
                report = sweep(self.model, dataset, plan, options, bad_records)
                bad_records.end_sweep(self._engine.ranks, load.records)
                end_any_pass(dataset)
                figures = {
                    "records": load.records - bad_records.skipped_lines,
                    "new_keys": self.box.table.total_len() - keys,
                    "skipped_lines": load.skipped_lines + bad_records.skipped_lines,
                    "skipped_batches": bad_records.skipped_batches,
                    "skipped_records": report.skipped_records,
                    "parse_seconds": load.parse_seconds,
                    "feed_seconds": load.feed_seconds,
                    "wait_seconds": began - waiting_since,
                    "compute_seconds": perf_counter() - began,
                }
                for each in counted:
                    each.add(figures, load.skipped_examples + bad_records.examples)
                if on_pass:
                    on_pass(latest)
                waiting_since = perf_counter()

    def _settings_of(self, dataset: BoxPSDataset) -> ReadSettings:
        """Also makes the dataset read this model's label, and check it line by line."""
        reading = loader_of(dataset).options.reading
        reading.label, reading.needs_label = reading.label or self._label, True
        settings = loader_of(dataset).read_settings()
        if settings.label is None:
            raise ValueError("training and testing need labels, and the dataset is unlabelled")
        if self._model is not None and settings.label != self._label:
            raise ValueError(f"the model's label is {self._label!r}, and not {settings.label!r}")
        self._label = settings.label
        return settings

    def _tensors(self, with_optimizer: bool = True) -> dict[str, Any]:
        model: Any = self.model
        if self._recipe.network is None:
            return dict(model.state_dict())
        from boxps.torch import state_tensors

        return dict(state_tensors(model, self._optimizer if with_optimizer else None))

    def _extras(
        self, tensors: Mapping[str, Any], metadata: Mapping[str, Any] | None, **more: Any
    ) -> Extras:
        notes = {"model": self._name, "label": self._label, "records": self._records_learned}
        return checkpoints.extras_for(self._engine, tensors, metadata, notes | more)

    def _restore(self, commit: Commit) -> Tensors:
        """Loads the table, and the dense model too if a trainer has saved one."""
        notes = commit.notes["trainer"]
        if notes is not None and notes["model"] != self._name:
            raise CheckpointError(f"{commit.path}: the model is {notes['model']}, not {self._name}")
        tensors = checkpoints.load(self._engine, commit).tensors
        if notes is not None:
            self._restore_dense(notes, tensors)
        return tensors

    def _restore_dense(self, notes: dict[str, Any], tensors: Tensors) -> None:
        self._label = notes["label"]
        self._build(self.dataset())
        self._records_learned = notes["records"]
        model: Any = self.model
        if self._recipe.network is None:
            model.load_state_dict(tensors)
        else:
            from boxps.torch import load_state

            load_state(tensors, model, self._optimizer)

    def _build(self, dataset: BoxPSDataset) -> None:
        label = str(self._label)
        if self._recipe.network is None:
            self._model = FactorizationMachine(label=label)
        else:
            from boxps.torch._models import ready_to_train

            self._model, self._optimizer = ready_to_train(self._recipe.network, dataset, label)


def _with_predictions(
    batch: Batch, fields: dict[str, Any], bad_records: BadRecords
) -> dict[str, Any]:
    """A metric's fields, of only those records whose prediction is a number."""
    is_unscored = np.isnan(read_floats(fields, "pred"))
    bad_records.note_unscored(batch, is_unscored)
    return {
        name: (read_ids if name == "user" else read_floats)(fields, name)[~is_unscored]
        for name in fields
    }
