"""Datasets, and the calls that take one through a pass."""

import datetime
import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from boxps import _arguments, _core
from boxps.batch import Batch
from boxps.errors import StateError
from boxps.slot import Slot
from boxps.wrapper import BoxWrapper, _registry

FORMATS = ("multislot", "criteo")


@dataclass(frozen=True)
class LoadReport:
    """What the latest load found, and how long it took.

    Attributes:
        records: Records now in memory.
        keys: Key occurrences in their embedded slots.
        text_bytes: The text they came from; within a stream of passes, to the nearest 256 KiB.
        skipped_lines: Bad lines passed over, after `set_skip_bad_lines(True)`.
        skipped_examples: The messages of the first few.
        parse_seconds: Reading and parsing.
        feed_seconds: Giving the keys their rows.
    """

    records: int
    keys: int
    text_bytes: int
    skipped_lines: int
    skipped_examples: list[str]
    parse_seconds: float
    feed_seconds: float


class BoxPSDataset:
    """The records of one pass. Load it, begin the pass, iterate over its batches, end the pass.

    To load one pass while another trains, use two datasets, or `passes`. A setting takes effect at
    the next load, but the batch size at the next iteration and the date at the next `begin_pass`.

    Args:
        box: The wrapper to train. Without it, the first load takes the only open wrapper, or makes
            `BoxWrapper(8, 0)` if there is none.
    """

    def __init__(self, box: BoxWrapper | None = None) -> None:
        self._box = None if box is None else _arguments.instance("box", box, BoxWrapper)
        self._native = _core.BoxPS()
        self._slots: list[Slot] = []
        self._files: list[str] | None = None
        self._format = "multislot"
        self._batch_size = 32
        self._date: datetime.date | None = None
        self._drop_padding = True
        self._skip_bad_lines = False
        # Names the latest load or stream, so that an older stream leaves the dataset alone.
        self._turn = object()

    @property
    def box(self) -> BoxWrapper | None:
        """The wrapper, or `None` if the dataset has not been bound to one yet."""
        return self._box

    @property
    def load_report(self) -> LoadReport:
        return LoadReport(**self._native.report())

    def set_use_var(self, var_list: Iterable[Slot]) -> None:
        """Declares every slot of a MultiSlot line, in order, or picks columns of a Criteo file."""
        slots = _arguments.items("var_list", var_list)
        names = set()
        for slot in slots:
            if _arguments.instance("each item of var_list", slot, Slot).name in names:
                raise ValueError(f"two slots are named {slot.name!r}")
            names.add(slot.name)
        self._slots = slots

    def set_filelist(self, filelist: Iterable[str | os.PathLike[str]]) -> None:
        """The files to read. Records keep the order of this list and of each file."""
        self._files = [os.fsdecode(path) for path in _arguments.items("filelist", filelist)]

    def set_format(self, format: str) -> None:
        """`"multislot"`, the default, or `"criteo"`."""
        if format not in FORMATS:
            raise ValueError(f"format must be one of {', '.join(FORMATS)}, not {format!r}")
        self._format = format

    def set_batch_size(self, batch_size: int) -> None:
        """Records in a batch, 32 by default. The last batch of a pass may be short."""
        self._batch_size = _arguments.integer("batch_size", batch_size, 1)

    def set_date(self, date: str) -> None:
        """The date of the next pass to begin, as `"YYYYMMDD"`."""
        self._date = _arguments.date(date)

    def set_drop_padding(self, drop_padding: bool) -> None:
        """Whether MultiSlot's key 0, and sparse floats within 1e-6 of 0, are dropped. They are."""
        self._drop_padding = _arguments.flag("drop_padding", drop_padding)

    def set_skip_bad_lines(self, skip_bad_lines: bool) -> None:
        """Whether a bad line is counted in `load_report` instead of raising `DataError`."""
        self._skip_bad_lines = _arguments.flag("skip_bad_lines", skip_bad_lines)

    def load_into_memory(self) -> None:
        """Replaces the records with those of the files, and gives their keys rows."""
        BoxPS(self).load_into_memory()

    def preload_into_memory(self) -> None:
        """Starts `load_into_memory` in the background."""
        BoxPS(self).preload_into_memory()

    def wait_preload_done(self) -> None:
        """Waits for the preload, and raises its error if it had one."""
        BoxPS(self).wait_feed_pass_done()

    def begin_pass(self) -> None:
        """Opens the pass. It sees all earlier updates, however long ago it was loaded."""
        BoxPS(self).begin_pass()

    def end_pass(self, need_save_delta: bool = True) -> None:
        """Closes the pass and lets go of its rows. The records stay."""
        BoxPS(self).end_pass(need_save_delta)

    def local_shuffle(self, seed: int | None = None) -> None:
        """Puts the records in a random order, for iterations that start from now on.

        The order depends only on the number of records and on `seed`. Without one, it depends on
        the wrapper's seed and on how often these records have been shuffled.
        """
        if seed is not None:
            seed = _arguments.integer("seed", seed, 0, _arguments.MAX_UINT64)
        self._native.shuffle(seed)

    def release_memory(self) -> None:
        """Drops the records, or cancels the preload."""
        self._native.release()

    def get_memory_data_size(self) -> int:
        """The number of records in memory."""
        return self.load_report.records

    def __iter__(self) -> Iterator[Batch]:
        return map(Batch, self._native.batches(self._batch_size))

    def passes(self, pass_rows: int) -> Generator[Self, None, None]:
        """Streams the files as passes of `pass_rows` records, however large they are.

        Each time this yields the dataset, a pass is open on it and the next is preloading. So two
        passes are in memory at most, and none once the loop is over:

            for _ in data.passes(1_000_000):
                for batch in data:
                    ...
        """
        return self._stream(_arguments.integer("pass_rows", pass_rows, 1))

    def _stream(self, pass_rows: int) -> Generator[Self, None, None]:
        reader = self._reader()
        turn = self._preload(reader, pass_rows)
        spare = _core.BoxPS()
        try:
            self._native.wait()
            # A last pass may hold nothing but skipped lines, which must still be reported.
            while (report := self.load_report).records or report.skipped_lines:
                self.begin_pass()
                spare.preload(self._bind()._native, reader, pass_rows)
                yield self
                if self._turn is not turn:
                    raise StateError("the dataset was loaded anew in the middle of passes()")
                # Its records stay, so that the next preload can use their memory.
                self._end_any_pass()
                self._native, spare = spare, self._native
                self._native.wait()
        finally:
            # Only a forked child fails here, and it has nothing to clean up.
            with suppress(StateError):
                spare.release()
                if self._turn is turn:
                    self._end_any_pass()
                    self.release_memory()

    def _preload(self, reader: _core.Reader, limit: int | None) -> object:
        self._native.preload(self._bind()._native, reader, limit)
        self._turn = object()
        return self._turn

    def _end_any_pass(self) -> None:
        if self._native.has_open_pass():
            self.end_pass()

    def _reader(self) -> _core.Reader:
        if self._files is None:
            raise StateError("the dataset has no files; call set_filelist() first")
        if not self._slots and self._format == "multislot":
            raise StateError("the dataset has no slots; call set_use_var() first")
        return _core.Reader(
            self._files, self._format, self._slots, self._drop_padding, self._skip_bad_lines
        )

    def _bind(self) -> BoxWrapper:
        if self._box is None:
            self._box = _registry.only_wrapper()
        return self._box


