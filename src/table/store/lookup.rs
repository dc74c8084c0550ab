//! Looks up many keys at once, with their buckets prefetched.

use super::index::{Hasher, IndexView, NO_ROW};
use super::shard::Shard;
use crate::runtime::{Pool, read};
use crate::simd::{BURST, Kernel, Lanes, distance_for, prefetch};
use crate::table::Table;

/// For the lookup of a whole pass.
pub const KEYS_PER_TASK: usize = 32 << 10;

/// Keys between two rounds of second looks.
const BLOCK: usize = 4096;
/// The buckets after a key's home that are searched for all of a block's keys together.
const SHARED_STEPS: usize = 3;
const AHEAD: usize = distance_for(1);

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

    /// Each loop looks in one bucket for each of its keys, and has no branch to mispredict. The few
    /// keys that may be further on go into the next loop.
    #[inline(always)]
    fn run<V: Lanes>(mut self) {
        let Self { indexes, hasher, .. } = self;
        let index_of = |hash: u64| indexes[hash as usize & (indexes.len() - 1)];
        let mut hashes = [0; BURST];
        let mut buckets = [indexes[0].home(0); BLOCK + AHEAD];
        let mut unfound = [0u16; BLOCK];
        let mut absent = [0u16; BLOCK];
        let blocks = self.keys.chunks(BLOCK).zip(self.rows.chunks_mut(BLOCK));
        for (block, (keys, rows)) in blocks.enumerate() {
            // The keys come from memory too, and each new page of them would stall a loop.
            let next_keys = keys.as_ptr_range().end;
            for (keys, homes) in keys.chunks(BURST).zip(buckets.chunks_mut(BURST)) {
                for (hash, &key) in hashes.iter_mut().zip(keys) {
                    *hash = hasher.hash(key);
                }
                for (home, &hash) in homes.iter_mut().zip(&hashes[..keys.len()]) {
                    *home = index_of(hash).home(hash);
                }
            }
            buckets[..keys.len().min(AHEAD)].iter().for_each(|&home| prefetch(home));
            let mut count = 0;
            let rows = &mut rows[..keys.len().min(BLOCK)];
            for position in 0..rows.len() {
                prefetch(buckets[position + AHEAD]);
                prefetch(next_keys.wrapping_add(position));
                let row = buckets[position].row::<V>(keys[position]);
                rows[position] = row;
                unfound[count % BLOCK] = position as u16;
                count += usize::from(row == NO_ROW);
            }
            let mut absent_count = 0;
            for steps in 1..=SHARED_STEPS {
                // Nothing lies beyond a bucket that never overflowed.
                for at in 0..std::mem::take(&mut count) {
                    let position = unfound[at];
                    let may_be_further = buckets[usize::from(position)].has_overflowed();
                    absent[absent_count % BLOCK] = position;
                    unfound[count % BLOCK] = position;
                    absent_count += usize::from(!may_be_further);
                    count += usize::from(may_be_further);
                }
                for position in unfound[..count].iter().map(|&position| usize::from(position)) {
                    let hash = hasher.hash(keys[position]);
                    buckets[position] = index_of(hash).beyond_home(hash, steps);
                    prefetch(buckets[position]);
                    if steps > 1 {
                        prefetch(std::ptr::from_ref(buckets[position]).wrapping_add(1));
                    }
                }
                for at in 0..std::mem::take(&mut count) {
                    let position = usize::from(unfound[at]);
                    rows[position] = buckets[position].row::<V>(keys[position]);
                    unfound[count % BLOCK] = position as u16;
                    count += usize::from(rows[position] == NO_ROW);
                }
            }
            for &position in &absent[..absent_count] {
                (self.missing)(block * BLOCK + usize::from(position));
            }
            for position in unfound[..count].iter().map(|&position| usize::from(position)) {
                let hash = hasher.hash(keys[position]);
                match index_of(hash).find::<V>(keys[position], hash) {
                    Some(row) => rows[position] = row,
                    None => (self.missing)(block * BLOCK + position),
                }
            }
        }
    }
}
