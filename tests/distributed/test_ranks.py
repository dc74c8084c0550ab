"""A table on several ranks under torchrun, against one process and against plain arithmetic."""

import functools
import gzip
import pickle
import socket

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch

import boxps
import ranks_cases
import standin
from boxps._distributed.transport import TorchTransport
from helpers import DEVICE, multislot_text, random_records
from launch import torchrun
from mixed_tables import all_keys, assert_serves, mixed_box

pytestmark = pytest.mark.filterwarnings("ignore::boxps.DataWarning")
cpu_only = pytest.mark.cpu_only

CLICKS, NUMBERS = ranks_cases.CLICKS, 60_000
TRAINING = ("ready_made", "own_model", "own_loop", "lone_optimizers", "wrapped_models", "saving")
TRAINING += ("two_tables", "bfloat16")
SHARED = ("delivery", "shuffles", "loading", "loading_tables", "mistakes", "bad_labels")
CASES = {
    2: (*TRAINING, *SHARED, "split_auc", "busy_at_exit"),
    3: (*TRAINING, *SHARED, "uneven", "no_files", "raw_keys"),
    4: ("saving", "saving_tables", "delivery", "split_auc"),
}
if DEVICE != "cpu":
    CASES = {2: (*TRAINING, *(("device", "on_nccl") if standin.controls() else ()))}
