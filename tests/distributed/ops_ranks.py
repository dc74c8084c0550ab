"""Tests that every rank runs together, in one order. `test_ops.py` starts them under torchrun.

Each rank can work out all ranks' inputs from their seeds, and so what NumPy expects of its output.
"""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from numpy.testing import assert_allclose, assert_array_equal

from boxps import RankError, hooks, ops
from boxps._distributed import world
from boxps.ops import BackwardGraph, CollectiveComm, RemoteRecv, RemoteSend
from boxps.ops import CollectiveCommMode as Mode

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
LAST, NEXT, PREVIOUS = RANKS - 1, (RANK + 1) % RANKS, (RANK - 1) % RANKS
SHAPE = (2 * RANKS, 2)

# From the inputs of all ranks, stacked, and the root: the output of each. None is no output.
NUMPY = {
    Mode.REDUCE_SUM: lambda x, root: [x.sum(0) if r == root else None for r in range(len(x))],
    Mode.BROADCAST: lambda x, root: [x[root]] * len(x),
    Mode.ALL_GATHER: lambda x, _: [np.concatenate(x)] * len(x),
    Mode.REDUCE_SCATTER_SUM: lambda x, _: np.split(x.sum(0), len(x)),
    Mode.ALL_REDUCE_SUM: lambda x, _: [x.sum(0)] * len(x),
    Mode.ALL_REDUCE_MAX: lambda x, _: [x.max(0)] * len(x),
    Mode.ALL_REDUCE_MIN: lambda x, _: [x.min(0)] * len(x),
    Mode.ALL_REDUCE_PROD: lambda x, _: [x.prod(0)] * len(x),
    Mode.GATHER: lambda x, root: [np.concatenate(x) if r == root else None for r in range(len(x))],
    Mode.SCATTER: lambda x, root: np.split(x[root], len(x)),
    Mode.ALL_TO_ALL: lambda x, _: [np.concatenate(part) for part in np.split(x, len(x), axis=1)],
}
NONLINEAR = [Mode.ALL_REDUCE_MAX, Mode.ALL_REDUCE_MIN, Mode.ALL_REDUCE_PROD]
LINEAR = [mode for mode in Mode if mode not in NONLINEAR]
FROM_ROOT = [Mode.BROADCAST, Mode.SCATTER]
ROOTED = [*FROM_ROOT, Mode.REDUCE_SUM, Mode.GATHER]
MOVING = [mode for mode in Mode if "REDUCE" not in mode.name]
CHECKED = [mode for mode in Mode if mode not in (Mode.ALL_REDUCE_SUM, Mode.ALL_TO_ALL)]
SPLITTING = [Mode.REDUCE_SCATTER_SUM, Mode.SCATTER, Mode.ALL_TO_ALL]
# Rank i sends ROWS[i, j] rows to rank j. Rank 0 sends none, and the last gets none of its own.
ROWS = np.array([[0, 0, 0], [3, 1, 2], [1, 4, 0]])[:RANKS, :RANKS]


def one(op, *tensors):
    (output,) = ops.apply(op, *tensors)
    return output


def comm(mode, root=LAST, **fields):
    return CollectiveComm(mode, "k", is_root=root == RANK, **fields)


def normal(seed, shape):
    return np.random.default_rng(seed).normal(size=shape)


def reference(mode, x, root=LAST):
    return [np.empty(0) if y is None else y for y in NUMPY[mode](x, root)]


def weights_for(outputs):
    return [normal(100 + rank, y.shape) for rank, y in enumerate(outputs)]


def slopes(function, x, weights, through=range(RANKS)):
    """Of the weighted outputs of the ranks `through`, by central differences in this rank's x."""

    def loss(index, step):
        moved = [part.copy() for part in x]
        moved[RANK][index] += step
        outputs = function(moved)
        return sum((outputs[rank] * weights[rank]).sum() for rank in through)

    found = [(loss(at, 1e-6) - loss(at, -1e-6)) / 2e-6 for at in np.ndindex(x[RANK].shape)]
    return np.reshape(found, x[RANK].shape)


def gradient_case(mode, through=range(RANKS)):
    """This rank's input, its output's gradient, and its input's."""
    x = normal(1, (RANKS, *SHAPE))
    weights = weights_for(reference(mode, x))
    expected = slopes(lambda moved: reference(mode, np.stack(moved)), x, weights, through)
    return torch.tensor(x[RANK], requires_grad=True), torch.tensor(weights[RANK]), expected


