//! Looks up many keys at once, with their buckets prefetched.

use super::Table;
use super::index::{Buckets, Hasher, NO_ROW};
use super::shard::Shard;
use crate::runtime::read;
use crate::simd::{BURST, Intent, Kernel, Lanes, burst_ahead, prefetch, prefetch_span};

/// Keys between two rounds of second looks.
const BLOCK: usize = 2048;

impl Table {
    /// Writes each key's row or [`NO_ROW`], calls `missing` with the position of each key that
    /// has none, and then `then`, all under the read locks of every shard.
    pub(super) fn look_up(
        &self,
        keys: &[u64],
        rows: &mut [u32],
        missing: impl FnMut(usize),
        then: impl FnOnce(&mut [u32]),
    ) {
        let guards: Vec<_> = self.shards.iter().map(read).collect();
        let shards: Vec<_> = guards.iter().map(|shard| shard.index.buckets()).collect();
        self.simd.run(Lookup { shards: &shards, hasher: self.shards.hasher, keys, rows, missing });
        then(rows);
    }

    /// The same, for keys of one shard whose lock the caller has.
    pub(super) fn look_up_in(
        &self,
        shard: &Shard,
        keys: &[u64],
        rows: &mut [u32],
        missing: impl FnMut(usize),
    ) {
        let shards = &[shard.index.buckets()];
        self.simd.run(Lookup { shards, hasher: self.shards.hasher, keys, rows, missing });
    }
}

struct Lookup<'a, F> {
    shards: &'a [Buckets<'a>],
    hasher: Hasher,
    keys: &'a [u64],
    rows: &'a mut [u32],
    missing: F,
}

impl<F: FnMut(usize)> Kernel for Lookup<'_, F> {
    type Output = ();

    /// The main loop looks only in each key's home bucket and has no branch to mispredict. The few
    /// keys that are not there get a second look, with their next buckets prefetched in turn.
    #[inline(always)]
    fn run<V: Lanes>(mut self) {
        let Self { shards, hasher, .. } = self;
        let shard_mask = shards.len() - 1;
        let mut hashes = [0; 2 * BURST];
        let mut homes = [shards[0].home(0); BLOCK];
        let (mut unfound, mut absent) = ([0u16; BLOCK], [0u16; BLOCK]);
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
                    *home = shards[hash as usize & shard_mask].home(hash);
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
            // again without a branch, since in a cold table they are many.
            let (mut absent_count, mut further_count) = (0, 0);
            for index in 0..count {
                let position = unfound[index];
                let goes_on = homes[usize::from(position)].has_overflowed();
                absent[absent_count % BLOCK] = position;
                unfound[further_count % BLOCK] = position;
                absent_count += usize::from(!goes_on);
                further_count += usize::from(goes_on);
            }
            for &position in &unfound[..further_count] {
                homes[usize::from(position)].prefetch_following();
            }
            for &position in &absent[..absent_count] {
                (self.missing)(block * BLOCK + usize::from(position));
            }
            for position in unfound[..further_count].iter().map(|&position| usize::from(position)) {
                let hash = hasher.hash(keys[position]);
                match shards[hash as usize & shard_mask].find_beyond_home::<V>(keys[position], hash)
                {
                    Some(row) => rows[position] = row,
                    None => (self.missing)(block * BLOCK + position),
                }
            }
        }
    }
}
