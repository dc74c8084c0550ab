"""Input, checkpoints and exports on S3, against a server on loopback."""

import gzip
import json
import traceback
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import boxps
from boxps._data.fs import remote
from boxps.trainer import Job
from helpers import push
from stores.bucket import KEY, SECRET

pytestmark = pytest.mark.cpu_only


def clicks(seed):
    return ("label,a\n" + "".join(f"{n % 3 // 2},{n * seed % 31}\n" for n in range(300))).encode()


def as_parquet(text):
    sink = pa.BufferOutputStream()
    pq.write_table(pyarrow.csv.read_csv(pa.BufferReader(text)), sink, row_group_size=100)
    return sink.getvalue().to_pybytes()


def test_remote_files_give_the_records_of_local_ones(read, write, bucket):
    files = {
        "a.csv": clicks(1),
        "b.csv.gz": gzip.compress(clicks(2)),
        "c/d e.parquet": as_parquet(clicks(3)),
    }
    for name, content in (files | {"_SUCCESS": b"", ".a.crc": b"x"}).items():
        bucket.put(f"logs/{name}", content)
    expected = read([write(clicks(seed), ".csv") for seed in (1, 2, 3)])
    for source in ("logs", "logs/", "l?gs/*"):
        assert read(f"{bucket.url}/{source}") == expected
    assert read([f"{bucket.url}/logs/{name}" for name in files]) == expected
    assert read(f"{bucket.url}/logs/b*", pipe_command="zcat")["a"] == expected["a"][300:600]
    with pytest.raises(FileNotFoundError, match=f"{bucket.url}/logs/z.csv"):
        read(f"{bucket.url}/logs/z.csv")
    for name in list(files)[1:]:
        bucket.put(name, files[name][:-9])
        with pytest.raises(boxps.DataError, match="cut short"):
            read(f"{bucket.url}/{name}")


def test_checkpoints_and_exports_work_there_and_the_manifest_comes_last(box, bucket, s3_server):
    model, base, delta = (f"{bucket.url}/{name}" for name in ("model", "base", "delta"))
    for seed in range(5):
        push(box, range(seed * 50, 1000), seed=seed)
        box.save(model, tensors={"w": [seed]})
    writes = [
        line
        for line in s3_server[1].read_text().splitlines()
        if f"PUT /{bucket.name}/model/" in line
    ]
    fifth = [line for line in writes if "00000005" in line]
    assert ["manifest" in line for line in fifth] == [False] * (len(fifth) - 1) + [True]
    assert sum("manifest" in name for name in bucket.contents("model")) == 3
    restored = boxps.BoxWrapper(4)
    assert restored.load(model).tensors["w"].tolist() == [4]
    assert restored.table.fingerprint() == box.table.fingerprint()
    box.save_base(model, base)
    push(box, [5, 5000])
    box.save_delta(delta)
    serving = boxps.ServingTable(base)
    assert serving.apply(delta)
    assert (serving.pull([5, 6, 5000]) == box.table.pull([5, 6, 5000])).all()
    rows = next(name for name in bucket.contents("base") if name.endswith(".rows"))
    bucket.put(rows, bucket.contents(rows)[rows][:-1])
    with pytest.raises(boxps.CheckpointError, match=rows):
        boxps.ServingTable(base)


def test_a_daily_job_runs_resumes_and_rolls_back_there(report, run, bucket):
    for seed, day in enumerate(("20260101", "20260102"), 1):
        Path(f"{day}.csv").write_bytes(clicks(seed))
        bucket.put(f"{day}/part-0.parquet", as_parquet(clicks(seed)))
        bucket.put(f"{day}/_SUCCESS", b"")
    common = ("--pass-rows", 200, "--days", "20260101..20260102")
    expected = report("{date}.csv", *common, "--out", "run")["fingerprint"]
    logs, out = bucket.signed_url + "/{date}", f"{bucket.signed_url}/run"
    command = (logs, *common, "--done-marker", f"{logs}/_SUCCESS", "--wait", 0, "--out", out)
    assert report(*command, "--days", "20260101")["passes"] == 2
    for more, resumed in [((), 2), ((), 4), (("--resume-from", 3), 3)]:
        figures = report(*command, *more)
        assert (figures["resumed_passes"], figures["fingerprint"]) == (resumed, expected)
    assert any("/20260102/base/manifest" in name for name in bucket.contents("run/abandoned-"))
    assert json.loads(run("inspect", out, "--verify", "--json")[1])["commits"] == 3 + 6 + 2
    assert run("predict", out, "20260101.csv")[1] == run("predict", "run", "20260101.csv")[1]
    stored = b"".join(bucket.contents("run").values())
    assert (b"secret" in stored, KEY.encode() in stored) == (False, False)
    bucket.put("20260102/part-0.parquet", as_parquet(clicks(2)[:-5]))
    assert "have changed" in run("train", *command)[2]