def backward(output, weight):
    """`output.backward(weight)` would import SymPy on every rank, which is slow."""
    (output * weight).sum().backward()


def collectives():
    return dist.group.WORLD._get_sequence_number_for_group()


def assert_same(tensor, expected):
    assert tensor.shape == expected.shape
    assert_allclose(tensor.detach().numpy(), expected, atol=1e-7)


def test_the_first_operator_starts_a_group_from_the_environment():
    assert not dist.is_initialized()
    assert one(CollectiveComm("all_reduce_sum"), torch.tensor(1)) == RANKS
    group = dist.group.WORLD
    world.join()
    assert world.find() is group
    assert (group.rank(), group.size()) == (RANK, RANKS)


@pytest.mark.parametrize("root", range(RANKS))
@pytest.mark.parametrize("mode", Mode)
def test_each_mode_agrees_with_numpy_and_leaves_its_input(mode, root):
    x = normal(root, (RANKS, *SHAPE, 3))
    tensor = torch.tensor(x[RANK])
    output = one(comm(mode, root), tensor)
    assert_same(output, reference(mode, x, root)[RANK])
    assert not output.requires_grad
    output.zero_()
    assert_array_equal(tensor, x[RANK])


@pytest.mark.parametrize("mode", Mode)
def test_each_mode_keeps_the_dtype(mode):
    names = ["float16", "bfloat16", "float32", "int8", "uint8", "int32", "int64"]
    names += [] if "SUM" in mode.name else ["bool"]
    names += ["int16", "uint16", "uint32", "uint64", "complex64"] if mode in MOVING else []
    for name in names:
        x = np.random.default_rng(2).integers(0, 2 if name == "bool" else 5, (RANKS, *SHAPE))
        dtype = getattr(torch, name)
        output = one(comm(mode, dtype=name), torch.tensor(x[RANK]).to(dtype))
        assert output.dtype == dtype
        assert output.tolist() == reference(mode, x)[RANK].tolist(), name


@pytest.mark.parametrize("mode", MOVING)
def test_keys_keep_all_64_bits(mode):
    x = np.random.default_rng(3).integers(2**63, 2**64, (RANKS, 2 * RANKS), np.uint64)
    assert one(comm(mode), torch.tensor(x[RANK])).tolist() == reference(mode, x)[RANK].tolist()


@pytest.mark.parametrize("shape", [(0,), (0, 3), (RANKS, 0), (RANKS, 1), (RANKS * 10_000, 2)])
@pytest.mark.parametrize("mode", Mode)
def test_empty_and_large_tensors(mode, shape):
    x = np.random.default_rng(4).integers(0, 9, (RANKS, *shape))
    for dtype in [torch.int64, torch.int16] if mode in MOVING else [torch.int64]:
        assert_same(one(comm(mode), torch.tensor(x[RANK], dtype=dtype)), reference(mode, x)[RANK])


@pytest.mark.parametrize("mode", Mode)
def test_inputs_need_not_be_contiguous(mode):
    x = normal(5, (RANKS, 4, 2 * RANKS))
    expected = reference(mode, x.transpose(0, 2, 1)[:, :, ::2])[RANK]
    assert_same(one(comm(mode), torch.tensor(x[RANK]).T[:, ::2]), expected)


@pytest.mark.parametrize("mode", Mode)
def test_a_scalar_can_be_reduced_or_broadcast_but_has_no_axis(mode):
    x = normal(6, RANKS)
    if mode in [*SPLITTING, Mode.ALL_GATHER, Mode.GATHER]:
        with pytest.raises(ValueError, match=f"{mode.name} 'k' works along axis 0"):
            one(comm(mode), torch.tensor(x[RANK]))
    else:
        assert_same(one(comm(mode), torch.tensor(x[RANK])), reference(mode, x)[RANK])


@pytest.mark.parametrize("mode", FROM_ROOT)
def test_only_the_root_needs_a_tensor_and_all_ranks_give_it_their_gradients(mode):
    tensor, weight, expected = gradient_case(mode)
    output = one(comm(mode), *[tensor] * (RANK == LAST))
    assert_same(output, reference(mode, normal(1, (RANKS, *SHAPE)))[RANK])
    backward(output, weight)
    if RANK == LAST:
        assert_same(tensor.grad, expected)


