"""`Cache`: a dataset's records, parsed once into a temporary file, for shuffles and epochs."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from boxps import _core
from boxps._dataset.loader import Loader, Reader
from boxps._distributed.operations import Op
from boxps._engine.engine import Engine

_ALL = 1 << 62


def scratch_folder(engine: Engine) -> str:
    """The SSD tier's if there is one, since that is known to be a disk with room."""
    return os.fspath(engine.config.ssd_path or tempfile.gettempdir())


class Cache:
    """All ranks make its calls. Its file has no name, and goes when the cache does.

    Args:
        held_out: The share of the records that is set apart, at random by the wrapper's seed.
        on_progress: Called with the bytes of each pass's text.
    """

    def __init__(
        self,
        loader: Loader,
        reader: Reader,
        pass_rows: int,
        held_out: float = 0,
        on_progress: Callable[[float], None] | None = None,
    ) -> None:
        engine = loader.engine
        self.settings = reader.settings
        folder = scratch_folder(engine)
        with _explaining(folder):
            self.native = engine.ranks.all_or_error(
                Op.OPEN_READER,
                lambda: _core.RecordCache(engine.native, folder, held_out, engine.config.seed),
            )
            while (size := self.native.add(engine.native, reader.native, pass_rows)) is not None:
                if on_progress:
                    on_progress(size)


class Cached(NamedTuple):
    """Some of a cache's records. Any wrapper with the same tables can load them."""

    cache: Cache
    is_held_out: bool = False
    # Beyond this many, an epoch has only a sample, which is always the same.
    max_records: int = _ALL

    @property
    def records(self) -> int:
        return min(self.cache.native.records(self.is_held_out), self.max_records)

    def epoch(
        self, seed: int | None = None, *, is_repeat: bool = False, skipped: int = 0
    ) -> tuple[Reader, int]:
        """A reader of the passes after the first `skipped`, and how many those are.

        Without a seed, they are the passes of the input. A repeat counts no shows or clicks.
        """
        native, passes = self.cache.native.epoch(
            self.is_held_out, seed, is_repeat, self.max_records, skipped
        )
        return Reader(native, self.cache.settings), passes


@contextmanager
def _explaining(folder: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.filename is not None and os.fspath(error.filename) == folder:
            error.strerror = (
                f"{error.strerror}; --shuffle, --epochs and --valid keep the parsed records there, "
                "so name a folder with more room, in TMPDIR or with --ssd-path"
            )
        raise
