"""Datasets, and the calls that take one through a pass."""

import copy
import datetime
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from boxps import _arguments
from boxps._batch import Batch
from boxps._dataset.loader import Loader, loader_of
from boxps._dataset.setters import DatasetSettings
from boxps._dataset.stream import Streamable, stream_passes
from boxps._engine import events
from boxps._engine.engine import JOIN_PHASE, engine_of
from boxps._slot import Slot
from boxps.errors import StateError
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


class BoxPSDataset(DatasetSettings, Streamable):
    """The records of one pass. Load it, begin the pass, iterate over its batches, end the pass.

    To load one pass while another trains, use two datasets, or `passes`. A setting takes effect at
    the next load, but the batch size at the next iteration and the date at the next `begin_pass`.

    Args:
        box: The wrapper to train. Without it, the first load takes the only open wrapper, or makes
            `BoxWrapper(8, 0)` if there is none.
    """

    def __init__(self, box: BoxWrapper | None = None) -> None:
        super().__init__()
        box = None if box is None else _arguments.instance("box", box, BoxWrapper)
        self._pass_loader = Loader(box, self._dataset_options)

    def __copy__(self) -> Self:
        """A copy has its own settings from then on, and shares the records."""
        options = copy.copy(self._dataset_options)
        loader = copy.copy(self._pass_loader)
        loader.options = options
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _dataset_options=options, _pass_loader=loader)
        return twin

    def _on_slots_declared(self, slots: list[Slot]) -> None:
        if self._pass_loader.box is not None:
            self._pass_loader.engine.schema.note_tables(slots)

    @property
    def box(self) -> BoxWrapper | None:
        """The wrapper, or `None` if the dataset has not been bound to one yet."""
        return self._pass_loader.box

    @property
    def load_report(self) -> LoadReport:
        """What the latest load found."""
        return LoadReport(**self._pass_loader.native.report())

    def get_label_names(self) -> list[str]:
        """The labels, in the order of a network's `pred`. It need not be loaded."""
        return self._pass_loader.read_settings().labels

    def get_feature_slots(self) -> list[Slot]:
        """What a model learns from: embedded slots, and dense floats. It need not be loaded."""
        settings = self._pass_loader.read_settings()
        embedded = set(settings.embedded_names())
        floats = {s.name for s in settings.slots if s.used and s.dtype == "float32" and s.dense}
        features = (embedded | floats) - set(settings.targets)
        return [slot for slot in settings.slots if slot.name in features]

    def set_current_phase(self, current_phase: int) -> None:
        """Sets the wrapper's phase: 1 for join, 0 for update."""
        if self._pass_loader.box is None:
            self._pass_loader.early_phase = _arguments.integer(
                "current_phase", current_phase, 0, JOIN_PHASE
            )
        else:
            self._pass_loader.box.set_phase(current_phase)

    def load_into_memory(self) -> None:
        """Replaces the records with those of the files, and gives their keys rows."""
        self._pass_loader.preload(self._pass_loader.open_reader())
        try:
            self._pass_loader.wait()
        except BaseException:
            # Ctrl-C ends only the wait, and nobody is left to wait for this load.
            self.release_memory()
            raise

    def preload_into_memory(self) -> None:
        """Starts `load_into_memory` in the background."""
        self._pass_loader.preload(self._pass_loader.open_reader(mode="preload"))

    def wait_preload_done(self) -> None:
        """Waits for the preload, and raises its error if it had one."""
        self._pass_loader.wait()

    def begin_pass(self) -> None:
        """Opens the pass. It sees all earlier updates, however long ago it was loaded."""
        self._pass_loader.native.begin_pass(_arguments.days(self._dataset_options.date))
        try:
            events.fire(self._pass_loader.hooks(), "pass_begin", self)
        except BaseException:
            if self._pass_loader.native.has_open_pass():
                self._pass_loader.native.end_pass(False)
            raise

    def end_pass(self, need_save_delta: bool = True) -> None:
        """Closes the pass and unpins its rows. The records stay."""
        self._pass_loader.end_pass(_arguments.flag("need_save_delta", need_save_delta))
        events.fire(self._pass_loader.hooks(), "pass_end", self)

    def local_shuffle(self, *, seed: int | None = None) -> None:
        """Puts the records, or whole page views, in a random order for later iterations.

        The order depends only on the records and on `seed`. Without one, it depends on the
        wrapper's seed and on how often these records have been shuffled.
        """
        self._arrange(self._pass_loader.native.page_views() is not None, True, seed)

    def global_shuffle(self, fleet: None = None, thread_num: int = 12) -> None:
        """Sends each record, or whole page view, to a random rank. Then does `local_shuffle`."""
        _refuse_fleet(fleet)
        as_page_views = self._pass_loader.native.page_views() is not None
        self._pass_loader.native.scatter()
        self._arrange(as_page_views, True, None)

    def preprocess_instance(self, *, shuffle: bool = True, seed: int | None = None) -> None:
        """After `set_enable_pv_merge(True)`, groups the records into page views. Then shuffles.

        Within a page view, records keep file order. Without `shuffle`, so do the page views.
        """
        self._arrange(self._dataset_options.enable_pv_merge, shuffle, seed)

    def postprocess_instance(self, *, shuffle: bool = True, seed: int | None = None) -> None:
        """Goes back to plain records: shuffled, or without `shuffle`, in file order."""
        self._arrange(False, shuffle, seed)

    def slots_shuffle(self, slots: Iterable[str]) -> None:
        """Gives each record another record's integers in these slots, until the pass ends.

        Each call starts from the records as they were loaded, so an empty list brings those back.
        It needs `box.initialize_auc_runner`, and then first flips the phase, or `set_fea_eval`.
        """
        names = _arguments.names("slots", slots)
        box = self._pass_loader.bind()
        if (runner := engine_of(box).auc_runner) is not None:
            self._pass_loader.native.replace_slots(names, runner.reservoirs, None, 0)
            box.flip_phase()
        elif self._dataset_options.candidate_size is not None:
            self._pass_loader.native.replace_slots(
                names, None, self._dataset_options.candidate_size, box.config.seed
            )
        else:
            raise StateError(
                "slots_shuffle needs box.initialize_auc_runner() or set_fea_eval() first"
            )

    def release_memory(self) -> None:
        """Drops the records, or cancels the preload."""
        self._pass_loader.native.release()

    def get_memory_data_size(self, fleet: None = None) -> int:
        """The number of records in this rank's memory. `load_report` counts those of all."""
        _refuse_fleet(fleet)
        return self._pass_loader.native.records()

    def get_shuffle_data_size(self, fleet: None = None) -> int:
        """The same number, since a shuffle has ended by the time it returns."""
        return self.get_memory_data_size(fleet)

    def get_pv_data_size(self) -> int:
        """The number of page views; 0 unless `preprocess_instance` has made them."""
        return self._pass_loader.native.page_views() or 0

    def __iter__(self) -> Iterator[Batch]:
        """The batches of the open pass, in the order of the latest shuffle."""
        return _with_after_batch_hooks(self._pass_loader.sweep(), self._pass_loader.hooks())

    def passes(self, pass_rows: int) -> Generator[Self, None, None]:
        """Streams the files as passes of `pass_rows` records, however large they are.

        Each time this yields the dataset, a pass is open on it and the next is preloading. So two
        passes are in memory at most, and none once the loop is over:

            for _ in data.passes(1_000_000):
                for batch in data:
                    ...
        """
        return stream_passes(self, _arguments.integer("pass_rows", pass_rows, 1), mode="passes")

    def _arrange(self, as_page_views: bool, shuffle: bool, seed: int | None) -> None:
        self._pass_loader.native.arrange(
            self._dataset_options.merge_by_sid if as_page_views else None,
            _arguments.flag("shuffle", shuffle),
            None if seed is None else _arguments.seed(seed, 0),
        )


def _with_after_batch_hooks(
    batches: Iterator[Batch], hooks: list[events.Attached]
) -> Iterator[Batch]:
    for batch in batches:
        yield batch
        events.fire(hooks, "after_batch", batch, {})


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
        loader_of(self._dataset).options.date = datetime.date(year, month, day)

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
