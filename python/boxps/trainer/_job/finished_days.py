"""What a checkpoint keeps of a finished day's files, and the search for late or changed ones.

A day is stored as a list of `_Day`'s fields.
"""

import base64
import hashlib
import os
import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from boxps._data.fs.paths import Location
from boxps._distributed.ranks import Ranks
from boxps.errors import DataError, DataWarning
from boxps.trainer._job.stamps import TrainedFile, digests_of, stamps_of

# Every checkpoint has every entry anew, so a hash is only 48 bits: 8 letters.
_BYTES = 6
_LETTERS = 8
# The parts of an entry.
_STAMP = slice(_LETTERS)
_DIGEST = slice(_LETTERS, None)
_MAX_LISTED = 10


class _Day(NamedTuple):
    stamps_hash: str
    digests_hash: str
    file_count: int
    # An entry for each file: a short hash of its stamp, and then one of its digest. Earlier
    # releases stored none.
    entries: str = ""

    def with_entries(self, entries: list[str]) -> list[Any]:
        return list(self._replace(entries=" ".join(entries)))


def describe(files: list[TrainedFile]) -> list[Any]:
    stamps_hash = _hash_of(file.stamp for file in files)
    digests_hash = _hash_of(file.digest for file in files)
    return _Day(stamps_hash, digests_hash, len(files)).with_entries([_entry(*f) for f in files])


def check(
    date: str, stored: list[Any], files: list[Location], ranks: Ranks, remedy: str
) -> list[Any]:
    """Any of a day's files may have been deleted, but those that are left must be as they were.

    Returns the day with the stamps that they have now, so that they need not be read again.
    """
    day = _Day(*stored[: len(_Day._fields)])
    count = day.file_count
    entries = day.entries.split()
    stamps = stamps_of(files, ranks)
    # A remote file's stamp is its digest.
    now = [_entry(str(f), s, s if f.site else None) for f, s in zip(files, stamps, strict=True)]
    if _hash_of(stamps) == day.stamps_hash:
        return day.with_entries(entries or now)
    unmatched = set(range(len(entries)))
    unknown = [
        at
        for at, known in _match(dict(enumerate(now)), entries, unmatched, _STAMP)
        if known is None
    ]
    if len(entries) == count and all(entry[_DIGEST] for entry in entries):
        digests = digests_of([files[at] for at in unknown], ranks)
        read = {
            at: _entry(str(files[at]), stamps[at], d)
            for at, d in zip(unknown, digests, strict=True)
        }
        unknown = []
        for at, known in _match(read, entries, unmatched, _DIGEST):
            if known is None:
                unknown.append(at)
            else:
                entries[known] = read[at]
        if not unknown:
            return day.with_entries(entries)
        raise _changed(date, f"late or changed: {_listed([files[at] for at in unknown])}", remedy)
    if not unknown:
        return stored
    newest = [files[at] for at in sorted(unknown, key=lambda at: -_time(stamps[at]))]
    if len(files) < count:
        warnings.warn(
            f"day {date} has lost files since an earlier version of boxps trained it, so it cannot "
            f"be told whether these are late or changed; the newest first: {_listed(newest)}",
            DataWarning,
            stacklevel=2,
        )
        return stored
    if len(files) == count and _hash_of(digests := digests_of(files, ranks)) == day.digests_hash:
        return describe(list(map(TrainedFile, map(str, files), stamps, digests)))
    raise _changed(
        date, f"it had {count} file(s), and the newest now are: {_listed(newest)}", remedy
    )


def _match(
    present: dict[int, str], entries: list[str], unmatched: set[int], part: slice
) -> list[tuple[int, int | None]]:
    """Pairs each file with an entry that has the same `part`. An entry stands for only one file."""
    free = defaultdict[str, list[int]](list)
    for known in sorted(unmatched):
        free[entries[known][part]].append(known)
    pairs = [
        (at, same.pop() if (same := free[entry[part]]) else None) for at, entry in present.items()
    ]
    unmatched -= {known for _, known in pairs}
    return pairs


def _entry(path: str, stamp: str, digest: str | None) -> str:
    if digest == stamp:
        # Remote files may well share a size and a second, and one that is renamed gets a new time.
        stamp = digest = f"{path.rpartition('/')[2]} {stamp}"
    hashes = (hashlib.blake2b(os.fsencode(t), digest_size=_BYTES) for t in (stamp, digest) if t)
    return base64.b64encode(b"".join(one.digest() for one in hashes)).decode()


def _hash_of(texts: Iterable[str]) -> str:
    return hashlib.blake2b(" ".join(texts).encode(), digest_size=16).hexdigest()


def _time(stamp: str) -> int:
    """When the file last changed, if its file system says."""
    return int(last) if (last := stamp.rpartition(":")[2]).isdecimal() else 0


def _listed(files: list[Location]) -> str:
    more = f" and {len(files) - _MAX_LISTED:,} more" if files[_MAX_LISTED:] else ""
    return ", ".join(map(str, files[:_MAX_LISTED])) + more


def _changed(date: str, which: str, remedy: str) -> DataError:
    return DataError(
        f"the files of day {date} have changed since they were trained on ({which}); put late "
        f"files with a later day's, or restore the input, or {remedy}"
    )
