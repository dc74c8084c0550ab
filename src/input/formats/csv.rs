//! Finds where a CSV's rows end, so that pyarrow can split blocks of rows into columns on many
//! threads, and so that a bad row can be reported with its line.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::arrays::SourceBatch;
use super::columnar::ColumnarParser;
use crate::error::{Error, Result};
use crate::input::records::chunk::{Chunk, ParseError};

/// A quote that stays open for longer is taken for a stray one.
const MAX_QUOTED_BYTES: usize = 16 << 20;

/// A longer row has its cells counted before it is split, which takes memory for each of them.
const LONG_ROW_BYTES: usize = 1 << 20;

/// Splits complete rows into columns. Returns `None` if any has more or fewer cells than the
/// header. If the file's delimiter has several bytes, it gets the rows with commas and quotes.
pub type Splitter = Box<dyn Fn(&[u8]) -> Result<Option<SourceBatch>> + Send + Sync>;

/// Reads a file's header, given its name and its first lines.
pub type CsvOpener = Arc<dyn Fn(&Path, &[u8]) -> Result<CsvFile> + Send + Sync>;

pub struct CsvFile {
    /// Not empty, and without a quote or a line break.
    pub delimiter: Vec<u8>,
    pub has_quotes: bool,
    /// Whether a row of empty cells is a record. If there is a label column, such a row is blank.
    pub has_empty_records: bool,
    pub has_header: bool,
    /// The lines before the first record.
    pub header_lines: usize,
    pub header_cells: usize,
    pub split: Splitter,
}

/// A row that is not blank, with its newline.
#[derive(Debug)]
pub struct Row {
    start: u32,
    end: u32,
    /// Counted from 0.
    pub line: u32,
    pub error: Option<RowError>,
}

