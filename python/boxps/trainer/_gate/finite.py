"""Finds the dense tensors that are not finite.

Rows need no check: a push and an import refuse such values, and float16 rows saturate.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from boxps._model.instance import ModelInstance


class FiniteCheck:
    """Make it before the model trains. What is infinite by then, and is never learned, may stay."""

    def __init__(self, model: ModelInstance) -> None:
        self._model = model
        self._masks: dict[str, Any] = {}
        if hasattr(network := model.dense.model, "named_parameters"):
            parameters = network.named_parameters(remove_duplicate=False)
            learned = {f"model.{name}" for name, it in parameters if it.requires_grad}
            self._masks = {
                name: is_bad & ~is_nan
                for name, is_bad, is_nan in self._not_finite(with_optimizer=False)
                if name not in learned
            }

    def failures(self) -> list[str]:
        """The names of the tensors."""
        names = []
        for name, is_bad, is_nan in self._not_finite(with_optimizer=True):
            mask = self._masks.get(name)
            if mask is None or mask.shape != is_bad.shape or (is_nan | is_bad & ~mask).any():
                names.append(name)
        return names

    def _not_finite(self, with_optimizer: bool) -> Iterator[tuple[str, Any, Any]]:
        for name, tensor in self._model.tensors(with_optimizer=with_optimizer).items():
            if isinstance(tensor, np.ndarray):
                if not (is_finite := np.isfinite(tensor)).all():
                    yield name, ~is_finite, np.isnan(tensor)
            elif hasattr(tensor, "isfinite") and tensor.is_floating_point():
                # It has no `isfinite` for 8 bits.
                wide = tensor if tensor.element_size() > 1 else tensor.float()
                if not (is_finite := wide.isfinite()).all():
                    yield name, ~is_finite.cpu().numpy(), wide.isnan().cpu().numpy()
