"""What a newcomer gets wrong, and what the message then says."""

import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

import boxps
import boxps.torch
from boxps._cli import make_parser
from boxps.trainer import Job

JOB = "train {date}.csv --label click --dense price --out run --days"


@pytest.fixture(autouse=True)
def command(run, tmp_path, monkeypatch):
    """Runs a command line in a folder with the logs of 1, 3 and 4 January."""
    monkeypatch.chdir(tmp_path)
    for day in (1, 3, 4):
        Path(f"2026010{day}.csv").write_text("click,ad,price\n" + "1,hat,1.5\n0,cap,2.5\n" * 20)
    return lambda line: run(*shlex.split(line))


@pytest.mark.cpu_only
def test_every_option_has_a_line_of_help():
    commands = next(one.choices for one in make_parser()._actions if one.choices)
    helps = {(name, one.dest): one.help for name in commands for one in commands[name]._actions}
    assert [option for option, line in helps.items() if not line] == []


@pytest.mark.cpu_only
def test_the_first_screen_of_the_help_has_the_common_options(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    screen = command("train --help")[1].splitlines()[:24]
    flags = {line.split()[0] for line in screen if line.startswith("  --")}
    assert flags >= {"--label", "--dense", "--test", "--model", "--tune", "--out", "--days"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train a.csv --lable click", "train: error: --lable is not an option; is it --label?"),
        ("predict run a.csv --out=scores", "--out is not an option; is it --output?"),
        ("train a.csv --zigzag 3", "--zigzag is not an option (see boxps train --help)"),
        ("train a.csv --ignore a b", "unexpected arguments: b"),
        ("train job.toml", "a job file goes after --job"),
        ("train --job job.toml --days 2026-01-01", "--days: date must be written YYYYMMDD"),
        (f"{JOB} 20260101 --wait 5", "--wait needs --done-marker"),
        ("plan {date}.csv", "only by boxps train --days, so name a day"),
        ("predict 20260101.csv .", "name the model's folder first"),
    ],
)
def test_a_wrong_command_line_gets_one_line(command, line, message):
    status, _, error = command(line)
    assert (bool(status), len(error.splitlines())) == (True, 1)
    assert message in error


def test_a_job_file_takes_columns_as_the_command_line_does_and_guesses_at_a_typo(write):
    assert Job.from_toml(write("files = 'a,b'\nignore = 'id, time'")).ignore == ["id", "time"]
    with pytest.raises(ValueError, match="is it 'memory_limit'"):
        Job.from_toml(write("files = 'a'\nmemory_limt = '1G'"))


def test_a_run_says_once_what_it_takes_each_column_for(command):
    error = command("train 20260101.csv --label click --pass-rows 20")[2]
    assert error.count("categories: 'ad', 'price'; dense: none\n") == 1


def test_a_changed_setting_is_sent_to_init_only_if_that_would_work(command):
    command(f"{JOB} 20260101")
    assert command(f"{JOB} 20260101 --model fm")[2].endswith("name a new --out\n")
    assert "with --init" in command(f"{JOB} 20260101 --pass-rows 7")[2]


def test_a_lost_day_stops_the_job_only_until_it_is_left_out(command):
    status, _, error = command(f"{JOB} 20260101..20260103")
    assert (status, "leave it out with --skip DAY" in error) == (1, True)
    assert command(f"{JOB} 20260103")[0] == 0
    status, out, error = command(f"{JOB} 20260101..20260104")
    assert (status, "train: 120 records" in out) == (0, True)
    assert "warning: day 20260102 was left out" in error
    assert "with those of a day after 20260104" in command(f"{JOB} 20260102")[2]


def test_a_day_before_the_first_is_refused_even_in_the_middle_of_a_day(command):
    advice = "start --days at 20260103"
    with Path("20260103.csv").open("a") as file:
        file.write("bad\n")
    assert "line 42" in command(f"{JOB} 20260103 --pass-rows 10")[2]
    assert advice in command(f"{JOB} 20260102..20260104 --pass-rows 10")[2]
    assert command(f"{JOB} 20260103 --pass-rows 10 --skip-bad-lines")[0] == 0
    assert advice in command(f"{JOB} 20260102..20260104 --pass-rows 10")[2]


def test_a_test_on_training_files_is_called_what_it_is(command):
    assert "trained on too" not in command("train 20260101.csv --label click --test *3.csv")[1]
    out = command("train *.csv --label click --test ./20260103.csv")[1]
    assert "20260103.csv was trained on too" in out


