"""The dataset's settings, and the wrapper's that concern reading."""

import copy
import os
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import boxps
from boxps import Slot, _saving
from helpers import bags, column, multislot_text, random_records, run_python, train, wait_until

LOGKEY = "0" * 11 + "0de01" + "f" * 16
WEIGHTED = [Slot("w", "float32"), "a", Slot("b", weight="w"), "c"]


def texts(data, name):
    data.begin_pass()
    values = [text for batch in data for text in batch[name]]
    data.end_pass()
    return values


def test_init_has_paddle_s_defaults_and_update_settings_keeps_the_rest(box, write):
    data = boxps.BoxPSDataset(box)
    data.init(use_var=[Slot("a")], pipe_command="cat", input_type=0, fs_name="", queue_num=4)
    data._init_distributed_settings(parse_ins_id=True, fleet_send_batch_size=9)
    data.set_filelist([write("1 x 1 5\n1 y 1 6\n")])
    data.load_into_memory()
    data.begin_pass()
    assert [batch["ins_id"] for batch in data] == [["x"], ["y"]]
    assert "merge_by_sid: False" in data.desc()
    with pytest.warns(UserWarning, match="'batchsize' is not a setting"):
        data.update_settings(batchsize=2)
    with pytest.raises(ValueError, match="merge_size is not supported"):
        data.init(merge_size=2)


def test_a_phase_that_is_set_before_the_load_reaches_the_wrapper():
    script = """
        import boxps
        data = boxps.DatasetFactory().create_dataset("BoxPSDataset")
        data.set_current_phase(0)
        box = boxps.BoxWrapper(2)
        data.init(use_var=[boxps.Slot("a")], filelist=[])
        data.load_into_memory()
        print(box.phase)
    """
    assert run_python(script) == "0\n"


@pytest.mark.parametrize("threads", [-1, 1, 2, 50])
def test_ids_and_contents_follow_their_records_on_any_number_of_threads(dataset, threads):
    count = 40_000
    text = "".join(f"1 id{n}\t1 {'é' * (1 + n % 9)} 1 {n + 1}\r\n" for n in range(count))
    settings = {"parse_ins_id": True, "parse_content": True, "thread_num": threads}
    data = dataset(boxps.BoxWrapper(0, threads=3), text, ["a"], **settings)
    assert column(data, "a") == [[n + 1] for n in range(count)]
    data.global_shuffle()
    numbers = [key - 1 for (key,) in column(data, "a")]
    assert numbers != sorted(numbers)
    assert texts(data, "ins_id") == [f"id{n}" for n in numbers]
    assert texts(data, "content") == ["é" * (1 + n % 9) for n in numbers]


def test_a_logkey_replaces_the_id_and_gives_way_to_declared_names(box, dataset):
    settings = {"parse_ins_id": True, "parse_content": True, "parse_logkey": True}
    data = dataset(box, f"1 id 1 c 1 {LOGKEY} 1 9\n", [Slot("rank", dense=1)], **settings)
    assert (texts(data, "ins_id"), texts(data, "content")) == ([LOGKEY], ["c"])
    assert (column(data, "rank"), column(data, "rank_")) == ([[9]], [[1]])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("2 x y", "the ins_id must have the count 1, not '2'"),
        ("1 x", "the line ends before its logkey"),
        ("1 x 1", "the line ends before its logkey"),
        (f"1 x 1 {LOGKEY}0 1 5", "is not 32 hexadecimal digits"),
        (f"1 x 1 {LOGKEY[:-1]}g 1 5", "is not 32 hexadecimal digits"),
        (f"1 \udcff 1 {LOGKEY} 1 5", r"the ins_id '\\xff' is not UTF-8"),
        (f"1 x 1 {LOGKEY} 2 5", "slot 'a': the count is 2"),
    ],
)
def test_a_bad_prefix_is_named_or_skipped_whole(box, dataset, line, message):
    good = f"1 x 1 {LOGKEY} 1 7\n"
    text = f"{good}{line}\n{good}".encode(errors="surrogateescape")
    settings = {"parse_ins_id": True, "parse_logkey": True}
    with pytest.raises(boxps.DataError, match=f"line 2.*{message}"):
        dataset(box, text, ["a"], **settings)
    data = dataset(box, text, ["a"], skip_bad_lines=True, **settings)
    assert (texts(data, "ins_id"), column(data, "cmatch")) == ([LOGKEY] * 2, [[222]] * 2)


def test_a_key_and_its_weight_are_dropped_together_or_not_at_all(box, dataset):
    text = "3 0.5 2 0 1 0 3 0 8 9 2 0 4\n1 0 1 3 1 0 1 5\n"
    data = dataset(box, text, WEIGHTED)
    expected = {"w": [[2, 0], []], "a": [[], [3]], "b": [[8, 9], []], "c": [[4], [5]]}
    assert {name: column(data, name) for name in expected} == expected
    assert column(dataset(box, text, WEIGHTED, drop_padding=False), "b") == [[0, 8, 9], [0]]
    with pytest.raises(boxps.DataError, match=r"line 1, slot 'b': it has 2 key\(s\), but 1 weight"):
        dataset(box, "1 0.5 0 2 8 9 0\n", WEIGHTED)
    with pytest.raises(ValueError, match="'a' must be a used float32 slot"):
        dataset(box, "", ["a", Slot("b", weight="a")])


