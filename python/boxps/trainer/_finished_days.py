"""What a checkpoint keeps of a finished day's files, and the search for late or changed ones.

A day is a list: a hash of all its files' stamps, one of their digests, their number, and a text
with an entry for each file. An entry is a short hash of the stamp, and then one of the digest.
Earlier releases kept no such text.
"""

import base64
import hashlib
import os
import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from boxps._data.fs.paths import Location
from boxps._distributed.ranks import Ranks
from boxps.errors import DataError, DataWarning
from boxps.trainer._stamps import ADVICE, digests_of, stamps_of

# Every checkpoint has every entry anew, so a hash is only 48 bits: 8 letters.
_BYTES, _LETTERS = 6, 8
_STAMP, _DIGEST = slice(_LETTERS), slice(_LETTERS, None)
_NAMED = 10


def describe(files: list[list[str]]) -> list[Any]:
    """From the path, stamp and digest of each file."""
    summaries = [_summary(file[part] for file in files) for part in (1, 2)]
    return [*summaries, len(files), " ".join(_entry(*file) for file in files)]


def check(date: str, day: list[Any], files: list[Location], ranks: Ranks) -> list[Any]:
    """Any of a day's files may have been deleted, but those that are left must be as they were.

    Returns the day with the stamps that they have now, so that they need not be read again.
    """
    stamps, count = stamps_of(files, ranks), day[2]
    entries: list[str] = day[3].split() if day[3:] else []
    # A remote file's stamp is its digest.
    now = [_entry(str(f), s, s if f.site else None) for f, s in zip(files, stamps, strict=True)]
    if _summary(stamps) == day[0]:
        return [*day[:3], " ".join(entries or now)]
    unmatched = set(range(len(entries)))
    strangers = [
        at
        for at, known in _match(dict(enumerate(now)), entries, unmatched, _STAMP)
        if known is None
    ]
    if len(entries) == count and all(entry[_DIGEST] for entry in entries):
        digests = digests_of([files[at] for at in strangers], ranks)
        read = {
            at: _entry(str(files[at]), stamps[at], d)
            for at, d in zip(strangers, digests, strict=True)
        }
        strangers = []
        for at, known in _match(read, entries, unmatched, _DIGEST):
            if known is None:
                strangers.append(at)
            else:
                entries[known] = read[at]
        if not strangers:
            return [*day[:3], " ".join(entries)]
        raise _changed(date, f"late or changed: {_listed([files[at] for at in strangers])}")
    if not strangers:
        return day
    newest = [files[at] for at in sorted(strangers, key=lambda at: -_time(stamps[at]))]
    if len(files) < count:
        warnings.warn(
            f"day {date} has lost files since an earlier version of boxps trained it, so it cannot "
            f"be told whether these are late or changed; the newest first: {_listed(newest)}",
            DataWarning,
            stacklevel=2,
        )
        return day
    if len(files) == count and _summary(digests := digests_of(files, ranks)) == day[1]:
        return describe([[str(f), s, d] for f, s, d in zip(files, stamps, digests, strict=True)])
    raise _changed(date, f"it had {count} file(s), and the newest now are: {_listed(newest)}")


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


def _summary(texts: Iterable[str]) -> str:
    return hashlib.blake2b(" ".join(texts).encode(), digest_size=16).hexdigest()


def _time(stamp: str) -> int:
    """When the file last changed, if its file system says."""
    return int(last) if (last := stamp.rpartition(":")[2]).isdecimal() else 0


def _listed(files: list[Location]) -> str:
    more = f" and {len(files) - _NAMED:,} more" if files[_NAMED:] else ""
    return ", ".join(map(str, files[:_NAMED])) + more


def _changed(date: str, which: str) -> DataError:
    return DataError(
        f"the files of day {date} have changed since they were trained on ({which}); put late "
        f"files with a later day's, or {ADVICE}"
    )
