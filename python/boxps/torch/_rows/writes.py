"""Notices writes that were meant for a table's rows, and that cannot reach them.

An average of weights, such as an EMA, writes to a model's parameters or to the tensors of its
`state_dict`. The rows are neither, so they would stay as they were when the model was copied.
"""

import math
import warnings

import torch
from torch import Tensor, nn

from boxps.torch._paddlebox import version_of


class WriteWatch:
    def __init__(self, anchor: nn.Parameter) -> None:
        self._anchor = anchor
        self._is_copy = False
        self._has_warned = False
        # By prefix, what counts the writes to the `weight` of the latest `state_dict`.
        self._counters: dict[str, Tensor] = {}

    def reset(self, *, is_copy: bool | None = None) -> None:
        """A copy's anchor is -0.0: equal to the original's, but any mixture of the two is +0.0."""
        self._is_copy = self._is_copy if is_copy is None else is_copy
        self._counters.clear()
        with torch.inference_mode(self._anchor.is_inference()):
            self._anchor.data.fill_(-0.0 if self._is_copy else 0.0)

    def watch(self, prefix: str, weight: Tensor) -> None:
        # It shares the tensor's version, and lets go of its memory.
        counter = self._counters[prefix] = weight.detach()
        counter.data = weight.new_empty(0)

    def check(self) -> None:
        if self._has_warned:
            return
        value = self._anchor.tolist()[0]
        is_mixed = value != 0 or (self._is_copy and math.copysign(1, value) > 0)
        if is_mixed or any(map(version_of, list(self._counters.values()))):
            self._has_warned = True
            warnings.warn(
                "the parameters or the state_dict() of a boxps.nn module were written to, as by an "
                "EMA or an initializer, but its rows have not changed; to give it other rows, call "
                "its load_state_dict(), such as with the state of the module that is trained",
                RuntimeWarning,
                stacklevel=1,
            )