@pytest.mark.parametrize("mode", Mode)
def test_autograd_agrees_with_differences_of_numpy(mode):
    tensor, weight, expected = gradient_case(mode)
    op = comm(mode)
    output = one(op, tensor)
    assert_same(output, reference(mode, normal(1, (RANKS, *SHAPE)))[RANK])
    # The backward pass has the fields as they were.
    op.mode, op.is_root = None, None
    backward(output, weight)
    assert_same(tensor.grad, expected)


@pytest.mark.parametrize("mode", LINEAR)
def test_backward_graph_is_the_gradient_and_its_own_is_the_operator(mode):
    tensor, weight, expected = gradient_case(mode)
    if mode in FROM_ROOT and RANK != LAST:
        expected = np.empty(0)
    assert_same(one(BackwardGraph(comm(mode)), weight), expected)
    twice = one(BackwardGraph(BackwardGraph(comm(mode))), tensor.detach())
    assert_same(twice, reference(mode, normal(1, (RANKS, *SHAPE)))[RANK])


@pytest.mark.parametrize("mode", Mode)
def test_local_grad_keeps_what_comes_through_the_ranks_own_output(mode):
    is_ignored = mode in [Mode.REDUCE_SUM, Mode.GATHER, Mode.SCATTER]
    tensor, weight, expected = gradient_case(mode, range(RANKS) if is_ignored else [RANK])
    output = one(comm(mode, local_grad=True), tensor)
    before = collectives()
    backward(output, weight)
    assert (collectives() > before) == is_ignored
    assert_same(tensor.grad, expected)


@pytest.mark.parametrize("mode", CHECKED)
def test_ranks_that_need_no_gradient_still_give_their_share(mode):
    tensor, weight, expected = gradient_case(mode)
    backward(one(comm(mode), tensor.requires_grad_(RANK == LAST)), weight)
    if RANK == LAST:
        assert_same(tensor.grad, expected)


@pytest.mark.parametrize("mode", [Mode.ALL_REDUCE_MAX, Mode.ALL_REDUCE_MIN])
def test_ranks_that_tie_share_the_gradient(mode):
    tensor = torch.ones(2, dtype=torch.float64, requires_grad=True)
    one(comm(mode), tensor).sum().backward()
    assert_same(tensor.grad, np.ones(2))


def test_a_product_has_a_gradient_at_zero():
    tensor = torch.tensor([0.0 if RANK == 0 else 2.0], requires_grad=True)
    one(comm(Mode.ALL_REDUCE_PROD), tensor).backward()
    assert tensor.grad.item() == (RANKS * 2 ** (RANKS - 1) if RANK == 0 else 0)


@pytest.mark.parametrize("mode", [Mode.ALL_GATHER, Mode.ALL_REDUCE_SUM])
def test_a_gradient_has_a_gradient(mode):
    x = normal(7, (RANKS, 3))
    tensor = torch.tensor(x[RANK], requires_grad=True)
    (first,) = torch.autograd.grad(one(comm(mode), tensor).pow(3).sum(), tensor, create_graph=True)
    first.sum().backward()
    second = 6 * RANKS * (x[RANK] if mode is Mode.ALL_GATHER else RANKS * x.sum(0))
    assert_same(tensor.grad, second)


def uneven(x):
    parts = [np.split(rows, np.cumsum(sizes)[:-1]) for rows, sizes in zip(x, ROWS, strict=True)]
    return [np.concatenate(received) for received in zip(*parts, strict=True)]


@pytest.mark.parametrize("local_grad", [False, True])
def test_all_to_all_of_uneven_and_empty_parts(local_grad):
    x = [normal(rank, (sizes.sum(), 2)) for rank, sizes in enumerate(ROWS)]
    sent = ROWS[RANK].tolist()
    op = comm(Mode.ALL_TO_ALL, local_grad=local_grad, send_sizes=sent, receive_sizes=ROWS[:, RANK])
    keys = (x[RANK] * 1e6).astype(np.int64).view(np.uint64)
    expected = (uneven(x)[RANK] * 1e6).astype(np.int64).view(np.uint64)
    assert_array_equal(one(op, torch.tensor(keys)).numpy(), expected, strict=True)

    tensor = torch.tensor(x[RANK], requires_grad=True)
    output = one(op, tensor)
    assert_same(output, uneven(x)[RANK])
    sent.clear()
    weights = weights_for(uneven(x))
    backward(output, torch.tensor(weights[RANK]))
    assert_same(tensor.grad, slopes(uneven, x, weights, [RANK] if local_grad else range(RANKS)))


