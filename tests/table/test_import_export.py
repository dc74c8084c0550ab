"""Rows from and to Paddle's text tables and Arrow."""

import gzip
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import boxps
from boxps import optim
from helpers import GOLDEN, push

pytestmark = pytest.mark.cpu_only

PADDLE = GOLDEN / "paddle-table"
PULLED = json.loads((GOLDEN / "paddle-table.json").read_text())["pulled_after_load"]


def new_table(dim=8, **settings):
    return boxps.BoxWrapper(dim, config=boxps.Config(**settings)).table


def numbers(folder):
    """Each file's lines, by key."""
    return {
        file.name: {
            key: np.array(rest, np.float32).tolist()
            for key, *rest in map(str.split, file.read_text().splitlines())
        }
        for file in (folder / "000").iterdir()
    }


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(PADDLE / "checkpoint", tmp_path / "model")


@pytest.mark.parametrize("name", [*PULLED, "checkpoint-gz"])
@pytest.mark.parametrize("threshold", [0, 10])
def test_an_import_pulls_what_paddle_pulled(name, threshold):
    table, pulled = new_table(embedx_threshold=threshold), PULLED.get(name, PULLED["checkpoint"])
    assert table.import_paddle(PADDLE / name) == len(table)
    expected = np.array(list(pulled.values()), np.float32)
    np.testing.assert_array_equal(table.pull([int(key) for key in pulled]), expected)


@pytest.mark.parametrize("name", ["checkpoint", "after-shrink", "base"])
def test_an_export_has_the_files_and_numbers_that_paddle_wrote(name, tmp_path):
    table = new_table()
    table.import_paddle(PADDLE / name)
    assert table.export_paddle(tmp_path, shard_num=5) == len(table)
    assert numbers(tmp_path) == numbers(PADDLE / name)
    with pytest.raises(boxps.CheckpointError, match="not empty"):
        table.export_paddle(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["000"]


@pytest.mark.parametrize("accessor", ["CtrCommonAccessor", "CtrDymfAccessor"])
@pytest.mark.parametrize("rule", [optim.StdAdaGrad, optim.Adam, optim.SharedAdam, optim.SGD])
def test_a_round_trip_through_text_keeps_every_bit(rule, accessor, tmp_path):
    box = boxps.BoxWrapper(3, config=boxps.Config(optimizer=rule(), embedx_threshold=0.5))
    for seed in range(3):
        push(box, range(-50, 50), shows=np.arange(100) % 4 + 0.1, seed=seed)
    box.table.export_paddle(tmp_path, accessor=accessor)
    assert len(list((tmp_path / "000").iterdir())) == 1000
    table = new_table(3, optimizer=rule())
    table.import_paddle(tmp_path, accessor=accessor)
    assert table.to_arrow() == box.table.to_arrow()


def test_the_gpu_accessor_has_its_own_order(tmp_path):
    (tmp_path / "007").mkdir()
    (tmp_path / "007" / "part-000-00000").write_text("9 2 0.5 8 1 0.25 3 -1 2 4 0.75 -0.75\n")
    table = new_table(2)
    table.import_paddle(tmp_path, accessor="CtrDymfAccessor", table_id=7)
    row = [9, 0, 8, 1, 0.5, 2, 0.25, True, [0.75, -0.75], [3], [4]]
    assert list(table.to_arrow().to_pylist()[0].values()) == row


def test_weights_of_another_rule_survive_the_first_step_of_ftrl(tmp_path):
    table = new_table(optimizer=optim.Ftrl(l1=0.5, l2=1))
    with pytest.raises(ValueError, match="no Ftrl rule"):
        table.import_paddle(PADDLE / "checkpoint")
    table.import_paddle(PADDLE / "checkpoint", optimizer=optim.AdaGrad())
    keys = [int(key) for key in PULLED["checkpoint"]]
    table.push(keys, np.zeros((len(keys), 9)), shows=np.zeros(len(keys)))
    expected = np.array(list(PULLED["checkpoint"].values()))
    has_vector = expected[:, 3:].any(1)
    np.testing.assert_allclose(table.pull(keys)[has_vector], expected[has_vector], 1e-6, 1e-7)
    table.export_paddle(tmp_path, shard_num=1, optimizer=optim.Adam())
    assert new_table(optimizer=optim.Adam()).import_paddle(tmp_path) == len(keys)


def test_a_file_cut_within_its_last_number_is_refused(model):
    file = max((model / "000").iterdir(), key=lambda path: path.stat().st_size)
    file.write_text(file.read_text().rstrip()[:-1])
    table = new_table()
    with pytest.raises(boxps.DataError, match=file.name):
        table.import_paddle(model)
    assert len(table) == 0


def test_text_as_people_save_it_imports_alike(model):
    for file in (model / "000").iterdir():
        text = file.read_text().replace(" ", " \t").replace("\n", " \r\n\r\n")
        file.write_bytes(b"\xef\xbb\xbf" + text.encode())
    (model / "000" / "_SUCCESS").touch()
    tables = new_table(), new_table()
    tables[0].import_paddle(model)
    tables[1].import_paddle(PADDLE / "checkpoint")
    assert tables[0].to_arrow() == tables[1].to_arrow()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("5 1 0 0 1 0 -nan 0", "embed_w has NaN"),
        ("5 1 0 0 inf 0 0 0", "show is inf"),
        ("5 1 0 0 1 0 0 -9", "AdaGrad cannot have made"),
        ("5 1 0 0 1 0 0 0 1 2", "has 9 numbers .* give 7 or 16"),
        ("5 1 0 0 1 0 0,5 0", "'0,5' is not a number"),
        (f"{2**64} 1 0 0 1 0 0 0", "not a 64-bit key"),
    ],
)
def test_a_bad_line_is_named_or_on_request_skipped(model, line, cause):
    with (model / "000" / "part-000-00004").open("a") as file:
        print(line, file=file)
    table = new_table()
    with pytest.raises(boxps.DataError, match=f"part-000-00004, line 5: .*{cause}"):
        table.import_paddle(model)
    assert len(table) == 0
    with pytest.warns(UserWarning, match="skipped 1 bad line"):
        assert table.import_paddle(model, skip_bad_lines=True) == 30


