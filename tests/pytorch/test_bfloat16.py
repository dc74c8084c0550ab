"""Pulls and pushes in bfloat16, against float32 ones with torch's own casts around them."""

import numpy as np
import pyarrow as pa
import pytest
import torch

import boxps
from boxps import Slot
from boxps.torch import DCN, DNN, DeepFM, Embedding, _models
from boxps.torch._joined import factorization_machine
from helpers import LABEL, random_records
from mixed_tables import fingerprints
from networks import joined_by_torch

pytestmark = pytest.mark.device

SINGLES = [Slot("one"), Slot("two")]
BAGS = [*SINGLES, Slot("bag", counted=False)]
WEIGHTED = [*SINGLES, Slot("bag", weight="weight"), Slot("weight", "float32")]
TWO_TABLES = [Slot("one"), Slot("two", table="wide"), Slot("bag", table="wide")]
PRICE = Slot("price", "float32", dense=1)
# So that a first step's rows are not all zeros.
EAGER = {"eager_vectors": True, "initial_range": 0.3}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def place(request):
    """Where the tensors are."""
    return "cpu" if request.param == "cpu" else request.getfixturevalue("torch_device")


def opened(slots, *, count=90, batch_size=40, dim=4, threads=2, **settings):
    tables = {"wide": boxps.TableSpec(17)} if slots[1].table == "wide" else {}
    config = boxps.Config(**EAGER | settings)
    box = boxps.BoxWrapper(dim, config=config, tables=tables, threads=threads)
    random = np.random.default_rng(0)
    bags = [bag for (bag,) in random_records(0, count, slots=1, keys=40)]
    columns = {name: random.integers(1, 30, count) for name in ("one", "two")}
    columns |= {"label": columns["one"] % 2, "price": random.normal(size=count), "bag": bags}
    columns["weight"] = [random.normal(size=len(bag)).tolist() for bag in bags]
    data = boxps.BoxPSDataset(box)
    data.update_settings(use_var=[LABEL, *slots], batch_size=batch_size)
    data.set_arrow(pa.table(columns))
    data.load_into_memory()
    data.begin_pass()
    return box, data


def rows_and_table(place, precision, slots, options, **settings):
    box, data = opened(slots, **settings)
    embedding = Embedding(box, **options)
    seen = []

    def model(batch):
        rows = embedding(batch)
        if isinstance(rows, dict):
            rows = torch.cat([part.values for part in rows.values()])
        assert rows.dtype == (torch.float32 if precision == "fp32" else torch.bfloat16)
        rows = rows.bfloat16()
        seen.append(rows.detach().float().cpu())
        return (rows.float() - 0.3 * scale).square().mean()

    scale = torch.ones((), device=place, requires_grad=True)
    optimizer = torch.optim.SGD([scale], 0)
    boxps.train_from_dataset(model, data, optimizer, precision=precision)
    data.end_pass()
    assert len(box.table)
    return torch.cat(seen).numpy(), fingerprints(box)


@pytest.mark.parametrize(
    ("slots", "options", "settings"),
    [
        (SINGLES, {}, {"dim": 16}),
        (SINGLES, {"slots": ["two"]}, {"dim": 0}),
        (BAGS, {}, {"dim": 21, "dtype": "float16", "admit_probability": 0.5}),
        (BAGS, {"pooling": None}, {"eager_vectors": False}),
        (WEIGHTED, {}, {}),
    ],
)
def test_an_embedding_gives_and_takes_what_torch_would_cast(place, slots, options, settings):
    np.testing.assert_equal(
        *(rows_and_table(place, it, slots, options, **settings) for it in ("bf16", "fp32"))
    )


def trained(place, kind, slots, options=None, **settings):
    box, data = opened(slots, **settings)
    torch.manual_seed(0)
    model = kind(data, hidden=[8, 4], **options or {}).to(place)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=True)
    boxps.train_from_dataset(model, data, optimizer, precision="bf16")
    data.end_pass()
    assert {it.dtype for it in model.parameters()} == {torch.float32}
    return [it.detach().cpu().numpy() for it in model.parameters()], fingerprints(box)


@pytest.mark.parametrize(
    ("kind", "slots", "options"),
    [
        (DNN, [*SINGLES, PRICE], {"dropout": 0.2}),
        (DeepFM, [*TWO_TABLES, PRICE], {}),
        (DCN, WEIGHTED, {}),
    ],
)
def test_a_joined_input_trains_as_one_that_torch_joins(place, monkeypatch, kind, slots, options):
    found = trained(place, kind, slots, options)
    monkeypatch.setattr(_models, "pull_joined", joined_by_torch)
    np.testing.assert_equal(found, trained(place, kind, slots, options))


