//! What the next save must know, beyond the rows: the recent saves, and the keys removed since.
//! It is kept in memory, and is not a write-ahead log.

use std::sync::Arc;

use super::changes::Since;
use super::marks::Unmarked;
use crate::error::{Error, Result};
use crate::storage::{ExportDtype, random_token};

/// The folders that a table can go on saving to incrementally.
const MAX_CHECKPOINTS: usize = 4;

#[derive(Clone)]
pub struct LatestExport {
    pub id: String,
    pub dtype: ExportDtype,
    /// Rows that last changed in this epoch or before have been considered for a delta.
    pub considered_epoch: u32,
    /// An error kept some exported rows from being marked so, and any key may be one of them.
    pub has_unmarked: bool,
}

/// Where the chain of exports stood before one that may yet fail.
pub struct PreviousExport {
    latest: Option<LatestExport>,
    withdrawn: Arc<Vec<u64>>,
}

pub struct Journal {
    /// The id and epoch of checkpoints that a later one can build on, oldest first. One that is
    /// still being written has an empty id.
    checkpoints: Vec<(String, u32)>,
    /// The keys removed since the oldest of those, by epoch.
    removals: Vec<(u32, Vec<u64>)>,
    pub latest_export: Option<LatestExport>,
    /// Exported keys that have been removed since the latest export. A save shares the list.
    pub withdrawn: Arc<Vec<u64>>,
    /// Sets the ids of this table's exports apart from those of an equal table.
    pub lineage: u64,
    /// A copy of the rows is being written, and no other save may begin.
    pub is_writing: bool,
    /// The rows that are marked as exported though their export has failed.
    pub(super) failed_export: Vec<Unmarked>,
}

impl Default for Journal {
    fn default() -> Self {
        Self {
            checkpoints: Vec::new(),
            removals: Vec::new(),
            latest_export: None,
            withdrawn: Arc::default(),
            lineage: random_token(),
            is_writing: false,
            failed_export: Vec::new(),
        }
    }
}

impl Journal {
    /// `served` are those of the keys that were exported, and `len` is the number of keys left.
    pub(in crate::table) fn record_removals(
        &mut self,
        epoch: u32,
        keys: Vec<u64>,
        served: &[u64],
        len: u64,
    ) {
        if let Some(export) = &self.latest_export {
            self.withdraw(if export.has_unmarked { &keys } else { served });
        }
        match self.removals.last_mut() {
            Some((latest, earlier)) if *latest == epoch => earlier.extend(keys),
            _ => self.removals.push((epoch, keys)),
        }
        self.trim();
        // Past this size, a full checkpoint costs little more than the removals would.
        let most = (len as usize).max(1 << 16);
        while self.removals.iter().map(|(_, keys)| keys.len()).sum::<usize>() > most {
            self.checkpoints.remove(0);
            self.trim();
        }
    }

    pub(in crate::table) fn withdraw(&mut self, keys: &[u64]) {
        Arc::make_mut(&mut self.withdrawn).extend(keys);
    }

    /// `parent` is the checkpoint that this one has replaced in its folder.
    pub fn record_checkpoint(&mut self, id: &str, epoch: u32, parent: Option<&str>) {
        self.checkpoints.retain(|(id, _)| Some(id.as_str()) != parent);
        self.checkpoints.push((id.to_owned(), epoch));
        self.checkpoints.drain(..self.checkpoints.len().saturating_sub(MAX_CHECKPOINTS));
        self.trim();
    }

    /// Keeps the removals from now on, for a checkpoint that is still to be written.
    pub fn expect_checkpoint(&mut self, epoch: u32) {
        self.checkpoints.push((String::new(), epoch));
    }

    /// `id` is that of the expected checkpoint, or `None` if it has failed.
    pub fn settle_checkpoint(&mut self, id: Option<&str>, parent: Option<&str>) {
        match (self.checkpoints.pop_if(|(id, _)| id.is_empty()), id) {
            (Some((_, epoch)), Some(id)) => self.record_checkpoint(id, epoch, parent),
            _ => self.trim(),
        }
    }

    pub fn previous_export(&self) -> PreviousExport {
        PreviousExport { latest: self.latest_export.clone(), withdrawn: self.withdrawn.clone() }
    }

    pub fn name_latest_export(&mut self, id: &str) {
        self.latest_export.iter_mut().for_each(|export| export.id = id.to_owned());
    }

    /// A pass may be open, so the rows stay marked until the next save begins.
    pub fn take_back_export(&mut self, previous: PreviousExport, unmarked: Vec<Unmarked>) {
        let later = std::mem::replace(&mut self.withdrawn, previous.withdrawn);
        self.latest_export = previous.latest;
        if self.latest_export.is_some() {
            self.withdraw(&later);
        }
        self.failed_export = unmarked;
    }

    pub(in crate::table) fn check_is_not_writing(&self) -> Result<()> {
        match self.is_writing {
            true => Err(Error::state("a save is being written; call wait_save_done() first")),
            false => Ok(()),
        }
    }

    /// What the next delta will want, or a checkpoint in the folder of the latest.
    pub(super) fn next_save_since(&self) -> Since {
        Since {
            pending: self.latest_export.as_ref().map_or(u32::MAX, |it| it.considered_epoch),
            changed: self.checkpoints.last().map_or(u32::MAX, |&(_, epoch)| epoch),
        }
    }

    /// The next checkpoint, in whatever folder, is then a full one.
    pub fn forget_checkpoints(&mut self) {
        self.checkpoints = Vec::new();
        self.removals = Vec::new();
    }

    /// The checkpoints since which the table knows every change.
    pub fn known_checkpoints(&self) -> Vec<String> {
        self.checkpoints.iter().map(|(id, _)| id.clone()).collect()
    }

    pub fn removed_after(&self, epoch: u32) -> Vec<u64> {
        let later = self.removals.iter().filter(|(when, _)| *when > epoch);
        later.flat_map(|(_, keys)| keys).copied().collect()
    }

    fn trim(&mut self) {
        let oldest = self.checkpoints.first().map(|&(_, epoch)| epoch);
        self.removals.retain(|(when, _)| oldest.is_some_and(|oldest| *when > oldest));
    }
}
