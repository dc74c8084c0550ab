"""Saved models behind `boxps serve`, while new versions appear."""

import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow.csv
import pytest

import boxps
from boxps import Client, Server
from boxps.trainer import Job, run_job
from helpers import free_addresses, push, sgd_box, wait_until

pytestmark = pytest.mark.cpu_only

KEYS = np.arange(3000)


@pytest.fixture
def serve():
    """Starts a process for one task of the cluster, and waits until it listens."""

    def start(folder, cluster, task=0, **variables):
        command = [sys.executable, "-m", "boxps", "serve", folder, "--poll", "0.02"]
        command += ["--cluster", ",".join(cluster), "--task", str(task)]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | variables)
        stack.enter_context(process)
        stack.callback(process.kill)
        assert process.stdout.readline().decode() == f"grpc://{cluster[task]}\n"
        return process

    with ExitStack() as stack:
        yield start


@pytest.fixture
def watch():
    def start(folder):
        server = stack.enter_context(Server.create_local_server(folder, poll_seconds=0.01))
        return stack.enter_context(Client(server.target))

    with ExitStack() as stack:
        yield start


def version_of(folder):
    return boxps._saving.open_commit(folder).manifest["id"]


def await_version(client, folder):
    wait_until(lambda: client.status()["version"] == version_of(folder))


@pytest.mark.parametrize("kind", ["model", "base"])
def test_two_processes_serve_a_partition_each_and_equal_the_table(box, serve, tmp_path, kind):
    push(box, KEYS)
    box.save_base(tmp_path / "model", tmp_path / "base")
    cluster = free_addresses(2)
    processes = [serve(tmp_path / kind, cluster, task, BOXPS_TOKEN="t") for task in (0, 1)]
    with Client({"ps": cluster}, token="t") as client:
        assert (client.pull(np.arange(4000)) == box.table.pull(np.arange(4000))).all()
        sizes = [task["keys"] for task in client.status()["tasks"]]
        assert (sum(sizes), min(sizes) > 1400) == (3000, True)
        with pytest.raises(boxps.StateError, match="read-only"):
            client.push([1], np.ones((1, 5)))
        with pytest.raises(boxps.StateError, match="no graph"):
            client.predict({"a": [1]})
    with Client(cluster) as client, pytest.raises(PermissionError):
        client.pull([1])
    for process in processes:
        process.terminate()
    assert [process.wait() for process in processes] == [0, 0]


def test_a_killed_server_is_an_error_until_it_is_back(box, serve, tmp_path):
    push(box, KEYS)
    box.save(tmp_path)
    process = serve(tmp_path, cluster := free_addresses(1))
    with Client(cluster, timeout=0.5) as client:
        client.pull([1])
        process.kill()
        process.wait()
        with pytest.raises((ConnectionError, TimeoutError), match=cluster[0]):
            client.pull([1])
        serve(tmp_path, cluster)
        assert (client.pull(KEYS) == box.table.pull(KEYS)).all()


def test_swaps_under_load_fail_no_read_mix_none_and_take_no_more_memory(serve, tmp_path):
    def publish(number):
        """Every key then has the version's number as its shows."""
        box.table.push(keys, np.ones((len(keys), 33)))
        folder = tmp_path / "exports" / str(number)
        box.save_delta(folder) if number % 2 == 0 else box.save_base(tmp_path / "model", folder)
        return folder

    def read(seed):
        seen = {}
        random = np.random.default_rng(seed)
        with Client(cluster, timeout=60) as client:
            while not is_done.wait(0.002):
                rows, version = client.pull_versioned(random.choice(keys, 2000))
                (shows,) = np.unique(rows[:, 0])
                assert seen.setdefault(version, shows) == shows
        return seen

    def resident():
        pages = [int(Path(f"/proc/{one.pid}/statm").read_text().split()[1]) for one in processes]
        return sum(pages) * os.sysconf("SC_PAGE_SIZE")

    box = sgd_box(32)
    keys = np.arange(100_000)
    is_done = threading.Event()
    sizes = []
    versions = {version_of(publish(1)): 1}
    cluster = free_addresses(2)
    processes = [serve(tmp_path / "exports", cluster, task) for task in (0, 1)]
    with ThreadPoolExecutor(4) as pool, Client(cluster) as client:
        readers = [pool.submit(read, seed) for seed in range(4)]
        try:
            for number in range(2, 22):
                await_version(client, folder := publish(number))
                versions[version_of(folder)] = number
                sizes.append(resident())
        finally:
            is_done.set()
        assert client.status()["faults"] == []
    for seen in (reader.result() for reader in readers):
        assert seen.items() <= versions.items()
        assert len(seen) > 5
    # A version takes 18 MB.
    assert min(sizes[-4:]) < max(sizes[4:8]) + 18e6


@pytest.mark.parametrize("pattern", ["*.rows", "manifest*"])
@pytest.mark.parametrize("kind", ["delta", "base"])
def test_a_bad_export_is_reported_and_taken_once_it_is_mended(
    box, watch, tmp_path, caplog, kind, pattern
):
    push(box, KEYS)
    box.save_base(tmp_path / "model", tmp_path / "served/1")
    push(box, [5])
    box.save_delta(tmp_path / "served/2")
    client = watch(tmp_path / "served")
    before = box.table.pull(KEYS)
    new = tmp_path / "new"
    push(box, KEYS[::2])
    box.save_delta(new) if kind == "delta" else box.save_base(tmp_path / "model", new)
    file = next(new.glob(pattern))
    file.write_bytes((intact := file.read_bytes())[:-9] + b"?" * 9)
    new = new.rename(tmp_path / "served/3")
    wait_until(lambda: client.status()["faults"])
    assert f"3/{file.name}" in client.status()["faults"][0]
    assert (client.pull(KEYS) == before).all()
    (tmp_path / "mended").write_bytes(intact)
    (tmp_path / "mended").rename(new / file.name)
    await_version(client, new)
    assert (client.pull(KEYS) == box.table.pull(KEYS)).all()
    wait_until(lambda: not client.status()["faults"])
    assert (client.status()["counters"]["refused"], file.name in caplog.text) == (1, True)


