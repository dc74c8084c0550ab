"""Reads and writes remote files for the core, and moves folders of commits."""

import secrets
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from boxps import _core
from boxps._data.fs.paths import Location
from boxps._data.fs.remote import Site, missing
from boxps.errors import CheckpointError


def open_folder(folder: Location, for_writing: bool) -> _core.Folder:
    if folder.site is None:
        return _core.Folder(folder.path, for_writing)
    try:
        if for_writing:
            _create(folder.site, folder)
        elif not (folder.files() or folder.is_folder()):
            raise missing(str(folder))
    except FileNotFoundError:
        raise
    except OSError as error:
        raise CheckpointError(f"{folder}: {error.strerror}") from None
    return _core.Folder.remote(str(folder), _RemoteFolder(folder.site, folder), for_writing)


def join_folder(folder: Location) -> _core.Folder:
    """Opens a folder that another rank has already opened for writing."""
    # A bucket's folder may not exist before its first file. The commit checks that it is shared.
    if folder.site is not None and folder.site.is_bucket:
        return _core.Folder.remote(str(folder), _RemoteFolder(folder.site, folder), False)
    if not folder.is_folder():
        raise CheckpointError(f"{folder}: the folder must be one that all ranks share")
    return open_folder(folder, False)


def is_manifest(file: Location) -> bool:
    return file.name.startswith("manifest-") and file.name.endswith(".json")


def move(folder: Location, names: Iterable[str], target: Location) -> None:
    """Moves the named files that still exist, with the manifests last."""
    if folder.site is None:
        Path(target.path).mkdir(parents=True, exist_ok=True)
    else:
        _create(folder.site, target)
    for file in sorted((folder / name for name in names), key=is_manifest):
        try:
            _rename(file, target / file.name)
        except OSError:
            if file.info() is not None:
                raise
    # A remote folder is left in place: pyarrow would also delete any file that arrived meanwhile.
    if folder.site is None:
        with suppress(OSError):
            Path(folder.path).rmdir()


def remove_folder(folder: Location) -> None:
    """Removes it if it is empty. A remote one must be one that nobody writes to any more."""
    with suppress(OSError):
        if (site := folder.site) is None:
            Path(folder.path).rmdir()
        elif not Location(site, folder.path).children():
            with site.filesystem(folder.path) as files:
                files.delete_dir(site.arrow_path(folder.path))


def _rename(file: Location, target: Location) -> None:
    if (site := file.site) is None:
        Path(file.path).rename(target.path)
        return
    with site.filesystem(file.path) as files:
        files.move(site.arrow_path(file.path), site.arrow_path(target.path))


def open_stream(site: Site, path: str) -> Callable[[int], bytes]:
    """Opens a remote file, and returns its `read` function. Nothing is decompressed."""
    with site.filesystem(path) as files:
        stream = files.open_input_stream(site.arrow_path(path), compression=None)

    def read(count: int) -> bytes:
        with site.filesystem(path):
            return bytes(stream.read(count))

    return read


def _create(site: Site, folder: Location) -> None:
    """Creates a remote folder, which also checks early that it is writable."""
    if folder.files():
        return
    if not site.is_bucket:
        with site.filesystem(folder.path) as files:
            files.create_dir(site.arrow_path(folder.path))
        return
    # `create_dir` writes a marker for every ancestor, which a policy limited to a prefix refuses.
    # On S3, deleting a file writes the marker of its own folder alone.
    probe = site.arrow_path((folder / f".boxps-{secrets.token_hex(8)}").path)
    with site.filesystem(folder.path) as files:
        files.open_output_stream(probe).close()
        files.delete_file(probe)
    if site.is_gcs:
        # Only a server of the first release needs the markers, to see the folder.
        with suppress(OSError), site.filesystem(folder.path) as files:
            files.create_dir(site.arrow_path(folder.path))


@dataclass(frozen=True)
class _RemoteFolder:
    """The operations of the core's folder. It writes a manifest under another name, and last."""

    site: Site
    folder: Location

    def __call__(self, operation: str, name: str, new_name: str) -> Any:
        site = self.site
        file = self.folder / name
        target = self.folder / new_name
        if operation == "list":
            return [child.name for child in Location(site, self.folder.path).files()]
        if operation == "size":
            if (info := file.info()) is None:
                raise missing(str(file))
            return info.size
        if operation == "open":
            return open_stream(site, file.path)
        if operation == "create":
            return self._upload(file.path)
        if operation == "rename":
            return _rename(file, target)
        with site.filesystem(file.path) as files:
            return files.delete_file(site.arrow_path(file.path))

    def _upload(self, path: str) -> Callable[[bytes | None], None]:
        with self.site.filesystem(path) as files:
            stream = files.open_output_stream(self.site.arrow_path(path), compression=None)

        def write(data: bytes | None) -> None:
            with self.site.filesystem(path):
                stream.close() if data is None else stream.write(data)

        return write
