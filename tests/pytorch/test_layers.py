"""Each layer against Paddle's recorded results, or against its formula in plain torch."""

import json
from itertools import pairwise

import numpy as np
import pytest
import torch

from boxps.torch import (
    BatchFC,
    DataNorm,
    RankAttention,
    SparseOptimizer,
    continuous_value_model,
    fused_seqpool_cvm,
    pull_box_sparse,
    sequence_pool,
)
from helpers import GOLDEN, random_records, sgd_box

KEYS = range(40)


def cases(name):
    return json.loads((GOLDEN / f"{name}.json").read_text())["cases"]


def close(actual, expected):
    expected = torch.as_tensor(expected, dtype=actual.dtype)
    torch.testing.assert_close(actual.detach(), expected.detach(), rtol=1e-5, atol=1e-5)


def same_gradients(actual, expected, inputs):
    close(actual, expected)
    slopes = torch.randn_like(expected)
    ours, theirs = (torch.autograd.grad(output, inputs, slopes) for output in (actual, expected))
    for pair in zip(ours, theirs, strict=True):
        close(*pair)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("case", cases("cvm"))
def test_cvm_matches_paddle(case):
    x = torch.tensor(case["x"], requires_grad=True)
    y = continuous_value_model(x, case["cvm"], case["use_cvm"], offsets=case["offsets"])
    y.backward(torch.tensor(case["dy"]))
    close(y, case["y"])
    assert torch.equal(x.grad, torch.tensor(case["dx"]))


@pytest.mark.parametrize("case", cases("data_norm"), ids=lambda case: case["name"])
def test_data_norm_matches_paddle_and_its_backward_pass_adds_the_batch(case):
    names = ("epsilon", "slot_dim", "summary_decay_rate", "enable_scale_and_shift")
    layer = DataNorm(6, **{name: case[name] for name in names})
    layer.load_state_dict({name: torch.tensor(values) for name, values in case["state"].items()})
    x = torch.tensor(case["x"], requires_grad=True)
    y = layer(x)
    close(layer.batch_sum, case["state"]["batch_sum"])
    y.backward(torch.tensor(case["dy"]))
    close(y, case["y"])
    close(x.grad, case["dx"])
    for name, parameter in layer.named_parameters():
        close(parameter.grad, case["state_grad"][name])
    records = np.array(case["state_grad"]["batch_size"])
    for name, statistic in layer.named_buffers():
        decayed = torch.tensor(case["state"][name]).double() * case["summary_decay_rate"]
        # With slot_dim, Paddle's CPU operator adds epsilon once for each record, and not just once.
        expected = np.array(case["state_grad"][name]) / records
        np.testing.assert_allclose(statistic - decayed, expected, atol=6 * case["epsilon"])


def test_data_norm_learns_from_an_input_without_a_gradient_but_not_in_evaluation():
    layer, x = DataNorm(2, batch_size=1e-3, batch_square=1e-3), torch.randn(500, 2) * 0.1 + 0.3
    for _ in range(300):
        layer(x).sum().backward()
    close(layer(x).mean(0).round(decimals=2), [0, 0])
    before = layer.batch_size.clone()
    layer.eval()(x.requires_grad_()).sum().backward()
    assert torch.equal(layer.batch_size, before)


@pytest.mark.parametrize("max_rank", [1, 3])
def test_rank_attention_matches_its_formula(max_rank):
    layer = RankAttention(4, 5, max_rank=max_rank, input_grad=True)
    x = torch.randn(30, 4, requires_grad=True)
    matrix = torch.randint(-1, max_rank + 1, (30, 1 + 2 * max_rank), dtype=torch.int32)
    matrix[:, 2::2] = torch.randint(0, 30, (30, max_rank)).where(matrix[:, 1::2] > 0, -1)
    blocks, rows = layer.rank_param.view(max_rank, max_rank, 4, 5), []
    for own, *rest in matrix.tolist():
        pairs = [pair for pair in zip(rest[::2], rest[1::2], strict=True) if min(own, pair[0]) > 0]
        rows.append(
            sum((x[row] @ blocks[own - 1, rank - 1] for rank, row in pairs), torch.zeros(5))
        )
    same_gradients(layer(x, matrix.numpy()), torch.stack(rows), [x, layer.rank_param])
    layer._input_grad = False
    layer(x, matrix).sum().backward()
    assert x.grad is None
    with pytest.raises(ValueError, match="outside the batch"):
        layer(x[:3], matrix[:3].abs() + 2)


def test_batch_fc_matches_a_linear_layer_for_each_slot():
    layer, x = BatchFC(3, 4, 5, act="relu"), torch.randn(3, 7, 4, requires_grad=True)
    expected = torch.stack([(x[s] @ layer.weight[s] + layer.bias[s]).relu() for s in range(3)])
    same_gradients(layer(x), expected, [x, layer.weight, layer.bias])
    with pytest.raises(ValueError, match=r"\[S, B, d\]"):
        layer(x[:2])


