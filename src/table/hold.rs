//! What a pass has of the table: row numbers from its feed on, and the rows while it is open.
//!
//! A feed marks nothing as held. Which rows a pass holds is worked out from its row numbers, and
//! only if a row could otherwise be freed: at a removal or a spill, or when a pass leaves reserved
//! rows that it never pushed. Ordinary training does none of these.

use std::ops::Deref;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};

use super::gather::Gather;
use super::shard::Placed;
use super::update::Update;
use super::{Bags, Bins, Bitmap, Gradients, RowGroups, Step, Table};
use crate::error::Result;
use crate::runtime::buffer::Buffer;
use crate::runtime::{Cancel, lock, write};
use crate::simd::BURST;

/// Keys in one lookup task, and tasks per thread between two rounds of inserts.
const GRAIN: usize = 32 << 10;
const ROUND: usize = 8;

/// A key and its reserved row.
#[derive(Clone, Copy)]
#[repr(C, packed(4))]
pub(super) struct Reservation {
    pub key: u64,
    pub row: u32,
}

/// The row of each key of a pass, in the keys' order.
pub struct RowNumbers {
    rows: Buffer<u32>,
    bitmap: OnceLock<Bitmap>,
    is_void: AtomicBool,
}

impl Deref for RowNumbers {
    type Target = [u32];

    fn deref(&self) -> &[u32] {
        &self.rows
    }
}

impl RowNumbers {
    pub(super) fn bitmap(&self, table: &Table) -> &Bitmap {
        self.bitmap.get_or_init(|| {
            let mut bitmap = Bitmap::new(table.store.row_limit());
            self.rows.iter().for_each(|&row| bitmap.insert(row));
            bitmap
        })
    }
}

#[derive(Default)]
pub(super) struct Holds {
    fed: Vec<Arc<RowNumbers>>,
    /// Holds and expected feeds that are alive, void or not.
    passes: usize,
    /// Feeds under way. Their row numbers are not known yet, so they count as holding every row.
    feeding: usize,
    /// Rows to free once no pass holds them, unless they have been pushed by then. By shard;
    /// empty if there are none.
    leftovers: Vec<Vec<Reservation>>,
}

pub(super) struct HeldRows<'a> {
    holds: &'a Holds,
    table: &'a Table,
}

impl HeldRows<'_> {
    pub fn contains(&self, row: u32) -> bool {
        self.holds.feeding > 0
            || self.holds.fed.iter().any(|pass| pass.bitmap(self.table).contains(row))
    }
}

impl Holds {
    pub fn held_rows<'a>(&'a self, table: &'a Table) -> HeldRows<'a> {
        HeldRows { holds: self, table }
    }

    pub fn fed(&self) -> Vec<Arc<RowNumbers>> {
        self.fed.clone()
    }

    /// Makes every hold void, before reserved rows are freed and others move. No pass may be open.
    pub fn revoke(&mut self) {
        self.fed.drain(..).for_each(|pass| pass.is_void.store(true, Ordering::Relaxed));
        self.leftovers.clear();
    }

    pub fn add_leftovers(&mut self, by_shard: Vec<Vec<Reservation>>) {
        if !self.leftovers.is_empty() {
            self.leftovers.iter_mut().zip(by_shard).for_each(|(old, new)| old.extend(new));
        } else if by_shard.iter().any(|rows| !rows.is_empty()) {
            self.leftovers = by_shard;
        }
    }
}

/// Keeps a fed pass's rows from being freed or reused, until it is dropped.
pub struct Hold {
    table: Arc<Table>,
    numbers: Arc<RowNumbers>,
    reserved: Vec<Vec<Reservation>>,
}

impl Hold {
    pub fn row_numbers(&self) -> &Arc<RowNumbers> {
        &self.numbers
    }

    /// Under a limit on memory, a pass may have to wait for its rows or give them up, and must then
    /// be fed again. This cannot become true while a pass is open.
    pub fn is_void(&self) -> bool {
        self.numbers.is_void.load(Ordering::Relaxed)
    }
}

/// Makes a pass count as fed while it is still being parsed.
pub struct ExpectedFeed(Arc<Table>);

