"""`boxps forget`."""

import argparse
from collections import defaultdict
from typing import Any

import numpy as np

from boxps import _core
from boxps._cli import display, ids
from boxps._cli import options as common
from boxps._cli.ids import Id
from boxps._data.fs.paths import locate
from boxps._data.schema import normalize_name
from boxps.trainer._history import forgetting
from boxps.trainer._history.forgetting import Outcome, Schema

HELP = "erase ids from every checkpoint and export of a run, and make its servers drop them"

_MAX_LISTED = 20
_NOT_REMOVED = (
    "what training on these ids did to other rows and to the dense model",
    "copies elsewhere: runs started with --init, backups, a bucket's old versions, the SSD tier's "
    "scratch files, and the memory of a program that has loaded the model",
    "the logs: training on them again, as after a rollback, learns the ids again",
    "the text of skipped lines, which a job's manifests quote",
)


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("dir", metavar="DIR", help=f"{common.RUN_HELP}, or any folder with saved models below it")
    add(
        "--key",
        action="append",
        default=[],
        metavar="KEY",
        help="an id as SLOT=VALUE, or a raw key as a number; it may be repeated",
    )
    add("--keys", action="append", default=[], metavar="FILE", help="a file with one id to a line")
    add(
        "--slot",
        metavar="NAME",
        help="the slot of the file's ids (default: the one that its first line names; without "
        "either, each line is as for --key)",
    )
    add("--encoding", metavar="NAME", help="the file's, such as utf-16 (default: UTF-8)")
    common.add_json(parser)
    parser.set_defaults(usage_error=parser.error)


def run(options: argparse.Namespace) -> None:
    if not (options.key or options.keys):
        options.usage_error("name the ids to forget, with --key or --keys")
    if (options.slot or options.encoding) and not options.keys:
        options.usage_error("--slot and --encoding are for --keys; a --key is written SLOT=VALUE")
    request = _Request(options)
    outcome = forgetting.forget(locate(options.dir, "the folder"), request.make_eraser)
    is_found = {one: not outcome.found.isdisjoint(keys) for one, keys in request.keys.items()}
    found = [one for one in is_found if is_found[one]]
    missing = [one for one in is_found if not is_found[one]]
    if options.json:
        display.print_json(_fields(found, missing, outcome))
    else:
        _print(found, missing, outcome)
    if request.slots and any(one.slot is None for one in missing):
        display.note(
            "warning: a number alone is a raw key; for an id of the logs, write SLOT=VALUE, or "
            f"give a file's --slot. The slots are: {', '.join(request.slots)}"
        )
    if formatted := next(filter(ids.looks_formatted, missing), None):
        display.note(
            f"warning: {formatted} was not found, and looks like a number that has been formatted; "
            "write each id exactly as the logs have it"
        )
    for folder in outcome.unfollowed:
        display.note(
            f"warning: no checkpoint in {locate(options.dir)} ends at the export in {folder}, so "
            "no later delta will follow the one published there; save a base next"
        )


class _Request:
    """The ids on the command line, and their keys in each model of the folder."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._ids = [ids.parse(text) for text in options.key]
        self.slots: list[str] = []
        self.keys: dict[Id, tuple[int, ...]] = {}

    def make_eraser(self, schemas: list[Schema]) -> _core.Eraser:
        options = self._options
        self.slots = list(dict.fromkeys(name for one in schemas for name in ids.slot_names(one)))
        for path in options.keys:
            self._ids += ids.read(locate(path), options.slot, self.slots, options.encoding)
        self.keys = dict.fromkeys(self._ids, ())
        by_slot = defaultdict[str | None, list[str]](list)
        for one in self.keys:
            if not one.value.strip():
                raise ValueError(f"{one} has no id; that row is of all records that lack one")
            by_slot[one.slot].append(one.value)
        by_table = defaultdict[str | None, list[int]](list)
        for slot, values in by_slot.items():
            for schema in self._schemas_with(slot, schemas):
                keys, table = ids.keys_of(slot, values, schema)
                by_table[table] += keys
                for value, key in zip(values, keys, strict=True):
                    self.keys[Id(slot, value)] += (key,)
        of_tables = {table: keys for table, keys in by_table.items() if table is not None}
        return _core.Eraser(np.array(by_table[None], np.uint64), of_tables)

    def _schemas_with(self, slot: str | None, schemas: list[Schema]) -> list[Schema]:
        if slot is None or not self.slots:
            return [None]
        name = normalize_name(slot)
        if own := [one for one in schemas if name in map(normalize_name, ids.slot_names(one))]:
            return own
        raise ValueError(f"{slot!r} is not a slot of keys; those are: {', '.join(self.slots)}")


def _fields(found: list[Id], missing: list[Id], outcome: Outcome) -> dict[str, Any]:
    return {
        "found": list(map(str, found)),
        "not_found": list(map(str, missing)),
        "commits": outcome.commits,
        "files": outcome.files,
        "published": list(map(str, outcome.published)),
        "not_removed": _NOT_REMOVED,
    }


def _print(found: list[Id], missing: list[Id], outcome: Outcome) -> None:
    for title, some in (("forgot", found), ("did not find", missing)):
        if some:
            texts = [
                text if text.isprintable() else repr(text) for text in map(str, some[:_MAX_LISTED])
            ]
            more = ", ... (--json lists all)" if some[_MAX_LISTED:] else ""
            print(f"{title} {len(some):,} id(s): {', '.join(texts)}{more}")
    if not found:
        print("no file has these ids, so none was rewritten")
        return
    print(f"erased them from {outcome.files:,} file(s) of {outcome.commits:,} commit(s)")
    for folder in outcome.published:
        print(f"published a delta that makes servers drop them, in {folder}")
    print("this cannot remove:", *(f"- {what}" for what in _NOT_REMOVED), sep="\n")