def plain_seqpool_cvm(rows, offsets, options):
    """Row by row. The counts have no gradient, and a filtered or rounded row has all of its own."""
    first, size = options.get("cvm_offset", 2), options.get("embed_thres_size", 0)
    ratio = options.get("quant_ratio", 128 if options.get("need_filter") else 0)
    pooled = []
    for start, end in pairwise(offsets):
        total = torch.full(rows.shape[1:], options.get("pad_value", 0.0))
        for row in rows[start:end]:
            value = row.detach().clone()
            norm = value[first].abs() + value[first + 1 : first + size if size else None].norm()
            is_out = options.get("need_filter") and 0.2 * (value[0] - value[1]) + value[1] < 0.96
            if ratio:
                value[first:] = torch.trunc(value[first:] * ratio + 0.5) / ratio
            if is_out or norm < options.get("embed_threshold", 0):
                value[:] = 0
            total = total + value + (row - row.detach()) * (torch.arange(len(row)) >= first)
        show, click = total[:2].detach().log1p()
        counts = [show] if options.get("clk_filter") else [show, click - show]
        with_counts = torch.cat([torch.stack(counts), total[2:]])
        pooled.append(with_counts if options.get("use_cvm", True) else total[first + size :])
    return torch.stack(pooled)


FILTERS = {"need_filter": True, "embed_threshold_filter": True, "embed_threshold": 0.8}


@pytest.mark.parametrize("given", ["slots", "pulled", "changed"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_cvm": False, "pad_value": 0.5},
        {"clk_filter": True, "pad_value": 0.5},
        {"need_filter": True},
        {"quant_ratio": 4, "clk_filter": True, "cvm_offset": 3},
        FILTERS,
        FILTERS | {"use_cvm": False, "embed_thres_size": 3},
    ],
    ids=str,
)
def test_fused_seqpool_cvm_and_its_step_match_the_formula(dataset, given, options):
    box, records = sgd_box(4, 1, KEYS), random_records(0, 30, keys=40)
    before = box.table.pull(KEYS)
    data = dataset(box, records)
    data.begin_pass()
    (batch,) = data
    cvm = torch.zeros(30, options.get("cvm_offset", 2))
    cvm[:, 0], cvm[::2, :2] = 1, torch.tensor([3.0, 2.0])
    inputs = [batch["a"], batch["b"]]
    if given != "slots":
        inputs = (
            pull_box_sparse(inputs, 7)
            if given == "pulled"
            else [pull_box_sparse(slot, 7).mul_(2) for slot in inputs]
        )
    actual = torch.stack(fused_seqpool_cvm(inputs, "SUM", cvm, **options))

    table, expected = torch.tensor(before[:, :7], requires_grad=True), []
    for slot in (batch["a"], batch["b"]):
        rows = table[slot.values.astype(np.int64)] * (2 if given == "changed" else 1)
        expected.append(plain_seqpool_cvm(rows, slot.offsets, options))
    close(actual, torch.stack(expected))
    slopes = torch.randn_like(actual)
    torch.autograd.backward([actual, torch.stack(expected)], [slopes / 30, slopes])
    SparseOptimizer(box).step()
    data.end_pass()
    change = torch.tensor(box.table.pull(KEYS) - before)
    close(-change[:, 2:7], table.grad[:, 2:])
    counts = torch.zeros(40, 2)
    for record, pair in zip(records, cvm, strict=True):
        for key in record[0] + record[1]:
            counts[key] += pair[:2]
    assert torch.equal(change[:, :2], counts)


def test_the_core_pools_for_rows_that_are_as_they_were_pulled(box, dataset):
    data = dataset(box, [[[1, 2], [3]]])
    data.begin_pass()
    (batch,) = data
    for is_watched in (False, True):
        rows = pull_box_sparse(batch["a"], 7)
        if is_watched:
            rows.retain_grad()
        (pooled,) = fused_seqpool_cvm([rows], "sum", [[1, 1]])
        (slope,) = torch.autograd.grad(pooled.sum(), rows, allow_unused=True)
        assert (slope is not None) == is_watched
    with pytest.raises(ValueError, match="pool_type must be 'sum'"):
        fused_seqpool_cvm([rows], "max", [[1, 1]])
    with pytest.raises(ValueError, match=r"cvm must have shape \[1, 2\]"):
        fused_seqpool_cvm([rows], "sum", [[1, 1]] * 2)


@pytest.mark.parametrize("is_pooled_first", [False, True])
def test_the_step_counts_the_cvm_that_a_pulled_tensor_met(box, dataset, is_pooled_first):
    data = dataset(box, [[[1, 2], []], [[2], []]])
    data.begin_pass()
    (batch,) = data
    rows, cvm = pull_box_sparse(batch["a"], 7), [[1, 0], [1, 1]]
    if is_pooled_first:
        output = continuous_value_model(sequence_pool(rows, "average") * 2, cvm)
    else:
        output = sequence_pool(continuous_value_model(rows, cvm))
    output.sum().backward()
    SparseOptimizer(box).step()
    data.end_pass()
    assert box.table.pull([1, 2])[:, :2].tolist() == [[1, 0], [2, 1]]
