"""Arrow streams and dataframes, as batches for the core."""

import math
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, islice
from numbers import Integral, Number
from operator import itemgetter
from typing import Any

import pyarrow as pa

from boxps import _core
from boxps._data import formats
from boxps._data.digest import digest_of_json
from boxps._data.input_shard import InputShard
from boxps._data.schema import Header, normalize_name
from boxps._data.settings import LoadMode, ReadSettings
from boxps._data.sources import arrays, binary_ids, snapshots, tables
from boxps._data.sources.projection import ProjectedColumn, project_columns
from boxps.errors import DataError, DataWarning, StateError

_ORIGIN = "the Arrow data"
_PANDAS_ROWS = 16_384
# Sections are cut by row number, since the ranks' batches may have different boundaries.
_SECTION_ROWS = 16_384
_IN_MEMORY = ("pyarrow", "polars")
_COMPARED_BYTES = 4096
_NESTED = (list, tuple, dict)
_MAX_NESTING = 32


@contextmanager
def _converting(origin: str = _ORIGIN) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OverflowError) as error:
        raise DataError(f"{origin}: {error}", _ORIGIN) from None


def as_table(data: Any) -> pa.Table:
    """Converts a list of records, a dict of columns, or whatever else pyarrow takes."""
    if isinstance(data, pa.Table):
        return data
    if isinstance(data, list) and all(issubclass(kind, Mapping) for kind in set(map(type, data))):
        data = _by_column(data)
    if isinstance(data, dict):
        data = {name: _as_column(name, values) for name, values in data.items()}
    return pa.table(data)


def _by_column(records: list[Mapping[str, Any]]) -> dict[str, Any]:
    """pyarrow's own way would drop the columns that the first record lacks."""
    names = list(records[0]) if records else []
    if names[1:] and all(type(one) is dict and len(one) == len(names) for one in records):
        with suppress(KeyError):
            columns = zip(*map(itemgetter(*names), records), strict=True)
            return dict(zip(names, columns, strict=True))
    names = list(dict.fromkeys(chain.from_iterable(records)))
    return {name: [record.get(name) for record in records] for name in names}


def _as_column(name: str, values: Any) -> Any:
    # pyarrow would make a record of each letter of a text.
    if values is None or isinstance(values, str | bytes | Number):
        raise TypeError(f"the column {name!r} must be a list, with a value for each record")
    if isinstance(values, list | tuple) and set(map(type, values)) == {str}:
        return pa.array(values, pa.string())
    if str(getattr(values, "dtype", "")) == "object" or isinstance(values, list | tuple):
        _check_nesting(name, values)
    if not isinstance(values, list | tuple):
        return values
    with suppress(pa.ArrowException, OverflowError):
        return pa.array(values)
    with _converting(f"{_ORIGIN}, column {name!r}"):
        return pa.array(_integers_as_text(values))


def _check_nesting(name: str, values: Collection[Any]) -> None:
    """pyarrow follows lists to any depth, and the process dies when its stack is full."""
    for _ in range(_MAX_NESTING):
        if not any(issubclass(kind, _NESTED) for kind in set(map(type, values))):
            return
        # By identity, since a list may hold itself.
        nested = {id(value): value for value in values if isinstance(value, _NESTED)}.values()
        values = list(chain.from_iterable(v.values() if isinstance(v, dict) else v for v in nested))
    raise DataError(f"{_ORIGIN}, column {name!r}: it is nested too deeply", _ORIGIN, slot=name)


def _integers_as_text(value: Any) -> Any:
    """Makes integers text and NaN null. Arrow infers no type from 2^63 on, nor for a mixture."""
    if isinstance(value, list | tuple):
        return [_integers_as_text(item) for item in value]
    if isinstance(value, Integral) and not isinstance(value, bool):
        return str(value)
    return None if isinstance(value, float) and math.isnan(value) else value


class _Stream:
    def __init__(self, data: Any) -> None:
        with _converting():
            is_reader = isinstance(data, pa.RecordBatchReader)
            reader = data if is_reader else pa.RecordBatchReader.from_stream(data)
        self.names: list[str] = reader.schema.names
        self.type_of: Callable[[int], pa.DataType] = reader.schema.types.__getitem__
        self._rest = (batch for batch in reader if batch.num_rows)
        self._first: list[pa.RecordBatch] = []

    def first_rows(self, position: int) -> pa.Array | None:
        self._first = self._first or list(islice(self._rest, 1))
        return self._first[0].column(position) if self._first else None

    def batches(self, positions: list[int]) -> Iterator[pa.RecordBatch]:
        return (batch.select(positions) for batch in chain(self._first, self._rest))


