"""`--init` with slots added, dropped and widened."""

import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import boxps
from boxps.trainer import Job, Trainer, run_job
from helpers import DEVICE, key_of
from shop import COLUMNS, MIXED, ROLES, predictions, rows_by_key, shop_log, write_log


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """A run on `empty.csv` ends with the model that it starts with."""
    monkeypatch.chdir(tmp_path)
    for seed, (name, count) in enumerate({"a": 600, "b": 1500, "test": 400}.items()):
        write_log(f"{name}.csv", count, seed)
    Path("empty.csv").write_text(",".join(reversed(COLUMNS)) + "\n")


def train(name, **options):
    """Several passes, so that a checkpoint has several layers."""
    return run_job(Job([f"{name}.csv"], **{"pass_rows": 250, "device": DEVICE, **ROLES, **options}))


def usage(run, folder):
    return {
        one["slot"]: one["keys"] for one in json.loads(run("inspect", folder, "--json")[1])["slots"]
    }


def best_auc_without_hour_or_age():
    log = {name: np.array(values) for name, values in shop_log(400, 2).to_pydict().items()}
    effects = log["hour"] % 2 * 2, 1.5 * log["age"]
    return max(roc_auc_score(log["label"], log["item"] % 3 + effect) for effect in effects)


NARROW = {"ignore": ["history", "hour", "age"]}


@pytest.mark.device
@pytest.mark.parametrize(
    ("model", "before", "after"),
    [
        ("lr", {}, {}),
        ("fm", {"dim": 4}, {"dim": 7}),
        ("dnn", {"dim": 4}, MIXED),
        ("dcn", {"dim": {"*": 2, "item": 6}}, MIXED),
        ("deepfm", {"dim": 4}, {"dim": 6}),
        ("deepfm", {"dim": 4}, {"dim": 4, "share": {"history": "item"}}),
        ("deepfm", {"dim": 4}, MIXED),
        ("deepfm", {"dim": {"*": 2, "item": 6}}, {"dim": 9}),
    ],
)
@pytest.mark.filterwarnings("ignore:100% of the keys in the slot")
def test_additions_and_widenings_leave_the_scores_and_then_learn(model, before, after):
    old = train("a", model=model, out="old", **NARROW, **before).trainer
    start = train("empty", model=model, init="old", **after)
    np.testing.assert_allclose(
        predictions(start.trainer, "test.csv"), predictions(old, "test.csv"), 0, 1e-6
    )
    assert {"added the slot 'hour'", "added the dense column 'age'"} <= set(start.changes)

    options = {"model": model, "init": "old", "out": "new", "test": ["test.csv"], **after}
    result = train("b", **options)
    assert result.test.auc > best_auc_without_hour_or_age() + 0.02
    scores = predictions(result.trainer, "test.csv")
    loaded = Trainer.load("new", device=DEVICE)
    np.testing.assert_array_equal(predictions(loaded, "test.csv"), scores)
    assert train("b", **options).resumed_passes == result.passes
    if model != "lr":
        rows = {
            key: row
            for it in result.trainer.box.tables.values()
            for key, row in rows_by_key(it).items()
        }
        for slot in ("user", "item"):
            assert np.all(rows[key_of(slot, "1")]["embedx"])
    if model not in ("lr", "fm"):
        assert result.trainer.model.first.weight.any(0).all()


def test_a_new_dense_column_is_standardized_by_its_own_records():
    age = np.float32(shop_log(1500, 1)["age"]).astype(float)
    for model in ("lr", "dnn"):
        train("a", model=model, out=model, **NARROW)
        state = train("b", model=model, init=model).trainer.model.state_dict()
        if model == "lr":
            mean, squares, count = *state["features"][1, :2], state["scalars"][2]
        else:
            mean, squares, count = (
                float(state[f"standardize.{n}"][1]) for n in ("mean", "squares", "count")
            )
        assert (mean, squares / count) == pytest.approx((age.mean(), age.var()))


