"""What a job does about late files, crashes, lost manifests, and other writers in its folder."""

import json
import shutil
from itertools import product
from pathlib import Path

import pytest

import boxps
from boxps import CheckpointError, DataError, DataWarning
from boxps._data.fs import paths
from boxps._engine import checkpoints
from boxps.trainer import Job, Trainer, run_job
from boxps.trainer._fit import instance_of
from boxps.trainer._history import exports as _exports
from boxps.trainer._history.figures import Log
from boxps.trainer._history.files import read
from boxps.trainer._history.store import Store
from boxps.trainer._job import finished_days
from helpers import contents, wait_until

pytestmark = pytest.mark.cpu_only

DAYS = ("20260101", "20260102", "20260103")
LONG_S3 = pytest.param("s3", marks=pytest.mark.long)


class CrashError(Exception):
    pass


@pytest.fixture(autouse=True)
def logs(tmp_path, monkeypatch):
    """Each day has three files, and two passes."""
    monkeypatch.chdir(tmp_path)
    for day in DAYS:
        for part in "abc":
            write(f"{day}/{part}.csv")


@pytest.fixture
def out(request):
    return "run" if request.param == "local" else f"{request.getfixturevalue('bucket').url}/run"


def clicks(name, count=40):
    return "label,item\n" + "".join(f"{n % 2},{name}{n % 10}\n" for n in range(count))


def write(name, count=40):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(clicks(name, count))


def train(last=DAYS[0], out="run", on_pass=None, files="{date}", first=DAYS[0], **options):
    job = Job([files], days=f"{first}..{last}", out=out, pass_rows=100, **options)
    return run_job(job, on_pass=on_pass)


def crash_before_commit(number, **options):
    """Leaves the export that comes before that commit, but no checkpoint of it."""
    save = Store._save_checkpoint
    save_base = checkpoints.save_base

    def save_or_crash(store, *arguments):
        if store.latest + 1 == number:
            raise CrashError
        return save(store, *arguments)

    def save_base_or_crash(engine, base, checkpoint, *arguments):
        if max(checkpoint.folder.numbers(), default=0) + 1 == number:
            elsewhere = checkpoint._replace(folder=boxps._core.Folder("elsewhere", True))
            save_base(engine, base, elsewhere, *arguments)
            raise CrashError
        return save_base(engine, base, checkpoint, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Store, "_save_checkpoint", save_or_crash)
        patch.setattr(checkpoints, "save_base", save_base_or_crash)
        with pytest.raises(CrashError):
            train(**options)


def crash(*_):
    raise CrashError


def exports(out, below):
    """The id of each, by its path in the run."""
    folders = boxps._saving.model_folders(paths.locate(out))
    named = {str(folder).removeprefix(f"{out}/"): folder for folder in folders}
    return {
        name: json.loads(boxps._saving.for_reading(folder).commit(None).manifest())["id"]
        for name, folder in named.items()
        if name.startswith(below)
    }


def stored(folder):
    """The bytes of every file, here or on S3."""
    children = [one for one in paths.locate(folder).children() if not one.name.startswith(".")]
    files = {str(one): read(one) for one in children if not one.is_folder()}
    return files | {
        n: data for one in children if one.is_folder() for n, data in stored(one).items()
    }


