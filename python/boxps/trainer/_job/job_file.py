"""Writes a job as a file that `Job.from_toml` reads back."""

import inspect
import os
import sys
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

import tomli_w

from boxps.optim import Optimizer
from boxps.trainer._job.options import Job, without_credentials

# These are for one call, and would do harm in the next.
_ONE_OFF = ("resume_from", "accept", "skip")
_PATHS = ("files", "test", "valid", "out", "init", "done_marker")


def as_toml(job: Job) -> str:
    """Only what differs from the defaults, and nothing that may hold a password."""
    options = {name: _plain(it) for name, it in _changed(job).items() if name not in _ONE_OFF}
    if job.days is None:
        # The epochs are settled, so a daily run need not validate, and has a folder of its own.
        for name in ("out", "valid"):
            options.pop(name, None)
    for name in filter(options.__contains__, _PATHS):
        options[name] = without_credentials(options[name])
    remark = ""
    if options.pop("pipe_command", None):
        remark = "# Pass --pipe-command again. It is left out here, since it may hold a password.\n"
    return remark + tomli_w.dumps(options)


def _changed(instance: Any) -> dict[str, Any]:
    changed = {}
    for field in fields(instance):
        value = getattr(instance, field.name)
        default = field.default if field.default_factory is MISSING else field.default_factory()
        if value != default and not (default == () and value == []):
            changed[field.name] = value
    return changed


def _plain(value: Any) -> Any:
    if isinstance(value, type):
        module = sys.modules[value.__module__]
        is_importable = getattr(module, "__spec__", None) and module.__name__ != "__main__"
        return f"{module.__name__ if is_importable else inspect.getfile(value)}:{value.__name__}"
    if is_dataclass(value):
        name = {"name": type(value).__name__} if isinstance(value, Optimizer) else {}
        return _plain(name | _changed(value))
    if isinstance(value, Mapping):
        # TOML has no null, so such a keyword is left to its default.
        return {name: _plain(it) for name, it in value.items() if it is not None}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value