@pytest.mark.parametrize("rule", ["Ftrl", "Adam", "AdaGrad"])
def test_rows_keep_their_counts_weights_and_state_also_under_a_memory_limit(rule):
    for day in (1, 2):
        write_log(f"2026010{day}.csv", 6000, day, users=20_000)
    config = {"embedx_optimizer": {"name": rule}, "embedx_threshold": 0.15}
    config |= {"show_click_decay_rate": 0.9, "delete_threshold": 0.085}
    days = {"days": "20260101..20260102", "pass_rows": 3000, "batch_size": 1000}
    old = train("{date}", model="dnn", dim=4, config=config, out="old", **days).trainer.box.table
    config |= {"memory_limit": 1 << 20, "ssd_path": "ssd"}
    options = {"dim": {"*": 4, "user": 100}, "ignore": ["hour"], "config": config}
    result = train("empty", model="dnn", init="old", **options)
    assert result.changes == [
        "dropped the slot 'hour' and its 6 row(s)",
        "widened the slot 'user' from 4 to 100",
    ]
    narrow, wide = result.trainer.box.tables.values()
    assert wide.stats()["ssd_keys"] > 0
    expected = rows_by_key(old)
    assert rows_by_key(narrow) == {
        key: row for key, row in expected.items() if row["slot"] in (1, 2)
    }
    users = {key: row for key, row in expected.items() if row["slot"] == 0}
    assert {row["has_embedx"] for row in users.values()} == {False, True}
    runs = 0 if rule == "AdaGrad" else 2
    for row in users.values():
        state = row["embedx_state"]
        padded = [value for n in range(runs) for value in state[4 * n : 4 * n + 4] + [0] * 96]
        row |= {"embedx": row["embedx"] + [0] * 96, "embedx_state": padded + state[4 * runs :]}
    assert rows_by_key(wide) == users


def test_a_dropped_slot_s_rows_go_unless_another_reads_them(run):
    shared = {"model": "fm", "share": {"history": "item"}}
    train("a", out="first", **shared)
    result = train("b", init="first", out="second", ignore=["user", "item"], **shared)
    assert result.changes[:2] == [
        "dropped the slot 'user' and its 40 row(s)",
        "dropped the slot 'item'; its rows stay, for 'history'",
    ]
    assert usage(run, "second") == {"history": 35, "hour": 6}
    shows = [
        rows_by_key(Trainer.load(folder).box.table)[key_of("item", "1")]["show"]
        for folder in ("first", "second")
    ]
    assert 0 < shows[0] < shows[1]
    train("a", init="second", out="third", ignore=["item", "history"], model="fm")
    assert usage(run, "third") == {"user": 40, "hour": 6}


def test_the_command_says_what_it_did_and_a_missing_column_is_warned_of(run):
    train("a", out="old", model="fm", categories=["user", "item"], split={})
    write_log("fewer.csv", 300, 5, [name for name in COLUMNS if name != "user"])
    flags = (
        "--model",
        "fm",
        "--row-dtype",
        "float16",
        "--split",
        "history=^",
        "--share",
        "history=item",
    )
    status, _, said = run("train", "fewer.csv", "--init", "old", *flags)
    assert status == 0
    for text in (
        "warning: the files lack 'user'",
        "--init: added the slot 'hour'",
        "added the slot 'history', which reads the rows of 'item'",
        "'history' changes the scores at once",
        "converted the rows from float32 to float16",
        "dense: 'price', 'age'",
    ):
        assert text in said


def test_a_slot_of_pairs_that_the_first_records_lack_is_kept():
    Path("old.ffm").write_text("1 1:5:1 2:7:1\n0 1:6:1 2:8:0.5\n" * 50)
    Path("new.ffm").write_text("1 0:3:1 1:5:1\n0 0:4:1 1:6:1\n" * 50)
    run_job(Job(["old.ffm"], model="fm", out="old"))
    result = run_job(Job(["new.ffm"], model="fm", init="old"))
    assert (result.changes, len(result.trainer.box.table)) == (["added the slot '0'"], 6)
    result = run_job(Job(["new.ffm"], model="fm", init="old", ignore=["2"]))
    assert result.changes[0] == "dropped the slot '2' and its 2 row(s)"


def test_narrowing_and_another_label_are_refused():
    train("a", out="old", model="dnn", **MIXED)
    with pytest.raises(
        boxps.CheckpointError, match="'user' has the width 12, and cannot be narrowed to 8"
    ):
        train("b", init="old", model="dnn", out="new")
    with pytest.raises(ValueError, match="label is 'label', and not 'hour'"):
        train("b", init="old", model="dnn", label="hour", **MIXED)
    assert not list(Path("new").glob("manifest*"))


