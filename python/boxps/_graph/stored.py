"""A network's graph as a commit stores it. `docs/reference/stored-graph.md` describes it."""

import json
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from boxps._saving import Tensors

OUTPUT = "pred"
STANDARD_DOMAINS = ("", "ai.onnx")
_VERSION = 1

Kind = Literal["pooled", "rows", "offsets", "padded", "mask", "dense"]


@dataclass(frozen=True)
class GraphInput:
    """How one input is made from B records. A row has W columns: embed_w, embedx, expand.

    | Kind | Value |
    |---|---|
    | `pooled` | float32 [B, slots, W]: each slot's weighted sum of rows, or its mean |
    | `rows` | float32 [keys, W]: the unweighted rows of one slot, record after record |
    | `offsets` | int64 [B + 1]: where each record's keys of one slot begin |
    | `padded` | float32 [B, length, W]: as `Sequences.padded` |
    | `mask` | bool [B, length]: which of those rows are real |
    | `dense` | [B, n]: the values of dense slots, all float32 or all int64, side by side |
    """

    name: str
    kind: Kind
    slots: tuple[str, ...]
    # Whether a row starts with its show and click.
    counts: bool = False
    pooling: Literal["sum", "mean"] = "sum"
    # `None` pads to the longest record's length.
    length: int | None = None
    keep: Literal["first", "last"] = "first"


@dataclass(frozen=True)
class Probe:
    """Made-up values for all inputs, and the `OUTPUT` [B, labels] that torch gave for them."""

    inputs: Tensors
    output: NDArray[np.float32]


@dataclass(frozen=True)
class StoredGraph:
    """A graph, and what belongs to one version of it.

    Attributes:
        onnx: A model in which each weight is an input, so that it is the same in every version.
        labels: One for each column of `OUTPUT`, which is float32 [B, labels].
        weights: For each weight's input, the name of its tensor among the commit's.
        tensors: Weights that the commit's tensors lack, such as buffers that are not persistent.
    """

    onnx: bytes
    inputs: tuple[GraphInput, ...]
    labels: tuple[str, ...]
    weights: dict[str, str]
    tensors: Tensors
    probes: tuple[Probe, ...]

    def to_bytes(self) -> bytes:
        import safetensors.numpy

        description = {
            "version": _VERSION,
            "inputs": list(map(asdict, self.inputs)),
            "labels": self.labels,
            "weights": self.weights,
            "probes": len(self.probes),
        }
        arrays = {
            "onnx": np.frombuffer(self.onnx, np.uint8),
            "description": np.frombuffer(json.dumps(description).encode(), np.uint8),
            **{f"weight.{name}": array for name, array in self.tensors.items()},
        }
        for number, probe in enumerate(self.probes):
            arrays |= {f"probe.{number}.input.{name}": it for name, it in probe.inputs.items()}
            arrays[f"probe.{number}.output"] = probe.output
        return safetensors.numpy.save(
            {name: np.require(array, requirements="C") for name, array in arrays.items()}
        )

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Raises `ValueError` if they are malformed."""
        import safetensors.numpy

        try:
            arrays = safetensors.numpy.load(data)
            description = json.loads(arrays["description"].tobytes())
            if description["version"] != _VERSION:
                raise ValueError(f"it has version {description['version']}; upgrade boxps")
            return cls(
                onnx=arrays["onnx"].tobytes(),
                inputs=tuple(map(_input, description["inputs"])),
                labels=tuple(map(str, description["labels"])),
                weights={name: str(tensor) for name, tensor in description["weights"].items()},
                tensors=_below(arrays, "weight."),
                probes=tuple(
                    Probe(_below(arrays, f"probe.{at}.input."), arrays[f"probe.{at}.output"])
                    for at in range(description["probes"])
                ),
            )
        except (
            safetensors.SafetensorError,
            KeyError,
            TypeError,
            AttributeError,
            RecursionError,
        ) as error:
            raise ValueError(f"it is malformed: {type(error).__name__}: {error}") from None


def _input(fields: dict[str, Any]) -> GraphInput:
    return replace(GraphInput(**fields), slots=tuple(fields["slots"]))


def _below(arrays: Tensors, prefix: str) -> Tensors:
    return {name[len(prefix) :]: it for name, it in arrays.items() if name.startswith(prefix)}