class _Pandas:
    """Converts a frame in slices. Its own Arrow stream converts all rows and columns at once."""

    def __init__(self, frame: Any) -> None:
        named = [name for name in frame.index.names if name is not None and name not in frame]
        self._frame = frame.reset_index(named) if named else frame
        self.names = [str(name) for name in self._frame.columns]

    def first_rows(self, position: int) -> pa.Array:
        _check_nesting(self.names[position], self._frame.iloc[: tables.SAMPLE_ROWS, position])
        return self._convert(position, slice(tables.SAMPLE_ROWS), None)

    def batches(self, positions: list[int]) -> Iterator[pa.RecordBatch]:
        kinds = {position: self._arrow_type(position) for position in positions}
        for start in range(0, len(self._frame), _PANDAS_ROWS):
            rows = slice(start, start + _PANDAS_ROWS)
            columns = [self._convert(position, rows, kind) for position, kind in kinds.items()]
            yield pa.record_batch(columns, [self.names[position] for position in positions])

    def type_of(self, position: int) -> pa.DataType:
        return self.first_rows(position).type

    def has_integers_with_gaps(self, position: int) -> bool:
        column = self._frame.iloc[:, position]
        if str(column.dtype) != "float64" or not column.hasnans:
            return False
        return bool((column.dropna() % 1 == 0).all())

    def _arrow_type(self, position: int) -> pa.DataType | None:
        """The Arrow type of an object column. A slice of only nulls would not show it."""
        if (column := self._frame.iloc[:, position]).dtype != object:
            return None
        _check_nesting(self.names[position], column.to_numpy())
        with _converting(f"{_ORIGIN}, column {self.names[position]!r}"):
            return pa.infer_type(column.to_numpy(), from_pandas=True)

    def _convert(self, position: int, rows: slice, kind: pa.DataType | None) -> pa.Array:
        with _converting(f"{_ORIGIN}, column {self.names[position]!r}"):
            array = pa.array(self._frame.iloc[rows, position], kind, from_pandas=True)
        return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _first_bytes(data: Any) -> list[bytes] | None:
    """Enough of a table's memory to tell that it has been refilled."""
    if not isinstance(data, pa.Table):
        return None
    chunks = (chunk for column in data.columns for chunk in column.chunks[:1])
    return [bytes(buffer[:_COMPARED_BYTES]) for one in chunks for buffer in one.buffers() if buffer]


