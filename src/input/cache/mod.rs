//! Parsed records in a temporary file, from which any number of epochs are read, in any order.
//!
//! The input arrives in *blocks*, each as large as a pass. A block's records are divided at random
//! into small *pieces*, and a shuffled pass takes pieces from all over the input. So only a pass is
//! ever in memory, however large the input is.
//!
//! Each rank keeps the records that it has been given. All else is the same on all ranks, and
//! follows from the records' positions in the input, so no epoch depends on the number of ranks.

mod epoch;

pub use epoch::{Epoch, EpochOptions};

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::records::order::permutation;
use super::records::origins::LineIndex;
use super::records::packing::{write_records, write_slice};
use super::sharding::redistribute::{GlobalPositions, redistribute};
use super::{Records, Schema, Skipped};
use crate::distributed::{Op, Ranks};
use crate::error::{Error, Result};
use crate::random;
use crate::runtime::Cancel;

/// A pass is made of about this many pieces, unless their records would be beyond these bounds.
const PIECES_PER_PASS: usize = 1024;
const PIECE_RECORDS: (usize, usize) = (16, 256);
const WRITTEN_BYTES: usize = 1 << 20;

/// Which of a cache's records are meant.
#[derive(Clone, Copy)]
pub enum Part {
    Training,
    HeldOut,
}

/// In the file, a piece is three things: the input positions of its records, which of those this
/// rank has, and these records.
#[derive(Clone)]
struct Piece {
    bytes: Range<u64>,
    /// On all ranks.
    records: usize,
}

#[derive(Clone)]
struct Block {
    /// By [`Part`].
    pieces: [Vec<Piece>; 2],
    skipped: Skipped,
    text_bytes: u64,
}

#[derive(Clone)]
pub struct RecordCache {
    /// It has no name, so that not even a killed process leaves it behind.
    file: Arc<File>,
    folder: PathBuf,
    bytes: u64,
    ranks: Ranks,
    seed: u64,
    held_out_share: f64,
    schema: Option<Arc<Schema>>,
    blocks: Vec<Block>,
    lines: Arc<LineIndex>,
    len: usize,
}

impl RecordCache {
    pub fn new(folder: &Path, held_out_share: f64, seed: u64, ranks: Ranks) -> Result<Self> {
        Ok(Self {
            file: Arc::new(tempfile::tempfile_in(folder).map_err(Error::file(folder))?),
            folder: folder.into(),
            bytes: 0,
            ranks,
            seed: random::mix(seed),
            held_out_share,
            schema: None,
            blocks: Vec::new(),
            lines: Arc::default(),
            len: 0,
        })
    }

    /// Whether it has neither a record nor a skipped line.
    pub fn is_empty(&self) -> bool {
        self.blocks.is_empty()
    }

    /// On all ranks.
    pub fn records(&self, part: Part) -> usize {
        let pieces = self.blocks.iter().flat_map(|block| &block.pieces[part as usize]);
        pieces.map(|piece| piece.records).sum()
    }

    /// Adds this rank's part of the input's next pass. Returns false if that is empty on all ranks.
    pub fn add(&mut self, mut records: Records, cancel: &Cancel) -> Result<bool> {
        let ranks = &self.ranks;
        if !ranks.is_alone() && records.origins.is_as_read() {
            let positions = GlobalPositions::concatenated(&records, ranks)?;
            records = redistribute(&records, &positions, None, None, ranks, cancel)?;
        }
        let len = ranks.all_gather(Op::COUNT_RECORDS, records.len())?.iter().sum();
        if len == 0 && records.skipped.count == 0 {
            return Ok(false);
        }
        let mut own = vec![None; len];
        (0..records.len()).for_each(|record| own[records.origins.position(record)] = Some(record));
        let order = permutation(len, random::draw(!self.seed, self.blocks.len() as u64), cancel)?;
        let (held_out, training): (Vec<_>, Vec<_>) =
            order.into_iter().map(|at| self.len + at as usize).partition(|&at| self.holds_out(at));
        let size = (len / PIECES_PER_PASS).clamp(PIECE_RECORDS.0, PIECE_RECORDS.1);
        let pieces = [
            self.write(&training, size, &records, &own, cancel)?,
            self.write(&held_out, size, &records, &own, cancel)?,
        ];
        Arc::make_mut(&mut self.lines).append(&records.origins.index, self.len);
        self.len += len;
        self.schema = Some(records.schema);
        self.blocks.push(Block {
            pieces,
            skipped: records.skipped,
            text_bytes: records.text_bytes,
        });
        Ok(true)
    }

    fn holds_out(&self, position: usize) -> bool {
        (random::draw(self.seed, position as u64) as f64) < self.held_out_share * u64::MAX as f64
    }

    /// `own` has, for each position in the block, the record if it is this rank's.
    fn write(
        &mut self,
        positions: &[usize],
        piece_size: usize,
        records: &Records,
        own: &[Option<usize>],
        cancel: &Cancel,
    ) -> Result<Vec<Piece>> {
        let mut pieces = Vec::new();
        let mut pending = Vec::new();
        for piece in positions.chunks(piece_size) {
            let found = piece.iter().zip(0u32..);
            let found = found.filter_map(|(position, at)| Some((own[position - self.len]?, at)));
            let (chosen, places): (Vec<_>, Vec<_>) = found.unzip();
            let start = self.bytes + pending.len() as u64;
            write_slice(&mut pending, piece);
            write_slice(&mut pending, &places);
            write_records(&mut pending, records, &chosen)?;
            let bytes = start..self.bytes + pending.len() as u64;
            pieces.push(Piece { bytes, records: piece.len() });
            if pending.len() >= WRITTEN_BYTES {
                cancel.check()?;
                self.flush(&mut pending)?;
            }
        }
        self.flush(&mut pending).map(|()| pieces)
    }

    fn flush(&mut self, pending: &mut Vec<u8>) -> Result<()> {
        (&*self.file).write_all(pending).map_err(Error::file(&self.folder))?;
        self.bytes += pending.len() as u64;
        pending.clear();
        Ok(())
    }
}
