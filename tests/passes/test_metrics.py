import math
import pickle

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

import boxps
from boxps.metrics import Metric
from helpers import LABEL

pytestmark = pytest.mark.cpu_only

RANDOM = np.random.default_rng(0)
SIZE = 5000
FIELDS = {
    "pred": np.float32(RANDOM.random(SIZE)),
    "other": np.float32(RANDOM.random(SIZE)),
    "cmatch": RANDOM.choice([222, 223, 405], SIZE),
    "rank": RANDOM.integers(1, 4, SIZE),
    "mask": RANDOM.integers(0, 3, SIZE),
    "user": RANDOM.integers(0, 900, SIZE).astype(np.uint64) + np.uint64(2**63),
}
FIELDS["label"] = (RANDOM.random(SIZE) < FIELDS["pred"]).astype(np.int64)
# Only the lowest byte of the lower half is the rank.
FIELDS["place"] = FIELDS["cmatch"] << 32 | 0x700 | FIELDS["rank"]


def at(cmatch, rank):
    return (FIELDS["cmatch"] == cmatch) & (FIELDS["rank"] == rank)


def figures(predictions, labels, buckets=1_000_000):
    metric = Metric(bucket_size=buckets)
    for start in range(0, len(labels), 1001):
        part = slice(start, start + 1001)
        metric.update({"pred": predictions[part], "label": labels[part]})
    return metric.result()


def test_the_worked_example_in_paddlebox_s_order_and_then_a_reset(box):
    box.init_metric("AucCalculator", "auc", "label", "pred", "", "", 1, "", 1000)
    labels = [1] * 400 + [0] * 1600 + [1] * 600 + [0] * 400
    box.update_metrics({"pred": [0.25] * 2000 + [0.5] * 1000, "label": labels})
    message = box.get_metric_msg("auc")
    assert list(message) == pytest.approx(
        [0.7, 0.2, 0.4, 0.437798, 1 / 3, 1 / 3, 1, 3000], abs=1e-6
    )
    assert (message.auc, message.size) == (message[0], 3000)
    assert message.log_loss == pytest.approx(log_loss(labels, [0.25] * 2000 + [0.5] * 1000))
    np.testing.assert_array_equal(box.get_metric_msg("auc"), [-0.5, 0, *[math.nan] * 5, 0])


@pytest.mark.parametrize(("base_logit", "tolerance"), [(-1, 1e-6), (-9.7, 5e-4)])
def test_matches_scikit_learn_also_at_a_click_rate_of_1e_4(base_logit, tolerance):
    random = np.random.default_rng(0)
    predictions = np.float32(1 / (1 + np.exp(-random.normal(base_logit, 1, 1_000_000))))
    labels = random.random(len(predictions)) < predictions
    result = figures(predictions, labels)
    assert result.auc == pytest.approx(roc_auc_score(labels, predictions), abs=tolerance)
    assert result.log_loss == pytest.approx(log_loss(labels, np.float64(predictions)), 1e-9)
    assert result.copc == pytest.approx(labels.sum() / np.float64(predictions).sum())


def test_one_label_has_no_auc_and_certainty_has_a_finite_loss():
    result = figures([0.0] * 64 + [1.0], [1] * 65)
    assert result.auc == -0.5
    assert result.log_loss == pytest.approx(23 * math.log(2) * 64 / 65)


@pytest.mark.parametrize(
    ("method", "mask", "group", "more", "counted"),
    [
        ("AucCalculator", "mask", "222_1", (), np.ones(SIZE, bool)),
        ("MaskAucCalculator", "mask", "", (500_000,), FIELDS["mask"] == 1),
        ("CmatchRankAucCalculator", "", "222_1  223_2 222_1", (), at(222, 1) | at(223, 2)),
        ("CmatchRankAucCalculator", "", "222 405", (True, 500_000), FIELDS["cmatch"] != 223),
        (
            "CmatchRankMaskAucCalculator",
            "mask",
            "405_3",
            (False,),
            at(405, 3) & (FIELDS["mask"] > 0),
        ),
        ("CmatchRankMaskAucCalculator", "", "405_3", (), at(405, 3)),
    ],
)
def test_each_kind_counts_its_records(box, method, mask, group, more, counted):
    box.init_metric(method, "m", "label", "pred", "place", mask, 1, group, *more)
    # What is not counted need not be valid.
    box.update_metrics(FIELDS | {"label": np.where(counted, FIELDS["label"], -1)})
    result = box.get_metric_msg("m")
    expected = roc_auc_score(FIELDS["label"][counted], FIELDS["pred"][counted])
    assert (result.size, result.auc) == (counted.sum(), pytest.approx(expected, abs=1e-5))


def test_each_task_brings_its_own_prediction(box):
    box.init_metric(
        "MultiTaskAucCalculator",
        "m",
        pred_varname="pred other other",
        cmatch_rank_varname="place",
        cmatch_rank_group="222_1 223_2 222_1",
    )
    box.update_metrics(FIELDS)
    counted, mixed = at(222, 1) | at(223, 2), np.where(at(222, 1), FIELDS["pred"], FIELDS["other"])
    expected = roc_auc_score(FIELDS["label"][counted], mixed[counted])
    assert box.get_metric_msg("m").auc == pytest.approx(expected, abs=1e-5)