class ArrowSource:
    """Anything with `__arrow_c_stream__`, such as a dataframe."""

    is_set = True

    def __init__(self, data: Any) -> None:
        self._data = as_table(data) if isinstance(data, dict) else data
        self._is_pandas = hasattr(data, "iloc") and hasattr(data, "columns")
        if not (self._is_pandas or hasattr(self._data, "__arrow_c_stream__")):
            raise TypeError(
                f"data must be an Arrow table or stream, or a dataframe, not {type(data).__name__}"
            )
        # Data without a length is assumed to be readable only once.
        self._one_shot: _Stream | None = (
            None if hasattr(self._data, "__len__") else _Stream(self._data)
        )
        self._is_consumed = False
        # Anything else may compute its batches as they are asked for.
        library = type(self._data).__module__.partition(".")[0]
        self._is_in_memory = not self._one_shot and (self._is_pandas or library in _IN_MEMORY)
        self._first_bytes = _first_bytes(self._data)

    def format(self) -> str:
        return "parquet"

    def header(self, settings: ReadSettings) -> Header:
        table = self._open(settings)
        return tables.header_of(_ORIGIN, table.names, table.first_rows, table.type_of)

    def first_line(self, settings: ReadSettings) -> bytes:
        return b""

    def float_columns(self) -> list[str]:
        """Those of floats, or lists of them. pandas's integers with gaps do not count."""
        table = self._open(ReadSettings(self.format()))
        names = []
        for position, name in enumerate(table.names):
            rows = table.first_rows(position)
            kind = pa.null() if rows is None else getattr(rows.type, "value_type", rows.type)
            is_gapped = isinstance(table, _Pandas) and table.has_integers_with_gaps(position)
            if pa.types.is_floating(kind) and not is_gapped:
                names.append(name)
        return names

    def starts(
        self, settings: ReadSettings, size: int, columns: set[str]
    ) -> Iterator[tuple[str, dict[str, pa.Array]]]:
        table = self._open(settings)
        named = (it for it in enumerate(table.names) if normalize_name(it[1]) in columns)
        first = {name: table.first_rows(position) for position, name in named}
        yield _ORIGIN, {name: rows for name, rows in first.items() if rows is not None}

    def is_empty(self) -> bool:
        return self._one_shot is None and not len(self._data)

    def identify(self, settings: ReadSettings) -> list[tuple[str, int | None]]:
        """Identifies the data by its length and its first rows."""
        table, _, positions = self._project(settings)
        columns = [column for at in positions if (column := table.first_rows(at)) is not None]
        if not any(map(len, columns)):
            return []
        start = digest_of_json([column[: tables.SAMPLE_ROWS].to_pylist() for column in columns])
        return [(f"{_ORIGIN} {start}", 1 if self._one_shot else len(self._data))]

    def inputs(
        self, settings: ReadSettings, shard: InputShard, mode: LoadMode
    ) -> list[_core.Input]:
        self._warn_if_refilled()
        self._warn_of_binary_ids(settings)
        read = partial(self._section_batches, settings, shard)
        batches = read()
        self._is_consumed = self._one_shot is not None
        if mode == "preload" and self._one_shot is None:
            batches = snapshots.snapshot(batches, math.inf, read)
        elif not self._is_in_memory:
            # A stream may fill the same arrays for its next batch.
            batches = map(snapshots.copied, batches)
        elif mode == "passes":
            batches = snapshots.snapshot(batches, snapshots.STREAM_BYTES, read)
        return [tables.as_input(_ORIGIN, batches)]

    def _warn_of_binary_ids(self, settings: ReadSettings) -> None:
        table, projection, _ = self._project(settings)
        for column in projection:
            at = column.position
            if at is not None and column.is_hashed and binary_ids.is_binary(table.type_of(at)):
                binary_ids.warn(table.first_rows(at), column.name, _ORIGIN)

    def _warn_if_refilled(self) -> None:
        """Later loads are meant to see new values, but for the first that may be a mistake."""
        at_first = self._first_bytes
        self._first_bytes = None
        if at_first is not None and at_first != _first_bytes(self._data):
            message = (
                "the arrays have changed since set_arrow(), and are loaded as they are now; to "
                "load what they held then, give it copies"
            )
            warnings.warn(message, DataWarning, stacklevel=1)

    def _section_batches(
        self, settings: ReadSettings, shard: InputShard
    ) -> Iterator[tables.SectionBatch]:
        table, projection, positions = self._project(settings)
        section_rows = _SECTION_ROWS if shard.ranks > 1 else sys.maxsize

        def slices() -> Iterator[tables.SectionBatch]:
            yield 0, arrays.EMPTY if shard.has(0, 0) else None
            done = 0
            for batch in table.batches(positions):
                # A slice counts all of its parent's buffers, so this may be far too few.
                size = max(tables.batch_rows(batch.num_rows, batch.get_total_buffer_size()), 1024)
                while batch.num_rows:
                    section, within = divmod(done, section_rows)
                    rows = batch.slice(0, min(size, section_rows - within))
                    batch = batch.slice(rows.num_rows)
                    done += rows.num_rows
                    is_own = shard.has(0, section)
                    yield (
                        section,
                        arrays.to_batch(rows, table.names, projection, _ORIGIN) if is_own else None,
                    )

        return slices()

    def _project(
        self, settings: ReadSettings
    ) -> tuple[_Stream | _Pandas, list[ProjectedColumn], list[int]]:
        table = self._open(settings)
        header = tables.header_of(_ORIGIN, table.names, table.first_rows, table.type_of)
        projection = project_columns(settings, header)
        positions = {column.position for column in projection if column.position is not None}
        return table, projection, sorted(positions)

    def _open(self, settings: ReadSettings) -> _Stream | _Pandas:
        if settings.format not in (*formats.TABLES, "criteo") or settings.pipe_command:
            raise ValueError("Arrow data has columns, so it takes no text format or pipe command")
        if self._is_consumed:
            raise StateError("a stream can be read only once; call set_arrow() with a new one")
        return _Pandas(self._data) if self._is_pandas else self._one_shot or _Stream(self._data)
