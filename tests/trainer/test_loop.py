"""`train_from_dataset`, `infer_from_dataset`, and their dumps."""

import copy
import math
import threading
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import boxps
from boxps import infer_from_dataset, train_from_dataset
from boxps.torch import DCN, DNN, DeepFM, Embedding, pull_box_sparse, sequence_pool
from boxps.trainer import FactorizationMachine, Trainer
from helpers import LABEL, labelled, random_records, run_python, sgd_box

KEYS = range(30)


class Network(nn.Module):
    """Needs no label. `lookup` gives each slot's pooled rows, without their counts."""

    def __init__(self, lookup=None):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(15, 2)
        self.lookup = lookup or self.pull

    @staticmethod
    def pull(batch):
        x, y = pull_box_sparse([batch["x"], batch["y"]], 7)
        again = pull_box_sparse(batch["x"], 7)
        return [sequence_pool(rows)[:, 2:] for rows in (x, y, again)]

    def forward(self, batch):
        fc = self.layer(torch.cat(self.lookup(batch), 1))
        return {"fc": fc, "loss": fc.tanh().sum(1).mean() / 100}


class Listed(nn.Module):
    def forward(self, values):
        return [values]


def read_dump(folder):
    """The fields of each record by id, and the values of each parameter line by heading."""
    fields = {}
    parameters = {}
    for line in (folder / "part-00000").read_text().split("\n")[:-1]:
        if "\t" not in line:
            heading, *values = line.split(":")
            parameters[heading] = values
            continue
        ins_id, content, *cells = line.split("\t")
        cells = [cell.split(":") for cell in cells]
        assert all(int(count) == len(values) for _, count, *values in cells)
        fields[ins_id] = {"content": content} | {name: values for name, _, *values in cells}
    return fields, parameters


def with_ids(records, first=0):
    return [[[f"id{n}"], [f"c{n}"], *record] for n, record in enumerate(records, first)]


@pytest.fixture
def opened(dataset):
    def make(box, records, slots=("x", "y"), batch_size=20):
        settings = {"parse_ins_id": True, "parse_content": True}
        data = dataset(box, with_ids(records), slots, batch_size, **settings)
        data.begin_pass()
        return data

    return make


def train_plainly(rows, days):
    """The same training on a torch table. Returns that, and each step's fc, its gradient, bias."""
    table = torch.tensor(rows[:, 2:], requires_grad=True)
    model = Network(
        lambda records: [
            torch.stack([table[record[slot]].sum(0) for record in records]) for slot in (0, 1, 0)
        ]
    )
    optimizer = torch.optim.SGD(model.parameters(), 5)
    steps = []
    for records in (day[start : start + 20] for day in days for start in range(0, len(day), 20)):
        optimizer.zero_grad()
        outputs = model(records)
        outputs["fc"].retain_grad()
        outputs["loss"].backward()
        optimizer.step()
        table.data -= len(records) * table.grad
        table.grad = None
        steps.append((outputs["fc"].detach(), outputs["fc"].grad, model.layer.bias.tolist()))
    return table.detach(), steps


