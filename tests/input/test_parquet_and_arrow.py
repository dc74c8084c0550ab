"""Parquet and Arrow data, and the roles of columns."""

import decimal
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

import boxps
from boxps import DataError, DataWarning, Slot
from boxps.trainer import Trainer, infer_from_dataset
from helpers import keyed

pytestmark = pytest.mark.cpu_only

WORDS = ["x", None, "", " y ", "x"]
NUMBERS = [7, None, 0, 100, 7]
BAGS = [["x", "y"], None, [], ["y", None], ["z"]]
AS_WORDS = ["x", "", "", "y", "x"]
AS_NUMBERS = ["7", "", "0", "100", "7"]
AS_BAGS = [["x", "y"], [], [], ["y", ""], ["z"]]
TEXTS = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary())
HIDING = pa.array([False, True, False, False, False])
ARRAYS = [
    *((pa.array(WORDS, kind), AS_WORDS) for kind in TEXTS),
    *((pa.array(NUMBERS, kind), AS_NUMBERS) for kind in ("i1", "i2", "i4", "u1", "u8", "f4", "f8")),
    *(
        (pa.array(BAGS, kind(pa.string())), AS_BAGS)
        for kind in (pa.list_, pa.large_list, pa.list_view)
    ),
    (pa.array(WORDS).dictionary_encode(), AS_WORDS),
    (pa.array(NUMBERS).dictionary_encode(), AS_NUMBERS),
    (pa.compute.run_end_encode(pa.array(WORDS)), AS_WORDS),
    (pa.array(NUMBERS, pa.decimal128(9, 0)), AS_NUMBERS),
    (pa.array(NUMBERS, pa.decimal128(9, 2)), AS_NUMBERS),
    (pa.array([1, -1, -(2**63), 0, 1]), ["1", "-1", str(-(2**63)), "0", "1"]),
    (pa.array([2**64 - 1] * 5, pa.uint64()), [str(2**64 - 1)] * 5),
    (pa.array([True, None, False, True, True]), ["true", "", "false", "true", "true"]),
    (pa.nulls(5), [""] * 5),
    (
        pa.array([[1, 2], None, [3, 4]] + [[5, 6]] * 2, pa.list_(pa.int8(), 2)),
        [[*"12"], [], [*"34"]] + [[*"56"]] * 2,
    ),
    (pa.array(BAGS, pa.list_(pa.dictionary(pa.int8(), pa.string()))), AS_BAGS),
    # Nulls that have values behind them.
    (
        pa.ListArray.from_arrays(list(range(6)), list("abcde"), mask=HIDING),
        [["a"], [], ["c"], ["d"], ["e"]],
    ),
    (
        pa.Array.from_buffers(
            pa.string(), 5, [pa.py_buffer(b"\x1d"), *pa.array(list("abcde")).buffers()[1:]]
        ),
        ["a", "", "c", "d", "e"],
    ),
]


def clicks(count=3000, seed=0):
    random = np.random.default_rng(seed)
    item = random.integers(0, 30, count)
    return pa.table(
        {
            "click": (random.random(count) < item / 40).astype(int),
            "user": [f"u{number}" for number in random.integers(0, 50, count)],
            "item": item,
            "price": random.normal(size=count).round(3),
        }
    )


@pytest.fixture
def save(write):
    def save_table(table, extension=".parquet", **options):
        path = write("", extension)
        (pq.write_table if extension == ".parquet" else pyarrow.csv.write_csv)(
            table, path, **options
        )
        return path

    return save_table


@pytest.mark.parametrize(("array", "texts"), ARRAYS, ids=[str(array.type) for array, _ in ARRAYS])
@pytest.mark.parametrize("part", [slice(None), slice(1, 4), slice(3, 5)], ids=str)
def test_every_type_of_column_gives_the_keys_of_its_text(read, array, texts, part):
    assert read(pa.table({"a": array[part]})) == {"a": keyed("a", *texts[part])}


