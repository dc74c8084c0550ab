"""Predictions over HTTP. `docs/reference/http-api.md` describes the routes and the limits."""

import re
from importlib.util import find_spec

from boxps import _arguments

DEFAULT_NAME = "default"

_LIBRARIES = ("httptools", "prometheus_client", "uvicorn", "uvloop")


def has_libraries() -> bool:
    return all(map(find_spec, _LIBRARIES))


def check_libraries() -> None:
    if missing := [name for name in _LIBRARIES if find_spec(name) is None]:
        raise ModuleNotFoundError(
            f"serving HTTP needs {', '.join(missing)}, from boxps's extra 'serve': "
            "pip install 'boxps[serve]'",
            name=missing[0],
        )


def check_name(name: str) -> str:
    """It is one part of a URL's path."""
    if not re.fullmatch(r"\w[\w.-]*", _arguments.instance("name", name, str), re.ASCII):
        raise ValueError(
            "a model's name must have only ASCII letters, digits, '_', '.' and '-', and start with "
            f"none of the last two, not {name!r}"
        )
    return name
