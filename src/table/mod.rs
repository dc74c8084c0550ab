//! The concurrent sharded map from key to row.
//!
//! A key's shard maps it to a *row number*, and rows never move, so a pass can train by number
//! while a preload inserts keys. Who may touch a row follows from the gate:
//!
//! - With no pass open, a row belongs to its key's shard and is guarded by that shard's lock.
//!   Raw-key calls share the gate; calls that need the whole table at one moment take it alone.
//! - With a pass open, every row belongs to the one [`PassRows`], and raw-key calls are refused.
//! - A feed ignores the gate. It writes only the seeds of rows that it has just allocated.
//!
//! Locks are taken in the order gate, holds, shards by rising number, vector numbers.

mod bins;
mod config;
mod copies;
mod gather;
mod groups;
mod guard;
mod hold;
mod index;
mod lookup;
mod raw;
mod rows;
mod shard;
mod slab;
mod snapshot;
mod sums;
mod update;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};

pub use bins::Bins;
pub use config::Config;
pub use copies::{Compaction, RowCopy};
pub use gather::Bags;
pub use groups::{GroupWriter, Occurrence, RowGroups};
pub use guard::GRADIENT_BOUND;
pub use hold::{Hold, PassRows, RowNumbers};
pub use raw::KeyGradients;
pub use snapshot::Snapshot;
pub use sums::Gradients;
pub use update::Step;

use crate::error::{Error, Result};
use crate::optimizer::Layout;
use crate::simd::Simd;
use crate::threads::{Pool, Process, read, write};

pub struct Table {
    config: Config,
    layout: Layout,
    pool: Pool,
    simd: Simd,
    process: Process,
    /// Whether a pass is open.
    gate: RwLock<bool>,
    holds: Mutex<hold::Holds>,
    shards: shard::Shards,
    store: rows::RowStore,
    /// Keys that exist, which reserved rows do not.
    len: AtomicU64,
    skipped_pushes: AtomicU64,
}

#[derive(Clone, Copy, Debug)]
pub struct Stats {
    pub keys: u64,
    /// Rows that fed passes hold for keys that have not been pushed.
    pub reserved_rows: u64,
    pub vectors: u64,
    /// Rows and index, free rows included.
    pub bytes: u64,
    pub skipped_pushes: u64,
}

impl Table {
    pub fn new(config: Config, threads: usize, simd: Simd) -> Result<Arc<Self>> {
        let layout = config.layout()?;
        let pool = Pool::new(threads)?;
        Ok(Arc::new(Self {
            config,
            layout,
            pool,
            simd,
            process: Process::current(),
            gate: RwLock::new(false),
            holds: Mutex::default(),
            shards: shard::Shards::new(threads)?,
            store: rows::RowStore::new(layout)?,
            len: AtomicU64::new(0),
            skipped_pushes: AtomicU64::new(0),
        }))
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn layout(&self) -> Layout {
        self.layout
    }

    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    pub fn simd(&self) -> Simd {
        self.simd
    }

    pub fn process(&self) -> Process {
        self.process
    }

    pub fn len(&self) -> u64 {
        self.len.load(Ordering::Relaxed)
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn stats(&self) -> Stats {
        let (mut indexed, mut index_bytes) = (0, 0);
        for shard in self.shards.iter() {
            let index = &read(shard).index;
            indexed += index.len() as u64;
            index_bytes += index.bytes() as u64;
        }
        Stats {
            keys: self.len(),
            reserved_rows: indexed.saturating_sub(self.len()),
            vectors: if self.layout.is_joined && self.layout.width() > 0 {
                self.len()
            } else {
                self.store.separate_vectors()
            },
            bytes: index_bytes + self.store.bytes(),
            skipped_pushes: self.skipped_pushes.load(Ordering::Relaxed),
        }
    }

    fn share(&self) -> Result<RwLockReadGuard<'_, bool>> {
        Some(read(&self.gate)).filter(|is_open| !**is_open).ok_or_else(pass_is_open)
    }

    fn monopolize(&self) -> Result<RwLockWriteGuard<'_, bool>> {
        Some(write(&self.gate)).filter(|is_open| !**is_open).ok_or_else(pass_is_open)
    }
}

fn pass_is_open() -> Error {
    Error::state("a pass is open on this table; call end_pass() first")
}
