//! A chunk: the records that one thread parses from one block of input.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::schema::{Place, Schema, WeightedSlot, Widths};
use crate::error::Error;
use crate::input::io::lines::{ChunkOrigin, MAX_LINE_BYTES};

/// The most values in one slot of one record.
pub const MAX_VALUES: usize = 1 << 20;

/// The most values in a chunk. More could overflow its 32-bit offsets.
pub const MAX_CHUNK_VALUES: usize = 1 << 31;

/// Only this many skipped lines are described; the rest are just counted.
pub const MAX_EXAMPLES: usize = 5;

/// One column of a chunk, record after record.
#[derive(Default)]
pub struct ChunkColumn<T> {
    pub values: Vec<T>,
    /// Where each cell ends in `values`. Empty if every cell has exactly one value.
    pub ends: Vec<u32>,
}

impl<T: Copy> ChunkColumn<T> {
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

    /// Keeps only the values whose flag is set, in all cells. Each cell must have its end.
    pub fn retain_all(&mut self, flags: &[bool]) {
        let (mut start, mut kept) = (0, 0);
        for end in &mut self.ends {
            let own = flags.get(start..*end as usize).unwrap_or_default().iter();
            kept += own.filter(|&&flag| flag).count() as u32;
            (start, *end) = (*end as usize, kept);
        }
        let mut flags = flags.iter();
        self.values.retain(|_| flags.next() == Some(&true));
    }

    /// Keeps the last `limits[n]` values in cell `n` of each record.
    pub fn keep_last(&mut self, limits: &[usize]) {
        if self.ends.is_empty() || limits.iter().all(|&limit| limit == usize::MAX) {
            return;
        }
        let mut start = 0;
        let mut kept = 0;
        for (end, &limit) in self.ends.iter_mut().zip(limits.iter().cycle()) {
            let old_end = *end as usize;
            let len = limit.min(old_end - start);
            self.values.copy_within(old_end - len..old_end, kept);
            start = old_end;
            kept += len;
            *end = kept as u32;
        }
        self.values.truncate(kept);
    }

    /// A copy of some cells.
    pub fn slice(&self, cells: Range<usize>) -> Self {
        let start = self.start(cells.start);
        let ends = self.ends.get(cells.clone()).unwrap_or_default();
        Self {
            values: self.values[start..self.start(cells.end)].to_vec(),
            ends: ends.iter().map(|end| end - start as u32).collect(),
        }
    }

    pub fn truncate(&mut self, cells: usize) {
        self.values.truncate(self.start(cells));
        self.ends.truncate(cells);
    }

    pub fn drop_trivial_ends(&mut self) {
        let ends = self.ends.iter().zip(1..);
        if ends.fold(0, |differences, (end, single)| differences | (end ^ single)) == 0 {
            self.ends.clear();
        }
    }
}

/// Why a line is not a record.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ParseError {
    /// An index into the schema's slots.
    pub slot: Option<usize>,
    pub cause: String,
}

impl ParseError {
    #[cold]
    pub fn new(slot: impl Into<Option<usize>>, cause: String) -> Box<Self> {
        Box::new(Self { slot: slot.into(), cause })
    }
}

/// Consecutive bad lines, with no record between them. A line whose error is kept has an entry of
/// its own.
#[derive(Clone, Serialize, Deserialize)]
pub struct BadLines {
    /// How many of the chunk's records come before it.
    pub record: u32,
    /// The first bad line, counted from 0 within the chunk.
    pub line: u32,
    pub count: u32,
    pub error: Option<Box<ParseError>>,
}

/// Maps records to lines: from `record` on, a record's line in the chunk is its index plus `lines`.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct LineOffset {
    pub record: u32,
    pub lines: u32,
}

#[derive(Default)]
pub struct Chunk {
    pub keys: ChunkColumn<u64>,
    pub ints: ChunkColumn<u64>,
    pub floats: ChunkColumn<f32>,
    pub texts: ChunkColumn<u8>,
    pub dense_ints: ChunkColumn<u64>,
    pub dense_floats: ChunkColumn<f32>,
    pub records: usize,
    pub lines: u32,
    pub bad_lines: Vec<BadLines>,
    /// Three bits for each of the first labels: whether it has been -1, 0 and 1.
    pub label_values: u64,
    pub line_offsets: Vec<LineOffset>,
    pub origin: ChunkOrigin,
    /// The reader's transform has replaced the records.
    pub is_transformed: bool,
    /// Another rank parsed it, and only its counts are here.
    pub is_remote: bool,
    /// The error that occurred while reading or parsing this chunk.
    pub failure: Option<Error>,
    /// Scratch space that a parser may reuse from line to line.
    pub scratch: Vec<[u32; 3]>,
    /// The same, for a bitmap of the text.
    pub separators: Vec<u8>,
    widths: Widths,
    pub skips_bad_lines: bool,
}

