"""Reads a sample of bounded size from any number of files, and estimates what they have in all."""

from __future__ import annotations

import io
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from boxps import _core
from boxps._data.fs import remote
from boxps._data.fs.folder import open_stream
from boxps._data.fs.paths import Location
from boxps._data.settings import ReadSettings
from boxps._data.sources.files import _is_parquet

if TYPE_CHECKING:
    import pyarrow as pa

MAX_BYTES = 160 << 20
MAX_VALUES = 12_000_000

# The sample comes from about this many places, or from more files if those are small.
_PLACES = 32
_MOST_FILES = 512
_MOST_REMOTE_FILES = 64
# A command's appetite shows only in a long output.
_MOST_COMMANDS = 4
_PROBE_BYTES = 256 << 10
_MAX_LINE_BYTES = 64 << 20
_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_COMPRESSED_BYTES = 4 << 20


@dataclass(frozen=True)
class Piece:
    """Consecutive records of one file: whole lines of decoded text, or rows of a table."""

    file: Location
    content: bytes | pa.Table
    is_start: bool = True


@dataclass(frozen=True)
class FileSample:
    pieces: list[Piece]
    # The share of the file that they are; `None` for a pipe that has not ended.
    share: float | None


@dataclass(frozen=True)
class Sample:
    files: list[FileSample]
    # The size of all files over that of the sampled ones.
    scale: float

    @property
    def pieces(self) -> list[Piece]:
        return [piece for file in self.files for piece in file.pieces]

    @property
    def is_whole(self) -> bool:
        return self.scale == 1 and all(file.share == 1 for file in self.files)

    def total_records(self, records: list[int]) -> int | None:
        """From those of each piece. `None` if a pipe was not read to its end."""
        counts = iter(records)
        total = 0.0
        for file in self.files:
            if file.share is None:
                return None
            total += sum(islice(counts, len(file.pieces))) / file.share
        return round(total * self.scale)

    def with_headers(self, lines_above: Callable[[Piece], int]) -> Sample:
        """Puts a file's first lines before each piece from its middle."""
        files = []
        for file in self.files:
            pieces = file.pieces
            if pieces[1:] and isinstance(start := pieces[0].content, bytes):
                header = b"".join(islice(io.BytesIO(start), lines_above(pieces[0])))
                later = [replace(piece, content=header + piece.content) for piece in pieces[1:]]
                pieces = [pieces[0], *later]
            files.append(replace(file, pieces=pieces))
        return replace(self, files=files)


