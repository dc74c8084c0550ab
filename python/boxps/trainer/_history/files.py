"""Reads small files, and replaces them atomically, on a local or a remote file system."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from boxps._data.fs.paths import Location


def read(file: Location, *, must_exist: bool = False) -> bytes:
    """A file that is not there is empty, unless it must exist."""
    if not must_exist and file.info() is None:
        return b""
    if (site := file.site) is None:
        return Path(file.path).read_bytes()
    with (
        site.filesystem(file.path) as files,
        files.open_input_stream(site.arrow_path(file.path)) as source,
    ):
        return bytes(source.read())


def write(file: Location, content: bytes) -> None:
    """A reader sees the old content or the new, and so does a process that comes after a crash."""
    if (site := file.site) is None:
        with replacing(Path(file.path)) as sink:
            sink.write(content)
        return
    with site.filesystem(file.path) as files:
        target = site.arrow_path(file.path)
        with files.open_output_stream(f"{target}.partial") as sink:
            sink.write(content)
        files.move(f"{target}.partial", target)


def append(path: Path, content: bytes) -> None:
    # A buffer would repeat a write that has failed, as the file is closed.
    with path.open("ab", buffering=0) as sink:
        while content:
            content = content[sink.write(content) :]
        _sync(sink)


def remove(file: Location) -> None:
    if (site := file.site) is None:
        Path(file.path).unlink()
        return
    with site.filesystem(file.path) as files:
        files.delete_file(site.arrow_path(file.path))


def sync_folder(folder: Location) -> None:
    """Makes a local folder's removals durable."""
    handle = os.open(folder.path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """An error must leave neither a short file, nor a hole where the last good one was."""
    if path.exists() and not path.is_file():
        with path.open("wb") as device:
            yield device
        return
    target = path.resolve()
    partial = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        file = partial.open("wb")
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        with file:
            yield file
            _sync(file)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
