"""The lock on a local folder, against other machines, the first release and forked children."""

import fcntl
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

import boxps
from boxps.trainer import Job, run_job
from helpers import push

pytestmark = pytest.mark.cpu_only

# A lock on the folder is the first release's. NFS shows another machine only one on a file.
TARGETS = pytest.mark.parametrize("name", [".", ".boxps.lock"])


@contextmanager
def flocked(path):
    handle = os.open(path, os.O_RDONLY if path.is_dir() else os.O_WRONLY | os.O_CREAT)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(handle)


@pytest.fixture
def job(write, tmp_path):
    file = write("label,a\n" + "1,x\n0,y\n" * 20, ".csv")
    return Job([file], model="lr", pass_rows=20, out=tmp_path / "run")


@TARGETS
def test_either_lock_keeps_a_save_out(box, tmp_path, name):
    push(box, [1])
    with flocked(tmp_path / name), pytest.raises(boxps.CheckpointError, match="locked by another"):
        box.save(tmp_path)
    box.save(tmp_path)
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".rows"]


@TARGETS
def test_a_job_holds_both_even_after_a_forked_child_has_ended(job, tmp_path, name):
    def check(_):
        subprocess.run(["true"], preexec_fn=os.getpid, check=True)
        with pytest.raises(BlockingIOError), flocked(tmp_path / "run" / name):
            pass

    assert run_job(job, on_pass=check).passes == 2


def test_any_user_who_may_write_to_the_folder_can_ask_for_its_lock(job, tmp_path):
    modes = set()
    run_job(job, on_pass=lambda _: modes.add((tmp_path / "run/.boxps.lock").stat().st_mode & 0o777))
    assert modes == {0o666}


def test_a_forked_child_does_not_keep_the_locks_of_a_job_that_was_killed(job, tmp_path):
    code = """
import os, sys
from boxps.trainer import Job, run_job

def fork_and_die(_):
    if os.fork():
        os.kill(os.getpid(), 9)
    print("forked", flush=True)
    os._exit(len(sys.stdin.read()))

run_job(Job([sys.argv[1]], model="lr", pass_rows=20, out=sys.argv[2]), on_pass=fork_and_die)
"""
    command = [sys.executable, "-Wignore", "-c", code, job.files[0], tmp_path / "run"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert (parent.stdout.readline(), parent.wait()) == (b"forked\n", -signal.SIGKILL)
        assert run_job(job).resumed_passes == 1


@TARGETS
def test_the_spill_files_of_a_living_table_are_left_alone(tmp_path, name):
    spill = tmp_path / f"boxps-tier-{'0' * 16}" / "0.spill"
    spill.parent.mkdir()
    spill.touch()
    config = boxps.Config(memory_limit=1 << 30, ssd_path=tmp_path)
    with flocked(spill.parent / name):
        boxps.BoxWrapper(4, config=config).finalize()
        assert spill.exists()
    boxps.BoxWrapper(4, config=config).finalize()
    assert not spill.parent.exists()
