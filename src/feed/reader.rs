//! Turns a list of files into a series of passes, on all threads and in file order.
//!
//! A task takes the next run of lines from the source, parses it, and parks the result. Whichever
//! task finds the output free then moves the parked chunks into it, in order. So reading, parsing
//! and copying overlap, and the file is read once from front to back, which also suits a pipe.
//!
//! A transform is a user's code, so it sees the chunks in order and only on the calling thread.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use super::bookmark::RecordsDigest;
use super::chunk::{Chunk, EXAMPLES, Rejected};
use super::columns::Columns;
use super::criteo::Criteo;
use super::intake::Intake;
use super::{
    Bookmark, CellOptions, CsvOpener, Input, Notation, Records, Schema, SchemaOptions, Slot,
    Transform, Transport,
};
use crate::error::{BadLine, Error, Result, require};
use crate::threads::{Cancel, Pool, lock};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    MultiSlot,
    Criteo,
    Pairs(Notation),
    /// Named columns: CSV, or batches.
    Table,
}

/// The text that a thread parses in one round, which bounds what can pile up behind a slow chunk.
const ROUND_BYTES: usize = 8 << 20;
const ROUND_CHUNKS: usize = 32;

const SKIPPED_AT_ONCE: u64 = 1 << 16;

/// So few bad lines are skipped whatever their share.
const FEW_BAD_LINES: u64 = 20;

#[derive(Clone)]
pub struct ReadOptions {
    pub format: Format,
    /// Criteo's columns are known, so there an empty list means all of them.
    pub slots: Vec<Slot>,
    pub schema: SchemaOptions,
    pub drop_padding: bool,
    pub cells: CellOptions,
    /// In a format of pairs, whether a slot that is not declared is a fault.
    pub has_all_slots: bool,
    pub csv: Option<CsvOpener>,
    pub skip_bad_lines: bool,
    /// The most that may be skipped, of all lines so far.
    pub max_bad_share: f64,
    /// The text that a thread parses at once. With its records it should fit the L2 cache.
    pub chunk_bytes: usize,
    /// The most threads that parse at once.
    pub threads: usize,
    pub transport: Transport,
    pub transform: Option<Transform>,
    /// Where to begin. Only a reader that is given one makes bookmarks that can be checked.
    pub start: Option<Bookmark>,
}

impl ReadOptions {
    pub fn new(format: Format, slots: Vec<Slot>) -> Self {
        Self {
            format,
            slots,
            schema: SchemaOptions::default(),
            drop_padding: true,
            cells: CellOptions::default(),
            has_all_slots: false,
            csv: None,
            skip_bad_lines: false,
            max_bad_share: 1.0,
            chunk_bytes: 256 << 10,
            threads: usize::MAX,
            transport: Transport::default(),
            transform: None,
            start: None,
        }
    }

    pub fn schema(&self) -> Result<Schema> {
        let mut slots = match self.format {
            Format::Criteo if self.slots.is_empty() => Criteo::slots(),
            _ => self.slots.clone(),
        };
        if self.format == Format::Criteo {
            Criteo::mark_integers(&mut slots);
        }
        Schema::new(slots, self.schema.clone())
    }
}

struct Inflow {
    source: Intake,
    chunks_read: u64,
}

#[derive(Default)]
struct Chunks {
    parked: BTreeMap<u64, Chunk>,
    spare: Vec<Chunk>,
    spare_text: Vec<Vec<u8>>,
}

/// How far the output has got.
#[derive(Default)]
struct Position {
    chunk: u64,
    /// Records and bad lines of that chunk that went into earlier passes.
    record: usize,
    rejected: usize,
    /// Lines of its file that come before it.
    line: u64,
    /// Its digest is brought up to date only at the end of a pass.
    bookmark: Bookmark,
    digest: Option<Box<RecordsDigest>>,
    /// The records and bad lines of all earlier passes.
    records: u64,
    skipped: u64,
}

pub struct Reader {
    parsing: Parsing,
    position: Position,
    has_started: bool,
    /// The bookmark to begin at, and its file, until it has been reached.
    start: Option<(Bookmark, PathBuf)>,
    threads: usize,
    chunks_per_round: usize,
}

/// What the tasks share.
struct Parsing {
    schema: Arc<Schema>,
    columns: Option<Columns>,
    skip_bad_lines: bool,
    max_bad_share: f64,
    transform: Option<Transform>,
    input: Mutex<Inflow>,
    chunks: Mutex<Chunks>,
}

