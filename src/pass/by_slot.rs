//! A step of the default table that is taken slot by slot, for a model that sums its own gradients.
//!
//! It covers the usual case on the CPU, with the results of a pull and a push. Any other is left to
//! those.

use super::step::OpenTable;
use super::{Batch, Wrapper};
use crate::device::PullSpec;
use crate::error::Result;
use crate::runtime::write;
use crate::table::{DisjointSlots, RowSums, SlotRows, Step};

/// Smaller batches would cost more in each slot's set-up than they save.
const MIN_OCCURRENCES_PER_SLOT: usize = 128;
/// Longer lists and wider rows are faster to pool once, into an array.
const MAX_KEYS_PER_CELL: f64 = 1.5;
const MAX_WIDTH: usize = 16;
/// Steps that do not try, after one whose slots shared a row.
const PAUSE: u32 = 64;

/// What lasts from step to step.
#[derive(Default)]
pub struct SlotMemory {
    slots: Vec<SlotRows>,
    paused_steps: u32,
}

#[cfg(test)]
impl SlotMemory {
    pub fn paused_for_good() -> Self {
        Self { paused_steps: u32::MAX, ..Self::default() }
    }
}

/// The batch's rows. Dropping it changes nothing.
pub struct SlotStep<'a> {
    slots: DisjointSlots<'a>,
    step: Step,
    is_taken: &'a mut bool,
}

impl<'a> SlotStep<'a> {
    pub fn slots(&self) -> &'a [SlotRows] {
        self.slots.slots()
    }

    /// What the gradients are multiplied by.
    pub fn scale(&self) -> f32 {
        self.step.scale
    }

    /// `add_up` sums one slot's gradients, shows and clicks, which the caller has checked.
    pub fn push(self, add_up: impl Fn(usize, RowSums<'_>) + Sync) -> Result<()> {
        *self.is_taken = true;
        self.slots.update(self.step, add_up)
    }
}

impl Wrapper {
    /// Calls `work`, during which the wrapper's pass is locked, unless the step cannot be taken
    /// this way.
    pub fn step_by_slot<R>(
        &self,
        batch: &Batch,
        memory: &mut SlotMemory,
        work: impl FnOnce(SlotStep<'_>) -> Result<R>,
    ) -> Result<Option<R>> {
        let (table, config) = (self.table(), self.table().config());
        if self.ordinal().is_some()
            || !self.ranks().is_alone()
            || self.is_testing()
            || config.has_admission()
            || config.eager_vectors
            || table.layout().width() > MAX_WIDTH
        {
            return Ok(None);
        }
        if let Some(left) = memory.paused_steps.checked_sub(1) {
            memory.paused_steps = left;
            return Ok(None);
        }
        let mut state = write(&self.state);
        let Some(open) = state.open.as_mut().filter(|open| open.is(&batch.pass)) else {
            return Ok(None);
        };
        let OpenTable { rows, counted, pushes, .. } = &mut open.tables[0];
        let lookup = batch.lookup(&open.pass, PullSpec::ALL)?;
        let all = vec![true; lookup.slot_count()];
        let status = counted.status(lookup.records, &all);
        // A slot is one thread's work.
        if 2 * all.len() < table.pool().threads().min(16)
            || lookup.key_count() < MIN_OCCURRENCES_PER_SLOT * all.len()
            || lookup.key_count() as f64 > MAX_KEYS_PER_CELL * (batch.len() * all.len()) as f64
            || lookup.features.is_counted.contains(&false)
            || status.has_counted == status.has_uncounted
        {
            return Ok(None);
        }
        let Some(slots) = lookup.pull_by_slot(rows, &mut memory.slots)? else {
            memory.paused_steps = PAUSE;
            return Ok(None);
        };
        let step = Step {
            scale: batch.len() as f32,
            count: status.has_uncounted,
            learn: true,
            number: table.steps(),
            has_admission: false,
        };
        let mut is_taken = false;
        let outcome = work(SlotStep { slots, step, is_taken: &mut is_taken });
        *pushes += u64::from(is_taken);
        if is_taken && outcome.is_ok() {
            table.count_step();
            counted.insert(lookup.records, &all);
        }
        outcome.map(Some)
    }
}
