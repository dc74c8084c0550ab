"""`Trainer`: a ready-made model with its settings, trained on files pass by pass."""

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, closing
from typing import Any, Self

from boxps import _arguments, _saving
from boxps._data.fs.paths import AnyPath
from boxps._data.placement import Placement
from boxps._distributed.launch import find_ranks
from boxps._engine import checkpoints
from boxps._engine.checkpoints import Destination
from boxps._engine.job_folders import for_own_save
from boxps._engine.stored_tables import stored_tables
from boxps._model import any_model, defaults
from boxps._model.instance import ModelInstance, stored_placement
from boxps._model.registry import spec_named
from boxps._model.steps import Model, Stepper, SweepContext
from boxps._saving import Commit
from boxps._slot import DEFAULT_TABLE
from boxps._stored_config import from_stored
from boxps._table_spec import resolve
from boxps.dataset import BoxPSDataset
from boxps.errors import CheckpointError
from boxps.trainer._loop.passes import OnProgress, evaluate, train_passes
from boxps.trainer._results import Result, Totals
from boxps.wrapper import BoxWrapper


class Trainer:
    """A ready-made model, with a wrapper of its own in `box`. Make its datasets on that wrapper.

    The model uses every embedded slot and every dense float slot.

    Args:
        model: `"lr"` for logistic regression, or `"fm"` for a factorization machine. With torch,
            also `"dnn"`, `"deepfm"` or `"dcn"`.
        label: The column or slot that holds 0 or 1. By default the dataset's, or else `label`.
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
    """

    def __init__(
        self,
        model: str = "lr",
        *,
        label: str | None = None,
        dim: int | Mapping[str, int] | None = None,
        share: Mapping[str, str] | None = None,
        keep_last: Mapping[str, int] | None = None,
        device: str = "cpu",
        threads: int | None = None,
        seed: int = 0,
        config: Mapping[str, Any] | None = None,
        sharded: bool | None = None,
    ) -> None:
        spec = spec_named(model)
        self._model_instance = ModelInstance(
            spec,
            Placement.of(spec.dim, dim, share, keep_last),
            label=None if label is None else _arguments.instance("label", label, str),
            device=device,
            threads=threads,
            seed=seed,
            config=config,
            sharded=sharded,
        )
        self.box = self._model_instance.box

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
            spec = spec_named(notes["model"])
            # A subclass need not take the keywords that its models do not use.
            placed = stored_placement(spec, notes).options(spec.dim)
            trainer = cls(
                spec.name,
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

    def save(self, dir: AnyPath, *, metadata: Mapping[str, Any] | None = None) -> str:
        """As `box.save`, with the dense model and its optimizer. `on_pass` may call it."""
        model = self._model_instance
        extras = model.extras(model.tensors(), metadata)
        with for_own_save(dir, model.engine.ranks) as folder:
            written = checkpoints.save(model.engine, Destination(folder, extras))
        return _saving.report("checkpoint", dir, written)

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
        dataset: BoxPSDataset,
        *,
        pass_rows: int = defaults.PASS_ROWS,
        batch_size: int | None = None,
        on_pass: Callable[[Result], None] | None = None,
        _on_progress: OnProgress | None = None,
    ) -> Result:
        """Streams the dataset's files once, and learns from them.

        Args:
            dataset: Its files, format and slots are used; it is left empty.
            pass_rows: Records in a pass.
            batch_size: By default it grows from 16 to 4096 with the number of records.
            on_pass: Called with the figures of each pass, once it has ended.
        """
        ranks = self._model_instance.engine.ranks
        totals = Totals(ranks)
        pass_totals = Totals(ranks) if on_pass else None
        passes = train_passes(
            self._model_instance,
            dataset,
            totals,
            pass_totals,
            pass_rows=pass_rows,
            batch_size=batch_size,
            on_progress=_on_progress,
            stepping=self._stepping,
        )
        with closing(passes):
            for _ in passes:
                if on_pass and pass_totals:
                    on_pass(pass_totals.take())
        return totals.take()

    def evaluate(self, dataset: BoxPSDataset, *, pass_rows: int = defaults.PASS_ROWS) -> Result:
        """As `fit`, but only scores. Neither the model nor its table changes."""
        return evaluate(self._model_instance, dataset, pass_rows, None, self._stepping).take()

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
