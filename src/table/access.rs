//! The table's locks, and the tokens that prove the right to touch rows.
//!
//! Rows lie in raw memory and have no lock each. The only way to one is a [`ReadToken`] or a
//! [`WriteToken`]. Only this module makes those, and each borrows the guard that justifies it:
//!
//! | Guard | Holds | Covers |
//! |---|---|---|
//! | [`PassGuard`] | The open-pass flag, which refuses calls by key | The rows that the pass has pinned |
//! | [`RowTransfer`] | A count that makes all calls wait, and the transfer lock | The rows that it has pinned |
//! | [`NoOpenPass`], with a shard's lock | The access lock | That shard's rows |
//! | [`ExclusiveTable`] | The access lock for writing, and the residency lock | Every row |
//! | [`ResidencyGuard`], with a shard's lock | The residency lock | That shard's unpinned rows |
//!
//! The *residency lock* keeps keys from moving between memory and the SSD. It is all that
//! [`Table::pin_keys`] takes, so a preload can run beside an open pass.
//!
//! A save lets go of the access lock whenever it changes no row. Pulls then go on, and every other
//! call waits for the save's end.
//!
//! A token does not list its rows. Their numbers must come from what it covers: the locked shard's
//! index, or the pass's pins.
//!
//! Lock order: the set's shares of memory; then, for tables by rising number, residency, access and
//! transfer; the pin registry; shards by rising number; then any one other.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard, TryLockError};
use std::time::{Duration, Instant};

use super::store::rows::{Rows, RowsMut};
use super::store::shard::Shard;
use super::transfers::Transfers;
use super::{Layout, RowTransfer, Table};
use crate::error::{Error, Result};
use crate::runtime::{Cancel, lock, read, write};

/// The most that a save waits for pulls to take their turn.
const TURN_OF_PULLS: Duration = Duration::from_millis(5);

#[derive(Default)]
pub(super) struct Locks {
    residency_lock: Mutex<()>,
    /// Its value says whether a pass is open.
    access_lock: RwLock<bool>,
    /// Held for writing while a device's rows come back, and for reading while they go out.
    transfer_lock: RwLock<()>,
    pub transfers: Transfers,
    /// Changes only under the access lock for writing. `save_lock` is held while it is set.
    is_saving: AtomicBool,
    save_lock: Mutex<()>,
    waiting_pulls: AtomicUsize,
}

/// The right to read rows. It is the table's address and nothing more.
#[derive(Clone, Copy)]
pub(super) struct ReadToken<'a>(&'a Table);

impl<'a> ReadToken<'a> {
    #[inline(always)]
    pub fn table(self) -> &'a Table {
        self.0
    }

    #[inline(always)]
    pub fn rows(self) -> Rows<'a> {
        self.rows_with(self.0.layout)
    }

    /// For a kernel that has the table's layout as a constant.
    #[inline(always)]
    pub fn rows_with(self, layout: Layout) -> Rows<'a> {
        assert!(layout == self.0.layout);
        // SAFETY: the token borrows a guard that keeps writers away.
        unsafe { self.0.store.rows(layout) }
    }
}

/// The right to read and write rows. Like a `&mut`, it cannot be copied.
pub(super) struct WriteToken<'a>(&'a Table);

/// The right to write every row, and so to move rows.
pub(super) struct AllRowsToken<'a>(WriteToken<'a>);

impl<'a> AllRowsToken<'a> {
    /// The two guards together are what an [`ExclusiveTable`] has.
    pub fn new(residency: &'a mut ResidencyGuard<'_>, access: &'a mut AccessGuard<'_>) -> Self {
        assert!(std::ptr::eq(residency.table, access.table));
        access.shut_out_pulls();
        access.table.note_change();
        access.table.note_unlisted_change();
        Self(WriteToken(access.table))
    }

    pub fn into_write_token(self) -> WriteToken<'a> {
        self.0
    }
}

