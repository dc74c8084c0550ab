//! One shard's map from key to row number: open addressing over cache-line buckets.
//!
//! No key is reserved as a marker. A bucket counts its entries, and also the keys that had to
//! pass it by, so a search stops early and a removal leaves no tombstone.

use bytemuck::{Pod, Zeroable};

use crate::error::Result;
use crate::random;
use crate::runtime::buffer::Buffer;
use crate::simd::{BURST, Lanes, burst_ahead, prefetch};

const ENTRIES: usize = 5;

/// At most four entries of five are in use, and growth is by 35%: 16 to 22 bytes a key.
const KEYS_PER_BUCKET: usize = 4;
const GROWTH_PERCENT: usize = 135;
/// For 16 to 19.2 bytes a key, at the price of more rehashing.
const COMPACT_GROWTH_PERCENT: usize = 120;
const MIN_BUCKETS: usize = 64;

pub const MIN_BYTES: usize = MIN_BUCKETS * size_of::<Bucket>();
pub const MAX_BYTES_PER_KEY: f64 =
    (size_of::<Bucket>() / KEYS_PER_BUCKET * GROWTH_PERCENT) as f64 / 100.0;
/// Halfway between two growths.
pub const MEAN_INDEX_BYTES_PER_KEY: usize =
    (size_of::<Bucket>() / KEYS_PER_BUCKET * (100 + GROWTH_PERCENT)).div_ceil(200);

/// The row number of a key that is not there.
pub const NO_ROW: u32 = u32::MAX;

/// Spreads keys over shards by its low bits and over buckets by its high bits.
#[derive(Clone, Copy)]
pub struct Hasher {
    /// Differs between tables, so that copying one in its own order does not pile up keys in
    /// the other. No result depends on where a key lives.
    pub salt: u64,
}

impl Hasher {
    #[inline(always)]
    pub fn hash(self, key: u64) -> u64 {
        random::mix(key ^ self.salt)
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Bucket {
    keys: [u64; ENTRIES],
    rows: [u32; ENTRIES],
    len: u16,
    /// Keys that are stored further on because this bucket was full. Sticks at its maximum.
    overflow_count: u16,
}

impl Bucket {
    /// The key's entry, or a number past the last one.
    #[inline(always)]
    fn position<V: Lanes>(&self, key: u64) -> usize {
        let in_use = (1u32 << (self.len & 7)) - 1;
        (V::match_keys(&self.keys, key) & in_use).trailing_zeros() as usize
    }

    /// The key's row or [`NO_ROW`], without a branch.
    #[inline(always)]
    pub fn row<V: Lanes>(&self, key: u64) -> u32 {
        let position = self.position::<V>(key);
        // Without a match the position is 32, and the second term is all ones.
        self.rows[position.min(ENTRIES - 1)] | (position as u32 / 32).wrapping_neg()
    }

    #[inline(always)]
    pub fn has_overflowed(&self) -> bool {
        self.overflow_count != 0
    }
}

/// The buckets of an index, for searching.
#[derive(Clone, Copy)]
pub struct IndexView<'a>(&'a [Bucket]);

impl<'a> IndexView<'a> {
    #[inline(always)]
    pub fn home(self, hash: u64) -> &'a Bucket {
        &self.0[random::below(hash, self.0.len())]
    }

    /// The bucket that many after the home bucket. `steps` is below [`MIN_BUCKETS`].
    #[inline(always)]
    pub fn beyond_home(self, hash: u64, steps: usize) -> &'a Bucket {
        let number = random::below(hash, self.0.len()) + steps;
        &self.0[number.min(number.wrapping_sub(self.0.len()))]
    }

    /// The bucket and entry of the key.
    #[inline(always)]
    fn locate<V: Lanes>(self, key: u64, hash: u64) -> Option<(usize, usize)> {
        let mut number = random::below(hash, self.0.len());
        for _ in 0..self.0.len() {
            let bucket = &self.0[number];
            let position = bucket.position::<V>(key);
            if position < ENTRIES {
                return Some((number, position));
            }
            if !bucket.has_overflowed() {
                break;
            }
            number = after(number, self.0.len());
        }
        None
    }

    #[inline(always)]
    pub fn find<V: Lanes>(self, key: u64, hash: u64) -> Option<u32> {
        self.locate::<V>(key, hash).map(|(number, position)| self.0[number].rows[position])
    }
}

#[inline(always)]
fn after(number: usize, count: usize) -> usize {
    if number + 1 == count { 0 } else { number + 1 }
}

pub struct Index {
    buckets: Buffer<Bucket>,
    len: usize,
    hasher: Hasher,
    growth_percent: usize,
}

impl Index {
    pub fn new(hasher: Hasher) -> Result<Self> {
        let buckets = Buffer::zeroed(MIN_BUCKETS)?;
        Ok(Self { buckets, len: 0, hasher, growth_percent: GROWTH_PERCENT })
    }

