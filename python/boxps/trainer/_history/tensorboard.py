"""Writes a job's figures as TensorBoard's events, with the pass as their step."""

import math
import time
from pathlib import Path
from typing import Any

from boxps._data.fs.paths import AnyPath, locate
from boxps._distributed.operations import Op
from boxps._engine.engine import engine_of
from boxps.trainer._history.figures import PASSES, Line
from boxps.trainer._history.recorder import table_sizes
from boxps.trainer._results import (
    SCORES,
    SKIPPED,
    TIMES,
    Result,
    restored_scores,
    stored_scores,
    weighted_scores,
)
from boxps.wrapper import BoxWrapper

_TAGS = {
    **{name: f"data/{name}" for name in ("records", "new_keys", *SKIPPED)},
    **{name: f"seconds/{name.removesuffix('_seconds')}" for name in TIMES},
    **{name: f"table/{name}" for name in ("keys", "vectors", "ram_bytes", "ssd_bytes")},
}


class Board:
    """All ranks make its calls, and the first one writes. Without a folder, they do nothing."""

    def __init__(self, folder: AnyPath | None, box: BoxWrapper) -> None:
        self._box = None if folder is None else box
        self._writer: Any = None
        # By pass, from its end until it has been saved.
        self._sizes: dict[int, Line] = {}
        if folder is not None:
            engine_of(box).ranks.run_on_root(Op.JOB_FIGURES, lambda: self._open(Path(folder)))

    def start(self, passes: int, out: AnyPath | None) -> None:
        """Makes TensorBoard drop what lies beyond the pass that the job resumes after."""
        if self._writer is None:
            return
        from tensorboard.compat.proto.event_pb2 import SessionLog

        # That pass is written again, since a crash may have come between its save and its event.
        self._write(passes, session_log=SessionLog(status=SessionLog.START))
        if passes and out is not None:
            for line in PASSES.read(locate(out)):
                if line["pass"] == passes:
                    self._add_pass(line)

    def note_sizes(self, number: int) -> None:
        if self._box is not None:
            self._sizes[number] = table_sizes(self._box)

    def add_pass(self, number: int, result: Result) -> None:
        self._add_pass(_as_line(result) | self._sizes.pop(number, {}) | {"pass": number})

    def add_test(self, number: int, result: Result) -> None:
        self._add(number, _scores("test", _as_line(result)), [])

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def _open(self, folder: Path) -> None:
        try:
            from tensorboard.summary.writer.event_file_writer import EventFileWriter
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                f"--tensorboard needs `pip install 'boxps[tensorboard]'`: {error}", name=error.name
            ) from None
        folder.mkdir(parents=True, exist_ok=True)
        self._writer = EventFileWriter(str(folder.absolute()))

    def _add_pass(self, line: Line) -> None:
        scalars = _scores("train", line) | {tag: line.get(name) for name, tag in _TAGS.items()}
        if valid := line.get("valid"):
            scalars |= _scores("valid", _as_line(restored_scores(valid)))
        for name, sizes in line.get("tables", {}).items():
            scalars[f"table/keys/{name}"] = sizes["keys"]
        warnings = [warning["message"] for warning in line.get("warnings", [])]
        self._add(line["pass"], scalars | {"data/warnings": len(warnings)}, warnings)

    def _add(self, step: int, scalars: dict[str, Any], warnings: list[str]) -> None:
        if self._writer is None:
            return
        from tensorboard.compat.proto.summary_pb2 import Summary
        from tensorboard.plugins.text.summary_v2 import text_pb

        known = {tag: it for tag, it in scalars.items() if it is not None and math.isfinite(it)}
        summary = Summary(value=[Summary.Value(tag=tag, simple_value=known[tag]) for tag in known])
        if warnings:
            # It shows Markdown, in which an indented line stays text.
            lines = (f"    {line}" for warning in warnings for line in warning.splitlines())
            summary.MergeFrom(text_pb("warnings", "\n".join(lines)))
        self._write(step, summary=summary)

    def _write(self, step: int, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.add_event(Event(wall_time=time.time(), step=step, **content))
        self._writer.flush()


def _as_line(result: Result) -> Line:
    return vars(result) | {
        "weighted": weighted_scores(result),
        "labels": {label: _as_line(own) for label, own in result.labels.items()},
        "valid": result.valid and stored_scores(result.valid),
        "warnings": [{"message": message} for message in result.warnings],
    }


def _scores(stage: str, line: Line) -> dict[str, Any]:
    scalars = {}
    by_label = {f"/{label}": own for label, own in line.get("labels", {}).items()}
    for suffix, own in (by_label or {"": line}).items():
        weighted = own.get("weighted", {})
        for name in SCORES:
            scalars[f"{stage}/{name}{suffix}"] = own.get(name)
            scalars[f"{stage}/weighted_{name}{suffix}"] = weighted.get(name)
    return scalars
