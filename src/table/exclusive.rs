//! What loads, imports and saves do under the exclusive lock: the clock, the journal, and bulk writes.

use std::sync::atomic::Ordering;
use std::sync::{Mutex, MutexGuard};

use super::lifecycle::journal::Journal;
use super::store::rows::VectorAllocator;
use super::store::shard::{KeyPosition, Shard};
use super::{ExclusiveTable, RecordBlock, RecordHeader, Table};
use crate::error::{Error, Result, require};
use crate::runtime::{Cancel, lock, read, write};
use crate::storage::Clock;

impl ExclusiveTable<'_> {
    pub fn clock(&self) -> Clock {
        read(&self.table().clock).clone()
    }

    pub fn set_clock(&mut self, clock: Clock) {
        *write(&self.table().clock) = clock;
    }

    /// Later changes get a stamp that tells them from all earlier ones.
    pub fn end_epoch(&mut self) {
        let epoch = &mut write(&self.table().clock).epoch;
        *epoch = epoch.saturating_add(1);
    }

    pub fn journal(&mut self) -> MutexGuard<'_, Journal> {
        self.table().journal()
    }

    /// Grows the index once for that many keys, if all of them will be in memory.
    pub fn reserve_index(&mut self, keys: u64) -> Result<()> {
        let table = self.table();
        // A little above the mean, for the shards that get more than most.
        let each = if table.has_tier() { 0 } else { keys as usize / table.shards.len() * 9 / 8 };
        table.pool().try_for_each(table.shards.iter(), |shard| write(shard).index.reserve(each))
    }

    /// Makes each record its key's row. Of two with one key, the later wins. Keys that other ranks
    /// own are skipped.
    pub fn put(&mut self, block: RecordBlock<'_>) -> Result<()> {
        let table = self.table();
        let decays = &table.decays();
        let keys = block.records().map(|record| RecordHeader::of(record).key);
        let by_shard: Vec<_> = table.own_keys_by_shard(keys)?.into_iter().map(Mutex::new).collect();
        let has_room = table.has_room_for(block.records().len());
        let no_pass = self.no_open_pass();
        let outcomes = table.map_shards(block.words.len() / 8, |number| {
            let mut shard = no_pass.lock_shard(number);
            let mut entries = lock(&by_shard[number]);
            if let Shard { index, ssd: Some(ssd), .. } = &mut *shard
                && !has_room
            {
                let spilled = entries.extract_if(.., |entry| index.find(entry.key).is_none());
                let records: Vec<_> =
                    spilled.map(|entry| block.record(entry.position as usize)).collect();
                let new_keys = ssd.append(RecordBlock { words: &records.concat(), ..block })?;
                table.len.fetch_add(new_keys, Ordering::Relaxed);
            }
            let mut allocator = VectorAllocator::new(&table.store);
            let mut new_keys = 0;
            let outcome = shard.put(block, &entries, decays, &mut allocator, &mut new_keys);
            table.len.fetch_add(new_keys.cast_unsigned(), Ordering::Relaxed);
            outcome
        });
        outcomes.into_iter().collect::<Result<()>>()?;
        // With no keys, this only spills what is over the limit.
        self.make_resident(&[], &Cancel::default())
    }

    /// Returns how many of the keys existed.
    pub fn remove(&mut self, keys: &[u64], cancel: &Cancel) -> Result<u64> {
        if keys.is_empty() { Ok(0) } else { self.no_open_pass().remove(keys, cancel) }
    }

    /// Loads and imports come between passes, so that no loaded pass depends on their timing.
    pub fn check_no_pass_is_loaded(&self) -> Result<()> {
        if lock(&self.table().pins).has_loaded_pass() {
            return Err(Error::state(
                "a pass is loaded or loading on this table; call release_memory() on it first",
            ));
        }
        Ok(())
    }

    /// For an import, which must not stop half way: fails unless the memory limit leaves room for
    /// that many new keys.
    pub fn check_index_fits(&self, keys: u64) -> Result<()> {
        self.table().check_room_for_keys(keys)
    }

    /// Takes the contents of a table that [`super::TableSet::empty_like`] made from this one.
    pub fn replace(&mut self, staged: Table) -> Result<()> {
        let table = self.table();
        require!(
            staged.layout == table.layout && staged.shards.hasher.salt == table.shards.hasher.salt,
            "a table can only be replaced by one that was made from it"
        );
        self.check_no_pass_is_loaded()?;
        self.journal().check_is_not_writing()?;
        for (own, new) in table.shards.iter().zip(staged.shards.iter()) {
            std::mem::swap(&mut *write(own), &mut *write(new));
        }
        table.note_change();
        table.store.swap(&staged.store);
        table.len.store(staged.len(), Ordering::Relaxed);
        if let (Some(own), Some(new)) = (&table.tier, &staged.tier) {
            own.set_share(new.share());
        }
        lock(&table.pins).revoke_all();
        self.set_clock(read(&staged.clock).clone());
        table.changes.reset(table.now().epoch);
        std::mem::swap(&mut *self.journal(), &mut *lock(&staged.journal));
        Ok(())
    }
}

/// Lets several threads put records into a locked table, one at a time.
pub struct RecordSink<'a, 'table>(Mutex<&'a mut ExclusiveTable<'table>>);

// SAFETY: an `ExclusiveTable` is not `Send` only because its locks must be released by the thread that
// took them. This only calls `put`, which neither drops nor replaces them.
#[allow(unsafe_code)]
unsafe impl Sync for RecordSink<'_, '_> {}

impl<'a, 'table> RecordSink<'a, 'table> {
    pub fn new(exclusive: &'a mut ExclusiveTable<'table>) -> Self {
        Self(Mutex::new(exclusive))
    }

    /// See [`ExclusiveTable::put`].
    pub fn put(&self, block: RecordBlock<'_>) -> Result<()> {
        lock(&self.0).put(block)
    }
}

impl Table {
    /// For each shard, its keys and their positions. Keys that other ranks own are skipped.
    pub(super) fn own_keys_by_shard(
        &self,
        keys: impl ExactSizeIterator<Item = u64>,
    ) -> Result<Vec<Vec<KeyPosition>>> {
        require!(keys.len() < u32::MAX as usize, "one call takes fewer than {} keys", u32::MAX);
        let mut by_shard = vec![Vec::new(); self.shards.len()];

        for (key, position) in keys.zip(0..).filter(|&(key, _)| self.partition.owns(key)) {
            let entries = &mut by_shard[self.shards.number_of(key)];
            entries.try_reserve(1)?;
            entries.push(KeyPosition { key, position });
        }
        Ok(by_shard)
    }
}
