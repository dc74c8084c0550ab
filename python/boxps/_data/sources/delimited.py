"""Splits blocks of CSV rows into columns. The core finds the rows, and calls from many threads."""

import codecs

import pyarrow as pa
import pyarrow.csv

from boxps._data.settings import ReadSettings
from boxps._data.sources import arrays
from boxps._data.sources.header import Layout
from boxps._data.sources.projection import project_columns


class Splitter:
    def __init__(self, layout: Layout, settings: ReadSettings) -> None:
        self._layout = layout
        # The core rewrites rows whose delimiter pyarrow would not take.
        is_rewritten = len(layout.delimiter.encode()) > 1
        self._delimiter = "," if is_rewritten else layout.delimiter
        self._has_quotes = settings.quotes or is_rewritten
        self._projection = project_columns(settings, layout.header)
        # The header's own names may be empty or repeated.
        self._names = [str(position) for position in range(len(layout.header.names))]
        wanted = {
            str(column.position): pa.binary()
            for column in self._projection
            if column.position is not None
        }
        self._conversion = pyarrow.csv.ConvertOptions(
            column_types=wanted, include_columns=list(wanted), check_utf8=False
        )

    def __call__(self, text: bytes) -> arrays.Batch | None:
        """`None` if a row has more or fewer cells than the header. The core then finds which."""
        # Within a file this is part of a cell, and pyarrow would drop it.
        text = b"\n" + text if text.startswith(codecs.BOM_UTF8) else text
        reading = pyarrow.csv.ReadOptions(
            column_names=self._names, use_threads=False, block_size=len(text) + 1
        )
        parsing = pyarrow.csv.ParseOptions(
            delimiter=self._delimiter, quote_char='"' if self._has_quotes else False
        )
        try:
            table = pyarrow.csv.read_csv(pa.BufferReader(text), reading, parsing, self._conversion)
        except pa.ArrowInvalid:
            return None
        if not table.num_rows:
            return arrays.EMPTY
        (batch,) = table.combine_chunks().to_batches()
        return arrays.to_batch(batch, self._names, self._projection, self._layout.header.origin)
