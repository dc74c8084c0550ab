//! The concurrent sharded map from key to row.
//!
//! A key's shard maps it to a *row number*, and no row moves while a pass is open, so a pass can
//! train by number while a preload inserts keys. Who may touch a row follows from the gate:
//!
//! - With no pass open, a row belongs to its key's shard and is guarded by that shard's lock.
//!   Raw-key calls share the gate; calls that need the whole table at one moment take it alone.
//! - With a pass open, every row belongs to the one [`PassRows`], and raw-key calls are refused.
//! - A feed ignores the gate. It writes only rows that it has just allocated, and spills only rows
//!   that no pass holds. It has the *turn* meanwhile, and so does whatever must not see keys move
//!   between the tiers: a [`Whole`], and with an SSD tier every raw-key call.
//!
//! Locks are taken in the order turn, gate, holds, shards by rising number, and then any one other.

mod ageing;
mod bins;
mod bitmap;
mod config;
mod copies;
mod distinct;
mod gather;
mod groups;
mod guard;
mod hold;
mod index;
mod journal;
mod lookup;
mod patch;
mod raw;
mod record;
mod rows;
mod shard;
mod share;
mod slab;
mod snapshot;
mod sums;
mod tier;
mod update;
mod whole;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard, TryLockError};
use std::time::Duration;

pub use ageing::Ageing;
pub use bins::Bins;
use bitmap::Bitmap;
pub use config::Config;
pub use copies::{Compaction, RowCopy};
pub use gather::Bags;
pub use groups::{GroupWriter, Occurrence, RowGroups};
pub use guard::GRADIENT_BOUND;
pub use hold::{Hold, PassRows, RowNumbers};
pub use journal::Published;
pub use patch::Patch;
pub use raw::KeyGradients;
pub use record::{Block, Fields, RecordFormat};
pub use share::{Share, owner};
pub use sums::{Gradients, NO_SLOT};
pub use tier::Tier;
pub(crate) use tier::not_beside_open_pass;
pub use update::Step;
pub use whole::Whole;

use crate::distributed::Ranks;
use crate::error::{Error, Result};
use crate::optimizer::Layout;
use crate::runtime::{Cancel, Pool, Process, read, write};
use crate::simd::Simd;
use crate::storage::{Clock, random_token};

pub struct Table {
    config: Config,
    layout: Layout,
    pool: Pool,
    simd: Simd,
    process: Process,
    /// It has the keys that this rank owns.
    ranks: Ranks,
    /// Of records without a vector, and with one.
    formats: [RecordFormat; 2],
    tier: Option<Tier>,
    turn: Mutex<()>,
    /// Whether a pass is open.
    gate: RwLock<bool>,
    holds: Mutex<hold::Holds>,
    shards: shard::Shards,
    store: rows::RowStore,
    /// Written only by whoever has the gate alone.
    clock: RwLock<Clock>,
    journal: Mutex<journal::Journal>,
    /// Keys that exist, which reserved rows do not.
    len: AtomicU64,
    skipped_pushes: AtomicU64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Stats {
    pub keys: u64,
    /// Rows that fed passes hold for keys that have not been pushed.
    pub reserved_rows: u64,
    pub vectors: u64,
    /// Memory: the rows, free ones included, and the index of both tiers.
    pub ram_bytes: u64,
    pub ssd_keys: u64,
    pub ssd_bytes: u64,
    pub ssd_bytes_read: u64,
    pub ssd_bytes_written: u64,
    pub skipped_pushes: u64,
}

impl Table {
    pub fn new(config: Config, threads: usize, simd: Simd) -> Result<Arc<Self>> {
        Self::with_tier(config, threads, simd, None)
    }

    pub fn with_tier(
        config: Config,
        threads: usize,
        simd: Simd,
        tier: Option<Tier>,
    ) -> Result<Arc<Self>> {
        Self::sharded(config, threads, simd, tier, Ranks::default())
    }

    pub fn sharded(
        config: Config,
        threads: usize,
        simd: Simd,
        tier: Option<Tier>,
        ranks: Ranks,
    ) -> Result<Arc<Self>> {
        let table =
            Self::build(config, threads, simd, tier, index::Hasher { salt: random_token() })?;
        Ok(Arc::new(Self { ranks, ..table }))
    }

