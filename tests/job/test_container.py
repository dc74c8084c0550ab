"""A job within the limits of its cgroups."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import boxps
from boxps import _container
from boxps.trainer import Job, Trainer, run_job

pytestmark = pytest.mark.cpu_only

MIB = 1 << 20
FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    2: ("memory.max", "memory.current", "inactive_file"),
}


def write_new_keys(path, count, seed):
    random = np.random.default_rng(seed)
    ids = {f"c{number}": random.integers(0, 1 << 62, count // 2).repeat(2) for number in range(8)}
    pyarrow.parquet.write_table(pa.table({"label": random.integers(0, 2, count), **ids}), path)


@pytest.fixture(params=FILES)
def set_usage(request, tmp_path, monkeypatch):
    """The files of a cgroup whose parent has a limit of 1000 MiB."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_container, "_PROC", tmp_path / "proc")
    limit, usage, cache = FILES[request.param]
    own, kind = (
        ("0::", "cgroup2 none rw") if request.param == 2 else ("4:memory:", "cgroup x memory")
    )
    files = {
        "proc/self/cgroup": f"3:cpu:/other\n{own}/host/pod/job\n",
        "proc/self/mountinfo": (
            f"1 0 8:1 / / rw - ext4 /dev/a rw\n9 1 0:9 /host {tmp_path}/cg rw shared:1 - {kind}\n"
        ),
        f"cg/pod/{limit}": f"{1000 * MIB}\n",
        f"cg/pod/job/{limit}": "max\n" if request.param == 2 else f"{2**63 - 4096}\n",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)

    def write(used, cached=0):
        Path("cg/pod/memory.stat").write_text(f"anon 5\n{cache} {cached * MIB}\n")
        Path("cg/pod", usage).write_text(f"{used * MIB}\n")

    return write


def test_a_job_near_its_memory_limit_stops_and_resumes(set_usage):
    write_new_keys("log.parquet", 60_000, 0)
    job = Job(["log.parquet"], model="fm", pass_rows=10_000, out="run")
    set_usage(990, cached=800)
    with pytest.raises(boxps.MemoryLimitError, match=r"990 MiB of .* 1000 MiB.*--memory-limit"):
        run_job(job, on_pass=lambda _: set_usage(990))
    # Nothing is watched once the job has ended.
    assert len(Trainer.load("run").box.table) > 0
    set_usage(100)
    resumed = run_job(job)
    unbroken = run_job(Job(["log.parquet"], model="fm", pass_rows=10_000))
    assert 0 < resumed.resumed_passes < 6
    assert resumed.trainer.box.table.fingerprint() == unbroken.trainer.box.table.fingerprint()


def test_swap_that_the_container_may_use_counts(set_usage):
    Path("proc/meminfo").write_text("MemFree: 1 kB\nSwapFree: 512000 kB\n")
    assert [limit.bytes for limit in _container.memory_limits()] == [1500 * MIB]
    Path("cg/pod/memory.swap.max").write_text("0\n")
    Path("cg/pod/memory.memsw.limit_in_bytes").write_text(f"{1000 * MIB}\n")
    assert [limit.bytes for limit in _container.memory_limits()] == [1000 * MIB]


def test_from_python_the_libraries_follow_the_cpu_quota(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    pytest.importorskip("boxps.torch")
    seen = set()

    class Watched(boxps.torch.DNN):
        def forward(self, batch):
            seen.add((torch.get_num_threads(), pa.cpu_count()))
            return super().forward(batch)

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(_container, "cpu_quota", lambda: 1)
    before = torch.get_num_threads(), pa.cpu_count()
    write_new_keys(tmp_path / "log.parquet", 100, 0)
    run_job(Job([tmp_path / "log.parquet"], model=Watched, threads=1))
    assert (seen, (torch.get_num_threads(), pa.cpu_count())) == ({(1, 1)}, before)


@contextmanager
def own_cgroup(limit):
    """A child of this process's cgroup, so that all limits above it still hold."""
    for parent in _container._memory_cgroups():
        if (parent / FILES[1][0]).exists() or (parent / FILES[2][0]).exists():
            break
    else:
        pytest.skip("there is no cgroup with a memory controller")
    folder = parent / f"boxps-test-{os.getpid()}"
    try:
        try:
            folder.mkdir()
            version = 1 if (folder / FILES[1][0]).exists() else 2
            (folder / FILES[version][0]).write_text(str(limit))
        except OSError as error:
            pytest.skip(f"no cgroup can be made here: {error}")
        yield folder / "cgroup.procs"
    finally:
        with suppress(FileNotFoundError):
            folder.rmdir()


@pytest.mark.long
@pytest.mark.parametrize("limit", [400 * MIB, 700 * MIB])
def test_in_a_real_cgroup_the_job_is_not_killed_and_the_advice_works(tmp_path, limit):
    if _container._meminfo("SwapFree"):
        pytest.skip("the job would swap")
    write_new_keys(tmp_path / "log.parquet", 2_000_000, 0)
    train = [sys.executable, "-m", "boxps", "train", "log.parquet", "--model", "fm", "--json"]
    train += ["--pass-rows", "50000", "--out", "run"]
    with own_cgroup(limit) as members:
        joined = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', members, *train]
        stopped = subprocess.run(joined, cwd=tmp_path, capture_output=True, text=True)
        assert (stopped.returncode, "--memory-limit" in stopped.stderr) == (1, True), stopped.stderr
        if limit > 400 * MIB:
            tier = ["--memory-limit", "300M", "--ssd-path", "ssd"]
            report = json.loads(subprocess.check_output([*joined, *tier], cwd=tmp_path))
            assert report["passes"] == 40 > report["resumed_passes"] > 0
