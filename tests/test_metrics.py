import math

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import boxps
from boxps._core import Metrics


def summary(predictions, labels, buckets=1_000_000):
    metrics = Metrics(buckets)
    for start in range(0, len(labels), 1001):
        part = slice(start, start + 1001)
        metrics.add(np.float32(predictions[part]), np.float32(labels[part]))
    return metrics.summary()


def test_a_tie_counts_half():
    assert summary([0.9, 0.7, 0.5, 0.5, 0.1], [1, 0, 1, 0, 0])["auc"] == 0.75


def test_an_example_worked_by_hand():
    labels = [1] * 400 + [0] * 1600 + [1] * 600 + [0] * 400
    figures = summary([0.25] * 2000 + [0.5] * 1000, labels, 1000)
    names = ["auc", "bucket_error", "mae", "rmse", "actual_ctr", "predicted_ctr", "copc", "size"]
    expected = [0.7, 0.2, 0.4, 0.437798, 1 / 3, 1 / 3, 1, 3000]
    assert [figures[name] for name in names] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("base_logit", "tolerance"), [(-1, 1e-6), (-9.7, 5e-4)])
def test_matches_scikit_learn_also_at_a_click_rate_of_1e_4(base_logit, tolerance):
    random = np.random.default_rng(0)
    predictions = np.float32(1 / (1 + np.exp(-random.normal(base_logit, 1, 1_000_000))))
    labels = random.random(len(predictions)) < predictions
    figures = summary(predictions, labels)
    assert figures["auc"] == pytest.approx(roc_auc_score(labels, predictions), abs=tolerance)
    assert figures["log_loss"] == pytest.approx(log_loss(labels, np.float64(predictions)), 1e-9)
    assert figures["copc"] == pytest.approx(labels.sum() / np.float64(predictions).sum())


def test_one_label_has_no_auc_and_certainty_has_a_finite_loss():
    figures = summary([0.0] * 64 + [1.0], [1] * 65)
    assert math.isnan(figures["auc"])
    assert figures["log_loss"] == pytest.approx(23 * math.log(2) * 64 / 65)


@pytest.mark.parametrize(("prediction", "label"), [(1.5, 1), (np.nan, 1), (0.5, 2)])
def test_a_bad_value_adds_nothing(prediction, label):
    metrics = Metrics(10)
    with pytest.raises(boxps.DataError):
        metrics.add(np.float32([0.5, prediction]), np.float32([1, label]))
    assert metrics.summary()["size"] == 0
