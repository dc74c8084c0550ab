"""Streams a dataset's input as passes, and loads the next while one trains."""

from abc import abstractmethod
from collections.abc import Generator
from contextlib import suppress
from typing import TypeVar

from boxps import _core
from boxps._data.settings import Bookmark, LoadMode
from boxps._dataset.loader import HasLoader, Reader, loader_of
from boxps.errors import StateError


class Streamable(HasLoader):
    """The calls of `BoxPSDataset` that a stream makes, since they run the user's hooks."""

    @abstractmethod
    def begin_pass(self) -> None: ...

    @abstractmethod
    def end_pass(self) -> None: ...

    @abstractmethod
    def release_memory(self) -> None: ...


DatasetT = TypeVar("DatasetT", bound=Streamable)


def stream_passes(
    dataset: DatasetT,
    passes: int | Reader,
    start: Bookmark | None = None,
    mode: LoadMode = "awaited",
) -> Generator[DatasetT, None, None]:
    """`dataset.passes`, which may start at a bookmark.

    `passes` is the number of records in each, or a cache's reader, in place of the dataset's input.
    """
    loader = loader_of(dataset)
    if isinstance(passes, Reader):
        # It ignores a limit, but only a load that has one reuses the last pass's memory.
        reader, pass_rows = passes, 1
    else:
        reader, pass_rows = loader.open_reader(start, mode), passes
    loader.preload(reader, pass_rows)
    generation = loader.generation
    spare = _core.Dataset()
    try:
        loader.wait()
        # A last pass may hold nothing but skipped lines, which must still be reported.
        while (report := loader.native.report())["records"] or report["skipped_lines"]:
            dataset.begin_pass()
            loader.engine.preload(spare, reader.native, pass_rows)
            yield dataset
            if loader.generation != generation:
                raise StateError("the dataset was loaded anew in the middle of passes()")
            # Its records stay, so that the next preload can use their memory.
            end_any_pass(dataset)
            loader.native, spare = spare, loader.native
            loader.wait()
    finally:
        # Only a forked child fails here, and it has nothing to clean up.
        with suppress(StateError):
            spare.release()
            if loader.generation == generation:
                end_any_pass(dataset)
                dataset.release_memory()


def end_any_pass(dataset: Streamable) -> None:
    if loader_of(dataset).native.has_open_pass():
        dataset.end_pass()
