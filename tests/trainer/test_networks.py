"""`Trainer` on dataframes and with a user's class, and what counts as a click."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from sklearn.metrics import roc_auc_score

import boxps
from boxps import Slot, _saving
from boxps.torch import DCN, DNN, DeepFM, Embedding
from boxps.trainer import Trainer
from boxps.trainer._fit import instance_of
from fixtures.make_networks import KINDS
from networks import Noisy, two_labels

FIXTURES = Path(__file__).parents[1] / "fixtures" / "networks"


def to_polars(table):
    return pytest.importorskip("polars").from_arrow(table)


@pytest.mark.parametrize("convert", [pa.Table.to_pandas, to_polars, pa.Table.to_reader])
@pytest.mark.parametrize("model", ["lr", Noisy])
def test_a_frame_trains_as_its_dataset_does(model, convert):
    train, test = (two_labels(600, seed).drop_columns("buy") for seed in (0, 1))
    direct, by_dataset = Trainer(model, label="click"), Trainer(model, label="click")
    data = boxps.BoxPSDataset(by_dataset.box)
    data.set_arrow(train)
    data.set_columns(dense=["price"])
    for _ in range(2):
        assert direct.fit(convert(train)).log_loss == by_dataset.fit(data).log_loss
    before = instance_of(direct).fingerprint()
    scores = direct.predict(convert(test.select(["price", "item", "user"])), pass_rows=250)
    data.set_arrow(test)
    assert np.allclose(scores, by_dataset.predict(data), atol=1e-6)
    auc = roc_auc_score(test["click"].to_numpy(), scores)
    assert direct.evaluate(convert(test)).auc == pytest.approx(auc, abs=1e-4)
    assert by_dataset.evaluate(data).auc == pytest.approx(auc, abs=1e-4)
    assert instance_of(direct).fingerprint() == before
    assert direct.predict(test[:0]).shape == (0,)


def test_floats_are_dense_but_for_integers_with_gaps():
    columns = {"label": [0.0, 1.0], "id": [3, None], "age": [20.0, 30.0], "at": [[0.5, 1], [2, 3]]}
    trainer = Trainer()
    with pytest.raises(boxps.StateError, match="call fit"):
        trainer.predict(pd.DataFrame(columns))
    trainer.fit(pd.DataFrame(columns))
    found = {slot.name: slot.dense for slot in trainer.dataset().get_feature_slots()}
    assert found == {"id": None, "age": 1, "at": 2}


def test_a_column_with_a_comma_is_still_one_label():
    trainer = Trainer(label="a,b")
    assert trainer.fit(pa.table({"a,b": [0, 1], "a": [5, 6], "b": [7, 8]})).labels == {}


@pytest.mark.parametrize("model", ["fm", "dnn"])
def test_a_first_fit_that_failed_leaves_no_roles_behind(model):
    frame = two_labels(100, 0).drop_columns("buy").to_pandas()
    retried, fresh = Trainer(model, label="click"), Trainer(model, label="click")
    with pytest.raises(boxps.DataError, match="7 is not a label"):
        retried.fit(frame.assign(user=frame["user"] / 2, click=7))
    assert retried.fit(frame).log_loss == fresh.fit(frame).log_loss


def test_a_batch_norm_takes_a_last_batch_of_one_record():
    class Normed(Noisy):
        def __init__(self, dataset):
            super().__init__(dataset)
            self.first = torch.nn.Sequential(self.first, torch.nn.BatchNorm1d(8))

    trainer = Trainer(Normed, label="click,buy")
    trainer.fit(two_labels(42, 0), batch_size=10, pass_rows=21)
    assert trainer.model.seen == 6
    assert trainer.model.first[1].num_batches_tracked == 4


def test_the_scheduler_steps_with_the_optimizer_and_the_caller_s_generators_are_kept():
    class Counting(Noisy):
        def configure_optimizers(self):
            self.optimizer = torch.optim.SGD(self.parameters(), 1.0)
            return self.optimizer, torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)

    frame = two_labels(100, 0).to_pandas()
    frame.loc[45, "price"] = 99
    trainer = Trainer(Counting, label="click,buy", config={"skip_bad_gradients": True})
    before = torch.get_rng_state(), random.getstate()
    assert trainer.fit(frame, batch_size=10, pass_rows=50).skipped_batches == 1
    assert trainer.model.optimizer.param_groups[0]["lr"] == 0.5**9
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == random.getstate()


def test_random_numbers_differ_by_pass_and_by_seed():
    drawn = []

    class Drawing(Noisy):
        def forward(self, batch):
            drawn.append(float(torch.rand(())))
            return super().forward(batch)

    for seed in (0, 1):
        Trainer(Drawing, label="click,buy", seed=seed).fit(two_labels(48, 0), pass_rows=16)
    assert len(set(drawn)) == len(drawn) == 6


@pytest.mark.cpu_only
@pytest.mark.parametrize("kind", [DNN, DeepFM, DCN])
def test_a_ready_made_network_learns_under_autocast(kind):
    trainer = Trainer(kind, label="click,buy", dim={"*": 4, "item": 6})
    test = two_labels(300, 1)
    with torch.autocast("cpu", torch.bfloat16):
        trainer.fit(two_labels(3000, 0), batch_size=32)
        narrow = trainer.predict(test)
    assert np.allclose(narrow, trainer.predict(test), atol=0.02)
    assert roc_auc_score(test["click"].to_numpy(), narrow[:, 0]) > 0.75


def clicks_counted(dataset, name, make_model, value=1, **settings):
    box = boxps.BoxWrapper(4, config=boxps.Config.production())
    slots = [Slot(name, "float32", dense=1), "ad"]
    data = dataset(box, f"1 {value} 1 7\n" * 5 + "1 0 1 7\n", slots, **settings)
    data.begin_pass()
    model = make_model(data)
    is_module = isinstance(model, torch.nn.Module)
    boxps.train_from_dataset(
        model, data, torch.optim.Adam(model.parameters()) if is_module else None
    )
    data.end_pass()
    return box.table.pull([7])[0, :2].tolist()


def test_a_label_counts_clicks_whatever_its_name_and_model(dataset):
    def own(data):
        rows = Embedding(data.box)
        return lambda batch: rows(batch).mean()

    assert clicks_counted(dataset, "click", own) == [6, 5]
    assert clicks_counted(dataset, "click", own, value=3) == [6, 5]
    assert clicks_counted(dataset, "y", own, label="y") == [6, 5]
    assert clicks_counted(dataset, "y", lambda data: DNN(data, label="y")) == [6, 5]
    with pytest.warns(boxps.DataWarning, match=r"no clicks are counted.*label='y'"):
        assert clicks_counted(dataset, "y", own) == [6, 0]


def test_multislot_text_has_several_labels_and_is_scored_without_them(dataset, write):
    trainer = Trainer("dnn", label=["click", "buy"])
    slots = [Slot("click", "float32", dense=1), Slot("buy", dense=1), "ad"]
    text = "1 1 1 -1 1 7\n1 0 1 +1 1 8\n" * 200
    trainer.fit(dataset(trainer.box, text, slots, load=False))
    data = trainer.dataset()
    data.set_filelist([write("1 7\n1 8\n")])
    scores = trainer.predict(data)
    assert (scores > 0.5).tolist() == [[True, False], [False, True]]
    assert np.array_equal(trainer.predict(pa.table({"ad": [7, 8]})), scores)


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", KINDS)
def test_a_stored_network_scores_as_it_did_and_goes_on(tmp_path, name):
    folder = shutil.copytree(FIXTURES / name, tmp_path / name)
    for commit in map(_saving.open_commit, [folder, *folder.glob("serving/*/*")]):
        assert set(commit.manifest["requires"]) == {"layers", "decays", *KINDS[name].requires}
    expected = json.loads((folder / "expected.json").read_text())
    trainer = Trainer.load(folder, model=KINDS[name].model)
    records = KINDS[name].records
    assert np.allclose(trainer.predict(records), expected["scores"], atol=1e-6)
    trainer.fit(records)
    assert np.allclose(trainer.predict(records), expected["after_another_pass"], atol=1e-5)
