"""Lists and stats remote paths, so that a failed request is never taken for a missing file."""

import errno
from typing import Any, NamedTuple

from boxps._data.fs.remote import Site, interruptibly


class Info(NamedTuple):
    is_folder: bool
    # A version token, which changes whenever the file may have. A pipe has none.
    stamp: str | None
    size: int
    # A file's Unix time, if it has one.
    modified: float | None = None


_FOLDER = Info(True, "", 0)


def info(site: Site, path: str) -> Info | None:
    try:
        found = _info(_get_file_info(site, path, site.arrow_path(path)))
    except OSError as error:
        # If a policy allows listing only a prefix, S3 denies any key that is absent or just outside
        # it.
        if site.scheme != "s3" or "ACCESS_DENIED" not in str(error.strerror):
            raise
        if entries(site, path):
            return _FOLDER
        parent, _, name = path.rstrip("/").rpartition("/")
        return dict(entries(site, parent)).get(name)
    if found == _FOLDER and site.is_gcs and _takes_failure_for_folder():
        if entries(site, path, with_folders=False) or entries(site, path):
            return found
        # A folder with a marker may be empty, so pyarrow is asked again, now that GCS answers.
        found = _info(_get_file_info(site, path, site.arrow_path(path)))
    if found is not None or site.scheme == "s3":
        return found
    # pyarrow says "not found" after a failed listing on GCS, and after any error on HDFS. Asked for
    # the listing itself, it does raise.
    if site.is_bucket:
        return _FOLDER if entries(site, path) else None
    failure = OSError(errno.EIO, "it can be listed, but not examined", f"{site}{path}")
    try:
        _select(site, path)
    except FileNotFoundError:
        return None
    except OSError as error:
        # Perhaps only because it is a file.
        failure = error
    if (found := _info(_get_file_info(site, path, site.arrow_path(path)))) is None:
        raise failure
    return found


def entries(site: Site, path: str, with_folders: bool = True) -> list[tuple[str, Info]]:
    """A folder's entries in name order. Without `with_folders`, subfolders may be left out."""
    return counted_entries(site, path, with_folders)[0]


def counted_entries(
    site: Site, path: str, with_folders: bool
) -> tuple[list[tuple[str, Info]], int]:
    """As `entries`, and also the number of names that the store had to list."""
    if not site.is_bucket and not ((found := info(site, path)) and found.is_folder):
        return [], 0
    # Unless it is recursive, pyarrow's listing of GCS drops the folders that have no marker object.
    is_recursive = with_folders and site.is_gcs
    listed = _select(site, path, recursive=is_recursive, allow_not_found=site.is_bucket)
    start = len(site.arrow_path(path).rstrip("/")) + 1
    children = set()
    for entry in listed:
        name, is_deeper, _ = (entry.path[start:] if site.is_bucket else entry.base_name).partition(
            "/"
        )
        if not name:
            cause = "a name with two slashes in a row cannot be read"
            raise OSError(errno.EINVAL, cause, f"{site.scheme}://{entry.path}")
        children.add((name, _FOLDER if is_deeper else _info(entry) or _FOLDER))
    return sorted(children), len(listed)


def _takes_failure_for_folder() -> bool:
    """Older pyarrow calls any path on GCS a folder if the listing below it fails."""
    from pyarrow import cpp_version_info

    return bool(cpp_version_info.major < 22)


def _select(site: Site, path: str, **options: bool) -> Any:
    from pyarrow.fs import FileSelector

    return _get_file_info(site, path, FileSelector(site.arrow_path(path), **options))


def _get_file_info(site: Site, path: str, path_or_selector: Any) -> Any:
    with site.filesystem(path) as files:
        return interruptibly(lambda: files.get_file_info(path_or_selector))


def _info(entry: Any) -> Info | None:
    if entry.type.name == "NotFound":
        return None
    if not entry.is_file:
        return _FOLDER
    modified = None if entry.mtime_ns is None else entry.mtime_ns / 1e9
    return Info(False, f"{entry.size}:{entry.mtime_ns}", entry.size, modified)