impl Chunk {
    /// Resets the chunk for another block of input.
    pub fn begin(&mut self, origin: ChunkOrigin, widths: Widths, skips_bad_lines: bool) {
        self.records = 0;
        self.lines = 0;
        self.is_transformed = false;
        self.origin = origin;
        self.widths = widths;
        self.skips_bad_lines = skips_bad_lines;
        self.bad_lines.clear();
        self.label_values = 0;
        self.line_offsets.clear();
        self.drop_partial_record(widths);
        if self.origin.is_overlong {
            let cause =
                format!("the line is longer than the limit of {} MiB", MAX_LINE_BYTES >> 20);
            self.end_record(Err(ParseError::new(None, cause)), 0);
            self.lines = 1;
        }
    }

    /// Commits the current record, or rolls it back on an error. Returns whether to keep parsing.
    #[inline]
    pub fn end_record(&mut self, outcome: Result<(), Box<ParseError>>, line: u32) -> bool {
        let Err(error) = outcome else {
            self.set_line(self.records, line);
            self.records += 1;
            return true;
        };
        self.reject(error, line);
        self.skips_bad_lines
    }

    #[cold]
    fn reject(&mut self, error: Box<ParseError>, line: u32) {
        self.drop_partial_record(self.widths);
        let record = self.records as u32;
        let line = self.lines + line;
        let error = (self.bad_lines.len() < MAX_EXAMPLES).then_some(error);
        match self.bad_lines.last_mut() {
            Some(last) if last.error.is_none() && last.record == record => last.count += 1,
            _ => self.bad_lines.push(BadLines { record, line, count: 1, error }),
        }
    }

    pub fn records_and_bad_lines(&self) -> usize {
        self.records + self.bad_lines.iter().map(|run| run.count as usize).sum::<usize>()
    }

    /// Stores the line of the block on which a record begins. Call it in record order.
    #[inline]
    pub fn set_line(&mut self, record: usize, line: u32) {
        let offset = LineOffset { record: record as u32, lines: self.lines + line - record as u32 };
        if offset.lines != self.line_offsets.last().map_or(0, |last| last.lines) {
            self.line_offsets.push(offset);
        }
    }

    #[inline]
    pub fn check_all_weights(
        &mut self,
        schema: &Schema,
        drop_padding: bool,
    ) -> Result<(), Box<ParseError>> {
        schema.weighted().iter().try_for_each(|&pair| {
            let outcome = self.pair_weights(pair, schema.widths(), drop_padding);
            outcome.map_err(|cause| ParseError::new(pair.slot, cause))
        })
    }

    /// Checks that the current record has a weight for each key. With `drop_padding`, drops each
    /// key 0 together with its weight.
    pub fn pair_weights(
        &mut self,
        pair: WeightedSlot,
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

    /// Call it once, when all records have been added.
    pub fn scale_weights(&mut self, schema: &Schema) {
        let widths = schema.widths();
        for (pair, scale) in schema.scaled() {
            for record in 0..self.records {
                let keys = self.keys.span(record * widths.keys + pair.keys);
                let weights = self.floats.span(record * widths.floats + pair.floats);
                scale.apply(&self.keys.values[keys], &mut self.floats.values[weights]);
            }
        }
    }

    /// Cuts each slot that has a `keep_last` to that length.
    pub fn keep_last(&mut self, schema: &Schema) {
        let Widths { keys, ints, floats, .. } = schema.widths();
        let [mut keys, mut ints, mut floats] = [keys, ints, floats].map(|n| vec![usize::MAX; n]);
        for (place, limit) in schema.kept_lengths() {
            match *place {
                Place::Keys(cell) => keys[cell] = limit,
                Place::Ints(cell) => ints[cell] = limit,
                Place::Floats(cell) => floats[cell] = limit,
                _ => {}
            }
        }
        self.keys.keep_last(&keys);
        self.ints.keep_last(&ints);
        self.floats.keep_last(&floats);
    }

    pub fn drop_trivial_ends(&mut self) {
        self.keys.drop_trivial_ends();
        self.ints.drop_trivial_ends();
        self.floats.drop_trivial_ends();
        self.texts.drop_trivial_ends();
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
