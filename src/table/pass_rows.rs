//! Pull and push by row number, for the one pass that may be open on a table.

use super::access::PassGuard;
use super::kernels::gather::{AddInitialVectors, Gather};
use super::kernels::update::Update;
use super::store::index::NO_ROW;
use super::{
    Bags, Gradients, PinId, PinnedRows, RecordHeader, RowGroups, RowSums, SlotRows, Step, Table,
};
use crate::error::{Error, Result};

/// The right to use some rows by number. It keeps them pinned, and keeps all other calls off them.
pub struct PassRows {
    // Dropped in this order, so that the guard's end frees the rows that were never pushed.
    pub(super) pinned: PinnedRows,
    pub(super) guard: PassGuard,
    /// Whether its end makes all changes so far due for a delta. `None` leaves no trace of the pass.
    pub(crate) is_due: Option<bool>,
}

impl PinnedRows {
    /// Refuses calls by key from now on, once those under way have finished. Returns `None` if the
    /// pin is stale.
    pub fn open_pass(&self) -> Result<Option<PassRows>> {
        let guard = PassGuard::acquire(self.table())?;
        Ok((!self.is_stale()).then(|| PassRows { pinned: self.clone(), guard, is_due: None }))
    }
}

impl PassRows {
    pub fn table(&self) -> &Table {
        self.guard.table()
    }

    pub(crate) fn pinned(&self) -> &PinnedRows {
        &self.pinned
    }

    /// Goes on with the pass, but on other rows of the same table.
    pub fn switch_to(&mut self, pinned: PinnedRows) -> Result<()> {
        if pinned.is_stale() || !std::ptr::eq(&**pinned.table(), self.table()) {
            return Err(not_pinned());
        }
        self.note_rows();
        self.pinned = pinned;
        Ok(())
    }

    fn note_rows(&self) {
        self.table().note_pass(self.pinned.row_numbers().list.as_ref());
    }

    /// Fails unless row numbers from that pin are this pass's. `None` is for numbers of no pin.
    pub(crate) fn check_pin(&self, pin: Option<PinId>) -> Result<()> {
        if pin == Some(self.pinned.row_numbers().id()) { Ok(()) } else { Err(not_pinned()) }
    }

    /// Of each of these keys of the pass, if it exists. No rows may be coming back from a GPU.
    pub(crate) fn headers(&self, keys: &[u64]) -> Vec<Option<RecordHeader>> {
        let mut numbers = vec![NO_ROW; keys.len()];
        self.table().look_up(keys, &mut numbers, |_| ());
        let rows = self.guard.read_token().rows();
        let header = |(&key, row)| {
            let head = (row != NO_ROW).then(|| rows.head(row)).filter(|head| head.exists())?;
            Some(RecordHeader::of_head(key, head, &[]))
        };
        keys.iter().zip(numbers).map(header).collect()
    }

    /// Writes one pulled row per bag, on this thread.
    ///
    /// # Safety
    ///
    /// The row numbers must come from a pin that [`Self::check_pin`] accepts.
    #[allow(unsafe_code)]
    pub(crate) unsafe fn gather(
        &self,
        bags: Bags<'_>,
        has_counts: bool,
        is_training: bool,
        out: &mut [f32],
    ) {
        let token = self.guard.read_token();
        Gather { token, bags, has_counts, out }.run();
        if is_training && self.table().config.eager_vectors {
            self.table().simd().run(AddInitialVectors(Gather { token, bags, has_counts, out }));
        }
    }

    /// Takes the bags, one for each of the slots of each record, slot by slot. `None` if a row is in
    /// two slots. The table must not have eager vectors.
    ///
    /// # Safety
    ///
    /// As for [`Self::gather`].
    #[allow(unsafe_code)]
    pub(crate) unsafe fn pull_by_slot<'a>(
        &'a mut self,
        bags: Bags<'_>,
        ids: &[u32],
        slots: &'a mut Vec<SlotRows>,
    ) -> Option<DisjointSlots<'a>> {
        let token = self.guard.read_token();
        slots.resize_with(ids.len(), SlotRows::default);
        SlotRows::distribute(slots, bags, ids);
        self.table().pool().for_each(slots.iter_mut(), |slot| slot.pull(token));
        SlotRows::are_disjoint(slots).then_some(DisjointSlots { rows: self, slots })
    }

    /// Updates every row in the groups once, on all threads.
    ///
    /// # Safety
    ///
    /// As for [`Self::gather`].
    #[allow(unsafe_code)]
    pub(crate) unsafe fn update(
        &mut self,
        groups: &RowGroups,
        gradients: impl Gradients,
        step: Step,
    ) -> Result<()> {
        let token = self.guard.write_token();
        token.table().pool().try_for_each(0..groups.count(), |group| {
            // SAFETY: no row is in two groups.
            let token = unsafe { token.for_task() };
            Update { token, lists: &groups.lists(group), gradients, step }.run()
        })
    }
}

/// A batch's slots, which share no row. Nothing can change those while this lives.
pub struct DisjointSlots<'a> {
    rows: &'a mut PassRows,
    slots: &'a [SlotRows],
}

impl<'a> DisjointSlots<'a> {
    pub fn slots(&self) -> &'a [SlotRows] {
        self.slots
    }

    /// Updates every row once, on all threads, with the sums that `add_up` makes for its slot.
    #[allow(unsafe_code)]
    pub fn update(self, step: Step, add_up: impl Fn(usize, RowSums<'_>) + Sync) -> Result<()> {
        let token = self.rows.guard.write_token();
        // Backwards, since the rows that were read last are still in the cache.
        token.table().pool().try_for_each(self.slots.iter().enumerate().rev(), |(number, slot)| {
            // SAFETY: no row is in two slots.
            let token = unsafe { token.for_task() };
            slot.update(token, step, |sums| add_up(number, sums))
        })
    }
}

impl Drop for PassRows {
    fn drop(&mut self) {
        if !self.table().process().is_current() {
            return;
        }
        self.note_rows();
        if let Some(is_due) = self.is_due {
            self.table().end_epoch_of_pass(is_due);
        }
    }
}

fn not_pinned() -> Error {
    Error::state("these row numbers are not those that the open pass has pinned")
}
