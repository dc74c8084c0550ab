"""Shuffles, epochs and validation in `Trainer.fit`, and the settings of its models."""

import tempfile
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import boxps
from boxps import DataError
from boxps.torch import DNN
from boxps.trainer import Trainer
from helpers import LABEL, key_of
from shop import noisy_log, rows_by_key, shop_log

pytestmark = pytest.mark.filterwarnings("ignore::boxps.DataWarning")


def numbered(trainer, write, count, files=1):
    """Each record has its number as a float, and that many keys, modulo 3."""
    lines = [f"1 {n % 2} 1 {n} {n % 3} {' '.join([str(n + 1)] * (n % 3))}\n" for n in range(count)]
    data = boxps.BoxPSDataset(trainer.box)
    data.set_use_var([LABEL, boxps.Slot("number", "float32", dense=1), boxps.Slot("item")])
    data.set_filelist([write("".join(part)) for part in np.array_split(lines, files)])
    return data


@pytest.fixture
def orders(write, hook):
    """The records' numbers in each pass of a fit, those of validation included."""

    def fit(count, seed=0, threads=None, **options):
        trainer = Trainer("lr", seed=seed, threads=threads)
        data = numbered(trainer, write, count, files=3)
        passes = []

        def note(batch, _):
            numbers = np.ravel(batch["number"]).astype(int)
            item = batch["item"]
            assert item.values.tolist() == np.repeat(numbers + 1, numbers % 3).tolist()
            passes[-1] += numbers.tolist()

        data.set_hook("pass_begin", hook(lambda _: passes.append([])))
        data.set_hook("after_batch", hook(note))
        trainer.fit(data, batch_size=500, **options)
        return passes

    return fit


def test_each_epoch_has_every_record_once_in_an_order_of_its_own(orders):
    passes = orders(6000, pass_rows=1000, epochs=2, shuffle=True)
    first, second = (np.concatenate(half) for half in (passes[:6], passes[6:]))
    assert sorted(first) == sorted(second) == list(range(6000))
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.05
    for numbers in passes:
        # Every pass has its share of every sixth of the input, and neighbours are strangers.
        assert np.bincount(np.array(numbers) // 1000) == pytest.approx([167] * 6, abs=20)
        assert abs(np.corrcoef(numbers[1:], numbers[:-1])[0, 1]) < 0.12


def test_more_passes_than_a_pass_has_pieces_still_mix_a_sorted_input(orders):
    passes = orders(12_800, pass_rows=128, shuffle=True)
    shares = [np.mean(np.array(numbers) < 3200) for numbers in passes]
    assert len(passes) == 100
    assert max(shares) <= 0.5
    assert min(shares) > 0


def test_the_order_follows_from_the_seed_alone(orders):
    options = {"pass_rows": 300, "shuffle": True}
    assert orders(900, threads=1, **options) == orders(900, threads=2, **options)
    assert orders(900, seed=1, **options) != orders(900, **options)


def test_without_a_shuffle_every_epoch_has_the_passes_of_the_files(orders):
    passes = [list(range(start, min(start + 400, 1000))) for start in (0, 400, 800)]
    assert orders(1000, pass_rows=400, epochs=2) == passes * 2


def test_a_share_that_is_held_out_is_never_trained_on(orders):
    trained, held_out, again, held_again = orders(4000, valid=0.25, epochs=2, shuffle=True)
    assert sorted(trained + held_out) == list(range(4000))
    assert (sorted(again), held_again) == (sorted(trained), held_out)
    assert np.bincount(np.array(held_out) // 1000) == pytest.approx([250] * 4, abs=50)


def test_later_epochs_parse_nothing_and_count_no_shows():
    frame = shop_log(600, 0).select(["label", "item"])
    trainer = Trainer("lr")
    data = boxps.BoxPSDataset(trainer.box)
    # A reader gives its batches only once.
    data.set_arrow(frame.to_reader(100))
    seen = []
    result = trainer.fit(data, epochs=3, shuffle=True, on_pass=seen.append)
    assert [(one.epoch, one.records) for one in seen] == [(1, 600), (2, 600), (3, 600)]
    assert (result.records, result.epoch, result.auc) == (600, 3, seen[0].auc)
    shows = {key: row["show"] for key, row in rows_by_key(trainer.box.table).items()}
    assert shows == Counter(key_of("item", str(item)) for item in frame["item"].to_pylist())


@pytest.mark.device
@pytest.mark.parametrize("model", ["fm", "dnn"])
def test_early_stopping_goes_back_to_the_best_model(model, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    train, valid = noisy_log(1000, 0), noisy_log(1000, 1)
    options = {"shuffle": True, "batch_size": 128, "pass_rows": 600}
    stopped, seen = Trainer(model, learning_rate=0.5 if model == "fm" else 0.01), []
    result = stopped.fit(train, valid=valid, epochs=50, on_pass=seen.append, **options)
    aucs = [one.valid.auc for one in seen if one.valid]
    assert result.epoch == np.argmax(aucs) + 1 == len(aucs) - 3
    assert list(tmp_path.glob("boxps*")) == []

    predicted = stopped.predict(valid)
    assert result.valid.auc == pytest.approx(roc_auc_score(valid["label"], predicted), abs=1e-4)
    assert result.valid.log_loss == pytest.approx(log_loss(valid["label"], predicted), rel=1e-4)
    plain = Trainer(model, learning_rate=0.5 if model == "fm" else 0.01)
    plain.fit(train, epochs=result.epoch, **options)
    # The optimizers have gone back too, so both go on alike.
    for trainer in (stopped, plain):
        trainer.fit(valid)
    assert stopped.box.table.fingerprint() == plain.box.table.fingerprint()
    assert stopped.predict(train).tolist() == plain.predict(train).tolist()


@pytest.mark.cpu_only
def test_the_ssd_tier_changes_nothing_and_is_left_clean(tmp_path):
    def fit(**config):
        trainer = Trainer("fm", dim=64, learning_rate=0.5, config=config)
        log = noisy_log(6000, 0, ids=20_000)
        result = trainer.fit(log, valid=0.3, epochs=9, shuffle=True, pass_rows=500)
        assert result.epoch < 6
        return trainer.box.table

    spilled = fit(memory_limit=6 << 20, ssd_path=tmp_path)
    assert spilled.stats()["ssd_keys"] > 0
    assert spilled.fingerprint() == fit().fingerprint()
    assert all(it.name.startswith("boxps-tier-") for it in tmp_path.iterdir())


def test_a_record_that_breaks_a_step_is_named_after_a_shuffle(write):
    lines = [f"1 {n % 2} 1 {-1 if n == 1234 else 1} 1 {n % 9 + 1}\n" for n in range(2000)]
    trainer = Trainer("lr")
    data = boxps.BoxPSDataset(trainer.box)
    data.set_use_var([LABEL, boxps.Slot("w", "float32", dense=1), boxps.Slot("item")])
    data.set_columns(weight="w")
    data.set_filelist(files := [write("".join(lines[:1000])), write("".join(lines[1000:]))])
    with pytest.raises(DataError, match="weight") as raised:
        trainer.fit(data, shuffle=True, pass_rows=300)
    assert (raised.value.file, raised.value.line) == (str(files[1]), 235)


def test_skipped_lines_are_counted_once(write):
    trainer = Trainer("lr")
    data = boxps.BoxPSDataset(trainer.box)
    data.set_filelist([write("label,item\n" + "1,a\n0,b\n" * 50 + "x,c\n", ".csv")])
    data.set_skip_bad_lines(True)
    result = trainer.fit(data, epochs=3, shuffle=True, pass_rows=50)
    assert (result.records, result.skipped_lines) == (100, 1)
    assert "line 102" in result.skipped_examples[0]


def test_a_folder_without_room_is_named_with_its_remedy(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(OSError, match="TMPDIR"):
        Trainer("lr").fit(shop_log(10, 0), shuffle=True)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"valid": 1}, ValueError, "share above 0 and below 1"),
        ({"valid": True}, ValueError, "share above 0 and below 1"),
        ({"valid": "valid.csv"}, TypeError, "BoxPSDataset"),
        ({"valid": 1e-9}, DataError, "0 to validate on"),
        ({"valid": pa.table({"label": [1]})}, DataError, "'user'"),
        ({"epochs": 0}, ValueError, "epochs"),
        ({"shuffle": "yes"}, TypeError, "shuffle"),
    ],
)
def test_wrong_options_are_refused_before_any_training(options, error, words):
    trainer = Trainer("lr")
    with pytest.raises(error, match=words):
        trainer.fit(shop_log(50, 0), **options)
    assert len(trainer.box.table) == 0


