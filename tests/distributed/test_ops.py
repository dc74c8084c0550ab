import dataclasses
import datetime
import re
import socket
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from numpy.testing import assert_array_equal

import boxps
from boxps._distributed import world
from boxps.ops import (
    BackwardGraph,
    CollectiveComm,
    CondTake,
    GetVarShape,
    NMSKeep,
    OprAttr,
    ParamPackConcat,
    ParamPackSplit,
    RemoteRecv,
    RemoteSend,
    apply,
)
from launch import LOOPBACK, free_port, start_ranks, torchrun

pytestmark = pytest.mark.cpu_only

HERE = Path(__file__).parent
X = torch.ones(2)
OFFSETS, SHAPES = [1, 7, 7, 7, 8, 9, 12, 16], [(2, 3), (0, 5), (), (4,)]


@pytest.fixture
def alone(monkeypatch):
    """A process that no launcher has started, and in which no group may be left running."""
    for name in "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    yield
    assert not dist.is_initialized()


@pytest.mark.parametrize("ranks", [pytest.param(2, marks=pytest.mark.long), 3])
def test_the_operators_between_ranks(ranks):
    # The last plugin spends a second on collecting garbage.
    options = ["-qx", "--noconftest", "-p", "no:cacheprovider", "-p", "no:unraisableexception"]
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1, "BOXPS_RANK_TIMEOUT": 60}
    done = torchrun(ranks, "-m", "pytest", *options, HERE / "ops_ranks.py", env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(re.findall(r"\d+ passed in", done.stdout)) == ranks


def test_ranks_meet_at_an_address_and_notice_silence_and_departure():
    with start_ranks(2, HERE / "ops_meeting.py", free_port()) as ranks:
        for rank in ranks:
            out, error = rank.communicate(timeout=120)
            assert (rank.returncode, out.splitlines()[-1:]) == (0, ["done"]), error
            assert "Traceback" not in error


def test_a_group_that_cannot_start_is_a_rank_error(alone, monkeypatch):
    monkeypatch.setenv("BOXPS_RANK_TIMEOUT", "0.2")
    op = CollectiveComm("ALL_GATHER", addr=LOOPBACK, rank=0, nr_devices=2)
    with socket.create_server((LOOPBACK, 0)) as taken:
        op.port = taken.getsockname()[1]
        with pytest.raises(boxps.RankError, match=f"rank 0 cannot listen on {LOOPBACK}:{op.port}"):
            apply(op, X)
    with pytest.raises(boxps.RankError, match=r"^starting the process group failed: [^\n]+$"):
        apply(op, X)


def test_the_deadline_comes_from_the_environment(monkeypatch):
    monkeypatch.delenv("BOXPS_RANK_TIMEOUT", raising=False)
    assert world.deadline() == datetime.timedelta(minutes=10)
    for text, seconds in ("2.5", 2.5), ("1e-9", 0.001), ("inf", 1e9):
        monkeypatch.setenv("BOXPS_RANK_TIMEOUT", text)
        assert world.deadline().total_seconds() == seconds
    for text in "0", "-1", "nan", "soon":
        monkeypatch.setenv("BOXPS_RANK_TIMEOUT", text)
        with pytest.raises(ValueError, match=f"BOXPS_RANK_TIMEOUT must be .* not '{text}'"):
            world.deadline()


def test_a_failure_of_gloo_is_reported_in_one_line():
    failure = RuntimeError("[/src/gloo/pair.cc:534] Connection closed. Ask for help.\nframe #0")
    with pytest.raises(boxps.RankError) as raised, world.reporting("saving"):
        raise failure
    assert str(raised.value) == "saving failed: Connection closed"


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        (
            CollectiveComm,
            "mode key nr_devices rank is_root local_grad addr port dtype backend comp_node",
        ),
        (RemoteSend, "key addr port rank_to"),
        (RemoteRecv, "key addr port rank_from shape cn dtype"),
        (ParamPackConcat, "offsets"),
        (ParamPackSplit, "offsets shapes"),
        (BackwardGraph, "op"),
        (GetVarShape, "axis"),
        (CondTake, ""),
        (NMSKeep, "iou_thresh max_output"),
        (OprAttr, "type param config"),
    ],
)
def test_fields_are_optional_writable_and_unchecked_until_applied(kind, names):
    op = kind()
    assert all(value is None for value in dataclasses.astuple(op))
    for name in names.split():
        setattr(op, name, name)
    assert op == kind(*names.split())
    with pytest.raises(AttributeError):
        op.misspelt = 1


