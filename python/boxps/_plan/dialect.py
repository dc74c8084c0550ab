"""Works out the options without which the files cannot be read: format, header, label."""

import re
import shlex
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from boxps._data import formats
from boxps._data.checks import evidence
from boxps._data.checks.cells import Cells
from boxps._data.checks.findings import shown
from boxps._data.checks.values import has_three_labels
from boxps._data.fs.paths import Location
from boxps._data.schema import format_names, normalize_name
from boxps._data.sources.header import HEADER_BYTES, read_layout
from boxps._plan.advice import Advice
from boxps._plan.pieces import Sample, read_sample
from boxps.errors import DataError

_SNIFFED_LINES = 20
# What each line of a format looks like. The first that fits is taken.
_LINES = {
    "criteo": r"-?\d*(\t-?\d*){13}(\t([0-9a-f]{8})?){1,26}",
    "libffm": r"[^\s:,]+(\s+qid:\S+)?(\s+[^\s:]+:[^\s:]+:[-+.\deE]+)+",
    "libsvm": r"[^\s:,]+(\s+qid:\S+)?(\s+[^\s:]+:[-+.\deE]+)*",
    "slot:value": r"[^\s:,]+:\S*(\s+[^\s:,]+:\S*)+",
}
_MULTISLOT = r"\d{1,3}( [-+.\deE]+){3,}"
_LABEL_NAMES = (
    *("label", "click", "clicked", "clk", "is_click", "is_clicked", "isclick", "target", "y"),
    *("class", "converted", "conversion", "outcome", "response", "rating"),
)
# The others could as well be a cell's value, in a line that is no header.
_HINTED_LABELS = 2
_PLAIN_LABELS = {0.0, 1.0, -1.0}
_AFFIRMATIVES = ("yes", "y", "t", "true", "positive", "pos", "click", "clicked", "1")
_MAX_CLASSES = 20
_MAX_HINTS = 4


def find_dialect(advice: Advice, files: list[Location]) -> tuple[Sample, str]:
    """Amends the job until the first file has a layout. Returns the sample and its format."""
    job = advice.job
    by_name = None if job.format or (job.slots and job.pipe_command) else formats.of_files(files)
    format = job.format or by_name or ("multislot" if job.slots else None)
    sample = read_sample(files, replace(advice.reading(), format=format or "csv"))
    for _ in range(_MAX_HINTS):
        if not sample.pieces:
            raise DataError(f"there are no records in {files[0]}")
        first = sample.pieces[0]
        if not isinstance(first.content, bytes):
            break
        head = first.content[:HEADER_BYTES]
        if format is None or (format == "tsv" and not (job.format or job.columns or job.label)):
            found = _sniff(str(first.file), head)
            if format is None or found == "criteo":
                format = found
                advice.amend(f"the files look like {format}", format=format)
        if format == "parquet" and not job.pipe_command and format == advice.job.format:
            sample = read_sample(files, advice.reading())
        elif format not in formats.TABLES or not (hint := _hint(advice, first.file, head, format)):
            break
        elif "encoding" in hint:
            sample = read_sample(files, replace(advice.reading(), format=format))
    assert format is not None
    if format in formats.TABLES and not advice.job.encoding and _is_legacy_text(sample):
        advice.amend(_NOTES["encoding"].format("cp1252"), encoding="cp1252")
        sample = read_sample(files, replace(advice.reading(), format=format))
    return sample, format


def _is_legacy_text(sample: Sample) -> bool:
    """Excel's plain CSV is such, and its header is often ASCII. A pipe cannot be read again."""
    broken = sound = 0
    for piece in sample.pieces:
        if isinstance(piece.content, bytes) and not piece.content.isascii():
            if not ((info := piece.file.info()) and info.stamp):
                return False
            valid = piece.content.decode(errors="ignore")
            broken += len(piece.content) - len(valid.encode())
            sound += len(valid) - len(valid.encode("ascii", errors="ignore"))
    return broken > sound


def _sniff(origin: str, head: bytes) -> str:
    if head.startswith(b"PAR1"):
        return "parquet"
    text = head.decode(errors="replace").removeprefix("\ufeff")
    lines = [line.partition(" #")[0].strip(" \r") for line in text.split("\n", 200)[:200]]
    lines = [line for line in lines if line.strip() and line[0] != "#"][:_SNIFFED_LINES]
    for format, pattern in _LINES.items():
        if all(re.fullmatch(pattern, line) for line in lines) and re.search("[:\t]", lines[0]):
            return _pairs_format(lines) if format == "slot:value" else format
    if all(re.fullmatch(_MULTISLOT, line) for line in lines):
        raise DataError(
            f"{origin}: this looks like MultiSlot, which does not name its slots; pass its feed "
            "description with --slots, or else name the --format",
            origin,
        )
    return "csv"


def _pairs_format(lines: list[str]) -> str:
    """The slots are on the side of the colon that has fewer different values."""
    pairs = [word.partition(":") for line in lines for word in line.split()]
    lefts, rights = ({pair[side] for pair in pairs} for side in (0, 2))
    are_keys = all(map(str.isdecimal, lefts)) and len(lefts) > len(rights)
    return "feasign:slot" if are_keys else "slot:value"


