"""One suite for every kind of folder: each request fails in turn, or meets a second writer.

`pytest -s` shows how many faults were injected. The long profile leaves none out.
"""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product

import pytest

import boxps
import stores
from boxps.trainer import Job, Trainer, run_job
from helpers import key_of, push
from stores import local
from stores.requests import FAULTS

pytestmark = pytest.mark.cpu_only


def wrapper(keep=2):
    return boxps.BoxWrapper(4, threads=1, config=boxps.Config(keep_checkpoints=keep))


def commits(store, disk, folder="run", box=None):
    """Loads every commit that the folder lists, and returns their fingerprints by number."""
    contents, box, found = store.contents(folder), box or wrapper(), {}
    stores.fill(disk, "copy", contents)
    for name in sorted(name for name in contents if name.startswith("manifest-")):
        box.load(disk.url("copy"), commit=int(name[9:17]))
        found[int(name[9:17])] = box.table.fingerprint()
    return found


def unused_files(contents):
    manifests = [text for name, text in contents.items() if name.startswith("manifest-")]
    data = [name for name in contents if name[0].isdigit()]
    return [name for name in data if not any(name.encode() in text for text in manifests)]


class History:
    """Earlier commits. The save after the fourth builds on one, and frees the files of another."""

    def __init__(self, disk, count, keep=2):
        self._disk, self._count, self._keep, box = disk, count, keep, wrapper(keep)
        for number in range(count):
            push(box, range(100 if number < 3 else 10), seed=number)
            box.save(disk.url("history"), tensors={"w": [number]})
        self.contents, self.commits = disk.contents("history"), commits(disk, disk, "history")

    def writer(self, seed, is_resumed=True):
        box = wrapper(self._keep)
        if self._count and is_resumed:
            box.load(self._disk.url("history"))
        push(box, range(90, 110), seed=seed)
        return box


def saves(box, url):
    try:
        box.save(url)
    except boxps.CheckpointError:
        return False
    return True


@pytest.mark.parametrize("earlier", [0, 4])
def test_the_last_commit_loads_whichever_request_of_a_save_fails(store, disk, sample, earlier):
    history, url = History(disk, earlier), store.url("run")
    stores.fill(store, "run", history.contents)
    with store.requests.watched() as log:
        history.writer(7).save(url)
    assert {"list", "write", "rename"} <= {operation for operation, _ in log}
    assert not earlier or history.contents.keys() - store.contents("run") > {
        "manifest-00000003.json"
    }
    cases, failures = sample(product(FAULTS, range(len(log))), 16), 0
    for fault, at in cases:
        stores.fill(store, "run", history.contents)
        box, case = history.writer(7), (fault, at, log[at])
        with store.requests.failing(fault, at):
            is_saved = saves(box, url)
        found, new = commits(store, disk), {earlier + 1: box.table.fingerprint()}
        assert found.items() <= (history.commits | new).items(), case
        assert not earlier or earlier in found, case
        assert not is_saved or earlier + 1 in found, case
        failures += not is_saved
        if not is_saved:
            push(box, [5, 500])
            box.save(url)
            assert max(commits(store, disk).items())[1] == box.table.fingerprint(), case
    assert failures >= len(cases) / 10
    print(f"\n{store.kind}: {len(cases)} faults in the {len(log)} requests of a save")


def test_a_load_never_passes_over_the_latest_commit(store, disk, sample):
    history, url = History(disk, 4), store.url("run")
    stores.fill(store, "run", history.contents)
    with store.requests.watched() as log:
        wrapper().load(url)
    cases = sample(product(["refused", "refused twice"], range(len(log))), 12)
    for fault, at in cases:
        box, message = wrapper(), ""
        expected = box.table.fingerprint()
        with store.requests.failing(fault, at):
            try:
                box.load(url)
                expected = history.commits[4]
            except (boxps.CheckpointError, OSError) as error:
                message = str(error)
        assert box.table.fingerprint() == expected, (fault, log[at])
        assert not any(words in message for words in ("No such", "no saved", "missing")), log[at]
    print(f"\n{store.kind}: {len(cases)} faults in the {len(log)} requests of a load")


