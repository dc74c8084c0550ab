//! The embedding table: a concurrent sharded map from key to row.
//!
//! A key's shard maps it to a *row number*. A pass looks its keys up once and *pins* their rows
//! ([`Table::pin_keys`]), and then trains by number while a preload inserts the next pass's keys.
//!
//! - `set` has the tables of one model, which is what passes and saves work on.
//! - `access` has the locks, and the tokens without which no row can be read or written.
//! - `pins` and `pass_rows` serve a pass, `by_key` calls by key, and `exclusive` loads and saves.
//! - `found` serves `boxps.nn`, whose keys are looked up once for a pull and its push.
//! - `transfers` and `device_copies` take rows to a GPU and back.
//! - `admission` decides which absent keys a push creates.
//! - `store/` keeps the rows and the index, and `kernels/` has the loops of a pull and a push.
//! - `lifecycle/` has ageing, eviction, scans and the stored record, and `tier/` the SSD tier.
//! - `serving/` has a smaller map of its own, for the rows of exports, which are only pulled.

mod access;
mod admission;
mod by_key;
mod config;
mod device_copies;
mod distinct;
mod exclusive;
mod found;
mod kernels;
mod lifecycle;
mod partition;
mod pass_rows;
mod pins;
#[cfg(all(test, feature = "race-check"))]
mod race_tests;
mod serving;
mod set;
mod store;
mod tier;
mod transfers;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, RwLock};

pub use access::ExclusiveTable;
pub use admission::Admission;
pub use by_key::KeyGradients;
pub use config::Config;
pub use device_copies::{DenseNumbering, RowCopy};
pub use distinct::DistinctKeys;
pub use exclusive::RecordSink;
pub use found::{BagGradients, Found, KeyBags};
pub use kernels::bins::Bins;
pub use kernels::by_slot::SlotRows;
pub use kernels::gather::Bags;
pub use kernels::gradient_check::GRADIENT_BOUND;
pub use kernels::group::{GroupWriter, Occurrence, RowGroups};
pub use kernels::reduce::{Gradients, NO_SLOT, RowSums};
pub use kernels::update::Step;
pub use lifecycle::ageing::Ageing;
pub use lifecycle::changes::Since;
pub use lifecycle::journal::{LatestExport, PreviousExport};
pub use lifecycle::marks::Unmarked;
pub use lifecycle::outlook::{Absence, Outlook};
pub use lifecycle::record::{RecordBlock, RecordFormat, RecordHeader};
pub use partition::{KeyPartition, owner};
pub use pass_rows::{DisjointSlots, PassRows};
pub use pins::{PinId, PinnedRows, RowNumbers};
pub use serving::{ExportFormat, Growth, ServingRows};
pub use set::TableSet;
pub use store::dtype::Dtype;
pub use store::index::MEAN_INDEX_BYTES_PER_KEY;
pub use store::layout::{COUNTS, Head, Layout, MAX_WIDTH, PULLED_SCALARS};
pub(crate) use tier::not_beside_open_pass;
pub use tier::{Room, Tier};
pub use transfers::RowTransfer;

use access::Locks;
use lifecycle::changes::Changes;
use lifecycle::journal::Journal;
use pins::PinRegistry;
use store::index::Hasher;
use store::rows::RowStore;
use store::shard::Shards;

use crate::error::Result;
use crate::runtime::{Pool, Process, Runtime, lock, read, write};
use crate::simd::Simd;
use crate::storage::{Clock, random_token};

pub struct Table {
    /// Its learning rates are those that the table began with.
    config: Config,
    /// Of embed_w, and of the vectors.
    learning_rates: RwLock<[f32; 2]>,
    layout: Layout,
    runtime: Arc<Runtime>,
    /// The keys that this rank owns. The table has no others.
    partition: KeyPartition,
    /// Of records without a vector, and with one.
    formats: [RecordFormat; 2],
    tier: Option<Tier>,
    locks: Locks,
    pins: Mutex<PinRegistry>,
    shards: Shards,
    store: RowStore,
    /// Written only by an [`ExclusiveTable`], by a pass as it ends, and to count a step.
    clock: RwLock<Clock>,
    journal: Mutex<Journal>,
    changes: Changes,
    /// The number of keys that exist. A reserved row does not count.
    len: AtomicU64,
    skipped_pushes: AtomicU64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Stats {
    pub keys: u64,
    /// Rows that are pinned for keys that have not been pushed yet.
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
    pub fn new(
        config: Config,
        tier: Option<Tier>,
        partition: KeyPartition,
        runtime: &Arc<Runtime>,
    ) -> Result<Arc<Self>> {
        Self::build(config, tier, partition, runtime, Hasher { salt: random_token() }).map(Arc::new)
    }

    /// An empty table like this one, to be filled and then given to [`ExclusiveTable::replace`].
    fn empty_like(&self, tier: Option<Tier>) -> Result<Self> {
        Self::build(self.config(), tier, self.partition, &self.runtime, self.shards.hasher)
    }

    fn build(
        config: Config,
        tier: Option<Tier>,
        partition: KeyPartition,
        runtime: &Arc<Runtime>,
        hasher: Hasher,
    ) -> Result<Self> {
        let layout = config.layout()?;
        let formats = [false, layout.width() > 0].map(|vector| RecordFormat::new(layout, vector));
        let clock = Clock { epoch: 1, ..Clock::default() };
        Ok(Self {
            config,
            learning_rates: RwLock::new([
                config.optimizer.learning_rate,
                config.embedx_optimizer.learning_rate,
            ]),
            layout,
            runtime: Arc::clone(runtime),
            partition,
            locks: Locks::default(),
            pins: Mutex::default(),
            shards: Shards::new(runtime.pool().threads(), hasher, tier.as_ref(), layout, &formats)?,
            formats,
            tier,
            store: RowStore::new(layout)?,
            clock: RwLock::new(clock),
            journal: Mutex::default(),
            changes: Changes::default(),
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

    pub fn config(&self) -> Config {
        self.config.with_learning_rates(*read(&self.learning_rates))
    }

    /// Of embed_w, and of the vectors. Call it between steps.
    pub fn set_learning_rates(&self, rates: [f32; 2]) -> Result<()> {
        self.config.with_learning_rates(rates).layout()?;
        *write(&self.learning_rates) = rates;
        Ok(())
    }

    pub fn layout(&self) -> Layout {
        self.layout
    }

    pub fn pool(&self) -> &Pool {
        self.runtime.pool()
    }

    pub fn simd(&self) -> Simd {
        self.runtime.simd()
    }

    pub fn process(&self) -> Process {
        self.runtime.process()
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
            if let Some(ssd) = &shard.ssd {
                stats.vectors += ssd.vectors();
                stats.ram_bytes += ssd.index.bytes() as u64;
                stats.ssd_keys += ssd.index.len() as u64;
                stats.ssd_bytes += ssd.file_bytes();
            }
        }
        if let Some(Tier { scratch, .. }) = &self.tier {
            stats.ssd_bytes_read = scratch.bytes_read.load(Ordering::Relaxed);
            stats.ssd_bytes_written = scratch.bytes_written.load(Ordering::Relaxed);
        }
        Stats { reserved_rows: (rows + stats.ssd_keys).saturating_sub(stats.keys), ..stats }
    }

    /// For a save, which may be under way beside a pass.
    pub fn journal(&self) -> MutexGuard<'_, Journal> {
        lock(&self.journal)
    }

    /// The rates of all decays so far.
    fn decays(&self) -> Vec<f64> {
        read(&self.clock).decays.clone()
    }
}
