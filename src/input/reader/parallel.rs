//! Parses on all threads, and keeps the files' order.
//!
//! A task takes the next chunk from the chunker, parses it, and puts it in a reorder buffer.
//! Whichever task finds the pass builder unlocked then appends the buffered chunks, in order. So
//! reading, parsing and copying overlap, and the file is read once from front to back, which also
//! suits a pipe.
//!
//! A transform is a user's code, so it sees the chunks in order and only on the calling thread.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::chunker::Chunker;
use super::pass_builder::PassBuilder;
use crate::error::{Result, require};
use crate::input::formats::columnar::ColumnarParser;
use crate::input::records::chunk::Chunk;
use crate::input::sharding::chunk_order::ChunkOrder;
use crate::input::{Format, Input, ReadOptions, Schema, Transform};
use crate::runtime::{Cancel, Pool, lock};

/// How much text a thread parses in one round, which bounds what can pile up behind a slow chunk.
const ROUND_BYTES: usize = 8 << 20;
const ROUND_CHUNKS: usize = 32;

/// Ranks exchange chunk summaries this often, so that a long parse is not taken for a dead rank.
const REPORT_PERIOD: Duration = Duration::from_secs(1);

struct NumberedChunker {
    chunker: Chunker,
    chunks_read: u64,
}

#[derive(Default)]
struct ChunkBuffers {
    /// The reorder buffer: parsed chunks by sequence number.
    parsed: BTreeMap<u64, Chunk>,
    /// The sequence number of the first chunk that has not been consumed.
    next: u64,
    /// Allocations to reuse.
    spare: Vec<Chunk>,
    spare_text: Vec<Vec<u8>>,
}

/// What the tasks share.
pub(super) struct ParallelParser {
    pub schema: Arc<Schema>,
    columns: Option<ColumnarParser>,
    skip_bad_lines: bool,
    transform: Option<Transform>,
    input: Mutex<NumberedChunker>,
    chunks: Mutex<ChunkBuffers>,
    threads: usize,
    chunks_per_round: usize,
}

impl ParallelParser {
    pub fn new(inputs: Vec<Input>, options: &ReadOptions) -> Result<Self> {
        require!(options.chunk_bytes > 0, "chunk_bytes must be positive");
        require!(options.threads > 0, "threads must be positive");
        let schema = Arc::new(options.schema()?);
        let has_columns = matches!(options.format, Format::Table | Format::Criteo);
        let chunker = Chunker::new(inputs, &schema, options)?;
        Ok(Self {
            columns: has_columns
                .then(|| ColumnarParser::new(&schema, &options.cells))
                .transpose()?,
            schema,
            skip_bad_lines: options.skip_bad_lines,
            transform: options.transform.clone(),
            input: Mutex::new(NumberedChunker { chunker, chunks_read: 0 }),
            chunks: Mutex::default(),
            threads: options.threads,
            chunks_per_round: (ROUND_BYTES / options.chunk_bytes).clamp(1, ROUND_CHUNKS),
        })
    }

    pub fn check_files(&self, cancel: &Cancel) -> Result<()> {
        lock(&self.input).chunker.check_files(cancel)
    }

    /// Parses until the pass is full or the inputs end.
    pub fn fill(&self, builder: &mut PassBuilder<'_>, pool: &Pool, cancel: &Cancel) -> Result<()> {
        let state = Mutex::new((builder, Ok(true)));
        let drain = |(builder, wants_more): &mut (&mut PassBuilder<'_>, Result<bool>)| {
            if matches!(wants_more, Ok(true)) {
                *wants_more = self.drain(builder, cancel);
            }
            matches!(wants_more, Ok(true))
        };
        while drain(&mut lock(&state)) && !self.is_exhausted() {
            cancel.check()?;
            self.parse_round(pool, cancel, || {
                self.transform.is_some()
                    || state.try_lock().map_or(true, |mut state| drain(&mut state))
            });
        }
        state.into_inner().unwrap_or_else(PoisonError::into_inner).1.map(drop)
    }

