"""The graphs that a `Trainer` and a job save."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pyarrow.csv
import pytest
import torch
from stored_graphs import check_against_torch, stored

import boxps
import shop
from boxps import _saving
from boxps._graph.session import GraphSession
from boxps.torch import attach_graph
from boxps.trainer import Trainer
from launch import torchrun
from networks import NOISY, Noisy, two_labels, write_days

tracing = pytest.importorskip("boxps.torch._export.tracing")

EXAMPLES = Path(__file__).parents[2] / "examples"
DAYS = ("{date}.csv", "--days", "20260101..20260102", "--label", "click,buy", "--dense", "price")


def check(folder, trainer, path):
    data = trainer.dataset()
    data.set_filelist([path])
    data.load_into_memory()
    data.begin_pass()
    graph = check_against_torch(folder, trainer.model, data)
    data.end_pass()
    return graph


def fitted(path, model, roles, **options):
    trainer = Trainer(model, threads=1, **options)
    data = boxps.BoxPSDataset(trainer.box)
    data.set_filelist([path])
    data.update_settings(**roles)
    trainer.fit(data, batch_size=100)
    return trainer


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def exports(monkeypatch):
    """The exporters that have been called."""
    calls = []
    for name in ("by_torchscript", "by_torch_export"):

        def export(traced, name=name, original=getattr(tracing, name)):  # noqa: B008
            calls.append(name)
            return original(traced)

        monkeypatch.setattr(tracing, name, export)
    return calls


@pytest.mark.device
@pytest.mark.parametrize("model", ["dnn", "deepfm", "dcn"])
def test_a_ready_made_network_has_an_input_for_each_table_and_one_of_floats(model, exports):
    shop.write_log("log.csv", 600, 0)
    trainer = fitted("log.csv", model, shop.ROLES, **shop.MIXED)
    for _ in range(2):
        trainer.save("model")
    graph = check("model", trainer, "log.csv")
    assert [(it.kind, it.slots) for it in graph.inputs] == [
        ("pooled", ("hour",)),
        ("pooled", ("user", "item", "history")),
        ("dense", ("price", "age")),
    ]
    assert not graph.tensors
    assert all(0.001 < it.output.min() < it.output.max() < 0.999 for it in graph.probes)
    assert exports == ["by_torchscript"]


@pytest.mark.parametrize(
    "roles", [{"ignore": ["price"]}, {"ignore": ["user", "item"], "dense": ["price"]}]
)
def test_several_labels_with_only_ids_or_only_floats(roles):
    pyarrow.csv.write_csv(two_labels(600, 0), "log.csv")
    trainer = fitted("log.csv", "deepfm", roles, label=["click", "buy"])
    trainer.save("model")
    graph = check("model", trainer, "log.csv")
    assert (graph.labels, len(graph.inputs)) == (("click", "buy"), 1)


def test_a_network_that_init_has_refitted(report):
    shop.write_log("old.csv", 400, 0, columns=("label", "user", "item", "price"))
    shop.write_log("new.csv", 400, 1)
    report("old.csv", "--model", "deepfm", "--dense", "price", "--dim", 4, "--out", "old")
    report("new.csv", "--model", "deepfm", *shop.MIXED_FLAGS, "--init", "old", "--out", "new")
    check("new", Trainer.load("new"), "new.csv")


@pytest.mark.parametrize(
    ("model", "roles", "options"),
    [
        (
            "din.py:DIN",
            {"categories": ["item"], "split": {"history": "^"}},
            {"share": {"history": "item"}},
        ),
        ("mmoe.py:MMoE", {"dense": ["price"], "ignore": ["history"]}, {"label": ["click", "buy"]}),
        ("two_tower.py:TwoTower", {"categories": ["user", "item"]}, {}),
    ],
)
def test_the_example_networks(model, roles, options, exports):
    pyarrow.csv.write_csv(runpy.run_path(EXAMPLES / "make_logs.py")["log"](800, 0), "log.csv")
    trainer = fitted("log.csv", f"{EXAMPLES}/{model}", roles, **{"label": "click"} | options)
    trainer.save("model")
    check("model", trainer, "log.csv")
    assert exports == ["by_torchscript"]


def test_the_example_of_a_loop_of_one_s_own(run):
    example = runpy.run_path(EXAMPLES / "custom_model.py")
    data = boxps.BoxPSDataset(box := boxps.BoxWrapper(4, threads=1))
    data.init(label="label", batch_size=100)
    data.set_filelist([example["write_clicks"](Path("log.csv"), 600, 1)])
    # Some initial weights leave its few hidden units dead.
    torch.manual_seed(0)
    model = example["Network"](box, ["user", "ad", "site"])
    attach_graph(model, data)
    box.save("untrained")
    assert _saving.open_commit("untrained").notes["schema"]["embedded"] == ["user", "ad", "site"]
    data.load_into_memory()
    data.begin_pass()
    boxps.train_from_dataset(model, data, torch.optim.Adam(model.parameters(), 0.01))
    data.end_pass()
    box.save("model")
    data.begin_pass()
    check_against_torch("model", model, data)
    expected = torch.cat([model(batch)["pred"].detach()[:, 0] for batch in data])
    status, out, error = run("predict", "model", "log.csv")
    assert status == 0, error
    assert np.array(out.split(), float) == pytest.approx(expected.numpy(), abs=1e-5)


def test_a_job_exports_once_and_every_commit_has_its_own_version(report, exports):
    write_days(".", 2)
    report(*DAYS, "--model", NOISY, "--pass-rows", 200, "--out", "run")
    assert exports == ["by_torchscript"]
    folders = sorted(Path("run/serving").glob("*/*"))
    graphs = [stored(folder)[0] for folder in folders]
    assert len(folders) == 6
    assert len({graph.onnx for graph in graphs}) == 1
    # A base has the weights of its day's last delta.
    assert len({graph.probes[0].output.tobytes() for graph in graphs}) == 4
    trainer = Trainer.load("run", model=Noisy)
    for folder in ("run", "run/serving/20260102/base", "run/serving/20260102/delta-0002"):
        check(folder, trainer, "20260101.csv")


def test_exporting_changes_no_bit_of_a_run(report, exports):
    write_days(".", 2)
    arguments = "20260101.csv", *DAYS[3:], "--model", NOISY, "--pass-rows", 100
    arguments += "--test", "20260102.csv"
    plain = report(*arguments)
    assert not exports
    assert report(*arguments, "--out", "run")["test_logloss"] == plain["test_logloss"]


class OnTheHost(Noisy):
    steps = 0

    def forward(self, batch):
        OnTheHost.steps += self.training
        self.cheapest = np.min(batch["price"])
        return super().forward(batch)


@pytest.mark.filterwarnings("always:.*is saved without a graph")
def test_a_network_without_a_graph_is_reported_before_its_first_step_and_trains(monkeypatch):
    write_days(".", 1)
    monkeypatch.setattr(OnTheHost, "steps", 0)
    warned = []
    monkeypatch.setattr(
        "warnings.showwarning", lambda it, *_: warned.append((str(it), OnTheHost.steps))
    )
    job = boxps.trainer.Job(
        files=["20260101.csv"],
        model=OnTheHost,
        label="click",
        dense=["price"],
        pass_rows=100,
        out="run",
    )
    assert boxps.trainer.run_job(job).passes == 3
    commit = _saving.open_commit("run")
    reason = commit.notes["trainer"]["no_graph"]
    assert "batch['price'] on the host" in reason
    assert warned == [
        (f"OnTheHost is saved without a graph, so no server can score it: {reason}", 0)
    ]
    assert commit.native.graph() == b""


def test_a_missing_library_is_named_with_its_extra(monkeypatch):
    shop.write_log("log.csv", 100, 0)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.warns(UserWarning, match=r"needs onnxruntime, from `pip install 'boxps\[torch\]'`"):
        fitted("log.csv", "dnn", shop.ROLES).save("model")
    assert Trainer.load("model").box.table.total_len()


ON_RANKS = """
import boxps, boxps.torch, torch
from boxps.trainer import Trainer
from networks import Noisy

trainer = Trainer("deepfm", label="click")
data = boxps.BoxPSDataset(trainer.box)
data.set_filelist(["20260101.csv"])
data.update_settings(dense=["price"], shared_input=True)
trainer.fit(data)
trainer.save("trainer")

model = Noisy(data)
model.register_forward_pre_hook(lambda *_: torch.distributed.all_reduce(torch.ones(1)))
try:
    boxps.torch.attach_graph(model, data)
except ValueError as error:
    print(error)
boxps.torch.attach_graph(torch.nn.parallel.DistributedDataParallel(Noisy(data)), data)
trainer.box.save("own")
"""


@pytest.mark.long
@pytest.mark.cpu_only
def test_on_ranks_the_first_exports_and_all_learn_of_a_failure():
    write_days(".", 1)
    Path("script.py").write_text(ON_RANKS)
    done = torchrun(2, "script.py", env={"BOXPS_RANK_TIMEOUT": 60})
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("it calls torch.distributed.all_reduce") == 2
    check("trainer", Trainer.load("trainer"), "20260101.csv")
    GraphSession(*stored("own"), 1).check_probes()
