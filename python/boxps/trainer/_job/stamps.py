"""What a job remembers of an input file, to see later whether it is still the same.

A stamp comes from the file's size and times, and is cheap. A digest comes from its content, and is
read only where the stamp has changed.
"""

from typing import NamedTuple

from boxps import _core
from boxps._data.fs import remote
from boxps._data.fs.paths import Location
from boxps._distributed.operations import Op
from boxps._distributed.ranks import Ranks

ADVICE = "restore the input, or use --resume-from, or start a new --out with --init"


class TrainedFile(NamedTuple):
    path: str
    stamp: str
    digest: str


def stamps_of(files: list[Location], ranks: Ranks) -> list[str]:
    """They are the first rank's, since another machine has other numbers for the same file."""
    ranks.check_same(Op.JOB_INPUT, {"the number of files": len(files)})
    return ranks.run_on_root(Op.JOB_STAT_FILES, lambda: list(map(_stamp, files)))


def digests_of(files: list[Location], ranks: Ranks) -> list[str]:
    return ranks.map(Op.JOB_DIGEST_FILES, _digest, files)


def _stamp(file: Location) -> str:
    """Changes whenever the file may have, which spares reading it to see that it has not."""
    if (info := file.info()) is None:
        raise remote.missing(str(file))
    if info.stamp is None:
        raise ValueError(
            f"{file} is not a regular file, so a run with --out could not resume in it"
        )
    return info.stamp


def _digest(file: Location) -> str:
    """A remote file is not downloaded again for this, so its size and time stand for it."""
    return _stamp(file) if file.site else _core.file_digest(file.path)
