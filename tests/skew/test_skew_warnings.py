"""Which records are warned of, and where. Any warning that a test does not expect fails it."""

import itertools
import json
import re

import numpy as np
import pandas as pd
import pytest

from boxps import DataWarning
from boxps._data.fs.paths import locate
from boxps._model.skew.baseline import Baseline
from boxps.trainer import Trainer
from skew_logs import HAS_ROW_ID, log, trained, unknown_share

pytestmark = [pytest.mark.cpu_only, HAS_ROW_ID]

TRAIN, TEST = log(6000, 0), log(1000, 1)
SOME = np.arange(len(TEST)) % 2 == 0


@pytest.fixture(scope="module")
def trainer():
    return trained(TRAIN)


@pytest.mark.parametrize(
    ("slot", "values", "words"),
    [
        (
            "is_new",
            TEST["is_new"] == "True",
            "100% of the keys .* against 0% .* it has '(true|false)'",
        ),
        ("is_new", True, "it has 'true'"),
        ("is_new", np.where(np.arange(1000) % 10, "yes", "no"), "its values are probably spelled"),
        ("zip", TEST["zip"].astype(int), r"1\d\.?\d?% of the keys .* some of its values"),
        ("user", TEST["user"].str.lower(), "100% of the keys"),
        ("user", TEST["user"].where(SOME, TEST["user"].str.lower()), "some of its values"),
        ("user", TEST["user"].str.lower().to_numpy()[np.arange(1000) // 10], "100% of the keys"),
        ("item", "NULL", "it has 'NULL'"),
        ("city", TEST["city"].replace("", "None"), "it has 'None', .* an empty cell"),
        ("item", None, "is empty in 100% of the records, against 0% in training"),
        ("item", TEST["item"].where(np.arange(1000) % 4 == 0, ""), "is empty in 75%"),
        ("city", "", "is empty in 100%"),
    ],
    ids=itertools.count(),
)
def test_a_slot_that_is_spelled_otherwise_or_empty_is_named(trainer, slot, values, words):
    with pytest.warns(DataWarning, match=words) as caught:
        trainer.predict(TEST.assign(**{slot: values}))
    (warning,) = caught
    assert f"the slot {slot!r}" in str(warning.message)
    assert warning.filename == __file__


def test_evaluate_warns_too_and_many_slots_are_summed_up(trainer):
    shifted = TEST.assign(**dict.fromkeys(list(TEST)[1:], "x" + TEST["item"]))
    wide = trained(TRAIN.assign(a=TRAIN["item"], b=TRAIN["item"]))
    with pytest.warns(DataWarning) as caught:
        result = wide.evaluate(shifted.assign(a=shifted["item"], b=shifted["item"]))
    assert [str(one.message) for one in caught] == result.warnings
    assert {one.filename for one in caught} == {__file__}
    assert (len(caught), "the same goes for 'a', 'b'" in result.warnings[-1]) == (6, True)


@pytest.mark.parametrize(
    "records",
    [
        TEST,
        TEST[:8].assign(user=[f"new{number}" for number in range(8)], zip=list("abcdefgh")),
        TEST[:200].assign(user="new", zip="99999", city=""),
        TEST.assign(user=[f"new{number // 200}" for number in range(1000)]),
        TEST.assign(user=TEST["user"].where(SOME, "a crawler")),
        TEST.assign(zip=TEST["zip"].where(np.arange(1000) % 50 > 0, "99999")),
        TEST[:0],
    ],
    ids=["held out", "a few", "one request", "five", "a heavy user", "a new value", "none"],
)
def test_ordinary_records_get_no_warning(trainer, records):
    assert len(trainer.predict(records)) == len(records)


def timed(days, order, seed):
    random = np.random.default_rng(seed)
    hours = np.sort(random.integers(24 * days.start, 24 * days.stop, 600 * len(days)))
    if order != "sorted":
        hours = hours[np.lexsort((random.random(len(hours)), hours // 24 * (order == "by day")))]
    columns = {"day": hours // 24, "date_hour": hours, "hour": [f"{it % 24:02}" for it in hours]}
    return pd.DataFrame({"label": random.integers(0, 2, len(hours)), **columns})


@pytest.mark.parametrize(
    ("days", "later_days", "order", "pass_rows"),
    [
        (1, 1, "sorted", 600),
        (2, 2, "sorted", 1200),
        (2, 2, "by day", 250),
        (3, 1, "shuffled", 1800),
        (7, 2, "by day", 4200),
        (7, 1, "shuffled", 1000),
    ],
)
def test_later_days_and_hours_get_no_warning(days, later_days, order, pass_rows):
    trainer = trained(timed(range(days), order, 0), pass_rows=pass_rows)
    later = timed(range(days, days + later_days), order, 1)
    shares = trainer.evaluate(later).unknown_keys
    assert shares == {"day": 1, "date_hour": 1, "hour": 0}
    if days > 2:
        with pytest.warns(DataWarning, match="the slot 'hour'"):
            trainer.predict(later.assign(hour=later["hour"].astype(int)))


def test_a_rise_that_each_morning_of_training_has_had_is_no_fault():
    def day(number):
        random = np.random.default_rng(number)
        item = 15 * number + 300 - (300 * random.random(3000) ** 2).astype(int)
        session = 1000 * number + random.integers(0, 300, 3000)
        return pd.DataFrame({"label": item % 2, "item": item, "session": session})

    trainer = trained(*map(day, range(3)), pass_rows=500)
    result = trainer.evaluate(day(3))
    assert result.unknown_keys["item"] > result.expected_unknown_keys["item"] + 0.15
    with pytest.warns(DataWarning, match="the slot 'item'"):
        trainer.predict(day(3).assign(item=-day(3)["item"]))


def test_a_model_without_a_baseline_warns_only_of_the_blatant_case(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Baseline, "notes", lambda _: {})
        trained(TRAIN).save(tmp_path)
    old = Trainer.load(tmp_path)
    result = old.evaluate(TEST.assign(zip=TEST["zip"].astype(int), item=np.arange(1000) // 50))
    assert (result.unknown_keys["row"], result.expected_unknown_keys) == (1, {})
    with pytest.warns(
        DataWarning, match="100% of the keys in the slot 'zip' are unknown to the model;"
    ):
        old.predict(TEST.assign(zip="z" + TEST["zip"]))
    old.fit(log(2000, 2))
    assert old.evaluate(TEST).expected_unknown_keys["row"] == 1


def test_the_commands_and_the_report_show_it(tmp_path, run):
    train, test, out = (tmp_path / name for name in ("train.csv", "test.parquet", "run"))
    TRAIN.rename(columns={"zip": "<zip>"}).to_csv(train, index=False)
    TEST.assign(zip=TEST["zip"].astype(int)).rename(columns={"zip": "<zip>"}).to_parquet(test)
    share = unknown_share(TRAIN, TEST.assign(zip=TEST["zip"].astype(int).astype(str)), "zip")
    shares = rf"unknown keys \(in training\): row 100% \(100%\), .* <zip> {100 * share:.3g}% \(0%\)"

    status, text, _ = run("train", train, "--test", test, "--out", out, "--json")
    result = json.loads(text)
    assert result["test_unknown_keys"]["<zip>"] == pytest.approx(share)
    assert (status, result["expected_unknown_keys"]["<zip>"]) == (0, 0)
    (warning,) = (one for one in result["warnings"] if "unknown" in one)
    _, text, error = run("train", train, "--test", test, "--out", out)
    assert re.search(shares, text), text
    assert error.count(f"warning: {warning}\n") == 1
    status, text, error = run("predict", out, test)
    assert re.search(shares, error), error
    assert (status, error.count(f"warning: {warning}\n"), len(text.split())) == (0, 1, len(TEST))

    page = pytest.importorskip("boxps._report.page")
    history = page.history.read(locate(out))
    assert "in the slot &#x27;&lt;zip&gt;&#x27; are unknown" in page._skew(history)
    assert f"<td>&lt;zip&gt;</td><td>{share:.1%}</td><td>0.0%</td>" in page._unknown_keys(history)


def test_the_criteo_sample_is_foreseen_to_within_three_points(criteo, report):
    result = report(*criteo, "--format", "criteo")
    assert (len(result["test_unknown_keys"]), result["warnings"]) == (39, [])
    assert result["expected_unknown_keys"] == pytest.approx(result["test_unknown_keys"], abs=0.03)