@pytest.mark.cpu_only
def test_neither_the_threads_nor_the_simd_path_change_a_bit(monkeypatch):
    large = {"count": 9000, "batch_size": 7001, "dim": 16}
    found = trained("cpu", DNN, [*BAGS, PRICE], threads=3, **large)
    monkeypatch.setenv("BOXPS_SIMD", "portable")
    np.testing.assert_equal(found, trained("cpu", DNN, [*BAGS, PRICE], threads=1, **large))
    monkeypatch.setattr(_models, "pull_joined", joined_by_torch)
    np.testing.assert_equal(found, trained("cpu", DNN, [*BAGS, PRICE], **large))


@pytest.mark.parametrize("kind", [DNN, DeepFM, DCN])
@pytest.mark.parametrize("slots", [[*SINGLES, PRICE], TWO_TABLES])
def test_a_network_s_step_is_within_rounding_of_float32(kind, slots):
    def step(precision):
        box, data = opened(slots, batch_size=90, optimizer=boxps.optim.SGD(learning_rate=0.1))
        torch.manual_seed(0)
        model = kind(data, hidden=[16])
        [batch] = data
        before, logits = box.pull(batch)[..., 2:], []
        boxps.train_from_dataset(
            model,
            data,
            torch.optim.SGD(model.parameters(), 0),
            precision=precision,
            on_batch=lambda _, outputs: logits.append(outputs["logit"].detach().numpy()),
        )
        gradients = (it.grad.numpy() for it in model.parameters())
        return logits[0], box.pull(batch)[..., 2:] - before, *gradients

    for found, expected in zip(step("bf16"), step("fp32"), strict=True):
        assert found.dtype == np.float32
        assert 0 < np.linalg.norm(found - expected) < 0.1 * np.linalg.norm(expected)


@pytest.mark.cpu_only
def test_deepfm_s_pairs_survive_a_row_that_dwarfs_the_others():
    rows = torch.randn(50, 3, 5, generator=torch.Generator().manual_seed(0))
    rows[:, 0, 1:] *= 100
    rows = rows.bfloat16().requires_grad_()
    exact = rows.detach().double().requires_grad_()
    products = exact[..., 1:] @ exact[..., 1:].mT
    expected = exact[..., 0].sum(1) + products.triu(1).sum((1, 2))
    found = factorization_machine(rows)
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=0.05)
    torch.autograd.backward([found, expected], [torch.arange(50.0), torch.arange(50.0).double()])
    torch.testing.assert_close(rows.grad, exact.grad.bfloat16())


@pytest.mark.parametrize("value", [float("nan"), -float("inf"), 1e8])
@pytest.mark.parametrize(("slots", "column"), [(SINGLES, 9), (WEIGHTED, 5), (TWO_TABLES, 22)])
def test_a_bad_gradient_is_named_and_changes_no_table(place, monkeypatch, slots, column, value):
    box, data = opened([*slots, PRICE])
    pull = _models.pull_joined

    def spoil(gradient):
        # What follows the pulls' columns is not theirs.
        gradient[:, -1] = float("nan")
        gradient[33, column] = value

    def spoiled(*arguments):
        (joined := pull(*arguments)).register_hook(spoil)
        return joined

    monkeypatch.setattr(_models, "pull_joined", spoiled)
    model = DNN(data).to(place)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    shown = {1e8: "4.0[0-9]*e9", -float("inf"): "-inf"}.get(value, "NaN")
    with pytest.raises(boxps.DataError, match=f"slot 'two' in record 33 .* is {shown},"):
        boxps.train_from_dataset(model, data, optimizer, precision="bf16")
    data.end_pass()
    assert [len(table) for table in box.tables.values()] == [0] * len(box.tables)


@pytest.mark.cpu_only
def test_counts_scoring_and_a_user_s_own_autocast_stay_float32():
    box, data = opened(SINGLES, batch_size=90)
    plain, counting, seen = Embedding(box), Embedding(box, counts=True), []

    def model(batch):
        with torch.autocast("cpu", enabled=False):
            exempt = plain(batch)
        seen.append([it.dtype == torch.bfloat16 for it in (plain(batch), counting(batch), exempt)])
        return exempt.mean()

    boxps.train_from_dataset(model, data, precision="bf16")
    with torch.autocast("cpu", torch.bfloat16):
        boxps.train_from_dataset(model, data)
        boxps.infer_from_dataset(model, data)
    assert seen == [[True, False, False], [False] * 3, [False] * 3]


def test_the_built_in_model_and_an_unknown_precision_are_refused():
    _, data = opened(SINGLES)
    with pytest.raises(ValueError, match=r"the built-in model .* takes no --precision bf16"):
        boxps.train_from_dataset(boxps.trainer.FactorizationMachine(), data, precision="bf16")
    with pytest.raises(ValueError, match="precision must be fp32 or bf16, not 'bfloat16'"):
        boxps.train_from_dataset(DNN(data), data, precision="bfloat16")
