"""A plain HTTP client on a real socket, and a scorer that a test can hold up."""

import http.client
import json
import socket
import threading
from typing import NamedTuple
from urllib.parse import urlsplit

from helpers import wait_until

PREDICT = "/v1/models/default:predict"


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        assert self.headers["content-type"] == "application/json"
        return json.loads(self.body)

    def failure(self):
        """The status, and the message of a body that has nothing else."""
        ((name, message),) = self.json().items()
        assert name == "error"
        assert ("retry-after" in self.headers) == (self.status in (429, 503))
        return f"{self.status} {message}"


def head(path=PREDICT, method="POST", **headers):
    lines = [f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items()]
    return f"{method} {path} HTTP/1.1\r\nhost: localhost\r\n{''.join(lines)}\r\n".encode()


def post(body, path=PREDICT, **headers):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return head(path, content_length=len(body), **headers) + body


def get(path, **headers):
    return head(path, "GET", **headers)


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


class Link:
    """One connection."""

    def __init__(self, url, tls=None, receive_buffer=None):
        address = urlsplit(url)
        self.socket = socket.socket()
        if receive_buffer:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        self.socket.settimeout(30)
        self.socket.connect((address.hostname, address.port))
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_hostname=address.hostname)
        self._file = self.socket.makefile("rb")

    def send(self, data):
        self.socket.sendall(data)
        return self

    def read(self, has_body=True):
        status = int(self._file.readline().split()[1])
        headers = http.client.parse_headers(self._file)
        size = int(headers.get("content-length", 0)) if has_body else 0
        return Answer(status, headers, self._file.read(size))

    def ask(self, request):
        return self.send(request).read()

    def rest(self):
        """All that comes until the server ends the connection."""
        pieces = []
        try:
            while piece := self._file.read1():
                pieces.append(piece)
        except ConnectionResetError:
            pass
        return b"".join(pieces)

    def close(self):
        self._file.close()
        self.socket.close()


class Gate:
    """In place of `Scorer.predict_json`: it replies with the body, once it is open."""

    def __init__(self):
        self.opened = threading.Event()
        self.opened.set()
        self.bodies = []

    def __call__(self, body, version=None):
        self.bodies.append(body)
        assert self.opened.wait(60)
        return body

    def wait_for(self, count):
        wait_until(lambda: len(self.bodies) >= count)
