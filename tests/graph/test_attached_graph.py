"""`attach_graph`, on what people write in a `forward`."""

import builtins
import copy
import random
import threading

import numpy as np
import pyarrow as pa
import pytest
import torch
from stored_graphs import check_against_torch, stored
from torch import nn

import boxps
import boxps.nn
import boxps.ops
from boxps import Slot, _saving
from boxps import torch as layers
from boxps.torch import Embedding, Sequences, attach_graph, load_state, state_tensors

onnx = pytest.importorskip("onnx")

IS_OLD_TORCH = torch.__version__ < "2.5"
needs_second_exporter = pytest.mark.skipif(IS_OLD_TORCH, reason="this torch has only the first")

SLOTS = [
    *(Slot(name, "float32", dense=1) for name in ("label", "share")),
    Slot("price", "float32", dense=2),
    Slot("hour", dense=1, hashed=False),
    Slot("item", hashed=False),
    Slot("seen", hashed=False),
    Slot("tags", hashed=False, weight="strength"),
    Slot("strength", "float32"),
]
WIDTH = 5


def records(count):
    dice = np.random.default_rng(0)
    tags = [dice.integers(100, 110, n % 3).tolist() for n in range(count)]
    return pa.table(
        {
            "label": (dice.random(count) < 0.3).astype(np.float32),
            "share": dice.random(count, np.float32),
            "price": dice.normal(size=(count, 2)).tolist(),
            "hour": dice.integers(0, 24, count),
            "item": dice.integers(1, 20, count),
            "seen": [dice.integers(1, 20, n % 9).tolist() for n in range(count)],
            "tags": tags,
            "strength": [dice.random(len(own)).tolist() for own in tags],
        }
    )


@pytest.fixture
def data():
    """A dataset with an open pass, whose rows have all been trained."""
    box = boxps.BoxWrapper(WIDTH - 1, config=boxps.Config(initial_range=0.5), threads=1)
    data = boxps.BoxPSDataset(box)
    data.set_use_var(SLOTS)
    data.set_arrow(records(100))
    data.update_settings(label="label", weight="share", batch_size=50)
    data.load_into_memory()
    data.begin_pass()
    for batch in data:
        gradient = np.random.default_rng(1).normal(size=box.pull(batch).shape) / 50
        box.push(batch, gradient, clicks=batch["label"])
    yield data
    box.finalize()


class Head(nn.Module):
    """A linear layer on what `features(self, batch)` gives. It always reads its label."""

    def __init__(self, data, features, **parts):
        super().__init__()
        torch.manual_seed(0)
        self.features = features
        self.sums = Embedding(data.box)
        self.lists = Embedding(data.box, ["seen", "tags"], pooling=None)
        for name, part in parts.items():
            setattr(self, name, part)
        with torch.no_grad():
            self.last = nn.Linear(features(self, next(iter(data))).shape[1], 1)

    def forward(self, batch):
        label = batch.tensor("label")
        logit = self.last(self.features(self, batch)).view_as(label)
        loss = nn.functional.binary_cross_entropy_with_logits(logit, label, batch.tensor("share"))
        return {"pred": logit.sigmoid()[:, 0], "loss": loss}


def saved(model, data, folder, **options):
    data.end_pass()
    data.box.save(folder, **options)
    data.begin_pass()
    return check_against_torch(folder, model, data)


def exported(model, data, folder):
    attach_graph(model, data)
    return saved(model, data, folder)


def pooled(self, batch):
    return self.sums(batch).flatten(1)


def test_pooling_sizes_and_dense_slots(data, tmp_path):
    def features(self, batch):
        sums, means = self.sums(batch), self.means(batch)
        assert not sums.isnan().any()
        parts = [sums.view(len(batch), -1), means.reshape(len(means), -1).tanh()]
        parts += [self.hours(batch.tensor("hour"))[:, 0], torch.ones(len(batch), 1)]
        return torch.cat([*parts, *(batch.tensor(it) for it in ("price", "age") if it in batch)], 1)

    means = Embedding(data.box, ["tags", "seen"], pooling="mean", counts=True)
    graph = exported(Head(data, features, means=means, hours=nn.Embedding(24, 3)), data, tmp_path)
    assert [(it.kind, it.slots) for it in graph.inputs] == [
        ("pooled", ("item", "seen", "tags")),
        ("pooled", ("tags", "seen")),
        ("dense", ("hour",)),
        ("dense", ("price",)),
    ]
    assert graph.labels == ("label",)
    assert _saving.open_commit(tmp_path).notes["trainer"] is None