@pytest.mark.device
def test_two_passes_with_a_preload_and_dumps_match_plain_torch(dataset, tmp_path):
    days = [random_records(seed, 200, keys=30) for seed in (0, 1)]
    box = sgd_box(4, 0, KEYS)
    before = box.table.pull(KEYS)
    model = Network()
    optimizer = torch.optim.SGD(model.parameters(), 5)
    settings = {"load": False, "parse_ins_id": True, "parse_content": True}
    first, second = (
        dataset(box, with_ids(day, 200 * n), "xy", 20, **settings) for n, day in enumerate(days)
    )

    def train(data, folder, by_id):
        with pytest.warns(
            UserWarning, match="'nope' .* there are: fc, loss, fc@GRAD, ins_id"
        ) as log:
            report = train_from_dataset(
                model,
                data,
                optimizer,
                dump_fields=["fc", "fc@GRAD", "nope"],
                dump_fields_path=tmp_path / folder,
                dump_param=["layer.bias"],
                enable_random_dump=True,
                dump_interval=5,
                random_with_lineid=by_id,
            )
        assert (len(log), report.records, report.batches) == (1, 200, 10)
        return read_dump(tmp_path / folder)

    first.load_into_memory()
    first.begin_pass()
    second.preload_into_memory()
    by_id = train(first, "a/b", True)
    first.end_pass(True)
    second.wait_preload_done()
    second.begin_pass()
    at_random = train(second, "c", False)
    second.end_pass()

    table, steps = train_plainly(before, days)
    after = box.table.pull(KEYS)
    np.testing.assert_allclose(after[:, 2:], table, atol=1e-4)
    keys = [key for day in days for record in day for bag in record for key in bag]
    np.testing.assert_array_equal(after[:, 0] - before[:, 0], np.bincount(keys, minlength=30))
    assert list(by_id[0]) == [
        f"id{n}" for n in range(200) if xxhash.xxh64_intdigest(f"id{n}".encode()) % 5 == 0
    ]
    assert 25 < len(at_random[0]) < 55
    assert len({int(ins_id[2:]) % 20 for ins_id in at_random[0]}) > 12
    for day, (fields, parameters) in enumerate((by_id, at_random)):
        for ins_id, cells in fields.items():
            step, row = divmod(int(ins_id[2:]), 20)
            assert (list(cells), cells["content"]) == (
                ["content", "fc", "fc@GRAD"],
                f"c{ins_id[2:]}",
            )
            np.testing.assert_allclose(np.float32(cells["fc"]), steps[step][0][row], 1e-3, 1e-4)
            np.testing.assert_allclose(
                np.float32(cells["fc@GRAD"]), steps[step][1][row], 1e-2, 1e-8
            )
        assert list(parameters) == [f"({n},layer.bias)" for n in range(10)]
        biases = [bias for *_, bias in steps[10 * day :][:10]]
        np.testing.assert_allclose(np.float32(list(parameters.values())), biases, atol=1e-4)


def test_a_dump_has_slots_sequences_and_their_gradients_and_leaves_out_the_rest(opened, tmp_path):
    data = opened(sgd_box(1), [[[2**64 - 1, 4], []], [[], [6]]])

    def model(batch):
        rows = pull_box_sparse(batch["x"], 4)
        (pooled,) = boxps.torch.fused_seqpool_cvm([rows], "sum", [[1, 1], [1, 0]])
        cube = torch.arange(-4, 4, dtype=torch.int32).view(2, 2, 2)
        return {"rows": rows, "a\tb": cube, "id": torch.tensor([-1, 1]), "loss": pooled.mean()}

    names = ["x", "rows@GRAD", "a\tb", "id", "loss", "content"]
    with pytest.warns(UserWarning, match="is left out") as log:
        train_from_dataset(model, data, dump_fields=names, dump_fields_path=tmp_path)
    assert ["'loss'" in str(log[0].message), "'content'" in str(log[1].message)] == [True, True]
    assert (tmp_path / "part-00000").read_text().splitlines() == [
        f"id0\tc0\tx:2:{2**64 - 1}:4\trows@GRAD:8{':1:1:0.125:0.125' * 2}\t"
        f"a\\tb:4:-4:-3:-2:-1\tid:1:{2**64 - 1}",
        "id1\tc1\tx:0\trows@GRAD:0\ta\\tb:4:0:1:2:3\tid:1:1",
    ]


def test_floats_are_dumped_as_c_prints_them(opened, box, tmp_path):
    data = opened(box, [[[], []]])
    edges = [0.0, -0.0, 1e-4, 9.999995e-5, 999999.5, 100000.5, 1e5, 1e6, 1.5e-5, 120000.0, 5e-324]
    many = np.random.default_rng(0).normal(size=50_000) * 10.0 ** (np.arange(50_000) % 16 - 8)

    def check(values):
        options = {"dump_param": ["v"], "dump_fields_path": tmp_path}
        infer_from_dataset(lambda _: {"v": np.array(values)}, data, **options)
        assert read_dump(tmp_path) == ({}, {"(0,v)": [f"{value:g}" for value in values]})

    check(edges + many.tolist())
    given(st.lists(st.floats() | st.floats(width=32)))(check)()


