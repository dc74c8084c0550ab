//! Gives a pass's keys their row numbers, and keeps those rows in place until the pass is released.
//!
//! Pinning marks no row. The set of pinned rows is worked out from the passes' row numbers, and only
//! when a row could otherwise be freed: at a removal or a spill, or when a pass leaves reserved rows
//! that it never pushed. Ordinary training does none of these.

use std::ops::Deref;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use super::lifecycle::changes::RowList;
use super::store::bitmap::Bitmap;
use super::store::lookup::{KEYS_PER_TASK, keys_per_round};
use super::store::shard::KeyPosition;
use super::{Bins, Table};
use crate::error::Result;
use crate::runtime::buffer::{Buffer, as_atomics};
use crate::runtime::{Cancel, lock, write};
use crate::simd::BURST;

/// A row that is set aside for a key that has not been pushed yet.
#[derive(Clone, Copy)]
#[repr(C, packed(4))]
pub(super) struct Reservation {
    pub key: u64,
    pub row: u32,
}

/// Tells one call of [`Table::pin_keys`] from every other, on any table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PinId(u64);

impl PinId {
    fn next() -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        Self(COUNT.fetch_add(1, Ordering::Relaxed))
    }
}

/// The row of each key of a pass, in the keys' order.
pub struct RowNumbers {
    id: PinId,
    rows: Buffer<u32>,
    bitmap: OnceLock<Bitmap>,
    is_stale: AtomicBool,
    /// For the saves that follow the pass.
    pub(super) list: Option<Arc<RowList>>,
}

impl Deref for RowNumbers {
    type Target = [u32];

    fn deref(&self) -> &[u32] {
        &self.rows
    }
}

impl RowNumbers {
    pub fn id(&self) -> PinId {
        self.id
    }

    pub(super) fn bitmap(&self, table: &Table) -> &Bitmap {
        self.bitmap.get_or_init(|| {
            let mut bitmap = Bitmap::new(table.store.row_limit());
            self.rows.iter().for_each(|&row| bitmap.insert(row));
            bitmap
        })
    }
}

/// A table's record of its pins.
#[derive(Default)]
pub(super) struct PinRegistry {
    pinned: Vec<Arc<RowNumbers>>,
    /// Counts the live pins, stale or not, and [`PendingLoad`]s.
    loaded_passes: usize,
    /// Calls of [`Table::pin_keys`] under way. Their rows are not known yet, so all count as pinned.
    pins_in_progress: usize,
    /// Reservations to free once no pass pins them, unless they have been pushed by then. By shard;
    /// empty if there are none.
    pending_frees: Vec<Vec<Reservation>>,
}

impl PinRegistry {
    pub fn is_pinned(&self, table: &Table, row: u32) -> bool {
        self.pins_in_progress > 0 || self.pinned.iter().any(|pass| pass.bitmap(table).contains(row))
    }

    pub fn pinned(&self) -> Vec<Arc<RowNumbers>> {
        self.pinned.clone()
    }

    pub fn has_loaded_pass(&self) -> bool {
        self.loaded_passes > 0
    }

    /// Makes every pin stale, before reserved rows are freed and others move. No pass may be open.
    pub fn revoke_all(&mut self) {
        self.pinned.drain(..).for_each(|pass| pass.is_stale.store(true, Ordering::Relaxed));
        self.pending_frees.clear();
    }

    pub fn free_later(&mut self, by_shard: Vec<Vec<Reservation>>) {
        if !self.pending_frees.is_empty() {
            self.pending_frees.iter_mut().zip(by_shard).for_each(|(old, new)| old.extend(new));
        } else if by_shard.iter().any(|rows| !rows.is_empty()) {
            self.pending_frees = by_shard;
        }
    }
}

/// Keeps a loaded pass's rows from being freed, moved or reused, until its last clone is dropped.
#[derive(Clone)]
pub struct PinnedRows(Arc<Registration>);

/// A pin's place in the table's [`PinRegistry`].
struct Registration {
    table: Arc<Table>,
    numbers: Arc<RowNumbers>,
    /// By shard.
    reserved: Vec<Vec<Reservation>>,
}

impl PinnedRows {
    pub fn row_numbers(&self) -> &Arc<RowNumbers> {
        &self.0.numbers
    }

    pub(crate) fn table(&self) -> &Arc<Table> {
        &self.0.table
    }

