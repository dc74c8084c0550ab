"""The listings of a served folder and of those below it, renewed at a fixed cost for each poll."""

import time
from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

from boxps._data.fs import listing, remote
from boxps._data.fs.folder import is_manifest
from boxps._data.fs.paths import Info, Location

# The folders of each kind that a poll lists, beside those that it is asked to.
_FOLDERS_PER_POLL = 4
# A larger folder is listed that much less often. An object store gives 1,000 names a request.
_REMOTE_NAMES_PER_POLL = 1000
# A local folder's own time shows a change sooner, except on some mounts of object stores.
_LOCAL_NAMES_PER_POLL = 50
# Two changes within a tick of the kernel's clock may leave a folder with the same time.
_TICK_SECONDS = 0.02

Stamp = tuple[int, ...] | None


@dataclass
class Listing:
    # In name order.
    folders: list[Location]
    manifests: dict[str, Info | None]
    stamp: Stamp
    # A large folder skips this many of its polls between two listings, and has this many to go.
    skips: int = field(compare=False)
    skips_left: int = field(compare=False)
    # GCS shows a folder without a marker only in a recursive listing. This many of the next
    # listings are shallow, and do without such folders.
    shallow_left: int = field(compare=False)

    @property
    def is_finished(self) -> bool:
        """A folder of one export is seldom written to again."""
        return len(self.manifests) == 1 and not self.folders


class Listings:
    """A listing that fails raises `OSError`, and so does one of a folder that is not there."""

    def __init__(self) -> None:
        # Each has first the folder that has gone longest without a poll.
        self._finished = OrderedDict[Location, Listing]()
        self._others = OrderedDict[Location, Listing]()
        # The latest to change that have no manifest: a writer may be at work in them.
        self._unfinished = deque[Location](maxlen=_FOLDERS_PER_POLL)
        self._used = set[Location]()

    def __getitem__(self, folder: Location) -> Listing:
        self._used.add(folder)
        return self._known(folder) or self._renew(folder)

    def poll(self, likely: Iterable[Location]) -> bool:
        """Lists these again, and a few others round-robin. Returns whether any has changed."""
        chosen = dict.fromkeys([*likely, *self._unfinished])
        for kind in (self._others, self._finished):
            waiting = (folder for folder in kind if folder not in chosen)
            chosen |= dict.fromkeys(islice(waiting, _FOLDERS_PER_POLL))
        return any([self._has_changed(folder) for folder in chosen])  # noqa: C419

    def forget_stale(self) -> None:
        """Keeps only the listings that a local folder's time shows to be current."""
        for folder, known in [*self._finished.items(), *self._others.items()]:
            try:
                if known.stamp is None or known.stamp != _stamp(folder):
                    self._forget(folder)
            except (FileNotFoundError, NotADirectoryError):
                self._forget(folder)

    def forget_unused(self) -> None:
        """Keeps only those that have been asked for since the last call."""
        for folder in {*self._finished, *self._others} - self._used:
            self._forget(folder)
        self._used.clear()

    def _known(self, folder: Location) -> Listing | None:
        return self._finished.get(folder) or self._others.get(folder)

    def _forget(self, folder: Location) -> None:
        self._finished.pop(folder, None)
        self._others.pop(folder, None)
        if folder in self._unfinished:
            self._unfinished.remove(folder)

    def _has_changed(self, folder: Location) -> bool:
        if (old := self._known(folder)) is None:
            return False
        try:
            if not _seems_same(folder, old):
                return self._renew(folder) != old
        except (FileNotFoundError, NotADirectoryError):
            self._forget_with_parents(folder)
            return True
        (self._finished if old.is_finished else self._others).move_to_end(folder)
        return False

    def _renew(self, folder: Location) -> Listing:
        old = self._known(folder)
        was_unfinished = folder in self._unfinished
        try:
            new = _list(folder, old)
        except OSError:
            self._forget_with_parents(folder)
            raise
        self._forget(folder)
        (self._finished if new.is_finished else self._others)[folder] = new
        if not new.manifests and (was_unfinished or new != old):
            self._unfinished.append(folder)
        return new

    def _forget_with_parents(self, folder: Location) -> None:
        """Only a new listing of its parent can prove that a folder is gone."""
        for one in [folder, *self._others]:
            if f"{folder.path}/".startswith((one / "").path):
                self._forget(one)


def _stamp(folder: Location) -> Stamp:
    if folder.site is not None:
        return None
    found = Path(folder.path).stat()
    return found.st_dev, found.st_ino, found.st_mtime_ns, found.st_ctime_ns


def _seems_same(folder: Location, old: Listing) -> bool:
    """Polls the folder by a cheaper means than a full listing, unless a full one is due."""
    if old.skips_left:
        old.skips_left -= 1
        return old.stamp == _stamp(folder)
    if not (old.shallow_left and folder.site):
        return False
    old.shallow_left -= 1
    old.skips_left = old.skips
    entries = listing.entries(folder.site, folder.path, with_folders=False)
    manifests = {name: info for name, info in entries if is_manifest(folder / name)}
    folders = {folder / name for name, info in entries if info.is_folder}
    return manifests == old.manifests and folders <= set(old.folders)


def _children(folder: Location) -> tuple[list[Location], int]:
    """Also gives the number of names that were listed to find them."""
    if folder.site is None or not folder.site.is_gcs:
        return (children := folder.children()), len(children)
    entries, count = listing.counted_entries(folder.site, folder.path, with_folders=True)
    return [replace(folder / name, listed=info) for name, info in entries], count


def _list(folder: Location, old: Listing | None) -> Listing:
    stamp = _stamp(folder)
    children, count = _children(folder)
    is_same = old is not None and old.stamp == stamp
    if stamp is not None and not is_same and count > _LOCAL_NAMES_PER_POLL:
        time.sleep(_TICK_SECONDS)
        children, count = _children(folder)
    if not (children or replace(folder, listed=None).is_folder()):
        raise remote.missing(str(folder))
    known = set(old.folders if old and stamp and is_same else ())
    names_per_poll = _LOCAL_NAMES_PER_POLL if stamp else _REMOTE_NAMES_PER_POLL
    skips, recursive_skips = (
        max(names - 1, 0) // names_per_poll for names in (len(children), count)
    )
    return Listing(
        folders=[child for child in children if child in known or child.is_folder()],
        manifests={child.name: child.info() for child in children if is_manifest(child)},
        stamp=stamp,
        skips=skips,
        skips_left=skips,
        shallow_left=recursive_skips if recursive_skips > skips else 0,
    )
