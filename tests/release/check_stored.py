"""What the first release stores opens, scores as it did, and goes on as it would have.

`make test-release` runs this, with `BOXPS_RELEASE` naming a folder in which that is installed.
"""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from release import programs

pytestmark = pytest.mark.filterwarnings("ignore::boxps.DataWarning")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder, release = (
        tmp_path_factory.mktemp("release"),
        Path(os.environ["BOXPS_RELEASE"]).resolve(),
    )
    command = [sys.executable, programs.__file__, folder]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(release)}, check=True)
    expected = pickle.loads((folder / "expected.pickle").read_bytes())
    assert Path(expected["package"]).is_relative_to(release)
    assert not Path(programs.boxps.__file__).is_relative_to(release)
    torch.set_num_threads(1)
    return folder / "stored", expected


@pytest.fixture
def expected(stored, tmp_path, monkeypatch):
    """The release's own results. The test runs in a copy of what that has stored."""
    monkeypatch.chdir(shutil.copytree(stored[0], tmp_path / "copy"))
    return stored[1]


def assert_same(found, expected):
    """Rows must have the same bits. Scores may be rounded otherwise, as by a stored graph."""
    assert found.keys() == expected.keys()
    differing = [
        name
        for name, value in expected.items()
        if not (
            np.allclose(found[name], value, rtol=0, atol=2e-6)
            if isinstance(value, np.ndarray)
            else found[name] == value
        )
    ]
    assert differing == []


@pytest.mark.parametrize("name", programs.TRAINERS)
def test_a_saved_trainer_scores_and_learns_alike(expected, name):
    assert_same(programs.use_trainer(name), expected["trainers"][name])


@pytest.mark.parametrize("rule", programs.RULES)
def test_a_table_s_checkpoints_and_exports_go_on(expected, rule):
    assert_same(programs.use_table(rule), expected["tables"][rule])


def test_pickles_load_and_work(expected):
    assert_same(programs.use_pickles(), expected["pickles"])


@pytest.mark.parametrize("name", programs.JOBS)
def test_a_killed_job_ends_as_the_release_s_unbroken_one(expected, run, name):
    resumed, found = programs.finish_job(name)
    assert resumed == programs.KILLED_AFTER
    assert_same(found, expected["jobs"][name])
    assert run("inspect", f"run-{name}", "--verify")[0] == 0


@pytest.mark.parametrize("name", ["fm", "deepfm"])
def test_so_does_one_that_is_rolled_back(expected, name):
    resumed, found = programs.finish_job(name, resume_from=programs.KILLED_AFTER - 1)
    assert resumed == programs.KILLED_AFTER - 1
    assert_same(found, expected["jobs"][name])
