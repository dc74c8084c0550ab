"""Datasets, and the calls that take one through a pass."""

import datetime
import warnings
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import repeat
from typing import NamedTuple, Self

from boxps import _arguments, _core, _events, _open_wrappers, _records_hook
from boxps._batch import Batch
from boxps._data import schema
from boxps._data.input_shard import InputShard
from boxps._data.settings import Bookmark, LoadMode, ReadSettings, UsedSlot
from boxps._data.sources.files import CsvOpener
from boxps._dataset_settings import DatasetSettings
from boxps._distributed import inputs
from boxps._phases import JOIN_PHASE
from boxps.errors import DataWarning, StateError
from boxps.wrapper import BoxWrapper

__all__ = ["BoxPS", "BoxPSDataset", "DatasetFactory", "LoadReport"]


@dataclass(frozen=True, kw_only=True)
class LoadReport:
    """What the latest load found on all ranks, and how long it took.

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


class _Reader(NamedTuple):
    native: _core.Reader
    settings: ReadSettings


class BoxPSDataset(DatasetSettings):
    """The records of one pass. Load it, begin the pass, iterate over its batches, end the pass.

    To load one pass while another trains, use two datasets, or `passes`. A setting takes effect at
    the next load, but the batch size at the next iteration and the date at the next `begin_pass`.

    Args:
        box: The wrapper to train. Without it, the first load takes the only open wrapper, or makes
            `BoxWrapper(8, 0)` if there is none.
    """

    def __init__(self, box: BoxWrapper | None = None) -> None:
        super().__init__()
        self._box = None if box is None else _arguments.instance("box", box, BoxWrapper)
        self._native = _core.BoxPS()
        # A phase that was set before there was a wrapper to have it.
        self._early_phase: int | None = None
        self._load_has_hook = False
        # The slot that has the clicks of the records in memory, if they have it.
        self._label = "label"
        # Names the latest load or stream, so that an older stream leaves the dataset alone.
        self._turn = object()
        # What the latest load has made the wrapper's schema, and what that was, until it is done.
        self._on_trial: tuple[ReadSettings, ReadSettings | None] | None = None

    @property
    def box(self) -> BoxWrapper | None:
        """The wrapper, or `None` if the dataset has not been bound to one yet."""
        return self._box

    @property
    def load_report(self) -> LoadReport:
        """What the latest load found."""
        return LoadReport(**self._native.report())

    def set_current_phase(self, current_phase: int) -> None:
        """Sets the wrapper's phase: 1 for join, 0 for update."""
        if self._box is None:
            self._early_phase = _arguments.integer("current_phase", current_phase, 0, JOIN_PHASE)
        else:
            self._box.set_phase(current_phase)

    def load_into_memory(self) -> None:
        """Replaces the records with those of the files, and gives their keys rows."""
        self._preload(self._reader(), None)
        try:
            self._wait()
        except BaseException:
            # Ctrl-C ends only the wait, and nobody is left to wait for this load.
            self.release_memory()
            raise

    def preload_into_memory(self) -> None:
        """Starts `load_into_memory` in the background."""
        self._preload(self._reader(mode="preload"), None)

    def wait_preload_done(self) -> None:
        """Waits for the preload, and raises its error if it had one."""
        self._wait()

    def begin_pass(self) -> None:
        """Opens the pass. It sees all earlier updates, however long ago it was loaded."""
        self._native.begin_pass(_arguments.days(self._date))
        try:
            _events.fire(self._hook_owners(), "pass_begin", self)
        except BaseException:
            if self._native.has_open_pass():
                self._native.end_pass(False)
            raise

    def end_pass(self, need_save_delta: bool = True) -> None:
        """Closes the pass and lets go of its rows. The records stay."""
        self._native.end_pass(_arguments.flag("need_save_delta", need_save_delta))
        self._bind()._tape.end_pass()
        _events.fire(self._hook_owners(), "pass_end", self)

    def local_shuffle(self, *, seed: int | None = None) -> None:
        """Puts the records, or whole page views, in a random order for later iterations.

        The order depends only on the records and on `seed`. Without one, it depends on the
        wrapper's seed and on how often these records have been shuffled.
        """
        self._arrange(self._native.page_views() is not None, True, seed)

    def global_shuffle(self, fleet: None = None, thread_num: int = 12) -> None:
        """Sends each record, or whole page view, to a random rank. Then does `local_shuffle`."""
        _refuse_fleet(fleet)
        as_page_views = self._native.page_views() is not None
        self._native.scatter()
        self._arrange(as_page_views, True, None)

    def preprocess_instance(self, *, shuffle: bool = True, seed: int | None = None) -> None:
        """After `set_enable_pv_merge(True)`, groups the records into page views. Then shuffles.

        Within a page view, records keep file order. Without `shuffle`, so do the page views.
        """
        self._arrange(self._enable_pv_merge, shuffle, seed)

    def postprocess_instance(self, *, shuffle: bool = True, seed: int | None = None) -> None:
        """Goes back to plain records: shuffled, or without `shuffle`, in file order."""
        self._arrange(False, shuffle, seed)

    def slots_shuffle(self, slots: Iterable[str]) -> None:
        """Gives each record another record's integers in these slots, until the pass ends.

        Each call starts from the records as they were loaded, so an empty list brings those back.
        It needs `box.initialize_auc_runner`, and then first flips the phase, or `set_fea_eval`.
        """
        names, box = _arguments.names("slots", slots), self._bind()
        if box._auc_runner is not None:
            self._native.replace_slots(names, box._auc_runner.reservoirs, None, 0)
            box.flip_phase()
        elif self._candidate_size is not None:
            self._native.replace_slots(names, None, self._candidate_size, box.config.seed)
        else:
            raise StateError(
                "slots_shuffle needs box.initialize_auc_runner() or set_fea_eval() first"
            )

    def release_memory(self) -> None:
        """Drops the records, or cancels the preload."""
        self._native.release()

    def get_memory_data_size(self, fleet: None = None) -> int:
        """The number of records in this rank's memory. `load_report` counts those of all."""
        _refuse_fleet(fleet)
        return self._native.records()

    def get_shuffle_data_size(self, fleet: None = None) -> int:
        """The same number, since a shuffle has ended by the time it returns."""
        return self.get_memory_data_size(fleet)

    def get_pv_data_size(self) -> int:
        """The number of page views; 0 unless `preprocess_instance` has made them."""
        return self._native.page_views() or 0

    def __iter__(self) -> Iterator[Batch]:
        return _announced(self._sweep(), self._hook_owners())

    def passes(self, pass_rows: int) -> Generator[Self, None, None]:
        """Streams the files as passes of `pass_rows` records, however large they are.

        Each time this yields the dataset, a pass is open on it and the next is preloading. So two
        passes are in memory at most, and none once the loop is over:

            for _ in data.passes(1_000_000):
                for batch in data:
                    ...
        """
        return self._stream(_arguments.integer("pass_rows", pass_rows, 1), mode="passes")

    def _stream(
        self, pass_rows: int, start: Bookmark | None = None, mode: LoadMode = "awaited"
    ) -> Generator[Self, None, None]:
        reader = self._reader(start, mode)
        turn = self._preload(reader, pass_rows)
        spare = _core.BoxPS()
        try:
            self._wait()
            # A last pass may hold nothing but skipped lines, which must still be reported.
            while (report := self.load_report).records or report.skipped_lines:
                self.begin_pass()
                spare.preload(self._bind()._native, reader.native, pass_rows)
                yield self
                if self._turn is not turn:
                    raise StateError("the dataset was loaded anew in the middle of passes()")
                # Its records stay, so that the next preload can use their memory.
                self._end_any_pass()
                self._native, spare = spare, self._native
                self._wait()
        finally:
            # Only a forked child fails here, and it has nothing to clean up.
            with suppress(StateError):
                spare.release()
                if self._turn is turn:
                    self._end_any_pass()
                    self.release_memory()

    def _preload(self, reader: _Reader, limit: int | None) -> object:
        box, settings = self._bind(), reader.settings
        self._native.preload(box._native, reader.native, limit)
        self._on_trial, self._label = None, settings.label or "label"
        if box._schema is None or not (settings.is_scoring or settings.unlabelled):
            self._on_trial, box._schema = (settings, box._schema), settings
        box._has_loaded, self._turn = True, object()
        self._load_has_hook = bool(_events.ids(self._hook_owners(), "records_loaded"))
        return self._turn

    def _wait(self) -> None:
        if self._load_has_hook:
            _records_hook.check_not_inside()
        box, trial = self._bind(), self._on_trial
        try:
            self._native.wait()
        except Exception:
            # Or the columns of a wrong file would be expected of the right one.
            if trial is not None and box._schema is trial[0]:
                box._schema, self._on_trial = trial[1], None
            raise
        self._on_trial = None
        if garbage := self._native.ignored_garbage():
            (file, size), *others = garbage
            doubt = f"{file}: the {size:,} bytes after its last gzip member are not gzip"
            more = f", here and in {len(others)} more file(s)" if others else ""
            warnings.warn(f"{doubt}, and are left unread{more}", DataWarning, stacklevel=1)
        if trial is not None and (trial[1] is None or trial[1].slots != trial[0].slots):
            for doubt in schema.doubts(trial[0], self._native.nearly_unique_slots):
                warnings.warn(doubt, DataWarning, stacklevel=1)

    def _end_any_pass(self) -> None:
        if self._native.has_open_pass():
            self.end_pass()

    def _arrange(self, as_page_views: bool, shuffle: bool, seed: int | None) -> None:
        self._native.arrange(
            self._merge_by_sid if as_page_views else None,
            _arguments.flag("shuffle", shuffle),
            None if seed is None else _arguments.seed(seed, 0),
        )

    def _sweep(self, batch_size: int | None = None, looks_ahead: bool = False) -> Iterator[Batch]:
        box = self._box
        is_join = box is not None and (box.phase == JOIN_PHASE or box._auc_runner is not None)
        page_views = self._pv_batch_size if is_join and self._enable_pv_merge else None
        batches = self._native.sweep(batch_size or self._batch_size, page_views, looks_ahead)
        shared = self._bind(), self._rank_offset, self._label
        return map(Batch, batches, *map(repeat, shared))

    def _hook_owners(self) -> list[_events.Attached]:
        return [self._hooks] if self._box is None else [self._box._hooks, self._hooks]

    def _read_settings(self) -> ReadSettings:
        box = self._bind()
        own = replace(self._reading, omitted=box._omitted, slot_ids=box._slot_ids)
        own.is_scoring = box._native.is_testing
        return inputs.resolve(box._ranks, own, self._source, box._schema)

    def _used_slots(self) -> list[UsedSlot]:
        return self._read_settings().used_slots()

    def _reader(self, start: Bookmark | None = None, mode: LoadMode = "awaited") -> _Reader:
        settings, hook, box = self._read_settings(), None, self._bind()
        if ids := _events.ids(self._hook_owners(), "records_loaded"):
            _records_hook.check_not_inside()
            hook = _records_hook.RecordsHook(ids, settings.used_slots())
        ranks, source = box._ranks, self._source
        is_shared = inputs.is_shared(ranks, source, settings, self._shared_input)

        def open_reader() -> _core.Reader:
            turns = InputShard(ranks.rank, ranks.count) if is_shared else InputShard()
            opened, csv = source.inputs(settings, turns, mode), CsvOpener(settings)
            return _core.Reader(opened, settings, csv, hook, start, ranks.native, is_shared)

        return _Reader(ranks.together("the opening of a load", open_reader), settings)

    def _bind(self) -> BoxWrapper:
        if self._box is None:
            self._box = _open_wrappers.only(lambda: BoxWrapper(8, 0))
            if self._early_phase is not None:
                self._box.set_phase(self._early_phase)
        return self._box


