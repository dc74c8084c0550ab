//! The names by which passes and the binding call the table.

use std::sync::Arc;

use super::pins::PendingLoad;
use super::{DistinctKeys, KeyPartition, PinnedRows, RowNumbers, Table};
use crate::error::Result;
use crate::runtime::Cancel;

pub type Hold = PinnedRows;
pub type Share = KeyPartition;

impl PinnedRows {
    pub fn is_void(&self) -> bool {
        self.is_stale()
    }
}

impl Table {
    pub fn feed(
        self: &Arc<Self>,
        keys: &[u64],
        recycled: Option<Arc<RowNumbers>>,
        cancel: &Cancel,
    ) -> Result<PinnedRows> {
        self.pin_keys(keys, recycled, cancel)
    }

    pub fn expect_feed(self: &Arc<Self>) -> PendingLoad {
        self.announce_load()
    }

    pub fn settle(&self, cancel: &Cancel) -> Result<()> {
        self.compact_if_pending(cancel)
    }

    pub fn distinct(&self, keys: &[u64], cancel: &Cancel) -> Result<DistinctKeys> {
        DistinctKeys::find(keys, self.runtime(), cancel)
    }
}