def test_slot_ids_reach_the_rows_and_omitted_slots_do_not(box, dataset):
    box.initialize_gpu_and_load_model("", [6048, 12], ["b", "label"], "")
    data = dataset(box, "1 1 2 2 0 1 3\n", ["a", "b", "c"])
    assert box.table.stats()["reserved_rows"] == 2
    assert column(data, "b") == [[2]]
    train(box, data)
    rows = box.table.to_arrow().to_pydict()
    assert (rows["key"], rows["slot"]) == ([1, 3], [6048, 12])
    with pytest.raises(ValueError, match=r"2 id\(s\), but it needs one for each embedded slot: a$"):
        dataset(box, "", ["a", "b"])


def test_a_criteo_column_can_be_omitted(box, dataset):
    box.initialize_gpu_and_load_model(slot_omit_in_feedpass=["i1"])
    data = dataset(box, "1\t2\t3\n", [], format="criteo")
    assert (column(data, "i1"), data.load_report.keys) == ([[*boxps.hash_keys("i1", [2])]], 38)


def test_a_conf_file_replaces_the_config_until_the_first_load(box, dataset, write):
    conf = write("[optimizer]\nname = 'SGD'\nlearning_rate = 1")
    table = box.table
    data = dataset(box, "1 5 0\n", load=False)
    box.initialize_gpu_and_load_model(conf, [], [], "")
    data.load_into_memory()
    data.begin_pass()
    box.push(*data, np.ones((1, 2, 7)))
    data.end_pass()
    assert table.pull([5])[0, 2] == -1
    with pytest.raises(boxps.StateError, match="before the wrapper's first load"):
        box.initialize_gpu_and_load_model(write("seed = 1"), [], [], "")
    with pytest.raises(FileNotFoundError, match="somewhere"):
        box.initialize_gpu_and_load_model("", [], [], "somewhere")


def test_a_pipe_command_filters_each_file_and_never_sees_its_name(box, dataset, tmp_path):
    records = random_records(0, 60_000)
    path = tmp_path / "a $(touch made) b"
    path.write_text(multislot_text(records).replace(" ", ","))
    data = dataset(box, path, load=False, pipe_command="tr , ' ' | tee /dev/stderr")
    data.set_filelist([path, path])
    data.load_into_memory()
    assert column(data, "b") == [record[1] for record in records] * 2


@pytest.mark.parametrize("skip", [False, True])
def test_a_command_that_dies_is_reported_as_that(box, dataset, skip):
    command = "(head -c 11; echo out of luck >&2; exit 3) | cat"
    with pytest.raises(boxps.DataError, match=r"part-0: the pipe command failed .*3.*out of luck"):
        dataset(box, "1 5 1 6\n" * 2, pipe_command=command, skip_bad_lines=skip)


def test_a_command_waits_for_a_named_pipe_s_writer(box, dataset, pipe):
    data = dataset(box, pipe, load=False, pipe_command="rev")
    data.preload_into_memory()
    threading.Timer(0.1, pipe.write_text, ["0 5 1\n"]).start()
    data.wait_preload_done()
    data.begin_pass()
    assert [bags(batch["a"]) for batch in data] == [[[5]]]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_cancelled_load_ends_its_command(box, dataset, tmp_path):
    note = tmp_path / "pid"
    data = dataset(box, "", load=False, pipe_command=f"echo $$ > {note}; sleep 600 | cat")
    data.preload_into_memory()
    wait_until(lambda: note.exists() and note.read_text())
    shell = int(note.read_text())
    assert os.getpgid(shell) == shell
    data.release_memory()
    wait_until(lambda: not Path(f"/proc/{shell}").exists())


@pytest.mark.cpu_only
def test_a_refused_load_leaves_the_slots_that_a_model_is_saved_with(box, dataset, tmp_path):
    data = dataset(box, random_records(0, 5))
    data.begin_pass()
    data.set_use_var([Slot("other")])
    with pytest.raises(boxps.StateError):
        data.load_into_memory()
    data.end_pass()
    box.save(tmp_path / "model")
    assert _saving.open_commit(tmp_path / "model").notes["schema"]["embedded"] == ["a", "b"]


def test_a_copy_of_a_dataset_has_its_own_files_and_batch_size(box, dataset, write):
    data = dataset(box, [[[1], [2]]] * 6, batch_size=4, load=False)
    twin = copy.copy(data)
    twin.set_batch_size(1)
    twin.set_filelist([write("1 7 1 8\n" * 2)])
    for one, sizes in [(data, [4, 2]), (twin, [1, 1])]:
        one.load_into_memory()
        one.begin_pass()
        assert [len(batch) for batch in one] == sizes
        one.end_pass()