def test_a_daily_job_ends_the_same_whichever_request_fails(store, disk, sample):
    logs = {
        f"{day}/hour={hour}/a.csv": b"label,a\n"
        + "".join(f"{n % 3 // 2},{n * (hour + day) % 31}\n" for n in range(40)).encode()
        for day, hour in product((20260101, 20260102), (1, 2))
    }
    stores.fill(store, "logs", logs)
    box = Trainer("lr", threads=1).box

    def train(days):
        settings = {"model": "lr", "threads": 1, "config": {"keep_checkpoints": 1}}
        run_job(Job([store.url("logs/{date}")], days=days, out=store.url("run"), **settings))

    def outcome():
        contents = store.contents("run")
        exports = {
            name.rpartition("/")[0]: json.loads(text)["commit"]["id"]
            for name, text in sorted(contents.items())
            if name.startswith("serving/") and "/manifest-" in name
        }
        lines = b"".join(text for name, text in contents.items() if name.endswith(".jsonl"))
        figures = sorted(
            (one["pass"], one.get("day", 0)) for one in map(json.loads, lines.splitlines())
        )
        model = max(commits(store, disk, box=box).items())[1]
        tables = {
            name: boxps.ServingTable(disk.url(f"copy/{name}")) for name in exports if "base" in name
        }
        return model, exports, figures, {name: len(table) for name, table in tables.items()}

    store.clear("run")
    train("20260101")
    first_day = store.contents("run")
    with store.requests.watched() as log:
        train("20260102")
    expected, cases = outcome(), sample(product(FAULTS, range(len(log))), 3)
    for fault, at in cases:
        stores.fill(store, "run", first_day)
        with store.requests.failing(fault, at), suppress(boxps.CheckpointError, OSError):
            train("20260102")
        assert commits(store, disk, box=box), (fault, at, log[at])
        train("20260102")
        assert outcome() == expected, (fault, at, log[at])
    print(f"\n{store.kind}: {len(cases)} faults in the {len(log)} requests of a day")


def test_forgetting_can_be_repeated_whichever_request_fails(store, disk, run, sample):
    def train(days, out):
        logs = [disk.url("{date}.csv")]
        return run_job(Job(logs, model="lr", threads=1, days=days, out=out, keep_days=2))

    def copy():
        stores.fill(disk, "copy", store.contents("run"))
        return disk.url("copy")

    for day, last in ((20260101, "gone"), (20260102, "x")):
        disk.put(f"{day}.csv", f"label,a\n1,x\n0,y\n1,{last}\n".encode())
    train("20260101", disk.url("start"))
    start, key = disk.contents("start"), key_of("a", "gone")
    command = ("forget", store.url("run"), "--key", "a=gone")
    stores.fill(store, "run", start)
    with store.requests.watched() as log:
        assert run(*command)[0] == 0
    expected = train("20260101..20260102", copy()).trainer.box.table.fingerprint()
    changes = [n for n, (kind, _) in enumerate(log) if kind in ("write", "rename", "remove")]
    cases = sample(product(FAULTS, range(changes[0], len(log))), 5)
    for fault, at in cases:
        case = (fault, at, log[at])
        stores.fill(store, "run", start)
        with store.requests.failing(fault, at):
            status = run(*command)[0]
        assert run("inspect", copy(), "--verify")[0] == 0, case
        # The job can go on from there too, and its next delta has its parent.
        train("20260101..20260102", copy())
        serving = boxps.ServingTable(disk.url("copy/serving/20260101/base"))
        assert serving.apply(disk.url("copy/serving/20260102/delta-0001")), case
        assert status == 0 or run(*command)[0] == 0, case
        left = store.contents("run")
        assert not any(key.to_bytes(8, "little") in data for data in left.values()), case
        assert train("20260101..20260102", copy()).trainer.box.table.fingerprint() == expected, case
    print(f"\n{store.kind}: {len(cases)} faults in the {len(log)} requests of a forgetting")


