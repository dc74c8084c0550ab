//! What a table's memory will come to, against its limit.

use crate::error::{Error, Result};
use crate::runtime::read;
use crate::table::Table;
use crate::table::index::{LEAST_BYTES, MOST_BYTES_PER_KEY};
use crate::table::rows::BLOCK;

/// Shares of the limit: a spill begins above the first and aims for the second. The gap makes one
/// search for idle rows last a while, and the rest lets the index grow for a while before a repack.
const SPILL_ABOVE: f64 = 0.98;
const SPILL_TO: f64 = 0.94;
/// The least that a repack must give back.
const WORTH_REPACKING: f64 = 0.015;
/// The most that one part of a call by raw key may need.
const PART: f64 = 0.125;

#[derive(Clone, Copy)]
pub struct Demand {
    /// Rows in memory that must stay there.
    pub held: usize,
    /// Rows that are about to join them.
    pub incoming: usize,
}

/// Counts and bytes as they are now.
pub struct Budget {
    limit: f64,
    /// Bytes of a row, of a vector that lives apart, and of an entry in an index.
    row: f64,
    vector: f64,
    entry: f64,
    /// Bytes that an empty table may take.
    fixed: f64,
    hot: f64,
    cold: f64,
    vectors: f64,
    /// Bytes of rows, vectors, the index of the rows in memory and that of the others.
    allocated: [f64; 4],
}

impl Budget {
    /// `None` if the table has no limit.
    pub fn of(table: &Table) -> Option<Self> {
        let (limit, shards) = (table.tier.as_ref()?.limit as f64, table.shards.len() as f64);
        let [mut hot, mut cold, mut hot_bytes, mut cold_bytes] = [0.0; 4];
        for shard in table.shards.iter().map(read) {
            let spilled = &shard.cold.as_ref()?.index;
            (hot, hot_bytes) =
                (hot + shard.index.len() as f64, hot_bytes + shard.index.bytes() as f64);
            (cold, cold_bytes) = (cold + spilled.len() as f64, cold_bytes + spilled.bytes() as f64);
        }
        let [(row, row_bytes), (vector, vector_bytes)] =
            table.store.usage().map(|(item, all)| (item as f64, all as f64));
        Some(Self {
            limit,
            row,
            vector,
            // An index that is growing has its old buckets too.
            entry: MOST_BYTES_PER_KEY * (1.0 + 1.0 / shards),
            fixed: 2.0 * shards * LEAST_BYTES as f64 + (shards + 1.0) * f64::from(BLOCK) * row,
            hot,
            cold,
            vectors: table.store.vectors() as f64,
            allocated: [row_bytes, vector_bytes, hot_bytes, cold_bytes],
        })
    }

    pub fn with_more_keys(self, keys: u64) -> Self {
        Self { cold: self.cold + keys as f64, ..self }
    }

    /// The same four kinds of bytes, once the demand is met. Any of its rows may earn a vector, and
    /// a push has no way to make room, so each has room for one.
    fn needs(&self, Demand { held, incoming }: Demand) -> [f64; 4] {
        let rows = self.hot + incoming as f64;
        let vectors = self.hot.min(self.vectors + held as f64) + incoming as f64;
        [rows * self.row, vectors * self.vector, rows * self.entry, self.cold * self.entry]
    }

    fn need(&self, demand: Demand) -> f64 {
        self.fixed + self.needs(demand).iter().sum::<f64>()
    }

    pub fn is_roomy(&self, demand: Demand) -> bool {
        self.need(demand) <= SPILL_ABOVE * self.limit
    }

    /// Whether memory that is allocated but idle would break the limit by the next such demand.
    pub fn is_bloated(&self, demand: Demand) -> bool {
        let pairs = self.allocated.into_iter().zip(self.needs(demand));
        let idle: f64 = pairs.map(|(allocated, needed)| (allocated - needed).max(0.0)).sum();
        let next = self.need(demand) + demand.incoming as f64 * self.entry;
        idle > self.fixed + WORTH_REPACKING * self.limit && next + idle > self.limit
    }

    /// The share of the rows that are not held that should go to the SSD.
    pub fn share_to_spill(&self, demand: Demand) -> f64 {
        let idle = (self.hot - demand.held as f64).max(1.0);
        let gain = idle * self.row + idle.min(self.vectors) * self.vector;
        ((self.need(demand) - SPILL_TO * self.limit) / gain).clamp(0.0, 1.0)
    }

    /// Fails unless the demand fits once every other row is on the SSD.
    pub fn check_fits(&self, Demand { held, incoming }: Demand) -> Result<()> {
        let rows = (held + incoming) as f64 * (self.row + self.vector);
        let index = self.fixed + (self.hot + self.cold + incoming as f64) * self.entry;
        if rows + index <= self.limit {
            return Ok(());
        }
        let advice = if rows > index { "or use smaller passes" } else { "or shrink the table" };
        Err(Error::OverLimit(format!(
            "memory_limit is {:.0} bytes, but the table's index needs {index:.0} and the rows of \
             {} keys in use at once need {rows:.0}; raise the limit, {advice}",
            self.limit,
            held + incoming,
        )))
    }

    pub fn parts_for(&self, keys: usize) -> usize {
        let room =
            (self.limit - self.fixed - (self.hot + self.cold) * self.entry).max(self.limit / 16.0);
        (keys as f64 * (self.row + self.vector + self.entry) / (PART * room)).ceil() as usize
    }
}
