"""A request's Arrow stream as a table, within limits that are checked before it grows."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import pyarrow as pa

from boxps._data.schema import normalize_name
from boxps.serving import _decoded_size, _ipc_headers, _wire

# Each costs a fixed time to measure and to read, however few its rows.
_MAX_UNJOINED_ARRAYS = 1 << 12
_UNPACKED = "the unpacked request's size in bytes"
_FLAT_TYPES = frozenset(
    pa.type_for_alias(name).id
    for name in ("string", "large_string", "int32", "int64", "uint64", "float", "double")
)


def read_table(body: pa.Buffer, max_rows: int) -> pa.Table:
    """Its values may be used only after `checked`."""
    _ipc_headers.check(memoryview(body).cast("B"), max_rows)
    with _parsing():
        table = pa.ipc.open_stream(body).read_all()
        table.validate()
    return table


def checked(table: pa.Table, used: Mapping[str, bool] | None = None) -> pa.Table:
    """`used` has the folded names of the columns to read, and whether their cells are split.

    The other columns keep only their names.
    """
    if table.num_rows and _is_usual(table, used):
        with _parsing():
            table.validate(full=True)
        _wire.check_size(_UNPACKED, table.nbytes)
        return table
    if used is not None:
        pairs = zip(table.column_names, table.columns, strict=True)
        unread = pa.chunked_array([pa.nulls(table.num_rows)])
        columns = [column if normalize_name(name) in used else unread for name, column in pairs]
        table = pa.Table.from_arrays(columns, table.column_names)
    with _parsing():
        table = _joined(table)
        size = 0.0
        for name, column in zip(table.column_names, table.columns, strict=True):
            is_split = True if used is None else used.get(normalize_name(name))
            if is_split is None or _decoded_size.is_plain(column.type):
                continue
            for chunk in column.iterchunks():
                size += _decoded_size.column_bytes(chunk, is_split)
                if not size <= _wire.MAX_DECODED_BYTES:
                    raise ValueError(
                        f"with its column {name[:40]!r} decoded, the request's size in bytes is "
                        f"over the limit of {_wire.MAX_DECODED_BYTES:,}; divide the call"
                    )
        table.validate(full=True)
    _wire.check_size(_UNPACKED, sum(map(_bytes, table.columns)))
    return table


def _is_usual(table: pa.Table, used: Mapping[str, bool] | None) -> bool:
    """Whether it is one batch of numbers and texts, all of which are read."""
    schema = table.schema
    return (
        _FLAT_TYPES.issuperset(kind.id for kind in schema.types)
        and (used is None or all(normalize_name(name) in used for name in schema.names))
        and len(table.to_batches()) == 1
    )


def _joined(table: pa.Table) -> pa.Table:
    """As one batch, unless it has an encoded column, which might grow or overflow if joined."""
    batches = max((column.num_chunks for column in table.columns), default=0)
    if batches <= 1:
        return table
    divided = [column for column in table.columns if column.num_chunks > 1]
    if all(_can_join(column.type) for column in divided):
        # Joining trusts the offsets.
        for column in divided:
            column.validate(full=True)
        return table.combine_chunks()
    _wire.check_size(
        "with an encoded column, the number of batches times that of the columns read",
        batches * sum(_count_arrays(column.type) for column in divided),
        _MAX_UNJOINED_ARRAYS,
    )
    return table


def _can_join(kind: pa.DataType) -> bool:
    return bool(_decoded_size.is_plain(kind) or kind in (pa.null(), pa.bool_()))


def _count_arrays(kind: pa.DataType) -> int:
    if isinstance(kind, pa.BaseExtensionType):
        return _count_arrays(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return _count_arrays(kind.value_type)
    return 1 + sum(_count_arrays(kind.field(number).type) for number in range(kind.num_fields))


def _bytes(column: pa.ChunkedArray) -> int:
    try:
        return int(column.nbytes)
    except pa.ArrowTypeError:
        # Older pyarrow cannot tell which part of its buffers an array of views uses.
        return int(column.get_total_buffer_size())


@contextmanager
def _parsing() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"the request is not an Arrow IPC stream: {error}") from None
