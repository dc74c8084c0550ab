//! Takes chunks in file order into one pass, and counts their lines and bad lines.

use std::ops::Range;
use std::sync::Arc;

use super::bookmark::digest;
use super::chunk::{Chunk, EXAMPLES, Rejected};
use super::deal::Standing;
use super::origins::LineIndex;
use super::{Bookmark, Records, Schema};
use crate::error::{BadLine, Error, Result};

/// So few bad lines are skipped whatever their share.
const FEW_BAD_LINES: u64 = 20;

/// A pass of nothing but bad lines would never end. So their share is also checked after each so
/// many of them, and once so much text has gone by without a record.
const CHECKED_BAD_LINES: u64 = 1 << 20;
const CHECKED_BYTES: u64 = 64 << 20;

/// How far the output has got, and its rules.
#[derive(Default)]
pub(super) struct Position {
    /// Records and bad lines of the next chunk that went into earlier passes.
    pub record: usize,
    pub rejected: usize,
    /// Lines of its file that come before it.
    pub line: u64,
    pub bookmark: Bookmark,
    /// Of the latest file's records, as far as this rank has parsed them.
    pub digest: u64,
    pub has_digest: bool,
    /// The records and bad lines of all earlier passes.
    pub records: u64,
    pub skipped: u64,
    pub skip_bad_lines: bool,
    pub max_bad_share: f64,
}

pub(super) struct Output<'a> {
    position: &'a mut Position,
    /// Those that this rank has parsed, and their positions in the pass.
    records: Records,
    runs: Vec<Range<usize>>,
    /// Of all the pass's records, whichever rank has parsed them.
    index: LineIndex,
    /// The records of the pass so far, and the most that it may have.
    len: usize,
    limit: usize,
    /// The text since the last chunk that had a record.
    bytes_without_record: u64,
}

impl<'a> Output<'a> {
    pub fn new(
        position: &'a mut Position,
        schema: &Arc<Schema>,
        limit: Option<usize>,
        recycled: Option<Records>,
    ) -> Self {
        let (records, limit) =
            (Records::new(Arc::clone(schema), recycled), limit.unwrap_or(usize::MAX));
        Self {
            position,
            records,
            runs: Vec::new(),
            index: LineIndex::default(),
            len: 0,
            limit,
            bytes_without_record: 0,
        }
    }

    pub fn room(&self) -> usize {
        self.limit - self.len
    }

    /// Returns whether the chunk is used up.
    pub fn take_from(&mut self, chunk: &mut Chunk) -> Result<bool> {
        if std::mem::take(&mut chunk.origin.starts_file) {
            (self.position.line, self.position.digest) = (0, 0);
        }
        let start = self.position.record;
        let count = self.room().min(chunk.records - start);
        let (end, fills_pass) = (start + count, count == self.room());
        // A bad line belongs to the pass of the record that follows it.
        for rejected in &chunk.rejected[self.position.rejected..] {
            if fills_pass && rejected.record as usize >= end {
                break;
            }
            self.position.rejected += 1;
            self.reject(chunk, rejected)?;
        }
        if self.len + count > Records::MAX_LEN {
            return Err(Error::Exhausted(format!(
                "a pass holds at most {} records; read the files as several passes",
                Records::MAX_LEN
            )));
        }
        let position = &mut *self.position;
        self.index.add(self.len, chunk, start, count, position.line);
        if !chunk.is_foreign {
            self.records.append(chunk, start..end)?;
            self.runs.push(self.len..self.len + count);
            if position.has_digest {
                let (widths, first) = (self.records.schema.widths(), position.bookmark.records);
                position.digest =
                    position.digest.wrapping_add(digest(chunk, widths, start..end, first));
            }
        }
        let bytes = std::mem::take(&mut chunk.origin.bytes) as u64;
        self.records.text_bytes += bytes;
        self.bytes_without_record =
            if chunk.records == 0 { self.bytes_without_record + bytes } else { 0 };
        if let garbage @ 1.. = std::mem::take(&mut chunk.origin.garbage_bytes) {
            self.records.skipped.garbage.push((chunk.origin.path.display().to_string(), garbage));
        }
        (self.len, position.record) = (self.len + count, end);
        position.bookmark.records += count as u64;
        let is_used_up = end == chunk.records && position.rejected == chunk.rejected.len();
        if is_used_up {
            (position.record, position.rejected) = (0, 0);
            position.line += u64::from(chunk.lines);
            if chunk.origin.ends_file {
                position.bookmark =
                    Bookmark { files: position.bookmark.files + 1, ..Bookmark::default() };
            }
        }
        if self.bytes_without_record > CHECKED_BYTES {
            self.check_bad_share()?;
        }
        Ok(is_used_up)
    }

    pub fn finish(mut self) -> Result<(Records, Standing)> {
        self.check_bad_share()?;
        self.records.end = self.position.bookmark;
        self.records.origins.index = Arc::new(self.index);
        self.position.records += self.len as u64;
        self.position.skipped += self.records.skipped.count;
        Ok((self.records, Standing { runs: self.runs, total: self.len, is_by_rank: false }))
    }

    fn check_bad_share(&self) -> Result<()> {
        let (latest, most) = (&self.records.skipped, self.position.max_bad_share);
        let skipped = self.position.skipped + latest.count;
        let lines = skipped + self.position.records + self.len as u64;
        if latest.count == 0 || skipped <= FEW_BAD_LINES || skipped as f64 <= most * lines as f64 {
            return Ok(());
        }
        let example = latest.examples.first().map(|line| format!(". One is {line}"));
        Err(Error::Data(format!(
            "{skipped} of the first {lines} lines are bad, which is more than the --max-bad-share of {most}{}",
            example.unwrap_or_default()
        )))
    }

    fn reject(&mut self, chunk: &Chunk, rejected: &Rejected) -> Result<()> {
        let before = self.records.skipped.count;
        let after = before + u64::from(rejected.count);
        // At the same counts, however the lines were cut into chunks.
        for round in before / CHECKED_BAD_LINES..after / CHECKED_BAD_LINES {
            self.records.skipped.count = (round + 1) * CHECKED_BAD_LINES - 1;
            self.check_bad_share()?;
        }
        let skipped = &mut self.records.skipped;
        skipped.count = after;
        let Some(fault) = rejected.fault.as_ref().filter(|_| skipped.examples.len() < EXAMPLES)
        else {
            return Ok(());
        };
        let line = BadLine {
            path: chunk.origin.path.to_path_buf(),
            line: self.position.line + u64::from(rejected.line) + 1,
            is_row: chunk.origin.has_rows,
            slot: fault.slot.map(|slot| self.records.schema.slots()[slot].name.clone()),
            cause: fault.cause.clone(),
        };
        if !self.position.skip_bad_lines {
            return Err(Error::Line(Box::new(line)));
        }
        skipped.examples.push(line);
        Ok(())
    }
}
