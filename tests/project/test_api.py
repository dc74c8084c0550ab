"""The public names must work for ever, so `api.txt` may only grow.

After adding one, write the listing anew with `python tests/project/test_api.py`.
"""

import ast
import enum
import importlib
import inspect
import pkgutil
import re
import textwrap
import typing
from functools import cached_property
from pathlib import Path

import pytest

import boxps
from boxps._cli import make_parser

pytestmark = pytest.mark.cpu_only

LISTING = Path(__file__).parents[1] / "api.txt"
PAGE = Path(__file__).parents[2] / "docs" / "reference" / "public-names.md"
PROTOCOLS = {"__call__", "__contains__", "__enter__", "__getitem__", "__iter__", "__len__"}


def public_modules(package=boxps):
    yield package
    for found in pkgutil.iter_modules(getattr(package, "__path__", [])):
        if not found.name.startswith("_"):
            yield from public_modules(importlib.import_module(f"{package.__name__}.{found.name}"))


def exports():
    for module in public_modules():
        for name in sorted(getattr(module, "__all__", [])):
            yield f"{module.__name__}.{name}", getattr(module, name)


def own_classes(kind):
    return [base for base in kind.__mro__ if base.__module__.split(".")[0] == "boxps"]


def members(kind):
    """The public methods and properties that it has from boxps's own classes."""
    names = {name for base in own_classes(kind) for name in vars(base)}
    for name in sorted(name for name in names if not name.startswith("_") or name in PROTOCOLS):
        member = inspect.getattr_static(kind, name)
        if isinstance(member, property | classmethod | staticmethod) or inspect.isfunction(member):
            yield name, getattr(kind, name)


def attributes(kind):
    """Fields, an enum's members, and whatever a method assigns to."""
    names = set(kind.__members__) if issubclass(kind, enum.Enum) else set()
    for base in own_classes(kind):
        names |= inspect.get_annotations(base).keys()
        names |= {name for name, it in vars(base).items() if isinstance(it, cached_property)}
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(base)))):
            is_target = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_target and ast.unparse(node.value) == "self":
                names.add(node.attr)
    return sorted(name for name in names if not name.startswith("_"))


def signature(function):
    """Without types, and with the keywords that `**options` stands for."""
    shown = []
    for one in inspect.signature(function).parameters.values():
        if typing.get_origin(one.annotation) is typing.Unpack:
            keywords = sorted(typing.get_args(one.annotation)[0].__annotations__)
            shown += [inspect.Parameter(name, one.KEYWORD_ONLY) for name in keywords]
        elif one.name != "self" and not one.name.startswith("_"):
            shown.append(one.replace(annotation=one.empty))
    return str(inspect.Signature(shown))


def describe(name, value):
    if not inspect.isclass(value):
        yield name + (signature(value) if callable(value) else "")
        return
    if issubclass(value, Exception):
        yield f"{name} is a {', '.join(base.__name__ for base in value.__bases__)}"
    else:
        yield name + ("" if issubclass(value, enum.Enum) else signature(value))
    yield from (f"{name}.{attribute}" for attribute in attributes(value))
    for member_name, member in members(value):
        yield from describe(f"{name}.{member_name}", member)


def flags(parser):
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for command in action.choices.values():
                yield from flags(command)
        else:
            name = " ".join(action.option_strings) or action.metavar or action.dest.upper()
            count = {None: " VALUE" * bool(action.option_strings), 0: ""}.get(action.nargs)
            choices = f" {{{','.join(map(str, action.choices))}}}" if action.choices else ""
            yield f"{parser.prog} {name}{f' ({action.nargs})' if count is None else count}{choices}"


def command_line():
    return sorted(flags(make_parser()))


def listing():
    lines, first_names = [], {}
    for name, value in exports():
        first = first_names.setdefault(id(value), name)
        lines += describe(name, value) if first == name else [f"{name} = {first}"]
    return lines + command_line()


def test_the_public_names_and_flags_are_those_listed():
    listed, found = set(LISTING.read_text().splitlines()), set(listing())
    assert sorted(listed - found) == [], "removed or changed; users may depend on these"
    assert sorted(found - listed) == [], "new; make them private, or run this file to list them"


def test_a_public_module_defines_nothing_public_that_it_does_not_export():
    for module in public_modules():
        defined = set()
        for node in ast.parse(inspect.getsource(module)).body:
            targets = getattr(node, "targets", [getattr(node, "target", node)])
            defined |= {getattr(one, "id", getattr(one, "name", "_")) for one in targets}
        public = {name for name in defined if not name.startswith("_")}
        assert public <= set(getattr(module, "__all__", [])), module.__name__


def test_everything_public_has_a_docstring_and_a_page():
    things = dict(exports())
    on_page = set(re.findall(r"`(?:\w+\.)*(\w+)`", PAGE.read_text()))
    assert [name for name in things if name.rpartition(".")[2] not in on_page] == []
    for name, kind in exports():
        if inspect.isclass(kind):
            things |= {f"{name}.{own}": one for own, one in members(kind) if own not in PROTOCOLS}
    # A dataclass or a named tuple that has none is given its signature.
    docs = {name: inspect.getdoc(thing) or "" for name, thing in things.items()}
    assert [name for name, doc in docs.items() if not doc or re.match(r"[A-Z]\w*\(", doc)] == []


if __name__ == "__main__":
    LISTING.write_text("".join(f"{line}\n" for line in listing()))
