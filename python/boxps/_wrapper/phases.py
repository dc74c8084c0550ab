"""A wrapper's phase, and the metrics and the AUC runner that go by it."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType

import numpy as np

from boxps import _arguments, _core
from boxps._data.variables import Fields
from boxps._engine.engine import AucRunner, HasEngine
from boxps._engine.metric import DEFAULT_BUCKETS, accumulator_of
from boxps.metrics import Metric, MetricMsg, UserMetricMsg, _as_message

EVERY_PHASE = -1


class Phases(HasEngine):
    def __init__(self) -> None:
        self._metrics: dict[str, Metric] = {}
        self._metric_phases: dict[str, int] = {}

    @property
    def phase(self) -> int:
        """1, the join phase, at first. 0 is the update phase."""
        return self._engine.phase

    @property
    def metrics(self) -> Mapping[str, Metric]:
        """What `init_metric` has made, by name."""
        return MappingProxyType(self._metrics)

    def set_phase(self, phase: int) -> None:
        """1 is the join phase and 0 the update phase. The AUC runner has one for each group."""
        self._engine.phase = _arguments.integer("phase", phase, 0, self._phase_count() - 1)

    def flip_phase(self) -> None:
        """Goes on to the next phase, and from the last back to 0."""
        self._engine.phase = (self._engine.phase + 1) % self._phase_count()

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
            method: One of the six kinds in `docs/guide/metrics.md`, such as `"AucCalculator"`.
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
            bucket_size=DEFAULT_BUCKETS if bucket_size is None else bucket_size,
        )
        self._metrics[name] = metric
        self._metric_phases[name] = phase

    def update_metrics(self, fields: Fields) -> None:
        """Adds one batch to every metric of the current phase, or to none if it is bad.

        `fields` maps variable names to arrays or tensors with one value for each record.
        """
        samples = []
        for name in self.get_metric_name_list(self._engine.phase):
            accumulator = accumulator_of(self._metrics[name])
            try:
                samples.append((accumulator, accumulator.sample(fields)))
            except (ValueError, TypeError) as error:
                raise type(error)(f"metric {name!r}: {error}") from None
        for accumulator, sample in samples:
            accumulator.add(sample)

    def get_metric_msg(self, name: str) -> MetricMsg | UserMetricMsg:
        """The metric's figures on all ranks since they were last read. Reading them resets it."""
        if name not in self._metrics:
            known = ", ".join(self._metrics) or "none"
            raise ValueError(f"there is no metric named {name!r}; init_metric has made: {known}")
        accumulator = accumulator_of(self._metrics[name])
        return _as_message(accumulator.take_figures(self._engine.ranks))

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
            _arguments.seed(seed, self._engine.config.seed),
        )
        self._engine.auc_runner = AucRunner(reservoirs, len(groups))
        self._engine.phase = len(groups) - 1

    def _phase_count(self) -> int:
        runner = self._engine.auc_runner
        return 2 if runner is None else runner.groups