def packed(parts, length=16):
    flat = np.zeros(length)
    for part, begin in zip(parts, OFFSETS[::2], strict=True):
        flat[begin : begin + np.size(part)] = np.ravel(part)
    return flat


def unpacked(flat):
    spans = np.reshape(OFFSETS, (-1, 2))
    return [flat[a:b].reshape(shape) for (a, b), shape in zip(spans, SHAPES, strict=True)]


def test_concat_packs_with_zeros_in_the_gaps_and_its_gradient_splits():
    parts, weight = unpacked(np.arange(1.0, 17)), np.arange(20.0, 36)
    tensors = [torch.tensor(part, requires_grad=True) for part in parts]
    op = ParamPackConcat(list(OFFSETS))
    for extra in [], [torch.tensor(OFFSETS)]:
        (flat,) = apply(op, *tensors, *extra)
        assert_array_equal(flat.detach().numpy(), packed(parts), strict=True)
    explicit = apply(BackwardGraph(op), torch.tensor(weight))
    op.offsets.clear()
    (flat @ torch.tensor(weight)).backward()
    for tensor, grad, expected in zip(tensors, explicit, unpacked(weight), strict=True):
        assert_array_equal(tensor.grad.numpy(), expected, strict=True)
        assert_array_equal(grad.numpy(), expected.ravel(), strict=True)


def test_split_gives_views_and_its_gradient_packs():
    values, weights = np.arange(1.0, 19), unpacked(np.arange(20.0, 36))
    flat = torch.tensor(values, requires_grad=True)
    op = ParamPackSplit(np.array(OFFSETS), SHAPES)
    parts = apply(op, flat)
    for part, expected in zip(parts, unpacked(values), strict=True):
        assert_array_equal(part.detach().numpy(), expected, strict=True)
    (explicit,) = apply(BackwardGraph(op), *map(torch.tensor, weights))
    assert_array_equal(explicit.numpy(), packed(weights), strict=True)
    # The scalar and the empty part take no part in the loss.
    sum((parts[i] * torch.tensor(weights[i])).sum() for i in (0, 3)).backward()
    assert_array_equal(flat.grad.numpy(), packed([weights[0], [], 0, weights[3]], 18))

    apply(op, flat.detach())[2].fill_(-1)
    assert flat[8] == -1


def test_packing_copies_and_takes_any_strides():
    matrix = torch.arange(6).view(2, 3)
    assert apply(ParamPackConcat([0, 6]), matrix.T)[0].tolist() == [0, 3, 1, 4, 2, 5]
    apply(ParamPackConcat([0, 6]), matrix)[0].zero_()
    (part,) = apply(ParamPackSplit([1, 3], [(2, 1)]), matrix.flatten()[::2])
    assert part.tolist() == [[2], [4]]


@pytest.mark.parametrize(
    ("shape", "axis", "expected"),
    [((2, 0, 5), None, [2, 0, 5]), ((), None, []), ((2, 3), -1, [3]), ((2**31,), 0, [2**31])],
)
def test_get_var_shape(shape, axis, expected):
    (found,) = apply(GetVarShape(axis), torch.zeros(()).expand(shape))
    assert found.tolist() == expected
    assert found.dtype == (torch.int64 if 2**31 in shape else torch.int32)


@pytest.mark.parametrize("dtype", [np.float32, np.uint64])
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 4, 5)])
@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_cond_take_agrees_with_numpy(share, shape, dtype):
    random = np.random.default_rng(0)
    data = np.asarray(random.integers(0, 2**64, shape, np.uint64), dtype).T
    mask = np.asarray(random.random(shape) < share).T
    values, indices = apply(CondTake(), torch.from_numpy(data), torch.from_numpy(mask))
    assert_array_equal(values.numpy(), data[mask], strict=True)
    assert_array_equal(indices.numpy(), np.flatnonzero(mask).astype(np.int32), strict=True)


def test_cond_take_has_a_gradient():
    data = torch.tensor([[1.0, -2.0], [-3.0, 4.0]], requires_grad=True)
    (apply(CondTake(), data, data > 0)[0] @ torch.tensor([5.0, 6.0])).backward()
    assert data.grad.tolist() == [[5, 0], [0, 6]]


