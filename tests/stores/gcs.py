"""As much of Google Cloud Storage's JSON API as pyarrow uses, for one bucket in memory."""

import json
import re
import threading
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from email import message_from_bytes
from itertools import count, groupby
from typing import NamedTuple

from werkzeug import Request, Response

from stores.loopback import serving
from stores.requests import Requests

OBJECTS = "/storage/v1/b/bucket/o"


class Object(NamedTuple):
    content: bytes
    metadata: dict
    generation: int


def reply(body, status=200):
    return Response(json.dumps(body), status, mimetype="application/json")


def error(status, message):
    return reply({"error": {"code": status, "message": message}}, status)


class GCS:
    # A real page has 1,000 names.
    page_size = 1000

    def __init__(self):
        self.requests, self.port = Requests(), None
        self._objects, self._uploads = {}, {}
        self._numbers, self._guard = count(1), threading.Lock()

    def url(self, path):
        options = f"endpoint_override=127.0.0.1:{self.port}&scheme=http&retry_limit_seconds=5"
        return f"gs://anonymous@bucket/{path}?{options}"

    def put(self, name, content, metadata=None):
        self._objects[name] = Object(content, metadata or {}, next(self._numbers))

    def contents(self, folder):
        below = (name for name in self._objects if name.startswith(f"{folder}/"))
        return {
            name.removeprefix(f"{folder}/"): self._objects[name].content
            for name in below
            if not name.endswith("/")
        }

    def clear(self, folder):
        for name in [name for name in self._objects if name.startswith(f"{folder}/")]:
            del self._objects[name]

    def __call__(self, environ, start):
        request = Request(environ)
        request.get_data()
        with self._guard:
            return self._answer(request)(environ, start)

    def _answer(self, request):
        if request.path == "/storage/v1/b/bucket":
            return reply({"name": "bucket"})
        if request.path == OBJECTS:
            return self._list(request.args)
        if request.path == f"/upload{OBJECTS}":
            return self._begin_upload(request)
        if request.path == "/session":
            return self._upload(request)
        name, _, copy = request.path.removeprefix(f"{OBJECTS}/").partition("/rewriteTo/b/bucket/o/")
        if (found := self._objects.get(name)) is None:
            return error(404, f"No such object: {name}")
        if copy:
            self.put(copy, found.content, found.metadata)
            sizes = dict.fromkeys(("objectSize", "totalBytesRewritten"), str(len(found.content)))
            return reply({"done": True, "resource": self._resource(copy)} | sizes)
        if request.method == "DELETE":
            del self._objects[name]
            return Response(status=204)
        if request.args.get("alt") == "media":
            return Response(found.content).make_conditional(request, True, len(found.content))
        return reply(self._resource(name))

    def _resource(self, name):
        content, metadata, generation = self._objects[name]
        created = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=generation)
        return {
            "bucket": "bucket",
            "name": name,
            "size": str(len(content)),
            "generation": str(generation),
            "timeCreated": created.isoformat(),
            "metadata": metadata,
        }

    def _list(self, query):
        prefix, items, prefixes = query.get("prefix", ""), [], set()
        after = query.get("pageToken", "")
        names = sorted(name for name in self._objects if name.startswith(prefix))
        if "delimiter" in query:
            # A folder takes one place in a page, however much it holds.
            folders = groupby(names, lambda name: name[len(prefix) :].partition("/")[:2])
            names = [next(within) for _, within in folders]
        names = [name for name in names if name > after]
        for name in names[: self.page_size]:
            end = name.find("/", len(prefix)) + 1 if "delimiter" in query else 0
            if end:
                prefixes.add(name[:end])
            if not end or (end == len(name) and query.get("includeTrailingDelimiter") == "true"):
                items.append(self._resource(name))
        more = {"nextPageToken": names[self.page_size - 1]} if names[self.page_size :] else {}
        return reply({"items": items, "prefixes": sorted(prefixes)} | more)

    def _begin_upload(self, request):
        if request.args["uploadType"] == "resumable":
            name = request.args.get("name") or json.loads(request.data)["name"]
            session = str(next(self._numbers))
            self._uploads[session] = bytearray()
            location = f"http://127.0.0.1:{self.port}/session?id={session}&name={name}"
            return Response(headers={"Location": location})
        header = f"Content-Type: {request.content_type}\r\n\r\n".encode()
        resource, media = message_from_bytes(header + request.data).get_payload()
        resource = json.loads(resource.get_payload())
        name = request.args.get("name") or resource["name"]
        if request.args.get("ifGenerationMatch") == "0" and name in self._objects:
            return error(412, "conditionNotMet")
        self.put(name, media.get_payload(decode=True), resource.get("metadata"))
        return reply(self._resource(name))

    def _upload(self, request):
        received = self._uploads[request.args["id"]]
        received += request.data
        if re.search(r"/\*$", request.headers["Content-Range"]):
            return Response(status=308, headers={"Range": f"bytes=0-{len(received) - 1}"})
        self.put(request.args["name"], bytes(self._uploads.pop(request.args["id"])))
        return reply(self._resource(request.args["name"]))


def describe(request):
    if request.path == OBJECTS:
        return "list", request.args.get("prefix", "")
    name = request.path.removeprefix(OBJECTS).lstrip("/")
    if "/rewriteTo/" in name:
        return "rename", name.partition("/rewriteTo/b/bucket/o/")[2]
    if request.method in ("POST", "PUT"):
        return "write", request.args.get("name", "")
    return "remove" if request.method == "DELETE" else "read", name


@contextmanager
def running():
    store = GCS()
    refusal = json.dumps({"error": {"code": 403, "message": "refused by the test"}})
    with serving(store, store.requests, describe, refusal) as store.port:
        yield store