@pytest.mark.cpu_only
def test_a_network_takes_its_layers_rate_and_dropout():
    def fit(**options):
        trainer = Trainer("dcn", hidden=[7, 5], learning_rate=0.02, **options)
        trainer.fit(shop_log(200, 0), batch_size=100)
        return trainer

    log = shop_log(50, 1)
    trainer = fit(dropout=0.3)
    assert (trainer.model.first.out_features, trainer.model.last.in_features) == (7, 5)
    predicted = trainer.predict(log).tolist()
    assert predicted == trainer.predict(log).tolist() == fit(dropout=0.3).predict(log).tolist()
    assert predicted != fit().predict(log).tolist()
    before = trainer.model.hidden[0].weight.detach().clone()
    trainer.fit(log, batch_size=50)
    # One step of Adam moves a weight by about its rate at the most.
    assert 0.01 < (trainer.model.hidden[0].weight - before).abs().max() < 0.021


def test_the_rate_of_a_built_in_model_is_that_of_its_table():
    config = Trainer("fm", learning_rate=0.5).box.config
    assert config.optimizer.learning_rate == 0.5
    assert config.embedx_optimizer.learning_rate == pytest.approx(0.15)
    tuned = {"optimizer": {"name": "Ftrl", "learning_rate": 0.3, "l2": 7}}
    rule = Trainer("lr", learning_rate=0.5, config=tuned).box.config.optimizer
    assert rule == boxps.optim.Ftrl(learning_rate=0.5, l2=7)


@pytest.mark.cpu_only
def test_a_network_that_takes_one_width_gets_a_number():
    class Narrow(DNN):
        def __init__(self, dataset, *, hidden=16):
            super().__init__(dataset, hidden=[hidden, 2 * hidden])

    trainer = Trainer(Narrow, hidden=[3])
    trainer.fit(shop_log(20, 0))
    assert trainer.model.last.in_features == 6


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ("fm", {"hidden": [8]}, "fm has no layers"),
        ("lr", {"dropout": 0.1}, "takes no --dropout"),
        ("dnn", {"dropout": 1}, "below 1"),
        ("dnn", {"learning_rate": 0}, "learning_rate must be"),
        ("dnn", {"hidden": [8], "model_options": {"hidden": [9]}}, "contradicts"),
    ],
)
def test_settings_that_a_model_lacks_are_refused(model, options, words):
    with pytest.raises(ValueError, match=words):
        Trainer(model, **options)
