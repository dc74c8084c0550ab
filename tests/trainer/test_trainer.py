import itertools

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import OneHotEncoder

import boxps
from boxps import Slot, optim
from boxps.trainer import FactorizationMachine, Trainer
from helpers import LABEL, random_records


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


@pytest.mark.device
def test_the_fm_predicts_by_its_formula_and_steps_along_its_gradient(dataset):
    config = boxps.Config(optimizer=optim.SGD(learning_rate=1), initial_range=0.4)
    box = boxps.BoxWrapper(19, 0, config=config)
    model = FactorizationMachine()
    keys = np.arange(1, 9)
    box.table.push(keys, np.random.default_rng(0).normal(0, 0.3, (8, 20)))
    records = random_records(0, 6, slots=3, keys=9)
    labels = np.arange(6) % 2
    lines = [[[label], *record] for label, record in zip(labels, records, strict=True)]
    counts = np.array([[[bag.count(key) for key in keys] for bag in r] for r in records])
    before = np.float64(box.table.pull(keys)[:, 2:])
    means = (counts @ before[:, 1:]).mean(axis=0)

    def predict(weights, means):
        vectors = counts @ weights[:, 1:] - means
        pairs = itertools.combinations(range(3), 2)
        products = sum((vectors[:, i] * vectors[:, j]).sum(axis=1) for i, j in pairs)
        return sigmoid((counts @ weights[:, 0]).sum(axis=1) + products)

    def loss(weights):
        return log_loss(labels, predict(weights, means), normalize=False)

    data = dataset(box, lines, [LABEL, "a", "b", "c"])
    data.begin_pass()
    predictions = []
    boxps.train_from_dataset(model, data, on_batch=lambda _, out: predictions.extend(out["pred"]))
    data.end_pass()
    np.testing.assert_allclose(predictions, predict(before, 0), atol=1e-5)
    nudges = 1e-5 * np.eye(before.size).reshape(-1, *before.shape)
    slopes = [(loss(before + nudge) - loss(before - nudge)) / 2e-5 for nudge in nudges]
    np.testing.assert_allclose((before - box.table.pull(keys)[:, 2:]).ravel(), slopes, atol=1e-4)


@pytest.mark.parametrize("model", ["lr", "fm"])
@pytest.mark.parametrize(
    ("records", "vocabularies", "base_logit"),
    [(4000, [20, 30], 0), (60_000, [5, 50, 500] * 4, -2), (200_000, [10, 100, 1], -5.5)],
    ids=["small", "wide", "rare clicks"],
)
def test_the_defaults_come_close_to_a_converged_model(
    dataset, model, records, vocabularies, base_logit
):
    random = np.random.default_rng(0)
    ids = np.stack([random.integers(0, size, records) for size in vocabularies], axis=1)
    effects = [random.normal(0, 0.5, size)[ids[:, n]] for n, size in enumerate(vocabularies)]
    labels = (random.random(records) < sigmoid(base_logit + sum(effects))).astype(int)
    keys = (ids + 1000 * np.arange(1, 1 + len(vocabularies)))[..., None].tolist()
    lines = [[[label], *record] for label, record in zip(labels, keys, strict=True)]
    slots = [LABEL, *map(str, range(len(vocabularies)))]
    cut = records * 3 // 4

    trainer = Trainer(model)
    trainer.fit(dataset(trainer.box, lines[:cut], slots, load=False))
    ours = trainer.evaluate(dataset(trainer.box, lines[cut:], slots, load=False))

    features = OneHotEncoder().fit_transform(ids)
    converged = LogisticRegression(C=0.25).fit(features[:cut], labels[:cut])
    best = log_loss(labels[cut:], converged.predict_proba(features[cut:]))
    constant = log_loss(labels[cut:], np.full(records - cut, labels[:cut].mean()))
    assert constant - ours.log_loss > 0.6 * (constant - best) > 0