def test_the_modes_of_a_training_step_are_one_collective_each_way():
    sized = comm(Mode.ALL_TO_ALL, send_sizes=[1] * RANKS, receive_sizes=[1] * RANKS)
    for op in comm(Mode.ALL_REDUCE_SUM), comm(Mode.ALL_TO_ALL), sized:
        before = collectives()
        output = one(op, torch.ones(RANKS, requires_grad=True))
        assert collectives() == before + 1
        output.sum().backward()
        assert collectives() == before + 2


@pytest.mark.parametrize("members", [[LAST], [LAST - 1, LAST]])
def test_a_group_of_some_ranks_numbers_them_from_0(members):
    group = dist.new_group(members)
    if RANK not in members:
        with pytest.raises(TypeError, match="group must be a ProcessGroup that has this rank"):
            one(comm(Mode.ALL_REDUCE_SUM, group=group), torch.ones(1))
        return
    own, x = members.index(RANK), normal(8, (len(members), 4, 2))
    for mode in Mode:
        op = comm(mode, group=group, rank=own, nr_devices=len(members))
        assert_same(one(op, torch.tensor(x[own])), reference(mode, x, len(members) - 1)[own])


def test_two_threads_on_two_groups_do_not_mix():
    def sums(group, scale):
        op = CollectiveComm(Mode.ALL_REDUCE_SUM, group=group)
        return [one(op, torch.full((scale,), step)).sum().item() for step in range(20)]

    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(sums, [None, dist.new_group()], [1, 5]))
    assert found == [[scale * step * RANKS for step in range(20)] for scale in (1, 5)]


def test_packed_gradients_are_summed_in_one_buffer():
    shapes, offsets = [(2, 3), (), (4,)], [0, 6, 8, 9, 9, 13]
    x = [normal(seed, (RANKS, *shape)) for seed, shape in enumerate(shapes)]
    tensors = [torch.tensor(each[RANK], requires_grad=True) for each in x]
    total = one(comm(Mode.ALL_REDUCE_SUM), one(ops.ParamPackConcat(offsets), *tensors))
    outputs = ops.apply(ops.ParamPackSplit(offsets, shapes), total)
    sum(output.square().sum() for output in outputs).backward()
    for output, tensor, each in zip(outputs, tensors, x, strict=True):
        assert_same(output, each.sum(0))
        assert_same(tensor.grad, 2 * RANKS * each.sum(0))


def test_the_small_operators_work_on_what_was_gathered():
    x = normal(10, (RANKS, 5))
    tensor = torch.tensor(x[RANK], requires_grad=True)
    whole = one(comm(Mode.ALL_GATHER), tensor)
    assert one(ops.GetVarShape(), whole).tolist() == [x.size]
    values, indices = ops.apply(ops.CondTake(), whole, whole > 0)
    assert_same(indices, np.flatnonzero(x > 0))
    hooks.register("scale", lambda param, values: values * param[0])
    scaled = one(ops.OprAttr("scale", b"\x03"), values)
    assert_same(scaled, 3 * x[x > 0])
    scaled.sum().backward()
    assert_same(tensor.grad, 3 * RANKS * (x[RANK] > 0))
    # Each rank's box shares 3/5 with the next rank's, and 1/3 with the one after.
    boxes = one(comm(Mode.ALL_GATHER), torch.tensor([[RANK, 0.0, RANK + 4, 1]]))
    assert_same(one(ops.NMSKeep(0.5), boxes), np.arange(0, RANKS, 2))


def test_fields_may_repeat_what_the_group_says():
    fields = {"nr_devices": np.int64(RANKS), "rank": RANK, "backend": "gloo", "dtype": np.float32}
    for device in "cpu", "cpu0", "cpux", "xpux", torch.device("cpu"):
        op = comm(Mode.ALL_REDUCE_SUM, comp_node=device, **fields)
        assert one(op, torch.ones(1)).tolist() == [RANKS]


