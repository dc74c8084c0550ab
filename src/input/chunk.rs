//! The records of one run of lines, as one thread parses them.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::schema::{Schema, Weighted, Widths};
use crate::error::Error;

/// A parser may load this many bytes past the newline that ends its text.
pub const PADDING: usize = 32;

pub const MAX_LINE_BYTES: usize = 64 << 20;

/// A longer line may never end, so it is an error even where bad lines are skipped.
pub const MAX_SKIPPED_LINE_BYTES: usize = 1 << 30;

/// In one slot of one record.
pub const MAX_VALUES: usize = 1 << 20;

/// More could overflow the offsets of its cells.
pub const MAX_CHUNK_VALUES: usize = 1 << 31;

/// Only this many skipped lines are described; the rest are just counted.
pub const EXAMPLES: usize = 5;

/// One column of a chunk, record after record.
#[derive(Default)]
pub struct Cells<T> {
    pub values: Vec<T>,
    /// Where each cell ends in `values`. Empty if every cell has exactly one value.
    pub ends: Vec<u32>,
}

impl<T: Copy> Cells<T> {
    #[inline(always)]
    pub fn end_cell(&mut self) {
        self.ends.push(self.values.len() as u32);
    }

    #[inline]
    pub fn push_cell(&mut self, values: &[T]) {
        match values {
            [value] => self.values.push(*value),
            several => self.values.extend_from_slice(several),
        }
        self.end_cell();
    }

    /// Where the cell's values begin.
    pub fn start(&self, cell: usize) -> usize {
        if cell == 0 || self.ends.is_empty() { cell } else { self.ends[cell - 1] as usize }
    }

    pub fn span(&self, cell: usize) -> Range<usize> {
        self.start(cell)..self.start(cell + 1)
    }

    /// Keeps only the values of one cell whose flag is set.
    fn retain(&mut self, cell: usize, flags: &[bool]) {
        let span = self.span(cell);
        let flagged = self.values[span.clone()].iter().zip(flags).filter(|(_, flag)| **flag);
        let kept: Vec<_> = flagged.map(|(value, _)| *value).collect();
        let dropped = (span.len() - kept.len()) as u32;
        self.values.splice(span, kept);
        self.ends[cell..].iter_mut().for_each(|end| *end -= dropped);
    }

    pub fn truncate(&mut self, cells: usize) {
        self.values.truncate(self.start(cells));
        self.ends.truncate(cells);
    }

    pub fn drop_needless_ends(&mut self) {
        let ends = self.ends.iter().zip(1..);
        if ends.fold(0, |differences, (end, single)| differences | (end ^ single)) == 0 {
            self.ends.clear();
        }
    }
}

/// Why a line is not a record.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fault {
    /// An index into the schema's slots.
    pub slot: Option<usize>,
    pub cause: String,
}

impl Fault {
    #[cold]
    pub fn new(slot: impl Into<Option<usize>>, cause: String) -> Box<Self> {
        Box::new(Self { slot: slot.into(), cause })
    }
}

/// Without its newline.
#[inline]
pub fn first_line(text: &[u8]) -> &[u8] {
    &text[..memchr::memchr(b'\n', text).unwrap_or(text.len())]
}

/// A token as it can safely appear in a message.
pub fn quoted(token: &[u8]) -> String {
    let shown = &token[..token.len().min(40)];
    let rest = if shown.len() < token.len() { "..." } else { "" };
    format!("'{}{rest}'", shown.escape_ascii())
}

/// Bad lines with no record between them. One that is described stands alone.
#[derive(Clone, Serialize, Deserialize)]
pub struct Rejected {
    /// How many of the chunk's records come before it.
    pub record: u32,
    /// The first of them, counted from 0 within the chunk.
    pub line: u32,
    pub count: u32,
    pub fault: Option<Box<Fault>>,
}

/// From this record of a chunk on, so many lines have gone by that began no record.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Gap {
    pub record: u32,
    pub lines: u32,
}

/// One text format.
pub trait LineParser: Send + Sync {
    /// Appends the record on the line that begins at `start`, and returns where the next line
    /// begins. The line is not blank. After a fault, the caller undoes what was appended.
    fn parse_line(&self, text: &[u8], start: usize, chunk: &mut Chunk)
    -> Result<usize, Box<Fault>>;

    /// Whether a line that starts with `#` counts as blank.
    fn has_comments(&self) -> bool {
        false
    }
}

#[derive(Default)]
pub struct Chunk {
    pub keys: Cells<u64>,
    pub ints: Cells<u64>,
    pub floats: Cells<f32>,
    pub texts: Cells<u8>,
    pub dense_ints: Cells<u64>,
    pub dense_floats: Cells<f32>,
    pub records: usize,
    pub lines: u32,
    pub rejected: Vec<Rejected>,
    pub gaps: Vec<Gap>,
    pub origin: Origin,
    /// The reader's transform has replaced the records.
    pub is_transformed: bool,
    /// Another rank has its values.
    pub is_foreign: bool,
    /// The read error that came in place of this chunk's text.
    pub failure: Option<Error>,
    /// For a parser's use within a line.
    pub scratch: Vec<[u32; 3]>,
    widths: Widths,
    pub skips_bad_lines: bool,
}

/// Where a chunk's text came from.
#[derive(Clone)]
pub struct Origin {
    pub path: Arc<Path>,
    /// The number of its file in the list.
    pub file: usize,
    pub starts_file: bool,
    pub ends_file: bool,
    /// The next rank has what follows in the file.
    pub ends_section: bool,
    /// It is a table, whose records are counted as rows and not as lines.
    pub has_rows: bool,
    pub bytes: usize,
    /// A line over [`MAX_LINE_BYTES`] came just before the text, and was left out.
    pub is_overlong: bool,
    /// Those that were ignored after the file's last gzip member.
    pub garbage_bytes: u64,
}

