"""The settings that `--tune` may change for a model, and the job that a choice of them gives."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from boxps._model import defaults
from boxps._model.instance import ModelInstance
from boxps._model.registry import MODELS
from boxps._model.torch_spec import TorchSpec
from boxps.trainer._job.options import Job

# A value for some of the settings, by name. It may also have `epochs` and `shuffle`.
Choice = Mapping[str, Any]

# Settings of the table's two FTRL rules: the keyword of `Config`, and that of the rule.
_IN_CONFIG = {
    "vector_rate": ("embedx_optimizer", "learning_rate"),
    "vector_l2": ("embedx_optimizer", "l2"),
    "weight_rate": ("optimizer", "learning_rate"),
    "weight_l2": ("optimizer", "l2"),
}
_BUILT_IN = [name for name, spec in MODELS.items() if not isinstance(spec, TorchSpec)]


class Setting(NamedTuple):
    name: str
    # In order, so that a search can go from one to the next.
    values: tuple[float, ...]
    default: float
    # Whether two epochs show what it does. Regularization pays only later.
    shows_early: bool = True


_VECTOR_RATE = Setting("vector_rate", (0.003, 0.01, 0.03, 0.1, 0.3, 1, 3), defaults.VECTOR_RATE)
_VECTOR_L2 = Setting("vector_l2", (0, 3, 30, 300), 0, shows_early=False)
_WEIGHT_RATE = Setting("weight_rate", (0.01, 0.03, 0.1, 0.3, 1), defaults.WEIGHT_RATE)
_WEIGHT_L2 = Setting("weight_l2", (0.1, 1, 10, 100), defaults.WEIGHT_L2, shows_early=False)
_DIM = Setting("dim", (4, 8, 16, 32, 64), defaults.DIM)
_DROPOUT = Setting("dropout", (0, 0.2, 0.4), 0, shows_early=False)
_LEARNING_RATE = Setting("learning_rate", (3e-4, 1e-3, 3e-3, 1e-2), defaults.NETWORK_RATE)


def settings_of(job: Job, model: ModelInstance) -> list[Setting]:
    """Those that the user has not set, with the most telling first."""
    spec = model.spec
    if not isinstance(spec, TorchSpec):
        of_vectors = [_VECTOR_RATE, _DIM, _VECTOR_L2] if spec.dim else []
        known = [*of_vectors, _WEIGHT_RATE, _WEIGHT_L2]
        return [it for it in known if not _is_given(it.name, job, job.learning_rate is not None)]
    network = spec.network_class()
    # A network's time grows with its inputs, and a wider vector gains it little.
    known = [_VECTOR_RATE, _DIM._replace(values=_DIM.values[:-1])]
    if not hasattr(network, "configure_optimizers"):
        known.append(_LEARNING_RATE)
    keyword = inspect.signature(network).parameters.get("dropout")
    if keyword is not None and keyword.default in _DROPOUT.values:
        known.append(_DROPOUT._replace(default=keyword.default))
    known += [_WEIGHT_RATE, _VECTOR_L2]
    return [it for it in known if not _is_given(it.name, job, False)]


def _is_given(name: str, job: Job, has_table_rate: bool) -> bool:
    if name in _IN_CONFIG:
        rule, keyword = _IN_CONFIG[name]
        return rule in job.config or (has_table_rate and keyword == "learning_rate")
    return getattr(job, name) is not None or name in (job.model_options or {})


def with_choice(job: Job, choice: Choice) -> Job:
    """It no longer tunes."""
    usual = defaults.config(job.seed, job.learning_rate if job.model in _BUILT_IN else None)
    config = dict(job.config)
    for name in filter(choice.__contains__, _IN_CONFIG):
        rule, keyword = _IN_CONFIG[name]
        config[rule] = replace(config.get(rule, getattr(usual, rule)), **{keyword: choice[name]})
    options = {name: value for name, value in choice.items() if name not in _IN_CONFIG}
    return replace(job, tune=False, config=config, **options)


def describe(choice: Choice) -> str:
    named = (it for it in choice.items() if it[0] not in ("epochs", "shuffle"))
    return ", ".join(f"{name.replace('_', ' ')} {value:g}" for name, value in named) or "defaults"