TWO_AND_THREE = [2, pytest.param(3, marks=cpu_only)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("ranks"), np.random.default_rng(1)
    clicks = [
        [[int(random.random() < 0.1 + 0.7 * (1 in a))], random.normal(3, 2, 2).round(2), a, b]
        for a, b in random_records(0, CLICKS)
    ]
    (folder / "clicks.txt").write_text(multislot_text(clicks))
    (folder / "few.csv").write_text("label,item\n1,a\n0,b\n1,c\n")
    views = (f"1 {0:011x}0de01{n % 200:016x} 1 {n + 1}\n" for n in range(1000))
    (folder / "views.txt").write_text("".join(views))

    # Long enough to be cut into ranges.
    lines = [f"1 {n} 3 {2**63} {2**62} {2**61}\n" for n in range(1, NUMBERS + 1)]
    (folder / "empty.txt").touch()
    (folder / "whole.txt").write_text("".join(lines))
    (folder / "bad.txt").write_text("".join([*lines[:20_000], "bad\n", *lines[20_000:]]))
    (folder / "start.txt.gz").write_bytes(gzip.compress("".join(lines[:999]).encode()))
    (folder / "end.txt").write_text("".join(lines[999:]).rstrip())
    table = pa.table({"number": np.arange(1, NUMBERS + 1)})
    pyarrow.csv.write_csv(table, folder / "whole.csv")
    pq.write_table(table, folder / "whole.parquet", row_group_size=NUMBERS // 3)
    (folder / "cut.parquet").write_bytes((folder / "whole.parquet").read_bytes()[:-9])
    (folder / "parts").mkdir()
    for part in range(5):
        rows = table.slice(part * NUMBERS // 5, NUMBERS // 5)
        pq.write_table(rows, folder / "parts" / f"{part}.parquet", row_group_size=NUMBERS // 15)
    return folder


@pytest.fixture(scope="module")
def seen(folder):
    """What each rank saw in a case. Importing torch is slow, so a launch runs all of its cases."""

    @functools.cache
    def launch(ranks):
        if "loading" in CASES[ranks]:
            by_rank("saving", 4)
        env = {"BOXPS_RANK_TIMEOUT": 60}
        return torchrun(ranks, ranks_cases.__file__, folder, *CASES[ranks], env=env, timeout=300)

    @functools.cache
    def by_rank(case, ranks):
        if ranks == 1:
            return [getattr(ranks_cases, case)(folder)]
        done = launch(ranks)
        files = [folder / f"{case}-{ranks}-{rank}.pickle" for rank in range(ranks)]
        assert done.returncode == 0, done.stderr
        return [pickle.loads(file.read_bytes()) for file in files]

    return by_rank


def assert_same_model(parts, whole, within=1e-5):
    """The ranks' rows together are the table, and each has the very same dense weights."""
    order = np.argsort(np.concatenate([part["rows"]["key"] for part in parts]))
    for name, expected in whole["rows"].items():
        joined = np.concatenate([part["rows"][name] for part in parts])[order]
        if name in ("key", "slot", "show", "click", "has_embedx"):
            np.testing.assert_array_equal(joined, expected, name)
        elif not name.endswith("_state"):
            np.testing.assert_allclose(joined, expected, 0, within, err_msg=name)
    for name, expected in whole.get("dense", {}).items():
        np.testing.assert_allclose(parts[0]["dense"][name], expected, 1e-5, 1e-5, err_msg=name)
        for part in parts[1:]:
            np.testing.assert_array_equal(part["dense"][name], parts[0]["dense"][name], name)


@pytest.mark.parametrize("ranks", TWO_AND_THREE)
@pytest.mark.parametrize("model", ["lr", "fm", "dnn"])
@pytest.mark.device
def test_a_ready_made_model_learns_what_one_process_does(seen, model, ranks):
    parts, whole = (
        [part[model] for part in seen("ready_made", ranks)],
        seen("ready_made", 1)[0][model],
    )
    assert_same_model(parts, whole)
    for part in parts:
        for result, expected in zip(part["results"], whole["results"], strict=True):
            assert (result.records, result.new_keys) == (CLICKS, expected.new_keys)
            assert result.log_loss == pytest.approx(expected.log_loss, abs=1e-5)
            assert result.auc == pytest.approx(expected.auc, abs=1e-4)
        assert part["best"] == parts[0]["best"]
        assert part["best"].baseline_auc == pytest.approx(whole["best"].baseline_auc, abs=1e-4)
        assert part["best"].auc_loss == pytest.approx(whole["best"].auc_loss, abs=0.05)


@pytest.mark.parametrize("ranks", TWO_AND_THREE)
@pytest.mark.device
def test_so_does_a_model_of_the_user_s_through_phases_with_its_metrics(seen, folder, ranks):
    parts, (whole,) = seen("own_model", ranks), seen("own_model", 1)
    assert_same_model(parts, whole)
    for part in parts:
        for report, expected in zip(part["reports"], whole["reports"], strict=True):
            assert (report.records, report.batches) == (expected.records, expected.batches)
            assert report.loss == pytest.approx(expected.loss, abs=1e-5)
        for figures, expected in zip(part["metrics"], whole["metrics"], strict=True):
            assert figures == pytest.approx(expected, abs=1e-4)
            assert figures.log_loss == pytest.approx(expected.log_loss, abs=1e-5)
    dumps = sorted((folder / f"dump-{ranks}").iterdir())
    assert [dump.name for dump in dumps] == [f"part-0000{rank}" for rank in range(ranks)]
    assert sum(len(dump.read_text().splitlines()) for dump in dumps) == CLICKS


@pytest.mark.parametrize("ranks", TWO_AND_THREE)
def test_so_does_a_loop_that_accumulates_and_overflows_on_one_rank(seen, ranks):
    assert_same_model(seen("own_loop", ranks), *seen("own_loop", 1))


@pytest.mark.parametrize("ranks", TWO_AND_THREE)
def test_so_does_a_loop_whose_dense_optimizers_step_by_themselves(seen, ranks):
    assert_same_model(seen("lone_optimizers", ranks), *seen("lone_optimizers", 1))


@pytest.mark.parametrize("ranks", TWO_AND_THREE)
@pytest.mark.parametrize("kind", ["function", "ddp"])
def test_so_does_a_module_within_a_function_or_ddp(seen, kind, ranks):
    parts = [part[kind] for part in seen("wrapped_models", ranks)]
    assert_same_model(parts, seen("wrapped_models", 1)[0]["module"])


@pytest.mark.parametrize("ranks", TWO_AND_THREE)
@pytest.mark.device
def test_so_do_two_tables_with_admission_and_half_precision(seen, ranks):
    for (dtype, table), whole in seen("two_tables", 1)[0].items():
        assert len(whole["rows"]["key"]) > 100
        parts = [part[dtype, table] for part in seen("two_tables", ranks)]
        assert_same_model(parts, whole, 2e-3 if (dtype, table) == ("float16", "ids") else 1e-5)


@pytest.mark.standin
def test_each_rank_takes_a_gpu_of_its_own(seen):
    assert standin.controls()
    assert seen("device", 2) == ["cuda:0", "cuda:1"]


@pytest.mark.standin
@pytest.mark.parametrize("model", ["fm", "dnn"])
def test_each_rank_hands_nccl_its_own_gpu(seen, model):
    parts = seen("on_nccl", 2)
    assert_same_model([part[model] for part in parts], seen("ready_made", 1)[0][model])
    for part in parts:
        assert part["calls"] >= {"all_to_all_single", "all_reduce", "broadcast"}
        assert part["gathered"] == [0, 1]


@pytest.mark.device
def test_bfloat16_is_pooled_and_summed_as_torch_would_cast_it(seen):
    for found, expected in seen("bfloat16", 2):
        assert found == expected


@pytest.mark.standin
def test_bfloat16_is_pooled_and_summed_on_each_rank_s_gpu(seen):
    for found, expected in (part["bfloat16"] for part in seen("on_nccl", 2)):
        assert found == expected


@pytest.mark.standin
def test_rows_and_gradients_go_from_gpu_to_gpu_and_give_one_process_s_model(seen):
    parts = seen("on_nccl", 2)
    assert_same_model([part["own loop"] for part in parts], *seen("own_loop", 1))
    for (dtype, table), whole in seen("two_tables", 1)[0].items():
        within = 2e-3 if (dtype, table) == ("float16", "ids") else 1e-5
        assert_same_model([part["two tables"][dtype, table] for part in parts], whole, within)
    for between_ranks, up, down in (part["a step's bytes"] for part in parts):
        # Only keys' numbers go up, and two status words come down.
        assert (between_ranks > 5 * up, down) == (True, 16)
    assert all(part["is ordered"] for part in parts)


@pytest.mark.standin
def test_messages_between_gpus_keep_off_nccl_where_two_sends_would_deadlock(seen):
    for rank, part in enumerate(seen("on_nccl", 2)):
        assert (part["sent from"], part["received"]) == ({"cpu"}, ([1 - rank], f"cuda:{rank}"))


@cpu_only
def test_ranks_exit_while_a_thread_of_gloo_needs_the_gil(seen):
    assert len(seen("busy_at_exit", 2)) == 2


@cpu_only
def test_gpus_are_told_apart_where_torch_has_no_uuid(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: object())

    def identify(ordinal, visible, host="a"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        monkeypatch.setattr(socket, "gethostname", lambda: host)
        return TorchTransport.identify_gpu(ordinal)

    assert identify(1, "2,3") == identify(0, "3") != identify(0, "2,3")
    assert identify(0, "3") != identify(0, "3", "b")


@cpu_only
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_each_record_comes_once_and_in_the_step_that_one_process_has_it_in(seen, ranks):
    ends = [9001, 18_002, 25_000, 34_001, 43_002, 50_000, 59_001]
    steps = np.split(np.arange(1, NUMBERS + 1), ends)
    for kind in seen("delivery", ranks)[0]:
        by_step = zip(*(part[kind] for part in seen("delivery", ranks)), strict=True)
        for batches, expected in zip(by_step, steps, strict=True):
            np.testing.assert_array_equal(np.sort(np.concatenate(batches)), expected, kind)
            assert np.ptp(list(map(len, batches))) <= 1


@cpu_only
def test_uneven_ranks_finish_and_weight_the_loss_by_real_records(seen):
    parts = seen("uneven", 3)
    assert [part["sizes"] for part in parts] == [(5, 7), (0, 7), (2, 7)]
    assert [part["numbers"] for part in parts] == [
        [[1], [2], [3, 4], [5]],
        [[]] * 4,
        [[6], [7], [], []],
    ]
    for part in parts:
        assert (part["report"].records, part["report"].loss) == (7, pytest.approx(4))
        assert part["steps"] == [3.5, 4.5, 3.5, 5]
        assert part["rows"].tolist() == [[3, 0, -(2 + 4 + 6)], [4, 0, -(1 + 3 + 5 + 7)]]
    assert seen("no_files", 3) == [3, 3, 3]


@cpu_only
@pytest.mark.parametrize("ranks", [2, 4])
def test_a_metric_is_that_of_all_ranks_and_reading_resets_it(seen, ranks):
    for figures, again in seen("split_auc", ranks):
        assert (figures.auc, figures.size, again.size) == (0.75, 5, 0)


@cpu_only
@pytest.mark.parametrize("ranks", [2, 3])
def test_a_global_shuffle_spreads_the_records_and_keeps_page_views_whole(seen, ranks):
    parts = seen("shuffles", ranks)
    plain = [np.concatenate(part["plain"]) for part in parts]
    assert sorted(np.concatenate(plain)) == list(range(1, 601))
    assert all(len(own) > 0.7 * 600 / ranks and list(own) != sorted(own) for own in plain)
    for when in ("loaded", "shuffled"):
        batches = [batch for part in parts for batch in part[when]]
        assert sorted(np.concatenate([np.unique(batch) for batch in batches])) == list(range(200))
        assert sum(map(len, batches)) == 1000
    loaded, shuffled = (set(np.concatenate(parts[0][when])) for when in ("loaded", "shuffled"))
    assert len(loaded & shuffled) < 0.75 * len(loaded)


@cpu_only
def test_calls_by_raw_key_reach_the_owners_and_patterns_spread_evenly(seen):
    parts = seen("raw_keys", 3)
    assert parts[0]["pulled"].shape == (0, 5)
    for rank in (1, 2):
        expected = [[6, 4, -12], [3, 2, -6], [1, 1, -1 - rank], [6, 4, -12]]
        assert parts[rank]["pulled"][:, :3].tolist() == expected
    for part in parts:
        assert (type(part["error"]), part["removed"]) == (boxps.DataError, (1, 4))
        assert [rows[0, 2] for rows in part["in threads"]] == [-1, -2, -3] * 4
        assert "the rows to import must be the same on all ranks" in str(part["other rows"])
        assert all("this one is sharded" in str(part[name]) for name in ("export", "server"))
    for pattern in ("consecutive", "by rank count", "high bits"):
        counts = [part[pattern] for part in parts]
        assert (sum(counts), counts) == (12_000, pytest.approx([4000] * 3, rel=0.05))


@pytest.mark.parametrize("ranks", [*TWO_AND_THREE, pytest.param(4, marks=cpu_only)])
def test_one_process_reads_the_ranks_checkpoint_and_exports(seen, folder, ranks):
    parts, (whole,), out = seen("saving", ranks), seen("saving", 1), folder / f"saved-{ranks}"
    assert_same_model(parts, whole)
    assert [part["removed"] for part in parts] == [whole["removed"]] * ranks != [0] * ranks
    box = boxps.BoxWrapper(4, config=boxps.Config(**ranks_cases.AGEING))
    assert box.load(out / "checkpoint").metadata == {"pass": 4}
    assert [part["fingerprint"] for part in parts] == [box.table.fingerprint()] * ranks
    served, alone = (boxps.ServingTable(one / "export-0") for one in (out, folder / "saved-1"))
    for number in range(1, 5):
        served.apply(out / f"export-{number}")
        alone.apply(folder / "saved-1" / f"export-{number}")
    assert len(served) == len(alone) > 0
    np.testing.assert_allclose(served.pull(range(3000)), alone.pull(range(3000)), 0, 1e-5)


@cpu_only
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_what_four_ranks_saved_loads_on_any_number(seen, folder, ranks):
    saved, parts = seen("saving", 4), seen("loading", ranks)
    keys = sum(len(part["rows"]["key"]) for part in saved)
    assert [part["keys"] for part in parts] == pytest.approx([keys / ranks] * ranks, rel=0.3)
    for part in parts:
        assert (part["fingerprint"], part["saved"].metadata) == (
            saved[0]["fingerprint"],
            {"pass": 4},
        )
    box = boxps.BoxWrapper(4)
    box.load(folder / f"copy-{ranks}")
    assert box.table.fingerprint() == parts[0]["after"] == seen("loading", 1)[0]["after"]


@cpu_only
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_several_tables_resume_on_four_ranks_and_load_on_any_number(seen, folder, ranks):
    uninterrupted = seen("saving_tables", 4)[0]
    assert seen("loading_tables", ranks) == [uninterrupted] * ranks
    box = mixed_box()
    box.load(folder / "tables-4" / "checkpoint")
    assert_serves(boxps.ServingTable(folder / "tables-4" / "exports"), box, all_keys(box))
    with (
        boxps.Server.create_local_server(folder / "tables-4" / "checkpoint") as server,
        boxps.Client(server.target) as client,
    ):
        assert_serves(client, box, all_keys(box))


@cpu_only
@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize(
    ("mistake", "kind", "message"),
    [
        ("own line", boxps.DataError, "bad-{last}-of-{ranks}, line 5"),
        ("missing", FileNotFoundError, "missing"),
        ("damaged", boxps.DataError, "cut.parquet: it is cut short"),
        ("shared line", boxps.DataError, "bad.txt, line 20001"),
        ("overlap", boxps.DataError, "give all ranks the same files, or none in common"),
        ("claim", boxps.DataError, "where rank {last} has"),
        ("slots", ValueError, "a dataset's settings must be the same on all ranks, but slots"),
        ("seed", ValueError, "seed is 0 on rank 0 and 1 on rank {last}"),
        ("call", boxps.RankError, "the ranks are out of step"),
        ("folder", FileNotFoundError, "nothing"),
        ("own folder", boxps.CheckpointError, "must be one that all ranks share"),
        ("shape", ValueError, "[1, 1] on rank 0 and torch.float32 [2, 1] on rank {last}"),
        ("gradient", boxps.DataError, "nothing was updated"),
        ("loss", boxps.DataError, "is not finite"),
        ("no backward", boxps.RankError, "call backward() for every batch"),
    ],
)
def test_a_mistake_on_one_rank_is_raised_on_all(seen, ranks, mistake, kind, message):
    for part in seen("mistakes", ranks):
        assert isinstance(part[mistake], kind)
        assert message.format(last=ranks - 1, ranks=ranks) in str(part[mistake])


@cpu_only
@pytest.mark.parametrize("ranks", [2, 3])
def test_all_ranks_skip_alike_and_a_bad_step_changes_no_row(seen, ranks):
    for part in seen("mistakes", ranks):
        load, sweep = part["skipped"], part["skipped loss"]
        assert (load.records, load.skipped_lines) == (NUMBERS, 1)
        assert "bad.txt, line 20001" in load.skipped_examples[0]
        assert (sweep.skipped_records, part["keys", False], part["keys", True]) == (CLICKS, 0, 0)


@cpu_only
@pytest.mark.parametrize("ranks", [2, 3])
def test_a_bad_label_on_one_rank_is_raised_on_all_wherever_it_is_found(seen, ranks):
    parts = seen("bad_labels", ranks)
    for errors, fingerprint in parts:
        assert {name: type(error) for name, error in errors.items()} == dict.fromkeys(
            ["own loop", "clicks", "built in", "metric", "network", "scoring"], boxps.DataError
        )
        assert all("not 2" in str(error) for error in errors.values())
        assert fingerprint == parts[0][1]
    assert all(f"(on rank {ranks - 1})" in str(error) for error in parts[0][0].values())