def test_padded_lists(data, tmp_path):
    def features(self, batch):
        lists = self.lists(batch)
        newest, _ = lists["seen"].padded(3, keep="last")
        rows, is_real = lists["seen"].padded()
        count, length, _ = rows.shape
        scores = self.score(rows.view(count * length, WIDTH)).view(count, length, 1)
        attended = (scores.masked_fill(~is_real[..., None], -1e9).softmax(1) * rows).sum(1)
        tags = Sequences(lists["tags"].values.tanh(), lists["tags"].offsets)
        own = [tags.padded(1, keep=keep)[0][:, 0] for keep in ("first", "last")]
        return torch.cat([newest.flatten(1), attended, *own, tags.padded()[0].sum(1)], 1)

    graph = exported(Head(data, features, score=nn.Linear(WIDTH, 1)), data, tmp_path)
    assert [it.kind for it in graph.inputs] == ["padded", "padded", "mask", "rows", "offsets"]


@needs_second_exporter
def test_values_and_offsets(data, tmp_path, capfd):
    def features(self, batch):
        seen = self.lists(batch)["seen"]
        lengths = seen.offsets.diff()
        owners = torch.repeat_interleave(torch.arange(len(batch)), lengths)
        sums = seen.values.new_zeros(len(batch), WIDTH).index_add(0, owners, seen.values.tanh())
        return sums / lengths.clamp(min=1)[:, None]

    exported(Head(data, features), data, tmp_path)
    assert capfd.readouterr() == ("", ""), "the first exporter, which lacks diff, must fail quietly"


def test_a_selection_that_nothing_branches_on(data, tmp_path):
    def features(self, batch):
        sums, is_dear = pooled(self, batch), batch.tensor("price")[:, 0] > 0.5
        sums[is_dear] = sums[is_dear].tanh() + 1
        return sums

    exported(Head(data, features), data, tmp_path)


@pytest.mark.long
@needs_second_exporter
def test_a_change_through_a_view_which_the_first_exporter_would_lose(data, tmp_path):
    def features(self, batch):
        sums = self.sums(batch)
        sums[..., :2].mul_(3)
        return sums.flatten(1)

    exported(Head(data, features), data, tmp_path)


def test_a_slot_that_is_taken_to_have_one_key(data, tmp_path):
    def features(self, batch):
        item = self.item(batch)["item"].values
        return (self.lists(batch)["seen"].padded()[0] * item[:, None]).sum(1)

    exported(Head(data, features, item=Embedding(data.box, ["item"], pooling=None)), data, tmp_path)


def test_a_transformer_and_a_gru(data, tmp_path):
    def features(self, batch):
        rows, is_real = self.lists(batch)["seen"].padded(6)
        is_real[:, 0] = True
        encoded = self.encoder(rows, src_key_padding_mask=~is_real)
        return self.gru(encoded * is_real[..., None])[0][:, -1]

    encoder = nn.TransformerEncoderLayer(WIDTH, 1, 8, batch_first=True)
    gru = nn.GRU(WIDTH, 4, batch_first=True)
    exported(Head(data, features, encoder=encoder, gru=gru), data, tmp_path)


def test_paddlebox_s_layers(data, tmp_path):
    def features(self, batch):
        label = batch.tensor("label")
        cvm = torch.cat([torch.ones_like(label), label], 1)
        slots = [batch["item"], batch["seen"]]
        parts = layers.fused_seqpool_cvm(slots, "sum", cvm, pad_value=0.5, clk_filter=True)
        parts += layers.fused_seqpool_cvm(slots, "sum", cvm, use_cvm=False)
        pulled = layers.pull_box_sparse([batch["seen"], batch["tags"]], WIDTH + 2)
        parts += layers.fused_seqpool_cvm(pulled, "sum", cvm, need_filter=True, threshold=3)
        parts += [layers.sequence_pool(layers.continuous_value_model(pulled[0], cvm), "average")]
        values = self.norm(torch.cat(parts, 1))
        return self.each(torch.stack([values, -values]))[1]

    norm = layers.DataNorm(7 * WIDTH + 8, slot_dim=1, batch_sum=1e3)
    each = layers.BatchFC(2, 7 * WIDTH + 8, 3)
    exported(Head(data, features, norm=norm, each=each), data, tmp_path)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Linear(3 * WIDTH, 3 * WIDTH) for _ in range(2))
        self.second.weight = self.first.weight
        self.norm, self.drop = nn.BatchNorm1d(3 * WIDTH), nn.Dropout(0.5)
        self.register_buffer("shift", torch.zeros(3 * WIDTH), persistent=False)
        self.temperature, self.calls, self.shapes, self.lock = 1.0, 0, [], threading.Lock()

    def forward(self, values):
        self.calls += 1
        self.shapes.append(values.shape)
        return self.second(self.drop(self.norm(self.first(values) + self.shift))) / self.temperature


