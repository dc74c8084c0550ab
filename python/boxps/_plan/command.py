"""A job as the `boxps train` command that gives it."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, fields
from typing import Any

from boxps._data.checks.findings import shell_word
from boxps._data.fs import remote
from boxps._data.placement import OTHERS
from boxps._data.settings import LISTED_ROLES
from boxps.trainer._job.options import Job

# These flags turn their fields off.
_NEGATED = {"header": "--no-header", "quotes": "--no-quotes"}
_JOINED = (*LISTED_ROLES, "columns")
# A job has what is in these files, and not their names.
_FILES = ("slots", "config")


def train_command(job: Job, paths: Mapping[str, str]) -> list[str]:
    """Its arguments. `paths` has those of `--slots` and `--config`."""
    files = [remote.without_credentials(os.fspath(file)) for file in job.files]
    words = ["boxps", "train", *(f"./{file}" if file[0] == "-" else file for file in files)]
    for option in fields(Job)[1:]:
        name = option.name
        default = (
            option.default_factory() if option.default_factory is not MISSING else option.default
        )
        value = paths.get(name) if name in _FILES else getattr(job, name)
        if value == default or value in (None, [], (), {}):
            continue
        flag = f"--{name.replace('_', '-')}"
        if isinstance(value, bool):
            words.append(_NEGATED.get(name, flag))
            continue
        for text in _values(name, value):
            words += [f"{flag}={text}"] if text.startswith("-") else [flag, text]
    return words


def _values(name: str, value: Any) -> Iterator[str]:
    if name in _JOINED:
        yield ",".join(value)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield str(item) if name == "dim" and key == OTHERS else f"{key}={item}"
    elif isinstance(value, list | tuple):
        yield from map(str, value)
    else:
        yield str(value).replace("\t", "\\t") if name == "delimiter" else str(value)


def as_line(words: list[str]) -> str:
    return " ".join(map(shell_word, words))


def as_toml(config: Mapping[str, Any]) -> list[str]:
    return [f"{name} = {json.dumps(value)}" for name, value in config.items()]
