"""What a check has found, and how it is worded."""

import os
import re
import shlex
import string
from collections.abc import Iterable
from typing import NamedTuple

from boxps._data.schema import format_names

_SHOWN_CHARACTERS = 40


class Finding(NamedTuple):
    check: str
    # Empty if it is about no one column.
    column: str
    message: str


def shown(cell: str) -> str:
    return repr(cell if len(cell) <= _SHOWN_CHARACTERS else f"{cell[:_SHOWN_CHARACTERS]}...")


def shell_word(text: str) -> str:
    """Quoted for bash, with no control character left to act on a terminal."""
    if text.isprintable():
        return shlex.quote(text)
    plain = (string.ascii_letters + string.digits + "=_-./").encode()
    escaped = (chr(byte) if byte in plain else f"\\x{byte:02x}" for byte in os.fsencode(text))
    return f"$'{''.join(escaped)}'"


def as_pattern(column: str) -> str:
    """How an option that takes wildcards, and lists with commas, names exactly that column."""
    return re.sub("[,=]", "?", re.sub(r"[*?[]", r"[\g<0>]", column))


def messages(findings: Iterable[Finding]) -> list[str]:
    """One for each check, so that fifty columns of prices make one warning."""
    by_check: dict[str, list[Finding]] = {}
    for finding in findings:
        by_check.setdefault(finding.check, []).append(finding)
    return [
        first.message
        + (f". The same goes for {format_names([it.column for it in others])}" if others else "")
        for first, *others in by_check.values()
    ]
