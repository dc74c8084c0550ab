"""Chooses the role that suits each column, from its cells."""

import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from boxps._data.checks import evidence, names
from boxps._data.checks.cells import Cells
from boxps._data.checks.findings import as_pattern
from boxps._data.checks.kinds import Kind, kind_of
from boxps._data.checks.values import MANY_FRACTIONS, separator_of
from boxps._data.formats import NULLS
from boxps._data.schema import normalize_name
from boxps._plan.advice import Advice

# Fewer numbers are learned well enough as ids.
_MANY_NUMBERS = 20
# A count has a long tail: its 99th percentile is this many times its median.
_SKEW = 8
_EPOCH = re.compile(r"1\d{9}(\d{3}){0,3}")


@dataclass(frozen=True)
class Choice:
    # `category`, or the option that gives the role.
    role: str
    reason: str = ""
    separator: str = ""


def choose_role(
    name: str, kind: Kind, cells: Cells, classes: NDArray[np.bool_], *, is_typed: bool
) -> Choice:
    """For a column that would otherwise be a category."""
    lengths = cells.lists.get(normalize_name(name))
    if kind.name == "time" or (names.is_time(name) and _EPOCH.fullmatch(kind.example)):
        return Choice("ignore", "a time never comes back; make an hour or a weekday of it")
    if normalize_name(name) in cells.unreadable:
        return Choice("ignore", "its type is neither an id nor a number")
    if kind.name == "rounded id":
        if kind.is_numeric and names.is_quantity(name) and not kind.separator:
            return Choice("dense")
        return Choice("ignore", "its ids have been rounded; export it again as text")
    if kind.name == "fraction":
        is_few = kind.distinct < MANY_FRACTIONS and not is_typed
        if is_few and (names.is_id(name) or "version" in name.lower() or kind.separator):
            return Choice("category")
        if lengths and len(lengths) > 1:
            return Choice("ignore", "its lists of numbers differ in length")
        if kind.is_numeric:
            return Choice("dense")
        return Choice("category", "" if is_few else "some of its cells are no numbers")
    if kind.name in ("list", "python list"):
        return _choose_for_lists(kind, cells.of(name))
    if kind.name == "integer" and kind.distinct >= _MANY_NUMBERS and not lengths:
        return _choose_for_integers(name, kind, cells.of(name), classes)
    return Choice("category")


def _choose_for_lists(kind: Kind, cells: list[str]) -> Choice:
    marks = r"[\s,\[\]]+" if kind.name == "python list" else re.escape(kind.separator)
    lists = [list(filter(str.strip, re.split(marks, cell))) for cell in cells[:1000] if cell]
    items = kind_of([item.strip() for items in lists for item in items])
    if items.name != "fraction":
        return Choice("split", separator=separator_of(kind))
    if items.is_numeric and len(set(map(len, lists)) - {0}) == 1:
        return Choice("dense", separator=separator_of(kind))
    return Choice("ignore", "its lists of numbers differ in length")


def _choose_for_integers(
    name: str, kind: Kind, cells: list[str], classes: NDArray[np.bool_]
) -> Choice:
    if names.is_id(name):
        return Choice("category")
    numbers = evidence.as_numbers(cells)
    gains = evidence.gains(numbers, classes)
    if gains.by_size > gains.noise:
        reason = "its size predicts the label better than its ids do"
    elif names.is_quantity(name) and gains.by_size > -gains.noise:
        reason = "its name is that of a quantity"
    else:
        return Choice("category")
    if not kind.is_numeric:
        return Choice("category")
    middle, high = np.nanquantile(numbers, [0.5, 0.99])
    is_count = high > _SKEW * max(middle, 1) and not (NULLS - {""}) & set(map(str.lower, cells))
    is_count = is_count and not any("+" in cell for cell in set(cells))
    return Choice("bucketed" if is_count else "dense", reason)


def give_role(advice: Advice, name: str, choice: Choice) -> None:
    job = advice.job
    pattern = as_pattern(name)
    if choice.separator:
        advice.amend(split={**job.split, pattern: choice.separator})
    if choice.role in ("dense", "bucketed", "ignore"):
        advice.amend(**{choice.role: [*getattr(job, choice.role), pattern]})
    if choice.role == "ignore":
        job = advice.job
        advice.amend(
            split={other: text for other, text in job.split.items() if other != pattern},
            **{
                role: [it for it in getattr(job, role) if it != pattern]
                for role in ("dense", "bucketed")
            },
        )