    /// An empty table like this one, to be filled and then given to [`Whole::replace`].
    pub fn blank(&self) -> Result<Self> {
        let tier = self.tier.as_ref().map(Tier::for_another_table);
        let table =
            Self::build(self.config, self.pool.threads(), self.simd, tier, self.shards.hasher)?;
        Ok(Self { ranks: self.ranks.clone(), ..table })
    }

    fn build(
        config: Config,
        threads: usize,
        simd: Simd,
        tier: Option<Tier>,
        hasher: index::Hasher,
    ) -> Result<Self> {
        let layout = config.layout()?;
        let formats = [false, layout.width() > 0].map(|vector| RecordFormat::new(layout, vector));
        let clock = Clock { day: 0, date: None, decays: Vec::new(), epoch: 1, due_epoch: None };
        Ok(Self {
            config,
            layout,
            pool: Pool::new(threads)?,
            simd,
            process: Process::current(),
            ranks: Ranks::default(),
            turn: Mutex::default(),
            gate: RwLock::new(false),
            holds: Mutex::default(),
            shards: shard::Shards::new(threads, hasher, tier.as_ref(), &formats)?,
            formats,
            tier,
            store: rows::RowStore::new(layout)?,
            clock: RwLock::new(clock),
            journal: Mutex::default(),
            len: AtomicU64::new(0),
            skipped_pushes: AtomicU64::new(0),
        })
    }

    /// Of records without a vector and, if the table has any width, of those with one.
    pub fn formats(&self) -> &[RecordFormat] {
        &self.formats[..1 + usize::from(self.layout.width() > 0)]
    }

    /// The format of the records with a vector; in a table without width, that of all.
    pub fn widest_format(&self) -> &RecordFormat {
        &self.formats[1]
    }

    pub fn has_tier(&self) -> bool {
        self.tier.is_some()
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

    pub fn ranks(&self) -> &Ranks {
        &self.ranks
    }

    pub fn len(&self) -> u64 {
        self.len.load(Ordering::Relaxed)
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn stats(&self) -> Stats {
        let mut stats = Stats {
            keys: self.len(),
            vectors: self.store.vectors(),
            ram_bytes: self.store.usage().iter().map(|(_, bytes)| bytes).sum(),
            skipped_pushes: self.skipped_pushes.load(Ordering::Relaxed),
            ..Stats::default()
        };
        let mut rows = 0;
        for shard in self.shards.iter().map(read) {
            rows += shard.index.len() as u64;
            stats.ram_bytes += shard.index.bytes() as u64;
            if let Some(cold) = &shard.cold {
                stats.vectors += cold.vectors();
                stats.ram_bytes += cold.index.bytes() as u64;
                stats.ssd_keys += cold.index.len() as u64;
                stats.ssd_bytes += cold.file_bytes();
            }
        }
        if let Some(Tier { scratch, .. }) = &self.tier {
            stats.ssd_bytes_read = scratch.bytes_read.load(Ordering::Relaxed);
            stats.ssd_bytes_written = scratch.bytes_written.load(Ordering::Relaxed);
        }
        Stats { reserved_rows: (rows + stats.ssd_keys).saturating_sub(stats.keys), ..stats }
    }

    /// Polls, since a feed or a save may keep the turn for longer than Ctrl-C should wait.
    fn take_turn(&self, cancel: &Cancel) -> Result<MutexGuard<'_, ()>> {
        loop {
            match self.turn.try_lock() {
                Ok(turn) => return Ok(turn),
                Err(TryLockError::Poisoned(turn)) => return Ok(turn.into_inner()),
                Err(TryLockError::WouldBlock) => cancel.check()?,
            }
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    /// What a raw-key call needs: a share of the gate, or with an SSD tier the whole table.
    fn enter(&self, cancel: &Cancel) -> Result<impl Sized> {
        Ok(if self.has_tier() {
            (None, Some(self.whole(cancel)?))
        } else {
            (Some(self.share()?), None)
        })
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
