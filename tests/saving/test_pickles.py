"""A pickle names its class by module, so the modules of version 1 must go on having them."""

import pickle

import pytest

import boxps
from boxps import ops, trainer
from boxps import torch as layers

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize(
    ("module", "kind"),
    [
        ("boxps._batch", boxps.Ragged),
        ("boxps._saving", boxps.Saved),
        ("boxps._slot", boxps.Slot),
        ("boxps.ops._base", ops.BackwardGraph),
        ("boxps.ops._collective", ops.CollectiveComm),
        ("boxps.ops._modes", ops.CollectiveCommMode),
        ("boxps.ops._packing", ops.ParamPackConcat),
        ("boxps.ops._remote", ops.RemoteSend),
        ("boxps.ops._small", ops.CondTake),
        ("boxps.torch._data_norm", layers.DataNorm),
        ("boxps.torch._embedding", layers.Sequences),
        ("boxps.torch._layers", layers.BatchFC),
        ("boxps.trainer._job", trainer.Job),
        ("boxps.trainer._daily", trainer.JobResult),
        ("boxps.trainer._results", trainer.Result),
        ("boxps.trainer._progress", trainer.SweepReport),
        ("boxps.trainer._importance", trainer.Importance),
        ("boxps.serving._definition", boxps.ServerDef),
    ],
)
def test_a_class_is_found_where_old_pickles_look_for_it(module, kind):
    assert pickle.loads(f"c{module}\n{kind.__name__}\n.".encode()) is kind


def test_a_metric_s_definition_is_found_under_its_old_name():
    definition, _ = boxps.metrics.Metric().__getstate__()
    assert pickle.loads(b"cboxps.metrics\n_Definition\n.") is type(definition)
