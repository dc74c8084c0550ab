//! The whole table at one moment, in both tiers: reading and writing it as records.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering;
use std::sync::{Mutex, MutexGuard, RwLockWriteGuard};

use super::journal::Journal;
use super::record::{Block, Fields};
use super::rows::{Rows, VectorSupply};
use super::shard::{Placed, Shard};
use super::{Share, Table};
use crate::error::{Error, Result, require};
use crate::runtime::{Cancel, lock, read, write};
use crate::simd::{Intent, ROW_BURST};
use crate::storage::Clock;

/// Rows that are looked at together.
const GRAIN: usize = 2048;

/// The size from which a block is handed on.
pub(super) const BLOCK_WORDS: usize = 64 << 10;

/// While this lives, no pass is open, no feed runs, and no other call touches a row.
pub struct Whole<'a> {
    pub table: &'a Table,
    _gate: RwLockWriteGuard<'a, bool>,
    _turn: MutexGuard<'a, ()>,
}

impl Table {
    pub fn whole(&self, cancel: &Cancel) -> Result<Whole<'_>> {
        // An open pass is refused at once, and not after a wait for the next one's feed.
        drop(self.share()?);
        let _turn = self.take_turn(cancel)?;
        Ok(Whole { table: self, _gate: self.monopolize()?, _turn })
    }

    /// Calls `visit` on the shard's keys and their rows in memory, some at a time.
    pub(super) fn in_bunches(
        shard: &Shard,
        cancel: &Cancel,
        mut visit: impl FnMut(&[u64], &[u32]) -> Result<()>,
    ) -> Result<()> {
        let mut entries = shard.index.entries();
        loop {
            cancel.check()?;
            let (keys, numbers): (Vec<_>, Vec<_>) = entries.by_ref().take(GRAIN).unzip();
            if keys.is_empty() {
                return Ok(());
            }
            visit(&keys, &numbers)?;
        }
    }

    /// For each shard, its keys and their positions. Those of other ranks are passed over.
    pub(super) fn place_by_shard(
        &self,
        keys: impl ExactSizeIterator<Item = u64>,
    ) -> Result<Vec<Vec<Placed>>> {
        require!(keys.len() < u32::MAX as usize, "one call takes fewer than {} keys", u32::MAX);
        let (mut by_shard, share) = (vec![Vec::new(); self.shards.len()], Share::of(&self.ranks));
        for (key, position) in keys.zip(0..).filter(|&(key, _)| share.has(key)) {
            let entries = &mut by_shard[self.shards.number_of(key)];
            entries.try_reserve(1)?;
            entries.push(Placed { key, position });
        }
        Ok(by_shard)
    }

    /// Appends these rows' records to those without or with a vector, and hands on full blocks.
    fn encode(
        &self,
        rows: &Rows<'_>,
        (fields, numbers): (&[Fields], &[u32]),
        pending: &mut [Vec<f32>; 2],
        mut take: impl FnMut(Block<'_>) -> Result<()>,
    ) -> Result<()> {
        for (position, (&fields, &row)) in fields.iter().zip(numbers).enumerate() {
            if position % ROW_BURST == 0 {
                rows.look_ahead(Intent::Read, position, numbers, self.layout.vector_len());
            }
            let group = usize::from(rows.head(row).has_vector());
            let (format, words) = (&self.formats[group], &mut pending[group]);
            format.encode(fields, rows, row, words);
            if words.len() >= BLOCK_WORDS {
                take(Block { format, words })?;
                words.clear();
            }
        }
        Ok(())
    }
}

