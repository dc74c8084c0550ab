"""The gate's limits, and the days and passes that the user has told it to accept or skip."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Self

from boxps import _arguments
from boxps.trainer._history.timeline import is_day


@dataclass(frozen=True)
class Limits:
    """Each is the factor by which a figure may differ from the usual. Infinity switches it off."""

    click_rate: float = 1.5
    calibration: float = 1.5
    auc: float = 2.0
    records: float = 4.0
    coverage: float = 2.0
    new_keys: float = 4.0
    table_size: float = 3.0

    @classmethod
    def of(cls, gate: object) -> Self:
        """From a job's option `gate`."""
        if isinstance(gate, bool):
            return cls()
        if not isinstance(gate, Mapping):
            raise ValueError(f"gate must be true, false or a table of limits, not {gate!r}")
        known = [field.name for field in fields(cls)]
        limits = {}
        for given, limit in gate.items():
            if (name := str(given).replace("-", "_")) not in known:
                meant = _arguments.closest(name, known)
                hint = f"is it {meant!r}?" if meant else f"those are: {', '.join(known)}"
                raise ValueError(f"gate: {given!r} is not a limit; {hint}")
            if limit is False:
                limits[name] = math.inf
            elif isinstance(limit, int | float) and limit > 1:
                limits[name] = float(limit) if limit < 1e100 else math.inf
            elif limit is not True:
                raise ValueError(
                    f"gate: {name} must be a factor above 1, such as {getattr(cls, name):g}, or "
                    f"false to switch it off, not {limit!r}"
                )
        return cls(**limits)


def days_and_passes(option: str, given: object) -> list[str]:
    """A number of eight digits is a day, and a shorter one a pass."""
    items = given if isinstance(given, list | tuple) else [given]
    return [_day_or_pass(option, text.strip()) for item in items for text in str(item).split(",")]


def _day_or_pass(option: str, text: str) -> str:
    if text.isascii() and text.isdecimal():
        if is_day(text):
            try:
                _arguments.date(text)
            except ValueError as error:
                raise ValueError(f"--{option}: {error}") from None
            return text
        if len(text) < len("YYYYMMDD") and int(text):
            return str(int(text))
    raise ValueError(f"--{option} takes a day, such as 20260105, or a pass's number, not {text!r}")
