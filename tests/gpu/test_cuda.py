"""The GPU against the CPU. With BOXPS_TEST_DEVICE=cuda, the other files run on it as well."""

import json

import numpy as np
import pytest
import torch

import boxps
import standin
from boxps import Slot, optim
from boxps._cli import main
from boxps.torch import (
    BatchFC,
    DataNorm,
    Embedding,
    RankAttention,
    SparseOptimizer,
    continuous_value_model,
    fused_seqpool_cvm,
    pull_box_sparse,
    sequence_pool,
)
from helpers import LABEL, labelled, random_records, sgd_box, sweep, train
from recorded_optimizers import RECORDED, config_of

pytestmark = pytest.mark.cuda

RULES = [optim.AdaGrad, optim.StdAdaGrad, optim.Adam, optim.SharedAdam, optim.SGD, optim.Ftrl]
RULES += [optim.RowWiseAdaGrad]


def both(*dims, **settings):
    config = boxps.Config(**settings)
    return [boxps.BoxWrapper(*dims, config=config, device=device) for device in ("cpu", "cuda")]


def assert_close(expected, actual, state_tolerance=1e-5):
    """Weights to 1e-5, and sums of squares and scores in proportion to the largest."""
    expected, actual = expected.to_arrow().to_pydict(), actual.to_arrow().to_pydict()
    for name in ("key", "slot", "show", "click", "has_embedx"):
        assert actual.pop(name) == expected.pop(name)
    for name, values in expected.items():
        is_weight = name in ("embed_w", "embedx", "expand")
        tolerance = 1e-5 if is_weight else state_tolerance * max(1, np.abs(values).max())
        np.testing.assert_allclose(actual[name], values, rtol=0, atol=tolerance, err_msg=name)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    ("dims", "threshold"), [((0, 0), 0), ((3, 0), 2), ((16, 5), 0), ((77, 1), 1)]
)
def test_without_hot_keys_every_rule_gives_the_cpu_s_bits(dataset, rule, dims, threshold):
    boxes = both(*dims, optimizer=rule(), embedx_threshold=threshold, initial_range=0.1, seed=3)
    for box in boxes:
        for seed in range(2):
            train(box, dataset(box, random_records(seed, 300, keys=200), batch_size=50))
    assert boxes[1].table.stats()["vectors"] == boxes[0].table.stats()["vectors"]
    assert boxes[1].table.fingerprint() == boxes[0].table.fingerprint()


@pytest.mark.parametrize("dims", [(3, 0), (16, 5)])
@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": "float16", "embedx_threshold": 1},
        {"admit_probability": 0.3},
        {"dtype": "float16", "admit_probability": 0.3, "eager_vectors": True},
    ],
    ids=str,
)
def test_so_do_half_precision_admission_eager_vectors_and_histories(dataset, dims, settings):
    boxes, slots = both(*dims, initial_range=0.1, **settings), ["a", Slot("b", counted=False)]
    for box in boxes:
        for seed in range(2):
            train(box, dataset(box, random_records(seed, 300, keys=200), slots, batch_size=50))
    assert boxes[1].table.to_arrow() == boxes[0].table.to_arrow()


def hot_records(seed):
    """Key 1 is in every record of slot b, twice, so it has pieces of both sizes."""
    return [[a, [1, *b, 1]] for a, b in random_records(seed, 2500, keys=5000)]


@pytest.mark.parametrize(
    ("dims", "rules"),
    [
        ((0, 0), (optim.Ftrl(), None)),
        ((7, 2), (optim.AdaGrad(), optim.SharedAdam())),
        ((67, 0), (optim.StdAdaGrad(), optim.AdaGrad())),
    ],
)
def test_passes_with_hot_keys_empty_slots_and_odd_widths_stay_close_to_the_cpu(
    dataset, dims, rules
):
    boxes = both(*dims, optimizer=rules[0], embedx_optimizer=rules[1], embedx_threshold=1)
    for box in boxes:
        days = [dataset(box, hot_records(seed), batch_size=1700) for seed in range(3)]
        days[1].local_shuffle()
        for data in days:
            train(box, data)
    assert_close(boxes[0].table, boxes[1].table)


def test_the_bits_repeat_whatever_the_schedule_and_the_threads(dataset):
    fingerprints = set()
    for seed, threads in enumerate([1, 2, 5]):
        if controls := standin.controls():
            controls.seed = seed
        box = boxps.BoxWrapper(9, threads=threads)
        train(box, dataset(box, hot_records(0), batch_size=1700))
        fingerprints.add(box.table.fingerprint())
    assert len(fingerprints) == 1


