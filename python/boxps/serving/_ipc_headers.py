"""Checks the sizes in an Arrow IPC stream's headers, before pyarrow allocates any of them.

pyarrow has no limits to set, and does not show a message's header. The numbers of the fields here
are those of Arrow's Message.fbs and Schema.fbs.
"""

import struct
from collections import Counter

from boxps.serving import _wire

_SCHEMA, _DICTIONARY, _RECORDS = 1, 2, 3
# The types whose second field is a text or a list: timestamps and unions.
_TYPES_WITH_LIST = (10, 14)
_CONTINUATION = -1
_PADDING = 64
_OLD_COMPRESSION = b"ARROW:experimental_compression"
_EXTENSION = b"ARROW:extension:metadata"

_LIMITS = {
    "rows": ("the number of rows", 0),
    "bytes": ("the unpacked request's size in bytes", _wire.MAX_REQUEST_BYTES),
    "used": ("the size in bytes of the batches with their dictionaries", _wire.MAX_REQUEST_BYTES),
    "fields": ("the number of columns and of metadata entries", 1 << 16),
    "arrays": ("the number of batches times that of columns", 1 << 19),
    "batches": ("the number of batches and dictionaries", 1 << 14),
    "views": ("the size in bytes that views may have in dictionaries with deltas", 1 << 32),
}
# Arrow parses an extension type's JSON, to whatever depth its parser allows.
_MAX_BRACKETS = 256

_U16, _U32, _I32, _I64 = (struct.Struct(f"<{code}").unpack_from for code in "HIiq")


