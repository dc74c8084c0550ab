//! A set of keys that is asked mostly for keys that it lacks.

use crate::error::Result;

/// So that about one in this many absent keys gets as far as the search.
const BITS_PER_KEY: usize = 64;

pub(super) struct KeySet {
    sorted: Vec<u64>,
    filter: Vec<u64>,
    shift: u32,
}

impl KeySet {
    pub fn new(mut keys: Vec<u64>) -> Result<Self> {
        keys.sort_unstable();
        keys.dedup();
        let bits = (keys.len() * BITS_PER_KEY).next_power_of_two().max(1 << 12);
        let mut filter = Vec::new();
        filter.try_reserve_exact(bits / 64)?;
        filter.resize(bits / 64, 0);
        let shift = 64 - bits.ilog2();
        for bit in keys.iter().map(|&key| (mix(key) >> shift) as usize) {
            filter[bit / 64] |= 1 << (bit % 64);
        }
        Ok(Self { sorted: keys, filter, shift })
    }

    pub fn contains(&self, key: u64) -> bool {
        let bit = (mix(key) >> self.shift) as usize;
        self.filter[bit / 64] >> (bit % 64) & 1 == 1 && self.sorted.binary_search(&key).is_ok()
    }

    pub fn keys(&self) -> &[u64] {
        &self.sorted
    }
}

/// Its high bits are even, also for keys that count up.
pub(super) fn mix(key: u64) -> u64 {
    key.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
