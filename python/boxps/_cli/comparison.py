"""`boxps inspect --compare`: how each slot differs between two points of a run."""

import argparse
import json
import re
from typing import Any

from boxps import _core, _saving
from boxps._cli import display
from boxps._cli.slot_usage import slot_names
from boxps._saving import Commit
from boxps.errors import CheckpointError
from boxps.trainer._history.timeline import Timeline

_COUNTS = ("keys_before", "keys_after", "added", "removed", "moved")


def point(text: str) -> str:
    if not re.fullmatch("[0-9]{1,8}", text):
        raise argparse.ArgumentTypeError(f"must be a day such as 20260102, or a pass, not {text!r}")
    return text


def show(options: argparse.Namespace) -> None:
    folder = _saving.for_reading(options.dir)
    timeline = Timeline.read(folder)
    # A folder that no job has saved to has neither days nor passes.
    numbers = [
        timeline.find(when, "to compare") if timeline.passes else int(when)
        for when in options.compare
    ]
    before, after = (Commit(folder.commit(number)) for number in numbers)
    slots = _by_slot(before, after, options.top, options.memory_limit)
    if options.json:
        display.print_json({"commits": numbers, "slots": slots})
        return
    names = ["slot", *(["table"] if len(after.tables) > 1 else [])]
    header = [name.replace("_", " ") for name in (*names, *_COUNTS)]
    display.print_table(header, [[slot[name] for name in (*names, *_COUNTS)] for slot in slots])
    moved = [
        [*(slot[name] for name in names), str(one["key"]), one["distance"]]
        for slot in slots
        for one in slot["moved_most"]
    ]
    if moved:
        print()
        display.print_table([*names, "key that moved most", "distance"], moved)


def _by_slot(before: Commit, after: Commit, top: int, limit: int | None) -> list[dict[str, Any]]:
    if before.tables.keys() != after.tables.keys():
        raise CheckpointError(f"{after.path}: it has other tables than {before.path}")
    names = slot_names(before) | slot_names(after)
    return [
        {"slot": names.get(int(slot), slot), "table": table, **changes}
        for table in after.tables
        for slot, changes in json.loads(
            _core.compare(before.native, after.native, table, min(top, 2**32), limit)
        ).items()
    ]