@pytest.mark.device
def test_the_join_phase_and_inference_leave_alone_what_they_should(opened):
    box = sgd_box(4, 0, KEYS)
    model = nn.Sequential(Network(), nn.Identity())
    model[1].eval()
    before = box.table.fingerprint()
    modes = []
    model.register_forward_hook(lambda *_: modes.append((model.training, torch.is_grad_enabled())))
    data = opened(box, random_records(0, 30, keys=30))
    start = model[0].layer.weight.clone()
    first, second = infer_from_dataset(model, data), infer_from_dataset(model, data, batch_size=7)
    assert (first.loss, second.batches) == (pytest.approx(second.loss), 5)
    assert torch.equal(model[0].layer.weight, start)
    train_from_dataset(model, data, torch.optim.SGD(model.parameters(), 1), update_sparse=False)
    data.end_pass()
    assert not torch.equal(model[0].layer.weight, start)
    assert box.table.fingerprint() == before
    assert (modes, model[1].training) == ([(False, False)] * 7 + [(True, True)] * 2, False)


@pytest.mark.device
def test_the_built_in_model_goes_through_the_same_loop(box, opened, tmp_path):
    data = opened(box, [[[1], [5]]] * 30, [LABEL, "a"])
    model = FactorizationMachine()
    box.init_metric("AucCalculator", "all")
    train_from_dataset(
        model, data, update_sparse=False, dump_param=["bias"], dump_fields_path=tmp_path
    )
    assert len(box.table) == 0 < float(read_dump(tmp_path)[1]["(1,bias)"][0])
    reports = [train_from_dataset(model, data) for _ in range(2)]
    box.get_metric_msg("all")
    assert infer_from_dataset(model, data).loss == pytest.approx(box.get_metric_msg("all").log_loss)
    data.end_pass()
    assert (box.table.pull([5])[0, 0], reports[1].loss < reports[0].loss) == (30, True)


def test_lines_are_printed_on_request_with_the_time_by_stage(box, opened, capsys):
    data = opened(box, random_records(0, 100, keys=30))
    model = Network()
    optimizer = torch.optim.SGD(model.parameters(), 0)
    infer_from_dataset(model, data)
    assert capsys.readouterr() == ("", "")
    options = {"print_period": 2, "fetch_list": ["fc"], "fetch_info": ["out"]}
    infer_from_dataset(model, data, **options)
    bias = model.layer.bias
    shown = f"mean loss {bias.tanh().sum() / 100:.6g}, out {bias.mean():.6g}"
    lines = [f"batch {n}: {20 * n} records, {shown}" for n in (2, 4)]
    assert capsys.readouterr().err.splitlines() == lines
    report = train_from_dataset(model, data, optimizer, debug=True)
    stages = ["batch", "pull", "forward", "backward", "push", "optimizer", "hooks"]
    assert (list(report.seconds), min(report.seconds.values()) > 0) == (stages, True)
    assert capsys.readouterr().err.split("; ")[1].split()[::2] == stages


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.device
def test_a_loss_that_is_not_finite_reaches_neither_part(opened, skip):
    box = sgd_box(4, skip_bad_gradients=skip)
    weight = nn.Parameter(torch.zeros(()))
    data = opened(box, [[[1], []], [[2], []], [[3], []]], batch_size=1)

    def model(batch):
        factor = math.inf if batch["x"].values[0] == 2 else 1
        return (pull_box_sparse(batch["x"], 7).sum() + weight + 1) * factor

    with nullcontext() if skip else pytest.raises(boxps.DataError, match="the loss is"):
        assert train_from_dataset(model, data, torch.optim.SGD([weight], 0.25)).skipped_records == 1
    data.end_pass()
    assert (box.table.pull([1, 2, 3])[:, 0].tolist(), weight) == ([1, 0, skip], -0.25 * (1 + skip))


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (Network(), {}, ValueError, "needs an optimizer"),
        (lambda batch: Network()(batch), {}, ValueError, "needs an optimizer"),
        (lambda _: {"cost": 1}, {}, ValueError, "named 'loss'; it has: cost"),
        (lambda _: {"loss": torch.ones(2)}, {}, ValueError, "one value"),
        (lambda _: torch.ones(2, 1), {}, TypeError, r"dict of named tensors.*Tensor\[2, 1\]"),
        (lambda _: torch.ones(()), {}, ValueError, "depends on nothing"),
        ("dnn", {}, TypeError, "torch module or a function"),
        (print, {"dump_field": []}, TypeError, "unknown keyword 'dump_field'.* dump_fields"),
        (print, {"dump_fields": "fc"}, TypeError, "must be a list"),
        (print, {"dump_interval": 0}, ValueError, "dump_interval"),
    ],
)
def test_a_mistake_is_named(box, opened, model, options, error, message):
    data = opened(box, [[[1], [2]]])
    with pytest.raises(error, match=message):
        train_from_dataset(model, data, **options)
    data.end_pass()
    with pytest.raises(boxps.StateError, match="begin_pass"):
        train_from_dataset(model, data)


