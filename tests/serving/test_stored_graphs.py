"""A graph in a served folder is untrusted, and each version must pass its own probes."""

import json
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import boxps
from boxps import _saving
from boxps._engine import checkpoints
from boxps._engine.engine import engine_of
from boxps._graph import session
from boxps._graph.stored import GraphInput, Probe, StoredGraph
from fixtures import make_graph
from helpers import push, wait_until

onnx = pytest.importorskip("onnx")
helper = onnx.helper

pytestmark = pytest.mark.cpu_only

FLOAT = onnx.TensorProto.FLOAT
KEYS = boxps.hash_keys("item", ["a", "b"])
PROBE = np.float32([[[1, 2, 3]], [[4, 5, 6]]])


def network(*more_nodes, **more):
    """Multiplies the item's row by the weights."""
    nodes = [
        helper.make_node("Flatten", ["rows"], ["flat"]),
        helper.make_node("MatMul", ["flat", "w"], ["pred"]),
        *more_nodes,
    ]
    inputs = [("rows", ["B", 1, 3]), ("w", [3, 1])]
    graph = helper.make_graph(
        nodes,
        "network",
        [helper.make_tensor_value_info(name, FLOAT, shape) for name, shape in inputs],
        [helper.make_tensor_value_info("pred", FLOAT, ["B", 1])],
    )
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9, **more).SerializeToString()


def weights_of(number):
    return np.float32([[number], [1], [2]])


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Exports new rows with the weights of that number, and returns their true predictions."""
    monkeypatch.chdir(tmp_path)
    box = boxps.BoxWrapper(2, config=boxps.Config(embedx_threshold=0))
    data = boxps.BoxPSDataset(box)
    data.set_arrow({"item": ["a"]})
    data.load_into_memory()
    data.release_memory()
    box.save_base("checkpoints", "served/0")

    def export(number, tensors=None, **changes):
        push(box, KEYS, shows=100, seed=number)
        probes = (Probe({"rows": PROBE}, PROBE[:, 0] @ weights_of(number)),)
        inputs = (GraphInput("rows", "pooled", ("item",)),)
        graph = StoredGraph(network(), inputs, ("label",), {"w": "model.w"}, {}, probes)
        tensors = tensors or {"model.w": weights_of(number)}
        extras = checkpoints.extras_for(engine_of(box), tensors, None)
        extras = extras._replace(graph=replace(graph, **changes).to_bytes())
        with _saving.for_writing(f"served/{number}") as folder:
            checkpoints.save_delta(engine_of(box), checkpoints.Destination(folder, extras))
        return (box.table.pull(KEYS)[:, 2:] @ weights_of(number))[:, 0]

    return export


@pytest.fixture
def connect():
    def start():
        server = stack.enter_context(boxps.Server.create_local_server("served", poll_seconds=0.01))
        return stack.enter_context(boxps.Client(server.target))

    with ExitStack() as stack:
        yield start


def external_tensor():
    tensor = helper.make_tensor("secret", FLOAT, [1], [0.0])
    tensor.ClearField("float_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="outside.bin")
    return helper.make_node("Constant", [], ["read"], value=tensor)


def in_a_branch(node):
    branch = helper.make_graph([node], "branch", [], [])
    return helper.make_node("If", ["flat"], ["chosen"], then_branch=branch, else_branch=branch)


CONTRIB = helper.make_node("Gelu", ["flat"], ["other"], domain="com.microsoft")
FUNCTION = helper.make_function("mine", "Relu", ["x"], ["y"], [], [])
FAULTS = {
    "custom operator": {"onnx": network(CONTRIB)},
    "custom operator, 'com.microsoft": {"onnx": network(in_a_branch(CONTRIB))},
    "custom operator, '::Memcpy": {"onnx": network(helper.make_node("Memcpy", ["flat"], ["x"]))},
    "defines a custom operator": {"onnx": network(functions=[FUNCTION])},
    "another file": {"onnx": network(in_a_branch(external_tensor()))},
    "Loop": {"onnx": network(helper.make_node("Loop", ["", ""], ["x"]))},
    "not ONNX": {"onnx": b"\xff" * 9},
    "cannot load": {"onnx": network(helper.make_node("Relu", ["nothing"], ["x"]))},
    "where the trainer gave": {"tensors": {"model.w": weights_of(2.01)}},
    "NaN": {"tensors": {"model.w": weights_of(np.nan)}},
    "has the shape": {"tensors": {"model.w": np.zeros(3, np.float32)}},
    "is missing": {"weights": {"w": "model.other"}},
    "no probes": {"probes": ()},
    "its records lack": {"inputs": (GraphInput("rows", "pooled", ("user",)),)},
    "does not fit": {"inputs": (GraphInput("rows", "pooled", ("item",), counts=True),)},
    "unknown kind": {"inputs": (GraphInput("rows", "other", ("item",)),)},
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_faulty_version_is_refused_and_the_last_one_stays_whole(publish, connect, cause):
    Path("outside.bin").write_bytes(bytes(4))
    expected = publish(1)
    client = connect()
    version = client.status()["version"]
    assert not np.allclose(publish(2, **FAULTS[cause]), expected)
    wait_until(lambda: client.status()["faults"])
    status = client.status()
    assert (cause in status["faults"][0], status["version"]) == (True, version), status
    np.testing.assert_allclose(client.predict({"item": ["a", "b"]}), expected, atol=1e-6)


def test_rows_and_weights_switch_together(publish, connect):
    versions = [publish(1)]
    client = connect()
    for number in range(2, 12):
        versions.append(publish(number))
        while not np.allclose(found := client.predict({"item": ["a", "b"]}), versions[-1]):
            np.testing.assert_allclose(found, versions[-2], atol=1e-6)


def test_without_the_runtime_rows_are_served_and_predict_names_the_extra(
    publish, connect, monkeypatch
):
    publish(1)
    monkeypatch.setattr(session, "has_runtime", bool)
    client = connect()
    assert client.pull(KEYS).any()
    with pytest.raises(boxps.StateError, match=r"boxps\[serve\]"):
        client.predict({"item": ["a"]})


def test_a_stored_graph_scores_as_its_trainer_did():
    folder = Path(make_graph.__file__).with_name("graph")
    with (
        boxps.Server.create_local_server(folder / "model") as server,
        boxps.Client(server.target) as client,
    ):
        found = client.predict(make_graph.RECORDS)
    expected = json.loads((folder / "expected.json").read_text())
    np.testing.assert_allclose(found, expected, atol=1e-6)
