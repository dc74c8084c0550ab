"""`BoxWrapper`: tables on a device."""

import datetime
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from types import MappingProxyType

import numpy as np
from numpy.typing import ArrayLike, NDArray

from boxps import _arguments, _saving
from boxps._batch import Batch, state_of
from boxps._data.fs import remote
from boxps._distributed import launch
from boxps._distributed.operations import Op
from boxps._engine import checkpoints, events
from boxps._engine.engine import Engine
from boxps._engine.pulls import Gradient, Pull
from boxps._saving import Saved
from boxps._slot import DEFAULT_TABLE
from boxps._table import MAX_SLOT, Table
from boxps._table_spec import TableSettings, TableSpec
from boxps._wrapper import registry
from boxps._wrapper.phases import Phases
from boxps._wrapper.saving import WrapperSaving
from boxps.config import Config

__all__ = ["BoxWrapper"]


class BoxWrapper(Phases, WrapperSaving):
    """An embedding table, or several, and the device on which passes train them.

    Several wrappers can live side by side.

    Args:
        embedx_dim: D, the width of a key's main vector, from 0 to 1024.
        expand_embed_dim: E, the width of a second one, from 0 to 1024.
        config: How the table learns.
        tables: More tables, by name. The three arguments above describe the one named `"default"`.
        device: `"cpu"`, or `"cuda"` or `"cuda:N"` to keep each open pass in a GPU's memory.
        threads: All the cores that the process may use, by default. No result depends on it.
        sharded: Whether the table is split among the ranks of `torchrun`. By default it is, if
            there are several. Each rank then has its own GPU for `"cuda"` and its share of the
            cores, and all must make the same calls, as `docs/guide/distributed.md` says.
    """

    def __init__(
        self,
        embedx_dim: int = 8,
        expand_embed_dim: int = 0,
        *,
        config: Config | None = None,
        tables: Mapping[str, TableSpec] | None = None,
        device: str = "cpu",
        threads: int | None = None,
        sharded: bool | None = None,
    ) -> None:
        super().__init__()
        config = Config() if config is None else _arguments.instance("config", config, Config)
        default = TableSettings(
            _arguments.integer("embedx_dim", embedx_dim, 0),
            _arguments.integer("expand_embed_dim", expand_embed_dim, 0),
            config,
        )
        if not isinstance(tables, Mapping | None):
            raise TypeError(f"tables must be a dict of TableSpec, not {type(tables).__name__}")
        _arguments.instance("device", device, str)
        threads = None if threads is None else _arguments.integer("threads", threads, 1)
        self._engine = Engine(default, tables or {}, device, threads, launch.find_ranks(sharded))
        self._tables_by_name = {name: Table(handle) for name, handle in self._engine.tables.items()}
        registry.add(self, self._engine)

    @property
    def table(self) -> Table:
        """The default table's rows, by raw key. It stays usable after `finalize`."""
        return self._tables_by_name[DEFAULT_TABLE]

    @property
    def tables(self) -> Mapping[str, Table]:
        """Every table by name, `"default"` first."""
        return MappingProxyType(self._tables_by_name)

    @property
    def config(self) -> Config:
        """How the default table learns."""
        return self._engine.config

    @property
    def device(self) -> str:
        """`"cpu"` or `"cuda:N"`."""
        return self._engine.device

    @property
    def rank(self) -> int:
        """This process's number among the `ranks`, from 0."""
        return self._engine.ranks.rank

    @property
    def ranks(self) -> int:
        """The processes that share the table."""
        return self._engine.ranks.count

    @property
    def embedx_dim(self) -> int:
        """D, the width of a key's main vector."""
        return self._engine.embedx_dim

    @property
    def expand_embed_dim(self) -> int:
        """E, the width of its second one."""
        return self._engine.expand_embed_dim

    @property
    def date(self) -> datetime.date | None:
        """The date of the latest pass to begin with one."""
        days = self._engine.native.date
        return None if days is None else _arguments.EPOCH + datetime.timedelta(days)

    def initialize_gpu_and_load_model(
        self,
        conf_file: str | os.PathLike[str] = "",
        slot_vector: Iterable[int] = (),
        slot_omit_in_feedpass: Iterable[str] = (),
        model_path: str | os.PathLike[str] = "",
    ) -> Saved | None:
        """Sets the wrapper up as PaddleBox does. Without this call, it has all the defaults.

        Args:
            conf_file: A file for `Config.from_toml`, which replaces the config. It must come before
                the first load or push. Empty keeps the config.
            slot_vector: For later loads, the number that rows store for each embedded slot. Empty
                numbers them from 0.
            slot_omit_in_feedpass: For later loads, slots whose values are not keys. A batch still
                has them, but they are not embedded.
            model_path: A folder to `load`, whose result is returned. Empty is a cold start.
        """
        self._engine.native.check_usable()
        ids = _arguments.items("slot_vector", slot_vector)
        slot_ids = [_arguments.integer("each of slot_vector", item, 0, MAX_SLOT) for item in ids]
        omitted = _arguments.names("slot_omit_in_feedpass", slot_omit_in_feedpass)
        engine = self._engine
        engine.saving.wait()
        has_model = bool(os.fspath(model_path))
        commit = _saving.open_commit(model_path, None, engine.ranks) if has_model else None
        config = Config.from_toml(conf_file) if os.fspath(conf_file) else engine.config
        with engine.reconfigured(config):
            saved = None if commit is None else checkpoints.load(engine, commit)
        engine.schema.number_slots(slot_ids, omitted)
        return saved

    def shrink_table(self) -> int:
        """Decays all counts once, removes the keys that are then too rare or too long unseen, and
        returns how many it removed. Each table follows its own config."""
        self._engine.native.check_usable()
        return sum(self._engine.ranks.all_gather(Op.TABLE_SHRINK, self._engine.native.shrink))

    def pull(
        self,
        batch: Batch,
        *,
        slots: Iterable[str] | None = None,
        out: NDArray[np.float32] | None = None,
    ) -> NDArray[np.float32]:
        """Sums the rows of each slot of each record, times their weights if the slot has any.

        Args:
            batch: B records of the open pass.
            slots: The names of S embedded slots of one table. By default, all of the default
                table's, in declared order.
            out: A C-contiguous array to write to. Without it, the result is the caller's to keep.

        Returns:
            float32 [B, S, 3 + D + E]: show, click, embed_w, embedx, expand. An empty slot is zeros.
        """
        if out is not None:
            if _arguments.instance("out", out, np.ndarray).dtype != np.float32:
                raise TypeError(f"out must be float32, not {out.dtype}")
            if out.ndim != 3:
                raise ValueError(f"out must have 3 dimensions, but has shape {out.shape}")
        pull = _pooled(batch, slots)
        is_training = not self._engine.tape.mode_for(batch).is_evaluating
        return self._engine.native.pull(pull._replace(is_training=is_training), out, None)

    def push(
        self,
        batch: Batch,
        grad: ArrayLike,
        *,
        clicks: ArrayLike | None = None,
        slots: Iterable[str] | None = None,
        count: bool = True,
    ) -> None:
        """Updates each key of the batch once, from the sum over its occurrences.

        Each occurrence in a counted slot counts one show, and its record's click. In test mode
        this does nothing.

        Args:
            batch: B records of the open pass.
            grad: The gradient of the *mean* loss with respect to what `pull` gave. It is
                multiplied by B. Its first two columns are ignored.
            clicks: [B] or [B, 1], each from 0 to 1. `None` means no clicks.
            slots: As given to `pull`.
            count: If false, the weights learn but shows and clicks stay as they are.

        Raises:
            DataError: A gradient or click is not finite or out of range. Nothing has changed.
        """
        pull = _pooled(batch, slots)
        if pull.slots is not None and len(set(pull.slots)) < len(pull.slots):
            raise ValueError("slots names a slot twice; add up its gradients instead")
        grad = _arguments.floats("grad", grad, np.float32, 3)
        clicks = None if clicks is None else _arguments.floats("clicks", clicks, np.float32, 1)
        self._engine.native.push(
            [Gradient(pull, grad, None, clicks)], _arguments.flag("count", count), 1.0, None
        )

    def set_learning_rate(
        self, rate: float, *, embedx: float | None = None, table: str | None = None
    ) -> None:
        """Changes the sparse learning rates from the next step on, even within a pass.

        `config` and later checkpoints have the new rates. All ranks must set the same.

        Args:
            rate: For embed_w and, by default, for the vectors.
            embedx: Another rate for the vectors.
            table: The name of one table. By default all change.
        """
        engine = self._engine
        engine.native.check_usable()
        chosen = engine.settings if table is None else {table: engine.settings_named(table)}
        rates = rate, rate if embedx is None else embedx
        engine.set_configs({name: _with_rates(it.config, *rates) for name, it in chosen.items()})

    def feed_pass(self, date: int | str, keys: ArrayLike) -> None:
        """Reads these keys of the default table back from the SSD tier. It creates no key.

        `date` is days since 1970, or `"YYYYMMDD"`, and has no effect.
        """
        self._engine.native.check_usable()
        if isinstance(date, str):
            _arguments.date(date)
        else:
            _arguments.integer("date", date, 0)
        self._engine.table.native.bring_into_memory(_arguments.bits("keys", keys))

    def init_afs_api(self, fs_name: str, fs_ugi: str, conf_path: str = "") -> None:
        """Sets the file system that the process's `afs:` paths are on.

        Args:
            fs_name: Such as `hdfs://HOST:PORT`, `s3://BUCKET/PREFIX` or a local folder.
            fs_ugi: `"user,password"`; for S3, the access key and its secret.
            conf_path: The settings of Baidu's own client, which is not used. It is not read.
        """
        self._engine.native.check_usable()
        remote.set_default("afs", fs_name, fs_ugi)

    def set_test_mode(self, is_test: bool) -> None:
        """While it is on, `push` does nothing, and an unknown key always reads zeros."""
        self._engine.native.set_test_mode(_arguments.flag("is_test", is_test))

    def set_hook(self, event: str, unique_id: int | str | None) -> None:
        """Attaches a function of `boxps.hooks` to an event of every dataset. `None` detaches it."""
        events.attach(self._engine.hooks, event, unique_id)

    def finalize(self) -> None:
        """Ends any open pass, waits for any save, and closes the wrapper. Its table still works."""
        self._engine.finalize()

    def __repr__(self) -> str:
        native = self._engine.native
        dims = f"{self.embedx_dim}, {self.expand_embed_dim}"
        host = f"{native.threads} thread(s), {native.simd}"
        rank = "" if self._engine.ranks.is_alone else f", rank {self.rank} of {self.ranks}"
        others = ", ".join(map(repr, list(self.tables)[1:]))
        tables = others and f" with {others}"
        return f"<boxps.BoxWrapper({dims}){tables} on {self.device}, {host}{rank}>"


def _pooled(batch: Batch, slots: Iterable[str] | None) -> Pull:
    names = None if slots is None else _arguments.names("slots", slots)
    return Pull(state_of(_arguments.instance("batch", batch, Batch)).native, names)


def _with_rates(config: Config, embed: float, embedx: float) -> Config:
    vectors = None
    if config.embedx_optimizer is not None or embedx != embed:
        vectors = replace(config.embedx_optimizer or config.optimizer, learning_rate=embedx)
    optimizer = replace(config.optimizer, learning_rate=embed)
    return replace(config, optimizer=optimizer, embedx_optimizer=vectors)
