"""One bucket of moto's S3."""

from contextlib import contextmanager

from moto.core import DEFAULT_ACCOUNT_ID
from moto.s3.models import s3_backends
from moto.server import create_backend_app

from stores.loopback import serving
from stores.requests import Requests


class S3:
    def __init__(self):
        self.requests, self.port = Requests(), None
        self._backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self._backend.reset()
        self._bucket = self._backend.create_bucket("bucket", "us-east-1")

    def url(self, path):
        options = f"endpoint_override=127.0.0.1:{self.port}&scheme=http&region=us-east-1"
        return f"s3://key:password@bucket/{path}?{options}"

    def put(self, name, content):
        self._backend.put_object("bucket", name, content)

    def contents(self, folder):
        return {
            name.removeprefix(f"{folder}/"): self._bucket.keys[name].value
            for name in self._below(folder)
            if not name.endswith("/")
        }

    def clear(self, folder):
        for name in self._below(folder):
            self._backend.delete_object("bucket", name)

    def _below(self, folder):
        return [name for name in self._bucket.keys if name.startswith(f"{folder}/")]


def describe(request):
    if "list-type" in request.args:
        return "list", request.args.get("prefix", "")
    name = request.path.removeprefix("/bucket").lstrip("/")
    if "x-amz-copy-source" in request.headers:
        return "rename", name
    return {"PUT": "write", "POST": "write", "DELETE": "remove"}.get(request.method, "read"), name


@contextmanager
def running():
    store = S3()
    refusal = "<Error><Code>AccessDenied</Code><Message>refused by the test</Message></Error>"
    with serving(create_backend_app("s3"), store.requests, describe, refusal) as store.port:
        yield store
