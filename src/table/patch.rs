//! Removals, decays and records that reach a table all together, or not at all.
//!
//! All the memory that they need is taken first, which no reader can notice. Only then is a row
//! written, and nothing is left that could fail.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering;

use super::record::{Block, Fields};
use super::rows::{BLOCK, VectorSupply};
use super::shard::{Placed, Shard};
use super::{Table, Whole};
use crate::error::{Result, require};
use crate::runtime::{Cancel, write};

/// For a table that is only read from: it has no SSD tier, and is never saved.
pub struct Patch<'a> {
    table: &'a Table,
    /// In the order in which they take effect.
    edits: Vec<Edit<'a>>,
    decays: Vec<f64>,
}

struct Edit<'a> {
    /// Without records, the keys are removed.
    block: Option<Block<'a>>,
    by_shard: Vec<Vec<Placed>>,
}

impl<'a> Patch<'a> {
    pub fn new(table: &'a Table) -> Self {
        Self { table, edits: Vec::new(), decays: Vec::new() }
    }

    pub fn remove(&mut self, keys: &[u64]) -> Result<()> {
        self.add(None, keys.iter().copied())
    }

    /// Makes each record its key's row.
    pub fn put(&mut self, block: Block<'a>) -> Result<()> {
        self.add(Some(block), block.records().map(|record| Fields::of(record).key))
    }

    /// A record says how many decays it has had, so the order of this call among the others is free.
    pub fn decay(&mut self, rates: &[f64]) {
        self.decays.extend(rates);
    }

    fn add(
        &mut self,
        block: Option<Block<'a>>,
        keys: impl ExactSizeIterator<Item = u64>,
    ) -> Result<()> {
        let by_shard = self.table.place_by_shard(keys)?;
        self.edits.try_reserve(1)?;
        self.edits.push(Edit { block, by_shard });
        Ok(())
    }

    /// Takes what the shard's edits need. Returns the vectors for them.
    fn make_room(&self, number: usize) -> Result<VectorSupply<'a>> {
        let (table, mut shard) = (self.table, write(&self.table.shards[number]));
        // SAFETY: no pass is open, so the shard's lock covers its rows.
        let rows = unsafe { table.store.access(table.layout) };
        let (mut touched, mut new_keys, mut new_vectors) = (0, 0, 0);
        for Edit { block, by_shard } in &self.edits {
            touched += by_shard[number].len();
            let Some(Block { format, .. }) = block else { continue };
            // A key that an earlier edit removes is not counted: it takes back what it gave up.
            for bunch in by_shard[number].chunks(BLOCK as usize) {
                bunch.iter().for_each(|entry| shard.index.prefetch(entry.key));
                let mut found = [None; BLOCK as usize];
                for (row, entry) in found.iter_mut().zip(bunch) {
                    *row = shard.index.find(entry.key);
                }
                for row in &found[..bunch.len()] {
                    let has_vector = row.is_some_and(|row| rows.head(row).has_vector());
                    new_keys += usize::from(row.is_none());
                    new_vectors += usize::from(format.has_vector && !has_vector);
                }
            }
        }
        shard.make_room(&table.store, new_keys, touched)?;
        let mut supply = VectorSupply::new(&table.store);
        supply.make_room(if table.layout.is_joined { 0 } else { new_vectors }, touched)?;
        Ok(supply)
    }

    /// Returns the keys that the shard has gained, less those it has lost.
    fn write(&self, number: usize, decays: &[f64], mut supply: VectorSupply<'_>) -> Result<i64> {
        let (table, mut shard) = (self.table, write(&self.table.shards[number]));
        let mut new_keys = 0;
        for Edit { block, by_shard } in &self.edits {
            let entries = &by_shard[number];
            match *block {
                Some(block) => {
                    shard.put(table, (block, entries), decays, &mut supply, &mut new_keys)?
                }
                None => new_keys -= remove(table, &mut shard, entries, &mut supply),
            }
        }
        Ok(new_keys)
    }
}

/// Returns how many of the keys existed.
fn remove(table: &Table, shard: &mut Shard, keys: &[Placed], supply: &mut VectorSupply<'_>) -> i64 {
    let mut removed = 0;
    for &Placed { key, .. } in keys {
        if let Some(row) = shard.index.find(key) {
            removed += i64::from(shard.erase(table, row, supply).exists());
            shard.free(key, row);
        }
    }
    removed
}

impl Whole<'_> {
    /// After an error nothing has changed.
    pub fn apply(&self, patch: &Patch<'_>) -> Result<()> {
        let table = self.table;
        require!(
            std::ptr::eq(table, patch.table) && !table.has_tier(),
            "a patch is for the table that it was made for, and not for one with an SSD tier"
        );
        self.check_nothing_is_fed()?;
        let keys = patch.edits.iter().flat_map(|edit| &edit.by_shard).map(Vec::len).sum();
        table.store.expect_free_vectors(keys + BLOCK as usize * table.shards.len())?;
        let supplies = table.map_shards(keys, |number| patch.make_room(number));
        let supplies = supplies.into_iter().collect::<Result<Vec<_>>>()?;
        table.prepare_to_write(&Cancel::default())?;

        patch.decays.iter().for_each(|&rate| self.decay(rate));
        let decays = &self.clock().decays;
        let write = |(number, supply)| patch.write(number, decays, supply);
        let new_keys: i64 = table.pool.map((0..).zip(supplies), write).sum::<Result<_>>()?;
        table.len.fetch_add(new_keys.cast_unsigned(), Ordering::Relaxed);
        Ok(())
    }
}