@pytest.mark.device
def test_batches_that_are_prepared_ahead_are_those_of_a_plain_iteration(box, dataset):
    records = labelled(random_records(0, 20_000))
    data = dataset(box, records, [LABEL, "a", "b"], 300)
    data.local_shuffle()
    data.begin_pass()
    for batch in data:
        box.push(batch, np.ones((len(batch), 2, 7)))
    plain = iter(data)

    def compare(batch):
        other = next(plain)
        np.testing.assert_array_equal(box.pull(batch), box.pull(other))
        for _ in range(2):
            np.testing.assert_array_equal(batch["label"], other["label"])
        return {}

    assert infer_from_dataset(compare, data).records == 20_000
    with pytest.raises(boxps.StateError, match="has ended"):
        infer_from_dataset(lambda _: data.end_pass() or {}, data)


@pytest.mark.parametrize("network", [DNN, DeepFM, DCN])
def test_each_network_is_its_formula(dataset, network):
    box = sgd_box(3, 0, KEYS)
    data = dataset(box, "", [LABEL, boxps.Slot("f", "float32", dense=2), "a", "b", "c"])
    model = network(data, hidden=(6, 5))
    rows, dense = torch.randn(9, 3, 4, requires_grad=True), torch.randn(9, 2)
    inputs = crossed = torch.cat([rows.flatten(1), dense], 1)
    expected = model.last(model.hidden[0](model.first(inputs).relu()).relu())
    if network is DeepFM:
        pairs = sum(rows[:, i, 1:] * rows[:, j, 1:] for i, j in [(0, 1), (0, 2), (1, 2)])
        expected = expected + (pairs.sum(1) + rows[..., 0].sum(1))[:, None]
    if network is DCN:
        for down, up in model.crosses:
            crossed = inputs * (crossed @ (up.weight @ down.weight).T + up.bias) + crossed
        expected = expected + model.crossed(crossed)
    outputs = model._logit([rows], dense), expected
    torch.testing.assert_close(*outputs)
    wanted = [rows, *model.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(output.sum(), wanted) for output in outputs))


def test_a_network_is_seeded_scores_unlabelled_records_and_leaves_torch_s_seed_alone(dataset):
    records = labelled(random_records(0, 300))
    state = torch.get_rng_state()
    trainers = [Trainer("deepfm", seed=seed, threads=n) for seed, n in ((1, 1), (1, 3), (2, 1))]
    for trainer in trainers:
        trainer.fit(dataset(trainer.box, records, [LABEL, "a", "b"], load=False))
    first, same, other = (trainer.box.table.fingerprint() for trainer in trainers)
    assert first == same != other
    assert torch.equal(torch.get_rng_state(), state)
    for scorer in (trainer, Trainer("fm")):
        scorer.evaluate(dataset(scorer.box, records, [LABEL, "a", "b"], load=False))
        data = dataset(scorer.box, [record[1:] for record in records])
        data.begin_pass()
        assert math.isnan(infer_from_dataset(scorer.model, data, fetch_list=["pred"]).loss)


def test_without_torch_functions_can_be_scored_and_networks_say_what_they_need(write):
    script = """
        import sys, boxps
        from boxps._cli import main
        data = boxps.BoxPSDataset()
        data.init(format="criteo", filelist=sys.argv[1:])
        for _ in data.passes(9):
            print(boxps.infer_from_dataset(lambda batch: {"loss": 0.5}, data).loss)
        print("torch" in sys.modules)
        sys.modules["torch"], sys.stderr = None, sys.stdout
        print(main(["train", sys.argv[1], "--format", "criteo", "--model", "dnn"]))
    """
    loss, is_imported, message, status = run_python(script, write("1\n")).splitlines()
    assert (loss, is_imported, "pip install torch" in message, status) == (
        "0.5",
        "False",
        True,
        "1",
    )


