"""A local folder behind `hdfs://` paths, which reports errors as pyarrow's HDFS client does."""

import errno
import tempfile
from contextlib import contextmanager
from unittest.mock import patch

from pyarrow import fs

from boxps._data.fs import remote
from stores.local import Folder
from stores.requests import Verdict

_OPERATIONS = {
    "create_dir": "write",
    "delete_file": "remove",
    "move": "rename",
    "open_input_file": "read",
    "open_input_stream": "read",
    "open_output_stream": "write",
}


class HDFS(Folder):
    def __init__(self, root):
        super().__init__(root)
        self._files = fs.SubTreeFileSystem(str(self.root), fs.LocalFileSystem())

    def url(self, path):
        return f"hdfs://cluster/{path}"

    def get_file_info(self, question):
        if isinstance(question, fs.FileSelector):
            return self._request("list", "get_file_info", question.base_dir, question)
        try:
            return self._request("stat", "get_file_info", question, question)
        except OSError:
            return fs.FileInfo(question, fs.FileType.NotFound)

    def __getattr__(self, method):
        def call(*paths, **options):
            return self._request(_OPERATIONS[method], method, paths[-1], *paths, **options)

        return call

    def _request(self, operation, method, path, *arguments, **options):
        verdict = self.requests.judge(operation, path.lstrip("/"))
        if verdict != Verdict.REFUSE:
            answer = getattr(self._files, method)(*arguments, **options)
        if verdict != Verdict.SERVE:
            raise OSError(errno.EIO, "refused by the test")
        return answer


@contextmanager
def running():
    with tempfile.TemporaryDirectory() as root:
        store = HDFS(root)
        with patch.object(remote, "_connect", lambda *_: store):
            yield store
