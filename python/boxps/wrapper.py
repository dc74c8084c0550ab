"""`BoxWrapper`: a table on a device."""

import datetime
import os
import threading
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np
from numpy.typing import ArrayLike, NDArray

from boxps import _arguments, _core, _events
from boxps._tape import Tape
from boxps.batch import Batch, Pull
from boxps.config import Config
from boxps.errors import CheckpointError, StateError
from boxps.metrics import BUCKETS, Fields, Metric, MetricMsg, UserMetricMsg
from boxps.table import MAX_SLOT, Table

JOIN_PHASE = 1
EVERY_PHASE = -1


@dataclass(frozen=True)
class _AucRunner:
    reservoirs: _core.Reservoirs
    groups: int


class BoxWrapper:
    """An embedding table, and the device on which passes train it.

    Several wrappers can live side by side.

    Args:
        embedx_dim: D, the width of a key's main vector, from 0 to 1024.
        expand_embed_dim: E, the width of a second one, from 0 to 1024.
        config: How the table learns.
        device: `"cpu"`, or `"cuda"` or `"cuda:N"` to keep each open pass in a GPU's memory.
        threads: All the cores that the process may use, by default. No result depends on it.
    """

    def __init__(
        self,
        embedx_dim: int = 8,
        expand_embed_dim: int = 0,
        *,
        config: Config | None = None,
        device: str = "cpu",
        threads: int | None = None,
    ) -> None:
        self._config = Config() if config is None else _arguments.instance("config", config, Config)
        self._native = _core.BoxWrapper(
            _arguments.integer("embedx_dim", embedx_dim, 0),
            _arguments.integer("expand_embed_dim", expand_embed_dim, 0),
            self._config,
            _arguments.instance("device", device, str),
            None if threads is None else _arguments.integer("threads", threads, 1),
        )
        self._table = Table(self._native.table)
        self._has_loaded = False
        self._slot_ids: list[int] = []
        self._omitted: list[str] = []
        self._phase = JOIN_PHASE
        self._auc_runner: _AucRunner | None = None
        self._metrics: dict[str, Metric] = {}
        self._metric_phases: dict[str, int] = {}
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
    def embedx_dim(self) -> int:
        return self._native.table.embedx_dim

    @property
    def expand_embed_dim(self) -> int:
        return self._native.table.expand_embed_dim

    @property
    def phase(self) -> int:
        """1, the join phase, at first. 0 is the update phase."""
        return self._phase

    @property
    def metrics(self) -> Mapping[str, Metric]:
        """What `init_metric` has made, by name."""
        return MappingProxyType(self._metrics)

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
    ) -> None:
        """Sets the wrapper up as PaddleBox does. Without this call, it has all the defaults.

        Args:
            conf_file: A file for `Config.from_toml`, which replaces the config. It must come before
                the first load or push. Empty keeps the config.
            slot_vector: For later loads, the number that rows store for each embedded slot. Empty
                numbers them from 0.
            slot_omit_in_feedpass: For later loads, slots whose values are not keys. A batch still
                has them, but they are not embedded.
            model_path: Must be empty, for a cold start.
        """
        self._native.check_usable()
        ids = _arguments.items("slot_vector", slot_vector)
        slot_ids = [_arguments.integer("each of slot_vector", item, 0, MAX_SLOT) for item in ids]
        omitted = _arguments.names("slot_omit_in_feedpass", slot_omit_in_feedpass)
        if os.fspath(model_path):
            raise CheckpointError(f"cannot load {model_path}: this version has no saved models")
        if os.fspath(conf_file):
            self._reconfigure(Config.from_toml(conf_file))
        self._slot_ids, self._omitted = slot_ids, omitted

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
        """Makes sure that the rows of these keys are in RAM. It creates no key.

        A table keeps all its rows in RAM, so this only checks its arguments. `date` is days since
        1970, or `"YYYYMMDD"`.
        """
        self._native.check_usable()
        if isinstance(date, str):
            _arguments.date(date)
        else:
            _arguments.integer("date", date, 0)
        _arguments.bits("keys", keys)

    def set_test_mode(self, is_test: bool) -> None:
        """While it is on, `push` does nothing, so passes leave the table as it is."""
        self._native.set_test_mode(_arguments.flag("is_test", is_test))

    def set_phase(self, phase: int) -> None:
        """1 is the join phase and 0 the update phase. The AUC runner has one for each group."""
        self._phase = _arguments.integer("phase", phase, 0, self._phase_count() - 1)

    def flip_phase(self) -> None:
        """Goes on to the next phase, and from the last back to 0."""
        self._phase = (self._phase + 1) % self._phase_count()

    def init_metric(
        self,
        method: str,
        name: str,
        label_varname: str = "label",
        pred_varname: str = "pred",
        cmatch_rank_varname: str = "",
        mask_varname: str = "",
        metric_phase: int = EVERY_PHASE,
        cmatch_rank_group: str = "",
        *more: int,
        ignore_rank: bool | None = None,
        bucket_size: int | None = None,
        uid_varname: str = "",
        mode_collect_in_gpu: bool = False,
        max_batch_size: int = 0,
        sample_scale_varnam: str = "",
    ) -> None:
        """Registers a metric, which then counts each batch that is trained or scored in its phase.

        Args:
            method: One of the six kinds in `docs/metrics.md`, such as `"AucCalculator"`.
            name: How `get_metric_msg` refers to it.
            label_varname: With the other `varname`s, an output of the model or a slot.
            metric_phase: -1 is every phase.
            cmatch_rank_group: Such as `"222_1 223_2"`, or with `ignore_rank`, `"222 223"`.
            more: PaddleBox's two positional forms: `bucket_size`, or `ignore_rank, bucket_size`.
            bucket_size: The steps of the histogram of predictions, a million by default.
            mode_collect_in_gpu: With `max_batch_size`, has no effect here.
            sample_scale_varnam: Must be empty: every record weighs the same.
        """
        if sample_scale_varnam:
            raise ValueError("sample_scale_varnam is not supported: every record weighs the same")
        if _arguments.instance("name", name, str) in self._metrics:
            raise ValueError(f"there is already a metric named {name!r}")
        rest = list(more)
        if rest and ignore_rank is None and (isinstance(rest[0], bool | np.bool_) or rest[1:]):
            ignore_rank = _arguments.flag("ignore_rank", rest.pop(0))
        if rest and bucket_size is None:
            bucket_size = rest.pop(0)
        if rest:
            raise TypeError("after cmatch_rank_group come bucket_size, or ignore_rank, bucket_size")
        phase = _arguments.integer("metric_phase", metric_phase, EVERY_PHASE)
        metric = Metric(
            method,
            label_varname=label_varname,
            pred_varname=pred_varname,
            cmatch_rank_varname=cmatch_rank_varname,
            mask_varname=mask_varname,
            uid_varname=uid_varname,
            cmatch_rank_group=cmatch_rank_group,
            ignore_rank=False if ignore_rank is None else ignore_rank,
            bucket_size=BUCKETS if bucket_size is None else bucket_size,
        )
        self._metrics[name], self._metric_phases[name] = metric, phase

    def update_metrics(self, fields: Fields) -> None:
        """Adds one batch to every metric of the current phase, or to none if it is bad.

        `fields` maps variable names to arrays or tensors with one value for each record.
        """
        samples = []
        for name in self.get_metric_name_list(self._phase):
            metric = self._metrics[name]
            try:
                samples.append((metric, metric._sample(fields)))
            except (ValueError, TypeError) as error:
                raise type(error)(f"metric {name!r}: {error}") from None
        for metric, sample in samples:
            metric._native.add(sample)

    def get_metric_msg(self, name: str) -> MetricMsg | UserMetricMsg:
        """The metric's figures since they were last read. Reading them resets it."""
        if name not in self._metrics:
            known = ", ".join(self._metrics) or "none"
            raise ValueError(f"there is no metric named {name!r}; init_metric has made: {known}")
        return self._metrics[name].result(reset=True)

    def get_metric_name_list(self, metric_phase: int = EVERY_PHASE) -> list[str]:
        """The metrics that count in one phase, or with -1 all, in the order they were made."""
        wanted = _arguments.integer("metric_phase", metric_phase, EVERY_PHASE)
        phases = self._metric_phases.items()
        return [name for name, phase in phases if phase == wanted or EVERY_PHASE in (phase, wanted)]

    def initialize_auc_runner(
        self,
        slot_eval: Iterable[Iterable[str]],
        thread_num: int,
        pool_size: int,
        slot_list: Iterable[str],
        *,
        seed: int | None = None,
    ) -> None:
        """Turns on `slots_shuffle`, for good. `boxps.slot_importance` needs none of this.

        There is then one phase for each group, and the wrapper is in the last.

        Args:
            slot_eval: The groups of slots that will be shuffled, in order.
            thread_num: The stretches that a pass is cut into, each with its reservoir of donors.
            pool_size: The records in a reservoir, which lasts from pass to pass.
            slot_list: The names of all slots.
            seed: The config's by default.
        """
        groups = _arguments.items("slot_eval", slot_eval)
        names = {name for group in groups for name in _arguments.names("a group of slots", group)}
        if unknown := names - set(_arguments.names("slot_list", slot_list)):
            raise ValueError(f"slot_eval names {min(unknown)!r}, which is not in slot_list")
        if not groups:
            raise ValueError("slot_eval needs at least one group of slots")
        reservoirs = _core.Reservoirs(
            _arguments.integer("thread_num", thread_num, 1),
            _arguments.integer("pool_size", pool_size, 1),
            _arguments.seed(seed, self._config.seed),
        )
        self._auc_runner, self._phase = _AucRunner(reservoirs, len(groups)), len(groups) - 1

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
        return f"<boxps.BoxWrapper({dims}) on {self.device}, {host}>"

    def _phase_count(self) -> int:
        return 2 if self._auc_runner is None else self._auc_runner.groups

    def _reconfigure(self, config: Config) -> None:
        """The config decides the layout of a row, so this takes a new table."""
        if config == self._config:
            return
        if self._has_loaded or len(self._table):
            raise StateError("a conf_file must come before the wrapper's first load or push")
        dims, old = (self.embedx_dim, self.expand_embed_dim), self._native
        self._native = _core.BoxWrapper(*dims, config, self.device, old.threads)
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
