//! What a table's memory will come to, against its share of the limit.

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

#[derive(Clone, Copy, Default)]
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
        let nothing = Demand::default();
        Budget::of(self).map_or(Ok(()), |budget| budget.with_more_keys(keys).check_fits(nothing))
    }

    /// Into how many parts to cut a call on that many keys, for each to need little of the limit.
    pub(in crate::table) fn parts_for(&self, keys: usize) -> usize {
        Budget::of(self).map_or(1, |budget| budget.parts_for(keys))
    }
}

/// Counts and bytes as they are now.
pub struct Budget {
    /// The table's share, and the limit on all tables.
    limit: f64,
    total: f64,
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
        let tier = table.tier.as_ref()?;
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
            limit: tier.share() as f64,
            total: tier.total as f64,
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

    /// As if the table had the whole limit to itself.
    pub fn with_whole_limit(self) -> Self {
        Self { limit: self.total, ..self }
    }

    /// As if it had no keys yet.
    pub fn emptied(self) -> Self {
        Self { in_memory: 0.0, on_ssd: 0.0, vectors: 0.0, ..self }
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

    /// The bytes of that many rows, each with a vector.
    pub fn bytes_of_rows(&self, rows: usize) -> f64 {
        rows as f64 * (self.row + self.vector)
    }

    /// The bytes of the index and of the demand's rows, once every other row is on the SSD.
    pub fn least_bytes(&self, Demand { pinned, incoming }: Demand) -> [f64; 2] {
        let index = self.fixed + (self.in_memory + self.on_ssd + incoming as f64) * self.entry;
        [index, self.bytes_of_rows(pinned + incoming)]
    }

    /// The share in which no row would be spilled for this demand, nor for another like it.
    pub fn ample_bytes(&self, demand: Demand) -> f64 {
        let rows = self.in_memory + self.on_ssd + 2.0 * demand.incoming as f64;
        (self.fixed + rows * (self.entry + self.row + self.vector)) / SPILL_TO
    }

    /// What it has, or may come to with no new row, unless it is compacted.
    pub fn committed_bytes(&self) -> f64 {
        let needed = self.bytes_needed(Demand { pinned: self.in_memory as usize, incoming: 0 });
        self.fixed + self.allocated.into_iter().zip(needed).map(|(a, b)| a.max(b)).sum::<f64>()
    }

    /// Fails unless the demand fits once every other row is on the SSD.
    pub fn check_fits(&self, demand: Demand) -> Result<()> {
        let [index, rows] = self.least_bytes(demand);
        if rows + index <= self.limit {
            return Ok(());
        }
        let keys = demand.pinned + demand.incoming;
        Err(over_limit(self.total, [index + self.total - self.limit, rows], keys))
    }

    pub fn parts_for(&self, keys: usize) -> usize {
        let room = (self.limit - self.fixed - (self.in_memory + self.on_ssd) * self.entry)
            .max(self.limit / 16.0);
        (keys as f64 * (self.row + self.vector + self.entry) / (MAX_PART * room)).ceil() as usize
    }
}

pub fn over_limit(limit: f64, [index, rows]: [f64; 2], keys: usize) -> Error {
    let advice = if rows > index { "or use smaller passes" } else { "or shrink the table" };
    Error::OverLimit(format!(
        "memory_limit is {limit:.0} bytes, but the index needs {index:.0} and the rows of {keys} \
         keys in use at once need {rows:.0}; raise the limit, {advice}"
    ))
}