def test_a_gap_is_reported_and_one_folder_may_have_every_export(box, watch, tmp_path):
    push(box, KEYS)
    box.save_base(tmp_path / "model", served := tmp_path / "served")
    client = watch(served)
    for number in range(8):
        push(box, [number])
        box.save_delta(served) if number % 2 else box.save_base(tmp_path / "model", served)
        await_version(client, served)
    for folder in (tmp_path / "lost", served / "later"):
        push(box, [9])
        box.save_delta(folder)
    wait_until(lambda: client.status()["faults"])
    assert "is missing" in client.status()["faults"][0]
    (tmp_path / "lost").rename(served / "found")
    await_version(client, served / "later")
    for folder in (tmp_path / "absent", served / "later"):
        with pytest.raises((FileNotFoundError, boxps.CheckpointError), match=folder.name):
            watch(folder)


def test_cleared_deltas_forks_and_older_bases(box, watch, tmp_path):
    def publish(name, is_base=False):
        push(box, [1], seed=int(name))
        folder = tmp_path / "e/serving" / name
        box.save_base(tmp_path / name, folder) if is_base else box.save_delta(folder)
        return folder

    push(box, KEYS)
    first = publish("1", is_base=True)
    client = watch(tmp_path / "e")
    for name in "23":
        await_version(client, folder := publish(name))
        shutil.rmtree(folder)
    assert (client.pull([1])[0, 0], client.status()["counters"]["swaps"]) == (4, 0)
    await_version(client, publish("4"))
    box.load(tmp_path / "1")
    await_version(client, publish("5"))
    assert (client.pull(KEYS) == box.table.pull(KEYS)).all()

    sound, damaged = publish("6", is_base=True), publish("7", is_base=True)
    await_version(client, damaged)
    next(damaged.glob("*.rows")).write_bytes(b"")
    restarted = watch(tmp_path / "e").status()
    assert (restarted["version"], len(restarted["faults"])) == (version_of(sound), 1)
    boxps.BoxWrapper(4).save_base(tmp_path / "other", first.with_name("8"))
    wait_until(lambda: client.status()["faults"])
    assert "older than the one served" in client.status()["faults"][0]
    assert client.status()["version"] == version_of(damaged)


def clicks(seed, count=600):
    random = np.random.default_rng(seed)
    rows = zip(*(random.integers(0, most, count) for most in (9, 400, 50)), strict=True)
    return "label,item,user,price\n" + "".join(
        f"{int(a > 5)},i{a},{b},{c / 7}\n" for a, b, c in rows
    )


@pytest.mark.parametrize("model", ["lr", "fm"])
def test_a_served_run_follows_its_job_and_predicts_as_it_does(
    run, watch, tmp_path, monkeypatch, model
):
    def train(days, **more):
        settings = {"dense": ["price"], "model": model, "pass_rows": 200, "config": config}
        run_job(Job(["{date}.csv"], days=f"20260101..{days}", out="run", **settings, **more))

    def check(export):
        await_version(client, Path("run/serving", export))
        expected = np.array(run("predict", "run", "new.csv")[1].split(), np.float32)
        assert client.predict(records).tolist() == expected.tolist()

    monkeypatch.chdir(tmp_path)
    config = {"embedx_threshold": 0.25, "keep_checkpoints": 9}
    for seed, name in enumerate(["new", "20260101", "20260102"]):
        Path(f"{name}.csv").write_text(clicks(seed))
    records = pyarrow.csv.read_csv("new.csv").drop_columns("label")
    train("20260101")
    client = watch("run")
    check("20260101/base")
    Path("20260102.csv").write_text(clicks(2) + "bad\n" + "0,i1,1,1\n")
    with pytest.raises(boxps.DataError):
        train("20260102")
    check("20260102/delta-0003")
    train("20260101", resume_from=2)
    check("20260101/base")
    assert client.predict(records[:0]).shape == (0,)
    with pytest.raises(boxps.DataError, match="no column 'price'") as caught:
        client.predict(records.drop_columns("price"))
    assert caught.value.slot == "price"


def test_a_checkpoint_of_multislot_text_predicts_from_its_keys(run, watch, write, tmp_path):
    path = write(f"1 1 2 7 {2**64 - 1}\n1 0 1 8\n" * 50)
    slots = [boxps.Slot("label", dense=1), boxps.Slot("item")]
    out = tmp_path / "run"
    run_job(Job([path], slots=slots, model="fm", out=out))
    client = watch(out)
    run_job(Job([path, path], slots=slots, model="fm", out=out))
    await_version(client, out)
    expected = np.array(
        run("predict", out, write(f"2 7 {2**64 - 1}\n1 8\n1 9\n"))[1].split(), np.float32
    )
    assert client.predict({"item": [[7, -1], [8], [9]]}).tolist() == expected.tolist()
    shutil.rmtree(out)
    assert client.pull([8])[0, 0] == 100