@pytest.mark.parametrize("model", ["lr", "fm"])
@pytest.mark.heavy
def test_records_with_very_many_keys_do_not_diverge(dataset, model):
    random = np.random.default_rng(0)
    keys = random.zipf(1.2, (6000, 3, 400)) % 5000 + 1
    logits = random.normal(0, 0.03, 5001)[keys].sum(axis=(1, 2))
    labels = (random.random(len(keys)) < sigmoid(logits - logits.mean() - 1)).astype(int)
    lines = [[[label], *record] for label, record in zip(labels, keys.tolist(), strict=True)]
    trainer = Trainer(model)
    slots = [LABEL, "a", "b", "c"]
    trainer.fit(dataset(trainer.box, lines[:5000], slots, load=False))
    tested = trainer.evaluate(dataset(trainer.box, lines[5000:], slots, load=False))
    assert tested.log_loss < log_loss(labels[5000:], np.full(1000, labels.mean()))
    with pytest.raises(ValueError, match="trained on 3 embedded slots"):
        trainer.evaluate(dataset(trainer.box, "1 1 0\n", slots[:2], load=False))


@pytest.mark.parametrize("model", ["lr", "dnn"])
def test_dense_features_are_learned_whatever_their_units(dataset, model):
    random = np.random.default_rng(0)
    values = random.normal(size=(30_000, 2))
    chances = sigmoid(values @ [1, -0.5])
    labels = (random.random(len(values)) < chances).astype(int)
    scaled = values * [1e4, 1e-4] + [1e6, 0]
    lines = [[[x], [y], [z, 7]] for (x, z), y in zip(scaled.tolist(), labels, strict=True)]
    slots = [Slot("x", "float32", dense=1), LABEL, Slot("z", "float32", dense=2)]
    trainer = Trainer(model)
    data = dataset(trainer.box, lines, slots, load=False)
    trainer.fit(data)
    assert trainer.evaluate(data).log_loss < log_loss(labels, chances) + 0.005


@pytest.mark.device
def test_a_batch_is_scored_before_it_is_learned_and_evaluation_learns_nothing(dataset):
    # Every key is new, so only a leak of the label could do better than chance.
    labels = np.random.default_rng(0).integers(0, 2, 5000)
    lines = [[[label], [key + 1]] for key, label in enumerate(labels)]
    trainer = Trainer("fm")
    passes = []
    progress = []
    data = dataset(trainer.box, lines, [LABEL, "a"], load=False)
    total = trainer.fit(data, pass_rows=2000, on_pass=passes.append, _on_progress=progress.append)
    assert [(p.records, p.new_keys) for p in passes] == [(2000, 2000), (2000, 2000), (1000, 1000)]
    assert (total.records, total.auc) == (5000, pytest.approx(0.5, abs=0.03))
    assert sum(progress) == pytest.approx(sum(len(f"1 0 1 {n}\n") for n in range(1, 5001)))

    before = trainer.box.table.fingerprint()
    first, second = trainer.evaluate(data), trainer.evaluate(data, pass_rows=77)
    assert first.auc == second.auc > 0.99
    assert trainer.box.table.fingerprint() == before


@pytest.mark.device
def test_a_bad_label_ends_the_pass_and_trains_nothing(dataset):
    trainer = Trainer()
    with pytest.raises(boxps.DataError, match="line 1, slot 'label': '2' is not a label"):
        trainer.fit(dataset(trainer.box, "1 2 1 5\n", [LABEL, "a"], load=False))
    with pytest.raises(ValueError, match="no label 'label' among 'a'"):
        trainer.fit(dataset(trainer.box, "1 5\n", ["a"], load=False))
    assert trainer.box.table.to_arrow().num_rows == 0


def test_a_subclass_may_wrap_the_model_that_it_trains_and_scores(write):
    class Counting(Trainer):
        records = 0

        @property
        def model(self):
            inner = super().model

            def counted(batch):
                self.records += len(batch)
                return inner(batch)

            return counted

    trainer = Counting("dnn")
    data = trainer.dataset()
    data.set_filelist([write("label,a\n" + "1,x\n0,y\n" * 20, ".csv")])
    trainer.fit(data)
    trainer.evaluate(data)
    assert trainer.records == 80
