"""Runs a stored graph in ONNX Runtime. Whoever could write to its folder may have written it."""

import importlib.util
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from boxps._graph.stored import OUTPUT, STANDARD_DOMAINS, StoredGraph
from boxps._saving import Tensors

if TYPE_CHECKING:
    import onnx

NEEDS_RUNTIME = "scoring a network's graph needs ONNX Runtime, from `pip install 'boxps[serve]'`"

_PROBE_TOLERANCE = 1e-4
_ONLY_FATAL_LOGS = 4


def has_runtime() -> bool:
    return all(map(importlib.util.find_spec, ("onnx", "onnxruntime")))


class GraphSession:
    """One version of a network. Any number of threads may run it. Each fault is a `ValueError`."""

    def __init__(self, stored: StoredGraph, tensors: Tensors, threads: int) -> None:
        # It reports to its maker by default, from the moment that it is imported.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = _ONLY_FATAL_LOGS
        # It would otherwise guess the format, and only this one has been checked.
        options.add_session_config_entry("session.load_model_format", "ONNX")
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # Each of these keeps memory for the largest batch, or for each size of batch.
        options.enable_cpu_mem_arena = False
        options.enable_mem_pattern = False
        model = with_weights(stored, tensors)
        self._labels = len(stored.labels)
        self._probes = stored.probes
        self._names = [one.name for one in model.graph.input]
        try:
            self._session = onnxruntime.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=0
            )
        # Its errors have no common base class.
        except Exception as error:
            raise ValueError(f"ONNX Runtime cannot load it: {error}") from None

    def run(self, feeds: Tensors) -> NDArray[np.float32]:
        """[B, labels]."""
        try:
            (output,) = self._session.run([OUTPUT], {name: feeds[name] for name in self._names})
        except MemoryError:
            raise
        except Exception as error:
            raise ValueError(f"the network fails on these inputs: {error}") from None
        is_array = isinstance(output, np.ndarray) and output.dtype == np.float32
        if not (is_array and output.shape[1:] == (self._labels,)):
            raise ValueError(f"the network's output is not float32 [B, {self._labels}]")
        predictions: NDArray[np.float32] = output
        return predictions

    def check_probes(self) -> None:
        if not self._probes:
            raise ValueError("it has no probes")
        for probe in self._probes:
            found, expected = self.run(probe.inputs), probe.output
            if found.shape != expected.shape:
                raise ValueError(f"a probe gives the shape {found.shape}, not {expected.shape}")
            is_close = np.isclose(found, expected, _PROBE_TOLERANCE, _PROBE_TOLERANCE, True)
            if not is_close.all():
                raise ValueError(
                    f"for a probe it gives {found[~is_close][0]:g}, where the trainer gave "
                    f"{expected[~is_close][0]:g}"
                )


def with_weights(stored: StoredGraph, tensors: Tensors) -> "onnx.ModelProto":
    """A checked model that needs only the inputs that are made from records."""
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model: onnx.ModelProto = onnx.ModelProto.FromString(stored.onnx)
    except DecodeError as error:
        raise ValueError(f"it is not ONNX: {error}") from None
    _check_is_plain(model)
    available = tensors | stored.tensors
    graph = model.graph
    for one in graph.input:
        if (name := stored.weights.get(one.name)) is None:
            continue
        if name not in available:
            raise ValueError(f"the tensor {name!r} is missing")
        graph.initializer.append(_initializer(one, name, available[name]))
    others = [one for one in graph.input if one.name not in stored.weights]
    del graph.input[:]
    graph.input.extend(others)
    return model


def _initializer(input: "onnx.ValueInfoProto", name: str, values: NDArray[Any]) -> Any:
    import onnx

    declared = input.type.tensor_type
    shape = tuple(dimension.dim_value for dimension in declared.shape.dim)
    if values.shape != shape:
        raise ValueError(f"the tensor {name!r} has the shape {values.shape}, and not {shape}")
    if np.isnan(values).any():
        raise ValueError(f"the tensor {name!r} has a NaN, so training has diverged")
    try:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
        return onnx.numpy_helper.from_array(values.astype(dtype, copy=False), input.name)
    except (KeyError, NotImplementedError):
        raise ValueError(f"the input {input.name!r} is not a tensor of numbers") from None


def _check_is_plain(model: "onnx.ModelProto") -> None:
    import onnx

    for part in _messages(model):
        if isinstance(part, onnx.FunctionProto):
            raise ValueError(f"it defines a custom operator, {part.name[:100]!r}")
        if isinstance(part, onnx.TensorProto) and (part.data_location or part.external_data):
            raise ValueError(f"its tensor {part.name[:100]!r} refers to another file")
        if isinstance(part, onnx.NodeProto):
            if not (part.domain in STANDARD_DOMAINS and onnx.defs.has(part.op_type)):
                name = f"{part.domain}::{part.op_type}"
                raise ValueError(f"it has a custom operator, {name[:100]!r}")
            if part.op_type == "Loop":
                raise ValueError("it has a Loop, which might never end")


def _messages(root: Any) -> Iterator[Any]:
    """All at any depth, so that no kind of subgraph or attribute can hide one."""
    from google.protobuf.message import Message

    waiting = [root]
    while waiting:
        yield (message := waiting.pop())
        for field, value in message.ListFields():
            if field.message_type is not None:
                waiting += [value] if isinstance(value, Message) else value