class TestLateFiles:
    @pytest.mark.parametrize("deleted", ["", "a", "ac", "abc"])
    @pytest.mark.parametrize("name", ["late", "b"])
    def test_they_are_named_however_many_others_are_gone(self, deleted, name):
        train()
        for part in deleted:
            Path(DAYS[0], f"{part}.csv").unlink()
        assert train().resumed_passes == 2
        write(f"{DAYS[0]}/{name}.csv", 41)
        with pytest.raises(DataError, match=rf"\(late or changed: {DAYS[0]}/{name}.csv\)"):
            train(DAYS[1])

    def test_a_file_may_be_renamed_or_written_again_but_not_doubled(self, monkeypatch):
        train()
        Path(DAYS[0], "a.csv").unlink()
        Path(DAYS[0], "b.csv").rename(f"{DAYS[0]}/z.csv")
        write(f"{DAYS[0]}/c.csv")
        assert train(DAYS[1]).passes == 4
        with monkeypatch.context() as patch:
            patch.setattr(boxps._core, "file_digest", crash)
            assert train(DAYS[1]).resumed_passes == 4
        shutil.copy(f"{DAYS[0]}/c.csv", f"{DAYS[0]}/copy.csv")
        with pytest.raises(DataError, match=f"changed: {DAYS[0]}/copy.csv"):
            train(DAYS[1])

    def test_a_remote_one_is_named_though_it_is_as_large_as_one_that_is_gone(self, bucket):
        for part in "abc":
            bucket.put(f"{DAYS[0]}/{part}.csv", clicks(part))
        train(files=bucket.url + "/{date}")
        for part in "ab":
            bucket.client.delete_object(Bucket=bucket.name, Key=f"{DAYS[0]}/{part}.csv")
        assert train(files=bucket.url + "/{date}").resumed_passes == 2
        bucket.put(f"{DAYS[0]}/d.csv", clicks("d"))
        with pytest.raises(DataError, match=f"changed: {bucket.url}/{DAYS[0]}/d.csv"):
            train(files=bucket.url + "/{date}")

    @pytest.fixture
    def _earlier_run(self, monkeypatch):
        """Its finished day has only the three fields that the first release kept."""
        describe = finished_days.describe
        with monkeypatch.context() as patch:
            patch.setattr(finished_days, "describe", lambda files: describe(files)[:3])
            train()

    @pytest.mark.usefixtures("_earlier_run")
    def test_of_an_earlier_release_s_day_the_newest_files_are_named(self):
        write(f"{DAYS[0]}/late.csv")
        with pytest.raises(DataError, match=f"the newest now are: {DAYS[0]}/late.csv, "):
            train()
        for part in "ab":
            Path(DAYS[0], f"{part}.csv").unlink()
        with pytest.warns(DataWarning, match=f"first: {DAYS[0]}/late.csv, {DAYS[0]}/c.csv$"):
            assert train(DAYS[1]).passes == 4

    @pytest.mark.usefixtures("_earlier_run")
    def test_such_a_day_is_known_file_by_file_once_it_has_been_seen_whole(self):
        train(DAYS[1])
        for part in "ab":
            Path(DAYS[0], f"{part}.csv").unlink()
        train(DAYS[1])
        write(f"{DAYS[0]}/late.csv")
        with pytest.warns(DataWarning, match=f"first: {DAYS[0]}/late.csv$"):
            train(DAYS[1])


class TestOrphanedExports:
    @pytest.mark.parametrize(
        ("out", "commit"), [*product(["local"], [1, 2, 3]), ("s3", 2), ("s3", 3)], indirect=["out"]
    )
    def test_running_and_new_servers_leave_them_for_the_new_history(self, out, commit):
        def serves(one):
            with boxps.Client(one.target) as client:
                status = client.status()
            return (status["version"], status["faults"]) == (latest, [])

        crash_before_commit(commit, out=out)
        name, orphan = sorted(exports(out, "serving").items(), key=lambda x: "base" in x[0])[-1]
        with boxps.Server.create_local_server(out, poll_seconds=0.02) as running:
            write(f"{DAYS[0]}/{'0' if commit == 1 else 'late'}.csv", 300)
            with pytest.raises(CrashError):
                train(out=out, on_pass=crash)
            *_, latest = exports(out, "serving").values()
            wait_until(lambda: serves(running))
        with boxps.Server.create_local_server(out) as new:
            assert serves(new)
        assert exports(out, "aband") == {name.replace("serving", f"abandoned-{commit - 1}"): orphan}

    def test_each_crash_after_the_same_commit_keeps_its_own(self):
        orphans = []
        for count in (41, 42, 43):
            write(f"{DAYS[0]}/late.csv", count)
            crash_before_commit(2)
            orphans.append(exports("run", "serving")[f"serving/{DAYS[0]}/delta-0002"])
        train(), train(out="unbroken")
        assert list(exports("run", "abandoned").values()) == orphans
        assert exports("run", "serving") == exports("unbroken", "serving")

    def test_one_in_the_folder_of_a_checkpoint_s_export_goes_at_a_resume(self, bucket, monkeypatch):
        out = f"{bucket.url}/run"
        name = f"{DAYS[0]}/delta-0002"
        crash_before_commit(2, out=out)
        orphan = exports(out, "serving")[f"serving/{name}"]
        write(f"{DAYS[0]}/late.csv")
        with monkeypatch.context() as patch:
            patch.setattr(_exports, "move", crash)
            with pytest.raises(CrashError):
                train(out=out)
        with pytest.raises(TimeoutError):
            train(out=out, done_marker="never", wait=0)
        assert exports(out, "abandoned") == {f"abandoned-1/{name}": orphan}
        assert sum("manifest" in file for file in bucket.contents(f"run/serving/{name}")) == 1

    @pytest.mark.parametrize("out", ["local", "s3"], indirect=True)
    def test_a_move_that_is_cut_short_is_finished(self, out, monkeypatch, run):
        def leave_the_manifest(folder, names, target):
            move(folder, [name for name in names if "manifest" not in name], target)
            raise CrashError

        crash_before_commit(3, out=out)
        orphan = exports(out, "serving")[f"serving/{DAYS[0]}/base"]
        move = _exports.move
        write(f"{DAYS[0]}/late.csv", 300)
        with monkeypatch.context() as patch:
            patch.setattr(_exports, "move", leave_the_manifest)
            with pytest.raises(CrashError):
                train(out=out)
        train(out=out)
        assert list(exports(out, "abandoned").values()) == [orphan]
        assert run("inspect", out, "--verify")[0] == 0

    def test_the_base_of_another_init_is_one(self):
        train(out="first")
        crash_before_commit(1, init="first")
        train()
        assert list(exports("run", "abandoned")) == ["abandoned-0/init/base"]
        assert not exports("run", "serving/init")


