//! Turns a list of files into a series of passes, on all threads and in file order.
//!
//! A task takes the next run of lines from the source, parses it, and parks the result. Whichever
//! task finds the output free then moves the parked chunks into it, in order. So reading, parsing
//! and copying overlap, and the file is read once from front to back, which also suits a pipe.
//!
//! A transform is a user's code, so it sees the chunks in order and only on the calling thread.
//!
//! Ranks that share their inputs each parse a part of them, and then deal the pass's records out.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::chunk::{Chunk, EXAMPLES};
use super::columns::Columns;
use super::criteo::Criteo;
use super::deal::{Standing, deal};
use super::intake::Intake;
use super::output::{Output, Position};
use super::relay::Relay;
use super::{
    Bookmark, CellOptions, CsvOpener, Input, Notation, Records, Schema, SchemaOptions, Slot,
    Transform, Transport,
};
use crate::error::{Error, Result, require};
use crate::ranks::Ranks;
use crate::simd::Simd;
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

/// A rank reports this often, so that a long parse is not taken for a dead rank.
const REPORT_PERIOD: Duration = Duration::from_secs(1);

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
    pub simd: Simd,
    pub transport: Transport,
    pub transform: Option<Transform>,
    /// Where to begin. Only a reader that is given one makes bookmarks that can be checked.
    pub start: Option<Bookmark>,
    pub ranks: Ranks,
    /// Whether all ranks have the same inputs. If not, each reads all of its own.
    pub is_shared: bool,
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
            simd: Simd::fastest(),
            transport: Transport::default(),
            transform: None,
            start: None,
            ranks: Ranks::default(),
            is_shared: true,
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
    /// The number of the first that has not been used up.
    next: u64,
    spare: Vec<Chunk>,
    spare_text: Vec<Vec<u8>>,
}

pub struct Reader {
    parsing: Parsing,
    position: Position,
    has_started: bool,
    /// The bookmark to begin at, and its file, until it has been reached.
    start: Option<(Bookmark, PathBuf)>,
    ranks: Ranks,
    /// Present if other ranks share the inputs.
    relay: Option<Relay>,
    /// The memory that the latest pass was parsed into, before it was dealt.
    spare: Option<Records>,
}

/// What the tasks share.
struct Parsing {
    schema: Arc<Schema>,
    columns: Option<Columns>,
    skip_bad_lines: bool,
    transform: Option<Transform>,
    input: Mutex<Inflow>,
    chunks: Mutex<Chunks>,
    threads: usize,
    chunks_per_round: usize,
}

impl Reader {
    /// Checks the options. No file is touched before the first [`Self::read`].
    pub fn new(inputs: Vec<Input>, options: ReadOptions) -> Result<Self> {
        require!(options.chunk_bytes > 0, "chunk_bytes must be positive");
        require!(options.threads > 0, "threads must be positive");
        let schema = Arc::new(options.schema()?);
        let has_columns = matches!(options.format, Format::Table | Format::Criteo);
        let files = options.start.map_or(0, |start| start.files);
        let relay = (options.is_shared && !options.ranks.is_alone()).then(|| {
            let paths = inputs.iter().map(|input| input.name.as_path().into()).collect();
            Relay::new(options.ranks.clone(), paths, files)
        });
        let inputs: Vec<_> = inputs.into_iter().skip(files).collect();
        let start = options.start.filter(|start| start.records > 0);
        let start = start.zip(inputs.first().map(|input| input.name.clone()));
        let position = Position {
            bookmark: Bookmark { files, ..Bookmark::default() },
            has_digest: options.start.is_some(),
            skip_bad_lines: options.skip_bad_lines,
            max_bad_share: options.max_bad_share,
            ..Position::default()
        };
        let source = Intake::new(inputs, &schema, &options)?;
        let parsing = Parsing {
            columns: has_columns.then(|| Columns::new(&schema, &options.cells)).transpose()?,
            schema,
            skip_bad_lines: options.skip_bad_lines,
            transform: options.transform,
            input: Mutex::new(Inflow { source, chunks_read: 0 }),
            chunks: Mutex::default(),
            threads: options.threads,
            chunks_per_round: (ROUND_BYTES / options.chunk_bytes).clamp(1, ROUND_CHUNKS),
        };
        let (ranks, spare) = (options.ranks, None);
        Ok(Self { parsing, position, has_started: false, start, ranks, relay, spare })
    }

