"""Steps that are not waited for, with and without a graph, against ordinary ones and the CPU."""

import gc
from itertools import count

import numpy as np
import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

import boxps
from boxps import Slot, TableSpec
from boxps.torch import DCN, DNN, DeepFM, Embedding, fused_seqpool_cvm, pull_box_sparse
from boxps.trainer import FactorizationMachine, Trainer
from helpers import LABEL, multislot_text, random_records
from standin.tensors import traffic

pytestmark = pytest.mark.cuda

BATCH = 24
NUMBERS = [Slot("x", "float32", dense=2), Slot("user", dense=1)]
SLOTS = [LABEL, *NUMBERS, Slot("a"), Slot("b", weight="w"), Slot("w", "float32")]
TWO_TABLES = [*SLOTS[:4], Slot("b", weight="w", table="ids", counted=False), SLOTS[5]]
IDS = boxps.Config(dtype="float16", admit_probability=0.5, eager_vectors=True, initial_range=0.1)
# A hook makes each step an ordinary one.
WAITING = {"on_batch": lambda batch, variables: None}


def clicks(batches, seed=0):
    """The last batch is short."""
    random = np.random.default_rng(seed)
    return [
        [[int(1 in a)], random.normal(size=2).round(2), [n % 7], a, b, [0.5] * len(b)]
        for n, (a, b) in enumerate(random_records(seed, batches * BATCH - 5, keys=300))
    ]


class Network(torch.nn.Module):
    """Two pulls of one table, a buffer, and a loss that an x of 99 makes infinite."""

    def __init__(self, data):
        super().__init__()
        self.sums = Embedding(data.box, ["b", "a"])
        self.means = Embedding(data.box, ["a"], pooling="mean")
        self.norm, self.head = torch.nn.BatchNorm1d(2), torch.nn.Linear(17, 1)

    def rows(self, batch):
        return self.means(batch)

    def forward(self, batch):
        x = batch.tensor("x")
        parts = [self.sums(batch), self.rows(batch), self.norm(x)]
        logit = self.head(torch.cat([part.flatten(1) for part in parts], 1))
        loss = binary_cross_entropy_with_logits(logit, batch.tensor("label"))
        loss = loss + (0 / (x[:, 0] - 99)).sum()
        return {"loss": loss, "pred": logit.sigmoid(), "is_even": batch.tensor("user") % 2 == 0}


def fused_adam(parameters):
    return torch.optim.Adam(parameters, 0.01, fused=True)


class Run:
    def __init__(self, write, kind, records, *, optimizer=fused_adam, device="cuda", **config):
        slots = config.pop("slots", SLOTS)
        tables = {"ids": TableSpec(9, config=IDS)} if slots is TWO_TABLES else {}
        config = boxps.Config(initial_range=0.1, **config)
        self.box = boxps.BoxWrapper(4, config=config, tables=tables, device=device)
        self.box.init_metric("AucCalculator", "auc", bucket_size=1000)
        self.box.init_metric("WuAucCalculator", "by user", uid_varname="user")
        self.data = boxps.BoxPSDataset(self.box)
        path = write(multislot_text(records))
        self.data.update_settings(use_var=slots, filelist=[path], batch_size=BATCH)
        torch.manual_seed(0)
        self.model, self.optimizer = FactorizationMachine(), None
        if kind is not FactorizationMachine:
            self.model = kind(self.data, **({} if issubclass(kind, Network) else {"hidden": [8]}))
            self.optimizer = optimizer(self.model.to(device).parameters())
        self.reports = []

    def sweep(self, **options):
        self.reports.append(
            boxps.train_from_dataset(self.model, self.data, self.optimizer, **options)
        )

    def train(self, pass_rows=10**6, **options):
        for _ in self.data.passes(pass_rows):
            self.data.local_shuffle(seed=1)
            self.sweep(**options)
        return self

    def begin(self):
        self.data.load_into_memory()
        self.data.begin_pass()
        return self

    def bits(self):
        states = [self.model.state_dict(), *getattr(self.optimizer, "state", {}).values()]
        return {
            "rows": [table.to_arrow() for table in self.box.tables.values()],
            "dense": [{name: it.tolist() for name, it in state.items()} for state in states],
            "records": [(it.records, it.batches, it.skipped_records) for it in self.reports],
            "by user": self.box.get_metric_msg("by user"),
        }

    def figures(self):
        auc = self.box.get_metric_msg("auc")
        return [*auc, auc.log_loss, *(report.loss for report in self.reports)]


