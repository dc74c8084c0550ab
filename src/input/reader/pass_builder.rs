//! Appends chunks to one pass in file order, and counts their lines and bad lines.

use std::ops::Range;
use std::sync::Arc;

use crate::error::{BadLine, Error, Result};
use crate::input::records::bookmark::digest;
use crate::input::records::chunk::{BadLines, Chunk, MAX_EXAMPLES};
use crate::input::records::origins::LineIndex;
use crate::input::sharding::redistribute::GlobalPositions;
use crate::input::{Bookmark, Records, Schema};

/// Up to this many bad lines are skipped, whatever their fraction of all lines.
const FEW_BAD_LINES: u64 = 20;

/// A pass of nothing but bad lines would never end. So their fraction is also checked at each
/// multiple of this count, and after this much text without a record.
const CHECKED_BAD_LINES: u64 = 1 << 20;
const CHECKED_BYTES: u64 = 64 << 20;

/// The state that lasts from pass to pass: how far the reader is, and its policy on bad lines.
#[derive(Default)]
pub(super) struct ReadProgress {
    /// How many records and [`BadLines`] entries of the next chunk went into earlier passes.
    pub record: usize,
    pub bad_lines: usize,
    /// How many lines of its file precede the next chunk.
    pub line: u64,
    pub bookmark: Bookmark,
    /// This rank's part of the digest of the current file's records.
    pub digest: u64,
    pub has_digest: bool,
    /// The records and bad lines of all earlier passes.
    pub records: u64,
    pub skipped: u64,
    pub skip_bad_lines: bool,
    pub max_bad_share: f64,
}

pub(super) struct PassBuilder<'a> {
    progress: &'a mut ReadProgress,
    /// The records that this rank has parsed, and their positions in the pass.
    records: Records,
    runs: Vec<Range<usize>>,
    /// Covers all of the pass's records, whichever rank has parsed them.
    index: LineIndex,
    /// The records of the pass so far, and the most that it may have.
    len: usize,
    limit: usize,
    /// The bytes read since the last chunk that had a record.
    bytes_without_record: u64,
}

impl<'a> PassBuilder<'a> {
    pub fn new(
        progress: &'a mut ReadProgress,
        schema: &Arc<Schema>,
        limit: Option<usize>,
        recycled: Option<Records>,
    ) -> Self {
        let records = Records::new(Arc::clone(schema), recycled);
        let limit = limit.unwrap_or(usize::MAX);
        Self {
            progress,
            records,
            runs: Vec::new(),
            index: LineIndex::default(),
            len: 0,
            limit,
            bytes_without_record: 0,
        }
    }

    pub fn remaining(&self) -> usize {
        self.limit - self.len
    }

    /// Appends as much of the chunk as fits the pass, and returns whether that was all of it.
    pub fn append(&mut self, chunk: &mut Chunk) -> Result<bool> {
        if std::mem::take(&mut chunk.origin.starts_file) {
            self.progress.line = 0;
            self.progress.digest = 0;
        }
        let start = self.progress.record;
        let count = self.remaining().min(chunk.records - start);
        let end = start + count;
        let fills_pass = count == self.remaining();
        // A bad line belongs to the pass of the record that follows it.
        for bad_lines in &chunk.bad_lines[self.progress.bad_lines..] {
            if fills_pass && bad_lines.record as usize >= end {
                break;
            }
            self.progress.bad_lines += 1;
            self.reject(chunk, bad_lines)?;
        }
        if self.len + count > Records::MAX_LEN {
            return Err(Error::Exhausted(format!(
                "a pass holds at most {} records; read the files as several passes",
                Records::MAX_LEN
            )));
        }
        let progress = &mut *self.progress;
        self.index.add(self.len, chunk, start, count, progress.line);
        if !chunk.is_remote {
            self.records.append(chunk, start..end)?;
            self.runs.push(self.len..self.len + count);
            if progress.has_digest {
                let widths = self.records.schema.widths();
                let first = progress.bookmark.records;
                progress.digest =
                    progress.digest.wrapping_add(digest(chunk, widths, start..end, first));
            }
        }
        let bytes = std::mem::take(&mut chunk.origin.bytes) as u64;
        self.records.text_bytes += bytes;
        self.bytes_without_record =
            if chunk.records == 0 { self.bytes_without_record + bytes } else { 0 };
        if let garbage @ 1.. = std::mem::take(&mut chunk.origin.garbage_bytes) {
            self.records.skipped.garbage.push((chunk.origin.path.display().to_string(), garbage));
        }
        self.records.skipped.label_values |= chunk.label_values;
        self.len += count;
        progress.record = end;
        progress.bookmark.records += count as u64;
        let is_consumed = end == chunk.records && progress.bad_lines == chunk.bad_lines.len();
        if is_consumed {
            progress.record = 0;
            progress.bad_lines = 0;
            progress.line += u64::from(chunk.lines);
            if chunk.origin.ends_file {
                progress.bookmark =
                    Bookmark { files: progress.bookmark.files + 1, ..Bookmark::default() };
            }
        }
        if self.bytes_without_record > CHECKED_BYTES {
            self.check_bad_share()?;
        }
        Ok(is_consumed)
    }

    pub fn finish(mut self) -> Result<(Records, GlobalPositions)> {
        self.check_bad_share()?;
        self.records.end = self.progress.bookmark;
        self.records.origins.index = Arc::new(self.index);
        self.progress.records += self.len as u64;
        self.progress.skipped += self.records.skipped.count;
        Ok((
            self.records,
            GlobalPositions { runs: self.runs, total: self.len, is_concatenated: false },
        ))
    }

    fn check_bad_share(&self) -> Result<()> {
        let latest = &self.records.skipped;
        let max_share = self.progress.max_bad_share;
        let skipped = self.progress.skipped + latest.count;
        let lines = skipped + self.progress.records + self.len as u64;
        if latest.count == 0
            || skipped <= FEW_BAD_LINES
            || skipped as f64 <= max_share * lines as f64
        {
            return Ok(());
        }
        let example = latest.examples.first().map(|line| format!(". One is {line}"));
        Err(Error::Data(format!(
            "{skipped} of the first {lines} lines are bad, which is more than the --max-bad-share of {max_share}{}",
            example.unwrap_or_default()
        )))
    }

    fn reject(&mut self, chunk: &Chunk, bad_lines: &BadLines) -> Result<()> {
        let before = self.records.skipped.count;
        let after = before + u64::from(bad_lines.count);
        // Check at fixed counts, so that the outcome does not depend on chunk boundaries.
        for round in before / CHECKED_BAD_LINES..after / CHECKED_BAD_LINES {
            self.records.skipped.count = (round + 1) * CHECKED_BAD_LINES - 1;
            self.check_bad_share()?;
        }
        let skipped = &mut self.records.skipped;
        skipped.count = after;
        let Some(error) =
            bad_lines.error.as_ref().filter(|_| skipped.examples.len() < MAX_EXAMPLES)
        else {
            return Ok(());
        };
        let line = BadLine {
            path: chunk.origin.path.to_path_buf(),
            line: self.progress.line + u64::from(bad_lines.line) + 1,
            is_row: chunk.origin.has_rows,
            slot: error.slot.map(|slot| self.records.schema.slots()[slot].name.clone()),
            cause: error.cause.clone(),
        };
        if !self.progress.skip_bad_lines {
            return Err(Error::Line(Box::new(line)));
        }
        skipped.examples.push(line);
        Ok(())
    }
}