class TestLostManifests:
    @pytest.mark.parametrize("left", ["*", "0*", "*.jsonl", "serving"])
    def test_any_trace_of_a_run_makes_the_folder_damaged_and_not_new(self, left):
        train(DAYS[1])
        kept = set(Path("run").glob(left)) - set(Path("run").glob("manifest-*"))
        for path in set(Path("run").glob("[!.]*")) - kept:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        before = contents("run")
        with pytest.raises(CheckpointError, match="damaged: it has no manifest"):
            train(DAYS[2], first=DAYS[2])
        assert contents("run") == before

    def test_verify_notices(self, run):
        train()
        for manifest in Path("run").glob("manifest-*"):
            manifest.unlink()
        assert "but no manifest" in run("inspect", "run", "--verify")[2]

    @pytest.mark.parametrize("lost", ["day 2", "pass 3"])
    def test_the_latest_alone_is_made_again(self, lost):
        expected = train(DAYS[1], out="unbroken").trainer.box.table.fingerprint()
        if lost == "day 2":
            train(DAYS[1])
        else:
            train()
            with pytest.raises(CrashError):
                train(DAYS[1], on_pass=crash)
        max(Path("run").glob("manifest-*")).unlink()
        with pytest.warns(DataWarning, match=f"the checkpoint of {lost} has lost its manifest"):
            assert train(DAYS[1]).trainer.box.table.fingerprint() == expected
        assert exports("run", "serving") == exports("unbroken", "serving")

    @pytest.mark.parametrize("has_figures", [True, False])
    def test_more_are_given_up_only_by_a_rollback(self, has_figures):
        options = {"config": {"keep_checkpoints": 9}}
        train(DAYS[1], **options)
        for path in sorted(Path("run").glob("manifest-*"))[3:]:
            path.unlink()
        for path in [] if has_figures else Path("run").glob("*.jsonl"):
            path.unlink()
        before = contents("run")
        with pytest.raises(CheckpointError, match=r"that of commit 3, but .* --resume-from 2"):
            train(DAYS[2], first=DAYS[2], **options)
        assert contents("run") == before
        assert train(DAYS[1], resume_from=2, **options).passes == 4

    def test_that_of_a_rollback_is_missed_too(self, monkeypatch):
        train(DAYS[1])
        monkeypatch.setattr(boxps.trainer._daily.Run, "_train_day", crash)
        with pytest.raises(CrashError):
            train(DAYS[1], resume_from=3)
        max(Path("run").glob("manifest-*")).unlink()
        with pytest.raises(CheckpointError, match="abandoned-7 is of a later one"):
            train(DAYS[1])

    def test_a_rollback_passes_over_a_damaged_one_but_not_over_a_failed_read(self):
        train()
        second = Path("run/manifest-00000002.json")
        second.rename("manifest")
        second.mkdir()
        with pytest.raises(CheckpointError, match="cannot be read"):
            train(resume_from=1)
        second.rmdir()
        second.write_text(Path("manifest").read_text()[:-9])
        assert train(resume_from=1).resumed_passes == 1


