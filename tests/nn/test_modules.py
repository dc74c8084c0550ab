"""The modules of `boxps.nn` against torch's own."""

import copy
import gc
import itertools
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import boxps
from boxps.nn import Embedding, EmbeddingBag, convert, wrapper_of
from boxps.torch import SparseOptimizer
from rankers import SGD, default_config

pytestmark = pytest.mark.cpu_only


def assert_same_step(plain, *inputs, weights=None):
    """With SGD, the rows' change is their gradient."""
    with torch.no_grad():
        plain.weight.normal_()
    ours = convert(copy.deepcopy(plain), config=SGD)
    optimizers = torch.optim.SGD(plain.parameters(), 0.1), SparseOptimizer(ours)
    results = []
    for module, optimizer in zip((plain, ours), optimizers, strict=True):
        own = [] if weights is None else [weights.clone().requires_grad_()]
        out = module(*inputs, *own)
        (out * torch.linspace(-1, 1, out.numel()).view(out.shape)).sum().backward()
        optimizer.step()
        results.append([out, module.state_dict()["weight"], *(one.grad for one in own)])
    torch.testing.assert_close(results[1], results[0], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("padding", [None, 3])
@pytest.mark.parametrize("shape", [(), (0,), (7,), (4, 0), (3, 4, 5), (9000,)])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_an_embedding_gives_torch_s_rows_and_gradients(padding, shape, dtype):
    ids = torch.randint(300 if shape == (9000,) else 6, shape, dtype=dtype)
    assert_same_step(nn.Embedding(300, 16, padding_idx=padding), ids)


MODES = [("sum", False), ("sum", True), ("mean", False), ("max", False)]


@pytest.mark.parametrize(("mode", "is_weighted"), MODES)
@pytest.mark.parametrize("padding", [None, 3])
@pytest.mark.parametrize("layout", ["starts", "ends", "matrix", "singles", "empty", "large"])
@pytest.mark.parametrize("width", [5, 16, 70])
def test_a_bag_gives_torch_s_sums_and_gradients(mode, is_weighted, padding, layout, width):
    torch.manual_seed(0)
    lengths = {
        "singles": torch.ones(9, dtype=torch.int64),
        "empty": torch.zeros(3, dtype=torch.int64),
        "large": torch.randint(6, (3000,)),
    }.get(layout, torch.tensor([0, 3, 1, 0, 8, 0]))
    bounds = nn.functional.pad(lengths.cumsum(0), (1, 0))
    ids = torch.randint(400 if layout == "large" else 6, (int(bounds[-1]),))
    inputs = {"ends": (ids, bounds), "matrix": (ids.view(-1, 3) if len(ids) == 12 else 0, None)}
    ids, offsets = inputs.get(layout, (ids, bounds[:-1]))
    options = {"mode": mode, "padding_idx": padding, "include_last_offset": layout == "ends"}
    weights = torch.randn(ids.shape) if is_weighted else None
    assert_same_step(nn.EmbeddingBag(400, width, **options), ids, offsets, weights=weights)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="torch's own bag takes none")
def test_a_bag_takes_a_nested_tensor():
    parts = [torch.tensor([1, 2, 2]), torch.tensor([4])]
    assert_same_step(nn.EmbeddingBag(5, 3), torch.nested.nested_tensor(parts, layout=torch.jagged))


def test_any_int64_is_an_id_and_learns_from_its_first_step_as_in_fbgemm():
    ids = torch.tensor([-(2**63), -1, 0, 2**63 - 1, -1])
    module = Embedding(4)
    optimizer = SparseOptimizer(module)
    assert not module.eval()(ids).any()
    first = module.train()(ids)
    assert first.all()
    assert len(wrapper_of(module).table) == 0

    gradient = torch.randn(5, 4)
    first.backward(gradient)
    optimizer.step()
    sums = gradient.double().numpy()
    sums[1] = sums[4] = sums[1] + sums[4]
    steps = 0.05 * sums / (np.sqrt((sums**2).mean(1, keepdims=True)) + 1e-8)
    np.testing.assert_allclose(module(ids).detach(), first.detach().numpy() - steps, atol=1e-7)
    assert wrapper_of(module).table.pull(ids.numpy())[:, 0].tolist() == [1, 2, 1, 1, 2]