def test_rows_of_three_digits_and_a_pass_larger_than_the_pinned_buffers(dataset):
    keys = np.random.default_rng(0).permutation(140_000).reshape(-1, 2, 2) % 100_000 + 1
    boxes = both(40, optimizer=optim.Adam())
    for box in boxes:
        data = dataset(box, keys.tolist(), batch_size=20_000)
        train(box, data)
        train(box, data)
    assert boxes[1].table.fingerprint() == boxes[0].table.fingerprint()


@pytest.mark.parametrize("case", RECORDED["cases"], ids=lambda case: case["name"])
def test_the_rules_match_paddle_s(dataset, case):
    box = boxps.BoxWrapper(8, config=config_of(case["settings"]))
    rows = [row for push in RECORDED["pushes"] for row in push]
    data = dataset(box, [[[row["key"]]] for row in rows], ["a"], 1, drop_padding=False)
    embedding = Embedding(box)
    data.begin_pass()
    for batch, row in zip(data, rows, strict=True):
        (pooled,) = fused_seqpool_cvm([batch["a"]], "sum", [[row["show"], row["click"]]], 0, False)
        pooled.backward(torch.tensor([[row["embed_g"], *row["embedx_g"]]]))
        embedding.step()
    data.end_pass()
    pulled = box.table.pull([int(key) for key in case["pulled"]])
    np.testing.assert_allclose(pulled, list(case["pulled"].values()), rtol=0, atol=1e-6)


@pytest.mark.parametrize("model", ["lr", "fm"])
def test_real_clicks_give_the_cpu_s_auc(criteo, capsys, model):
    aucs = []
    for device in ("cpu", "cuda:0"):
        options = ["--format", "criteo", "--model", model, "--device", device, "--json"]
        assert main(["train", *map(str, criteo), *options]) == 0
        aucs.append(json.loads(capsys.readouterr().out)["test_auc"])
    assert aucs[1] == pytest.approx(aucs[0], abs=0.001)


def test_tensors_that_stay_on_the_device_train_as_the_cpu_s_do(dataset, torch_device):
    records = [[*record, [0.5] * len(record[2])] for record in labelled(hot_records(0))]
    boxes = both(6, 0, initial_range=0.1)
    for box, device in zip(boxes, ["cpu", torch_device], strict=True):
        data = dataset(box, records, [LABEL, "a", Slot("b", weight="w"), Slot("w", "float32")], 900)
        data.local_shuffle()
        data.begin_pass()
        for batch in data:
            label = batch.to(device).tensor("label")
            (sums,) = fused_seqpool_cvm([batch["a"]], "sum", torch.cat([label * 0 + 1, label], 1))
            padded, _ = Embedding(box, pooling=None)(batch)["b"].padded(2)
            pulls = [sums[:, 2:], Embedding(box, pooling="mean")(batch), padded]
            assert {values.device.type for values in pulls} == {device}
            sum((values - 1).square().flatten(1).sum(1).mean() for values in pulls).backward()
            SparseOptimizer(box).step()
        data.end_pass()
    # Adding 1,800 equal terms one by one, the CPU rounds the same way each time.
    assert_close(boxes[0].table, boxes[1].table, state_tolerance=1e-4)


@pytest.mark.parametrize(
    ("factor", "click", "message"),
    [
        (np.inf, 1, "slot 'b' in record 1 of the batch"),
        (1, 2, "clicks must be from 0 to its shows"),
    ],
)
def test_bad_values_on_the_device_change_nothing(
    box, dataset, torch_device, factor, click, message
):
    data = dataset(box, [[[1], []], [[2], [3]]])
    data.begin_pass()
    (batch,) = data
    cvm = torch.tensor([[1, 0], [1, click]], device=torch_device)
    (sums,) = fused_seqpool_cvm([batch.to(torch_device)["a"]], "sum", cvm)
    (sums.sum() + factor * pull_box_sparse(batch["b"], 7).sum()).backward()
    with pytest.raises(boxps.DataError, match=message):
        SparseOptimizer(box).step()
    data.end_pass()
    assert len(box.table) == 0


@pytest.mark.standin
def test_a_step_on_the_device_uses_torch_s_stream_and_moves_one_word(box, dataset, torch_device):
    data, controls = dataset(box, hot_records(0), batch_size=1000), standin.controls()
    embedding = Embedding(box)
    data.begin_pass()
    before = controls.bytes_to_host, controls.bytes_to_device
    for batch in data:
        pooled = embedding(batch.to(torch_device))
        assert controls.latest_launch_stream == 0x1230
        pooled.sum().backward()
        embedding.step()
        assert controls.latest_launch_stream == 0x1230
    # Up go only the bounds of the three batches, as they are grouped.
    assert (controls.bytes_to_host - before[0], controls.bytes_to_device - before[1]) == (3 * 8, 16)