@pytest.mark.parametrize("start", [0, 5, 16, 1003])
def test_columns_of_single_keys_are_right_around_a_bad_row(read, start):
    random = np.random.default_rng(start)
    bad = 1500
    counts = (random.lognormal(1, 3, 3000) * random.choice([1, 1, -1], 3000)).astype(int)
    numbers = pa.array(counts, mask=random.random(3000) < 0.2)
    words = pa.array([f"{n}.0" if at > 2000 else str(n) for at, n in enumerate(counts)])
    labels = np.where(np.arange(3000) == bad, 7, counts % 2)
    table = pa.table({"a": numbers, "b": numbers, "c": words, "d": words, "label": labels})
    slots = read(table[start:], bucketed=["a", "c"], skip_bad_lines=True)
    for name, values in {"a": numbers, "b": numbers, "c": counts, "d": counts}.items():
        kept = pa.array(values).to_pylist()
        del kept[bad], kept[:start]
        texts = [
            "" if n is None else f"log2:{n.bit_length() - 1}" if n > 2 and name in "ac" else str(n)
            for n in kept
        ]
        assert slots[name] == keyed(name, *texts)


def test_dataframes_streams_and_files_give_the_same_records(read, save):
    pl = pytest.importorskip("polars")
    table = clicks(40_000).append_column("bag", pa.array(BAGS * 8000))
    roles = {"label": "click", "dense": ["price"]}
    expected = read(table, **roles)
    frame = table.to_pandas()
    assert expected["user"] == keyed("user", *table["user"].to_pylist())
    assert expected["price"] == table["price"].to_numpy().astype(np.float32)[:, None].tolist()
    for source in (
        frame.set_index(frame.index.to_numpy() ^ 1).astype({"user": "category"}),
        pl.from_arrow(table).with_columns(pl.col("user").cast(pl.Categorical)),
        pa.RecordBatchReader.from_batches(table.schema, iter(table.to_batches(999))),
        save(table, row_group_size=17_000),
        [save(table[:5]), save(table[:0]), save(table[5:].select([4, 2, 0, 3, 1]))],
    ):
        assert read(source, **roles) == expected


def test_a_table_can_be_loaded_again_but_a_stream_says_that_it_is_consumed(box):
    data = boxps.BoxPSDataset(box)
    table = pa.table({"a": [1, 2]})
    for source in (table, table, table.to_reader()):
        data.set_arrow(source)
        data.load_into_memory()
        assert data.get_memory_data_size() == 2
    with pytest.raises(boxps.StateError, match="only once"):
        data.load_into_memory()
    with pytest.raises(TypeError, match="Arrow"):
        data.set_arrow([1, 2])


def test_the_error_of_a_stream_reaches_the_caller(read):
    def batches():
        yield from clicks(10).select(["item"]).to_batches(5)
        raise LookupError("the query failed")

    with pytest.raises(LookupError, match="the query failed"):
        read(pa.RecordBatchReader.from_batches(pa.schema({"item": pa.int64()}), batches()))


def test_each_role(read):
    table = {
        "y": [-1.0, 1.0],
        "row": [0.5, 1.5],
        "p_1": [decimal.Decimal("1.25"), None],
        "p_2": [[1, 2], [3, 4]],
        "age": [2, 1382],
        "id": [-1, 5],
        "tags": ["a| b||c", None],
        "w": [2, 0],
    }
    roles = {"ignore": ["ROW"], "dense": ["p_*"], "bucketed": ["age"], "keys": ["id"]}
    assert read(table, label="y", split={"tags": "|"}, weight="w", **roles) == {
        "y": [[0], [1]],
        "p_1": [[1.25], [0]],
        "p_2": [[1, 2], [3, 4]],
        "age": keyed("age", "2", "log2:10"),
        "id": [[2**64 - 1], [5]],
        "tags": keyed("tags", ["a", "b", "c"], []),
        "w": [[2], [0]],
    }
    assert list(read(table, label="y", categories=["age"], dense=["p_1"])) == ["y", "p_1", "age"]
    declared = [Slot("years", column="age", key_space="id"), Slot("id")]
    assert read(table, use_var=declared) == {
        "years": keyed("id", "2", "1382"),
        "id": keyed("id", "-1", "5"),
    }


@pytest.mark.parametrize(
    "values",
    [[1.0, 0.5], [1.0, 2.0**53], np.array([1, 2**24], np.float32), pd.to_datetime([0, 1])],
    ids=["fraction", "large", "large for float32", "timestamp"],
)
def test_a_column_that_is_no_id_names_both_options(read, save, values):
    with pytest.raises(DataError, match=r"(?=.*--dense)(?=.*--ignore)") as caught:
        read(save(pa.table({"a": [1, 2], "b": values})))
    assert caught.value.slot == "b"


def test_a_bad_label_names_its_row(read, save):
    path = save(pa.table({"label": [0] * 20_000 + [None], "a": [1] * 20_001}))
    with pytest.raises(DataError, match="row 20001, slot 'label'"):
        read(path)


