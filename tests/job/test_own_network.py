"""A user's network in the job, and in the commands that read a run."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

import boxps
import boxps.nn
import networks
from boxps import _saving
from boxps.torch import DeepFM
from boxps.trainer import Job, Trainer, run_job
from boxps.trainer._fit import instance_of
from helpers import DEVICE, run_python
from launch import torchrun
from networks import NOISY, Noisy, two_labels, write_days

SOURCE = Path(networks.__file__).read_text()
FLAGS = ("--label", "click,buy", "--dense", "price", "--pass-rows", 100, "--batch-size", 20)
DAYS = ("{date}.csv", *FLAGS, "--days", "20260101..20260103")
ONE_DAY = ("20260101.csv", *FLAGS, "--model", "net.py:Noisy", "--out", "run")
JOB = Job(
    ["{date}.csv"],
    model=Noisy,
    label=["click", "buy"],
    dense=["price"],
    pass_rows=100,
    batch_size=20,
    days="20260101..20260103",
    out="run",
    device=DEVICE,
)


@pytest.fixture(autouse=True)
def logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_days(".")
    Path("net.py").write_text(SOURCE)


def bits(folder):
    """Of the latest checkpoint and of every export: the id, which covers the rows, and tensors."""
    found = {}
    for place in [Path(folder), *Path(folder).glob("serving/*/*")]:
        commit = _saving.open_commit(place)
        tensors = {name: it.tobytes() for name, it in commit.saved().tensors.items()}
        found[place.relative_to(folder)] = tensors, place != Path(folder) and commit.manifest["id"]
    return found, instance_of(Trainer.load(folder, model=NOISY)).fingerprint()


class StopError(Exception):
    pass


def stop(result):
    raise StopError


@pytest.mark.device
def test_a_run_that_stops_after_each_pass_or_rolls_back_has_the_unbroken_run_s_bits():
    whole = run_job(replace(JOB, out="whole"))
    for number in range(9):
        torch.manual_seed(number)
        with pytest.raises(StopError):
            run_job(JOB, on_pass=stop)
    assert run_job(JOB).train.labels["buy"].auc == whole.train.labels["buy"].auc
    assert bits("run") == bits("whole")
    assert run_job(replace(JOB, resume_from=8)).resumed_passes == 8
    assert bits("run") == bits("whole")


KILLS = """
import os, random, signal, sys, time
sys.path.insert(0, sys.argv[1])
import networks, torch, torch._dynamo
from boxps._cli import main

def attempt(out, delay):
    # The child says when it has saved a pass, and is killed at some moment after that.
    saved, saying = os.pipe()
    if not (child := os.fork()):
        os.dup2(saying, 2)
        os._exit(main(["train", *sys.argv[3:], "--out", out]))
    os.close(saying)
    with open(saved) as lines:
        for line in lines:
            if delay is not None and line.startswith("pass"):
                time.sleep(delay)
                os.kill(child, signal.SIGKILL)
                break
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

