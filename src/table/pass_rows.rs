//! Pull and push by row number, for the one pass that may be open on a table.

use std::sync::Arc;

use super::access::PassGuard;
use super::kernels::gather::Gather;
use super::kernels::update::Update;
use super::{Bags, Gradients, RowGroups, Step, Table};
use crate::error::Result;

/// The right to use rows by number, which the one open pass has.
///
/// Its methods trust that the numbers come from a live [`super::PinnedRows`] on the same table,
/// which is why they are private to the crate.
pub struct PassRows {
    pub(super) guard: PassGuard,
    /// Whether its end makes all changes so far due for a delta. `None` leaves no trace of the pass.
    pub(crate) is_due: Option<bool>,
}

impl Table {
    /// Refuses calls by key from now on, once those under way have finished.
    pub fn open_pass(self: &Arc<Self>) -> Result<PassRows> {
        Ok(PassRows { guard: PassGuard::acquire(self)?, is_due: None })
    }
}

impl PassRows {
    pub fn table(&self) -> &Table {
        self.guard.table()
    }

    /// Writes one pulled row per bag, on this thread.
    pub(crate) fn gather(&self, bags: Bags<'_>, has_counts: bool, out: &mut [f32]) {
        Gather { token: self.guard.read_token(), bags, has_counts, out }.run();
    }

    /// Updates every row in the groups once, on all threads.
    #[allow(unsafe_code)]
    pub(crate) fn update(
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

impl Drop for PassRows {
    fn drop(&mut self) {
        if let Some(is_due) = self.is_due.filter(|_| self.table().process().is_current()) {
            self.table().end_epoch_of_pass(is_due);
        }
    }
}
