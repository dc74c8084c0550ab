//! The file and line of each record of a pass, so that a training error can name its record.
//!
//! Consecutive lines are run-length encoded, so this takes a few entries per file.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::chunk::Chunk;
use crate::distributed::{Op, Ranks};
use crate::error::Result;

/// Where a record was read.
pub struct Location<'a> {
    pub path: &'a Path,
    /// Counted from 1. A record that a hook returned has none.
    pub line: Option<u64>,
    /// It is a row of a table, which has no lines.
    pub is_row: bool,
}

/// Records on consecutive lines of one file, up to the next run's first.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct LineRun {
    position: usize,
    file: usize,
    line: Option<u64>,
}

/// Maps a record's position in the pass, as it was read, to its file and line.
#[derive(Clone, Default)]
pub struct LineIndex {
    /// Each file's path, and whether it is a table, with rows in place of lines.
    files: Vec<(PathBuf, bool)>,
    runs: Vec<LineRun>,
}

impl LineIndex {
    /// Adds `count` of the chunk's records from `start` on. `lines_before` counts the lines of the
    /// file that precede the chunk.
    pub fn add(
        &mut self,
        position: usize,
        chunk: &Chunk,
        start: usize,
        count: usize,
        lines_before: u64,
    ) {
        if count == 0 {
            return;
        }
        let origin = &chunk.origin;
        if self.files.last().is_none_or(|(path, _)| path.as_os_str() != origin.path.as_os_str()) {
            self.files.push((origin.path.to_path_buf(), origin.has_rows));
        }
        let file = self.files.len() - 1;
        if chunk.is_transformed {
            return self.push(LineRun { position, file, line: None });
        }
        let (passed, later) = chunk
            .line_offsets
            .split_at(chunk.line_offsets.partition_point(|offset| offset.record as usize <= start));
        let later = later.iter().map(|offset| (offset.record as usize, offset.lines));
        let first = (start, passed.last().map_or(0, |offset| offset.lines));
        for (record, extra) in
            [first].into_iter().chain(later).take_while(|(record, _)| *record < start + count)
        {
            let line = Some(lines_before + record as u64 + u64::from(extra) + 1);
            self.push(LineRun { position: position + record - start, file, line });
        }
    }

    fn push(&mut self, run: LineRun) {
        let continues =
            |last: &LineRun| last.file == run.file && last.line_at(run.position) == run.line;
        if !self.runs.last().is_some_and(continues) {
            self.runs.push(run);
        }
    }

    /// Adds the index of records that begin at `start`.
    pub fn append(&mut self, other: &Self, start: usize) {
        let known = self.files.len();
        let shift = |run: &LineRun| LineRun {
            position: start + run.position,
            file: known + run.file,
            ..*run
        };
        self.runs.extend(other.runs.iter().map(shift));
        self.files.extend_from_slice(&other.files);
    }

    /// Merges the indexes of ranks that read separate inputs. This rank's records begin at `start`.
    pub fn join(&self, start: usize, ranks: &Ranks) -> Result<Self> {
        // A path that is not UTF-8 could not be sent.
        let files = self.files.iter().map(|(path, rows)| (path.display().to_string(), *rows));
        let own = (start, files.collect::<Vec<_>>(), self.runs.clone());
        let mut all = Self::default();
        for (start, files, runs) in ranks.all_gather(Op::LOAD_ORIGINS, own)? {
            let files = files.into_iter().map(|(path, rows)| (path.into(), rows)).collect();
            all.append(&Self { files, runs }, start);
        }
        Ok(all)
    }
}

impl LineRun {
    fn line_at(&self, position: usize) -> Option<u64> {
        self.line.map(|line| line + (position - self.position) as u64)
    }
}

/// Maps a rank's records to their positions in the [`LineIndex`].
#[derive(Clone, Default)]
pub enum Positions {
    /// They have not left the rank that read them.
    #[default]
    AsRead,
    /// They were assigned to the ranks round-robin.
    RoundRobin {
        rank: usize,
        ranks: usize,
    },
    Listed(Arc<Vec<usize>>),
}

#[derive(Clone, Default)]
pub struct Origins {
    pub(in crate::input) index: Arc<LineIndex>,
    pub(in crate::input) positions: Positions,
    /// For a pass from a cache, whose index is of the whole input: where each position is in that.
    pub(in crate::input) in_input: Option<Arc<[usize]>>,
    /// An earlier epoch has had these records, and has counted their shows and clicks.
    pub is_repeat: bool,
}

impl Origins {
    /// `None` for records that were not read from any input.
    pub fn locate(&self, record: usize) -> Option<Location<'_>> {
        let position = self.position(record);
        let position = self.in_input.as_ref().map_or(position, |in_input| in_input[position]);
        let LineIndex { files, runs } = &*self.index;
        let run = runs[..runs.partition_point(|run| run.position <= position)].last()?;
        let (path, is_row) = files.get(run.file)?;
        Some(Location { path, line: run.line_at(position), is_row: *is_row })
    }

    /// If so, and there are other ranks, each counts its positions from 0.
    pub fn is_as_read(&self) -> bool {
        matches!(self.positions, Positions::AsRead)
    }

    /// Where the record stood in the pass as it was read.
    pub fn position(&self, record: usize) -> usize {
        match &self.positions {
            Positions::AsRead => record,
            Positions::RoundRobin { rank, ranks } => record * ranks + rank,
            Positions::Listed(positions) => positions[record],
        }
    }
}
