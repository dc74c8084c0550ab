"""Leaves in an exporter's model only what its output needs."""

from collections.abc import Collection, Iterator

import onnx

from boxps._graph.stored import OUTPUT, STANDARD_DOMAINS

# Their results follow from their input's shape alone.
_OF_SHAPE = ("Shape", "Size")


def sources(graph: onnx.GraphProto, *, through_shapes: bool = True) -> set[str]:
    """The names of the values that the output depends on."""
    needed = {OUTPUT}
    for node in reversed(graph.node):
        if needed.intersection(node.output) and (through_shapes or node.op_type not in _OF_SHAPE):
            needed.update(_reads(node))
    return needed - {""}


def tidy(model: onnx.ModelProto, zeros: Collection[str]) -> None:
    """`zeros` are the scalar inputs that become constants."""
    graph = model.graph
    for value in graph.input:
        if value.name in zeros:
            kind = value.type.tensor_type.elem_type
            graph.initializer.append(onnx.helper.make_tensor(value.name, kind, [], [0]))
    needed = sources(graph)
    for values, wanted in ((graph.input, needed - set(zeros)), (graph.initializer, needed)):
        for at in reversed(range(len(values))):
            if values[at].name not in wanted:
                del values[at]
    for at in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[at].output):
            del graph.node[at]
    graph.output[0].type.tensor_type.shape.dim[0].dim_param = "records"
    _clear_notes(model)
    _strip(graph)
    domains = {node.domain for node in _all_nodes(graph)}
    for at in reversed(range(len(model.opset_import))):
        if model.opset_import[at].domain not in domains:
            del model.opset_import[at]


def foreign_operators(model: onnx.ModelProto) -> list[str]:
    nodes = _all_nodes(model.graph)
    return sorted(
        {f"{it.domain}::{it.op_type}" for it in nodes if it.domain not in STANDARD_DOMAINS}
    )


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [it.g for it in node.attribute if it.type == onnx.AttributeProto.GRAPH]


def _all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for inner in _subgraphs(node):
            yield from _all_nodes(inner)


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for inner in _subgraphs(node):
        yield from (value.name for value in inner.output)
        for part in inner.node:
            yield from _reads(part)


def _strip(graph: onnx.GraphProto) -> None:
    """The exporters note paths, stack traces and lines of source."""
    del graph.value_info[:]
    for part in (graph, *graph.input, *graph.output, *graph.initializer, *graph.node):
        _clear_notes(part)
    for node in graph.node:
        node.ClearField("name")
        for inner in _subgraphs(node):
            _strip(inner)


def _clear_notes(part: object) -> None:
    for field in ("doc_string", "metadata_props"):
        if hasattr(part, field):
            part.ClearField(field)  # type: ignore[attr-defined]
