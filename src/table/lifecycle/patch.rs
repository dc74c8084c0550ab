//! Removals, decays and records that reach a table all together, or not at all.
//!
//! All the memory that they need is taken first, which no reader can notice. Only then is a row
//! written, and nothing is left that could fail.

use std::sync::atomic::Ordering;

use super::record::{RecordBlock, RecordHeader};
use crate::error::{Result, require};
use crate::runtime::Cancel;
use crate::table::access::{LockedShard, NoOpenPass};
use crate::table::store::rows::{BLOCK, VectorAllocator};
use crate::table::store::shard::KeyPosition;
use crate::table::{ExclusiveTable, Table};

/// For a table that is only read from: it has no SSD tier, and is never saved.
pub struct Patch<'a> {
    table: &'a Table,
    /// In the order in which they take effect.
    edits: Vec<Edit<'a>>,
    decays: Vec<f64>,
}

struct Edit<'a> {
    /// Without records, the keys are removed.
    block: Option<RecordBlock<'a>>,
    by_shard: Vec<Vec<KeyPosition>>,
}

impl<'a> Patch<'a> {
    pub fn new(table: &'a Table) -> Self {
        Self { table, edits: Vec::new(), decays: Vec::new() }
    }

    pub fn remove(&mut self, keys: &[u64]) -> Result<()> {
        self.add(None, keys.iter().copied())
    }

    /// Makes each record its key's row.
    pub fn put(&mut self, block: RecordBlock<'a>) -> Result<()> {
        self.add(Some(block), block.records().map(|record| RecordHeader::of(record).key))
    }

    /// A record says how many decays it has had, so the order of this call among the others is free.
    pub fn decay(&mut self, rates: &[f64]) {
        self.decays.extend(rates);
    }

    fn add(
        &mut self,
        block: Option<RecordBlock<'a>>,
        keys: impl ExactSizeIterator<Item = u64>,
    ) -> Result<()> {
        let by_shard = self.table.own_keys_by_shard(keys)?;
        self.edits.try_reserve(1)?;
        self.edits.push(Edit { block, by_shard });
        Ok(())
    }

    /// Allocates what the shard's edits need. Returns the vectors for them.
    fn allocate(&self, no_pass: NoOpenPass<'_>, number: usize) -> Result<VectorAllocator<'a>> {
        let table = self.table;
        let mut shard = no_pass.lock_shard(number);
        let (shard, rows) = shard.split();
        let mut touched = 0;
        let mut new_keys = 0;
        let mut new_vectors = 0;
        for Edit { block, by_shard } in &self.edits {
            touched += by_shard[number].len();
            let Some(RecordBlock { format, .. }) = block else { continue };
            // A key that an earlier edit removes is not counted: it takes back what it gave up.
            for chunk in by_shard[number].chunks(BLOCK as usize) {
                chunk.iter().for_each(|entry| shard.index.prefetch(entry.key));
                let mut found = [None; BLOCK as usize];
                for (row, entry) in found.iter_mut().zip(chunk) {
                    *row = shard.index.find(entry.key);
                }
                for row in &found[..chunk.len()] {
                    let has_vector = row.is_some_and(|row| rows.head(row).has_vector());
                    new_keys += usize::from(row.is_none());
                    new_vectors += usize::from(format.has_vector && !has_vector);
                }
            }
        }
        shard.reserve_capacity(&table.store, new_keys, touched)?;
        let mut allocator = VectorAllocator::new(&table.store);
        allocator.reserve_capacity(
            if table.layout.is_vector_inline { 0 } else { new_vectors },
            touched,
        )?;
        Ok(allocator)
    }

    /// Returns the keys that the shard has gained, less those it has lost.
    fn write(
        &self,
        no_pass: NoOpenPass<'_>,
        number: usize,
        decays: &[f64],
        mut allocator: VectorAllocator<'_>,
    ) -> Result<i64> {
        let mut shard = no_pass.lock_shard(number);
        let mut new_keys = 0;
        for Edit { block, by_shard } in &self.edits {
            let entries = &by_shard[number];
            match *block {
                Some(block) => shard.put(block, entries, decays, &mut allocator, &mut new_keys)?,
                None => new_keys -= remove(&mut shard, entries, &mut allocator),
            }
        }
        Ok(new_keys)
    }
}

/// Returns how many of the keys existed.
fn remove(
    shard: &mut LockedShard<'_>,
    keys: &[KeyPosition],
    allocator: &mut VectorAllocator<'_>,
) -> i64 {
    let mut removed = 0;
    for &KeyPosition { key, .. } in keys {
        if let Some(row) = shard.index.find(key) {
            removed += i64::from(shard.erase(row, allocator).exists());
            shard.free(key, row);
        }
    }
    removed
}

impl ExclusiveTable<'_> {
    /// After an error nothing has changed.
    pub fn apply(&mut self, patch: &Patch<'_>) -> Result<()> {
        let table = self.table();
        require!(
            std::ptr::eq(table, patch.table) && !table.has_tier(),
            "a patch is for the table that it was made for, and not for one with an SSD tier"
        );
        self.check_no_pass_is_loaded()?;
        let keys = patch.edits.iter().flat_map(|edit| &edit.by_shard).map(Vec::len).sum();
        table.store.reserve_free_list(keys + BLOCK as usize * table.shards.len())?;
        let no_pass = self.no_open_pass();
        let allocators = table.map_shards(keys, |number| patch.allocate(no_pass, number));
        let allocators = allocators.into_iter().collect::<Result<Vec<_>>>()?;
        table.prepare_to_write(&Cancel::default())?;

        patch.decays.iter().for_each(|&rate| self.decay(rate));
        let decays = &table.decays();
        let no_pass = self.no_open_pass();
        let write = |(number, allocator)| patch.write(no_pass, number, decays, allocator);
        let new_keys: i64 = table.pool().map((0..).zip(allocators), write).sum::<Result<_>>()?;
        table.len.fetch_add(new_keys.cast_unsigned(), Ordering::Relaxed);
        Ok(())
    }
}
