//! One table of a served model: a map from key to a row that has only what a pull reads.
//!
//! It has no locks, since a writer borrows all of it. Memory is taken only by
//! [`ServingRows::reserve`], so that a caller can make many edits that cannot fail.

use std::sync::Arc;

use super::ExportFormat;
use super::arena::{Arena, ArenaView, ZERO_ROW};
use crate::error::{Result, require};
use crate::runtime::{Cancel, Runtime};
use crate::simd::{Intent, Kernel, Lanes, ROW_BURST, burst_ahead, prefetch_span};
use crate::storage::{ExportDtype, random_token};
use crate::table::PULLED_SCALARS;
use crate::table::store::index::{Hasher, Index, NO_ROW};
use crate::table::store::lookup::IndexLookup;

/// Keys in one task of a pull. Threads that write near each other wait for the same new pages.
/// A ranking request's keys are one task: waking a thread would cost more than it saves.
const MIN_GRAIN: usize = 16_384;
const MAX_GRAIN: usize = 32_768;

/// Records whose keys are looked up together.
const CHUNK: usize = 1024;

/// What an index stores for a key: its row's number, and in the lowest bit its arena's.
#[derive(Clone, Copy)]
struct Place(u32);

impl Place {
    fn new(arena: usize, row: u32) -> Self {
        Self(row << 1 | arena as u32)
    }

    /// An absent key reads a row of zeros.
    #[inline(always)]
    fn or_zeros(entry: u32) -> Self {
        Self(if entry == NO_ROW { ZERO_ROW } else { entry })
    }

    #[inline(always)]
    fn arena(self) -> usize {
        self.0 as usize & 1
    }

    #[inline(always)]
    fn row(self) -> u32 {
        self.0 >> 1
    }
}

/// The most that some edits will add.
pub struct Growth {
    keys_by_shard: Vec<usize>,
    rows_by_arena: [usize; 2],
}

pub struct ServingRows {
    runtime: Arc<Runtime>,
    hasher: Hasher,
    /// A power of two of them, so that growth is parallel, and copies only a part at a time.
    shards: Vec<Index>,
    /// Of the keys without a vector, and with one.
    arenas: [Arena; 2],
}

impl ServingRows {
    /// `format` is that of the keys with a vector.
    pub fn new(format: ExportFormat, runtime: &Arc<Runtime>) -> Result<Self> {
        let hasher = Hasher { salt: random_token() };
        let shards = (4 * runtime.pool().threads()).next_power_of_two().clamp(8, 256);
        Ok(Self {
            runtime: Arc::clone(runtime),
            hasher,
            shards: (0..shards).map(|_| Index::new(hasher)).collect::<Result<_>>()?,
            arenas: [Arena::new(format.without_vector())?, Arena::new(format)?],
        })
    }

    /// That of the keys with a vector.
    pub fn format(&self) -> ExportFormat {
        self.arenas[1].format
    }

    pub fn key_count(&self) -> u64 {
        self.shards.iter().map(|shard| shard.len() as u64).sum()
    }

    /// Writes one pulled row per key; zeros for a key that does not exist.
    pub fn pull(&self, keys: &[u64], out: &mut [f32], cancel: &Cancel) -> Result<()> {
        let width = PULLED_SCALARS + self.format().width();
        require!(out.len() == keys.len() * width, "out must have shape ({}, {width})", keys.len());
        let grain = keys.len().div_ceil(self.runtime.pool().threads()).clamp(MIN_GRAIN, MAX_GRAIN);
        let tasks = keys.chunks(grain).zip(out.chunks_mut(grain * width));
        self.runtime.pool().try_for_each(tasks, |(keys, out)| {
            cancel.check()?;
            let mut entries = vec![0; keys.len()];
            self.look_up(keys, &mut entries);
            let arenas = self.arenas.each_ref().map(Arena::view);
            let gather = Gather { format: self.format(), arenas, entries: &entries, out };
            self.runtime.simd().run(gather);
            Ok(())
        })
    }

    /// Looks at every key.
    pub fn find_keys(&self, is_wanted: impl Fn(u64) -> bool + Sync) -> Vec<u64> {
        let of_shard = |shard: &Index| -> Vec<u64> {
            shard.entries().map(|(key, _)| key).filter(|&key| is_wanted(key)).collect()
        };
        self.runtime.pool().map(&self.shards, of_shard).flatten().collect()
    }