@pytest.mark.parametrize("is_resumed", [True, False], ids=["builds on it", "starts afresh"])
def test_a_second_writer_that_comes_at_any_request_spoils_nothing(store, disk, sample, is_resumed):
    # With one commit kept, each save deletes what the other may be building on.
    history, url = History(disk, 4, keep=1), store.url("run")
    stores.fill(store, "run", history.contents)
    with store.requests.watched() as log:
        history.writer(1, not is_resumed).save(url)
    # A lock is taken under a mutex, which a save in the same process would wait for.
    start = max([n + 2 for n, (operation, _) in enumerate(log[:20]) if operation == "lock"] or [0])
    stop = len(log) - (3 if start else 0)
    for at in sample(range(start, stop), 8):
        stores.fill(store, "run", history.contents)
        first, second, saved = history.writer(1, not is_resumed), history.writer(2, is_resumed), []

        def interrupt(number, *_, at=at, second=second, saved=saved):
            if number == at and saves(second, url):
                saved.append(second)

        with store.requests.watched(interrupt):
            saved += [first] * saves(first, url)
        number, latest = max(commits(store, disk).items())
        # The first may be told of a failure, if its commit is retired before it has seen it.
        assert number >= 4 + len(saved) > 4, log[at]
        assert latest in [box.table.fingerprint() for box in saved], log[at]
        assert store.kind != "local" or saved == [first]


def test_of_two_writers_in_step_exactly_one_commits(store, disk):
    if store.kind == "local":
        pytest.skip("the lock refuses the second at once")
    history, url = History(disk, 4), store.url("run")
    stores.fill(store, "run", history.contents)
    boxes, waits, staged = [history.writer(1), history.writer(2)], {}, set()

    def meet(step):
        """The first to get here waits for the other, unless that will never come."""
        if waits.setdefault(step, mine := threading.Event()) is mine:
            mine.wait(2)
        waits[step].set()

    def keep_in_step(_, kind, path):
        if kind == "write" and path.endswith(".rows"):
            meet("both have begun")
        elif kind == "write" and path.endswith(".tmp"):
            staged.add(path)
        elif kind == "list" and staged:
            meet("both have staged")
        elif kind == "remove" and path in staged:
            meet("each removes the other's")

    with store.requests.watched(keep_in_step), ThreadPoolExecutor() as pool:
        outcomes = list(pool.map(saves, boxes, [url] * 2))
    assert sorted(outcomes) == [False, True]
    winner = boxes[outcomes.index(True)]
    assert max(commits(store, disk).items()) == (5, winner.table.fingerprint())
    winner.save(url)
    assert unused_files(store.contents("run")) == []


def test_a_writer_that_died_before_its_commit_blocks_nobody(store, disk):
    history, url = History(disk, 4), store.url("run")
    left = {f"00000005-{'0' * 16}-{name}": b"x" for name in ("0.rows", "1.tmp")}
    stores.fill(store, "run", history.contents | left)
    box = history.writer(1)
    box.save(url)
    assert max(commits(store, disk).items()) == (5, box.table.fingerprint())
    # Without a lock they may be those of a writer that is alive, until the commit after.
    assert (unused_files(store.contents("run")) == []) == (store.kind == "local")
    box.save(url)
    assert unused_files(store.contents("run")) == []


def test_a_job_commits_nothing_once_another_has_committed_to_its_folder(store, write, sample):
    if store.kind == "local":
        pytest.skip("the lock refuses the second at once")
    file = write("label,a\n" + "1,x\n0,y\n" * 30, ".csv")
    job = Job([file], model="lr", threads=1, pass_rows=20, out=store.url("run"))

    def manifests():
        return {name: text for name, text in store.contents("run").items() if "manifest" in name}

    store.clear("run")
    with store.requests.watched() as log:
        run_job(job)
    commits = [n for n, (kind, path) in enumerate(log) if kind == "rename" and "manifest" in path]
    for at in sample([n for n in range(commits[0], commits[1]) if log[n][0] == "list"], 4):
        store.clear("run")
        left = []

        def interrupt(number, *_, at=at, left=left):
            if number == at:
                run_job(job)
                left.append(manifests())

        refused = pytest.raises(boxps.CheckpointError, match="another process is writing")
        with store.requests.watched(interrupt), refused:
            run_job(job)
        assert left == [manifests()], log[at]


