"""Remote file systems, and their credentials. No secret leaves this module in any text."""

import errno
import os
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, TypeVar
from urllib.parse import parse_qsl, quote, unquote

from boxps import _arguments

T = TypeVar("T")

_BUCKETS = ("s3", "gs", "gcs")
_HADOOP = ("hdfs", "viewfs", "afs")
# The others in a query are Hadoop's own settings.
_HDFS_OPTIONS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(("user", "kerb_ticket"), str),
    **dict.fromkeys(("replication", "buffer_size", "default_block_size"), int),
}
# A secret may have a `/` or an `@` that was not escaped, but only Hadoop's hosts have a port.
# A lone `?` is a wildcard, and not a query.
_URI = re.compile(
    r"(?P<scheme>[a-z][a-z0-9]+)(?:://|(?<=afs):|(?<=hdfs):)"
    r"(?:(?P<user>[^/]*|(?!(?<=fs://)[^/@:]*:\d+/)[^/@:]*:[^@]*(?:@[^/@]*)*)@)?"
    r"(?P<host>[^/?]*)(?P<path>.*?)(?P<query>\?\w+=.*)?",
    re.DOTALL | re.IGNORECASE,
)

# By scheme: the name and the "user,password" of the file system that its paths are on.
_defaults: dict[str, tuple[str, str]] = {}


@dataclass(frozen=True)
class Site:
    """A bucket or a cluster."""

    scheme: str
    host: str
    user: str = field(repr=False)
    password: str = field(repr=False)
    query: str = field(repr=False)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.host}"

    @property
    def is_bucket(self) -> bool:
        return self.scheme in _BUCKETS

    @property
    def is_gcs(self) -> bool:
        return self.scheme in ("gs", "gcs")

    def arrow_path(self, path: str) -> str:
        """The path as pyarrow's file system names it."""
        return (self.host + path).rstrip("/") if self.is_bucket else path or "/"

    @contextmanager
    def filesystem(self, path: str) -> Iterator[Any]:
        """Yields pyarrow's file system, and turns its errors into scrubbed `OSError`s."""
        import pyarrow as pa

        try:
            settings = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
            yield _connect(self, os.getpid(), settings)
        except FileNotFoundError:
            raise missing(f"{self}{path}") from None
        except (OSError, pa.ArrowException) as error:
            raise OSError(errno.EIO, self.scrub(str(error)), f"{self}{path}") from None

    def scrub(self, text: str) -> str:
        for secret in filter(None, (self.query, self.password, self.password and self.user)):
            text = text.replace(quote(secret, ""), "***").replace(secret, "***")
        return text


def interruptibly(request: Callable[[], T]) -> T:
    """Ctrl-C cannot end a request, but it can end the wait for one on another thread."""
    if threading.current_thread() is not threading.main_thread():
        return request()
    outcome = Future[T]()

    def work() -> None:
        try:
            outcome.set_result(request())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return outcome.result()


def missing(path: str, hint: str = "") -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT) + hint, path)


def without_credentials(path: str) -> str:
    """The path without any credentials or options."""
    if (uri := _URI.fullmatch(path)) is None or not (uri["user"] or uri["query"]):
        return path
    return f"{uri['scheme']}://{uri['host']}{uri['path']}"


def redact(text: str) -> str:
    return re.sub(r"\w+://\S+", lambda path: without_credentials(path[0]), text)


def parse(path: str) -> tuple[Site | None, str]:
    """The site that a path is on, if it is not local, and the path there."""
    if (uri := _URI.fullmatch(path)) is None:
        if re.match(f"({'|'.join(_BUCKETS)}):/", path):
            raise ValueError("a remote path must be a str, since pathlib drops one of its slashes")
        return None, path
    scheme = uri["scheme"].lower()
    has_host = "://" in path and bool(uri["host"])
    if scheme == "file":
        return None, path[len("file://") :]
    if scheme not in _BUCKETS + _HADOOP:
        raise ValueError(
            f"{without_credentials(path)}: a remote path starts with s3://, gs://, hdfs:// or afs:"
        )
    name, ugi = _defaults.get(scheme) or _defaults.get("hdfs", ("", ""))
    if scheme == "afs" or (scheme == "hdfs" and not has_host):
        if scheme == "afs" and not name:
            raise ValueError(
                f"{without_credentials(path)}: call init_afs_api() or set_hdfs_config() first"
            )
        site, root = parse(re.sub("^afs://", "hdfs://", name or "hdfs://default"))
        rest = uri["path"] if has_host else uri["host"] + uri["path"]
        return site and _with_credentials(site, ugi), f"{root.rstrip('/')}/{rest.lstrip('/')}"
    user, _, password = (uri["user"] or "").partition(":")
    site = Site(scheme, uri["host"], unquote(user), unquote(password), uri["query"] or "")
    # The credentials of one cluster are not sent to another.
    is_default = scheme == "hdfs" and name.partition("://")[2].split("/")[0] == site.host
    return _with_credentials(site, ugi if is_default else ""), uri["path"]


def set_default(scheme: str, fs_name: str, fs_ugi: str) -> None:
    """Sets a scheme's file system for the whole process, as in Paddle. An empty name unsets it."""
    _arguments.instance("fs_ugi", fs_ugi, str)
    if not _arguments.instance("fs_name", fs_name, str):
        _defaults.pop(scheme, None)
    elif not re.match(f"({'|'.join(_BUCKETS + _HADOOP)})://[^/]|file:///|/", fs_name):
        raise ValueError("fs_name must be such as hdfs://HOST:PORT, s3://BUCKET or a local /FOLDER")
    else:
        _defaults[scheme] = fs_name, fs_ugi


def is_in_use() -> bool:
    return _connect.cache_info().currsize > 0


def _with_credentials(site: Site, ugi: str) -> Site:
    user, _, password = ugi.partition(",")
    return replace(site, user=user, password=password) if user and not site.user else site


@lru_cache(maxsize=16)
def _connect(site: Site, *_cache_key: object) -> Any:
    """Cached, since finding credentials and a region is slow. `_cache_key` forces a new client."""
    from pyarrow import fs

    if site.scheme in _HADOOP and site.password:
        host, _, port = site.host.partition(":")
        ugi = {"hadoop.job.ugi": f"{site.user},{site.password}"}
        return fs.HadoopFileSystem(host, int(port or 0), user=site.user, extra_conf=ugi)
    # Before version 22, pyarrow takes `default` in a URI for the name of a machine.
    host, _, port = site.host.partition(":")
    if site.scheme in _HADOOP and host == "default":
        conf = dict(parse_qsl(site.query[1:])) | ({"user": site.user} if site.user else {})
        named = {name: kind(conf.pop(name)) for name, kind in _HDFS_OPTIONS.items() if name in conf}
        return fs.HadoopFileSystem(host, int(port or 0), **named, extra_conf=conf)
    if site.scheme in _HADOOP:
        user = f"{'&' if site.query else '?'}user={quote(site.user, '')}" if site.user else ""
        return fs.FileSystem.from_uri(f"{site}/{site.query}{user}")[0]
    user = ":".join(quote(part, "") for part in (site.user, site.password) if part)
    uri = f"{site.scheme}://{user and user + '@'}{site.host}{site.query}"
    return fs.FileSystem.from_uri(uri)[0]
