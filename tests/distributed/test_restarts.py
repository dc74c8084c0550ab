"""Ranks find each other again after torchrun has restarted them, on one machine or several."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from torch.distributed import HashStore

from boxps._distributed import rendezvous
from helpers import criteo_text, wait_until
from launch import torchrun_on_machines

pytestmark = pytest.mark.cpu_only


@pytest.fixture
def arrive():
    """Starts a rank in a thread, on a store that all share. Short patience stands for death."""
    store = HashStore()
    with ThreadPoolExecutor(8) as threads:

        def start(rank, seconds=60):
            timeout = timedelta(seconds=seconds)
            return threads.submit(rendezvous.fresh_prefix, store, rank, 3, timeout)

        start.store = store
        yield start


def test_each_meeting_has_a_prefix_of_its_own_whoever_comes_first(arrive):
    prefixes = []
    for order in (0, 1, 2), (2, 1, 0), (1, 0, 2):
        (prefix,) = {rank.result() for rank in list(map(arrive, order))}
        prefixes.append(prefix)
    assert len(set(prefixes)) == 3


@pytest.mark.parametrize("dying", [0, 1])
def test_a_rank_that_dies_during_the_meeting_is_waited_for_again(arrive, monkeypatch, dying):
    monkeypatch.setattr(rendezvous, "_CALL_SECONDS", 0.3)
    staying = arrive(1 - dying)
    with pytest.raises(RuntimeError, match=r"come within 0\.4 seconds"):
        arrive(dying, 0.4).result()
    call = arrive.store.get("call")
    wait_until(lambda: dying == 0 or arrive.store.get("call") != call)
    last = arrive(2)
    wait_until(lambda: arrive.store.check(["answer/2"]))
    assert arrive(dying).result() == staying.result() == last.result()


def test_the_first_rank_that_is_absent_is_named(arrive):
    present = arrive(1, 1.2)
    with pytest.raises(RuntimeError, match="rank 2 has not come"):
        arrive(0, 1).result()
    with pytest.raises(RuntimeError, match="not all ranks have come"):
        present.result()


# The second machine restarts its rank once more than the first, and is the later to come back.
CRASHING = """
import os, sys
machine, attempt = (int(os.environ[name]) for name in ("RANK", "TORCHELASTIC_RESTART_COUNT"))
if (machine, attempt) == (1, 0):
    os._exit(1)
import boxps._cli
begin_pass, passes = boxps.BoxPSDataset.begin_pass, []
def begin_or_crash(*arguments):
    passes.append(None)
    if (machine, attempt, len(passes)) == (1, 1, 3):
        os._exit(1)
    return begin_pass(*arguments)
boxps.BoxPSDataset.begin_pass = begin_or_crash
sys.exit(boxps._cli.main())
"""


def test_a_job_on_two_machines_resumes_by_itself_after_a_crash(tmp_path, write, report):
    job = (write(criteo_text(1000)), "--format", "criteo", "--pass-rows", 200)
    script = (write(CRASHING, ".py"), "train", *job, "--json", "--out", tmp_path / "run")
    first, second = torchrun_on_machines(2, "--max-restarts", 2, *script)
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    resumed, alone = json.loads(first.stdout), report(*job)
    assert [resumed[name] for name in ("resumed_passes", "rows", "keys")] == [
        2,
        1000,
        alone["keys"],
    ]
    assert resumed["train_logloss"] == pytest.approx(alone["train_logloss"], abs=1e-5)
