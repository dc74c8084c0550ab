//! Shards: each has an index and a list of free rows, under one lock.

use std::ops::Deref;
use std::sync::RwLock;

use super::index::{Hasher, Index};
use super::layout::{Head, Layout};
use super::rows::{BLOCK, RowStore, VectorAllocator};
use crate::error::Result;
use crate::runtime::Cancel;
use crate::simd::{BURST, Intent, Kernel, Lanes, ROW_BURST, burst_ahead, prefetch_span};
use crate::table::access::LockedShard;
use crate::table::tier::{SsdShard, Tier};
use crate::table::{RecordBlock, RecordFormat, Table};

/// Records whose rows are found together, and then written.
const PUT_CHUNK: usize = 8192;
/// Rows that a scan looks at together.
const SCAN_CHUNK: usize = 2048;
const MIN_PARALLEL_KEYS: usize = 8192;

/// A key, and the position in the caller's input that it came from.
#[derive(Clone, Copy)]
#[repr(C, packed(4))]
pub struct KeyPosition {
    pub key: u64,
    pub position: u32,
}

/// Aligned so that two shards' locks never share a cache line.
#[repr(align(64))]
pub struct Shard {
    pub index: Index,
    /// Present if the table has an SSD tier.
    pub ssd: Option<SsdShard>,
    free_rows: Vec<u32>,
}

pub struct Shards {
    shards: Box<[RwLock<Shard>]>,
    pub hasher: Hasher,
}

impl Shards {
    pub fn new(
        threads: usize,
        hasher: Hasher,
        tier: Option<&Tier>,
        layout: Layout,
        formats: &[RecordFormat; 2],
    ) -> Result<Self> {
        // Enough to keep the threads apart, yet few enough for each index to fill huge pages. Under
        // a limit only its size counts, so that what fits does not depend on the threads.
        let count = tier.map_or(4 * threads, |tier| (tier.total >> 26).min(256) as usize);
        let count = count.next_power_of_two().clamp(8, 256);
        let shard = |_| {
            let ssd = tier.map(|tier| SsdShard::new(hasher, &tier.scratch, formats)).transpose()?;
            let index = if layout.is_half() { Index::compact(hasher) } else { Index::new(hasher) }?;
            Ok(RwLock::new(Shard { index, ssd, free_rows: Vec::new() }))
        };
        Ok(Self { shards: (0..count).map(shard).collect::<Result<_>>()?, hasher })
    }

    pub fn number_of(&self, key: u64) -> usize {
        self.hasher.hash(key) as usize & (self.shards.len() - 1)
    }
}

impl Deref for Shards {
    type Target = [RwLock<Shard>];

    fn deref(&self) -> &Self::Target {
        &self.shards
    }
}

impl Shard {
    /// Calls `found(entry, row, is_new)` for each key, in order. A new key gets a reserved row.
    pub fn find_or_reserve(
        &mut self,
        table: &Table,
        keys: &[KeyPosition],
        found: impl FnMut(KeyPosition, u32, bool),
    ) -> Result<()> {
        table.simd().run(Reserve { shard: self, table, keys, found })
    }

    /// Calls `visit` on its keys in memory and their row numbers, some at a time.
    pub fn for_each_chunk(
        &self,
        cancel: &Cancel,
        mut visit: impl FnMut(&[u64], &[u32]) -> Result<()>,
    ) -> Result<()> {
        let mut entries = self.index.entries();
        loop {
            cancel.check()?;
            let (keys, numbers): (Vec<_>, Vec<_>) = entries.by_ref().take(SCAN_CHUNK).unzip();
            if keys.is_empty() {
                return Ok(());
            }
            visit(&keys, &numbers)?;
        }
    }

    /// Lets the other shards have its free rows.
    pub fn return_free_rows(&mut self, store: &RowStore) {
        store.return_rows(std::mem::take(&mut self.free_rows));
    }

    /// Forgets a key whose row is reserved and unpinned.
    pub fn free(&mut self, key: u64, row: u32) {
        self.index.remove(key);
        self.free_rows.push(row);
    }
}

