"""What the commands print: progress on stderr, and results on stdout."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from boxps._data import formats
from boxps._data.fs.paths import Location
from boxps._model.rates import percent
from boxps.trainer import Result
from boxps.trainer._history.figures import strict_json


def note(text: str) -> None:
    """In one write, so that the lines of several ranks do not interleave."""
    print(f"{text}\n", end="", file=sys.stderr, flush=True)


def figure(value: float) -> str:
    return "n/a" if math.isnan(value) else f"{value:.4f}"


def scores(result: Result) -> str:
    if result.labels:
        return "; ".join(f"{label}: {scores(own)}" for label, own in result.labels.items())
    by_user = "" if math.isnan(result.wuauc) else f" (per user {figure(result.wuauc)})"
    name, auc, loss, copc = "AUC", result.auc, result.log_loss, result.copc
    if is_weighted(result):
        name, auc = "weighted AUC", result.weighted_auc
        loss, copc = result.weighted_log_loss, result.weighted_copc
    return (
        f"{name} {figure(auc)}{by_user}, log loss {figure(loss)}, clicks/predicted {figure(copc)}"
    )


def is_weighted(result: Result) -> bool:
    return not math.isnan(result.weighted_log_loss)


def skipped(result: Result) -> str:
    """Empty if nothing was."""
    lines = [f"{result.skipped_lines:,} bad line(s)"] * bool(result.skipped_lines)
    batches = f"{result.skipped_batches:,} batch(es) of {result.skipped_records:,} records in all"
    return " and ".join(lines + [batches] * bool(result.skipped_batches))


def records(result: Result) -> str:
    return f"{result.records:,} records" + (
        f" (skipped {what})" if (what := skipped(result)) else ""
    )


def pass_line(title: str, result: Result) -> None:
    note(
        f"{title}: {records(result)}, {result.new_keys:,} new keys, "
        f"{scores(result)}; parse {result.parse_seconds:.2f}s, "
        f"feed {result.feed_seconds:.2f}s, wait {result.wait_seconds:.2f}s, "
        f"train {result.compute_seconds:.2f}s"
    )


def unknown_keys(shares: Mapping[str, float], expected: Mapping[str, float]) -> str:
    """One line, with the highest shares first. There must be some."""
    ranked = sorted((name for name in shares if shares[name]), key=lambda name: -shares[name])
    parts = [
        f"{name if name.isprintable() else repr(name)} {percent(shares[name])}"
        + (f" ({percent(expected[name])})" if name in expected else "")
        for name in ranked
    ]
    if others := len(shares) - len(ranked):
        parts.append(f"none in {others} other slot(s)" if ranked else "none")
    against = " (in training)" if expected.keys() & ranked else ""
    return f"unknown keys{against}: {', '.join(parts)}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Text is set to the left, and numbers to the right. Control characters are spelled out."""

    def cell(value: object) -> str:
        if isinstance(value, int | float):
            return f"{value:,}" if isinstance(value, int) else f"{value:.5f}"
        return text if (text := str(value)).isprintable() else repr(text)

    rows = list(rows)
    lines = [header, *([cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    sides = ["<" if isinstance(value, str) else ">" for value in (rows[0] if rows else header)]
    for line in lines:
        cells = zip(line, sides, widths, strict=True)
        print("  ".join(f"{text:{side}{width}}" for text, side, width in cells).rstrip())


@contextmanager
def progress_bar(title: str, files: Iterable[Location]) -> Iterator[Callable[[float], None] | None]:
    """Yields the function that advances it by some bytes, or `None` if stderr is no terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress

    # Without the size of the text, the bar only shows that something is happening.
    sizes = [(info := file.info()) and formats.is_plain_text(file) and info.size for file in files]
    total = sum(filter(None, sizes)) if all(sizes) else None
    with Progress(console=Console(stderr=True, soft_wrap=True), transient=True) as progress:
        task = progress.add_task(title, total=total)
        yield lambda size: progress.advance(task, size)


def print_json(fields: dict[str, Any]) -> None:
    print(strict_json(fields))