impl Whole<'_> {
    pub fn clock(&self) -> Clock {
        read(&self.table.clock).clone()
    }

    pub fn set_clock(&self, clock: Clock) {
        *write(&self.table.clock) = clock;
    }

    /// Later changes get a stamp that tells them from all earlier ones.
    pub fn end_epoch(&self) {
        let epoch = &mut write(&self.table.clock).epoch;
        *epoch = epoch.saturating_add(1);
    }

    pub fn journal(&self) -> MutexGuard<'_, Journal> {
        lock(&self.table.journal)
    }

    /// Gives `take`, on all threads and in no order, the record of each row that changed after the
    /// epoch `since` and that `is_wanted`. Their counts have had every decay.
    pub fn scan(
        &self,
        since: u32,
        cancel: &Cancel,
        is_wanted: impl Fn(&Fields) -> bool + Sync,
        take: impl Fn(Block<'_>) -> Result<()> + Sync,
    ) -> Result<()> {
        let (table, decays) = (self.table, &self.clock().decays);
        table.pool.try_for_each(table.shards.iter(), |shard| {
            let (shard, mut pending) = (read(shard), [Vec::new(), Vec::new()]);
            // SAFETY: nothing else touches a row.
            let rows = unsafe { table.store.access(table.layout) };
            Table::in_bunches(&shard, cancel, |keys, numbers| {
                let mut chosen = (Vec::with_capacity(GRAIN), Vec::with_capacity(GRAIN));
                for (position, (&key, &row)) in keys.iter().zip(numbers).enumerate() {
                    if position % ROW_BURST == 0 {
                        rows.look_ahead(Intent::Read, position, numbers, 0);
                    }
                    let fields = Fields::of_head(key, rows.head(row), decays);
                    if fields.changed > since && rows.head(row).exists() && is_wanted(&fields) {
                        chosen.extend([(fields, row)]);
                    }
                }
                table.encode(&rows, (&chosen.0, &chosen.1), &mut pending, &take)
            })?;
            for (format, words) in table.formats.iter().zip(&pending) {
                take(Block { format, words })?;
            }
            let (Some(cold), [words, _]) = (&shard.cold, &mut pending) else { return Ok(()) };
            cold.pieces(since).iter().try_for_each(|piece| {
                cancel.check()?;
                let has_vector = cold.read(piece, words, |fields| {
                    *fields = fields.caught_up(decays);
                    fields.changed > since && is_wanted(fields)
                })?;
                take(Block { format: &table.formats[usize::from(has_vector)], words })
            })
        })
    }

    /// Lets `change` edit the fields of each row that changed after `since`, and say if it did.
    pub fn rewrite(&self, since: u32, change: impl Fn(&mut Fields) -> bool + Sync) -> Result<()> {
        let (table, clock, never) = (self.table, self.clock(), &Cancel::default());
        let edit = |fields: &mut Fields| {
            *fields = fields.caught_up(&clock.decays);
            let is_changed = fields.changed > since && change(fields);
            fields.changed = clock.epoch;
            is_changed
        };
        table.pool.try_for_each(table.shards.iter(), |shard| {
            let mut shard = write(shard);
            // SAFETY: nothing else touches a row, and each task has its own shard's.
            let mut rows = unsafe { table.store.access(table.layout) };
            Table::in_bunches(&shard, never, |keys, numbers| {
                for (position, (&key, &row)) in keys.iter().zip(numbers).enumerate() {
                    if position % ROW_BURST == 0 {
                        rows.look_ahead(Intent::Read, position, numbers, 0);
                    }
                    let mut fields = Fields::of_head(key, rows.head(row), &clock.decays);
                    if rows.head(row).exists() && edit(&mut fields) {
                        fields.store_in_head(rows.row_mut(row).head);
                    }
                }
                Ok(())
            })?;
            let Some(cold) = &mut shard.cold else { return Ok(()) };
            cold.rewrite(&cold.pieces(since), never, edit)?;
            cold.compact(never)
        })
    }

    /// Grows the index once for that many keys, if all of them will be in memory.
    pub fn expect_keys(&self, keys: u64) -> Result<()> {
        let table = self.table;
        // A little above the mean, for the shards that get more than their share.
        let share = if table.has_tier() { 0 } else { keys as usize / table.shards.len() * 9 / 8 };
        table.pool.try_for_each(table.shards.iter(), |shard| write(shard).index.reserve(share))
    }

    /// Makes each record its key's row. Of two with one key, the later wins. Those of other ranks'
    /// keys are passed over.
    pub fn put(&self, block: Block<'_>) -> Result<()> {
        let (table, decays, never) = (self.table, &self.clock().decays, &Cancel::default());
        let keys = block.records().map(|record| Fields::of(record).key);
        let by_shard: Vec<_> = table.place_by_shard(keys)?.into_iter().map(Mutex::new).collect();
        let has_room = table.has_room_for(block.records().len());
        let outcomes = table.map_shards(block.words.len() / 8, |number| {
            let (mut shard, mut entries) = (write(&table.shards[number]), lock(&by_shard[number]));
            if let Shard { index, cold: Some(cold), .. } = &mut *shard
                && !has_room
            {
                let spilled = entries.extract_if(.., |entry| index.find(entry.key).is_none());
                let records: Vec<_> =
                    spilled.map(|at| block.record(at.position as usize)).collect();
                let new_keys = cold.append(Block { words: &records.concat(), ..block })?;
                table.len.fetch_add(new_keys, Ordering::Relaxed);
            }
            let (mut supply, mut new_keys) = (VectorSupply::new(&table.store), 0);
            let outcome = shard.put(table, (block, &entries), decays, &mut supply, &mut new_keys);
            table.len.fetch_add(new_keys.cast_unsigned(), Ordering::Relaxed);
            outcome
        });
        outcomes.into_iter().collect::<Result<()>>()?;
        table.admit(&[], true, never).map(drop)
    }

    /// Returns how many of the keys existed.
    pub fn remove(&self, keys: &[u64], cancel: &Cancel) -> Result<u64> {
        self.table.remove_keys(keys, cancel)
    }

    /// Loads and imports come between passes, so that no fed pass depends on their timing.
    pub fn check_nothing_is_fed(&self) -> Result<()> {
        if self.table.is_fed() {
            return Err(Error::state(
                "a pass is loaded or loading on this table; call release_memory() on it first",
            ));
        }
        Ok(())
    }

    /// For an import, which must not stop half way: fails unless the limit leaves room for that many
    /// new keys.
    pub fn check_index_fits(&self, keys: u64) -> Result<()> {
        self.table.check_room_for_keys(keys)
    }

    /// Takes the contents of a table that [`Table::blank`] made from this one.
    pub fn replace(&self, staged: Table) -> Result<()> {
        self.check_nothing_is_fed()?;
        let table = self.table;
        for (own, new) in table.shards.iter().zip(staged.shards.iter()) {
            std::mem::swap(&mut *write(own), &mut *write(new));
        }
        table.store.swap(&staged.store);
        table.len.store(staged.len(), Ordering::Relaxed);
        lock(&table.holds).revoke();
        self.set_clock(read(&staged.clock).clone());
        std::mem::swap(&mut *self.journal(), &mut *lock(&staged.journal));
        Ok(())
    }
}
