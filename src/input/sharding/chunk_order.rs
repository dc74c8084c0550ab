//! Puts the chunks that all ranks have parsed back in file order.
//!
//! Only a summary of each chunk is sent. From those, every rank counts records and lines as one
//! process would, and finds the same pass boundaries and the same bad lines.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::distributed::{Op, Ranks};
use crate::error::{Error, Result};
use crate::input::io::lines::ChunkOrigin;
use crate::input::records::chunk::{BadLines, Chunk, LineOffset};

#[derive(Serialize, Deserialize)]
struct Summary {
    file: usize,
    records: usize,
    lines: u32,
    bad_lines: Vec<BadLines>,
    label_values: u64,
    line_offsets: Vec<LineOffset>,
    is_transformed: bool,
    bytes: usize,
    garbage_bytes: u64,
    starts_file: bool,
    ends_file: bool,
    ends_section: bool,
    has_rows: bool,
}

pub struct ChunkOrder {
    ranks: Ranks,
    paths: Vec<Arc<Path>>,
    /// By rank, the chunks whose summaries have been exchanged, and that have not been consumed.
    queues: Vec<VecDeque<Chunk>>,
    /// By rank, whether it has reported its last chunk.
    is_exhausted: Vec<bool>,
    /// The file of the next chunk, and the rank that has it.
    file: usize,
    next_rank: usize,
    /// The error in reading this rank's next chunk. It is raised once that chunk is next in file
    /// order.
    pub failure: Option<Error>,
}

impl ChunkOrder {
    pub fn new(ranks: Ranks, paths: Vec<Arc<Path>>, file: usize) -> Self {
        let count = ranks.count();
        let queues = (0..count).map(|_| VecDeque::new()).collect();
        Self {
            ranks,
            paths,
            queues,
            is_exhausted: vec![false; count],
            file,
            next_rank: file % count,
            failure: None,
        }
    }

    pub fn is_finished(&self) -> bool {
        self.file >= self.paths.len()
    }

    /// The records and bad lines that this rank has parsed ahead, or `None` if it has no chunk.
    pub fn backlog(&self) -> Option<usize> {
        self.queues[self.ranks.rank()].iter().map(Chunk::records_and_bad_lines).reduce(|a, b| a + b)
    }

    /// The next chunk in file order, if its rank has reported it.
    pub fn front(&mut self) -> Result<Option<&mut Chunk>> {
        let is_finished = self.is_finished();
        match self.queues[self.next_rank].front_mut() {
            _ if is_finished => Ok(None),
            Some(chunk) if chunk.origin.file == self.file => Ok(Some(chunk)),
            None if self.next_rank == self.ranks.rank() && self.failure.is_some() => {
                self.failure.take().map_or(Ok(None), Err)
            }
            None if !self.is_exhausted[self.next_rank] => Ok(None),
            _ => Err(Error::Data(format!(
                "the ranks do not see the same {}, or the file before it; it may still be growing",
                self.paths[self.file].display()
            ))),
        }
    }

    /// Moves past the front chunk, and returns it if it is this rank's.
    pub fn pop(&mut self) -> Option<Chunk> {
        let chunk = self.queues[self.next_rank].pop_front()?;
        self.file += usize::from(chunk.origin.ends_file);
        let next = self.next_rank + usize::from(chunk.origin.ends_section);
        self.next_rank = if chunk.origin.ends_file { self.file } else { next } % self.ranks.count();
        Some(chunk).filter(|chunk| !chunk.is_remote)
    }

    /// All-gathers the summaries of newly parsed chunks.
    pub fn exchange_summaries(&mut self, chunks: Vec<Chunk>, is_exhausted: bool) -> Result<()> {
        let summaries: Vec<_> = chunks.iter().map(Summary::of).collect();
        let gathered = self
            .ranks
            .all_gather(Op::LOAD_CHUNKS, (summaries, is_exhausted && self.failure.is_none()))?;
        for (rank, (summaries, is_exhausted)) in gathered.into_iter().enumerate() {
            self.is_exhausted[rank] = is_exhausted;
            if rank != self.ranks.rank() {
                let remote = summaries.into_iter().map(|summary| summary.into_chunk(&self.paths));
                self.queues[rank].extend(remote);
            }
        }
        self.queues[self.ranks.rank()].extend(chunks);
        Ok(())
    }
}

impl Summary {
    fn of(chunk: &Chunk) -> Self {
        let origin = &chunk.origin;
        Self {
            file: origin.file,
            records: chunk.records,
            lines: chunk.lines,
            bad_lines: chunk.bad_lines.clone(),
            label_values: chunk.label_values,
            line_offsets: chunk.line_offsets.clone(),
            is_transformed: chunk.is_transformed,
            bytes: origin.bytes,
            garbage_bytes: origin.garbage_bytes,
            starts_file: origin.starts_file,
            ends_file: origin.ends_file,
            ends_section: origin.ends_section,
            has_rows: origin.has_rows,
        }
    }

    fn into_chunk(self, paths: &[Arc<Path>]) -> Chunk {
        let Self { file, bytes, starts_file, ends_file, ends_section, has_rows, .. } = self;
        let path = Arc::clone(&paths[file]);
        let mut chunk = Chunk::default();
        chunk.origin = ChunkOrigin {
            path,
            file,
            starts_file,
            ends_file,
            ends_section,
            has_rows,
            bytes,
            is_overlong: false,
            garbage_bytes: self.garbage_bytes,
        };
        chunk.records = self.records;
        chunk.lines = self.lines;
        chunk.bad_lines = self.bad_lines;
        chunk.label_values = self.label_values;
        chunk.line_offsets = self.line_offsets;
        chunk.is_transformed = self.is_transformed;
        chunk.is_remote = true;
        chunk
    }
}