class BoxPS:
    """The pass calls of one dataset, under PaddleBox's names.

    It has no state apart from the dataset's, so calls on the two can be mixed.
    """

    def __init__(self, dataset: BoxPSDataset) -> None:
        self._dataset = _arguments.instance("dataset", dataset, BoxPSDataset)

    def set_date(self, year: int, month: int, day: int) -> None:
        """The date of the next pass to begin."""
        self._dataset._date = datetime.date(year, month, day)

    def load_into_memory(self) -> None:
        """Parses the files and gives their keys rows. After an error the dataset is empty."""
        self.preload_into_memory()
        try:
            self.wait_feed_pass_done()
        except BaseException:
            # Ctrl-C ends only the wait, and nobody is left to wait for this load.
            self._dataset.release_memory()
            raise

    def preload_into_memory(self) -> None:
        """Starts `load_into_memory` in the background."""
        self._dataset._preload(self._dataset._reader(), None)

    def wait_feed_pass_done(self) -> None:
        """Waits for the preload, and raises its error if it had one."""
        self._dataset._native.wait()

    def begin_pass(self) -> None:
        """Opens the pass. A wrapper has one open pass at most."""
        date = self._dataset._date
        self._dataset._native.begin_pass(None if date is None else (date - _arguments.EPOCH).days)

    def end_pass(self, need_save_delta: bool = True) -> None:
        """Closes the pass. `need_save_delta` concerns only delta exports, and changes no row."""
        _arguments.flag("need_save_delta", need_save_delta)
        self._dataset._native.end_pass()


class DatasetFactory:
    """Makes a dataset by the name of its class, as in Paddle."""

    def create_dataset(self, datafeed_class: str = "BoxPSDataset") -> BoxPSDataset:
        if datafeed_class != "BoxPSDataset":
            raise ValueError(f"unknown dataset class {datafeed_class!r}; use 'BoxPSDataset'")
        return BoxPSDataset()
