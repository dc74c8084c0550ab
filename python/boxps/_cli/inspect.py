"""`boxps inspect`."""

import argparse
from typing import Any

from boxps import _core, _saving
from boxps._cli import comparison, display, ids
from boxps._cli import options as common
from boxps._cli.slot_usage import usage_by_slot
from boxps._data.fs.folder import is_manifest
from boxps._data.fs.paths import Location, locate
from boxps._data.schema import normalize_name
from boxps._engine import checkpoints
from boxps._engine.engine import engine_of
from boxps._engine.job_folders import run_notes, undamaged
from boxps._engine.stored_tables import stored_tables
from boxps._engine.table import sum_of_fingerprints
from boxps._model.registry import is_network
from boxps._model.scoring.dense import why_no_graph
from boxps._report import history as run_history
from boxps._saving import Commit, layer_bytes
from boxps._slot import DEFAULT_TABLE
from boxps.errors import CheckpointError
from boxps.trainer._history import figures
from boxps.trainer._history.timeline import Timeline
from boxps.wrapper import BoxWrapper

HELP = "show a saved model's history, its keys by slot, how they have changed, or one key's row"

_SHOWN_WARNINGS = 10
_HISTORY = ("commit", "kind", "pass", "date", "keys", "new_bytes", "id")
_SERVED = ("key", "slot", "show", "click", "embed_w", "has_embedx", "embedx", "expand")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", metavar="DIR", help="a folder of checkpoints, or a serving export")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument(
        "--compare",
        nargs=2,
        type=comparison.point,
        metavar=("FROM", "TO"),
        help="show the keys that each slot has gained, lost and moved between two days or passes",
    )
    parser.add_argument(
        "--top",
        type=common.positive,
        default=3,
        metavar="N",
        help="how many of each slot's keys that moved most --compare lists (default: 3)",
    )
    instead.add_argument(
        "--key", metavar="KEY", help="show this key's row: a number, or SLOT=VALUE to hash"
    )
    parser.add_argument(
        "--verify",
        action="store_true",
        help="instead, check every saved file in DIR and below against its checksum",
    )
    common.add_tier(parser)
    common.add_json(parser)


def run(options: argparse.Namespace) -> None:
    if options.verify:
        _verify(options.dir, options.json)
    elif options.compare:
        comparison.show(options)
    else:
        _saving.read_latest(options.dir, lambda latest: _show(latest, options))


def _show(latest: Commit, options: argparse.Namespace) -> None:
    folder = _saving.for_reading(options.dir)
    key = None if options.key is None else _key(options.key, latest)
    tables = _open(latest, options)
    if key is not None:
        row = _row(tables, key, options.key, latest)
        if options.json:
            display.print_json(row)
        else:
            print("\n".join(f"{name}: {value}" for name, value in row.items()))
        return
    numbers = folder.numbers()
    commits = {number: commit for number in numbers if (commit := _readable(folder, number))}
    history = [_summary(number, commits.get(number)) for number in numbers]
    slots = usage_by_slot(tables, latest)
    timeline = Timeline.of(commits.values())
    days = [
        {"date": day, "pass": at.passes, "commit": at.commit} for day, at in timeline.days.items()
    ]
    location = locate(options.dir)
    rollbacks = figures.ROLLBACKS.read(location)
    warnings = _gate_warnings(location)
    stop = (figures.read_stop(location) or {}).get("message")
    dense = _before_forgetting(folder, latest)
    has_graph, no_graph = bool(dense.manifest.get("graph")), _why_it_lacks_a_graph(dense)
    if options.json:
        fields = {"keys": history[-1]["keys"], "history": history, "slots": slots}
        fields |= {"days": days, "passes": list(timeline.passes), "rollbacks": rollbacks}
        fields |= {"graph": has_graph, "no_graph": no_graph, "warnings": warnings, "stopped": stop}
        fingerprint = sum_of_fingerprints(table.fingerprint() for table in tables.values())
        display.print_json(fields | {"fingerprint": fingerprint if tables else None})
        return
    rows = [["" if line[name] is None else line[name] for name in _HISTORY] for line in history]
    display.print_table([name.replace("_", " ") for name in _HISTORY], rows)
    if days:
        print(f"\ndays to go back to: {', '.join(timeline.days)}")
    for line in rollbacks:
        passes = f"from pass {line.get('from_pass')} to pass {line.get('to_pass')}"
        print(f"commit {line['commit']} rolled back {passes}, at {line.get('time')}")
    if earlier := warnings[:-_SHOWN_WARNINGS]:
        print(f"{len(earlier):,} earlier warning(s) are in --json")
    for warning in warnings[-_SHOWN_WARNINGS:]:
        print(f"warning: {warning}")
    if stop:
        print(f"\n{stop}")
    if slots:
        print()
        display.print_table(list(slots[0]), [list(slot.values()) for slot in slots])
    if has_graph or no_graph:
        print(f"\n{no_graph or 'it has the graph of its network'}")


def _gate_warnings(run: Location) -> list[str]:
    """Of the passes and days that the model has learned from, oldest first."""
    lines = [*figures.PASSES.read(run), *figures.DAYS.read(run)]
    lines.sort(key=lambda line: run_history.number(line, "pass"))
    found = (one for line in lines for one in run_history.objects(line, "warnings"))
    return [str(one.get("message")) for one in found]


