"""The model that runs entirely in Rust and needs no torch: its class, stepper and spec."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boxps import _arguments, _core
from boxps._batch import Batch, state_of
from boxps._data.placement import Placement
from boxps._dataset.dense_fit import KNOTS, DenseFit
from boxps._dataset.loader import loader_of
from boxps._distributed.operations import Op
from boxps._engine.engine import engine_of
from boxps._model import builtin_tensors, defaults
from boxps._model.slot_changes import SlotChanges, inputs_of
from boxps._model.spec import DenseModel, ModelSpec, StoredModel
from boxps._model.steps import (
    MAX_QUEUED,
    Scores,
    Stepper,
    StepQueue,
    SweepContext,
    Wanted,
    warn_of_no_graph,
)
from boxps._saving import Tensors
from boxps.config import Config
from boxps.dataset import BoxPSDataset
from boxps.errors import DataError
from boxps.wrapper import BoxWrapper


class FactorizationMachine:
    """A model for `train_from_dataset`. On a wrapper without vectors it is logistic regression.

    It uses every embedded slot and every dense float slot, and has its own dense optimizer. Its
    outputs are `pred` and, if the records have their label, `loss`.

    Args:
        label: The name of a slot with `dense=1` that holds 0 or 1.
    """

    def __init__(self, *, label: str = "label") -> None:
        self._label = _arguments.instance("label", label, str)
        self._native = _core.Model(label)
        # Only a trainer's model has these, and one that has loaded such a model's tensors.
        self._dense_fit: DenseFit | None = None
        self._passes = _core.PassWatch()

    def __call__(self, batch: Batch) -> dict[str, Any]:
        """Scores the batch, and learns nothing."""
        stepper = self._stepper(SweepContext(), checks_pass=False)
        return stepper.step(_arguments.instance("batch", batch, Batch)) or {}

    def state_dict(self) -> Tensors:
        """All that it has learned outside the table, as `tensors` for `box.save`."""
        state = self._native.state()
        tensors: Tensors = {
            "scalars": np.array(state.scalars),
            "features": np.array(state.features).reshape(-1, 4),
            "slot_means": np.array(state.means, np.float32),
        }
        if state.missed:
            tensors["feature_starts"] = np.array(state.missed)
        if state.inner_pairs:
            tensors["inner_pairs"] = np.array(state.inner_pairs, np.float32)
        if self._dense_fit is not None:
            tensors |= {name: array.copy() for name, array in self._dense_fit._asdict().items()}
            learned = np.array(state.curves[3])
            tensors["curves"] = learned.reshape(-1, KNOTS, builtin_tensors.KNOT_NUMBERS)
        return tensors

    def load_state_dict(self, tensors: Mapping[str, Any]) -> None:
        """Takes what `state_dict` gave. Other tensors are ignored."""
        names = ["scalars", "features", "slot_means"]
        if "fences" in tensors:
            names += [*DenseFit._fields, "curves"]
        if missing := [name for name in names if name not in tensors]:
            raise ValueError(
                f"these are not the built-in model's tensors: they lack {missing[0]!r}"
            )

        def listed(name: str) -> Any:
            return np.ravel(tensors.get(name, ())).tolist()

        self._native.restore(
            listed("scalars"),
            listed("features"),
            listed("slot_means"),
            listed("feature_starts"),
            (listed("fences"), listed("curve_columns"), listed("knots"), listed("curves")),
            listed("inner_pairs"),
        )
        self._dense_fit = DenseFit.from_tensors(tensors)

    def _follow_pass(self, batch: Batch) -> None:
        """Comes before each step that learns. All ranks call it."""
        native = state_of(batch).native
        if (records := self._passes.records_if_new(native)) is not None:
            tensors = self.state_dict()
            cells = self._native.feature_cells(native)
            if changed := builtin_tensors.fitted_to_pass(tensors, batch, records, cells):
                self.load_state_dict(tensors | changed)

    def _stepper(self, context: SweepContext, *, checks_pass: bool) -> "_BuiltInStepper":
        return _BuiltInStepper(self._native, self._label, self._follow_pass, context, checks_pass)


def native_of(model: FactorizationMachine) -> _core.Model:
    return model._native  # noqa: SLF001  The package's one way in.


def builtin_stepping(
    model: FactorizationMachine, box: BoxWrapper, context: SweepContext
) -> AbstractContextManager[Stepper]:
    has_other_ranks = not engine_of(box).ranks.is_alone
    stepper = model._stepper(context, checks_pass=has_other_ranks)  # noqa: SLF001  It is not public.
    return nullcontext(stepper)


@dataclass(frozen=True)
class BuiltInSpec(ModelSpec):
    is_servable = True
    has_only_pairs = True

    def fit_placement(self, placement: Placement) -> Placement:
        if self.dim == 0 and (placement.dim or placement.widths):
            message = f"{self.name} has no vectors, so --dim has no effect; choose another --model"
            warnings.warn(message, stacklevel=1)
            return replace(placement, dim=0, widths={})
        if other := [name for name, width in placement.widths.items() if width != placement.dim]:
            raise ValueError(
                f"{self.name} multiplies the slots' vectors, so they need one width, but --dim "
                f"gives {other[0]!r} {placement.widths[other[0]]} and the others {placement.dim}; "
                "deepfm, dcn and dnn take mixed widths"
            )
        return placement

    def check_labels(self, labels: list[str]) -> None:
        if labels[1:]:
            raise ValueError(
                f"{self.name} predicts one label, and not all of {', '.join(labels)}; dnn, deepfm "
                "and dcn have a head for each"
            )

    def requires(self, tensors: Mapping[str, Any]) -> list[str]:
        return builtin_tensors.required_features(tensors)

    def config(self, seed: int, given: Mapping[str, Any]) -> Config:
        """The user's rate also wins over that of a rule which is given, as a tuned job's is."""
        config = replace(defaults.config(seed, self.learning_rate), **given)
        if self.learning_rate is None:
            return config
        rule = replace(config.optimizer, learning_rate=self.learning_rate)
        return replace(config, optimizer=rule)

    def check_installed(self) -> None:
        """It needs no other library."""

    def limit_threads(self, threads: int) -> None:
        """It runs on its wrapper's threads."""

    def build(self, dataset: BoxPSDataset, label: str) -> DenseModel:
        loader = loader_of(dataset)
        widths = {name: table.width for name, table in loader.engine.settings.items()}
        model = FactorizationMachine(label=label)
        added = builtin_tensors.new(inputs_of(loader.read_settings(), widths))
        model.load_state_dict(model.state_dict() | added)
        return DenseModel(model)

    def inherit(
        self, dataset: BoxPSDataset, label: str, stored: StoredModel, changes: SlotChanges
    ) -> DenseModel:
        if changes.keeps_shape:
            return self.restore(dataset, label, stored)
        if not stored.tensors["scalars"][1]:
            return self.build(dataset, label)
        fitted = builtin_tensors.for_slots(stored.tensors, changes)
        return self.restore(dataset, label, StoredModel(fitted))

    def stepping(
        self, dense: DenseModel, box: BoxWrapper, context: SweepContext
    ) -> AbstractContextManager[Stepper]:
        return builtin_stepping(dense.model, box, context)

    def shift_bias(self, dense: DenseModel, shifts: NDArray[np.float64]) -> None:
        tensors = dense.model.state_dict()
        tensors["scalars"][0] += shifts[0]
        dense.model.load_state_dict(tensors)

    def to_tensors(self, dense: DenseModel, *, with_optimizer: bool) -> Tensors:
        """Its optimizer's state is in the same tensors as its weights, so it is always there."""
        return dict(dense.model.state_dict())

    def load_tensors(self, dense: DenseModel, tensors: Tensors) -> None:
        dense.model.load_state_dict(tensors)