impl<'a> WriteToken<'a> {
    #[inline(always)]
    pub fn table(&self) -> &'a Table {
        self.0
    }

    pub fn reborrow(&mut self) -> WriteToken<'_> {
        WriteToken(self.0)
    }

    /// A token for one task of a parallel job.
    ///
    /// # Safety
    ///
    /// No two of the tokens that are alive at once may be used on the same row.
    pub unsafe fn for_task(&self) -> WriteToken<'_> {
        WriteToken(self.0)
    }

    #[inline(always)]
    pub fn rows(self) -> RowsMut<'a> {
        let layout = self.0.layout;
        self.rows_with(layout)
    }

    /// For a kernel that has the table's layout as a constant.
    #[inline(always)]
    pub fn rows_with(self, layout: Layout) -> RowsMut<'a> {
        assert!(layout == self.0.layout);
        // SAFETY: the token mutably borrows a guard that keeps readers and writers away.
        unsafe { self.0.store.rows_mut(layout) }
    }
}

/// Proof that no pass is open, so that each shard's lock covers its rows.
#[derive(Clone, Copy)]
pub(super) struct NoOpenPass<'a>(&'a Table);

impl<'a> NoOpenPass<'a> {
    pub fn table(self) -> &'a Table {
        self.0
    }

    pub fn read_all_shards(self) -> AllShards<'a> {
        AllShards { table: self.0, shards: self.0.shards.iter().map(read).collect() }
    }

    pub fn lock_shard(self, number: usize) -> LockedShard<'a> {
        self.0.note_change();
        self.0.note_unlisted_change();
        self.lock_shard_to_free(number)
    }

    /// For a caller that changes no row that a pass has pinned.
    pub fn lock_shard_to_free(self, number: usize) -> LockedShard<'a> {
        LockedShard { table: self.0, shard: write(&self.0.shards[number]) }
    }
}

/// Every shard's read lock, with no pass open.
pub(super) struct AllShards<'a> {
    table: &'a Table,
    shards: Vec<RwLockReadGuard<'a, Shard>>,
}

impl AllShards<'_> {
    pub fn iter(&self) -> impl Iterator<Item = &Shard> {
        self.shards.iter().map(Deref::deref)
    }

    pub fn read_token(&self) -> ReadToken<'_> {
        ReadToken(self.table)
    }
}

/// One shard's write lock, with no pass open.
pub(super) struct LockedShard<'a> {
    table: &'a Table,
    shard: RwLockWriteGuard<'a, Shard>,
}

impl<'a> LockedShard<'a> {
    pub fn table(&self) -> &'a Table {
        self.table
    }

    pub fn write_token(&mut self) -> WriteToken<'_> {
        WriteToken(self.table)
    }

    /// The shard's index, and its rows.
    pub fn split(&mut self) -> (&mut Shard, RowsMut<'_>) {
        (&mut self.shard, WriteToken(self.table).rows())
    }
}

impl Deref for LockedShard<'_> {
    type Target = Shard;

    fn deref(&self) -> &Shard {
        &self.shard
    }
}

impl DerefMut for LockedShard<'_> {
    fn deref_mut(&mut self) -> &mut Shard {
        &mut self.shard
    }
}

/// The residency lock. A pass may be open.
pub(super) struct ResidencyGuard<'a> {
    table: &'a Table,
    _lock: MutexGuard<'a, ()>,
}

impl<'a> ResidencyGuard<'a> {
    pub fn table(&self) -> &'a Table {
        self.table
    }

    /// Locks a shard for `work`, which may touch only the rows that no pass has pinned. It gets no
    /// token, so it cannot run a kernel on them.
    pub fn with_unpinned_rows<R>(
        &self,
        shard: usize,
        work: impl FnOnce(&mut Shard, RowsMut<'_>) -> R,
    ) -> R {
        work(&mut write(&self.table.shards[shard]), WriteToken(self.table).rows())
    }
}