    /// Appends the chunks that are next in order, and returns whether the pass has room for more.
    fn drain(&self, builder: &mut PassBuilder<'_>, cancel: &Cancel) -> Result<bool> {
        while builder.remaining() > 0 {
            let Some(mut chunk) = self.take_next(cancel)? else { return Ok(true) };
            let is_consumed = builder.append(&mut chunk)?;
            let mut chunks = lock(&self.chunks);
            if is_consumed {
                chunks.spare.push(chunk);
            } else {
                chunks.next -= 1;
                let number = chunks.next;
                chunks.parsed.insert(number, chunk);
            }
        }
        Ok(false)
    }

    /// As [`Self::fill`], with the chunks of all ranks.
    pub fn fill_distributed(
        &self,
        builder: &mut PassBuilder<'_>,
        chunk_order: &mut ChunkOrder,
        ranks: usize,
        pool: &Pool,
        cancel: &Cancel,
    ) -> Result<()> {
        loop {
            while builder.remaining() > 0
                && let Some(chunk) = chunk_order.front()?
            {
                if builder.append(chunk)? {
                    let used = chunk_order.pop();
                    let mut chunks = lock(&self.chunks);
                    let has_room = chunks.spare.len() < pool.threads() * self.chunks_per_round;
                    chunks.spare.extend(used.filter(|_| has_room));
                }
            }
            if builder.remaining() == 0 || chunk_order.is_finished() {
                return Ok(());
            }
            // How far a rank parses ahead does not affect the passes.
            let mut backlog = chunk_order.backlog();
            let mut new_chunks = Vec::new();
            let start = Instant::now();
            // A chunk of only bad lines is reported at once, since it may end the load.
            let mut has_only_bad_lines = false;
            while backlog.is_none_or(|records| records < builder.remaining().div_ceil(ranks))
                && chunk_order.failure.is_none()
                && !has_only_bad_lines
                && !self.is_exhausted()
                && start.elapsed() < REPORT_PERIOD
            {
                cancel.check()?;
                self.parse_round(pool, cancel, || true);
                while let Some(chunk) = self.take_next(cancel).unwrap_or_else(|error| {
                    chunk_order.failure = Some(error);
                    None
                }) {
                    backlog = Some(backlog.unwrap_or(0) + chunk.records_and_bad_lines());
                    has_only_bad_lines |= chunk.records == 0 && !chunk.bad_lines.is_empty();
                    new_chunks.push(chunk);
                }
            }
            cancel.check()?;
            chunk_order.exchange_summaries(new_chunks, self.is_exhausted())?;
        }
    }

    fn is_exhausted(&self) -> bool {
        lock(&self.input).chunker.is_finished()
    }

    /// The next chunk in order, transformed, if it has been parsed.
    fn take_next(&self, cancel: &Cancel) -> Result<Option<Chunk>> {
        let mut chunk = {
            let ChunkBuffers { parsed, next, .. } = &mut *lock(&self.chunks);
            let Some(chunk) = parsed.remove(next) else { return Ok(None) };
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

    /// Parses some chunks on all threads. After each, `should_continue` can end the round.
    fn parse_round(&self, pool: &Pool, cancel: &Cancel, should_continue: impl Fn() -> bool + Sync) {
        let threads = self.threads.min(pool.threads());
        // A worker can leave only between tasks, so make as many tasks as the thread limit allows.
        let tasks =
            if threads < pool.threads() { threads } else { threads * self.chunks_per_round };
        let wants_more = AtomicBool::new(true);
        pool.run(tasks, |_| {
            for _ in 0..threads * self.chunks_per_round / tasks {
                if !wants_more.load(Ordering::Relaxed) || cancel.check().is_err() {
                    return;
                }
                self.parse_next(cancel);
                if !should_continue() {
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
        let (number, raw) = {
            let mut input = lock(&self.input);
            let Some(raw) = input.chunker.read(&mut text, cancel).transpose() else { return };
            input.chunks_read += 1;
            (input.chunks_read - 1, raw)
        };
        let outcome = raw.and_then(|(origin, raw)| {
            chunk.begin(origin, self.schema.widths(), self.skip_bad_lines);
            raw.parse(&text, &self.schema, self.columns.as_ref(), &mut chunk)
        });
        chunk.failure = outcome.err();
        let mut chunks = lock(&self.chunks);
        chunks.parsed.insert(number, chunk);
        chunks.spare_text.push(text);
    }
}
