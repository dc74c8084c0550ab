//! Parses on all threads, and keeps the files' order.
//!
//! A task takes the next run of lines from the source, parses it, and parks the result. Whichever
//! task finds the output free then moves the parked chunks into it, in order. So reading, parsing
//! and copying overlap, and the file is read once from front to back, which also suits a pipe.
//!
//! A transform is a user's code, so it sees the chunks in order and only on the calling thread.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::chunk::Chunk;
use super::columns::Columns;
use super::intake::Intake;
use super::output::Output;
use super::relay::Relay;
use super::{Format, Input, ReadOptions, Schema, Transform};
use crate::error::{Result, require};
use crate::runtime::{Cancel, Pool, lock};

/// The text that a thread parses in one round, which bounds what can pile up behind a slow chunk.
const ROUND_BYTES: usize = 8 << 20;
const ROUND_CHUNKS: usize = 32;

/// A rank reports this often, so that a long parse is not taken for a dead rank.
const REPORT_PERIOD: Duration = Duration::from_secs(1);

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

/// What the tasks share.
pub(super) struct Parsing {
    pub schema: Arc<Schema>,
    columns: Option<Columns>,
    skip_bad_lines: bool,
    transform: Option<Transform>,
    input: Mutex<Inflow>,
    chunks: Mutex<Chunks>,
    threads: usize,
    chunks_per_round: usize,
}

impl Parsing {
    pub fn new(inputs: Vec<Input>, options: &ReadOptions) -> Result<Self> {
        require!(options.chunk_bytes > 0, "chunk_bytes must be positive");
        require!(options.threads > 0, "threads must be positive");
        let schema = Arc::new(options.schema()?);
        let has_columns = matches!(options.format, Format::Table | Format::Criteo);
        let source = Intake::new(inputs, &schema, options)?;
        Ok(Self {
            columns: has_columns.then(|| Columns::new(&schema, &options.cells)).transpose()?,
            schema,
            skip_bad_lines: options.skip_bad_lines,
            transform: options.transform.clone(),
            input: Mutex::new(Inflow { source, chunks_read: 0 }),
            chunks: Mutex::default(),
            threads: options.threads,
            chunks_per_round: (ROUND_BYTES / options.chunk_bytes).clamp(1, ROUND_CHUNKS),
        })
    }

    pub fn check_files(&self, cancel: &Cancel) -> Result<()> {
        lock(&self.input).source.check_files(cancel)
    }

    pub fn fill(&self, output: &mut Output<'_>, pool: &Pool, cancel: &Cancel) -> Result<()> {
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

    /// As [`Self::fill`], with the chunks of all ranks.
    pub fn fill_together(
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
            // These are reported at once, since they may end the load.
            let mut has_only_bad_lines = false;
            while backlog.is_none_or(|records| records < output.room().div_ceil(ranks))
                && relay.failure.is_none()
                && !has_only_bad_lines
                && !self.is_spent()
                && start.elapsed() < REPORT_PERIOD
            {
                cancel.check()?;
                self.parse_round(pool, cancel, || true);
                while let Some(chunk) = self.unpark(cancel).unwrap_or_else(|error| {
                    relay.failure = Some(error);
                    None
                }) {
                    backlog = Some(backlog.unwrap_or(0) + chunk.records_and_bad_lines());
                    has_only_bad_lines |= chunk.records == 0 && !chunk.rejected.is_empty();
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