    pub fn no_growth(&self) -> Growth {
        Growth { keys_by_shard: vec![0; self.shards.len()], rows_by_arena: [0; 2] }
    }

    /// Adds what a put of these records would need. A key that an earlier edit removes needs
    /// nothing more: it takes back what it gave up.
    pub fn plan_put(&self, format: ExportFormat, records: &[u8], growth: &mut Growth) {
        let arena = usize::from(format.has_vector());
        for chunk in records.chunks(CHUNK * format.record_bytes()) {
            let found = self.look_up_records(format, chunk);
            for (&key, &entry) in found.keys().iter().zip(found.entries()) {
                growth.keys_by_shard[self.shard_of(key)] += usize::from(entry == NO_ROW);
                growth.rows_by_arena[arena] += usize::from(!is_in(arena, entry));
            }
        }
    }

    /// No reader can notice it, whether it succeeds or not.
    pub fn reserve(&mut self, growth: &Growth) -> Result<()> {
        for (arena, &rows) in self.arenas.iter_mut().zip(&growth.rows_by_arena) {
            arena.reserve(rows)?;
        }
        let shards = self.shards.iter_mut().zip(&growth.keys_by_shard);
        self.runtime.pool().try_for_each(shards, |(shard, &keys)| shard.reserve(keys))
    }

    /// Grows the index once for about that many keys.
    pub fn reserve_index(&mut self, keys: usize) -> Result<()> {
        let mean = keys / self.shards.len();
        // Four standard deviations above the mean.
        let keys_by_shard = vec![mean + 4 * mean.isqrt(); self.shards.len()];
        self.reserve(&Growth { keys_by_shard, rows_by_arena: [0; 2] })
    }

    /// [`Self::put`], for a table that may be left half filled.
    pub fn reserve_and_put(&mut self, format: ExportFormat, records: &[u8]) -> Result<()> {
        let count = records.len() / format.record_bytes();
        self.arenas[usize::from(format.has_vector())].reserve(count)?;
        self.put(format, records)
    }

    /// Makes each record its key's row. Of two with one key, the later wins. Its rows must have
    /// been reserved, and if its keys have been too, it cannot fail.
    pub fn put(&mut self, format: ExportFormat, records: &[u8]) -> Result<()> {
        let arena = usize::from(format.has_vector());
        let size = format.record_bytes();
        for chunk in records.chunks(CHUNK * size) {
            let mut found = self.look_up_records(format, chunk);
            for (&key, entry) in found.keys.iter().zip(&mut found.entries).take(found.len) {
                if !is_in(arena, *entry) {
                    *entry = self.move_to(arena, key)?;
                }
            }
            let entries = found.entries();
            for (position, record) in chunk.chunks_exact(size).enumerate() {
                if position % ROW_BURST == 0 {
                    let arenas = self.arenas.each_ref().map(Arena::view);
                    prefetch_ahead(Intent::Write, &arenas, position, entries);
                }
                let row = self.arenas[arena].row_mut(Place(entries[position]).row());
                format.copy_to_row(record, row);
            }
        }
        Ok(())
    }

    pub fn remove(&mut self, keys: &[u64]) {
        for keys in keys.chunks(CHUNK) {
            // This also brings their buckets into the cache.
            let mut entries = [NO_ROW; CHUNK];
            self.look_up(keys, &mut entries[..keys.len()]);
            for (&key, _) in keys.iter().zip(entries).filter(|&(_, entry)| entry != NO_ROW) {
                self.remove_one(key);
            }
        }
    }

    /// Multiplies every row's show and click by each rate in turn.
    pub fn decay(&mut self, rates: &[f64]) {
        if !rates.is_empty() {
            self.arenas.iter_mut().for_each(|arena| arena.decay(rates, self.runtime.pool()));
        }
    }

    /// Gives the key a row in that arena, in place of any that it has in the other.
    #[inline]
    fn move_to(&mut self, arena: usize, key: u64) -> Result<u32> {
        let shard = self.shard_of(key);
        loop {
            let allocate = || Ok(Place::new(arena, self.arenas[arena].allocate()).0);
            let entry = self.shards[shard].find_or_insert::<f32>(key, allocate)?;
            if is_in(arena, entry) {
                return Ok(entry);
            }
            self.remove_one(key);
        }
    }