    /// One that grows in smaller steps, for rows so small that the index matters.
    pub fn compact(hasher: Hasher) -> Result<Self> {
        Ok(Self { growth_percent: COMPACT_GROWTH_PERCENT, ..Self::new(hasher)? })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn bytes(&self) -> usize {
        size_of_val::<[Bucket]>(&self.buckets)
    }

    #[inline(always)]
    pub fn buckets(&self) -> IndexView<'_> {
        IndexView(&self.buckets)
    }

    #[inline(always)]
    pub fn prefetch(&self, key: u64) {
        let home = std::ptr::from_ref(self.buckets().home(self.hasher.hash(key)));
        // Nearly all keys that have passed their home bucket are in the next two.
        (0..3).for_each(|steps| prefetch(home.wrapping_add(steps)));
    }

    /// Prefetches for a loop over these keys: call it with each position.
    #[inline(always)]
    pub fn prefetch_ahead(&self, position: usize, keys: &[u64]) {
        if position.is_multiple_of(BURST) {
            let ahead = &keys[burst_ahead(position, BURST, BURST, keys.len())];
            ahead.iter().for_each(|&key| self.prefetch(key));
        }
    }

    #[inline(always)]
    pub fn find(&self, key: u64) -> Option<u32> {
        self.buckets().find::<f32>(key, self.hasher.hash(key))
    }

    /// The key's row, which `allocate` supplies if the key is new.
    #[inline(always)]
    pub fn find_or_insert<V: Lanes>(
        &mut self,
        key: u64,
        allocate: impl FnOnce() -> Result<u32>,
    ) -> Result<u32> {
        let hash = self.hasher.hash(key);
        if let Some(row) = self.buckets().find::<V>(key, hash) {
            return Ok(row);
        }
        if !self.has_room_for(1) {
            self.reserve(1)?;
        }
        let row = allocate()?;
        place(&mut self.buckets, key, hash, row);
        self.len += 1;
        Ok(row)
    }

    /// Returns the row that the key had.
    pub fn remove(&mut self, key: u64) -> Option<u32> {
        let hash = self.hasher.hash(key);
        let (found, position) = self.buckets().locate::<f32>(key, hash)?;
        let buckets = &mut *self.buckets;
        let mut number = random::below(hash, buckets.len());
        while number != found {
            let overflow_count = &mut buckets[number].overflow_count;
            *overflow_count -= u16::from(*overflow_count != u16::MAX);
            number = after(number, buckets.len());
        }
        let bucket = &mut buckets[found];
        let row = bucket.rows[position];
        bucket.len -= 1;
        bucket.keys[position] = bucket.keys[usize::from(bucket.len)];
        bucket.rows[position] = bucket.rows[usize::from(bucket.len)];
        self.len -= 1;
        Some(row)
    }

    /// Every key with its row, in no useful order.
    pub fn entries(&self) -> impl Iterator<Item = (u64, u32)> {
        self.buckets
            .iter()
            .flat_map(|bucket| bucket.keys.into_iter().zip(bucket.rows).take(bucket.len.into()))
    }

    pub fn rows_mut(&mut self) -> impl Iterator<Item = &mut u32> {
        self.buckets.iter_mut().flat_map(|bucket| &mut bucket.rows[..bucket.len.into()])
    }

    pub fn has_room_for(&self, extra: usize) -> bool {
        self.len + extra <= self.buckets.len() * KEYS_PER_BUCKET
    }

    /// After this, that many keys can be inserted with no allocation.
    #[cold]
    pub fn reserve(&mut self, extra: usize) -> Result<()> {
        let needed = (self.len + extra).div_ceil(KEYS_PER_BUCKET);
        if needed <= self.buckets.len() {
            return Ok(());
        }
        self.resize(needed.max(self.buckets.len() * self.growth_percent / 100))
    }

    /// Leaves it no larger than growth could have.
    pub fn shrink_to_fit(&mut self) -> Result<()> {
        let most = (self.len / KEYS_PER_BUCKET * self.growth_percent / 100).max(MIN_BUCKETS);
        if self.buckets.len() > most { self.resize(most) } else { Ok(()) }
    }

    /// Buckets keep the order of the hashes, so this reads and writes nearly in sequence.
    fn resize(&mut self, buckets: usize) -> Result<()> {
        let mut grown = Buffer::zeroed(buckets)?;
        // `place` reads before it writes, which would cost each page two faults.
        grown.populate(0..grown.len());
        let buckets = &mut *grown;
        self.entries().for_each(|(key, row)| place(buckets, key, self.hasher.hash(key), row));
        self.buckets = grown;
        Ok(())
    }
}

/// Stores a key that is not there yet. Some bucket has room.
#[inline(always)]
fn place(buckets: &mut [Bucket], key: u64, hash: u64, row: u32) {
    let mut number = random::below(hash, buckets.len());
    while usize::from(buckets[number].len) >= ENTRIES {
        buckets[number].overflow_count = buckets[number].overflow_count.saturating_add(1);
        number = after(number, buckets.len());
    }
    let bucket = &mut buckets[number];
    bucket.keys[usize::from(bucket.len)] = key;
    bucket.rows[usize::from(bucket.len)] = row;
    bucket.len += 1;
}
