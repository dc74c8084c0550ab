//! Brings keys' rows into memory, and makes room for them there.

use std::sync::atomic::Ordering;

use super::budget::{Budget, Demand};
use super::compact::compact_memory;
use super::not_beside_open_pass;
use crate::error::Result;
use crate::runtime::{Cancel, lock};
use crate::table::access::{AccessGuard, AllRowsToken, ResidencyGuard};
use crate::table::store::bitmap::Bitmap;
use crate::table::store::index::NO_ROW;
use crate::table::store::lookup::KEYS_PER_TASK;
use crate::table::store::rows::VectorAllocator;
use crate::table::store::shard::KeyPosition;
use crate::table::{ExclusiveTable, Table};

impl ResidencyGuard<'_> {
    /// Brings these keys' rows into memory, and leaves room for those that are new.
    ///
    /// Returns false if they fit only once the open pass has ended. A caller that has the access
    /// lock passes it, since this takes it to move rows.
    pub fn make_resident(
        &mut self,
        keys: &[u64],
        access: Option<&mut AccessGuard<'_>>,
        cancel: &Cancel,
    ) -> Result<bool> {
        let table = self.table();
        let (Some(tier), Some(budget)) = (&table.tier, Budget::of(table)) else { return Ok(true) };
        let missing = missing_keys(table, keys, &budget, cancel)?;
        let incoming = missing.len();
        let passes = lock(&table.pins).pinned();
        let occurrences = keys.len() + passes.iter().map(|pass| pass.len()).sum::<usize>();
        // An upper bound is free, and usually spares counting the distinct rows.
        let at_most = Demand { pinned: occurrences, incoming };
        if !budget.has_room(at_most) || budget.needs_compaction(at_most) {
            let own = resident_rows(table, keys, cancel)?;
            let alone = Demand { pinned: own.count(), incoming };
            budget.check_fits(alone)?;
            let mut pinned = own.clone();
            passes.iter().for_each(|pass| pinned.include(pass.bitmap(table)));
            let together = Demand { pinned: pinned.count(), incoming };
            let fits = budget.check_fits(together).is_ok();
            if fits {
                self.spill_for(together, &pinned, cancel)?;
            }
            if !fits || Budget::of(table).is_some_and(|budget| budget.needs_compaction(together)) {
                let mut take_over = |access: &mut AccessGuard<'_>| {
                    if !fits {
                        // The other passes' rows have to make way.
                        lock(&table.pins).revoke_all();
                        self.spill_for(alone, &own, cancel)?;
                    }
                    compact_memory(AllRowsToken::new(self, access))
                };
                let outcome = match access {
                    Some(access) => Some(take_over(access)),
                    None => table.lock_access().ok().map(|mut access| take_over(&mut access)),
                };
                match outcome {
                    Some(outcome) => outcome?,
                    // A pass is open.
                    None if fits => tier.is_compaction_pending.store(true, Ordering::Relaxed),
                    None => return Ok(false),
                }
            }
        }
        self.fetch(&missing, cancel).map(|()| true)
    }

    /// Moves into memory those of these keys that are on the SSD. None is in memory yet.
    fn fetch(&self, keys: &[u64], cancel: &Cancel) -> Result<()> {
        let table = self.table();
        let mut by_shard = vec![Vec::new(); table.shards.len()];
        keys.iter().for_each(|&key| by_shard[table.shards.number_of(key)].push(key));
        let decays = table.decays();
        let outcomes = table.map_shards(keys.len(), |number| {
            // Only rows that have just been reserved are touched.
            self.with_unpinned_rows(number, |shard, mut rows| {
                let keys = &by_shard[number];
                let Some(ssd) = shard.ssd.take() else { return Ok(()) };
                let mut allocator = VectorAllocator::new(&table.store);
                let mut moved = Vec::new();
                let outcome = ssd.fetch(keys, cancel, |position, record| {
                    let key = keys[position];
                    let mut row = 0;
                    let entry = &[KeyPosition { key, position: 0 }];
                    shard.find_or_reserve(table, entry, |_, reserved, _| row = reserved)?;
                    let decoded =
                        record.format.decode(record.words, &decays, &mut rows, row, &mut allocator);
                    decoded.map(|()| moved.push(key)).inspect_err(|_| shard.free(key, row))
                });
                let ssd = shard.ssd.insert(ssd);
                moved.into_iter().for_each(|key| _ = ssd.remove(key));
                outcome
            })
        });
        outcomes.into_iter().collect()
    }
}

impl ExclusiveTable<'_> {
    /// Brings these keys' rows into memory, and leaves room for those that are new.
    pub(in crate::table) fn make_resident(&mut self, keys: &[u64], cancel: &Cancel) -> Result<()> {
        self.residency.make_resident(keys, Some(&mut self.access), cancel).map(drop)
    }
}

impl Table {
    /// Reads these keys' rows back from the SSD, ahead of their use. It creates none.
    pub fn bring_into_memory(&self, keys: &[u64], cancel: &Cancel) -> Result<()> {
        if !self.has_tier() || self.lock_residency(cancel)?.make_resident(keys, None, cancel)? {
            return Ok(());
        }
        Err(not_beside_open_pass())
    }

    /// What these keys would ask of memory. Fails if they would not fit even in the whole limit.
    pub(super) fn demand_of(&self, keys: &[u64], cancel: &Cancel) -> Result<Demand> {
        let Some(budget) = Budget::of(self) else { return Ok(Demand::default()) };
        let _residency = self.lock_residency(cancel)?;
        let incoming = missing_keys(self, keys, &budget.with_whole_limit(), cancel)?.len();
        Ok(Demand { pinned: resident_rows(self, keys, cancel)?.count(), incoming })
    }
}

/// The distinct keys that are not in memory.
fn missing_keys(table: &Table, keys: &[u64], budget: &Budget, cancel: &Cancel) -> Result<Vec<u64>> {
    let mut missing = Vec::new();
    let mut distinct = 0;
    let mut rounds = keys.chunks(KEYS_PER_TASK * table.pool().threads()).peekable();
    while let Some(keys) = rounds.next() {
        cancel.check()?;
        let lists = table.pool().map(keys.chunks(KEYS_PER_TASK), |keys| {
            let mut list = Vec::new();
            table.look_up(keys, &mut vec![0; keys.len()], |position| list.push(keys[position]));
            list.sort_unstable();
            list.dedup();
            list
        });
        lists.for_each(|list| missing.extend(list));
        if missing.len() > 2 * distinct || rounds.peek().is_none() {
            // This sort merges the runs that are in order already.
            missing.sort();
            missing.dedup();
            distinct = missing.len();
            budget.check_fits(Demand { pinned: 0, incoming: distinct })?;
        }
    }
    Ok(missing)
}

/// The rows of those keys that are in memory.
fn resident_rows(table: &Table, keys: &[u64], cancel: &Cancel) -> Result<Bitmap> {
    let mut bitmap = Bitmap::new(table.store.row_limit());
    let mut rows = vec![0; KEYS_PER_TASK];
    for keys in keys.chunks(KEYS_PER_TASK) {
        cancel.check()?;
        let rows = &mut rows[..keys.len()];
        table.look_up(keys, rows, drop);
        rows.iter().filter(|&&row| row != NO_ROW).for_each(|&row| bitmap.insert(row));
    }
    Ok(bitmap)
}