def assert_same(run, expected):
    assert run.bits() == expected.bits()
    assert run.figures() == pytest.approx(expected.figures(), rel=1e-9)


@pytest.mark.parametrize(
    ("kind", "slots"),
    [(DNN, SLOTS), (DeepFM, TWO_TABLES), (DCN, SLOTS), (Network, SLOTS)],
    ids=["DNN", "DeepFM on two tables", "DCN", "a network of one's own"],
)
def test_a_graph_and_a_queue_give_the_bits_of_ordinary_steps(write, torch_device, kind, slots):
    def run(**options):
        return Run(write, kind, clicks(15), slots=slots).train(7 * BATCH, **options)

    graphed = run(cuda_graph=True)
    assert "graph" in graphed.reports[1].seconds
    assert_same(graphed, run(**WAITING))
    assert_same(run(cuda_graph=False), run(**WAITING))


@pytest.mark.parametrize("kind", [DNN, FactorizationMachine])
def test_they_are_within_rounding_of_the_cpu(write, torch_device, kind):
    gpu, cpu = (Run(write, kind, clicks(36), device=it).train() for it in ("cuda", "cpu"))
    keys = range(300)
    np.testing.assert_allclose(gpu.box.table.pull(keys), cpu.box.table.pull(keys), 0, 1e-5)
    assert gpu.figures() == pytest.approx(cpu.figures(), abs=1e-5)
    for name, values in gpu.model.state_dict().items():
        np.testing.assert_allclose(values.tolist(), cpu.model.state_dict()[name], 1e-4, 1e-5)


def test_later_sweeps_of_a_pass_count_nothing_twice_and_follow_new_rates(write, torch_device):
    def run(**options):
        run = Run(write, DNN, clicks(5), dtype="float16").begin()
        for number, update_sparse in enumerate([False, True, True, True]):
            if number == 3:
                run.box.set_learning_rate(0.3)
                run.optimizer.param_groups[0]["lr"] = 0.1
                run.data.local_shuffle()
            run.sweep(update_sparse=update_sparse, **options)
        run.data.end_pass()
        return run

    assert_same(run(), run(**WAITING))


def spoiled(*batches):
    records = clicks(12)
    for batch in batches:
        records[batch * BATCH + 3][1] = [99, 0]
    return records


@pytest.mark.parametrize(
    ("optimizer", "cuda_graph"),
    [(fused_adam, True), (fused_adam, False), (torch.optim.Adam, False)],
    ids=["in a graph", "fused", "not fused"],
)
@pytest.mark.parametrize("skips", [False, True], ids=["raises", "skips"])
def test_a_bad_step_and_those_behind_it_change_nothing(
    write, torch_device, optimizer, cuda_graph, skips
):
    def run(**options):
        settings = {"optimizer": optimizer, "skip_bad_gradients": skips, "dtype": "float16"}
        run = Run(write, Network, spoiled(5, 6, 9), **settings).begin()
        if skips:
            run.sweep(**options)
            assert run.reports[0].skipped_records == 3 * BATCH
        else:
            with pytest.raises(boxps.DataError, match=f"line {5 * BATCH + 1}: the loss is nan"):
                run.sweep(**options)
        keys = len(run.box.table)
        run.data.end_pass()
        assert keys == len(run.box.table.to_arrow())
        return run

    assert_same(run(cuda_graph=cuda_graph), run(**WAITING))


