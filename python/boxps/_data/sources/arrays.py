"""Arrow arrays as the flat NumPy arrays that the core takes, mostly without a copy."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from boxps._data.sources.projection import ProjectedColumn
from boxps.errors import DataError


class Texts(NamedTuple):
    offsets: NDArray[np.int32]
    data: NDArray[np.uint8]


class Floats(NamedTuple):
    floats: NDArray[np.float64]
    # The magnitude below which the source's type had every integer exactly.
    exact_below: float


class Integers(NamedTuple):
    bits: NDArray[np.uint64]
    is_signed: bool
    # Empty if none is.
    is_null: NDArray[np.bool_]


class Dictionary(NamedTuple):
    indices: NDArray[np.uint32]
    entries: "Values"


Values: TypeAlias = Texts | Floats | Integers | Dictionary


class Column(NamedTuple):
    values: Values
    # For a column of lists, the offsets of its rows among the values.
    list_offsets: NDArray[np.int64] | None = None


class Batch(NamedTuple):
    rows: int
    columns: list[Column]


EMPTY = Batch(0, [])

_STRING = pa.string().id
_DAY_SECONDS = 86_400.0
_TICKS = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_NO_NULLS = np.empty(0, np.bool_)
LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)


def to_batch(
    batch: pa.RecordBatch, names: list[str], projection: list[ProjectedColumn], origin: str
) -> Batch:
    """Projects a batch. `names` has the batch's name for each position in the header."""
    columns: list[Column] = []
    for column in projection:
        if column.position is None:
            constant = np.full(batch.num_rows, column.constant, np.uint64)
            columns.append(Column(Integers(constant, False, _NO_NULLS)))
            continue
        try:
            columns.append(_column(batch.column(names[column.position]), column.is_number))
        except (TypeError, pa.ArrowException) as error:
            message = f"{origin}, column {column.name!r}: {error}"
            raise DataError(message, origin, slot=column.name) from None
    return Batch(batch.num_rows, columns)


def first_value(array: pa.Array) -> object:
    """The first list or text that is not empty."""
    values = _decoded(array).drop_null()
    has_many = isinstance(values.type, LISTS) or values.type in (
        pa.string(),
        pa.large_string(),
        pa.large_binary(),
    )
    first = next(filter(None, (value.as_py() for value in values)), None) if has_many else None
    return first.decode(errors="replace") if isinstance(first, bytes) else first


def is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def list_texts(texts: pa.Array) -> list[str]:
    """The texts that are not empty, if the first could be a list in brackets."""
    values = _decoded(texts).cast(pa.large_binary()).drop_null()
    filled = filter(bytes.strip, (value.as_py() for value in values))
    if not (first := next(filled, b"")).lstrip().startswith(b"["):
        return []
    return [text.decode(errors="replace") for text in (first, *filled)]


def _decoded(array: pa.Array) -> pa.Array:
    if isinstance(array.type, pa.BaseExtensionType):
        return _decoded(array.storage)
    if pa.types.is_dictionary(array.type):
        # Polars gives its categories as views, which pyarrow cannot take from.
        values = _decoded(array.dictionary)
        return values.take(array.indices)
    if pa.types.is_run_end_encoded(array.type):
        return _decoded(pc.run_end_decode(array))
    if array.type in (pa.string_view(), pa.binary_view()):
        return array.cast(pa.large_binary())
    return array


def _column(array: pa.Array, is_number: bool) -> Column:
    # A small request spends most of its time in the tests below.
    if array.type.id == _STRING:
        return Column(_text(array, np.int32))
    # A much larger dictionary would cost more to hash than the cells.
    if pa.types.is_dictionary(array.type) and len(array.dictionary) <= 2 * len(array):
        values, lists = _column(array.dictionary, is_number)
        if lists is None:
            indices = data_buffer(array.indices, f"u{array.type.index_type.byte_width}")
            indices = indices.astype(np.uint32, copy=False)
            if array.null_count:
                indices = indices | -_nulls(array).astype(np.uint32)
            return Column(Dictionary(indices, values))
    array = _decoded(array)
    if not isinstance(array.type, LISTS):
        return Column(_values(array, is_number))
    lengths = data_buffer(pc.list_value_length(array).cast(pa.int64()), np.int64)
    offsets = np.zeros(len(array) + 1, np.int64)
    # A null list may still have values behind it, which `flatten` leaves out.
    np.cumsum(np.where(_nulls(array), 0, lengths), out=offsets[1:])
    return Column(_values(_decoded(array.flatten()), is_number), offsets)