def read_sample(files: list[Location], settings: ReadSettings) -> Sample:
    sizes = [info.size if (info := file.info()) and info.stamp else 0 for file in files]
    most = _MOST_REMOTE_FILES if files[0].site else _MOST_FILES
    count = int(np.clip(MAX_BYTES // 8 // (np.mean(sizes) + 1), _PLACES, most))
    count = min(_MOST_COMMANDS if settings.pipe_command else count, len(files))
    chosen = np.linspace(0, len(files) - 1, count).round().astype(int).tolist()
    total = sum(sizes[at] for at in chosen)
    samples = []
    for at in chosen:
        part = sizes[at] / total if all(sizes[one] for one in chosen) else 1 / count
        places = max(round(part * _PLACES), 1)
        if _is_parquet(files[at], settings):
            read = partial(_of_parquet, files[at], part, places)
            samples.append(remote.interruptibly(read) if files[at].site else read())
        else:
            samples.append(_of_text(files[at], sizes[at], settings, part, places))
    return Sample(samples, sum(sizes) / total if total else len(files) / count)


def _of_parquet(file: Location, part: float, places: int) -> FileSample:
    import pyarrow as pa

    from boxps._data.sources.parquet import _open_parquet

    with _open_parquet(file) as parquet:
        opened = parquet(buffer_size=_PROBE_BYTES, pre_buffer=False)
        metadata = opened.metadata
        groups = [it for it in range(metadata.num_row_groups) if metadata.row_group(it).num_rows]
        if not groups:
            return FileSample([], 1)
        first = metadata.row_group(groups[0])
        values = sum(first.column(at).num_values for at in range(first.num_columns))
        fits = min(MAX_VALUES / max(values, 1), MAX_BYTES / max(first.total_byte_size, 1))
        rows = int(part * fits * first.num_rows) + 1
        count = min(max(places, -(-rows * len(groups) // metadata.num_rows)), len(groups))
        each = metadata.num_rows if rows >= metadata.num_rows else rows // count + 1
        pieces = []
        for at in np.linspace(0, len(groups) - 1, count).round().astype(int):
            batch = next(opened.iter_batches(each, [groups[at]]))
            pieces.append(Piece(file, pa.Table.from_batches([batch])))
        return FileSample(pieces, sum(len(it.content) for it in pieces) / metadata.num_rows)


def _of_text(
    file: Location, size: int, settings: ReadSettings, part: float, places: int
) -> FileSample:
    consumed = [0]
    opener = partial(open_stream, file.site, file.path) if file.site else None
    if settings.pipe_command and size:
        opener = partial(_counting, file, consumed)
    opened = _core.Input.text(str(file), opener)
    probe = opened.peek(_PROBE_BYTES, settings)[:_PROBE_BYTES]
    values = len(re.findall(rb"[,;|^ \t\n]", probe)) + 1
    budget = max(int(part * min(MAX_BYTES, MAX_VALUES * len(probe) / values)), _PROBE_BYTES)

    is_plain = size > budget and not settings.pipe_command
    is_plain = is_plain and _read(file, 0, len(probe)) == probe
    # In the middle of a file, a line's end cannot be told from one within quotes.
    is_seekable = is_plain and not any(line.count(b'"') % 2 for line in probe.split(b"\n")[:-1])
    length = max(budget // places, _PROBE_BYTES) if is_seekable else budget + 1
    head = opened.peek(length, settings)[:length]
    while len(head) == length < _MAX_LINE_BYTES and head.count(b"\n") < 8:
        length *= 2
        head = opened.peek(length, settings)[:length]
    if len(head) < length:
        return FileSample([Piece(file, head)] if head.strip() else [], 1)

    pieces = [Piece(file, _whole_lines(head))]
    if is_seekable:
        for start in np.linspace(0, size - length, min(places, size // length))[1:]:
            lines = _whole_lines(_read(file, int(start), length)).partition(b"\n")[2]
            pieces.append(Piece(file, lines, is_start=False))
    share: float | None
    if is_plain:
        share = sum(len(piece.content) for piece in pieces) / size
    elif settings.pipe_command:
        share = consumed[0] / size if 0 < consumed[0] < size else None
    else:
        share = min(head.count(b"\n") / _estimate_lines(file, size), 1) if size else None
    return FileSample(pieces, share)


def _whole_lines(text: bytes) -> bytes:
    return text[: text.rfind(b"\n") + 1]


def _open(file: Location) -> Any:
    import pyarrow as pa

    if file.site is None:
        return pa.OSFile(file.path)
    with file.site.filesystem(file.path) as files:
        return files.open_input_file(file.site.arrow_path(file.path))


def _read(file: Location, start: int, count: int) -> bytes:
    """Bytes as they are stored."""

    def read() -> bytes:
        with _open(file) as opened:
            opened.seek(start)
            return bytes(opened.read(count))

    def read_remote() -> bytes:
        assert file.site is not None
        with file.site.filesystem(file.path):
            return read()

    return remote.interruptibly(read_remote) if file.site else read()


def _counting(file: Location, consumed: list[int]) -> Callable[[int], bytes]:
    read = open_stream(file.site, file.path) if file.site else _open(file).read

    def counted(count: int) -> bytes:
        data = bytes(read(count))
        consumed[0] += len(data)
        return data

    return counted


def _estimate_lines(file: Location, size: int) -> float:
    """Of a file that is compressed or in another encoding, from those in its first bytes."""
    import pyarrow as pa

    stored = _read(file, 0, _COMPRESSED_BYTES)
    stream = raw = pa.BufferReader(stored)
    for magic, codec in _CODECS.items():
        if stored.startswith(magic):
            stream = pa.CompressedInputStream(raw, codec)
    ends = [0, 0]
    # The bytes end in the middle of the compressed stream.
    with suppress(OSError):
        for _ in range(4 * MAX_BYTES // _PROBE_BYTES):
            if not (text := stream.read(_PROBE_BYTES)):
                break
            ends = [ends[0] + text.count(b"\n"), ends[1] + text.count(b"\r")]
    return max(*ends, 1) * size / max(int(raw.tell()), 1)