def test_the_auc_by_user_is_exact_with_ties(box):
    fields = FIELDS | {"pred": FIELDS["pred"].round(1)}
    box.init_metric("WuAucCalculator", "m", uid_varname="user")
    box.update_metrics(fields)
    users = [fields["user"] == user for user in np.unique(fields["user"])]
    users = [own for own in users if len(set(fields["label"][own])) == 2]
    aucs = np.array([roc_auc_score(fields["label"][own], fields["pred"][own]) for own in users])
    sizes = np.sum(users, axis=1)
    result = box.get_metric_msg("m")
    expected = [len(users), sizes.sum(), aucs.sum(), aucs @ sizes]
    assert list(result) == pytest.approx([*expected, aucs.mean(), np.average(aucs, weights=sizes)])
    assert result.log_loss == pytest.approx(log_loss(fields["label"], fields["pred"]), 1e-3)
    assert list(box.get_metric_msg("m")) == [0, 0, 0, 0, -0.5, -0.5]


@pytest.mark.parametrize("method", ["AucCalculator", "WuAucCalculator"])
def test_metrics_merge_also_through_a_pickle(method):
    whole, first, second = (Metric(method, uid_varname="user") for _ in range(3))
    fields = {"label": [1, 0, 1, 0, 0], "pred": [0.9, 0.7, 0.5, 0.5, 0.1], "user": [7] * 5}
    whole.update(fields)
    first.update({name: values[:3] for name, values in fields.items()})
    second.update({name: values[3:] for name, values in fields.items()})
    first.merge(pickle.loads(pickle.dumps(second)))
    merged = pickle.loads(pickle.dumps(first.result()))
    assert list(merged) == pytest.approx(list(whole.result()))
    assert merged.log_loss == pytest.approx(whole.result().log_loss)
    assert merged[0 if method == "AucCalculator" else 4] == 0.75
    with pytest.raises(ValueError, match="same arguments"):
        first.merge(Metric(bucket_size=5))


def test_a_metric_counts_only_in_its_phase(box):
    for name, phase in {"join": 1, "update": 0, "always": -1}.items():
        box.init_metric("AucCalculator", name, metric_phase=phase)
    assert box.get_metric_name_list() == ["join", "update", "always"]
    assert box.get_metric_name_list(0) == ["update", "always"]
    box.update_metrics({"pred": [0.5], "label": [1]})
    box.flip_phase()
    box.update_metrics({"pred": [0.5] * 2, "label": [1] * 2})
    assert [box.get_metric_msg(name).size for name in box.metrics] == [1, 2, 3]
    box.flip_phase()
    assert box.phase == 1
    with pytest.raises(ValueError, match="phase must be at most 1"):
        box.set_phase(2)


def test_variables_may_be_tensors_columns_or_slots_whose_zeros_were_dropped(box, dataset):
    data = dataset(box, "1 1 1 0\n1 0 1 1\n1 0 1 1\n", [LABEL, "mask"])
    data.begin_pass()
    (batch,) = data
    predictions = torch.tensor([[0.5], [0.25], [0.75]], requires_grad=True).bfloat16()
    metric = Metric("MaskAucCalculator", mask_varname="mask")
    metric.update({**batch, "pred": predictions})
    assert (metric.result().size, metric.result().mae) == (2, 0.5)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"other": [0.5, 1.5]},
            boxps.DataError,
            "metric 'second': a prediction must be from 0 to 1",
        ),
        ({"other": [0.5, np.nan]}, boxps.DataError, "not NaN"),
        ({"label": [1, 2]}, boxps.DataError, "0 or 1, not 2"),
        ({"other": [0.5]}, ValueError, "1 values, but there are 2 labels"),
        ({"other": [[0.5, 0.5]] * 2}, ValueError, "one value a record"),
        ({}, ValueError, "no variable 'other'; there are: pred, label"),
    ],
)
def test_a_bad_batch_goes_into_no_metric(box, change, error, message):
    box.init_metric("AucCalculator", "first")
    box.init_metric("AucCalculator", "second", pred_varname="other")
    with pytest.raises(error, match=message):
        box.update_metrics({"pred": [0.5, 0.5], "label": [1, 0]} | change)
    assert [metric.result().size for metric in box.metrics.values()] == [0, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("Auc", "new"), "method must be one of"),
        (("AucCalculator", "old"), "already a metric named 'old'"),
        (("MaskAucCalculator", "new"), "needs mask_varname"),
        (("WuAucCalculator", "new"), "needs uid_varname"),
        (
            ("CmatchRankAucCalculator", "new", "l", "p", "c", "", 1, "222"),
            "has '222', but it lists",
        ),
        (("CmatchRankAucCalculator", "new", "l", "p", "c", "", 1, "2_1_1"), "has '2_1_1'"),
        (("CmatchRankAucCalculator", "new", "l", "p", "c", "", 1, "2_1", True), "with ignore_rank"),
        (
            ("MultiTaskAucCalculator", "new", "l", "p", "c", "", 1, "2_1 2_2"),
            "one for each of the 2",
        ),
        (("AucCalculator", "new", "l", "p", "", "", 1, "", 2**40), "bucket_size must be from 1"),
    ],
)
def test_a_wrong_definition_is_refused_and_not_listed(box, arguments, message):
    box.init_metric("AucCalculator", "old")
    with pytest.raises(ValueError, match=message):
        box.init_metric(*arguments)
    with pytest.raises(ValueError, match=r"init_metric has made: old$"):
        box.get_metric_msg("new")