class TestOtherWriters:
    @pytest.mark.parametrize("out", ["local", LONG_S3], indirect=True)
    def test_no_save_goes_into_a_job_s_folders(self, out):
        train(out=out)
        trainer = Trainer.load(out)
        before = stored(out)
        box = trainer.box
        base = f"{out}/serving/{DAYS[0]}/base"
        for save in (
            lambda: trainer.save(out),
            lambda: box.save(f"{out}/"),
            lambda: box.save_base(out, "base"),
            lambda: box.save_base("batch", base),
            lambda: box.save_delta(f"{out}/serving/{DAYS[1]}/delta-0001"),
            lambda: trainer.save(f"{out}/serving/best/model"),
            lambda: trainer.save(f"{out}/abandoned-4"),
        ):
            with pytest.raises(CheckpointError, match="of a job"):
                save()
        assert stored(out) == before
        trainer.save(f"{out}/copy")
        for _ in range(2):
            box.save_base("own", f"own/serving/{DAYS[0]}/base")
        assert train(DAYS[1], out).passes == 4

    @pytest.mark.parametrize("harm", [Path.unlink, lambda manifest: manifest.write_text("{")])
    def test_nor_into_one_whose_manifest_is_lost_or_damaged(self, harm):
        trainer = run_job(Job([DAYS[0]], out="run")).trainer
        harm(Path("run/manifest-00000001.json"))
        before = contents("run")
        with pytest.raises(CheckpointError, match="folder of a job"):
            trainer.save("run")
        assert contents("run") == before

    def test_a_job_s_export_is_known_without_the_folder_above(self):
        box = train().trainer.box
        shutil.copytree("run/serving", "mirror/serving")
        with pytest.raises(CheckpointError, match="among the exports of a job"):
            box.save_delta(f"mirror/serving/{DAYS[0]}/delta-0002")

    def test_a_rollback_mends_a_run_that_an_earlier_release_has_saved_into(self):
        model = instance_of(train().trainer)
        with boxps._saving.for_writing("run") as folder:
            to = checkpoints.Destination(folder, model.extras(model.tensors(), None))
            checkpoints.save(model.engine, to)
        with pytest.raises(CheckpointError, match="--resume-from goes back"):
            train(DAYS[1])
        assert train(DAYS[1], resume_from=2).passes == 4

    def test_no_command_s_output_replaces_a_part_of_the_run(self, run):
        train()
        before = contents("run")
        for name in ("manifest-00000003.json", "passes.jsonl", min(Path("run").glob("0*")).name):
            for command in (("predict", "run", DAYS[0]), ("report", "run")):
                assert "a part of the saved model" in run(*command, "--output", f"run/{name}")[2]
        assert contents("run") == before

    def test_without_a_lock_a_second_job_changes_nothing_by_starting(self, bucket, monkeypatch):
        def start_another_and_save(store, *arguments):
            before = bucket.contents("run")
            with pytest.raises(TimeoutError):
                train(DAYS[1], out, done_marker="never", wait=0)
            starts.append(bucket.contents("run") == before)
            save_checkpoint(store, *arguments)

        out = f"{bucket.url}/run"
        save_checkpoint = Store._save_checkpoint
        starts = []
        monkeypatch.setattr(Store, "_save_checkpoint", start_another_and_save)
        train(out=out)
        assert starts == [True, True]

    @pytest.mark.parametrize(
        "step", [pytest.param("_begin_save", marks=pytest.mark.long), "_save_checkpoint"]
    )
    def test_the_job_that_is_overtaken_stops_and_spoils_nothing(self, bucket, monkeypatch, step):
        def let_another_pass(store, *arguments):
            monkeypatch.setattr(Store, step, real)
            train(out=out)
            seen.append(bucket.contents("run"))
            return real(store, *arguments)

        out = f"{bucket.url}/run"
        real = getattr(Store, step)
        seen = []
        monkeypatch.setattr(Store, step, let_another_pass)
        with pytest.raises(CheckpointError, match="another process is writing"):
            train(out=out)
        assert seen == [bucket.contents("run")]
        train(out="unbroken")
        assert exports(out, "serving") == exports("unbroken", "serving")

    def test_a_remote_line_of_figures_that_a_second_job_has_put_in_is_there_once(self, bucket):
        def append_late(log, folder, line):
            if log.name == "days" and line["save_seconds"] is not None:
                train(out=out)
                assert b'"save_seconds": null' in bucket.contents(name)[name]
            append(log, folder, line)

        out = f"{bucket.url}/run"
        name = "run/days-000000.jsonl"
        log = Log
        with pytest.MonkeyPatch.context() as patch:
            append = log.append
            patch.setattr(log, "append", append_late)
            train(out=out)
        (line,) = bucket.contents(name)[name].splitlines()
        assert json.loads(line)["save_seconds"] > 0
