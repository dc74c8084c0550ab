//! One reading of a cache, pass by pass.

use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::{Part, Piece, RecordCache};
use crate::error::{Error, Result};
use crate::input::records::chunk::Chunk;
use crate::input::records::order::permutation;
use crate::input::records::packing::{read_array, read_records};
use crate::input::sharding::redistribute::{GlobalPositions, redistribute};
use crate::input::{PassSource, Records, Schema, Skipped};
use crate::random;
use crate::runtime::{Cancel, Pool};

/// Steps of 1 / φ spread any run of numbers most evenly over a circle.
const GOLDEN_STEP: u64 = 0x9e37_79b9_7f4a_7c15;

#[derive(Clone, Copy)]
pub struct EpochOptions {
    pub part: Part,
    /// Without one, the passes are the blocks, in the order of the input.
    pub seed: Option<u64>,
    /// An earlier epoch has counted the records' shows, and reported the skipped lines.
    pub is_repeat: bool,
    /// It reads only a sample of about this many records, which is the same in every epoch.
    pub max_records: usize,
}

#[derive(Default)]
struct PlannedPass {
    pieces: Vec<Piece>,
    seed: Option<u64>,
    skipped: Skipped,
    text_bytes: u64,
}

pub struct Epoch {
    cache: Arc<RecordCache>,
    schema: Arc<Schema>,
    passes: std::vec::IntoIter<PlannedPass>,
    is_repeat: bool,
}

impl Epoch {
    pub fn new(cache: Arc<RecordCache>, options: EpochOptions, cancel: &Cancel) -> Result<Self> {
        let schema = cache.schema.clone().ok_or_else(|| Error::state("the cache is empty"))?;
        let share = (options.max_records as f64 / cache.records(options.part) as f64).min(1.0);
        let mut passes: Vec<_> = cache.blocks.iter().map(|_| PlannedPass::default()).collect();
        let mut taken = 0.0;
        for (pass, block) in passes.iter_mut().zip(&cache.blocks) {
            let pieces = &block.pieces[options.part as usize];
            let before = taken as usize;
            taken += share * pieces.len() as f64;
            pass.pieces = pieces.iter().take(taken as usize - before).cloned().collect();
            pass.text_bytes = block.text_bytes;
            if matches!(options.part, Part::Training) && !options.is_repeat {
                pass.skipped = block.skipped.clone();
            }
        }
        if let Some(seed) = options.seed {
            mix_blocks(&mut passes, random::mix(seed), cancel)?;
        }
        passes.retain(|pass| !pass.pieces.is_empty() || pass.skipped.count > 0);
        Ok(Self { cache, schema, passes: passes.into_iter(), is_repeat: options.is_repeat })
    }

    pub fn passes_left(&self) -> usize {
        self.passes.len()
    }

    pub fn skip_passes(&mut self, count: usize) {
        self.passes.by_ref().take(count).for_each(drop);
    }

    fn load(&self, piece: &Piece) -> Result<LoadedPiece> {
        let mut words = vec![0u64; (piece.bytes.end - piece.bytes.start) as usize / 8];
        let read =
            self.cache.file.read_exact_at(bytemuck::cast_slice_mut(&mut words), piece.bytes.start);
        read.map_err(Error::file(&self.cache.folder))?;
        let mut message: &[u8] = bytemuck::cast_slice(&words);
        let positions: &[usize] = read_array(&mut message)?;
        let mut records: Vec<_> = positions.iter().map(|&position| (position, None)).collect();
        for (&place, record) in read_array::<u32>(&mut message)?.iter().zip(0..) {
            records[place as usize].1 = Some(record);
        }
        let mut chunk = Chunk::default();
        read_records(&mut message, &mut chunk)?;
        Ok(LoadedPiece { records, chunk })
    }
}

struct LoadedPiece {
    /// Each one's position in the input and, if this rank has it, its number in the chunk.
    records: Vec<(usize, Option<u32>)>,
    chunk: Chunk,
}

impl PassSource for Epoch {
    /// The passes have their sizes already, so there is no use for a limit.
    fn read(
        &mut self,
        _: Option<usize>,
        recycled: Option<Records>,
        pool: &Pool,
        cancel: &Cancel,
    ) -> Result<Records> {
        let pass = self.passes.next().unwrap_or_default();
        let load = |piece: &Piece| cancel.check().and_then(|()| self.load(piece));
        let pieces = pool.map(pass.pieces.iter(), load).collect::<Result<Vec<_>>>()?;
        let mut entries = Vec::new();
        for (piece, number) in pieces.iter().zip(0u32..) {
            entries.extend(piece.records.iter().map(|&(position, own)| (position, number, own)));
        }
        match pass.seed {
            Some(seed) => {
                let order = permutation(entries.len(), seed, cancel)?;
                entries = order.into_iter().map(|at| entries[at as usize]).collect();
            }
            None => entries.sort_unstable_by_key(|entry| entry.0),
        }
        let ranks = &self.cache.ranks;
        let mut records = Records::new(Arc::clone(&self.schema), recycled);
        let mut runs = Vec::new();
        for (at, &(_, piece, own)) in entries.iter().enumerate() {
            cancel.check_at(at)?;
            if let Some(record) = own.map(|record| record as usize) {
                records.append(&pieces[piece as usize].chunk, record..record + 1)?;
                runs.extend((!ranks.is_alone()).then_some(at..at + 1));
            }
        }
        drop(pieces);
        records.skipped = pass.skipped;
        records.text_bytes = pass.text_bytes;
        records.origins.index = Arc::clone(&self.cache.lines);
        records.origins.in_input = Some(entries.iter().map(|entry| entry.0).collect());
        records.origins.is_repeat = self.is_repeat;
        if ranks.is_alone() {
            return Ok(records);
        }
        let positions = GlobalPositions { runs, total: entries.len(), is_concatenated: false };
        redistribute(&records, &positions, None, None, ranks, cancel)
    }
}

/// Deals the pieces out anew, so that each pass gets its share of every stretch of the input.
///
/// A plain shuffle of the pieces would give the passes of a sorted input different click rates.
fn mix_blocks(passes: &mut [PlannedPass], seed: u64, cancel: &Cancel) -> Result<()> {
    let mut timed = Vec::new();
    for (pass, block) in passes.iter_mut().zip(0u64..) {
        let pieces = std::mem::take(&mut pass.pieces);
        let phase = seed.wrapping_add(block.wrapping_mul(GOLDEN_STEP)) as f64 / u64::MAX as f64;
        let turns = permutation(pieces.len(), random::draw(seed, 2 * block), cancel)?;
        let time = |turn: u32| (f64::from(turn) + phase) / turns.len() as f64;
        timed.extend(turns.iter().map(|&turn| time(turn)).zip(pieces));
        pass.seed = Some(random::draw(seed, 2 * block + 1));
    }
    timed.sort_by(|one, other| one.0.total_cmp(&other.0));
    let total = timed.len();
    for (at, (_, piece)) in timed.into_iter().enumerate() {
        passes[at * passes.len() / total].pieces.push(piece);
    }
    Ok(())
}