def test_unhashed_keys_of_two_tables_are_not_merged_into_one():
    slots = [boxps.Slot("label", dense=1), boxps.Slot("a"), boxps.Slot("b")]
    for name, other in {"apart": 8, "equal": 7}.items():
        Path(name).write_text(f"1 1 1 7 1 {other}\n1 0 1 5 1 6\n" * 20)
        run_job(Job([name], slots=slots, model="dnn", dim={"a": 4}, out=f"{name}.run"))
    merged = run_job(Job(["apart"], slots=slots, model="dnn", init="apart.run")).trainer.box.table
    assert {key: row["show"] for key, row in rows_by_key(merged).items()} == dict.fromkeys(
        (5, 6, 7, 8), 40
    )
    with pytest.raises(boxps.CheckpointError, match="two rows for each of 1 key"):
        run_job(Job(["equal"], slots=slots, model="dnn", init="equal.run"))


def test_imported_rows_are_widened_and_warned_of_if_the_job_would_evict_them():
    box = boxps.BoxWrapper(4, config=Trainer("fm").box.config)
    box.table.import_arrow({"key": np.arange(100), "embedx": np.ones((100, 4), "f4")})
    box.save("imported")
    result = train("a", model="fm", init="imported")
    assert result.changes == ["widened the table 'default' from 4 to 8"]
    assert result.trainer.box.table.pull([5])[0, 3:].tolist() == [1] * 4 + [0] * 4
    write_log("20260101.csv", 300, 0)
    options = {"model": "fm", "init": "imported", "days": "20260101", "out": "run"}
    with pytest.warns(boxps.DataWarning, match="leaves 100 of them out .* evicts 100"):
        train("{date}", config={"base_threshold": 1.5, "delete_threshold": 0.8}, **options)
    with pytest.raises(boxps.CheckpointError, match="cannot be narrowed to 2"):
        train("a", model="fm", dim=2, init="imported")


def test_imported_rows_are_told_from_those_that_only_histories_have():
    shared = {"model": "fm", "share": {"history": "item"}}
    trainer = train("a", **shared).trainer
    assert 0 in trainer.box.table.to_arrow()["show"].to_pylist()
    trainer.box.table.import_arrow({"key": np.arange(100)})
    trainer.save("imported")
    write_log("20260101.csv", 300, 0)
    options = {"init": "imported", "days": "20260101", "out": "run", **shared}
    with pytest.warns(boxps.DataWarning, match="leaves 100 of them out .* evicts 100,"):
        train("{date}", config={"base_threshold": 1.5, "delete_threshold": 0.8}, **options)


def import_new_items(table, width=4):
    """Without their slot. No log has these items."""
    keys = boxps.hash_keys("item", [f"new{number}" for number in range(100)])
    table.import_arrow({"key": keys, "embedx": np.ones((100, width), "f4")})
    return keys


@pytest.mark.parametrize(
    ("change", "tables"),
    [
        ({"dim": 4, "ignore": ["user"]}, {"default": 4}),
        ({"dim": {"*": 4, "user": 6}}, {"default": 4, "dim6": 6}),
        ({"dim": {"*": 4, "item": 6}}, {"default": 4, "dim6": 6}),
    ],
)
def test_imported_rows_of_no_known_slot_go_wherever_a_slot_does(change, tables):
    trainer = train("a", model="dnn", dim=4).trainer
    keys = import_new_items(trainer.box.table)
    trainer.save("old")
    result = train("empty", model="dnn", init="old", **change)
    for name, width in tables.items():
        vectors = result.trainer.box.tables[name].pull(keys)[:, 3:]
        assert vectors.tolist() == [[1] * 4 + [0] * (width - 4)] * 100
    assert result.changes[-1].startswith("kept 100 row(s) with no shows")
    assert ("dropped the slot 'user' and its 40 row(s)" in result.changes) == ("ignore" in change)