def test_a_missing_shard_or_a_cut_archive_is_no_smaller_model(model):
    table, file = new_table(), model / "000" / "part-000-00001"
    text = file.read_bytes()
    file.unlink()
    with pytest.raises(boxps.CheckpointError, match="shard 1 is missing"):
        table.import_paddle(model)
    file.with_suffix(".gz").write_bytes(gzip.compress(text)[:-9])
    with pytest.raises(boxps.CheckpointError, match=r"00001\.gz: cannot be read"):
        table.import_paddle(model)
    with pytest.raises(FileNotFoundError, match="000/000"):
        table.import_paddle(model / "000")
    assert len(table) == 0


def test_an_archive_may_end_with_zeros_but_not_with_unread_rows(model):
    file = model / "000" / "part-000-00001"
    text, rows = file.read_bytes(), new_table().import_paddle(model)
    file.unlink()
    file.with_suffix(".gz").write_bytes(gzip.compress(text) + bytes(512))
    assert new_table().import_paddle(model) == rows
    file.with_suffix(".gz").write_bytes(gzip.compress(text) + text)
    with pytest.raises(boxps.CheckpointError, match="not a member"):
        new_table().import_paddle(model)


def test_a_round_trip_through_parquet_keeps_every_bit(tmp_path):
    config = boxps.Config(optimizer=optim.Adam(), embedx_threshold=0.2)
    box, other = (boxps.BoxWrapper(3, 2, config=config) for _ in "ab")
    for date in ("20260101", "20260102"):
        push(box, range(-500, 500), shows=np.arange(1000) % 3)
        box.save_base(tmp_path / "batch", tmp_path / "base", date)
    pq.write_table(box.table.to_arrow(), tmp_path / "rows.parquet", row_group_size=300)
    rows = pq.read_table(tmp_path / "rows.parquet")
    push(other, [3, 4])
    assert other.table.import_arrow(rows.slice(0, 450)) == 450
    assert other.table.import_arrow(rows.slice(450).to_reader()) == 550
    assert other.table.to_arrow() == box.table.to_arrow()


