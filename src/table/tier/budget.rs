//! What a table's memory will come to, against its limit.

use crate::error::{Error, Result};
use crate::runtime::read;
use crate::table::Table;
use crate::table::store::index::{MAX_BYTES_PER_KEY, MIN_BYTES};
use crate::table::store::rows::BLOCK;

/// Fractions of the limit: a spill begins above the first and aims for the second. The gap makes one
/// search for idle rows last a while, and the rest lets the index grow for a while before a compaction.
const SPILL_ABOVE: f64 = 0.98;
const SPILL_TO: f64 = 0.94;
/// The least that a compaction must give back.
const MIN_COMPACTION_GAIN: f64 = 0.015;
/// The most that one part of a call by key may need.
const MAX_PART: f64 = 0.125;

#[derive(Clone, Copy)]
pub struct Demand {
    /// Rows in memory that must stay there.
    pub pinned: usize,
    /// Rows that are about to join them.
    pub incoming: usize,
}

impl Table {
    /// Whether that many more rows would fit in memory with no spill.
    pub(in crate::table) fn has_room_for(&self, incoming: usize) -> bool {
        Budget::of(self).is_none_or(|budget| budget.has_room(Demand { pinned: 0, incoming }))
    }

    /// Fails unless the index has room for that many more keys.
    pub(in crate::table) fn check_room_for_keys(&self, keys: u64) -> Result<()> {
        let nothing = Demand { pinned: 0, incoming: 0 };
        Budget::of(self).map_or(Ok(()), |budget| budget.with_more_keys(keys).check_fits(nothing))
    }

    /// Into how many parts to cut a call on that many keys, for each to need little of the limit.
    pub(in crate::table) fn parts_for(&self, keys: usize) -> usize {
        Budget::of(self).map_or(1, |budget| budget.parts_for(keys))
    }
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
    /// Numbers of keys, and of the vectors in memory.
    in_memory: f64,
    on_ssd: f64,
    vectors: f64,
    /// Bytes of rows, vectors, the index of the rows in memory and that of the others.
    allocated: [f64; 4],
}

impl Budget {
    /// `None` if the table has no limit.
    pub fn of(table: &Table) -> Option<Self> {
        let limit = table.tier.as_ref()?.limit as f64;
        let shards = table.shards.len() as f64;
        let [mut in_memory, mut on_ssd, mut memory_index, mut ssd_index] = [0.0; 4];
        for shard in table.shards.iter().map(read) {
            let spilled = &shard.ssd.as_ref()?.index;
            in_memory += shard.index.len() as f64;
            memory_index += shard.index.bytes() as f64;
            on_ssd += spilled.len() as f64;
            ssd_index += spilled.bytes() as f64;
        }
        let [(row, row_bytes), (vector, vector_bytes)] =
            table.store.usage().map(|(item, all)| (item as f64, all as f64));
        Some(Self {
            limit,
            row,
            vector,
            // An index that is growing has its old buckets too.
            entry: MAX_BYTES_PER_KEY * (1.0 + 1.0 / shards),
            fixed: 2.0 * shards * MIN_BYTES as f64 + (shards + 1.0) * f64::from(BLOCK) * row,
            in_memory,
            on_ssd,
            vectors: table.store.vectors() as f64,
            allocated: [row_bytes, vector_bytes, memory_index, ssd_index],
        })
    }

    pub fn with_more_keys(self, keys: u64) -> Self {
        Self { on_ssd: self.on_ssd + keys as f64, ..self }
    }

    /// The same four kinds of bytes, once the demand is met. Any of its rows may earn a vector, and
    /// a push has no way to make room, so each has room for one.
    fn bytes_needed(&self, Demand { pinned, incoming }: Demand) -> [f64; 4] {
        let rows = self.in_memory + incoming as f64;
        let vectors = self.in_memory.min(self.vectors + pinned as f64) + incoming as f64;
        [rows * self.row, vectors * self.vector, rows * self.entry, self.on_ssd * self.entry]
    }

    fn total_needed(&self, demand: Demand) -> f64 {
        self.fixed + self.bytes_needed(demand).iter().sum::<f64>()
    }

    pub fn has_room(&self, demand: Demand) -> bool {
        self.total_needed(demand) <= SPILL_ABOVE * self.limit
    }

    /// Whether memory that is allocated but idle would break the limit by the next such demand.
    pub fn needs_compaction(&self, demand: Demand) -> bool {
        let pairs = self.allocated.into_iter().zip(self.bytes_needed(demand));
        let idle: f64 = pairs.map(|(allocated, needed)| (allocated - needed).max(0.0)).sum();
        let next = self.total_needed(demand) + demand.incoming as f64 * self.entry;
        idle > self.fixed + MIN_COMPACTION_GAIN * self.limit && next + idle > self.limit
    }

    /// The fraction of the rows that are not pinned that should go to the SSD.
    pub fn fraction_to_spill(&self, demand: Demand) -> f64 {
        let idle = (self.in_memory - demand.pinned as f64).max(1.0);
        let gain = idle * self.row + idle.min(self.vectors) * self.vector;
        ((self.total_needed(demand) - SPILL_TO * self.limit) / gain).clamp(0.0, 1.0)
    }

    /// Fails unless the demand fits once every other row is on the SSD.
    pub fn check_fits(&self, Demand { pinned, incoming }: Demand) -> Result<()> {
        let rows = (pinned + incoming) as f64 * (self.row + self.vector);
        let index = self.fixed + (self.in_memory + self.on_ssd + incoming as f64) * self.entry;
        if rows + index <= self.limit {
            return Ok(());
        }
        let advice = if rows > index { "or use smaller passes" } else { "or shrink the table" };
        Err(Error::OverLimit(format!(
            "memory_limit is {:.0} bytes, but the table's index needs {index:.0} and the rows of \
             {} keys in use at once need {rows:.0}; raise the limit, {advice}",
            self.limit,
            pinned + incoming,
        )))
    }

    pub fn parts_for(&self, keys: usize) -> usize {
        let room = (self.limit - self.fixed - (self.in_memory + self.on_ssd) * self.entry)
            .max(self.limit / 16.0);
        (keys as f64 * (self.row + self.vector + self.entry) / (MAX_PART * room)).ceil() as usize
    }
}
