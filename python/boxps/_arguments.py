"""Checks users' arguments, and converts them to the exact types that the core takes."""

import datetime
import difflib
import operator
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

T = TypeVar("T")
Float = TypeVar("Float", np.float32, np.float64)

MAX_UINT64 = 2**64 - 1
EPOCH = datetime.date(1970, 1, 1)


def instance(name: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")
    return value


def closest(name: str, known: Iterable[str]) -> str | None:
    """What a misspelt name may have been meant as."""
    return next(iter(difflib.get_close_matches(name[:100], list(known), 1)), None)


def shortened(message: str) -> str:
    """Without the middle of any word or line that quotes far too much."""
    lines = re.sub(r"\S{1000,}", lambda word: f"{word[0][:40]}...{word[0][-40:]}", message).split(
        "\n"
    )
    return "\n".join(one if len(one) <= 2000 else f"{one[:200]} ... {one[-300:]}" for one in lines)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, int | np.bool_):
        raise TypeError(f"{name} must be a bool, not {type(value).__name__}")
    return bool(value)


def number(name: str, value: object) -> None:
    if not isinstance(value, int | float | np.integer | np.floating):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")


def integer(name: str, value: Any, least: int, most: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    exact = operator.index(value)
    if not least <= exact <= most:
        limit = f"at least {least}" if exact < least else f"at most {most}"
        raise ValueError(f"{name} must be {limit}, not {exact}")
    return exact


def items(name: str, values: Iterable[T]) -> list[T]:
    """A list of the values. A lone string would otherwise pass as a list of letters."""
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list, not {type(values).__name__}")
    return list(values)


def names(name: str, values: Iterable[str]) -> list[str]:
    return [instance(f"each of {name}", value, str) for value in items(name, values)]


def path(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a path, not {type(value).__name__}")
    if not (text := os.fsdecode(value)):
        raise ValueError(f"{name} must not be empty")
    return text


def local_path(name: str, value: object) -> str:
    # The message leaves the path out, since it may have credentials.
    if re.match(r"\w\w+://", text := path(name, value)):
        raise ValueError(f"{name} must be a local path")
    return text


def known_fields(kind: Any, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Those that a dataclass has. A later release may have stored more."""
    return {name: value for name, value in stored.items() if name in kind.__dataclass_fields__}


def seed(value: int | None, default: int) -> int:
    return default if value is None else integer("seed", value, 0, MAX_UINT64)


def hook_id(value: int | str) -> int | str:
    if isinstance(value, str):
        return value
    if not hasattr(value, "__index__"):
        raise TypeError(f"a hook's id must be a uint64 or a str, not {type(value).__name__}")
    return integer("a hook's id", value, 0, MAX_UINT64)


def date(text: str) -> datetime.date:
    if not re.fullmatch("[0-9]{8}", instance("date", text, str)):
        raise ValueError(f"date must be written YYYYMMDD, not {text!r}")
    try:
        return datetime.date.fromisoformat(text)
    except ValueError as error:
        raise ValueError(f"{text!r} is not a date: {error}") from None


def days(day: datetime.date | None) -> int | None:
    """Since 1970, as the core counts them."""
    return None if day is None else (day - EPOCH).days


def share_below_one(name: str, value: float) -> float:
    number(name, value)
    if not 0 <= value < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, not {value}")
    return float(value)


def array(values: Any) -> NDArray[Any]:
    """Also takes a torch tensor, on any device and with any gradient, without importing torch."""
    if hasattr(values, "detach"):
        # NumPy has no bfloat16.
        is_narrow = values.is_floating_point() and values.element_size() < 4
        values = (values.detach().float() if is_narrow else values.detach()).cpu()
    return np.asarray(values)


def ragged(values: Any) -> tuple[NDArray[Any], NDArray[Any] | None]:
    """A variable's array, and the offsets that divide its rows into records if it has any."""
    offsets = getattr(values, "offsets", None)
    if offsets is None:
        return array(values), None
    # A pulled tensor carries its offsets itself.
    return array(values if hasattr(values, "detach") else values.values), array(offsets)


def per_record(name: str, values: Any) -> NDArray[Any]:
    """One value for each record, from an array [B] or [B, 1], or from a slot that is not dense."""
    column, offsets = ragged(values)
    if column.ndim == 0 or column.shape[1:] not in ((), (1,)):
        raise ValueError(f"{name} must have one value a record, but has shape {column.shape}")
    if offsets is None:
        return column.reshape(-1)
    lengths = np.diff(offsets)
    if lengths.max(initial=0) > 1:
        raise ValueError(f"{name} must have one value a record, but has up to {lengths.max()}")
    # Such a slot's 0 has been dropped as padding.
    filled = np.zeros(len(lengths), column.dtype)
    filled[lengths == 1] = column.reshape(-1)
    return filled


def floats(name: str, values: ArrayLike, dtype: type[Float], ndim: int) -> NDArray[Float]:
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold numbers, not {array.dtype}")
    if ndim == 1 and array.shape[1:] == (1,):
        array = array[:, 0]
    if array.ndim != ndim:
        raise ValueError(f"{name} must have {ndim} dimension(s), but has shape {array.shape}")
    if array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned:
        return array
    # What overflows becomes infinite, and the core then refuses it by name.
    with np.errstate(over="ignore"):
        return array.astype(dtype, order="C")


def bits(name: str, values: ArrayLike) -> NDArray[np.uint64]:
    """Integers as uint64. A negative one gives the same bits as an int64."""
    array = np.asarray(values)
    if array.ndim != 1:
        raise ValueError(f"{name} must have 1 dimension, but has shape {array.shape}")
    if array.dtype.kind in "fO" and isinstance(values, list | tuple | range):
        # NumPy has no integer type for a list that reaches both below 0 and above 2**63.
        exact = [integer(f"each of {name}", value, -(2**63), MAX_UINT64) for value in values]
        return np.array([value & MAX_UINT64 for value in exact], np.uint64)
    if array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, not {array.dtype}")
    wide = np.int64 if array.dtype.kind == "i" else np.uint64
    return np.require(array, wide, ["C", "A"]).view(np.uint64)