impl Row {
    pub fn span(&self) -> Range<usize> {
        self.start as usize..self.end as usize
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowError {
    StrayQuote,
    CarriageReturn,
    NotUtf8,
    WrongCellCount,
}

enum RowEnd {
    At(usize, Option<RowError>),
    /// The text ends within quotes.
    InQuotes,
}

impl CsvFile {
    /// Finds up to `max_rows` rows in `text`, which is complete lines. Also returns the bytes and
    /// lines that they cover. Unless `is_last`, stops before a row whose quote is still open.
    pub fn find_rows(
        &self,
        text: &mut [u8],
        is_last: bool,
        max_rows: usize,
    ) -> (Vec<Row>, usize, u32) {
        let mut rows = Vec::new();
        let mut start = 0;
        let mut line = 0;
        // How far the latest stray quote ran, and whether it was still open there. Any quote that
        // is open at a newline before that would go the same way, and to follow each is quadratic.
        let mut stray_end = 0;
        let mut stays_open = false;
        while start < text.len() && rows.len() < max_rows {
            let line_len = |text: &[u8]| {
                memchr::memchr(b'\n', &text[start..]).map_or(text.len() - start, |end| end + 1)
            };
            let is_overrun = start < stray_end && start + line_len(text) <= stray_end;
            let end = if is_overrun { start + line_len(text) } else { text.len() };
            let mut lines = 1;
            let row_end = match self.row_end(&mut text[start..end], &mut lines) {
                RowEnd::InQuotes if is_overrun && !stays_open => {
                    RowEnd::At(0, Some(RowError::StrayQuote))
                }
                row_end => row_end,
            };
            let (len, error) = match row_end {
                RowEnd::InQuotes if !is_last && text.len() - start < MAX_QUOTED_BYTES => break,
                RowEnd::At(len, error) if error != Some(RowError::StrayQuote) => (len, error),
                // Only its first line is lost, and not all the rows that the quote ran over.
                _ => {
                    if !is_overrun {
                        (stray_end, stays_open) = match row_end {
                            RowEnd::At(len, _) => (start + len, false),
                            RowEnd::InQuotes => (text.len(), true),
                        };
                    }
                    lines = 1;
                    (line_len(text), Some(RowError::StrayQuote))
                }
            };
            if error.is_some() || !self.is_blank(&text[start..start + len]) {
                rows.push(Row { start: start as u32, end: (start + len) as u32, line, error });
            }
            start += len;
            line += lines;
        }
        (rows, start, line)
    }

    fn is_blank(&self, mut row: &[u8]) -> bool {
        while let [byte, rest @ ..] = row {
            row = match row.strip_prefix(&*self.delimiter).or((*byte == b'"').then_some(rest)) {
                Some(rest) if !self.has_empty_records => rest,
                None if byte.is_ascii_whitespace() => rest,
                _ => return false,
            };
        }
        true
    }

    /// Whether the text, which does not begin within a delimiter, ends with one.
    fn ends_with_delimiter(&self, text: &[u8]) -> bool {
        match &*self.delimiter {
            [byte] => text.last() == Some(byte),
            // Of `:::`, only the first two are the delimiter `::`.
            delimiter => memchr::memmem::find_iter(text, delimiter)
                .last()
                .is_some_and(|at| at + delimiter.len() == text.len()),
        }
    }

    fn row_end(&self, text: &mut [u8], lines: &mut u32) -> RowEnd {
        let mut at = 0;
        let mut error = None;
        let is_space = |byte: &&u8| b" \t".contains(byte) && !self.delimiter.contains(byte);
        while let Some(found) = memchr::memchr3(b'\n', b'\r', b'"', &text[at..]) {
            let (searched_from, mark) = (at, at + found);
            let byte = text[at + found];
            at = mark + 1;
            if byte == b'\n' {
                return RowEnd::At(at, error);
            }
            if byte == b'\r' {
                if !matches!(text.get(at), Some(b'\r' | b'\n')) {
                    error = Some(RowError::CarriageReturn);
                }
                continue;
            }
            let first = mark - text[..mark].iter().rev().take_while(is_space).count();
            if !self.has_quotes
                || (first > 0 && !self.ends_with_delimiter(&text[searched_from.min(first)..first]))
            {
                continue;
            }
            // To pyarrow, a quote after a space is plain text. Inside the cell, the space is trimmed.
            text.swap(first, mark);
            loop {
                let Some(found) = memchr::memchr2(b'"', b'\n', &text[at..]) else {
                    return RowEnd::InQuotes;
                };
                at += found + 1;
                match (text[at - 1], text.get(at)) {
                    (b'\n', _) => *lines += 1,
                    (_, Some(b'"')) => at += 1,
                    _ => break,
                }
            }
            let next = &text[at + text[at..].iter().take_while(is_space).count()..];
            if !(matches!(next, [] | [b'\r' | b'\n', ..]) || next.starts_with(&self.delimiter)) {
                return RowEnd::At(at, Some(RowError::StrayQuote));
            }
        }
        RowEnd::At(text.len(), error)
    }

    /// Adds the rows' records to the chunk.
    pub(in crate::input) fn parse(
        &self,
        text: &[u8],
        rows: &mut [Row],
        columns: &ColumnarParser,
        chunk: &mut Chunk,
    ) -> Result<()> {
        if str::from_utf8(text).is_err() {
            for row in rows.iter_mut().filter(|row| str::from_utf8(&text[row.span()]).is_err()) {
                row.error = Some(RowError::NotUtf8);
            }
        }
        let mut split = |longer_than| {
            self.mark_wrong_cell_counts(text, rows, longer_than);
            let error = rows.iter().position(|row| row.error.is_some());
            let wanted = error.filter(|_| !chunk.skips_bad_lines).unwrap_or(rows.len());
            self.split_valid(text, &rows[..wanted])
        };
        // Cells are counted only after a failure, since counting them would slow a valid file down.
        let batch = match split(LONG_ROW_BYTES)? {
            None => split(0)?,
            batch => batch,
        };
        let batch = batch.ok_or_else(|| {
            Error::Data(format!("{}: its rows cannot be told apart", chunk.origin.path.display()))
        })?;
        if batch.rows > 0 {
            columns.check(&batch)?;
        }
        if batch.rows > 0 && batch.rows == rows.len() {
            columns.add_rows(&batch, 0..batch.rows, |row| rows[row].line, chunk);
            return Ok(());
        }
        let mut kept = 0..batch.rows;
        for row in &*rows {
            let outcome = match row.error {
                Some(error) => Err(ParseError::new(None, self.explain(error, &text[row.span()]))),
                None => kept.next().map_or(Ok(()), |at| columns.add(&batch, at, chunk)),
            };
            if !chunk.end_record(outcome, row.line) {
                break;
            }
        }
        Ok(())
    }

    /// Splits the valid rows. Returns `None` if the splitter finds a different number of rows.
    fn split_valid(&self, text: &[u8], rows: &[Row]) -> Result<Option<SourceBatch>> {
        let valid = || rows.iter().filter(|row| row.error.is_none()).map(|row| &text[row.span()]);
        let batch = match valid().map(<[u8]>::len).sum() {
            0 => Some(SourceBatch::default()),
            len if self.delimiter.len() > 1 => {
                let mut rewritten = Vec::with_capacity(len);
                valid().for_each(|row| self.write_with_commas(row, &mut rewritten));
                (self.split)(&rewritten)?
            }
            len if len == text.len() => (self.split)(text)?,
            len => {
                let mut joined = Vec::with_capacity(len);
                valid().for_each(|row| joined.extend_from_slice(row));
                (self.split)(&joined)?
            }
        };
        Ok(batch.filter(|batch| batch.rows == valid().count()))
    }

    fn mark_wrong_cell_counts(&self, text: &[u8], rows: &mut [Row], longer_than: usize) {
        for row in rows.iter_mut().filter(|row| row.span().len() > longer_than) {
            if row.error.is_none() && self.cells(&text[row.span()]).count() != self.header_cells {
                row.error = Some(RowError::WrongCellCount);
            }
        }
    }

    /// The cells of a row that [`Self::find_rows`] accepted, with their quotes. A quote counts only
    /// at a cell's start.
    fn cells<'a>(&'a self, row: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
        let mut rest = Some(row);
        std::iter::from_fn(move || {
            let text = rest.take()?;
            let mut is_quoted = false;
            for at in memchr::memchr2_iter(self.delimiter[0], b'"', text) {
                if text[at] == b'"' {
                    // A doubled quote closes the cell and opens it again.
                    is_quoted ^= self.has_quotes && text[0] == b'"';
                } else if !is_quoted && text[at..].starts_with(&self.delimiter) {
                    rest = Some(&text[at + self.delimiter.len()..]);
                    return Some(&text[..at]);
                }
            }
            Some(text)
        })
    }

    /// pyarrow takes only a delimiter of one byte.
    fn write_with_commas(&self, row: &[u8], out: &mut Vec<u8>) {
        let line_break = row.iter().rev().take_while(|byte| b"\r\n".contains(byte)).count();
        for (number, cell) in self.cells(&row[..row.len() - line_break]).enumerate() {
            out.extend((number > 0).then_some(b','));
            let is_quoted = self.has_quotes && cell.starts_with(b"\"");
            if is_quoted || memchr::memchr2(b',', b'"', cell).is_none() {
                out.extend_from_slice(cell);
                continue;
            }
            out.push(b'"');
            for &byte in cell {
                out.extend(std::iter::repeat_n(byte, 1 + usize::from(byte == b'"')));
            }
            out.push(b'"');
        }
        out.push(b'\n');
    }

    fn explain(&self, error: RowError, row: &[u8]) -> String {
        match error {
            RowError::StrayQuote => {
                "a quote opens a cell and does not close it; if quotes are plain \
                                     text in this file, pass --no-quotes"
                    .into()
            }
            RowError::CarriageReturn => {
                "it has a carriage return inside; lines must end with LF or CRLF".into()
            }
            RowError::NotUtf8 => {
                "it is not UTF-8; name the file's encoding, as in --encoding cp1252".into()
            }
            RowError::WrongCellCount => {
                let cells = self.cells(row).count();
                let expected = self.header_cells;
                let first = if self.has_header { "the header" } else { "the first row" };
                format!("it has {cells} cell(s), and {first} has {expected}")
            }
        }
    }
}