@pytest.fixture
def stateful(data):
    return Head(data, lambda self, batch: self.part(pooled(self, batch)), part=Stateful())


@pytest.mark.device
def test_each_save_has_the_weights_of_its_moment(data, stateful, tmp_path):
    if torch.cuda.is_available():
        stateful.to(data.box.device)
    attach_graph(stateful, data)
    first = saved(stateful, data, tmp_path)
    optimizer = torch.optim.Adam(stateful.parameters(), 0.1)
    boxps.train_from_dataset(stateful, data, optimizer)
    stateful.part.shift += 1
    second = saved(stateful, data, tmp_path, tensors={"step": np.array(1)})
    assert second.onnx == first.onnx
    assert list(second.tensors) == ["model.part.shift"]
    assert not np.allclose(first.probes[0].output, second.probes[0].output)
    assert stored(tmp_path)[1].keys() == {"step", *state_tensors(stateful)}

    stateful.part.temperature = 3.0
    assert saved(stateful, data, tmp_path).onnx != first.onnx

    data.end_pass(True)
    data.box.save_base(tmp_path / "batch", tmp_path / "base")
    data.box.save_delta(tmp_path / "delta", tensors=state_tensors(stateful, optimizer))
    data.begin_pass()
    for name in ("batch", "base", "delta"):
        check_against_torch(tmp_path / name, stateful, data, [16])


def test_another_model_s_tensors_stay_as_they_are_given(data, tmp_path):
    model = Head(data, pooled)
    average = copy.deepcopy(model)
    nn.init.zeros_(average.last.weight)
    attach_graph(model, data)
    graph = saved(model, data, tmp_path, tensors=state_tensors(average))
    assert list(graph.tensors) == ["model.last.weight"]
    load_state(stored(tmp_path)[1], model)
    assert not model.last.weight.any()


def test_exporting_leaves_no_trace(data, stateful, tmp_path, capfd):
    def state():
        dice = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()  # noqa: NPY002
        tensors = {name: it.tolist() for name, it in stateful.state_dict().items()}
        modes = [module.training for module in stateful.modules()]
        part = stateful.part
        return (
            dice,
            tensors,
            modes,
            part.calls,
            len(part.shapes),
            id(part.first.weight),
            builtins.len,
        )

    stateful.part.drop.eval()
    stateful(next(iter(data)))["loss"].backward()
    before = state()
    with torch.autocast("cpu"), torch.inference_mode():
        attach_graph(stateful, data)
    assert state() == before
    rows = data.box.pull(next(iter(data)))
    stateful.sums.step()
    assert (data.box.pull(next(iter(data))) != rows).any(), "the pending gradient was lost"
    assert capfd.readouterr() == ("", "")

    graph = saved(stateful, data, tmp_path)
    for text in (b"test_attached_graph", b".py", b"Stateful", b"temperature"):
        assert text not in graph.onnx
    model = onnx.load_from_string(graph.onnx)
    onnx.checker.check_model(model, full_check=True)
    assert {it.name for it in model.graph.input} == {"pooled_0", *graph.weights}


def test_a_module_s_own_generator_and_its_own_eval_leave_no_trace(data):
    class Merging(nn.Linear):
        def train(self, mode=True):
            with torch.no_grad():
                self.weight.mul_(0.5 if mode else 2)
            return super().train(mode)

    def features(self, batch):
        self.dice.random(), torch.rand(1, generator=self.own)
        return self.merging(pooled(self, batch))

    dice, own = np.random.default_rng(0), torch.Generator()
    model = Head(data, features, dice=dice, own=own, merging=Merging(3 * WIDTH, 2))

    def state():
        return dice.bit_generator.state, own.get_state().tolist(), model.merging.weight.tolist()

    before = state()
    attach_graph(model, data)
    assert state() == before