def test_each_wrong_way_to_undo_a_day_names_the_rollback_that_works(command):
    job = f"{JOB} 20260101..20260104 --keep-days 5 --skip 20260102"
    command(job)
    assert "--resume-from" not in command(job)[2]
    assert "add --resume-from 20260101" in command(f"{JOB} 20260101")[2]
    way_back = "go back with --resume-from 20260101"
    assert way_back in command(f"{job} --skip 20260103")[2]
    Path("20260103.csv").write_text("click,ad,price\n" + "1,hat,1.5\n0,cap,2.5\n" * 5)
    assert way_back in command(job)[2]
    status, out, error = command(f"{job} --resume-from 20260101")
    assert (status, "train: 90 records" in out, "go back" in error) == (0, True, False)


def test_a_wrong_folder_or_key_is_explained(command):
    command(f"{JOB} 20260101")
    assert "a run's --out" in command("predict run/serving/20260101/base 20260103.csv")[2]
    assert "'price' is not a slot of keys; those are: ad" in command("inspect run --key price=1")[2]
    assert "for ad=scarf" in command("inspect run --key ad=scarf")[2]


def test_a_client_takes_records_as_dicts_and_refuses_a_lone_one(command):
    command(f"{JOB} 20260101")
    with boxps.Server.create_local_server("run") as server, boxps.Client(server.target) as client:
        expected = client.predict({"ad": ["hat", "cap"], "price": [None, 2.5]})
        records = [{"ad": "hat"}, {"ad": "cap", "price": 2.5}]
        np.testing.assert_array_equal(client.predict(records), expected)
        for take in (client.predict, boxps.BoxPSDataset().set_arrow):
            with pytest.raises(TypeError, match="'ad' must be a list"):
                take({"ad": "hat", "price": "1.5"})


def test_a_client_takes_ids_of_any_size_and_among_text(command):
    ids = [2**64 - 1, -7, "hat", ""]
    lines = (f"{int(n < 2)},{ad},1\n" * (10 + 10 * n) for n, ad in enumerate(ids))
    Path("20260101.csv").write_text("click,ad,price\n" + "".join(lines))
    command(f"{JOB} 20260101")
    with boxps.Server.create_local_server("run") as server, boxps.Client(server.target) as client:

        def predict(ads):
            return client.predict([{"ad": ad, "price": 1} for ad in ads]).tolist()

        expected = predict(map(str, ids))
        assert len({*expected, *predict(["unseen"])}) == 5
        assert predict([*ids[:3], float("nan")]) == predict([ad] for ad in ids) == expected
        assert (predict(ids[:1]), predict([])) == (expected[:1], [])
        with pytest.raises(boxps.DataError, match="column 'ad'"):
            predict(["hat", 1.5])


def test_a_dict_of_columns_takes_keys_of_any_size(box):
    data = boxps.BoxPSDataset(box)
    keys = [[2**64 - 1, 7], [2**63]]
    data.set_arrow({"label": [1, 0], "ad": keys})
    data.init(keys=["ad"], batch_size=2)
    found = [batch["ad"].values.tolist() for _ in data.passes(2) for batch in data]
    assert found == [keys[0] + keys[1]]


def test_the_networks_and_slot_importance_find_the_datasets_label(box):
    data = boxps.BoxPSDataset(box)
    data.init(filelist=["20260101.csv"], label="click", dense=["price"], batch_size=40)
    for network in (boxps.torch.DeepFM, boxps.torch.DCN):
        model = network(data)
        for _ in data.passes(100):
            assert boxps.infer_from_dataset(model, data).loss > 0
            assert [slot.name for slot in boxps.slot_importance(model, data)] == ["ad"]


def test_a_network_counts_clicks_whatever_the_label_is_named(box):
    data = boxps.BoxPSDataset(box)
    embedding = boxps.torch.Embedding(box)
    data.init(filelist=["20260101.csv"], label="click", dense=["price"], batch_size=40)
    for _ in data.passes(100):
        boxps.train_from_dataset(lambda batch: embedding(batch).mean(), data)
    counts = box.table.pull(boxps.hash_keys("ad", ["hat", "cap"]))[:, :2]
    assert counts.tolist() == [[20, 20], [20, 0]]


def test_load_state_asks_for_the_tensors_of_what_was_saved():
    with pytest.raises(TypeError, match=r"box\.load\(dir\)\.tensors"):
        boxps.torch.load_state(boxps.Saved({}, {}), torch.nn.Linear(1, 1))
