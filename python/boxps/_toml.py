"""Reads a job or config file, after checking that it is small and flat enough to be one."""

import os
import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from boxps import _arguments

_MOST_BYTES = 16 << 20
_MOST_DEPTH = 8
_MOST_WORD = 1000
_MOST_STRING = 128 << 10
_MOST_TABLES = 50_000
_MOST_TOKENS = 500_000

# Strings, comments, words and marks. A string may lack its end, so that no search starts over.
_TOKEN = re.compile(
    r'"""(?:[^"\\]++|\\.|"(?!""))*+"{0,5}|"(?:[^"\\\n]++|\\.)*+"?'
    r"|'''(?:[^']++|'(?!''))*+'{0,5}|'[^'\n]*+'?"
    r"|#[^\n]*+|(?P<word>[\w-]++)|(?P<mark>[][{}.=,])",
    re.DOTALL,
)


def _read_text(path: str | os.PathLike[str]) -> str:
    """It may be a pipe, whose size is not known beforehand."""
    with Path(path).open("rb") as file:
        content = file.read(_MOST_BYTES + 1)
    if len(content) > _MOST_BYTES:
        raise ValueError(
            f"it is larger than {_MOST_BYTES >> 20} MiB, the limit for a file of settings"
        )
    return content.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")


@contextmanager
def settings_of(path: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    """Any fault, here or in the block, becomes one short `ValueError` that names the file."""
    try:
        text = _read_text(path)
        _check_shape(text)
        yield tomllib.loads(text)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{path}: {_arguments.shortened(str(error))}") from None


def _check_shape(text: str) -> None:
    """tomllib recurses into brackets, and needs quadratic time and memory for a dotted key."""
    depth = dots = tables = 0
    for count, token in enumerate(_TOKEN.finditer(text)):
        if mark := token["mark"]:
            depth += (mark in "[{") - (mark in "]}")
            dots = dots + 1 if mark == "." else 0
            tables += mark in "[{."
        if max(depth, dots) > _MOST_DEPTH:
            cause = f"it is nested more than {_MOST_DEPTH} deep"
        elif token["word"] and len(token["word"]) > _MOST_WORD:
            cause = f"a name or number has more than {_MOST_WORD:,} characters"
        elif token.end() - token.start() > _MOST_STRING:
            cause = f"a string or comment has more than {_MOST_STRING:,} characters"
        elif tables > _MOST_TABLES or count > _MOST_TOKENS:
            cause = "it has too many entries for a file of settings"
        else:
            continue
        line = text.count("\n", 0, token.start()) + 1
        raise ValueError(f"{cause} (at line {line})")
