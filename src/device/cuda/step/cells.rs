//! Tells a GPU which cells a pull takes, and has it list their keys. No key is uploaded for that.

use std::collections::HashMap;

use super::Located;
use super::sort::ScanBuffers;
use crate::device::cuda::params::{Cells, CountKeys, ListKeys, REPEAT, Source, THREADS};
use crate::device::cuda::queue::Queue;
use crate::device::cuda::scratch::{ArenaLayout, ArenaOffset};
use crate::error::Result;

/// The choices of slots that have been uploaded. A model makes the same few in every step.
pub struct Selections {
    addresses: HashMap<Vec<u32>, u64>,
    free: std::ops::Range<u64>,
}

impl Selections {
    pub const BYTES: usize = 32 << 10;

    pub fn new(memory: u64) -> Self {
        Self { addresses: HashMap::new(), free: memory..memory + Self::BYTES as u64 }
    }

    /// Once its own memory is full, it uses `room`.
    fn upload(&mut self, queue: &mut Queue<'_>, slots: &[u32], room: u64) -> Result<u64> {
        if slots.is_empty() {
            return Ok(0);
        }
        if let Some(&address) = self.addresses.get(slots) {
            return Ok(address);
        }
        let (address, end) = (self.free.start, self.free.start + size_of_val(slots) as u64);
        if end > self.free.end {
            return queue.upload(room, slots).map(|()| room);
        }
        queue.upload(address, slots)?;
        self.addresses.insert(slots.to_vec(), address);
        self.free.start = end;
        Ok(address)
    }
}

/// Room for a lookup's slots and record numbers, and for the position of each cell's first key.
pub(super) struct CellBuffers<'a> {
    pub located: Located<'a>,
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
        located: Located<'a>,
        is_repeat: &[bool],
        lists_keys: bool,
    ) -> Self {
        let lookup = located.lookup;
        let mut slots = Vec::new();
        if lookup.spec.slots.is_some() || is_repeat.contains(&true) {
            let mark = |at| if is_repeat.get(at) == Some(&true) { REPEAT } else { 0 };
            slots.extend(lookup.slots().enumerate().map(|(at, slot)| slot as u32 | mark(at)));
        }
        let is_ragged = lookup.features.rows.offsets.is_some();
        let firsts = if lists_keys && is_ragged { lookup.cell_count() + 1 } else { 0 };
        Self {
            at_slots: arena.add::<u32>(slots.len()),
            at_records: located.records.room(arena),
            firsts: ScanBuffers::new(arena, firsts),
            located,
            slots,
        }
    }

    pub fn upload(
        &self,
        queue: &mut Queue<'_>,
        selections: &mut Selections,
        scratch: u64,
    ) -> Result<Cells> {
        let Located { lookup, source, records, at_cursor, .. } = self.located;
        let (records, first_record) = records.upload(queue, self.at_records.within(scratch))?;
        Ok(Cells {
            source: Source { records, first_record, ..source },
            at_cursor,
            slots: selections.upload(queue, &self.slots, self.at_slots.within(scratch))?,
            record_count: lookup.records.len() as u32,
            slot_count: lookup.slot_count() as u32,
            is_by_slot: (!lookup.spec.is_pooled).into(),
            count: lookup.cell_count() as u32,
            is_weighted: lookup.has_weights().into(),
            padding: 0,
        })
    }

    /// Fills in `job.firsts`, and launches the job.
    pub fn list_keys(&self, queue: &mut Queue<'_>, job: ListKeys, scratch: u64) -> Result<()> {
        let firsts = find_firsts(queue, job.cells, &self.firsts, scratch)?;
        queue.launch(ListKeys { firsts, ..job }, job.count as usize, THREADS)
    }
}

/// The position of each cell's first key, and the number of all keys. Null if `scan` is empty.
pub(super) fn find_firsts(
    queue: &mut Queue<'_>,
    cells: Cells,
    scan: &ScanBuffers,
    memory: u64,
) -> Result<u64> {
    let lengths = scan.values(memory);
    queue.launch(CountKeys { cells, lengths, count: scan.count as u64 }, scan.count, THREADS)?;
    scan.run(queue, memory).map(|()| lengths)
}
