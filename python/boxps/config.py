"""The settings of a table."""

import os
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from boxps import _arguments, _core
from boxps.optim import SGD, AdaGrad, Adam, Ftrl, Optimizer, SharedAdam, StdAdaGrad

_RULES = {rule.__name__: rule for rule in (AdaGrad, StdAdaGrad, Adam, SharedAdam, SGD, Ftrl)}


@dataclass(frozen=True, kw_only=True)
class Config:
    """How a table learns.

    Attributes:
        optimizer: The rule for embed_w and, by default, for the vectors.
        embedx_optimizer: A rule of their own for embedx and expand.
        embedx_threshold: The score at which a key gets its vectors. Below it, none is stored.
        initial_range: Vectors start uniform within plus or minus this; embed_w starts at 0.
        seed: Fixes the initial vectors, and shuffles that are given no seed.
        nonclk_coeff: What a show without a click adds to a key's score.
        clk_coeff: What a click adds to it.
        skip_bad_gradients: Skip a push whose gradient is not finite, and count it in
            `table.stats()`, instead of raising `DataError`.
    """

    optimizer: Optimizer = field(default_factory=AdaGrad)
    embedx_optimizer: Optimizer | None = None
    embedx_threshold: float = 0.0
    initial_range: float = 1e-4
    seed: int = 0
    nonclk_coeff: float = 0.1
    clk_coeff: float = 1.0
    skip_bad_gradients: bool = False

    def __post_init__(self) -> None:
        _arguments.instance("optimizer", self.optimizer, Optimizer)
        if self.embedx_optimizer is not None:
            _arguments.instance("embedx_optimizer", self.embedx_optimizer, Optimizer)
        for name in ("embedx_threshold", "initial_range", "nonclk_coeff", "clk_coeff"):
            _arguments.number(name, getattr(self, name))
        _arguments.integer("seed", self.seed, 0, _arguments.MAX_UINT64)
        _arguments.instance("skip_bad_gradients", self.skip_bad_gradients, bool)
        _core.check_config(self)

    @classmethod
    def production(cls) -> Self:
        """BoxPS's own values, with which a key gets its vectors after 100 shows or 10 clicks."""
        return cls(embedx_threshold=10.0)

    @classmethod
    def from_toml(cls, path: str | os.PathLike[str]) -> Self:
        """Reads the keywords from a file. An optimizer is a table, with its class as `name`."""
        try:
            settings = tomllib.loads(Path(path).read_text("utf-8-sig"))
            for key in settings.keys() & {"optimizer", "embedx_optimizer"}:
                options = _arguments.instance(key, settings[key], dict)
                if (name := options.pop("name", "AdaGrad")) not in _RULES:
                    raise ValueError(f"{key} must be one of {', '.join(_RULES)}, not {name!r}")
                settings[key] = _RULES[name](**options)
            return cls(**settings)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path}: {error}") from None