@pytest.mark.device
def test_each_occurrence_counts_once_however_sweeps_are_cut_short_shuffled_or_widened(dataset):
    records = labelled(random_records(0, 300, keys=30))
    boxes = [boxps.BoxWrapper(4) for _ in "ab"]
    for box, count in zip(boxes, (None, False), strict=True):
        data = dataset(box, records, [LABEL, "x", "y"], 40)
        data.begin_pass()
        for slots, pooling, batches in [("x", "sum", 3), ("yx", None, 4), ("xy", "sum", 8)] * 2:
            embedding = Embedding(box, list(slots), pooling=pooling)
            for batch in list(data)[:batches]:
                pulled = embedding(batch)
                parts = [pulled] if pooling else [rows.values for rows in pulled.values()]
                sum((part - 1).square().sum() for part in parts).backward()
                embedding.step(count=count)
            data.local_shuffle()
        data.end_pass()
    counts = np.zeros((30, 2))
    for (label,), *own in records:
        np.add.at(counts, own[0] + own[1], (1, label))
    np.testing.assert_array_equal(boxes[0].table.pull(KEYS)[:, :2], counts)
    np.testing.assert_array_equal(*(box.table.pull(KEYS)[:, 2:] for box in boxes))


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("setting", ["compiled", "copied", "beside inference"])
def test_the_table_learns_the_same_in_any_setting(opened, setting):
    boxes = [sgd_box(4, 0, KEYS) for _ in range(2)]
    for box in boxes:
        embedding = Embedding(box, ["x", "y", "x"])
        data = opened(box, random_records(0, 60, keys=30))
        model = Network(nn.Sequential(embedding, nn.Flatten(), Listed()))
        inside, done = threading.Event(), threading.Event()

        def waits(_, inside=inside, done=done):
            inside.set()
            done.wait()
            return {}

        other = threading.Thread(target=infer_from_dataset, args=[waits, data])

        def start_other(*_, other=other, inside=inside):
            if not inside.is_set():
                other.start()
                inside.wait()

        is_changed = box is boxes[1]
        if is_changed and setting != "beside inference":
            model = (
                copy.deepcopy(model)
                if setting == "copied"
                else torch.compile(model, backend="eager")
            )
        on_batch = start_other if is_changed and setting == "beside inference" else None
        train_from_dataset(model, data, torch.optim.SGD(model.parameters(), 1), on_batch=on_batch)
        done.set()
        if on_batch:
            other.join()
        data.end_pass()
    assert boxes[0].table.fingerprint() == boxes[1].table.fingerprint()


def test_a_loop_inside_autocast_sees_its_own_updates(box, opened):
    data = opened(box, [[[1], []]] * 5, batch_size=1)
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    with torch.autocast("cpu"):
        report = train_from_dataset(
            lambda _: layer(torch.ones(1, 1)).sum(), data, torch.optim.SGD(layer.parameters(), 1)
        )
    assert report.loss == np.mean([1, 0, -1, -2, -3])


def test_a_bad_dense_gradient_under_a_finite_loss_is_not_applied(opened):
    weight = nn.Parameter(torch.zeros(()))
    data = opened(sgd_box(skip_bad_gradients=True), [[[1], []]])
    report = train_from_dataset(
        lambda _: weight.sqrt(), data, torch.optim.SGD([weight], 1), update_sparse=False
    )
    assert (report.skipped_records, weight) == (1, 0)


def test_fields_that_are_no_arrays_are_left_out_of_a_dump(box, opened, tmp_path):
    outputs = {"ragged": [[1], [2, 3]], "slots": [torch.ones(2, 1)] * 2, "kept": [4, 5]}
    options = {"dump_fields": [*outputs, "kept@GRAD"], "dump_fields_path": tmp_path}
    with pytest.warns(UserWarning, match="not one dense array|has no gradient") as log:
        infer_from_dataset(lambda _: outputs, opened(box, [[[], []]] * 2), **options)
    assert (len(log), read_dump(tmp_path)[0]["id1"]) == (3, {"content": "c1", "kept": ["5"]})
