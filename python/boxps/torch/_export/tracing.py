"""Has one of torch's two exporters trace a network."""

import builtins
import inspect
import io
import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr, redirect_stdout
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from boxps._graph.stored import OUTPUT, GraphInput
from boxps._saving import Tensors
from boxps.torch._export.batch import GraphBatch, UnsupportedError
from boxps.torch._export.network import Network
from boxps.torch._export.watches import SelectionWatch

_OPSET = 18


class Traced(nn.Module):
    """A network with flat arguments: its inputs, and then its weights.

    A label or a weight of records is a scalar, which stands for each of its values.
    """

    def __init__(
        self, network: Network, inputs: dict[GraphInput, str], values: Tensors, weights: Tensors
    ) -> None:
        super().__init__()
        self._network = network
        self._inputs = inputs
        self._weights = list(weights)
        self.examples = {
            name: torch.from_numpy(it.copy()) for name, it in (values | weights).items()
        }
        self.axes = {name: self._axes(read, name) for read, name in inputs.items()}

    def forward(self, *arguments: Tensor) -> Tensor:
        given = dict(zip(self.examples, arguments, strict=True))
        layout = self._network.layout

        def records() -> Any:
            read, name = next(it for it in self._inputs.items() if "records" in self._sizes(it[1]))
            return given[name].shape[0] - 1 if read.kind == "offsets" else given[name].shape[0]

        def supply(read: GraphInput) -> Tensor:
            if read not in self._inputs:
                raise UnsupportedError("it does not read the same inputs in every call")
            value = given[self._inputs[read]]
            return value if value.ndim else value.expand(records(), layout.columns(read))

        batch = GraphBatch(layout, supply, records)
        weights = {name: given[name] for name in self._weights}
        pred = self._network.call(batch, weights, _watched_trace())
        return pred.float().reshape(-1, len(layout.labels))

    def _sizes(self, name: str) -> str:
        return self.axes[name].get(0, "")

    def _axes(self, read: GraphInput, name: str) -> dict[int, str]:
        """The dimensions that vary. ONNX Runtime takes those of one name to be equal."""
        if not self.examples[name].ndim:
            return {}
        if read.kind == "rows":
            return {0: f"length_of_{name}"}
        if read.kind == "offsets":
            return {0: "records_plus_1"}
        if read.kind in ("padded", "mask") and read.length is None:
            return {0: "records", 1: f"length_of_{name}"}
        return {0: "records"}


def by_torchscript(traced: Traced) -> onnx.ModelProto:
    """It takes a small part of the other's time, but knows fewer operators and is deprecated."""
    file = io.BytesIO()
    has_choice = "dynamo" in inspect.signature(torch.onnx.export).parameters
    options: dict[str, Any] = {"dynamo": False} if has_choice else {}
    with _without_dumps():
        torch.onnx.export(
            traced.eval(),
            tuple(traced.examples.values()),
            file,  # type: ignore[arg-type]
            input_names=list(traced.examples),
            output_names=[OUTPUT],
            dynamic_axes=traced.axes | {OUTPUT: {0: "records"}},
            opset_version=_OPSET,
            **options,
        )
    model = onnx.load_from_string(file.getvalue())
    _allow_empty_reshapes(model.graph)
    return model


def by_torch_export(traced: Traced) -> onnx.ModelProto:
    varying = torch.export.Dim.DYNAMIC
    shapes = tuple(dict.fromkeys(traced.axes.get(name, ()), varying) for name in traced.examples)
    with _silenced():
        exported = torch.export.export(
            traced.eval(), tuple(traced.examples.values()), dynamic_shapes=(shapes,), strict=False
        )
        program = torch.onnx.export(
            exported,
            input_names=list(traced.examples),
            output_names=[OUTPUT],
            dynamo=True,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    import onnxscript.optimizer

    # It folds what is constant, and leaves no functions. The weights are inputs, and so stay.
    model: onnx.ModelProto = onnxscript.optimizer.optimize(program.model_proto)
    for value in model.graph.input:
        for axis, size in traced.axes.get(value.name, {}).items():
            value.type.tensor_type.shape.dim[axis].dim_param = size
    return model


def _allow_empty_reshapes(graph: onnx.GraphProto) -> None:
    """Where a size of 0 is worked out, it means none, and not the input's size as by default."""
    constants = {node.output[0] for node in graph.node if node.op_type == "Constant"}
    constants |= {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Reshape" and node.input[1] not in constants:
            del node.attribute[:]
            node.attribute.append(onnx.helper.make_attribute("allowzero", 1))


@contextmanager
def _watched_trace() -> Iterator[None]:
    # The other exporter knows which sizes depend on values, and itself refuses a branch on one.
    is_torchscript = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    with _traced_len(), SelectionWatch() if is_torchscript else nullcontext():
        yield


@contextmanager
def _traced_len() -> Iterator[None]:
    """Python's own `len` gives an `int`, which would fix the batch size in the graph."""
    plain = builtins.len
    thread = threading.get_ident()

    def traced(sized: Any) -> Any:
        if threading.get_ident() == thread:
            if isinstance(sized, GraphBatch):
                return sized.records()
            if isinstance(sized, Tensor) and sized.ndim:
                return sized.shape[0]
        return plain(sized)

    builtins.len = traced
    try:
        yield
    finally:
        builtins.len = plain


@contextmanager
def _without_dumps() -> Iterator[None]:
    """When the TorchScript exporter fails, its C++ prints whole graphs, which spoils `--json`."""
    native = vars(torch._C)  # noqa: SLF001
    setter = "_jit_set_onnx_log_enabled"
    with ExitStack() as stack:
        if set_enabled := native.get(setter):
            stack.callback(set_enabled, native["_jit_is_onnx_log_enabled"]())
            set_enabled(False)
            # It turns that log on, whatever its `verbose` says.
            stack.callback(native.update, {setter: set_enabled})
            native[setter] = lambda _: None
        yield


@contextmanager
def _silenced() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        # The loggers that are made meanwhile must get the real streams.
        import onnxscript.optimizer  # noqa: F401

        stack.enter_context(redirect_stdout(io.StringIO()))
        stack.enter_context(redirect_stderr(io.StringIO()))
        yield