@pytest.mark.parametrize("is_captured", [True, False], ids=["in a capture", "after a push"])
def test_ctrl_c_leaves_what_it_would_in_an_ordinary_step(write, torch_device, is_captured):
    def run(**options):
        run, calls = Run(write, Network, clicks(6), dtype="float16").begin(), count(1)

        def interrupt_the_third(*_):
            if next(calls) == 3:
                raise KeyboardInterrupt

        if is_captured:
            run.model.register_forward_pre_hook(interrupt_the_third)
        else:
            run.optimizer.register_step_post_hook(interrupt_the_third)
        with pytest.raises(KeyboardInterrupt):
            run.sweep(**options)
        run.sweep(**options)
        run.data.end_pass()
        return run

    queued, waiting = run(cuda_graph=is_captured).bits(), run(**WAITING).bits()
    assert queued["rows"] == waiting["rows"]
    # The statistics of batch normalization are those of the steps that have ended.
    assert queued == waiting or not is_captured


@pytest.mark.parametrize("kind", [DNN, FactorizationMachine])
@pytest.mark.parametrize("fault", ["label", "sparse gradient"])
def test_so_it_is_with_a_ready_made_model(write, torch_device, kind, fault):
    records = clicks(9)
    bad = records[6 * BATCH + 2]
    bad[:] = [[2], *bad[1:]] if fault == "label" else [[1], *bad[1:4], [299], [1e30]]

    def run(**options):
        run = Run(write, kind, records).begin()
        with pytest.raises(boxps.DataError) as caught:
            run.sweep(**options)
        run.data.end_pass()
        return run, str(caught.value).rpartition(", line")[2]

    (queued, message), (waiting, expected) = run(), run(**WAITING)
    assert message == expected
    assert_same(queued, waiting)


@pytest.mark.parametrize("model", ["lr", "fm", "dnn"])
def test_a_trainer_skips_bad_records_and_reports_as_on_the_cpu(write, torch_device, model):
    random = np.random.default_rng(0)
    lines = [f"{int(n % 3 == 0)},u{n % 9},i{n % 6},{random.normal():.2f},1" for n in range(500)]
    lines[333] = "1,u1,i1,0.5,1e30"
    path = write("\n".join(["click,user,item,x,weight", *lines]), ".csv")
    results = []
    for device in ("cuda", "cpu"):
        trainer = Trainer(model, device=device)
        data = boxps.BoxPSDataset(trainer.box)
        data.update_settings(filelist=[path], skip_bad_lines=True, label="click", dense=["x"])
        data.set_columns(label="click", dense=["x"], weight="weight", group="user")
        both = trainer.fit(data, pass_rows=250, batch_size=25), trainer.evaluate(data)
        results.append(
            [getattr(it, name) for it in both for name in ("auc", "log_loss", "records")]
        )
        assert both[0].skipped_lines == 1
    assert results[0] == pytest.approx(results[1], abs=1e-4)


def test_scoring_counts_every_kind_of_metric_and_prints_its_lines(write, torch_device, capsys):
    figures = []
    for options in ({}, WAITING):
        run = Run(write, Network, clicks(9)).train(**WAITING).begin()
        run.box.init_metric("MaskAucCalculator", "even", mask_varname="is_even")
        lines = {"print_period": 4, "fetch_list": ["pred"]}
        run.reports.append(boxps.infer_from_dataset(run.model, run.data, **lines, **options))
        printed = capsys.readouterr().err
        figures.append((pytest.approx(run.figures()), run.box.get_metric_msg("even"), printed))
        assert printed.count("batch") == 2
    assert figures[0][1:] == figures[1][1:]
    assert figures[0][0].expected == figures[1][0]


class Unpooled(Network):
    def rows(self, batch):
        return Embedding(self.box, ["a"], pooling=None)(batch)["a"].padded(1)[0]


class ReadsTheHost(Network):
    def rows(self, batch):
        return self.means(batch) * float(batch["x"].max() > 0)


class Branches(Network):
    def rows(self, batch):
        return self.means(batch) * (2 if batch.tensor("x").sum() > 0 else 1)


class DrawsAndBranches(Branches):
    def rows(self, batch):
        rows = super().rows(batch)
        return rows + 0 * torch.rand_like(rows)


