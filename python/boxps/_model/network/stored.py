"""Exports a network that was saved without a graph."""

from boxps._data.settings import ReadSettings
from boxps._model import registry
from boxps._model.instance import ModelInstance, check_is_same_kind, stored_placement
from boxps._saving import Commit, Tensors


def export_stored(commit: Commit, tensors: Tensors, named: str | type | None) -> bytes:
    """The `StoredGraph` of a trainer's checkpoint or export. It needs torch, and loads no row."""
    notes = commit.notes["trainer"]
    spec = registry.spec_of(registry.stored_model(commit, named), notes.get("model_options"))
    check_is_same_kind(spec, commit)
    placement = stored_placement(spec, notes)
    model = ModelInstance(spec, placement, device="cpu", threads=1, config=None, sharded=False)
    try:
        model.engine.schema.adopt(ReadSettings.from_stored(commit.notes["schema"]))
        model.restore_dense(notes, tensors, with_optimizer=False)
        version = model.dense.graph.try_version(tensors)
    finally:
        model.box.finalize()
    if version.no_graph:
        raise ValueError(f"{commit.path}: {spec.name} cannot be exported: {version.no_graph}")
    graph: bytes = version.graph
    return graph
