"""A pickle names a class or function by module, so a released module path must still resolve."""

import importlib
import pickle
import subprocess
import sys

import pytest

import boxps

pytestmark = pytest.mark.cpu_only

# The private modules in which a release has defined public names. This may only grow.
RELEASED = {
    "boxps._batch": "Batch Ragged",
    "boxps._keys": "hash_keys",
    "boxps._saving": "Saved",
    "boxps._slot": "Slot",
    "boxps._sources.feed_description": "read_feed_description",
    "boxps._table": "Table",
    "boxps._table_spec": "TableSpec",
    "boxps.nn._collection": "EmbeddingBagCollection",
    "boxps.nn._convert": "convert wrapper_of",
    "boxps.nn._modules": "Embedding EmbeddingBag",
    "boxps.ops._base": "BackwardGraph apply",
    "boxps.ops._collective": "CollectiveComm",
    "boxps.ops._modes": "CollectiveCommMode",
    "boxps.ops._packing": "ParamPackConcat ParamPackSplit",
    "boxps.ops._remote": "RemoteRecv RemoteSend",
    "boxps.ops._small": "CondTake GetVarShape NMSKeep OprAttr",
    "boxps.serving._client": "Client",
    "boxps.serving._definition": "ServerDef",
    "boxps.serving._server": "Server",
    "boxps.serving._table": "ServingTable",
    "boxps.torch._cvm": "continuous_value_model fused_seqpool_cvm",
    "boxps.torch._data_norm": "DataNorm data_norm",
    "boxps.torch._embedding": "Embedding Sequences",
    "boxps.torch._layers": "BatchFC RankAttention batch_fc rank_attention",
    "boxps.torch._models": "DCN DNN DeepFM",
    "boxps.torch._optimizer": "SparseOptimizer",
    "boxps.torch._paddlebox": "pull_box_extended_sparse pull_box_sparse sequence_pool",
    "boxps.torch._state": "load_state state_tensors",
    "boxps.trainer._builtin": "FactorizationMachine",
    "boxps.trainer._daily": "JobResult run_job",
    "boxps.trainer._fit": "Trainer",
    "boxps.trainer._importance": "Importance slot_importance",
    "boxps.trainer._job": "Job",
    "boxps.trainer._loop": "infer_from_dataset train_from_dataset",
    "boxps.trainer._progress": "SweepReport",
    "boxps.trainer._results": "Result",
    "boxps._data.feed_description": "read_feed_description",
    "boxps.torch._export.attach": "attach_graph",
    "boxps._data.keys": "hash_keys",
    "boxps._model.builtin": "FactorizationMachine",
    "boxps.trainer._job.options": "Job",
    "boxps.trainer._loop.sweep": "infer_from_dataset train_from_dataset",
}
PUBLIC = ("boxps", "boxps.trainer", "boxps.torch", "boxps.nn", "boxps.ops")


def reference_to(module, name):
    return f"c{module}\n{name}\n.".encode()


@pytest.mark.parametrize("module", RELEASED)
def test_a_name_is_found_where_old_pickles_look_for_it(module):
    homes = [vars(importlib.import_module(one)) for one in PUBLIC]
    for name in RELEASED[module].split():
        public = [home[name] for home in homes if name in home]
        assert pickle.loads(reference_to(module, name)) in public


@pytest.mark.parametrize("public", PUBLIC)
def test_every_module_that_a_new_pickle_would_name_is_listed(public):
    module = importlib.import_module(public)
    for name in module.__all__:
        if "._" in (home := getattr(getattr(module, name), "__module__", "")):
            assert name in RELEASED.get(home, "").split(), (home, name)


def test_a_moved_name_is_found_before_boxps_has_been_imported():
    reference = reference_to("boxps._sources.feed_description", "read_feed_description")
    script = f"import pickle; print(pickle.loads({reference!r}).__name__)"
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert done.stdout == "read_feed_description\n"


@pytest.mark.parametrize(
    "path", [("boxps.metrics", "_Definition"), ("boxps._engine.metric", "Definition")]
)
def test_so_is_the_definition_within_a_pickled_metric(path):
    definition, _ = boxps.metrics.Metric().__getstate__()
    assert pickle.loads(reference_to(*path)) is type(definition)


def test_so_is_the_table_within_a_pickled_module():
    path = "boxps.torch._rows.table", "ModuleTable"
    assert pickle.loads(reference_to(*path)) is type(boxps.nn.Embedding(1)._table)
