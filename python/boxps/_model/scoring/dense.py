"""The dense part of a saved model, as a function from features to predictions."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import numpy as np

from boxps._data.settings import ReadSettings
from boxps._graph import session
from boxps._graph.stored import StoredGraph
from boxps._model.builtin import FactorizationMachine, native_of
from boxps._model.registry import MODELS
from boxps._model.sampling import for_real_traffic, stored_rate
from boxps._model.scoring.features import Features, Floats, feeds_for
from boxps._saving import Commit, Tensors
from boxps.errors import CheckpointError, StateError


class DensePart(Protocol):
    """Any number of threads may share it."""

    labels: list[str]
    # Those that it reads.
    slots: list[str]

    def predict(self, features: Features) -> Floats:
        """[B, labels]."""

    def check_inputs(self, no_records: Features) -> None:
        """Raises `ValueError` if it cannot take features such as these."""


class BuiltInPart:
    def __init__(
        self, label: str, schema: ReadSettings, tensors: Tensors, negative_rate: float | None
    ) -> None:
        self._negative_rate = negative_rate
        model = FactorizationMachine(label=label)
        model.load_state_dict(tensors)
        if not all(np.isfinite(values).all() for values in model.state_dict().values()):
            raise ValueError("its weights are not finite, so training has diverged")
        self._native = native_of(model)
        used = schema.used_slots()
        floats = (slot for slot in used if slot.dtype == "float32" and slot.dense)
        self._embedded = [slot.name for slot in used if slot.is_embedded]
        self._dense = [slot.name for slot in floats if slot.name not in (label, schema.weight)]
        self.labels = [label]
        self.slots = self._embedded + self._dense

    def predict(self, features: Features) -> Floats:
        pooled = features.pooled(self._embedded, False)
        predictions = self._native.score(pooled, features.dense(self._dense))
        return for_real_traffic(predictions, self._negative_rate)[:, None]

    def check_inputs(self, no_records: Features) -> None:
        """It has taken its slots from the same schema."""


class GraphPart:
    def __init__(
        self, graph: bytes, tensors: Tensors, threads: int, negative_rate: float | None
    ) -> None:
        self._negative_rate = negative_rate
        stored = StoredGraph.from_bytes(graph)
        self._session = session.GraphSession(stored, tensors, threads)
        self._session.check_probes()
        self._inputs = stored.inputs
        self._example = stored.probes[0].inputs
        self.labels = list(stored.labels)
        self.slots = list(dict.fromkeys(name for one in stored.inputs for name in one.slots))

    def predict(self, features: Features) -> Floats:
        predictions = self._session.run(feeds_for(self._inputs, features))
        return for_real_traffic(predictions, self._negative_rate)

    def check_inputs(self, no_records: Features) -> None:
        feeds = feeds_for(self._inputs, no_records)
        for one in self._inputs:
            made, probed = feeds[one.name], self._example[one.name]
            varying = 2 if one.kind in ("padded", "mask") and one.length is None else 1
            if (made.dtype, made.shape[varying:]) != (probed.dtype, probed.shape[varying:]):
                raise ValueError(f"the input {one.name!r} does not fit its slots and their table")


def is_built_in(commit: Commit) -> bool:
    notes = commit.notes["trainer"]
    return notes is not None and notes["model"] in MODELS and MODELS[notes["model"]].is_servable


def load_dense_part(commit: Commit, tensors: bytes, graph: bytes, threads: int) -> DensePart:
    """Raises `StateError` if it cannot be scored here, and `CheckpointError` if it is faulty."""
    notes = commit.notes["trainer"]
    if commit.notes["schema"] is None or not (is_built_in(commit) or graph):
        raise StateError(why_no_graph(commit))
    if graph and not session.has_runtime():
        raise StateError(session.NEEDS_RUNTIME)
    with refusing(commit):
        if graph:
            return GraphPart(graph, commit.parse_tensors(tensors), threads, stored_rate(commit))
        schema = ReadSettings.from_stored(commit.notes["schema"])
        return BuiltInPart(
            notes["label"], schema, commit.parse_tensors(tensors), stored_rate(commit)
        )


@contextmanager
def refusing(commit: Commit) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, KeyError) as error:
        raise CheckpointError(f"{commit.path}: its model fails its check: {error}") from None


def why_no_graph(commit: Commit) -> str:
    if (notes := commit.notes["trainer"]) is None:
        return (
            "it was saved with rows but no graph to score with; call "
            "boxps.torch.attach_graph(model, dataset) before it is saved, or pull() its rows"
        )
    if "no_graph" in notes:
        return f"{notes['model']} was saved without a graph: {notes['no_graph']}"
    return (
        f"{notes['model']} was saved without a graph, by an earlier boxps; the job's next pass "
        "adds one, and so does Trainer.load(dir).save(new_dir)"
    )