def _values(array: pa.Array, is_number: bool = False) -> Values:
    kind = array.type
    if kind in (pa.binary(), pa.string()):
        return _text(array, np.int32)
    if pa.types.is_integer(kind):
        is_signed = pa.types.is_signed_integer(kind)
        values = data_buffer(array, f"{'i' if is_signed else 'u'}{kind.byte_width}")
        bits = values.astype(np.int64 if is_signed else np.uint64, copy=False).view(np.uint64)
        return Integers(bits, is_signed, _nulls(array) if array.null_count else _NO_NULLS)
    if pa.types.is_decimal(kind) and kind.scale:
        return _values(array.cast(pa.string()).cast(pa.float64()) if is_number else _exact(array))
    if pa.types.is_floating(kind):
        values = data_buffer(array, f"f{kind.byte_width}")
        exact_below = 2.0 ** (np.finfo(values.dtype).nmant + 1)
        values = np.where(_nulls(array), np.nan, values) if array.null_count else values
        return Floats(values.astype(np.float64, copy=False), exact_below)
    has_seconds = pa.types.is_temporal(kind) and not pa.types.is_interval(kind)
    if has_seconds and is_number:
        return _values(_seconds(array))
    if pa.types.is_date(kind):
        return _values(array.cast(pa.string()))
    if pa.types.is_temporal(kind) or pa.types.is_nested(kind):
        dense = "read it as seconds with --dense, or " * has_seconds
        cause = f"values of type {kind} are not {'numbers' if is_number else 'ids'}"
        raise TypeError(
            f"{cause}; give them in the form that the model has learned, or for a new model "
            f"{dense}leave the column out with --ignore"
        )
    if pa.types.is_boolean(kind) or pa.types.is_decimal(kind) or pa.types.is_null(kind):
        return _values(array.cast(pa.string()))
    return _text(array.cast(pa.large_binary()), np.int64)


def _exact(decimals: pa.Array) -> pa.Array:
    """As float64, or as text if that would round a whole number."""
    texts = decimals.cast(pa.string())
    floats = texts.cast(pa.float64())
    if (pc.max(pc.abs(floats)).as_py() or 0) < 2**53:
        return floats
    try:
        return decimals.cast(pa.decimal256(76, 0)).cast(pa.string())
    except pa.ArrowInvalid:
        # One has a fraction, and the core says in which row.
        return floats


def _seconds(times: pa.Array) -> pa.Array:
    """Since 1970 or since midnight, or of a duration."""
    kind = times.type
    ticks = times.view(pa.int32() if kind.bit_width == 32 else pa.int64())
    floats = ticks.cast(pa.float64(), safe=False)
    if kind == pa.date32():
        return pc.multiply(floats, _DAY_SECONDS)
    return pc.divide(floats, _TICKS[getattr(kind, "unit", "ms")])


def data_buffer(array: pa.Array, dtype: Any, extra: int = 0) -> NDArray[Any]:
    """The data or offsets buffer of an array that may be a slice. `to_numpy` imports pandas."""
    if not len(array):
        return np.zeros(extra, dtype)
    start = array.offset * np.dtype(dtype).itemsize
    values = np.frombuffer(array.buffers()[1], dtype, len(array) + extra, start)
    return values if values.flags.aligned else values.copy()


def _nulls(array: pa.Array) -> NDArray[np.bool_]:
    if not array.null_count:
        return np.zeros(len(array), np.bool_)
    start, skipped = divmod(array.offset, 8)
    valid = np.frombuffer(array.buffers()[0], np.uint8)[start : start + len(array) // 8 + 2]
    return np.unpackbits(~valid, bitorder="little")[skipped : skipped + len(array)].view(np.bool_)


def _text(array: pa.Array, dtype: Any) -> Texts:
    offsets = data_buffer(array, dtype, 1)
    # A null nearly always has no bytes behind it, and then is the empty text as it stands.
    if array.null_count and ((offsets[1:] != offsets[:-1]) & _nulls(array)).any():
        return _text(array.cast(pa.large_binary()).fill_null(b""), np.int64)
    start, end = int(offsets[0]), int(offsets[-1])
    if end - start >= 2**31:
        raise TypeError(f"{len(array):,} of its cells have 2 GiB of text or more")
    data = np.frombuffer(array.buffers()[2] or b"", np.uint8)[start:end]
    return Texts((offsets - start if start else offsets).astype(np.int32, copy=False), data)
