"""What one poll of a served folder costs and notices, and what it does when a request fails."""

import errno
import math
import shutil
import sys
from collections import Counter
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow.fs
import pytest

import boxps
import stores
from boxps._data.fs import listing, remote
from boxps._data.fs.paths import locate
from boxps.serving import _listings, _watcher
from boxps.serving._served import KeyPartition
from helpers import push, run_python

pytestmark = pytest.mark.cpu_only

KEYS = np.arange(50)


class Store:
    """A bucket over a local folder. It notes each request, and can fail one."""

    def __init__(self, folder):
        self._files = pyarrow.fs.SubTreeFileSystem(str(folder), pyarrow.fs.LocalFileSystem())
        self.requests = 0
        self.failing = None

    def __getattr__(self, name):
        def request(path, *arguments, **keywords):
            self.requests += 1
            if self.requests == self.failing:
                raise OSError(errno.EIO, "the store is unwell")
            answer = getattr(self._files, name)(path, *arguments, **keywords)
            # A listing takes a request for each 1,000 names.
            self.requests += (len(answer) - 1) // 1000 if isinstance(answer, list) and answer else 0
            return answer

        return request


class Exports:
    """A table, and the folder that it exports to, laid out by one of three habits."""

    def __init__(self, root, layout):
        self.box = boxps.BoxWrapper(2, threads=1)
        self.root = root
        self._layout = layout
        self._day = 20260100
        self._deltas = 0
        self._seeds = count()
        push(self.box, KEYS)
        self.base()

    def _folder(self, day, name):
        layouts = {"run": f"serving/{day}/{name}", "flat": f"{day}-{name}", "one folder": ""}
        return self.root / layouts[self._layout]

    def base(self):
        self._day = self._day + 1
        self._deltas = 0
        push(self.box, [1], seed=next(self._seeds))
        checkpoints = self.root if self._layout == "run" else self.root.with_suffix(".model")
        self.box.save_base(checkpoints, folder := self._folder(self._day, "base"), str(self._day))
        return folder

    def delta(self, folder=None):
        self._deltas += folder is None
        push(self.box, [2], seed=next(self._seeds))
        self.box.save_delta(
            folder := folder or self._folder(self._day + 1, f"delta-{self._deltas:04}")
        )
        return folder

    def is_served_by(self, watcher):
        return (watcher.model.rows.pull(KEYS, "default") == self.box.table.pull(KEYS)).all()


@pytest.fixture
def store(tmp_path, monkeypatch):
    made = Store(tmp_path)
    monkeypatch.setattr(remote, "_connect", lambda *_: made)
    monkeypatch.setattr(remote, "interruptibly", lambda request: request())
    monkeypatch.setattr(_watcher, "_SAME_TIME_SECONDS", 0)
    return made


@pytest.fixture(params=["local", "remote"])
def watch(request, store):
    def start(root, poll=1e-9):
        """By default, what was refused is tried again at each poll."""
        path = root if request.param == "local" else f"s3://{root.name}"
        return _watcher.Watcher(locate(path), KeyPartition(0, 1), 1, poll)

    return start


def cost_of_polls(watcher, store, polls=30):
    """The store's requests, and the calls of Python and C functions, for each poll."""
    watcher.refresh()
    calls = Counter()
    before = store.requests
    sys.setprofile(lambda frame, event, argument: calls.update([event]))
    try:
        for _ in range(polls):
            watcher.refresh()
    finally:
        sys.setprofile(None)
    return (store.requests - before) / polls, (calls["call"] + calls["c_call"]) / polls


