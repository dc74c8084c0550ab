//! Rows on their way to a GPU or back, perhaps on another thread and after their pass has ended.
//!
//! While any are, every call that uses the table's rows waits, except the opening of the next pass.
//! That pass takes the rows that are on their way back from the GPU's own copy.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use super::store::layout::Now;
use super::{PinnedRows, Table};
use crate::error::{Error, Result};
use crate::runtime::lock;

#[derive(Default)]
pub(super) struct Transfers {
    /// It rises only under the access lock, and falls only under `state`'s.
    running: AtomicUsize,
    state: Mutex<WriteBacks>,
    has_ended: Condvar,
    /// Rises whenever rows may have changed, so a copy that was made at one version is good until
    /// the next.
    version: AtomicU64,
}

#[derive(Default)]
struct WriteBacks {
    /// The version of the copy that is coming back. They come one at a time.
    running: Option<u64>,
    /// For the next call that waits.
    failure: Option<Error>,
}

impl Transfers {
    pub fn is_idle(&self) -> bool {
        self.running.load(Ordering::Acquire) == 0
    }

    pub fn wait_until_idle(&self) {
        drop(self.wait_while(|_| !self.is_idle()));
    }

    pub fn take_failure(&self) -> Result<()> {
        lock(&self.state).failure.take().map_or(Ok(()), Err)
    }

    fn wait_while(&self, waits: impl FnMut(&mut WriteBacks) -> bool) -> MutexGuard<'_, WriteBacks> {
        self.has_ended.wait_while(lock(&self.state), waits).unwrap_or_else(PoisonError::into_inner)
    }
}

/// The right to copy a pin's rows, for a table that trains only on such copies.
pub struct RowTransfer {
    // Dropped in this order, so that whoever has waited finds the rows unpinned.
    pinned: PinnedRows,
    running: Running,
    /// What rows that come back are stamped with.
    pub(super) began: Now,
}

struct Running {
    table: Arc<Table>,
    is_write_back: bool,
}

impl Drop for Running {
    fn drop(&mut self) {
        let transfers = &self.table.locks.transfers;
        let mut state = lock(&transfers.state);
        state.running.take_if(|_| self.is_write_back);
        transfers.running.fetch_sub(1, Ordering::Release);
        drop(state);
        transfers.has_ended.notify_all();
    }
}

impl RowTransfer {
    /// Waits until the table has all rows but those of the copy with the version `except`. Returns
    /// `None` if the pin is stale.
    pub(crate) fn to_device(pinned: &PinnedRows, except: Option<u64>) -> Option<Self> {
        let transfer = Self::begin(pinned);
        let transfers = &pinned.table().locks.transfers;
        drop(transfers.wait_while(|state| state.running.is_some() && state.running != except));
        (!pinned.is_stale()).then_some(transfer)
    }

    /// For the open pass's copy with that version. It waits for the write-back before it.
    pub(crate) fn from_device(pinned: &PinnedRows, version: u64) -> Self {
        let mut transfer = Self::begin(pinned);
        let transfers = &pinned.table().locks.transfers;
        transfers.wait_while(|state| state.running.is_some()).running = Some(version);
        transfer.running.is_write_back = true;
        transfer
    }

    fn begin(pinned: &PinnedRows) -> Self {
        let table = Arc::clone(pinned.table());
        table.between_calls(|| table.locks.transfers.running.fetch_add(1, Ordering::Relaxed));
        let began = table.now();
        Self { pinned: pinned.clone(), running: Running { table, is_write_back: false }, began }
    }

    pub(crate) fn table(&self) -> &Table {
        &self.running.table
    }

    pub(super) fn pinned(&self) -> &PinnedRows {
        &self.pinned
    }

    /// Leaves the error of a write-back for the call that waits for it.
    pub(crate) fn fail(&self, error: Error) {
        lock(&self.table().locks.transfers.state).failure.get_or_insert(error);
    }
}

impl Table {
    /// Until a GPU's rows are back. It returns the error of any that could not come.
    pub fn wait_for_write_back(&self) -> Result<()> {
        self.process().check()?;
        drop(self.locks.transfers.wait_while(|state| state.running.is_some()));
        self.check_write_back()
    }

    pub(crate) fn is_writing_back(&self) -> bool {
        lock(&self.locks.transfers.state).running.is_some()
    }

    /// As [`Self::wait_for_write_back`], but only of those that have ended.
    pub(crate) fn check_write_back(&self) -> Result<()> {
        self.locks.transfers.take_failure()
    }

    pub(crate) fn version(&self) -> u64 {
        self.locks.transfers.version.load(Ordering::Relaxed)
    }

    /// Returns the new version.
    pub(crate) fn note_change(&self) -> u64 {
        self.locks.transfers.version.fetch_add(1, Ordering::Relaxed) + 1
    }
}