def test_a_compiled_model(data, tmp_path):
    model = Head(data, pooled)
    attach_graph(torch.compile(model, backend="eager"), data)
    saved(model, data, tmp_path)


def scaled(factor):
    return lambda self, batch: pooled(self, batch) * factor(self, batch)


def rare(batch):
    """No made-up price is so high."""
    return batch.tensor("price")[:, 0] > 99


def longest(self, batch):
    return self.lists(batch)["seen"].padded()[0].shape[1]


@pytest.mark.parametrize(
    ("features", "cause"),
    [
        (scaled(lambda _, batch: 1 + batch.tensor("label")), "depends on the label 'label'"),
        (scaled(lambda _, batch: batch.tensor("share")), "label or weight 'share'"),
        (scaled(lambda _, batch: batch["price"].max()), r"batch\['price'\] on the host"),
        (scaled(lambda _, batch: len(batch["seen"].values)), r"batch\['seen'\].values on the host"),
        (scaled(lambda _, batch: batch.tensor("price").max().item()), r"item\(\) at test_attached"),
        (scaled(lambda _, batch: 2 if batch.tensor("price").max() > 99 else 1), r"bool\(\) at "),
        (scaled(lambda self, batch: self.box.pull(batch).max()), "runs on the host"),
        pytest.param(
            scaled(lambda _, batch: torch.rand(len(batch), 1)),
            "random in eval mode",
            marks=pytest.mark.long,
        ),
        (scaled(lambda _, batch: 2 if len(batch) > 1000 else 1), "branch or loop on a size"),
        (scaled(lambda self, batch: 2 if longest(self, batch) > 1000 else 1), "loop on a size"),
        (
            scaled(lambda _, batch: 2 if len(batch.tensor("price")[rare(batch)]) else 1),
            "how many values it has selected, at test_attached",
        ),
        (
            scaled(lambda _, batch: 1 + sum(1 for _ in rare(batch).nonzero())),
            "how many values it has selected",
        ),
        (scaled(lambda _, batch: torch.nan), "not finite"),
    ],
)
def test_what_no_graph_can_do_is_refused_by_name(data, tmp_path, features, cause):
    with pytest.raises(ValueError, match=f"Head cannot be exported: .*{cause}"):
        attach_graph(Head(data, features, box=data.box), data)
    data.end_pass()
    data.box.save(tmp_path)
    assert _saving.open_commit(tmp_path).native.graph() == b""


def test_page_views_other_ranks_and_tables_of_modules_are_refused(data):
    model = Head(data, pooled)
    model.features = lambda self, batch: layers.RankAttention(15, 15)(
        pooled(self, batch), batch["rank_offset"]
    )
    with pytest.raises(ValueError, match=r"'rank_offset'.*no page views"):
        attach_graph(model, data)
    model.features = lambda self, batch: torch.distributed.all_reduce(pooled(self, batch))
    cause = "process group" if IS_OLD_TORCH else r"torch\.distributed\.all_reduce"
    with pytest.raises(ValueError, match=cause):
        attach_graph(model, data)
    model.features = lambda self, batch: boxps.ops.apply(
        boxps.ops.CollectiveComm(), pooled(self, batch)
    )
    with pytest.raises(ValueError, match=r"boxps\.ops"):
        attach_graph(model, data)
    with pytest.raises(ValueError, match="no slot 'click'"):
        attach_graph(model, data, label="click")
    model.own = boxps.nn.Embedding(4)
    with pytest.raises(ValueError, match=r"own is of boxps\.nn"):
        attach_graph(model, data)


def test_a_save_whose_slots_no_longer_fit_warns_and_keeps_the_rows(data, tmp_path):
    attach_graph(Head(data, pooled), data)
    data.end_pass()
    other = boxps.BoxPSDataset(data.box)
    other.set_use_var([Slot("item", hashed=False)])
    other.set_arrow(records(5))
    other.load_into_memory()
    with pytest.warns(UserWarning, match="Head is saved without a graph.*'seen'"):
        data.box.save(tmp_path)
    commit = _saving.open_commit(tmp_path)
    assert (commit.native.graph(), commit.table["keys"]) == (b"", len(data.box.table))
