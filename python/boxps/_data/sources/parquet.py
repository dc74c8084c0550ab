"""Parquet files, as batches for the core."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from boxps import _core
from boxps._data.fs.paths import Location
from boxps._data.schema import Header, normalize_name
from boxps._data.settings import ReadSettings
from boxps._data.sources import arrays, binary_ids, tables
from boxps._data.sources.projection import project_columns
from boxps.errors import DataError

_COLUMN_BUFFER_BYTES = 256 << 10
# Writers' usual limit.
_DICTIONARY_BYTES = 1 << 20


@contextmanager
def _open_parquet(file: Location) -> Iterator[Callable[..., Any]]:
    """Yields a factory of `ParquetFile`s, which share one open file."""
    with ExitStack() as stack:
        if file.site is not None:
            files = stack.enter_context(file.site.filesystem(file.path))
            source = stack.enter_context(files.open_input_file(file.site.arrow_path(file.path)))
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


def parquet_header(file: Location) -> Header:
    def first_rows(position: int) -> pa.Array | None:
        if pa.types.is_primitive(schema.types[position]):
            return None
        with _open_parquet(file) as parquet:
            batches = parquet().iter_batches(tables.SAMPLE_ROWS, columns=[schema.names[position]])
            return next((batch[0] for batch in batches), None)

    with _open_parquet(file) as parquet:
        opened = parquet()
        schema = opened.schema_arrow
        plain = _without_brackets(opened.metadata)
    names = schema.names
    return tables.header_of(
        str(file), names, first_rows, schema.types.__getitem__, lambda at: names[at] not in plain
    )


def _without_brackets(metadata: Any) -> set[str]:
    """The columns whose statistics show text that is no list, which spares reading them."""
    if not metadata.num_row_groups:
        return set()
    group = metadata.row_group(0)
    chunks = map(group.column, range(group.num_columns))
    return {
        chunk.path_in_schema
        for chunk in chunks
        if chunk.physical_type == "BYTE_ARRAY"
        and (bounds := chunk.statistics) is not None
        and bounds.has_min_max
        and not bounds.max_raw.lstrip().startswith(b"[")
    }


def first_arrays(file: Location, columns: set[str]) -> dict[str, pa.Array]:
    """The first rows of the columns with those normalized names."""
    with _open_parquet(file) as parquet:
        # Not a whole row group, even of a remote file.
        opened = parquet(buffer_size=_COLUMN_BUFFER_BYTES, pre_buffer=False)
        metadata = opened.metadata
        names = {name for name in opened.schema_arrow.names if normalize_name(name) in columns}
        for number in range(metadata.num_row_groups):
            size, _ = _read_options(file, metadata.row_group(number), names)
            size = min(size, tables.CHECKED_ROWS)
            for batch in opened.iter_batches(size, [number], sorted(names), use_threads=False):
                return dict(zip(batch.schema.names, batch.columns, strict=True))
    return {}


def parquet_input(
    file: Location, settings: ReadSettings, is_own: Callable[[int], bool], *, is_first: bool
) -> _core.Input:
    """Each row group is a section."""

    def batches() -> Iterator[tables.SectionBatch]:
        with _open_parquet(file) as parquet:
            opened = parquet()
            rows = 0
            names, types = opened.schema_arrow.names, opened.schema_arrow.types
            header = tables.header_of(str(file), names, lambda _: None, types.__getitem__)
            projection = project_columns(settings, header)
            metadata = opened.metadata
            wanted = list({header.names[p.position] for p in projection if p.position is not None})
            yield 0, arrays.EMPTY if is_own(0) else None
            for number in range(metadata.num_row_groups):
                group = metadata.row_group(number)
                if not is_own(number):
                    rows += group.num_rows
                    yield number, None
                    continue
                size, dictionary_columns = _read_options(file, group, set(wanted))
                reader = parquet(metadata=metadata, read_dictionary=dictionary_columns)
                yield number, arrays.EMPTY
                for batch in reader.iter_batches(size, [number], wanted, settings.threads != 1):
                    for column in projection if is_first and not rows else ():
                        if column.position is not None and column.is_hashed:
                            array = batch.column(header.names[column.position])
                            binary_ids.warn(array, column.name, header.origin)
                    rows += batch.num_rows
                    yield number, arrays.to_batch(batch, header.names, projection, header.origin)
            if rows != metadata.num_rows:
                raise pa.ArrowInvalid(f"it has {rows} of its {metadata.num_rows} rows")

    return tables.as_input(str(file), batches())


def _read_options(file: Location, group: Any, wanted: set[str]) -> tuple[int, list[str]]:
    """The rows in a batch of this row group, and the columns to read as dictionaries."""
    size = 0
    dictionary_columns = []
    for chunk in map(group.column, range(group.num_columns)):
        # A list's values are two levels down.
        name = path if (path := chunk.path_in_schema) in wanted else path.rsplit(".", 2)[0]
        if name not in wanted:
            continue
        if chunk.num_values > _core.MAX_VALUES * group.num_rows:
            cause = f"a list has more than the limit of {_core.MAX_VALUES} values"
            raise DataError(f"{file}, column {name!r}: {cause}", str(file), slot=name)
        size += max(chunk.total_uncompressed_size, 8 * chunk.num_values)
        dictionary_columns += [path] if _is_dictionary(chunk) and path == name else []
    return tables.batch_rows(group.num_rows, size), dictionary_columns


def _is_dictionary(chunk: Any) -> bool:
    """Whether a column chunk's texts are dictionary-encoded. Plain ones take over 4 bytes each."""
    return bool(
        chunk.physical_type == "BYTE_ARRAY"
        and chunk.has_dictionary_page
        and chunk.total_uncompressed_size < _DICTIONARY_BYTES + 3 * chunk.num_values
        and not any(encoding.startswith("DELTA") for encoding in chunk.encodings)
    )