def test_a_new_padding_id_reads_zeros_and_gets_no_row():
    module = Embedding(4, padding_idx=-1)
    optimizer = SparseOptimizer(module)
    rows = module(torch.tensor([-1, 5]))
    assert rows.any(1).tolist() == [False, True]
    rows.sum().backward()
    optimizer.step()
    assert module.state_dict()["ids"].tolist() == [5]


@pytest.mark.parametrize("change", ["remove", "load", "step", "write the ids"])
def test_what_comes_between_a_lookup_and_its_step_sends_no_gradient_astray(change):
    module = convert(nn.Embedding.from_pretrained(torch.zeros(3, 2), freeze=False), config=SGD)
    optimizer = SparseOptimizer(module)
    table = wrapper_of(module).table
    ids = torch.tensor([1, 7])
    rows = module(ids)
    if change == "remove":
        table.remove([1])
    elif change == "load":
        module.load_state_dict({"ids": torch.tensor([7, 2]), "weight": torch.zeros(2, 2)})
    elif change == "step":
        (0 * module(torch.tensor([7, 8])).sum()).backward()
        optimizer.step()
    else:
        ids.zero_()
    # These take any row that has been freed.
    table.import_arrow({"key": range(10, 500), "embedx": torch.zeros(490, 2)})
    rows.sum().backward()
    optimizer.step()
    state = module.state_dict()
    assert state["ids"][state["weight"][:, 0] < -0.09].tolist() == [1, 7]


@pytest.mark.parametrize("settings", [{}, {"dtype": "float16"}, {"admit_probability": 0.3}])
def test_neither_threads_nor_a_memory_limit_change_a_bit(tmp_path, settings):
    def run(threads, **limit):
        torch.set_num_threads(threads)
        config = default_config(**settings, **limit)
        bags = nn.ModuleList([EmbeddingBag(width, config=config) for width in (16, 40)])
        optimizer = SparseOptimizer(bags)
        random = torch.Generator().manual_seed(0)
        for _ in range(30):
            ids = torch.randint(400_000, (5000, 3), generator=random)
            for bag in bags:
                bag(ids).backward(bag(ids).detach() + 1)
            optimizer.step()
        return [wrapper_of(bags).tables[name] for name in "01"]

    before = torch.get_num_threads()
    try:
        free, limited = run(1), run(3, memory_limit=28 << 20, ssd_path=tmp_path)
    finally:
        torch.set_num_threads(before)
    assert [table.fingerprint() for table in limited] == [table.fingerprint() for table in free]
    assert sum(table.stats()["ssd_keys"] for table in limited) > 0
    assert sum(table.stats()["ram_bytes"] for table in limited) <= 28 << 20