@dataclass
class _BuiltInStepper:
    native: _core.Model
    label: str
    follow_pass: Callable[[Batch], None]
    context: SweepContext
    # A rank that met a bad label in a step would leave the others waiting. So all ranks check
    # their entire pass before the first step,
    checks_pass: bool
    # and if that has a bad record which the trainer may skip, each batch before its step.
    checks_batches: bool = False
    # One record can spoil the others' gradients, through the running means of the slots.
    mixes_records = True

    def step(self, batch: Batch) -> dict[str, Any] | None:
        context = self.context
        if self.checks_pass or self.checks_batches:
            self._check(batch)
        if context.is_training:
            self.follow_pass(batch)
        state = state_of(batch)
        scored = self.native.step(
            state.engine.native, state.native, context.is_training, context.update_sparse
        )
        context.clock.charge("step")
        if scored is None:
            return None
        if self.label not in batch:
            return {"pred": scored.predictions}
        loss = np.float64(scored.loss)
        return {self.label: scored.labels, "pred": scored.predictions, "loss": loss}

    def parameters(self) -> dict[str, Any]:
        dense = self.native.dense_parameters()
        return {"bias": np.array([dense.bias]), "weight": np.array(dense.weights)}

    def can_count(self, batch: Batch, outputs: Mapping[str, Any], scores: Scores) -> bool:
        return scores == ("pred", self.label)

    def open_queue(
        self, batch: Batch, outputs: Mapping[str, Any], wanted: Wanted
    ) -> StepQueue | None:
        context = self.context
        if context.cuda_graph:
            warn_of_no_graph("the built-in model is no torch model, and takes few launches")
        state = state_of(batch)
        steps = self.native.queue(
            state.engine.native,
            state.native,
            context.is_training,
            context.update_sparse,
            MAX_QUEUED,
        )
        if steps is None:
            return None
        return _BuiltInQueue(
            self.native, steps, state.engine.native, wanted, "loss" in outputs, context
        )

    def _check(self, batch: Batch) -> None:
        state = state_of(batch)
        ranks = state.engine.ranks
        learn = self.context.is_training
        if self.checks_pass:
            self.checks_pass = False
            try:
                ranks.all_or_error(
                    Op.CHECK_LABELS, lambda: self.native.check_pass(state.native, learn)
                )
            except DataError:
                if not self.context.retries_bad_steps:
                    raise
                self.checks_batches = True
        if self.checks_batches:
            ranks.all_or_error(
                Op.CHECK_LABELS, lambda: self.native.check_batch(state.native, learn)
            )


@dataclass
class _BuiltInQueue:
    model: _core.Model
    steps: _core.QueuedSteps
    wrapper: _core.BoxWrapper
    wanted: Wanted
    has_loss: bool
    context: SweepContext
    sizes: list[int] = field(default_factory=list)

    def add(self, batch: Batch) -> bool:
        self.steps.add(self.wrapper, state_of(batch).native, len(self.wanted.histograms))
        self.sizes.append(len(batch))
        self.context.clock.charge("step")
        return True

    def wait(self) -> list[dict[str, Any]]:
        if not self.sizes:
            return []
        sizes, self.sizes = self.sizes, []
        losses, scored = self.model.wait_for(self.wrapper, self.steps, "pred" in self.wanted.kept)
        pairs = zip(losses, np.split(scored, np.cumsum(sizes)), strict=False)
        return [{"pred": pred} | ({"loss": loss} if self.has_loss else {}) for loss, pred in pairs]
