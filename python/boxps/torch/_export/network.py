"""Runs a network as a function of its inputs and weights, and leaves no trace on it."""

import copy
import random
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from boxps import _arguments
from boxps._distributed.solo import is_exporting
from boxps._graph.stored import GraphInput
from boxps._saving import Tensors
from boxps.torch._export.batch import GraphBatch, Layout, UnsupportedError
from boxps.torch._export.made_up import MadeUp
from boxps.torch._export.watches import HostReadWatch
from boxps.torch._randomness import seeded
from boxps.torch._state import MODEL_PREFIX

_GENERATORS = torch.Generator, np.random.Generator, np.random.RandomState, random.Random


class Network:
    def __init__(self, model: nn.Module, layout: Layout) -> None:
        self.model = model
        self.layout = layout
        self._single = frozenset[str]()

    def find_single_slots(self, records: MadeUp, weights: Tensors) -> None:
        """A network may take a slot's `values` to have a row for each record, and fail if not."""

        def works(single: set[str]) -> bool:
            self._single = frozenset(single)
            with suppress(RuntimeError, IndexError):
                self.run(records, weights)
                return True
            return False

        if works(set()) or not works(set(self.layout.slots)):
            self._single = frozenset()
            return
        _, reads = self.run(records, weights)
        single = {read.slots[0] for read in reads if read.kind == "rows"}
        for slot in sorted(single):
            single -= {slot} if works(single - {slot}) else set()
        self._single = frozenset(single)

    def value(self, read: GraphInput, records: MadeUp) -> NDArray[Any]:
        return replace(records, single=self._single).value(read, self.layout)

    def weights(self) -> Tensors:
        """Each parameter and buffer, a tied one once, as a commit would have it."""
        return {name: _arguments.array(tensor) for name, tensor in self._tensors().items()}

    def parameter_names(self) -> set[str]:
        return {MODEL_PREFIX + name for name, _ in self.model.named_parameters()}

    def run(
        self, records: MadeUp, weights: Tensors
    ) -> tuple[NDArray[np.float32], dict[GraphInput, NDArray[Any]]]:
        """Torch's own predictions, and the inputs that it has read for them."""
        reads: dict[GraphInput, NDArray[Any]] = {}

        def supply(read: GraphInput) -> Tensor:
            return torch.from_numpy(reads.setdefault(read, self.value(read, records)))

        batch = GraphBatch(self.layout, supply, lambda: records.records)
        copies = {name: torch.from_numpy(array.copy()) for name, array in weights.items()}
        pred = self.call(batch, copies, HostReadWatch())
        shape = records.records, len(self.layout.labels)
        if shape not in (tuple(pred.shape), (*pred.shape, 1)) and (pred.ndim or shape != (1, 1)):
            raise UnsupportedError(
                f"its 'pred' must have the shape {list(shape)}, for {shape[0]} record(s) and "
                f"{', '.join(self.layout.labels)}, and not {list(pred.shape)}"
            )
        return pred.detach().float().reshape(shape).numpy(), reads

    def call(self, batch: GraphBatch, weights: Mapping[str, Tensor], context: Any) -> Tensor:
        """`pred` in eval mode, with these weights. Only `forward` runs within `context`."""
        # What `torch.compile` has wrapped.
        model = getattr(self.model, "_orig_mod", self.model)
        if isinstance(model, DistributedDataParallel):
            # Its own forward calls the other ranks.
            model = model.module
        stand_ins = {id(tensor): weights[name] for name, tensor in self._tensors().items()}
        with _borrowed(model, lambda it: stand_ins.get(id(it), it)):
            # Only now, since a module's own `train` may change its weights.
            model.eval()
            with context:
                outputs = model(batch)
        if not isinstance(outputs, Mapping) or not isinstance(pred := outputs.get("pred"), Tensor):
            raise UnsupportedError("it must return a dict with a tensor named 'pred'")
        return pred

    @contextmanager
    def scoring(self) -> Iterator[None]:
        """`run` and `call` belong within it."""
        copies: dict[int, Any] = {id(tensor): tensor for tensor in self._tensors().values()}

        def own(value: Any) -> Any:
            """A tensor that is no weight becomes a constant."""
            if isinstance(value, torch.device):
                return torch.device("cpu")
            if id(value) not in copies and isinstance(value, Tensor):
                copies[id(value)] = value.detach().to("cpu", copy=True)
            if id(value) not in copies and isinstance(value, _GENERATORS):
                copies[id(value)] = copy.deepcopy(value)
            return copies.get(id(value), value)

        with _plain_torch(), _borrowed(self.model, own):
            yield

    def _tensors(self) -> dict[str, Tensor]:
        named = chain(self.model.named_parameters(), self.model.named_buffers())
        return {MODEL_PREFIX + name: tensor for name, tensor in named}


@contextmanager
def _plain_torch() -> Iterator[None]:
    """Quiet, on the CPU, and in full precision."""
    with ExitStack() as stack:
        stack.callback(is_exporting.reset, is_exporting.set(True))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(seeded((0,)))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        if hasattr(torch.compiler, "set_stance"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if not _multiplies_in_float32():
            mkldnn: Any = torch.backends.mkldnn
            stack.callback(setattr, mkldnn, "enabled", mkldnn.enabled)
            mkldnn.enabled = False
        # Attention's fused operators have no counterpart in ONNX.
        mha = torch.backends.mha
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        yield


def _multiplies_in_float32() -> bool:
    """oneDNN can be told to use fewer bits on the CPU too."""
    # It raises if a backend has a precision of its own.
    with suppress(RuntimeError):
        return torch.get_float32_matmul_precision() == "highest"
    return False


@contextmanager
def _borrowed(model: nn.Module, stand_in: Callable[[Any], Any]) -> Iterator[None]:
    """Gives each module a copy of its attributes for a while, so whatever it sets is undone.

    A deep copy of the model would fail on a file or a lock, and its closures would still refer to
    the original.
    """

    def copied(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(copied, value))
        if isinstance(value, dict) and type(value).__name__ in ("dict", "OrderedDict"):
            return type(value)({key: copied(item) for key, item in value.items()})
        return stand_in(value)

    with ExitStack() as stack:
        for module in list(model.modules()):
            stack.callback(object.__setattr__, module, "__dict__", vars(module))
            object.__setattr__(module, "__dict__", copied(vars(module)))
        yield
