"""Exports a network, and checks that the graph computes what torch does."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boxps._graph.session import GraphSession
from boxps._graph.stored import GraphInput, Probe, StoredGraph
from boxps._saving import Tensors
from boxps.torch._export import tidying, tracing
from boxps.torch._export.batch import UnsupportedError
from boxps.torch._export.made_up import MadeUp
from boxps.torch._export.network import Network

_TRACED = MadeUp(5, 7)
_CHECKED = (MadeUp(1, 1), MadeUp(2, 3), MadeUp(19, 41, scale=0.3), MadeUp(37, 4, scale=1.0))
# A network may fail on these, by a maximum of nothing or a negative index. If not, they count.
_CHECKED_IF_POSSIBLE = (
    MadeUp(1, 0),
    MadeUp(3, 0),
    MadeUp(11, 6, "own"),
    MadeUp(13, 2, is_signed=True),
    # Beyond the usual limits of a history, as in `min(length, 1024)`.
    MadeUp(2, 1030, scale=0.03),
)
# More than a step of scoring has, unless the inputs would then have more than so many values.
_MANY_RECORDS, _MOST_VALUES = 4100, 1 << 20
_TOLERANCE = 5e-5

_PROBES = 2
_PROBE_CANDIDATES = [
    MadeUp(3 + seed % 2, 3, scale=scale, seed=seed)
    for seed, scale in enumerate((0.1, 0.1, 0.01, 0.01, 1.0, 0.001), 1)
]


def export(network: Network, weights: Tensors) -> StoredGraph:
    """A graph that has no probes yet. Raises whatever the network or an exporter does."""
    network.find_single_slots(_TRACED, weights)
    _, reads = network.run(_TRACED, weights)
    targets = network.layout.targets
    kinds = Counter[str]()
    inputs, values = {}, {}
    for read, value in reads.items():
        inputs[read] = name = f"{read.kind}_{kinds[read.kind]}"
        kinds[read.kind] += 1
        values[name] = np.zeros((), value.dtype) if read.slots[0] in targets else value
    if all(read.kind == "rows" or read.slots[0] in targets for read in reads):
        raise UnsupportedError("it reads nothing that has a value for each record")
    errors = []
    for exporter in (tracing.by_torchscript, tracing.by_torch_export):
        try:
            model = exporter(tracing.Traced(network, inputs, values, weights))
            graph = _describe(model, network, inputs, weights)
            check(graph, network, weights)
            return graph
        except UnsupportedError:
            raise
        except Exception as error:
            errors.append(error)
    # A failed check says the most, and then the first exporter, which names what it lacks.
    raise next((error for error in errors if type(error) is ValueError), errors[0])


def check(graph: StoredGraph, network: Network, weights: Tensors) -> None:
    """On other sizes than the traced ones, and with other weights, as a later version will have."""
    weights = _shaken(weights, network.parameter_names())
    session = GraphSession(graph, weights, 1)
    sample = _feeds(graph, network, MadeUp(1, 2), {})
    many = min(_MANY_RECORDS, 1 + _MOST_VALUES // max(1, sum(it.size for it in sample.values())))
    for records in (*_CHECKED, *_CHECKED_IF_POSSIBLE, MadeUp(many, 2)):
        try:
            expected, reads = network.run(records, weights)
        except Exception:
            if records in _CHECKED_IF_POSSIBLE:
                continue
            raise
        _compare(session.run(_feeds(graph, network, records, reads)), expected)


def with_probes(graph: StoredGraph, network: Network, weights: Tensors) -> StoredGraph:
    """Raises unless the graph still computes what the network does."""
    probes: list[Probe] = []
    for records in _PROBE_CANDIDATES:
        output, reads = network.run(records, weights)
        if np.isfinite(output).all():
            probes.append(Probe(_feeds(graph, network, records, reads), output))
        if sum(_saturation(probe) == 0 for probe in probes) == _PROBES:
            break
    if not probes:
        raise UnsupportedError("its 'pred' is not finite on made-up inputs, so nothing checks it")
    probes = sorted(probes, key=_saturation)[:_PROBES]
    session = GraphSession(graph, weights, 1)
    for probe in probes:
        _compare(session.run(probe.inputs), probe.output)
    return replace(graph, probes=tuple(probes))


def _describe(
    model: Any, network: Network, inputs: dict[GraphInput, str], weights: Tensors
) -> StoredGraph:
    layout = network.layout
    targets = {name: it.slots[0] for it, name in inputs.items() if it.slots[0] in layout.targets}
    if used := sorted(tidying.sources(model.graph, through_shapes=False) & targets.keys()):
        slot = targets[used[0]]
        role = "label" if slot in layout.labels else "label or weight"
        raise UnsupportedError(
            f"its 'pred' depends on the {role} {slot!r}, which is not known when it scores"
        )
    tidying.tidy(model, targets)
    if foreign := tidying.foreign_operators(model):
        raise ValueError(f"it needs operators that ONNX lacks: {', '.join(foreign)}")
    kept = {value.name for value in model.graph.input}
    return StoredGraph(
        onnx=model.SerializeToString(),
        inputs=tuple(replace(read, name=name) for read, name in inputs.items() if name in kept),
        labels=layout.labels,
        weights={name: name for name in weights if name in kept},
        tensors={},
        probes=(),
    )


def _feeds(
    graph: StoredGraph, network: Network, records: MadeUp, made: Mapping[GraphInput, Any]
) -> Tensors:
    reads = {read.name: replace(read, name="") for read in graph.inputs}
    return {
        name: made[it] if it in made else network.value(it, records) for name, it in reads.items()
    }


def _shaken(weights: Tensors, parameters: set[str]) -> Tensors:
    """A weight that starts at zero would otherwise hide all that comes before it."""
    random = np.random.default_rng(0)

    def shake(name: str, array: NDArray[Any]) -> NDArray[Any]:
        if array.dtype.kind != "f":
            return array
        noise = random.random(array.shape, np.float32)
        if name in parameters:
            spread = 0.2 / np.sqrt(max(array.shape, default=1) or 1)
            return np.asarray(array * (0.75 + noise / 2) + spread * (2 * noise - 1), array.dtype)
        # A buffer may be a variance, which must stay positive.
        return np.asarray(array + 0.1 * (1 + noise), array.dtype)

    return {name: shake(name, array) for name, array in weights.items()}


def _saturation(probe: Probe) -> float:
    """The share of outputs so near to 0 or 1 that a wrong graph might give them too."""
    return float(np.mean(np.minimum(abs(probe.output), abs(1 - probe.output)) < 1e-3))


def _compare(found: NDArray[np.float32], expected: NDArray[np.float32]) -> None:
    records = f"for {len(expected)} record(s), its graph"
    if found.shape != expected.shape:
        raise ValueError(f"{records} gives the shape {list(found.shape)}")
    differs = ~np.isclose(found, expected, _TOLERANCE, _TOLERANCE, equal_nan=True)
    # Among thousands, rounding may put one on the other side of a threshold.
    if differs.sum() > differs.size // 1000:
        raise ValueError(
            f"{records} gives {found[differs][0]:.6g} where torch gives "
            f"{expected[differs][0]:.6g}; is it random in eval mode, or does it branch or loop "
            "on a size?"
        )
