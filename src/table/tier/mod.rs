//! Keeps a table within a limit on its memory, with the rest of its rows on an SSD.
//!
//! Before keys are pinned, they are made *resident*: the unpinned rows that have been idle longest
//! are *spilled*, and the keys' own rows are read back. That is safe beside an open pass, so it happens
//! in the background. Spilled rows' memory is reused, not given back to the system. When the index has
//! grown so much that the slabs must shrink, they are *compacted* between two passes, and loaded
//! passes pin their keys again.
//!
//! Several tables each keep within a *share* of the limit, which `sharing` moves to where it is needed.

mod budget;
mod compact;
mod read_through;
mod residency;
mod segments;
mod sharing;
mod spill;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

pub(super) use segments::SsdShard;
pub use sharing::Room;
pub(super) use sharing::Sharing;

use crate::error::{Error, Result};
use crate::storage::ScratchFolder;

pub struct Tier {
    /// The limit on all tables of the set, and this table's share of it.
    pub(super) total: u64,
    share: AtomicU64,
    pub(super) scratch: Arc<ScratchFolder>,
    /// A preload found the slabs too large while a pass was open.
    is_compaction_pending: AtomicBool,
}

impl Tier {
    pub fn new(limit: u64, folder: &Path) -> Result<Self> {
        Ok(Self {
            total: limit,
            share: limit.into(),
            scratch: ScratchFolder::new(folder)?,
            is_compaction_pending: false.into(),
        })
    }

    pub(super) fn for_another_table(&self, share: u64) -> Self {
        let scratch = Arc::clone(&self.scratch);
        Self {
            total: self.total,
            share: share.into(),
            scratch,
            is_compaction_pending: false.into(),
        }
    }

    pub(super) fn share(&self) -> u64 {
        self.share.load(Ordering::Relaxed)
    }

    pub(super) fn set_share(&self, bytes: u64) {
        self.share.store(bytes, Ordering::Relaxed);
    }
}

pub(crate) fn not_beside_open_pass() -> Error {
    Error::OverLimit("these keys do not fit in memory_limit beside those of the open pass".into())
}