impl Default for Origin {
    fn default() -> Self {
        Self {
            path: Path::new("").into(),
            file: 0,
            starts_file: false,
            ends_section: false,
            ends_file: false,
            has_rows: false,
            bytes: 0,
            is_overlong: false,
            garbage_bytes: 0,
        }
    }
}

impl Chunk {
    /// Empties it for the records of another piece.
    pub fn begin(&mut self, origin: Origin, widths: Widths, skips_bad_lines: bool) {
        (self.records, self.lines, self.is_transformed) = (0, 0, false);
        (self.origin, self.widths, self.skips_bad_lines) = (origin, widths, skips_bad_lines);
        self.rejected.clear();
        self.gaps.clear();
        self.drop_partial_record(widths);
        if self.origin.is_overlong {
            let cause =
                format!("the line is longer than the limit of {} MiB", MAX_LINE_BYTES >> 20);
            self.end_record(Err(Fault::new(None, cause)), 0);
            self.lines = 1;
        }
    }

    /// Keeps or rejects the record on that line of the piece, and returns whether to go on.
    #[inline]
    pub fn end_record(&mut self, outcome: Result<(), Box<Fault>>, line: u32) -> bool {
        let Err(fault) = outcome else {
            self.note_line(self.records, line);
            self.records += 1;
            return true;
        };
        self.reject(fault, line);
        self.skips_bad_lines
    }

    #[cold]
    fn reject(&mut self, fault: Box<Fault>, line: u32) {
        self.drop_partial_record(self.widths);
        let (record, line) = (self.records as u32, self.lines + line);
        let fault = (self.rejected.len() < EXAMPLES).then_some(fault);
        match self.rejected.last_mut() {
            Some(last) if last.fault.is_none() && last.record == record => last.count += 1,
            _ => self.rejected.push(Rejected { record, line, count: 1, fault }),
        }
    }

    pub fn records_and_bad_lines(&self) -> usize {
        self.records + self.rejected.iter().map(|run| run.count as usize).sum::<usize>()
    }

    /// Notes the line of the piece on which a record begins. Records come in order.
    #[inline]
    pub fn note_line(&mut self, record: usize, line: u32) {
        let gap = Gap { record: record as u32, lines: self.lines + line - record as u32 };
        if gap.lines != self.gaps.last().map_or(0, |last| last.lines) {
            self.gaps.push(gap);
        }
    }

    /// Adds the records in `text`, which is whole lines and then [`PADDING`] bytes. Returns the lines.
    pub fn parse_lines(&mut self, text: &[u8], parser: &dyn LineParser) -> u32 {
        let (mut start, mut lines, has_comments) = (0, 0, parser.has_comments());
        while start + PADDING < text.len() {
            let rest = &text[start..];
            let line = || first_line(rest);
            let indent = rest.iter().take_while(|byte| b" \t\r\x0c".contains(byte)).count();
            if rest[indent] == b'\n' || (has_comments && rest[indent] == b'#') {
                start += line().len() + 1;
            } else {
                let outcome = parser.parse_line(text, start, self).map(|next| start = next);
                let outcome = outcome.map_err(|mut fault| {
                    start += line().len() + 1;
                    if line().trim_ascii().contains(&b'\r') {
                        fault.cause += " (the line has a carriage return inside; lines must end \
                                        with LF or CRLF)";
                    }
                    fault
                });
                if !self.end_record(outcome, lines) {
                    break;
                }
            }
            lines += 1;
        }
        lines
    }

    #[inline]
    pub fn pair_all_weights(
        &mut self,
        schema: &Schema,
        drop_padding: bool,
    ) -> Result<(), Box<Fault>> {
        schema.weighted().iter().try_for_each(|&pair| {
            let outcome = self.pair_weights(pair, schema.widths(), drop_padding);
            outcome.map_err(|cause| Fault::new(pair.slot, cause))
        })
    }

    /// Checks that the record being added has a weight for each key. If asked to, drops each key 0
    /// together with its weight.
    pub fn pair_weights(
        &mut self,
        pair: Weighted,
        widths: Widths,
        drop_padding: bool,
    ) -> Result<(), String> {
        let key_cell = self.records * widths.keys + pair.keys;
        let weight_cell = self.records * widths.floats + pair.floats;
        let keys = &self.keys.values[self.keys.span(key_cell)];
        let weights = self.floats.span(weight_cell).len();
        if keys.len() != weights {
            return Err(format!("it has {} key(s), but {weights} weight(s)", keys.len()));
        }
        if drop_padding && keys.contains(&0) {
            let is_real: Vec<_> = keys.iter().map(|&key| key != 0).collect();
            self.keys.retain(key_cell, &is_real);
            self.floats.retain(weight_cell, &is_real);
        }
        Ok(())
    }

    pub fn drop_needless_ends(&mut self) {
        self.keys.drop_needless_ends();
        self.ints.drop_needless_ends();
        self.floats.drop_needless_ends();
        self.texts.drop_needless_ends();
    }

    pub fn drop_partial_record(&mut self, widths: Widths) {
        self.keys.truncate(self.records * widths.keys);
        self.ints.truncate(self.records * widths.ints);
        self.floats.truncate(self.records * widths.floats);
        self.texts.truncate(self.records * widths.texts);
        self.dense_ints.truncate(self.records * widths.dense_ints);
        self.dense_floats.truncate(self.records * widths.dense_floats);
    }
}
