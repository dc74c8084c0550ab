"""Finds the class that `--model` names. Only a user's own words may be passed here, never those of
a stored model, since it runs code."""

import importlib
import os
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from boxps import _arguments
from boxps._data.digest import digest


def import_class(reference: str) -> type:
    """`FILE.py:CLASS` or `package.module:CLASS`."""
    place, _, name = reference.rpartition(":")
    is_file = place.endswith(".py")
    if not (name.isidentifier() and (is_file or all(map(str.isidentifier, place.split("."))))):
        raise ValueError(
            f"a network is named as FILE.py:CLASS or package.module:CLASS, not {reference!r}"
        )
    if is_file:
        _arguments.local_path("a network's file", place)
        module = _run_file(Path(place))
    else:
        with _on_path(Path.cwd()):
            module = importlib.import_module(place)
    if not isinstance(found := getattr(module, name, None), type):
        classes = [it for it in vars(module).values() if isinstance(it, type)]
        own = ", ".join(it.__name__ for it in classes if it.__module__ == module.__name__)
        raise ValueError(f"{place} has no class {name!r}; it defines: {own or 'none'}")
    return found


def _run_file(path: Path) -> types.ModuleType:
    """From its text, since cached bytecode can miss an edit that is made within a second."""
    source = path.read_bytes()
    path = path.absolute()
    # Under its own name, it could hide a module that is installed.
    module = types.ModuleType(f"_boxps_network_{digest(os.fsencode(path))}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    with _on_path(path.parent):
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


@contextmanager
def _on_path(folder: Path) -> Iterator[None]:
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(folder))