impl Drop for ExpectedFeed {
    fn drop(&mut self) {
        lock(&self.0.holds).passes -= 1;
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if self.table.process.is_current() {
            let mut holds = lock(&self.table.holds);
            holds.fed.retain(|pass| !Arc::ptr_eq(pass, &self.numbers));
            holds.passes -= 1;
            if !self.is_void() {
                holds.add_leftovers(std::mem::take(&mut self.reserved));
            }
            drop(holds);
            self.table.free_leftovers();
        }
    }
}

impl Table {
    /// Gives every key a row number, reserving rows for new keys. No user can see a change.
    ///
    /// `recycled` may be the numbers of an ended pass, whose memory is then used again.
    pub fn feed(
        self: &Arc<Self>,
        keys: &[u64],
        recycled: Option<Arc<RowNumbers>>,
        cancel: &Cancel,
    ) -> Result<Hold> {
        let mut rows = recycled.and_then(Arc::into_inner).map(|old| old.rows).unwrap_or_default();
        rows.reset(keys.len())?;
        let mut reserved = vec![Vec::new(); self.shards.len()];
        let _turn = self.take_turn(cancel)?;
        lock(&self.holds).feeding += 1;
        let admitted = self.admit(keys, false, cancel);
        let is_void = AtomicBool::new(matches!(admitted, Ok(false)));
        let outcome = admitted.and_then(|is_admitted| match is_admitted {
            true => self.number_rows(keys, &mut rows, &mut reserved, cancel),
            false => Ok(()),
        });
        let rows = if outcome.is_ok() { rows } else { Buffer::default() };
        let numbers = Arc::new(RowNumbers { rows, bitmap: OnceLock::new(), is_void });
        // After an error, dropping the hold gives back what it had reserved.
        let hold = Hold { table: Arc::clone(self), numbers, reserved };
        {
            let mut holds = lock(&self.holds);
            (holds.feeding, holds.passes) = (holds.feeding - 1, holds.passes + 1);
            holds.fed.extend((!hold.is_void()).then(|| Arc::clone(&hold.numbers)));
        }
        self.free_leftovers();
        outcome.map(|()| hold)
    }

    pub fn expect_feed(self: &Arc<Self>) -> ExpectedFeed {
        lock(&self.holds).passes += 1;
        ExpectedFeed(Arc::clone(self))
    }

    pub(super) fn is_fed(&self) -> bool {
        lock(&self.holds).passes > 0
    }

    /// All threads look keys up read-only; then each shard takes the keys that it was missing.
    pub(super) fn number_rows(
        &self,
        keys: &[u64],
        rows: &mut [u32],
        reserved: &mut [Vec<Reservation>],
        cancel: &Cancel,
    ) -> Result<()> {
        let tasks = ROUND * self.pool.threads().min(64);
        let mut missing = Bins::default();
        for (keys, rows) in keys.chunks(tasks * GRAIN).zip(rows.chunks_mut(tasks * GRAIN)) {
            cancel.check()?;
            let parts = keys.chunks(GRAIN).zip(rows.chunks_mut(GRAIN));
            let parts = parts.zip(missing.reset(tasks, self.shards.len())).enumerate();
            self.pool.for_each(parts, |(task, ((keys, rows), lists))| {
                let note_missing = |position: usize| {
                    let (key, position) = (keys[position], (task * GRAIN + position) as u32);
                    lists[self.shards.number_of(key)].push(Placed { key, position });
                };
                self.look_up(keys, rows, note_missing, |_| ());
            });
            let rows = as_atomics(rows);
            let shards = reserved.iter_mut().enumerate();
            let shards = shards.filter(|(shard, _)| missing.bin(*shard).flatten().next().is_some());
            self.pool.try_for_each(shards, |(number, reserved)| {
                let mut shard = write(&self.shards[number]);
                missing.bin(number).try_for_each(|keys| {
                    shard.find_or_reserve(self, keys, |entry, row, is_new| {
                        rows[entry.position as usize].store(row, Ordering::Relaxed);
                        if is_new {
                            reserved.push(Reservation { key: entry.key, row });
                        }
                    })
                })
            })?;
        }
        Ok(())
    }