def _hint(advice: Advice, file: Location, head: bytes, format: str) -> dict[str, Any]:
    """Follows the advice that `train` would give on this file's first lines, if it has any."""
    reading = replace(advice.reading(), format=format)
    failure = None
    try:
        layout = read_layout(str(file), head, reading)
        assert layout is not None
        names = set(map(normalize_name, layout.header.names))
        labels = (reading.label or "").split(",") if reading.label else _LABEL_NAMES
        has_label = not names.isdisjoint(map(normalize_name, [*labels, reading.label or "label"]))
        texts = [] if has_label else list(map(layout.header.hint, labels[:_HINTED_LABELS]))
        texts = [*texts, layout.doubt or ""]
    except DataError as error:
        failure, texts = error, [str(error).removeprefix(str(file))]
    for text in texts:
        for name, value in _options_in(text).items():
            is_pipe = not ((info := file.info()) and info.stamp)
            is_set = (
                getattr(reading, name) not in (None, 0) if name != "header" else reading.columns
            )
            if getattr(reading, name) != value and not (is_set or (name == "encoding" and is_pipe)):
                advice.amend(_NOTES[name].format(value), **{name: value})
                return {name: value}
    if failure:
        raise failure
    return {}


_NOTES = {
    "skip_rows": "the header seems to be below {} other line(s)",
    "encoding": "the text is not UTF-8, and is taken for {}",
    "delimiter": "the cells seem to be divided by {!r}",
    "header": "the first line is a record, so columns are named by position; --columns names them",
}


def _options_in(text: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if match := re.search(r"--skip-rows (\d+)", text):
        options["skip_rows"] = int(match[1])
    if match := re.search(r"as in --encoding ([\w-]+)", text):
        options["encoding"] = match[1]
    if match := re.search(r"pass --delimiter ('[^']+'|[^\s;$]+)", text):
        options["delimiter"] = shlex.split(match[1])[0]
    if match := re.search(r"pass --delimiter \$'\\x(\w\w)'", text):
        options["delimiter"] = chr(int(match[1], 16))
    if "pass --no-header" in text:
        options["header"] = False
    return options


def find_label(advice: Advice, cells: Cells, origin: str) -> None:
    """For a table whose label the user has not named."""
    if advice.job.label is not None or "label" in cells.columns:
        return
    names = list(cells.columns)
    binary = [name for name in names if len(set(cells.of(name))) == 2 and all(cells.of(name))]
    plain = [name for name in binary if _is_plain(cells.of(name))]
    at_an_end = [name for name in (names[0], names[-1]) if name in (plain or binary)]
    likely = [name for name in _LABEL_NAMES if name in names] or at_an_end
    if not likely and len(plain) != 1:
        others = f"those with two values are {format_names(binary)}" if binary else ""
        raise DataError(
            f"{origin}: name the column to predict with --label; "
            + (others or f"the columns are {format_names(names)}"),
            origin,
        )
    label = (likely or plain)[0]
    advice.amend(
        f"the label is taken to be {label!r}; if it is not, name it with --label", label=label
    )


def find_positive(advice: Advice, label: str, cells: list[str]) -> None:
    """For a label that is not plainly 0 and 1."""
    counts = Counter(filter(None, cells))
    if advice.job.positive or not counts:
        return
    if has_three_labels(cells) and _is_plain(list(counts)):
        note = "has -1, 0 and 1; if one of them means unknown, leave out its records"
        advice.amend(f"the label {label!r} {note}", positive=["1"])
        return
    # A few odd labels are bad lines.
    common = [value for value, count in counts.items() if 100 * count >= len(cells)]
    if common and _is_plain(common):
        return
    numbers = evidence.as_numbers(list(counts.elements()))
    if not np.isnan(numbers).any():
        middle = np.quantile(numbers, 0.5, method="higher")
        above = numbers[numbers > numbers.min()]
        positive = [f">={max(middle, above.min() if len(above) else middle):.10g}"]
    elif len(counts) <= _MAX_CLASSES:
        positive = [value for value in counts if value.lower() in _AFFIRMATIVES]
        rarest = min(common, key=lambda value: counts[value])
        # Such as `>50K` and `>50K.`, in files of two makers.
        positive = positive or [it for it in counts if it.rstrip(".") == rarest.rstrip(".")]
    else:
        raise DataError(
            f"the label {label!r} has {len(counts):,} different values, such as "
            f"{shown(next(iter(counts)))}; name another with --label, or pass --positive"
        )
    note = f"{' or '.join(map(shown, positive))} is taken to be the positive {label!r}"
    advice.amend(f"{note}; if it is not, pass --positive", positive=positive)


def _is_plain(labels: list[str]) -> bool:
    words = [label for label in set(labels) if label.lower() not in ("true", "false")]
    return set(evidence.as_numbers(words).tolist()) <= _PLAIN_LABELS
