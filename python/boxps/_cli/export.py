"""`boxps export`."""

import argparse
import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from boxps import _saving
from boxps._data.fs.paths import locate
from boxps._data.settings import ReadSettings
from boxps._graph.session import GraphSession, has_runtime, with_weights
from boxps._graph.stored import OUTPUT, StoredGraph
from boxps._model import registry, sampling
from boxps._model.network.stored import export_stored
from boxps._model.scoring.dense import why_no_graph
from boxps._model.scoring.features import PULLED_SCALARS
from boxps._saving import Commit
from boxps._slot import Slot
from boxps.errors import CheckpointError
from boxps.trainer._history import damage
from boxps.trainer._history.files import replacing

HELP = "write a saved network as an ONNX file, and a description of its inputs"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The description is written beside it, as FILE.json. The rows stay in DIR, to be pulled "
        "from a server or a ServingTable."
    )
    parser.add_argument("dir", metavar="DIR", help="a folder of checkpoints, or a serving export")
    parser.add_argument("--output", metavar="FILE.onnx", required=True, help="the file to write")
    parser.add_argument(
        "--model",
        metavar="FILE.py:CLASS",
        help="export this class now, with torch; only a network of your own that was saved "
        "without a graph needs it",
    )


def run(options: argparse.Namespace) -> None:
    output = _checked(options.output)
    described = output.with_suffix(".json")
    if not has_runtime():
        raise ModuleNotFoundError(
            "boxps export needs onnx and onnxruntime, from `pip install 'boxps[serve]'`"
        )
    named = None if options.model is None else registry.resolve(options.model)
    model, description = _saving.read_latest(options.dir, lambda commit: _read(commit, named))
    # Neither replaces its predecessor until both have been written.
    with replacing(described) as text, replacing(output) as binary:
        text.write(json.dumps(description, indent=2).encode() + b"\n")
        text.flush()
        binary.write(model)
    print(f"wrote {output} and {described}, of version {description['version']}")


def _checked(text: str) -> Path:
    output = locate(text, "--output")
    path = Path(output.path)
    if output.site is not None or path.suffix != ".onnx":
        raise ValueError(f"--output must be a local file that ends in .onnx, and not {output}")
    for file in (path, path.with_suffix(".json")):
        if damage.is_part_of_run(locate(file)) or damage.is_part_of_run(locate(file.resolve())):
            raise ValueError(f"--output would write {file}, which is named as a saved model's file")
    return path


def _read(commit: Commit, named: str | type | None) -> tuple[bytes, dict[str, Any]]:
    tensors = commit.saved().tensors
    if named is not None or not (data := commit.native.graph()):
        notes = commit.notes["trainer"]
        if notes is None and commit.manifest.get("graph"):
            raise ValueError(f"{commit.path}: its graph is not a trainer's; leave --model out")
        if notes is None:
            raise ValueError(f"{commit.path}: {why_no_graph(commit)}")
        if not registry.is_network(notes):
            raise ValueError(
                f"{commit.path}: {notes['model']} is not a network, and has no graph; boxps "
                "predict and the server score it without one"
            )
        data = export_stored(commit, tensors, named)
    try:
        graph = StoredGraph.from_bytes(data)
        GraphSession(graph, tensors, 1).check_probes()
        model = with_weights(graph, tensors)
        if rate := sampling.stored_rate(commit):
            sampling.correct_graph(model, OUTPUT, rate)
        encoded: bytes = model.SerializeToString()
        return encoded, _describe(commit, graph, model) | {
            "sha256": hashlib.sha256(encoded).hexdigest()
        }
    except (ValueError, KeyError) as error:
        raise CheckpointError(f"{commit.path}: its graph cannot be used: {error}") from None


def _describe(commit: Commit, graph: StoredGraph, model: Any) -> dict[str, Any]:
    if commit.notes["schema"] is None:
        raise ValueError("the slots were not saved")
    schema = ReadSettings.from_stored(commit.notes["schema"])
    declared = {slot.name: slot for slot in schema.slots}
    names = [name for read in graph.inputs for name in read.slots]
    names += [weight for name in names if (weight := declared[name].weight)]
    types = {value.name: _type(value) for value in model.graph.input}
    embedded = schema.embedded_slots()
    tables = {slot.table for slot in embedded if slot.name in names}
    return {
        "version": commit.manifest["id"],
        "inputs": [{"name": read.name} | types[read.name] | asdict(read) for read in graph.inputs],
        "output": {"name": OUTPUT, "dtype": "float32", "shape": ["records", len(graph.labels)]},
        "labels": graph.labels,
        "slots": {
            name: _slot(declared[name], schema, declared[name] in embedded) for name in names
        },
        "tables": {name: _table(it) for name, it in commit.tables.items() if name in tables},
        "format": schema.format,
    }


def _type(value: Any) -> dict[str, Any]:
    import onnx

    tensor = value.type.tensor_type
    return {
        "dtype": onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name,
        "shape": [size.dim_param or size.dim_value for size in tensor.shape.dim],
    }


def _slot(slot: Slot, schema: ReadSettings, is_embedded: bool) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "column": slot.column or slot.name,
        "dtype": slot.dtype,
        "dense": slot.dense,
    }
    fields |= {"separator": slot.separator, "keep_last": slot.keep_last}
    if slot.dtype == "float32":
        return fields
    rule = schema.key_rule(slot)
    hashing = {
        "key_space": None if rule == "raw" else slot.key_space or slot.name,
        "bucketed": rule == "bucketed",
    }
    if slot.weight and schema.scales_weights:
        fields["weight_exponents"] = schema.weight_exponents.get(slot.name, {})
    return fields | hashing | ({"table": slot.table, "weight": slot.weight} if is_embedded else {})


def _table(entry: dict[str, Any]) -> dict[str, int]:
    widths = {name: entry[name] for name in ("embedx_dim", "expand_embed_dim")}
    return widths | {"pulled_columns": PULLED_SCALARS + sum(widths.values())}