def test_afs_paths_resolve_against_the_file_system_that_was_set(box, read, bucket, tmp_path):
    with pytest.raises(ValueError, match="init_afs_api"):
        read("afs:/a.csv")
    bucket.put("root/logs/a.csv", clicks(1))
    (tmp_path / "a.csv").write_bytes(clicks(1))
    boxps.BoxPSDataset(box).set_hdfs_config(f"file://{tmp_path}", "")
    expected = read("hdfs:/a.csv")
    assert read("afs:/a.csv") == expected
    box.init_afs_api(f"{bucket.url}/root", f"{KEY},{SECRET}", "client.conf")
    assert read("afs:/logs/a.csv") == read("afs://cluster:9902/logs") == expected
    assert remote.parse("afs:/logs")[0].password == SECRET
    push(box, [1])
    box.save("afs:/model")
    assert any("manifest" in name for name in bucket.contents("root/model"))


def test_no_secret_is_shown(box, read, run, bucket, s3_server):
    bucket.put("bad.csv", b"label,a\n7,x\n")
    absent = bucket.signed_url.replace("bucket", "absent")
    query = f"{bucket.url}/bad.csv?region=secret&endpoint_override={s3_server[0]}"
    box.init_afs_api(bucket.url, f"{KEY},{SECRET}")
    texts = [repr(Job([absent], out=absent, pipe_command=f"login {SECRET}"))]
    for call in (
        lambda: read(f"{bucket.signed_url}/bad.csv"),
        lambda: read(f"{bucket.signed_url}/missing.csv"),
        lambda: read(f"{bucket.signed_url}/bad.csv?unknown=secret"),
        lambda: read(query),
        lambda: read(f"s3://{KEY}:7/secret@{bucket.name}/bad.csv"),
        lambda: read(f"s3://{KEY}:a/b@secret@{bucket.name}/bad.csv"),
        lambda: read(f"{bucket.url}/bad.csv", pipe_command="login secret )"),
        lambda: Job.from_toml(absent),
        lambda: boxps.read_feed_description(absent),
        lambda: boxps.Config(memory_limit=1 << 30, ssd_path=absent),
        lambda: read("afs:/bad.csv"),
        lambda: read(absent.replace("s3", "ftp")),
        lambda: read(Path(absent)),
        lambda: box.save(f"{absent}/model"),
        lambda: box.load(f"{bucket.signed_url}/model"),
        lambda: box.init_afs_api(f"{KEY},{SECRET}", bucket.url),
    ):
        with pytest.raises((boxps.BoxPSError, ValueError, OSError)) as caught:
            call()
        texts += traceback.format_exception(caught.value, limit=0)
    texts += [box.save(f"{bucket.signed_url}/model"), *run("train", "a", "--seed", absent)[1:]]
    data = boxps.BoxPSDataset(box)
    data.init(filelist=[absent], fs_name=bucket.url, fs_ugi=f"{KEY},{SECRET}", pipe_command=SECRET)
    assert [text for text in [*texts, data.desc()] if "secret" in text or KEY in text] == []


@pytest.mark.parametrize(
    ("path", "site", "user", "inside"),
    [
        ("gs://logs/a@b/c?.csv", "gs://logs", "", "logs/a@b/c?.csv"),
        ("hdfs://other:8020/a@b", "hdfs://other:8020", "", "/a@b"),
        ("hdfs://me@other/a", "hdfs://other", "me", "/a"),
        ("hdfs://name:9000/a", "hdfs://name:9000", "hadoop", "/a"),
        ("hdfs:/a", "hdfs://name:9000", "hadoop", "/a"),
        ("afs:a/b", "hdfs://name:9000", "hadoop", "/a/b"),
    ],
)
def test_other_schemes_are_parsed(box, monkeypatch, path, site, user, inside):
    monkeypatch.setattr(remote, "_defaults", {})
    boxps.BoxPSDataset(box).set_hdfs_config("afs://name:9000", "hadoop,pass,word")
    found, rest = remote.parse(path)
    assert (str(found), found.user, found.arrow_path(rest)) == (site, user, inside)
    assert found.password == ("pass,word" if user == "hadoop" else "")
