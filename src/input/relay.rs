//! Puts the chunks that all ranks have parsed back in file order.
//!
//! Only a summary of each chunk travels. So every rank counts records and lines as one process
//! would, and finds the same ends of passes and the same bad lines.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::chunk::{Chunk, Gap, Origin, Rejected};
use crate::distributed::Ranks;
use crate::error::{Error, Result};

#[derive(Serialize, Deserialize)]
struct Summary {
    file: usize,
    records: usize,
    lines: u32,
    rejected: Vec<Rejected>,
    gaps: Vec<Gap>,
    is_transformed: bool,
    bytes: usize,
    garbage_bytes: u64,
    /// Whether it starts its file, ends it, ends a section, and has rows.
    flags: [bool; 4],
}

pub(super) struct Relay {
    ranks: Ranks,
    paths: Vec<Arc<Path>>,
    /// By rank, the chunks that have been announced and not used up.
    queues: Vec<VecDeque<Chunk>>,
    /// By rank, whether it has announced its last.
    is_spent: Vec<bool>,
    /// The file of the next chunk, and the rank that has it.
    file: usize,
    turn: usize,
    /// What came in place of this rank's next chunk. It is raised when that one's turn comes.
    pub failure: Option<Error>,
}

impl Relay {
    pub fn new(ranks: Ranks, paths: Vec<Arc<Path>>, file: usize) -> Self {
        let (count, failure) = (ranks.count(), None);
        let queues = (0..count).map(|_| VecDeque::new()).collect();
        Self {
            ranks,
            paths,
            queues,
            is_spent: vec![false; count],
            file,
            turn: file % count,
            failure,
        }
    }

    pub fn is_finished(&self) -> bool {
        self.file >= self.paths.len()
    }

    /// The records and bad lines that this rank has parsed ahead, or `None` if it has no chunk at all.
    pub fn backlog(&self) -> Option<usize> {
        self.queues[self.ranks.rank()].iter().map(Chunk::records_and_bad_lines).reduce(|a, b| a + b)
    }

    /// The next chunk, if it has been announced.
    pub fn front(&mut self) -> Result<Option<&mut Chunk>> {
        let is_finished = self.is_finished();
        match self.queues[self.turn].front_mut() {
            _ if is_finished => Ok(None),
            Some(chunk) if chunk.origin.file == self.file => Ok(Some(chunk)),
            None if self.turn == self.ranks.rank() && self.failure.is_some() => {
                self.failure.take().map_or(Ok(None), Err)
            }
            None if !self.is_spent[self.turn] => Ok(None),
            _ => Err(Error::Data(format!(
                "the ranks do not see the same {}, or the file before it; it may still be growing",
                self.paths[self.file].display()
            ))),
        }
    }

    /// Moves past the front chunk, and returns it if it is this rank's.
    pub fn pop(&mut self) -> Option<Chunk> {
        let chunk = self.queues[self.turn].pop_front()?;
        self.file += usize::from(chunk.origin.ends_file);
        let next = self.turn + usize::from(chunk.origin.ends_section);
        self.turn = if chunk.origin.ends_file { self.file } else { next } % self.ranks.count();
        Some(chunk).filter(|chunk| !chunk.is_foreign)
    }

    /// Tells all ranks of these chunks, and hears of theirs.
    pub fn announce(&mut self, chunks: Vec<Chunk>, is_spent: bool) -> Result<()> {
        let summaries: Vec<_> = chunks.iter().map(Summary::of).collect();
        let news = self.ranks.gather("a load", (summaries, is_spent && self.failure.is_none()))?;
        for (rank, (summaries, is_spent)) in news.into_iter().enumerate() {
            self.is_spent[rank] = is_spent;
            if rank != self.ranks.rank() {
                let foreign = summaries.into_iter().map(|summary| summary.into_chunk(&self.paths));
                self.queues[rank].extend(foreign);
            }
        }
        self.queues[self.ranks.rank()].extend(chunks);
        Ok(())
    }
}

impl Summary {
    fn of(chunk: &Chunk) -> Self {
        let Origin { file, starts_file, ends_file, ends_section, has_rows, bytes, .. } =
            chunk.origin;
        let (flags, rejected) =
            ([starts_file, ends_file, ends_section, has_rows], chunk.rejected.clone());
        let (records, lines, garbage_bytes) =
            (chunk.records, chunk.lines, chunk.origin.garbage_bytes);
        let (gaps, is_transformed) = (chunk.gaps.clone(), chunk.is_transformed);
        Self { file, records, lines, rejected, gaps, is_transformed, bytes, garbage_bytes, flags }
    }

    fn into_chunk(self, paths: &[Arc<Path>]) -> Chunk {
        let Self { file, bytes, flags: [starts_file, ends_file, ends_section, has_rows], .. } =
            self;
        let (path, mut chunk) = (Arc::clone(&paths[file]), Chunk::default());
        chunk.origin = Origin {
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
        (chunk.records, chunk.lines, chunk.rejected) = (self.records, self.lines, self.rejected);
        (chunk.gaps, chunk.is_transformed, chunk.is_foreign) =
            (self.gaps, self.is_transformed, true);
        chunk
    }
}
