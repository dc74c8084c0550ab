"""Each kind of folder that a model can be saved to, with a way to fail any request to it.

A store has `url(path)`, `put(name, content)`, `contents(folder)`, `clear(folder)` and `requests`.
"""

import ctypes
from contextlib import contextmanager

import pytest

REMOTE = ("s3", "gcs", "hdfs")
LOCAL = ("local", "local without locks")
# The local ones need a process that has preloaded `local.build`'s library.
IS_PRELOADED = hasattr(ctypes.CDLL(None), "watch_calls")
KINDS = LOCAL if IS_PRELOADED else REMOTE


@contextmanager
def running(kind):
    if kind in LOCAL:
        opened = pytest.importorskip("stores.local").running(has_locks=kind == "local")
    else:
        opened = pytest.importorskip(f"stores.{kind}").running()
    with opened as store, pytest.MonkeyPatch.context() as environment:
        environment.setenv("AWS_EC2_METADATA_DISABLED", "true")
        environment.setenv("no_proxy", "127.0.0.1")
        yield store


def fill(store, folder, contents):
    store.clear(folder)
    for name, content in contents.items():
        store.put(f"{folder}/{name}", content)
