"""A bucket on an S3 server in a process of its own, so that commands can reach it too."""

import socket
import subprocess
import sys
from itertools import count

import pytest

from boxps._data.fs import remote
from helpers import wait_until

KEY, SECRET = "AKIAEXAMPLEKEY", "very/secret+word"
BUCKETS = count()


@pytest.fixture(scope="module")
def s3_server(tmp_path_factory):
    """The endpoint, and the file in which it logs each request."""
    pytest.importorskip("moto")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log = tmp_path_factory.mktemp("s3") / "log"
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with log.open("wb") as sink, subprocess.Popen(command, stdout=sink, stderr=sink) as process:
        try:
            wait_until(lambda: process.poll() is not None or "Running on" in log.read_text())
            assert process.poll() is None, log.read_text()
            yield f"http://127.0.0.1:{port}", log
        finally:
            process.terminate()


class Bucket:
    def __init__(self, endpoint):
        boto3 = pytest.importorskip("boto3")
        self.name, self.client = f"bucket{next(BUCKETS)}", boto3.client("s3", endpoint_url=endpoint)
        self.client.create_bucket(Bucket=self.name)
        self.url, self.signed_url = f"s3://{self.name}", f"s3://{KEY}:{SECRET}@{self.name}"

    def put(self, key, content):
        self.client.put_object(Bucket=self.name, Key=key, Body=content)

    def contents(self, prefix):
        listed = self.client.list_objects_v2(Bucket=self.name, Prefix=prefix).get("Contents", [])
        names = [entry["Key"] for entry in listed if not entry["Key"].endswith("/")]
        return {n: self.client.get_object(Bucket=self.name, Key=n)["Body"].read() for n in names}


@pytest.fixture
def bucket(s3_server, monkeypatch, tmp_path):
    settings = {
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": s3_server[0],
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(remote, "_defaults", {})
    monkeypatch.chdir(tmp_path)
    made = Bucket(s3_server[0])
    yield made
    made.client.close()