@pytest.mark.parametrize("most", [None, 0, 5, 1000])
@pytest.mark.parametrize("threshold", [0, 0.25, 0.5, 1])
def test_nms_keep_agrees_with_counting_cells(threshold, most):
    random = np.random.default_rng(0)
    corners = random.integers(0, 8, (80, 2))
    # Some have no area, and some have their corners swapped.
    boxes = np.hstack([corners, corners + random.integers(-2, 7, (80, 2))])
    cells = [{(x, y) for x in range(x1, x2) for y in range(y1, y2)} for x1, y1, x2, y2 in boxes]
    kept = []
    for number, own in enumerate(cells):
        if all(len(own & cells[k]) <= threshold * len(own | cells[k]) for k in kept):
            kept.append(number)
    (found,) = apply(NMSKeep(threshold, most), torch.tensor(boxes, dtype=torch.float32))
    assert_array_equal(found.numpy(), np.array(kept[:most], np.int32), strict=True)


def test_nms_keep_of_no_boxes():
    assert apply(NMSKeep(0.5), torch.empty(0, 4))[0].tolist() == []


def test_opr_attr_calls_its_hook_with_param_tensors_and_config(hook):
    def scale(param, x, y, shift=0):
        return [x * param[0] + shift, y]

    x = torch.tensor([1.0, 2.0], requires_grad=True)
    scaled, same = apply(OprAttr(hook(scale), b"\x03", {"shift": 1}), x, X)
    assert (scaled.tolist(), same is X) == ([4, 7], True)
    scaled.sum().backward()
    assert x.grad.tolist() == [3, 3]
    assert apply(OprAttr(hook(lambda param: torch.tensor(len(param))))) == (0,)
    assert apply(OprAttr(hook(lambda _: None))) == ()
    with pytest.raises(TypeError, match="an output of 'hook 3' must be a Tensor, not int"):
        apply(OprAttr(hook(lambda _: 1)))
    with pytest.raises(KeyError, match="its own"):
        apply(OprAttr(hook(lambda _: {}["its own"])))


def gather(**fields):
    return CollectiveComm("ALL_GATHER", "k", **fields)


def exchange(sent, received=(1, 1)):
    return CollectiveComm("ALL_TO_ALL", send_sizes=sent, receive_sizes=received)


