"""Remote folders as they really are: without markers, in pages, under a policy, and failing."""

from itertools import product

import pytest

import boxps
import stores
from boxps.trainer import Job, run_job
from helpers import push
from stores.requests import Verdict

pytestmark = pytest.mark.cpu_only

NAMES = ["a.csv", "hour=1/a.csv", "hour=1/b c.csv", "hour=2/minute=0/a.csv"]


@pytest.fixture(params=stores.REMOTE)
def store(request):
    with stores.running(request.param) as running:
        running.page_size = 3
        files = {name: f"label,n\n1,{n}\n".encode() for n, name in enumerate(NAMES)}
        stores.fill(running, "logs", files)
        running.put("logs2/a.csv", b"label,n\n1,9\n")
        yield running


@pytest.fixture
def numbers(read, store):
    """Which of the files a path stands for."""
    return lambda path: [row[0] for row in read(store.url(path), dense=["n"])["n"]]


def test_folders_without_markers_are_read_whole(numbers):
    assert numbers("logs") == numbers("logs/") == numbers("logs/**/*.csv") == [0, 1, 2, 3]
    assert numbers("logs/hour=1") == numbers("logs/hour=*/*.csv") == [1, 2]
    assert numbers("log*/a.csv") == [0, 9]
    with pytest.raises(FileNotFoundError):
        numbers("logs/hour=3")


# A refused look above the input, for a table's log, is only a warning.
@pytest.mark.filterwarnings("ignore:.*may not be listed:boxps.DataWarning")
@pytest.mark.parametrize("path", ["logs/hour=2", "logs/hour=*/?.csv"])
def test_a_failed_request_never_drops_a_file_or_calls_it_missing(store, numbers, sample, path):
    with store.requests.watched() as log:
        expected = numbers(path)
    assert expected
    for fault, at in sample(product(["refused", "refused twice"], range(len(log))), 11):
        with store.requests.failing(fault, at):
            try:
                outcome = numbers(path)
            except OSError as error:
                outcome = type(error)
        assert outcome in (expected, OSError, ConnectionAbortedError), (fault, at, log[at])


@pytest.mark.parametrize("store", ["gcs"], indirect=True)
def test_a_name_that_pyarrow_cannot_open_is_refused_and_not_skipped(store, numbers):
    store.put("logs//b.csv", b"label,n\n1,4\n")
    with pytest.raises(OSError, match=r"two slashes.*gs://bucket/logs//b\.csv"):
        numbers("logs")


@pytest.mark.parametrize(
    ("store", "folder"),
    [("s3", "teams/ctr"), ("s3", "teams/ctr/new/run"), ("gcs", "teams/ctr/new/run")],
    indirect=["store"],
)
def test_a_policy_limited_to_a_prefix_is_enough(store, box, write, tmp_path, folder):
    def policy(_, operation, path):
        is_absent = path not in {f"teams/{name}" for name in store.contents("teams")}
        # Without the right to list the bucket, S3 does not tell that a key is absent.
        is_probe = store.url("").startswith("s3") and operation == "read" and is_absent
        is_outside = not path.startswith("teams/ctr/")
        return Verdict.REFUSE if is_probe or is_outside else None

    for day in (20260101, 20260102):
        (tmp_path / f"{day}.csv").write_text("label,a\n" + "1,x\n0,y\n" * 20)
    logs, url = [str(tmp_path / "{date}.csv")], store.url(folder)
    with store.requests.watched(policy):
        for resumed, day in enumerate(["20260101", "20260102"]):
            result = run_job(Job(logs, model="lr", days=day, out=url))
            assert result.resumed_passes == resumed
        assert len(boxps.trainer.Trainer.load(url).box.table) == 2
        push(box, [1])
        with pytest.raises(boxps.CheckpointError, match="teams/other"):
            box.save(store.url("teams/other"))