class _Table:
    """A FlatBuffers table. What lies outside the data raises `struct.error` or `IndexError`."""

    def __init__(self, data: memoryview, pointer: int) -> None:
        self._data = data
        self._start = pointer + _U32(data, pointer)[0]
        index = self._start - _I32(data, self._start)[0]
        fields = min(max(_U16(data, index)[0] // 2 - 2, 0), 7)
        self._offsets = struct.unpack_from(f"<{fields}H", data, index + 4) + (0,) * 7

    def byte(self, field: int) -> int:
        return self._data[self._start + at] if (at := self._offsets[field]) else 0

    def size(self, field: int) -> int:
        size: int = _I64(self._data, self._start + at)[0] if (at := self._offsets[field]) else 0
        return size

    def table(self, field: int) -> "_Table | None":
        return _Table(self._data, self._start + at) if (at := self._offsets[field]) else None

    def items(self, field: int, size: int = 1) -> memoryview:
        places = self._places(field, size)
        return self._data[places.start : places.stop]

    def count(self, field: int) -> int:
        return len(self._places(field, 1))

    def tables(self, field: int) -> list["_Table"]:
        return [_Table(self._data, pointer) for pointer in self._places(field, 4)]

    def _places(self, field: int, size: int) -> range:
        if not (at := self._offsets[field]):
            return range(0)
        start = self._start + at + _U32(self._data, self._start + at)[0] + 4
        return range(start, start + size * _U32(self._data, start - 4)[0], size)


def _values(batch: _Table) -> int:
    """Of all its arrays, nested ones included."""
    return sum(max(length, 0) for length, _ in struct.iter_unpack("<qq", batch.items(1, 16)))


class _Tally:
    def __init__(self, max_rows: int) -> None:
        self._limits = _LIMITS | {"rows": (_LIMITS["rows"][0], max_rows)}
        self._totals = dict.fromkeys(_LIMITS, 0)
        # The bytes of each, by id.
        self._dictionaries = Counter[int]()
        self._dictionary_bytes = 0
        # The most that the dictionaries' views can show, if each is of all its batch's text.
        self._view_bytes = 0
        self._columns = 0

    def add(self, kind: str, count: int) -> None:
        self._totals[kind] = total = self._totals[kind] + max(count, 0)
        what, limit = self._limits[kind]
        if total > limit:
            raise ValueError(f"{what} is over the limit of {limit:,}; divide the call")

    def message(self, message: _Table, body: memoryview) -> None:
        kind = message.byte(1)
        header = message.table(2)
        is_compressed = _OLD_COMPRESSION in self._metadata(message, 4)
        if header and kind == _SCHEMA:
            self._metadata(header, 2)
            self._fields(header)
        elif header and kind == _RECORDS:
            self.add("rows", header.size(0))
            # A dictionary's nested columns are not in the batch, but Arrow visits them for each.
            self.add("arrays", self._columns - header.count(1))
            self.add("used", self._batch(header, body, is_compressed) + self._dictionary_bytes)
        elif header and kind == _DICTIONARY and (batch := header.table(1)):
            id = header.size(0)
            is_delta = header.byte(2)
            values = _values(batch)
            # To add a delta, Arrow may give each value a validity bit, even one that has no bytes.
            size = self._batch(batch, body, is_compressed, least=values // 8)
            self._view_bytes += values * size if batch.count(4) else 0
            # It also checks each view's text then, however many of them share it.
            self.add("views", self._view_bytes if is_delta else 0)
            growth = size if is_delta else size - self._dictionaries[id]
            self._dictionaries[id] += growth
            self._dictionary_bytes += growth
        else:
            raise struct.error("a message is neither a schema nor a batch")

    def _batch(self, batch: _Table, body: memoryview, is_compressed: bool, least: int = 0) -> int:
        """Returns its unpacked bytes, less what may be padding. Its buffers may overlap."""
        self.add("batches", 1)
        self.add("arrays", max(batch.count(1), batch.count(2) // 3, batch.count(4), 1))
        is_compressed = is_compressed or batch.table(3) is not None
        size = 0
        for start, length in struct.iter_unpack("<qq", batch.items(2, 16)):
            # A compressed buffer starts with its unpacked length.
            unpacked = _I64(body, start)[0] if is_compressed and length else length
            size += max((length if unpacked < 0 else unpacked) - _PADDING, 0)
        self.add("bytes", size := max(size, least))
        return size

    def _fields(self, schema: _Table) -> None:
        """Many may be one and the same in the message, and pyarrow would copy it for each."""
        waiting = self._counted(schema, 1)
        while waiting:
            field = waiting.pop()
            self._columns += 1
            self.add("bytes", field.count(0))
            if field.byte(2) in _TYPES_WITH_LIST and (details := field.table(3)):
                self.add("bytes", 4 * details.count(1))
            self._metadata(field, 6)
            waiting += self._counted(field, 5)

    def _metadata(self, owner: _Table, field: int) -> list[memoryview]:
        """Returns its keys."""
        keys = []
        for entry in self._counted(owner, field):
            key, value = entry.items(0), entry.items(1)
            self.add("bytes", len(key) + len(value))
            if key == _EXTENSION and sum(map(bytes(value).count, b"[{")) > _MAX_BRACKETS:
                raise ValueError(f"an extension type's JSON has over {_MAX_BRACKETS} brackets")
            keys.append(key)
        return keys

    def _counted(self, owner: _Table, field: int) -> list[_Table]:
        if not (count := owner.count(field)):
            return []
        self.add("fields", count)
        return owner.tables(field)


def check(stream: memoryview, max_rows: int) -> None:
    """Raises `ValueError` at the first message that passes a limit, or is cut short."""
    tally = _Tally(max_rows)
    at = 0
    try:
        while at < len(stream):
            # Streams from before Arrow 0.15 lack the marker.
            at += 4 * (_I32(stream, at)[0] == _CONTINUATION)
            if not (length := _U32(stream, at)[0]):
                return
            start = at + 4 + length
            message = _Table(stream[at + 4 : start], 0)
            if not start <= (at := start + message.size(3)) <= len(stream):
                raise struct.error("a message is cut short")
            tally.message(message, stream[start:at])
    except (struct.error, IndexError, OverflowError) as error:
        raise ValueError(f"the request is not an Arrow IPC stream: {error}") from None