/// The access lock for writing: no pass is open, and no call by key runs.
pub(super) struct AccessGuard<'a> {
    table: &'a Table,
    /// `None` while a save lets pulls go on.
    lock: Option<RwLockWriteGuard<'a, bool>>,
    save: Option<MutexGuard<'a, ()>>,
}

impl<'a> AccessGuard<'a> {
    fn new(table: &'a Table, lock: RwLockWriteGuard<'a, bool>) -> Self {
        Self { table, lock: Some(lock), save: None }
    }

    pub fn no_open_pass(&mut self) -> NoOpenPass<'_> {
        self.shut_out_pulls();
        NoOpenPass(self.table)
    }

    fn shut_out_pulls(&mut self) {
        let locks = &self.table.locks;
        self.lock.get_or_insert_with(|| {
            // The lock alone would let a writer that comes right back starve them.
            let start = Instant::now();
            while locks.waiting_pulls.load(Ordering::Relaxed) > 0 && start.elapsed() < TURN_OF_PULLS
            {
                std::thread::yield_now();
            }
            write(&locks.access_lock)
        });
    }
}

impl Drop for AccessGuard<'_> {
    fn drop(&mut self) {
        if self.save.is_some() {
            self.shut_out_pulls();
            self.table.locks.is_saving.store(false, Ordering::Relaxed);
        }
    }
}

/// The table's exclusive lock: no pass is open, no keys are being pinned, and no other call runs.
///
/// It follows the rules of a `&mut`: any number of scans can share it, and a change needs it alone.
///
/// ```
/// # use boxps::{error::Result, runtime::Cancel, table::Table};
/// # fn with(table: &Table, cancel: &Cancel) -> Result<()> {
/// let mut exclusive = table.lock_exclusive(cancel)?;
/// exclusive.scan(0, cancel, |_| true, |_| Ok(drop(exclusive.clock())))?;
/// table.pool().run(2, |_| drop(exclusive.clock()));
/// exclusive.decay(0.5);
/// # Ok(()) }
/// ```
///
/// So rows cannot decay while they are read:
///
/// ```compile_fail,E0596
/// # use boxps::{error::Result, runtime::Cancel, table::Table};
/// # fn with(table: &Table, cancel: &Cancel) -> Result<()> {
/// let mut exclusive = table.lock_exclusive(cancel)?;
/// exclusive.scan(0, cancel, |_| true, |_| Ok(drop(exclusive.decay(0.5))))?;
/// # Ok(()) }
/// ```
///
/// Nor on two threads at once:
///
/// ```compile_fail,E0596
/// # use boxps::{error::Result, runtime::Cancel, table::Table};
/// # fn with(table: &Table, cancel: &Cancel) -> Result<()> {
/// let mut exclusive = table.lock_exclusive(cancel)?;
/// table.pool().run(2, |_| drop(exclusive.decay(0.5)));
/// # Ok(()) }
/// ```
pub struct ExclusiveTable<'a> {
    // Unlocked in this order.
    pub(super) access: AccessGuard<'a>,
    pub(super) residency: ResidencyGuard<'a>,
}

impl<'a> ExclusiveTable<'a> {
    pub fn table(&self) -> &'a Table {
        self.access.table
    }

    pub(super) fn read_token(&self) -> ReadToken<'_> {
        ReadToken(self.table())
    }

    pub(super) fn write_token(&mut self) -> WriteToken<'_> {
        self.all_rows().into_write_token()
    }

    /// For an export's marks, of which the table's lists of changes are told in another way.
    pub(super) fn token_for_marks(&mut self) -> WriteToken<'_> {
        self.access.shut_out_pulls();
        self.table().note_change();
        WriteToken(self.table())
    }

    /// In a save, lets pulls go on until the next change of a row.
    pub(super) fn admit_pulls(&mut self) {
        self.access.lock.take_if(|_| self.access.save.is_some());
    }

    pub(super) fn all_rows(&mut self) -> AllRowsToken<'_> {
        AllRowsToken::new(&mut self.residency, &mut self.access)
    }

    pub(super) fn no_open_pass(&mut self) -> NoOpenPass<'_> {
        self.access.no_open_pass()
    }
}

