"""Picks the variables that a sweep dumps. The core samples the records and writes the text."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from boxps import _arguments, _core
from boxps._batch import state_of
from boxps._engine.engine import engine_of
from boxps._model.steps import GRADIENT_SUFFIX, Variables
from boxps.wrapper import BoxWrapper

_WIDE_TYPES = {"f": np.float64, "u": np.uint64, "i": np.int64, "b": np.int64}


class DumpOptions(TypedDict, total=False):
    dump_fields_path: str | os.PathLike[str]
    dump_fields: Iterable[str]
    dump_param: Iterable[str]
    enable_random_dump: bool
    dump_interval: int
    random_with_lineid: bool


class Field(NamedTuple):
    """One variable of a batch, as the core takes it: flat values, and each record's offsets."""

    name: str
    values: NDArray[Any]
    offsets: NDArray[np.int64]


class Dumper:
    def __init__(self, box: BoxWrapper, options: DumpOptions) -> None:
        self._box = box
        folder = os.fspath(options.get("dump_fields_path", ""))
        self._folder = folder and _arguments.local_path("dump_fields_path", folder)
        self._fields = _arguments.names("dump_fields", options.get("dump_fields", ()))
        self._parameters = _arguments.names("dump_param", options.get("dump_param", ()))
        if ambiguous := [name for name in self._fields + self._parameters if ":" in name]:
            raise ValueError(f"{ambiguous[0]!r} cannot be dumped: a colon ends a name in a dump")
        interval = _arguments.integer("dump_interval", options.get("dump_interval", 10_000), 1)
        is_sampled = _arguments.flag("enable_random_dump", options.get("enable_random_dump", False))
        is_by_id = _arguments.flag("random_with_lineid", options.get("random_with_lineid", False))
        self._interval = interval if is_sampled else None
        self._seed = None if is_by_id else box.config.seed
        self._warned: set[str] = set()
        self.is_on = bool(self._folder and (self._fields or self._parameters))
        self.watched = frozenset(
            name.removesuffix(GRADIENT_SUFFIX)
            for name in self._fields + self._parameters
            if self.is_on and name.endswith(GRADIENT_SUFFIX)
        )

    def start(self) -> None:
        """Replaces an earlier sweep's file, so this comes after all other checks."""
        if self.is_on:
            Path(self._folder).mkdir(parents=True, exist_ok=True)
            self._native = _core.Dump(
                str(Path(self._folder, f"part-{self._box.rank:05}")), self._interval, self._seed
            )

    def write(
        self, number: int, variables: Variables, parameters: Callable[[], Mapping[str, Any]]
    ) -> None:
        box = engine_of(self._box).native
        batch = variables.batch
        if self._fields:
            fields = [self._field(name, variables) for name in self._fields]
            self._native.write_fields(
                box, state_of(batch).native, [field for field in fields if field]
            )
        known = {**variables.outputs, **parameters()} if self._parameters else {}
        for name in self._parameters:
            if found := self._find("dump_param", name, known):
                self._native.write_parameter(box, number, name, _widen(found[0]))

    def _field(self, name: str, variables: Variables) -> Field | None:
        if not (found := self._find("dump_fields", name, variables)):
            return None
        values, offsets = found
        records = len(variables.batch)
        if offsets is None:
            offsets = np.arange(records + 1)
        if len(offsets) != records + 1 or values.shape[:1] != (offsets[-1],):
            self._warn("dump_fields", name, f"its shape, {values.shape}, is not a row per record")
            return None
        return Field(name, _widen(values), offsets.astype(np.int64) * math.prod(values.shape[1:]))

    def _find(
        self, option: str, name: str, known: Mapping[str, Any]
    ) -> tuple[NDArray[Any], NDArray[Any] | None] | None:
        if name not in known:
            has_value = name.removesuffix(GRADIENT_SUFFIX) in known
            problem = "it has no gradient" if has_value else "there is no such name"
            self._warn(option, name, f"{problem}; there are: {', '.join(known)}")
            return None
        # A list of tensors is one for each slot, and would be mistaken for one for each record.
        if not (
            isinstance(value := known[name], list | tuple)
            and any(hasattr(v, "detach") for v in value)
        ):
            with suppress(TypeError, ValueError):
                values, offsets = _arguments.ragged(value)
                if values.dtype.kind in _WIDE_TYPES:
                    return values, offsets
        self._warn(option, name, "it is not one dense array of numbers")
        return None

    def _warn(self, option: str, name: str, reason: str) -> None:
        subject = f"{name!r} of {option}"
        if subject not in self._warned:
            self._warned.add(subject)
            warnings.warn(f"{subject} is left out: {reason}", stacklevel=1)


def _widen(values: NDArray[Any]) -> NDArray[Any]:
    flat = np.ascontiguousarray(values.reshape(-1), _WIDE_TYPES[values.dtype.kind])
    # An int64 has a key's bits, so PaddleBox prints it as unsigned.
    return flat.view(np.uint64) if values.dtype == np.int64 else flat