@pytest.mark.parametrize(
    ("layout", "deltas"),
    [
        ("run", 70),
        pytest.param("one folder", 140, marks=pytest.mark.long),
        pytest.param("run", 1440, marks=pytest.mark.long),
        pytest.param("flat", 1440, marks=pytest.mark.long),
    ],
)
def test_an_idle_poll_costs_no_more_with_many_deltas(watch, store, tmp_path, layout, deltas):
    short, long = Exports(tmp_path / "short", layout), Exports(tmp_path / "long", layout)
    for exports in [short] * 14 + [long] * deltas:
        exports.delta()
    few, many = watch(short.root), watch(long.root)
    (few_requests, few_calls), (requests, calls) = (cost_of_polls(w, store) for w in (few, many))
    assert requests <= few_requests
    # A store's listing has every name, however few the requests.
    assert requests or calls < 1.5 * few_calls
    long.delta()
    # A store's folder is listed once in as many polls as that takes requests.
    for _ in range(deltas // 1000 + 1 if requests else 1):
        many.refresh()
    assert (long.is_served_by(many), many.faults()) == (True, [])


@pytest.mark.parametrize("has_markers", [pytest.param(False, marks=pytest.mark.long), True])
def test_polls_of_gcs_do_not_list_all_that_is_below_each_time(tmp_path, monkeypatch, has_markers):
    def upload(folder):
        for path in (folder, *folder.rglob("*")):
            name = str(path.relative_to(tmp_path))
            if (path.is_file() or has_markers) and name not in uploaded:
                uploaded.add(name)
                bucket.put(*(name, path.read_bytes()) if path.is_file() else (f"{name}/", b""))

    monkeypatch.setattr(_listings, "_REMOTE_NAMES_PER_POLL", 10)
    monkeypatch.setattr(_watcher, "_SAME_TIME_SECONDS", math.inf)
    exports = Exports(tmp_path / "served", "run")
    costs = []
    uploaded = set()
    with stores.running("gcs") as bucket:
        bucket.page_size = 10
        upload(exports.root)
        watcher = _watcher.Watcher(locate(bucket.url("served")), KeyPartition(0, 1), 1, 1)
        for deltas in (5, 15):
            for _ in range(deltas):
                exports.delta()
            upload(exports.root)
            for _ in range(2 if has_markers else 16):
                watcher.refresh()
            assert (exports.is_served_by(watcher), watcher.faults()) == (True, [])
            with bucket.requests.watched() as log:
                for _ in range(18):
                    watcher.refresh()
            costs.append(len(log))
    assert costs[1] <= 1.25 * costs[0]


@pytest.mark.parametrize("layout", ["run", "flat", "one folder"])
def test_one_poll_takes_a_delta_or_a_base_and_reports_a_gap(watch, tmp_path, layout):
    exports = Exports(tmp_path / "served", layout)
    for _ in range(10):
        exports.delta()
    watcher = watch(exports.root)
    for publish in (exports.delta, exports.base, exports.delta, exports.delta):
        watcher.refresh()
        publish()
        watcher.refresh()
        assert (exports.is_served_by(watcher), watcher.faults()) == (True, [])
    lost = exports.delta(tmp_path / "lost")
    later = [exports.delta() for _ in range(3)]
    watcher.refresh()
    (fault,) = watcher.faults()
    assert "is missing" in fault
    lost.rename(later[0] / "found" if layout == "one folder" else later[0].with_name("delta-0002b"))
    watcher.refresh()
    assert (exports.is_served_by(watcher), watcher.faults()) == (True, [])


@pytest.mark.parametrize(("layout", "is_set_aside"), [("run", True), ("flat", False)])
@pytest.mark.parametrize("orphans", [["delta"], ["delta"] * 9, ["delta", "base"]], ids=str)
def test_exports_that_are_replaced_under_their_names(
    watch, tmp_path, layout, orphans, is_set_aside
):
    exports = Exports(tmp_path / "served", layout)
    for _ in range(12):
        exports.delta()
    exports.box.save(tmp_path / "checkpoint")
    position = (exports._day, exports._deltas)
    watcher = watch(exports.root)
    folders = [getattr(exports, kind)() for kind in orphans]
    watcher.refresh()
    assert exports.is_served_by(watcher)
    for folder in folders:
        shutil.move(folder, tmp_path / f"aside-{folder.name}")
    if is_set_aside:
        (exports.root / "abandoned-1").mkdir()
        watcher.refresh()
    exports.box.load(tmp_path / "checkpoint")
    exports._day, exports._deltas = position
    assert [getattr(exports, kind)() for kind in orphans] == folders
    watcher.refresh()
    assert (exports.is_served_by(watcher), watcher.faults()) == (True, [])


def test_a_manifest_replaced_within_the_second_of_a_store_s_clock(store, tmp_path, monkeypatch):
    real = listing._info
    monkeypatch.setattr(listing, "_info", lambda at: (one := real(at)) and one._replace(stamp=""))
    exports = Exports(tmp_path / "served", "flat")
    exports.box.save(tmp_path / "checkpoint")
    folder = exports.delta()
    watcher = _watcher.Watcher(locate("s3://served"), KeyPartition(0, 1), 1, 1)
    shutil.rmtree(folder)
    exports.box.load(tmp_path / "checkpoint")
    exports.delta(folder)
    watcher.refresh()
    assert exports.is_served_by(watcher)


def test_folders_that_are_used_again_or_filled_late(watch, tmp_path):
    exports = Exports(tmp_path / "served", "flat")
    ring = [exports.delta(exports.root / f"ring/{number}") for number in range(1, 31)]
    watcher = watch(exports.root)
    (late := exports.root / "late/inner").mkdir(parents=True)
    exports.base()
    for folder in (*ring[:12], late):
        watcher.refresh()
        exports.delta(folder)
        watcher.refresh()
        assert (exports.is_served_by(watcher), watcher.faults()) == (True, [])


@pytest.mark.parametrize("name", ["delta-{:03}", "delta-{}", "hours/{}/delta"])
def test_folders_that_were_made_in_advance(watch, store, tmp_path, name):
    exports = Exports(tmp_path / "served", "flat")
    folders = [exports.root / name.format(number) for number in range(5, 45)]
    for folder in folders:
        folder.mkdir(parents=True)
    watcher = watch(exports.root)
    for folder in folders[:6]:
        exports.delta(folder)
        watcher.refresh()
        assert (exports.is_served_by(watcher), watcher.faults()) == (True, [])
    assert cost_of_polls(watcher, store, polls=2)[0] < len(folders)


def test_a_change_in_any_old_folder_is_found_in_turn(watch, tmp_path):
    exports = Exports(tmp_path / "served", "flat")
    folders = [exports.delta() for _ in range(20)]
    watcher = watch(exports.root)
    exports.delta(folders[12] / "below")
    for _ in range(len(folders) // 4):
        watcher.refresh()
    assert exports.is_served_by(watcher)


@pytest.mark.parametrize(
    "change",
    ["fork", *(pytest.param(one, marks=pytest.mark.long) for one in ("nothing", "delta", "base"))],
)
def test_after_any_failed_request_the_version_stays_and_a_later_poll_goes_on(
    store, tmp_path, change
):
    def arrange(*folders):
        shutil.rmtree(tmp_path / "served", ignore_errors=True)
        for folder in folders:
            shutil.copytree(folder, tmp_path / "served" / folder.name)

    exports = Exports(tmp_path / "all", "flat")
    # An older base and a checkpoint lie in wait for a server that loses sight of the newer.
    old = [exports.root / "20260101-base", exports.base(), exports.delta(), tmp_path / "model"]
    exports.box.save(tmp_path / "model")
    last = exports.delta()
    before = exports.box.table.pull(KEYS)
    if change == "fork":
        exports.box.load(tmp_path / "model")
    new = [] if change == "nothing" else [exports.base() if change == "base" else exports.delta()]
    for failing in count(1):
        arrange(*old, last)
        watcher = _watcher.Watcher(locate("s3://served"), KeyPartition(0, 1), 1, 1e-9)
        for folder in new:
            shutil.copytree(folder, tmp_path / "served" / folder.name)
        if change == "fork":
            shutil.rmtree(tmp_path / "served" / last.name)
        store.failing = store.requests + failing
        watcher.refresh()
        if store.requests < store.failing:
            break
        is_kept = (watcher.model.rows.pull(KEYS, "default") == before).all()
        assert is_kept or exports.is_served_by(watcher), failing
        assert watcher.counters["refused"] >= 1
        assert exports.is_served_by(watcher) or "unwell" in watcher.faults()[0]
        watcher.refresh()
        assert (exports.is_served_by(watcher), watcher.faults()) == (True, []), failing
    assert failing > 5


def test_a_folder_that_is_gone_or_emptied_is_reported_and_the_version_stays(watch, tmp_path):
    exports = Exports(tmp_path / "served", "flat")
    watcher = watch(exports.root)
    away = exports.root.rename(tmp_path / "away")
    for cause in ("No such file", "no longer has a base"):
        watcher.refresh()
        assert (exports.is_served_by(watcher), cause in watcher.faults()[0]) == (True, True)
        exports.root.mkdir(exist_ok=True)
    away.rename(exports.root)
    exports.delta()
    watcher.refresh()
    assert (exports.is_served_by(watcher), watcher.faults()) == (True, [])
    assert watcher.counters["swaps"] == 0


def test_what_a_run_has_set_aside_is_not_served(watch, tmp_path):
    exports = Exports(tmp_path / "served", "run")
    exports.delta()
    exports.box.save(exports.root)
    (exports.root / "serving").rename(exports.root / "abandoned-1")
    assert (
        watch(exports.root).model.version()
        == boxps._saving.open_commit(exports.root).manifest["id"]
    )


def test_an_unforeseen_error_is_a_fault_like_any_other(watch, tmp_path, monkeypatch):
    exports = Exports(tmp_path / "served", "flat")
    watcher = watch(exports.root)
    exports.delta()
    with monkeypatch.context() as patch:
        patch.setattr(_watcher._catalog, "read", lambda *_: next(iter([])))
        watcher.refresh()
    assert watcher.faults()[0].endswith("delta-0001: StopIteration")
    watcher.refresh()
    assert exports.is_served_by(watcher)


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="it reads /proc")
def test_a_delta_that_meets_the_limit_of_the_address_space_changes_nothing(tmp_path):
    box = boxps.BoxWrapper(1024, config=boxps.Config(show_click_decay_rate=0.5))
    push(box, [0], shows=100)
    box.save_base(tmp_path / "model", tmp_path / "base")
    box.shrink_table()
    # The base leaves room for as many vectors as fill its first 64 MiB.
    push(box, np.arange(1, 17_000))
    box.save_delta(tmp_path / "delta")
    script = """
        import resource, sys, boxps
        table, seen = boxps.ServingTable(sys.argv[1] + "/base", threads=1), set()
        version, (_, hard) = table.version, resource.getrlimit(resource.RLIMIT_AS)
        for room in range(64 << 20, 1 << 30, 24 << 20):
            with open("/proc/self/statm") as sizes:
                used = int(sizes.read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + room, hard))
            try:
                table.apply(sys.argv[1] + "/delta")
                break
            except MemoryError:
                seen.add((table.version == version, len(table), float(table.pull([0])[0, 0])))
        print(seen, len(table), table.pull([0])[0, 0])
    """
    assert run_python(script, tmp_path) == "{(True, 1, 100.0)} 17000 50.0\n"


@pytest.mark.parametrize("layout", ["run", "flat", "one folder", "checkpoints"])
@pytest.mark.parametrize("is_all_deleted", [False, True])
def test_it_goes_back_to_an_older_version_only_if_that_is_not_deleted_too(
    watch, tmp_path, monkeypatch, layout, is_all_deleted
):
    monkeypatch.setattr(_watcher, "_DELETION_SECONDS", math.inf)
    exports = Exports(tmp_path / "served", "flat" if layout == "checkpoints" else layout)
    older = exports.box.table.pull(KEYS)
    newest = exports.base()
    root = exports.root
    if layout == "checkpoints":
        root = newest = root.with_suffix(".model")
    watcher = watch(root)
    max(newest.glob("manifest-*")).unlink()
    for _ in range(3):
        watcher.refresh()
        assert exports.is_served_by(watcher)
    if is_all_deleted:
        shutil.rmtree(root)
    monkeypatch.setattr(_watcher, "_DELETION_SECONDS", 0)
    watcher.refresh()
    if is_all_deleted:
        assert (exports.is_served_by(watcher), len(watcher.faults())) == (True, 1)
    else:
        assert (watcher.model.rows.pull(KEYS, "default") == older).all()
        assert (exports.is_served_by(watcher), watcher.faults()) == (False, [])