    fn remove_one(&mut self, key: u64) {
        let shard = self.shard_of(key);
        if let Some(place) = self.shards[shard].remove(key).map(Place) {
            self.arenas[place.arena()].free(place.row());
        }
    }

    fn shard_of(&self, key: u64) -> usize {
        self.hasher.hash(key) as usize & (self.shards.len() - 1)
    }

    fn look_up(&self, keys: &[u64], entries: &mut [u32]) {
        let indexes = &self.shards.iter().map(Index::buckets).collect::<Vec<_>>();
        let missing: fn(usize) = drop;
        let lookup = IndexLookup { indexes, hasher: self.hasher, keys, rows: entries, missing };
        self.runtime.simd().run(lookup);
    }

    /// Of at most [`CHUNK`] records.
    fn look_up_records(&self, format: ExportFormat, records: &[u8]) -> FoundChunk {
        let records = records.chunks_exact(format.record_bytes());
        let len = records.len();
        let mut found = FoundChunk { keys: [0; CHUNK], entries: [NO_ROW; CHUNK], len };
        for (key, record) in found.keys.iter_mut().zip(records) {
            *key = ExportFormat::key_of(record);
        }
        self.look_up(&found.keys[..len], &mut found.entries[..len]);
        found
    }
}

/// Some keys, and what the index has for them. It lives on the stack, so an edit allocates nothing.
struct FoundChunk {
    keys: [u64; CHUNK],
    entries: [u32; CHUNK],
    len: usize,
}

impl FoundChunk {
    fn keys(&self) -> &[u64] {
        &self.keys[..self.len]
    }

    fn entries(&self) -> &[u32] {
        &self.entries[..self.len]
    }
}

fn is_in(arena: usize, entry: u32) -> bool {
    entry != NO_ROW && Place(entry).arena() == arena
}

/// Prefetches for a loop over these entries: call it at the start of each burst.
#[inline(always)]
fn prefetch_ahead(intent: Intent, arenas: &[ArenaView<'_>; 2], start: usize, entries: &[u32]) {
    for &entry in &entries[burst_ahead(start, ROW_BURST, 3 * ROW_BURST, entries.len())] {
        let place = Place::or_zeros(entry);
        let row = arenas[place.arena()].row(place.row());
        prefetch_span(intent, row.as_ptr(), size_of_val(row));
    }
}

/// Widens the rows of some index entries into pulled rows.
struct Gather<'a> {
    format: ExportFormat,
    arenas: [ArenaView<'a>; 2],
    entries: &'a [u32],
    out: &'a mut [f32],
}

impl Gather<'_> {
    /// Given a constant `dtype`, the loop has no branch on it.
    #[inline(always)]
    fn run_as<V: Lanes>(self, dtype: ExportDtype) {
        let Self { arenas, entries, out, .. } = self;
        let format = ExportFormat { dtype, ..self.format };
        let pulled_rows = out.chunks_exact_mut(PULLED_SCALARS + format.width());
        for (position, (pulled, &entry)) in pulled_rows.zip(entries).enumerate() {
            if position % ROW_BURST == 0 {
                prefetch_ahead(Intent::Read, &arenas, position, entries);
            }
            let place = Place::or_zeros(entry);
            let (scalars, vector) = pulled.split_at_mut(PULLED_SCALARS);
            scalars.copy_from_slice(&format.scalars(arenas[place.arena()].row(place.row())));
            if !vector.is_empty() {
                // A key without a vector reads that of row 0, with no branch to mispredict.
                let row = arenas[1].row(place.row() * place.arena() as u32);
                format.widen_vector::<V>(row, vector);
            }
        }
    }
}

impl Kernel for Gather<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Lanes>(self) {
        match self.format.dtype {
            ExportDtype::Float32 => self.run_as::<V>(ExportDtype::Float32),
            ExportDtype::Float16 => self.run_as::<V>(ExportDtype::Float16),
            ExportDtype::Int8 => self.run_as::<V>(ExportDtype::Int8),
        }
    }
}