    /// Frees the leftovers that no pass holds. An open pass or a feed puts it off until its end.
    #[allow(unsafe_code)]
    fn free_leftovers(&self) {
        if lock(&self.holds).leftovers.is_empty() {
            return;
        }
        let Ok(_gate) = self.monopolize() else { return };
        let mut holds = lock(&self.holds);
        if holds.feeding > 0 {
            return;
        }
        let leftovers = std::mem::take(&mut holds.leftovers);
        if leftovers.is_empty() || self.stats().reserved_rows == 0 {
            return;
        }
        let (held, has_tier) = (holds.held_rows(self), self.has_tier());
        let still_held = self.map_shards(leftovers.iter().map(Vec::len).sum(), |number| {
            // SAFETY: with the gate taken and no feed running, only a move between the tiers can touch
            // a row. So with a tier, a row is read only once the index shows that it is still this
            // shard's, whose lock covers it.
            let rows = unsafe { self.store.access(self.layout) };
            let mut shard = write(&self.shards[number]);
            let (mut still_held, mut unsure) = (Vec::new(), Vec::with_capacity(BURST));
            for burst in leftovers[number].chunks(BURST) {
                unsure.clear();
                for &entry in burst {
                    // Most have been pushed, which their rows tell much sooner than the index.
                    if has_tier || !rows.head(entry.row).exists() {
                        shard.index.prefetch(entry.key);
                        unsure.push(entry);
                    }
                }
                for &Reservation { key, row } in &unsure {
                    // The key may have been removed or spilled since. Its row is then free, and
                    // `bring_into_memory` may be filling it at this moment, for another shard.
                    if shard.index.find(key) != Some(row) || rows.head(row).exists() {
                        continue;
                    }
                    if held.contains(row) {
                        still_held.push(Reservation { key, row });
                    } else {
                        shard.free(key, row);
                    }
                }
            }
            still_held
        });
        holds.add_leftovers(still_held);
    }

    /// Makes reserved rows resident, which is faster than letting the first steps fault them in.
    pub fn prepare_to_write(&self, cancel: &Cancel) -> Result<()> {
        self.store.populate(&self.pool, cancel)
    }

    /// Shuts out raw-key calls, once those under way have finished.
    pub fn open_pass(self: &Arc<Self>) -> Result<PassRows> {
        *self.monopolize()? = true;
        Ok(PassRows { table: Arc::clone(self), is_due: None })
    }
}

#[allow(unsafe_code)]
fn as_atomics(values: &mut [u32]) -> &[AtomicU32] {
    // SAFETY: the two types have the same size and alignment, and the borrow is exclusive.
    unsafe { &*(std::ptr::from_mut(values) as *const [AtomicU32]) }
}

/// The right to use rows by number, which the one open pass has.
///
/// Its methods trust that the numbers come from a live [`Hold`] on the same table, which is why
/// they are private to the crate.
pub struct PassRows {
    table: Arc<Table>,
    /// Whether its end makes all changes so far due for a delta. `None` leaves no trace of the pass.
    pub(crate) is_due: Option<bool>,
}

impl PassRows {
    pub fn table(&self) -> &Table {
        &self.table
    }

    /// Writes one pulled row per bag, on this thread.
    pub(crate) fn gather(&self, bags: Bags<'_>, has_counts: bool, out: &mut [f32]) {
        Gather { table: &self.table, bags, has_counts, out }.run();
    }

    /// Updates every row in the groups once, on all threads.
    pub(crate) fn update(
        &mut self,
        RowGroups(groups): &RowGroups,
        gradients: impl Gradients,
        step: Step,
    ) -> Result<()> {
        let table = &*self.table;
        // No row is in two groups, so no two threads write the same one.
        table.pool.try_for_each(0..groups.bin_count(), |group| {
            let lists = &groups.bin(group).collect::<Vec<_>>();
            Update { table, lists, gradients, step }.run()
        })
    }
}

impl Drop for PassRows {
    fn drop(&mut self) {
        if self.table.process.is_current() {
            let mut is_open = write(&self.table.gate);
            if let Some(is_due) = self.is_due {
                self.table.end_epoch_of_pass(is_due);
            }
            *is_open = false;
            drop(is_open);
            self.table.free_leftovers();
        }
    }
}
