"""Parquet files and Arrow streams, as batches for the core."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa

from boxps import _core
from boxps.errors import DataError, StateError
from boxps.sources import arrays, formats
from boxps.sources.paths import Location
from boxps.sources.schema import Header, fold, pick_columns
from boxps.sources.settings import ReadSettings

_BATCH_ROWS = 65_536
# A batch of wide rows has fewer of them.
_BATCH_VALUES = 4 << 20
_COLUMN_BUFFER_BYTES = 256 << 10
_IN_MEMORY = "the Arrow data"


def _header(origin: str, schema: pa.Schema, first: Callable[[str], pa.Array | None]) -> Header:
    def width(name: str) -> int:
        column = first(next(one for one in schema.names if fold(one) == fold(name)))
        return 1 if column is None else arrays.first_width(column)

    is_index = re.compile(r"__index_level_\d+__").fullmatch
    return Header(origin, ["" if is_index(name) else name for name in schema.names], width)


def _as_input(origin: str, batches: Iterator[arrays.Batch]) -> _core.Input:
    def with_ends() -> Iterator[tuple[arrays.Batch, bool]]:
        held = next(batches, arrays.EMPTY)
        for batch in batches:
            yield held, False
            held = batch
        yield held, True

    return _core.Input.batches(origin, with_ends().__next__)


@contextmanager
def _open_parquet(file: Location) -> Iterator[Callable[..., Any]]:
    """Gives what makes a `ParquetFile` of it."""
    import pyarrow.parquet as pq

    with ExitStack() as stack:
        if file.site is not None:
            files = stack.enter_context(file.site.reach(file.path))
            source = stack.enter_context(files.open_input_file(file.site.inside(file.path)))
        elif (info := file.info()) is not None and info.stamp is None:
            raise DataError(
                f"{file}: Parquet is read from its end, so it cannot be a pipe", str(file)
            )
        else:
            source = stack.enter_context(pa.OSFile(file.path))
        try:
            # A local file is read in small pieces, and a remote one a row group at a time.
            yield partial(
                pq.ParquetFile,
                source,
                buffer_size=0 if file.site else _COLUMN_BUFFER_BYTES,
                pre_buffer=file.site is not None,
                page_checksum_verification=True,
            )
        except (OSError, UnicodeError, pa.ArrowException) as error:
            cause = (file.site.scrub(str(error)) if file.site else str(error)).strip()
            message = f"{file}: it is cut short, damaged or not Parquet, or cannot be read: {cause}"
            raise DataError(message, str(file)) from None


def _is_dictionary(chunk: Any) -> bool:
    """Whether a row group has a column's texts as indices. Written out, each takes over 4 bytes."""
    return bool(
        chunk.physical_type == "BYTE_ARRAY"
        and chunk.has_dictionary_page
        and chunk.total_uncompressed_size < 3.5 * chunk.num_values
        and not any(encoding.startswith("DELTA") for encoding in chunk.encodings)
    )


def parquet_header(file: Location) -> Header:
    def first(name: str) -> pa.Array | None:
        if schema.field(name).type.num_fields == 0:
            return None
        with _open_parquet(file) as parquet:
            return next((one[name] for one in parquet().iter_batches(100, columns=[name])), None)

    with _open_parquet(file) as parquet:
        schema = parquet().schema_arrow
    return _header(str(file), schema, first)


def parquet_input(file: Location, settings: ReadSettings) -> _core.Input:
    # Now, so that no import is under way in the background when Python exits.
    import pyarrow.parquet  # noqa: F401

    def batches() -> Iterator[arrays.Batch]:
        with _open_parquet(file) as parquet:
            whole, rows = parquet(), 0
            header, metadata = (
                _header(str(file), whole.schema_arrow, lambda _: None),
                whole.metadata,
            )
            picks = pick_columns(settings, header)
            wanted = list({header.names[p.position] for p in picks if p.position is not None})
            for number in range(metadata.num_row_groups):
                group = metadata.row_group(number)
                chunks = [group.column(column) for column in range(group.num_columns)]
                coded = [chunk.path_in_schema for chunk in chunks if _is_dictionary(chunk)]
                reader = parquet(metadata=metadata, read_dictionary=list({*coded} & {*wanted}))
                width = sum(chunk.num_values for chunk in chunks) // max(group.num_rows, 1)
                size = min(_BATCH_VALUES // (width + 1) + 1, _BATCH_ROWS)
                for batch in reader.iter_batches(size, [number], wanted, settings.threads != 1):
                    rows += batch.num_rows
                    yield arrays.to_batch(batch, header.names, picks, header.origin)
            if rows != metadata.num_rows:
                raise pa.ArrowInvalid(f"it has {rows} of its {metadata.num_rows} rows")

    return _as_input(str(file), batches())


class ArrowSource:
    """Anything with `__arrow_c_stream__`, such as a dataframe."""

    is_set = True

    def __init__(self, data: Any) -> None:
        self._data = pa.table(data) if isinstance(data, dict) else data
        if not hasattr(self._data, "__arrow_c_stream__"):
            raise TypeError(
                f"data must be an Arrow table or stream, or a dataframe, not {type(data).__name__}"
            )
        self._opened: tuple[Header, Iterator[pa.RecordBatch]] | None = None
        self._is_spent = False

    def format(self) -> str:
        return "parquet"

    def header(self, settings: ReadSettings) -> Header:
        return self._open(settings)[0]

    def first_line(self, settings: ReadSettings) -> bytes:
        return b""

    def inputs(self, settings: ReadSettings) -> list[_core.Input]:
        header, batches = self._open(settings)
        picks = pick_columns(settings, header)
        self._opened, self._is_spent = None, not hasattr(self._data, "__len__")
        slices = (
            arrays.to_batch(batch.slice(start, _BATCH_ROWS), header.names, picks, _IN_MEMORY)
            for batch in batches
            for start in range(0, batch.num_rows, _BATCH_ROWS)
        )
        return [_as_input(_IN_MEMORY, slices)]

    def _open(self, settings: ReadSettings) -> tuple[Header, Iterator[pa.RecordBatch]]:
        if settings.format not in (*formats.TABLES, "criteo") or settings.pipe_command:
            raise ValueError("Arrow data has columns, so it takes no text format or pipe command")
        if self._is_spent:
            raise StateError("a stream can be read only once; call set_arrow() with a new one")
        if self._opened is None:
            reader = self._data
            if not isinstance(reader, pa.RecordBatchReader):
                reader = pa.RecordBatchReader.from_stream(reader)
            batches = (batch for batch in reader if batch.num_rows)
            first = next(batches, None)
            header = _header(_IN_MEMORY, reader.schema, lambda name: first and first[name])
            self._opened = header, chain([] if first is None else [first], batches)
        return self._opened
