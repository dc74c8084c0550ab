"""The settings of a table."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from boxps import _arguments, _core, _toml
from boxps.optim import SGD, AdaGrad, Adam, Ftrl, Optimizer, RowWiseAdaGrad, SharedAdam, StdAdaGrad

__all__ = ["Config"]

_RULES = {
    rule.__name__: rule
    for rule in (AdaGrad, StdAdaGrad, RowWiseAdaGrad, Adam, SharedAdam, SGD, Ftrl)
}


@dataclass(frozen=True, kw_only=True)
class Config:
    """How a table learns, forgets, and is stored. By default it forgets nothing.

    Attributes:
        optimizer: The rule for embed_w and, by default, for the vectors.
        embedx_optimizer: A rule of their own for embedx and expand.
        embedx_threshold: The score at which a key gets its vectors. Below it, none is stored.
        initial_range: Vectors start uniform within plus or minus this; embed_w starts at 0.
        eager_vectors: In training, a new key reads its initial vector and learns from its first
            step, as in torch. Otherwise it reads zeros until that step has ended.
        admit_probability: The chance that one occurrence of an absent key creates it. A click
            always does.
        dtype: Or `"float16"`, which stores vectors at half precision, with stochastic rounding.
        seed: Fixes the initial vectors, admission, rounding, and shuffles that are given no seed.
        nonclk_coeff: What a show without a click adds to a key's score.
        clk_coeff: What a click adds to it.
        skip_bad_gradients: Skip a push whose gradient is not finite, and count it in
            `table.stats()`, instead of raising `DataError`.
        show_click_decay_rate: What each shrink multiplies shows and clicks by.
        delete_threshold: A shrink removes the keys whose score is then below this.
        delete_after_unseen_days: It also removes those unseen for more days than this.
        base_threshold: The least score of a key in a serving export.
        delta_keep_days: The most unseen days of one.
        delta_threshold: The least score that a key in a delta has gained since its last export.
        keep_checkpoints: The latest checkpoints, or bases, that a folder keeps.
        memory_limit: The most bytes of RAM for all rows and indexes. It needs `ssd_path`.
        ssd_path: A local folder for the rows that do not fit.
    """

    optimizer: Optimizer = field(default_factory=AdaGrad)
    embedx_optimizer: Optimizer | None = None
    embedx_threshold: float = 0.0
    initial_range: float = 1e-4
    eager_vectors: bool = False
    admit_probability: float = 1.0
    dtype: str = "float32"
    seed: int = 0
    nonclk_coeff: float = 0.1
    clk_coeff: float = 1.0
    skip_bad_gradients: bool = False
    show_click_decay_rate: float = 1.0
    delete_threshold: float = 0.0
    delete_after_unseen_days: float | None = None
    base_threshold: float = 0.0
    delta_keep_days: float | None = None
    delta_threshold: float = 0.0
    keep_checkpoints: int = 3
    memory_limit: int | None = None
    ssd_path: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        _arguments.instance("optimizer", self.optimizer, Optimizer)
        if self.embedx_optimizer is not None:
            _arguments.instance("embedx_optimizer", self.embedx_optimizer, Optimizer)
        for setting in fields(self):
            value = getattr(self, setting.name)
            if setting.type is float or (setting.type == float | None and value is not None):
                _arguments.number(setting.name, value)
        _arguments.integer("seed", self.seed, 0, _arguments.MAX_UINT64)
        _arguments.instance("skip_bad_gradients", self.skip_bad_gradients, bool)
        _arguments.instance("eager_vectors", self.eager_vectors, bool)
        _arguments.instance("dtype", self.dtype, str)
        _arguments.integer("keep_checkpoints", self.keep_checkpoints, 1)
        if self.memory_limit is not None:
            _arguments.integer("memory_limit", self.memory_limit, 1)
        if self.ssd_path is not None:
            _arguments.local_path("ssd_path", self.ssd_path)
        if (self.memory_limit is None) != (self.ssd_path is None):
            raise ValueError("memory_limit and ssd_path go together: give both, or neither")
        _core.check_config(self)

    @classmethod
    def production(cls) -> Self:
        """BoxPS's own values. A key gets its vectors after 100 shows or 10 clicks."""
        return cls(
            embedx_threshold=10.0,
            show_click_decay_rate=0.98,
            delete_threshold=0.8,
            delete_after_unseen_days=30,
            base_threshold=1.5,
            delta_keep_days=16,
            delta_threshold=0.25,
        )

    @classmethod
    def from_toml(cls, path: str | os.PathLike[str]) -> Self:
        """Reads the keywords from a file. An optimizer is a table, with its class as `name`."""
        _arguments.local_path("a config file", path)
        with _toml.settings_of(path) as settings:
            return cls(**_keywords(settings))


def _keywords(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`Config`'s keywords, from settings in which an optimizer may be a dict."""
    if unknown := settings.keys() - (known := Config.__dataclass_fields__.keys()):
        raise ValueError(f"{min(unknown)!r} is not a setting; those are: {', '.join(known)}")
    result = dict(settings)
    for key in ("optimizer", "embedx_optimizer"):
        if not isinstance(settings.get(key), Optimizer | None):
            options = dict(_arguments.instance(key, settings[key], dict))
            if (name := options.pop("name", "AdaGrad")) not in _RULES:
                raise ValueError(f"{key} must be one of {', '.join(_RULES)}, not {name!r}")
            result[key] = _RULES[name](**options)
    return result
