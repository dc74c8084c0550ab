"""The optional graph file of a commit. To storage it is only bytes."""

import json

import numpy as np
import pytest

import boxps
from boxps import _core, _saving
from boxps._engine import checkpoints
from boxps._engine.engine import engine_of
from helpers import push, sgd_box

TENSORS = {"w": np.ones(2)}


def save(write, box, folder, graph, tensors=TENSORS):
    extras = checkpoints.extras_for(engine_of(box), tensors, None)._replace(graph=graph)
    with _saving.for_writing(folder) as opened:
        write(engine_of(box), checkpoints.Destination(opened, extras))
    return _saving.open_commit(folder)


def test_a_graph_is_stored_verified_and_retired(tmp_path):
    box = sgd_box(keys=[1, 2], keep_checkpoints=1)
    save(checkpoints.save, box, tmp_path, b"first")
    commit = save(checkpoints.save, box, tmp_path, b"second")
    (file,) = tmp_path.glob("*.graph")
    assert commit.native.graph() == file.read_bytes() == b"second"
    file.write_bytes(b"sec0nd")
    assert [one.name for one in commit.native.verify([]) if one.fault] == [file.name]
    with pytest.raises(boxps.errors.CheckpointError, match="checksum"):
        commit.native.graph()

    assert save(checkpoints.save, box, tmp_path, b"").native.graph() == b""
    (manifest,) = tmp_path.glob("manifest-*")
    assert "graph" not in json.loads(manifest.read_text())["commit"]
    assert not file.exists()


def test_an_export_that_is_repeated_with_a_graph_keeps_its_id_and_gains_the_graph(tmp_path):
    def export(graph):
        box = sgd_box(keys=[1])
        _core.set_lineage(engine_of(box).table.native, 7)
        return save(checkpoints.save_delta, box, tmp_path, graph)

    first, second, third = map(export, (b"", b"graph", b"graph"))
    assert first.manifest["id"] == second.manifest["id"]
    assert (second.native.graph(), third.number) == (b"graph", second.number)


def test_a_served_graph_goes_with_the_tensors(tmp_path):
    box = sgd_box(keys=[1])
    save(checkpoints.save_delta, box, tmp_path, b"first")
    served = _core.ServingTable(_saving.for_reading(tmp_path), 1, 0, 1)
    for tensors, graph, expected in [
        (None, b"", b"first"),
        (TENSORS, b"second", b"second"),
        (TENSORS, b"", b""),
    ]:
        push(box, [1])
        save(checkpoints.save_delta, box, tmp_path, graph, tensors)
        assert served.apply(_saving.for_reading(tmp_path))
        assert served.graph() == expected