    /// As `drop`, but outside the `Arc`'s own, in which the race checker must ignore everything.
    #[cfg(all(test, feature = "race-check"))]
    pub(super) fn release(self) {
        drop(Arc::into_inner(self.0).expect("no other handle"));
    }

    /// Under a memory limit, a pass's rows may not fit yet, or may have been moved. Its keys must
    /// then be pinned again. This cannot become true while a pass is open.
    pub fn is_stale(&self) -> bool {
        self.0.numbers.is_stale.load(Ordering::Relaxed)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if self.table.process().is_current() {
            let mut pins = lock(&self.table.pins);
            pins.pinned.retain(|pass| !Arc::ptr_eq(pass, &self.numbers));
            pins.loaded_passes -= 1;
            if !self.numbers.is_stale.load(Ordering::Relaxed) {
                pins.free_later(std::mem::take(&mut self.reserved));
            }
            drop(pins);
            self.table.free_unpinned_reservations();
        }
    }
}

/// Makes a pass count as loaded while it is still being parsed.
pub struct PendingLoad(Arc<Table>);

impl Drop for PendingLoad {
    fn drop(&mut self) {
        lock(&self.0.pins).loaded_passes -= 1;
    }
}

impl Table {
    /// Gives every key a row number, reserving rows for new keys. No user can see a change.
    ///
    /// `recycled` may be the numbers of an ended pass, whose memory is then used again.
    pub fn pin_keys(
        self: &Arc<Self>,
        keys: &[u64],
        recycled: Option<Arc<RowNumbers>>,
        cancel: &Cancel,
    ) -> Result<PinnedRows> {
        let mut rows = recycled.and_then(Arc::into_inner).map(|old| old.rows).unwrap_or_default();
        rows.reset(keys.len())?;
        let mut reserved = vec![Vec::new(); self.shards.len()];
        let mut residency = self.lock_residency(cancel)?;
        lock(&self.pins).pins_in_progress += 1;
        let is_resident = residency.make_resident(keys, None, cancel);
        let is_stale = AtomicBool::new(matches!(is_resident, Ok(false)));
        let outcome = is_resident.and_then(|is_resident| match is_resident {
            true => self.find_or_reserve_rows(keys, &mut rows, &mut reserved, cancel),
            false => Ok(()),
        });
        let rows = if outcome.is_ok() { rows } else { Buffer::default() };
        let list = self.list_rows(keys, &rows);
        let bitmap = OnceLock::new();
        let numbers = Arc::new(RowNumbers { id: PinId::next(), rows, bitmap, is_stale, list });
        // After an error, dropping this gives back the rows that were reserved.
        let pinned =
            PinnedRows(Arc::new(Registration { table: Arc::clone(self), numbers, reserved }));
        {
            let mut pins = lock(&self.pins);
            pins.pins_in_progress -= 1;
            pins.loaded_passes += 1;
            pins.pinned.extend((!pinned.is_stale()).then(|| Arc::clone(pinned.row_numbers())));
        }
        self.free_unpinned_reservations();
        outcome.map(|()| pinned)
    }

    /// For keys that have no room until the open pass ends.
    pub(super) fn stale_pin(self: &Arc<Self>) -> PinnedRows {
        lock(&self.pins).loaded_passes += 1;
        let (rows, bitmap, list) = Default::default();
        let numbers =
            Arc::new(RowNumbers { id: PinId::next(), rows, bitmap, is_stale: true.into(), list });
        PinnedRows(Arc::new(Registration {
            table: Arc::clone(self),
            numbers,
            reserved: Vec::new(),
        }))
    }

    pub fn announce_load(self: &Arc<Self>) -> PendingLoad {
        lock(&self.pins).loaded_passes += 1;
        PendingLoad(Arc::clone(self))
    }

