"""Which labels count as 1: what `--positive` says."""

import re
import shlex
from collections.abc import Iterable
from numbers import Real

import numpy as np

_SCALARS = (str, Real, np.bool_)


def checked_positive(positive: str | float | Iterable[str | float]) -> list[str]:
    """One value or several, as the texts that the command line takes."""
    is_one = isinstance(positive, (*_SCALARS, bytes))
    values = list(positive) if isinstance(positive, Iterable) and not is_one else [positive]
    for value in values:
        if not isinstance(value, _SCALARS):
            raise TypeError(
                f"each of positive must be text or a number, not {type(value).__name__}"
            )
        if not str(value).strip():
            raise ValueError("positive must be a label such as yes, or a comparison such as >=4")
    return sorted({str(value).strip() for value in values})


def positive_by_label(positive: list[str], labels: list[str]) -> list[list[str]]:
    """A value is for all labels, unless it starts with one's name, as `rating>=4` or `y=yes` do."""
    names = [label.casefold() for label in labels]
    chosen: list[list[str]] = [[] for _ in labels]
    for value in positive:
        named = re.fullmatch(r"(.+?)\s*(?:==?|(?=[<>]|!=))\s*(.+)", value)
        if named and named[1].casefold() in names:
            chosen[names.index(named[1].casefold())].append(named[2])
        else:
            for own in chosen:
                own.append(value)
    return chosen


def one_class_warning(label: str, positive: list[str], positives: int, records: int) -> str | None:
    """For a pass in which `positive` has matched no label, or every label."""
    if not positive or not records or 0 < positives < records:
        return None
    options = " ".join(f"--positive {shlex.quote(value)}" for value in positive)
    is_list = not positives and any("," in value for value in positive)
    return (
        f"{options} matches {'every' if positives else 'no'} value of {label!r} in the first "
        f"{records:,} record(s), so they are all of one class; compare it with the labels as the "
        f"files spell them{'. For several values, repeat the option' * is_list}"
    )
