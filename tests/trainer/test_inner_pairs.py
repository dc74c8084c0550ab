"""The FM's pairs among the keys of one slot."""

import json

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from boxps import Slot
from boxps.trainer import Trainer
from helpers import LABEL

pytestmark = pytest.mark.cpu_only


def clicks(logits, random):
    return (random.random(len(logits)) < 1 / (1 + np.exp(-logits))).astype(int)


def fitted(dataset, labels, bags, sweeps=1):
    """Trained on the first three quarters. Also returns its AUC on the rest."""
    trainer = Trainer("fm")
    slots = [LABEL, *(Slot(f"s{number}") for number in range(len(bags)))]
    lines = [[[label], *map(list, record)] for label, *record in zip(labels, *bags, strict=True)]
    cut = len(lines) * 3 // 4
    data = dataset(trainer.box, lines[:cut], slots, load=False)
    for _ in range(sweeps):
        trainer.fit(data, batch_size=64)
    return trainer, trainer.evaluate(dataset(trainer.box, lines[cut:], slots, load=False)).auc


@pytest.mark.parametrize("sign", [1, -1], ids=["attracting", "repelling"])
def test_pairs_of_either_sign_are_learned_within_one_slot(dataset, sign):
    random = np.random.default_rng(0)
    keys = np.argsort(random.random((8000, 6)))[:, :2] + 1
    logits = sign * np.where(keys[:, 0] % 2 == keys[:, 1] % 2, 2, -2)
    labels = clicks(logits, random)
    _, auc = fitted(dataset, labels, [keys], sweeps=8)
    assert auc > roc_auc_score(labels[6000:], logits[6000:]) - 0.02


def test_only_slots_with_lists_have_them_and_a_long_history_drowns_no_other_pair(dataset, tmp_path):
    random = np.random.default_rng(0)
    ids = random.integers(1, 5, (2, 8000, 1)) + np.array([100, 200])[:, None, None]
    history = random.integers(1000, 1500, (8000, 32))
    labels = clicks(np.where(ids.sum((0, 2)) % 2, 2, -2), random)
    plain, expected = fitted(dataset, labels, [*ids], sweeps=2)
    trainer, auc = fitted(dataset, labels, [*ids, history], sweeps=2)
    assert trainer.model.state_dict()["inner_pairs"].tolist() == [0, 0, 0.25]
    assert auc > expected - 0.02 > 0.8
    for name, one in {"plain": plain, "lists": trainer}.items():
        one.save(tmp_path / name)
        manifest = json.loads(max((tmp_path / name).glob("manifest-*")).read_text())
        assert ("inner_pairs" in manifest["commit"]["requires"]) == (one is trainer)
