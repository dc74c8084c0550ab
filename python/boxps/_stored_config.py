"""A config to and from the JSON of a manifest."""

import math
from dataclasses import fields
from typing import Any

import numpy as np

from boxps import _arguments
from boxps.config import _RULES, Config
from boxps.optim import Optimizer

# Not stored at their defaults, so that a model without them is as the first release wrote it.
_OPTIONAL = ("eager_vectors", "admit_probability", "dtype")


def to_stored(value: Any) -> Any:
    """A config as a manifest has it: without this machine's limit, and with JSON's numbers."""
    if isinstance(value, Config):
        defaults = [name for name in _OPTIONAL if getattr(value, name) == getattr(Config, name)]
        left_out = {"memory_limit", "ssd_path", *defaults}
        names = [field.name for field in fields(Config) if field.name not in left_out]
        return {name: to_stored(getattr(value, name)) for name in names}
    if isinstance(value, Optimizer):
        name = next(name for name, rule in _RULES.items() if isinstance(value, rule))
        return {"name": name} | {key: to_stored(item) for key, item in vars(value).items()}
    if isinstance(value, tuple):
        return [to_stored(item) for item in value]
    if isinstance(value, np.generic):
        return to_stored(value.item())
    return str(value) if value in (math.inf, -math.inf) else value


def from_stored(stored: dict[str, Any]) -> dict[str, Any]:
    """The settings that `to_stored` was given, as far as this release has them, for `_keywords`."""
    settings = _arguments.known_fields(Config, _with_infinities(stored))
    for key in ("optimizer", "embedx_optimizer"):
        if (rule := settings.get(key)) and rule["name"] in _RULES:
            known = _arguments.known_fields(_RULES[rule["name"]], rule)
            settings[key] = known | {"name": rule["name"]}
    return settings


def _with_infinities(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_infinities(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_infinities(item) for item in value]
    return float(value) if value in ("inf", "-inf") else value
