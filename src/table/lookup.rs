//! Looks up many keys at once, with their buckets prefetched.

use super::Table;
use super::index::{Bucket, Buckets, Hasher, NO_ROW};
use crate::simd::{Kernel, Lanes, prefetch};
use crate::threads::read;

/// Keys between the request for a bucket and its use.
const DISTANCE: usize = 64;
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
        let mut homes = [shards[0].home(0); BLOCK + DISTANCE];
        let mut unfound = [0u16; BLOCK];
        let blocks = self.keys.chunks(BLOCK).zip(self.rows.chunks_mut(BLOCK));
        for (block, (keys, rows)) in blocks.enumerate() {
            for (home, &key) in homes.iter_mut().zip(keys) {
                let hash = hasher.hash(key);
                *home = shards[hash as usize & shard_mask].home(hash);
            }
            homes[..DISTANCE].iter().for_each(|&home| prefetch(home));
            let mut count = 0;
            for (position, (row, &key)) in rows.iter_mut().zip(keys).enumerate() {
                prefetch(homes[position + DISTANCE]);
                let home = homes[position];
                *row = home.row::<V>(key);
                unfound[count % BLOCK] = position as u16;
                count += usize::from(*row == NO_ROW);
            }
            for &position in &unfound[..count] {
                let home = homes[usize::from(position)];
                let step = usize::from(home.has_overflowed());
                prefetch(std::ptr::from_ref::<Bucket>(home).wrapping_add(step));
            }
            for position in unfound[..count].iter().map(|&position| usize::from(position)) {
                let hash = hasher.hash(keys[position]);
                match shards[hash as usize & shard_mask].find::<V>(keys[position], hash) {
                    Some(row) => rows[position] = row,
                    None => (self.missing)(block * BLOCK + position),
                }
            }
        }
    }
}