dice = random.Random(0)
ends = [attempt("run", dice.random() * 0.04) for _ in range(int(sys.argv[2]))]
print("ends", ends.count(-signal.SIGKILL), attempt("run", None), attempt("whole", None))
"""


@pytest.mark.cpu_only
@pytest.mark.parametrize("kills", [2, pytest.param(20, marks=pytest.mark.long)])
def test_a_run_that_is_killed_ends_with_the_unbroken_run_s_bits(kills):
    write_days(".", records=200 * kills)
    flags = (*DAYS, "--model", NOISY, "--threads", 1)
    printed = run_python(
        KILLS, *map(str, (Path(networks.__file__).parent, kills, *flags)), uses_torch=True
    )
    assert printed.splitlines()[-1] == f"ends {kills} 0 0"
    assert bits("run") == bits("whole")


@pytest.mark.heavy
@pytest.mark.long
def test_two_ranks_resume_exactly():
    Path("job.py").write_text(
        "from boxps._cli import main\n"
        f"job = ['train', *{list(map(str, DAYS))}, '--model', {NOISY!r}, '--out']\n"
        "assert not main([*job, 'whole'])\n"
        "assert not main([*job, 'run', '--days', '20260101'])\n"
        "assert not main([*job, 'run'])\n"
    )
    done = torchrun(2, "job.py")
    assert done.returncode == 0, done.stderr
    assert bits("run") == bits("whole")
    # Every rank has stepped the scheduler once for each batch of all.
    loaded = instance_of(Trainer.load("run", model=Noisy))
    assert loaded.dense.schedule.scheduler.last_epoch == 45


@pytest.mark.parametrize("model", ["dnn", "deepfm", "dcn", NOISY])
def test_each_label_has_its_own_figures_and_predictions(run, model):
    write_days(".", 2, 3000)
    named = ("--model", model)
    training = ("20260101.csv", "--test", "20260102.csv", *FLAGS, "--pass-rows", 1500, *named)
    status, out, error = run("train", *training, "--group", "user", "--out", "run", "--json")
    assert status == 0, error
    assert error.count("click: AUC") == error.count("; buy: AUC") == 2
    assert "categories: 'user', 'item'; dense: 'price'" in error
    assert run("predict", "run", "20260102.csv", *named, "--output", "scores")[0] == 0
    scores, test = np.loadtxt("scores", delimiter=","), two_labels(3000, 2)
    figures, logged = json.loads(out), json.loads(Path("run/tests.jsonl").read_text())["labels"]
    assert figures["test_auc"] == figures["labels"]["click"]["test_auc"]
    for label, pred in zip(("click", "buy"), scores.T, strict=True):
        truth, own = test[label].to_numpy() > 0, figures["labels"][label]
        assert own["test_auc"] == pytest.approx(roc_auc_score(truth, pred), abs=1e-4)
        assert own["test_logloss"] == pytest.approx(log_loss(truth, pred), abs=1e-5)
        assert min(own["test_auc"], own["test_wuauc"]) > 0.7
        assert (logged[label]["auc"], logged[label]["clicks"]) == (own["test_auc"], truth.sum())
    for label, column in {"click": "item", "buy": "price"}.items():
        _, out, _ = run("importance", "run", "20260102.csv", *named, "--label", label, "--json")
        best, *others = json.loads(out)["slots"]
        assert best["name"] == column
        assert best["auc_loss"] > 0.2 > 0.03 > max(other["auc_loss"] for other in others)
    rows = Trainer.load("run", model=model).box.table.to_arrow()
    assert sum(rows["click"].to_pylist()) == 2 * two_labels(3000, 1)["click"].to_numpy().sum()


def test_a_folder_is_read_without_the_code_and_never_runs_it(run):
    Path("net.py").write_text(f"{SOURCE}\nopen('ran', 'w').close()\n")
    assert run("train", *DAYS, "--model", "net.py:Noisy", "--out", "run")[0] == 0
    Path("ran").unlink()
    status, _, error = run("importance", "run", "20260101.csv")
    assert (status, "pass --model FILE.py:Noisy" in error) == (1, True)
    scores = np.loadtxt(run("predict", "run", "20260101.csv")[1].splitlines(), delimiter=",")
    assert run("inspect", "run")[0] == 0
    assert run("report", "run", "--output", "page.html")[0] == 0
    page = Path("page.html").read_text("utf-8")
    assert all(text in page for text in ("<span>Noisy", "Quality: buy", "Calibration: click"))
    keys = boxps.hash_keys("item", range(20))
    served = boxps.ServingTable("run/serving/20260103/base").pull(keys)
    assert not Path("ran").exists()
    trainer = Trainer.load("run", model="net.py:Noisy")
    assert np.array_equal(served, trainer.box.table.pull(keys))
    data = trainer.dataset()
    data.set_filelist(["20260101.csv"])
    np.testing.assert_allclose(scores, trainer.predict(data), atol=1e-5)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("hidden=8", "hidden=9", "first.bias is float32[9], and was float32[8]"),
        ("self.last", "self.head", "head.bias is new; last.weight is gone"),
        ("optim.Adam(", "optim.AdamW(", "the optimizer is AdamW, and was Adam"),
        ("self.parameters()", "[*self.parameters()][::-1]", "has them in another order"),
        ("return optimizer, ", "return optimizer  # ", "scheduler is none, and was SequentialLR"),
    ],
)
def test_a_resume_with_another_network_says_what_differs(run, old, new, message):
    assert run("train", *ONE_DAY)[0] == 0
    Path("net.py").write_text(SOURCE.replace(old, new))
    status, _, error = run("train", *ONE_DAY)
    assert (status, message in error) == (1, True), error


@pytest.mark.filterwarnings("always:Noisy has changed")
def test_a_change_that_the_state_still_fits_is_told(run):
    assert run("train", *ONE_DAY)[0] == 0
    status, _, error = run("train", *ONE_DAY, "--model-option", "hidden=9")
    assert (status, "model_options = {}, and this job has {'hidden': 9}" in error) == (1, True)
    changes = {("0.05,", "0.5,"): "lr is 0.1, and was 0.01", ("relu", "tanh"): "code differs"}
    for (old, new), message in changes.items():
        Path("net.py").write_text(SOURCE.replace(old, new))
        status, _, error = run("train", *ONE_DAY)
        assert (status, message in error.replace("0.010000000000000002", "0.01")) == (0, True)
    # The stored rate is still the one in force after another pass has been saved.
    Path("net.py").write_text(SOURCE.replace("0.05,", "0.5,"))
    for _ in range(2):
        assert "lr is 0.1, and" in run("train", "20260101.csv", "20260102.csv", *ONE_DAY[1:])[2]


def test_init_keeps_the_weights_and_refuses_other_columns(run):
    assert run("train", *ONE_DAY)[0] == 0
    Path("net.py").write_text(
        SOURCE.replace("Adam(self.parameters(), 0.05", "SGD(self.parameters(), 0")
    )
    fork = (*ONE_DAY, "--init", "run", "--out", "fork")
    status, _, error = run("train", *fork, "--dim", 12)
    assert (status, "has widened the slot 'user' from 8 to 12" in error) == (1, True)
    status, _, error = run("train", *fork, "--model-option", "hidden=3")
    assert (status, "needs the same tensors in Noisy" in error) == (1, True)
    assert run("train", *fork)[0] == 0
    old, new = (_saving.open_commit(name).saved().tensors for name in ("run", "fork"))
    assert np.array_equal(old["model.first.weight"], new["model.first.weight"])
    assert (old["model.seen"], new["model.seen"]) == (15, 30)


@pytest.mark.filterwarnings("ignore:Noisy is saved without a graph.*weight 'price'")
def test_a_network_that_reads_the_weight_may_have_one(report):
    assert report(*ONE_DAY, "--weight", "price")["passes"] == 3


def test_a_job_file_names_a_module_and_its_options(report, monkeypatch):
    monkeypatch.delitem(sys.modules, "shop_net", raising=False)
    shutil.copy("net.py", "shop_net.py")
    Path("job.toml").write_text(
        'files = "20260101.csv"\nlabel = ["click", "buy"]\ndense = "price"\nout = "run"\n'
        'model = "shop_net:Noisy"\ndim = ["4", "user,item=6"]\n[model_options]\nhidden = 5\n'
    )
    assert report("--job", "job.toml", "--model-option", "dropout=0.25")["model"] == "Noisy"
    model = Trainer.load("run", model=Noisy).model
    assert (model.first.weight.shape, model.dropout) == ((5, 15), 0.25)


def test_a_ready_made_class_is_that_model_and_takes_options():
    job = replace(JOB, days="20260101", label="click", ignore=["buy"])
    run_job(replace(job, model=DeepFM))
    assert _saving.open_commit("run").manifest["requires"] == ["layers", "decays", "dense_curves"]
    assert run_job(replace(job, model="deepfm")).resumed_passes == 3
    run_job(replace(job, model="dcn", model_options={"hidden": (5, 3)}, out="small"))
    assert Trainer.load("small").model.last.in_features == 3
    assert "own_network" in _saving.open_commit("small").manifest["requires"]


@pytest.mark.parametrize(
    ("flags", "edit", "message"),
    [
        (("--model", "net.py:Nosy"), (), "net.py has no class 'Nosy'; it defines: Noisy"),
        (("--model", "gone.py:Noisy"), (), "gone.py: No such file"),
        (("--model", "net.py:Path"), (), "Path must be a subclass of torch.nn.Module"),
        (("--model-option", "hiden=3"), (), "is it 'hidden'?"),
        (("--model", "fm"), (), "fm predicts one label, and not all of click, buy"),
        (("--model", "lr", "--model-option", "a=1"), (), "lr takes no --model-option"),
        (("--weight", "price"), ('batch.tensor("price")', "torch.ones(20, 1)"), "never reads it"),
        (("--label", "click,sale"), (), "there is no label 'sale'"),
        (("--label", "click,Click"), (), "name a column twice"),
        ((), ("logit.sigmoid()", "logit[:, 0]"), "a 'pred' of shape [20, 2]"),
        ((), ("nn.Linear(hidden,", "nn.LazyLinear("), "Noisy.last.weight is lazy"),
        ((), ("self.last = ", "self.m = nn.Linear(1, 1, device='meta'); self.last = "), "the meta"),
        ((), ("return optimizer, ", "return [optimizer], "), "not list, SequentialLR"),
        (
            (),
            ("SequentialLR(optimizer, stages, [5, 40])", "ReduceLROnPlateau(optimizer)"),
            "metric",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Noisy is saved without a graph")
def test_a_mistake_is_named_before_anything_is_saved(run, flags, edit, message):
    Path("net.py").write_text(SOURCE.replace(*edit) if edit else SOURCE)
    status, _, error = run("train", *ONE_DAY, *flags)
    assert (status, message in error) == (1, True), error
    assert not list(Path("run").glob("manifest*"))


@pytest.mark.parametrize("kind", [boxps.nn.Embedding, type("Rows", (boxps.nn.Embedding,), {})])
def test_a_module_with_a_table_of_its_own_is_refused(kind):
    class Stray(Noisy):
        def __init__(self, dataset):
            super().__init__(dataset)
            self.own = kind(4)

    with pytest.raises(ValueError, match=r"Stray\.own is of boxps\.nn"):
        run_job(Job(["20260101.csv"], label="click", dense=["price"], model=Stray))


@pytest.mark.cpu_only
def test_the_command_spares_the_imports_the_collector_and_not_the_training():
    probe = "import gc; assert gc.isenabled() and gc.get_freeze_count(); values = "
    Path("net.py").write_text(SOURCE.replace("values = ", probe, 1))
    # Handlers run in reverse, so this one sees whether the exit can finalize those objects.
    code = "import atexit, gc; atexit.register(lambda: print(gc.get_freeze_count()))\n"
    code += "import contextlib, sys, boxps._cli\nwith contextlib.redirect_stderr(sys.stdout):\n"
    code += "    print(boxps._cli.main())"
    assert run_python(code, "train", *ONE_DAY[:-2], uses_torch=True).endswith("\n0\n0\n")


def test_a_network_that_passes_the_table_by_is_warned_of(run):
    assert "no row of the table" not in run("train", *ONE_DAY[:-2])[2]
    Path("net.py").write_text(SOURCE.replace("self.rows(batch)", "self.rows(batch).detach()"))
    assert "Noisy has trained no row of the table" in run("train", *ONE_DAY[:-2])[2]
