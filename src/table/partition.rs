//! Which of several processes owns a key. Clients depend on the rule, so it never changes.

use std::num::NonZeroU32;

use xxhash_rust::xxh3::xxh3_64;

use crate::distributed::Ranks;

pub fn owner(key: u64, partitions: NonZeroU32) -> u32 {
    (xxh3_64(&key.to_le_bytes()) % u64::from(partitions.get())) as u32
}

/// The keys that one rank, or one server, owns.
#[derive(Clone, Copy, Debug)]
pub struct KeyPartition {
    pub index: u32,
    pub count: NonZeroU32,
}

impl KeyPartition {
    pub const ALL: Self = Self { index: 0, count: NonZeroU32::MIN };

    pub fn of(ranks: &Ranks) -> Self {
        let count = NonZeroU32::new(ranks.count() as u32).unwrap_or(NonZeroU32::MIN);
        Self { index: ranks.rank() as u32, count }
    }

    pub fn owns(self, key: u64) -> bool {
        self.count == NonZeroU32::MIN || owner(key, self.count) == self.index
    }

    pub fn owner_of(self, key: u64) -> usize {
        owner(key, self.count) as usize
    }
}
