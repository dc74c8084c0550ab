"""`Engine`: the one owner of a wrapper's native handle, ranks, tape and schema."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import compress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from boxps import _arguments, _core
from boxps._distributed import launch
from boxps._distributed.ranks import Ranks
from boxps._engine import events
from boxps._engine.in_flight import SaveInFlight
from boxps._engine.schema import InputSchema
from boxps._engine.table import TableHandle
from boxps._engine.tape import Tape
from boxps._saving import Extras
from boxps._slot import DEFAULT_TABLE, Slot
from boxps._table_spec import TableSettings, TableSpec, resolve
from boxps.config import Config
from boxps.errors import StateError

JOIN_PHASE = 1


class AucRunner(NamedTuple):
    reservoirs: _core.Reservoirs
    groups: int


class Engine:
    """All state of a `BoxWrapper` that the rest of the package needs. `engine_of` gives it."""

    def __init__(
        self,
        default: TableSettings,
        others: Mapping[str, TableSpec],
        device: str,
        threads: int | None,
        ranks: Ranks,
    ) -> None:
        self.ranks = ranks
        # These two have every table by name, the default first.
        self.settings = resolve(default, others)
        self.native = launch.open_partition(ranks, self.settings, device, threads)
        self.tables = {name: TableHandle(self.native.table(name), ranks) for name in self.settings}
        self.table = self.tables[DEFAULT_TABLE]
        self.embedx_dim = default.embedx_dim
        self.expand_embed_dim = default.expand_embed_dim
        self._specs = dict(others)
        self.schema = InputSchema()
        self.saving = SaveInFlight()
        self.tape: Tape[Any] = Tape()
        self.hooks: events.Attached = {}
        self.phase = JOIN_PHASE
        self.auc_runner: AucRunner | None = None
        # Whether a ready-made network was built on it. Such a network calls other ranks as it runs.
        self.has_network = False
        # For each ready-made network, its captured step.
        self.lasting: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
        # From `attach_graph`: it encodes the tensors and metadata of the wrapper's own saves.
        self.attached_extras: Callable[[Any, Any], Extras] | None = None
        self._has_loaded = False
        # The tables that have had no gradient yet, and have not been warned of.
        self._idle_tables = set(self.settings)

    @property
    def config(self) -> Config:
        """The default table's, which also has the settings that all tables share."""
        return self.settings[DEFAULT_TABLE].config

    @property
    def device(self) -> str:
        ordinal = self.native.ordinal
        return "cpu" if ordinal is None else f"cuda:{ordinal}"

    @property
    def gpu(self) -> _core.GpuSteps:
        return _core.GpuSteps(self.native)

    @property
    def batches_page_views(self) -> bool:
        """Whether, in this phase, a dataset's page views are kept whole in its batches."""
        return self.phase == JOIN_PHASE or self.auc_runner is not None

    def settings_for(self, batch: _core.Batch, slots: list[str] | None) -> TableSettings:
        """Of the one table that has these slots. `None` is the default table's slots."""
        return list(self.settings.values())[batch.table_of(slots)]

    def settings_named(self, table: str) -> TableSettings:
        if _arguments.instance("table", table, str) not in self.settings:
            known = ", ".join(self.settings)
            raise ValueError(f"there is no table {table!r}; the tables are: {known}")
        return self.settings[table]

    def check_slots(self, slots: list[Slot]) -> None:
        """Refuses a slot whose table the wrapper lacks, and notes the tables of the others."""
        for slot in slots:
            if slot.used and slot.table not in self.settings:
                raise ValueError(
                    f"slot {slot.name!r} is in the table {slot.table!r}, but the wrapper has only "
                    f"{', '.join(self.settings)}; add it with BoxWrapper(tables=...)"
                )
        self.schema.note_tables(slots)

    def take_overlooked_tables(self, slots: list[Slot]) -> list[str]:
        """Empty tables of these slots that the open pass leaves out while it trains others.

        Each is given once at most, and never after it has had a gradient.
        """
        if len(self.settings) == 1 or not self._idle_tables:
            return []
        pushed = set(compress(self.settings, self.native.pushed_tables()))
        self._idle_tables -= pushed
        idle = self._idle_tables & {slot.table for slot in slots} if pushed else set()
        found = sorted(name for name in idle if not len(self.tables[name].native))
        self._idle_tables -= idle
        return found

    def set_configs(self, configs: Mapping[str, Config]) -> None:
        """For some tables, by name. Only their learning rates may differ from the present ones."""
        self.settings = dict(self.settings)
        for name, config in configs.items():
            rules = config.optimizer, config.embedx_optimizer or config.optimizer
            self.tables[name].native.set_learning_rates([rule.learning_rate for rule in rules])
            self.settings[name] = self.settings[name]._replace(config=config)

    def preload(self, records: _core.Dataset, reader: _core.Reader, limit: int | None) -> None:
        """Starts to read up to `limit` records into `records`, and to pin their keys' rows."""
        records.preload(self.native, reader, limit)
        self._has_loaded = True

    @contextmanager
    def reconfigured(self, config: Config) -> Iterator[None]:
        """Takes the config for good, unless the block raises."""
        before = self.settings, self.native
        try:
            if config != self.config:
                default = self.settings[DEFAULT_TABLE]._replace(config=config)
                settings = resolve(default, self._specs)
                self._use(settings, self._reopen(settings))
            yield
        except BaseException:
            self._use(*before)
            raise

    def finalize(self) -> None:
        self.native.finalize()
        self.tape.take()
        self.lasting.clear()
        self.attached_extras = None
        self.saving.wait()

    def _reopen(self, settings: dict[str, TableSettings]) -> _core.BoxWrapper:
        """The config decides the layout of a row, so another one needs new tables."""
        if self._has_loaded or any(table.total_len() for table in self.tables.values()):
            raise StateError("a conf_file must come before the wrapper's first load or push")
        native = launch.open_partition(self.ranks, settings, self.device, self.native.threads)
        native.set_test_mode(self.native.is_testing)
        return native

    def _use(self, settings: dict[str, TableSettings], native: _core.BoxWrapper) -> None:
        self.settings = settings
        self.native = native
        self.lasting.clear()
        for name, table in self.tables.items():
            table.native = native.table(name)


class HasEngine:
    """A base of `BoxWrapper`, whose public members are promised for ever and so stay few."""

    _engine: Engine


def engine_of(box: HasEngine) -> Engine:
    return box._engine  # noqa: SLF001  The package's one way in.