def _announced(batches: Iterator[Batch], hooks: list[_events.Attached]) -> Iterator[Batch]:
    for batch in batches:
        yield batch
        _events.fire(hooks, "after_batch", batch, {})


def _refuse_fleet(fleet: object) -> None:
    if fleet is not None:
        raise ValueError("fleet must be None: the ranks are those that torchrun has started")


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
        self._dataset.load_into_memory()

    def preload_into_memory(self) -> None:
        """Starts `load_into_memory` in the background."""
        self._dataset.preload_into_memory()

    def wait_feed_pass_done(self) -> None:
        """Waits for the preload, and raises its error if it had one."""
        self._dataset.wait_preload_done()

    def begin_pass(self) -> None:
        """Opens the pass. A wrapper has one open pass at most."""
        self._dataset.begin_pass()

    def end_pass(self, need_save_delta: bool = True) -> None:
        """Closes the pass. Without `need_save_delta`, its changes wait for a later pass's delta."""
        self._dataset.end_pass(need_save_delta)

    def slots_shuffle(self, slots: Iterable[str]) -> None:
        """As the dataset's `slots_shuffle`."""
        self._dataset.slots_shuffle(slots)


class DatasetFactory:
    """Makes a dataset by the name of its class, as in Paddle."""

    def create_dataset(self, datafeed_class: str = "BoxPSDataset") -> BoxPSDataset:
        """A new dataset, which finds its wrapper at its first load."""
        if datafeed_class != "BoxPSDataset":
            raise ValueError(f"unknown dataset class {datafeed_class!r}; use 'BoxPSDataset'")
        return BoxPSDataset()
