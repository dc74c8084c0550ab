"""`BoxWrapper`: a table on a device."""

import datetime
import os
import threading
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from boxps import _arguments, _core, _events, _saving
from boxps._batch import Batch, Pull
from boxps._distributed import launch
from boxps._phases import Phases
from boxps._saving import Commit, Extras, Saved
from boxps._sources import remote
from boxps._sources.paths import AnyPath, locate
from boxps._sources.settings import ReadSettings
from boxps._stored_config import to_stored
from boxps._table import MAX_SLOT, Table
from boxps._tape import Tape
from boxps.config import Config
from boxps.errors import StateError


class BoxWrapper(Phases):
    """An embedding table, and the device on which passes train it.

    Several wrappers can live side by side.

    Args:
        embedx_dim: D, the width of a key's main vector, from 0 to 1024.
        expand_embed_dim: E, the width of a second one, from 0 to 1024.
        config: How the table learns.
        device: `"cpu"`, or `"cuda"` or `"cuda:N"` to keep each open pass in a GPU's memory.
        threads: All the cores that the process may use, by default. No result depends on it.
        sharded: Whether the table is split among the ranks of `torchrun`. By default it is, if
            there are several. Each rank then has its own GPU for `"cuda"` and its share of the
            cores, and all must make the same calls, as `docs/distributed.md` says.
    """

    def __init__(
        self,
        embedx_dim: int = 8,
        expand_embed_dim: int = 0,
        *,
        config: Config | None = None,
        device: str = "cpu",
        threads: int | None = None,
        sharded: bool | None = None,
    ) -> None:
        super().__init__()
        self._config = Config() if config is None else _arguments.instance("config", config, Config)
        embedx_dim = _arguments.integer("embedx_dim", embedx_dim, 0)
        expand_embed_dim = _arguments.integer("expand_embed_dim", expand_embed_dim, 0)
        _arguments.instance("device", device, str)
        threads = None if threads is None else _arguments.integer("threads", threads, 1)
        self._ranks = launch.find_ranks(sharded)
        self._native = self._open((embedx_dim, expand_embed_dim), self._config, device, threads)
        self._table = Table(self._native.table, self._ranks)
        # A ready-made network calls other ranks as it runs, and any function may hide one.
        self._has_network = False
        self._has_loaded = False
        # How the latest records to be learned from were read, or the loaded model's note of that.
        self._schema: ReadSettings | None = None
        self._slot_ids: list[int] = []
        self._omitted: list[str] = []
        self._hooks: _events.Attached = {}
        self._tape = Tape()
        with _registry.lock:
            _registry.wrappers.add(self)

    @property
    def table(self) -> Table:
        return self._table

    @property
    def config(self) -> Config:
        return self._config

    @property
    def device(self) -> str:
        """`"cpu"` or `"cuda:N"`."""
        ordinal = self._native.ordinal
        return "cpu" if ordinal is None else f"cuda:{ordinal}"

    @property
    def rank(self) -> int:
        """This process's number among the `ranks`, from 0."""
        return self._ranks.rank

    @property
    def ranks(self) -> int:
        """The processes that share the table."""
        return self._ranks.count

    @property
    def embedx_dim(self) -> int:
        return self._native.table.embedx_dim

    @property
    def expand_embed_dim(self) -> int:
        return self._native.table.expand_embed_dim

    @property
    def date(self) -> datetime.date | None:
        """The date of the latest pass to begin with one."""
        days = self._native.date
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
        self._native.check_usable()
        ids = _arguments.items("slot_vector", slot_vector)
        slot_ids = [_arguments.integer("each of slot_vector", item, 0, MAX_SLOT) for item in ids]
        omitted = _arguments.names("slot_omit_in_feedpass", slot_omit_in_feedpass)
        commit = (
            _saving.open_commit(model_path, None, self._ranks) if os.fspath(model_path) else None
        )
        before = self._config, self._native
        try:
            if os.fspath(conf_file):
                self._reconfigure(Config.from_toml(conf_file))
            saved = None if commit is None else self._load(commit)
        except BaseException:
            self._config, self._native = before
            self._table._native = self._native.table
            raise
        self._slot_ids, self._omitted = slot_ids, omitted
        return saved

    def save(
        self,
        dir: AnyPath,
        *,
        tensors: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
        full: bool = False,
    ) -> str:
        """Commits a checkpoint, all or nothing, and returns a one-line report.

        If the folder has this table's previous checkpoint, only what has changed is written.

        Args:
            dir: It is created if need be, and keeps the config's `keep_checkpoints` latest.
            tensors: Arrays or torch tensors by name, such as `boxps.torch.state_tensors` gives.
            metadata: Plain JSON values by name, such as the position in the data.
            full: Write every row, so that it shares no file with earlier checkpoints.

        Raises:
            CheckpointError: It cannot be written. Earlier checkpoints are whole.
        """
        extras, is_full = self._extras(tensors, metadata), _arguments.flag("full", full)
        with _saving.for_writing(dir, self._ranks) as folder:
            return _saving.report("checkpoint", dir, self._save(folder, extras, is_full))

    def load(self, dir: AnyPath, *, commit: int | None = None) -> Saved:
        """Replaces the table with a checkpoint, and returns its tensors and metadata.

        The wrapper keeps its config, which must have the checkpoint's kinds of optimizer.

        Args:
            dir: A folder of `save`, or a batch model of `save_base`.
            commit: The number of an earlier checkpoint that the folder still keeps.

        Raises:
            CheckpointError: A file is damaged, or the model does not fit. Nothing has changed.
        """
        self._native.check_usable()
        if commit is None:
            return _saving.read_latest(dir, self._load, self._ranks)
        return self._load(_saving.open_commit(dir, commit, self._ranks))

    def save_base(
        self,
        batch_model_path: AnyPath,
        xbox_model_path: AnyPath,
        date: str = "",
        *,
        tensors: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
        dtype: str = "float32",
    ) -> str:
        """Saves a checkpoint and a base for serving, of one moment. Returns a one-line report.

        Args:
            batch_model_path: As for `save`.
            xbox_model_path: Another folder, for the keys that pass the config's thresholds.
            date: `"YYYYMMDD"`. If it is later than the last, every key first gains an unseen day.
            tensors: With `metadata`, as for `save`. They go into both.
            dtype: Or `"float16"`, for the vectors of the base and of the deltas that follow it.
        """
        day = None if date == "" else _arguments.date(date)
        if dtype not in ("float32", "float16"):
            raise ValueError(f"dtype must be 'float32' or 'float16', not {dtype!r}")
        if locate(batch_model_path).absolute() == locate(xbox_model_path).absolute():
            raise ValueError("the batch model and the xbox model each need a folder of their own")
        extras = self._extras(tensors, metadata)
        with (
            _saving.for_writing(batch_model_path, self._ranks) as batch,
            _saving.for_writing(xbox_model_path, self._ranks) as xbox,
        ):
            base, checkpoint = self._save_base([xbox, batch], [extras] * 2, day, dtype == "float16")
        first = _saving.report("base", xbox_model_path, base)
        return f"{first}; {_saving.report('checkpoint', batch_model_path, checkpoint)}"

    def save_delta(
        self,
        xbox_model_path: AnyPath,
        *,
        tensors: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> str:
        """Exports what serving lacks since the last base or delta. Returns a one-line report.

        That is the removals, and the keys that pass the config's thresholds and have changed up to
        the latest `end_pass(True)`. The keywords are `save`'s.
        """
        extras = self._extras(tensors, metadata)
        with _saving.for_writing(xbox_model_path, self._ranks) as folder:
            figures = _core.save_delta(self._native.table, folder, extras, False, None)
        return _saving.report("delta", xbox_model_path, figures)

    def shrink_table(self) -> int:
        """Decays all counts once, removes the keys that are then too rare or too long unseen, and
        returns how many it removed."""
        self._native.check_usable()
        return sum(self._ranks.gather("shrink_table", self._native.table.shrink))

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
            slots: The names of S embedded slots; all of them, in declared order, by default.
            out: A C-contiguous array to write to. Without it, the result is the caller's to keep.

        Returns:
            float32 [B, S, 3 + D + E]: show, click, embed_w, embedx, expand. An empty slot is zeros.
        """
        if out is not None:
            if _arguments.instance("out", out, np.ndarray).dtype != np.float32:
                raise TypeError(f"out must be float32, not {out.dtype}")
            if out.ndim != 3:
                raise ValueError(f"out must have 3 dimensions, but has shape {out.shape}")
        return self._native.pull(_pooled(batch, slots), out, None)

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

        Each occurrence counts one show, and its record's click. In test mode this does nothing.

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
        self._native.push([(pull, grad, None, clicks)], _arguments.flag("count", count), 1.0, None)

    def feed_pass(self, date: int | str, keys: ArrayLike) -> None:
        """Reads these keys' rows back from the SSD tier, ahead of their use. It creates no key.

        `date` is days since 1970, or `"YYYYMMDD"`, and has no effect.
        """
        self._native.check_usable()
        if isinstance(date, str):
            _arguments.date(date)
        else:
            _arguments.integer("date", date, 0)
        self._native.table.bring_into_memory(_arguments.bits("keys", keys))

    def init_afs_api(self, fs_name: str, fs_ugi: str, conf_path: str = "") -> None:
        """Sets the file system that the process's `afs:` paths are on.

        Args:
            fs_name: Such as `hdfs://HOST:PORT`, `s3://BUCKET/PREFIX` or a local folder.
            fs_ugi: `"user,password"`; for S3, the access key and its secret.
            conf_path: The settings of Baidu's own client, which is not used. It is not read.
        """
        self._native.check_usable()
        remote.set_default("afs", fs_name, fs_ugi)

    def set_test_mode(self, is_test: bool) -> None:
        """While it is on, `push` does nothing, so passes leave the table as it is."""
        self._native.set_test_mode(_arguments.flag("is_test", is_test))

    def set_hook(self, event: str, unique_id: int | str | None) -> None:
        """Attaches a function of `boxps.hooks` to an event of every dataset. `None` detaches it."""
        _events.attach(self._hooks, event, unique_id)

    def finalize(self) -> None:
        """Ends any open pass and closes the wrapper. Its table stays usable."""
        self._native.finalize()
        self._tape.take()

    def __repr__(self) -> str:
        dims, native = f"{self.embedx_dim}, {self.expand_embed_dim}", self._native
        host = f"{native.threads} thread(s), {native.simd}"
        rank = "" if self._ranks.is_alone else f", rank {self.rank} of {self.ranks}"
        return f"<boxps.BoxWrapper({dims}) on {self.device}, {host}{rank}>"

    def _open(
        self, dims: tuple[int, int], config: Config, device: str, threads: int | None
    ) -> _core.BoxWrapper:
        if (ranks := self._ranks).is_alone:
            return _core.BoxWrapper(*dims, config, device, threads, None)

        def open_share() -> _core.BoxWrapper:
            own = launch.gpu_of_rank(ranks) if device == "cuda" else device
            cores = threads or launch.threads_of_rank()
            return _core.BoxWrapper(*dims, config, own, cores, ranks.native)

        ranks.check_same("a wrapper's settings", {"the width": dims, **to_stored(config)})
        native = ranks.together("the making of a wrapper", open_share)
        ranks.transport.use_gpu(ranks, native.ordinal)
        return native

    def _extras(
        self,
        tensors: Mapping[str, Any] | None,
        metadata: Mapping[str, Any] | None,
        trainer: dict[str, Any] | None = None,
    ) -> Extras:
        self._native.check_usable()
        return Extras(
            _saving.to_json("the config", to_stored(self._config)),
            _saving.to_json("slots", self._schema and self._schema.stored()),
            _saving.to_json("the trainer's state", trainer),
            _saving.encode_metadata(metadata),
            _saving.encode_tensors(tensors),
        )

    def _save(
        self, folder: _core.Folder, extras: Extras, is_full: bool = False
    ) -> tuple[int, int, int, int]:
        keep = self._config.keep_checkpoints
        return _core.save(self._native.table, folder, extras, keep, is_full)

    def _save_base(
        self,
        folders: list[_core.Folder],
        extras: list[Extras],
        date: datetime.date | None,
        is_float16: bool,
    ) -> list[tuple[int, int, int, int]]:
        """Each list is for the base and for the checkpoint."""
        day = None if date is None else (date - _arguments.EPOCH).days
        keep = self._config.keep_checkpoints
        return _core.save_base(self._native.table, folders, extras, day, is_float16, keep)

    def _load(self, commit: Commit) -> Saved:
        saved, stored = commit.saved(), commit.notes["schema"]
        schema = None if stored is None else ReadSettings.from_stored(stored)
        _core.load(self._native.table, commit.native)
        self._schema = schema
        return saved

    def _reconfigure(self, config: Config) -> None:
        """The config decides the layout of a row, so this takes a new table."""
        if config == self._config:
            return
        if self._has_loaded or self._table.total_len():
            raise StateError("a conf_file must come before the wrapper's first load or push")
        dims, old = (self.embedx_dim, self.expand_embed_dim), self._native
        self._native = self._open(dims, config, self.device, old.threads)
        self._native.set_test_mode(old.is_testing)
        self._config, self._table._native = config, self._native.table


def _pooled(batch: Batch, slots: Iterable[str] | None) -> Pull:
    names = None if slots is None else _arguments.names("slots", slots)
    return Pull(_arguments.instance("batch", batch, Batch)._native, names)


class _Registry:
    """The wrappers of this process, for datasets that were made without one."""

    def __init__(self) -> None:
        self.reset(is_forked=False)
        os.register_at_fork(after_in_child=self.reset)

    def reset(self, is_forked: bool = True) -> None:
        self.is_forked = is_forked
        self.lock = threading.RLock()
        self.wrappers: weakref.WeakSet[BoxWrapper] = weakref.WeakSet()

    def only_wrapper(self) -> BoxWrapper:
        with self.lock:
            candidates = [box for box in self.wrappers if box._native.is_usable]
            if len(candidates) > 1:
                raise StateError(
                    f"{len(candidates)} BoxWrappers are open, so the dataset must be told which to "
                    "use: make it with BoxPSDataset(box), or finalize() the others"
                )
            return candidates[0] if candidates else BoxWrapper(8, 0)


_registry = _Registry()
