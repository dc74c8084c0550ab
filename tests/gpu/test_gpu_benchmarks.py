"""The benchmarks' code for a GPU, on the stand-in."""

import json
import runpy
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from standin.tensors import on_gpus

pytestmark = pytest.mark.standin

BENCHES = Path(__file__).parents[2] / "benches"


@pytest.fixture
def run(monkeypatch, capsys):
    """Gives the JSON of a benchmark's last line."""
    monkeypatch.syspath_prepend(BENCHES)

    def run(name, *options):
        monkeypatch.setattr(sys, "argv", [name, *map(str, options)])
        with suppress(SystemExit):
            runpy.run_path(str(BENCHES / name), run_name="__main__")
        return json.loads(capsys.readouterr().out.splitlines()[-1])

    return run


def test_a_step_waits_for_nothing_and_has_few_launches(run):
    figures = run("gpu_counts.py", "--steps", 32, "--batch-size", 8)
    assert list(figures) == ["syncs_per_step", "uploaded_bytes_per_step", "launches_per_step"]
    assert figures["syncs_per_step"] == 0
    assert figures["uploaded_bytes_per_step"] <= 256
    assert 2 <= figures["launches_per_step"] <= 8


def test_jobs_and_their_peers_keep_to_the_gpu_and_are_judged(run, monkeypatch):
    monkeypatch.setattr("on_gpu.sparse.kernel_shares", lambda step: {})
    monkeypatch.setattr("on_gpu.sparse.ROUNDS", 1)
    monkeypatch.setattr("on_gpu.jobs.LATER_PASSES", 1)
    with on_gpus():
        figures = run("gpu.py", "--records", 8, "--batch-sizes", 8, "--vocabulary", 99)
    assert [case["error"] for case in figures.values() if "error" in case] == []
    assert figures["dnn on cuda, batch 8"]["pass_over_embedding_bag"] > 0
    assert figures["goals_met"].keys() == {
        "sweep_share_of_dense_part, dnn on cuda, batch 8",
        "pull_share_of_copy, uniform, batch 8",
        "step_over_embedding_bag, uniform, batch 8",
    }
