"""A local folder, whose system calls are its requests. Its process must preload `calls.cpp`."""

import ctypes
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from stores.requests import Requests

_JUDGE = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_char_p)


class Folder:
    def __init__(self, root):
        self.requests, self.root = Requests(), Path(root).resolve()

    def url(self, path):
        return str(self.root / path)

    def put(self, name, content):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_bytes(content)

    def contents(self, folder):
        files = (path for path in (self.root / folder).rglob("*") if path.is_file())
        return {str(path.relative_to(self.root / folder)): path.read_bytes() for path in files}

    def clear(self, folder):
        shutil.rmtree(self.root / folder, ignore_errors=True)


def build(folder):
    """Returns the library to preload."""
    library, source = Path(folder, "calls.so"), Path(__file__).with_name("calls.cpp")
    subprocess.run(["c++", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    return library


@contextmanager
def running(has_locks=True):
    with tempfile.TemporaryDirectory() as root:
        store, library = Folder(root), ctypes.CDLL(None)
        judge = _JUDGE(lambda *texts: store.requests.judge(*map(os.fsdecode, texts)))
        library.watch_calls(bytes(store.root), judge, has_locks)
        try:
            yield store
        finally:
            library.watch_calls(b"", None, True)
