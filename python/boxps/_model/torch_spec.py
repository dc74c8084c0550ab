"""The spec of a torch network. Its methods import torch, so that `import boxps` does not."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from boxps import _arguments
from boxps._model import torch_transfer
from boxps._model.slot_changes import SlotChanges
from boxps._model.spec import DenseModel, ModelSpec
from boxps._model.steps import Stepper, SweepContext
from boxps._saving import Tensors
from boxps.dataset import BoxPSDataset
from boxps.wrapper import BoxWrapper


@dataclass(frozen=True)
class TorchSpec(ModelSpec):
    # The name under which `boxps.torch` exports the network. Naming the class would import torch.
    class_name: str

    is_servable = False
    has_only_pairs = False

    def check_installed(self) -> None:
        import boxps.torch  # noqa: F401

    def limit_threads(self, threads: int) -> None:
        import torch

        # Left alone, torch ignores a container's quota of cores.
        torch.set_num_threads(threads)

    def build(self, dataset: BoxPSDataset, label: str) -> DenseModel:
        return self._build(dataset, label, None)

    def restore(self, dataset: BoxPSDataset, label: str, tensors: Tensors) -> DenseModel:
        dense = self._build(dataset, label, torch_transfer.projected_width(tensors))
        self.load_tensors(dense, tensors)
        return dense

    def inherit(
        self, dataset: BoxPSDataset, label: str, tensors: Tensors, changes: SlotChanges
    ) -> DenseModel:
        projected_width = torch_transfer.projected_width(tensors)
        if projected_width is None and any(map(changes.reads_old_rows, changes.added())):
            # Only a projection can keep such a slot out of the pairs until it has learned.
            projected_width = 0
        dense = self._build(dataset, label, projected_width)
        fresh = self.to_tensors(dense, with_optimizer=True)
        arrays = {name: _arguments.array(tensor) for name, tensor in fresh.items()}
        parameters = [f"model.{name}" for name, _ in dense.model.named_parameters()]
        self.load_tensors(dense, torch_transfer.fit_tensors(tensors, arrays, parameters, changes))
        return dense

    def stepping(
        self, dense: DenseModel, box: BoxWrapper, context: SweepContext
    ) -> AbstractContextManager[Stepper]:
        from boxps._model.torch_sweep import torch_stepping

        optimizer = dense.optimizer if context.is_training else None
        return torch_stepping(dense.model, optimizer, box, context)

    def to_tensors(self, dense: DenseModel, *, with_optimizer: bool) -> dict[str, Any]:
        from boxps.torch import state_tensors

        return dict(state_tensors(dense.model, dense.optimizer if with_optimizer else None))

    def load_tensors(self, dense: DenseModel, tensors: Tensors) -> None:
        from boxps.torch import load_state

        load_state(tensors, dense.model, dense.optimizer)

    def _build(self, dataset: BoxPSDataset, label: str, projected_width: int | None) -> DenseModel:
        import boxps.torch
        from boxps.torch._models import ready_to_train

        network = getattr(boxps.torch, self.class_name)
        return DenseModel(*ready_to_train(network, dataset, label, projected_width))