@pytest.mark.parametrize("widened", ["user", "item"])
def test_the_copy_of_an_imported_row_gives_way_to_the_trained_one(widened):
    trainer = train("a", model="dnn", dim=4).trainer
    key = key_of("item", "1")
    trainer.box.table.import_arrow({"key": np.array([key], "u8")})
    import_new_items(trainer.box.table)
    trainer.save("old")
    apart = train("b", model="dnn", init="old", out="apart", dim={"*": 4, widened: 6}).trainer
    shows = [rows_by_key(table)[key]["show"] for table in apart.box.tables.values()]
    result = train("empty", model="dnn", init="apart", dim=6)
    assert rows_by_key(result.trainer.box.table)[key]["show"] == max(shows) > min(shows) == 0
    keys = {key for table in apart.box.tables.values() for key in rows_by_key(table)}
    assert rows_by_key(result.trainer.box.table).keys() == keys
    assert result.changes[-1].startswith("101 row(s) of no known slot gave way")


def test_imported_rows_that_no_table_can_hold_are_warned_of():
    trainer = train("a", model="dnn", dim={"*": 4, "item": 6}).trainer
    import_new_items(trainer.box.tables["dim6"], 6)
    trainer.save("old")
    with pytest.warns(boxps.DataWarning, match="drops 100 row"):
        train("empty", model="dnn", init="old", dim=4, ignore=["item"])


def test_unhashed_slots_that_part_are_warned_of_unless_they_share():
    slots = [boxps.Slot("label", dense=1), boxps.Slot("item"), boxps.Slot("history")]
    Path("log").write_text("1 1 1 7 1 5\n1 0 1 5 1 6\n" * 20)
    run_job(Job(["log"], slots=slots, model="dnn", out="old"))
    options = {"slots": slots, "model": "dnn", "init": "old"}
    for change in ({"dim": {"item": 12}}, {"ignore": ["item"]}):
        with pytest.warns(boxps.DataWarning, match="'item' out of the table of 'history'.*--share"):
            run_job(Job(["log"], **options, **change))
        run_job(Job(["log"], share={"history": "item"}, **options, **change))
    run_job(Job(["log"], dim=12, **options))


@pytest.mark.parametrize(
    ("before", "after", "is_refitted"),
    [
        ({"ignore": ["age"]}, {}, True),
        ({"dim": {"*": 4, "item": 8}}, {}, True),
        ({"ignore": ["hour"], "dim": 4}, {"ignore": ["age"]}, False),
    ],
)
def test_a_network_that_the_first_release_cannot_load_says_so(before, after, is_refitted):
    train("a", model="deepfm", out="old", **before)
    write_log("20260101.csv", 300, 0)
    train("{date}", model="deepfm", init="old", out="new", days="20260101", **after)
    Trainer.load("new").save("again")
    manifests = [*Path("new").rglob("manifest-*"), *Path("again").glob("manifest-*")]
    commits = [json.loads(path.read_text())["commit"] for path in manifests]
    assert len({commit["kind"] for commit in commits}) > 1
    for commit in commits:
        added = set(commit["requires"]) - {"layers", "decays", "dense_curves"}
        assert added == ({"refitted_network"} if is_refitted else set())


def test_a_wrapper_s_rows_stay_booked_to_a_slot_that_it_no_longer_reads(box, dataset, run):
    for slots, records in ((["a", "b"], [[[1, 2, 3], [4]]]), (["c", "b"], [[[5, 6], [4]]])):
        data = dataset(box, records, slots)
        data.begin_pass()
        for batch in data:
            box.push(batch, np.ones_like(box.pull(batch)))
        data.end_pass()
    box.save("model")
    assert usage(run, "model") == {"a": 3, "b": 1, "c": 2}


@pytest.mark.parametrize("rate", [0.01, 1.0])
def test_another_rate_leaves_the_weights_where_they_are(rate):
    train("b", model="fm", out="old")
    # These records push most rows, and are too light to teach them anything.
    header, *lines = Path("a.csv").read_text().splitlines()
    Path("light.csv").write_text("\n".join([f"{header},w", *(f"{it},1e-9" for it in lines)]))
    same = train("light", model="fm", init="old", weight="w")
    other = train("light", model="fm", init="old", weight="w", learning_rate=rate)
    np.testing.assert_allclose(
        predictions(other.trainer, "test.csv"), predictions(same.trainer, "test.csv"), 0, 1e-5
    )
    assert f"learning rate is now {rate:g}, and was 0.1" in " ".join(other.changes)
    assert not any("rate" in line for line in same.changes)