def test_a_torch_embedding_becomes_rows_that_go_on_learning(tmp_path):
    import torch

    embedding = torch.nn.Embedding(10, 4)
    box = boxps.BoxWrapper(4, config=boxps.Config(optimizer=optim.Adam(learning_rate=0.1)))
    box.table.import_arrow({"key": torch.arange(10), "embedx": embedding.weight})
    box.save_delta(tmp_path)
    served = boxps.ServingTable(tmp_path).pull(range(10))
    np.testing.assert_array_equal(served[:, 3:], embedding.weight.detach())
    embedding.weight.grad = torch.ones(10, 4)
    torch.optim.Adam(embedding.parameters(), 0.1).step()
    box.table.push(range(10), np.ones((10, 5)))
    np.testing.assert_allclose(box.table.pull(range(10))[:, 3:], embedding.weight.detach(), 0, 1e-5)


@pytest.mark.parametrize(
    ("columns", "error", "cause"),
    [
        ({"key": [1, 1]}, boxps.DataError, "key 1 has more than one row"),
        ({"key": pa.array([1, None])}, boxps.DataError, "key has nulls"),
        ({"key": np.array([1.0, 2.0])}, TypeError, "integers"),
        ({"embedx": [[1, 2], [3]]}, boxps.DataError, "lists of 1 to 2"),
        ({"embedx": [[1, 2], [3, None]]}, boxps.DataError, "embedx has nulls"),
        ({"embedx": np.ones((2, 3))}, ValueError, "3 values a row, and this table needs 2"),
        ({"embedx": [[1, 2], [3, 1e39]]}, boxps.DataError, "row 1, key 2: embedx has inf"),
        ({"show": [1, -1]}, boxps.DataError, "show is -1"),
        ({"embed_w": ["a", "b"]}, TypeError, "numbers"),
        ({"weight": [1, 2]}, ValueError, "no 'weight'"),
    ],
)
def test_bad_columns_are_named_and_import_nothing(columns, error, cause):
    table = new_table(2)
    with pytest.raises(error, match=cause):
        table.import_arrow({"key": [1, 2]} | columns)
    assert len(table) == 0


def test_an_import_waits_for_fed_passes_to_go(box, dataset):
    data = dataset(box, [[[1], [2]]])
    with pytest.raises(boxps.StateError, match="release_memory"):
        box.table.import_arrow({"key": [1]})
    data.release_memory()
    assert box.table.import_arrow({"key": [1]}) == 1


def test_a_named_table_imports_and_exports_only_its_own_rows(tmp_path):
    specs = {name: boxps.TableSpec(8) for name in ("arrow", "paddle", "text")}
    tables = boxps.BoxWrapper(2, tables=specs).tables
    tables["paddle"].import_paddle(PADDLE / "checkpoint")
    tables["arrow"].import_arrow(tables["paddle"].to_arrow())
    tables["arrow"].export_paddle(tmp_path, shard_num=5)
    assert numbers(tmp_path) == numbers(PADDLE / "checkpoint")
    assert len(tables["default"]) == len(tables["text"]) == 0


def test_a_float16_table_rounds_what_it_imports_and_exports_that_exactly(tmp_path):
    half, pulled = new_table(dtype="float16"), PULLED["checkpoint"]
    half.import_paddle(PADDLE / "checkpoint")
    expected = np.array(list(pulled.values()), np.float32)
    expected[:, 3:] = expected[:, 3:].astype(np.float16)
    half.export_paddle(tmp_path, shard_num=2)
    from_text, from_arrow = new_table(), new_table(dtype="float16")
    from_text.import_paddle(tmp_path)
    from_arrow.import_arrow(half.to_arrow())
    for table in (half, from_text, from_arrow):
        np.testing.assert_array_equal(table.pull([int(key) for key in pulled]), expected)