/// What a call by key holds. With an SSD tier it may move keys, and so needs the exclusive lock.
pub(super) enum KeyCallGuard<'a> {
    Shared { table: &'a Table, _lock: RwLockReadGuard<'a, bool> },
    Exclusive(ExclusiveTable<'a>),
}

impl KeyCallGuard<'_> {
    pub fn no_open_pass(&mut self) -> NoOpenPass<'_> {
        match self {
            Self::Shared { table, .. } => NoOpenPass(table),
            Self::Exclusive(exclusive) => exclusive.no_open_pass(),
        }
    }
}

/// Keeps the open-pass flag set until it is dropped. It holds no lock, so it can change threads.
pub(super) struct PassGuard(Arc<Table>);

impl PassGuard {
    /// Waits for the calls by key that are under way, but not for a GPU's transfers.
    pub fn acquire(table: &Arc<Table>) -> Result<Self> {
        *refuse_if_open(table.write_access())? = true;
        Ok(Self(Arc::clone(table)))
    }

    pub fn table(&self) -> &Table {
        &self.0
    }

    pub fn read_token(&self) -> ReadToken<'_> {
        ReadToken(&self.0)
    }

    pub fn write_token(&mut self) -> WriteToken<'_> {
        WriteToken(&self.0)
    }
}

impl Drop for PassGuard {
    fn drop(&mut self) {
        if self.0.process().is_current() {
            *write(&self.0.locks.access_lock) = false;
            self.0.free_unpinned_reservations();
        }
    }
}

impl RowTransfer {
    pub(super) fn reading<R>(&self, work: impl FnOnce(ReadToken<'_>) -> R) -> R {
        let _lock = read(&self.table().locks.transfer_lock);
        work(ReadToken(self.table()))
    }

    pub(super) fn writing<R>(&self, work: impl FnOnce(WriteToken<'_>) -> R) -> R {
        let _lock = write(&self.table().locks.transfer_lock);
        work(WriteToken(self.table()))
    }
}

impl Table {
    /// Runs `start` while no call by key does. A pass may be open.
    pub(super) fn between_calls<R>(&self, start: impl FnOnce() -> R) -> R {
        let _lock = self.write_access();
        start()
    }

    /// For freeing rows that nothing has pinned, which need not wait for the end of a transfer.
    /// `None` if a pass is open.
    pub(super) fn lock_to_free(&self) -> Option<(AccessGuard<'_>, RwLockReadGuard<'_, ()>)> {
        let lock = refuse_if_open(self.write_access()).ok()?;
        Some((AccessGuard::new(self, lock), read(&self.locks.transfer_lock)))
    }

    /// `None` if a pass is open, or a transfer is under way.
    pub(super) fn try_lock_access(&self) -> Option<AccessGuard<'_>> {
        let (access, _no_write_back) = self.lock_to_free()?;
        self.locks.transfers.is_idle().then_some(access)
    }

    /// Fails if a pass is open.
    pub fn lock_exclusive(&self, cancel: &Cancel) -> Result<ExclusiveTable<'_>> {
        // Refuse an open pass at once, and not after waiting for the next one's keys to be pinned.
        drop(self.lock_access_to_read()?);
        let residency = self.lock_residency(cancel)?;
        Ok(ExclusiveTable { access: self.lock_access()?, residency })
    }

