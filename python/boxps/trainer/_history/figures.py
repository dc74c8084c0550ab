"""The files of figures in a run's folder. `docs/reference/stored-format.md` has their fields."""

import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from boxps._data.fs.paths import Location
from boxps.trainer._history import files

Line: TypeAlias = dict[str, Any]

IMPORTANCE = "importance.json"
# Why the gate has stopped the job, until the job gets past that point.
STOPPED = "stopped.json"

# A remote file cannot grow, so there a log is kept in parts of this many numbers.
_PART = 100


def strict_json(fields: Mapping[str, Any]) -> str:
    """JSON has no NaN or infinity, so an undefined figure is null."""

    def known(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: known(item) for name, item in value.items()}
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(known(fields), allow_nan=False)


@dataclass(frozen=True)
class Log:
    """JSON lines, each with a number of its own in the field `key`."""

    name: str
    key: str

    def read(
        self, folder: Location, on_damage: Callable[[str], object] = lambda _: None
    ) -> list[Line]:
        """In order. A last line with no end is being written, or was, so it is no damage."""
        lines = {}
        for file in self._parts(folder):
            for place, text in enumerate(files.read(file).splitlines(keepends=True), 1):
                if (line := self._parse(text)) is not None:
                    lines[line[self.key]] = line
                elif text.endswith(b"\n") and text.strip():
                    on_damage(f"{file}, line {place}")
        return [lines[number] for number in sorted(lines)]

    def append(self, folder: Location, line: Line) -> None:
        text = f"{strict_json(line)}\n".encode()
        if folder.site is None:
            files.append(Path(folder.path, f"{self.name}.jsonl"), text)
            return
        file = folder / f"{self.name}-{(line[self.key] - 1) // _PART:06}.jsonl"
        # With no lock, a second job may have put in the checkpoint's copy of this line.
        earlier = files.read(file).splitlines(keepends=True)
        kept = [one for one in earlier if (self._parse(one) or {}).get(self.key) != line[self.key]]
        files.write(file, b"".join([*kept, text]))

    def truncate(self, folder: Location, last: int) -> set[int]:
        """Removes a torn line, and those after number `last`. Returns the numbers that stay."""
        numbers = set()
        for file in self._parts(folder):
            content = files.read(file)
            kept = []
            for text in content.splitlines(keepends=True):
                if (line := self._parse(text)) is None:
                    # Its owner may yet repair a damaged line.
                    kept += [text] if text.endswith(b"\n") else []
                elif line[self.key] <= last:
                    numbers.add(line[self.key])
                    kept.append(text.removesuffix(b"\n") + b"\n")
            if content and not kept:
                files.remove(file)
            elif b"".join(kept) != content:
                files.write(file, b"".join(kept))
        return numbers

    def has_part(self, file: Location) -> bool:
        return re.fullmatch(rf"{self.name}(-[0-9]+)?\.jsonl", file.name) is not None

    def _parts(self, folder: Location) -> list[Location]:
        return list(filter(self.has_part, folder.files()))

    def _parse(self, text: bytes) -> Line | None:
        line = _object(text)
        return line if line is not None and type(line.get(self.key)) is int else None


PASSES = Log("passes", key="pass")
DAYS = Log("days", key="day")
TESTS = Log("tests", key="pass")
ROLLBACKS = Log("rollbacks", key="commit")


def is_figures(file: Location) -> bool:
    logs = (PASSES, DAYS, TESTS, ROLLBACKS)
    return file.name == IMPORTANCE or any(log.has_part(file) for log in logs)


def read_importance(
    folder: Location, on_damage: Callable[[str], object] = lambda _: None
) -> Line | None:
    if not (content := files.read(folder / IMPORTANCE)):
        return None
    stored = _object(content) or {}
    slots = stored.get("slots")
    if isinstance(slots, list) and all(isinstance(slot, dict) for slot in slots):
        return stored
    on_damage(str(folder / IMPORTANCE))
    return None


def read_stop(folder: Location) -> Line | None:
    return _object(files.read(folder / STOPPED))


def write_importance(folder: Location, fields: Line) -> None:
    files.write(folder / IMPORTANCE, f"{strict_json(fields)}\n".encode())


def _object(text: bytes) -> Line | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