def test_a_float16_table_refuses_a_weight_beyond_its_range(tmp_path):
    rows = {"key": [1, 2], "embedx": [[1, 2], [3, 1e5]]}
    wide, half = new_table(2), new_table(2, dtype="float16")
    wide.import_arrow(rows)
    wide.export_paddle(tmp_path, shard_num=1)
    for attempt in (lambda: half.import_arrow(rows), lambda: half.import_paddle(tmp_path)):
        with pytest.raises(boxps.DataError, match=r"embedx has 100000, .* too large for a float16"):
            attempt()
    assert len(half) == 0


@pytest.mark.parametrize("part", ["optimizer", "embedx_optimizer"])
def test_row_wise_adagrad_goes_to_and_from_paddle_only_as_another_rule(tmp_path, part):
    table, pulled = new_table(**{part: optim.RowWiseAdaGrad()}), PULLED["checkpoint"]
    for call, folder in ((table.import_paddle, PADDLE / "base"), (table.export_paddle, tmp_path)):
        with pytest.raises(ValueError, match="Paddle has no RowWiseAdaGrad rule"):
            call(folder)
    table.import_paddle(PADDLE / "checkpoint", optimizer=optim.AdaGrad())
    table.export_paddle(tmp_path, optimizer=optim.AdaGrad(), shard_num=2)
    back = new_table()
    back.import_paddle(tmp_path)
    expected = np.array(list(pulled.values()), np.float32)
    np.testing.assert_array_equal(back.pull([int(key) for key in pulled]), expected)


@pytest.mark.parametrize("source", ["arrow", "paddle"])
def test_an_import_tells_how_many_rows_would_vanish(tmp_path, source):
    rows = {"key": range(40), "show": np.arange(40), "unseen_days": np.arange(40) % 4 * 12}
    plain = new_table(2)
    plain.import_arrow(rows)
    plain.export_paddle(tmp_path, shard_num=3)
    box = boxps.BoxWrapper(2, config=boxps.Config.production())
    with pytest.warns(boxps.DataWarning, match="of 40 imported rows") as caught:
        box.table.import_arrow(rows) if source == "arrow" else box.table.import_paddle(tmp_path)
    (warning,) = caught
    assert warning.filename == __file__
    box.save_base(tmp_path / "model", tmp_path / "base")
    served, evicted = len(boxps.ServingTable(tmp_path / "base")), box.shrink_table()
    assert 0 < served < 40 - evicted < 40
    assert f"{40 - served} are left out of serving exports" in str(warning.message)
    assert f"{evicted} will be evicted by the next shrink" in str(warning.message)


@pytest.mark.filterwarnings("error")
def test_the_show_that_the_warning_advises_keeps_the_rows(tmp_path):
    box = boxps.BoxWrapper(2, config=boxps.Config.production())
    rows = {"key": [1, 2], "embedx": np.ones((2, 2))}
    with pytest.warns(boxps.DataWarning, match="a show of 16 or more"):
        box.table.import_arrow(rows)
    box.table.import_arrow(rows | {"show": [16, 15]})
    assert box.shrink_table() == 0
    box.save_base(tmp_path / "model", tmp_path / "base")
    assert boxps.ServingTable(tmp_path / "base").pull([1, 2])[:, 3].tolist() == [1, 0]


def test_a_row_that_is_imported_straight_to_the_ssd_is_known_to_have_its_vector(tmp_path):
    config = boxps.Config(memory_limit=1 << 20, ssd_path=tmp_path, embedx_threshold=1)
    table = boxps.BoxWrapper(64, config=config).table
    keys = np.arange(8000)
    table.import_arrow({"key": keys, "embedx": np.ones((8000, 64), "f4"), "has_embedx": keys % 2})
    assert table.stats()["ssd_keys"] > 0
    np.testing.assert_array_equal(table.to_arrow()["has_embedx"], keys % 2)
