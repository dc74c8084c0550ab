"""The spec of a torch network. Its methods import torch, so that `import boxps` does not."""

import copy
import inspect
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boxps import _arguments
from boxps._container import threads_within_quota
from boxps._dataset.loader import loader_of
from boxps._engine.engine import engine_of
from boxps._model import defaults, torch_transfer
from boxps._model.precision import FP32, checked_precision
from boxps._model.slot_changes import SlotChanges
from boxps._model.spec import DenseModel, ModelSpec, StoredModel
from boxps._model.steps import Stepper, SweepContext
from boxps._model.torch_transfer import Recipe
from boxps._saving import Tensors
from boxps.dataset import BoxPSDataset
from boxps.errors import CheckpointError
from boxps.wrapper import BoxWrapper


@dataclass(frozen=True)
class TorchSpec(ModelSpec):
    """A torch class that is made as `network(dataset, **options)`."""

    # A ready-made one goes by its name in `boxps.torch`, since naming the class would import torch.
    network: type | str
    options: Mapping[str, Any] = field(default_factory=dict)

    is_servable = False
    has_only_pairs = False

    @property
    def is_own(self) -> bool:
        return not isinstance(self.network, str)

    def with_options(self, options: Mapping[str, Any]) -> ModelSpec:
        if "label" in options and not self.is_own:
            raise ValueError(f"{self.name} gets its label from --label, not from --model-option")
        return replace(self, options=options)

    def with_precision(self, precision: str) -> ModelSpec:
        return replace(self, precision=checked_precision(precision))

    def stored_options(self) -> dict[str, Any]:
        given: dict[str, Any] = {
            "model_options": dict(self.options),
            "learning_rate": self.learning_rate,
            "precision": None if self.precision == FP32 else self.precision,
        }
        return {name: value for name, value in given.items() if value}

    def requires(self, tensors: Mapping[str, Any]) -> list[str]:
        return [] if self.is_own else torch_transfer.required_features(tensors)

    def takes_one_width(self) -> bool:
        """Whether its keyword `hidden` is a number, and not a list."""
        keyword = inspect.signature(self.network_class()).parameters.get("hidden")
        return keyword is not None and (
            isinstance(keyword.default, int) or keyword.annotation is int
        )

    def check_installed(self) -> None:
        network = self.network_class()
        from boxps._model.network import building

        building.check_class(network, self.options, self.learning_rate)

    def limit_threads(self, threads: int) -> None:
        import torch

        # Left alone, torch ignores a container's quota of cores.
        torch.set_num_threads(threads)

    def build(self, dataset: BoxPSDataset, label: str) -> DenseModel:
        return self._build(dataset, label, Recipe(has_curves=not self.is_own))

    def restore(self, dataset: BoxPSDataset, label: str, stored: StoredModel) -> DenseModel:
        dense = self._build(dataset, label, Recipe.of(stored.tensors))
        if dense.description is not None and stored.description is not None:
            self._check_is_same(stored.description, dense.description)
            in_force = {"settings": stored.description["settings"]}
            dense = dense._replace(description={**dense.description, **in_force})
        if not stored.has_optimizer:
            dense = dense._replace(optimizer=None, schedule=None)
        self.load_tensors(dense, stored.tensors)
        return dense

    def inherit(
        self, dataset: BoxPSDataset, label: str, stored: StoredModel, changes: SlotChanges
    ) -> DenseModel:
        if self.is_own:
            return self._inherit_weights(dataset, label, stored, changes)
        dense = self._inherit_ready_made(dataset, label, stored, changes)
        # The optimizer's stored settings would otherwise stay in force.
        for group in dense.optimizer.param_groups:
            group["lr"] = self.learning_rate or defaults.NETWORK_RATE
        return dense

    def _inherit_ready_made(
        self, dataset: BoxPSDataset, label: str, stored: StoredModel, changes: SlotChanges
    ) -> DenseModel:
        # No tensor depends on it.
        if {**stored.options, "dropout": 0} != {**self.options, "dropout": 0}:
            raise CheckpointError(
                f"--init: {self.name} has the options {dict(stored.options)}, and this job has "
                f"{dict(self.options)}"
            )
        if changes.keeps_shape:
            return self.restore(dataset, label, stored)
        tensors = stored.tensors
        dense = self._build(dataset, label, Recipe.of(tensors).after(changes))
        fresh = self.to_tensors(dense, with_optimizer=True)
        arrays = {name: _arguments.array(tensor) for name, tensor in fresh.items()}
        parameters = [f"model.{name}" for name, _ in dense.model.named_parameters()]
        self.load_tensors(dense, torch_transfer.fit_tensors(tensors, arrays, parameters, changes))
        return dense

    @contextmanager
    def stepping(
        self, dense: DenseModel, box: BoxWrapper, context: SweepContext
    ) -> Iterator[Stepper]:
        import torch

        from boxps._model.torch_sweep import torch_stepping

        optimizer = dense.optimizer if context.is_training else None
        threads = engine_of(box).native.threads
        with (
            threads_within_quota(torch.get_num_threads, torch.set_num_threads, threads),
            torch_stepping(dense.model, optimizer, box, context) as stepper,
        ):
            yield stepper

    def shift_bias(self, dense: DenseModel, shifts: NDArray[np.float64]) -> None:
        import torch

        bias = dense.model.last.bias.data
        bias += bias.new_tensor(shifts)
        # Inside a caller's autocast, scoring would still see a cast of the old one.
        torch.clear_autocast_cache()

    def to_tensors(self, dense: DenseModel, *, with_optimizer: bool) -> dict[str, Any]:
        from boxps.torch import state_tensors

        if not with_optimizer:
            return dict(state_tensors(dense.model))
        schedule = {} if dense.schedule is None else dense.schedule.to_tensors()
        return state_tensors(dense.model, dense.optimizer) | schedule

    def load_tensors(self, dense: DenseModel, tensors: Tensors) -> None:
        from boxps.torch import load_state

        load_state(tensors, dense.model, dense.optimizer)
        if dense.schedule is not None:
            dense.schedule.load_tensors(tensors)

    def network_class(self) -> type:
        import boxps.torch

        network = self.network
        return getattr(boxps.torch, network) if isinstance(network, str) else network

    def _build(self, dataset: BoxPSDataset, label: str, recipe: Recipe) -> DenseModel:
        import torch

        from boxps._model.network import building, description
        from boxps.torch import SparseOptimizer
        from boxps.torch._export.batch import Layout
        from boxps.torch._export.keeper import GraphKeeper
        from boxps.torch._models import add_curves, project
        from boxps.torch._randomness import seeded

        loader = loader_of(dataset)
        box = loader.bind()
        settings = loader.read_settings()
        labels = settings.labels or [label]
        options = copy.deepcopy(dict(self.options))
        if not self.is_own:
            options["label"] = labels
        with seeded((box.config.seed,)):
            torch.default_generator.manual_seed(box.config.seed)
            model = self.network_class()(dataset, **options)
            if recipe.projected_width is not None:
                project(model, recipe.projected_width)
            if recipe.has_curves:
                add_curves(model, recipe.dense_fit)
            building.check_module(model)
            building.move(model, box)
            optimizer, schedule = building.optimizers_of(model, self.learning_rate)
        described = description.describe(model, optimizer, schedule) if self.is_own else None
        sparse = SparseOptimizer(box, optimizer, clicks=labels[0])
        graph = GraphKeeper(model, Layout.of(settings, loader.engine, labels))
        return DenseModel(model, sparse, schedule, described, graph)

    def _check_is_same(self, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
        from boxps._model.network import description

        of_tensors = description.tensor_changes(old, new)
        if changes := of_tensors + description.optimizer_changes(old, new):
            keeping = "" if of_tensors else ", with --init to keep what it has learned"
            raise CheckpointError(
                f"{self.name} is not the network that was saved: {description.listed(changes)}. "
                f"Name the class as it was, or train with a new --out{keeping}"
            )
        for change in description.harmless_changes(old, new):
            warnings.warn(f"{self.name} has changed since it was saved: {change}", stacklevel=1)

    def _inherit_weights(
        self, dataset: BoxPSDataset, label: str, stored: StoredModel, changes: SlotChanges
    ) -> DenseModel:
        """The optimizer and scheduler start afresh, which is the way to change them."""
        from boxps._model.network import description
        from boxps.torch import load_state

        if not changes.keeps_shape:
            found = description.listed(changes.describe(None)) or "reordered them"
            raise CheckpointError(
                f"--init cannot tell which weights of {self.name} belong to which column, so it "
                f"needs the same columns and widths, but this job has {found}"
            )
        dense = self._build(dataset, label, Recipe.of(stored.tensors))
        old, new = (one.description or {"tensors": {}} for one in (stored, dense))
        if differences := description.tensor_changes(old, new):
            raise CheckpointError(
                f"--init needs the same tensors in {self.name}, but "
                f"{description.listed(differences)}"
            )
        load_state(stored.tensors, dense.model)
        return dense
