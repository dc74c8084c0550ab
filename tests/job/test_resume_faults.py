"""A resume that sets an export aside is itself cut short, at each copy and removal in turn."""

import json
import re
from contextlib import suppress
from itertools import product

import pytest

import boxps
import stores
from boxps.trainer import Job, run_job

pytestmark = [pytest.mark.cpu_only, pytest.mark.long]


def test_the_orphan_is_kept_whole_and_the_new_history_is_served(store, disk, write, run):
    def train():
        job = Job([str(logs.with_name("{date}*"))], days="20260101", out=store.url("run"))
        run_job(job)

    def outcome():
        contents = store.contents("run")
        stores.fill(disk, "copy", contents)
        assert run("inspect", disk.url("copy"), "--verify")[0] == 0
        manifests = ((name, text) for name, text in contents.items() if "/manifest-" in name)
        # Without a lock, the numbers depend on how many commits came before the move.
        return sorted(
            (re.sub("(abandoned|manifest)-[0-9]+", r"\1", name), json.loads(text)["commit"]["id"])
            for name, text in manifests
        )

    logs = write("")
    logs.with_name("20260101a.csv").write_text("label,a\n" + "1,x\n0,y\n" * 20)
    store.clear("run")
    train()
    # As after a crash between the day's base and its checkpoint.
    crashed = store.contents("run")
    crashed = {
        n: text for n, text in crashed.items() if not n.startswith(("days", "manifest-00000002"))
    }
    logs.with_name("20260101b.csv").write_text("label,a\n" + "1,z\n0,y\n" * 20)
    stores.fill(store, "run", crashed)
    with store.requests.watched() as log:
        train()
    expected = outcome()
    assert "abandoned/20260101/base/manifest.json" in dict(expected)
    end = max(at for at, (_, path) in enumerate(log) if "abandoned-1" in path)
    moves = [
        at
        for at, (operation, path) in enumerate(log[: end + 3])
        if operation in ("rename", "remove") and "/base/" in path
    ]
    cases = list(product(("outage", "reply lost"), moves))
    assert len(moves) >= 3
    for fault, at in cases:
        stores.fill(store, "run", crashed)
        with store.requests.failing(fault, at), suppress(boxps.CheckpointError, OSError):
            train()
        train()
        assert outcome() == expected, (fault, at, log[at])
    print(f"\n{store.kind}: {len(cases)} faults while an export is set aside")
