import ctypes.util
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

import boxps
import warm_python

LINES = "".join(f"{n % 2}\t{n % 7}" + "\t" * 13 + f"{n % 4}\n" for n in range(400))


@pytest.fixture
def train(run):
    def train_to_json(*arguments):
        status, out, _ = run("train", *arguments, "--format", "criteo", "--json")
        assert status == 0
        return json.loads(out)

    return train_to_json


@pytest.mark.heavy
@pytest.mark.parametrize(
    "model", ["deepfm", *(pytest.param(m, marks=pytest.mark.long) for m in ("dnn", "dcn"))]
)
def test_the_networks_learn_real_clicks(train, criteo, model):
    assert train(*criteo, "--model", model)["test_auc"] >= 0.745


@pytest.mark.parametrize("model", ["lr", "fm"])
@pytest.mark.heavy
def test_real_clicks_are_learned_alike_on_any_number_of_threads(train, criteo, model):
    reports = [train(*criteo, "--model", model, "--threads", threads) for threads in (1, 2, 7)]
    assert len({(report["fingerprint"], report["test_auc"]) for report in reports}) == 1
    assert reports[0]["rows"] == 30_157
    assert reports[0]["test_auc"] >= 0.750
    assert reports[0]["test_logloss"] <= 0.500


@pytest.mark.heavy
@pytest.mark.parametrize(
    "model", ["fm", *(pytest.param(m, marks=pytest.mark.long) for m in ("dcn", "dnn", "deepfm"))]
)
def test_the_demo_says_that_it_is_synthetic_and_its_model_learns_the_pairs(run, model):
    status, out, err = run("demo", "--json", *([] if model == "fm" else ["--model", model]))
    report = json.loads(out)
    assert (status, "synthetic" in err) == (0, True)
    assert report[f"{model}_test_auc"] >= report["lr_test_auc"] + 0.01 > 0.6
    assert len({score for score in report["served_predictions"] if 0 < score < 1}) == 3
    (over_http,) = json.loads(err.splitlines()[-1])["predictions"]
    assert over_http == pytest.approx(report["served_predictions"][0], abs=1e-6)


def test_each_pass_gets_a_line_and_no_bar_is_drawn_off_a_terminal(run, write):
    path = write(LINES)
    status, out, err = run("train", path, "--test", path, "--format", "criteo", "--pass-rows", 150)
    assert [line.split(",")[0] for line in err.splitlines()] == [
        "pass 1: 150 records",
        "pass 2: 150 records",
        "pass 3: 100 records",
    ]
    assert (status, "test:  400 records, AUC 1.0000" in out) == (0, True)


def test_a_terminal_gets_a_progress_bar(write):
    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "boxps", "train", write(LINES), "--format", "criteo", "--json"]
    environment = os.environ | {"TERM": "xterm"}
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=terminal, env=environment)
    shown = os.read(reader, 1 << 16).decode(errors="replace")
    os.close(reader)
    os.close(terminal)
    assert ("training" in shown, "pass 1" in shown) == (True, True)
    assert json.loads(done.stdout)["test_auc"] is None


@pytest.mark.cpu_only
def test_a_reader_that_has_left_ends_a_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "boxps", "doctor"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_globs_and_repeated_tests_and_split_files(train, write, tmp_path):
    half = len(LINES) // 2
    first, _ = write(LINES[:half]), write(LINES[half:])
    split = train(tmp_path / "part-*", "--test", tmp_path / "part-?", "--test", first)
    assert (split["rows"], split["test_rows"]) == (400, 600)
    assert split["fingerprint"] == train(write(LINES))["fingerprint"]
    assert split["fingerprint"] != train(write(LINES), "--batch-size", 7)["fingerprint"]


def test_bad_lines_can_be_skipped_and_are_counted(train, write):
    report = train(write(f"header\n{LINES}oops\n"), "--skip-bad-lines")
    assert (report["rows"], report["skipped_lines"]) == (400, 2)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (LINES + "1\tx\n", [], "line 401, slot 'i1': 'x' is not an integer"),
        (LINES.encode("utf-16"), [], "UTF-8"),
        ("", [], "no records"),
        (LINES, ["--test", "absent.tsv"], "absent.tsv: No such file"),
        (LINES, ["--device", "abacus"], "abacus"),
        (LINES, ["--threads", "0"], "--threads"),
        (LINES, ["--memory-limit", "lots"], "--memory-limit: must be such as 500M or 8G"),
        (LINES, ["--seed", "-1"], "seed"),
        (LINES, ["--batch-size", "9" * 30], "batch_size"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_gives_one_message_and_a_failing_status(run, write, content, options, message):
    status, out, err = run("train", write(content), "--format", "criteo", *options)
    assert status != 0
    assert (out, "pass 1" in err) == ("", False)
    assert message in err.splitlines()[-1]


@pytest.mark.cpu_only
def test_without_a_driver_cuda_is_an_error_and_the_doctor_says_why(run, write):
    report = json.loads(run("doctor", "--json")[1])
    assert (report["version"], report["threads"] > 0) == (boxps.__version__, True)
    if ctypes.util.find_library("cuda"):
        pytest.skip("this machine has a driver")
    status, out, err = run("train", write(LINES), "--format", "criteo", "--device", "cuda")
    assert (status, out, "there is no NVIDIA driver" in err) == (1, "", True)
    assert f"SIMD {report['simd']}" in (out := run("doctor")[1])
    assert "driver: there is no NVIDIA driver" in out


@pytest.mark.cpu_only
def test_the_gpu_benchmark_runs():
    script = Path(__file__).parents[2] / "benches" / "gpu.py"
    options = ["--device", "cpu", "--records", "64", "--batch-sizes", "32", "--vocabulary", "999"]
    figures = json.loads(subprocess.check_output([warm_python.executable(), script, *options]))
    assert figures["zipf, batch 32"]["step_over_embedding_bag"] > 0
