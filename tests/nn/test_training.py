"""A converted model in the loops that people have, against the same loops in plain torch."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

import boxps
from boxps.nn import Embedding, convert, wrapper_of
from boxps.torch import SparseOptimizer, load_state, state_tensors
from launch import torchrun
from rankers import (
    Ranker,
    assert_same_state,
    assert_same_weights,
    batches,
    default_config,
    sgd,
    train,
    twins,
)

pytestmark = pytest.mark.cpu_only


def accumulating(model, optimizer, data):
    for number, batch in enumerate(data):
        (model(*batch) / 3).backward()
        if number % 3 == 2:
            optimizer.step()
            model.zero_grad()


def discarding(model, optimizer, data):
    train(model, optimizer, data[:1])
    for number, batch in enumerate(data):
        model(*data[0]).backward()
        model.zero_grad(set_to_none=number % 2 == 0)
        torch.autograd.grad(model(*data[1]), list(model.parameters()))
        model(*batch).backward()
        optimizer.step()


def with_a_closure(model, optimizer, data):
    for batch in data:

        def closure(batch=batch):
            optimizer.zero_grad()
            (loss := checkpoint(model, *batch, use_reentrant=False)).backward()
            return loss

        assert optimizer.step(closure).shape == ()


def scaled(model, optimizer, data):
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    for number, batch in enumerate(data):
        optimizer.zero_grad()
        loss = model(*batch)
        # Only a table's gradient overflows.
        overflow = model.user(batch[0]).sum() * 1e37 if number in (0, 4) else 0
        scaler.scale(loss + overflow).backward()
        if number % 2:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**17


def rescaled(model, optimizer, data):
    for batch in data:
        optimizer.zero_grad()
        for factor in (0.5, 0.3):
            model(*batch).backward()
            for parameter in model.parameters():
                parameter.grad *= factor
        optimizer.step()


def scheduled(make):
    def loop(model, optimizer, data):
        scheduler = make(optimizer)
        for batch in data:
            train(model, optimizer, [batch])
            scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))

    return loop


LOOPS = {
    **{
        loop.__name__: loop
        for loop in (train, accumulating, discarding, with_a_closure, scaled, rescaled)
    },
    "warm-up": scheduled(lambda it: lr_scheduler.LambdaLR(it, lambda step: step / 4)),
    "plateau": scheduled(lambda it: lr_scheduler.ReduceLROnPlateau(it, patience=1)),
    "cycle": scheduled(
        lambda it: lr_scheduler.OneCycleLR(it, 1, 10, base_momentum=0, max_momentum=0)
    ),
}


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_takes_torch_s_steps(loop):
    plain, ours = twins()
    optimizer = SparseOptimizer(ours, sgd(ours))
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert [group.get("name") for group in optimizer.param_groups] == [None, "user", "item"]
    LOOPS[loop](plain, sgd(plain), batches(9))
    LOOPS[loop](ours, optimizer, batches(9))
    assert_same_weights(ours, plain)
    assert not torch.equal(plain.user.weight, twins()[0].user.weight)


def test_a_loss_scale_is_divided_out_of_both_parts():
    plain, ours = twins()
    optimizer = SparseOptimizer(ours, sgd(ours))
    (8 * ours(*batches(1)[0])).backward()
    optimizer.step(loss_scale=8)
    train(plain, sgd(plain), batches(1))
    assert_same_weights(ours, plain)


def test_clipping_scales_the_rows_as_it_does_the_dense_part():
    plain, ours = twins()
    optimizer = SparseOptimizer(ours, sgd(ours))
    for model in (plain, ours):
        model(*batches(1)[0]).backward()
    norm = nn.utils.clip_grad_norm_(ours.parameters(), 0.01)
    torch.testing.assert_close(
        norm, torch.cat([it.grad.ravel() for it in plain.head.parameters()]).norm()
    )
    optimizer.step()
    torch.optim.SGD(plain.parameters(), 0.1 * 0.01 / norm.item()).step()
    assert_same_weights(ours, plain)


def test_a_loop_that_forgets_the_optimizer_is_told_at_its_first_step():
    _, model = twins()
    dense = sgd(model)
    with pytest.raises(boxps.StateError, match=r"SparseOptimizer\(model, optimizer\)"):
        model(*batches(1)[0]).backward()

    SparseOptimizer(model)
    with pytest.raises(boxps.StateError, match=r"SGD.step\(\) cannot train the rows"):
        train(model, dense, batches(1))
    SparseOptimizer(model, dense)
    with pytest.raises(boxps.StateError, match=r"SGD.step\(\) cannot train the rows"):
        train(model, dense, batches(1))

    _, model = twins()
    SparseOptimizer(model)
    head = torch.optim.SGD(model.head.parameters(), 0.1)
    head.zero_grad = model.zero_grad
    with pytest.warns(RuntimeWarning, match="never taken a step"):
        train(model, head, batches(30))
    with pytest.raises(ValueError, match=r"convert\(model\) first"):
        SparseOptimizer(Ranker())


@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize("factor", [torch.nan, 1e12])
def test_a_bad_gradient_in_one_table_changes_nothing(skips, factor):
    _, model = twins(default_config(skip_bad_gradients=skips))
    before = copy.deepcopy(model)
    optimizer = SparseOptimizer(model, sgd(model))
    [batch] = batches(1)
    (model(*batch) + factor * model.item(batch[1]).sum()).backward()
    if skips:
        assert optimizer.step() is False
        assert wrapper_of(model).tables["item"].stats()["skipped_pushes"] == 1
    else:
        with pytest.raises(boxps.DataError, match="an id of 'item'"):
            optimizer.step()
    assert_same_state(model, before)

    train(model, optimizer, [batch])
    train(before, SparseOptimizer(before, sgd(before)), [batch])
    assert_same_state(model, before)


def test_a_rate_that_the_dense_optimizer_has_for_a_table_alone_is_warned_of():
    _, model = twins()
    groups = [{"params": model.user.parameters(), "lr": 0}, {"params": model.head.parameters()}]
    with pytest.warns(RuntimeWarning, match="gives 'user' a rate of its own, 0, but") as caught:
        SparseOptimizer(model, torch.optim.Adam(groups))
    assert caught[0].filename == __file__


def test_a_backward_pass_that_failed_leaves_nothing_behind():
    module = convert(nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False))
    optimizer = SparseOptimizer(module)
    first = module(torch.tensor([0]))
    first.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (first + module(torch.tensor([1]))).sum().backward()
    module(torch.tensor([2])).sum().backward()
    optimizer.step()
    assert module.state_dict()["show"].tolist() == [0, 0, 1]


def test_changes_that_cannot_reach_the_rows_are_refused():
    module = Embedding(2)
    optimizer = SparseOptimizer(module)
    module(torch.tensor([0])).backward(gradient := torch.ones(1, 2))
    gradient.zero_()
    with pytest.raises(boxps.StateError, match="written to"):
        optimizer.step()
    module(torch.tensor([0])).sum().backward()
    module.anchor.grad += 0.01
    with pytest.raises(boxps.StateError, match="only zeroing and scaling"):
        optimizer.step()
    assert len(wrapper_of(module).table) == 0


def started(config):
    _, model = twins(config)
    optimizer = SparseOptimizer(model, torch.optim.Adam(model.parameters()))
    return model, optimizer, lr_scheduler.ExponentialLR(optimizer, 0.9)


def run(parts, data):
    for batch in data:
        train(*parts[:2], [batch])
        parts[2].step()


CONFIGS = [
    default_config(),
    default_config(dtype="float16", admit_probability=0.5),
    default_config(optimizer=boxps.optim.Adam()),
]


@pytest.mark.parametrize("config", CONFIGS)
def test_torch_save_loses_nothing(config):
    data = batches(8, ids=90)
    unbroken, resumed = started(config), started(config)
    run(unbroken, data[:4])
    torch.save([part.state_dict() for part in unbroken], file := io.BytesIO())
    run(unbroken, data[4:])

    # Its own rows must go.
    run(resumed, batches(2, seed=1, ids=10**6))
    file.seek(0)
    for part, state in zip(resumed, torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(state)
    run(resumed, data[4:])
    assert_same_state(resumed[0], unbroken[0])


def test_a_copy_or_a_pickle_has_rows_of_its_own_and_keeps_its_ties():
    _, model = twins()
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    models = [copy.deepcopy(model), torch.load(file, weights_only=False), model]
    for one in models:
        train(one, SparseOptimizer(one, sgd(one)), batches(3))
    for one in models[:2]:
        assert_same_state(one, model)


def test_a_copy_of_a_model_and_its_optimizer_goes_on_training():
    parts = started(default_config())
    train(*parts[:2], batches(2))
    copies = copy.deepcopy(parts[:2])
    for model, optimizer in (parts[:2], copies):
        train(model, optimizer, batches(2, seed=1))
    assert_same_state(copies[0], parts[0])


AVERAGED = {
    "parameters": lambda model: [parameter.data for parameter in model.parameters()],
    "state": lambda model: [it for it in model.state_dict().values() if it.is_floating_point()],
}


@pytest.mark.parametrize("tensors", AVERAGED)
@pytest.mark.parametrize("use", [lambda it: it(*batches(1)[0]), nn.Module.state_dict])
def test_an_average_of_weights_says_that_its_rows_are_stale(tensors, use):
    _, model = twins()
    told, mended = copy.deepcopy(model), copy.deepcopy(model)
    train(model, SparseOptimizer(model, sgd(model)), batches(3))
    use(told)
    for average in (told, mended):
        for mean, new in zip(*map(AVERAGED[tensors], (average, model)), strict=True):
            mean.mul_(0.9).add_(new, alpha=0.1)
    with pytest.warns(RuntimeWarning, match="its rows have not changed"):
        use(told)

    for name in ("user", "item"):
        mended.get_submodule(name).load_state_dict(model.get_submodule(name).state_dict())
    use(mended)
    assert_same_state(mended.history, model.history)


def test_a_state_dict_s_memory_is_not_kept():
    _, model = twins()
    storage = StorageWeakRef(model.state_dict()["user.weight"].untyped_storage())
    assert storage.expired()


def test_an_initializer_says_that_it_did_not_reach_the_rows():
    module = Embedding(2)
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    with pytest.warns(RuntimeWarning, match="its rows have not changed"):
        SparseOptimizer(module)


def test_gradients_that_are_assigned_by_hand_are_refused():
    plain, model = twins()
    optimizer = SparseOptimizer(model, sgd(model))
    parameters = list(model.parameters())
    gradients = torch.autograd.grad(model(*batches(1)[0]), parameters)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    with pytest.raises(boxps.StateError, match=r"'user' has a gradient that no backward\(\)"):
        optimizer.step()
    assert_same_weights(model, plain, 0)


def test_the_original_s_checkpoint_loads_and_one_that_does_not_fit_changes_nothing():
    _, model = twins()
    other = Ranker()
    model.load_state_dict(other.state_dict())
    assert_same_weights(model, other, 0)
    with pytest.raises(RuntimeError, match=r"rows of user do not fit.*\[50, 3\]"):
        model.load_state_dict(other.state_dict() | {"user.weight": torch.ones(50, 3)})
    with pytest.raises(RuntimeError, match=r'Missing key.*"user.weight"'):
        model.load_state_dict({})
    assert_same_weights(model, other, 0)


def test_the_wrapper_saves_increments_ages_rows_and_exports_them(tmp_path):
    config = default_config(show_click_decay_rate=0.5, delete_threshold=0.075)

    def new():
        model = nn.ModuleDict({"ids": Embedding(4, config=config), "head": nn.Linear(4, 1)})
        return model, SparseOptimizer(model, torch.optim.Adam(model.parameters()))

    def step(ids):
        model["head"](model["ids"](torch.tensor(ids))).sum().backward()
        optimizer.step()

    model, optimizer = new()
    box = wrapper_of(model)
    step([*range(1000), 1, 2])
    box.save_base(tmp_path / "run", tmp_path / "export")
    step([2, 5000])
    tensors = state_tensors(model, optimizer)
    assert not [name for name in tensors if name.startswith("model.ids")]
    assert ": 2 rows" in box.save(tmp_path / "run", tensors=tensors)

    other, its_optimizer = new()
    load_state(wrapper_of(other).load(tmp_path / "run").tensors, other, its_optimizer)
    assert_same_state(other, model)

    assert box.shrink_table() == 999
    box.save_delta(tmp_path / "export")
    ids = torch.tensor([1, 2, 3, 5000])
    served = boxps.ServingTable(tmp_path / "export").pull(ids.numpy(), table="ids")
    np.testing.assert_array_equal(served[:, -4:], model["ids"].eval()(ids).detach())
    assert served.any(1).tolist() == [True, True, False, False]


def test_modules_that_were_used_alone_move_to_one_wrapper_with_their_rows():
    model = nn.ModuleList([convert(nn.Embedding(5, 2)), convert(nn.Embedding(5, 3))])
    before, former = copy.deepcopy(model), wrapper_of(model[0])
    assert list(wrapper_of(model).tables) == ["default", "0", "1"]
    assert_same_state(model, before)
    with pytest.raises(boxps.StateError):
        former.shrink_table()
    with pytest.raises(boxps.StateError, match="modules outside it"):
        wrapper_of(nn.ModuleList([model[0], Embedding(2)]))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_compiled_model_is_one_graph_and_takes_the_same_steps(backend):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    plain, ours = twins()
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(ours, backend=counter, fullgraph=True, dynamic=True)
    data = [batch for size in range(7, 19) for batch in batches(1, size, size)]
    accumulating(compiled, SparseOptimizer(compiled, sgd(ours)), data)
    accumulating(plain, sgd(plain), data)
    # Inductor may have other kernels for larger batches.
    assert 1 <= counter.frame_count <= 1 + (backend == "inductor")
    assert_same_weights(ours, plain)


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.long)])
def test_ddp_with_sharded_rows_takes_the_steps_of_one_process(ranks, tmp_path, request):
    done = torchrun(ranks, request.path.with_name("ddp_script.py"), tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("same") == ranks
