"""`boxps forget`: no file keeps a key, nothing else changes, servers drop it, and jobs go on."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from daily_logs import DAYS, holders, manifests, stored_bytes, train, user, write_day

import boxps
from boxps import _saving
from boxps._data.fs.paths import locate
from boxps.serving._served import KeyPartition
from boxps.serving._watcher import Watcher
from boxps.trainer import Job, Trainer, run_job
from fixtures import make_forgotten
from helpers import contents, key_of, push
from launch import torchrun

pytestmark = pytest.mark.cpu_only

FIXTURES = Path(__file__).parents[1] / "fixtures"
KEY = user(259)
PROBES = np.array([KEY, *map(user, range(5))], np.uint64)


@pytest.fixture
def forget(run):
    def forget_and_verify(*arguments, folder="run"):
        status, out, error = run("forget", folder, *(arguments or ("--key", "user=259")), "--json")
        assert status == 0, error
        status, _, error = run("inspect", folder, "--verify")
        assert status == 0, error
        return json.loads(out)

    return forget_and_verify


def watch(folder="run", task=0, tasks=1):
    return Watcher(locate(folder), KeyPartition(task, tasks), 1, 1e-9)


def served(watcher):
    """Which of the probes it has, after a poll."""
    watcher.refresh()
    assert watcher.faults() == []
    return watcher.model.rows.pull(PROBES, "default").any(axis=1).tolist()


def sharing():
    """For each data file, the manifests that name it."""
    texts = {path: path.read_text() for path in manifests()}
    names = [path.name for path in Path("run").rglob("*.rows")]
    return [tuple(path for path, text in texts.items() if name in text) for name in names]


@pytest.mark.parametrize(
    "options",
    [{}, {"export_dtype": "int8", "row_dtype": "float16", "dim": 3}],
    ids=["plain", "narrow"],
)
def test_no_file_keeps_the_key_and_nothing_else_changes(forget, options):
    train(DAYS[4], keep_days=9, **options)
    train(DAYS[4], resume_from=DAYS[1], **options)
    before = {path: (one["id"], stored_bytes(path, [KEY])) for path, one in manifests().items()}
    untouched = {
        path: data
        for path, data in contents("run").items()
        if path.suffix != ".json" and path not in holders(KEY)
    }
    shared = sorted(sharing())
    assert {"serving", "abandoned-21"} < {path.parts[1] for path in holders(KEY)}

    told = forget("--key", "user=259", "--key", "User=nobody")
    assert (told["found"], told["not_found"]) == (["user=259"], ["User=nobody"])
    assert told["published"] == [f"run/serving/{DAYS[4]}/base"]
    assert holders(KEY) == []
    after = manifests()
    assert {path: (after[path]["id"], stored_bytes(path)) for path in before} == before
    assert untouched.items() <= contents("run").items()
    assert sorted(tuple(filter(before.get, paths)) for paths in sharing()) == shared

    final = contents("run")
    assert forget()["found"] == []
    assert contents("run") == final


def test_leftovers_of_crashes_go_too(forget):
    train(DAYS[1])
    rows = holders(KEY, "run/serving")[0].read_bytes()
    Path(f"run/serving/{DAYS[2]}/delta-0001").mkdir(parents=True)
    Path(f"run/serving/{DAYS[2]}/delta-0001/00000001-{'0' * 16}-0.rows").write_bytes(rows)
    # Cut short, and with the key across two of the pieces that are read.
    torn = bytes((1 << 20) - 3) + KEY.to_bytes(8, "little") + b"x"
    Path(f"run/serving/{DAYS[0]}/base/00000002-{'0' * 16}-0.rows").write_bytes(torn)
    Path("run/notes.txt").write_text("mine")
    forget()
    assert holders(KEY) == []
    assert Path("run/notes.txt").read_text() == "mine"


def test_the_job_goes_on_as_if_the_row_had_been_removed(forget):
    train(DAYS[2], keep_days=9)
    trainer = Trainer.load("run")
    trainer.box.table.remove([KEY])
    forget()
    assert Trainer.load("run").box.table.fingerprint() == trainer.box.table.fingerprint()
    assert train(DAYS[3]).resumed_passes == 9
    assert holders(KEY) == []
    write_day(DAYS[4], users=[259])
    assert train(DAYS[4]).trainer.box.table.pull([KEY])[0, 0] == 150
    assert served(watch())[0]


def test_servers_drop_the_key_wherever_they_are(forget):
    config = {"config": {}}
    train(DAYS[0], **config)
    behind, pinned = watch(), watch(f"run/serving/{DAYS[0]}/base")
    train(DAYS[1], **config)
    tasks = [watch(task=task, tasks=2) for task in range(2)]
    current, table = watch(), boxps.ServingTable(f"run/serving/{DAYS[1]}/base")
    unaware = boxps.ServingTable(f"run/serving/{DAYS[1]}/base")
    others = table.pull(PROBES[1:])
    assert served(current) == served(pinned) == [True] * 6

    forget()
    for watcher in (current, behind, pinned, watch()):
        assert served(watcher) == [False] + [True] * 5
    assert np.sum([served(task) for task in tasks], 0).tolist() == [0] + [1] * 5
    assert dict(+current.counters) == {"deltas": 1}
    assert table.apply(f"run/serving/{DAYS[1]}/base")
    assert not table.pull([KEY]).any()
    assert len(table) == len(unaware) - 1
    np.testing.assert_array_equal(table.pull(PROBES[1:]), others)

    write_day(DAYS[2], users=[1, 2])
    train(DAYS[2], **config)
    for one in (table, unaware):
        assert one.apply(f"run/serving/{DAYS[2]}/delta-0001")
        assert not one.pull([KEY]).any()
    assert served(current) == [False] + [True] * 5
    assert current.counters["refused"] == 0


def stop_after(passes):
    left = iter(range(1, passes))

    def on_pass(_):
        if next(left, None) is None:
            raise InterruptedError

    return on_pass


def test_in_the_middle_of_a_day_the_next_delta_follows(forget):
    job = Job(["{date}.csv"], days=DAYS[0], out="run", pass_rows=15)
    with pytest.raises(InterruptedError):
        run_job(job, on_pass=stop_after(4))
    watcher = watch()
    assert served(watcher)[0]
    (folder,) = forget()["published"]
    assert not served(watcher)[0]
    forget("--key", "user=0")
    assert served(watcher)[:3] == [False, False, True]
    with pytest.raises(InterruptedError):
        run_job(job, on_pass=stop_after(1))
    served(watcher)
    assert watcher.model.version() == list(manifests("run/serving").values())[-1]["id"]
    assert (watcher.counters["swaps"], len(manifests(folder))) == (0, 3)
    assert not list(Path("run").glob("abandoned-*"))


def test_a_rollback_that_abandons_the_delta_unseen_does_not_leave_the_key(forget):
    train(DAYS[0], keep_days=9)
    watcher = watch()
    train(DAYS[1])
    forget()
    assert not train(DAYS[0], resume_from=DAYS[0]).trainer.box.table.pull([KEY]).any()
    assert served(watcher) == [False] + [True] * 5
    assert holders(KEY) == []


def test_a_server_on_an_export_that_no_checkpoint_names_drops_it(forget):
    train(DAYS[0])
    shutil.copytree("run", "later")
    train(DAYS[1], out="later")
    shutil.copytree(f"later/serving/{DAYS[1]}/delta-0001", f"run/serving/{DAYS[1]}/delta-0001")
    watcher = watch()
    forget()
    assert served(watcher) == [False] + [True] * 5
    assert holders(KEY) == []


def test_a_server_of_checkpoints_drops_it(forget):
    job = Job([f"{DAYS[0]}.csv"], out="run", pass_rows=50)
    run_job(job)
    watcher = watch()
    assert served(watcher) == [True] * 6
    assert forget()["published"] == []
    assert served(watcher) == [False] + [True] * 5
    assert run_job(job).resumed_passes == 3
    assert holders(KEY) == []


@pytest.mark.long
def test_ranks_keep_days_and_go_on_after_a_forgetting(forget):
    def on_two_ranks(last):
        job = ("{date}.csv", "--days", f"{DAYS[0]}..{last}", "--out", "run", "--keep-days", 2)
        done = torchrun(2, "-m", "boxps", "train", *job)
        assert done.returncode == 0, done.stderr

    on_two_ranks(DAYS[2])
    assert forget()["found"] == ["user=259"]
    on_two_ranks(DAYS[3])
    assert holders(KEY) == []
    assert {path.parts[2] for path in manifests("run/serving")} == set(DAYS[2:4])
    table = boxps.ServingTable(f"run/serving/{DAYS[2]}/base")
    assert table.apply(f"run/serving/{DAYS[3]}/delta-0001")


def test_in_a_bucket_it_stops_a_job_that_is_running_and_a_server_follows(forget, bucket):
    out = f"{bucket.url}/run"
    job = Job(["{date}.csv"], days=DAYS[0], out=out, pass_rows=60)
    watchers = []

    def forget_once(_):
        if not watchers:
            watchers.append(watch(out))
            assert served(watchers[0])[0]
            forget(folder=out)

    with pytest.raises(boxps.CheckpointError, match="another process is writing"):
        run_job(job, on_pass=forget_once)
    assert served(watchers[0]) == [False] + [True] * 5
    assert run_job(job).resumed_passes == 1


def test_a_network_s_server_keeps_its_dense_model(forget):
    pytest.importorskip("torch")
    train(DAYS[0], model="dnn", pass_rows=150)
    watcher = watch()
    forget()
    for one in (watcher, watch()):
        assert not served(one)[0]
        assert one.model._native.graph()
        assert (
            one.model.current()[0]
            == list(manifests("run/serving/20260101/base").values())[-1]["id"]
        )


def test_ids_are_hashed_as_in_training(forget, run):
    options = {"share": {"item": "user"}, "bucketed": ["age"], "config": {}}
    train(DAYS[0], **options)
    keys = [user(7), key_of("age", "log2:7"), user(1), user(2)]
    assert all(map(holders, keys))
    assert run("inspect", "run", "--key", "age=200")[1].startswith(f"key: {keys[1]}\n")
    forget(
        "--key",
        "item=7.0",
        "--key",
        "age=200",
        "--key",
        keys[2],
        f"--key={keys[3] - 2**64 * (keys[3] >> 63)}",
    )
    assert not any(map(holders, keys))


def test_an_unhashed_id_goes_only_from_its_slot_s_table(forget):
    shutil.copytree(FIXTURES / "features/tables", "run")
    assert forget("--key", "b=3")["found"] == ["b=3"]
    tables = stored_bytes(Path("run/checkpoint/manifest-00000003.json"))
    assert {name: 3 in rows for name, rows in tables.items()} == {"default": True, "ids": False}
    serving = boxps.ServingTable("run/exports")
    assert [serving.pull([3], table=name).any() for name in ("default", "ids")] == [True, False]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (b"259\n3", ["--slot", "user"]),
        (b"sep=;\nuser=259\n\n user = 3 \n", []),
        (b'\xef\xbb\xbfUser;;\r\n"259";;\r\n;;\r\n3.0;;\r\n', []),
        ("user\r259\r3\r".encode("utf-16"), ["--encoding", "utf-16"]),
    ],
)
def test_a_file_of_ids(forget, write, content, options):
    train(DAYS[0])
    assert len(forget("--keys", write(content), *options)["found"]) == 2
    assert holders(KEY) == holders(user(3)) == []


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"259\n3,4\n", ["--slot", "user"], "line 2: it has 2 cells"),
        (b"1.23457E+15\n", ["--slot", "user"], "a spreadsheet has rounded"),
        ("259\n".encode("utf-16"), ["--slot", "user"], "name its --encoding"),
        (b"item\n259\n", ["--slot", "user"], "the header is 'item'"),
        (b"alice\n", [], "name the slot"),
        (b"\n", [], "it has no ids"),
        (b"259\n", ["--slot", "usr"], "those are: user, item, age"),
        (b"user=259\n", ["--key", "user="], "user= has no id"),
        (b"user=259\n", ["--key", 2**64], "an integer of 64 bits"),
    ],
)
def test_a_mistake_changes_nothing(run, write, content, options, message):
    train(DAYS[0])
    before = contents("run")
    status, _, error = run("forget", "run", "--keys", write(content), *options)
    assert status == 1
    assert message in error
    assert contents("run") == before


def test_it_refuses_a_running_job_a_part_of_a_run_and_damage(run):
    train(DAYS[0])
    command = ("forget", "run", "--key", "user=259")
    with _saving.for_writing("run"):
        assert "stop it, run boxps forget" in run(*command)[2]
    assert "name its folder" in run("forget", "run/serving", *command[2:])[2]
    assert run("forget", "nowhere", *command[2:])[0] == 1
    assert not Path("nowhere").exists()
    assert "a number alone is a raw key" in run("forget", "run", "--key", 259)[2]
    assert "has been formatted" in run("forget", "run", "--key", "user=1,004")[2]
    damaged = holders(KEY)[-1]
    damaged.write_bytes(damaged.read_bytes()[::-1])
    before = contents("run")
    assert "its checksum is wrong; nothing was erased" in run(*command)[2]
    assert contents("run") == before


def test_a_program_s_own_saves(forget, box):
    key = 0x0123_4567_89AB_CDEF
    push(box, [key, *range(1, 50)], shows=20)
    box.save_base("run/model", "run/exports", "20260101")
    box.table.remove([key])
    box.save("run/model")
    assert ".keys" in {path.suffix for path in holders(key)}
    table = boxps.ServingTable("run/exports")
    assert forget("--key", key)["published"] == ["run/exports"]
    assert holders(key) == []
    box.load("run/model")
    push(box, [1], shows=20)
    box.save_delta("run/exports")
    assert table.apply("run/exports")
    assert len(table) == 49


def test_a_table_that_still_has_the_key_does_not_build_on_the_rewritten_commit(forget, box):
    push(box, range(1, 50))
    box.save("run")
    forget("--key", 7)
    box.save("run")
    fingerprint = box.table.fingerprint()
    box.load("run")
    assert box.table.fingerprint() == fingerprint


def test_what_the_first_release_stored(forget):
    shutil.copytree(FIXTURES / "v1", "run")
    key = 2**64 - 1
    before = {path: stored_bytes(path, [key]) for path in manifests()}
    assert key in stored_bytes(Path("run/checkpoint/manifest-00000003.json"))["default"]
    forget("--key", key)
    assert {path: stored_bytes(path) for path in before} == before
    assert not boxps.ServingTable("run/base-float16").pull([key]).any()


def sip_hash(salt, key):
    """SipHash-2-4 of 8 bytes, from its paper."""
    k0, k1 = int(salt[:16], 16), int(salt[16:], 16)
    start = b"somepseudorandomlygeneratedbytes"
    v = [k ^ int.from_bytes(start[8 * n : 8 * n + 8]) for n, k in enumerate([k0, k1] * 2)]

    def rounds(count):
        for _ in range(count):
            for a, b, by, turn in ((0, 1, 13, 32), (2, 3, 16, 0), (0, 3, 21, 0), (2, 1, 17, 32)):
                v[a] = (v[a] + v[b]) % 2**64
                v[b] = (v[b] << by | v[b] >> 64 - by) % 2**64 ^ v[a]
                v[a] = (v[a] << turn | v[a] >> 64 - turn) % 2**64

    for word in (key, 8 << 56):
        v[3] ^= word
        rounds(2)
        v[0] ^= word
    v[2] ^= 0xFF
    rounds(4)
    return v[0] ^ v[1] ^ v[2] ^ v[3]


def test_the_stored_delta_of_a_forgetting_still_applies():
    folder = FIXTURES / "forgotten"
    key = make_forgotten.KEY
    delta = manifests(folder / "after/exports")[folder / "after/exports/manifest-00000002.json"]
    assert "forgotten" in delta["requires"]
    digests = folder / "after/exports" / delta["forgotten"]["digests"]["default"]["name"]
    assert np.fromfile(digests, "<u8").tolist() == [sip_hash(delta["forgotten"]["salt"], key)]
    table = boxps.ServingTable(folder / "before")
    assert table.pull([key]).any()
    assert table.apply(folder / "after/exports")
    assert not table.pull([key]).any()
    assert len(table) == 3
    box = boxps.BoxWrapper(2)
    box.load(folder / "after/checkpoint")
    np.testing.assert_array_equal(box.table.pull([key, 1, 2, 3]), table.pull([key, 1, 2, 3]))


def test_a_count_of_a_criteo_file_is_found_by_its_bucket(forget, run):
    lines = ["\t".join([str(row % 2), *["100"] * 13, *["0a"] * 26]) for row in range(200)]
    Path("day.tsv").write_text("\n".join(lines) + "\n")
    run_job(Job(["day.tsv"], format="criteo", model="lr", out="counts"))

    def is_stored(one):
        return run("inspect", "counts", "--key", one)[0] == 0

    assert is_stored("i1=100")
    assert is_stored("i1=log2:6")
    forget("--key", "i1=100", folder="counts")
    assert not is_stored("i1=log2:6")
    assert is_stored("i2=100")