@pytest.mark.real_gpu
def test_a_push_waits_for_a_backward_pass_that_is_still_on_its_stream(dataset, torch_device):
    box = sgd_box(0)
    data, embedding = dataset(box, [[[5], [6]]]), Embedding(box)
    data.begin_pass()
    # The first step may wait for the GPU anyway, to allocate its memory.
    for factor in (1, 2):
        loss = (embedding(next(iter(data)).to("cuda")) * factor).sum()
        torch.cuda._sleep(200_000_000)
        loss.backward()
        embedding.step()
    data.end_pass()
    assert box.table.pull([5, 6])[:, 2].tolist() == [-3, -3]


def test_the_layers_and_a_grad_scaler_work_on_the_device(dataset, torch_device):
    boxes, outputs = [sgd_box(4, 0, range(40), device=name) for name in ("cpu", "cuda")], []
    ranks = np.tile(np.int32([1, 1, 0, 2, 1, -1, -1]), (30, 1))
    for box, device in zip(boxes, ["cpu", torch_device], strict=True):
        torch.manual_seed(0)
        layers = torch.nn.ModuleList([DataNorm(7), RankAttention(7, 3), BatchFC(1, 7, 3)])
        layers.to(device)
        optimizer = SparseOptimizer(box, torch.optim.SGD(layers.parameters(), 0.1))
        scaler, data = torch.amp.GradScaler(device), dataset(box, random_records(0, 30, keys=40))
        data.begin_pass()
        batch, cvm = next(iter(data)).to(device), torch.ones(30, 2, device=device)
        (filtered,) = fused_seqpool_cvm([batch["a"]], "sum", cvm, need_filter=True)
        rows = continuous_value_model(pull_box_sparse(batch["b"], 7), cvm)
        values = layers[0](filtered + sequence_pool(rows, "average"))
        output = layers[1](values, ranks) + layers[2](values[None])[0]
        scaler.scale(output.mean() / 100).backward()
        scaler.step(optimizer)
        data.end_pass()
        outputs.append([output.cpu(), *(value.cpu() for value in layers.state_dict().values())])
    # DataNorm keeps its sums in float64, but they are of float32 means, in any order.
    torch.testing.assert_close(*outputs, rtol=1e-5, atol=1e-5)
    assert_close(boxes[0].table, boxes[1].table)


def test_a_bad_gradient_is_named_with_its_weight_on_both_devices(dataset):
    for box in both(0):
        data = dataset(box, "2 5 6 2 1 -4e9\n", [Slot("a", weight="w"), Slot("w", "float32")])
        data.begin_pass()
        with pytest.raises(boxps.DataError, match="is -2e9"):
            box.push(*data, np.full((1, 1, 3), 0.5))


@pytest.mark.parametrize("model", ["dnn", "deepfm", "dcn"])
def test_a_ready_made_network_runs_on_the_gpu(dataset, torch_device, model):
    records = [[[n % 2], [1 + n % 2], [3 + n % 7]] for n in range(4000)]
    trainer = boxps.trainer.Trainer(model)
    data = dataset(trainer.box, records, [LABEL, "a", "b"], load=False)
    trainer.fit(data)
    assert (next(trainer.model.parameters()).is_cuda, trainer.evaluate(data).auc) == (True, 1)


@pytest.mark.heavy
def test_rows_beyond_4_gib_are_pulled_and_pushed(dataset):
    count = 1_100_000
    box = boxps.BoxWrapper(1024, config=boxps.Config(optimizer=optim.SGD(learning_rate=1)))
    data = dataset(box, "".join(f"1 {key + 1}\n" for key in range(count)), ["a"], 1000)
    data.local_shuffle()
    data.begin_pass()
    batch = next(iter(data))
    keys = batch["a"].values
    grad = np.zeros((1000, 1, 1027), np.float32) + np.float32(keys % 5)[:, None, None] / 1000
    box.push(batch, grad)
    first = box.pull(batch)
    box.push(batch, grad)
    second = box.pull(batch)
    data.end_pass()
    np.testing.assert_allclose((first - second)[..., 2:], 1000 * grad[..., 2:], atol=1e-5)
    np.testing.assert_array_equal(box.table.pull(keys), second[:, 0])
    assert len(box.table) == 1000


def test_a_wrong_device_number_is_named():
    with pytest.raises(boxps.DeviceError, match=r"no device cuda:99: the driver sees \d+ GPU"):
        boxps.BoxWrapper(device="cuda:99")


def test_keys_count_as_they_are_created_and_finalize_brings_them_back(dataset):
    box = boxps.BoxWrapper(2)
    data = dataset(box, [[[1], [2]], [[2], [3]]])
    data.begin_pass()
    sweep(box, data)
    assert (box.device, len(box.table)) == ("cuda:0", 3)
    box.finalize()
    assert (len(box.table), box.table.pull([2])[0, 0]) == (3, 2)