def _before_forgetting(folder: _core.Folder, commit: Commit) -> Commit:
    """The delta of `boxps forget` leaves the dense model as the export before it has it."""
    earlier = undamaged(folder, reversed(folder.numbers()))
    others = (one for one in earlier if "forgotten" not in one.manifest)
    return next(others, commit) if "forgotten" in commit.manifest else commit


def _why_it_lacks_a_graph(commit: Commit) -> str | None:
    """`None` also if it needs none, as `lr`, `fm` and a bare table do not."""
    notes = commit.notes["trainer"]
    has_network = is_network(notes) if notes else commit.manifest["tensors"]
    return why_no_graph(commit) if has_network and not commit.manifest.get("graph") else None


def _open(commit: Commit, options: argparse.Namespace) -> dict[str, _core.Table]:
    """Empty for a delta whose base is elsewhere."""
    if commit.manifest["kind"] != "checkpoint":
        folder = _saving.for_reading(options.dir)
        if all(Commit(folder.commit(n)).manifest["parent"] for n in folder.numbers()):
            return {}
        return dict(_core.widen_export(folder))
    stored = stored_tables(commit, for_default=common.tier(options))
    box = BoxWrapper(**stored._asdict(), device="cpu", sharded=False)
    checkpoints.load(engine_of(box), commit)
    return {name: table.native for name, table in engine_of(box).tables.items()}


def _readable(folder: _core.Folder, number: int) -> Commit | None:
    try:
        return Commit(folder.commit(number))
    except CheckpointError:
        return None


def _summary(number: int, commit: Commit | None) -> dict[str, Any]:
    if commit is None:
        return dict.fromkeys(_HISTORY) | {"commit": number, "kind": "unreadable"}
    manifest = commit.manifest
    layers = [entry["layers"][-1] for entry in commit.tables.values()]
    position = run_notes(commit).get("position", {})
    files = filter(None, [manifest["tensors"], manifest.get("graph")])
    return {
        "commit": number,
        "kind": manifest["kind"],
        "pass": position.get("passes"),
        "date": position.get("date") or max(position.get("days", ()), default=None),
        "keys": sum(entry["keys"] for entry in commit.tables.values()),
        "new_bytes": sum(map(layer_bytes, layers)) + sum(file["bytes"] for file in files),
        "id": manifest["id"],
        "parent": manifest["parent"],
    }


def _key(text: str, commit: Commit) -> int:
    slot, value = ids.parse(text)
    return ids.keys_of(slot, [value], commit.notes["schema"]).keys[0]


def _row(tables: dict[str, _core.Table], key: int, text: str, commit: Commit) -> dict[str, Any]:
    from boxps._engine import arrow

    if not tables:
        raise ValueError("--key needs a checkpoint or a base, and this is a delta")
    name, is_hashed, _ = text.partition("=")
    stored = (commit.notes["schema"] or {}).get("slots", ()) if is_hashed else ()
    of_slot = [
        slot.get("table", DEFAULT_TABLE)
        for slot in stored
        if slot["used"] and normalize_name(slot["name"]) == normalize_name(name)
    ]
    rows = {
        table: row
        for table in of_slot or tables
        for row in arrow.to_arrow(tables[table], key).to_pylist()
    }
    if not rows:
        slots = (commit.notes["schema"] or {}).get("embedded", [])
        if is_hashed and slots and normalize_name(name) not in map(normalize_name, slots):
            raise ValueError(f"{name!r} is not a slot of keys; those are: {', '.join(slots)}")
        raise ValueError(f"the model has no key {key}" + (f", for {text}" if is_hashed else ""))
    has_all_columns = commit.manifest["kind"] == "checkpoint"
    shown = {
        table: {name: value for name, value in row.items() if has_all_columns or name in _SERVED}
        for table, row in rows.items()
    }
    table = next(iter(shown))
    row = shown.pop(table) | ({"in_other_tables": shown} if shown else {})
    return {"table": table} | row if len(tables) > 1 else row


def _verify(root: str, as_json: bool) -> None:
    faults = list[str]()
    commits = files = 0
    folders = list(_saving.model_folders(locate(root)))
    if not folders:
        # It raises the error that says what is missing.
        _saving.open_commit(root)
    if (run := locate(root)) not in folders and any(map(figures.is_figures, run.children())):
        faults.append(f"{run}: it has the figures of a run, but no manifest-*.json file")
    for path in folders:
        try:
            own_commits, own_files, own_faults = _verify_folder(path)
        except (OSError, CheckpointError):
            # A job that keeps only some days may have deleted the export meanwhile.
            if path != run and not any(map(is_manifest, path.children())):
                continue
            raise
        commits += own_commits
        files += own_files
        faults += own_faults
    if faults:
        raise CheckpointError(
            "\n".join([f"{len(faults)} file(s) are damaged or missing:", *faults])
        )
    if as_json:
        display.print_json({"commits": commits, "files": files})
    else:
        print(f"all is intact: {commits:,} commit(s) and their {files:,} file(s)")


def _verify_folder(path: Location) -> tuple[int, int, list[str]]:
    """The numbers of its commits and files, and its faults."""
    folder = _saving.for_reading(path)
    commits = 0
    seen = list[str]()
    faults = list[str]()
    for number in folder.numbers():
        try:
            outcomes = folder.commit(number).verify(seen)
            names = [file.name for file in outcomes]
            found = [file.fault for file in outcomes if file.fault]
        except CheckpointError as error:
            names = []
            found = [str(error)]
        # A job that is running may have retired it meanwhile.
        if not found or number in folder.numbers():
            commits += 1
            seen += names
            faults += found
    return commits, len(seen), faults
