//! Shards: each has an index and a stock of row numbers, under one lock.
#![allow(unsafe_code)]

use std::hash::{BuildHasher, RandomState};
use std::ops::Deref;
use std::sync::RwLock;

use super::Table;
use super::index::{Hasher, Index};
use super::rows::VectorSupply;
use crate::error::Result;
use crate::simd::{BURST, Kernel, Lanes, burst_ahead};

/// A key, and the position in the caller's input that it came from.
#[derive(Clone, Copy)]
#[repr(C, packed(4))]
pub struct Placed {
    pub key: u64,
    pub position: u32,
}

/// Aligned so that two shards' locks never share a cache line.
#[repr(align(64))]
pub struct Shard {
    pub index: Index,
    free_rows: Vec<u32>,
}

pub struct Shards {
    shards: Box<[RwLock<Shard>]>,
    pub hasher: Hasher,
}

impl Shards {
    pub fn new(threads: usize) -> Result<Self> {
        let hasher = Hasher { salt: RandomState::new().hash_one(()) };
        // Enough to keep the threads apart, yet few enough for each index to fill huge pages.
        let count = (4 * threads).next_power_of_two().clamp(8, 256);
        let shard =
            |_| Ok(RwLock::new(Shard { index: Index::new(hasher)?, free_rows: Vec::new() }));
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
        keys: &[Placed],
        found: impl FnMut(Placed, u32, bool),
    ) -> Result<()> {
        table.simd.run(Reserve { shard: self, table, keys, found })
    }

    /// Makes the row a reserved one, and returns whether its key existed. No pass may be open.
    pub fn erase(&mut self, table: &Table, row: u32, supply: &mut VectorSupply) -> bool {
        // SAFETY: with no pass open, the shard's write lock covers its rows.
        let mut rows = unsafe { table.store.access(table.layout) };
        let existed = rows.head(row).exists();
        rows.clear(row, supply);
        existed
    }

    /// Forgets a key whose row is reserved and held by no pass.
    pub fn free(&mut self, key: u64, row: u32) {
        self.index.remove(key);
        self.free_rows.push(row);
    }
}

struct Reserve<'a, F> {
    shard: &'a mut Shard,
    table: &'a Table,
    keys: &'a [Placed],
    found: F,
}

impl<F: FnMut(Placed, u32, bool)> Kernel for Reserve<'_, F> {
    type Output = Result<()>;

    #[inline(always)]
    fn run<V: Lanes>(mut self) -> Result<()> {
        let Self { shard: Shard { index, free_rows }, table, keys, .. } = self;
        // SAFETY: only rows from the shard's free list are touched, and nothing else names those.
        let mut rows = unsafe { table.store.access(table.layout) };
        for (number, &entry) in keys.iter().enumerate() {
            if number % BURST == 0 {
                let ahead = &keys[burst_ahead(number, BURST, BURST, keys.len())];
                ahead.iter().for_each(|entry| index.prefetch(entry.key));
            }
            let mut is_new = false;
            let row = index.find_or_insert::<V>(entry.key, || {
                let row = loop {
                    match free_rows.pop() {
                        Some(row) => break row,
                        None => free_rows.extend(table.store.new_rows()?.rev()),
                    }
                };
                rows.assign(row, entry.key, table.config.seed);
                is_new = true;
                Ok(row)
            })?;
            (self.found)(entry, row, is_new);
        }
        Ok(())
    }
}