def test_a_later_file_may_neither_lack_a_column_nor_add_one(read, save):
    first = save(pa.table({"a": [1], "b": [2]}))
    fewer = save(pa.table({"A": [1]}), ".csv")
    with pytest.raises(DataError, match=f"{fewer.name}: there is no column 'b'"):
        read([first, fewer])
    with pytest.raises(DataError, match=r"'b' was not in the first file.*--ignore"):
        read([fewer, first])
    with pytest.warns(DataWarning, match="no column 'b' to ignore"):
        assert read([fewer, first], ignore=["b"]) == {"A": keyed("a", "1", "1")}
    with pytest.raises(DataError, match="no --dense column 'c'"):
        read(first, dense=["c"])


def test_a_cut_or_damaged_parquet_file_is_an_error(read, save, write):
    whole = save(clicks(), row_group_size=1000, write_page_checksum=True).read_bytes()
    middle = len(whole) // 2
    flipped = whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]
    for content in (
        b"",
        whole[:middle],
        whole[:-1],
        whole[:middle] + whole[middle + 500 :],
        flipped,
    ):
        path = write(content, ".parquet")
        with pytest.raises(DataError, match=f"{path.name}: it is cut short, damaged"):
            read(path, dense=["price"])


def test_a_wrong_first_file_does_not_fix_the_wrapper_s_columns(box, save):
    data = boxps.BoxPSDataset(box)
    data.set_filelist([save(pa.table({"a": [0.5]}))])
    with pytest.raises(DataError):
        data.load_into_memory()
    data.set_filelist([save(pa.table({"b": [5]}))])
    data.load_into_memory()
    assert data.load_report.keys == 1


def test_a_row_id_gets_one_warning_and_a_real_id_none(run, save):
    table = clicks().append_column("row", pa.array(range(3000)))
    options = ("--label", "click", "--dense", "price", "--pass-rows", 1000)
    _, _, error = run("train", save(table), *options)
    (warning,) = [line for line in error.splitlines() if line.startswith("warning:")]
    assert "'row' is nearly unique" in warning
    assert "warning" not in run("train", save(table), *options, "--ignore", "row")[2]


def test_page_views_come_from_columns(box):
    data = boxps.BoxPSDataset(box)
    data.set_arrow({"request": ["r1", "r2", "r1"], "slot": [2, 1, 1], "item": [10, 11, 12]})
    data.set_columns(page_view="request", rank="slot", keys=["item"])
    data.update_settings(enable_pv_merge=True, rank_offset="ranks")
    data.load_into_memory()
    data.begin_pass()
    data.preprocess_instance(shuffle=False)
    (batch,) = data
    assert (data.get_pv_data_size(), batch["item"].values.tolist()) == (2, [10, 12, 11])
    assert batch["ins_id"] == ["r1", "r1", "r2"]
    assert batch["ranks"].tolist() == [
        [2, 1, 1, 2, 0, -1, -1],
        [1, 1, 1, 2, 0, -1, -1],
        [1, 1, 2, -1, -1, -1, -1],
    ]


def predictions(trainer, table):
    data = trainer.dataset()
    scores = []
    data.set_arrow(table)
    data.set_unlabelled(True)
    trainer.box.set_test_mode(True)
    for _ in data.passes(10_000):
        infer_from_dataset(trainer.model, data, on_batch=lambda _, out: scores.append(out["pred"]))
    return np.concatenate(scores).ravel()


@pytest.mark.parametrize("model", ["lr", "dnn"])
def test_weights_move_the_prediction_to_the_weighted_rate(model):
    labels = np.random.default_rng(0).integers(0, 2, 30_000)
    trainer = Trainer(model)
    data = boxps.BoxPSDataset(trainer.box)
    items = np.arange(30_000) % 2
    data.set_arrow({"label": labels, "item": items, "w": np.where(labels == items, 1.6, 0.4)})
    data.set_columns(weight="w")
    trainer.fit(data, batch_size=128)
    np.testing.assert_allclose(predictions(trainer, {"item": [0, 1]}), [0.2, 0.8], atol=0.06)


