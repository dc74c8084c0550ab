"""Folders as other tools leave them: work in progress, partitions, and tables with a log."""

import errno
import re
from pathlib import Path

import pytest

from boxps import BoxPSDataset, DataError, DataWarning
from boxps._data.fs import globs, remote
from boxps._data.fs.paths import Info, Location
from helpers import keyed

pytestmark = pytest.mark.cpu_only

# A file of each kind's log, as its writer names it.
LOGS = {
    "Delta": "_delta_log/00000000000000000000.json",
    "Hudi": ".hoodie/hoodie.properties",
    "Iceberg": "metadata/00001-5f2d6b0e-7a41-4c0b-9d53-0c1f6f7e8a90.metadata.json",
    "Paimon": "snapshot/snapshot-1",
    "Spark stream": "_spark_metadata/0",
}
PART = "data/dt=20260101/a.csv"


@pytest.fixture
def put(tmp_path, monkeypatch):
    """Writes files that each have one record, which is the file's own name."""
    monkeypatch.chdir(tmp_path)

    def put_files(folder, *names):
        for name in names:
            (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"label,a\n1,{name}\n")

    return put_files


def test_a_folder_has_the_files_that_spark_reads(read, put):
    data = ["0.part", "_x=1/_y=__HIVE_DEFAULT_PARTITION__/a.csv", "a.csv.20260101"]
    data += ["b.csv.00000001", "t=[*].tmp/a"]
    hidden = ["b.csv._COPYING_", "c._COPYING_/a.csv", "_x=1/_temporary/0/_x=1/a.csv", "_metadata"]
    put("logs", *data, *hidden, "_x=1_$folder$", ".spark-staging-1/_x=1/a.csv", "_x=1/_SUCCESS")
    for pattern in ("logs", "logs/*", "logs/**"):
        assert read(pattern, format="csv")["a"] == keyed("a", *data), pattern
    assert read("logs/_x=*")["a"] == read("logs/*/*/*.csv")["a"] == keyed("a", data[1])
    assert read("logs/b*._COPYING_", format="csv")["a"] == keyed("a", hidden[0])


@pytest.mark.parametrize(
    "name",
    [
        "FlumeData.1767225600.tmp",
        "b.csv.part",
        "b.csv.gz.6eF5b5da",
        "b.csv.61234562",
        "part-00001.6eCa1bF2",
        "000001_0.part",
        "b.csv.3fa1c2d9.partial",
        "b.csv_.gstmp",
        "b.csv.crdownload",
        "part-0.inprogress.5f2d6b0e-7a41",
    ],
)
def test_another_tool_s_unfinished_file_is_named_and_left_out(read, put, name):
    put("logs", name)
    with pytest.raises(FileNotFoundError, match=f"{name} is left out"):
        read("logs")
    put("logs", "a.csv")
    with pytest.warns(DataWarning, match=f"logs/{name} is left out") as warned:
        assert read("logs")["a"] == keyed("a", "a.csv")
    assert len(warned) == 1
    for asking in (name, f"*{Path(name).suffix}"):
        assert read(f"logs/{asking}", format="csv")["a"] == keyed("a", name)


@pytest.mark.parametrize("kind", LOGS)
def test_a_table_with_a_log_is_refused_however_it_is_reached(read, put, kind, monkeypatch):
    put("lake/t", PART, LOGS[kind])
    put("lake/plain", "b.csv")
    Path("link").symlink_to("lake/t/data")
    root = Path("lake/t").resolve()
    message = f"{re.escape(str(root))} is .*{kind}"
    for pattern in ("lake/t/", "lake", "lake/t/data/dt=20260101", "l*/t/*/*/*.csv", "link", "**"):
        with pytest.raises(DataError, match=message) as raised:
            read(pattern)
        assert raised.value.file == str(root)
    assert read("lake/*/b.csv")["a"] == keyed("a", "b.csv")
    with pytest.warns(DataWarning, match=message):
        assert read(f"lake/t/{PART}")["a"] == keyed("a", PART)
    monkeypatch.chdir("lake/t/data/dt=20260101")
    with pytest.raises(DataError, match=message):
        read("*.csv")


def test_a_folder_that_gains_or_loses_a_log_is_looked_at_anew(box, put):
    put("t", PART)
    data = BoxPSDataset(box)
    data.set_filelist(["t/data"])
    data.load_into_memory()
    Path("t/_delta_log").mkdir()
    with pytest.raises(DataError, match="Delta"):
        data.load_into_memory()
    Path("t/_delta_log").rmdir()
    data.load_into_memory()
    assert data.get_memory_data_size() == 1


def test_everyday_names_make_no_table(read, put):
    put("home", PART, "metadata/users.metadata.json", "snapshot/snapshot-1.csv")
    assert read("home/data")["a"] == keyed("a", PART)


