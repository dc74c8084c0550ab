"""`GraphKeeper`: exports a network once, and gives each of its saves the graph."""

import re
import threading
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from boxps import _arguments
from boxps._data.settings import ReadSettings
from boxps._distributed.operations import Op
from boxps._graph.stored import StoredGraph
from boxps._saving import Tensors
from boxps.torch._export.batch import Layout
from boxps.torch._export.network import Network

_LONGEST_REASON = 300
# Torch's exporters keep their state in globals.
_lock = threading.RLock()


class Version(NamedTuple):
    """What one save gets. Only the first rank has the graph, and all have the reason for none."""

    graph: bytes
    no_graph: str | None


class GraphKeeper:
    def __init__(self, model: nn.Module, layout: Layout) -> None:
        self._network = Network(model, layout)
        self._ranks = layout.engine.ranks
        self._name = type(model).__name__
        self._graph: StoredGraph | None = None
        # Why the first export failed. That is not tried again.
        self._failure: str | None = None
        self._is_prepared = False
        self._has_warned = False

    def prepare(self) -> None:
        """Exports it, unless that has been tried. All ranks call it."""
        if not self._is_prepared:
            self.version({})

    def version(self, tensors: Mapping[str, Any], schema: ReadSettings | None = None) -> Version:
        """For a commit with these. It warns once if there is no graph. All ranks call it."""
        version = self.try_version(tensors, schema)
        if version.no_graph and self._ranks.is_root and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{self._name} is saved without a graph, so no server can score it: "
                f"{version.no_graph}",
                stacklevel=1,
            )
        return version

    def try_version(
        self, tensors: Mapping[str, Any], schema: ReadSettings | None = None
    ) -> Version:
        """As `version`, without the warning."""
        self._is_prepared = True
        graph = b""

        def make() -> str | None:
            nonlocal graph
            if self._failure is not None:
                return self._failure
            try:
                current = self._current(tensors)
                if schema is not None:
                    self._check_slots(current, schema)
                graph = current.to_bytes()
            # Whatever a network or an exporter raises, the rows must still be saved.
            except Exception as error:
                if self._graph is None:
                    self._failure = _reason(error)
                return _reason(error)
            return None

        reason = self._ranks.run_on_root(Op.GRAPH_EXPORT, make)
        return Version(graph, reason)

    def _check_slots(self, graph: StoredGraph, schema: ReadSettings) -> None:
        """A commit stores the slots of the latest load, which may be another dataset's."""
        was, now = (
            {it.name: (it.dtype, it.dense, it.is_embedded, it.table) for it in slots}
            for slots in (self._network.layout.slots.values(), schema.used_slots())
        )
        for name in (name for read in graph.inputs for name in read.slots):
            if now.get(name) != was[name]:
                raise ValueError(f"it reads {name!r}, which the latest load lacks or has changed")

    def _current(self, tensors: Mapping[str, Any]) -> StoredGraph:
        for library in ("onnx", "onnxruntime"):
            if find_spec(library) is None:
                raise ValueError(f"the export needs {library}, from `pip install 'boxps[torch]'`")
        from boxps.torch._export import exporting

        network = self._network
        weights = network.weights()
        with _lock, network.scoring():
            if self._graph is not None:
                # If it fails, something besides the weights has changed, such as a temperature.
                with suppress(Exception):
                    graph = exporting.with_probes(self._graph, network, weights)
                    return _with_missing(graph, weights, tensors)
            self._graph = exporting.export(network, weights)
            graph = exporting.with_probes(self._graph, network, weights)
        return _with_missing(graph, weights, tensors)


def _with_missing(graph: StoredGraph, weights: Tensors, stored: Mapping[str, Any]) -> StoredGraph:
    """It carries the weights that the commit lacks, or has other values under the names of."""

    def is_stored(name: str) -> bool:
        if name not in stored:
            return False
        array = _arguments.array(stored[name])
        return array.dtype == weights[name].dtype and np.array_equal(array, weights[name])

    missing = {name: weights[name] for name in graph.weights if not is_stored(name)}
    return replace(graph, tensors=missing)


def _reason(error: BaseException) -> str:
    """In a line. An exporter's message goes on for pages, and in colour."""
    lines = re.sub(r"\x1b\[[0-9;]*m", "", str(error)).strip().splitlines() or [""]
    kind = "" if isinstance(error, ValueError) and lines[0] else f"{type(error).__name__}: "
    return (kind + lines[0])[:_LONGEST_REASON]