    /// See [`super::TableSet::lock_for_save`].
    pub(super) fn lock_for_save(&self, cancel: &Cancel) -> Result<ExclusiveTable<'_>> {
        let mut exclusive = self.lock_exclusive(cancel)?;
        exclusive.journal().check_is_not_writing()?;
        exclusive.undo_failed_export()?;
        exclusive.access.save = Some(lock(&self.locks.save_lock));
        self.locks.is_saving.store(true, Ordering::Relaxed);
        exclusive.admit_pulls();
        Ok(exclusive)
    }

    /// For a call that changes nothing, and so can run beside a save. Fails if a pass is open.
    pub(super) fn lock_for_pull(&self, cancel: &Cancel) -> Result<KeyCallGuard<'_>> {
        loop {
            let _lock = self.lock_access_to_read()?;
            // A save has the residency lock, so no key moves meanwhile.
            if !self.has_tier() || self.locks.is_saving.load(Ordering::Relaxed) {
                return Ok(KeyCallGuard::Shared { table: self, _lock });
            }
            drop(_lock);
            if let Some(residency) = self.try_lock_residency() {
                let access = self.lock_access()?;
                return Ok(KeyCallGuard::Exclusive(ExclusiveTable { access, residency }));
            }
            cancel.check()?;
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    /// Fails if a pass is open.
    pub(super) fn lock_for_key_call(&self, cancel: &Cancel) -> Result<KeyCallGuard<'_>> {
        Ok(match self.has_tier() {
            true => KeyCallGuard::Exclusive(self.lock_exclusive(cancel)?),
            false => KeyCallGuard::Shared { table: self, _lock: self.lock_access_shared()? },
        })
    }

    pub(super) fn lock_residency(&self, cancel: &Cancel) -> Result<ResidencyGuard<'_>> {
        Ok(ResidencyGuard { table: self, _lock: cancel.lock(&self.locks.residency_lock)? })
    }

    /// `None` if it is taken.
    pub(super) fn try_lock_residency(&self) -> Option<ResidencyGuard<'_>> {
        let _lock = match self.locks.residency_lock.try_lock() {
            Ok(guard) => guard,
            Err(TryLockError::Poisoned(guard)) => guard.into_inner(),
            Err(TryLockError::WouldBlock) => return None,
        };
        Some(ResidencyGuard { table: self, _lock })
    }

    /// Fails if a pass is open.
    pub(super) fn lock_access(&self) -> Result<AccessGuard<'_>> {
        Ok(AccessGuard::new(self, self.after_transfers(|| self.write_access())?))
    }

    fn lock_access_shared(&self) -> Result<RwLockReadGuard<'_, bool>> {
        let guard = self.after_transfers(|| self.after_save(|| read(&self.locks.access_lock)))?;
        self.locks.transfers.take_failure().map(|()| guard)
    }

    /// As [`Self::lock_access_shared`], but a save may be under way.
    fn lock_access_to_read(&self) -> Result<RwLockReadGuard<'_, bool>> {
        self.locks.waiting_pulls.fetch_add(1, Ordering::Relaxed);
        let guard = self.after_transfers(|| read(&self.locks.access_lock));
        self.locks.waiting_pulls.fetch_sub(1, Ordering::Relaxed);
        let guard = guard?;
        self.locks.transfers.take_failure().map(|()| guard)
    }

    fn write_access(&self) -> RwLockWriteGuard<'_, bool> {
        self.after_save(|| write(&self.locks.access_lock))
    }

    fn after_save<G>(&self, lock_access: impl Fn() -> G) -> G {
        loop {
            let guard = lock_access();
            if !self.locks.is_saving.load(Ordering::Relaxed) {
                return guard;
            }
            drop(guard);
            drop(lock(&self.locks.save_lock));
        }
    }

    fn after_transfers<G: Deref<Target = bool>>(&self, lock: impl Fn() -> G) -> Result<G> {
        loop {
            let guard = refuse_if_open(lock())?;
            if self.locks.transfers.is_idle() {
                return Ok(guard);
            }
            // A transfer's end takes this lock too.
            drop(guard);
            self.locks.transfers.wait_until_idle();
        }
    }
}

fn refuse_if_open<G: Deref<Target = bool>>(is_pass_open: G) -> Result<G> {
    if *is_pass_open {
        return Err(Error::state("a pass is open on this table; call end_pass() first"));
    }
    Ok(is_pass_open)
}
