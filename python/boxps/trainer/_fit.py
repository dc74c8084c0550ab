"""`Trainer`: a model with its settings, trained pass by pass on files or a dataframe."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from boxps import _arguments, _saving
from boxps._data.fs.paths import AnyPath
from boxps._data.labels import checked_positive
from boxps._data.placement import Placement
from boxps._data.settings import join_labels
from boxps._dataset.loader import loader_of
from boxps._distributed.launch import find_ranks
from boxps._engine.own_saves import OwnSave
from boxps._engine.stored_tables import stored_tables
from boxps._model import any_model, defaults, registry
from boxps._model.best import BestModel
from boxps._model.instance import ModelInstance, check_is_same_kind, stored_placement
from boxps._model.scoring.passes import labels_of, predict_passes
from boxps._model.scoring.records import as_table
from boxps._model.steps import Model, Stepper, SweepContext
from boxps._saving import Commit
from boxps._slot import DEFAULT_TABLE
from boxps._stored_config import from_stored
from boxps._table_spec import resolve
from boxps.dataset import BoxPSDataset
from boxps.errors import CheckpointError, StateError
from boxps.trainer._loop.epochs import CachedInput, EpochPlan, Epochs, EpochState
from boxps.trainer._loop.passes import OnProgress, evaluate, train_passes
from boxps.trainer._results import Result, Totals
from boxps.wrapper import BoxWrapper


class Trainer:
    """A model, with a wrapper of its own in `box`. Make its datasets on that wrapper.

    A ready-made model uses every embedded slot and every dense float slot.

    Args:
        model: `"lr"` for logistic regression, or `"fm"` for a factorization machine. With torch,
            also `"dnn"`, `"deepfm"` or `"dcn"`, or a network of your own: its class, or
            `"din.py:DIN"`. `docs/guide/own-network.md` says what that must do.
        model_options: Keywords for a network's class. Checkpoints store them, as JSON.
        hidden: With `dropout`, the same as that keyword in `model_options`.
        learning_rate: For a network, that of Adam, 0.001 by default. For `lr` and `fm`, that of
            the keys' weights, 0.1 by default; their vectors' is 0.3 times that.
        precision: For a network, as for `train_from_dataset`. It scores in float32 either way.
        label: The column or slot that holds 0 or 1. By default the dataset's, or else `label`. A
            network also takes a list of them.
        positive: The labels that count as 1, as for a dataset's `set_columns`.
        dim: The width of the vectors, 8 by default. A network also takes widths by column, such as
            `{"*": 8, "user": 32}`, and keeps each other width in a table such as `"dim32"`.
        share: For a column such as a history, the column whose rows it reads. It counts no shows.
        keep_last: For a column of lists, how many of a record's last values are read.
        device: As for `BoxWrapper`.
        threads: As for `BoxWrapper`.
        seed: As for `Config`. It also seeds a network's initial weights.
        config: Keywords of `Config`, in place of the model's own, such as a `memory_limit`.
            They are for all its tables.
        sharded: As for `BoxWrapper`.
        cuda_graph: As for `train_from_dataset`.
        negative_rate: The share of the negatives that the logs kept. `predict`, a server and the
            weighted figures then are those of the real traffic.
    """

    def __init__(
        self,
        model: str | type = "lr",
        *,
        model_options: Mapping[str, Any] | None = None,
        hidden: Sequence[int] | None = None,
        learning_rate: float | None = None,
        dropout: float | None = None,
        precision: str = "fp32",
        label: str | Sequence[str] | None = None,
        positive: str | float | Sequence[str | float] = (),
        dim: int | Mapping[str, int] | None = None,
        share: Mapping[str, str] | None = None,
        keep_last: Mapping[str, int] | None = None,
        device: str = "cpu",
        threads: int | None = None,
        seed: int = 0,
        config: Mapping[str, Any] | None = None,
        sharded: bool | None = None,
        cuda_graph: bool | None = None,
        negative_rate: float | None = None,
    ) -> None:
        spec = registry.spec_of(model, model_options)
        spec = registry.with_settings(spec, hidden, dropout, learning_rate).with_precision(
            precision
        )
        self._model_instance = ModelInstance(
            spec,
            Placement.of(spec.dim, dim, share, keep_last),
            label=None if label is None else join_labels(label),
            positive=checked_positive(positive),
            device=device,
            threads=threads,
            seed=seed,
            config=config,
            sharded=sharded,
            cuda_graph=cuda_graph,
            negative_rate=negative_rate,
        )
        self.box = self._model_instance.box

    @classmethod
    def load(
        cls,
        dir: AnyPath,
        *,
        model: str | type | None = None,
        device: str = "cpu",
        threads: int | None = None,
        config: Mapping[str, Any] | None = None,
        sharded: bool | None = None,
        cuda_graph: bool | None = None,
        precision: str | None = None,
    ) -> Self:
        """The trainer that `save`, or a job, has left in the folder. `config` amends its own.

        It runs no code that the folder names, so a network of your own must be given as `model`.
        It goes on in the `precision` that it was saved with, unless another is given.
        """
        named = None if model is None else registry.resolve(model)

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
            stored = registry.stored_model(commit, named)
            spec = registry.spec_of(stored, None)
            check_is_same_kind(spec, commit)
            # A subclass need not take the keywords that its models do not use.
            placed = stored_placement(spec, notes).options(spec.dim)
            keywords = ("model_options", "learning_rate", "negative_rate", "precision")
            placed |= {it: notes[it] for it in keywords if it in notes}
            placed |= {} if cuda_graph is None else {"cuda_graph": cuda_graph}
            placed |= {} if precision is None else {"precision": precision}
            trainer = cls(
                stored,
                **placed,
                device=device,
                threads=threads,
                config=settings,
                sharded=sharded,
            )
            # `set_learning_rate` may have given a table rates of its own.
            engine = trainer._model_instance.engine
            others = stored_tables(commit, for_all=config).tables
            engine.set_configs(
                {
                    name: it.config
                    for name, it in resolve(engine.settings[DEFAULT_TABLE], others).items()
                }
            )
            trainer._model_instance.restore(commit)
            trainer._model_instance.origin = commit
            return trainer

        loaded: Self = _saving.read_latest(dir, restore, find_ranks(sharded))
        return loaded

    def save(
        self, dir: AnyPath, *, metadata: Mapping[str, Any] | None = None, wait: bool = True
    ) -> str:
        """As `box.save`, with the dense model and its optimizer. `on_pass` may call it."""
        model = self._model_instance
        extras = model.extras(model.tensors(), metadata)
        return OwnSave(checkpoint=dir).run(model.engine, extras, wait)

    def dataset(self) -> BoxPSDataset:
        """A new dataset on `box`, with the format and slots that the model was trained on."""
        return self._model_instance.dataset()

    @property
    def model(self) -> Model:
        """For `infer_from_dataset` or `slot_importance`. It takes its shape from the first data."""
        model: Model = self._model_instance.dense.model
        return model

    def fit(
        self,
        dataset: BoxPSDataset | Any,
        *,
        pass_rows: int = defaults.PASS_ROWS,
        batch_size: int | None = None,
        on_pass: Callable[[Result], None] | None = None,
        valid: BoxPSDataset | float | Any = None,
        epochs: int = 1,
        shuffle: bool = False,
        _on_progress: OnProgress | None = None,
    ) -> Result:
        """Streams the dataset's files, and learns from them.

        Args:
            dataset: Its files, format and slots are used; it is left empty. Or a pandas, Polars or
                Arrow table, whose columns of floats are dense and whose others are categories.
            pass_rows: Records in a pass.
            batch_size: By default it grows from 16 to 4096 with the number of records.
            on_pass: Called with the figures of each pass, once it has ended.
            valid: A dataset or table to score after each epoch, or the share of the records to hold
                out for that. Training then stops after three epochs in a row that do not improve
                its AUC, and goes back to the best model.
            epochs: The most sweeps over the records, which are parsed only once.
            shuffle: Whether each epoch has all records in a new order, which follows from `seed`.
        """
        model = self._model_instance
        plan = EpochPlan.of(epochs, shuffle, valid)
        dataset = self._as_dataset(dataset, is_training=True)
        totals = Totals(model.engine.ranks)
        pass_totals = Totals(model.engine.ranks) if on_pass else None
        if not plan.needs_cache:
            passes = train_passes(
                model,
                dataset,
                totals,
                pass_totals,
                pass_rows,
                batch_size=batch_size,
                on_progress=_on_progress,
                stepping=self._stepping,
            )
            with closing(passes):
                for _ in passes:
                    if on_pass and pass_totals:
                        on_pass(pass_totals.take())
            return totals.take()
        as_valid = partial(self._as_dataset, valid, is_training=False)
        data = CachedInput.read(model, dataset, plan, pass_rows, as_valid)
        state = EpochState(True, model.records_learned)
        ends = Epochs(model, dataset, data, plan, state, batch_size, self._stepping).passes(
            totals, pass_totals, lambda _: nullcontext(_on_progress)
        )
        with closing(BestModel(model)) as best, closing(ends):
            for ended in ends:
                if state.needs_keeping:
                    best.keep()
                if on_pass and pass_totals:
                    on_pass(ended.add_to(pass_totals.take()))
            if not state.is_at_best:
                best.go_back()
        return state.add_to(totals.take())

    def evaluate(
        self, dataset: BoxPSDataset | Any, *, pass_rows: int = defaults.PASS_ROWS
    ) -> Result:
        """As `fit`, but only scores. Neither the model nor its table changes."""
        dataset = self._as_dataset(dataset, is_training=False)
        return evaluate(self._model_instance, dataset, pass_rows, None, self._stepping).take()

    def predict(
        self, dataset: BoxPSDataset | Any, *, pass_rows: int = defaults.PASS_ROWS
    ) -> NDArray[np.float32]:
        """Each record's probability, in order: [records], or with several labels [records, labels].

        The dataset or table need not have the labels. Neither the model nor its table changes.
        """
        model = self._model_instance
        if not model.is_built:
            raise StateError("the trainer has no model yet; call fit() first")
        if not model.engine.ranks.is_alone:
            raise StateError(
                "predict() runs in one process; save(), and then Trainer.load(..., sharded=False)"
            )
        dataset = self._as_dataset(dataset, is_training=False)
        if _arguments.instance("dataset", dataset, BoxPSDataset).box is not model.box:
            raise ValueError("the dataset must be made with BoxPSDataset(trainer.box)")
        labels = labels_of(model)
        none = np.empty((0, len(labels)) if labels[1:] else 0, np.float32)
        with model.testing():
            batches = predict_passes(model, dataset, pass_rows, self._stepping)
            return np.concatenate([none, *batches])

    def _as_dataset(self, data: Any, *, is_training: bool) -> Any:
        """A table gets the roles that the model has. Anything else is left to later checks."""
        if not any(hasattr(data, name) for name in ("__arrow_c_stream__", "iloc")):
            return data
        from boxps._data.sources.frames import ArrowSource

        dataset = self._model_instance.dataset()
        options = loader_of(dataset).options
        options.source = source = ArrowSource(data)
        if not options.reading.slots:
            options.reading.dense = source.float_columns()
        elif not is_training:
            options.reading = as_table(options.reading)
        return dataset

    def __copy__(self) -> Self:
        """A copy shares the table and the dense model."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _model_instance=copy.copy(self._model_instance))
        return twin

    def _stepping(self, box: BoxWrapper, context: SweepContext) -> AbstractContextManager[Stepper]:
        """A subclass may override `model`, such as to compile it."""
        dense = self._model_instance.dense
        if (model := self.model) is dense.model:
            return self._model_instance.stepping(box, context)
        return any_model.stepping(
            model, dense.optimizer if context.is_training else None, box, context
        )


def instance_of(trainer: Trainer) -> ModelInstance:
    return trainer._model_instance  # noqa: SLF001  The package's one way in.