    /// This rank's part of the next `limit` records, or of all that are left. After an error,
    /// discard the reader.
    ///
    /// They go into the memory of `recycled`, which saves clearing fresh pages.
    pub fn read(
        &mut self,
        limit: Option<usize>,
        recycled: Option<Records>,
        pool: &Pool,
        cancel: &Cancel,
    ) -> Result<Records> {
        self.go_to_start(pool, cancel)?;
        if self.ranks.is_alone() {
            return Ok(self.parse(limit, recycled, pool, cancel)?.0);
        }
        let (spare, ranks) = (self.spare.take(), self.ranks.clone());
        let (parsed, standing) = if self.relay.is_some() {
            self.parse(limit, spare, pool, cancel)?
        } else {
            let limit = limit.map(|limit| limit.div_ceil(ranks.count()));
            let (mut parsed, _) = self.parse(limit, spare, pool, cancel)?;
            add_up_reports(&mut parsed, &ranks)?;
            if !parsed.schema.prefix().logkey {
                self.spare = recycled;
                return Ok(parsed);
            }
            let standing = Standing::by_rank(&parsed, &ranks)?;
            (parsed, standing)
        };
        let dealt = deal(&parsed, &standing, None, recycled, &ranks, cancel)?;
        self.spare = limit.map(|_| parsed);
        Ok(dealt)
    }

    /// Parsing is the one way to find a record that works for every kind of input.
    fn go_to_start(&mut self, pool: &Pool, cancel: &Cancel) -> Result<()> {
        let Some((start, path)) = self.start.take() else { return Ok(()) };
        let (mut left, mut skipped) = (start.records, None);
        while left > 0 && self.position.bookmark.files == start.files {
            let count = left.min(SKIPPED_AT_ONCE);
            skipped = Some(self.parse(Some(count as usize), skipped, pool, cancel)?.0);
            left -= count;
        }
        let digest = self.digest(self.position.digest)?;
        if digest != start.digest {
            return Err(Error::Data(format!(
                "{} has changed in its first {} records, which have been trained on",
                path.display(),
                start.records
            )));
        }
        Ok(())
    }

    fn digest(&self, own: u64) -> Result<u64> {
        match self.relay {
            Some(_) if self.position.has_digest => {
                Ok(self.ranks.gather("a digest", own)?.into_iter().fold(0, u64::wrapping_add))
            }
            _ => Ok(own),
        }
    }

    fn parse(
        &mut self,
        limit: Option<usize>,
        recycled: Option<Records>,
        pool: &Pool,
        cancel: &Cancel,
    ) -> Result<(Records, Standing)> {
        let parsing = &self.parsing;
        if !std::mem::replace(&mut self.has_started, true) {
            lock(&parsing.input).source.check_files(cancel)?;
        }
        let mut output = Output::new(&mut self.position, &parsing.schema, limit, recycled);
        match &mut self.relay {
            Some(relay) => {
                parsing.fill_together(&mut output, relay, self.ranks.count(), pool, cancel)?
            }
            None => parsing.fill(&mut output, pool, cancel)?,
        }
        let (mut records, standing) = output.finish()?;
        records.end.digest = self.digest(self.position.digest)?;
        Ok((records, standing))
    }
}

/// Makes the figures of a rank's own inputs those of all ranks.
fn add_up_reports(records: &mut Records, ranks: &Ranks) -> Result<()> {
    let mut own = std::mem::take(&mut records.skipped);
    // A path that is not UTF-8 could not be sent.
    own.examples.iter_mut().for_each(|line| line.path = line.path.display().to_string().into());
    for (skipped, bytes) in
        ranks.gather("a load", (own, std::mem::take(&mut records.text_bytes)))?
    {
        records.text_bytes += bytes;
        records.skipped.count += skipped.count;
        records.skipped.examples.extend(skipped.examples);
    }
    records.skipped.examples.truncate(EXAMPLES);
    Ok(())
}

