"""Imports flow one way: a module uses only those that are listed before it."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.cpu_only

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "python" / "boxps"

PYTHON = [
    *("errors", "_core", "_arguments", "_failures", "_protobuf", "_toml", "_container"),
    *("optim", "config", "_stored_config", "hooks", "_slot", "_table_spec"),
    *("_data", "_distributed", "ops", "_saving", "_graph", "_engine"),
    *("metrics", "_batch", "_table", "_wrapper", "wrapper", "_dataset", "dataset"),
    *("torch", "nn", "_model", "trainer", "_plan", "serving", "_report"),
    *("_moved", "__init__", "_cli", "__main__"),
]

RUST = [
    *("error", "indices", "random", "simd", "runtime", "distributed", "optimizer", "input"),
    *("storage", "table", "saving", "device", "pass", "metrics", "model", "dump", "python", "lib"),
]


def imports(tree):
    """Every name, also those that are imported within a function or only for type checking."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports must be absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def file_of(name):
    """The file that defines a dotted name of the package, as a tuple of its path's parts."""
    parts = ()
    for part in name.split(".")[1:]:
        if part == "_core" or PACKAGE.joinpath(*parts, f"{part}.py").exists():
            return (*parts, part)
        if not PACKAGE.joinpath(*parts, part).is_dir():
            break
        parts += (part,)
    return (*parts, "__init__")


@pytest.fixture(scope="module")
def graph():
    """The files that each file imports."""
    found = {}
    for path in PACKAGE.rglob("*.py"):
        user = path.relative_to(PACKAGE).with_suffix("").parts
        found[user] = {
            file_of(name)
            for name in imports(ast.parse(path.read_text()))
            if name.split(".")[0] == "boxps"
        }
    return found


def upward(order, pairs):
    assert {user for user, _ in pairs} <= set(order), "a new module needs a place in the order"
    return sorted((user, used) for user, used in pairs if order.index(used) > order.index(user))


def test_python_modules_import_only_earlier_ones(graph):
    pairs = {(user[0], used[0]) for user in graph for used in {user, *graph[user]}}
    assert upward(PYTHON, pairs) == []


def test_no_python_files_import_each_other(graph):
    graphlib.TopologicalSorter(graph).prepare()


def test_rust_modules_use_only_earlier_ones():
    pairs = {
        (path.relative_to(ROOT / "src").with_suffix("").parts[0], used)
        for path in (ROOT / "src").rglob("*.rs")
        for used in re.findall(r"crate::(\w*)", re.sub("//.*", "", path.read_text()))
    }
    assert ("pass", "table") in pairs
    assert upward(RUST, pairs) == []
