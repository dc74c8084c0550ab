"""Which labels count as 1: what `--positive` says."""

from collections.abc import Iterable
from numbers import Real

import numpy as np

from boxps import _arguments

_SCALARS = (str, Real, np.bool_)


def checked_positive(positive: str | float | Iterable[str | float]) -> list[str]:
    """One value or several, as the texts that the command line takes."""
    values = (
        [positive] if isinstance(positive, _SCALARS) else _arguments.items("positive", positive)
    )
    for value in values:
        if not isinstance(value, _SCALARS):
            raise TypeError(
                f"each of positive must be text or a number, not {type(value).__name__}"
            )
        if not str(value).strip():
            raise ValueError("positive must be a label such as yes, or a comparison such as >=4")
    return sorted({str(value).strip() for value in values})
