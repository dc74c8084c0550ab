"""The stand-in for torch's side of a GPU: its devices, its counts, and its graphs."""

import copy
from ctypes import c_size_t, c_void_p
from dataclasses import astuple

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import standin
from standin.streams import call
from standin.tensors import on_gpus, traffic

pytestmark = [
    pytest.mark.standin,
    pytest.mark.filterwarnings("ignore:This instance was constructed with capturable=True"),
]


@pytest.fixture(autouse=True)
def calls():
    with on_gpus() as calls:
        yield calls


def captured(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return graph, result


def traffic_of(work):
    before = astuple(traffic)
    work()
    return tuple(np.subtract(astuple(traffic), before))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.calls = nn.Embedding(9, 4), 0
        layers = nn.Linear(7, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(0.2)
        self.layers = nn.Sequential(*layers, nn.Linear(8, 2))

    def forward(self, keys, dense):
        self.calls += 1
        return self.layers(torch.cat([self.rows(keys // 2), dense], 1))[:, 0]


OPTIMIZERS = {
    "adam": lambda values: torch.optim.Adam(values, 0.1, fused=True, capturable=True),
    "sgd": lambda values: torch.optim.SGD(values, 0.1, momentum=0.9, fused=True),
}


def trained(optimizer_name, is_captured):
    """The state after each of 6 steps. The fourth has a gradient that is not finite."""
    torch.manual_seed(0)
    model = Network().cuda()
    optimizer = OPTIMIZERS[optimizer_name](model.parameters())
    keys, dense = torch.randint(18, (6, 16)).cuda(), torch.randn(6, 16, 3).cuda()
    scales, cursor = torch.tensor([1, 1, 1, np.inf, 1, 1]).cuda(), torch.zeros(1).long().cuda()
    optimizer.found_inf, one = torch.zeros((), device="cuda"), torch.ones((), device="cuda")
    total = torch.zeros((), device="cuda")

    def step():
        optimizer.zero_grad()
        logits = model(keys[cursor][0], dense.index_select(0, cursor)[0])
        loss = nn.functional.binary_cross_entropy_with_logits(logits, torch.ones_like(logits))
        (loss * scales[cursor]).sum().backward()
        gradients = [value.grad for value in model.parameters()]
        torch._amp_foreach_non_finite_check_and_unscale_(
            gradients, optimizer.found_inf.zero_(), one
        )
        optimizer.step()
        torch.where(optimizer.found_inf > 0, total, total + loss.detach(), out=total)
        cursor.add_(1)

    def state():
        moments = [value for values in optimizer.state.values() for value in values.values()]
        assert all(value.is_cuda for value in moments)
        return [value.detach().cpu() for value in (total, *model.parameters(), *moments)]

    step()
    states = [state()]
    if is_captured:
        graph, _ = captured(step)
        torch.testing.assert_close(state(), states[0], rtol=0, atol=0)
        step = graph.replay
    for _ in range(5):
        assert traffic_of(step) == (0, 0, 0)
        states.append(state())
    assert model.calls == (2 if is_captured else 6)
    return states, [value.cpu() for value in model.buffers()]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_captured_step_replays_as_eager_steps_run(optimizer):
    eager, replayed = (trained(optimizer, is_captured) for is_captured in (False, True))
    torch.testing.assert_close(replayed, eager, rtol=0, atol=0)
    states = eager[0]
    torch.testing.assert_close(states[3], states[2], rtol=0, atol=0)
    assert not torch.equal(states[4][1], states[3][1])


def test_new_tensors_are_garbage_until_a_replay_and_the_host_s_values_are_frozen():
    values, factor = torch.ones(3, device="cuda"), torch.tensor(2.0)
    graph, result = captured(lambda: values * factor + torch.full((3,), 1.0, device="cuda"))
    address = result.data_ptr()
    assert result.isnan().all()
    factor.fill_(100)
    values.fill_(5)
    graph.replay()
    assert (result.tolist(), result.data_ptr()) == ([11] * 3, address)


def test_the_driver_s_work_is_replayed_between_torch_s_operations():
    values, controls = torch.ones(4, dtype=torch.uint8, device="cuda"), standin.controls()

    def work():
        doubled, stream = values * 2, c_void_p(torch.cuda.current_stream().cuda_stream)
        call("cuMemsetD8Async", c_void_p(doubled.data_ptr()), 7, c_size_t(2), stream)
        values.add_(doubled)
        call("cuMemsetD8Async", c_void_p(values.data_ptr()), 0, c_size_t(1), stream)

    graph, _ = captured(work)
    before = controls.graph_launches
    assert values.tolist() == [1] * 4
    graph.replay()
    graph.replay()
    assert (values.tolist(), controls.graph_launches - before) == ([0, 15, 9, 9], 2)


def assign(values, index, value):
    values[index] = value


# Each with its blocking reads, blocking uploads and bytes uploaded.
BLOCKING = {
    "item": (lambda x: x[0].item(), (1, 0, 0)),
    "bool": (lambda x: bool(x[0]), (1, 0, 0)),
    "tolist": (lambda x: x.tolist(), (1, 0, 0)),
    "cpu": (lambda x: x.cpu(), (1, 0, 0)),
    "copy to the host": (lambda x: torch.empty(3).copy_(x, non_blocking=True), (1, 0, 0)),
    "equal": (lambda x: torch.equal(x, x), (1, 0, 0)),
    "nonzero": (lambda x: x.nonzero(), (1, 0, 0)),
    "mask": (lambda x: x[x > 1], (1, 0, 0)),
    "repeat_interleave": (lambda x: x.repeat_interleave(x), (1, 0, 0)),
    "unique": (lambda x: x.unique(), (1, 0, 0)),
    "inference": (torch.inference_mode()(lambda x: int(x.reshape(3)[0])), (1, 0, 0)),
    "to": (lambda x: torch.ones(5).to(x.device, non_blocking=True), (0, 1, 20)),
    "copy from the host": (lambda x: x.copy_(torch.arange(3)), (0, 1, 24)),
    "tensor": (lambda x: torch.tensor([1.0, 2], device=x.device), (0, 1, 8)),
    "indices on the host": (lambda x: x[[0, 2]], (0, 1, 16)),
    "pinned but blocking": (lambda x: torch.ones(5).pin_memory().cuda(), (0, 1, 20)),
    "synchronize": (lambda x: torch.cuda.synchronize(), (0, 0, 0)),
    "stream": (lambda x: torch.cuda.current_stream().synchronize(), (0, 0, 0)),
}


@pytest.mark.parametrize("name", BLOCKING)
def test_what_blocks_is_counted_and_a_capture_refuses_it(name):
    (work, expected), values = BLOCKING[name], torch.arange(3, device="cuda")
    assert traffic_of(lambda: work(values)) == expected
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(capture_error_mode="thread_local")
        with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
            work(values)
        with pytest.raises(RuntimeError, match="previous error during capture"):
            graph.capture_end()
        assert not torch.cuda.is_current_stream_capturing()
    with pytest.raises(RuntimeError, match="without a preceding successful capture"):
        graph.replay()


def test_what_needs_no_wait_is_captured():
    values, pinned = torch.tensor([1, 2, 0], device="cuda"), torch.arange(3, pin_memory=True)

    def work():
        repeated = values.repeat_interleave(values, output_size=3) + 6 // (values + 1)
        repeated[0] = 9
        repeated[repeated > 8] = 7
        return (repeated + pinned.to("cuda", non_blocking=True)).to("cpu", non_blocking=True)

    graph, result = captured(work)
    pinned.fill_(10)
    assert (traffic_of(graph.replay), result.tolist()) == ((0, 0, 24), [17, 14, 18])


def test_a_capture_refuses_the_default_stream_and_an_optimizer_that_is_not_capturable():
    with pytest.raises(RuntimeError, match="non-default stream"):
        torch.cuda.CUDAGraph().capture_begin()
    with pytest.raises(RuntimeError, match="capturable is False"):
        captured(torch.optim.Adam(nn.Linear(1, 1).cuda().parameters(), fused=True).step)


@pytest.mark.parametrize("use", [torch.Tensor.neg, lambda tensor: tensor.data_ptr()])
def test_a_replay_that_would_use_a_freed_tensor_fails(use):
    tensors = [torch.ones(3, device="cuda")]
    graph, _ = captured(lambda: use(tensors[0]))
    graph.replay()
    tensors.clear()
    with pytest.raises(RuntimeError, match=r"shape \[3\] that has been freed"):
        graph.replay()


def test_a_side_stream_must_join_the_capture_again():
    values, side = torch.zeros(1, device="cuda"), torch.cuda.Stream()

    def fork(joins):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            values.add_(1)
        if joins:
            torch.cuda.current_stream().wait_stream(side)

    with pytest.raises(RuntimeError, match="unjoined"):
        captured(lambda: fork(False))
    captured(lambda: fork(True))[0].replay()
    assert values.item() == 1


def test_a_backward_pass_sees_each_gradient_on_its_own_device():
    host, seen = torch.ones(4, requires_grad=True), []
    with torch.cuda.device(1):
        values = host.cuda()
    values.register_hook(lambda gradient: seen.append(str(gradient.device)))
    assert traffic_of((values[1:].max(0).values * 2).backward) == (1, 0, 0)
    assert (seen, host.grad.numpy().tolist()) == (["cuda:1"], [0, 2, 0, 0])
    assert str(copy.deepcopy(values.detach()).device) == "cuda:1"
    with pytest.raises(RuntimeError, match="one device"):
        values + host.cuda()


def test_nccl_counts_what_it_is_given_and_refuses_another_gpu_s_tensor(calls, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        group, values = dist.new_group(backend="nccl"), torch.ones(3, device="cuda:1")
        dist.all_to_all_single(torch.empty_like(values), values, group=group)
        dist.all_reduce(values.double(), group=group)
        with pytest.raises(RuntimeError, match="Duplicate GPU"):
            dist.all_reduce(values.cuda(0), group=group)
    finally:
        dist.destroy_process_group()
    assert calls.bytes == {"all_to_all_single": 12, "all_reduce": 24}
