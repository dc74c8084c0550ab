"""`--precision bf16` in a `Trainer` and in the job."""

import json
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch

import boxps
import standin
from boxps import _core, _saving
from boxps.trainer import Job, Trainer, run_job
from boxps.trainer._fit import instance_of
from boxps.trainer._job.job_file import as_toml
from helpers import DEVICE
from networks import Noisy, two_labels, write_days

JOB = Job(
    ["20260101.csv"],
    model="deepfm",
    hidden=[8],
    dropout=0.1,
    precision="bf16",
    label=["click", "buy"],
    dense=["price"],
    dim={"*": 4, "item": 6},
    pass_rows=100,
    batch_size=20,
    out="run",
    device=DEVICE,
)


@pytest.fixture(autouse=True)
def logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_days(".", days=1)


def bits(trainer):
    model = instance_of(trainer)
    return model.fingerprint(), {name: it.tolist() for name, it in model.tensors().items()}


def stop(result):
    raise KeyboardInterrupt


@pytest.mark.cpu_only
def test_a_run_keeps_its_precision_and_resumes_with_the_same_bits(run, write):
    whole = run_job(replace(JOB, out=None)).trainer
    assert bits(whole) != bits(run_job(replace(JOB, out=None, precision="fp32")).trainer)
    with pytest.raises(KeyboardInterrupt):
        run_job(JOB, on_pass=stop)
    with pytest.raises(boxps.CheckpointError, match="precision = bf16, and this job has fp32"):
        run_job(replace(JOB, precision="fp32"))
    on_ssd = {"memory_limit": 64 << 20, "ssd_path": "tier"}
    passes = []
    from_file = Job.from_toml(write(as_toml(JOB), ".toml"), out="run", config=on_ssd)
    assert bits(run_job(from_file, on_pass=passes.append).trainer) == bits(whole)
    assert len(passes) == 2
    stored = _saving.open_commit("run").saved().tensors
    assert stored["model.first.weight"].dtype == np.float32

    test = two_labels(300, 1)
    assert run("predict", "run", "20260101.csv", "--output", "scores.csv")[0] == 0
    served = np.loadtxt("scores.csv", delimiter=",")
    np.testing.assert_allclose(served, whole.predict(test), atol=1e-6)

    kept, changed = Trainer.load("run"), Trainer.load("run", precision="fp32")
    for trainer in (whole, kept, changed):
        trainer.fit(test, batch_size=50)
    assert bits(kept) == bits(whole) != bits(changed)


@pytest.mark.cpu_only
def test_a_float32_run_goes_on_in_bfloat16_only_by_init(monkeypatch):
    monkeypatch.setattr("boxps.torch._export.keeper.GraphKeeper.version", lambda *_: (b"", None))
    monkeypatch.setattr("boxps.torch._export.keeper.GraphKeeper.prepare", lambda _: None)
    run_job(replace(JOB, precision="fp32"))
    assert "precision" not in json.dumps(_saving.open_commit("run").notes)
    with pytest.raises(boxps.CheckpointError, match=r"precision = fp32, .* with --init"):
        run_job(JOB)
    assert instance_of(run_job(replace(JOB, init="run", out="next")).trainer).records_learned == 600
    assert _saving.open_commit("next").notes["trainer"]["precision"] == "bf16"


@pytest.mark.cpu_only
@pytest.mark.parametrize("model", ["dnn", "dcn", Noisy])
def test_it_learns_as_much_as_float32(model):
    aucs = []
    for precision in ("fp32", "bf16"):
        trainer = Trainer(model, label="click", hidden=[32], precision=precision)
        train, test = (two_labels(1500, seed).drop_columns("buy") for seed in (0, 1))
        trainer.fit(train, batch_size=32)
        aucs.append(trainer.evaluate(test).auc)
    assert aucs[0] > 0.8
    assert 0 < abs(aucs[1] - aucs[0]) < 0.01


@pytest.mark.cuda
@pytest.mark.usefixtures("torch_device")
@pytest.mark.parametrize("model", ["dnn", "deepfm"])
def test_a_gpu_s_graph_takes_the_queued_steps(model, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda it: replays.append(1) or replay(it))
    options = {"label": "click,buy", "hidden": [8], "dim": {"*": 4, "item": 6}, "precision": "bf16"}
    graphed, queued = (Trainer(model, cuda_graph=it, **options) for it in (True, False))
    on_cpu = Trainer(model, device="cpu", **options)
    for trainer in (graphed, queued, on_cpu):
        trainer.fit(two_labels(240, 0), batch_size=20)
    assert len(replays) > 5
    assert bits(graphed) == bits(queued)
    test = two_labels(50, 1)
    np.testing.assert_allclose(graphed.predict(test), on_cpu.predict(test), atol=0.01)


@pytest.mark.parametrize("model", ["lr", "fm"])
def test_a_built_in_model_refuses_it(run, model):
    status, _, error = run("train", "20260101.csv", "--model", model, "--precision", "bf16")
    assert status != 0
    assert f"{model} multiplies no matrices, so it takes no --precision bf16" in error


@pytest.mark.cpu_only
@pytest.mark.parametrize("is_native", [True, False])
def test_a_processor_that_lacks_it_is_named(run, monkeypatch, is_native):
    monkeypatch.setattr(_core, "cpu_has_bfloat16", lambda: is_native)
    assert ("no bf16" in run("doctor")[1]) != is_native
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Trainer("dnn", label="click,buy", precision="bf16").fit(two_labels(100, 0))
    assert any("this processor has no bfloat16" in str(it.message) for it in caught) != is_native


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("always:this processor has no bfloat16")
def test_the_command_says_so_once_for_all_its_sweeps(run, monkeypatch):
    monkeypatch.setattr(_core, "cpu_has_bfloat16", lambda: False)
    options = ("--label", "click", "--dense", "price", "--ignore", "buy", "--hidden", 8)
    options += ("--model", "dnn", "--precision", "bf16", "--epochs", 2)
    status, _, error = run("train", "20260101.csv", *options)
    assert (status, error.count("has no bfloat16")) == (0, 1)


@pytest.mark.standin
@pytest.mark.usefixtures("torch_device")
def test_a_gpu_that_lacks_it_is_named(monkeypatch):
    monkeypatch.setattr(standin.controls(), "capability", 7)
    with pytest.warns(RuntimeWarning, match="stand-in has no bfloat16 .* compute capability 8.0"):
        Trainer("dnn", label="click,buy", precision="bf16").fit(two_labels(40, 0))
