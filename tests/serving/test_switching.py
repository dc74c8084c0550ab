"""A version is verified before it is served, and its rows and its predictor switch together."""

import os
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import boxps
from boxps import _saving
from boxps._data.fs.paths import locate
from boxps._model.predictor import Predictor
from boxps.serving import _served
from boxps.serving._served import KeyPartition
from boxps.serving._watcher import Watcher
from helpers import push, sgd_box, wait_until

pytestmark = pytest.mark.cpu_only

KEYS = np.arange(20)


class Numbered:
    """In place of a predictor: it has the number in its version's tensors."""

    def __init__(self, commit, tensors, graph):
        self.number = int(commit.parse_tensors(tensors)["number"][0])
        if commit.notes["metadata"]["is_bad"]:
            raise boxps.CheckpointError(f"version {self.number} fails its probes")


@pytest.fixture
def built(monkeypatch):
    """A weak reference for each predictor that was begun."""

    def build(*arguments):
        predictor = Numbered.__new__(Numbered)
        made.append(weakref.ref(predictor))
        predictor.__init__(*arguments)
        return predictor

    made = []
    monkeypatch.setattr(Predictor, "for_serving", build)
    return made


class Versions:
    """In version n, every key has n shows."""

    def __init__(self, root, layout):
        self.box = sgd_box(keep_checkpoints=50)
        self.served = root / "served"
        self.number = 0
        self._layout = layout

    def save(self, count=1, is_bad=False):
        for _ in range(count):
            self.number += 1
            push(self.box, KEYS)
            extras = {"tensors": {"number": [self.number]}, "metadata": {"is_bad": is_bad}}
            folder = self.served / (str(self.number) if self._layout == "folders" else "")
            if self._layout == "checkpoints":
                self.box.save(folder, **extras)
            elif self.number == 1:
                self.box.save_base(self.served.with_name("model"), folder, **extras)
            else:
                self.box.save_delta(folder, **extras)
        return folder

    def watch(self):
        """What was refused is tried again at each poll."""
        return Watcher(locate(self.served), KeyPartition(0, 1), 1, 1e-9)


@pytest.fixture(params=["folders", "one folder", "checkpoints"])
def versions(request, tmp_path, built):
    return Versions(tmp_path, request.param)


def number_served(watcher):
    (shows,) = set(watcher.model.rows.pull(KEYS, "default")[:, 0])
    assert watcher.model.current()[1].number == shows
    return shows


def test_a_chain_costs_one_predictor_and_only_the_latest_is_kept(versions, built):
    versions.save(12)
    watcher = versions.watch()
    assert (number_served(watcher), len(built)) == (12, 1)
    versions.save(12)
    watcher.refresh()
    assert (number_served(watcher), watcher.faults()) == (24, [])
    assert [one() is not None for one in built] == [False, True]


@pytest.mark.parametrize("batch_bytes", [1 << 20, 3000])
@pytest.mark.parametrize("is_running", [False, True])
def test_it_ends_on_the_newest_version_that_passes(versions, monkeypatch, is_running, batch_bytes):
    monkeypatch.setattr(_served, "_BATCH_BYTES", batch_bytes)
    versions.save()
    watcher = versions.watch()
    versions.save(6)
    versions.save(9, is_bad=True)
    watcher = watcher if is_running else versions.watch()
    for _ in range(3):
        watcher.refresh()
        (fault,) = watcher.faults()
        assert (number_served(watcher), watcher.counters["refused"]) == (7, 1)
        assert "fails its probes" in fault
    versions.save()
    watcher.refresh()
    assert (number_served(watcher), watcher.faults()) == (17, [])


def test_a_server_does_not_start_if_no_version_passes(versions):
    versions.save(3, is_bad=True)
    with pytest.raises(boxps.CheckpointError, match="fails its probes"):
        versions.watch()


def test_a_damaged_delta_in_a_chain_is_reported_and_those_before_it_are_taken(tmp_path, built):
    versions = Versions(tmp_path, "folders")
    versions.save()
    running = versions.watch()
    file = next(versions.save(5).glob("*.rows"))
    file.write_bytes(bytes(file.stat().st_size))
    versions.save(4)
    running.refresh()
    for watcher in (running, versions.watch()):
        (fault,) = watcher.faults()
        assert (number_served(watcher), watcher.counters["deltas"]) == (5, 4)
        assert file.name in fault


def test_a_reader_never_has_the_predictor_of_other_rows(versions, built):
    def read():
        seen = set()
        while not is_done.is_set():
            model = watcher.model
            version, predictor = model.current()
            shows = model.rows.pull(KEYS, "default")[:, 0]
            if model.version() == version:
                assert set(shows) == {predictor.number}
                seen.add(version)
        return seen

    versions.save()
    watcher = versions.watch()
    is_done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(read)
        try:
            for _ in range(15):
                versions.save()
                watcher.refresh()
        finally:
            is_done.set()
    assert len(reader.result()) > 1
    assert (number_served(watcher), sum(one() is not None for one in built)) == (16, 1)


def test_saved_at_is_the_time_of_the_served_manifest(versions):
    def save(seconds, **options):
        os.utime(max(versions.save(**options).glob("manifest-*")), (seconds, seconds))

    save(1000)
    watcher = versions.watch()
    assert watcher.model.saved_at() == 1000
    save(2000)
    save(3000, is_bad=True)
    watcher.refresh()
    assert watcher.model.saved_at() == 2000


def test_a_woken_watcher_polls_at_once_but_not_without_pause(tmp_path, built):
    versions = Versions(tmp_path, "folders")
    versions.save()
    with boxps.Server.create_local_server(versions.served, poll_seconds=3600) as server:
        watcher = server._watcher
        latest = _saving.open_commit(versions.save()).manifest["id"]
        watcher.wake()
        wait_until(lambda: watcher.model.version() == latest)
    start = time.monotonic()
    for _ in range(4):
        watcher.wake()
        watcher.wait(3600)
    assert time.monotonic() - start > 0.19