impl LockedShard<'_> {
    /// Makes the block's records at these positions their keys' rows.
    /// `new_keys` counts the keys that are gained, also before an error.
    pub fn put(
        &mut self,
        block: RecordBlock<'_>,
        entries: &[KeyPosition],
        decays: &[f64],
        allocator: &mut VectorAllocator<'_>,
        new_keys: &mut i64,
    ) -> Result<()> {
        let table = self.table();
        let mut numbers = [0; PUT_CHUNK];
        for entries in entries.chunks(PUT_CHUNK) {
            let mut count = 0;
            self.find_or_reserve(table, entries, |_, row, _| {
                numbers[count] = row;
                count += 1;
            })?;
            table.prepare_to_write(&Cancel::default())?;
            let (shard, mut rows) = self.split();
            for (at, (entry, &row)) in entries.iter().zip(&numbers).enumerate() {
                if at % ROW_BURST == 0 {
                    rows.prefetch_ahead(
                        Intent::Write,
                        at,
                        &numbers[..count],
                        table.layout.vector_len(),
                    );
                }
                if let Some(next) = entries.get(at + ROW_BURST / 2) {
                    let record = block.record(next.position as usize);
                    prefetch_span(Intent::Read, record.as_ptr(), size_of_val(record));
                }
                if rows.head(row).exists() {
                    rows.clear(row, allocator);
                    *new_keys -= 1;
                } else if shard.ssd.as_mut().is_some_and(|ssd| ssd.remove(entry.key)) {
                    *new_keys -= 1;
                }
                let record = block.record(entry.position as usize);
                block.format.decode(record, decays, &mut rows, row, allocator)?;
                *new_keys += 1;
            }
        }
        Ok(())
    }

    /// Makes the row a reserved one, and returns the head that it had.
    pub fn erase(&mut self, row: u32, allocator: &mut VectorAllocator<'_>) -> Head {
        let mut rows = self.write_token().rows();
        let head = *rows.head(row);
        rows.clear(row, allocator);
        head
    }
}

impl Table {
    /// Runs `task` on each shard's number, in parallel if that many keys are worth it.
    pub(in crate::table) fn map_shards<R: Send>(
        &self,
        keys: usize,
        task: impl Fn(usize) -> R + Sync,
    ) -> Vec<R> {
        let numbers = 0..self.shards.len();
        if keys < MIN_PARALLEL_KEYS {
            numbers.map(task).collect()
        } else {
            self.pool().map(numbers, task).collect()
        }
    }
}

struct Reserve<'a, F> {
    shard: &'a mut Shard,
    table: &'a Table,
    keys: &'a [KeyPosition],
    found: F,
}

impl<F: FnMut(KeyPosition, u32, bool)> Kernel for Reserve<'_, F> {
    type Output = Result<()>;

    #[inline(always)]
    fn run<V: Lanes>(mut self) -> Result<()> {
        let Self { shard: Shard { index, free_rows, .. }, table, keys, .. } = self;
        // A large shard takes more rows at a time, but a memory limit allows for only one block.
        let blocks = if table.has_tier() { 1 } else { (index.len() >> 13).clamp(1, 16) };
        for (number, &entry) in keys.iter().enumerate() {
            if number % BURST == 0 {
                let ahead = &keys[burst_ahead(number, BURST, 2 * BURST, keys.len())];
                ahead.iter().for_each(|entry| index.prefetch(entry.key));
            }
            let mut is_new = false;
            let row = index.find_or_insert::<V>(entry.key, || {
                let row = loop {
                    match free_rows.pop() {
                        Some(row) => break row,
                        None => table.store.take_rows(blocks as u32 * BLOCK, free_rows)?,
                    }
                };
                table.store.assign(row, entry.key, table.config.seed);
                is_new = true;
                Ok(row)
            })?;
            (self.found)(entry, row, is_new);
        }
        Ok(())
    }
}