EVEN = [2] * RANKS


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"rank": NEXT}, f"rank is {NEXT}, but this process is rank {RANK}"),
        ({"nr_devices": 4}, f"nr_devices is 4, but the group has {RANKS}"),
        ({"backend": "nccl"}, "backend is 'nccl', but the group runs on .*gloo"),
        ({"send_sizes": [2], "receive_sizes": EVEN}, f"'k': .* must each have {RANKS} lengths"),
        ({"send_sizes": EVEN, "receive_sizes": [1] * RANKS}, "'k': .* this rank's own rows"),
        ({"send_sizes": [1] * RANKS, "receive_sizes": [1] * RANKS}, f"add up to {RANKS}, but"),
    ],
)
def test_fields_that_contradict_the_group_are_refused_before_anything_is_sent(fields, message):
    before = collectives()
    with pytest.raises(ValueError, match=message):
        one(comm(Mode.ALL_TO_ALL, **fields), torch.ones(SHAPE))
    assert collectives() == before


@pytest.mark.parametrize("mode", ROOTED)
def test_every_rank_raises_unless_there_is_one_root(mode):
    for is_root, found in (None, "none has"), (RANK < 2, r"ranks \[0, 1\] have it"):
        with pytest.raises(ValueError, match=f"'k': exactly one rank must .* but {found}"):
            one(CollectiveComm(mode, "k", is_root=is_root), torch.ones(SHAPE))


@pytest.mark.parametrize("mode", SPLITTING)
def test_every_rank_raises_if_the_rows_do_not_divide(mode):
    with pytest.raises(ValueError, match=f"'k' cannot split 7 rows among {RANKS} ranks"):
        one(comm(mode), torch.ones(7))


@pytest.mark.parametrize("mode", [mode for mode in Mode if mode not in MOVING])
def test_every_rank_raises_if_the_dtype_cannot_be_reduced(mode):
    for dtype in [torch.uint64, torch.bool] if "SUM" in mode.name else [torch.uint64]:
        with pytest.raises(TypeError, match=f"'k' cannot reduce dtype {dtype}"):
            one(comm(mode), torch.ones(SHAPE, dtype=dtype))


def test_every_rank_raises_if_one_differs_and_the_group_goes_on():
    is_odd = RANK == LAST
    with pytest.raises(ValueError, match=rf"'k'.* \[2\] on rank 0 and \[9\] on rank {LAST}"):
        one(comm(Mode.ALL_GATHER), torch.ones(9 if is_odd else 2))
    with pytest.raises(TypeError, match=f"'k'.* float32 on rank 0 and int32 on rank {LAST}"):
        one(comm(Mode.GATHER), torch.ones(2, dtype=torch.int32 if is_odd else torch.float32))
    with pytest.raises(TypeError, match=f"'k'.* int32 on rank 0 and float32 on rank {LAST}"):
        one(comm(Mode.BROADCAST, dtype=None if is_odd else "int32"), *[torch.ones(2)] * is_odd)
    with pytest.raises(RankError, match=f"out of step, .* ALL_REDUCE_MAX on rank {LAST}"):
        one(comm(Mode.ALL_REDUCE_MAX if is_odd else Mode.ALL_REDUCE_MIN), torch.ones(2))
    assert one(comm(Mode.ALL_GATHER), torch.tensor([RANK])).tolist() == list(range(RANKS))


def send(key, tensor, to=NEXT):
    return one(RemoteSend(key, rank_to=to), tensor)


def receive(key, source=PREVIOUS, **fields):
    return one(RemoteRecv(key, rank_from=source, **fields))


def test_messages_are_matched_by_key_in_any_order():
    def messages(rank):
        return {
            "matrix": normal(rank, (3, 4)).T,
            "keys": np.array([2**64 - 1 - rank, 5], np.uint64),
            "scalar": np.array(rank, np.int16),
            "empty": np.empty((0, 2), np.float32),
            "large": normal(rank, 1_000_000),
            "é" * 1000: np.array([rank == 0]),
            None: np.array([rank]),
        }

    # All ranks send before any receives.
    for key, values in messages(RANK).items():
        tensor = torch.from_numpy(values)
        assert send(key, tensor).shape == (0,)
        values.fill(0)
    assert one(comm(Mode.ALL_REDUCE_SUM), torch.tensor(1)) == RANKS
    for key, values in reversed(messages(PREVIOUS).items()):
        received = receive(key, shape=values.shape, dtype=values.dtype, cn="cpu")
        assert_array_equal(received.numpy(), values, strict=True)


