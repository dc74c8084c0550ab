//! Which of several processes a key belongs to. Clients depend on the rule, so it never changes.

use std::num::NonZeroU32;

use xxhash_rust::xxh3::xxh3_64;

use crate::distributed::Ranks;

pub fn owner(key: u64, tasks: NonZeroU32) -> u32 {
    (xxh3_64(&key.to_le_bytes()) % u64::from(tasks.get())) as u32
}

/// The keys of one task.
#[derive(Clone, Copy, Debug)]
pub struct Share {
    pub task: u32,
    pub tasks: NonZeroU32,
}

impl Share {
    pub const ALL: Self = Self { task: 0, tasks: NonZeroU32::MIN };

    pub fn of(ranks: &Ranks) -> Self {
        let tasks = NonZeroU32::new(ranks.count() as u32).unwrap_or(NonZeroU32::MIN);
        Self { task: ranks.rank() as u32, tasks }
    }

    pub fn has(self, key: u64) -> bool {
        self.tasks == NonZeroU32::MIN || owner(key, self.tasks) == self.task
    }

    pub fn owner_of(self, key: u64) -> usize {
        owner(key, self.tasks) as usize
    }
}