impl Reader {
    /// Checks the options. No file is touched before the first [`Self::read`].
    pub fn new(inputs: Vec<Input>, options: ReadOptions) -> Result<Self> {
        require!(options.chunk_bytes > 0, "chunk_bytes must be positive");
        require!(options.threads > 0, "threads must be positive");
        let schema = Arc::new(options.schema()?);
        let has_columns = matches!(options.format, Format::Table | Format::Criteo);
        let files = options.start.map_or(0, |start| start.files);
        let inputs: Vec<_> = inputs.into_iter().skip(files).collect();
        let start = options.start.filter(|start| start.records > 0);
        let start = start.zip(inputs.first().map(|input| input.name.clone()));
        let position = Position {
            bookmark: Bookmark { files, ..Bookmark::default() },
            digest: options.start.map(|_| Box::default()),
            ..Position::default()
        };
        let source = Intake::new(inputs, &schema, &options)?;
        let parsing = Parsing {
            columns: has_columns.then(|| Columns::new(&schema, &options.cells)).transpose()?,
            schema,
            max_bad_share: options.max_bad_share,
            skip_bad_lines: options.skip_bad_lines,
            transform: options.transform,
            input: Mutex::new(Inflow { source, chunks_read: 0 }),
            chunks: Mutex::default(),
        };
        Ok(Self {
            parsing,
            position,
            has_started: false,
            start,
            threads: options.threads,
            chunks_per_round: (ROUND_BYTES / options.chunk_bytes).clamp(1, ROUND_CHUNKS),
        })
    }

    /// The next `limit` records, or all that are left. After an error, discard the reader.
    ///
    /// They go into the memory of `recycled`, which saves clearing fresh pages.
    pub fn read(
        &mut self,
        limit: Option<usize>,
        mut recycled: Option<Records>,
        pool: &Pool,
        cancel: &Cancel,
    ) -> Result<Records> {
        if let Some((start, path)) = self.start.take() {
            // Parsing is the one way to find a record that works for every kind of input.
            let mut left = start.records;
            while left > 0 && self.position.bookmark.files == start.files {
                let count = left.min(SKIPPED_AT_ONCE);
                recycled = Some(self.read_next(Some(count as usize), recycled, pool, cancel)?);
                left -= count;
            }
            if self.position.digest.as_ref().map(|digest| digest.finish()) != Some(start.digest) {
                return Err(Error::Data(format!(
                    "{} has changed in its first {} records, which have been trained on",
                    path.display(),
                    start.records
                )));
            }
        }
        self.read_next(limit, recycled, pool, cancel)
    }

    fn read_next(
        &mut self,
        limit: Option<usize>,
        recycled: Option<Records>,
        pool: &Pool,
        cancel: &Cancel,
    ) -> Result<Records> {
        let parsing = &self.parsing;
        if !std::mem::replace(&mut self.has_started, true) {
            lock(&parsing.input).source.check_files(cancel)?;
        }
        let output = Mutex::new(Output {
            parsing,
            position: &mut self.position,
            records: Records::new(Arc::clone(&parsing.schema), recycled),
            limit: limit.unwrap_or(usize::MAX),
            cancel,
            error: None,
        });
        let threads = self.threads.min(pool.threads());
        // A worker can stand down between tasks, so there are as many as the limit allows.
        let tasks =
            if threads < pool.threads() { threads } else { threads * self.chunks_per_round };
        while lock(&output).drain() && !lock(&parsing.input).source.is_finished() {
            cancel.check()?;
            let wants_more = AtomicBool::new(true);
            pool.run(tasks, |_| {
                for _ in 0..threads * self.chunks_per_round / tasks {
                    if !wants_more.load(Ordering::Relaxed) || cancel.check().is_err() {
                        return;
                    }
                    parsing.parse_next(cancel);
                    if parsing.transform.is_none()
                        && output.try_lock().is_ok_and(|mut output| !output.drain())
                    {
                        wants_more.store(false, Ordering::Relaxed);
                    }
                }
            });
        }
        let mut output = output.into_inner().unwrap_or_else(|poisoned| poisoned.into_inner());
        let Position { bookmark, digest, .. } = &*output.position;
        let digest = digest.as_ref().map_or(0, |digest| digest.finish());
        output.records.end = Bookmark { digest, ..*bookmark };
        output.error.take().map_or_else(|| output.check_bad_share(), Err)?;
        output.position.records += output.records.len() as u64;
        output.position.skipped += output.records.skipped.count;
        Ok(output.records)
    }
}