@pytest.mark.parametrize("ignored", [[], ["--ignore", "user"]])
def test_the_auc_per_user_is_scikit_learn_s(report, run, save, tmp_path, ignored):
    test = clicks(seed=1)
    out = tmp_path / "run"
    options = ("--label", "click", "--dense", "price", "--group", "user", "--out", out, *ignored)
    figures = report(save(clicks()), "--test", save(test, ".csv"), *options)
    assert figures["keys"] == (30 if ignored else 80)
    unlabelled = test.drop_columns(["click", *ignored[1:]]).append_column("new", test["item"])
    frame = test.to_pandas().assign(
        pred=np.loadtxt(run("predict", out, save(unlabelled))[1].split())
    )
    users = [(roc_auc_score(rows.click, rows.pred), len(rows)) for _, rows in frame.groupby("user")]
    aucs, sizes = zip(*users, strict=True)
    assert figures["test_uauc"] == pytest.approx(np.mean(aucs))
    assert figures["test_wuauc"] == pytest.approx(np.average(aucs, weights=sizes))


def test_a_run_keeps_its_columns_through_resumes_and_other_orders(report, run, save, tmp_path):
    table = clicks()
    options = ["--label", "click", "--dense", "price", "--pass-rows", 500]
    expected = report(save(table), *options)["fingerprint"]
    first = save(table[:1000], ".csv")
    second = save(table[1000:].select([3, 2, 1, 0]))
    options += ["--out", tmp_path / "run"]
    report(first, *options)
    assert report(first, second, *options)["fingerprint"] == expected
    assert report(first, second, *options, "--resume-from", 5)["fingerprint"] == expected
    assert "ignore = []" in run("train", first, second, *options, "--ignore", "user")[2]
    started = ["--init", tmp_path / "run", "--label", "click"]
    assert report(second, *started)["keys"] == 80
    said = run("train", second, *started, "--dense", "price", "--ignore", "user")[2]
    assert "dropped the slot 'user'" in said
    assert json.loads(run("inspect", tmp_path / "run", "--key", "USER=u7", "--json")[1])["show"] > 9


def test_a_column_that_appears_later_stops_a_run_until_it_is_ignored(report, run, save, tmp_path):
    first = clicks()
    later = clicks(seed=1)
    options = ("--label", "click", "--dense", "price", "--pass-rows", 3000)
    expected = report(save(first), save(later), *options)["fingerprint"]
    command = (save(first), save(later.add_column(0, "new", later["item"])), *options)
    command += ("--out", tmp_path / "run")
    assert "'new' was not in the first file" in run("train", *command)[2]
    for resumed in (1, 2):
        figures = report(*command, "--ignore", "new")
        assert (figures["resumed_passes"], figures["fingerprint"]) == (resumed, expected)


def test_a_second_dataset_takes_the_first_one_s_columns(box):
    first = boxps.BoxPSDataset(box)
    second = boxps.BoxPSDataset(box)
    first.set_arrow({"y": [1], "a": ["x"], "b": [0.5]})
    first.set_columns(label="y", dense=["b"])
    second.set_arrow({"b": [1.5], "a": ["x"], "y": [True]})
    first.load_into_memory()
    second.load_into_memory()
    second.begin_pass()
    (batch,) = second
    assert (list(batch.keys()), batch["b"].tolist()) == (["y", "a", "b"], [[1.5]])


def test_pandas_converts_only_what_is_read(read):
    bags = [None] * 20_000 + [["x"]]
    frame = pd.DataFrame({"bag": bags, "odd": [{}] + [1] * 20_000}).rename_axis("row")
    slots = read(frame, ignore=["odd"], dense=["row"])
    assert (slots["bag"][-2:], slots["bag"][0]) == (keyed("bag", [], "x"), [])
    assert slots["row"][-1] == [20_000]
    with pytest.raises(DataError, match="column 'odd'"):
        read(frame)


def test_a_wrong_name_costs_a_stream_no_record(read):
    stream = clicks().select(["click", "item"]).to_reader(100)
    with pytest.raises(DataError, match="no label"):
        read(stream, label="clik")
    assert len(read(stream, label="click")["item"]) == 3000


def test_a_parquet_list_far_over_the_limit_is_refused_unread(read, save):
    path = save(pa.table({"a": pa.ListArray.from_arrays([0, 1 << 21], np.zeros(1 << 21, "i1"))}))
    with pytest.raises(DataError, match="column 'a': a list has more than the limit"):
        read(path)


@pytest.mark.parametrize(
    "roles", [("--group", "click"), ("--weight", "click"), ("--group", "item", "--dense", "item")]
)
def test_roles_that_conflict_are_refused(run, save, roles):
    status, _, error = run("train", save(clicks()), "--label", "click", *roles)
    assert (status, "cannot" in error) == (1, True)
