"""`Loader`: loads a dataset's records, and cuts them into batches."""

import warnings
from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import NamedTuple

from boxps import _core
from boxps._batch import Batch, BatchState, Outline
from boxps._data.checks.first_records import FirstRecords, first_records
from boxps._data.checks.roles import load_warnings, unused_csv_options
from boxps._data.input_shard import InputShard
from boxps._data.labels import one_class_warning
from boxps._data.settings import Bookmark, LoadMode, ReadSettings
from boxps._data.sources.files import CsvOpener, FileSource
from boxps._dataset import records_hook
from boxps._dataset.options import DatasetOptions
from boxps._distributed import inputs
from boxps._distributed.operations import Op
from boxps._engine import events
from boxps._engine.engine import Engine, engine_of
from boxps._engine.schema import Proposal
from boxps._slot import Slot
from boxps._wrapper import registry
from boxps.errors import DataWarning
from boxps.wrapper import BoxWrapper


class Reader(NamedTuple):
    native: _core.Reader
    settings: ReadSettings


class Loader:
    """All state of a `BoxPSDataset` that the rest of the package needs. `loader_of` gives it."""

    def __init__(self, box: BoxWrapper | None, options: DatasetOptions) -> None:
        self.box = box
        self.options = options
        self.native = _core.Dataset()
        # A phase that was set before there was a wrapper to have it.
        self.early_phase: int | None = None
        # The slot that has the clicks of the records in memory, if they have it.
        self.label = "label"
        self.labels: list[str] = []
        # Rises with each load, which lets a stale `passes()` detect a reload.
        self.generation = 0
        # Those of a trainer's latest input, unless it was resumed or another rank has looked.
        self.first_records: FirstRecords | None = None
        self._embedded: list[Slot] = []
        self._load_has_hook = False
        # Until the first pass of a load has come: each label, and what counts as 1 in it.
        self._unchecked_labels: list[tuple[str, list[str]]] = []
        self._proposal: Proposal | None = None

    def bind(self) -> BoxWrapper:
        """The wrapper. A dataset that was given none takes the only open one, or makes one."""
        if self.box is None:
            self.box = registry.only(lambda: BoxWrapper(8, 0))
            if self.early_phase is not None:
                self.box.set_phase(self.early_phase)
        return self.box

    @property
    def engine(self) -> Engine:
        return engine_of(self.bind())

    def hooks(self) -> list[events.Attached]:
        """The wrapper's and the dataset's, in the order in which they run."""
        own = self.options.hooks
        return [own] if self.box is None else [engine_of(self.box).hooks, own]

    def read_settings(self) -> ReadSettings:
        """The settings, completed with the format, slots and roles that the input shows."""
        engine = self.engine
        own = engine.schema.with_slot_numbers(self.options.reading)
        own.is_scoring = engine.native.is_testing
        settings = inputs.resolve(engine.ranks, own, self.options.source, engine.schema.current)
        settings = engine.schema.complete(settings)
        engine.check_slots(settings.slots)
        return settings

    def open_reader(self, start: Bookmark | None = None, mode: LoadMode = "awaited") -> Reader:
        settings = self.read_settings()
        hook = None
        if ids := events.ids(self.hooks(), "records_loaded"):
            records_hook.check_not_inside()
            hook = records_hook.RecordsHook(ids, settings.used_slots())
        ranks = self.engine.ranks
        source = self.options.source
        is_shared = inputs.is_shared(ranks, source, settings, self.options.shared_input)

        def open_native() -> _core.Reader:
            shard = InputShard(ranks.rank, ranks.count) if is_shared else InputShard()
            if settings.needs_label and not settings.is_scoring and mode == "awaited":
                looks = shard.rank == 0 and not (start and (start.files or start.records))
                self.first_records = first_records(source, settings) if looks else None
            opened = source.inputs(settings, shard, mode)
            csv = CsvOpener(settings)
            return _core.Reader(opened, settings, csv, hook, start, ranks.native, is_shared)

        return Reader(ranks.all_or_error(Op.OPEN_READER, open_native), settings)

    def preload(self, reader: Reader, limit: int | None = None) -> None:
        """Starts to load the reader's next `limit` records, or all, in the background."""
        engine = self.engine
        engine.preload(self.native, reader.native, limit)
        self.label = reader.settings.label or "label"
        self.labels = reader.settings.labels
        self._unchecked_labels = [*zip(self.labels, reader.settings.positive_by_label, strict=True)]
        self.generation += 1
        self._embedded = reader.settings.embedded_slots()
        self._proposal = engine.schema.propose(reader.settings)
        self._load_has_hook = bool(events.ids(self.hooks(), "records_loaded"))

    def wait(self) -> None:
        """Waits for the load, and raises its error or gives its warnings."""
        if self._load_has_hook:
            records_hook.check_not_inside()
        engine = self.engine
        proposal = self._proposal
        try:
            self.native.wait()
        except Exception:
            if proposal is not None and engine.schema.withdraw(proposal):
                self._proposal = None
            raise
        self._proposal = None
        if files := self.native.trailing_garbage():
            first, *others = files
            message = (
                f"{first.file}: the {first.size:,} bytes after its last gzip member are not gzip"
            )
            more = f", here and in {len(others)} more file(s)" if others else ""
            warnings.warn(f"{message}, and are left unread{more}", DataWarning, stacklevel=1)
        self._warn_of_one_class()
        if proposal is not None and proposal.has_new_slots():
            settings, source = proposal.settings, self.options.source
            unused = unused_csv_options(settings)
            if unused and isinstance(source, FileSource) and source.has_text(settings):
                unused = []
            for message in load_warnings(settings, self._row_ids) + unused:
                warnings.warn(message, DataWarning, stacklevel=1)

    def _warn_of_one_class(self) -> None:
        labels, self._unchecked_labels = self._unchecked_labels, []
        for label, positive in labels:
            counts = self.native.count_positives(label) if positive else (0, 0)
            if message := one_class_warning(label, positive, *counts):
                warnings.warn(message, DataWarning, stacklevel=1)

    def _row_ids(self) -> list[str]:
        first = self.first_records
        unique = self.native.nearly_unique_slots()
        return [name for name in unique if not (first and first.explains_uniqueness(name))]

    def end_pass(self, need_save_delta: bool) -> None:
        has_pass = self.box is not None and self.native.has_open_pass()
        overlooked = self.engine.take_overlooked_tables(self._embedded) if has_pass else []
        self.native.end_pass(need_save_delta)
        self.engine.tape.end_pass()
        for table in overlooked:
            names = [slot.name for slot in self._embedded if slot.table == table]
            warnings.warn(
                f"the table {table!r} is still empty, since this pass trained only other tables; "
                f"one pull takes one table, so pull its slots too, as with Embedding(box, {names})",
                RuntimeWarning,
                stacklevel=3,
            )

    def bookmark(self) -> Bookmark:
        """Where the next pass of a stream begins."""
        end = self.native.bookmark()
        return Bookmark(end.files, end.records, end.digest)

    def sweep(self, batch_size: int | None = None, looks_ahead: bool = False) -> Iterator[Batch]:
        """The batches of the open pass. No `after_batch` hook is called."""
        options = self.options
        of_page_views = (
            options.enable_pv_merge and self.box is not None and self.engine.batches_page_views
        )
        page_views = options.pv_batch_size if of_page_views else None
        batches = self.native.sweep(batch_size or options.batch_size, page_views, looks_ahead)
        return self.wrap(batches)

    def wrap(self, batches: Iterable[_core.Batch]) -> Iterator[Batch]:
        shared = self.engine, self.options.rank_offset, self.label, Outline()
        # Not a generator, which an error or Ctrl-C in one batch would end for good.
        return map(Batch, map(BatchState, batches, *map(repeat, shared)))


class HasLoader:
    """A base of `BoxPSDataset`."""

    _pass_loader: Loader


def loader_of(dataset: HasLoader) -> Loader:
    return dataset._pass_loader  # noqa: SLF001  The package's one way in.