MISTAKES = {
    TypeError: [
        (CondTake, [X], "op must be an operator of boxps.ops"),
        (GetVarShape(), [np.ones(2)], "each input must be a torch.Tensor, not ndarray"),
        (GetVarShape(), [X.to_sparse()], "each input must be a dense tensor"),
        (gather(), [], "CollectiveComm takes 1 tensor(s), not 0"),
        (CollectiveComm("SCATTER", is_root=True), [], "CollectiveComm takes 1 tensor(s), not 0"),
        (CollectiveComm(2), [X], "mode must be a CollectiveCommMode, not int"),
        (CollectiveComm("GATHER", key=1), [X], "key must be a str, not int"),
        (gather(is_root="no"), [X], "is_root must be a bool, not str"),
        (gather(local_grad="no"), [X], "local_grad must be a bool, not str"),
        (gather(rank=0.5), [X], "rank must be an integer, not float"),
        (gather(addr=1), [X], "addr must be a str, not int"),
        (gather(dtype="real"), [X], "dtype must be a type that tensors have, not 'real'"),
        (gather(dtype="int8"), [X], "'k': dtype is torch.int8, but the tensor is torch.float32"),
        (gather(comp_node=0), [X], "comp_node must be a str or a torch.device, not int"),
        (gather(group="all"), [X], "group must be a ProcessGroup"),
        (exchange([1.0, 1.0]), [X], "each of send_sizes must be an integer, not float"),
        (RemoteSend(rank_to=1), [X, X], "RemoteSend takes 1 tensor(s), not 2"),
        (RemoteRecv(rank_from=1, shape=3), [], "shape must be a list, not int"),
        (ParamPackConcat([0, 2, 2, 4]), [X, X.int()], "torch.float32 and torch.int32"),
        (ParamPackSplit([0, 2], [2]), [X], "shapes[0] must be a list, not int"),
        (BackwardGraph("GATHER"), [X], "op must be an operator of boxps.ops"),
        (BackwardGraph(CondTake()), [X], "op must be a linear operator, and CondTake is not"),
        (CondTake(), [X, X], "the mask must have dtype torch.bool"),
        (NMSKeep("half"), [X], "iou_thresh must be a number, not str"),
        (OprAttr(1.5), [], "type must be a hook's id, not 1.5"),
        (OprAttr(1, "text"), [], "param must be a bytes, not str"),
        (OprAttr(1, b"", []), [], "config must be a dict, not list"),
    ],
    ValueError: [
        (CollectiveComm(), [X], "mode must be set"),
        (CollectiveComm("SUM"), [X], "mode must be one of REDUCE_SUM, BROADCAST, "),
        (gather(nr_devices=0), [X], "nr_devices must be at least 1, not 0"),
        (gather(nr_devices=2, rank=2), [X], "rank must be at most 1, not 2"),
        (gather(port=65536), [X], "port must be at most 65535"),
        (gather(backend="mpi"), [X], "backend must be 'gloo' or 'nccl', not 'mpi'"),
        (gather(comp_node="disk"), [X], "comp_node must be a device such as"),
        (gather(addr=LOOPBACK, rank=0), [X], "starting one needs port and nr_devices too"),
        (gather(send_sizes=[1, 1]), [X], "'k': send_sizes and receive_sizes are for ALL_TO_ALL"),
        (exchange([1, 1], None), [X], "receive_sizes must be set"),
        (exchange([3, -1]), [X], "each of send_sizes must be at least 0, not -1"),
        (RemoteSend(), [X], "rank_to must be set"),
        (RemoteRecv(rank_from=-1), [], "rank_from must be at least 0, not -1"),
        (RemoteRecv(rank_from=1, cn="disk"), [], "cn must be a device such as"),
        (ParamPackConcat(), [X], "offsets must be set"),
        (ParamPackConcat([0, 2, 4]), [X], "a begin and an end a tensor, not 3 values"),
        (ParamPackConcat([0, 2, 1, 3]), [X, X], "offsets must not decrease"),
        (ParamPackConcat([0, 2, 2, 4]), [X], "offsets describe 2 tensor(s), not 1"),
        (ParamPackConcat([0, 2]), [X, X], "one more must hold the offsets"),
        (ParamPackConcat([0, 3]), [X], "offsets give tensor 0 3 values, but its shape is [2]"),
        (ParamPackSplit([0, 2]), [X], "shapes must be set"),
        (ParamPackSplit([0, 2], []), [X], "offsets describe 1 tensor(s), but shapes 0"),
        (ParamPackSplit([0, 3], [[3]]), [X], "a flat buffer of at least 3 values"),
        (ParamPackSplit([0, 2], [[2]]), [X[:, None]], "not one of shape [2, 1]"),
        (BackwardGraph(), [X], "op must be set"),
        (BackwardGraph(CollectiveComm("ALL_REDUCE_MAX")), [X], "mode ALL_REDUCE_MAX is not"),
        (GetVarShape(1), [X], "axis must be at most 0, not 1"),
        (GetVarShape(0), [X[0]], "axis is 0, but a scalar has none"),
        (CondTake(), [X, X[:1] > 0], "the mask has shape [1], not [2]"),
        (NMSKeep(), [X], "iou_thresh must be set"),
        (NMSKeep(float("nan")), [X], "iou_thresh must be from 0 to 1, not nan"),
        (NMSKeep(0.5), [X], "the boxes must have shape [N, 4], not [2]"),
        (NMSKeep(0.5, -1), [torch.ones(1, 4)], "max_output must be at least 0, not -1"),
        (OprAttr(), [], "type must be set"),
        (OprAttr("unknown"), [], "type is 'unknown', but no hook has that id"),
    ],
    boxps.StateError: [
        (gather(), [X], "no process group is running, and RANK is not set"),
        (RemoteRecv(rank_from=1), [], "start the script with torchrun"),
    ],
    boxps.DeviceError: [(gather(comp_node="gpu99"), [X], "torch has no such GPU")],
}


@pytest.mark.parametrize(
    ("op", "tensors", "message", "error"),
    [pytest.param(*case, error, id=case[2]) for error, cases in MISTAKES.items() for case in cases],
)
def test_a_mistake_is_named(op, tensors, message, error, alone):
    with pytest.raises(error, match=re.escape(message)):
        apply(op, *tensors)