    /// In rounds: all threads look keys up read-only, and then each shard inserts those it lacked.
    fn find_or_reserve_rows(
        &self,
        keys: &[u64],
        rows: &mut [u32],
        reserved: &mut [Vec<Reservation>],
        cancel: &Cancel,
    ) -> Result<()> {
        let round = keys_per_round(self.pool());
        let mut missing = Bins::default();
        let rounds = keys.chunks(round).zip(rows.chunks_mut(round));
        let has_grown_ahead = AtomicBool::new(false);
        for ((keys, rows), later_rounds) in rounds.zip((0..keys.len().div_ceil(round)).rev()) {
            cancel.check()?;
            let tasks = keys.chunks(KEYS_PER_TASK).zip(rows.chunks_mut(KEYS_PER_TASK));
            let tasks = tasks.zip(missing.reset(round / KEYS_PER_TASK, self.shards.len()));
            self.pool().for_each(tasks.enumerate(), |(task, ((keys, rows), lists))| {
                self.look_up(keys, rows, |position| {
                    let key = keys[position];
                    let position = (task * KEYS_PER_TASK + position) as u32;
                    lists[self.shards.number_of(key)].push(KeyPosition { key, position });
                });
            });
            let rows = as_atomics(rows);
            let shards = reserved.iter_mut().enumerate();
            let shards = shards.filter(|(shard, _)| missing.bin(*shard).flatten().next().is_some());
            self.pool().try_for_each(shards, |(number, reserved)| {
                let mut shard = write(&self.shards[number]);
                // Growth in the usual small steps would move each key several times. A memory limit
                // allows for no others, though.
                let count: usize = missing.bin(number).map(<[_]>::len).sum();
                if later_rounds > 0 && !self.has_tier() && !shard.index.has_room_for(count) {
                    let expected = (count * later_rounds / 2).min(2 * shard.index.len());
                    shard.index.reserve(count + expected)?;
                    has_grown_ahead.store(true, Ordering::Relaxed);
                }
                // Neighbouring shards' lists have their lengths in one cache line.
                let mut own = std::mem::take(reserved);
                let outcome = missing.bin(number).try_for_each(|keys| {
                    shard.find_or_reserve(self, keys, |entry, row, is_new| {
                        rows[entry.position as usize].store(row, Ordering::Relaxed);
                        if is_new {
                            own.push(Reservation { key: entry.key, row });
                        }
                    })
                });
                *reserved = own;
                outcome
            })?;
        }
        if has_grown_ahead.into_inner() {
            self.pool()
                .try_for_each(self.shards.iter(), |shard| write(shard).index.shrink_to_fit())?;
        }
        Ok(())
    }

    /// Does the pending frees. An open pass or a running `pin_keys` puts them off until its end.
    pub(super) fn free_unpinned_reservations(&self) {
        self.do_pending_frees();
        if self.config.has_admission() {
            self.release_unadmitted_rows();
        }
    }

    fn do_pending_frees(&self) {
        if lock(&self.pins).pending_frees.is_empty() {
            return;
        }
        let Some((mut access, _no_write_back)) = self.lock_to_free() else { return };
        let mut pins = lock(&self.pins);
        if pins.pins_in_progress > 0 {
            return;
        }
        let pending = std::mem::take(&mut pins.pending_frees);
        if pending.is_empty() || self.stats().reserved_rows == 0 {
            return;
        }
        let no_pass = access.no_open_pass();
        let has_tier = self.has_tier();
        let still_pinned = self.map_shards(pending.iter().map(Vec::len).sum(), |number| {
            let mut shard = no_pass.lock_shard_to_free(number);
            let (shard, rows) = shard.split();
            let mut still_pinned = Vec::new();
            let mut candidates = Vec::with_capacity(BURST);
            for burst in pending[number].chunks(BURST) {
                candidates.clear();
                for &entry in burst {
                    // Most have been pushed, which their rows tell much sooner than the index. With
                    // a tier, the row may have gone to another shard, and must not be read yet.
                    if has_tier || !rows.head(entry.row).exists() {
                        shard.index.prefetch(entry.key);
                        candidates.push(entry);
                    }
                }
                for &Reservation { key, row } in &candidates {
                    // The key may have been removed or spilled since. Its row is then free, and
                    // `bring_into_memory` may be filling it at this moment, for another shard.
                    if shard.index.find(key) != Some(row) || rows.head(row).exists() {
                        continue;
                    }
                    if pins.is_pinned(self, row) {
                        still_pinned.push(Reservation { key, row });
                    } else {
                        shard.free(key, row);
                    }
                }
            }
            still_pinned
        });
        pins.free_later(still_pinned);
    }

    /// Faults in the pages of reserved rows, which is faster than leaving it to the first steps.
    pub fn prepare_to_write(&self, cancel: &Cancel) -> Result<()> {
        self.store.populate(self.pool(), cancel)
    }
}
