//! Finds the distinct ones among keys whose rows may be on other ranks.

use super::{Config, Table};
use crate::error::Result;
use crate::runtime::Cancel;
use crate::runtime::buffer::Buffer;

pub struct Distinct {
    /// For each occurrence, the number of its key. Some numbers are not used.
    pub numbers: Buffer<u32>,
    /// One more than the highest.
    pub limit: usize,
    pub keys: Vec<(u64, u32)>,
}

impl Table {
    /// This table stays as it is. The numbers are those of rows that a scratch one never touches.
    pub fn distinct(&self, keys: &[u64], cancel: &Cancel) -> Result<Distinct> {
        let scratch = Self::new(Config::new(0, 0), self.pool.threads(), self.simd)?;
        let mut numbers = Buffer::zeroed(keys.len())?;
        let mut reserved = vec![Vec::new(); scratch.shards.len()];
        scratch.number_rows(keys, &mut numbers, &mut reserved, cancel)?;
        let keys = reserved.into_iter().flatten().map(|entry| (entry.key, entry.row)).collect();
        Ok(Distinct { numbers, limit: scratch.store.row_limit() as usize, keys })
    }
}