@pytest.mark.parametrize(
    ("kind", "settings", "options", "cause"),
    [
        (Unpooled, {}, {}, "unpooled rows"),
        (ReadsTheHost, {}, {}, r"reads batch\['x'\] on the host"),
        (DrawsAndBranches, {}, {}, "captur"),
        (Network, {"optimizer": torch.optim.Adam}, {}, "fused=True"),
        (Network, {}, WAITING, "a hook"),
        (Network, {"device": "cpu"}, {}, "on the CPU"),
    ],
)
def test_a_step_that_cannot_be_captured_says_why_and_still_trains(
    write, torch_device, kind, settings, options, cause
):
    runs = [Run(write, kind, clicks(6), **settings) for _ in range(2)]
    for run in runs:
        run.model.box = run.box
    with pytest.warns(RuntimeWarning, match=f"not captured as a CUDA graph, because .*{cause}"):
        runs[0].train(cuda_graph=True, **options)
    assert_same(runs[0], runs[1].train(**WAITING))


def test_a_graph_follows_a_metric_s_number_of_buckets(write, torch_device):
    """A real driver may give the second histogram the first one's address."""

    def run(**options):
        run = Run(write, DNN, clicks(6)).begin()
        box = run.box
        for phase, buckets in enumerate([900, 1000]):
            box.init_metric("AucCalculator", f"{phase}", metric_phase=phase, bucket_size=buckets)
        for _ in range(3):
            run.sweep(**options)
            box.flip_phase()
        return [figure for name in "01" for figure in box.get_metric_msg(name)]

    assert run() == pytest.approx(run(**WAITING), rel=1e-9)


@pytest.mark.filterwarnings("error")
def test_what_is_dropped_during_a_capture_does_not_spoil_it(write, torch_device):
    others = [boxps.BoxWrapper(1, device="cuda")]

    class Drops(Network):
        def rows(self, batch):
            if torch.cuda.is_current_stream_capturing():
                assert not gc.isenabled()
                others.pop().finalize()
            return self.means(batch)

    Run(write, Drops, clicks(5)).train(cuda_graph=True)
    assert (others, gc.isenabled()) == ([], True)


def test_a_hook_on_a_ready_made_network_sees_every_step(write, torch_device):
    run, calls = Run(write, DNN, clicks(6)), []
    run.model.last.register_forward_hook(lambda *_: calls.append(1))
    run.train()
    assert len(calls) == 6


def waits(controls):
    return controls.main_thread_waits + traffic.blocking_reads + traffic.blocking_uploads


class Pooling(Network):
    """The layers that need each record's rows."""

    def rows(self, batch):
        label = batch.tensor("label")
        cvm = torch.cat([torch.ones_like(label), label], 1)
        (filtered,) = fused_seqpool_cvm([batch["a"]], "sum", cvm, need_filter=True)
        rows = boxps.torch.continuous_value_model(pull_box_sparse(batch["a"], 7), cvm)
        means = boxps.torch.sequence_pool(rows, "average")
        return (filtered + means)[:, 2:] + Unpooled.rows(self, batch)[:, 0]


@pytest.mark.standin
@pytest.mark.parametrize("kind", [DNN, Pooling, FactorizationMachine])
def test_more_steps_wait_no_more_and_upload_next_to_nothing(write, torch_device, controls, kind):
    costs = []
    for batches in (4, 12):
        run = Run(write, kind, clicks(batches)).begin()
        run.model.box = run.box
        run.data.local_shuffle()
        before = waits(controls), controls.bytes_to_device + traffic.uploaded_bytes
        run.sweep()
        after = waits(controls), controls.bytes_to_device + traffic.uploaded_bytes
        costs.append(np.subtract(after, before))
        run.box.finalize()
    more_waits, more_bytes = costs[1] - costs[0]
    assert more_waits == 0
    assert more_bytes <= 8 * 4


@pytest.mark.standin
def test_a_ready_made_network_s_graph_serves_later_passes(write, torch_device, controls):
    records = [[*record[:3], [n + 1], [n % 5 + 1], [1]] for n, record in enumerate(clicks(19))]
    run, replays = Run(write, DNN, records[: 18 * BATCH]), []
    for _ in run.data.passes(6 * BATCH):
        before = controls.graph_launches
        run.sweep()
        replays.append(controls.graph_launches - before)
    run.box.finalize()
    # A sweep's first step is an ordinary one, and a graph is rehearsed once.
    assert replays == [4, 5, 5]