def test_one_key_keeps_its_order_and_each_sender_apart():
    others = [rank for rank in range(RANKS) if rank != RANK]
    for number in range(50):
        for rank in others:
            send("same", torch.full((number,), 10 * RANK + rank), rank)
    for rank in reversed(others):
        received = [receive("same", rank).tolist() for _ in range(50)]
        assert received == [[10 * rank + RANK] * number for number in range(50)]


def test_threads_each_get_their_own_key():
    keys = [str(number) for number in range(8)]
    with ThreadPoolExecutor(len(keys)) as pool:
        received = pool.map(receive, keys)
        for key in reversed(keys):
            send(key, torch.tensor([int(key), RANK]))
        assert [tensor.tolist() for tensor in received] == [[n, PREVIOUS] for n in range(8)]


def test_a_gradient_flows_back_along_a_chain_of_ranks():
    x = normal(9, 3)
    factor = torch.tensor(RANK + 2.0, dtype=torch.float64, requires_grad=True)
    values = factor * (torch.tensor(x) if RANK == 0 else receive("chain"))
    (values if RANK == LAST else send("chain", values)).sum().backward()
    assert_same(factor.grad, x.sum() * np.arange(2, RANKS + 2).prod() / (RANK + 2))


def test_a_gradient_flows_back_around_a_ring():
    tensor = torch.tensor(normal(RANK, 3), requires_grad=True)
    unread = torch.ones(2, requires_grad=True)
    sent = send("ring", tensor)
    received = one(RemoteRecv("ring", rank_from=PREVIOUS), unread)
    (sent.sum() + received @ torch.tensor(normal(10 + RANK, 3))).backward()
    assert_same(tensor.grad, normal(10 + NEXT, 3))
    assert_same(unread.grad, np.zeros(2))


def test_backward_graph_turns_a_send_and_a_receive_around():
    sent = one(BackwardGraph(RemoteRecv("turn", rank_from=PREVIOUS)), torch.tensor([RANK]))
    assert sent.shape == (0,)
    assert one(BackwardGraph(RemoteSend("turn", rank_to=NEXT))).tolist() == [NEXT]


def test_a_message_that_is_not_as_expected_is_refused_and_the_next_arrives():
    for number in range(3):
        send("k", torch.full((2, 3), number))
    name = f"RemoteRecv 'k' from rank {PREVIOUS}"
    with pytest.raises(ValueError, match=rf"{name}: shape is \[1\], but \[2, 3\] was sent"):
        receive("k", shape=[1])
    with pytest.raises(TypeError, match=rf"{name}: dtype is torch\.int8, but torch\.int64 was"):
        receive("k", dtype="int8")
    assert receive("k").tolist() == [[2] * 3] * 2


@pytest.mark.parametrize("rank", [RANK, RANKS])
def test_a_peer_must_be_another_rank(rank):
    with pytest.raises(ValueError, match=f"rank_to must be another of the {RANKS} rank"):
        send("k", torch.ones(1), rank)
    with pytest.raises(ValueError, match=f"rank_from must be another of the {RANKS} rank"):
        receive("k", rank)


def test_the_script_in_the_manual():
    page = (Path(__file__).parents[2] / "docs" / "reference" / "operators.md").read_text()
    (code,) = re.findall(r"```python title=\S+\n(.*?)```", page, re.DOTALL)
    exec(code, {})


def test_a_destroyed_group_is_started_again():
    dist.barrier()
    dist.destroy_process_group()
    send("again", torch.tensor([RANK]))
    assert receive("again").tolist() == [PREVIOUS]


def test_messages_travel_in_a_group_that_takes_no_cpu_tensors_as_with_nccl_alone():
    dist.barrier()
    store = dist.PrefixStore("no cpu", world._stores[0])
    dist.destroy_process_group()
    dist.init_process_group("cuda:gloo", store=store, rank=RANK, world_size=RANKS)
    # No send waits for its receiver, which makes its first call only after all have sent.
    if RANK == 0:
        send("early", torch.tensor([7]), LAST)
        store.set("has sent", "")
    store.wait(["has sent"])
    test_a_gradient_flows_back_around_a_ring()
    test_one_key_keeps_its_order_and_each_sender_apart()
    test_threads_each_get_their_own_key()
    assert RANK != LAST or receive("early", 0).tolist() == [7]
