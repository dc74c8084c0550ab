//! Tells a GPU which cells a pull takes, and has it list their keys.
//!
//! Only a shuffled batch's record numbers and a choice of slots are uploaded, never a key.

use super::params::{
    Cells, CountKeys, ListKeys, REPEAT, SCAN_TILE, Scan, ScanTiles, THREADS, TotalTiles,
};
use super::queue::Queue;
use super::resident::ResidentPass;
use super::scratch::{ArenaLayout, ArenaOffset};
use crate::device::Lookup;
use crate::error::Result;
use crate::indices::RecordIndices;

/// Room for the prefix sums of `count` values.
pub struct ScanBuffers {
    values: ArenaOffset,
    totals: ArenaOffset,
    count: usize,
}

impl ScanBuffers {
    pub fn new(arena: &mut ArenaLayout, count: usize) -> Self {
        Self {
            totals: arena.add::<u32>(count.div_ceil(SCAN_TILE)),
            values: arena.add::<u32>(count),
            count,
        }
    }

    pub fn values(&self, scratch: u64) -> u64 {
        self.values.within(scratch)
    }

    /// Replaces each value by the sum of those before it.
    pub fn run(&self, queue: &mut Queue<'_>, scratch: u64) -> Result<()> {
        let scan = Scan {
            values: self.values(scratch),
            totals: self.totals.within(scratch),
            count: self.count as u64,
        };
        if self.count > SCAN_TILE {
            queue.launch(TotalTiles { scan }, self.count, SCAN_TILE)?;
        }
        queue.launch(ScanTiles { scan }, self.count, SCAN_TILE)
    }
}

/// Room for a lookup's slots and record indices, and for the position of each cell's first key.
pub struct CellBuffers<'a> {
    lookup: Lookup<'a>,
    /// Empty for all slots, in order.
    slots: Vec<u32>,
    at_slots: ArenaOffset,
    at_records: ArenaOffset,
    firsts: ScanBuffers,
}

impl<'a> CellBuffers<'a> {
    /// `is_repeat` may be empty. Unless `lists_keys`, there is no room for [`Self::list_keys`].
    pub fn new(
        arena: &mut ArenaLayout,
        lookup: Lookup<'a>,
        is_repeat: &[bool],
        lists_keys: bool,
    ) -> Self {
        let mut slots = Vec::new();
        if lookup.spec.slots.is_some() || is_repeat.contains(&true) {
            let mark = |at| if is_repeat.get(at) == Some(&true) { REPEAT } else { 0 };
            slots.extend(lookup.slots().enumerate().map(|(at, slot)| slot as u32 | mark(at)));
        }
        let is_listed = matches!(lookup.records, RecordIndices::Listed(_));
        let is_ragged = lookup.features.rows.offsets.is_some();
        Self {
            at_slots: arena.add::<u32>(slots.len()),
            at_records: arena.add::<u32>(if is_listed { lookup.records.len() } else { 0 }),
            firsts: ScanBuffers::new(
                arena,
                if lists_keys && is_ragged { lookup.cell_count() } else { 0 },
            ),
            lookup,
            slots,
        }
    }

    pub fn upload(
        &self,
        queue: &mut Queue<'_>,
        pass: &ResidentPass,
        scratch: u64,
    ) -> Result<Cells> {
        let lookup = &self.lookup;
        let slots = self.at_slots.within(scratch);
        let records = self.at_records.within(scratch);
        queue.upload(slots, &self.slots)?;
        let first_record = match lookup.records {
            RecordIndices::Range { start, .. } => start as u32,
            RecordIndices::Listed(listed) => queue.upload(records, listed).map(|()| 0)?,
        };
        Ok(Cells {
            weights: if lookup.has_weights() { pass.cells.weights } else { 0 },
            records,
            slots,
            first_record,
            record_count: lookup.records.len() as u32,
            slot_count: lookup.slot_count() as u32,
            is_by_slot: (!lookup.spec.is_pooled).into(),
            count: lookup.cell_count() as u32,
            ..pass.cells
        })
    }

    /// Fills in `job.firsts`, and launches the job.
    pub fn list_keys(&self, queue: &mut Queue<'_>, job: ListKeys, scratch: u64) -> Result<()> {
        let firsts = self.firsts.values(scratch);
        queue.launch(
            CountKeys { cells: job.cells, lengths: firsts },
            self.firsts.count,
            THREADS,
        )?;
        self.firsts.run(queue, scratch)?;
        queue.launch(ListKeys { firsts, ..job }, job.count as usize, THREADS)
    }
}