@pytest.mark.parametrize("export", ["delta-0002", "base"])
def test_a_second_daily_job_that_is_overtaken_takes_no_export_away(store, write, sample, export):
    """It starts between an export and its checkpoint, and then waits before one of its requests."""
    if store.kind == "local":
        pytest.skip("the lock refuses the second at once")
    file = write("label,a\n" + "1,x\n0,y\n" * 20, ".20260101.csv")
    logs = [str(file).replace("20260101", "{date}")]
    job = Job(logs, model="lr", threads=1, days="20260101", pass_rows=20, out=store.url("run"))
    number, states = {"delta-0002": 2, "base": 3}[export], []

    def keep_state(_, kind, path):
        if kind == "write" and path.startswith(f"run/{number:08}-") and not states:
            states.append(store.contents("run"))

    store.clear("run")
    with store.requests.watched(keep_state):
        run_job(job)
    finished = {name: text for name, text in store.contents("run").items() if "/." not in name}
    served = {name for name in finished if name.startswith("serving/")}
    stores.fill(store, "run", states[0])
    with store.requests.watched() as log:
        run_job(job)
    last = next(n for n, (kind, path) in enumerate(log) if path.startswith(f"run/{number:08}-"))
    for at in sample(range(last, 0, -1), 3):
        stores.fill(store, "run", states[0])

        def let_the_first_finish(request, *_, at=at):
            for name in finished.keys() - states[0].keys() if request == at else ():
                store.put(f"run/{name}", finished[name])

        with store.requests.watched(let_the_first_finish), suppress(boxps.CheckpointError):
            run_job(job)
        assert served <= store.contents("run").keys(), (at, log[at])


def test_a_save_notices_a_rival_s_manifest_that_lands_just_after_its_own(store, disk):
    if store.kind == "local":
        pytest.skip("the lock refuses the second at once")
    history, name = History(disk, 4), "manifest-00000005.json"
    stores.fill(disk, "rival", history.contents)
    history.writer(2).save(disk.url("rival"))
    rival = disk.contents("rival")
    text = rival.pop(name)
    stores.fill(store, "run", history.contents | rival | {f"00000005-{'0' * 16}-9.tmp": text})
    copy = threading.Timer(0.1, store.put, [f"run/{name}", text])

    def start_copy(_, kind, path):
        if kind == "rename":
            copy.start()

    with store.requests.watched(start_copy):
        assert not saves(history.writer(1), store.url("run"))
    assert commits(store, disk)[5] == commits(disk, disk, "rival").get(5)


def test_data_files_without_any_manifest_are_never_written_over(store, disk):
    history = History(disk, 4)
    data = {name: text for name, text in history.contents.items() if "manifest" not in name}
    stores.fill(store, "run", data)
    with pytest.raises(boxps.CheckpointError, match=r"damaged.*commit 4, but no manifest"):
        history.writer(1).save(store.url("run"))
    assert store.contents("run") | {".boxps.lock": b""} == data | {".boxps.lock": b""}


@pytest.mark.skipif(stores.IS_PRELOADED or sys.platform != "linux", reason="needs LD_PRELOAD")
def test_all_of_this_holds_for_local_folders(tmp_path, pytestconfig):
    profile = pytestconfig.getoption("--hypothesis-profile") or "short"
    command = [sys.executable, "-m", "pytest", "-qs", "-p", "no:cacheprovider", __file__]
    command += ["--hypothesis-profile", profile, "--basetemp", tmp_path / "inner"]
    environment = os.environ | {"LD_PRELOAD": str(local.build(tmp_path))}
    assert subprocess.run(command, env=environment, check=False).returncode == 0