impl Parsing {
    fn parse_next(&self, cancel: &Cancel) {
        let (mut chunk, mut text) = {
            let mut chunks = lock(&self.chunks);
            (chunks.spare.pop().unwrap_or_default(), chunks.spare_text.pop().unwrap_or_default())
        };
        let (number, piece) = {
            let mut input = lock(&self.input);
            let Some(piece) = input.source.read(&mut text, cancel).transpose() else { return };
            input.chunks_read += 1;
            (input.chunks_read - 1, piece)
        };
        let outcome = piece.and_then(|(origin, piece)| {
            chunk.begin(origin, self.schema.widths(), self.skip_bad_lines);
            piece.parse(&text, self.columns.as_ref(), &mut chunk)
        });
        chunk.failure = outcome.err();
        let mut chunks = lock(&self.chunks);
        chunks.parked.insert(number, chunk);
        chunks.spare_text.push(text);
    }
}

struct Output<'a> {
    parsing: &'a Parsing,
    position: &'a mut Position,
    records: Records,
    limit: usize,
    cancel: &'a Cancel,
    error: Option<Error>,
}

impl Output<'_> {
    /// Takes in the chunks that are next in order, and returns whether it wants more.
    fn drain(&mut self) -> bool {
        while self.error.is_none() && self.records.len() < self.limit {
            let number = self.position.chunk;
            let Some(mut chunk) = lock(&self.parsing.chunks).parked.remove(&number) else {
                return true;
            };
            self.error = self.take_from(&mut chunk).err();
            let mut chunks = lock(&self.parsing.chunks);
            if self.position.chunk == number {
                chunks.parked.insert(number, chunk);
            } else {
                chunks.spare.push(chunk);
            }
        }
        false
    }

    fn take_from(&mut self, chunk: &mut Chunk) -> Result<()> {
        if let Some(error) = chunk.failure.take() {
            return Err(error);
        }
        if let Some(transform) = &self.parsing.transform
            && chunk.records > 0
            && !std::mem::replace(&mut chunk.is_transformed, true)
        {
            self.cancel.check()?;
            chunk.transform(&self.parsing.schema, transform)?;
        }
        if std::mem::take(&mut chunk.origin.starts_file) {
            self.position.line = 0;
            self.position.digest.iter_mut().for_each(|digest| **digest = RecordsDigest::default());
        }
        let start = self.position.record;
        let room = self.limit - self.records.len();
        let end = start + room.min(chunk.records - start);
        let fills_pass = end - start == room;
        // A bad line belongs to the pass of the record that follows it.
        for rejected in &chunk.rejected[self.position.rejected..] {
            if fills_pass && rejected.record as usize >= end {
                break;
            }
            self.position.rejected += 1;
            self.reject(chunk, rejected)?;
        }
        if self.records.len() + (end - start) > Records::MAX_LEN {
            return Err(Error::Exhausted(format!(
                "a pass holds at most {} records; read the files as several passes",
                Records::MAX_LEN
            )));
        }
        self.records.append(chunk, start..end)?;
        self.records.text_bytes += std::mem::take(&mut chunk.origin.bytes) as u64;
        self.position.record = end;
        let position = &mut *self.position;
        position.bookmark.records += (end - start) as u64;
        if let Some(digest) = &mut position.digest {
            digest.add(chunk, self.parsing.schema.widths(), &(start..end));
        }
        if end == chunk.records && position.rejected == chunk.rejected.len() {
            (position.chunk, position.record, position.rejected) = (position.chunk + 1, 0, 0);
            position.line += u64::from(chunk.lines);
            if chunk.origin.ends_file {
                position.bookmark =
                    Bookmark { files: position.bookmark.files + 1, ..Bookmark::default() };
            }
        }
        Ok(())
    }

    fn check_bad_share(&self) -> Result<()> {
        let (latest, most) = (&self.records.skipped, self.parsing.max_bad_share);
        let skipped = self.position.skipped + latest.count;
        let lines = skipped + self.position.records + self.records.len() as u64;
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
        // A pass of nothing but bad lines would never end.
        if (self.records.skipped.count + 1).is_multiple_of(1 << 20) {
            self.check_bad_share()?;
        }
        let skipped = &mut self.records.skipped;
        skipped.count += 1;
        let Some(fault) = rejected.fault.as_ref().filter(|_| skipped.examples.len() < EXAMPLES)
        else {
            return Ok(());
        };
        let line = BadLine {
            path: chunk.origin.path.to_path_buf(),
            line: self.position.line + u64::from(rejected.line) + 1,
            is_row: chunk.origin.has_rows,
            slot: fault.slot.map(|slot| self.parsing.schema.slots()[slot].name.clone()),
            cause: fault.cause.clone(),
        };
        if !self.parsing.skip_bad_lines {
            return Err(Error::Line(Box::new(line)));
        }
        skipped.examples.push(line);
        Ok(())
    }
}
