//! Looks up many keys at once, with their buckets prefetched.

use super::index::{Hasher, IndexView, NO_ROW};
use super::shard::Shard;
use crate::runtime::{Pool, read};
use crate::simd::{BURST, Intent, Kernel, Lanes, burst_ahead, prefetch, prefetch_span};
use crate::table::Table;

/// For the lookup of a whole pass.
pub const KEYS_PER_TASK: usize = 32 << 10;

/// Keys between two rounds of second looks.
const BLOCK: usize = 2048;

/// How many of a pass's keys are looked up before the missing ones are inserted.
pub fn keys_per_round(pool: &Pool) -> usize {
    8 * pool.threads().min(64) * KEYS_PER_TASK
}

impl Table {
    /// An [`IndexLookup`] under the read locks of every shard.
    pub(in crate::table) fn look_up(
        &self,
        keys: &[u64],
        rows: &mut [u32],
        missing: impl FnMut(usize),
    ) {
        let guards: Vec<_> = self.shards.iter().map(read).collect();
        self.look_up_in(guards.iter().map(|shard| &**shard), keys, rows, missing);
    }

    /// The same, in shards that the caller has locked: all of them, or the one that has all the keys.
    pub(in crate::table) fn look_up_in<'a>(
        &self,
        shards: impl IntoIterator<Item = &'a Shard>,
        keys: &[u64],
        rows: &mut [u32],
        missing: impl FnMut(usize),
    ) {
        let indexes = &shards.into_iter().map(|shard| shard.index.buckets()).collect::<Vec<_>>();
        self.simd().run(IndexLookup { indexes, hasher: self.shards.hasher, keys, rows, missing });
    }
}

/// Writes each key's row or [`NO_ROW`], and calls `missing` with the position of each that has none.
pub struct IndexLookup<'a, F> {
    /// A power of two of them. The low bits of a key's hash choose one.
    pub indexes: &'a [IndexView<'a>],
    pub hasher: Hasher,
    pub keys: &'a [u64],
    pub rows: &'a mut [u32],
    pub missing: F,
}

impl<F: FnMut(usize)> Kernel for IndexLookup<'_, F> {
    type Output = ();

    /// The main loop looks only in each key's home bucket and has no branch to mispredict. The few
    /// keys that are not there get a second look, with their next buckets prefetched too.
    #[inline(always)]
    fn run<V: Lanes>(mut self) {
        let Self { indexes, hasher, .. } = self;
        let mask = indexes.len() - 1;
        let mut hashes = [0; 2 * BURST];
        let mut homes = [indexes[0].home(0); BLOCK];
        let mut unfound = [0u16; BLOCK];
        let mut absent = [0u16; BLOCK];
        let blocks = self.keys.chunks(BLOCK).zip(self.rows.chunks_mut(BLOCK));
        for (block, (keys, rows)) in blocks.enumerate() {
            let mut count = 0;
            for start in (0..keys.len()).step_by(BURST) {
                let ahead = burst_ahead(start, BURST, BURST, keys.len());
                // The keys come from memory too, and each new page of them would stall the loop.
                prefetch_span(
                    Intent::Read,
                    keys.as_ptr().wrapping_add(start + 8 * BURST),
                    8 * BURST,
                );
                for (hash, &key) in hashes.iter_mut().zip(&keys[ahead.clone()]) {
                    *hash = hasher.hash(key);
                }
                for (home, &hash) in homes[ahead].iter_mut().zip(&hashes) {
                    *home = indexes[hash as usize & mask].home(hash);
                    prefetch(*home);
                }
                for position in start..keys.len().min(start + BURST) {
                    let row = homes[position % BLOCK].row::<V>(keys[position]);
                    rows[position] = row;
                    unfound[count % BLOCK] = position as u16;
                    count += usize::from(row == NO_ROW);
                }
            }
            // Nothing lies beyond a bucket that never overflowed. These keys are set apart first,
            // again without a branch, since in a new table they are many.
            let mut absent_count = 0;
            let mut further_count = 0;
            for index in 0..count {
                let position = unfound[index];
                let may_be_further = homes[usize::from(position)].has_overflowed();
                absent[absent_count % BLOCK] = position;
                unfound[further_count % BLOCK] = position;
                absent_count += usize::from(!may_be_further);
                further_count += usize::from(may_be_further);
            }
            for &position in &unfound[..further_count] {
                homes[usize::from(position)].prefetch_following();
            }
            for &position in &absent[..absent_count] {
                (self.missing)(block * BLOCK + usize::from(position));
            }
            for position in unfound[..further_count].iter().map(|&position| usize::from(position)) {
                let hash = hasher.hash(keys[position]);
                match indexes[hash as usize & mask].find_beyond_home::<V>(keys[position], hash) {
                    Some(row) => rows[position] = row,
                    None => (self.missing)(block * BLOCK + position),
                }
            }
        }
    }
}