impl Parsing {
    fn fill(&self, output: &mut Output<'_>, pool: &Pool, cancel: &Cancel) -> Result<()> {
        let state = Mutex::new((output, Ok(true)));
        let drain = |(output, wants_more): &mut (&mut Output<'_>, Result<bool>)| {
            if matches!(wants_more, Ok(true)) {
                *wants_more = self.drain(output, cancel);
            }
            matches!(wants_more, Ok(true))
        };
        while drain(&mut lock(&state)) && !self.is_spent() {
            cancel.check()?;
            self.parse_round(pool, cancel, || {
                self.transform.is_some()
                    || state.try_lock().map_or(true, |mut state| drain(&mut state))
            });
        }
        state.into_inner().unwrap_or_else(PoisonError::into_inner).1.map(drop)
    }

    /// Takes in the chunks that are next in order, and returns whether it wants more.
    fn drain(&self, output: &mut Output<'_>, cancel: &Cancel) -> Result<bool> {
        while output.room() > 0 {
            let Some(mut chunk) = self.unpark(cancel)? else { return Ok(true) };
            let (is_used_up, mut chunks) = (output.take_from(&mut chunk)?, lock(&self.chunks));
            if is_used_up {
                chunks.spare.push(chunk);
            } else {
                chunks.next -= 1;
                let number = chunks.next;
                chunks.parked.insert(number, chunk);
            }
        }
        Ok(false)
    }

    fn fill_together(
        &self,
        output: &mut Output<'_>,
        relay: &mut Relay,
        ranks: usize,
        pool: &Pool,
        cancel: &Cancel,
    ) -> Result<()> {
        loop {
            while output.room() > 0
                && let Some(chunk) = relay.front()?
            {
                if output.take_from(chunk)? {
                    let (used, mut chunks) = (relay.pop(), lock(&self.chunks));
                    let has_room = chunks.spare.len() < pool.threads() * self.chunks_per_round;
                    chunks.spare.extend(used.filter(|_| has_room));
                }
            }
            if output.room() == 0 || relay.is_finished() {
                return Ok(());
            }
            // However far a rank gets, the passes are the same.
            let (mut backlog, mut fresh, start) = (relay.backlog(), Vec::new(), Instant::now());
            while backlog.is_none_or(|records| records < output.room().div_ceil(ranks))
                && relay.failure.is_none()
                && !self.is_spent()
                && start.elapsed() < REPORT_PERIOD
            {
                cancel.check()?;
                self.parse_round(pool, cancel, || true);
                while let Some(chunk) = self.unpark(cancel).unwrap_or_else(|error| {
                    relay.failure = Some(error);
                    None
                }) {
                    backlog = Some(backlog.unwrap_or(0) + chunk.records);
                    fresh.push(chunk);
                }
            }
            cancel.check()?;
            relay.announce(fresh, self.is_spent())?;
        }
    }

    fn is_spent(&self) -> bool {
        lock(&self.input).source.is_finished()
    }

    /// The next chunk in order, transformed, if it has been parsed.
    fn unpark(&self, cancel: &Cancel) -> Result<Option<Chunk>> {
        let mut chunk = {
            let Chunks { parked, next, .. } = &mut *lock(&self.chunks);
            let Some(chunk) = parked.remove(next) else { return Ok(None) };
            *next += 1;
            chunk
        };
        chunk.failure.take().map_or(Ok(()), Err)?;
        if let Some(transform) = &self.transform
            && chunk.records > 0
            && !std::mem::replace(&mut chunk.is_transformed, true)
        {
            cancel.check()?;
            chunk.transform(&self.schema, transform)?;
        }
        Ok(Some(chunk))
    }

    /// Parses some chunks on all threads. After each, `goes_on` can end the round.
    fn parse_round(&self, pool: &Pool, cancel: &Cancel, goes_on: impl Fn() -> bool + Sync) {
        let threads = self.threads.min(pool.threads());
        // A worker can stand down between tasks, so there are as many as the limit allows.
        let tasks =
            if threads < pool.threads() { threads } else { threads * self.chunks_per_round };
        let wants_more = AtomicBool::new(true);
        pool.run(tasks, |_| {
            for _ in 0..threads * self.chunks_per_round / tasks {
                if !wants_more.load(Ordering::Relaxed) || cancel.check().is_err() {
                    return;
                }
                self.parse_next(cancel);
                if !goes_on() {
                    wants_more.store(false, Ordering::Relaxed);
                }
            }
        });
    }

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