def test_each_command_refuses_a_table(run, put):
    put("t", PART, LOGS["Delta"])
    put("plain", "a.csv")
    assert run("train", "plain", "--out", "model")[0] == 0
    for command in (
        ("train", "t/data/dt={date}", "--days", "20260101", "--out", "daily"),
        ("train", "plain", "--test", "t"),
        ("predict", "model", "t/data"),
        ("importance", "model", "t"),
    ):
        status, out, error = run(*command)
        assert (status, out, "is a Delta table" in error) == (1, "", True), command


def test_an_output_folder_that_looks_like_a_partition_is_within_the_input(run, put):
    put("logs", "a.csv")
    assert "would be read as input" in run("train", "logs", "--out", "logs/_run=1")[2]


class Store:
    """An object store that notes its listings, and fails those of some folders."""

    def __init__(self, monkeypatch, *keys):
        self.keys = keys
        self.listed = []
        self.failures = {}
        monkeypatch.setattr(Location, "info", lambda place: self.info(place.path))
        monkeypatch.setattr(Location, "children", lambda place: self.children(place))

    def info(self, path):
        is_folder = any(key.startswith(f"{path.rstrip('/')}/") for key in self.keys)
        return Info(is_folder, "", 1) if is_folder or path in self.keys else None

    def children(self, folder):
        self.listed.append(prefix := f"{folder.path.rstrip('/')}/")
        if prefix in self.failures:
            number = errno.EINVAL if "slashes" in self.failures[prefix] else errno.EIO
            raise OSError(number, self.failures[prefix], str(folder))
        inside = [key.removeprefix(prefix) for key in self.keys if key.startswith(prefix)]
        return [folder / name for name in sorted({key.split("/")[0] for key in inside})]


def remote_files(*paths, scheme="s3"):
    site = remote.Site(scheme, "bucket", "", "", "")
    return [file.path for file in globs.expand(Location(site, path) for path in paths)]


@pytest.mark.parametrize("kind", LOGS)
def test_a_remote_table_is_refused_at_its_first_file(monkeypatch, kind):
    store = Store(monkeypatch, *(f"/t/data/h={n}/a" for n in range(50)), f"/t/{LOGS[kind]}")
    for pattern in ("", "/t", "/t/data/h=7/", "/t/data/h=*/a"):
        store.listed.clear()
        with pytest.raises(DataError, match=f"s3://bucket/t is .*{kind}"):
            remote_files(pattern)
        assert len(store.listed) <= 5


@pytest.mark.parametrize("kind", LOGS)
def test_gcs_lists_nothing_above_the_input_since_that_would_list_all_below(monkeypatch, kind):
    store = Store(monkeypatch, "/lake/t/data/h=1/a", f"/lake/t/{LOGS[kind]}", "/lake/plain/a")
    assert remote_files("/lake/plain", scheme="gs") == ["/lake/plain/a"]
    assert store.listed == ["/lake/plain/"]
    with pytest.raises(DataError, match=f"gs://bucket/lake/t is .*{kind}"):
        remote_files("/lake/t/data/h=1", scheme="gs")


def test_no_remote_folder_is_listed_twice(monkeypatch):
    store = Store(monkeypatch, *(f"/logs/d={d}/h={h}/a" for d in range(3) for h in range(4)))
    assert len(remote_files("/logs/d=0/", "/logs/d=1", "/logs/**/a")) == 4 + 4 + 12
    assert len(store.listed) == len(set(store.listed)) == 2 + 3 + 12


def test_a_malformed_name_above_the_input_neither_stops_it_nor_hides_a_table(monkeypatch):
    store = Store(monkeypatch, "/logs/a", "/t/d=1/a", f"/t/{LOGS['Delta']}")
    store.failures = dict.fromkeys(["/", "/t/"], "a name with two slashes in a row cannot be read")
    assert remote_files("/logs") == ["/logs/a"]
    with pytest.raises(DataError, match="Delta"):
        remote_files("/t/d=1")


def test_only_a_lack_of_rights_above_the_input_is_passed_over(monkeypatch):
    store = Store(monkeypatch, "/team/logs/d=1/a", "/team/logs/d=2/a")
    store.failures = {"/team/": "AWS Error ACCESS_DENIED during ListObjectsV2"}
    assert remote_files("/team/logs/d=1") == ["/team/logs/d=1/a"]
    store.failures = {"/team/logs/": "AWS Error ACCESS_DENIED during ListObjectsV2"}
    with pytest.warns(DataWarning, match="s3://bucket/team/logs may not be listed"):
        assert remote_files("/team/logs/d=1") == ["/team/logs/d=1/a"]
    for folder, failure in (("/team/", "SLOW_DOWN"), ("/team/logs/d=2/", "ACCESS_DENIED")):
        store.failures = {folder: failure}
        with pytest.raises(OSError, match=failure):
            remote_files("/team/logs")
