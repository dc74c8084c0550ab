"""A pickle names its class by module, so the modules of version 1 must go on having them."""

import pickle

import pytest

import boxps
from boxps import trainer

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize(
    ("module", "kind"),
    [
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