def test_each_occurrence_admits_an_id_by_chance():
    module = Embedding(2, config=default_config(admit_probability=0.1))
    optimizer = SparseOptimizer(module)
    module(torch.cat([torch.arange(5000), torch.arange(5000, 10_000).repeat(5)])).sum().backward()
    optimizer.step()
    shares = np.bincount(module.state_dict()["ids"] // 5000) / 5000
    np.testing.assert_allclose(shares, [0.1, 1 - 0.9**5], atol=0.025)
    assert wrapper_of(module).table.stats()["reserved_rows"] == 0


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_results_follow_the_model_s_dtype(dtype):
    model = nn.Sequential(EmbeddingBag(4), nn.Linear(4, 1)).to(dtype)
    optimizer = SparseOptimizer(model)
    (out := model(torch.tensor([[1, 2]]))).sum().backward()
    assert out.dtype == dtype
    assert optimizer.step()
    assert len(wrapper_of(model).tables["0"]) == 2


@pytest.mark.parametrize(
    ("inputs", "error", "cause"),
    [
        (([1.0], [0]), TypeError, "input must be a tensor of int64"),
        (([1], None), ValueError, "flat ids need offsets"),
        (([[1]], [0]), ValueError, "takes none"),
        (([[[1]]], None), ValueError, "1 or 2 dimensions"),
        (([1, 2], [1]), ValueError, "start at 0"),
        (([1, 2], [0, 2, 1]), ValueError, "never fall"),
        (([1, 2], [0, 3]), ValueError, "within the 2 ids"),
        (([1, 2], [0], [1.0]), ValueError, "shape of the input"),
        (([1, 2], [0], [1.0, 1.0]), NotImplementedError, "needs mode='sum'"),
    ],
)
def test_bad_input_is_refused(inputs, error, cause):
    with pytest.raises(error, match=cause):
        EmbeddingBag(4)(*(None if one is None else torch.tensor(one) for one in inputs))


def test_a_vocabulary_size_and_a_weight_matrix_are_refused():
    for kind in (Embedding, EmbeddingBag):
        with pytest.raises(TypeError, match="positional"):
            kind(1000, 16)
    with pytest.raises(AttributeError, match="no weight matrix"):
        _ = Embedding(4).weight


def test_the_rows_go_with_the_module_and_no_dataset_takes_them():
    gc.collect()
    module = Embedding(4)
    optimizer = SparseOptimizer(module)
    module(torch.tensor([1])).sum().backward()
    box = weakref.ref(wrapper_of(module))
    assert box() not in boxps._wrapper.registry._wrappers
    del module, optimizer
    gc.collect()
    assert box() is None


def test_convert_keeps_ties_frozen_tables_and_the_model_s_mode():
    model = nn.ModuleDict({name: nn.Embedding(5, 3) for name in ("a", "tied", "frozen", "kept")})
    model["tied"].weight = model["a"].weight
    model["again"] = model["a"]
    model["frozen"].requires_grad_(False)
    with torch.device("meta"):
        model["huge"] = nn.Embedding(10**12, 3)
    before = model["frozen"].weight.clone()

    assert convert(model.eval(), exclude=["kept"]) is model
    assert [type(module) is Embedding for module in model.values()].count(False) == 1
    assert model["again"] is model["a"]
    assert not model["a"].training
    sizes = {name: len(table) for name, table in wrapper_of(model).tables.items()}
    assert sizes == {"default": 0, "a": 5, "frozen": 5, "huge": 0}
    optimizer = SparseOptimizer(model.train())
    ids = torch.arange(5)
    first = model["tied"](ids).detach()
    (model["a"](ids) + model["frozen"](ids)).sum().backward()
    optimizer.step()
    torch.testing.assert_close(model["tied"](ids), first - 0.05)
    assert torch.equal(model["frozen"](ids), before)


def test_convert_names_all_that_it_cannot_honour_and_changes_nothing():
    class Scaled(nn.Embedding):
        def forward(self, ids):
            return 2 * super().forward(ids)

    faults = {
        "max_norm": nn.Embedding(5, 3, max_norm=1),
        "scale_grad_by_freq": nn.EmbeddingBag(5, 3, scale_grad_by_freq=True),
        "float64": nn.Embedding(5, 3).double(),
        "2000 wide": nn.Embedding(5, 2000),
        "forward": Scaled(5, 3),
        "hooks": nn.Embedding(5, 3),
        "hook on its weight": nn.Embedding(5, 3),
        "held in plain": nn.Embedding(5, 3),
        "other tensors": nn.utils.parametrizations.weight_norm(nn.Embedding(5, 3)),
        "shares its weight with out": nn.Embedding(5, 3),
    }
    faults["hooks"].register_forward_hook(print)
    faults["hook on its weight"].weight.register_hook(print)
    names = [f"m{number}" for number in range(len(faults))]
    model = nn.ModuleDict(dict(zip(names, faults.values(), strict=True)))
    model.update({"out": nn.Linear(3, 5), "fine": nn.Embedding(5, 3)})
    model.plain = {"ids": [faults["held in plain"]]}
    model["out"].weight = model[names[-1]].weight
    with pytest.raises(ValueError, match="Nothing was converted") as caught:
        convert(model)
    for part, name, fault in itertools.zip_longest(
        str(caught.value).split("; ")[:-1], names, faults
    ):
        assert part.startswith(name)
        assert fault in part
    assert type(model["fine"]) is nn.Embedding

    with torch.no_grad():
        model["fine"].weight[2] = torch.nan
    with pytest.raises(boxps.DataError, match="key 2"):
        convert(model, exclude=names)
    assert type(model["fine"]) is nn.Embedding
    with pytest.raises(ValueError, match="no such module"):
        convert(model, exclude=["typo"])
    with pytest.raises(ValueError, match="no Embedding"):
        convert(nn.Linear(1, 1))
